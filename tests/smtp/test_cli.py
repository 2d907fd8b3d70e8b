"""The three commands, as an operator uses them."""

import base64
import json
import mailbox
import signal
import smtplib
import threading
from concurrent.futures import ThreadPoolExecutor
from email.message import EmailMessage
from email.policy import SMTP
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import trustme
from click.testing import CliRunner
from support.commands import in_process
from support.processes import served, wait_until
from support.smtp import AWKWARD, HANG_UP, entries, fill, mail, next_hop, refusal_of, text_of
from support.sockets import authority, server_tls

from pipeflow.cli.main import main
from pipeflow.servers.smtp import Spool


@pytest.fixture
def spool(tmp_path):
    def run(*arguments, input=None):
        command = ["spool", "--spool", str(tmp_path / "spool"), *map(str, arguments)]
        return CliRunner().invoke(main, command, input=input, catch_exceptions=False)

    return run


def send(port, *bodies, to="b@y.test"):
    with smtplib.SMTP("127.0.0.1", port, local_hostname="me.test", timeout=30) as client:
        for body in bodies:
            client.sendmail("a@x.test", [to], body)


@pytest.mark.parametrize("body", [AWKWARD, AWKWARD * 3000], ids=["small", "large"])
def test_add_list_show_and_delete(spool, body):
    id = spool("add", "--from", "<>", "--to", "b@y.test", input=body).stdout.strip()
    (listed,) = json.loads(spool("list", "--json").stdout)
    assert listed == listed | {"id": id, "state": "queued", "sender": "", "size": len(body)}
    assert [(to["address"], to["state"]) for to in listed["recipients"]] == [("b@y.test", "queued")]
    assert spool("list").stdout.startswith(f"{id}  queued")
    assert spool("show", id).stdout_bytes == body
    assert spool("delete", id).exit_code == 0
    assert json.loads(spool("list", "--json").stdout) == []


@pytest.mark.parametrize(
    ("mark", "end"),
    [("", "\n"), ("\ufeff", "\r\n"), ("", "\r"), ("", "\r\r\n"), ("From a Mon Jan  1\n", "\n")],
)
def test_add_takes_the_envelope_from_the_headers_and_hides_blind_copies(spool, tmp_path, mark, end):
    kept = ["From: Zoë <a@x.test>", 'To: "B, b" <b@y.test>, é@y.test']
    lines = [*kept, "BCC: c@y.test,", " d@y.test", "", "Bcc: in the text"]
    (tmp_path / "letter").write_bytes((mark + end.join(lines)).encode())
    id = spool("add", tmp_path / "letter").stdout.strip()
    (entry,) = entries(tmp_path / "spool")
    assert entry.sender == "a@x.test"
    assert list(entry.recipients) == ["b@y.test", "é@y.test", "c@y.test", "d@y.test"]
    assert spool("show", id).stdout_bytes == end.join([*kept, *lines[-2:]]).encode()


@pytest.mark.parametrize(
    ("arguments", "input", "complaint"),
    [
        (["add"], "", "empty"),
        (["add"], "To: b@y.test\n\n".encode("utf-16"), "UTF-16"),
        (["add"], "To: b@y.test\n\n", "give --from"),
        (["add"], "From: a@x.test\n\n", "give --to"),
        (["add"], b"From: a@x.test\nTo: \xe9@y.test\n\n", "not UTF-8"),
        (["add", "--from", "a@x.test", "--to", "B <b@y.test>"], "x", "not a bare address"),
        (["add"], "From: a@x.test\nTo: b@y.test c@y.test\n\n", "comma missing"),
        (["add", "missing.eml"], None, "No such file"),
        (["show", "nothing"], None, "no message nothing"),
        (["retry", "nothing"], None, "no message nothing"),
        (["delete", "nothing"], None, "no message nothing"),
    ],
)
def test_a_mistake_with_the_spool_is_named(spool, tmp_path, arguments, input, complaint):
    fill(tmp_path / "spool", mail())
    done = spool(*arguments, input=input)
    assert (done.exit_code, complaint in done.stderr) == (1, True), done.stderr
    assert len(entries(tmp_path / "spool")) == 1


def test_looking_at_a_spool_that_is_not_there_creates_none(spool, tmp_path):
    assert "there is no spool" in spool("list").stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("serve smtp --mbox a --maildir b", "only one of"),
        ("serve smtp --relay localhost:25", "needs --spool"),
        ("serve smtp --mbox missing/mbox", "missing/mbox: No such file"),
        ("serve smtp --maildir /dev/null", "/dev/null: Not a directory"),
        ("serve smtp --spool= --relay localhost:25", "the path is empty"),
        ("serve smtp --tls implicit", "needs --relay"),
        ("serve smtp --max-size lots", "not a size"),
        ("relay --spool s --to localhost:25 --once", "there is no spool"),
        ("relay --spool s --to localhost:smtp", "HOST:PORT"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(tmp_path, monkeypatch, command, complaint):
    monkeypatch.chdir(tmp_path)
    status, said = refusal_of(*command.split())
    assert status in (1, 2) and complaint in said


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("serve smtp --implicit-tls", "need a certificate"),
        ("serve smtp --trust 0.0.0.0/0", "open relay"),
        ("serve smtp --pipeline sort", "until end of file"),
    ],
)
def test_a_mistake_that_shows_as_the_server_starts_is_named(tmp_path, command, complaint):
    done = in_process(*command.split(), cwd=tmp_path)
    assert done.returncode in (1, 2)
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr


