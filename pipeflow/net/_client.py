"""Outgoing connections, and reading from a task."""

import os
import socket
import ssl
from typing import Any, Self

import anyio

from ..backend.reactor import current_reactor
from ..errors import Error
from ._address import Address, explained
from ._clock import Clock
from ._connection import Connection
from ._listener import send_promptly
from ._receiver import Receiver
from ._wire import READ_SIZE, WRITE_TIMEOUT

CONNECT_TIMEOUT = 30.0


async def connect(
    host: str,
    port: int = 0,
    *,
    tls: ssl.SSLContext | None = None,
    server_hostname: str | None = None,
    timeout: float | None = CONNECT_TIMEOUT,
    write_timeout: float | None = WRITE_TIMEOUT,
) -> Connection:
    """Connect to a host, or to `unix:PATH`. The caller closes the connection.

    `timeout` covers the name look-up and any TLS handshake. Every failure is an `OSError`:
    `TimeoutError` and `ssl.SSLError` are among them.
    """
    address = Address(host.removeprefix("[").removesuffix("]"), port)
    with anyio.move_on_after(timeout):
        try:
            sock, peer = await _reach(address, timeout)
        except (OSError, UnicodeError) as error:
            raise explained(error, f"cannot connect to {address}") from None
        connection = Connection(sock, peer, Clock(current_reactor()), write_timeout)
        try:
            if tls is not None:
                name = server_hostname or address.host
                connection.start_tls(tls, server_hostname=name, timeout=None)
                await connection.handshake()
        except BaseException:
            connection.abort()
            raise
        return connection
    raise TimeoutError(f"cannot connect to {address}: no answer in {timeout:g} s")


async def _reach(address: Address, timeout: float | None) -> tuple[socket.socket, Any]:
    if address.path is not None:
        return await _dial(socket.AF_UNIX, address.path), address.path
    if not 0 < address.port <= 65535:
        raise OSError("a port is a number from 1 to 65535")
    try:
        found: Any = socket.getaddrinfo(*address, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await anyio.getaddrinfo(*address, type=socket.SOCK_STREAM)
    *others, last = found
    for family, *_, name in others:
        # An address that never answers must leave time for the rest.
        with anyio.move_on_after((timeout or CONNECT_TIMEOUT) / len(found)):
            try:
                return await _dial(family, name), name
            except OSError:
                pass
    return await _dial(last[0], last[-1]), last[-1]


async def _dial(family: int, name: Any) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        try:
            sock.connect(name)
        except BlockingIOError:
            if family == socket.AF_UNIX:  # Here it means a full backlog, not "in progress".
                raise
            await anyio.wait_writable(sock)
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code)) from None
    except BaseException:
        sock.close()
        raise
    if family != socket.AF_UNIX:
        send_promptly(sock)
    return sock


class LineTooLong(Error, ValueError):
    """The peer sent more than the limit without ending the line."""


class Stream(Receiver):
    """`Stream(connection)` is for code that runs in a task. A cancelled read loses nothing.

    As a context manager it closes the connection, or aborts it if the block raises. Reads give
    what had arrived before a loss, and then raise its `OSError`.
    """

    __slots__ = ("_buffer", "connection", "ended")

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.ended = False
        self._buffer = bytearray()
        connection.attach(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.connection.close()
        else:
            self.connection.abort()

    @property
    def unread(self) -> int:
        """How many bytes have arrived that no read has taken."""
        return len(self._buffer)

    def on_data(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= READ_SIZE:
            self.connection.pause_reading()
        self.connection._notify()

    def on_eof(self) -> None:
        self.ended = True
        self.connection._notify()

    def on_lost(self, error: Exception | None) -> None:
        self.ended = True

    async def read(self) -> bytes:
        """Whatever has arrived, or `b""` at the end."""
        while not self._buffer and await self._more():
            pass
        return self._take(len(self._buffer))

    async def readline(self, limit: int = READ_SIZE) -> bytes:
        """A line with its LF; at the end, whatever is left. Raises `LineTooLong`."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched, limit)) < 0:
            searched = len(self._buffer)
            if searched >= limit:
                raise LineTooLong(f"a line is longer than {limit} bytes")
            if not await self._more():
                return self._take(searched)
        return self._take(end + 1)

    async def send(self, data: bytes | bytearray | memoryview) -> None:
        """Write, then wait while the connection is congested."""
        self.connection.write(data)
        await self.connection.drain()

    async def start_tls(
        self, context: ssl.SSLContext, *, server_hostname: str | None = None
    ) -> None:
        """Discard unread input, which was not protected, and complete a TLS handshake."""
        self._buffer.clear()
        self.connection.start_tls(context, server_hostname=server_hostname)
        await self.connection.handshake()

    def _take(self, count: int) -> bytes:
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    async def _more(self) -> bool:
        connection = self.connection
        if connection.last_input:
            self._buffer += connection.last_input
            connection.last_input = b""
            return True
        if connection.error is not None:
            connection._check()
        if self.ended or connection.closing:
            return False
        connection.resume_reading()
        await connection._change()
        return True
