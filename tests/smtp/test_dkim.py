"""Signatures, as dkimpy and OpenDKIM judge them."""

import hashlib
import re
import smtplib
import stat
import subprocess
import tracemalloc

import dkim as dkimpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import in_process
from support.processes import served, wait_until
from support.smtp import drain, fill, mail, next_hop, talking

import pipeflow as pf
from pipeflow.servers import smtp
from pipeflow.servers.smtp._dkim import BodyHash, Signer

HEAD = b"From: Ann <ann@x.test>\r\nTo: b@y.test\r\nSubject: hi\r\n"
LETTERS = {
    "plain": HEAD + b"\r\nhello\r\n",
    "no body": HEAD,
    "empty body": HEAD + b"\r\n\r\n \r\n",
    "blanks": HEAD + b"Cc:  a@y.test,\r\n\t b@y.test \r\n\r\n \ta  b\t \r\n.\r\n\r\n\r\n",
    "repeated fields": HEAD + b"To: c@y.test\r\nX-Other: 1\r\nTO: d@y.test\r\n\r\nhi\r\n",
    "loose line ends": HEAD.replace(b"\r", b"") + b"\na\rb\r\r\nno end",
    "no blank line": HEAD + b"straight on\r\n\r\nmore\r\n",
    "long lines": HEAD + b"Cc: " + b"someone@y.test, " * 200 + b"\r\n\r\n" + "é".encode() * 3000,
    "8-bit": HEAD + "Reply-To: Zoë <z@bücher.test>\r\n\r\ncafé\r\n".encode(),
    "subdomain": HEAD.replace(b"@x", b"@Mail.X") + b"\r\nhi\r\n",
    "large": HEAD + b"\r\n" + (b"word  \t" * 9 + b"\n") * 40_000 + b"\r\n" * 10,
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    make = smtp.SigningKey.create
    return [make("x.test", "r", folder / "r"), make("x.test", "e", folder / "e", ed25519=True)]


def verdicts(text, records):
    """dkimpy's, on each signature."""
    dns = {f"{name}.".encode(): record.encode() for name, record in records}
    count = len(re.findall(rb"(?m)^DKIM-Signature:", text))
    return [dkimpy.DKIM(text).verify(n, lambda name, timeout: dns[name]) for n in range(count)]


def opendkim(program, folder, text, record):
    (folder / "dns").write_text(" ".join(record) + "\n")
    (folder / "conf").write_text(f"Mode v\nTestPublicKeys {folder}/dns\n")
    (folder / "mail").write_bytes(text)
    command = [program("opendkim"), "-x", folder / "conf", "-t", folder / "mail"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    return done.stdout + done.stderr


async def relayed(spool, message, **options):
    fill(spool, message)
    with next_hop() as hop:
        await drain(spool, hop.to, **options)
    (text,) = hop.bodies
    return text


@pytest.mark.backends("asyncio")
@pytest.mark.parametrize(
    ("name", "kind"), [("plain", 1), *((name, n % 2) for n, name in enumerate(LETTERS))]
)
async def test_what_the_next_hop_gets_is_verified(tmp_path, program, keys, name, kind):
    key = keys[kind]
    text = await relayed(tmp_path / "s", mail(LETTERS[name]), before=smtp.dkim(key))
    assert verdicts(text, [key.record]) == [True]
    assert "succeeded" in opendkim(program, tmp_path, text, key.record)


@pytest.mark.parametrize(
    "change",
    [(b"hello", b"hullo"), (b"Subject: hi", b"Subject: ho"), (b"From:", b"Subject: won\r\nFrom:")],
)
def test_a_changed_message_is_not_verified(tmp_path, program, keys, change):
    text = Signer(keys[:1]).sign(mail(LETTERS["plain"])).body.replace(*change)
    assert "failed" in opendkim(program, tmp_path, text, keys[0].record)


async def test_every_key_for_the_nearest_domain_signs(tmp_path, keys):
    other = smtp.SigningKey.create("test", "far", tmp_path / "far", ed25519=True)
    (signed,) = await (pf.source([mail(LETTERS["plain"])]) | smtp.dkim(other, *keys)).collect()
    assert verdicts(signed.body, [key.record for key in keys]) == [True, True]


@pytest.mark.parametrize(
    "author",
    [b"", b"From: a@notx.test\r\n", b'From: "a@x.test" <a@z.test>\r\n', b"From: a@x.test\r\n" * 2],
)
def test_mail_from_others_passes_unsigned(keys, author):
    message = mail(author + b"Subject: hi\r\n\r\nFrom: a@x.test\r\n")
    assert Signer(keys).sign(message) is message


@pytest.mark.parametrize(("trust", "signatures"), [("none", []), ("loopback", [True])])
async def test_a_stranger_cannot_have_mail_signed_in_our_name(tmp_path, keys, trust, signatures):
    serving = smtp.serve(smtp.spool(tmp_path), port=0, domains="y.test", trust=[trust])
    async with serving as server, talking(server.port) as client:
        assert await client.send(LETTERS["plain"]) == 250
    with next_hop() as hop:
        await drain(tmp_path, hop.to, before=smtp.dkim(keys[0]))
    assert verdicts(hop.bodies[0], [keys[0].record]) == signatures


@pytest.mark.parametrize("where", ["before the spool", "before the next hop"])
@pytest.mark.parametrize("signer", ["ours", "the user's"])
async def test_nothing_changes_a_message_once_it_is_signed(tmp_path, where, signer):
    def sign(message):
        pem = (tmp_path / "key").read_bytes()
        field = dkimpy.sign(message.body, b"s", b"x.test", pem, canonicalize=(b"simple", b"simple"))
        return message.replace(body=field + message.body)

    key = smtp.SigningKey.create("x.test", "s", tmp_path / "key")
    stage = f"dkim x.test:s:{tmp_path}/key" if signer == "ours" else pf.map(sign)
    early, late = (stage, None) if where == "before the spool" else (None, stage)
    sink = smtp.spool(tmp_path / "s") if early is None else early | smtp.spool(tmp_path / "s")
    letter = "From: root\r\nTo: a@bücher.test\r\n\r\nbare\nend".encode() + b"x" * 1500 + b"\r\n"
    async with (
        smtp.serve(sink, port=0, hostname="x.test") as server,
        talking(server.port) as client,
    ):
        envelope = "MAIL FROM:<root> SMTPUTF8\r\nRCPT TO:<a@bücher.test>\r\nDATA\r\n"
        assert await client.say(envelope.encode(), 3) == [250, 250, 354]
        assert await client.say(letter + b".\r\n") == [250]
    with next_hop() as hop:
        await drain(tmp_path / "s", hop.to, before=late)
    assert b"From: root@x.test\r\nTo: a@xn--bcher-kva.test\r\n" in hop.bodies[0]
    assert verdicts(hop.bodies[0], [key.record]) == [True]


def test_a_large_message_is_signed_without_being_held_in_memory(tmp_path, keys):
    (message,) = fill(tmp_path, mail(HEAD + b"\r\n" + (b"x" * 76 + b"\r\n") * 400_000))
    with smtp.Spool(tmp_path) as spool:
        tracemalloc.start()
        try:
            signed = Signer(keys).sign(spool.get(message.id)[1])
            size = sum(map(len, signed.blocks()))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert size == signed.size > message.size > 2 * peak


@given(
    st.lists(st.sampled_from([b" ", b"\t", b"a", b"\r\n", b"\r\n"]), max_size=20).map(b"".join),
    st.integers(1, 9),
)
def test_the_body_hash_is_that_of_the_line_by_line_rule(text, size):
    lines = [re.sub(rb"[ \t]+", b" ", line).rstrip(b" ") for line in text.split(b"\r\n")]
    while lines and not lines[-1]:
        lines.pop()
    body, text = BodyHash(), text + b"\r\n"
    for start in range(0, len(text), size):
        body.feed(text[start : start + size])
    assert body.digest() == hashlib.sha256(b"".join(line + b"\r\n" for line in lines)).digest()


@pytest.mark.parametrize("options", [[], ["--ed25519"]])
def test_the_command_makes_a_key_whose_record_verifies_the_servers_mail(tmp_path, options):
    name = f"x.test:mail:{tmp_path}/key"
    line = in_process("dkim", name, *options).stdout
    assert in_process("dkim", name).stdout == line
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    assert line.startswith("mail._domainkey.x.test. IN TXT ")
    assert max(map(len, pieces := re.findall('"(.*?)"', line))) <= 255
    with (
        next_hop() as hop,
        served(
            "serve", "smtp", "--spool", tmp_path / "s", "--relay", hop.to, "--dkim", name
        ) as server,
        smtplib.SMTP("127.0.0.1", server.port, "me.test") as client,
    ):
        client.sendmail("a@x.test", "b@y.test", LETTERS["plain"])
        wait_until(lambda: hop.received)
    assert verdicts(hop.bodies[0], [("mail._domainkey.x.test", "".join(pieces))]) == [True]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("x.test:key", "DOMAIN:SELECTOR:KEYFILE"),
        ("x.test:a;b:key", "not a selector"),
        ("x test:s:key", "not a domain"),
        ("x.test:s:/nowhere/key", "cannot read"),
        (f"x.test:s:{__file__}", "not a private key"),
    ],
)
def test_a_bad_key_is_refused_at_once(name, complaint):
    with pytest.raises(ValueError, match=complaint):
        smtp.dkim(name)
