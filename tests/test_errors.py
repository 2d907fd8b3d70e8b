"""One face: a base for our exceptions, and one exception for each kind of bad argument."""

import importlib
import inspect

import anyio
import pytest
from test_api_reference import MODULES

import pipeflow as pf

STAGE = pf.map(str)


def test_every_public_exception_is_a_pipeflow_error():
    modules = map(importlib.import_module, [*MODULES, "pipeflow.locks"])
    things = [getattr(module, name) for module in modules for name in module.__all__]
    kinds = [each for each in things if inspect.isclass(each) and issubclass(each, BaseException)]
    assert len(kinds) > 15
    assert [kind for kind in kinds if not issubclass(kind, pf.Error)] == []


def enter(block):
    async def main():
        async with block:
            pass

    anyio.run(main)


COUNTS = {
    "processes": lambda value: pf.pool(STAGE, value),
    "window": lambda value: pf.pool(STAGE, 2, window=value),
    "size": pf.batch,
    "max_keys": lambda value: pf.debounce(1, max_keys=value),
    "max_waiting": lambda value: pf.recurse(STAGE, list, max_waiting=value),
    "count": pf.throttle,
    "attempts": pf.Retry,
    "parallel": lambda value: pf.map(str, executor="thread", parallel=value),
    "max_calls": lambda value: enter(STAGE.service(max_calls=value)),
}
TIMES = {
    "within": lambda value: pf.batch(2, value),
    "debounce": pf.debounce,
    "per": lambda value: pf.throttle(1, value),
    "timeout": lambda value: pf.map(str, timeout=value),
    "delay": lambda value: pf.Retry(delay=value),
    "patience": lambda value: pf.pool(STAGE, "auto", patience=value),
    "grace": lambda value: enter(pf.source([]).start(grace=value)),
}


@pytest.mark.parametrize("name", [*COUNTS, *TIMES])
def test_the_wrong_kind_is_a_type_error_and_a_wrong_value_a_value_error(name):
    make = {**COUNTS, **TIMES}[name]
    wrong_kinds, wrong_values = (["2", 1.5], [0]) if name in COUNTS else (["2"], [-1, float("nan")])
    for error, values in (TypeError, wrong_kinds), (ValueError, wrong_values):
        for value in values:
            with pytest.raises(error, match=name):
                make(value)


async def test_a_run_shows_only_what_is_documented_and_says_when_it_is_done():
    async with pf.source("ab").start() as run:
        names = {name for name in dir(run) if not name.startswith("_")}
        assert not run.done
        await run
        assert run.done
    assert names == {"wait", "stop", "cancel", "counts", "states", "done", "stopping", "cut_short"}
    assert all(getattr(pf.Run, name).__doc__ for name in names)
