"""Who may relay, and what becomes of mail as real programs write it."""

import email.utils
import mailbox
import smtplib

import anyio
import pytest
from support.processes import served
from support.smtp import STAMPS, drain, entries, mail, next_hop, talking, text_of
from support.sockets import client_tls, server_tls

import pipeflow as pf
from pipeflow.servers import smtp
from pipeflow.servers.smtp._protocol.trust import TrustedClients
from pipeflow.servers.smtp._rewriting import completed

PEERS = ["127.0.0.1", "::1", "unix:/run/s", "172.17.0.2", "::ffff:172.17.0.2", "fe80::1%eth0"]


@pytest.mark.parametrize(
    ("given", "trusted"),
    [
        (None, PEERS[:3]),
        ("none", []),
        ([], []),
        ("172.16.0.0/12", PEERS[3:5]),
        (["::ffff:172.17.0.0/112"], PEERS[3:5]),
        (["loopback", "172.17.0.1/16"], PEERS[:2] + PEERS[3:5]),
        (["unix", "fe80::/10", "fc00::/7", "10.0.0.0/8", "192.0.2.1"], [PEERS[2], PEERS[5]]),
    ],
)
def test_what_is_named_is_trusted_and_nothing_else(given, trusted):
    clients = TrustedClients(given)
    assert [peer for peer in [*PEERS, "192.0.2.7"] if peer in clients] == trusted


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (["0.0.0.0/0"], "open relay"),
        (["::/0"], "open relay"),
        (["2000::/3"], "open relay"),
        (["::ffff:0:0/96"], "open relay"),
        (["0.0.0.0/1", "128.0.0.0/1"], "open relay"),
        ([f"{n}.0.0.0/8" for n in range(1, 224)], "open relay"),
        (["none", "10.0.0.0/8"], "together"),
        (["mail.example.org"], "not a network"),
        ([""], "not a network"),
    ],
)
async def test_the_whole_internet_cannot_be_trusted(given, complaint):
    with pytest.raises(ValueError, match=complaint):
        async with smtp.serve("hole", port=0, trust=given):
            pass


@pytest.mark.usefixtures("each_command_backend")
def test_trust_replaces_loopback_on_the_command_line():
    def reply(source):
        with smtplib.SMTP("127.0.0.1", server.port, "me.test", 30, (source, 0)) as client:
            client.ehlo()
            client.mail("a@x.test")
            return client.rcpt("b@y.test")[0]

    trust = ["--trust", "127.0.0.2", "--trust", "127.0.1.0/24"]
    with served("serve", "smtp", "--pipeline", "hole", *trust) as server:
        assert list(map(reply, ["127.0.0.1", "127.0.0.2", "127.0.1.9"])) == [550, 250, 250]


async def spooled(path, text, to="b@y.test", **options):
    flow = pf.map(lambda message: message.replace(user="ann")) | smtp.spool(path)
    async with (
        smtp.serve(flow, port=0, hostname="mx.test", domains="y.test", **options) as server,
        talking(server.port) as client,
    ):
        assert await client.send(text, to) == 250
    with smtp.Spool(path) as spool:
        message = spool.get(entries(path)[0].id)[1]
        return message.replace(body=message.body)


