"""The pool: copies of a flow, a dealer that gives them records, and a collector of results."""
