import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from functools import partial

import anyio
import pytest
from support.embedding import call_each, logged_resource, misbehave_with, until

import pipeflow as pf
from pipeflow.compose.calls import equipment
from pipeflow.servers import http, smtp, tcp


class Opener:
    """Gives resources 1, 2, 3..., and notes what becomes of each."""

    def __init__(self):
        self.events = []
        self.count = 0

    @contextmanager
    def plain(self):
        self.count = number = self.count + 1
        self.events.append(f"open {number}")
        try:
            yield number
        except BaseException as error:
            self.events.append(f"{type(error).__name__} {number}")
            raise
        self.events.append(f"close {number}")

    @asynccontextmanager
    async def with_tasks(self):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep_forever)
            with self.plain() as number:
                yield number
            await anyio.sleep(0)
            tasks.cancel_scope.cancel()

    async def awaited(self):
        return self.with_tasks()


WAYS = [("plain", None), ("with_tasks", None), ("awaited", None), ("plain", "thread")]


def down():
    raise ConnectionRefusedError


@pytest.mark.parametrize(("way", "executor"), WAYS)
async def test_it_is_open_before_a_service_yields_and_outlives_errors(way, executor):
    opener = Opener()
    stage = pf.map(lambda r, n: r / n, resource=getattr(opener, way), executor=executor)
    async with stage.service() as service:
        assert opener.events == ["open 1"]
        first, failure, last = await call_each(service, [1, 0, 2])
    assert (first, type(failure), last) == (1, pf.StageError, 0.5)
    assert opener.events == ["open 1", "close 1"]


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_it_outlives_the_rebuilding_of_a_process(executor):
    opener = Opener()
    process = pf.map(lambda r, n: n, resource=opener.plain, executor=executor)
    pool = pf.pool(process | pf.map(lambda n: 1 / n), 1, on_error="isolate")
    assert await (pf.source([0, 1, 0, 2]) | pool).collect() == [1, 0.5]
    assert opener.events == ["open 1", "close 1"]


@pytest.mark.parametrize("plain", [False, True])
async def test_each_process_has_its_own(plain):
    opener, inside = Opener(), set()

    async def meet(resource, record):
        inside.add(resource)
        await until(lambda: len(inside) == 3)

    pool = pf.pool(pf.map(meet, resource=opener.with_tasks), 3)
    await (pf.source(range(30)) | pool).run(plain=plain)
    assert sorted(opener.events) == [f"{e} {n}" for e in ("close", "open") for n in (1, 2, 3)]


async def test_each_thread_opens_uses_and_closes_its_own():
    barrier = threading.Barrier(3, timeout=20)

    def ask(db, number):
        barrier.wait()
        return id(db), db.execute("select ?", [number]).fetchone()[0]

    def connect():
        return closing(sqlite3.connect(":memory:"))  # which refuses any other thread

    stage = pf.map(ask, resource=connect, executor="thread", parallel=3)
    results = await (pf.source(range(9)) | stage).collect()
    assert [number for _, number in results] == list(range(9))
    assert len({db for db, _ in results}) == 3


@pytest.mark.backends("asyncio")
async def test_a_child_has_one_and_hears_how_the_run_ended(tmp_path):
    resource = partial(logged_resource, log := tmp_path / "log")
    stage = pf.map(misbehave_with, resource=resource, executor="process", parallel=1)
    async with stage.service() as service:
        assert log.read_text() == "open\n"
        first, _, last = await call_each(service, ["pid", "raise", "pid"])
    assert first == last == (first[0], first[0])
    with pytest.raises(pf.StageError, match="KeyError"):
        await (pf.source(["raise"]) | stage).run()
    assert log.read_text().split() == ["open", "close", "open", "StageError"]


