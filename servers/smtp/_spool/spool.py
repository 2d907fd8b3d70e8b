"""The spool: mail that has been accepted and not yet delivered."""

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from .._body import BLOCK, LargeBody
from .._errors import DamagedMessage, SpoolError
from .._message import Message, pack_envelope
from .._patterns import Domains, domain_of
from .database import Database
from .entries import ENTRY_COLUMNS, Entry, Filter, entry_of
from .format import NOT_QUEUED
from .holders import free, known_dead
from .notes import ask_for_retry, recall
from .rows import (
    BLOCK_BITS,
    IN_LIST,
    destination_of,
    insert,
    read_envelope,
    restore,
    verified,
    waiting,
)

_AT_ONCE = 1000  # Messages in one transaction, so that a million do not keep the receiver out.
_GIVEN_UP = ("failed", "damaged")
_WITH_PARTS = f"(key {IN_LIST} OR part_of {IN_LIST})".replace("?", "?1")


class Stats(NamedTuple):
    """How many messages wait, the age in seconds of the oldest, and how many were given up."""

    depth: int
    age: float
    failed: int


class Spool:
    """A directory of mail that any number of processes may use at once. The caller closes it.

    The methods block, may be called from any thread, and raise SpoolError. Those that take `ids`
    and `only` act on the messages that have those ids and pass that filter, and return their ids.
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
        with self.database.writing(adding=sum(message.size for message in messages)) as db:
            insert(db, messages)

    def entries(self, only: Filter | None = None) -> Iterator[Entry]:
        """Every message, oldest first. No lock is held between steps."""
        for some in self._find(None, only):
            yield from some.values()

    def get(self, id: str) -> tuple[Entry, Message]:
        """Raises KeyError if there is no such message."""
        query = "SELECT size, ascii, envelope, checksum FROM messages WHERE key = ?"
        for some in self._find([id], None):
            for key, entry in some.items():
                with self.database.reading() as db:
                    for size, ascii, envelope, checksum in db.execute(query, (key,)).fetchall():
                        body = SpooledBody(self.database, key, size, ascii)
                        return entry, restore(envelope, checksum, body)
        raise KeyError(id)

    def retry(
        self, ids: Iterable[str] | None = None, only: Filter | None = None, *, failed: bool = False
    ) -> set[str]:
        """Make messages due now. Those on hold stay so.

        A failed message starts afresh, for the recipients who never got it, if it is named, by its
        id or its state, or with `failed`. Its bounce is no longer true, and is deleted if unsent.
        """
        named = ids is not None or bool(only and only.states)
        left_out = () if named else ("held",) if failed else ("held", *_GIVEN_UP)
        found: set[str] = set()
        for some in self._find(ids, only, left_out):
            with self.database.writing() as db:
                keys, now = json.dumps(list(some)), time.time()
                db.execute(
                    "UPDATE messages SET state = 'queued', due = min(due, ?2) "
                    f"WHERE {_WITH_PARTS} AND state = 'deferred'",
                    (keys, now),
                )
                untrue: list[tuple[int, str]] = []
                for key in [key for key, entry in some.items() if entry.state in _GIVEN_UP]:
                    untrue += _start_afresh(db, key, now)
            recall(self.path, untrue)
            for key, _ in untrue if ids is None else ():
                some.pop(key, None)
            found.update(entry.id for entry in some.values())
        ask_for_retry(self.path)
        return found

    def hold(self, ids: Iterable[str] | None = None, only: Filter | None = None) -> set[str]:
        """Keep messages from being sent, or given up. Only one already on the wire still goes."""
        return self._set_held(self._find(ids, only, _GIVEN_UP), True)

    def release(self, ids: Iterable[str] | None = None, only: Filter | None = None) -> set[str]:
        """End the hold on messages, and make them due now."""
        not_held = ("queued", "sending", "deferred", *_GIVEN_UP)
        return self._set_held(self._find(ids, only, not_held if ids is None else ()), False)

    def delete(self, ids: Iterable[str] | None, only: Filter | None = None) -> set[str]:
        """Remove messages. Only one already on the wire still goes.

        With a filter by domain, a message stays for those who wait for it in other domains.
        """
        return set(self.prune(ids, only))

    def prune(self, ids: Iterable[str] | None, only: Filter | None = None) -> dict[str, int | None]:
        """As `delete`, giving for each id how many recipients it lost, or None if it is gone."""
        found: dict[str, int | None] = {}
        for some in self._find(ids, only):
            with self.database.writing() as db:
                changed, lost = _states(db, some), {}
                if only and (domains := only.domains):
                    for key, entry in some.items():
                        if len(entry.recipients) > 1 and _drop_recipients(db, key, domains):
                            lost[key] = sum(domain_of(to) in domains for to in entry.recipients)
                whole = [key for key in some if key not in lost]
                db.execute(f"DELETE FROM messages WHERE {_WITH_PARTS}", (json.dumps(whole),))
            recall(self.path, changed)
            found.update((entry.id, lost.get(key)) for key, entry in some.items())
        while self.database.reclaim():
            pass
        return found

    def stats(self) -> Stats:
        dead = "('failed', 'damaged')"
        with self.database.reading() as db:
            total, failed, oldest = db.execute(
                "SELECT (SELECT count(*) FROM messages) "
                "- (SELECT count(*) FROM messages WHERE part_of IS NOT NULL), "
                f"(SELECT count(*) FROM messages WHERE {NOT_QUEUED} AND state IN {dead}), "
                f"(SELECT arrived FROM messages WHERE state NOT IN {dead} ORDER BY key LIMIT 1)"
            ).fetchone()
        age = 0.0 if oldest is None else max(0.0, time.time() - oldest)
        return Stats(total - failed, age, failed)

    def _set_held(self, chosen: Iterable[dict[int, Entry]], held: bool) -> set[str]:
        found: set[str] = set()
        for some in chosen:
            with self.database.writing() as db:
                keys = json.dumps(list(some))
                if not held:
                    db.execute(
                        "UPDATE messages SET state = 'queued', due = min(due, ?2) "
                        f"WHERE {_WITH_PARTS} AND held AND state = 'deferred'",
                        (keys, time.time()),
                    )
                db.execute(f"UPDATE messages SET held = ?2 WHERE {_WITH_PARTS}", (keys, held))
                changed = _states(db, some) if held else []
            recall(self.path, changed)
            found.update(entry.id for entry in some.values())
        return found

    def _find(
        self, ids: Iterable[str] | None, only: Filter | None, left_out: Container[str] = ()
    ) -> Iterator[dict[int, Entry]]:
        """Entries by their keys, some at a time. Mail that arrives meanwhile is left out."""
        for file in known_dead(self.path):  # Or what it held would pass for being sent.
            with suppress(SpoolError), self.database.writing() as db:
                free(db, file)
        where, values = only.narrowing() if only else ("1", [])
        wanted = None if ids is None else set(ids)
        if wanted is not None and len(wanted) <= _AT_ONCE:
            where, values = f"{where} AND id {IN_LIST}", [*values, json.dumps(list(wanted))]
        query = (
            f"SELECT key, {ENTRY_COLUMNS} FROM messages m WHERE key > ? AND key <= ? "
            f"AND part_of IS NULL AND {where} ORDER BY key LIMIT {_AT_ONCE}"
        )
        with self.database.reading() as db:
            after, (last,) = 0, db.execute("SELECT max(key) FROM messages").fetchone()
        while True:
            with self.database.reading() as db:
                rows = db.execute(query, (after, last, *values)).fetchall()
            if not rows:
                return
            after = rows[-1][0]
            entries = ((r[0], entry_of(r[1:])) for r in rows if wanted is None or r[1] in wanted)
            some = {
                key: entry
                for key, entry in entries
                if entry.state not in left_out and (only is None or only.admits(entry))
            }
            if some:
                yield some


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


def _states(db: sqlite3.Connection, keys: Iterable[int]) -> list[tuple[int, str]]:
    query = f"SELECT key, state FROM messages WHERE {_WITH_PARTS}"
    return db.execute(query, (json.dumps(list(keys)),)).fetchall()


def _start_afresh(db: sqlite3.Connection, key: int, now: float) -> list[tuple[int, str]]:
    """Returns the key and state of each bounce that it has deleted."""
    try:
        message, outcomes = read_envelope(db, key)
    except (KeyError, DamagedMessage):
        return []
    done = {to: fate for to, fate in outcomes.items() if fate.state == "delivered"}
    if not db.execute(
        "UPDATE messages SET state = 'queued', due = ?1, arrived = ?1, attempts = 0, "
        "outcomes = ?2, destination = ?3, route = 0, held = 0 "
        "WHERE key = ?4 AND state IN ('failed', 'damaged')",
        (now, json.dumps(done), destination_of(waiting(message.recipients, done)), key),
    ).rowcount:
        return []
    keys = [each for (each,) in db.execute("SELECT key FROM messages WHERE bounce_of = ?", (key,))]
    bounces = _states(db, keys)  # One for an alias may have been divided.
    db.execute(f"DELETE FROM messages WHERE {_WITH_PARTS}", (json.dumps(keys),))
    return bounces


def _drop_recipients(db: sqlite3.Connection, key: int, domains: Domains) -> bool:
    """Take `domains` out of a row and its parts. Returns whether anyone is left waiting for it."""
    with suppress(KeyError, DamagedMessage):
        message, outcomes = read_envelope(db, key)
        kept = [to for to in message.recipients if domain_of(to) not in domains]
        if rest := waiting(kept, outcomes):
            envelope = pack_envelope(message.replace(recipients=kept))
            db.execute(
                "UPDATE messages SET envelope = ?, checksum = ?, destination = ? WHERE key = ?",
                (envelope, zlib.crc32(envelope), destination_of(rest), key),
            )
            for (part,) in db.execute(
                "SELECT key FROM messages WHERE part_of = ?", (key,)
            ).fetchall():
                if not _drop_recipients(db, part, domains):
                    db.execute("DELETE FROM messages WHERE key = ?", (part,))
            return True
    return False
