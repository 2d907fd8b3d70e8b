"""Disk space that a spool keeps for itself, since it takes room even to delete a message."""

import os
from contextlib import suppress
from pathlib import Path

from .._body import write_all
from .._disk import open_private

SMALLEST, LARGEST = 512 << 10, 8 << 20
LOW = 1 << 20
SLICE = 48 << 10  # Enough for SQLite's shared memory, or a relay's file.


class Reserve:
    """The file `reserve`. Its user has the spool's lock."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._log = database.with_name(f"{database.name}-wal")
        self._file = database.with_name("reserve")
        self._before = 0

    def fit(self, content: int, *, shrink: bool = True) -> None:
        """Make it right for a database of `content` bytes, if the disk has room to spare."""
        size = _right_for(content)
        if size == (present := _size(self._file)):
            return
        disk = os.statvfs(self._database)
        size = min(size, disk.f_blocks * disk.f_frsize // 4)
        if size < present and shrink:
            os.truncate(self._file, size)
        elif size > present and disk.f_bavail * disk.f_frsize > size + LOW:
            _grow(self._file, size)

    def free(self, size: int) -> None:
        """Give up some space, for something that needs it this instant."""
        if present := _size(self._file):
            os.truncate(self._file, max(present - size, 0))
            self._before = max(self._before, present)

    def lend_to_log(self) -> None:
        """Move half to where only SQLite can use it. SQLite ignores zeros after its log."""
        if (half := _size(self._file) // 2) and self._log.exists():
            wanted = _size(self._log) + half
            self.free(half + SLICE)
            _grow(self._log, wanted)

    def take_back(self) -> None:
        """Keep what there is of the space that was given up, for the next program to need it."""
        size = min(self._before, _right_for(_size(self._database)))
        while size > max(_size(self._file), SLICE):
            _grow(self._file, size)
            size = size * 7 // 8


def _right_for(content: int) -> int:
    return min(max(SMALLEST, 2 << content.bit_length()), LARGEST)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _grow(path: Path, size: int) -> None:
    with suppress(OSError), open(open_private(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            write_all(file.fileno(), bytes(size - _size(path)))
