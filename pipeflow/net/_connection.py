"""A connection: what can be asked of one, and the ways in which a task can wait for one."""

import copy
import os
import socket
import ssl
from collections.abc import Callable
from typing import BinaryIO

import anyio
import anyio.lowlevel

from ._address import Address
from ._receiver import NOBODY
from ._wire import READ_SIZE, ConnectionBase

_FILE_STEP = 1024 * 1024


class Connection(ConnectionBase):
    """A connected socket. Nothing is read until `attach`; its owner must `close` or `abort` it.

    Attributes:
        congested: Too much is unsent. Stop writing until `on_drained`, or await `drain`.
        closing: It was closed, aborted or lost. Writes are ignored.
        closed: The socket is gone.
        endpoint: The `Endpoint` that it came by; None if we made the connection.
        error: Why it was lost, if not by our own choice.
        last_input: What had arrived, unread, when a write or `watch_for_reset` met the loss.
        unsent: The number of bytes that the system has not yet taken.
        write_timeout: It is lost if the peer takes nothing for this many seconds.
    """

    __slots__ = ()

    @property
    def local(self) -> Address:
        """Our own end; an empty address once `closed`. A proxy's header may give it instead."""
        if self._local is not None:
            return self._local
        return Address("", 0) if self.closed else Address.of(self._sock.getsockname())

    @property
    def tls(self) -> ssl.SSLObject | None:
        """The TLS session (cipher, peer certificate, ALPN), once it is established."""
        return self._tls.ssl if self._tls is not None and self._tls.established else None

    @property
    def attached(self) -> bool:
        """Whether a receiver has taken it up."""
        return self._receiver is not NOBODY

    def set_keepalive(self) -> None:
        """Have the system probe an idle peer, and so notice one that has vanished."""
        try:
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        except OSError:
            pass  # It is closed; or, on macOS, it was reset, as the next read will say.

    def watch_for_reset(self) -> None:
        """On Linux, notice a reset at once even while reading is paused or has ended."""
        if not self.closed:
            self._reactor.set_watcher(self._fd, self._on_broken)

    def _on_broken(self) -> None:
        self._reactor.set_watcher(self._fd, None)
        if code := self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._lose_with_input(OSError(code, os.strerror(code)))

    def has_input(self) -> bool:
        """Whether data, the end of input or a loss has arrived, and is yet to be told."""
        if self._eof or self.closed or (self._tls is not None and self._tls.incoming.pending):
            return True
        try:
            self._sock.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError as error:
            self._lose(error)
        return True

    def _peek(self, callback: Callable[[bytes], object]) -> None:
        """Call back once with input, which stays unread. At the end of input, close instead."""

        def on_readable() -> None:
            try:
                data = self._sock.recv(READ_SIZE, socket.MSG_PEEK)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._stop_reading()
            if data:
                self._tell(callback, data)
            else:
                self.abort()

        if not self.closed:
            self._reading = True
            self._reactor.set_reader(self._fd, on_readable)

    def _skip(self, count: int) -> None:
        """Drop bytes that `_peek` has shown."""
        try:
            self._sock.recv(count)
        except OSError as error:
            self._lose(error)

    async def drain(self) -> None:
        """Wait while `congested`. Raises `OSError` if the connection is closed or lost."""
        while self.congested:
            await self._change()
        self._check()

    async def flush(self) -> None:
        """Wait until the system has taken all that was written. Raises as `drain` does."""
        while self.unsent:
            await self._change()
        self._check()

    async def sendfile(self, file: BinaryIO, offset: int, count: int) -> int:
        """Send part of a regular file, and say how much that was: less if the file ends first.

        Raises as `drain` does. Write nothing else meanwhile.
        """
        position, end = offset, offset + count
        while position < end:
            await self.flush()
            sent = self._send_from(file.fileno(), position, min(end - position, _FILE_STEP))
            if not sent:
                break
            position += sent
            if position < end and not self.unsent:
                await anyio.lowlevel.checkpoint()
        self._check()
        return position - offset

    def _send_from(self, fd: int, offset: int, count: int) -> int:
        if self._tls is None:
            try:
                return os.sendfile(self._fd, fd, offset, count)
            except OSError:
                # An ordinary write waits out a full socket, and tells its faults from the file's.
                count = min(count, 4096)
        data = os.pread(fd, min(count, 4 * READ_SIZE), offset)
        self.write(data)
        return len(data)

    async def handshake(self) -> None:
        """Wait for the handshake begun by `start_tls`. Raises `OSError` if it fails."""
        while self._in_handshake() and not self.closed:
            await self._change()
        self._check()

    @property
    def lacks_close_notify(self) -> bool:
        """Whether TLS is in use, and the peer has not said within it that its data is complete."""
        return self._tls is not None and not self._tls.ended

    async def wait_closed(self) -> None:
        """Wait until the socket is gone."""
        while not self.closed:
            await self._change()

    def loss(self) -> OSError:
        """An error to raise, which says why the connection is closed."""
        if isinstance(self.error, OSError):
            return copy.copy(self.error)
        return ConnectionAbortedError("the connection is closed")

    def _check(self) -> None:
        if self.closed:
            raise self.loss()

    async def _change(self) -> None:
        if self._changed is None:
            self._changed = anyio.Event()
        await self._changed.wait()
