"""Writing to the console, devices and FIFOs, and what writing to a file shares with that."""

import codecs
import errno
import os
import select
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO, TextIOWrapper, UnsupportedOperation
from typing import Any, TextIO
from weakref import WeakValueDictionary

from ...extend import IO
from .compression import Format
from .encoding import KEEP_STRAY_BYTES
from .writing import Target

NEW_FILE = 0o666  # less the umask
_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}


def write_all(descriptor: int, data: bytes) -> None:
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:  # whoever shares the pipe or terminal has made it non-blocking
            room = select.poll()
            room.register(descriptor, select.POLLOUT)
            if room.poll()[0][1] & select.POLLNVAL:  # macOS cannot poll a terminal.
                time.sleep(0.01)


# Called in the writing thread: so that a progress line can be erased first.
before_printing: set[Callable[[], object]] = set()


class _StandardOutput(Target):
    may_hang = True

    def __init__(self, stream: TextIO | None, encoding: str) -> None:
        super().__init__()
        self._stream = stream
        self._encode = codecs.getincrementalencoder(encoding)(KEEP_STRAY_BYTES).encode
        self._descriptor: int | None = None
        if isinstance(stream, TextIOWrapper):
            with suppress(UnsupportedOperation):
                self._descriptor = stream.fileno()

    def flush_at_once(self) -> bool:
        # A pipe that has room takes this much whole, even at four bytes a character.
        is_small = 4 * sum(map(len, self.queue.copy())) < select.PIPE_BUF
        if self._descriptor is None or not is_small or self._mutex.locked():
            return False
        room = select.poll()
        room.register(self._descriptor, select.POLLOUT)
        if room.poll(0) != [(self._descriptor, select.POLLOUT)] or os.isatty(self._descriptor):
            return False
        with suppress(Exception):  # It is kept, and the usual way of writing raises it.
            self._flush(sync=False)
        return self.error is None

    def _write(self, text: str, *, sync: bool) -> None:
        if self._stream is None:
            raise OSError(errno.EBADF, "standard output is closed")
        for notify in list(before_printing):
            notify()
        if self._descriptor is None:
            self._stream.write(text)
        self._stream.flush()
        if self._descriptor is not None:
            # Not through the stream: a thread left waiting in it would keep its lock at exit.
            write_all(self._descriptor, self._encode(text))


_consoles: WeakValueDictionary[tuple[int, str], Target] = WeakValueDictionary()


def standard_output(encoding: str) -> Target:
    """One queue for every `console`, so that lines appear in the order in which they came."""
    return _consoles.setdefault((id(sys.stdout), encoding), _StandardOutput(sys.stdout, encoding))


def is_stream(path: str) -> bool:
    """Whether `path` is a device, a FIFO or an open descriptor: not ours to replace or lock."""
    if os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


class Encoder:
    """Makes text into the bytes of one file, or of one member of a compressed file."""

    def __init__(self, encoding: str, format: Format | None) -> None:
        self.encode = codecs.getincrementalencoder(encoding)(KEEP_STRAY_BYTES).encode
        self._compressor: Any = format and format.compressor()

    def pack(self, text: str, *, is_last: bool) -> bytes:
        data = self.encode(text)
        if self._compressor is None:
            return data
        return b"".join(
            [self._compressor.compress(data), self._compressor.flush() if is_last else b""]
        )


class Stream(Target):
    may_hang = True

    def __init__(self, path: str, encoding: str, format: Format | None) -> None:
        super().__init__()
        self._path = path
        self._encoder = Encoder(encoding, format)
        self._is_last = False
        self._file: FileIO | None = None

    async def finish(self, io: IO[Any, Any], *, for_good: bool) -> None:
        self._is_last = True
        await self.flush(sync=False)  # a FIFO's reader is waiting for it to be opened

    def close(self) -> None:
        if self._file is not None and not self._mutex.locked():
            self._file.close()

    def _write(self, text: str, *, sync: bool) -> None:
        if self._file is None:
            # Opened anew, a redirected descriptor would have a position of its own.
            own = _DESCRIPTORS.get(self._path)
            self._file = FileIO(self._path if own is None else os.dup(own), "a")
        write_all(self._file.fileno(), self._encoder.pack(text, is_last=self._is_last))
