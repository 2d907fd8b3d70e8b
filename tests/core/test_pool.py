import collections
import contextvars
import itertools
import random

import anyio
import pytest
from structlog.testing import capture_logs
from support.engine import first, gather, no_task_left, null, once, until, with_receipts

import pipeflow as pf


async def jitter(record):
    for _ in range(random.Random(repr(record)).randrange(12)):
        await anyio.lowlevel.checkpoint()
    return record


async def reads_first(io):
    while True:
        await io.output(await jitter(await io.read()))


async def writes_many(io):
    async for record in io:
        for _ in range(record % 3):
            await io.output(await jitter(record))


@pytest.mark.parametrize(
    ("flow", "expected"),
    [
        (pf.map(jitter), list(range(60))),
        (pf.map(jitter) | pf.filter(lambda n: n % 5 == 0), list(range(0, 60, 5))),
        (once(reads_first), list(range(60))),
        ("elastic" | pf.map(jitter), list(range(60))),
        (once(writes_many), [n for n in range(60) for _ in range(n % 3)]),
        (pf.pool(pf.map(jitter), 2), list(range(60))),
    ],
    ids=["map", "filter", "read", "elastic", "many", "nested"],
)
@pytest.mark.parametrize("window", [None, 3])
async def test_results_come_in_the_order_of_their_inputs(plain, flow, expected, window):
    pool = pf.pool(flow, 5, window=window)
    assert await (pf.source(range(60)) | pool).collect(plain=plain) == expected


async def test_the_processes_work_at_once_and_an_unordered_pool_waits_for_none(plain):
    turns = [anyio.Event() for _ in range(4)]

    async def in_reverse(number):
        if number < 3:
            await turns[number + 1].wait()
        return number

    flow = pf.source(range(4)) | pf.pool(pf.map(in_reverse), 4, ordered=False)
    flow |= pf.map(lambda number: turns[number].set() or number)
    assert await flow.collect(plain=plain) == [3, 2, 1, 0]


async def test_a_slow_record_holds_the_pool_to_its_window(plain):
    started, release = [], anyio.Event()

    async def work(number):
        started.append(number)
        if not number:
            await release.wait()
        return number

    pool = pf.pool(pf.map(work) | pf.filter(lambda n: n != 1), 4, window=10)
    got = []
    async with (pf.source(itertools.count()) | pool | first(20) | gather(got)).start(
        plain=plain
    ) as run:
        await until(lambda: len(started) >= 10)
        await anyio.wait_all_tasks_blocked()
        assert (len(started), got) == (10, [])
        release.set()
        await run
    assert got == [0, *range(2, 21)]


@pytest.mark.parametrize("count", [4, 10, 100])
async def test_an_error_in_one_process_ends_the_run(plain, count):
    async def work(number):
        if number == 3:
            raise ValueError("three")
        await anyio.sleep_forever()

    with no_task_left(), pytest.raises(pf.StageError, match=r"map\(work\).*three"):
        await (pf.source(range(count)) | pf.pool(pf.map(work), 4)).collect(plain=plain)


