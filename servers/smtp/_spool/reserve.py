"""Disk space that a spool keeps for itself, since it takes room even to delete a message."""

import os
from contextlib import suppress
from pathlib import Path

from .._body import write_all
from .._disk import open_private

SMALLEST, LARGEST = 256 << 10, 8 << 20
LOW = 1 << 20


class Reserve:
    """The file `reserve`. Its user has the spool's lock."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._log = database.with_name(f"{database.name}-wal")
        self._file = database.with_name("reserve")
        self._given_up = 0

    def fit(self, content: int, *, shrink: bool = True) -> None:
        """Make it right for a database of `content` bytes, if the disk has room to spare."""
        size = min(max(SMALLEST, 2 << content.bit_length()), LARGEST)
        if size == (present := _size(self._file)):
            return
        disk = os.statvfs(self._database)
        size = min(size, disk.f_blocks * disk.f_frsize // 8)
        if size < present and shrink:
            os.truncate(self._file, size)
        elif size > present and disk.f_bavail * disk.f_frsize > size + LOW:
            _grow(self._file, size)

    def give_up(self) -> int:
        """Free the space, and return how much that was."""
        size = _size(self._file)
        self._file.unlink(missing_ok=True)
        self._given_up = max(self._given_up, size)
        return size

    def take_back(self) -> None:
        """Keep what there is of the space that was given up, for the next program to need it."""
        size = self._given_up
        while size >= SMALLEST // 8 and _size(self._file) < size:
            _grow(self._file, size)
            size = size * 7 // 8

    def lend_to_log(self, size: int) -> None:
        """Put space where no other program can take it. SQLite ignores zeros after its log."""
        if size and self._log.exists():
            _grow(self._log, _size(self._log) + size)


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
