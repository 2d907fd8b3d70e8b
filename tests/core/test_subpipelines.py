"""`callpipe` and `addpipe`."""

import anyio
import pytest
from support.engine import first, gather, no_task_left, null, once, with_receipts

import pipeflow as pf


async def through(stage, records, plain):
    return await (pf.source(records) | once(stage)).collect(plain=plain)


async def test_callpipe_returns_the_streams_with_the_unconsumed_input(plain):
    async def stage(io):
        await io.callpipe("*:" | first(2) | pf.map(str) | "*:")
        await io.output("back")
        await io.callpipe("*.input.0: | *.output.0:")
        await io.output("end")

    assert await through(stage, range(4), plain) == ["0", "1", "back", 2, 3, "end"]


async def test_a_short_within_callpipe_lasts_only_as_long_as_the_call(plain):
    async def skip_one(io):
        await io.read()
        io.short()

    async def stage(io):
        await io.callpipe("*:" | once(skip_one) | "*:")
        await io.output("end")

    assert await through(stage, range(3), plain) == [1, 2, "end"]


async def test_a_caught_error_in_callpipe_harms_nothing_else(plain):
    async def stage(io):
        with pytest.raises(pf.StageError):
            await io.callpipe("*:" | pf.map(lambda n: 6 // n) | "*:")
        await io.output(f"bad {await io.read()}")
        io.short()

    assert await through(stage, [3, 0, 2], plain) == [2, "bad 0", 2]


async def test_an_error_in_nested_pipelines_is_one_error_naming_the_stage(plain):
    async def culprit(io):
        async with anyio.create_task_group():
            raise ValueError("boom")

    @pf.stage
    async def nest(io, depth):
        await io.callpipe("*:" | (nest(depth - 1) if depth else once(culprit)) | "*:")

    with no_task_left(), pytest.raises(pf.StageError, match=r'"culprit" failed.*boom') as caught:
        await (pf.source("a") | pf.pool(nest(3), 2)).collect(plain=plain)
    assert type(caught.value.__cause__) is ValueError


async def test_endless_nesting_is_refused():
    @pf.stage
    async def again(io):
        await io.callpipe(again())

    with pytest.raises(pf.StageError, match="nested more than 200 deep"):
        await again().run()


async def test_a_cancelled_callpipe_ends_its_stages_before_it_returns(plain):
    events = []

    async def inner(io):
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            events.append("inner ended")

    async def stage(io):
        with scope:
            await io.callpipe("*:" | once(inner) | "*:")
        events.append("returned")
        io.short()

    scope = anyio.CancelScope()
    assert await through(stage, "ab", plain) == ["a", "b"]
    assert events == ["inner ended", "returned"]


async def test_a_subroutine_carries_the_receipts_of_its_callers_record(plain):
    async def stage(io):
        async for record in io:
            await io.callpipe(pf.source([record]) | "*:")

    settled = {}
    flow = with_receipts("ab", settled) | once(stage) | "elastic" | pf.filter("a".__eq__)
    assert await flow.collect(plain=plain) == ["a"]
    assert settled == {"a": "done", "b": "dropped"}


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ("*.input:", "*.input:", [("0",), ("1",)]),
        ("*.output:", "*.output:", ["(0,)", "(1,)"]),
        ("*.input:", "*.output:", ["0", "1"]),
    ],
)
async def test_addpipe_goes_before_behind_or_instead(plain, start, end, expected):
    async def stage(io):
        io.addpipe(start | pf.map(str) | end)
        async for record in io:
            await io.output((record,))

    assert await through(stage, range(2), plain) == expected


async def test_addpipe_stacks_a_connection_until_the_new_one_is_severed(plain):
    aside = []

    async def stage(io):
        io.addpipe(pf.source("xy") | "*.input:")
        io.addpipe("*.output:" | gather(aside))
        async for record in io:
            await io.output(record)
        io.sever_input()
        io.sever_output()
        async for record in io:
            await io.output(record)

    assert await through(stage, "ab", plain) == ["a", "b"]
    assert aside == ["x", "y"]


async def test_an_error_in_addpipe_fails_the_run_unless_it_is_taken(plain):
    failing, errors = pf.source([0]) | pf.map(lambda n: 1 / n), []

    async def careless(io):
        io.addpipe(failing)

    async def careful(io):
        io.addpipe(failing, on_error=errors.append)

    await once(careful).run(plain=plain)
    assert [type(error.__cause__) for error in errors] == [ZeroDivisionError]
    with pytest.raises(pf.StageError):
        await once(careless).run(plain=plain)


async def test_a_bad_connector_is_refused_before_any_stream_moves(plain):
    async def stage(io):
        for text, reason in [
            ("*: | copy | *.output.3:", "has no stream 3"),
            ("*.output: | copy", "goes at the end"),
            ("(end ?) *: | copy ? *: | copy", "the same stream"),
            ("copy | *: | copy", "either end"),
        ]:
            with pytest.raises(pf.SpecError, match=reason):
                await io.callpipe(text)
        io.short()

    assert await through(stage, "a", plain) == ["a"]
    with pytest.raises(pf.SpecError, match="only in callpipe"):
        await ("*:" | null()).run()


async def test_a_stage_can_run_a_flow_of_its_own_over_its_io(plain):
    async def stage(io):
        async with (pf.source(io) | pf.map(str)).open(plain=plain) as records:
            async for record in records:
                await io.output(record)

    assert await through(stage, range(3), plain) == ["0", "1", "2"]


async def test_an_exception_from_on_error_fails_the_run(plain):
    async def stage(io):
        io.addpipe(pf.source([0]) | pf.map(lambda n: 1 / n), on_error=lambda error: {}[error])

    with no_task_left(), pytest.raises(pf.StageError, match="on_error"):
        await once(stage).run(plain=plain)


@pytest.mark.parametrize("name", ["fanout", "faninany", "deal"])
async def test_a_subroutine_that_ends_early_repeats_no_record(plain, name):
    @pf.stage
    async def in_fives(io):
        while True:
            await io.peek()
            await io.callpipe(f"*: | {name} | take 5 | *:")

    assert await (pf.source(range(12)) | in_fives()).collect(plain=plain) == list(range(12))


async def test_the_counts_of_many_short_subroutines_add_up(plain):
    async def calls(io):
        for number in range(300):
            await io.callpipe("literal a b| split | locate /a/ | hole")
            if number == 200:
                io.subpipeline.run.counts()

    async with once(calls).start(plain=plain) as run:
        await run
    [row] = [row for row in run.counts() if row.name.lower() == "locate"]
    assert (row.taken, row.written) == (600, 300)
