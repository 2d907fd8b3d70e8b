"""The servers of docs/own-server.md, with real clients."""

import re
import runpy
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.processes import served
from support.sockets import authority, certificate, dial, exchange, read_all, until

from pipeflow import net

PAGE = Path(__file__).parents[2] / "docs" / "own-server.md"
JSON_ON_ANY_PORT = "--log-format", "json", "--port", 0


@pytest.fixture
def folder(tmp_path):
    """A folder with the modules that the page lists."""
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE.read_text(), re.S):
        (tmp_path / name).write_text(code)
    return tmp_path


def output_of(*command):
    run = subprocess.run(list(map(str, command)), capture_output=True, timeout=60, check=True)
    return run.stdout.decode()


def test_redis_clients_talk_to_workers_over_tls(folder, program):
    certificate().private_key_and_cert_chain_pem.write_to_path(folder / "site.pem")
    authority().cert_pem.write_to_path(folder / "ca.pem")
    options = "--workers", 2, "--ssl-certfile", "site.pem"
    with served(*JSON_ON_ANY_PORT, *options, program=["kv.py"], cwd=folder) as server:
        where = "-h", "127.0.0.1", "-p", server.port, "--tls", "--cacert", folder / "ca.pem"
        assert output_of(program("redis-cli"), *where, "set", "fruit", "a\r\npear") == "OK\n"
        for _ in range(6):
            assert output_of(program("redis-cli"), *where, "get", "fruit") == "a\r\npear\n"
        load = "-t", "ping,set,get", "-n", 320, "-c", 4, "-P", 16, "--csv"
        rows = output_of(program("redis-benchmark"), *where, *load)
        assert re.findall(r'^"([A-Z_]+)"', rows, re.M) == [
            "PING_INLINE",
            "PING_MBULK",
            "SET",
            "GET",
        ]
        assert server.stop() == 0
    assert {event["level"] for event in server.events} == {"info"}


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_draining_answers_the_commands_that_have_arrived(folder, loop):
    with (
        served(*JSON_ON_ANY_PORT, "--backend", loop, program=["kv.py"], cwd=folder) as server,
        socket.create_connection(("127.0.0.1", server.port), 20) as sock,
        sock.makefile("rb") as replies,
    ):
        sock.sendall(b"PING\r\n")
        assert replies.readline() == b"+PONG\r\n"
        sock.sendall(b"PING\r\n" * 5000)
        server.process.send_signal(signal.SIGTERM)
        assert replies.read() == b"+PONG\r\n" * 5000
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("request_", "reply"),
    [
        (b"*1\r\n$-1\r\n", b"-ERR Protocol error: invalid length\r\n"),
        (b"*65\r\n", b"-ERR Protocol error: too many arguments\r\n"),
        (b"*1\r\n$99999999\r\n", b""),
        (b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$5\r\nva", b""),
        (b"QUIT\r\nSET k v\r\n", b"+OK\r\n"),
    ],
)
async def test_nothing_of_a_bad_or_late_command_is_stored(serve, folder, request_, reply):
    store = {}
    flow = runpy.run_path(str(folder / "resp.py"))["flow"](store)
    async with serve(flow, port=0, raw=True) as server:
        assert await exchange(server.port, request_) == reply
    assert store == {}


async def test_the_papers_server_serves_clients_at_once_and_outlives_their_resets(tmp_path):
    [code] = [b for b in PAGE.read_text().split("```") if "ONE_CLIENT =" in b]
    (tmp_path / "paper.py").write_text(code.removeprefix("python"))
    server = runpy.run_path(str(tmp_path / "paper.py"))["server"]
    with net.Listener() as listener, ExitStack() as stack:
        async with server(listener, 3).start() as run:
            for _ in range(2):
                clients = [stack.enter_context(await dial(listener.port)) for _ in range(3)]
                for client in reversed(clients):
                    await client.send(b"hello\n")
                    assert await client.readline() == b"HELLO\n"
                clients[0].connection.abort(reset=True)
                clients[1].connection.close()
                clients[2].connection.write_eof()
                assert await read_all(clients[2]) == b""
                await until(lambda: not listener.connections)
            idle = stack.enter_context(await dial(listener.port))
            await idle.send(b"last\n")
            assert await idle.readline() == b"LAST\n"
            await run.stop(20)
            assert await read_all(idle) == b""
    assert not run.cut_short
