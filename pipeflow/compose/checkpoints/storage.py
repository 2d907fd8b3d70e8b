"""The two kinds of file in which a checkpoint is kept. Every call here blocks.

A checkpoint holds *positions*, which are JSON under a name, and the *keys* of finished records.

One that only counts records has one position, and is one line of JSON. That is always padded to the
same length, so that a save is one write within one disk sector. An empty file counts none.

Any other is an SQLite database, whose `user_version` is its format. A run adds keys to `recent`, a
row of JSON for each save. The next run sorts them into `finished`, which is far quicker than
putting each in its place as it comes, and means that a run finds only the keys of earlier ones.
"""

import fcntl
import json
import os
import sqlite3
import threading
from pathlib import Path
from typing import Any, Final

from ...disk import sync_directory, sync_file

COUNT: Final = "a count of records"  # the one content that needs no database
LINE_FORMAT: Final = 1
DATABASE_FORMAT: Final = 1

_KIND: Final = "pipeflow checkpoint"
_LENGTH: Final = 128
_SQLITE: Final = b"SQLite format 3\0"
_APPLICATION: Final = int.from_bytes(b"pfck")
_FOREIGN: Final = "it is some other kind of file, or is damaged"
_TABLES: Final = (
    "create table about (content text not null)",
    "create table positions (name text primary key, position text not null) without rowid",
    "create table finished (key primary key) without rowid",
    "create table recent (keys text not null)",
)


def locked(path: str) -> int:
    """A descriptor of the file, which is made if need be. Raises `OSError` or `ValueError`."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fstat(descriptor).st_size:
            sync_directory(Path(path).resolve().parent)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise ValueError("another run has it") from None
        raise
    return descriptor


def is_line(descriptor: int) -> bool | None:
    """Whether the file is not a database; or None, if it is empty."""
    return start != _SQLITE if (start := os.pread(descriptor, len(_SQLITE), 0)) else None


def mismatch(found: str, wanted: str) -> ValueError:
    return ValueError(f"it holds {found}, but this run would keep {wanted}; give it another file")


class CountFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        data = os.pread(descriptor, 64 * _LENGTH, 0)
        self._position = _parsed(data) if data else None
        self._is_saved = True

    def position(self, name: str) -> Any:
        return self._position

    def write(self, positions: dict[str, Any], keys: list[str | int]) -> None:
        [self._position], self._is_saved = positions.values(), False

    def commit(self) -> None:
        if not self._is_saved:
            fields = {"kind": _KIND, "format": LINE_FORMAT, **(self._position or {})}
            os.pwrite(self._descriptor, f"{json.dumps(fields):{_LENGTH - 1}}\n".encode(), 0)
            os.ftruncate(self._descriptor, _LENGTH)  # an editor may have made it longer
            sync_file(self._descriptor)
            self._is_saved = True

    def close(self) -> None:
        pass


def _parsed(data: bytes) -> dict[str, int]:
    try:
        stored = json.loads(data)
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.pop("kind", None) != _KIND:
        raise ValueError(_FOREIGN)
    if (version := stored.pop("format", None)) != LINE_FORMAT:
        raise ValueError(f"it has format {version}, which needs a newer pipeflow")
    are_numbers = all(type(value) is int and value >= 0 for value in stored.values())
    if not (are_numbers and stored.keys() >= {"records", "crc32"}):
        raise ValueError("it is damaged")
    return stored


class Database:
    """Any one thread may use it at a time. Its caller has the file's lock."""

    def __init__(self, path: str) -> None:
        # SQLite takes no locks: on macOS and NFS, the caller's own would exclude them.
        uri = f"{Path(path).absolute().as_uri()}?vfs=unix-none"
        self._db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        self._look_up = self._db.cursor().execute
        self._opening = threading.Lock()
        self.has_keys = False

    def open(self, content: str) -> None:
        """Raises `ValueError` for a file that is not ours, which is left as it is."""
        with self._opening:
            execute = self._db.execute
            execute("pragma locking_mode = exclusive")
            is_new = not self._value("select count(*) from sqlite_master")
            if not is_new:
                self._check(content)
            execute("pragma synchronous = full")
            execute("pragma fullfsync = on")
            execute("begin")
            if is_new:
                execute(f"pragma application_id = {_APPLICATION}")
                execute(f"pragma user_version = {DATABASE_FORMAT}")
                for table in _TABLES:
                    execute(table)
                execute("insert into about values (?)", [content])
            execute(
                "insert or ignore into finished"
                " select value from recent, json_each(recent.keys) order by value"
            )
            execute("delete from recent")
            self.has_keys = self._value("select exists (select * from finished)")
            self.commit()

    def _check(self, content: str) -> None:
        if self._value("pragma application_id") != _APPLICATION:
            raise ValueError(_FOREIGN)
        if (version := self._value("pragma user_version")) != DATABASE_FORMAT:
            raise ValueError(f"it has format {version}, which needs a newer pipeflow")
        if (found := self._value("select content from about")) != content:
            raise mismatch(found, content)

    def _value(self, query: str) -> Any:
        return self._db.execute(query).fetchone()[0]

    def has(self, key: str | int) -> bool:
        return self._look_up("select 1 from finished where key = ?", (key,)).fetchone() is not None

    def position(self, name: str) -> Any:
        query = "select position from positions where name = ?"
        row = self._db.execute(query, [json.dumps(name)]).fetchone()
        return row and json.loads(row[0])

    def write(self, positions: dict[str, Any], keys: list[str | int]) -> None:
        if positions:  # The name of a file may not be valid UTF-8, but as JSON it is.
            self._db.execute(
                "insert or replace into positions"
                " select json_extract(value, '$[0]'), json_extract(value, '$[1]')"
                " from json_each(?)",
                [json.dumps([list(map(json.dumps, pair)) for pair in positions.items()])],
            )
        if keys:
            text = json.dumps(keys, separators=(",", ":"))
            self._db.execute("insert into recent values (?)", [text])

    def commit(self) -> None:
        self._db.execute("commit")
        self._db.execute("begin")  # A look-up is much quicker within a transaction.

    def interrupt(self) -> None:
        """From any thread: make `open` fail soon."""
        self._db.interrupt()

    def close(self) -> None:
        """What was not committed is forgotten."""
        with self._opening:
            self._db.close()
