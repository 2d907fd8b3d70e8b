"""Random nests of stages that pass records on unchanged, each by another use of `io`.

However the run ends, order is kept, every receipt settles, and none succeeds for a lost record.
"""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs
from support.effort import examples
from support.engine import first, no_task_left, null, with_receipts

import pipeflow as pf


async def pass_all(io):
    async for record in io:
        await io.output(record)


@pf.stage
async def shorts(io):
    await io.output(await io.peek())
    io.consume()
    await io.peek()
    io.short()


@pf.stage
async def in_child(io):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(pass_all, io)


@pf.stage
async def offers(io):
    async for record in io:
        await io.either(None)
        io.offer(record)


@pf.stage
async def calls_once(io, flow):
    await io.callpipe("*:" | flow | "*:")


@pf.stage
async def calls_by_twos(io, flow):
    while True:
        await io.peek()
        await io.callpipe("*:" | first(2) | flow | "*:")


@pf.stage
async def calls_for_each(io, flow):
    async for record in io:
        await io.callpipe(pf.source([record]) | flow | "*:")


@pf.stage
async def adds(io, flow, start, end, then_shorts):
    io.addpipe(f"*.{start}:" | flow | f"*.{end}:")
    if then_shorts:
        io.short()
    else:
        await pass_all(io)


async def later(record):
    for _ in range(record % 3):
        await anyio.lowlevel.checkpoint()
    return record


LEAVES = null(), shorts(), in_child(), offers(), pf.map(later), pf.pipe("copy"), pf.pipe("elastic")
SIDES = st.sampled_from([("input", "input"), ("output", "output"), ("input", "output")])
FLOWS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.builds(pf.Flow.__or__, inner, inner),
        *(inner.map(caller) for caller in (calls_once, calls_by_twos, calls_for_each)),
        st.builds(
            lambda flow, sides, short: adds(flow, *sides, short), inner, SIDES, st.booleans()
        ),
        inner.map(lambda flow: pf.pool(flow, 3, window=2)),
        inner.map(lambda flow: pf.pool(flow, 1, max_processes=3)),
    ),
    max_leaves=4,
)


async def run(flow, ending, at, plain):
    def check(record):
        if ending == "error" and record == at % 8:
            raise ValueError
        return record

    got, fates = [], {}
    whole = with_receipts(range(8), fates) | flow | pf.map(check)
    if ending == "take":
        whole |= first(at % 8)
    with no_task_left(), anyio.fail_after(20), capture_logs():
        try:
            async with (whole | pf.map(got.append)).start(plain=plain) as running:
                if ending == "cancel":
                    for _ in range(at):
                        await anyio.lowlevel.checkpoint()
                    running.cancel()
                await running
        except pf.StageError as error:
            assert (ending, type(error.__cause__)) == ("error", ValueError)
    assert got == list(range(len(got)))
    assert set(got) <= set(fates)
    assert {record for record, fate in fates.items() if isinstance(fate, str)} <= set(got)
    if ending == "end":
        assert fates == dict.fromkeys(range(8), "done")


@pytest.mark.parametrize("library", ["asyncio", "trio"])
@examples(120)
@given(FLOWS, st.sampled_from(["end", "error", "take", "cancel"]), st.integers(0, 24))
def test_no_rewiring_reorders_or_falsely_acknowledges(library, flow, ending, at):
    for plain in False, True:
        anyio.run(run, flow, ending, at, plain, backend=library)
