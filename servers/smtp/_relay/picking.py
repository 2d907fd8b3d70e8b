"""Choosing mail from the spool so that each destination has its turn, however much another has.

Mail that may be sent now is indexed by route, destination and age. Every query here takes a few
steps in that index for each row that it gives, or reads only the latest rows. So none is slowed by
a deep queue.
"""

import json
import sqlite3
from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Any

from .._spool.format import READY

SCANNED_AT_ONCE = 256
_LATEST_ROWS = 2048

_FROM = f"FROM messages INDEXED BY ready WHERE {READY}"
_ROUTES = f"""
WITH RECURSIVE found(route) AS (
    SELECT min(route) {_FROM}
    UNION ALL SELECT (SELECT min(route) {_FROM} AND route > found.route) FROM found
    WHERE route NOT NULL
) SELECT json_group_array(route) FROM found WHERE route NOT NULL"""
_DESTINATIONS = f"""
WITH RECURSIVE found(name) AS (
    SELECT min(destination) {_FROM} AND route = ?1 AND destination > ?2
    UNION ALL SELECT (SELECT min(destination) {_FROM} AND route = ?1 AND destination > name)
    FROM found WHERE name NOT NULL LIMIT ?3
) SELECT json_group_array(name) FROM found WHERE name NOT NULL"""
_FIRST_OF_EACH = f"""
SELECT json_group_array(json((SELECT json_group_array(key) FROM (
    SELECT key {_FROM} AND route = ?1 AND destination = names.value ORDER BY due {{}} LIMIT ?2
)))) FROM json_each(?3) names"""
_NEWEST = f"""
SELECT json_group_array(json_array(key, destination)) FROM (
    SELECT key, destination, route, arrived, state, held FROM messages
    ORDER BY key DESC LIMIT {_LATEST_ROWS}
) WHERE {READY} AND route = ?1 AND arrived > ?2"""


def routes_with_mail(db: sqlite3.Connection) -> list[int]:
    return _array(db, _ROUTES)


def newest_mail(
    db: sqlite3.Connection, route: int, wanted: int, after: float, admits: Callable[[str], bool]
) -> list[int]:
    """The keys of the last `wanted` rows that came since `after`, for the destinations admitted."""
    return sorted(key for key, name in _array(db, _NEWEST, route, after) if admits(name))[-wanted:]


class Rotation:
    """Goes round one route's destinations, each time from where it left off."""

    def __init__(self) -> None:
        self.saw_all = True  # Whether the last pick has left nothing, nor anything unseen.
        self._after = ""

    def pick(
        self,
        db: sqlite3.Connection,
        route: int,
        wanted: int,
        room: Callable[[str], int],
        *,
        newest: bool = False,
    ) -> list[int]:
        """The keys of up to `wanted` rows, in turns, and at most `room(name)` for a destination."""
        most = max(wanted, SCANNED_AT_ONCE)
        names: list[str] = _array(db, _DESTINATIONS, route, self._after, most)
        if self._after and len(names) < most:
            first = _array(db, _DESTINATIONS, route, "", most - len(names))
            names += [name for name in first if name <= self._after]
        self.saw_all = len(names) < most
        rooms: dict[str, int] = {}
        for name in names:
            if len(rooms) == wanted:
                self.saw_all = False
                break
            self._after = name
            if (space := room(name)) > 0:
                rooms[name] = space
            else:
                self.saw_all = False
        if len(names) < most and len(rooms) < wanted:
            self._after = ""
        keys = self._take(db, route, wanted, rooms, newest) if rooms else []
        self.saw_all = self.saw_all and len(keys) < wanted
        return keys

    def _take(
        self, db: sqlite3.Connection, route: int, wanted: int, rooms: dict[str, int], newest: bool
    ) -> list[int]:
        """Equal shares at first. What some destinations leave goes to those that have more."""
        query = _FIRST_OF_EACH.format("DESC" if newest else "")
        taken: dict[str, list[int]] = {}
        hungry, share = list(rooms), 0
        while hungry and (left := wanted - sum(map(len, taken.values()))) > 0:
            share += max(-(-left // len(hungry)), share)
            found = _array(db, query, route, share, json.dumps(hungry))
            for name, keys in zip(hungry, found, strict=True):
                taken[name] = keys[: rooms[name]]
                self.saw_all = self.saw_all and len(keys) < rooms[name]
            hungry = [name for name in hungry if len(taken[name]) == share < rooms[name]]
        return list(filter(None, chain.from_iterable(zip_longest(*taken.values()))))[:wanted]


def _array(db: sqlite3.Connection, query: str, *values: object) -> list[Any]:
    """One row of JSON, since each row that is fetched costs a wait for the GIL."""
    found: list[Any] = json.loads(db.execute(query, values).fetchone()[0])
    return found
