import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio.testing

import pipeflow as pf


def on_a_fake_clock(flow):
    return trio.run(flow.collect, clock=trio.testing.MockClock(autojump_threshold=0))


def now(record):
    return anyio.current_time()


def test_no_interval_has_more_than_its_allowance():
    async def bursts():
        for pause in 0, 0.75, 0.5, 0, 0, 0:
            await anyio.sleep(pause)
            yield None

    times = on_a_fake_clock(pf.source(bursts()) | pf.throttle(2, per=1) | pf.map(now))
    assert times == [0, 0.75, 1.25, 1.75, 2.25, 2.75]


def test_a_pools_processes_share_the_allowance():
    flow = pf.source(range(9)) | pf.pool(pf.throttle(3, per=10) | pf.map(now), 8)
    for _ in range(2):
        assert sorted(on_a_fake_clock(flow)) == [0] * 3 + [10] * 3 + [20] * 3


def fails_once(times):
    seen = set()

    def attempt(record):
        times.append(anyio.current_time())
        if record not in seen:
            seen.add(record)
            raise ConnectionError

    return pf.map(attempt, retry=pf.Retry(delay=0))


@pytest.mark.parametrize(
    "shape",
    [
        lambda throttle, work: throttle | work,
        lambda throttle, work: pf.pool(throttle | pf.map(str) | work, 4),
        lambda throttle, work: throttle | pf.pool(work, 8),
    ],
)
def test_retries_use_the_allowance(shape):
    times = []
    on_a_fake_clock(pf.source(range(6)) | shape(pf.throttle(3, per=10), fails_once(times)))
    assert Counter(times) == {0: 3, 10: 3, 20: 3, 30: 3}


async def test_retries_use_the_allowance_in_a_service():
    times = []
    async with pf.pool(pf.throttle(1, per=0.05) | fails_once(times), 2).service() as service:
        began = anyio.current_time()
        await service.call("a")
    assert times[1] - began >= 0.05


async def test_a_throttle_does_not_delay_the_record():
    assert not (await pf.testing.probe(pf.throttle(2, per=0.01), range(5))).delays


@pytest.mark.parametrize(
    ("arguments", "error"), [((0,), ValueError), ((0.5,), TypeError), ((1, 0), ValueError)]
)
def test_a_rate_that_passes_nothing_is_refused(arguments, error):
    with pytest.raises(error, match=r"at least 1|above 0"):
        pf.throttle(*arguments)


def in_turn(*records):
    """Trio would start a pool's processes in any order."""

    async def each():
        for record in records:
            yield record
            await anyio.wait_all_tasks_blocked()

    return pf.source(each())


def stamp(record):
    return record, anyio.current_time()


def test_a_record_uses_as_much_as_it_costs_and_small_ones_do_not_starve_a_large_one():
    flow = in_turn(6, 9, 1, 0, 2.5) | pf.pool(pf.throttle(10, cost=float) | pf.map(stamp), 5)
    assert on_a_fake_clock(flow) == [(6, 0), (9, 1), (1, 1), (0, 1), (2.5, 2)]


@pytest.mark.parametrize(
    ("cost", "reason"),
    [(11, "more than the whole allowance of 10"), (-1, "at least 0"), ("1", "a number, not a str")],
)
async def test_a_cost_that_cannot_be_met_is_an_error(cost, reason):
    with pytest.raises(pf.StageError, match=reason):
        await (pf.source([cost]) | pf.throttle(10, cost=lambda record: record)).run()


def first(word):
    return word[0]


def test_a_key_that_must_wait_holds_up_no_other():
    words = pf.source(["a1", "a2", "a3", "b1", "b2", "c1"])
    passed = on_a_fake_clock(words | pf.throttle(1, key=first) | pf.map(stamp))
    assert passed == [("a1", 0), ("b1", 0), ("c1", 0), ("a2", 1), ("b2", 1), ("a3", 2)]


def test_keys_work_within_a_pool():
    work = pf.throttle(1, key=first) | pf.map(stamp)
    passed = on_a_fake_clock(in_turn("a1", "a2", "b1", "b2") | pf.pool(work, 4))
    assert passed == [("a1", 0), ("a2", 1), ("b1", 0), ("b2", 1)]


