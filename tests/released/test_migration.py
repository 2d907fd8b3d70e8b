"""A spool of format 1 becomes one of format 2 whole, or not at all."""

import fcntl
import gzip
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from signal import SIGKILL

import pytest
from structlog.testing import capture_logs
from support.smtp import drain, entries, next_hop

from pipeflow.servers import smtp

HERE = Path(__file__).parent
KILLED_AT_STEP = """
import os, sys
from pipeflow.servers.smtp._spool import database

def migrate(db, migrate=database.migrate):
    db.execute("PRAGMA cache_size = 1")  # So that half-done work reaches the disk.
    db.set_trace_callback(lambda _: next(steps, None) is None and os.kill(os.getpid(), 9))
    migrate(db)

database.migrate = migrate
for line in sys.stdin:  # A fork for each step costs much less than a new Python.
    step, spool = line.rstrip().split(" ", 1)
    if not os.fork():
        steps = iter(range(int(step)))
        database.Database(database.Path(spool), create=False).close()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def released(path, name="spool-1.db.gz"):
    path.mkdir(exist_ok=True)
    (path / "spool.db").write_bytes(gzip.decompress((HERE / name).read_bytes()))
    return path


def version(path):
    with closing(sqlite3.connect(path / "spool.db")) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def contents(path):
    with smtp.Spool(path) as spool:
        return [(entry, spool.get(entry.id)[1].to_bytes()) for entry in spool.entries()]


def test_a_kill_at_any_point_of_the_migration_loses_nothing(tmp_path):
    expected = contents(released(tmp_path / "whole"))
    command, pipe = [sys.executable, "-c", KILLED_AT_STEP], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as killer:
        for step in range(0, 100, 2):
            spool = released(tmp_path / str(step))
            print(step, spool, file=killer.stdin, flush=True)
            status = int(killer.stdout.readline())
            assert (status, version(spool)) in [(-SIGKILL, 1), (-SIGKILL, 2), (0, 2)]
            assert (contents(spool), list(spool.glob("damaged-*"))) == (expected, [])
            if not status:
                break
    assert (step > 10, status, len(expected)) == (True, 0, 6)


def test_a_spool_is_not_migrated_under_an_older_pipeflow_that_has_it_open(tmp_path):
    with open(released(tmp_path) / "users", "w") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        with pytest.raises(smtp.SpoolError, match=r"older pipeflow is using.*stop it"):
            smtp.Spool(tmp_path)
    assert (version(tmp_path), len(entries(tmp_path)), version(tmp_path)) == (1, 6, 2)


def test_a_damaged_spool_of_format_1_is_saved(tmp_path):
    expected = contents(released(tmp_path / "whole"))
    file = released(tmp_path / "damaged") / "spool.db"
    file.write_bytes(bytes(100) + file.read_bytes()[100:])
    with capture_logs():
        assert contents(file.parent) == expected


async def test_an_old_bounce_is_known_for_what_it_reports_on(tmp_path):
    """Three messages were refused, and then so were their bounces."""
    with smtp.Spool(released(tmp_path, "spool-1-bounced.db.gz")) as spool:
        assert [entry.state for entry in spool.entries()] == ["failed"] * 6
        spool.retry(failed=True)
    with next_hop() as hop:
        await drain(tmp_path, hop.to)
    assert ([sender for sender, _, _ in hop.received], entries(tmp_path)) == (["a@x.test"] * 3, [])


def test_only_old_mail_that_came_from_this_machine_or_a_login_is_trusted(tmp_path):
    with smtp.Spool(released(tmp_path, "spool-1-bounced.db.gz")) as spool:
        found = [spool.get(entry.id)[1] for entry in spool.entries()][:3]
    assert [(message.peer, message.user, message.trusted) for message in found] == [
        *(("127.0.0.1", None, True), ("192.0.2.1", None, False), ("192.0.2.1", "ann", True))
    ]
