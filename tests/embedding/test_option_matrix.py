"""Every function stage, crossed with every option, kind of function and awkward exception.

Each combination does what the manual says, or is refused before anything runs.
"""

import itertools
from contextlib import nullcontext
from functools import partial

import anyio
import pytest
from support.awkward import (
    ERRORS,
    NOT_EXCEPTIONS,
    AsyncCallable,
    Subject,
    awaiting,
    generating,
    generating_async,
    hidden_async,
    variable,
)
from support.effort import crossed
from support.embedding import call_each

import pipeflow as pf

KINDS = ["map", "filter", "flat_map", "map_batch"]
STYLES = {
    "plain": lambda subject: subject,
    "async": lambda subject: partial(awaiting, subject),
    "async object": AsyncCallable,
    "hidden async": lambda subject: partial(hidden_async, subject),
    "generator": lambda subject: partial(generating, subject),
    "async generator": lambda subject: partial(generating_async, subject),
}
CHOICES = {
    "retry": pf.Retry(2, delay=0),
    "timeout": 30,
    "errors": True,
    "resource": nullcontext,
    "executor": "thread",
}
OPTIONS = [
    dict(itertools.compress(CHOICES.items(), chosen))
    for chosen in crossed(*[(False, True)] * len(CHOICES))
]
OPTIONS += [{"executor": "thread", "parallel": 3}, {**CHOICES, "parallel": 3}]
SHAPES = [
    (kind, style)
    for kind in KINDS
    for style in STYLES
    if "generator" not in style or kind in ("flat_map", "map_batch")
]


def build(kind, style, options, subject):
    """The stage, or None if it is rightly refused; and the list that its errors flow fills."""
    failures = []
    options = options | ({"errors": pf.map(failures.append)} if "errors" in options else {})
    sizes = [1] * (kind == "map_batch")
    make = partial(getattr(pf, kind), STYLES[style](subject), *sizes, **options)
    if "executor" in options and style.startswith("async"):
        with pytest.raises(TypeError, match="plain functions"):
            make()
        return None, failures
    return make(), failures


def cases(kind, style):
    for options in OPTIONS:
        if not ("executor" in options and style == "hidden async"):
            yield options


def assert_is(error, name):
    """Python itself turns some exceptions that leave a coroutine into `RuntimeError`."""
    if type(error) is RuntimeError and name.startswith("Stop"):
        error = error.__cause__
    assert type(error).__name__ == name


@pytest.mark.parametrize(("kind", "style"), SHAPES)
async def test_no_option_changes_the_results_or_the_variables(kind, style):
    for options, plain in itertools.product(cases(kind, style), (False, True)):
        stage, failures = build(kind, style, options, Subject(kind))
        if stage is not None:
            flow = pf.source([1, 2, 3]) | stage | pf.map(lambda n: (n, variable.get()))
            seen = [None] * 3 if kind == "map_batch" else [1, 2, 3]  # a batch is nobody's
            assert await flow.collect(plain=plain) == list(zip([1, 2, 3], seen, strict=True)), (
                options
            )
            assert not failures


@pytest.mark.parametrize("kind", ["map", "filter", "flat_map"])
async def test_a_variable_that_one_function_sets_is_seen_by_the_next(kind):
    def note(*arguments):
        seen.append(variable.get())
        return [0]

    for options, plain in itertools.product(OPTIONS, (False, True)):
        seen = []
        options = options | ({"errors": "hole"} if "errors" in options else {})
        flow = pf.source([1, 2, 3]) | pf.map(Subject("map")) | getattr(pf, kind)(note, **options)
        await flow.run(plain=plain)
        assert sorted(seen) == [1, 2, 3], options


