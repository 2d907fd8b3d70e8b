import gc
import os
import signal
import socket
import sys
from contextlib import ExitStack

import anyio
import pytest
from structlog.testing import capture_logs
from support.sockets import client_tls, dial, exchange, has_ipv6, read_all, reset, server_tls, until

import pipeflow as pf
from pipeflow.net import Channel, _channel
from pipeflow.servers import tcp
from pipeflow.servers.tcp import _session

FAILED = b"error: the server failed\n"
CUT_OFF = b"error: the server gave up before it had finished\n"


async def reply(client, line):
    await client.send(line)
    return await client.readline()


@pytest.mark.backends("asyncio", "uvloop", "trio")
async def test_many_clients_are_served_at_once(serve):
    async with serve(pf.pipe("xlate upper"), port=0) as server:
        with ExitStack() as stack:
            clients = [stack.enter_context(await dial(server.port)) for _ in range(40)]
            for number, client in reversed(list(enumerate(clients))):
                assert await reply(client, b"client %d\n" % number) == b"CLIENT %d\n" % number


async def test_the_server_is_a_pool_of_pipelines(serve):
    async with serve(port=0) as server:
        with await dial(server.port) as client:
            assert await reply(client, b"echo\n") == b"echo\n"
            running = {state.node.call.declaration.name for state in server.run.states()}
    assert {"tcplisten", "deal", "pool", "receive", "send"} <= running


async def test_each_connection_gets_a_fresh_run_whose_whole_reply_follows_a_half_close(serve):
    async with serve("sort", port=0, processes=1) as server:
        assert await exchange(server.port, b"pear\napple\n") == b"apple\npear\n"
        assert await exchange(server.port, b"fig") == b"fig\n"


async def test_a_fixed_number_of_processes_makes_further_clients_wait(serve):
    async with serve(port=0, processes=1) as server:
        with await dial(server.port) as first, await dial(server.port) as second:
            await second.send(b"second\n")
            assert await reply(first, b"first\n") == b"first\n"
            assert (second.unread, len(server.listener.waiting)) == (0, 1)
            first.connection.close()
            assert await second.readline() == b"second\n"


async def test_lines_are_the_same_however_the_packets_fall(serve):
    async with serve(pf.map(repr), port=0) as server:
        with await dial(server.port) as client:
            await client.send(b"a\r")
            await anyio.wait_all_tasks_blocked()
            assert await reply(client, b"\nb\nc") == b"'a'\n"
            client.connection.write_eof()
            assert await read_all(client) == b"'b'\n'c'\n"


async def test_bytes_that_are_not_utf8_come_back_as_they_went(serve):
    async with serve("xlate upper", port=0) as server:
        assert await exchange(server.port, b"\xef\xbb\xbfa\xff\r\n") == b"A\xff\n"


async def test_records_of_any_kind_go_out_as_lines_in_order(serve):
    records = ["short", 7, b"bytes", "long" * 1000, "", "\ud83d"]
    async with serve(pf.source(records), port=0) as server:
        lines = (await exchange(server.port, b"")).split(b"\n")
    assert lines == [b"short", b"7", b"bytes", b"long" * 1000, b"", rb"\ud83d", b""]


async def test_an_endless_line_is_refused_after_the_lines_before_it_are_answered(serve):
    async with serve(port=0, max_line=100) as server:
        with capture_logs() as logs, await dial(server.port) as client:
            await client.send(b"fine\n" + b"x" * 5000)
            assert await read_all(client) == b"fine\nerror: a line is longer than 100 bytes\n"
    assert [(entry["log_level"], "exc_info" in entry) for entry in logs] == [("warning", False)]


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("raw", [False, True])
async def test_a_large_stream_is_echoed_whole(serve, raw, secure):
    data = (
        os.urandom(3_000_000)
        if raw
        else b"".join(b"%d" % n * (n % 700) + b"\n" for n in range(2000))
    )
    async with serve(port=0, raw=raw, tls=server_tls() if secure else None) as server:
        assert await exchange(server.port, data, tls=client_tls() if secure else None) == data


async def test_unix_sockets_and_ipv6(serve, tmp_path):
    for host in [f"unix:{tmp_path}/s", *["::1"] * has_ipv6()]:
        async with serve(host=host, port=0) as server:
            assert await exchange(server.port, b"hello\n", host) == b"hello\n"