@pytest.mark.parametrize("ordered", [True, False])
async def test_an_isolated_error_fails_one_record_and_rebuilds_its_process(plain, ordered):
    settled = {}
    pool = pf.pool(
        pf.map(jitter) | pf.map(lambda n: n // (n % 3 != 0)), 2, ordered, on_error="isolate"
    )
    with capture_logs() as logs:
        results = await (with_receipts(range(30), settled) | pool).collect(plain=plain)
    assert sorted(results) == [n for n in range(30) if n % 3]
    assert {n for n, fate in settled.items() if fate != "done"} == set(range(0, 30, 3))
    assert isinstance(settled[3].__cause__, ZeroDivisionError) and len(logs) == 10


async def test_processes_flush_at_end_of_file(plain):
    async def total(io):
        await io.output(sum([record async for record in io]))

    results = await (pf.source(range(100)) | pf.pool(once(total), 3)).collect(plain=plain)
    assert len(results) == 3 and sum(results) == 4950


async def test_a_process_that_ends_is_replaced_and_no_record_is_lost(plain):
    pool = pf.pool(first(2), 3)
    assert await (pf.source(range(20)) | pool).collect(plain=plain) == list(range(20))
    assert await (pf.source(itertools.count()) | pf.pool(first(0), 3)).collect(plain=plain) == []


async def test_receipts_pass_through_a_pool_and_its_tickets_do_not(plain):
    async def keeps_all(io):
        async for _ in io:
            assert len(io.receipts()) == 1
            io.hold()
        assert set(settled.values()) == {"dropped"}
        io.release()

    settled = {}
    pool = pf.pool(pf.map(jitter) | pf.filter(lambda n: n % 2), 3, window=4)
    await (with_receipts(range(20), settled) | pool | once(keeps_all)).run(plain=plain)
    assert settled == {n: "done" if n % 2 else "dropped" for n in range(20)}


async def test_a_sink_in_a_pool_that_is_last_is_the_end_of_the_flow(plain):
    settled, got = {}, []
    pool = pf.pool(pf.filter(bool) | gather(got), 2)
    await (with_receipts(range(3), settled) | pool).run(plain=plain)
    assert (sorted(got), settled) == ([1, 2], {0: "dropped", 1: "done", 2: "done"})


@pytest.mark.parametrize("ordered", [True, False])
async def test_records_with_one_key_are_handled_one_at_a_time_in_order(plain, ordered):
    busy, seen = set(), collections.defaultdict(list)

    async def work(number):
        assert number % 3 not in busy
        busy.add(number % 3)
        seen[number % 3].append(await jitter(number))
        busy.remove(number % 3)
        return number

    pool = pf.pool(pf.map(work), 5, ordered, window=8, key=lambda n: n % 3)
    results = await (pf.source(range(60)) | pool).collect(plain=plain)
    assert (results if ordered else sorted(results)) == list(range(60))
    assert seen == {key: list(range(key, 60, 3)) for key in range(3)}


async def test_a_pool_grows_while_work_waits_and_shrinks_again(plain, monkeypatch):
    monkeypatch.setattr("pipeflow.compose.pool.dealer.IDLE_SECONDS", 0.01)
    send, receive = anyio.create_memory_object_stream(100)
    started, done = [], []

    async def work(gate):
        started.append(gate)
        await gate.wait()

    flow = pf.source(receive) | pf.pool(pf.map(work), 2, max_processes=10) | gather(done)
    with send, receive:
        async with flow.start(plain=plain) as run:
            for lap in 1, 2:
                gate = anyio.Event()
                for _ in range(15):
                    send.send_nowait(gate)
                await until(lambda: started.count(gate) == 10)  # noqa: B023
                assert run._engine.pools[0].size == 10
                gate.set()
                await until(lambda: len(done) == 15 * lap and run._engine.pools[0].size == 2)  # noqa: B023


async def test_a_rebuilt_process_starts_from_the_context_of_the_flow(plain):
    variable = contextvars.ContextVar("variable")
    variable.set("flow")

    async def once_only(io):
        await io.peek()
        await io.output(variable.get())
        variable.set("request")
        io.consume()

    flow = pf.source(range(4)) | null() | pf.pool(once(once_only), 1)
    assert await flow.collect(plain=plain) == ["flow"] * 4


async def test_a_pool_still_grows_when_work_comes_as_processes_retire(plain, monkeypatch):
    monkeypatch.setattr("pipeflow.compose.pool.dealer.IDLE_SECONDS", 0.0002)
    send, receive = anyio.create_memory_object_stream(100)
    started = []

    async def work(gate):
        started.append(gate)
        await gate.wait()

    with send, receive:
        flow = pf.source(receive) | pf.pool(pf.map(work), 1, max_processes=6)
        async with flow.start(plain=plain) as run:
            for pause in range(30):
                gate = anyio.Event()
                for _ in range(6):
                    send.send_nowait(gate)
                await until(lambda: started.count(gate) == 6)  # noqa: B023
                gate.set()
                for _ in range(pause):
                    await anyio.lowlevel.checkpoint()
            await run.stop()


async def test_a_record_that_a_failed_process_never_saw_goes_to_its_successor(plain):
    async def reads(io):
        while True:
            record = await io.read()
            await anyio.wait_all_tasks_blocked()
            await io.output(6 // record)

    pool = pf.pool(once(reads), 1, on_error="isolate")
    with capture_logs():
        assert await (pf.source([6, 0, 3]) | pool).collect(plain=plain) == [1, 2]


async def test_end_of_file_from_a_function_is_an_error(plain):
    def until_three(number):
        if number == 3:
            raise pf.EndOfFile
        return number

    flow = pf.source(itertools.count()) | pf.pool(pf.map(until_three), 1)
    with pytest.raises(pf.StageError, match=r"until_three.*EndOfFile"):
        await flow.collect(plain=plain)


async def test_a_later_result_never_blocks_the_process_that_has_the_oldest(plain):
    second_is_out = anyio.Event()

    async def pages(count):
        if count == 1:
            await second_is_out.wait()
        for page in range(count):
            yield page
        second_is_out.set()

    inner = pf.pool(pf.flat_map(pages), 2, ordered=False) | pf.pool(pf.map(str), 8)
    results = await (pf.source([1, 50]) | pf.pool(inner, 1, window=4)).collect(plain=plain)
    assert results == ["0", *map(str, range(50))]


async def test_a_keyed_pool_within_a_pool_finishes():
    inner = pf.pool(pf.flat_map(lambda n: [n] * 10), 2, key=lambda n: "same")
    results = await (pf.source(range(3000)) | pf.pool(inner, 4)).collect()
    assert results == [n for n in range(3000) for _ in range(10)]


@pytest.mark.parametrize("within", [None, 1000])
@pytest.mark.parametrize("grows", [False, True])
async def test_batches_may_hold_more_than_the_window(plain, within, grows):
    batches = pf.filter(lambda n: n % 7) | pf.map_batch(jitter, 50, within)
    pool = pf.pool(batches, 4, window=8, max_processes=8 if grows else 4)
    results = await (pf.source(range(700)) | pool).collect(plain=plain)
    assert results == [n for n in range(700) if n % 7]


async def test_a_keyed_service_answers_each_call_when_it_is_done(plain):
    answered = []

    async def call(number):
        answered.append(await service.call(number))

    flow = pf.pool(pf.map(jitter), 4, ordered=False, key=lambda n: "same")
    async with flow.service(plain=plain) as service, anyio.create_task_group() as callers:
        for number in range(50):
            callers.start_soon(call, number)
            await until(lambda: service.pending + len(answered) > number or not number)  # noqa: B023
    assert sorted(answered) == list(range(50)) and answered.index(0) < 10


async def test_an_async_key_is_refused(plain):
    async def key(record):
        return record

    with pytest.raises(TypeError, match="not async"):
        pf.pool(pf.map(str), 2, key=key)
    pool = pf.pool(pf.map(str), 2, key=lambda record: key(record))
    with pytest.raises(pf.StageError, match="not async"):
        await (pf.source([1]) | pool).collect(plain=plain)


async def test_counts_show_the_pool_and_its_dealing(plain):
    flow = pf.source(range(9)) | pf.pool(pf.filter(bool), 3) | gather([])
    async with flow.start(plain=plain) as run:
        await run
    assert {("pool(3)", 9, 8), ("deal", 9, 9), ("filter(bool)", 9, 8)} <= set(run.counts())


async def test_a_record_on_which_a_fused_map_fails_is_not_counted_as_written(plain):
    flow = pf.map(str.strip) | pf.map(int) | pf.map(abs)
    with capture_logs():
        pool = pf.pool(flow, 1, on_error="isolate")
        async with (pf.source(["1", "x"]) | pool | gather([])).start(plain=plain) as run:
            await run
    counts = {name: (taken, written) for name, taken, written, *_ in run.counts()}
    assert (counts["map(int)"], counts["map(abs)"]) == ((2, 1), (1, 1))
