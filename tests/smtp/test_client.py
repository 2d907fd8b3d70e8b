"""The client's conversations, the framing of text, and the message record, without a socket."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.smtp import mail

from pipeflow.servers.smtp import Message
from pipeflow.servers.smtp._errors import Reject
from pipeflow.servers.smtp._lines import LineWriter, as_lines
from pipeflow.servers.smtp._protocol import client
from pipeflow.servers.smtp._protocol.client import Delivery, ProtocolError, Reply, ReplyReader
from pipeflow.servers.smtp._protocol.framing import DataReader, DataWriter

PIPELINING = {"PIPELINING": ""}
THREE = ["a@y.test", "b@y.test", "c@y.test"]


def talk(conversation, *replies):
    """What the client sends, given these replies, all of which it must read."""
    replies = [Reply(int(str(r)[:3]), str(r)[4:].encode()) for r in replies]
    sent, answer = [], None
    try:
        while True:
            data, count = conversation.send(answer)
            sent.append(data)
            answer, replies = replies[:count], replies[count:]
            assert len(answer) == count, f"no reply for {data}"
    except StopIteration:
        assert replies == []
        return sent


def deliver(message, extensions, *replies, whole=False):
    delivery = Delivery(message, message.body, whole=whole)
    sent = talk(delivery.converse(extensions), *replies)
    return sent, [delivery.outcomes[to].state for to in message.recipients]


def test_with_pipelining_a_message_takes_two_round_trips():
    sent, states = deliver(mail(to=THREE), PIPELINING, 250, 250, 450, 550, 354, 250)
    assert [data.count(b"\r\n") for data in sent] == [5, 0]
    assert states == ["delivered", "deferred", "failed"]


def test_without_pipelining_each_command_waits_for_its_reply():
    sent, states = deliver(mail(to=THREE), {}, 250, 251, 450, 550, 354, 250)
    assert [data[:4] for data in sent] == [b"MAIL", b"RCPT", b"RCPT", b"RCPT", b"DATA", b"<tex"]
    assert states == ["delivered", "deferred", "failed"]


@pytest.mark.parametrize(
    ("extensions", "replies", "last", "state"),
    [
        (PIPELINING, [250, 550, 554, 250], b"RSET\r\n", "failed"),
        (PIPELINING, [451, 503, 503, 250], b"RSET\r\n", "deferred"),
        (PIPELINING, [250, 250, 451, 250], b"RSET\r\n", "deferred"),
        (PIPELINING, [250, 450, 354, 554], b".\r\n", "deferred"),
        (PIPELINING, [250, 250, 354, 552], client.TEXT, "failed"),
        ({}, [550, 250], b"RSET\r\n", "failed"),
        ({}, [250, "552 too many", 250], b"RSET\r\n", "deferred"),
        ({}, [250, "552 5.2.2 mailbox full", 250], b"RSET\r\n", "failed"),
    ],
)
def test_a_refused_message_leaves_the_connection_ready(extensions, replies, last, state):
    sent, states = deliver(mail(), extensions, *replies)
    assert (sent[-1], states) == (last, [state])


def test_recipients_past_the_next_hops_limit_go_in_another_transaction():
    replies = [250, 250, 250, "452 4.5.3 Too many", 354, 250, 250, 250, 354, 250]
    sent, states = deliver(mail(to=THREE), PIPELINING, *replies)
    assert re.findall(rb"TO:<(.)", sent[2]) == [b"c"]
    assert states == ["delivered"] * 3


def test_a_whole_delivery_sends_no_text_if_anyone_is_refused():
    sent, states = deliver(mail(to=THREE), PIPELINING, 250, 250, 450, 250, 250, whole=True)
    assert b"DATA" not in b"".join(sent)
    assert states == ["deferred"] * 3


def test_a_demand_for_a_login_is_no_reason_to_bounce():
    assert deliver(mail(), PIPELINING, "530 5.7.0 Log in", 503, 503, 250)[1] == ["deferred"]


@pytest.mark.parametrize(
    ("message", "extension", "parameter"),
    [
        (mail("é".encode(), eight_bit=True), "8BITMIME", b" BODY=8BITMIME\r\n"),
        (mail(to="é@y.test"), "SMTPUTF8", b" SMTPUTF8\r\n"),
        (mail("Subject: é\r\n\r\n".encode(), utf8=True), "SMTPUTF8", b" SMTPUTF8\r\n"),
    ],
)
def test_mail_that_needs_an_extension_goes_only_where_it_is_offered(message, extension, parameter):
    assert deliver(message, {}) == ([], ["failed"])
    sent, _ = deliver(message, {extension: ""}, 250, 250, 354, 250)
    assert sent[0].endswith(parameter)


def test_plain_mail_goes_anywhere_whatever_its_sender_declared():
    assert deliver(mail(eight_bit=True, utf8=True), {}, 250, 250, 354, 250)[1] == ["delivered"]


def test_a_looping_message_is_not_sent():
    assert deliver(mail(b"Received: by us\r\n" * 101), {}) == ([], ["failed"])


def test_an_old_server_is_greeted_with_helo():
    assert talk(client.hello("me"), 502, 250) == [b"EHLO me\r\n", b"HELO me\r\n"]


def test_a_login_uses_what_is_offered():
    assert talk(client.log_in({"AUTH": "LOGIN"}, "a", "b"), 334, 334, 235)[1:] == [
        b"YQ==\r\n",
        b"Yg==\r\n",
    ]
    long = talk(client.log_in({"AUTH": "LOGIN PLAIN"}, "a", "b" * 900), 334, 235)
    assert long[0] == b"AUTH PLAIN\r\n"


def read_replies(packets):
    reader = ReplyReader()
    try:
        for packet in packets:
            reader.feed(packet)
    except ProtocolError:
        return [*reader.replies, "error"]
    return reader.replies


def cut(data, points):
    points = sorted(point % (len(data) + 1) for point in points)
    return [data[a:b] for a, b in zip([0, *points], [*points, len(data)], strict=True)]


CUTS = st.lists(st.integers(0, 200), max_size=8)
LINES = st.lists(st.binary(max_size=9).map(lambda b: re.sub(rb"[\r\n]", b"", b)), min_size=1)


@given(st.lists(st.tuples(st.integers(200, 599), LINES), max_size=4), CUTS)
def test_replies_are_read_back_however_they_are_split(replies, points):
    wire = b"".join(
        b"%d%b%b\r\n" % (code, b"-" if n < len(lines) else b" ", line)
        for code, lines in replies
        for n, line in enumerate(lines, 1)
    )
    assert read_replies(cut(wire, points)) == [(c, b"\n".join(lines)) for c, lines in replies]


REPLY_PARTS = [b"250", b"354", b"550", b"2", b"-", b" ", b"\r\n", b"\r\n", b"\n", b"\r", b"5.1.1"]


@given(st.lists(st.sampled_from(REPLY_PARTS) | st.binary(max_size=2)).map(b"".join), CUTS)
def test_noise_is_replies_or_a_protocol_error(noise, points):
    replies = read_replies([noise])
    assert replies == read_replies(cut(noise, points))
    for reply in replies:
        assert reply == "error" or re.fullmatch(r"[2-5][0-9][0-9][ -~]*", str(reply))


@pytest.mark.parametrize("packet", [b"250-" + b"x" * 900 + b"\r\n", b"250-\n", b"250 " * 100])
def test_an_endless_reply_is_cut_off(packet):
    assert read_replies([packet * 50] * 400) == ["error"]


@given(st.data(), st.booleans(), st.booleans())
def test_whatever_the_replies_only_a_250_to_the_text_means_delivered(data, pipelining, whole):
    delivery = Delivery(mail(to=THREE), b"", whole=whole)
    conversation = delivery.converse(PIPELINING if pipelining else {})
    codes = st.sampled_from([250, 250, 250, 250, 250, 221, 354, 450, 452, 530, 550, 552])
    answer, named, taken, delivered = None, [], [], set()
    try:
        while True:
            sent, count = conversation.send(answer)
            answer = [Reply(data.draw(codes | st.just(354)), b"") for _ in range(count)]
            for command, reply in zip(sent.splitlines(), answer, strict=True):
                taken = [] if command.startswith(b"MAIL") else taken
                named = re.findall("TO:<(.*)>", command.decode())
                taken += named if reply.code < 300 else []
                delivered.update(taken if command == client.TEXT and reply.code < 300 else [])
    except StopIteration:
        pass
    except ProtocolError:
        delivery.break_off("broken", dot_sent=True)
    assert sorted(delivery.outcomes) == THREE
    assert {to for to in THREE if delivery.outcomes[to].state == "delivered"} == delivered


TEXTS = st.lists(st.sampled_from([b"\r\n", b"\r", b"\n", b".", b"a"]), max_size=14).map(b"".join)


@given(TEXTS, CUTS)
def test_text_is_sent_as_the_line_by_line_rule_says(text, points):
    writer = DataWriter()
    wire = b"".join(map(writer.feed, cut(text, points))) + writer.end()
    clean = re.sub(rb"\r{1,3}\n", b"\n", text).replace(b"\r", b"\r\n")
    lines = [b"." * line.startswith(b".") + line for line in clean.splitlines()]
    assert wire == b"".join(line + b"\r\n" for line in [*lines, b"."])


RUNS = st.sampled_from([b"x" * 499, b"y" * 997, "é".encode() * 250, b"z", b" ", b",", b"\r\n"])


@given(
    st.lists(RUNS, max_size=12), st.lists(RUNS, max_size=12), st.lists(st.integers(0), max_size=6)
)
def test_long_lines_are_broken_and_nothing_else_changes(head, body, points):
    text = b"Subject: %b\r\n\r\n%b\r\n" % (b"".join(head).replace(b"\r\n", b""), b"".join(body))
    writer = LineWriter()
    lines = b"".join(map(writer.feed, cut(text, points))) + writer.end()
    assert lines == as_lines(text) == as_lines(lines)
    assert max(len(line.decode().encode()) for line in lines.split(b"\r\n")) <= 998
    assert re.sub(rb"\s", b"", lines) == re.sub(rb"\s", b"", text)
    assert (lines == text) == (max(map(len, text.split(b"\r\n"))) <= 998)
    if b"\r\n " not in text:
        assert lines.partition(b"\r\n\r\n")[2].replace(b"\r\n ", b"") == b"".join(body) + b"\r\n"


def test_a_long_field_is_folded_between_its_words():
    field = b"To: " + b", ".join(b"someone-%d@y.test" % n for n in range(200))
    assert as_lines(field).replace(b"\r\n", b"") == field


@given(TEXTS, CUTS)
def test_text_is_read_as_the_line_by_line_rule_says(noise, points):
    wire = noise + b"\r\n.\r\nNOOP"
    lines = wire.split(b"\r\n")
    end = lines.index(b".")
    reader, text, packets = DataReader(), b"", cut(wire, points)
    rest = None
    while rest is None:
        more, rest = reader.feed(packets.pop(0))
        text += more
    assert text == b"".join(line.removeprefix(b".") + b"\r\n" for line in lines[:end])
    assert rest + b"".join(packets) == b"\r\n".join(lines[end + 1 :])


@given(st.binary(), st.none() | st.text(), st.booleans())
def test_a_message_survives_its_encoding(body, user, flag):
    message = Message("", ['"a b"@y.test', "é@y.test"], body, peer="::1", user=user, utf8=flag)
    assert Message.from_bytes(message.to_bytes()) == message


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not an encoded"),
        (b"Subject: hi\n\ntext\n", "not an encoded"),
        (b"pipeflow-mail 2\n{}\n", "format 2.*upgrade"),
        (b"pipeflow-mail 1\n[]\n", "damaged"),
        (b'pipeflow-mail 1\n{"sender":1,"recipients":["b"]}\n', "damaged"),
        (b'pipeflow-mail 1\n{"sender":"a\\r\\nQUIT","recipients":["b"]}\n', "damaged"),
    ],
)
def test_other_bytes_are_not_taken_for_a_message(data, complaint):
    with pytest.raises(ValueError, match=complaint):
        Message.from_bytes(data)


@pytest.mark.parametrize("address", ["a@b\r\nDATA", "a@b> NOTIFY=NEVER", "Ann <a@b>", ""])
def test_an_address_cannot_carry_a_command(address):
    with pytest.raises(ValueError, match=r"address|empty"):
        mail(to=[address])


def test_as_text_a_message_is_all_there():
    assert str(mail(b"caf\xe9")) == "Return-Path: <a@x.test>\r\nEnvelope-To: b@y.test\r\ncaf\\xe9"


def test_a_refusal_is_one_line_whatever_its_text():
    assert Reject(550, "5.1.1 No\r\n250 such usér").reply() == b"550 5.1.1 No 250 such us?r\r\n"
    assert len(Reject(450, "x" * 900).reply()) == 512
    with pytest.raises(ValueError, match="400 to 599"):
        Reject(250, "fine")
