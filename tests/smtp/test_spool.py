"""The spool and a relay's claims on it, without a network."""

import os
import random
import shutil
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs
from support.smtp import mail
from support.smtp_claims import attempt, exchange, relay

from pipeflow.servers.smtp import Spool, _disk
from pipeflow.servers.smtp._errors import Outcome, Reject, SpoolError, Undelivered, Unreachable
from pipeflow.servers.smtp._spool.format import SCHEMA
from pipeflow.servers.smtp._spool.salvage import salvage


@pytest.fixture
def spool(tmp_path):
    with Spool(tmp_path / "spool") as spool:
        yield spool


def numbered(count, size=3000):
    return [mail(b"<%05d>" % n + b"x" * size) for n in range(count)]


def bytes_in(path):
    return sum(file.stat().st_size for file in path.glob("spool.db*"))


@pytest.mark.parametrize("size", [0, 1, 1 << 20, (1 << 20) + 1, 3 << 20])
def test_a_message_comes_back_as_it_went_in(spool, size):
    message = mail(os.urandom(size), to=["é@y.test", "c@y.test"], peer="::1", user="ann", utf8=True)
    spool.add(message)
    assert spool.get(message.id)[1] == message
    with relay(spool) as claims:
        assert [claim.message for claim in exchange(claims, [], 5)] == [message]


def test_only_the_owner_can_read_a_spool(tmp_path):
    before = os.umask(0)
    try:
        with Spool(tmp_path / "a b?#" / "spool") as spool, relay(spool):
            spool.add(mail())
            modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    finally:
        os.umask(before)
    assert spool.path / "spool.db-wal" in modes
    assert set(modes.values()) == {0o600, 0o700}


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    Spool(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "spool.db")) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(SpoolError, match=r"format 3.*upgrade"):
        Spool(tmp_path)
    assert not list(tmp_path.glob("damaged-*"))


def test_many_writers_may_create_and_fill_one_spool_at_once(tmp_path):
    def write(message):
        with Spool(tmp_path / "spool") as spool:
            spool.add(message)

    messages = numbered(40)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, messages))
    with Spool(tmp_path / "spool") as spool:
        assert {entry.id for entry in spool.entries()} == {message.id for message in messages}


def test_a_spool_that_was_removed_takes_no_more_mail(spool):
    shutil.rmtree(spool.path)
    Spool(spool.path).close()
    with pytest.raises(SpoolError, match="removed or replaced"):
        spool.add(mail())


def test_two_relays_never_hold_the_same_message(spool):
    spool.add(*numbered(10))
    with Spool(spool.path) as other, relay(spool) as one, relay(other) as two:
        first, second = exchange(one, [], 6), exchange(two, [], 6)
        assert sorted(claim.key for claim in first + second) == list(range(1, 11))
    assert {entry.state for entry in spool.entries()} == {"queued"}


def test_each_recipient_has_a_state_and_only_those_who_wait_are_tried_again(spool):
    spool.add(mail(to=["yes@y.test", "later@y.test", "no@y.test"]))
    outcomes = {
        "yes@y.test": Outcome("delivered", "2.0.0"),
        "later@y.test": Outcome("deferred", "4.2.0", "450 busy", True),
        "no@y.test": Outcome("failed", "5.1.1", "550 5.1.1 unknown", True),
    }
    with relay(spool) as claims:
        attempt(claims, Undelivered(outcomes))
        entry, report = spool.entries()
        assert (entry.state, entry.attempts, entry.recipients) == ("deferred", 1, outcomes)
        assert [message.id for message in attempt(claims, None)] == [report.id]
        spool.retry()
        assert [message.recipients for message in attempt(claims, None)] == [("later@y.test",)]
        assert [entry.state for entry in spool.entries()] == ["failed"]
        spool.retry([entry.id])
        assert [message.recipients for message in attempt(claims, None)] == [("no@y.test",)]
    assert list(spool.entries()) == []


def test_the_wait_doubles_up_to_a_limit(spool):
    spool.add(mail())
    waits = []
    with relay(spool, first=100, longest=500) as claims:
        for _ in range(5):
            attempt(claims, Reject(450, "busy"))
            waits.append(round(next(spool.entries()).next_attempt - time.time(), -1))
            spool.retry()
    assert waits == [100, 200, 400, 500, 500]


