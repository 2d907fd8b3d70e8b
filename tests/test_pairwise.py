"""The choice of cases that the other tests run."""

from itertools import combinations, product

import pytest
from support.pairwise import covering


@pytest.mark.parametrize(
    "sizes", [(), (5,), (2, 7), (1, 1, 1), (2, 3, 9), (2, 3, 2, 4, 5)], ids=str
)
def test_every_value_and_every_pair_of_values_is_kept(sizes):
    cases = list(product(*map(range, sizes)))
    kept = [cases[position] for position in covering(cases)]

    for count in 0, 1, 2:
        for places in combinations(range(len(sizes)), count):
            tried = {tuple(case[place] for place in places) for case in kept}
            assert tried == set(product(*(range(sizes[place]) for place in places)))


def test_a_large_product_shrinks_to_little_more_than_its_two_longest_sides():
    assert len(covering(list(product(*map(range, (2, 3, 2, 4, 5)))))) <= 25
