"""`pool(flow, "auto")` as a whole. Most tests run on trio's simulated clock."""

import itertools
import random
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import pytest
import trio.testing
from support.engine import with_receipts

import pipeflow as pf
from pipeflow.compose.pool import sizing
from pipeflow.observe import jeremy

TRIP = 0.05


def simulate(main):
    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


class Service:
    """Past its capacity it queues calls, or refuses them. A negative record is a bad one."""

    def __init__(self, capacity, refuses=False):
        self.slots, self.refuses = anyio.Semaphore(capacity), refuses
        self.rng, self.tally, self.at_once, self.most = random.Random(5), Counter(), 0, 0

    async def call(self, record):
        self.at_once += 1
        self.most = max(self.most, self.at_once)
        try:
            if self.refuses and not self.slots.value:
                await anyio.sleep(TRIP / 20)
                self.tally["refused"] += 1
                raise ConnectionRefusedError
            async with self.slots:
                await anyio.sleep(TRIP * self.rng.uniform(0.3, 1.7))
        finally:
            self.at_once -= 1
        self.tally["served"] += 1
        if record < 0:
            raise ValueError(record)
        return record


def sized(run):
    (row,) = (row for row in run.counts() if row.processes)
    return row


async def settle(flow, service, trips=100):
    """The pool's row of the counts. The service's figures are for the `trips` after as many."""
    async with flow.start() as run:
        await anyio.sleep(trips * TRIP)
        service.tally.clear()
        service.most = 0
        await anyio.sleep(trips * TRIP)
        row = sized(run)
        run.cancel()
    return row


def forever():
    return pf.source(itertools.count())


@pytest.mark.parametrize("ordered", [True, False])
def test_it_finds_the_knee_and_keeps_order(ordered):
    async def main():
        service, results = Service(12), []
        pool = pf.pool(pf.map(service.call), "auto", ordered)
        await settle(forever() | pool | pf.map(results.append), service)
        assert service.tally["served"] >= 0.9 * 12 * 100
        assert service.most <= 24
        assert (results == list(range(len(results)))) == ordered

    simulate(main)


WAYS_TO_FAIL = {
    "isolated": lambda call: pf.pool(pf.map(call), "auto", on_error="isolate"),
    "retried": lambda call: pf.pool(pf.map(call, retry=pf.Retry(50, delay=TRIP)), "auto"),
    "diverted": lambda call: pf.pool(pf.map(call, errors=pf.map(id)), "auto"),
}


@pytest.mark.parametrize("way", ["isolated", "retried", "diverted"])
def test_it_backs_off_however_the_failures_are_handled(way):
    async def main():
        service = Service(10, refuses=True)
        await settle(forever() | WAYS_TO_FAIL[way](service.call), service)
        assert service.tally["refused"] < 0.05 * service.tally["served"]
        assert service.tally["served"] >= 0.85 * 10 * 100

    simulate(main)


@pytest.mark.parametrize("way", ["isolated", "diverted"])
def test_bad_records_do_not_shrink_it(way):
    async def main():
        service = Service(10)
        records = pf.source(itertools.cycle([1, 2, 3, 4, -5]))
        await settle(records | WAYS_TO_FAIL[way](service.call), service)
        assert service.tally["served"] >= 0.9 * 10 * 100

    simulate(main)


def test_a_service_call_that_fails_counts_too():
    async def main():
        backend = Service(6, refuses=True)

        async def caller(service):
            while True:
                try:
                    await service.call(1)
                except pf.StageError:
                    pass

        async with (
            pf.pool(pf.map(backend.call), "auto").service() as service,
            anyio.create_task_group() as callers,
        ):
            for _ in range(40):
                callers.start_soon(caller, service)
            await anyio.sleep(100 * TRIP)
            backend.tally.clear()
            await anyio.sleep(100 * TRIP)
            assert backend.tally["refused"] < 0.05 * backend.tally["served"]
            assert sized(service).processes <= 7
            callers.cancel_scope.cancel()

    simulate(main)


async def slowly(record):
    await anyio.sleep(TRIP / 3)
    return record


@pytest.mark.parametrize(
    "shape",
    [
        lambda call: pf.map(slowly) | pf.pool(call, "auto"),
        lambda call: pf.pool(call, "auto") | pf.map(slowly),
        lambda call: pf.pool(call, "auto", ordered=False) | pf.map(slowly),
        lambda call: pf.throttle(round(3 / TRIP)) | pf.pool(call, "auto"),
        lambda call: pf.pool(pf.throttle(round(3 / TRIP)) | call, "auto"),
    ],
    ids=["source", "consumer", "unordered consumer", "throttle before", "throttle within"],
)
def test_it_does_not_grow_for_nothing(shape):
    async def main():
        service = Service(10_000)
        row = await settle(forever() | shape(pf.map(service.call)), service)
        assert service.tally["served"] >= 0.88 * 3 * 100
        assert row.processes <= 12

    simulate(main)


async def test_it_does_not_grow_for_work_that_needs_only_the_processor():
    work = pf.map(lambda record: sum(range(20_000)))
    async with (pf.source(range(300)) | pf.pool(work, "auto")).start() as run:
        await run.wait()
    assert sized(run).processes <= 2 * sizing.FIRST_SIZE