@pytest.mark.parametrize(("kind", "style"), SHAPES)
async def test_an_error_is_retried_diverted_or_raised(kind, style):
    turns = itertools.cycle([False, True, False])
    pairs = list(itertools.product(cases(kind, style), ERRORS))
    for options, name in pairs if style in ("plain", "async") else pairs[::7]:
        stage, failures = build(kind, style, options, subject := Subject(kind))
        if stage is None:
            continue
        flow, handled = pf.source([1, name, 3]) | stage, name not in NOT_EXCEPTIONS
        attempts = 2 if "retry" in options and handled else 1
        if "errors" in options and handled:
            assert await flow.collect(plain=next(turns)) == [1, 3], (options, name)
            [failed] = failures
            assert (failed.record, failed.attempts) == (name, attempts)
            assert_is(failed.error, name)
        else:
            with pytest.raises(pf.StageError, match=f'"{kind}') as caught:
                await flow.collect(plain=next(turns))
            assert_is(caught.value.__cause__, name)
            assert not failures
        assert subject.calls.count(name) == attempts, (options, name)


@pytest.mark.parametrize(("kind", "style"), [s for s in SHAPES if s[1] in ("plain", "async")])
async def test_in_a_service_an_error_fails_only_its_own_call(kind, style):
    records = [each for number, name in enumerate(ERRORS, 1) for each in (name, number)]
    for options in OPTIONS:
        stage, _ = build(kind, style, options, Subject(kind))
        if stage is None:
            continue
        async with stage.service() as service:
            outcomes = await call_each(service, records)
        assert outcomes[1::2] == records[1::2], options
        for name, error in zip(ERRORS, outcomes[::2], strict=True):
            assert type(error) is pf.StageError, (options, name)
            assert_is(error.__cause__, name)


@pytest.mark.backends("asyncio")
@pytest.mark.parametrize("kind", KINDS)
async def test_every_error_comes_back_from_a_child_with_its_traceback(kind):
    options = CHOICES | {"executor": "process", "parallel": 1}
    stage, failures = build(kind, "plain", options, Subject(kind))
    async with stage.service() as service:
        *errors, last = await call_each(service, [*ERRORS, 7])
    assert last == 7
    assert [type(error.__cause__).__name__ for error in errors] == list(ERRORS)
    assert [f.attempts for f in failures] == [2] * (len(ERRORS) - len(NOT_EXCEPTIONS))
    for name, error in zip(ERRORS, errors, strict=True):
        assert str(error.__cause__) == str(ERRORS[name]())
        assert "awkward.py" in error.__cause__.__notes__[-1]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_coroutine_that_an_executor_meets_is_an_error(kind):
    stage, _ = build(kind, "hidden async", {"executor": "thread"}, Subject(kind))
    with pytest.raises(pf.StageError, match="plain functions"):
        await (pf.source([1]) | stage).run()


@pytest.mark.parametrize(("kind", "style"), [s for s in SHAPES if "async" in s[1]])
async def test_a_timeout_fails_only_the_slow_record(kind, style):
    for retry in None, pf.Retry(2, delay=0):
        options = {"timeout": 0.03, "errors": True, "retry": retry}
        stage, failures = build(kind, style, options, Subject(kind))
        assert await (pf.source(["slow"]) | stage | "append literal end").collect() == ["end"]
        assert [(type(f.error), f.attempts) for f in failures] == [(TimeoutError, 1 + bool(retry))]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_cancellation_is_never_taken_for_a_failure(kind):
    for options in OPTIONS:
        stage, failures = build(kind, "async", options, subject := Subject(kind))
        if stage is not None:
            with anyio.CancelScope() as scope:
                subject.on_slow = scope.cancel
                await (pf.source(["slow", 1]) | stage).run()
            assert (scope.cancelled_caught, failures, subject.calls) == (True, [], []), options


async def key(record):
    return record


@pytest.mark.parametrize(
    "make",
    [
        lambda: pf.Retry(on=key),
        lambda: pf.pool("copy", 2, key=key),
        lambda: pf.stages.sort(key),
        lambda: pf.stages.unique(key),
        lambda: pf.stages.lookup(key),
        lambda: pf.stages.collate(key),
        lambda: pf.stages.deal(key=key),
        lambda: pf.stages.deal(stream=AsyncCallable(None)),
        lambda: pf.stages.to_json(default=key),
        lambda: pf.map(max, resource=key, executor="thread"),
    ],
)
def test_an_async_function_is_refused_where_nothing_would_await_it(make):
    with pytest.raises(TypeError, match="async"):
        make()
