import inspect
from collections import defaultdict
from functools import partial

import pytest

from pipeflow.servers import smtp


def pytest_generate_tests(metafunc):
    """A test that is too slow to run on both back ends does not run in both modes either."""
    if (
        "both_modes" in metafunc.fixturenames
        and inspect.iscoroutinefunction(metafunc.function)
        and not metafunc.definition.get_closest_marker("backends")
    ):
        metafunc.parametrize("both_modes", [False, True], ids=["fast", "plain"], indirect=True)


def pytest_collection_modifyitems(items):
    """Every pair of a case, a back end and a mode is run, rather than every three together."""
    cases, numbers = defaultdict(dict), {}
    for item in items:
        given = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if "both_modes" in given:
            crossed = given.pop("both_modes") != (given.pop("backend") == "trio")
            seen = cases[item.function]
            numbers[item] = seen.setdefault(tuple(map(id, given.values())), len(seen)), crossed
    items[:] = [
        item
        for item in items
        if item not in numbers or is_wanted(item, *numbers[item], len(cases[item.function]))
    ]


def is_wanted(item, case, crossed, cases):
    if cases == 1:  # Both back ends as users run them, and the plain mode on one.
        return not (crossed and item.callspec.params["both_modes"])
    return crossed == (case % 2 == 1)


@pytest.fixture
def both_modes(request, monkeypatch):
    """Run the receiver and the relay with the engine's shortcuts, and again without them."""
    plain = getattr(request, "param", False)
    for name in ("serve", "relay"):
        monkeypatch.setattr(smtp, name, partial(getattr(smtp, name), plain=plain))
