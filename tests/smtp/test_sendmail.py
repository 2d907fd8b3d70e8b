"""`pipeflow sendmail`, as the programs that run sendmail use it."""

import email
import email.policy
import getpass
import io
import os
import subprocess
import sys
from pathlib import Path

import anyio.to_thread
import pytest
from support.processes import served, wait_until
from support.smtp import HANG_UP, drain, entries, fill, mail, next_hop, reserved_port

from pipeflow.servers import smtp
from pipeflow.servers.smtp import Spool, sendmail

LETTER = b"To: b@y.test\nSubject: hi\n\none\n.\ntwo\n"
ME = f"{getpass.getuser()}@hop.test"


@pytest.fixture
def links(tmp_path):
    for name in "sendmail", "mailq":
        (tmp_path / name).symlink_to(Path(sys.executable).with_name("pipeflow"))
    return tmp_path


@pytest.fixture
def run(links):
    def run(to, *arguments, input=LETTER, name="sendmail"):
        env = {**os.environ, sendmail.VARIABLE: str(to)}
        command = [links / name, *arguments]
        return subprocess.run(command, input=input, env=env, capture_output=True, timeout=50)

    return run


@pytest.fixture
def call(monkeypatch, capsysbinary):
    """As `run`, but within this process."""

    def call(to, *arguments, input=LETTER):
        monkeypatch.setenv(sendmail.VARIABLE, to)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(input)))
        status = sendmail.main(arguments)
        return subprocess.CompletedProcess(arguments, status, *capsysbinary.readouterr())

    return call


def parsed(body):
    return email.message_from_bytes(body, policy=email.policy.default)


@pytest.mark.parametrize(
    ("arguments", "sender", "to"),
    [
        ("-FCronDaemon -i -B8BITMIME -oem root", ME, ["root@hop.test"]),
        ("-FCronDaemon -i -odi -oem -oi -t -f root", "root@hop.test", ["b@y.test"]),
        ("-t -i -fwww@x.test", "www@x.test", ["b@y.test"]),
        ("-i -r a@x.test -- c@y.test -d@y.test", "a@x.test", ["c@y.test", "-d@y.test"]),
        ("-oem -oi -N never -R hdrs -f <> c@y.test,d@y.test", "", ["c@y.test", "d@y.test"]),
        ("-ti c@y.test -v -bm", ME, ["c@y.test", "b@y.test"]),
    ],
    ids=["cron", "cronie", "PHP", "mailx", "mutt", "options last"],
)
def test_what_programs_pass(run, arguments, sender, to):
    with next_hop() as hop:
        done = run(hop.to, *arguments.split())
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    ((*envelope, body),) = hop.received
    assert (envelope, parsed(body).get_content()) == ([sender, to], "one\r\n.\r\ntwo\r\n")


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("root  ann", ["root", "ann"]),
        ("a@x.test b@y.test, Cy Do <c@y.test>", ["a@x.test", "b@y.test", "c@y.test"]),
        ('"A B, C D, E" <a@x.test>, b @ y.test (F, G H, I)', ["a@x.test", "b@y.test"]),
        ("our team: a@x.test, b@y.test;", ["a@x.test", "b@y.test"]),
    ],
)
def test_no_recipient_is_lost_for_want_of_a_comma(text, found):
    assert sendmail._addresses([text], 0) == found


