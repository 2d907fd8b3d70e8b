"""A service with more callers than it can answer. The clock is simulated."""

import asyncio
import random
import threading
from collections import Counter, defaultdict

import anyio
import pytest
from support.embedding import outcome, until
from support.simulated_time import both_loops, simulate

import pipeflow as pf

PATIENCE, CAPACITY, SECONDS = 0.25, 40, 3


def taking(seconds):
    async def work(record):
        await anyio.sleep(seconds() if callable(seconds) else seconds)
        return record

    return work


def uneven():
    chance = random.Random(1)
    return pf.pool(pf.map(taking(lambda: 0.05 * chance.uniform(0.2, 1.8))), 2, ordered=False)


# Each can answer CAPACITY calls a second.
FLOWS = {
    "stage": lambda: pf.map(taking(0.025)),
    "slow pool": lambda: pf.pool(pf.map(taking(0.2)), 8),
    "uneven pool": uneven,
    "pool after a map": lambda: pf.map(abs) | pf.pool(pf.map(taking(0.1)), 4),
    "one busy key": lambda: pf.pool(pf.map(taking(0.025)), 8, key=type),
    "batch": lambda: pf.map_batch(taking(0.1), 4, within=0.005),
    "throttle": lambda: pf.pool(pf.throttle(4, per=0.1) | pf.map(taking(0.01)), 4),
}


async def states_timeout(service, record):
    return await service.call(record, timeout=PATIENCE)


async def in_scope(service, record):
    with anyio.fail_after(PATIENCE):
        return await service.call(record)


async def in_asyncio_timeout(service, record):
    async with asyncio.timeout(PATIENCE):
        return await service.call(record)


async def in_wait_for(service, record):
    return await asyncio.wait_for(service.call(record), PATIENCE)


async def hangs_up(service, record):
    """Like a client that disconnects, it gives no sign beforehand."""

    async def hang_up():
        await anyio.sleep(PATIENCE)
        tasks.cancel_scope.cancel()

    result = TimeoutError()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(hang_up)
        result = await outcome(service.call(record))
        tasks.cancel_scope.cancel()
    return result


async def patient(service, record):
    return await service.call(record)


async def patient_within_a_minute(service, record):
    with anyio.fail_after(60):
        return await service.call(record)


async def load(service, caller_of, rate=10 * CAPACITY, seconds=SECONDS):
    """By kind of caller and then of outcome, how long each call took."""
    times = defaultdict(lambda: defaultdict(list))

    async def call(caller, number):
        began = anyio.current_time()
        result = await outcome(caller(service, number))
        assert result == number or isinstance(result, pf.Overloaded | TimeoutError)
        kind = "refused" if isinstance(result, pf.Overloaded) else "late"
        times[caller]["answered" if result == number else kind].append(anyio.current_time() - began)

    async with anyio.create_task_group() as tasks:
        for number in range(int(rate * seconds)):
            tasks.start_soon(call, caller_of(number), number)
            if number % 2:
                await anyio.sleep(2 / rate)
    return times


def under_load(loop, flow, caller_of, **options):
    async def main():
        async with flow.service() as service:
            times = await load(service, caller_of, **options)
        assert service.pending == 0
        return times

    return simulate(loop, main)


@pytest.mark.parametrize("caller", [states_timeout, in_scope, hangs_up])
@pytest.mark.parametrize("name", FLOWS)
def test_at_ten_times_its_capacity_a_service_still_answers_most_of_that(name, caller):
    times = under_load("asyncio", FLOWS[name](), lambda _: caller)
    assert len(times[caller]["answered"]) >= 0.8 * CAPACITY * SECONDS


@pytest.mark.parametrize("caller", [in_asyncio_timeout, in_wait_for])
def test_callers_within_asyncios_timeouts_are_served_as_well(caller):
    times = under_load("asyncio", FLOWS["stage"](), lambda _: caller)
    assert len(times[caller]["answered"]) >= 0.8 * CAPACITY * SECONDS


@both_loops
def test_a_caller_that_states_its_timeout_is_refused_early(loop):
    times = under_load(loop, FLOWS["stage"](), lambda _: states_timeout)[states_timeout]
    assert len(times["answered"]) >= 0.9 * CAPACITY * SECONDS
    assert sum(seconds < 0.005 for seconds in times["refused"]) >= 7 * CAPACITY * SECONDS


@both_loops
@pytest.mark.parametrize("hasty", [states_timeout, in_scope, hangs_up])
def test_patient_callers_among_hasty_ones_are_all_answered_and_soon(loop, hasty):
    others = {0: patient, 25: patient_within_a_minute}
    times = under_load(loop, FLOWS["uneven pool"](), lambda n: others.get(n % 50, hasty))
    for caller in others.values():
        assert times[caller].keys() == {"answered"}
        assert max(times[caller]["answered"]) < 1
    assert sum(len(each["answered"]) for each in times.values()) >= 0.8 * CAPACITY * SECONDS


