"""A relay's hold on spooled mail.

A relay claims a message by writing its own name as the message's state. It is alive as long as it
holds the lock on the file of that name, so a killed relay's claims are free at once, with no lease
to run out.
"""

import json
import math
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .._body import BLOCK, LargeBody
from .._disk import make_directory, open_private, try_lock
from .._errors import DamagedMessage, Unreachable
from .._message import new_id
from .._patterns import domain_of
from .._spool.format import NOT_QUEUED, READY
from .._spool.holders import free, is_dead
from .._spool.notes import RELAY, Notes
from .._spool.rows import (
    BLOCK_BITS,
    IN_LIST,
    divide,
    load_outcomes,
    restore,
    verified,
    waiting,
)
from .._spool.spool import Spool, SpooledBody
from .attempts import ClaimedMessage, Schedule, record, set_aside
from .bounce import Bouncer
from .picking import Rotation, newest_mail, routes_with_mail
from .routes import RouteTable

MAX_BYTES_AT_ONCE = 8 << 20
_SWEEP_EVERY = 1.0
_LOOK_EVERY = 0.05  # For deferred mail that has fallen due.
_MOVED_AT_ONCE = 2048  # Rows that are routed, or that fall due, in one transaction.
_EXAMINED_AT_ONCE = 20_000  # Rows whose age is checked at each pause of a route that is down.
_EXPIRED_AT_ONCE = 100


@dataclass
class Demand:
    """What one route asks of the spool, and what it got."""

    route: int
    wanted: int
    room: Callable[[str], int] = lambda destination: _MOVED_AT_ONCE
    slow: Container[str] = ()  # Domains that must not travel with others.
    rotation: Rotation = field(default_factory=Rotation)
    # Mail that came after this time, for a destination that is wanted, need not wait for its turn.
    newest: tuple[float, Callable[[str], bool]] | None = None
    claims: list[ClaimedMessage] = field(default_factory=list)
    backlog: bool = False  # Whether the spool may have more.


