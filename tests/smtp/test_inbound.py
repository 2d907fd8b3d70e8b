"""Whom the receiver knows: recipients, aliases and logins."""

import smtplib
from contextlib import ExitStack

import pytest
from support.commands import in_process
from support.processes import served
from support.smtp import entries, mail, refusal_of, reserved_port, talking
from support.sockets import certificate, client_tls

from pipeflow.servers import smtp
from pipeflow.servers.smtp._receiver.passwords import Accounts, hash_password


async def test_the_recipient_hook_sees_who_asks():
    seen = []
    async with (
        smtp.serve("hole", port=0, recipient=seen.append) as server,
        talking(server.port) as client,
    ):
        assert await client.send() == 250
    (to,) = seen
    assert (to, to.peer, to.helo, to.sender) == ("b@y.test", "127.0.0.1", "client.test", "a@x.test")
    assert (to.user, to.trusted) == (None, True)


ALIASES = """\ufeff# Who gets what
postmaster: root
Root: ann@y.test,  # she is on call
    staff
staff: bo@y.test, \\ann@y.test
cy: cy, archive@y.test
sales@shop.test: bo@y.test
ping: pong
pong: ping
"""


@pytest.mark.parametrize(
    ("to", "expanded"),
    [
        ("postmaster", ["ann@y.test", "bo@y.test"]),
        ("ROOT@me.test", ["ann@y.test", "bo@y.test"]),
        ("root@localhost", ["ann@y.test", "bo@y.test"]),
        ("root@elsewhere.test", ["root@elsewhere.test"]),
        ("cy", ["cy@me.test", "archive@y.test"]),
        ("sales@shop.test", ["bo@y.test"]),
        ("ping", ["ping@me.test"]),
    ],
)
def test_aliases(tmp_path, to, expanded):
    (tmp_path / "aliases").write_bytes(ALIASES.replace("\n", "\r\n").encode())
    aliases = smtp.Aliases(tmp_path / "aliases", ["me.test"])
    assert list(aliases.expand(mail(to=to)).recipients) == expanded


@pytest.mark.parametrize(
    ("option", "text", "complaint"),
    [
        ("--aliases", "root ann", "a colon"),
        ("--aliases", 'root: "|/bin/cat"', "cannot run a command"),
        ("--aliases", "root: Ann <a@y.test>", "not a bare address"),
        ("--recipients", "ann", "neither name@domain"),
        ("--auth-file", "ann:$6$salt$abcdef", "cannot check"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(tmp_path, option, text, complaint):
    (tmp_path / "file").write_text(f"# First\n\n{text}\n")
    status, said = refusal_of("serve", "smtp", "--port", 0, option, tmp_path / "file")
    assert status == 2
    assert "line 3 of" in said and complaint in said


async def test_only_the_right_password_is_admitted(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeflow.servers.smtp._receiver.passwords._COST", (4, 8, 1))
    hashed = hash_password("sésame")
    # The second is the test vector of RFC 7914 §12.
    other = "$scrypt$ln=10,r=8,p=16$TmFDbA$/bq+HJ00cgB4VucZDQHp/nxq18vII3gw53N2Y0s3MWI"
    (tmp_path / "users").write_text(f"ann:{hashed}\nrfc:{other}\nbo:in the clear\n")
    admits = Accounts(tmp_path / "users").authenticate
    right = [("ann", "sésame"), ("ann", "sésame"), ("rfc", "password"), ("bo", "in the clear")]
    wrong = [("ann", hashed), ("ann", ""), ("nobody", "sésame"), ("bo", "sésame"), ("", "")]
    assert [await admits(*login) for login in right + wrong] == [True] * 4 + [False] * 5


def test_one_server_takes_mail_for_its_own_people_and_from_them_on_three_ports(tmp_path):
    certificate().private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "users").write_text(in_process("password", "ann", input="sesame\n").stdout)
    (tmp_path / "known").write_text("Ann@y.test OK\n@any.test\n")
    (tmp_path / "aliases").write_text("sales: ann@y.test\n")
    options = "--spool s --ssl-certfile pem --auth-file users --recipients known --aliases aliases"
    options += " --domain y.test --domain any.test --trust none"
    with ExitStack() as stack:
        smtp_, smtps, submission = (stack.enter_context(reserved_port()) for _ in range(3))
        listen = [f"--listen=127.0.0.1:{port}" for port in (smtp_, f"{smtps},tls", submission)]
        stack.enter_context(served("serve", "smtp", *listen, *options.split(), cwd=tmp_path))
        with smtplib.SMTP("127.0.0.1", smtp_, "me.test") as client:
            to = ["ann@y.test", "bo@y.test", "bo@any.test", "sales@y.test", "bo@z.test"]
            assert list(client.sendmail("a@x.test", to, b"hi\r\n")) == ["bo@y.test", "bo@z.test"]
        with smtplib.SMTP_SSL("127.0.0.1", smtps, "me.test", context=client_tls()) as client:
            client.login("ann", "sesame")
            client.sendmail("ann@y.test", "bo@z.test", b"hi\r\n")
        with smtplib.SMTP("127.0.0.1", submission, "me.test") as client:
            client.starttls(context=client_tls())
            client.login("ann", "sesame")
            client.sendmail("ann@y.test", "cy@z.test", b"hi\r\n")
    assert [list(entry.recipients) for entry in entries(tmp_path / "s")] == [
        *(["ann@y.test", "bo@any.test"], ["bo@z.test"], ["cy@z.test"])
    ]
    assert b"sesame" not in (tmp_path / "users").read_bytes()