@pytest.mark.parametrize("sender", ["a@x.test", "ä@x.test"])
def test_a_bounce_is_a_delivery_status_report(spool, sender):
    spool.add(mail("Subject: café\r\n\r\nprivate text\r\n".encode(), sender=sender))
    fate = Outcome("failed", "5.1.1", "550 5.1.1 No such user " + "really " * 30, True)
    with relay(spool) as claims:
        attempt(claims, Undelivered({"b@y.test": fate}))
        (report,) = attempt(claims, None)
    assert (report.sender, report.recipients) == ("", (sender,))
    assert report.ascii == sender.isascii()
    assert b"private text" not in report.body
    parsed = report.parse()
    assert parsed.get_content_type() == "multipart/report"
    assert not any(part.defects for part in parsed.walk())
    _, status, headers = parsed.get_payload()
    assert "Subject:" in headers.as_string()
    if sender.isascii():
        assert parsed.get_param("report-type") == "delivery-status"
        per_message, per_recipient = status.get_payload()
        assert per_message["Reporting-MTA"] == "dns; mx.test"
        assert dict(per_recipient) == {
            "Final-Recipient": "rfc822; b@y.test",
            "Action": "failed",
            "Status": "5.1.1",
            "Diagnostic-Code": per_recipient["Diagnostic-Code"],
        }
        assert per_recipient["Diagnostic-Code"].split() == ["smtp;", *fate.reason.split()]
    else:
        assert status.get_content_type() == "message/global-delivery-status"


@pytest.mark.parametrize("sender", ["a@x.test", "ä@x.test"])
def test_a_bounce_has_no_long_line(spool, sender):
    spool.add(mail(f"Subject: {'é' * 900}\r\nTo: b@y.test\r\n\r\n".encode(), sender=sender))
    with relay(spool) as claims:
        attempt(claims, Reject(550, "x" * 2000))
        (report,) = attempt(claims, None)
    assert max(map(len, report.body.split(b"\r\n"))) <= 998
    assert "\r\nTo: b@y.test\r\n" in report.body.decode()


def test_a_bounce_that_fails_is_recorded_and_never_bounced(spool):
    spool.add(mail(sender=""))
    with relay(spool) as claims:
        attempt(claims, Reject(550, "no"))
    assert [(entry.state, entry.sender) for entry in spool.entries()] == [("failed", "")]


@pytest.mark.parametrize("error", [Reject(450, "busy"), Unreachable("down"), KeyError("bug")])
def test_mail_is_given_up_when_its_time_has_run_out(spool, error):
    spool.add(mail())
    with relay(spool, give_up=0) as claims:
        attempt(claims, error)
    assert [(e.state, e.sender) for e in spool.entries()] == [
        ("failed", "a@x.test"),
        ("queued", ""),
    ]


def test_failed_mail_is_forgotten_in_the_end(spool):
    spool.add(mail(sender=""))
    with relay(spool, keep_failed=0) as claims:
        attempt(claims, Reject(550, "no"))
    assert spool.stats().failed == 1
    with relay(spool) as claims:
        exchange(claims, [], 1)
    assert spool.stats() == (0, 0, 0)


def test_a_late_report_on_a_deleted_message_touches_nothing_else(spool):
    first, second = numbered(2)
    spool.add(first)
    with relay(spool) as claims:
        (claim,) = exchange(claims, [], 1)
        assert spool.delete([first.id, "unknown"]) == {first.id}
        spool.add(second)
        for claim.error in (None, Reject(550, "no")):
            exchange(claims, [claim], 0)
    assert [(entry.id, entry.state) for entry in spool.entries()] == [(second.id, "queued")]


def test_stats_give_the_depth_and_the_age_of_the_oldest(spool):
    began = time.time()
    spool.add(*numbered(3))
    depth, age, failed = spool.stats()
    assert (depth, failed) == (3, 0)
    assert 0 < age <= time.time() - began


def test_space_is_given_back(spool):
    messages = numbered(100, 100_000)
    spool.add(*messages)
    assert bytes_in(spool.path) > 10_000_000
    spool.delete(message.id for message in messages)
    assert bytes_in(spool.path) < 400_000


def damage(tmp_path, change, count=200):
    messages = numbered(count)
    with Spool(tmp_path) as spool:
        spool.add(*messages)
    file = tmp_path / "spool.db"
    file.write_bytes(broken := change(file.read_bytes()))
    return messages, broken


