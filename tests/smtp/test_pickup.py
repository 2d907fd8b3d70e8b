"""Mail that `sendmail` is given while the receiver is down."""

import io
import os
import re
import signal
import socket
import stat
from pathlib import Path
from types import SimpleNamespace

import anyio.to_thread
import pytest
from structlog.testing import capture_logs
from support.processes import served, wait_until
from support.smtp import HANG_UP, entries, next_hop, reserved_port
from support.sockets import until

import pipeflow as pf
from pipeflow.servers import smtp
from pipeflow.servers.smtp import _dropping, sendmail
from pipeflow.servers.smtp._receiver import pickup


@pytest.fixture
def box(tmp_path, monkeypatch):
    (path := tmp_path / "pickup").mkdir()
    path.chmod(_dropping.MODE)
    monkeypatch.setenv(sendmail.PICKUP_VARIABLE, str(path))
    monkeypatch.setattr(sendmail, "RESTART", 0)
    monkeypatch.setattr(pickup, "LOOK_EVERY", 0.01)
    monkeypatch.setattr(pickup, "RETRY_AFTER", 0.01)
    return path


@pytest.fixture
def run(monkeypatch):
    with reserved_port() as port:

        def run(*arguments, to=f"127.0.0.1:{port}", text=b"Bcc: c@y.test\n\n\xff\n"):
            monkeypatch.setenv(sendmail.VARIABLE, to)
            monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(text)))
            return sendmail.main(arguments)

        yield run


async def test_it_waits_on_disk_and_then_goes_as_if_the_receiver_had_been_up(box, run):
    assert run("-t", "-f", "cron", "-F", "Cron", "root") == 0
    inbox = []
    async with smtp.serve(pf.map(inbox.append), port=0, hostname="me.test", pickup=box):
        await until(lambda: not any(box.iterdir()))
    (message,) = inbox
    assert (message.sender, message.recipients) == ("cron@me.test", ("root@me.test", "c@y.test"))
    assert b"From: Cron <cron@me.test>\r\n" in message.body and b"Bcc" not in message.body
    assert message.body.endswith(b"\r\n\r\n\xff\r\n")


@pytest.mark.parametrize(
    ("command", "reply", "status", "kept"),
    [
        ("CONNECT", "421 busy", 0, 1),
        (".", "452 full", 0, 1),
        ("DATA", HANG_UP, 0, 1),
        (".", "554 never", 65, 0),
        (".", "250 ok", 0, 0),
    ],
)
def test_only_a_failure_that_may_pass_leaves_mail_there(box, run, command, reply, status, kept):
    with next_hop(lambda said: said == command and reply) as hop:
        assert (run("b@y.test", to=hop.to), len(list(box.iterdir()))) == (status, kept)


def test_no_mail_is_left_where_no_receiver_will_come_for_it_and_the_reason_is_given(
    box, run, monkeypatch, capsys
):
    def complaint():
        assert (run("b@y.test"), list(box.iterdir())) == (75, [])
        cause, fate = capsys.readouterr().err.splitlines()
        assert "cannot reach the mail server" in cause and "is not kept" in fate
        return fate

    assert run("-bv", "b@y.test") == 75
    assert "not kept" not in capsys.readouterr().err
    box.chmod(0o777)
    assert f"{box} lacks the mode 3777" in complaint()
    box.chmod(_dropping.MODE)
    monkeypatch.setenv(sendmail.PICKUP_VARIABLE, str(box / "none"))
    assert "there is no directory" in complaint()
    monkeypatch.delenv(sendmail.PICKUP_VARIABLE)
    monkeypatch.setattr(sendmail, "DEFAULT_PICKUP", str(box))
    assert f"{sendmail.PICKUP_VARIABLE} must name" in complaint()


def test_the_manuals_directory_takes_mail_before_the_receiver_has_ever_run(box, run):
    manual = (Path(__file__).parents[2] / "docs" / "postfix.md").read_text()
    (mode,) = re.findall(rf"install -d -m (\d+) .* {sendmail.DEFAULT_PICKUP}\n", manual)
    assert f"--pickup {sendmail.DEFAULT_PICKUP} " in manual
    assert f"--listen {sendmail.DEFAULT_SERVER} " in manual
    box.chmod(int(mode, 8))
    assert (run("root"), len(list(box.iterdir()))) == (0, 1)


