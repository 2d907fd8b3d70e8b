"""The database's format, and the way to it from format 1.

A row of `messages` is a message, or a *part* of one: some of its recipients, who go their own way.
A part has no blocks, and its outcomes are copied to its message, so it is only ever a schedule.

    state        'queued': it may be sent now
                 'deferred': it becomes 'queued' at `due`
                 'failed': it is forgotten at `due`
                 'divided': its parts stand for it
                 'damaged'
                 or the name of the relay that holds it
    destination  the domains of those who wait for it, so that each gets its turn
    route        a relay's number for the route that it takes; 0 until it has been routed
    held         whether an operator has put it on hold
    part_of      the key of the message, if this is a part
    bounce_of    the key of the message whose failure this reports

AUTOINCREMENT keeps a late report on a deleted message from landing on a new one. Any change to the
text of a CREATE statement is a new VERSION, since a database that differs counts as damaged.
"""

import re
import sqlite3
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from .._errors import DamagedMessage
from .._idna import ascii_address
from .._message import pack_envelope
from .._protocol.trust import is_on_this_machine
from .rows import BLOCK_BITS, NO_DOMAIN, destination_of, load_outcomes, restore, waiting

VERSION = 2
PAGE = 4096
APPLICATION = int.from_bytes(b"pfsp")
FORMAT_1_COLUMNS = 11

# A query must repeat one of these to the letter, for SQLite to use its index.
READY = "state = 'queued' AND NOT held"
NOT_QUEUED = "state != 'queued'"

_BLOCKS = (
    "CREATE TABLE blocks (key INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, data BLOB NOT NULL)"
)
_MESSAGES = (
    """CREATE TABLE messages (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    arrived REAL NOT NULL,
    due REAL NOT NULL,
    size INTEGER NOT NULL,
    ascii INTEGER NOT NULL,
    envelope BLOB NOT NULL,
    checksum INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    attempts INTEGER NOT NULL DEFAULT 0,
    outcomes TEXT,
    destination TEXT NOT NULL,
    route INTEGER NOT NULL DEFAULT 0,
    held INTEGER NOT NULL DEFAULT 0,
    part_of INTEGER,
    bounce_of INTEGER
)""",
    f"CREATE INDEX ready ON messages (route, destination, due) WHERE {READY}",
    f"CREATE INDEX not_queued ON messages (state, due) WHERE {NOT_QUEUED}",
    "CREATE INDEX parts ON messages (part_of) WHERE part_of IS NOT NULL",
    "CREATE INDEX bounces ON messages (bounce_of) WHERE bounce_of IS NOT NULL",
    f"""CREATE TRIGGER forget AFTER DELETE ON messages BEGIN
    DELETE FROM blocks WHERE key >= old.key << {BLOCK_BITS} AND key < (old.key + 1) << {BLOCK_BITS};
END""",
)
SCHEMA = f"""
PRAGMA page_size = {PAGE};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {VERSION};
BEGIN;
{";".join([_BLOCKS, *_MESSAGES])};
COMMIT;
"""
_OUR_BOUNCE = re.compile(rb"(?s)From: Mail Delivery System <.*?\r\nArrival-Date: ([^\r]*)")


def has_our_schema(db: sqlite3.Connection) -> bool:
    query = "SELECT sql FROM sqlite_master"
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript(SCHEMA)
        return set(model.execute(query)) <= set(db.execute(query))


def migrate(db: sqlite3.Connection) -> None:
    """Turn format 1 into this one, in one transaction. The bodies are not touched."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        for step in "DROP TRIGGER forget", "DROP INDEX queue", "ALTER TABLE messages RENAME TO old":
            db.execute(step)
        for statement in _MESSAGES:
            db.execute(statement)
        rows = map(rebuilt, db.execute("SELECT * FROM old"))
        db.executemany(f"INSERT INTO messages VALUES ({','.join('?' * 16)})", rows)
        db.execute("DROP TABLE old")
        link_bounces(db)
        db.execute(f"PRAGMA user_version = {VERSION}")


def rebuilt(row: Sequence[Any]) -> tuple[Any, ...]:
    """A message's row of either format, in this one, as if no relay had yet routed it."""
    key, id, arrived, due, size, ascii, envelope, checksum, state, attempts, stored, *more = row
    _, _, held, _, bounce_of = more or (None, None, 0, None, None)
    destination = NO_DOMAIN
    with suppress(DamagedMessage):  # A relay will find that out again, and set it aside.
        message = restore(envelope, checksum, b"")
        destination = destination_of(waiting(message.recipients, load_outcomes(stored)))
        # Format 1 did not record whom we trusted, and a stranger's mail must not be signed.
        if not more and (peer := message.peer) and message.user is None:
            message.trusted = is_on_this_machine(peer)
            checksum = zlib.crc32(envelope := pack_envelope(message))
    if state in ("queued", "divided"):
        state = "deferred" if stored and isinstance(due, float) and due > time.time() else "queued"
    kept = key, id, arrived, due, size, ascii, envelope, checksum, state, attempts, stored
    return *kept, destination, 0, held, None, bounce_of


def link_bounces(db: sqlite3.Connection) -> None:
    """Find what each bounce of format 1 reports on, by the sender, time and recipients in it."""
    failures: dict[tuple[str, int], list[tuple[int, list[bytes]]]] = defaultdict(list)
    query = "SELECT key, arrived, envelope, checksum, outcomes FROM messages"
    for key, arrived, envelope, checksum, stored in db.execute(f"{query} WHERE outcomes NOT NULL"):
        with suppress(DamagedMessage, TypeError, OverflowError):
            fates = load_outcomes(stored).items()
            if failed := [ascii_address(to).encode() for to, f in fates if f.state == "failed"]:
                failures[restore(envelope, checksum, b"").sender, int(arrived)].append(
                    (key, failed)
                )
    links = []
    bounces = db.execute(
        "SELECT m.key, envelope, m.checksum, data FROM messages m JOIN blocks b "
        f"ON b.key = m.key << {BLOCK_BITS} WHERE bounce_of IS NULL "
        "AND (instr(envelope, x'0a0a0a0a0a') OR instr(envelope, x'550a0a0a0a'))"  # No sender.
    )
    for key, envelope, checksum, text in bounces if failures else ():
        with suppress(DamagedMessage, TypeError, ValueError):
            report, found = restore(envelope, checksum, b""), _OUR_BOUNCE.match(text)
            if found and not report.sender:
                arrived = int(parsedate_to_datetime(found[1].decode()).timestamp())
                candidates = failures[report.recipients[0], arrived]
                for place, (original, failed) in enumerate(candidates):
                    if any(b"; %b\r\n" % to in text for to in failed):
                        links.append((original, key))
                        candidates.append(candidates.pop(place))  # The next is another's, if any.
                        break
    bounces.close()
    db.executemany("UPDATE messages SET bounce_of = ? WHERE key = ?", links)
