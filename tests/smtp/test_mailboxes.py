"""What is written to a Maildir and to an mbox."""

import errno
import fcntl
import mailbox
import os
import re
import shutil
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.smtp import mail

import pipeflow as pf
from pipeflow.servers import smtp
from pipeflow.servers.smtp._body import LargeBody
from pipeflow.servers.smtp._receiver.mailboxes import Maildir, append_to_mbox


class Pieces(LargeBody):
    def __init__(self, *pieces):
        self.pieces, self.size = pieces, 0

    def blocks(self):
        for piece in self.pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece


F_OFD_SETLK = 37  # On Linux. Not every build of Python has the name.
DISK_FILLS = Pieces(b"half", OSError(errno.ENOSPC, "full"))


def test_a_maildir_file_is_the_envelope_and_then_the_body_untouched(tmp_path):
    message = mail(b"Subject: hi\r\n\r\n\xff\n.\r\n", to=["b@y.test", "c@y.test"])
    Maildir(tmp_path).add(message)
    (file,) = (tmp_path / "new").iterdir()
    envelope = b"Return-Path: <a@x.test>\r\nEnvelope-To: b@y.test,\r\n\tc@y.test\r\n"
    assert file.read_bytes() == envelope + message.body
    assert [letter["Subject"] for letter in mailbox.Maildir(tmp_path)] == ["hi"]


def test_a_maildir_file_is_synced_before_it_is_named_and_its_name_after(tmp_path, monkeypatch):
    maildir, synced, fsync = Maildir(tmp_path), [], os.fsync

    def watch(fd):
        fsync(fd)
        synced.append((os.fstat(fd).st_ino, len(os.listdir(tmp_path / "new"))))

    monkeypatch.setattr(os, "fsync", watch)
    maildir.add(mail())
    (file,) = (tmp_path / "new").iterdir()
    assert synced == [(file.stat().st_ino, 0), (file.parent.stat().st_ino, 1)]


def test_a_maildir_that_was_removed_is_made_again(tmp_path):
    maildir = Maildir(tmp_path / "mail")
    shutil.rmtree(tmp_path / "mail")
    maildir.add(mail())
    assert len(mailbox.Maildir(tmp_path / "mail")) == 1


def test_a_failed_delivery_leaves_nothing_in_a_maildir(tmp_path):
    with pytest.raises(OSError, match="full"):
        Maildir(tmp_path).add(mail(), mail(DISK_FILLS))
    assert list(tmp_path.glob("*/*")) == []


def test_a_failed_delivery_leaves_an_mbox_as_it_was(tmp_path):
    append_to_mbox(tmp_path / "mbox", [mail()])
    before = (tmp_path / "mbox").read_bytes()
    with pytest.raises(OSError, match="full"):
        append_to_mbox(tmp_path / "mbox", [mail(), mail(DISK_FILLS)])
    assert (tmp_path / "mbox").read_bytes() == before


def test_mail_after_a_torn_mbox_entry_is_still_a_message_of_its_own(tmp_path):
    (tmp_path / "mbox").write_bytes(b"From a Thu Jan  1 00:00:00 1970\nSubject: torn\n\nhal")
    append_to_mbox(tmp_path / "mbox", [mail(sender=""), mail(b"Subject: last\r\n\r\nFrom me")])
    box = mailbox.mbox(tmp_path / "mbox")
    assert [letter["Subject"] for letter in box] == ["torn", "hi", "last"]
    box.close()


def flock_as_a_record_lock(fd, operation):
    """What flock is on macOS, the BSDs and NFS: a lock that lockf sees, owned by the open file."""
    kinds = {
        fcntl.LOCK_EX: fcntl.F_WRLCK,
        fcntl.LOCK_SH: fcntl.F_RDLCK,
        fcntl.LOCK_UN: fcntl.F_UNLCK,
    }
    kind = kinds[operation & ~fcntl.LOCK_NB]
    fcntl.fcntl(fd, F_OFD_SETLK, struct.pack("hhqqi", kind, 0, 0, 0, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every mbox test is this one")
async def test_an_mbox_takes_mail_where_flock_and_lockf_are_one(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_as_a_record_lock)
    monkeypatch.setattr("pipeflow.servers.smtp._receiver.mailboxes.LOCK_TIMEOUT", 0)
    await (pf.source([mail(), mail()]) | smtp.mbox(tmp_path / "box")).run()
    assert (tmp_path / "box").read_bytes().count(b"Subject: hi") == 2
    assert os.listdir(tmp_path) == ["box"]


def test_an_mbox_is_left_alone_while_a_mail_reader_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeflow.servers.smtp._receiver.mailboxes.LOCK_TIMEOUT", 0)
    monkeypatch.chdir(tmp_path)
    reader = "import fcntl; f = open('box', 'w'); fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", reader], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(TimeoutError, match="mail reader"):
            append_to_mbox(tmp_path / "box", [mail()])
        process.communicate(b"\n")
    assert (tmp_path / "box").read_bytes() == b""


def test_mail_is_flushed_to_the_drive_where_fsync_does_not_do_that(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, command: flushed.append(os.fstat(fd).st_ino))
    Maildir(tmp_path).add(mail())
    append_to_mbox(tmp_path / "box", [mail()])
    written = [*tmp_path.glob("new/*"), tmp_path / "new", tmp_path / "box"]
    assert {path.stat().st_ino for path in written} <= set(flushed)


@given(st.lists(st.sampled_from([b"From ", b"Fr", b"om ", b">", b"\r", b"\n", b"\r\n", b"x"])))
def test_from_lines_are_quoted_wherever_the_blocks_end(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "quoting.mbox"
    path.unlink(missing_ok=True)
    append_to_mbox(path, [mail(Pieces(b"\r\n", *pieces))])
    lines = re.sub(rb"\r{1,3}\n", b"\n", b"".join([b"\n", *pieces]))
    text = re.sub(rb"(?m)^(>*From )", rb">\1", lines)
    assert path.read_bytes().split(b"\n", 3)[3] == text.removesuffix(b"\n") + b"\n\n"