@both_loops
def test_patient_callers_alone_are_answered_in_order_however_long_they_wait(loop):
    seen = []
    flow = pf.map(taking(0.025)) | pf.map(lambda number: seen.append(number) or number)
    times = under_load(loop, flow, lambda _: patient, rate=400, seconds=0.5)
    assert times[patient].keys() == {"answered"}
    assert sorted(seen) == list(range(200))
    assert all(abs(number - place) <= 1 for place, number in enumerate(seen))  # they come in pairs


BURSTS = {
    "stage": (lambda: pf.map(taking(0.01)), 22),
    "pool": (lambda: pf.pool(pf.map(taking(0.1)), 100), 200),
    "growing pool": (lambda: pf.pool(pf.map(taking(0.1)), 1, max_processes=100), 200),
    "pool after a map": (lambda: pf.map(abs) | pf.pool(pf.map(taking(0.1)), 100), 200),
    "batch": (lambda: pf.map_batch(taking(0.05), 100, within=0.005), 300),
    "batches in a pool": (lambda: pf.pool(pf.map_batch(taking(0.1), 50, within=0.005), 4), 200),
}


@both_loops
@pytest.mark.parametrize("name", BURSTS)
def test_a_burst_that_can_be_done_in_time_is_not_refused(loop, name):
    make, size = BURSTS[name]
    results = []

    async def call(service, number):
        results.append(await outcome(states_timeout(service, number)))

    async def main():
        async with make().service() as service, anyio.create_task_group() as tasks:
            await load(service, lambda _: states_timeout, rate=20, seconds=1)
            for number in range(size):
                tasks.start_soon(call, service, number)

    simulate(loop, main)
    assert Counter(map(type, results)) == {int: size}


@both_loops
def test_a_slow_start_does_not_condemn_the_calls_that_follow(loop):
    seconds = iter([5])
    flow = pf.pool(pf.map(taking(lambda: next(seconds, 0.001))), 2)
    results = []

    async def call(service, number):
        results.append(await outcome(states_timeout(service, number)))

    async def main():
        async with flow.service() as service, anyio.create_task_group() as tasks:
            await service.call(0)
            for number in range(50):
                tasks.start_soon(call, service, number)

    simulate(loop, main)
    assert Counter(map(type, results)) == {int: 50}


@both_loops
def test_refusals_end_with_the_overload(loop):
    async def main():
        async with FLOWS["stage"]().service() as service:
            await load(service, lambda _: in_scope, seconds=1)
            return await load(service, lambda _: in_scope, rate=CAPACITY / 2)

    assert simulate(loop, main)[in_scope].keys() == {"answered"}


@both_loops
@pytest.mark.parametrize("processes", [None, 2])
def test_a_timeout_that_cannot_be_met_is_refused_at_once(loop, processes):
    seen = []
    flow = pf.map(seen.append) | pf.map(taking(0.1))

    async def main():
        async with (
            (pf.pool(flow, processes) if processes else flow).service() as service,
            anyio.create_task_group() as tasks,
        ):
            for _ in range(3):
                await service.call("warm")
            for _ in range(10):
                tasks.start_soon(service.call, "patient")
            await anyio.sleep(0.01)
            began = anyio.current_time()
            with pytest.raises(pf.Overloaded, match="in time"):
                await service.call("hasty", timeout=0.25)
            assert anyio.current_time() == began
            await service.call_all("in time", timeout=1.2)

    simulate(loop, main)
    assert "hasty" not in seen


@both_loops
def test_a_late_call_says_whether_it_was_started(loop):
    seen = []

    async def main():
        async with (pf.map(seen.append) | pf.map(taking(1))).service() as service:
            started = await outcome(service.call("started", timeout=0.1))
            waiting = await outcome(service.call("waiting", timeout=0.1))
            assert service.pending == 1
            return started, waiting, await outcome(service.call("no time", timeout=0))

    started, *others = simulate(loop, main)
    assert type(started) is TimeoutError
    assert all(isinstance(e, pf.Overloaded) and isinstance(e, TimeoutError) for e in others)
    assert seen == ["started"]


@pytest.mark.parametrize("options", [{"processes": 1}, {"processes": 2, "key": type}])
async def test_a_cancelled_call_that_waits_for_a_process_is_withdrawn(options):
    seen, gate = [], anyio.Event()

    async def work(record):
        seen.append(record)
        await gate.wait()

    async with (
        pf.pool(pf.map(work), **options).service() as service,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(service.call, "first")
        await anyio.wait_all_tasks_blocked()
        with anyio.move_on_after(0.01):
            await service.call("second")
        gate.set()
    assert seen == ["first"]


async def test_calls_wait_for_a_slow_thread_where_they_can_be_withdrawn():
    seen, gate = [], threading.Event()
    flow = pf.map(lambda record: seen.append(record) or gate.wait(20), executor="thread")
    async with flow.service() as service, anyio.create_task_group() as tasks:
        tasks.start_soon(service.call, "first")
        await until(lambda: seen)
        late = await outcome(service.call("second", timeout=0.01))
        gate.set()
    assert isinstance(late, pf.Overloaded)
    assert seen == ["first"]
