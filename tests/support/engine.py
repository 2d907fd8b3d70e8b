"""Small stages for the engine's tests."""

import asyncio
from contextlib import contextmanager

import anyio
import sniffio
import trio
from structlog.testing import capture_logs

import pipeflow as pf


def once(function, **traits):
    """A flow of one stage, from an async function of `io`."""
    return pf.stage(**traits)(function)()


@pf.stage(delay=pf.Delay.NONE)
async def null(io):
    async for record in io:
        await io.output(record)


@pf.stage
async def first(io, count):
    for _ in range(count):
        await io.output(await io.peek())
        io.consume()


@pf.stage
async def gather(io, into):
    async for record in io:
        into.append(record)


@pf.stage
async def with_receipts(io, records, settled):
    """A source. `settled` gets each record's fate: "done", "dropped" or the error."""

    def note(receipt):
        assert receipt.tag not in settled
        settled[receipt.tag] = receipt.error or ("done" if receipt.reached_end else "dropped")

    window = pf.Window(io, 1000, note)
    for record in records:
        await io.output(record, receipt=await window.receipt(record))
    io.sever_output()
    await window.drain()


async def counting(log=None):
    number = 0
    try:
        while True:
            if log is not None:
                log.append(number)
            yield number
            number += 1
    finally:
        if log is not None:
            log.append("closed")


async def until(condition):
    with anyio.fail_after(10):
        while not condition():
            await anyio.lowlevel.checkpoint()


def _tasks():
    if sniffio.current_async_library() == "asyncio":
        return asyncio.all_tasks()
    found = [trio.lowlevel.current_root_task()]
    for task in found:
        for nursery in task.child_nurseries:
            found += nursery.child_tasks
    return set(found)


@contextmanager
def no_task_left():
    before = _tasks()
    yield
    assert _tasks() <= before


async def warnings_of(flow, plain):
    """Run until something is logged."""
    with capture_logs() as logs:
        async with flow.start(plain=plain) as run:
            await until(lambda: logs)
            run.cancel()
    return logs
