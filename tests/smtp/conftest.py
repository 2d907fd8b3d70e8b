import inspect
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


@pytest.fixture
def both_modes(request, monkeypatch):
    """Run the receiver and the relay with the engine's shortcuts, and again without them."""
    plain = getattr(request, "param", False)
    for name in ("serve", "relay"):
        monkeypatch.setattr(smtp, name, partial(getattr(smtp, name), plain=plain))