@pytest.mark.parametrize(
    ("change", "least_saved"),
    [
        (lambda data: b"", 0),
        (lambda data: data[:100], 0),
        (lambda data: b"garbage!" * 9000, 0),
        (lambda data: data[: len(data) - 10_000], 100),
        (lambda data: data[:200_000] + bytes(16384) + data[216_384:], 190),
    ],
    ids=["empty", "header only", "garbage", "cut short", "hole"],
)
def test_a_damaged_database_is_set_aside_and_what_can_be_read_is_saved(
    tmp_path, change, least_saved
):
    messages, broken = damage(tmp_path, change)
    with capture_logs() as logs, Spool(tmp_path) as spool, relay(spool) as claims:
        spool.add(fresh := mail())
        sent = attempt(claims, None)
    assert logs[0]["event"] == "damaged spool set aside"
    assert [file.read_bytes() for file in tmp_path.glob("damaged-*/spool.db")] == [broken]
    assert fresh in sent
    assert len(sent) > least_saved
    assert set(sent) <= {*messages, fresh}


def zeroed(data, page):
    return data[: page * 4096] + bytes(4096) + data[(page + 1) * 4096 :]


@pytest.mark.parametrize("page", range(6))
def test_a_lost_header_or_root_costs_no_mail_and_brings_back_none_that_was_sent(tmp_path, page):
    messages = [*numbered(400), mail(os.urandom(2_500_000)), mail(b"")]
    with Spool(tmp_path) as spool, relay(spool) as claims:
        spool.add(*messages)
        exchange(claims, exchange(claims, [], 100), 0)
    file = tmp_path / "spool.db"
    file.write_bytes(zeroed(file.read_bytes(), page))
    with capture_logs() as logs, Spool(tmp_path) as spool:
        assert [spool.get(entry.id)[1] for entry in spool.entries()] == messages[100:]
    assert logs[0]["messages_saved"] == 302


@pytest.mark.parametrize("reserved", [12, 48, 255])
@pytest.mark.parametrize(("count", "size"), [(5, 9000), (1500, 4070)])
def test_mail_is_saved_whatever_sqlite_keeps_of_each_page(tmp_path, reserved, count, size):
    file = tmp_path / "spool.db"
    with closing(sqlite3.connect(file)) as db:
        db.executescript(SCHEMA.partition("BEGIN")[0])
    empty = bytearray(file.read_bytes())
    empty[20], empty[105:107] = reserved, (4096 - reserved).to_bytes(2)
    file.write_bytes(empty)
    with closing(sqlite3.connect(file)) as db:
        db.executescript(SCHEMA)
    messages = numbered(count + 2, size)
    with Spool(tmp_path) as spool:
        spool.add(*messages)
        spool.delete([messages[0].id, messages[-1].id])
    assert file.read_bytes()[20] == reserved
    file.write_bytes(zeroed(file.read_bytes(), 0))
    with capture_logs(), Spool(tmp_path) as spool, relay(spool) as claims:
        assert [claim.message for claim in exchange(claims, [], 2000)] == messages[1:-1]


def test_salvage_keeps_holds_and_what_the_parts_of_a_message_have_done(tmp_path):
    with Spool(tmp_path) as spool, relay(spool) as claims:
        spool.add(mail(to=["a@slow.test", "b@y.test"]), mail(id="held"))
        spool.hold(["held"])
        assert exchange(claims, [], 1, slow={"slow.test"}) == []
        exchange(claims, exchange(claims, [], 1), 0)
    file = tmp_path / "spool.db"
    file.write_bytes(zeroed(file.read_bytes(), 0))
    with capture_logs(), Spool(tmp_path) as spool, relay(spool) as claims:
        assert [message.recipients for message in attempt(claims, None)] == [("b@y.test",)]
        assert [entry.state for entry in spool.entries()] == ["held"]


