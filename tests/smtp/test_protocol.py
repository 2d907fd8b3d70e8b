"""The server's state machine, without a socket."""

import base64
import email.utils
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.smtp import text_of

from pipeflow.servers.smtp import Message, Reject
from pipeflow.servers.smtp._protocol.draft import Draft
from pipeflow.servers.smtp._protocol.events import Login, Signal
from pipeflow.servers.smtp._protocol.policy import Policy
from pipeflow.servers.smtp._protocol.server import ServerProtocol, bad_login

STRANGER = "192.0.2.7"
ENVELOPE = b"MAIL FROM:<a@x.test>\r\nRCPT TO:<b@y.test>\r\n"


class Client:
    """Drives a session as the server would, accepting every message."""

    def __init__(self, peer="127.0.0.1", *, secure=False, hello=True, **policy):
        self.session = ServerProtocol(Policy("mx.test", **policy), peer, secure=secure)
        self.messages, self.closed = [], False
        self.say(b"EHLO client.test\r\n" if hello else b"")

    def say(self, *packets):
        session, self.output = self.session, b""
        for packet in packets:
            session.receive(packet)
            while session.event not in (None, Signal.CLOSE):
                self._answer(session.event)
            self.closed = session.event is Signal.CLOSE
            self.output += session.take_output()
        return [int(line[:3]) for line in self.output.splitlines() if line[3:4] == b" "]

    def _answer(self, event):
        refusal = None
        if isinstance(event, Message):
            self.messages.append(event)
        elif isinstance(event, Draft):
            try:
                event.spill(None)()
            except Reject as error:
                refusal = error
        elif isinstance(event, Login) and event != ("ann", "sésame"):
            refusal = bad_login()
        self.session.resolve(refusal)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def b64(text):
    return base64.b64encode(text.encode())


def test_pipelined_commands_are_answered_in_order():
    assert Client().say(ENVELOPE + b"RCPT TO:<>\r\nDATA\r\n") == [250, 250, 501, 354]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 1000])
def test_one_dot_is_removed_and_only_crlf_dot_crlf_ends_the_text(size):
    client = Client()
    wire = b"..first\r\n..x\r\na\n.\nb\n.\r\nc\r\n.\nd\r.\re\r\n..\r\n.\r\nNOOP\r\n"
    assert client.say(*pieces(ENVELOPE + b"DATA\r\n" + wire, size)) == [250, 250, 354, 250, 250]
    assert text_of(client.messages[0]) == b".first\r\n.x\r\na\n.\nb\n.\r\nc\r\n\nd\r.\re\r\n.\r\n"


def test_a_message_may_be_empty():
    client = Client()
    assert client.say(ENVELOPE + b"DATA\r\n.\r\n")[-1] == 250
    assert text_of(client.messages[0]) == b""


def test_oversize_text_earns_one_552_and_the_next_message_starts_clean():
    client = Client(max_size=100)
    client.say(ENVELOPE + b"DATA\r\n")
    assert client.say(*[b"x" * 60 + b"\r\n"] * 5) == []
    assert client.say(b".\r\n") == [552]
    client.say(b"MAIL FROM:<c@x.test>\r\nRCPT TO:<d@y.test>\r\nDATA\r\n" + b"y" * 98 + b"\r\n.\r\n")
    assert [(m.sender, m.recipients) for m in client.messages] == [("c@x.test", ("d@y.test",))]


@pytest.mark.parametrize(
    ("command", "sender"),
    [
        ("MAIL FROM:<>", ""),
        ("mail from: <a=b@c.test> BODY=8BITMIME SIZE=9", "a=b@c.test"),
        ('MAIL FROM:<"a >\\"b"@c.test> AUTH=<>', '"a >\\"b"@c.test'),
        ("MAIL FROM:<@one.test,@two.test:a@c.test>", "a@c.test"),
        ("MAIL FROM:<a@[IPv6:2001:db8::1]>  ", "a@[IPv6:2001:db8::1]"),
        ("MAIL FROM:a@c.test", "a@c.test"),
        ("MAIL FROM:<root>", "root"),
        ("MAIL FROM:<jürgen@bücher.test> SMTPUTF8", "jürgen@bücher.test"),
    ],
)
def test_senders_are_accepted_as_clients_write_them(command, sender):
    client = Client()
    assert client.say(command.encode() + b"\r\nRCPT TO:<b@y.test>\r\nDATA\r\n.\r\n")[0] == 250
    assert client.messages[0].sender == sender