class SpoolClaims:
    """One relay's dealings with a spool. The caller closes it, and all the methods block.

    With `once`, no message is claimed again after an attempt.
    """

    def __init__(
        self, spool: Spool, schedule: Schedule, bouncer: Bouncer, *, once: bool = False
    ) -> None:
        self.reclaim = spool.database.reclaim
        self.unfinished = False  # Whether the last exchange left work that the next can do at once.
        self.damaged = 0  # Messages that it found so as it claimed them.
        self._due_by = time.time() if once else math.inf
        self._database = spool.database
        self._schedule = schedule
        self._bouncer = bouncer
        self._relays = spool.path / "relays"
        self._name = f"{RELAY}{os.getpid()}-{new_id()}"
        self._next_sweep = self._next_look = 0.0
        self._unrouted = Rotation()
        self._routing_rounds = 0
        self._examined: dict[int, int] = {}
        with self._database.writing():  # So that no sweep finds the file before it is locked.
            make_directory(self._relays)
            self._file = open_private(self._relays / self._name)
            try_lock(self._file)
            with suppress(OSError):
                os.write(self._file, b"\n")  # So that it has room for notes when the disk is full.
        self.notes = Notes(self._file)

    def close(self) -> None:
        """Put back whatever is still claimed."""
        try:
            with self._database.writing() as db:
                free(db, self._relays / self._name)
        finally:
            os.close(self._file)

    def exchange(
        self, finished: Sequence[ClaimedMessage], demands: Sequence[Demand], table: RouteTable
    ) -> None:
        """In one transaction, record what became of `finished` and claim more for `demands`."""
        now, behind, self.unfinished = time.time(), self.unfinished, False
        with self._database.writing() as db:
            if time.monotonic() >= self._next_sweep:
                self._sweep(db)
            # A message deleted meanwhile matches nothing here, and stays deleted.
            if done := [c.key for c in finished if c.error is None and not c.has_history]:
                db.execute(f"DELETE FROM messages WHERE key {IN_LIST}", (json.dumps(done),))
            for claim in finished:
                if claim.error or claim.has_history:
                    claim.result = record(db, claim, self._schedule, self._bouncer, now)
            if not demands:
                return
            if behind or time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + _LOOK_EVERY
                self._queue_what_is_due(db, min(now, self._due_by))
            elif not table.routes:  # New mail needs no routing, and each statement takes time.
                self._supply(db, demands[0])
                return
            routes = routes_with_mail(db)
            if unrouted := [route for route in routes if route not in table.numbers]:
                self._route(db, unrouted[self._routing_rounds // 2 % len(unrouted)], table)
                routes = routes_with_mail(db)
                self.unfinished |= any(route not in table.numbers for route in routes)
            for demand in demands:
                if demand.route in routes:
                    self._supply(db, demand)

    def release(self, keys: Iterable[int]) -> None:
        """Make these deferred rows due now."""
        with self._database.writing() as db:
            db.execute(
                "UPDATE messages SET state = 'queued', due = min(due, ?) "
                f"WHERE key {IN_LIST} AND state = 'deferred'",
                (time.time(), json.dumps(list(keys))),
            )

    def expire(self, route: int, error: Unreachable) -> list[ClaimedMessage]:
        """Give up on some of the mail whose time has run out while its route was down."""
        now, after = time.time(), self._examined.get(route, 0)
        with self._database.writing() as db:
            following = f"SELECT * FROM messages WHERE key > ?1 LIMIT {_EXAMINED_AT_ONCE}"
            overdue = db.execute(
                f"SELECT key FROM ({following}) WHERE {READY} AND route = ?2 AND arrived <= ?3 "
                f"LIMIT {_EXPIRED_AT_ONCE}",
                (after, route, now - self._schedule.give_up),
            ).fetchall()
            claims = self._claim(db, [key for (key,) in overdue])
            for claim in claims:
                claim.error = error
                claim.result = record(db, claim, self._schedule, self._bouncer, now)
            if not claims:
                query = f"SELECT max(key), count(*) FROM ({following})"
                last, count = db.execute(query, (after,)).fetchone()
                self._examined[route] = last if count == _EXAMINED_AT_ONCE else 0
        return claims

    def _sweep(self, db: sqlite3.Connection) -> None:
        """Free the claims of relays that have died, and forget old failures."""
        self._next_sweep = time.monotonic() + _SWEEP_EVERY
        query = f"SELECT DISTINCT state FROM messages WHERE {NOT_QUEUED} AND state > '{RELAY}'"
        names = {name for (name,) in db.execute(query).fetchall()}
        for name in names.union(os.listdir(self._relays)) - {self._name}:
            if name.startswith(RELAY) and is_dead(self._relays / name):
                free(db, self._relays / name)
        db.execute(
            f"DELETE FROM messages WHERE key IN (SELECT key FROM messages WHERE {NOT_QUEUED} "
            f"AND state = 'failed' AND due <= ? LIMIT {_MOVED_AT_ONCE})",
            (time.time(),),
        )

    def _queue_what_is_due(self, db: sqlite3.Connection, now: float) -> None:
        moved = db.execute(
            "UPDATE messages SET state = 'queued' WHERE key IN (SELECT key FROM messages "
            f"WHERE {NOT_QUEUED} AND state = 'deferred' AND due <= ? LIMIT {_MOVED_AT_ONCE})",
            (now,),
        )
        self.unfinished |= moved.rowcount == _MOVED_AT_ONCE

    def _route(self, db: sqlite3.Connection, old: int, table: RouteTable) -> None:
        """Give some rows their route. From both ends, so that new mail waits for no backlog."""
        newest, self._routing_rounds = self._routing_rounds % 2 == 1, self._routing_rounds + 1
        keys = self._unrouted.pick(db, old, _MOVED_AT_ONCE, lambda _: _MOVED_AT_ONCE, newest=newest)
        query = f"SELECT key, envelope, checksum, outcomes FROM messages WHERE key {IN_LIST}"
        moves: dict[int, list[int]] = defaultdict(list)
        for key, envelope, checksum, stored in db.execute(query, (json.dumps(keys),)).fetchall():
            try:
                message = restore(envelope, checksum, b"")
                groups = table.split(
                    message.sender, waiting(message.recipients, load_outcomes(stored))
                )
            except DamagedMessage as damage:
                self._set_aside(db, key, damage)
                continue
            if len(groups) > 1:
                divide(db, key, groups.items())
            else:
                moves[next(iter(groups), table.numbers[0])].append(key)
        for route, some in moves.items():
            db.execute(
                f"UPDATE messages SET route = ? WHERE key {IN_LIST}", (route, json.dumps(some))
            )

    def _supply(self, db: sqlite3.Connection, demand: Demand) -> None:
        if not demand.wanted:
            demand.backlog = True
            return
        keys = demand.rotation.pick(db, demand.route, demand.wanted, demand.room)
        if demand.newest:
            keys += newest_mail(db, demand.route, demand.wanted, *demand.newest)
            keys = list(dict.fromkeys(keys))
        claims = self._claim(db, keys)
        for claim in claims:
            if len(claim.message.recipients) > 1 and len(groups := _apart(claim, demand.slow)) > 1:
                divide(db, claim.key, ((demand.route, names) for names in groups))
            else:
                demand.claims.append(claim)
        demand.backlog = not demand.rotation.saw_all or len(demand.claims) < len(keys)
        self.unfinished |= len(demand.claims) < len(claims) or bool(keys and not claims)

    def _claim(self, db: sqlite3.Connection, keys: list[int]) -> list[ClaimedMessage]:
        """Load and claim as many of these rows as may be in memory at once."""
        rows = db.execute(
            "SELECT m.key, part_of, destination, arrived, attempts, outcomes, size, ascii, "
            "envelope, m.checksum, b.checksum, b.data FROM json_each(?) chosen "
            f"CROSS JOIN messages m ON m.key = chosen.value LEFT JOIN blocks b ON size <= {BLOCK} "
            f"AND b.key = coalesce(part_of, m.key) << {BLOCK_BITS}",
            (json.dumps(keys),),
        )
        claims: list[ClaimedMessage] = []
        damaged: list[tuple[int, DamagedMessage]] = []
        room = MAX_BYTES_AT_ONCE
        for row in rows:
            try:
                claims.append(self._load(row))
            except DamagedMessage as error:
                damaged.append((row[0], error))
            room -= len(row[-1] or b"")
            if room < 0:
                break
        rows.close()  # What a query sees of changes made while it runs is undefined.
        if claims:
            taken = json.dumps([claim.key for claim in claims])
            db.execute(f"UPDATE messages SET state = ? WHERE key {IN_LIST}", (self._name, taken))
        for key, damage in damaged:
            self._set_aside(db, key, damage)
        return claims

    def _load(self, row: Sequence[Any]) -> ClaimedMessage:
        key, part_of, to, arrived, attempts, stored, size, ascii, envelope, crc, data_crc, data = (
            row
        )
        body: bytes | LargeBody
        if size > BLOCK:
            body = SpooledBody(self._database, part_of or key, size, ascii)
        else:
            body = verified(data, data_crc, size) if size else b""
        message = restore(envelope, crc, body)
        if stored and (outcomes := load_outcomes(stored)):
            if not (names := waiting(message.recipients, outcomes)):
                raise DamagedMessage("the message is queued, though nobody waits for it")
            message = message.replace(recipients=names)
        has_history = bool(stored or part_of)
        return ClaimedMessage(self.notes, key, part_of, to, message, arrived, attempts, has_history)

    def _set_aside(self, db: sqlite3.Connection, key: int, damage: DamagedMessage) -> None:
        set_aside(db, key, damage)
        self.damaged += 1


def _apart(claim: ClaimedMessage, slow: Container[str]) -> list[list[str]]:
    """The recipients in each slow domain, and all the others."""
    groups: dict[str | None, list[str]] = defaultdict(list)
    for to in claim.message.recipients:
        groups[domain if (domain := domain_of(to)) in slow else None].append(to)
    return list(groups.values())
