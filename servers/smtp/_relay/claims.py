"""A relay's hold on spooled mail, and the rules by which it retries and gives up.

A relay claims a message by writing its own name as the message's state. It is alive as long as it
holds the lock on the file of that name, so a killed relay's claims are free at once, with no lease
to run out. Operators append notes to that file, which the relay reads just before it sends.
"""

import json
import math
import os
import sqlite3
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipeflow.extend import Logger

from .._body import BLOCK, LargeBody
from .._disk import make_directory, open_private, try_lock
from .._errors import (
    DELIVERED,
    DamagedMessage,
    FailureHandler,
    LoginDemanded,
    Outcome,
    Reject,
    Undelivered,
    Unreachable,
    Withdrawn,
)
from .._message import Message, new_id
from .._protocol.client import Delivery
from .._spool.database import BLOCK_BITS
from .._spool.spool import (
    IN_LIST,
    RETRY_NOTE,
    Spool,
    SpooledBody,
    insert,
    load_outcomes,
    restore,
    verified,
)
from .bounce import bounce

log = Logger("pipeflow.smtp")

DAY = 86400.0
MAX_BYTES_AT_ONCE = 8 << 20
_SWEEP_EVERY = 1.0
_READ_NOTES_EVERY = 0.0005


@dataclass(frozen=True)
class Schedule:
    """In seconds: the first wait, which doubles up to `longest`, and how long to go on."""

    first: float = 60.0
    longest: float = 3600.0
    give_up: float = 5 * DAY  # RFC 5321 §4.5.4.1
    keep_failed: float = 7 * DAY

    def __post_init__(self) -> None:
        if not (self.first > 0 and self.longest > 0 and self.give_up >= 0):
            raise ValueError("the waits between attempts must be more than 0")

    def wait(self, attempts: int) -> float:
        return min(math.ldexp(self.first, min(attempts - 1, 40)), max(self.first, self.longest))


@dataclass(slots=True)
class ClaimedMessage(FailureHandler):
    """A message that this relay holds. `message` names only the recipients who still wait."""

    holder: "SpoolClaims"
    key: int
    message: Message
    arrived: float
    attempts: int
    outcomes: dict[str, Outcome]
    error: BaseException | None = None
    delivery: Delivery | None = None  # How far the `smtp` stage has got with it.

    @property
    def weight(self) -> int:
        """The bytes of it that are in memory."""
        return 0 if self.message.large else self.message.size

    def is_withdrawn(self) -> bool:
        """Whether an operator has deleted the message since it was claimed."""
        self.holder.read_notes()
        return self.key in self.holder.deleted


@dataclass
class Tally:
    """How many attempts ended with a message delivered to all, kept for later, or given up.

    `unreachable` says why the next hop cannot be reached, while that is so.
    """

    delivered: int = 0
    deferred: int = 0
    failed: int = 0
    unreachable: str | None = None