def test_one_command_receives_and_relays_and_an_operator_can_step_in(spool, tmp_path):
    replies = iter(["451 later"])
    with (
        next_hop(lambda command: command == "." and next(replies, None)) as hop,
        served("serve", "smtp", "--spool", tmp_path / "spool", "--relay", hop.to, "--access-log")
        as server,
    ):  # fmt: skip
        send(server.port, AWKWARD)
        id = server.wait_for("delivery deferred")["id"]
        assert server.wait_for("message accepted")["id"] == id
        wait_until(lambda: "451 later" in spool("list").stdout)
        assert spool("retry", id).exit_code == 0
        assert server.wait_for("message delivered")["id"] == id
        assert server.stop() == 0
    assert [text_of(body) for body in hop.bodies] == [AWKWARD]
    assert entries(tmp_path / "spool") == []


def test_the_processes_of_a_relay_do_not_limit_the_clients(tmp_path):
    with (
        next_hop() as hop,
        served("serve", "smtp", "--spool", tmp_path, "--relay", hop.to, "--processes", 1) as server,
        smtplib.SMTP("127.0.0.1", server.port, "idle.test"),
    ):
        send(server.port, b"one\r\n", b"two\r\n")
        wait_until(lambda: len(hop.received) == 2)
    assert hop.count("CONNECT") == 1


def test_a_users_pipeline_can_refuse_mail(tmp_path):
    (tmp_path / "rules.py").write_text(
        "import pipeflow as pf\n"
        "from pipeflow.servers import smtp\n"
        "flow = pf.filter(lambda message: b'spam' not in message.body) | smtp.mbox('box')\n"
    )
    with served("serve", "smtp", "--pipeline", "rules:flow", cwd=tmp_path) as server:
        with pytest.raises(smtplib.SMTPDataError, match="550"):
            send(server.port, b"spam\r\n")
        send(server.port, b"ham\r\n")
    assert (tmp_path / "box").read_bytes().endswith(b"\nham\n\n")


@pytest.mark.parametrize("sink", ["spool", "maildir", "mbox"])
def test_workers_share_a_sink(tmp_path, sink):
    def stored():
        if sink == "spool":
            with Spool(tmp_path / "box") as opened:
                return [opened.get(entry.id)[1].body for entry in opened.entries()]
        box = (mailbox.Maildir if sink == "maildir" else mailbox.mbox)(tmp_path / "box")
        try:
            return [box.get_bytes(key) for key in box.iterkeys()]
        finally:
            box.close()

    texts = [b"%04d" % number * 2000 for number in range(32)]
    with served("serve", "smtp", f"--{sink}", tmp_path / "box", "--workers", 2) as server:
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(lambda text: send(server.port, b"\r\n%b\r\n" % text), texts))
        assert server.stop() == 0
    assert sorted(body.split()[-1] for body in stored()) == texts


@pytest.mark.usefixtures("each_command_backend")
def test_the_gateway_in_the_manual_acknowledges_only_what_the_webhook_took(tmp_path):
    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response({1: 503, 3: 413}.get(len(posts), 204))
            self.end_headers()

    posts, letter = [], b"Subject: hi\r\n\r\nhello\r\n"
    attached = EmailMessage()
    attached.set_content("é", cte="quoted-printable")
    attached.add_attachment(b"\0\xff", "application", "octet-stream", filename="a.bin")
    manual = (Path(__file__).parents[2] / "docs" / "mail.md").read_text()
    (tmp_path / "gateway.py").write_text(manual.split("# gateway.py\n")[1].split("```")[0])
    with HTTPServer(("127.0.0.1", 0), Webhook) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        env = {"WEBHOOK": f"http://127.0.0.1:{web.server_port}/", "NO_PROXY": "127.0.0.1"}
        with served("serve", "smtp", "--pipeline", "gateway:flow", cwd=tmp_path, env=env) as server:
            with pytest.raises(smtplib.SMTPDataError, match="451"):
                send(server.port, letter)
            send(server.port, letter)
            with pytest.raises(smtplib.SMTPDataError, match="554"):
                send(server.port, letter)
            for charset in (b"", b"; charset=us-ascii", b"; charset=idna", b"; charset=hex"):
                send(server.port, b"Content-Type: text/html%b\r\n\r\n<p>caf\xc3\xa9\r\n" % charset)
                assert posts[-1]["parts"][0]["text"] == "<p>café\r\n"
            send(server.port, b"Subject: \xff\r\n" + attached.as_bytes(policy=SMTP))
        web.shutdown()
    assert (posts[1]["from"], posts[1]["to"], posts[1]["subject"]) == (
        "a@x.test",
        ["b@y.test"],
        "hi",
    )
    assert text_of(base64.b64decode(posts[1]["raw"])) == letter
    text, file = posts[-1]["parts"]
    assert (text["text"], file["name"], file["base64"]) == ("é\r\n", "a.bin", "AP8=")


