"""The interruption sweep: one flow, interrupted at step 1, then at step 2, until it ends first.

A step is a call of any function in the flow, or one of the few passes of the event loop that
follow such a call. After each run, every receipt has settled once; each that succeeded belongs to
a record whose results all arrived; nothing hangs; and no task or resource is left.
"""

import itertools
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import anyio
from structlog.testing import capture_logs
from support.engine import no_task_left, once

import pipeflow as pf

RECORDS = [(number,) for number in range(5)]
PASSES = 4  # of the event loop, after a call
HANG = 20


class Injected(Exception):
    pass


class Trial:
    """One run, and the interruption that happens at its step `at`."""

    def __init__(self, block, plain, interruption, at):
        self.block, self.plain, self.interruption, self.at = block, plain, interruption, at
        self.steps = self.resources = 0
        self.actions = {}  # by interruption
        self.failed_on = None
        self.errors_flow_failed = False
        self.given = []  # the records that the source has parted with
        self.succeeded = {}  # by record, for each that has settled
        self.arrived = []
        self._stirred = anyio.Event()

    @property
    def is_interrupted(self):
        return self.steps >= self.at

    def step(self, record=None):
        self._count()
        self._stirred.set()
        if record and self.has("error") and self.failed_on is None:
            self.failed_on = record[:1]
            raise Injected

    def has(self, interruption):
        return self.interruption == interruption and self.is_interrupted

    def _count(self):
        self.steps += 1
        if self.steps == self.at and self.interruption in self.actions:
            self.actions[self.interruption]()

    async def count_passes(self):
        while True:
            self._stirred = anyio.Event()
            for _ in range(PASSES):
                await anyio.lowlevel.checkpoint()
                self._count()
            await self._stirred.wait()

    def settle(self, record, succeeded):
        self.succeeded.setdefault(record, []).append(succeeded)

    def results_of(self, records):
        return [result for record in records for result in self.block.model(record)]

    def check_whole(self, got, records):
        expected = self.results_of(records)
        assert got == expected if self.block.ordered else Counter(got) == Counter(expected)


# Sources


def windowed(t, records=RECORDS):
    async def source(io):
        window = pf.Window(io, 100, lambda receipt: t.settle(receipt.tag, receipt.error is None))
        for record in records:
            await anyio.lowlevel.checkpoint()
            t.step()
            if io.stopping:
                break
            receipt = await window.receipt(record)
            t.given.append(record)
            await io.output(record, receipt=receipt)
        io.sever_output()
        await window.drain()

    return once(source, acknowledges=True, ends=lambda: True)


async def with_receipts(t):
    await run_flow(t, windowed(t))
    assert set(t.succeeded) == set(t.given)


async def merged(t):
    await run_flow(t, pf.merge(windowed(t, RECORDS[::2]), windowed(t, RECORDS[1::2])), False)
    assert set(t.succeeded) == set(t.given)


async def acknowledged(t):
    async def messages():
        for record in RECORDS:
            await anyio.lowlevel.checkpoint()
            t.step()
            t.given.append(record)
            yield record

    async def ack(record):
        await anyio.lowlevel.checkpoint()
        t.settle(record, True)

    def nack(record, error):
        if "when the message came" in str(error):  # it went back without entering the flow
            t.given.remove(record)
        else:
            t.settle(record, False)

    await run_flow(t, pf.source(messages(), ack=ack, nack=nack), is_endless=True)
    assert set(t.succeeded) == set(t.given)


async def checkpointed_by_key(t):
    await checkpointed(t, key=str)


async def checkpointed(t, key=None):
    lines = [str(number) for (number,) in RECORDS]

    async def rows():
        for line in lines:
            await anyio.lowlevel.checkpoint()
            t.step()
            t.given.append((int(line),))
            yield line

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.state")
        source = pf.source(rows(), checkpoint=path, key=key)
        await run_flow(t, source | pf.map(lambda line: (int(line),)))
        again = []
        await (pf.source(lines, checkpoint=path, key=key) | pf.map(again.append)).run()
    for line in lines:
        t.settle((int(line),), line not in again)


async def threaded(t):
    def rows():
        for record in RECORDS:
            t.given.append(record)
            yield record

    await run_flow(t, pf.source(rows(), executor="thread"))