def test_a_closed_standard_input_is_an_empty_message(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with next_hop() as hop:
        monkeypatch.setenv(sendmail.VARIABLE, hop.to)
        assert (sendmail.main(["b@y.test"]), len(hop.received)) == (0, 1)


def test_mutt_sends_through_it(links, program):
    (links / "muttrc").write_text(f'set sendmail="{links}/sendmail -oem -oi" from=a@x.test copy=no')
    command = [program("mutt"), "-n", "-F", "muttrc", "-s", "hi", "-b", "c@y.test", "b@y.test"]
    with next_hop() as hop:
        env = {**os.environ, "HOME": str(links), sendmail.VARIABLE: hop.to}
        subprocess.run(command, input=b"one\n.\ntwo\n", cwd=links, env=env, check=True, timeout=50)
    ((_, to, body),) = hop.received
    assert (to, body.endswith(b"one\r\n.\r\ntwo\r\n")) == (["b@y.test", "c@y.test"], True)


def test_without_i_a_lone_dot_ends_the_message(run):
    with next_hop() as hop:
        run(hop.to, "b@y.test")
    assert hop.bodies[0].endswith(b"\r\n\r\none\r\n")


@pytest.mark.parametrize(
    ("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("From a Mon Jan  1 10:00\n", "\n")]
)
def test_t_finds_every_recipient_and_hides_blind_copies(run, start, end):
    lines = ['To: "Lee, Ann" <b@y.test>,', " é@y.test,", "CC: team: c@y.test;", "bcc: d@y.test,"]
    text = start + end.join([*lines, "\tb@y.test", "From: a@x.test", "", "Bcc: stays"])
    with next_hop(offers=["SMTPUTF8"]) as hop:
        assert run(hop.to, "-t", input=text.encode()).returncode == 0
    ((_, to, body), international) = hop.received
    assert (to, international[1:]) == (["b@y.test", "c@y.test", "d@y.test"], (["é@y.test"], body))
    assert (body.startswith(b"To: "), b"d@y.test" in body) == (True, False)
    assert body.endswith(b"\r\n\r\nBcc: stays\r\n")


@pytest.mark.parametrize("name", ["Cron Daemon", "Lee, Zoë", "x\nBcc: e@z.test", "a <->"])
@pytest.mark.parametrize("text", [b"", b"only text\n", b"Subject: hi\nonly text"])
def test_what_the_header_lacks_is_added(call, name, text):
    with next_hop() as hop:
        call(hop.to, "-F", name, "-f", "a@x.test", "b@y.test", input=text)
    letter = parsed(hop.bodies[0])
    (author,) = letter["From"].addresses
    assert (author.display_name, author.addr_spec) == (name.replace("\n", " "), "a@x.test")
    assert letter["Date"].datetime and letter["Message-ID"] and not letter["Bcc"]
    assert letter.get_content() == ("only text\r\n" if text else "")


@pytest.mark.parametrize(
    ("arguments", "input", "refusal", "status", "sent"),
    [
        ([], LETTER, None, 64, 0),
        (["-Z", "b@y.test"], LETTER, None, 64, 0),
        (["-bd"], LETTER, None, 64, 0),
        (["b@y.test\r\nRSET"], LETTER, None, 64, 0),
        (["-t"], b"Subject: hi\n\n", None, 65, 0),
        (["-t"], LETTER, (".", "552 5.3.4 too large"), 65, 0),
        (["-t", "c@y.test"], LETTER, ("RCPT TO:<c", "550 5.1.1 unknown"), 67, 1),
        (["-t"], LETTER, ("CONNECT", "554 never"), 69, 0),
        (["-t", "c@y.test"], LETTER, ("RCPT TO:<b", "450 later"), 75, 0),
        (["-t"], LETTER, (".", "452 4.3.1 full"), 75, 0),
        (["-t"], LETTER, ("DATA", HANG_UP), 75, 0),
        (["-t"], LETTER, ("RCPT", "550 5.7.1 Relaying denied"), 77, 0),
        (["-t"], LETTER, ("QUIT", HANG_UP), 0, 1),
        (["-bv", "b@y.test"], b"", None, 0, 0),
        (["-bi"], b"", None, 0, 0),
    ],
)
def test_the_exit_status_is_sendmails(call, arguments, input, refusal, status, sent):
    with next_hop(lambda said: refusal and said.startswith(refusal[0]) and refusal[1]) as hop:
        done = call(hop.to, *arguments, input=input)
    assert (done.returncode, len(hop.received)) == (status, sent)
    assert done.stderr.startswith(b"sendmail: ") if status else not done.stderr


def test_a_receiver_that_is_down_or_misnamed(monkeypatch, capsys):
    monkeypatch.setattr(sendmail, "RESTART", 0)
    with reserved_port() as port:
        for where, status in (f"127.0.0.1:{port}", 75), ("no port", 78):
            monkeypatch.setenv(sendmail.VARIABLE, where)
            assert sendmail.main(["-bv", "b@y.test"]) == status
            assert where in capsys.readouterr().err


def test_more_recipients_than_one_transaction_takes(run, tmp_path):
    with served("serve", "smtp", "--spool", tmp_path / "s", "--max-recipients", 2) as server:
        assert run(f"127.0.0.1:{server.port}", *(f"{n}@y.test" for n in range(5))).returncode == 0
    assert [len(entry.recipients) for entry in entries(tmp_path / "s")] == [2, 2, 1]


def test_bs_speaks_smtp(run):
    script = b"EHLO me\nMAIL FROM:<a@x.test>\r\nRCPT TO:<b@y.test>\nDATA\nhi\n.\nQUIT\n"
    with next_hop() as hop:
        done = run(hop.to, "-bs", input=script)
    assert (done.returncode, done.stdout[:3], done.stdout[-9:]) == (0, b"220", b"221 bye\r\n")
    assert hop.received == [("a@x.test", ["b@y.test"], b"hi\r\n")]


def test_roots_mail_goes_where_the_aliases_say_through_a_socket(run, tmp_path):
    (tmp_path / "aliases").write_text("root: ops@y.test\n")
    options = [
        "--spool",
        tmp_path / "s",
        "--aliases",
        tmp_path / "aliases",
        "--hostname",
        "me.test",
    ]
    with (
        next_hop() as hop,
        served("serve", "smtp", "--uds", tmp_path / "sock", "--relay", hop.to, *options),
    ):
        done = run(tmp_path / "sock", "-i", "root", input=b"From: root (Cron)\nTo: root\n\nhi\n")
        assert done.returncode == 0
        wait_until(lambda: hop.received)
    assert hop.received[0][1] == ["ops@y.test"]
    assert b"From: root@me.test (Cron)\r\n" in hop.bodies[0]


def test_mailq_lists_the_queue_for_a_trusted_client_only(run, tmp_path):
    Spool(spool := tmp_path / "s").close()
    with served("serve", "smtp", "--spool", spool) as server:
        to = f"127.0.0.1:{server.port}"
        assert run(to, name="mailq").stdout == b"Mail queue is empty\n"
        (message,) = fill(spool, mail())
        listed = run(to, "-bp").stdout.decode()
        assert listed.startswith(message.id) and "\n    queued     <b@y.test>\n" in listed
        assert run(to, "-q").returncode == 0
    with served("serve", "smtp", "--spool", spool, "--trust", "none") as server:
        done = run(f"127.0.0.1:{server.port}", "-bp")
    assert (done.returncode, done.stdout) == (69, b"")


def test_it_loads_nothing_but_the_standard_library():
    with next_hop() as hop:
        command = [sys.executable, "-X", "importtime", "-m", "pipeflow", "sendmail", "-t"]
        env = {**os.environ, sendmail.VARIABLE: hop.to}
        done = subprocess.run(command, input=LETTER, env=env, capture_output=True, check=True)
    assert b"smtplib" in done.stderr
    assert [name for name in (b"click", b"anyio", b"pipeflow.core") if name in done.stderr] == []


@pytest.mark.parametrize("field", ["Cc", "Bcc"])
@pytest.mark.parametrize("other", ["ann@bücher.test", "zoë@y.test"])
async def test_an_international_recipient_costs_no_other_the_mail(call, tmp_path, field, other):
    text = f"{field}: {other}\nTo: b@y.test\nSubject: Grüße\n\nhi\n".encode()
    async with smtp.serve(smtp.spool(tmp_path / "s"), port=0) as server:
        arguments = f"127.0.0.1:{server.port}", "-t", "-f", "me@straße.test"
        done = await anyio.to_thread.run_sync(lambda: call(*arguments, input=text))
    with next_hop() as hop:
        await drain(tmp_path / "s", hop.to)
    (sender, to, body), *bounces = sorted(hop.received, reverse=True)
    assert (done.returncode, sender) == (0, "me@xn--strae-oqa.test")
    assert "Grüße".encode() in body and b"From: me@xn--strae-oqa.test" in body
    if other.startswith("ann"):
        assert (to, bounces) == (["ann@xn--bcher-kva.test", "b@y.test"], [])
        assert (b"Cc: ann@xn--bcher-kva.test" in body) == (field == "Cc")
    else:
        assert (to, [text.count(b"Final-Recipient") for *_, text in bounces]) == (["b@y.test"], [1])
