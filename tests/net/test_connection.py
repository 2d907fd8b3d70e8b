import selectors
import socket
import ssl
from contextlib import asynccontextmanager

import anyio
import pytest
from structlog.testing import capture_logs
from support.sockets import client_tls, dial, exchange, read_all, reset, server_tls, until

from pipeflow import net
from pipeflow.backend import reactor as _reactor

pytestmark = pytest.mark.backends("asyncio", "uvloop", "trio")
LARGE = bytes(range(256)) * 32_768


class Echo(net.Receiver):
    def __init__(self, connection):
        self.connection = connection
        connection.attach(self)

    def on_data(self, data):
        self.connection.write(data)
        if self.connection.congested:
            self.connection.pause_reading()

    def on_drained(self):
        self.connection.resume_reading()

    def on_eof(self):
        self.connection.close()


class Events(net.Receiver):
    def __init__(self, connection):
        self.seen = []
        connection.attach(self)

    def on_data(self, data):
        self.seen.append(data)

    def on_eof(self):
        self.seen.append("eof")

    def on_deadline(self):
        self.seen.append("deadline")

    def on_lost(self, error):
        self.seen.append(type(error))


@asynccontextmanager
async def pair(**options):
    """An accepted connection, and the blocking socket at its other end."""
    accepted = []
    with net.Listener(**options) as listener, socket.create_connection(listener.address) as peer:
        listener.start(accepted.append)
        await until(lambda: accepted)
        yield accepted[0], peer


@pytest.mark.parametrize("secure", [False, True])
async def test_a_large_echo_arrives_whole_after_a_half_close(secure):
    with net.Listener(tls=server_tls() if secure else None) as listener:
        listener.start(Echo)
        assert await exchange(listener.port, LARGE, tls=client_tls() if secure else None) == LARGE
        await listener.wait_idle()


async def test_nothing_is_delivered_while_reading_is_paused():
    async with pair() as (connection, peer):
        events = Events(connection)
        connection.pause_reading()
        peer.sendall(b"held")
        peer.shutdown(socket.SHUT_WR)
        connection.set_deadline(0.01)
        await until(lambda: events.seen)
        connection.resume_reading()
        await until(lambda: "eof" in events.seen)
        connection.close()
        await until(lambda: len(events.seen) == 4)
        assert events.seen == ["deadline", b"held", "eof", type(None)]


@pytest.mark.parametrize("last_words", [[], [b"bye"]])
async def test_a_reset_is_a_loss_with_its_error(last_words):
    async with pair() as (connection, peer):
        events = Events(connection)
        peer.sendall(b"".join(last_words))
        reset(peer)
        await until(lambda: len(events.seen) > len(last_words))
        assert events.seen == [*last_words, ConnectionResetError]


async def test_the_poller_for_systems_without_epoll(monkeypatch):
    monkeypatch.setattr(_reactor, "_Poller", _reactor._Selector)
    monkeypatch.setattr(_reactor, "_WRITE", selectors.EVENT_WRITE)
    with net.Listener() as listener:
        listener.start(Echo)
        assert await exchange(listener.port, LARGE) == LARGE


async def test_a_receiver_attached_after_the_loss_hears_of_it():
    async with pair() as (connection, _):
        connection.abort()
        await anyio.wait_all_tasks_blocked()
        events = Events(connection)
        await until(lambda: events.seen)
        assert events.seen == [type(None)]


async def test_a_peer_that_reads_nothing_is_dropped_at_the_write_timeout():
    async with pair(write_timeout=0.05) as (connection, _):
        connection.write(LARGE * 4)
        assert connection.congested
        with pytest.raises(TimeoutError, match="read nothing"):
            await connection.drain()


async def test_the_whole_reply_reaches_a_client_whose_upload_is_never_read():
    def refuse(connection):
        connection.write(LARGE)
        connection.close()

    def upload_then_read(address):
        with socket.create_connection(address) as client:
            client.sendall(LARGE)
            return client.makefile("rb").read()

    with net.Listener() as listener:
        listener.start(refuse)
        assert await anyio.to_thread.run_sync(upload_then_read, listener.address) == LARGE


async def test_an_abort_that_discards_output_is_not_a_clean_end():
    def cut_short(connection):
        connection.write(LARGE * 4)
        connection.abort()

    with net.Listener() as listener, pytest.raises(ConnectionResetError):
        listener.start(cut_short)
        with await dial(listener.port) as client:
            await read_all(client)


async def test_a_moved_deadline_fires_once_at_its_latest_time():
    async with pair() as (connection, _):
        events = Events(connection)
        start = anyio.current_time()
        for seconds in (60, 0.01, 0.15):
            connection.set_deadline(seconds)
        await until(lambda: events.seen)
        assert anyio.current_time() - start >= 0.14
        assert events.seen == ["deadline"]


async def test_a_receiver_that_raises_ends_only_its_own_connection():
    class Fussy(Echo):
        def on_data(self, data):
            super().on_data(b"%d" % int(data))

    with net.Listener() as listener, capture_logs() as logs:
        listener.start(Fussy)
        assert await exchange(listener.port, b"x") == b""
        assert await exchange(listener.port, b"7") == b"7"
    assert [entry["event"] for entry in logs] == ["connection handler failed"]


async def test_starttls_upgrades_both_sides():
    class Upgrading(Echo):
        def on_data(self, data):
            if self.connection.tls:
                super().on_data(data)
            else:
                self.connection.write(b"go ahead\n")
                self.connection.start_tls(server_tls())
                self.connection.write(b"written early\n")

    with net.Listener() as listener:
        listener.start(Upgrading)
        with await dial(listener.port) as client:
            await client.send(b"STARTTLS\n")
            assert await client.readline() == b"go ahead\n"
            await client.start_tls(client_tls(), server_hostname="localhost")
            await client.send(b"secret\n")
            assert await client.readline() == b"written early\n"
            assert await client.readline() == b"secret\n"


async def test_a_certificate_for_another_name_is_refused():
    with net.Listener(tls=server_tls()) as listener, pytest.raises(ssl.SSLCertVerificationError):
        listener.start(Echo)
        await dial(listener.port, tls=client_tls(), server_hostname="other.test")


async def test_a_stream_refuses_a_line_past_its_limit():
    async with pair() as (connection, peer):
        peer.sendall(b"short\n" + b"x" * 20)
        stream = net.Stream(connection)
        assert await stream.readline(10) == b"short\n"
        with pytest.raises(net.LineTooLong):
            await stream.readline(10)
