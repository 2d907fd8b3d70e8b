"""An attempt at a message, and the rules by which a relay retries and gives up."""

import json
import math
import sqlite3
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pipeflow.extend import Logger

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
from .._message import Message
from .._protocol.client import Delivery
from .._spool.notes import Notes
from .._spool.rows import destination_of, insert, read_envelope, waiting
from .bounce import Bouncer

log = Logger("pipeflow.smtp")

DAY = 86400.0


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


@dataclass
class Tally:
    """How many attempts ended with a message delivered to all, kept for later, or given up.

    `unreachable` says why a next hop cannot be reached, while that is so. A relay's own tally has
    one for each of its `routes`, by name. A message that leaves by two routes counts twice.
    """

    delivered: int = 0
    deferred: int = 0
    failed: int = 0
    unreachable: str | None = None
    routes: "dict[str, Tally]" = field(default_factory=dict, repr=False, compare=False)


@dataclass(slots=True, eq=False)
class ClaimedMessage(FailureHandler):
    """A row that this relay holds. `message` names only the recipients who still wait."""

    notes: Notes
    key: int
    part_of: int | None
    destination: str
    message: Message
    arrived: float
    attempts: int
    has_history: bool  # Whether its success takes more than deleting the row.
    error: BaseException | None = None
    delivery: Delivery | None = None  # How far the `smtp` stage has got with it.
    began: float = math.inf  # When that stage had a connection for it, by the monotonic clock.
    is_slow: bool = False
    hang_up: Callable[[], None] | None = None  # Breaks the connection, while it has one.
    is_put_off: bool = False
    refused_beside: int = 0  # While its process rests after a refusal: the hop's connections then.
    result: str = "delivered"  # What was recorded.

    @property
    def weight(self) -> int:
        """The bytes of it that are in memory."""
        return 0 if self.message.large else self.message.size

    def put_off(self) -> bool:
        """Take its connection away, unless the next hop may have it. Returns whether it did."""
        if (
            self.hang_up
            and self.delivery
            and not (self.delivery.committed or self.delivery.outcomes)
        ):
            self.is_put_off = True
            self.hang_up()
        return self.is_put_off

    def is_recalled(self) -> bool:
        """Whether an operator has deleted, held or changed the message since it was claimed."""
        self.notes.read()
        return self.key in self.notes.recalled


def set_aside(db: sqlite3.Connection, key: int, damage: BaseException) -> None:
    query = "SELECT coalesce(part_of, key), id FROM messages WHERE key = ?"
    for whole, id in db.execute(query, (key,)).fetchall():
        db.execute("DELETE FROM messages WHERE part_of = ?", (whole,))
        db.execute("UPDATE messages SET state = 'damaged' WHERE key = ?", (whole,))
        log.error("damaged message set aside", id=id, reason=str(damage))


def record(
    db: sqlite3.Connection, claim: ClaimedMessage, schedule: Schedule, bouncer: Bouncer, now: float
) -> str:
    """Write down an attempt. Returns delivered, deferred or failed, or "" if it counts as none."""
    if isinstance(claim.error, Withdrawn):
        db.execute("UPDATE messages SET state = 'queued' WHERE key = ?", (claim.key,))
        return ""
    try:
        if isinstance(claim.error, DamagedMessage):
            raise claim.error
        return _record(db, claim, schedule, bouncer, now)
    except KeyError:
        return ""  # It was deleted meanwhile, and stays so.
    except DamagedMessage as damage:
        set_aside(db, claim.key, damage)
        return "failed"


def _record(
    db: sqlite3.Connection, claim: ClaimedMessage, schedule: Schedule, bouncer: Bouncer, now: float
) -> str:
    message, error = claim.message, claim.error
    stored, before = read_envelope(db, claim.key)  # An operator may have taken recipients out.
    remaining, expiry = set(stored.recipients), claim.arrived + schedule.give_up
    latest = {to: fate for to, fate in _outcomes(message, error).items() if to in remaining}
    for to, fate in latest.items():
        if fate.state in ("deferred", "uncertain"):
            if isinstance(error, Unreachable) and to in before and before[to].state == "uncertain":
                latest[to] = fate = before[to]
            if now >= expiry:
                latest[to] = fate._replace(state="failed")
    outcomes = {to: fate for to, fate in (before | latest).items() if to in remaining}
    attempts = claim.attempts + (not isinstance(error, Unreachable))
    if rest := waiting(stored.recipients, outcomes):
        if isinstance(error, LoginDemanded):
            state, due = "deferred", min(now + schedule.longest, expiry)  # Or when it is released.
        elif isinstance(error, Unreachable):
            state, due = "queued", now  # Another will be the next probe.
        else:
            state, due = "deferred", min(now + schedule.wait(attempts), expiry)
        db.execute(
            "UPDATE messages SET state = ?, due = ?, attempts = ?, outcomes = ?, destination = ? "
            "WHERE key = ?",
            (state, due, attempts, json.dumps(outcomes), destination_of(rest), claim.key),
        )
    elif claim.part_of is not None:
        db.execute("DELETE FROM messages WHERE key = ?", (claim.key,))
    else:
        _conclude(db, claim.key, outcomes, attempts, now + schedule.keep_failed)
    if claim.part_of is not None:
        _copy_to_whole(db, claim.part_of, latest, attempts, now + schedule.keep_failed)
    failures = {to: fate for to, fate in latest.items() if fate.state == "failed"}
    if failures and message.sender:  # RFC 5321 §6.1: a bounce is never bounced.
        _bounce(db, claim, failures, bouncer)
    for to, fate in (failures if isinstance(error, Unreachable) else latest).items():
        if fate.state != "delivered":
            log.warning(f"delivery {fate.state}", id=message.id, to=to, reason=fate.reason)
    return "deferred" if rest else "delivered" if _all_delivered(outcomes) else "failed"


def _all_delivered(outcomes: Mapping[str, Outcome]) -> bool:
    return all(fate.state == "delivered" for fate in outcomes.values())


def _conclude(
    db: sqlite3.Connection, key: int, outcomes: dict[str, Outcome], attempts: int, kept_until: float
) -> None:
    if _all_delivered(outcomes):
        db.execute("DELETE FROM messages WHERE key = ?", (key,))
    else:
        db.execute(
            "UPDATE messages SET state = 'failed', due = ?, attempts = max(attempts, ?), "
            "outcomes = ? WHERE key = ?",
            (kept_until, attempts, json.dumps(outcomes), key),
        )


def _copy_to_whole(
    db: sqlite3.Connection, key: int, latest: dict[str, Outcome], attempts: int, kept_until: float
) -> None:
    whole, before = read_envelope(db, key)
    known = before | latest
    outcomes = {to: known[to] for to in whole.recipients if to in known}
    if waiting(whole.recipients, outcomes):
        db.execute(
            "UPDATE messages SET attempts = max(attempts, ?), outcomes = ? WHERE key = ?",
            (attempts, json.dumps(outcomes), key),
        )
    else:
        _conclude(db, key, outcomes, attempts, kept_until)


def _bounce(
    db: sqlite3.Connection, claim: ClaimedMessage, failures: dict[str, Outcome], bouncer: Bouncer
) -> None:
    try:
        start = next(claim.message.blocks(), b"")
    except DamagedMessage:
        start = b""
    key = insert(db, [bouncer.report(claim.message, start, failures, claim.arrived)])
    db.execute("UPDATE messages SET bounce_of = ? WHERE key = ?", (claim.part_of or claim.key, key))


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