async def test_a_reply_is_not_held_back_by_a_slow_line_behind_it(serve):
    release = anyio.Event()

    async def answer(line):
        if line == "slow":
            await release.wait()
        return line

    async with serve(pf.map(answer), port=0) as server:
        with await dial(server.port) as client, anyio.fail_after(2):
            assert await reply(client, b"quick\nslow\n") == b"quick\n"
            release.set()
            assert await client.readline() == b"slow\n"


async def test_a_stage_reaches_its_own_connection_and_can_close_it(serve):
    def tally(line):
        client = tcp.connection()
        client.state["seen"] = client.state.get("seen", 0) + 1
        if line == "quit":
            client.close()
        return f"{client.peer.host} {client.state['seen']}"

    async with serve(pf.map(tally), port=0, processes=1) as server:
        for _ in range(2):
            with await dial(server.port) as client:
                await client.send(b"hello\nquit\nunseen\n")
                assert await read_all(client) == b"127.0.0.1 1\n127.0.0.1 2\n"
    with pytest.raises(LookupError, match=r"tcp\.serve"):
        tcp.connection()


async def test_a_pipeline_that_ends_closes_the_connection(serve):
    async with serve("take 1", port=0) as server:
        with await dial(server.port) as client:
            await client.send(b"one\ntwo\n")
            assert await read_all(client) == b"one\n"


async def test_a_failing_stage_ends_only_its_own_connection(serve):
    async with serve(pf.map(int), port=0) as server:
        with capture_logs() as logs, await dial(server.port) as bystander:
            assert await exchange(server.port, b"1\nx\n2\n") == b"1\n" + FAILED
            assert await reply(bystander, b"3\n") == b"3\n"
    assert [type(entry["exc_info"]) for entry in logs] == [ValueError]


@pytest.mark.parametrize("secure", [False, True])
async def test_a_raw_client_gets_all_that_was_written_and_then_a_reset(serve, secure):
    @pf.stage
    async def fail_after_much(io):
        await io.output(bytes(3_000_000))
        raise KeyError("secret")

    tls, theirs = (server_tls(), client_tls()) if secure else (None, None)
    async with serve(fail_after_much(), port=0, raw=True, tls=tls) as server:
        with await dial(server.port, tls=theirs) as client, pytest.raises(ConnectionResetError):
            received = 0
            while part := await client.read():
                received += len(part)
        await server.listener.wait_idle()
    assert received == 3_000_000


@pytest.mark.usefixtures("quick_checks")
async def test_a_stall_ends_only_its_own_connection(serve):
    stalling = "(endchar ?) l: locate /a/ | f: fanin ? l: | f:"
    async with serve(stalling, port=0) as server:
        with capture_logs() as logs:
            assert await exchange(server.port, b"a\nb\n") == b"a\n" + FAILED
        assert await exchange(server.port, b"a\n") == b"a\n"
    assert ["stalled" in entry["error"] for entry in logs] == [True]


async def test_a_reset_cancels_the_pipeline_quietly_and_is_no_end_of_file(serve):
    events = []

    @pf.stage
    async def upload(io):
        try:
            async for line in io:
                events.append(line)
                if line == "sleep":
                    await anyio.sleep_forever()
            events.append("complete")
        finally:
            events.append("ended")

    async with serve(upload(), port=0) as server:
        for line in "part", "sleep":
            events.clear()
            with capture_logs() as logs:
                peer = socket.create_connection(server.address)
                peer.sendall(line.encode() + b"\n")
                await until(lambda: events)
                reset(peer)
                await until(lambda: "ended" in events)
            assert events == [line, "ended"]
            assert logs == []


@pytest.mark.parametrize("inputs", [0, 1])
async def test_a_reset_is_noticed_although_the_pipeline_does_not_read(serve, inputs):
    @pf.stage(inputs=inputs)
    async def deaf(io):
        io.sever_input()
        await io.output("ready")
        await anyio.sleep_forever()

    async with serve(deaf(), port=0) as server:
        peer = socket.create_connection(server.address)
        await until(lambda: server.connections)
        await anyio.to_thread.run_sync(peer.sendall, b"unread\n" * 100_000)
        reset(peer)
        await until(lambda: not server.connections)


