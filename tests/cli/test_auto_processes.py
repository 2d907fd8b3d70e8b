"""`processes="auto"` in the servers and the relay, over loopback."""

import socket
import threading
from contextlib import AsyncExitStack

import anyio
from support import http as web
from support.smtp import HANG_UP, drain, fill, mail, next_hop, talking
from support.sockets import exchange

import pipeflow as pf
from pipeflow.compose.pool import building as pool
from pipeflow.servers import smtp, tcp


async def test_idle_tcp_clients_do_not_keep_others_out(monkeypatch):
    monkeypatch.setattr(pool, "SERVER_PATIENCE", 0.05)
    async with tcp.serve(port=0, processes="auto", grace=0) as server, AsyncExitStack() as idle:
        for _ in range(30):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert await exchange(server.port, b"hello\n") == b"hello\n"


async def test_idle_smtp_clients_do_not_keep_others_out(monkeypatch):
    monkeypatch.setattr(pool, "SERVER_PATIENCE", 0.05)
    async with (
        smtp.serve(pf.map(str), port=0, processes="auto") as server,
        AsyncExitStack() as idle,
    ):
        for _ in range(12):
            await idle.enter_async_context(talking(server.port))
        (row,) = (row for row in server.run.counts() if row.processes)
        assert row.processes >= 12


async def test_an_app_that_answers_503_past_its_capacity_is_given_fewer_requests():
    statuses, working, settled = [], 0, anyio.Event()

    async def app(scope, receive, send):
        nonlocal working
        if scope["type"] != "http":
            return
        if working >= 3:
            await web.answer(send, status=503)
            return
        working += 1
        await anyio.sleep(0.005)
        working -= 1
        await web.answer(send)

    async def ask():
        async with web.connected(server) as client:
            while not settled.is_set() and len(statuses) < 5000:
                statuses.append((await client.ask()).status)
                if len(statuses) >= 700 and statuses[-300:].count(503) < 30:
                    settled.set()

    async with web.serving(app=app, processes="auto") as server, anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(ask)
    assert set(statuses) <= {200, 503}
    assert settled.is_set()


async def test_the_relay_keeps_to_the_connections_that_its_next_hop_allows(tmp_path):
    refusals = []

    def script(command):
        if command == "CONNECT" and len(hop.sockets) > 6:
            refusals.append(command)
            return "421 4.7.0 Too many connections" + HANG_UP
        if command == ".":
            threading.Event().wait(0.005)
        return None

    fill(tmp_path, *(mail() for _ in range(400)))
    with next_hop(script) as hop:
        await drain(tmp_path, hop.to, processes="auto")
    assert len(hop.received) == 400
    assert len(refusals) < 80
