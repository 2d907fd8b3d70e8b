"""Kills, a full disk, and the order of the sync and the 250."""

import re
import resource
import smtplib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from support.processes import served, wait_until
from support.smtp import STAMPS, entries, fill, mail, next_hop, pipeflow, text_of
from support.smtp_faults import survive_kills


@pytest.mark.parametrize("routed", [False, True], ids=["one hop", "routes"])
def test_no_acknowledged_message_is_lost_to_a_kill(tmp_path, routed):
    acknowledged, arrived = survive_kills(tmp_path / "spool", 2, seed=1, routed=routed, pause=0.03)
    assert acknowledged
    assert acknowledged <= set(arrived)


@contextmanager
def small_disk(path):
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", path]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("a small file system cannot be mounted here")
    try:
        yield path
    finally:
        subprocess.run(["umount", path], check=True)


def send_until_refused(client):
    accepted = []
    for number in range(500):
        body = STAMPS + b"\r\n" + b"%078d\r\n" % number * 1000
        try:
            client.sendmail("a@x.test", ["b@y.test"], body)
        except smtplib.SMTPDataError as refusal:
            return accepted, refusal.smtp_code
        accepted.append(body)
    raise AssertionError("the disk never filled")


def test_a_full_disk_gives_452_and_the_relay_can_still_empty_it(tmp_path):
    with (
        small_disk(tmp_path / "disk") as disk,
        served("serve", "smtp", "--spool", disk / "spool") as server,
        smtplib.SMTP("127.0.0.1", server.port, "me.test") as client,
        next_hop() as hop,
    ):
        accepted, code = send_until_refused(client)
        assert (code, bool(accepted)) == (452, True)
        with pytest.raises(smtplib.SMTPDataError, match="452"):
            client.sendmail("a@x.test", ["b@y.test"], b"x" * 7_000_000)
        assert (
            pipeflow("relay", "--spool", disk / "spool", "--to", hop.to, "--once").returncode == 0
        )
        assert sorted(map(text_of, hop.bodies)) == accepted
        client.sendmail("a@x.test", ["b@y.test"], accepted[0])


def test_a_relay_that_cannot_record_a_delivery_sends_nothing_twice(tmp_path):
    def limit_files(size):
        resource.prlimit(relay.process.pid, resource.RLIMIT_FSIZE, (size, -1))

    def script(command):
        if command == "." and not hop.received:
            started.wait(10)
            limit_files(100)

    started = threading.Event()
    bodies = [body.body for body in fill(tmp_path, *(mail(b"%d\r\n" % n) for n in range(40)))]
    with (
        next_hop(script) as hop,
        served("relay", "--spool", tmp_path, "--to", hop.to, "--processes", 1) as relay,
    ):
        started.set()
        relay.wait_for("cannot update the spool")
        limit_files(-1)
        wait_until(lambda: not entries(tmp_path))
    assert sorted(hop.bodies) == sorted(bodies)


@contextmanager
def kept_full(disk):
    """Another program, which takes any space as soon as it is free."""

    def write():
        with suppress(OSError):
            while True:
                file.write(bytes(4096))

    def go_on():
        while not done.wait(0.02):
            write()

    done = threading.Event()
    with open(disk / "filler", "wb", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        write()
        thread.submit(go_on)
        try:
            yield
        finally:
            done.set()


@pytest.mark.parametrize("running", [True, False], ids=["running", "started afterwards"])
def test_a_relay_empties_the_spool_on_a_disk_that_another_program_has_filled(tmp_path, running):
    messages = [mail(b"%d\r\n" % n + b"text\r\n" * 500) for n in range(200)]
    back = threading.Event()
    with (
        small_disk(tmp_path / "disk") as disk,
        next_hop(lambda said: said == "CONNECT" and not back.is_set() and "421 down") as hop,
        ExitStack() as stack,
    ):
        first, *rest = fill(spool := disk / "spool", *messages)
        relay = served("relay", "--spool", spool, "--to", hop.to, "--retry-after", 0.1)
        if running:
            stack.enter_context(relay).wait_for("the next hop is unreachable")
        stack.enter_context(kept_full(disk))
        deleted = pipeflow("spool", "--spool", spool, "delete", first.id)
        assert deleted.returncode == 0, deleted.stderr
        if not running:
            stack.enter_context(relay)
        back.set()
        wait_until(lambda: len(hop.received) >= 199 and not entries(spool))
    assert sorted(hop.bodies) == sorted(message.body for message in rest)


@pytest.mark.parametrize("sink", ["spool", "maildir", "mbox"])
def test_a_write_that_fails_midway_is_refused_for_now_and_spoils_nothing(tmp_path, sink):
    box = tmp_path / "box"
    with (
        served("serve", "smtp", f"--{sink}", box) as server,
        smtplib.SMTP("127.0.0.1", server.port, "me.test") as client,
    ):
        client.sendmail("a@x.test", ["b@y.test"], b"first\r\n")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (500_000, -1))
        with pytest.raises(smtplib.SMTPDataError, match="452"):
            client.sendmail("a@x.test", ["b@y.test"], b"torn" * 200_000)
        client.sendmail("a@x.test", ["b@y.test"], b"second\r\n")
    files = [box] if sink == "mbox" else [file for file in box.rglob("*") if file.is_file()]
    kept = b"".join(file.read_bytes() for file in files)
    assert (b"first" in kept, b"second" in kept, b"torn" in kept) == (True, True, False)


@pytest.mark.parametrize(
    ("sink", "synced"),
    [("spool", ["spool.db-wal"]), ("maildir", ["tmp/[^>]*", "new"]), ("mbox", ["box"])],
)
def test_the_sync_has_returned_before_the_250_is_sent(tmp_path, program, sink, synced):
    trace = tmp_path / "trace"
    with (
        served("serve", "smtp", f"--{sink}", tmp_path / "box") as server,
        smtplib.SMTP("127.0.0.1", server.port, "me.test") as client,
    ):
        client.sendmail("a@x.test", ["b@y.test"], b"first\r\n")
        calls = ["-f", "-y", "-z", "-e", "trace=fsync,fdatasync,sendto", "-o", trace]
        command = [program("strace"), *calls, "-p", str(server.process.pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
            try:
                if "attached" not in strace.stderr.readline():
                    pytest.skip("processes cannot be traced here")
                client.sendmail("a@x.test", ["b@y.test"], b"second\r\n")
                client.noop()
            finally:
                strace.terminate()
    steps = [
        '"354 ',
        *(rf"sync\(\d+<[^>]*/{name}>\) += 0" for name in synced),
        '"250 2.0.0 Accepted',
    ]
    assert re.search(".*".join(steps), trace.read_text(), re.DOTALL), trace.read_text()
