"""Calls against a service that has limits, and what happens when it stays down."""

import operator
import time
from collections import Counter
from types import SimpleNamespace

import anyio
import httpx
import pytest
import trio.testing

import pipeflow as pf
from pipeflow.compose.calls.retrying import HEAD_START


def on_a_fake_clock(flow):
    return trio.run(flow.collect, clock=trio.testing.MockClock(autojump_threshold=0))


def refusal(wait, **headers):
    request = httpx.Request("GET", "http://127.0.0.1")
    response = httpx.Response(429, headers={"Retry-After": str(wait), **headers}, request=request)
    return httpx.HTTPStatusError("429", request=request, response=response)


def with_headers(**headers):
    error = Exception()
    error.headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return error


NOON = "Wed, 21 Oct 2015 12:00:00 GMT"


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (refusal(7), 7),
        (refusal(0.25), 0.25),
        (refusal(10**9), 3600),
        (refusal("Wed, 21 Oct 2015 12:00:30 GMT", Date=NOON), 30),
        (refusal("Wednesday, 21-Oct-15 12:00:30 GMT", Date=NOON), 30),
        (refusal("Wed Oct 21 12:00:30 2015", Date=NOON), 30),
        (with_headers(retry_after="3"), 3),
        *[(refusal(wait), None) for wait in (NOON, "soon", "nan", "inf", -1, 0, "")],
        (with_headers(), None),
        (ValueError(), None),
    ],
    ids=lambda value: "" if isinstance(value, Exception) else None,
)
def test_retry_after_is_read_in_both_its_forms(error, seconds):
    assert pf.Retry().asked_wait(error) == seconds


def test_a_response_that_is_false_as_those_of_requests_are_is_read_too():
    class Response(SimpleNamespace):
        __bool__ = False.__bool__

    error = OSError()
    error.response = Response(headers={"Retry-After": "2"})
    assert pf.Retry().asked_wait(error) == 2


@pytest.mark.parametrize("kind", ["map", "filter", "flat_map", "map_batch"])
def test_a_wait_holds_back_the_whole_pool_and_is_outside_the_timeout(kind):
    times = []

    async def ask(record):
        times.append(anyio.current_time())
        if len(times) == 1:
            await anyio.sleep(0.5)
            raise refusal(19.5)
        await anyio.sleep(1)
        return [1]

    sizes = [1] if kind == "map_batch" else []
    stage = getattr(pf, kind)(ask, *sizes, retry=pf.Retry(2), timeout=5)
    assert len(on_a_fake_clock(pf.source(range(12)) | pf.pool(stage, 4))) == 12
    assert times[:6] == [0] * 4 + [20, 20 + HEAD_START]


async def test_a_wait_holds_back_the_calls_that_are_queued_for_a_thread():
    times = []

    def ask(record):
        times.append(time.monotonic())
        if len(times) == 1:
            raise LookupError

    retry = pf.Retry(after=lambda error: 0.1)
    await (pf.source(range(4)) | pf.map(ask, retry=retry, executor="thread")).run()
    assert times[1] - times[0] >= 0.09


def test_behind_a_keyed_throttle_a_wait_holds_back_only_its_key():
    refused = []

    async def ask(word):
        if word == "a1" and not refused:
            refused.append(word)
            raise refusal(20)
        await anyio.sleep(1)
        return word, anyio.current_time()

    async def words():
        for word in "a1", "a2", "b1":
            yield word
            await anyio.sleep(1)

    work = pf.throttle(9, key=lambda word: word[0]) | pf.map(ask, retry=pf.Retry())
    finished = dict(on_a_fake_clock(pf.source(words()) | pf.pool(work, 3)))
    assert finished == pytest.approx({"a1": 21, "a2": 21 + HEAD_START, "b1": 3})


@pytest.mark.parametrize("latency", [0.01, 10])
def test_no_good_record_fails_for_losing_races_to_a_limit_that_no_throttle_knows(latency):
    free_at = 0

    async def ask(record):
        nonlocal free_at
        await anyio.sleep(0.005)
        if (now := anyio.current_time()) < free_at:
            raise refusal(free_at - now)
        free_at = now + 1
        await anyio.sleep(latency)
        return record

    flow = pf.source(range(60)) | pf.pool(pf.map(ask, retry=pf.Retry(4)), 16)
    assert on_a_fake_clock(flow) == list(range(60))


def test_a_service_that_refuses_everything_gets_only_the_usual_attempts():
    async def ask(record):
        raise refusal(1)

    stage = pf.map(ask, retry=pf.Retry(3), fallback=lambda failed: failed.attempts)
    assert on_a_fake_clock(pf.source(range(8)) | pf.pool(stage, 8)) == [3] * 8


def inverse(number):
    return 1 / number


