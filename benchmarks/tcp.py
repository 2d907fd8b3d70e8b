"""TCP server

`pipeflow serve tcp --pipeline "xlate upper"` beside two servers that do the same job on uvloop. The
stronger is an `asyncio.Protocol` that handles all the lines of a read at once, and writes once for
each read. The other uses asyncio streams, and writes and drains for each line. The Redis-protocol
server is that of the manual's "Write your own server", beside the same parser and commands on
asyncio streams, under `redis-benchmark` with 50 clients. The peers have no timeouts.

Servers are pinned to one core and the load to another, over loopback. A rate is for each second of
the server's own CPU time, system calls included, since the load can be the slower side. Lines are
40 bytes, and every reply to one is checked. Memory is the growth in resident size, with each client
having had a reply.
"""

import os
import re
import resource
import selectors
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import harness
from .harness import Comparison, Figure, compare

LINE = b"the quick brown fox jumps over lazy dog\n"
STREAMS, PROTOCOL = "asyncio streams, uvloop", "asyncio.Protocol, uvloop"
MANUAL = Path(__file__).resolve().parents[1] / "docs" / "own-server.md"
SECONDS = 0.7
CLIENTS = 64
HELD = 10_000
ROUNDS = harness.ROUNDS + 2


async def shout(io) -> None:
    async for line in io:
        await io.output(line.upper())


def user_stage():
    import pipeflow as pf

    return pf.stage(shout)()


@contextmanager
def started(*arguments: object, **options):
    """Run Python with these arguments and a free port. Yields the port and the process."""
    port = harness.free_port()
    with harness.server([sys.executable, *arguments, "--port", port], port, **options) as process:
        yield port, process


def ours(pipeline: str, *options: str):
    return started("-m", "pipeflow", "serve", "tcp", "--pipeline", pipeline, *options)


def peer(kind: str, *options: str):
    return started("-m", "benchmarks.tcp_peers", kind, *options)


def per_cpu_second(load, server, **options):
    """A contender. `load` works the server at a port, and says how many things it did."""
    port, process = server

    def cpu_seconds() -> float:
        threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def measure() -> float:
        before = cpu_seconds()
        count = load(port, **options)
        return count / (cpu_seconds() - before)

    return measure


def connected(stack: ExitStack, port: int, tls: ssl.SSLContext | None = None) -> socket.socket:
    sock = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
    return stack.enter_context(tls.wrap_socket(sock, server_hostname="localhost")) if tls else sock


def round_trips(
    port: int,
    clients: int = CLIENTS,
    seconds: float = SECONDS,
    expected: bytes = LINE.upper(),
    tls: ssl.SSLContext | None = None,
) -> float:
    """Each client sends its next line when it has the reply to its last."""
    with ExitStack() as stack:
        socks = [connected(stack, port, tls) for _ in range(clients)]
        for sock in socks:
            sock.sendall(LINE)
            assert sock.recv(256) == expected
        count, start = 0, time.perf_counter()
        for sock in socks:
            sock.send(LINE)
        while time.perf_counter() - start < seconds:
            for sock in socks:
                assert sock.recv(256) == expected
                sock.send(LINE)
            count += clients
        for sock in socks:
            assert sock.recv(256) == expected
    return count


def streamed(port: int) -> float:
    """One client sends as fast as the server takes it, and reads the replies meanwhile."""
    block = memoryview(LINE * 4096)
    expected = LINE.upper() * (2 * 4096)
    sent = received = 0
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        (sock := connected(stack, port)).setblocking(False)
        selector.register(sock, selectors.EVENT_READ | selectors.EVENT_WRITE)
        start, sending = time.perf_counter(), True
        while sending or received < sent:
            for _, events in selector.select():
                if events & selectors.EVENT_WRITE:
                    sent += sock.send(block[sent % len(block) :])
                    if time.perf_counter() - start > SECONDS and not sent % len(LINE):
                        sending = False
                        selector.modify(sock, selectors.EVENT_READ)
                if events & selectors.EVENT_READ:
                    data = sock.recv(len(block))
                    assert data
                    assert expected.startswith(data, received % len(LINE))
                    received += len(data)
        return received / len(LINE)


