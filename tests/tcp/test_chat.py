import socket
from contextlib import ExitStack

import anyio
import pytest
from structlog.testing import capture_logs
from support.sockets import dial, read_all, until

import pipeflow as pf
from pipeflow.servers import tcp
from pipeflow.servers.tcp import chat


async def test_a_chat(serve):
    async with serve(chat.room, port=0) as server:
        with await dial(server.port) as ann, await dial(server.port) as bob:
            for client in ann, bob:
                assert b"name" in await client.readline()
            await ann.send(b"ann\r\nhello \x1b[2J\r\n/quit\r\n")
            assert await read_all(ann) == b""
            assert [await bob.readline() for _ in range(3)] == [
                b"* ann has joined\n",
                b"<ann> hello  [2J\n",
                b"* ann has left\n",
            ]
    assert len(chat.hub) == 0


async def test_members_see_all_records_in_one_order_however_small_the_backlog(serve):
    hub = tcp.Hub(backlog=2, patience=10)
    async with serve(hub.join(echo=True) | "copy" | "copy", port=0) as server:
        with ExitStack() as stack:
            clients = [stack.enter_context(await dial(server.port)) for _ in range(3)]
            await until(lambda: len(hub) == 3)
            for number, client in enumerate(clients):
                await client.send(b"".join(b"%d %d\n" % (number, n) for n in range(200)))
            heard = [[await client.readline() for _ in range(600)] for client in clients]
    assert heard[0] == heard[1] == heard[2]
    assert len(set(heard[0])) == 600


@pytest.mark.parametrize(
    ("options", "size", "count", "limit"),
    [({"backlog": 100}, 4000, 4000, "100 records"), ({}, 900_000, 40, "16,777,216 bytes")],
)
async def test_a_member_that_stops_reading_is_dropped_and_the_others_miss_nothing(
    serve, options, size, count, limit
):
    hub = tcp.Hub(patience=1, **options)
    text = (b"x" * size + b"\n") * count
    async with serve(hub.join(), port=0) as server:
        with (
            capture_logs() as logs,
            socket.create_connection(server.address),
            await dial(server.port) as listener,
            await dial(server.port) as speaker,
            anyio.fail_after(20),
        ):
            await until(lambda: len(hub) == 3)
            speaker.connection.write(text)
            received = 0
            while received < len(text):
                received += len(await listener.read())
            assert len(hub) == server.connections == 2
    assert [entry["reason"] for entry in logs] == [f"fell {limit} behind"]


async def test_a_hub_needs_no_server():
    assert await (pf.source("abc") | tcp.Hub().join(echo=True)).collect() == list("abc")