@pytest.mark.parametrize(
    ("commands", "code"),
    [
        (b"MAIL", 501),
        (b"MAIL FROM:", 501),
        (b"MAIL FROM:<a b@c.test>", 501),
        (b"MAIL FROM:<a@c.test", 501),
        (b"MAIL FROM:<a\r@c.test>", 501),
        (b"MAIL FROM:<\xff@c.test> SMTPUTF8", 501),
        (b"MAIL FROM:<" + b"a" * 400 + b"@c.test>", 501),
        ("MAIL FROM:<é@c.test>".encode(), 553),
        (b"MAIL FROM:<> SIZE=big", 501),
        (b"MAIL FROM:<> SIZE=1 SIZE=1", 501),
        (b"MAIL FROM:<> SIZE=99999999999", 552),
        (b"MAIL FROM:<> BODY=BINARYMIME", 555),
        (b"MAIL FROM:<> RET=FULL", 555),
        (b"MAIL FROM:<>\r\nMAIL FROM:<>", 503),
        (b"MAIL FROM:<>\r\nRCPT TO:<b@y.test> NOTIFY=NEVER", 555),
        (b"MAIL FROM:<>\r\nDATA", 554),
        (b"RCPT TO:<b@y.test>", 503),
        (b"DATA", 503),
        (ENVELOPE + b"DATA now", 501),
        (ENVELOPE + b"RSET\r\nDATA", 503),
        (ENVELOPE + b"EHLO again.test\r\nDATA", 503),
        (b"EHLO", 501),
        (b"", 500),
        (b"WHAT", 500),
        (b"NOOP\nMAIL FROM:<>\nDATA", 503),
        (b"MAIL FROM:<a@under_score.test>", 501),
        (b"EXPN staff", 502),
        (b"STARTTLS", 502),
        (b"AUTH PLAIN", 502),
        (b"VRFY ann", 252),
        (b"NOOP anything", 250),
        (b"NOOP " + b"x" * 100_000, 500),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_a_mistake_earns_its_reply_and_the_session_goes_on(commands, code):
    client = Client()
    replies = client.say(*pieces(commands + b"\r\n", 5000))
    assert (replies[-1], len(replies)) == (code, commands.count(b"\n") + 1)
    assert client.say(b"RSET\r\n" + ENVELOPE + b"DATA\r\n.\r\n") == [250, 250, 250, 354, 250]


def test_postmaster_is_accepted_without_asking_the_hook():
    session = ServerProtocol(Policy(domains=["y.test"], check_recipients=True), STRANGER)
    session.receive(b"HELO c\r\nMAIL FROM:<>\r\nRCPT TO:<PostMaster@y.test>\r\n")
    assert session.take_output().endswith(b"Recipient OK\r\n")
    session.receive(b"RCPT TO:<b@y.test>\r\n")
    assert session.event == "b@y.test"


def test_mail_needs_a_greeting_first():
    assert Client(hello=False).say(b"NOOP\r\nMAIL FROM:<>\r\n") == [250, 503]


def test_recipients_past_the_limit_get_452_and_the_earlier_ones_are_kept():
    client = Client(max_recipients=2)
    more = b"RCPT TO:<c@y.test>\r\nRCPT TO:<d@y.test>\r\nDATA\r\n.\r\n"
    assert client.say(ENVELOPE + more) == [250, 250, 250, 452, 354, 250]
    assert client.messages[0].recipients == ("b@y.test", "c@y.test")


@pytest.mark.parametrize(
    ("peer", "address", "code"),
    [
        ("127.0.0.1", "b@elsewhere.test", 250),
        ("::1", "b@elsewhere.test", 250),
        ("::ffff:127.0.0.1", "b@elsewhere.test", 250),
        ("::ffff:192.0.2.7", "b@elsewhere.test", 550),
        (STRANGER, "b@OURS.test", 250),
        (STRANGER, "b@xn--bcher-kva.test", 250),
        (STRANGER, "PostMaster", 250),
        (STRANGER, "root", 550),
        (STRANGER, "b@elsewhere.test", 550),
        (STRANGER, "b@sub.ours.test", 550),
        (STRANGER, "b%elsewhere.test@ours.test", 550),
        (STRANGER, "elsewhere.test!b@ours.test", 550),
        (STRANGER, '"b@elsewhere.test"@ours.test', 550),
        (STRANGER, "@ours.test:b@elsewhere.test", 550),
    ],
)
def test_strangers_may_send_only_to_our_domains(peer, address, code):
    client = Client(peer, domains=["Ours.test", "bücher.test"])
    assert client.say(f"MAIL FROM:<a@ours.test>\r\nRCPT TO:<{address}>\r\n".encode())[1] == code


@pytest.mark.parametrize("given", ["Straße.test", "xn--strae-oqa.test."])
def test_a_domain_is_ours_in_both_its_spellings_and_no_other(given):
    policy = Policy(domains=[given])
    spellings = ["straße.test", "xn--strae-oqa.test", "strasse.test"]
    assert [policy.is_local(f"b@{domain}") for domain in spellings] == [True, True, False]


@pytest.mark.parametrize("given", ["", "a..test", "@a.test", "ü.test,ö.test", "xn--9.test"])
def test_what_is_not_a_domain_is_refused(given):
    with pytest.raises(ValueError, match="not a domain"):
        Policy(domains=[given])


@pytest.mark.parametrize(
    "login",
    [
        b"AUTH PLAIN " + b64("\0ann\0sésame"),
        b"auth plain\r\n" + b64("ann\0ann\0sésame"),
        b"AUTH LOGIN\r\n" + b64("ann") + b"\r\n" + b64("sésame"),
        b"AUTH LOGIN " + b64("ann") + b"\r\n" + b64("sésame"),
    ],
)
def test_a_client_that_has_logged_in_may_send_anywhere(login):
    client = Client(STRANGER, secure=True, auth=True)
    assert client.say(login + b"\r\n")[-1] == 235
    assert client.say(ENVELOPE + b"DATA\r\n.\r\n") == [250, 250, 354, 250]
    assert client.messages[0].user == "ann"
    assert b"with ESMTPSA id" in client.messages[0].body


@pytest.mark.parametrize(
    ("login", "code"),
    [
        (b"AUTH PLAIN " + b64("\0ann\0wrong"), 535),
        (b"AUTH PLAIN " + b64("root\0ann\0sésame"), 535),
        (b"AUTH PLAIN =", 535),
        (b"AUTH PLAIN !!", 501),
        (b"AUTH LOGIN\r\n*", 501),
        (b"AUTH CRAM-MD5", 504),
    ],
)
def test_a_failed_login_grants_nothing(login, code):
    client = Client(STRANGER, secure=True, auth=True)
    assert client.say(login + b"\r\n" + ENVELOPE)[-3:] == [code, 250, 550]


def test_auth_is_neither_offered_nor_accepted_in_the_clear():
    client = Client(starttls=True, auth=True)
    assert b"AUTH" not in client.output
    assert client.say(b"AUTH PLAIN " + b64("\0ann\0sésame") + b"\r\n") == [538]


def test_starttls_forgets_all_that_was_said_in_the_clear():
    client = Client(starttls=True, auth=True)
    assert client.say(ENVELOPE + b"STARTTLS\r\nEHLO injected\r\n") == [250, 250, 220]
    assert client.say(b"DATA\r\nMAIL FROM:<>\r\nEHLO c.test\r\n") == [503, 503, 250]
    assert b"AUTH PLAIN LOGIN" in client.output
    assert b"STARTTLS" not in client.output


@pytest.mark.parametrize(
    ("line", "allowed"),
    [(b"WHAT", 1999), (b"NOOP", 1999), (b"AUTH PLAIN =", 3), (b"POST / HTTP/1.1", 0)],
)
def test_a_client_that_gets_nowhere_is_sent_away(line, allowed):
    client = Client(secure=True, auth=True)
    replies = client.say((line + b"\r\n") * 3000)
    assert (len(replies), replies[-1], client.closed) == (allowed + 1, 421, True)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_chunks_are_joined_untouched(size):
    client = Client()
    wire = ENVELOPE + b"BDAT 6\r\na\r\n.\r\nBDAT 3\r\n\0\xff\nBDAT 0 last\r\nNOOP\r\n"
    assert client.say(*pieces(wire, size)) == [250] * 6
    assert text_of(client.messages[0]) == b"a\r\n.\r\n\0\xff\n"


def test_a_refused_chunk_is_never_read_as_commands():
    client = Client(max_size=8)
    chunk = b"BDAT 6\r\nQUIT\r\n"
    assert client.say(chunk + ENVELOPE + chunk * 3) == [503, 250, 250, 250, 552, 503]
    assert client.say(ENVELOPE + chunk + b"DATA\r\nRCPT TO:<c@y.test>\r\n")[-2:] == [503, 503]
    assert client.say(b"BDAT six\r\nNOOP\r\n") == [501, 421]
    assert client.messages == []


@pytest.mark.parametrize("verb", ["DATA", "BDAT"])
def test_a_large_message_arrives_whole(verb):
    client, text = Client(), b"x" * 2_500_000 + b"\r\nend\r\n"
    wire = (
        b"DATA\r\n%b.\r\n" % text if verb == "DATA" else b"BDAT %d LAST\r\n%b" % (len(text), text)
    )
    assert client.say(ENVELOPE, *pieces(wire, 65536))[-1] == 250
    assert client.messages[0].large
    assert text_of(client.messages[0]) == text


def test_the_received_header_names_the_route_and_hides_blind_copies():
    client = Client("2001:db8::1", domains=["y.test"])
    client.say(b"EHLO a(b;\rc\r\n" + ENVELOPE + b"DATA\r\n.\r\n")
    client.say(ENVELOPE + b"RCPT TO:<secret@y.test>\r\nDATA\r\n.\r\n")
    one, two = (" ".join(message.parse()["Received"].split()) for message in client.messages)
    route, date = one.split("; ")
    assert route == (
        "from a-b--c ([IPv6:2001:db8::1]) by mx.test (pipeflow) with ESMTP "
        f"id {client.messages[0].id} for <b@y.test>"
    )
    assert email.utils.parsedate_to_datetime(date).tzinfo is not None
    assert "y.test" not in two


def test_a_message_that_has_made_a_hundred_hops_is_refused():
    def send(headers, text):
        hop = b"RECEIVED: by somewhere\r\n"
        return Client().say(
            ENVELOPE + b"DATA\r\n" + hop * headers + b"\r\n" + hop * text + b".\r\n"
        )

    assert send(100, 0)[-1] == 554
    assert send(99, 200)[-1] == 250


FRAGMENTS = [
    *(ENVELOPE, ENVELOPE + b"DATA\r\n", b"EHLO a", b"HELO", b"MAIL FROM:", b"RCPT TO:", b"DATA"),
    *(b"BDAT 3", b"BDAT 0", b" LAST", b"RSET", b"AUTH PLAIN", b"AUTH LOGIN", b"YW5u", b"QUIT"),
    *(b" SIZE=", b" SMTPUTF8", b"9", b"<", b">", b"@", b"a", b'"', b"\\", b":", b",", b"[", b"]"),
    *(b"\r\n", b"\r\n", b"\r\n", b"\r\n.\r\n", b"\r", b"\n", b".", b" ", "é".encode()),
]
NOISE = st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=3), max_size=50).map(b"".join)
REPLY = re.compile(rb"(?:[2-5][0-9][0-9][ -][ -~]{0,506}\r\n)*")