def test_any_lost_page_costs_only_the_mail_that_was_on_it(tmp_path):
    messages, data = damage(tmp_path / "whole", lambda data: data, count=120)
    for page in range(6, len(data) // 4096, 5):
        (path := tmp_path / str(page)).mkdir()
        (path / "spool.db").write_bytes(zeroed(data, page))
        lost = data[page * 4096 : (page + 1) * 4096]
        safe = {m for m in messages if m.id.encode() not in lost and m.body[:7] not in lost}
        with capture_logs(), Spool(path) as spool, relay(spool) as claims:
            assert safe <= set(attempt(claims, None)) <= set(messages)


def test_salvage_takes_in_the_commits_of_a_process_that_was_killed(tmp_path):
    sent, *waiting, torn = numbered(30)
    with Spool(tmp_path / "live") as spool:
        spool.add(sent)
    with Spool(tmp_path / "live") as spool:
        spool.add(*waiting)
        spool.delete([sent.id])
        spool.add(torn)
        log = (spool.path / "spool.db-wal").read_bytes()
        (tmp_path / "spool.db-wal").write_bytes(log[:-100] + b"?" * 100)
        (tmp_path / "spool.db").write_bytes(zeroed((spool.path / "spool.db").read_bytes(), 0))
    with closing(sqlite3.connect(":memory:")) as new:
        new.executescript(SCHEMA)
        assert salvage(tmp_path / "spool.db", new) == 28
        assert new.execute("SELECT id FROM messages").fetchall() == [(m.id,) for m in waiting]


@pytest.mark.parametrize("seed", range(10))
def test_noise_in_the_database_never_stops_salvage_or_changes_mail(tmp_path, seed):
    def scribble(data):
        data, chance = bytearray(zeroed(data, 0)), random.Random(seed)
        for _ in range(60):
            data[chance.randrange(len(data))] = chance.randrange(256)
            data[chance.randrange(0, len(data), 4096) + chance.randrange(12)] = chance.randrange(
                256
            )
        return bytes(data)

    messages, _ = damage(tmp_path, scribble)
    with capture_logs(), Spool(tmp_path) as spool, relay(spool) as claims:
        assert set() < set(attempt(claims, None)) <= set(messages)


@pytest.mark.parametrize("system", ["linux", "darwin"])
def test_a_spool_on_a_network_file_system_is_refused(tmp_path, monkeypatch, system):
    mounts = {tmp_path / "my share": "nfs", tmp_path / "my share" / "disk": "ext4"}
    escaped = {str(point).replace(" ", r"\040"): kind for point, kind in mounts.items()}
    table = tmp_path / "mounts"
    table.write_text("".join(f"host:/x {point} {kind} rw 0 0\n" for point, kind in escaped.items()))
    listing = "".join(f"host:/x on {point} ({kind}, nodev)\n" for point, kind in mounts.items())
    monkeypatch.setattr(_disk, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(_disk, "_MOUNTS", table)
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(stdout=listing.encode()))
    (tmp_path / "link").symlink_to("my share")
    for name in ("my share/spool", "link/spool"):
        with pytest.raises(SpoolError, match=r"network file system \(nfs\).*local disk"):
            Spool(tmp_path / name)
    assert not (tmp_path / "my share").exists()
    for name in ("my share/disk/spool", "my shared"):
        Spool(tmp_path / name).close()


@pytest.mark.parametrize("old", [b"<00001>", b"a@x.test"])
def test_a_message_with_a_flipped_byte_is_set_aside_and_the_rest_flow(tmp_path, old):
    damage(tmp_path, lambda data: data.replace(old, b"?" + old[1:], 1), count=3)
    with capture_logs() as logs, Spool(tmp_path) as spool, relay(spool) as claims:
        assert len(attempt(claims, None)) == 2
        (entry,) = spool.entries()
    assert entry.state == "damaged"
    assert [(log["event"], log["id"]) for log in logs] == [("damaged message set aside", entry.id)]


def test_a_half_written_commit_is_as_if_it_had_never_begun(spool, tmp_path):
    first, second = numbered(2)
    spool.add(first)
    spool.add(second)
    copy = tmp_path / "copy"
    copy.mkdir()
    (copy / "spool.db").write_bytes((spool.path / "spool.db").read_bytes())
    (copy / "spool.db-wal").write_bytes((spool.path / "spool.db-wal").read_bytes()[:-2000])
    with Spool(copy) as recovered:
        assert [entry.id for entry in recovered.entries()] == [first.id]


def test_damage_found_in_use_is_repaired_only_when_nobody_has_the_spool_open(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeflow.servers.smtp._spool.database._CHECKED_BELOW", 0)
    damage(tmp_path, lambda data: data[:200_000] + bytes(16384) + data[216_384:])
    with Spool(tmp_path) as spool, relay(spool) as claims:
        with pytest.raises(SpoolError, match=r"damaged.*Stop all that use it"):
            attempt(claims, None)
        Spool(tmp_path).close()
        assert list(tmp_path.glob("damaged-*")) == []
    with Spool(tmp_path) as spool, relay(spool) as claims:
        assert len(attempt(claims, None)) > 190