@pytest.mark.parametrize("executor", [None, "thread"])
@pytest.mark.parametrize(
    "begin",
    [
        lambda flow: flow.service(),
        lambda flow: pf.pool(flow, 2).service(),
        lambda flow: (pf.source([]) | pf.pool(flow, 2)).start(),
        lambda flow: (pf.source([]) | pf.map(int, errors=flow)).open(),
        lambda flow: tcp.serve(flow, port=0),
        lambda flow: smtp.serve(flow, port=0),
        lambda flow: http.serve(flow=flow, port=0),
    ],
)
async def test_one_that_cannot_open_fails_the_start(begin, executor):
    opener = Opener()
    flow = pf.map(max, resource=opener.plain) | pf.map(min, resource=down, executor=executor)
    with pytest.raises(pf.StageError, match=r"map\(min\).*ConnectionRefusedError"):
        async with begin(flow):
            pytest.fail("it started")
    assert opener.events == ["open 1", "Unfinished 1"]


async def test_connections_of_a_server_take_turns_with_one():
    opener = Opener()
    async with tcp.serve(pf.map("{} {}".format, resource=opener.plain), port=0) as server:
        for _ in range(3):
            async with await anyio.connect_tcp("127.0.0.1", server.port) as client:
                await client.send(b"a\n")
                await client.send_eof()
                assert b"".join([data async for data in client]) == b"1 a\n"
    assert opener.events == ["open 1", "close 1"]


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_a_failed_or_cancelled_run_is_not_committed(executor):
    opener = Opener()
    stage = pf.map(lambda r, n: n, resource=opener.plain, executor=executor)
    with pytest.raises(pf.StageError):
        await (pf.source([0]) | stage | "sort" | pf.map(lambda n: 1 / n)).run()
    async with (pf.source(range(9)) | stage).open() as records:
        await records.read()
    assert opener.events == ["open 1", "StageError 1", "open 2", "Unfinished 2"]


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_a_failure_to_close_fails_the_run(executor):
    @contextmanager
    def failing():
        yield 0
        raise OSError("could not commit")

    with pytest.raises(pf.StageError, match="could not commit"):
        await (pf.source([1]) | pf.map(max, resource=failing, executor=executor)).run()


async def test_a_start_that_is_cancelled_stops_the_opening():
    with anyio.move_on_after(0.02) as scope:
        async with pf.map(max, resource=anyio.sleep_forever).service():
            pytest.fail("it started")
    assert scope.cancelled_caught


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_in_a_subroutine_it_lasts_as_long_as_its_stage(executor):
    opener = Opener()

    @pf.stage
    async def caller(io):
        for _ in range(2):
            await io.callpipe(
                pf.source([1]) | pf.map(max, resource=opener.plain, executor=executor)
            )
            opener.events.append("returned")

    await caller().run()
    assert opener.events == ["open 1", "close 1", "returned", "open 2", "close 2", "returned"]


async def test_those_that_a_burst_needed_are_closed_after_it(monkeypatch):
    monkeypatch.setattr(equipment, "SPARE_SECONDS", 0.01)
    opener = Opener()
    async with tcp.serve(pf.map("{} {}".format, resource=opener.plain), port=0) as server:
        clients = [await anyio.connect_tcp("127.0.0.1", server.port) for _ in range(3)]
        await until(lambda: opener.count == 3)
        for client in clients:
            await client.aclose()
        await until(lambda: len(opener.events) >= 5)
        assert len(opener.events) == 5
    assert len(opener.events) == 6


async def test_what_is_no_resource_is_explained():
    with pytest.raises(TypeError, match="without calling it"):
        pf.map(max, resource=Opener().plain())
    with pytest.raises(pf.StageError, match="nullcontext"):
        await (pf.source([1]) | pf.map(max, resource=dict)).run()
    with pytest.raises(pf.StageError, match="plain context manager"):
        await (pf.source([1]) | pf.map(max, resource=Opener().with_tasks, executor="thread")).run()
    assert await (pf.source([1]) | pf.map(max, resource=lambda: nullcontext(2))).collect() == [2]
