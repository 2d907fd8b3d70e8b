"""The spool's SQLite database: its format, who may write when, and what to do if it is damaged.

    SPOOL/spool.db       every message, in WAL mode
    SPOOL/users          locked, shared, by each process that has the database open
    SPOOL/relays/        one file for each running relay
    SPOOL/damaged-*/     a database that was found damaged, as it was found

Writers take turns through a lock on the directory rather than through SQLite's busy handler, which
sleeps for up to 100 ms at a time. That also keeps a write from racing another process's checkpoint,
which can corrupt a WAL database before SQLite 3.51.3.
"""

import errno
import fcntl
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from pipeflow.extend import Logger, sync_directory

from .._disk import make_directory, network_file_system, open_private, try_lock
from .._errors import DamagedSpool, SpoolError
from .salvage import PAGE, salvage

log = Logger("pipeflow.smtp")

VERSION = 1
LOCK_TIMEOUT = 30.0
BLOCK_BITS = 16  # A block's key is its message's key, shifted by this, plus its position.
RESERVE = 32 << 20
_APPLICATION = int.from_bytes(b"pfsp")
_CHECKED_BELOW = 32 << 20  # A larger database is checked only once it has shown damage.

# `state` is 'queued', 'failed', 'damaged', or the name of the relay that holds the message.
# `due` is when to try a queued message, or to forget a failed one. AUTOINCREMENT keeps a late
# report on a deleted message from landing on a new one. Any change to the text of a CREATE
# statement is a new VERSION, since a database that differs from it counts as damaged.
_SCHEMA = f"""
PRAGMA page_size = {PAGE};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
BEGIN;
CREATE TABLE messages (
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
    outcomes TEXT
);
CREATE INDEX queue ON messages (state, due);
CREATE TABLE blocks (key INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TRIGGER forget AFTER DELETE ON messages BEGIN
    DELETE FROM blocks WHERE key >= old.key << {BLOCK_BITS} AND key < (old.key + 1) << {BLOCK_BITS};
END;
COMMIT;
"""


