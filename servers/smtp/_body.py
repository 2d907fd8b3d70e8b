"""A message's bytes: in memory when they are few, and on disk when they are many."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

BLOCK = 1 << 20
"""The most of one message that is kept in memory, and the unit in which the rest is read."""


class LargeBody:
    """A body that is read from disk a block at a time."""

    size: int
    ascii: bool

    def blocks(self) -> Iterator[bytes]:
        raise NotImplementedError


class ScratchBody(LargeBody):
    """A body in a nameless file, so that nothing is left over however the process ends.

    Its owner closes it. One that an application has kept is closed when it is collected.
    """

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self.size = 0
        self.ascii = True
        self._directory = directory
        self._fd: int | None = None
        self._close_file: Callable[[], object] = lambda: None
        self._closed = False
        self._lock = threading.Lock()  # A thread must never use a number that has been reissued.

    def append(self, data: bytes) -> None:
        with self._lock:
            write_all(self._descriptor(), data)
        self.size += len(data)
        self.ascii = self.ascii and data.isascii()

    def blocks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, BLOCK):
            with self._lock:
                block = os.pread(self._descriptor(), BLOCK, offset)
            yield block

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_file()

    def _descriptor(self) -> int:
        if self._closed:
            raise ValueError("the text of a large message is gone once it has been refused")
        if self._fd is None:
            file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
            self._fd, self._close_file = file.fileno(), weakref.finalize(self, file.close)
        return self._fd


class DerivedBody(LargeBody):
    """A body that is made from another each time it is read. `pieces` may be of any size."""

    def __init__(self, pieces: Callable[[], Iterable[bytes]], size: int, ascii: bool) -> None:
        self._pieces = pieces
        self.size, self.ascii = size, ascii

    def blocks(self) -> Iterator[bytes]:
        rest = b""
        for piece in self._pieces():
            rest += piece
            while len(rest) >= BLOCK:  # The spool takes only whole blocks, except for the last.
                yield rest[:BLOCK]
                rest = rest[BLOCK:]
        if rest:
            yield rest


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