def test_mail_for_a_receiver_that_never_greets_waits_on_disk(box, run, monkeypatch):
    monkeypatch.setattr(sendmail, "GREETING", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert run("root", to=f"127.0.0.1:{frozen.getsockname()[1]}") == 0
    assert len(list(box.iterdir())) == 1


async def test_each_recipient_gets_it_once_and_what_is_refused_is_kept(box, run):
    def check(address):
        asked.append(address)
        if address == "late@y.test" and asked.count(address) < 4:
            raise smtp.Reject(450, "4.2.0 Later")
        return address != "unknown@y.test"

    asked, inbox = [], []
    assert run("a@y.test", "unknown@y.test", "b@y.test", "late@y.test") == 0
    with capture_logs() as logs:
        options = {"recipient": check, "max_recipients": 1, "pickup": box}
        async with smtp.serve(pf.map(inbox.append), port=0, **options):
            await until(lambda: [file.suffix for file in box.iterdir()] == [".refused"])
    assert [mail.recipients for mail in inbox] == [("a@y.test",), ("b@y.test",), ("late@y.test",)]
    assert ["unknown@y.test" in log["reason"] for log in logs if "refused" in log["event"]] == [
        True
    ]


@pytest.mark.backends("asyncio")
async def test_other_files_there_hold_up_no_mail(box, run, tmp_path):
    assert run("linked@y.test") == 0
    (box / "0.mail").symlink_to(next(box.iterdir()).rename(tmp_path / "elsewhere"))
    os.mkfifo(box / "1.mail")
    envelopes = [b"", b"7", b'["a","a","","","",[7]]', b'["a\\r\\nRSET","a","","","",["b"]]']
    for number, envelope in enumerate(envelopes):
        (box / f"0{number}.mail").write_bytes(_dropping.FORMAT + envelope + b"\n")
    (box / "old.part").touch()
    os.utime(box / "old.part", (0, 0))
    assert run("large@y.test", text=b"x" * 2000) == run("b@y.test") == 0
    inbox = []
    with capture_logs():
        async with smtp.serve(pf.map(inbox.append), port=0, max_size=1000, pickup=box):
            await until(lambda: len(list(box.iterdir())) == 7)
    assert [message.recipients for message in inbox] == [("b@y.test",)]
    assert len(list(box.glob("*.refused"))) == 6


@pytest.mark.backends("asyncio")
async def test_a_pickup_that_cannot_work_is_refused_at_the_start(tmp_path):
    (tmp_path / "private").touch()
    for options, complaint in ({"trust": ["none"]}, "to trust it"), ({}, "other files"):
        with pytest.raises(ValueError, match=complaint):
            async with smtp.serve("hole", port=0, pickup=tmp_path, **options):
                pass
    assert not tmp_path.stat().st_mode & stat.S_IWOTH


def test_workers_take_each_message_once(box, run, tmp_path):
    assert {run(f"{n}@y.test") for n in range(20)} == {0}
    options = ["--spool", tmp_path / "s", "--pickup", box, "--workers", 2]
    with served("serve", "smtp", *options) as server:
        wait_until(lambda: not any(box.iterdir()))
        assert server.stop() == 0
    names = [to for entry in entries(tmp_path / "s") for to in entry.recipients]
    assert sorted(names) == sorted(f"{n}@y.test" for n in range(20))


@pytest.mark.parametrize("sink", [smtp.spool, smtp.maildir])
async def test_mailq_lists_what_waits_there_and_q_tries_it_now(
    box, run, tmp_path, monkeypatch, capsys, sink
):
    def check(address):
        if is_busy:
            raise smtp.Reject(450, "4.2.0 Later")

    async def ask(option):
        to = f"127.0.0.1:{server.port}"
        assert await anyio.to_thread.run_sync(lambda: run(option, to=to)) == 0
        return capsys.readouterr().out

    monkeypatch.setattr(pickup, "RETRY_AFTER", 3600)
    is_busy = True
    if sink is smtp.spool:
        smtp.Spool(tmp_path / "s").close()  # As the command does before it listens.
    assert run("-f", "a@x.test", "b@y.test") == 0
    (box / "0.mail").write_text("nonsense")
    with capture_logs() as logs:
        async with smtp.serve(sink(tmp_path / "s"), port=0, recipient=check, pickup=box) as server:
            await until(lambda: "mail from sendmail deferred" in [log["event"] for log in logs])
            listed = await ask("-bp")
            assert "from <a@x.test>\n    queued     <b@y.test>\n" in listed
            assert "0.refused  refused" in listed and "-- 1 waiting, 1 given up." in listed
            is_busy = False
            await ask("-q")
            await until(lambda: not any(box.glob("*.mail")))


def test_mailq_lists_what_waits_there_while_the_receiver_is_down(box, run, capsys):
    assert (run("-bp"), capsys.readouterr().out) == (75, "")
    assert (run("b@y.test"), run("-bp")) == (0, 75)
    listed, complaint = capsys.readouterr()
    assert "<b@y.test>" in listed and "-- 1 waiting" in listed and "cannot reach" in complaint


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_sighup_tries_what_waits_there(box, run, tmp_path, loop):
    assert run("b@y.test") == 0
    replies = iter(["451 later"])
    with next_hop(lambda said: said == "." and next(replies, None)) as hop:
        options = ["--pipeline", f"smtp {hop.to}", "--pickup", box, "--backend", loop]
        with served("serve", "smtp", *options) as server:
            server.wait_for("mail from sendmail deferred")
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: hop.received, 10)
