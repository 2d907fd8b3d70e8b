"""The spool: mail that has been accepted and not yet delivered."""

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from .._body import BLOCK, LargeBody
from .._errors import DamagedMessage, Outcome, SpoolError
from .._message import Message, pack_envelope, unpack_envelope
from .database import BLOCK_BITS, Database

QUEUED = Outcome("queued")
IN_LIST = "IN (SELECT value FROM json_each(?))"
RETRY_NOTE = b"retry"
_ROWS_AT_ONCE = 128
_STATES = ("queued", "failed", "damaged")


@dataclass(frozen=True)
class Entry:
    """A spooled message without its body. Times are seconds since the epoch.

    `state` is queued, sending, deferred, failed or damaged; `recipients` has each one's own.
    """

    id: str
    state: str
    sender: str
    recipients: dict[str, Outcome]
    size: int
    arrived: float
    attempts: int
    next_attempt: float | None


class Stats(NamedTuple):
    """How many messages wait, the age in seconds of the oldest, and how many were given up."""

    depth: int
    age: float
    failed: int


class Spool:
    """A directory of mail that any number of processes may use at once. The caller closes it.

    The methods block, may be called from any thread, and raise SpoolError.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self.path = Path(path).absolute()
        self.database = Database(self.path, create=create)

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def add(self, *messages: Message) -> None:
        """Store all of `messages` with one sync, or none of them."""
        with self.database.writing() as db:
            self.database.require_room(sum(message.size for message in messages))
            insert(db, messages)

    def entries(self) -> Iterator[Entry]:
        """Every message, oldest first. No lock is held between steps."""
        key = 0
        while rows := self._entries("key > ? ORDER BY key LIMIT 500", key):
            key = rows[-1][0]
            yield from (entry for _, entry in rows)

    def get(self, id: str) -> tuple[Entry, Message]:
        """Raises KeyError if there is no such message."""
        with self.database.reading() as db:
            for key, entry in self._entries("id = ? LIMIT 1", id):
                query = "SELECT size, ascii, envelope, checksum FROM messages WHERE key = ?"
                for size, ascii, envelope, checksum in db.execute(query, (key,)).fetchall():
                    body = SpooledBody(self.database, key, size, ascii)
                    return entry, restore(envelope, checksum, body)
        raise KeyError(id)

    def retry(self, ids: Iterable[str] | None = None) -> set[str]:
        """Make messages due now, by default all that are not failed. Returns the ids it found.

        A failed message that is named starts afresh, for the recipients who never got it.
        """
        now = time.time()
        where = "state NOT IN ('failed', 'damaged')" if ids is None else f"id {IN_LIST}"
        with self.database.writing() as db:
            found = db.execute(
                f"SELECT key, id, state, outcomes FROM messages WHERE {where}",
                () if ids is None else (json.dumps(list(ids)),),
            ).fetchall()
            for key, _, state, stored in found:
                if state == "queued":
                    db.execute("UPDATE messages SET due = min(due, ?) WHERE key = ?", (now, key))
                elif state in _STATES:
                    fates = load_outcomes(stored).items()
                    done = {to: fate for to, fate in fates if fate.state == "delivered"}
                    db.execute(
                        "UPDATE messages SET state = 'queued', due = ?, arrived = ?, "
                        "attempts = 0, outcomes = ? WHERE key = ?",
                        (now, now, json.dumps(done), key),
                    )
        for relay in self.path.glob("relays/*"):
            _leave_note(relay, RETRY_NOTE)
        return {row[1] for row in found}

    def delete(self, ids: Iterable[str]) -> set[str]:
        """Remove messages, and return the ids it found. Only one already on the wire still goes."""
        with self.database.writing() as db:
            query = f"SELECT key, id, state FROM messages WHERE id {IN_LIST}"
            found = db.execute(query, (json.dumps(list(ids)),)).fetchall()
            keys = json.dumps([row[0] for row in found])
            db.execute(f"DELETE FROM messages WHERE key {IN_LIST}", (keys,))
        for key, _, state in found:
            if state not in _STATES:
                _leave_note(self.path / "relays" / state, b"%d" % key)
        while self.database.reclaim():
            pass
        return {row[1] for row in found}

    def stats(self) -> Stats:
        dead = "('failed', 'damaged')"
        with self.database.reading() as db:
            total, failed, oldest = db.execute(
                f"SELECT (SELECT count(*) FROM messages), "
                f"(SELECT count(*) FROM messages WHERE state IN {dead}), "
                f"(SELECT arrived FROM messages WHERE state NOT IN {dead} ORDER BY key LIMIT 1)"
            ).fetchone()
        age = 0.0 if oldest is None else max(0.0, time.time() - oldest)
        return Stats(total - failed, age, failed)

    def _entries(self, where: str, value: object) -> list[tuple[int, Entry]]:
        with self.database.reading() as db:
            rows = db.execute(
                "SELECT key, id, state, envelope, checksum, outcomes, size, arrived, attempts, due "
                f"FROM messages WHERE {where}",
                (value,),
            ).fetchall()
        return [(row[0], _entry(row[1:])) for row in rows]


class SpooledBody(LargeBody):
    """A body that stays in the database until it is read."""

    def __init__(self, database: Database, key: int, size: int, ascii: int) -> None:
        self._database = database
        self._first = key << BLOCK_BITS
        self.size = size
        self.ascii = bool(ascii)

    def blocks(self) -> Iterator[bytes]:
        for position, start in enumerate(range(0, self.size, BLOCK)):
            with self._database.reading() as db:
                query = "SELECT data, checksum FROM blocks WHERE key = ?"
                rows = db.execute(query, (self._first + position,)).fetchall()
            data, checksum = rows[0] if rows else (None, None)
            yield verified(data, checksum, min(BLOCK, self.size - start))


def insert(db: sqlite3.Connection, messages: Sequence[Message]) -> None:
    """Add messages within a transaction, in few statements: each costs a wait for the GIL."""
    (last,) = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()
    now = time.time()
    rows: list[tuple[object, ...]] = []
    blocks: list[tuple[object, ...]] = []
    for key, message in enumerate(messages, last + 1):
        envelope, size = pack_envelope(message), message.size
        if size > BLOCK << BLOCK_BITS:
            raise SpoolError(f"a message of {size} bytes is too large for the spool")
        rows.append(
            (key, message.id, now, now, size, message.ascii, envelope, zlib.crc32(envelope))
        )
        for position, data in enumerate(message.blocks(), key << BLOCK_BITS):
            blocks.append((position, zlib.crc32(data), data))
            if size > BLOCK:
                _insert_rows(db, "blocks", blocks)
                blocks.clear()
    _insert_rows(db, "blocks", blocks)
    _insert_rows(db, "messages (key, id, arrived, due, size, ascii, envelope, checksum)", rows)


def verified(data: object, checksum: object, size: int | None = None) -> bytes:
    if not isinstance(data, bytes) or size not in (None, len(data)):
        raise DamagedMessage("part of the message is missing from the spool")
    if zlib.crc32(data) != checksum:
        raise DamagedMessage("the message does not match its checksum")
    return data


def restore(envelope: object, checksum: object, body: bytes | LargeBody) -> Message:
    return unpack_envelope(verified(envelope, checksum), body)


def load_outcomes(stored: str | None) -> dict[str, Outcome]:
    try:
        return {to: Outcome(*fate) for to, fate in json.loads(stored).items()} if stored else {}
    except (AttributeError, TypeError, ValueError):
        raise DamagedMessage("the record of the message's recipients is damaged") from None


def _entry(row: Sequence[Any]) -> Entry:
    id, state, envelope, checksum, stored, size, arrived, attempts, due = row
    try:
        message, outcomes = restore(envelope, checksum, b""), load_outcomes(stored)
    except DamagedMessage:
        return Entry(id, "damaged", "", {}, size, arrived, attempts, None)
    next_attempt = due if state == "queued" else None
    if state not in _STATES:
        state = "sending"
    elif state == "queued" and attempts:
        state = "deferred"
    recipients = {to: outcomes.get(to, QUEUED) for to in message.recipients}
    return Entry(id, state, message.sender, recipients, size, arrived, attempts, next_attempt)


def _insert_rows(db: sqlite3.Connection, table: str, rows: Sequence[tuple[object, ...]]) -> None:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        db.execute(f"INSERT INTO {table} VALUES {marks}", [value for row in some for value in row])


def _leave_note(relay: Path, note: bytes) -> None:
    try:
        fd = os.open(relay, os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:
        return  # That relay has just ended.
    with open(fd, "wb") as file:
        file.write(note + b"\n")
