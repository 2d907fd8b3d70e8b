"""Saving mail from a damaged spool, by reading its pages without SQLite.

SQLite reaches a row only through the file's header and the root of the row's table, so one bad page
there hides every message. The rows themselves lie in leaf pages, each of which makes sense alone.
The layout is that of https://www.sqlite.org/fileformat2.html, with the spool's own page size.
"""

import os
import sqlite3
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .format import FORMAT_1_COLUMNS, PAGE, link_bounces, rebuilt
from .rows import BLOCK_BITS

_TABLE_LEAF = 13
_MAPPED_AS_FREE = 2
_LEAST_USABLE = PAGE - 255
_VOTES = 200
_LARGEST_ROW = 64 << 20
_NUMBER, _NULL = (int, float), type(None)
_MESSAGE = (
    *(_NULL, str, _NUMBER, _NUMBER, int, int, bytes, int, str, int, (str, _NULL)),
    *(str, int, int, _NULL, (int, _NULL)),  # Parts are left out: a relay will make them again.
)
_BLOCK = (_NULL, int, bytes)
_NONSENSE = (IndexError, ValueError, struct.error)


def salvage(damaged: Path, new: sqlite3.Connection) -> int:
    """Copy what can be read into the empty spool `new`. Returns how many messages are whole."""
    with ExitStack() as files, new:
        new.execute("BEGIN")
        for key, row in _Pages(damaged, files).rows():
            if _has_types(row, _MESSAGE) or _has_types(row, _MESSAGE[:FORMAT_1_COLUMNS]):
                table, values = "messages", rebuilt((key, *row[1:]))
            elif _has_types(row, _BLOCK) and zlib.crc32(row[2]) == row[1]:
                table, values = "blocks", (key, *row[1:])
            else:
                continue
            marks = ",".join("?" * len(values))
            new.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", values)
        new.execute(
            f"DELETE FROM blocks WHERE key >> {BLOCK_BITS} NOT IN (SELECT key FROM messages)"
        )
        new.execute(
            "UPDATE messages AS m SET state = 'damaged' WHERE size != ("
            f"SELECT total(length(data)) FROM blocks WHERE key >= m.key << {BLOCK_BITS} "
            f"AND key < (m.key + 1) << {BLOCK_BITS})"
        )
        link_bounces(new)
        (whole,) = new.execute("SELECT count(*) FROM messages WHERE state != 'damaged'").fetchone()
    return int(whole)