class SpoolClaims:
    """One relay's dealings with a spool. The caller closes it.

    With `once`, no message is claimed again after an attempt. All the methods block, except the
    two that read notes.
    """

    def __init__(
        self, spool: Spool, schedule: Schedule, hostname: str, tally: Tally, *, once: bool = False
    ) -> None:
        self.once = once
        self.reclaim = spool.database.reclaim
        self._due_by = time.time() if once else math.inf
        self.deleted: set[int] = set()
        self.held_back: dict[int, None] = {}  # Refused for want of a login, the earliest first.
        self._retry_asked = False
        self._database = spool.database
        self._schedule = schedule
        self._hostname = hostname
        self._tally = tally
        self._relays = spool.path / "relays"
        self._name = f"relay-{os.getpid()}-{new_id()}"
        self._partial_note = b""
        self._next_sweep = self._next_reading = 0.0
        with self._database.writing():  # So that no sweep finds the file before it is locked.
            make_directory(self._relays)
            self._file = open_private(self._relays / self._name)
            try_lock(self._file)

    def close(self) -> None:
        """Put back whatever is still claimed or held back."""
        try:
            self.release(len(self.held_back))
            with self._database.writing() as db:
                db.execute("UPDATE messages SET state = 'queued' WHERE state = ?", (self._name,))
                (self._relays / self._name).unlink(missing_ok=True)
        finally:
            os.close(self._file)

    def retry_asked(self) -> bool:
        """Whether an operator has asked for a retry since the last call."""
        self.read_notes()
        asked, self._retry_asked = self._retry_asked, False
        return asked

    def read_notes(self) -> None:
        if (now := time.monotonic()) < self._next_reading:
            return
        self._next_reading = now + _READ_NOTES_EVERY
        while notes := os.read(self._file, 400):
            *lines, self._partial_note = (self._partial_note + notes).split(b"\n")
            self._retry_asked |= RETRY_NOTE in lines
            self.deleted.update(int(line) for line in lines if line.isdigit())

    def exchange(self, finished: Sequence[ClaimedMessage], wanted: int) -> list[ClaimedMessage]:
        """In one transaction, record what became of `finished` and claim up to `wanted` more."""
        if time.monotonic() >= self._next_sweep:
            self._sweep()
        now = time.time()
        due = "state = 'queued' AND due <= ? AND (due <= ? OR attempts = 0)"
        times = (now, self._due_by)
        if not finished and not (wanted and self._any(due, *times)):
            return []
        with self._database.writing() as db:
            # A message deleted meanwhile matches nothing here, and stays deleted.
            done = [c.key for c in finished if c.error is None and not c.outcomes]
            if done:
                db.execute(f"DELETE FROM messages WHERE key {IN_LIST}", (json.dumps(done),))
            states = [self._record(db, c, now) for c in finished if c.error or c.outcomes]
            claims = self._claim(db, due, times, wanted) if wanted else []
            while wanted and not claims and self._any(due, *times):  # All of those were damaged.
                claims = self._claim(db, due, times, wanted)
        self._count(len(done), states)
        return claims

    def release(self, count: int) -> None:
        """Make the first `count` of the messages that are held back due now."""
        if keys := list(islice(self.held_back, count)):
            with self._database.writing() as db:
                db.execute(
                    "UPDATE messages SET due = min(due, ?) "
                    f"WHERE state = 'queued' AND key {IN_LIST}",
                    (min(time.time(), self._due_by), json.dumps(keys)),
                )
            for key in keys:
                del self.held_back[key]

    def expire(self, error: Unreachable) -> None:
        """Give up on mail whose time has run out while the next hop could not be reached."""
        overdue = "state = 'queued' AND arrived <= ?"
        while self._any(overdue, limit := time.time() - self._schedule.give_up):
            with self._database.writing() as db:
                states = []
                for claim in self._claim(db, overdue, (limit,), 100):
                    claim.error = error
                    states.append(self._record(db, claim, time.time()))
            self._count(0, states)
            if "failed" not in states:
                break

    def _count(self, delivered: int, states: list[str]) -> None:
        tally = self._tally
        tally.delivered += delivered
        for state in states:
            tally.delivered += state == "delivered"
            tally.deferred += state == "deferred"
            tally.failed += state in ("failed", "damaged")

    def _any(self, where: str, *values: object) -> bool:
        with self._database.reading() as db:
            query = f"SELECT 1 FROM messages WHERE {where} LIMIT 1"
            return bool(db.execute(query, values).fetchall())

    def _sweep(self) -> None:
        """Free the claims of relays that have died, and forget old failures."""
        self._next_sweep = time.monotonic() + _SWEEP_EVERY
        with self._database.reading() as db:
            query = "SELECT DISTINCT state FROM messages WHERE state > 'relay-'"
            names = {name for (name,) in db.execute(query).fetchall()}
        names.update(os.listdir(self._relays))
        expired = "state = 'failed' AND due <= ?"
        if any(map(self._is_dead, names)) or self._any(expired, time.time()):
            with self._database.writing() as db:
                for name in filter(self._is_dead, names):
                    db.execute("UPDATE messages SET state = 'queued' WHERE state = ?", (name,))
                    (self._relays / name).unlink(missing_ok=True)
                db.execute(f"DELETE FROM messages WHERE {expired}", (time.time(),))

    def _is_dead(self, name: str) -> bool:
        if not name.startswith("relay-") or name == self._name:
            return False
        try:
            with open(self._relays / name, "rb") as file:
                return try_lock(file.fileno())
        except FileNotFoundError:
            return True

    def _claim(
        self, db: sqlite3.Connection, due: str, times: tuple[float, ...], wanted: int
    ) -> list[ClaimedMessage]:
        rows = db.execute(
            "SELECT m.key, arrived, attempts, outcomes, size, ascii, envelope, m.checksum, "
            f"b.data, b.checksum FROM messages m LEFT JOIN blocks b ON size <= {BLOCK} "
            f"AND b.key = m.key << {BLOCK_BITS} WHERE {due} ORDER BY due LIMIT ?",
            (*times, wanted),
        )
        claims: list[ClaimedMessage] = []
        damaged: list[tuple[int, DamagedMessage]] = []
        room = MAX_BYTES_AT_ONCE
        for row in rows:
            try:
                claims.append(self._load(row))
            except DamagedMessage as error:
                damaged.append((row[0], error))
            room -= len(row[8] or b"")
            if room < 0:
                break
        rows.close()  # What a query sees of changes made while it runs is undefined.
        for key, damage in damaged:
            self._set_aside(db, key, damage)
            self._tally.failed += 1
        keys = json.dumps([claim.key for claim in claims])
        db.execute(f"UPDATE messages SET state = ? WHERE key {IN_LIST}", (self._name, keys))
        return claims

    def _load(self, row: Sequence[Any]) -> ClaimedMessage:
        key, arrived, attempts, stored, size, ascii, envelope, checksum, data, data_checksum = row
        body: bytes | LargeBody
        if size > BLOCK:
            body = SpooledBody(self._database, key, size, ascii)
        else:
            body = verified(data, data_checksum, size) if size else b""
        message, outcomes = restore(envelope, checksum, body), load_outcomes(stored)
        if outcomes:
            over = {to for to, fate in outcomes.items() if fate.state in ("delivered", "failed")}
            message = message.replace(recipients=[t for t in message.recipients if t not in over])
        return ClaimedMessage(self, key, message, arrived, attempts, outcomes)

    def _set_aside(self, db: sqlite3.Connection, key: int, damage: BaseException) -> None:
        db.execute("UPDATE messages SET state = 'damaged' WHERE key = ?", (key,))
        for (id,) in db.execute("SELECT id FROM messages WHERE key = ?", (key,)).fetchall():
            log.error("damaged message set aside", id=id, reason=str(damage))

    def _record(self, db: sqlite3.Connection, claim: ClaimedMessage, now: float) -> str:
        """Write down an attempt that was not a plain success. Returns the message's new state."""
        message, error, schedule = claim.message, claim.error, self._schedule
        if not self._any("key = ?", claim.key):
            return "deleted"
        if isinstance(error, Withdrawn):
            db.execute("UPDATE messages SET state = 'queued' WHERE key = ?", (claim.key,))
            return "queued"
        if isinstance(error, DamagedMessage):
            self._set_aside(db, claim.key, error)
            return "damaged"
        latest = _outcomes(message, error)
        expiry = claim.arrived + schedule.give_up
        for to, fate in latest.items():
            if fate.state in ("deferred", "uncertain"):
                before = claim.outcomes.get(to)
                if isinstance(error, Unreachable) and before and before.state == "uncertain":
                    latest[to] = fate = before
                if now >= expiry:
                    latest[to] = fate._replace(state="failed")
        outcomes = claim.outcomes | latest
        states = {fate.state for fate in outcomes.values()}
        if states == {"delivered"}:
            db.execute("DELETE FROM messages WHERE key = ?", (claim.key,))
            return "delivered"
        attempts = claim.attempts + (not isinstance(error, Unreachable))
        if states <= {"delivered", "failed"}:
            state, due = "failed", now + schedule.keep_failed
        elif isinstance(error, LoginDemanded):
            state, due = "queued", min(now + schedule.longest, expiry)  # Or when it is released.
            self.held_back[claim.key] = None
        elif isinstance(error, Unreachable):
            state, due = "queued", min(now, self._due_by)  # Another will be the next probe.
        else:
            state, due = "queued", min(now + schedule.wait(attempts), expiry)
        db.execute(
            "UPDATE messages SET state = ?, due = ?, attempts = ?, outcomes = ? WHERE key = ?",
            (state, due, attempts, json.dumps(outcomes), claim.key),
        )
        failures = {to: fate for to, fate in latest.items() if fate.state == "failed"}
        if failures and message.sender:  # RFC 5321 §6.1: a bounce is never bounced.
            try:
                start = next(message.blocks(), b"")
            except DamagedMessage:
                start = b""
            insert(db, [bounce(message, start, failures, self._hostname, claim.arrived)])
        for to, fate in (failures if isinstance(error, Unreachable) else latest).items():
            if fate.state != "delivered":
                log.warning(f"delivery {fate.state}", id=message.id, to=to, reason=fate.reason)
        return "failed" if state == "failed" else "deferred"


def _outcomes(message: Message, error: BaseException | None) -> dict[str, Outcome]:
    """What the end of a message's passage means for each of its recipients."""
    known: Mapping[str, Outcome] = {}
    if error is None:
        fate = DELIVERED
    elif isinstance(error, Reject):
        fate = Outcome("failed" if error.permanent else "deferred", error.status, error.text)
        known = error.outcomes if isinstance(error, (Undelivered, LoginDemanded)) else {}
    else:
        fate = Outcome("deferred", "4.3.0", f"local error: {type(error).__name__}")
    return {to: known.get(to, fate) for to in message.recipients}
