"""One file of a log, known by its content, and its rotated files. Every call blocks."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from io import FileIO
from typing import Any, Final, NamedTuple
from zlib import crc32

from .compression import format_of
from .reading import BLOCK, open_without_waiting

_HEAD, _TAIL = 4096, 256  # bytes
_LIBRARIES: Final = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}
# After the log's own name: .1, -20270101, .2027-01-01_05, or .tmp while it is being copied.
_LABEL_AFTER: Final = r"[.-]\d[\d._T-]*?|\.tmp"
# Before its extension: a number or a date, but not the -2 of a second worker's log.
_LABEL_WITHIN: Final = r"\.\d+|[._-]\d{4}[\d._T-]+?"


class Fingerprint(NamedTuple):
    """What a file was at one moment. A checkpoint keeps these, as lists."""

    inode: int
    modified: int  # nanoseconds
    size: int  # 0 if it is compressed
    samples: Sequence[Sequence[int]]  # the offset, length and CRC of its first line, head and tail


class LogFile:
    """An open file, which is unpacked as it is read if its name says so. Raises `OSError`."""

    def __init__(self, path: str, label: str = "") -> None:
        self.path, self.label = path, label
        self._file = FileIO(path, opener=open_without_waiting)
        self._unpacked: Any = None
        self._start: int | None = None
        try:
            if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                raise OSError(f'"{path}" is not a regular file')
            if format := format_of(path):
                self._unpacked = import_module(_LIBRARIES[format.name]).open(self._file)
            self.seen = self.fingerprint()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def read(self, offset: int, size: int) -> bytes:
        if self._unpacked is None:
            return os.pread(self._file.fileno(), size, offset)
        try:
            self._unpacked.seek(offset)
            data: bytes = self._unpacked.read(size)
        except Exception as error:  # each library has its own
            raise OSError(f'"{self.path}" is damaged or cut short: {error}') from None
        return data

    def start(self) -> int | None:
        """Where its text begins, if it has any.

        A writer that does not append goes on at its old offset after a truncation, behind NULs.
        """
        offset = 0
        while self._start is None and (data := self.read(offset, BLOCK if offset else _HEAD)):
            offset += len(data)
            if text := data.lstrip(b"\0"):
                self._start = offset - len(text)
        return self._start

    def fingerprint(self) -> Fingerprint:
        status = os.fstat(self._file.fileno())
        size = status.st_size if self._unpacked is None else 0
        pieces = []
        if status.st_size and (start := self.start()) is not None:
            head = self.read(start, _HEAD)
            pieces = [(start, head[: head.find(b"\n") + 1] or head), (start, head)]
            if size > start + _HEAD:
                pieces.append((size - _TAIL, self.read(size - _TAIL, _TAIL)))
        samples = [(offset, len(data), crc32(data)) for offset, data in pieces]
        return Fingerprint(status.st_ino, status.st_mtime_ns, size, samples)

    def continues(self, earlier: Fingerprint) -> bool:
        """Whether it has all that the earlier file had, and perhaps more."""
        return all(crc32(self.read(offset, size)) == crc for offset, size, crc in earlier.samples)

    def is_start_of(self, other: Fingerprint) -> bool:
        """Whether it has the other file's text, as far as it goes."""
        for number, (offset, size, crc) in enumerate(other.samples):
            if crc32(data := self.read(offset, size)) != crc:
                return number > 0 and len(data) < size
        return bool(other.samples)

    def is_same(self, other: Fingerprint) -> bool:
        """Whether it is that file, or a whole copy."""
        if not (other.samples and self.continues(other)):
            return False
        return self.seen.inode == other.inode or not self.read(other.size, 1)


class Archive(NamedTuple):
    """Where the rotated files of a log may be, and how they may be named."""

    folder: str
    stem: str
    extension: str = ""  # if the label comes before it, as in app.1.log

    def names(self) -> dict[str, tuple[str, int]]:
        """The path and the inode of each file, by its label, such as ".1"."""
        label = _LABEL_WITHIN if self.extension else _LABEL_AFTER
        stem, extension = re.escape(self.stem), re.escape(self.extension)
        name = re.compile(rf"{stem}(?P<label>{label}){extension}(?P<packed>\.gz|\.bz2|\.xz)?")
        found: dict[str, tuple[str, int]] = {}
        for entry in _entries(self.folder):
            match = name.fullmatch(entry.name)
            # While both are there, the compressed one is unfinished.
            if match and not (match["packed"] and match["label"] in found):
                found[match["label"]] = entry.path, entry.inode()
        return found


def archives(path: str, old_folder: str | None) -> Iterator[Archive]:
    """Those that a log may have, the likeliest first."""
    home, name = os.path.split(os.path.realpath(path))
    stem, extension = os.path.splitext(name)

    def folders() -> Iterator[str]:
        yield old_folder or home
        for entry in () if old_folder else _entries(home):
            with suppress(OSError):
                # One that has a file of the same name belongs to another log.
                if entry.is_dir() and not os.path.lexists(os.path.join(entry, name)):
                    yield entry.path

    for folder in folders():
        yield Archive(folder, name)
        if extension:
            yield Archive(folder, stem, extension)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def oldest_first(files: list[LogFile], oldest: LogFile | None) -> list[LogFile]:
    """In the order of their last writes, and within one tick of the clock by their labels."""

    def number(file: LogFile) -> int:
        return int(re.sub(r"\D", "", file.label) or 0)

    def age(file: LogFile) -> tuple[int, int]:
        is_date = number(file) > 99_999
        counts_up = is_date or (oldest is not None and 0 < number(oldest) < number(file))
        return file.seen.modified, number(file) if counts_up else -number(file)

    return sorted(files, key=age)