@pytest.mark.skipif(sys.platform != "linux", reason="only epoll reports it")
async def test_a_reset_is_noticed_behind_input_that_a_stuck_pipeline_has_not_read(serve):
    async with serve(pf.map(lambda _: anyio.sleep_forever()), port=0) as server:
        with await dial(server.port) as client:
            client.connection.write(b"line\n" * 4_000_000)
            await until(lambda: server.connections)
            await anyio.wait_all_tasks_blocked()
            client.connection.abort(reset=True)
        await until(lambda: not server.connections)


async def test_a_pipeline_that_outstays_its_input_in_silence_is_cancelled(serve, monkeypatch):
    monkeypatch.setattr(_session, "FINISH_TIMEOUT", 0.1)
    stuck = pf.map(lambda _: anyio.sleep_forever())
    async with serve(stuck, port=0, idle_timeout=0.1) as server:
        with capture_logs() as logs, anyio.fail_after(5):
            assert await exchange(server.port, b"line\n") == CUT_OFF
    assert [entry["cure"] for entry in logs] == ["raise idle_timeout"]


@pytest.mark.parametrize("secure", [False, True])
async def test_a_silent_client_is_closed_while_others_are_served(serve, secure):
    tls, theirs = (server_tls(), client_tls()) if secure else (None, None)
    async with serve(port=0, tls=tls, idle_timeout=0.4) as server:
        with await dial(server.port) as silent, anyio.fail_after(5):
            assert await exchange(server.port, b"hello\n", tls=theirs) == b"hello\n"
            assert await read_all(silent) == b""


async def test_the_idle_timeout_spares_a_pipeline_at_work_and_one_that_is_sending(serve):
    @pf.stage
    async def slow(io):
        await io.peek()
        await anyio.sleep(0.4)
        io.consume()
        for _ in range(8):
            await io.output("tick")
            await anyio.sleep(0.05)
        await io.output(await io.read())

    async with serve(slow(), port=0, idle_timeout=0.25) as server:
        with await dial(server.port) as client:
            await client.send(b"go\n")
            assert [await client.readline() for _ in range(8)] == [b"tick\n"] * 8
            assert await reply(client, b"still here\n") == b"still here\n"


@pytest.mark.parametrize("size", [500, 500_000])
async def test_a_client_that_does_not_read_holds_back_its_pipeline_and_is_then_dropped(serve, size):
    made = 0

    def endless():
        nonlocal made
        while True:
            made += size
            yield "x" * size

    async with serve(pf.source(endless()), port=0, write_timeout=0.2) as server:
        with socket.create_connection(server.address):
            await until(lambda: made)
            await until(lambda: not server.connections)
    assert made < 32_000_000


async def test_a_client_past_the_limit_is_told_so(serve):
    async with serve(port=0, max_connections=1) as server:
        with await dial(server.port) as first:
            assert await exchange(server.port, b"hello\n") == b"error: too many connections\n"
            assert await reply(first, b"hello\n") == b"hello\n"


@pytest.mark.parametrize("finishes", [True, False])
async def test_stopping_closes_the_idle_at_once_and_gives_the_busy_their_grace(serve, finishes):
    started, release = anyio.Event(), anyio.Event()

    async def work(line):
        started.set()
        await release.wait()
        return line

    async with serve(pf.map(work), port=0) as server, anyio.create_task_group() as group:
        with await dial(server.port) as idle, await dial(server.port) as busy, anyio.fail_after(5):
            await busy.send(b"job\n")
            await started.wait()
            group.start_soon(server.stop, 30 if finishes else 0.2)
            assert await read_all(idle) == b""
            with pytest.raises(ConnectionRefusedError):
                await dial(server.port)
            if finishes:
                release.set()
            assert await read_all(busy) == (b"job\n" if finishes else CUT_OFF)
    assert server.run.cut_short != finishes


async def test_a_stop_serves_what_has_arrived_even_from_clients_that_wait_for_a_process(serve):
    release = anyio.Event()

    async def slow(line):
        await release.wait()
        return line

    async with serve(pf.map(slow) | "count lines", port=0, processes=1) as server:
        with ExitStack() as stack:
            clients = [stack.enter_context(await dial(server.port)) for _ in range(3)]
            for client in clients:
                client.connection.write((b"x" * 999 + b"\n") * 600)
                client.connection.write_eof()
            await until(lambda: len(server.listener.waiting) >= 1 and server.connections == 3)
            for client in clients:
                await client.connection.flush()
            async with anyio.create_task_group() as group:
                group.start_soon(server.stop, 20)
                await until(lambda: server.run.stopping)
                release.set()
            assert [await read_all(client) for client in clients] == [b"600\n"] * 3