def connections(port: int) -> float:
    """Sixteen clients at a time connect, exchange one line and close."""
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS / 2:
        with ExitStack() as stack:
            socks = [connected(stack, port) for _ in range(16)]
            for sock in socks:
                sock.send(LINE)
            for sock in socks:
                assert sock.recv(256) == LINE.upper()
        count += len(socks)
    return count


def redis_benchmark(port: int, depth: int) -> float:
    count = 20_000 if depth == 1 else 48_000
    command = f"redis-benchmark -h 127.0.0.1 -p {port} -t set,get -n {count} -P {depth} -q"
    subprocess.run(command.split(), check=True, capture_output=True)  # It fails on an error reply.
    return 2 * count


def memory_per_connection(pipeline: str, *options: str) -> float:
    with ours(pipeline, *options) as (port, process), ExitStack() as stack:
        round_trips(port, 4, 0.05)
        before = harness.resident_bytes(process.pid)
        for _ in range(HELD):
            (sock := connected(stack, port)).sendall(LINE)
            assert sock.recv(256) == LINE.upper()
        return (harness.resident_bytes(process.pid) - before) / HELD


def run() -> Iterator[Comparison | Figure]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {harness.LOAD_CORE})
    try:
        yield from rates()
        yield from over_tls()
        yield from redis_protocol()
        yield from memory()
    finally:
        os.sched_setaffinity(0, cores)


def rates() -> Iterator[Comparison]:
    streaming = "streamed lines", streamed, "lines/s"
    asking = f"round trips, {CLIENTS} clients", round_trips, "lines/s"
    connecting = "a connection for each line", connections, "connections/s"
    goals = {streaming: {PROTOCOL: 1}, asking: {PROTOCOL: 0.95}, connecting: {STREAMS: 0.6}}
    no_goals = {streaming: None, asking: None}
    contenders = [
        ("xlate upper", ["xlate upper"], goals),
        ("xlate upper on trio", ["xlate upper", "--backend=trio"], no_goals),
        ("@pf.stage", ["benchmarks.tcp:user_stage"], no_goals),
    ]
    with peer("protocol") as protocol, peer("streams") as streams:
        peers = {PROTOCOL: protocol, STREAMS: streams}
        for name, arguments, works in contenders:
            with ours(*arguments) as server:
                for (work, load, unit), goal in works.items():
                    yield from compare(
                        f"{name}, {work}",
                        per_cpu_second(load, server),
                        {kind: per_cpu_second(load, each) for kind, each in peers.items()},
                        unit=unit,
                        goals=goal,
                        rounds=ROUNDS if goal else harness.ROUNDS,
                    )


def redis_protocol() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as folder:
        for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", MANUAL.read_text(), re.S):
            Path(folder, name).write_text(code)
        with started("kv.py", cwd=folder) as server, peer("redis", "--modules", folder) as streams:
            for work, depth in ("one command at a time", 1), ("16 commands pipelined", 16):
                yield from compare(
                    f"Redis protocol, {work}",
                    per_cpu_second(redis_benchmark, server, depth=depth),
                    {STREAMS: per_cpu_second(redis_benchmark, streams, depth=depth)},
                    unit="commands/s",
                    goals={STREAMS: 1},
                    rounds=ROUNDS,
                )


def over_tls() -> Iterator[Comparison]:
    import trustme

    authority, client = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    with (
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.tempfile() as pem,
        peer("protocol", "--ssl-certfile", pem) as protocol,
        ours("xlate upper", "--ssl-certfile", pem) as server,
    ):
        yield from compare(
            f"xlate upper over TLS, round trips, {CLIENTS} clients",
            per_cpu_second(round_trips, server, tls=client),
            {PROTOCOL: per_cpu_second(round_trips, protocol, tls=client)},
            unit="lines/s",
        )


def memory() -> Iterator[Figure]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    for name, pipeline in (
        ("xlate upper", "xlate upper"),
        ("@pf.stage", "benchmarks.tcp:user_stage"),
    ):
        size = memory_per_connection(pipeline)
        work = f"{name}, memory for each of {HELD:,} connections"
        yield Figure(work, f"{size / 1000:.1f} KB", "under 40 KB", size < 40_000)
