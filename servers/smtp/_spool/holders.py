"""Telling which relays have died, and freeing the messages that they held."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from .._disk import try_lock
from .format import NOT_QUEUED
from .notes import RELAY


def is_dead(file: Path) -> bool:
    """A relay holds the lock on its file for as long as it lives."""
    try:
        with open(file, "rb") as opened:
            return try_lock(opened.fileno())
    except FileNotFoundError:
        return True


def known_dead(spool: Path) -> list[Path]:
    """This needs no transaction: it leaves alone an empty file, which may be about to be locked."""
    found = []
    for file in spool.glob(f"relays/{RELAY}*"):
        with suppress(OSError):
            if file.stat().st_size and is_dead(file):
                found.append(file)
    return found


def free(db: sqlite3.Connection, file: Path) -> None:
    query = f"UPDATE messages SET state = 'queued' WHERE {NOT_QUEUED} AND state = ?"
    db.execute(query, (file.name,))
    file.unlink(missing_ok=True)