@pytest.mark.parametrize("end", ["half-close", "close()", "stop", "idle", "broken TLS"])
async def test_only_an_input_that_was_not_cut_replaces_a_file(serve, tmp_path, end):
    (kept := tmp_path / "kept").write_text("old\n")
    seen = []

    def note(line):
        seen.append(line)
        if end == "close()":
            tcp.connection().close()
        return line

    flow = pf.map(note) | f"> {kept}" | "count lines"
    idle = 0.2 if end == "idle" else None
    async with serve(flow, port=0, tls=server_tls(), idle_timeout=idle) as server:
        with await dial(server.port, tls=client_tls()) as client:
            await client.send(b"new\npart")
            await until(lambda: seen)
            if end == "half-close":
                client.connection.write_eof()
            elif end == "broken TLS":
                client.connection.abort()
            elif end == "stop":
                await server.stop()
            await until(lambda: client.ended)
    assert kept.read_text() == {"half-close": "new\npart\n", "close()": "new\n"}.get(end, "old\n")


async def test_a_stop_cuts_off_a_client_that_never_pauses(serve, monkeypatch):
    monkeypatch.setattr(_channel, "DRAIN_BYTES", 100_000)
    async with serve("hole", port=0, raw=True) as server:
        with await dial(server.port) as client:
            await until(lambda: server.connections)
            client.connection.write(bytes(40_000_000))
            await server.stop(20)
        [receive] = [row for row in server.run.counts() if row.name == "receive"]
    assert 1 < receive.written < 300
    assert not server.run.cut_short


async def test_after_close_a_line_that_was_on_offer_does_not_reach_the_pipeline(serve):
    @pf.stage
    async def first_only(io):
        await io.output(await io.read())
        await anyio.wait_all_tasks_blocked()
        tcp.connection().close()
        async for line in io:
            await io.output(line)
        await io.output("end")

    async with serve(first_only(), port=0) as server:
        assert await exchange(server.port, b"one\ntwo\nthree") == b"one\nend\n"


async def test_stopping_closes_the_clients_that_were_waiting_for_a_process(serve):
    with ExitStack() as stack, anyio.fail_after(5):
        async with serve(port=0, processes=1) as server:
            clients = [stack.enter_context(await dial(server.port)) for _ in range(4)]
            await until(lambda: server.connections == 4)
        assert [await read_all(client) for client in clients] == [b""] * 4


async def test_an_embedded_server_raises_on_a_busy_port_and_leaves_signals_alone(serve):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    async with serve(port=0) as first:
        with pytest.raises(OSError, match="in use"):
            async with serve(port=first.port):
                pass
        assert await exchange(first.port, b"up\n") == b"up\n"
        assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


async def test_an_error_in_the_block_escapes_as_it_is_and_closes_the_clients(serve):
    with ExitStack() as stack:
        with pytest.raises(KeyError):
            async with serve(port=0) as server:
                client = stack.enter_context(await dial(server.port))
                assert await reply(client, b"up\n") == b"up\n"
                raise KeyError
        assert await read_all(client) == CUT_OFF


async def test_connections_that_end_by_reset_leave_nothing_behind(serve, request):
    gc.freeze()  # or each count would go through all that other tests have left
    request.addfinalizer(gc.unfreeze)

    def connections():
        gc.collect()
        return sum(isinstance(each, Channel) for each in gc.get_objects())

    async with serve("xlate upper", port=0) as server:
        assert await exchange(server.port, b"warm\n") == b"WARM\n"
        before, descriptors = connections(), len(os.listdir("/dev/fd"))
        peers = [socket.create_connection(server.address) for _ in range(200)]
        await until(lambda: server.connections == len(peers))
        for peer in peers:
            peer.sendall(b"line\npart")
            reset(peer)
        await until(lambda: not server.connections)
        assert len(os.listdir("/dev/fd")) <= descriptors
        await until(lambda: connections() <= before)