def test_sighup_rereads_the_files_and_keeps_one_that_has_a_mistake(tmp_path):
    def route(text):
        (tmp_path / "routes").write_text(f'[[route]]\ndomains = "z.test"\n{text}\n')

    (tmp_path / "aliases").write_text("root: a@y.test\n")
    options = ["--spool", "s", "--routes", "routes", "--aliases", "aliases"]
    with next_hop() as own, next_hop() as other:
        route(f'to = "{own.to}"')
        with served("serve", "smtp", "--relay", own.to, *options, cwd=tmp_path) as server:
            route(f'to = "{other.to}"')
            (tmp_path / "aliases").write_text("root: a@z.test\n")
            server.process.send_signal(signal.SIGHUP)
            server.wait_for("settings reloaded")
            route("to = 25")
            server.process.send_signal(signal.SIGHUP)
            assert "line 3 of" in server.wait_for("the old settings stay")["reason"]
            send(server.port, b"hi\r\n", to="root")
            wait_until(lambda: other.received)
            assert server.stop() == 0
    assert (other.received[0][1], own.received) == (["a@z.test"], [])


def test_a_users_pipelines_come_before_the_spool_and_before_the_next_hop(tmp_path):
    (tmp_path / "marks.py").write_text(
        "import pipeflow as pf\n"
        "early = pf.map(lambda mail: mail.replace(body=b'X-Early: 1\\r\\n' + mail.body))\n"
        "late = pf.map(lambda mail: mail.replace(body=b'X-Late: 1\\r\\n' + mail.body))\n"
    )
    options = ["--spool", "s", "--pipeline", "marks:early", "--relay-pipeline", "marks:late"]
    with (
        next_hop() as hop,
        served("serve", "smtp", "--relay", hop.to, *options, cwd=tmp_path) as server,
    ):
        send(server.port, b"Subject: hi\r\n\r\n")
        wait_until(lambda: hop.received)
    assert hop.bodies[0].startswith(b"X-Late: 1\r\nX-Early: 1\r\nReceived: ")


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
@pytest.mark.parametrize("command", ["serve smtp --relay", "relay --to"])
def test_a_bounce_goes_where_the_aliases_say(tmp_path, command, loop):
    (tmp_path / "aliases").write_text("root: ops@y.test, ann\n")
    fill(tmp_path / "s", mail(sender="root@me.test", to="no@y.test"))
    options = ["--spool", "s", "--aliases", "aliases", "--helo", "me.test", "--backend", loop]
    options += ["--hostname", "me.test"] * command.startswith("serve")
    with (
        next_hop({"RCPT TO:<no@y.test>": "550 no"}.get) as hop,
        served(*command.split(), hop.to, *options, cwd=tmp_path),
    ):
        wait_until(lambda: hop.received)
    assert hop.received[0][:2] == ("", ["ops@y.test", "ann@me.test"])


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
@pytest.mark.parametrize("command", ["serve smtp --relay", "relay --to"])
def test_sighup_rereads_the_password_and_keeps_it_if_the_file_is_empty(tmp_path, command, loop):
    def script(said):
        if said.startswith("AUTH") and base64.b64decode(said.split()[-1]) != b"\0ann\0new":
            return "535 no"
        return said == "." and "250 taken" + HANG_UP  # So that each message needs a login.

    def change(password):
        (tmp_path / "password").write_text(password)
        server.process.send_signal(signal.SIGHUP)

    (tmp_path / "password").write_text("old\n")
    fill(tmp_path / "s", mail())
    options = f"--spool s --tls none --user ann --password-file password --backend {loop}"
    with (
        next_hop(script, offers=["AUTH PLAIN"]) as hop,
        served(*command.split(), hop.to, *options.split(), cwd=tmp_path) as server,
    ):
        server.wait_for("the next hop is unreachable")
        change("new\n")
        wait_until(lambda: hop.received)
        change("")
        assert "no password" in server.wait_for("the old settings stay")["reason"]
        fill(tmp_path / "s", mail())
        wait_until(lambda: len(hop.received) == 2)


def test_sighup_rereads_the_authorities(tmp_path):
    trustme.CA().cert_pem.write_to_path(file := tmp_path / "ca.pem")
    fill(tmp_path / "s", mail())
    with (
        next_hop(offers=["STARTTLS"], tls=server_tls()) as hop,
        served("relay", "--spool", tmp_path / "s", "--to", hop.to, "--ca-file", file) as server,
    ):
        assert "certificate" in server.wait_for("the next hop is unreachable")["reason"]
        authority().cert_pem.write_to_path(file)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: hop.received)