@given(NOISE, st.integers(1, 9))
@settings(max_examples=settings().max_examples * 2)
def test_any_input_earns_well_formed_replies_however_it_is_split(noise, size):
    def run(packets):
        client = Client(secure=True, auth=True, max_size=40)
        replies = client.say(*packets)
        assert REPLY.fullmatch(client.output)
        return replies, [(m.sender, m.recipients, text_of(m)) for m in client.messages]

    assert run([noise]) == run(pieces(noise, size))


ADDRESS_PARTS = [*(bytes([byte]) for byte in b'ab@."\\ <>[]:,%\r\t\0\x7f\xc3'), "é".encode()]


@given(st.lists(st.sampled_from(ADDRESS_PARTS), max_size=9).map(b"".join), st.binary(max_size=2))
@settings(max_examples=settings().max_examples * 2)
def test_an_address_that_is_accepted_can_be_passed_on_unchanged(address, more):
    def accepted(path):
        client = Client()
        client.say(b"MAIL FROM:<> SMTPUTF8\r\nRCPT TO:<%b>\r\nDATA\r\n.\r\n" % path)
        return [to for message in client.messages for to in message.recipients]

    for path in (address, b'"%b"@a' % address, b"a@[%b]" % address, address + more + b"@a"):
        for to in accepted(path):
            assert accepted(to.encode()) == [to]
            assert Message(to, to, b"").recipients == (to,)