async def run_flow(t, source, in_order=True, is_endless=False):
    async def reader(io):
        while not t.has("reader ends"):
            t.step(record := await io.read())
            t.arrived.append(record)

    flow = source | t.block.make(t) | once(reader, outputs=0, discards_output=False)
    try:
        with anyio.CancelScope() as scope:
            async with flow.start(plain=t.plain) as run:
                t.actions = {"cancel": run.cancel, "scope": scope.cancel, "stop": run.stop}
                await run
    except pf.StageError as error:
        assert type(error.__cause__) is Injected, error
    else:
        if is_endless and t.errors_flow_failed:  # which is rebuilt, and fails only that record
            assert t.succeeded[t.failed_on] == [False], "the error was lost"
        else:
            assert t.failed_on is None, "the error was lost"
    if not t.is_interrupted:
        assert sorted(t.given) == RECORDS
    if t.has("stop") or not t.is_interrupted:
        if in_order:
            t.check_whole(t.arrived, t.given)
        assert Counter(t.arrived) == Counter(t.results_of(t.given))
        assert all(fates == [True] for fates in t.succeeded.values())


# Services


async def called(t):
    async def ask(service, record, results):
        results += await service.call_all(record)

    await run_service(t, ask)


async def streamed(t):
    async def ask(service, record, results):
        async with service.stream(record) as stream:
            async for result in stream:
                t.step()
                results.append(result)

    await run_service(t, ask)


async def run_service(t, ask):
    leaving, errors = anyio.CancelScope(), {}

    async def caller(service, record):
        results = []
        with leaving if record == RECORDS[1] else nullcontext():
            try:
                await ask(service, record, results)
            except (pf.StageError, pf.Unfinished, pf.ServiceClosed) as error:
                errors[record] = error
            else:
                t.check_whole(results, [record])

    async with t.block.make(t).service(plain=t.plain) as service:
        run = service.run
        t.actions = {"cancel": run.cancel, "stop": run.stop, "caller leaves": leaving.cancel}
        async with anyio.create_task_group() as callers:
            for record in RECORDS:
                callers.start_soon(caller, service, record)
        for record, error in errors.items():
            if isinstance(error, pf.StageError):
                assert type(error.__cause__) is Injected, error
                assert record == t.failed_on or t.block.shares_fate, "another caller's error"
            elif t.has("error"):
                assert type(error) is pf.Unfinished, error
                assert t.block.shares_fate, error
                assert record != t.failed_on, "its own error was kept from it"
            else:
                assert t.has("cancel") or (t.has("stop") and type(error) is pf.ServiceClosed), error
        if t.interruption in ("error", "caller leaves"):
            t.actions, t.at = {}, t.at if t.is_interrupted else float("inf")
            t.failed_on = t.failed_on or ()
            await caller(service, (9,))  # The service has come to no harm.
            assert (9,) not in errors
    assert service.pending == 0


IN_FLOWS = "cancel", "scope", "stop", "error", "reader ends"
IN_SERVICES = "cancel", "stop", "error", "caller leaves"
DRIVERS = {
    with_receipts: IN_FLOWS,
    merged: IN_FLOWS,
    acknowledged: IN_FLOWS,
    checkpointed: IN_FLOWS,
    checkpointed_by_key: IN_FLOWS,
    threaded: ("stop", "cancel"),
    called: IN_SERVICES,
    streamed: IN_SERVICES,
}


def fits(block, driver):
    if driver in (checkpointed, checkpointed_by_key, acknowledged):
        return not block.is_positional
    return not (block.needs_more and DRIVERS[driver] is IN_SERVICES)


async def attempt(block, driver, plain, interruption, at):
    """True if the flow was still running at step `at`."""
    t = Trial(block, plain, interruption, at)
    try:
        with no_task_left(), capture_logs(), anyio.fail_after(HANG):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(t.count_passes)
                await driver(t)
                tasks.cancel_scope.cancel()
        assert t.resources == 0
        for record, fates in t.succeeded.items():
            missing = Counter(block.model(record)) - Counter(t.arrived)
            assert fates == [False] or (fates == [True] and not missing), (record, fates, missing)
    except BaseException as error:
        mode = "plain" if plain else "fast"
        error.add_note(f"{block.name}; {driver.__name__}, {mode}; {interruption} at step {at}")
        raise
    return t.is_interrupted


async def sweep(block, driver, plain, interruptions=None, stride=1, first=1):
    for interruption in interruptions or DRIVERS[driver]:
        for at in itertools.count(first, stride):
            if not await attempt(block, driver, plain, interruption, at):
                break