async def later(failed):
    await anyio.sleep(0)
    return failed.record, type(failed.error), failed.attempts


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("executor", [None, "thread"])
async def test_a_fallback_keeps_a_failed_records_place(plain, executor):
    letters = []
    options = {"retry": pf.Retry(2, delay=0), "executor": executor}
    stage = pf.map(inverse, fallback=later, errors=pf.map(letters.append), **options)
    for flow in stage, pf.pool(stage, 3):
        results = await (pf.source([1, 0, 2]) | flow).collect(plain=plain)
        assert results == [1, (0, ZeroDivisionError, 2), 0.5]
    assert len(letters) == 2


@pytest.mark.parametrize(
    ("stage", "results"),
    [
        (pf.filter(inverse, fallback=lambda failed: True), [1, 0, 2]),
        (
            pf.flat_map(lambda n: (1 / k for k in (1, n)), fallback=lambda _: "x"),
            [1, 1, "x", 1, 0.5],
        ),
        (
            pf.map_batch(lambda ns: map(inverse, ns), 3, bisect=True, fallback=lambda _: None),
            [1, None, 0.5],
        ),
    ],
    ids=["filter", "flat_map", "map_batch"],
)
async def test_a_fallback_stands_for_what_the_function_would_have_given(stage, results):
    assert await (pf.source([1, 0, 2]) | stage).collect() == results


async def test_a_caller_gets_the_fallback_or_else_its_error():
    stage = pf.map(int, fallback=lambda failed: float(failed.record), errors="hole")
    async with stage.service() as service:
        assert await service.call("1.5") == 1.5
        with pytest.raises(pf.StageError, match="float"):
            await service.call("x")


STAGES = {
    "map": lambda **options: pf.map(inverse, **options),
    "thread": lambda **options: pf.map(inverse, executor="thread", **options),
    "flat_map": lambda **options: pf.flat_map(lambda n: [1 / n], **options),
    "batch": lambda **options: pf.map_batch(lambda ns: [1 / ns[0]], 1, **options),
}


@pytest.mark.parametrize("kind", STAGES)
async def test_only_failures_in_a_row_stop_a_job(kind):
    stage = STAGES[kind](errors="hole", max_failures=3)
    assert await (pf.source([0, 0, 1] * 3 + [0, 0]) | stage).collect() == [1] * 3
    with pytest.raises(pf.StageError, match=r"3 records in a row.*max_failures") as caught:
        await (pf.source([1, 0, 0, 0, 1]) | stage).run()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("key", [None, int])
@pytest.mark.parametrize("policy", [{"errors": "hole"}, {"fallback": str}, {}], ids=str)
async def test_a_checkpoint_counts_none_of_the_failures_that_stopped_a_job(tmp_path, key, policy):
    calls = Counter()

    async def ask(number):
        calls[number] += 1
        await anyio.sleep(0)
        if number >= 20:
            raise ConnectionError

    source = pf.source(range(500), checkpoint=tmp_path / "state", key=key)
    with pytest.raises(pf.StageError, match="max_failures"):
        work = pf.map(ask, max_failures=30, **policy)
        await (source | pf.pool(work, 1 if key is None else 4, on_error="isolate")).run()
    assert len(calls) < 70
    assert set(await source.collect()) >= set(range(24, 500))


async def test_a_checkpoint_counts_the_failures_that_a_job_got_over(tmp_path):
    source = pf.source([0, 1, 0, 0], checkpoint=tmp_path / "state")
    await (source | pf.map(inverse, errors="hole", max_failures=3)).run()
    assert await source.collect() == []


async def test_counts_have_failures_and_retries():
    stage = pf.map(inverse, retry=pf.Retry(3, delay=0), errors="hole")
    async with (pf.source([1, 0, 0, 2]) | pf.pool(stage, 2)).start() as run:
        await run
    [count] = [count for count in run.counts() if count.name == "map(inverse)"]
    assert (count.failed, count.retries, count.retrying) == (2, 4, 0)


def test_calls_that_arrive_late_do_not_make_later_ones_too_early():
    arrivals, delays = [], iter([0.2] * 4 + [0.01, 0.03, 0.01, 0.02, 0.01] * 20)

    async def ask(record):
        await anyio.sleep(next(delays))
        arrivals.append(anyio.current_time())
        await anyio.sleep(0.05)

    work = pf.throttle(4) | pf.map(ask, retry=pf.Retry())
    on_a_fake_clock(pf.source(range(100)) | pf.pool(work, 4))
    assert min(map(operator.sub, arrivals[4:], arrivals)) >= 1 - 1e-9
    assert arrivals[-1] < 24 / 0.95


async def test_counts_have_the_failures_of_a_stage_with_no_options():
    flow = pf.source([1, 0, 0]) | pf.pool(pf.map(inverse), 2, on_error="isolate")
    async with flow.start() as run:
        await run
    assert {count.name: count.failed for count in run.counts() if count.failed} == {
        "map(inverse)": 2
    }