class _Pages:
    """A database as of the last commit in its write-ahead log. Pages are numbered from 1."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self._file = files.enter_context(path.open("rb")).fileno()
        self._count = -(-path.stat().st_size // PAGE)
        self._logged: dict[int, int] = {}
        log = path.with_name(f"{path.name}-wal")
        with suppress(FileNotFoundError):
            self._log = files.enter_context(log.open("rb")).fileno()
            self._index_log()
        self._usable = self._usable_size()

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        """The key and the columns of each row, of whatever table."""
        # A free page still holds its old rows, and they are mail that has been delivered.
        free = self._free_list()
        for number in range(2, self._count + 1):
            page = self._read(number)
            if page[0] == _TABLE_LEAF and not self._is_free(number, free):
                for position in _cells(page):
                    with suppress(*_NONSENSE):
                        yield self._row(page, position)

    def _usable_size(self) -> int:
        """Some builds of SQLite keep the last bytes of each page. Only the header says how many.

        But a leaf is filled from its usable end, so the leaves can vote on where that is.
        """
        votes: Counter[int] = Counter()
        for number in range(2, self._count + 1):
            if (page := self._read(number))[0] == _TABLE_LEAF:
                with suppress(*_NONSENSE):
                    if _LEAST_USABLE <= (end := _end_of_content(page)) <= PAGE:
                        votes[end] += 1
            if votes.total() == _VOTES:
                break
        return max(votes, key=lambda end: (votes[end], end), default=PAGE)

    def _read(self, number: int) -> bytes:
        if not 0 < number <= self._count:
            raise IndexError(number)
        if number in self._logged:
            return os.pread(self._log, PAGE, self._logged[number])
        return os.pread(self._file, PAGE, (number - 1) * PAGE).ljust(PAGE, b"\0")

    def _index_log(self) -> None:
        header = os.pread(self._log, 32, 0).ljust(32, b"\0")
        pairs = struct.Struct(">II" if header[3] & 1 else "<II")
        first, second = struct.unpack_from(">II", header, 24)
        uncommitted: dict[int, int] = {}
        for offset in range(32, os.fstat(self._log).st_size - 24 - PAGE + 1, 24 + PAGE):
            frame = os.pread(self._log, 24 + PAGE, offset)
            number, count, salt, *checksum = struct.unpack_from(">II8sII", frame)
            for one, two in pairs.iter_unpack(frame[:8] + frame[24:]):
                first = (first + one + second) & 0xFFFFFFFF
                second = (second + two + first) & 0xFFFFFFFF
            if salt != header[16:24] or checksum != [first, second]:
                return
            uncommitted[number] = offset + 24
            if count:
                self._logged |= uncommitted
                self._count, uncommitted = count, {}

    def _free_list(self) -> set[int]:
        free: set[int] = set()
        with suppress(*_NONSENSE):
            trunk = int.from_bytes(self._read(1)[32:36])
            while trunk and trunk not in free:
                free.add(trunk)
                page = self._read(trunk)
                trunk, count = struct.unpack_from(">II", page)
                free.update(struct.unpack_from(f">{count}I", page, 8))
        return free

    def _is_free(self, number: int, free_list: set[int]) -> bool:
        """The pointer map and the free list both say so, and either may be what was damaged."""
        # A pointer map has five bytes for each of the pages that follow it.
        place = (number - 2) % (self._usable // 5 + 1)
        kind = self._read(number - place)[5 * (place - 1)] if place else 0
        return kind == _MAPPED_AS_FREE if 1 <= kind <= 5 else number in free_list

    def _row(self, page: bytes, position: int) -> tuple[int, list[Any]]:
        size, position = _varint(page, position)
        key, position = _varint(page, position)
        if size > min(_LARGEST_ROW, self._count * PAGE):
            raise ValueError(size)
        here, usable = size, self._usable
        if size > (most := usable - 35):
            least = (usable - 12) * 32 // 255 - 23
            here = least + (size - least) % (usable - 4)
            here = here if here <= most else least
        record = bytearray(page[position : position + here])
        following = page[position + here : position + here + 4]
        while len(record) < size:
            overflow = self._read(int.from_bytes(following))
            following = overflow[:4]
            record += overflow[4:usable]
        return key, _columns(bytes(record[:size]))


def _cells(leaf: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f">{min(int.from_bytes(leaf[3:5]), PAGE // 4)}H", leaf, 8)


def _end_of_content(leaf: bytes) -> int:
    """Where the last cell or free block ends. Raises ValueError if a row's overflow hides that."""
    last, free, free_end = max(_cells(leaf)), int.from_bytes(leaf[1:3]), 0
    while free > free_end:
        following, size = struct.unpack_from(">HH", leaf, free)
        free, free_end = following, free + size
    if free_end > last:
        return free_end
    size, position = _varint(leaf, last)
    if size > _LEAST_USABLE - 35:
        raise ValueError(size)
    return _varint(leaf, position)[1] + size


def _columns(record: bytes) -> list[Any]:
    start, position = _varint(record, 0)
    header, columns = record[:start], list[Any]()
    while position < len(header) and len(columns) <= len(_MESSAGE):
        kind, position = _varint(header, position)
        size = (kind - 12) // 2 if kind >= 12 else (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)[kind]
        data, start = record[start : start + size], start + size
        if kind >= 12:
            columns.append(data.decode(errors="replace") if kind % 2 else data)
        elif kind == 7:
            columns.append(struct.unpack(">d", data)[0])
        else:
            columns.append({0: None, 9: 1}.get(kind, int.from_bytes(data, signed=True)))
    if start != len(record):
        raise ValueError(start)
    return columns


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """No number in a spool needs the ninth byte that the format allows."""
    value = 0
    for end in range(position, position + 8):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    raise ValueError(position)


def _has_types(row: list[Any], types: tuple[Any, ...]) -> bool:
    return len(row) == len(types) and all(map(isinstance, row, types))
