"""The server that takes mail in, and the sinks that keep it."""
