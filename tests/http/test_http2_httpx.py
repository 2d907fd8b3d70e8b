"""httpx, which fails any request that is open when GOAWAY comes, loses none to a deploy."""

from contextlib import asynccontextmanager

import anyio
import pytest
from support.http import answer, browser, plain, read_body, serving
from support.sockets import until

from pipeflow.servers.http.protocol import http2_lull


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    monkeypatch.setattr(http2_lull, "_QUIET", 0.05)


@asynccontextmanager
async def deploying():
    """A client whose first connection is to end. `get` notes the port that each reply came by."""
    gate, calls, ports = anyio.Event(), [], {}

    @plain
    async def app(scope, receive, send):
        calls.append(scope["path"])
        await read_body(receive)
        if scope["path"].startswith("/slow"):
            await gate.wait()
        await answer(send, b"%d" % scope["client"][1])

    async def get(path, **body):
        ports[path] = int((await client.post(path, **body)).text)

    async with (
        serving(app=app, http2=True) as server,
        browser(server, http1=False, http2=True) as client,
        anyio.create_task_group() as group,
    ):
        await get("/first")
        server.end_keep_alive()
        server.gate, server.calls, server.ports = gate, calls, ports
        yield server, get, group


async def test_open_requests_are_answered_and_new_ones_are_sent_again_and_served_once():
    finished, later = [], [f"/{n}" for n in range(6)]
    async with deploying() as (server, get, group):
        server.on_request_finished(lambda request, status, *_: finished.append(status))
        group.start_soon(get, "/slow")
        await until(lambda: "/slow" in server.calls)
        for path in later:
            group.start_soon(lambda path=path: get(path, content=b"small"))
        await until(lambda: server.requests_in_flight == 7)
        assert server.calls == ["/first", "/slow"]
        server._shared.keeps_alive = True  # for new connections, it stands in for its successor
        server.gate.set()
    first = server.ports["/first"]
    assert [path for path, port in server.ports.items() if port == first] == ["/first", "/slow"]
    assert sorted(server.calls[2:]) == later
    assert finished == [200] * 7


async def test_a_new_request_does_not_wait_long_for_one_that_stays_open(monkeypatch):
    monkeypatch.setattr(http2_lull, "_LONGEST_DELAY", 0.01)
    async with deploying() as (server, get, group):
        group.start_soon(get, "/slow")
        await until(lambda: "/slow" in server.calls)
        await get("/beside")
        server.gate.set()
    assert len(set(server.ports.values())) == 1


@pytest.mark.parametrize("kind", ["large", "streamed"])
async def test_a_body_that_cannot_be_sent_again_is_served_and_its_reply_ends_the_connection(kind):
    async def pieces():
        yield b"once"

    async with deploying() as (server, get, _):
        for path in "/a", "/b", "/c":
            await get(path, content=bytes(200_000) if kind == "large" else pieces())
    assert server.ports["/first"] == server.ports["/b"] != server.ports["/c"]


async def test_a_stop_lets_an_open_request_finish():
    async with deploying() as (server, get, group):
        server._shared.keeps_alive, server._shared.has_successor = True, False
        group.start_soon(get, "/slow")
        await until(lambda: "/slow" in server.calls)
        group.start_soon(server.stop, 10)
        await until(lambda: server.listener.closed)
        server.gate.set()
    assert "/slow" in server.ports
    assert server.connections == 0