@pytest.mark.parametrize("size", [10, (1 << 20) - 200, 3 << 20])
async def test_trusted_mail_gets_what_it_lacks_when_it_is_spooled(tmp_path, size):
    text = b"\r\n" + b"xxxxxx\r\n" * (size // 8)
    message = await spooled(tmp_path, b"To: root\r\nSubject: cron\r\n" + text, "root")
    letter = message.parse()
    assert (message.recipients, letter["Message-ID"]) == (
        ("root@mx.test",),
        f"<{message.id}@mx.test>",
    )
    assert email.utils.parsedate_to_datetime(letter["Date"]).tzinfo
    assert text_of(message).startswith(b"To: root@mx.test\r\nSubject: cron\r\nDate: ")
    assert message.body.endswith(b">\r\n" + text)


@pytest.mark.parametrize(
    ("text", "trust"),
    [(b"To: root\r\n\r\nhi\r\n", "none"), (STAMPS.upper() + b"To: b@y.test\r\n\r\nhi\r\n", None)],
    ids=["a stranger's", "complete"],
)
async def test_other_mail_is_spooled_byte_for_byte(tmp_path, text, trust):
    assert text_of(await spooled(tmp_path, text, trust=trust)) == text


async def test_with_no_trusted_network_only_a_login_may_relay_and_its_mail_is_completed(tmp_path):
    def submit():
        with smtplib.SMTP("127.0.0.1", server.port, "me.test", 30) as client:
            client.starttls(context=client_tls())
            with pytest.raises(smtplib.SMTPRecipientsRefused):
                client.sendmail("a@x.test", "b@y.test", b"Subject: early\r\n\r\n")
            client.login("ann", "sesame")
            client.sendmail("a@x.test", "b@y.test", b"From: root\r\n\r\nhi\r\n")

    def admits(user, password):
        return (user, password) == ("ann", "sesame")

    options = {"hostname": "mx.test", "tls": server_tls(), "authenticate": admits}
    async with smtp.serve(smtp.spool(tmp_path), port=0, trust=["none"], **options) as server:
        await anyio.to_thread.run_sync(submit)
    [entry] = entries(tmp_path)
    with smtp.Spool(tmp_path) as spool:
        letter = spool.get(entry.id)[1].parse()
    assert (letter["From"], letter["Message-ID"]) == ("root@mx.test", f"<{entry.id}@mx.test>")
    assert email.utils.parsedate_to_datetime(letter["Date"]).tzinfo


def submitted(text, **envelope):
    message = mail(text, **envelope)
    message.submitted_to = "mx.test"
    return completed(message)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("root (Cron Daemon)", "root@mx.test (Cron Daemon)"),
        ('"Cron, root" <root>', '"Cron, root" <root@mx.test>'),
        ("root,\r\n ann", "root@mx.test,\r\n ann@mx.test"),
        ("root, Lee, Ann <ann@x.test>", "root@mx.test, Lee, Ann <ann@x.test>"),
        ("Lee, Ann <root>", "Lee, Ann <root@mx.test>"),
        ("Lee, Ann <ann>, bo@x.test", "Lee, Ann <ann@mx.test>, bo@x.test"),
        ("undisclosed-recipients:;", None),
        ("Ann Lee", None),
        ("root@x.test (root)", None),
        ("", None),
    ],
)
def test_a_bare_name_gets_the_hosts_domain(before, after):
    message = submitted(STAMPS + f"From: {before}\r\n\r\nTo: root".encode(), sender="root")
    assert message.sender == "root@mx.test"
    assert message.body == STAMPS + f"From: {after or before}\r\n\r\nTo: root".encode()


@pytest.mark.parametrize(
    ("text", "subject", "content"),
    [
        (b"", None, ""),
        (b"no header at all\r\n", None, "no header at all\r\n"),
        (b"Subject: hi", "hi", ""),
        (b"Subject: hi\nno blank line\n", "hi", "no blank line\n"),
        (b"Subject: hi\r\r\n\r\r\nDate: in the text\r\r\n", "hi", "Date: in the text\r\n"),
    ],
)
def test_the_added_fields_are_in_the_header_however_it_ends(text, subject, content):
    letter = submitted(text, sender="").parse()
    assert (letter["Subject"], letter.get_content()) == (subject, content)
    assert letter["Date"].datetime and letter["Message-ID"]


CLEAN = b"From: a@x.test\r\nSubject: two words\r\n" + STAMPS + b"\r\nfirst\r\n\r\nlast\r\n"
AS_WRITTEN = {
    "CR CR LF": CLEAN.replace(b"\n", b"\r\n"),
    "CR CR LF in the header": CLEAN.replace(b"\n", b"\r\n", 2),
    "LF": CLEAN.replace(b"\r", b"")[:-1] + b"\r\n",
    "CR": CLEAN.replace(b"\n", b"") + b"\n",
    "a stray CR": CLEAN.replace(b"two ", b"two\r"),
    "a byte order mark": b"\xef\xbb\xbf" + CLEAN,
}


@pytest.mark.parametrize("how", AS_WRITTEN)
async def test_mail_as_programs_write_it_reaches_the_next_hop_intact(tmp_path, how):
    await spooled(tmp_path, AS_WRITTEN[how])
    with next_hop() as hop:
        await drain(tmp_path, hop.to)
    assert [text_of(body) for body in hop.bodies] == [CLEAN]


async def test_doubled_crs_leave_the_subject_in_an_mbox_and_the_text_out_of_a_bounce(tmp_path):
    message = mail(AS_WRITTEN["CR CR LF"])
    await (pf.source([message]) | smtp.mbox(tmp_path / "box")).run()
    box = mailbox.mbox(tmp_path / "box")
    assert [letter["Subject"] for letter in box] == ["two words"]
    box.close()
    await (pf.source([message]) | smtp.spool(tmp_path / "spool")).run()
    with next_hop(lambda command: "b@y.test" in command and "550 no") as hop:
        await drain(tmp_path / "spool", hop.to)
    (report,) = hop.bodies
    assert (b"\r\nSubject: two words\r\nDate" in report, b"first" in report) == (True, False)