def test_records_that_are_filtered_or_batched_do_not_hide_the_calls():
    async def main():
        service = Service(8)

        async def insert(batch):
            await service.call(0)

        process = pf.filter(lambda record: record % 2) | pf.batch(10) | pf.map(insert)
        row = await settle(forever() | pf.pool(process, "auto", ordered=False), service)
        assert service.tally["served"] >= 0.9 * 8 * 100
        assert row.processes <= 16

    simulate(main)


def test_keys_and_receipts_are_as_in_any_pool():
    async def main():
        service, busy, seen, settled = Service(5), set(), [], {}

        async def call(record):
            assert record % 23 not in busy
            busy.add(record % 23)
            seen.append(await service.call(record))
            busy.remove(record % 23)

        pool = pf.pool(pf.map(call), "auto", key=lambda record: record % 23)
        await (with_receipts(range(900), settled) | pool).run()
        assert len(settled) == 900
        assert sorted(seen, key=lambda n: n % 23) == sorted(range(900), key=lambda n: n % 23)

    simulate(main)


@pytest.mark.parametrize("window", [1, 3, 20])
def test_an_ordered_pool_of_batches_never_stalls_as_it_shrinks(window):
    async def main():
        service = Service(1)

        async def spread(batch):
            await service.call(0)
            return [record for record in batch for _ in range(5)]

        pool = pf.pool(pf.batch(3) | pf.flat_map(spread), "auto", window=window)
        results = await (pf.source(range(600)) | pool).collect()
        assert sorted(results) == sorted(list(range(600)) * 5)

    simulate(main)


def test_calls_that_hang_do_not_bring_it_to_a_stop_when_it_shrinks():
    async def main():
        service, finishes = Service(10), []

        async def call(record):
            await (service.call(record) if service.slots.value else anyio.sleep(500 * TRIP))
            finishes.append(anyio.current_time())

        pool = pf.pool(pf.map(call), "auto", ordered=False, max_processes=100)
        await settle(forever() | pool, service)
        assert max(b - a for a, b in itertools.pairwise(finishes)) < 30 * TRIP
        assert service.tally["served"] > 0.6 * 10 * 100

    simulate(main)


def test_counts_and_dumps_give_the_size_and_the_reason():
    async def main():
        pool = pf.pool(pf.map(Service(100).call), "auto", max_processes=9)
        async with (pf.source(range(200)) | pool).start() as run:
            await anyio.sleep(TRIP)
            while sized(run).processes < 9:
                await anyio.sleep(TRIP)
            assert "(size 9: at max_processes)" in jeremy(run)
            await run.wait()
        name, taken, _ = row = sized(run)
        assert (name, taken) == ("pool(auto)", 200)
        assert f"processes={row.processes}, reason={row.reason!r})" in repr(row)

    simulate(main)


@pytest.mark.parametrize(("patience", "started"), [(None, 4), (1, 300)])
def test_only_with_patience_does_it_pass_over_calls_that_never_end(patience, started):
    async def main():
        begun = []

        async def hang(record):
            begun.append(record)
            await anyio.sleep_forever()

        pool = pf.pool(pf.map(hang), "auto", patience=patience, max_processes=300)
        async with (forever() | pool).start() as run:
            await anyio.sleep(10)
            run.cancel()
        assert len(begun) == started

    simulate(main)


async def test_the_stage_takes_auto():
    assert await pf.pipe("literal a b c| split | pool auto xlate upper").collect() == list("ABC")


@pytest.mark.parametrize(
    ("processes", "options"),
    [("many", {}), ("auto", {"max_processes": 0}), (4, {"patience": 1}), ("auto", {"patience": 0})],
)
def test_mistakes_are_refused(processes, options):
    with pytest.raises((TypeError, ValueError), match=r"processes|patience"):
        pf.pool(pf.map(str), processes, **options)


@asynccontextmanager
async def refusing_server(capacity):
    """Yields its port. It answers a connection with "ok", or with "no" if it has too many."""
    serving = 0

    async def handle(stream):
        nonlocal serving
        async with stream:
            if serving >= capacity:
                await stream.send(b"no")
                return
            serving += 1
            await anyio.sleep(0.01)
            serving -= 1
            await stream.send(b"ok")

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(listener.serve, handle)
        yield listener.extra(anyio.abc.SocketAttribute.local_port)
        tasks.cancel_scope.cancel()


@pytest.mark.backends("asyncio", "uvloop", "trio")
async def test_a_real_service_that_refuses_gets_every_record_and_few_calls_fail():
    replies = []

    async def call(record):
        async with await anyio.connect_tcp("127.0.0.1", port) as stream:
            replies.append(reply := await stream.receive())
        if reply != b"ok":
            raise ConnectionRefusedError
        return record

    async with refusing_server(6) as port:
        pool = pf.pool(pf.map(call, retry=pf.Retry(100, delay=0.002, max_delay=0.02)), "auto")
        assert await (pf.source(range(600)) | pool).collect() == list(range(600))
    assert replies[-400:].count(b"no") < 40
