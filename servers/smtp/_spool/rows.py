"""Messages as rows of the database, and back again."""

import json
import sqlite3
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence

from .._body import BLOCK, LargeBody
from .._errors import DamagedMessage, Outcome, SpoolError
from .._message import Message, pack_envelope, unpack_envelope
from .._patterns import domain_of

BLOCK_BITS = 16  # A block's key is its message's key, shifted by this, plus its position.
IN_LIST = "IN (SELECT value FROM json_each(?))"
OVER = ("delivered", "failed")
NO_DOMAIN, MANY_DOMAINS = "-", "*"
_LONGEST_DESTINATION = 320
_ROWS_AT_ONCE = 128


def destination_of(recipients: Sequence[str]) -> str:
    """What the queue is shared among: the recipients' domain, or their domains with spaces."""
    if len(recipients) == 1:
        return domain_of(recipients[0]) or NO_DOMAIN
    names = " ".join(sorted({domain_of(to) or NO_DOMAIN for to in recipients}))
    return names if 0 < len(names) <= _LONGEST_DESTINATION else MANY_DOMAINS


def waiting(recipients: Iterable[str], outcomes: Mapping[str, Outcome]) -> list[str]:
    return [to for to in recipients if to not in outcomes or outcomes[to].state not in OVER]


def insert(db: sqlite3.Connection, messages: Sequence[Message]) -> int:
    """Add messages within a transaction, and return the last one's key.

    It takes few statements, since each costs a wait for the GIL.
    """
    key: int = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()[0]
    now = time.time()
    rows: list[tuple[object, ...]] = []
    blocks: list[tuple[object, ...]] = []
    for message in messages:
        key += 1
        envelope, size = pack_envelope(message), message.size
        if size > BLOCK << BLOCK_BITS:
            raise SpoolError(f"a message of {size} bytes is too large for the spool")
        to, checksum = destination_of(message.recipients), zlib.crc32(envelope)
        rows.append((key, message.id, now, now, size, int(message.ascii), envelope, checksum, to))
        for position, data in enumerate(message.blocks(), key << BLOCK_BITS):
            blocks.append((position, zlib.crc32(data), data))
            if size > BLOCK:
                _insert_rows(db, "blocks", blocks)
                blocks.clear()
    _insert_rows(db, "blocks", blocks)
    columns = "key, id, arrived, due, size, ascii, envelope, checksum, destination"
    _insert_rows(db, f"messages ({columns})", rows)
    return key


def read_envelope(db: sqlite3.Connection, key: int) -> tuple[Message, dict[str, Outcome]]:
    """A row's message, with no body, and its outcomes. Raises KeyError or DamagedMessage."""
    query = "SELECT envelope, checksum, outcomes FROM messages WHERE key = ?"
    for envelope, checksum, stored in db.execute(query, (key,)).fetchall():
        return restore(envelope, checksum, b""), load_outcomes(stored)
    raise KeyError(key)


def divide(db: sqlite3.Connection, key: int, groups: Iterable[tuple[int, list[str]]]) -> None:
    """Let groups of a row's recipients go their own ways, each under the route given with it."""
    try:
        message, outcomes = read_envelope(db, key)
    except KeyError:  # It has just gone with another part, which was damaged.
        return
    for route, names in groups:
        envelope = pack_envelope(message.replace(recipients=names))
        known = json.dumps({to: outcomes[to] for to in names if to in outcomes})
        db.execute(
            "INSERT INTO messages (id, arrived, due, size, ascii, attempts, part_of, "
            "envelope, checksum, outcomes, destination, route) "
            "SELECT id, arrived, due, size, ascii, attempts, coalesce(part_of, key), "
            "?, ?, ?, ?, ? FROM messages WHERE key = ?",
            (envelope, zlib.crc32(envelope), known, destination_of(names), route, key),
        )
    db.execute("DELETE FROM messages WHERE key = ? AND part_of IS NOT NULL", (key,))
    db.execute("UPDATE messages SET state = 'divided' WHERE key = ?", (key,))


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


def _insert_rows(db: sqlite3.Connection, table: str, rows: Sequence[tuple[object, ...]]) -> None:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        db.execute(f"INSERT INTO {table} VALUES {marks}", [value for row in some for value in row])
