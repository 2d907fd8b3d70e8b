import itertools

import anyio
import pytest
from support.embedding import call_each, until

import pipeflow as pf


def twice(record):
    yield record
    yield record


async def twice_async(record):
    for _ in range(2):
        await anyio.sleep(0)
        yield record


async def twice_later(record):
    await anyio.sleep(0)
    return [record, record]


@pytest.mark.parametrize("function", [twice, twice_async, twice_later])
@pytest.mark.parametrize("hidden", [False, True])
async def test_flat_map_takes_every_kind_of_function_and_does_not_delay(function, hidden):
    stage = pf.flat_map((lambda record: function(record)) if hidden else function)
    report = await pf.testing.probe(stage, ["a", "b"])
    assert (report.output, report.delays) == (list("aabb"), False)


@pytest.mark.parametrize("make", [pf.flat_map, pf.transform])
async def test_an_endless_generator_is_closed_when_its_reader_leaves(make):
    closed = []

    async def endless(_):
        try:
            for number in itertools.count():
                yield number
        finally:
            closed.append(True)

    async with (pf.source("a") | make(endless)).open() as records:
        assert [await records.read(), await records.read()] == [0, 1]
    assert closed


async def running_total(numbers):
    total = 0
    async for number in numbers:
        total += number
        if number:
            yield total


async def pairs(records):
    async for first in records:
        yield first, await anext(records, None)


async def test_a_transform_keeps_its_state_and_does_not_delay():
    report = await pf.testing.probe(pf.transform(running_total), [1, 0, 2])
    assert (report.output, report.dropped, report.delays) == ([1, 3], [[0]], False)


async def test_a_transform_that_keeps_records_answers_all_their_callers():
    async with pf.transform(pairs, keeps="until_yield").service() as service:
        assert await call_each(service, "abcd") == [("a", "b")] * 2 + [("c", "d")] * 2


def test_what_is_not_the_right_kind_of_function_is_refused():
    with pytest.raises(TypeError, match="async function that yields"):
        pf.transform(twice)
    with pytest.raises(TypeError, match="expected a function"):
        pf.map("upper")


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_script_runs_a_flow_in_one_call(loop):
    flow = pf.source("ab") | pf.flat_map(twice_async)
    assert flow.collect_sync(backend=loop) == list("aabb")


async def test_a_running_flow_counts_for_each_stage():
    async with (pf.source(range(9)) | pf.filter(bool) | pf.batch(2)).open() as records:
        await records.read()
        assert records.counts()[:3] == [
            ("source", 0, 3),
            ("filter(bool)", 3, 2),
            ("batch(2)", 2, 1),
        ]


async def test_records_go_from_a_stream_to_a_stream_and_both_are_closed():
    send_in, receive_in = anyio.create_memory_object_stream(9)
    send_out, receive_out = anyio.create_memory_object_stream(9)
    with send_in:
        send_in.send_nowait("1")
        send_in.send_nowait("2")
    await (pf.from_stream(receive_in) | pf.map(int) | pf.to_stream(send_out)).run()
    with receive_out:
        assert [number async for number in receive_out] == [1, 2]
    assert send_in.statistics().open_receive_streams == 0


async def test_a_stopped_flow_closes_the_stream_that_it_reads():
    send, receive = anyio.create_memory_object_stream()
    with send:
        async with pf.from_stream(receive).start():
            await send.send(1)
        with pytest.raises(anyio.BrokenResourceError):
            await send.send(2)


async def test_a_flow_ends_when_the_receiver_of_its_stream_closes():
    send, receive = anyio.create_memory_object_stream()
    async with (pf.source(itertools.count()) | pf.to_stream(send)).start() as run:
        with receive:
            assert await receive.receive() == 0
        await run.wait()


async def test_an_opened_flow_is_a_receive_stream():
    async with pf.source("ab").open() as records, pf.as_stream(records) as stream:
        assert isinstance(stream, anyio.abc.ObjectReceiveStream)
        assert [record async for record in stream] == ["a", "b"]
        with pytest.raises(anyio.EndOfStream):
            await stream.receive()


async def test_closing_the_stream_cancels_the_flow_and_wakes_its_receiver():
    async def receive():
        with pytest.raises(anyio.ClosedResourceError):
            await stream.receive()

    flow = pf.source([60]) | pf.map(anyio.sleep)
    async with flow.open() as records, anyio.create_task_group() as tasks:
        stream = pf.as_stream(records)
        tasks.start_soon(receive)
        await until(lambda: records.counts()[1].taken)
        await stream.aclose()


class Later:
    def __init__(self, value):
        self.value = value

    def __await__(self):
        yield from anyio.sleep(0).__await__()
        return self.value


async def test_any_awaitable_that_a_function_returns_is_awaited():
    for flow in pf.map(Later, timeout=60), pf.map_batch(Later, 1), pf.batch(1) | pf.flat_map(Later):
        assert await (pf.source([1, 2]) | flow).collect() == [1, 2]
    async with (pf.map(Later) | pf.map_batch(list, 1)).service() as service:
        assert [await service.call(1), await service.call(2)] == [1, 2]


@pytest.mark.parametrize("plain", [False, True])
async def test_the_functions_within_a_pool_are_counted_one_by_one(plain):
    pool = pf.pool(pf.filter(bool) | pf.map(str) | pf.map(int, timeout=60), 2)
    async with (pf.source(range(3)) | pool).open(plain=plain) as records:
        assert [number async for number in records] == [1, 2]
    assert {("filter(bool)", 3, 2), ("map(str)", 2, 2), ("map(int)", 2, 2)} < set(records.counts())


def test_a_wrong_option_is_named_at_once():
    with pytest.raises(TypeError, match="no option retries; the options are retry,"):
        pf.map(str, retries=3)
    with pytest.raises(TypeError, match="whole numbers"):
        pf.pool(pf.map(str), 2.5)
    with pytest.raises(TypeError, match="key is a function"):
        pf.pool(pf.map(str), 2, key="id")


async def _letters():
    yield "a"


@pytest.mark.parametrize(
    "source",
    [
        lambda: pf.source(letter for letter in "a"),
        lambda: pf.source(map(str, "a"), executor="thread"),
        lambda: pf.source(_letters()),
    ],
    ids=["generator", "threaded", "async"],
)
async def test_a_source_that_an_earlier_run_used_up_is_an_error(source):
    flow = source()
    assert await flow.collect() == ["a"]
    with pytest.raises(pf.StageError, match="an earlier run has used up this source"):
        await flow.collect()
