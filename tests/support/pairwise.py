"""Choosing a few cases of a product, so that every pair of values is still tried together."""

from itertools import combinations


def covering(cases):
    """The positions of some `cases` that have, between them, every pair that any case has.

    A case is a sequence with one value for each parameter. The choice depends on nothing else,
    so each worker of a parallel run makes the same one.
    """
    if any(len(case) < 3 for case in cases):
        return set(range(len(cases)))
    new_pairs = [set(combinations(enumerate(case), 2)) for case in cases]
    chosen = set()
    while any(new_pairs):
        best = max(range(len(cases)), key=lambda position: len(new_pairs[position]))
        chosen.add(best)
        new_pairs = [pairs - new_pairs[best] for pairs in new_pairs]
    return chosen