def test_a_key_that_waits_keeps_none_of_an_allowance_that_all_keys_share():
    work = pf.throttle(2) | pf.throttle(1, per=10, key=first) | pf.map(stamp)
    for flow in work, pf.pool(work, 5):
        passed = on_a_fake_clock(in_turn("a1", "a2", "a3", "b1", "c1") | flow)
        assert dict(passed) == {"a1": 0, "b1": 0, "c1": 1, "a2": 10, "a3": 20}


def test_records_do_not_bunch_between_two_throttles():
    work = pf.throttle(2) | pf.throttle(10, per=5, cost=float) | pf.map(now)
    times = on_a_fake_clock(in_turn(10, *[1] * 6) | pf.pool(work, 8))
    assert times == [0, 5, 5, 6, 6, 7, 7]


@pytest.mark.parametrize("between", [pf.pipe("copy"), pf.map(str)], ids=["same", "changed"])
def test_a_retry_costs_what_its_record_did(between):
    times = []
    work = pf.throttle(10, cost=lambda number: number + 0) | between | fails_once(times)
    on_a_fake_clock(pf.source([6]) | pf.pool(work, 2))
    assert times == [0, 1]


def test_a_retry_is_not_charged_as_a_later_and_cheaper_record():
    times = []

    async def call(text):
        await anyio.sleep(0.25)
        if text == "6":
            times.append(anyio.current_time())
            if len(times) == 1:
                raise ConnectionError

    calls = pf.pool(pf.map(call, retry=pf.Retry(delay=0)), 2)
    on_a_fake_clock(pf.source([6, 1]) | pf.throttle(10, cost=int) | pf.map(str) | calls)
    assert times == [0.25, 1.25]


def test_a_retry_keeps_its_key_past_a_filter():
    times = []
    flow = pf.source("ab") | pf.throttle(1, key=str) | pf.filter(bool)
    on_a_fake_clock(flow | pf.pool(fails_once(times), 2))
    assert sorted(times) == [0, 0, 1, 1]


async def test_a_record_that_is_put_aside_keeps_its_receipt_and_a_bad_one_fails_alone():
    async with pf.throttle(1, per=0.05, key=first).service() as service:
        results = []

        async def call(word):
            try:
                results.append(await service.call(word))
            except pf.StageError as error:
                results.append(type(error.__cause__))

        async with anyio.create_task_group() as group:
            for word in "a1", "a2", "", "a3":
                group.start_soon(call, word)
    assert set(results) == {"a1", "a2", "a3", IndexError}


def test_runs_share_one_throttle_whatever_their_threads_and_event_loops():
    flow = pf.source(range(5)) | pf.throttle(5, per=0.2) | pf.map(lambda _: time.monotonic())
    began = time.monotonic()
    with ThreadPoolExecutor(3) as threads:
        runs = threads.map(lambda name: flow.collect_sync(backend=name), ["asyncio", "trio"] * 2)
        times = sorted(each for run in runs for each in run)
    assert all(each - began >= 0.19 * (place // 5) for place, each in enumerate(times))


def test_idle_keys_take_no_memory():
    sizes = []

    async def hosts():
        for number in range(6001):
            if number % 100 == 0:
                await anyio.sleep(1)
                sizes.append(tracemalloc.get_traced_memory()[0])
            yield number

    tracemalloc.start()
    try:
        on_a_fake_clock(pf.source(hosts()) | pf.throttle(1, key=int) | pf.filter(lambda _: False))
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[10] < 200_000


def test_a_key_that_waits_takes_no_more_processes_than_it_may():
    work = pf.throttle(1, key=first) | pf.map(stamp)
    for flow in work, pf.subroutine("polite", "*:" | work | "*:")():
        pool = pf.pool(flow, 2, key=first, per_key=1)
        passed = on_a_fake_clock(in_turn("a1", "a2", "a3", "a4", "b1") | pool)
        assert dict(passed) == {"a1": 0, "a2": 1, "a3": 2, "a4": 3, "b1": 0}