class Database:
    """One connection, which any thread may use in turn. Every error comes out as SpoolError."""

    def __init__(self, directory: Path, *, create: bool) -> None:
        self.directory = directory
        self._file = directory / "spool.db"
        self._marker = directory / "needs-repair"
        self._mutex = threading.RLock()
        if directory.exists() and not directory.is_dir():
            raise SpoolError(f"{directory} is a file, and a spool is a directory")
        if not create and not self._file.exists():
            raise SpoolError(f"there is no spool at {directory}")
        # SQLite turns WAL mode on there too, though other machines cannot see its shared memory.
        if kind := network_file_system(directory):
            raise SpoolError(
                f"{directory} is on a network file system ({kind}), where a spool could lose "
                "mail: keep it on a local disk"
            )
        with self._explained(), ExitStack() as stack:
            make_directory(directory)
            self._lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, self._lock)
            users = open_private(directory / "users")
            stack.callback(os.close, users)
            with self._turn():
                # Replacing the file under another process would lose what that one writes next.
                if try_lock(users):
                    self._prepare()
                fcntl.flock(users, fcntl.LOCK_SH)
                self._db = stack.enter_context(closing(_connect(self._file)))
                self._check_format(self._db)
                if self._db.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
                    raise SpoolError(f"{directory} must be on a local file system to be a spool")
                self._db.executescript("PRAGMA journal_size_limit = 8388608")
                self._identity = self._file.stat()
            self._resources = stack.pop_all()

    def close(self) -> None:
        with self._mutex:
            self._resources.close()
            self._lock = -1

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._mutex, self._explained():
            yield self._db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction, which is on disk when the block ends, or else has not happened."""
        with self._mutex, self._explained(), self._turn():
            # SQLite would go on writing to a file that nobody can ever open again.
            if not (self._file.exists() and os.path.samestat(self._file.stat(), self._identity)):
                raise DamagedSpool(f"the spool {self.directory} was removed or replaced: restart")
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield self._db

    def require_room(self, size: int) -> None:
        """Refuse mail before the disk is quite full: it takes room even to delete a message."""
        disk = os.fstatvfs(self._lock)
        # What is written goes to the log first, and then is copied to the database.
        needed = 2 * size + min(RESERVE, disk.f_blocks * disk.f_frsize // 2)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < needed:
            raise SpoolError(errno.ENOSPC, f"the disk that holds {self.directory} is full")

    def reclaim(self) -> bool:
        """Give some unused pages back to the file system. Returns whether there are more."""
        with self._mutex, self._explained():
            (unused,) = self._db.execute("PRAGMA freelist_count").fetchone()
            if unused < 64:
                return False
            with self._turn():
                # A checkpoint must not wait for a reader while writers wait for us.
                self._db.executescript(
                    "PRAGMA incremental_vacuum(1024); PRAGMA wal_checkpoint(PASSIVE);"
                )
                if unused < 1024 + 64:
                    self._db.executescript(
                        "PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE);"
                        f"PRAGMA busy_timeout = {LOCK_TIMEOUT * 1000:.0f};"
                    )
            return bool(unused >= 1024 + 64)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        deadline = time.monotonic() + LOCK_TIMEOUT
        while not try_lock(self._lock):
            if time.monotonic() > deadline:
                raise SpoolError(
                    f"another process has kept the spool {self.directory} locked "
                    f"for {LOCK_TIMEOUT:g} seconds"
                )
            time.sleep(0.0003)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if _code(error) == sqlite3.SQLITE_FULL:
                full = f"the disk that holds {self.directory} is full"
                raise SpoolError(errno.ENOSPC, full) from error
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_WRITE:
                # SQLite keeps errno to itself, and calls nothing but ENOSPC full.
                why = f"cannot write to {self.directory}: over a quota, or the disk has failed"
                raise SpoolError(errno.EDQUOT, why) from error
            if _is_damage(error):
                os.close(open_private(self._marker))
                raise DamagedSpool(
                    f"the spool {self.directory} is damaged ({error}). Stop all that use it: "
                    "the next to start sets it aside and saves the mail that can be read"
                ) from error
            raise SpoolError(f"cannot use the spool {self.directory}: {error}") from error
        except SpoolError:
            raise
        except OSError as error:
            why = f"cannot use the spool {self.directory}: {error.strerror}"
            raise SpoolError(error.errno, why) from error

    def _check_format(self, db: sqlite3.Connection) -> None:
        (application,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if application != _APPLICATION:
            raise SpoolError(f"{self._file} is not a pipeflow spool")
        if version > VERSION:
            raise SpoolError(
                f"the spool {self.directory} is in format {version}, and this pipeflow reads "
                f"format {VERSION}: upgrade pipeflow"
            )

    def _prepare(self) -> None:
        """Leave a sound database in place. It is built under another name, so never half made."""
        exists = self._file.exists()
        if exists and self._is_sound():
            self._marker.unlink(missing_ok=True)
            return
        fresh = self.directory / "new.db"
        for leftover in self.directory.glob("new.db*"):
            leftover.unlink()
        os.close(open_private(fresh))  # SQLite gives its other files the same permissions.
        aside = self._set_aside() if exists else None
        with closing(_connect(fresh)) as db:
            db.executescript(_SCHEMA)
            if aside is not None:
                saved = salvage(self._file, db, BLOCK_BITS)
                log.error("damaged spool set aside", kept_in=str(aside), messages_saved=saved)
        for stale in self.directory.glob("spool.db-*"):
            stale.unlink()
        fresh.replace(self._file)
        self._marker.unlink(missing_ok=True)
        sync_directory(self.directory)

    def _is_sound(self) -> bool:
        size = self._file.stat().st_size
        if size < PAGE:
            return False
        try:
            with closing(_connect(self._file)) as db:
                self._check_format(db)
                if not _has_our_schema(db):
                    return False
                if size < _CHECKED_BELOW or self._marker.exists():
                    return bool(db.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)])
                return True
        except UnicodeDecodeError:  # SQLite's complaint quotes the damage.
            return False
        except sqlite3.DatabaseError as error:
            if _is_damage(error) or _code(error) == sqlite3.SQLITE_ERROR:
                return False
            raise

    def _set_aside(self) -> Path:
        prefix = time.strftime("damaged-%Y%m%d-%H%M%S-")
        aside = Path(tempfile.mkdtemp(prefix=prefix, dir=self.directory))
        for name in ("spool.db", "spool.db-wal"):
            if (self.directory / name).exists():
                os.link(self.directory / name, aside / name)
        sync_directory(aside)
        return aside


def _connect(file: Path) -> sqlite3.Connection:
    uri = f"{file.absolute().as_uri()}?mode=rw"
    db = sqlite3.connect(
        uri, timeout=LOCK_TIMEOUT, isolation_level=None, check_same_thread=False, uri=True
    )
    db.text_factory = _lenient
    try:
        # In WAL mode only FULL syncs each commit, and on macOS only fullfsync reaches the disk.
        db.executescript(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF;"
        )
    except BaseException:
        db.close()
        raise
    return db


def _has_our_schema(db: sqlite3.Connection) -> bool:
    query = "SELECT sql FROM sqlite_master"
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript(_SCHEMA)
        return set(model.execute(query)) <= set(db.execute(query))


def _lenient(text: bytes) -> str:
    """One damaged value must not make every query that meets it fail."""
    return text.decode(errors="replace")


def _code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_damage(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
