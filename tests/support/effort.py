"""How much the tests repeat themselves: a share in `make test`, and all with `--every-case`."""

from itertools import product

from hypothesis import settings
from support.pairwise import covering

_every_case = False


def choose(every_case):
    """Called once, before any test is imported."""
    global _every_case
    _every_case = every_case
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=share_of(100)
    )
    settings.load_profile("seeded")


def stride():
    """One in how many repetitions is made."""
    return 1 if _every_case else 3


def share_of(count):
    return max(1, count // stride())


def examples(count):
    """Settings for a property test that has this many examples in full."""
    return settings(max_examples=share_of(count))


def crossed(*sides):
    """The product of `sides`, or as much of it as has every pair of values."""
    cases = list(product(*sides))
    if _every_case:
        return cases
    chosen = covering(list(product(*(range(len(side)) for side in sides))))
    return [cases[position] for position in sorted(chosen)]
