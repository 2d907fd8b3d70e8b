"""Numbered messages between an event loop and that of its child process, in both directions."""

import os
from collections.abc import Callable
from struct import Struct
from time import monotonic
from typing import Final

from ...backend.reactor import Timer, current_reactor

_HEAD: Final = Struct("!QQ")  # a message's number and its length
_READ_SIZE: Final = 1 << 17
_LONGEST_PASS: Final = 0.005  # seconds for which messages wait for a pass of the loop to end


class Channel:
    """A system call costs more than many a message, so one pass of the loop shares a write."""

    def __init__(
        self, on_message: Callable[[int, bytearray], object], on_end: Callable[[], object]
    ) -> None:
        self._on_message, self._on_end = on_message, on_end
        self._reactor = current_reactor()
        self._descriptor: int | None = None
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._is_flush_due = self._is_blocked = False
        self._flushed_at = monotonic()
        self._timer: Timer | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._outgoing) and self._descriptor is not None

    def open(self, descriptor: int) -> None:
        """Messages may be sent before this. The caller keeps the descriptor, and closes it."""
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._reactor.hold()
        self._reactor.set_reader(descriptor, self.read)
        self.flush()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            self._reactor.set_reader(descriptor, None)
            if self._is_blocked:
                self._reactor.set_writer(descriptor, None)
            self._reactor.release()

    def send(self, number: int, data: bytes = b"", *, linger: float = 0.0) -> None:
        """With `linger`, it may wait so many seconds for later messages."""
        self._outgoing += _HEAD.pack(number, len(data))
        self._outgoing += data
        if linger and self._timer is None:
            self._timer = self._reactor.call_later(linger, self.flush)
        elif not (linger or self._is_flush_due):
            self._is_flush_due = True
            self._reactor.call_soon(self._flush_when_due)
        if monotonic() > self._flushed_at + _LONGEST_PASS + linger and not self._is_blocked:
            self.flush()

    def _flush_when_due(self) -> None:
        self._is_flush_due = False
        self.flush()

    def flush(self) -> None:
        self._flushed_at = monotonic()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._descriptor is None or not self._outgoing:
            return
        try:
            del self._outgoing[: os.write(self._descriptor, self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # `read` will come to the end, after what is still to be read
        if self._is_blocked != bool(self._outgoing):
            self._is_blocked = not self._is_blocked
            self._reactor.set_writer(self._descriptor, self.flush if self._is_blocked else None)

    def read(self) -> None:
        if self._descriptor is None:
            return
        try:
            data = os.read(self._descriptor, _READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            self._on_end()
            return
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _HEAD.size:
            number, length = _HEAD.unpack_from(incoming)
            if len(incoming) < (end := _HEAD.size + length):
                break
            message = incoming[_HEAD.size : end]
            del incoming[:end]
            self._on_message(number, message)
