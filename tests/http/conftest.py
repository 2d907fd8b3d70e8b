"""The server's tests run in plain mode too.

That mode is the engine's and differs little by event loop, so most of them run it on one only.
"""

import inspect

import pytest
from support import http

from pipeflow.servers.http._pace import Pace


def pytest_generate_tests(metafunc):
    if inspect.iscoroutinefunction(metafunc.function):
        metafunc.parametrize("engine", ["fused", "plain"], indirect=True)


def pytest_collection_modifyitems(items):
    def is_needless(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_ours = item.path.parent.name == "http" and item.path.name != "test_pipeline.py"
        return is_ours and given.get("engine") == "plain" and given["backend"] != "asyncio"

    items[:] = [item for item in items if not is_needless(item)]


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    monkeypatch.setitem(http.DEFAULTS, "plain", getattr(request, "param", None) == "plain")


@pytest.fixture
def brisk(monkeypatch):
    """HTTP/2's replies share their writes, as under load."""
    monkeypatch.setattr(Pace, "is_brisk", lambda pace, now: True)
