"""One message's or one recipient's trouble at the next hop is its own."""

import random
import re

import pytest
from structlog.testing import capture_logs
from support.smtp import HANG_UP, drain, entries, fill, mail, next_hop, talking, text_of
from support.sockets import until

from pipeflow.servers import smtp

pytestmark = pytest.mark.usefixtures("both_modes")

NEVER = smtp.Schedule(first=3600)
LOG_IN = "530 5.7.0 Log in"


def answering(replies):
    """A next hop's script, from the reply to each address."""
    return lambda command: replies.get("".join(re.findall("<(.*?)>", command)[:1]))


def fates(path):
    return {to: fate for entry in entries(path) for to, fate in entry.recipients.items()}


@pytest.mark.parametrize("processes", [1, 8])
async def test_mail_goes_at_once_behind_a_sender_who_must_log_in(tmp_path, processes, monkeypatch):
    monkeypatch.setattr("pipeflow.servers.smtp._relay.backoff.FIRST_PAUSE", 60)
    fill(tmp_path, *(mail(sender="bad@x.test", to=f"{n}@y.test") for n in range(5)))
    with next_hop(answering({"bad@x.test": LOG_IN})) as hop:
        async with smtp.relay(tmp_path, hop.to, processes=processes, schedule=NEVER) as relay:
            await until(lambda: relay.tally.deferred == 5)
            assert LOG_IN in relay.tally.unreachable
            fill(tmp_path, mail())
            await until(lambda: [entry.attempts for entry in entries(tmp_path)] == [1] * 5)
    assert (relay.tally.delivered, relay.tally.unreachable) == (1, None)
    assert set(fates(tmp_path).values()) == {("deferred", "4.7.0", LOG_IN, True)}


async def test_mail_is_never_given_up_with_anothers_reply(tmp_path):
    fill(tmp_path, *(mail(sender="bad@x.test") for _ in range(5)), mail(to="good@y.test"))
    with next_hop(answering({"bad@x.test": LOG_IN})) as hop:
        await drain(tmp_path, hop.to, schedule=smtp.Schedule(give_up=0))
    assert [to for _, to, _ in hop.received] == [["good@y.test"]]
    assert "good@y.test" not in fates(tmp_path)


async def test_mail_that_waited_for_a_login_goes_as_soon_as_a_relay_has_one(tmp_path):
    fill(tmp_path, *(mail() for _ in range(20)))
    with next_hop(answering({"a@x.test": LOG_IN})) as hop:
        assert LOG_IN in (await drain(tmp_path, hop.to)).unreachable
    assert (hop.count("MAIL"), {entry.attempts for entry in entries(tmp_path)}) == (20, {0})
    with next_hop() as hop:
        assert (await drain(tmp_path, hop.to)).delivered == 20


@pytest.mark.parametrize("offers", [("PIPELINING",), ()])
@pytest.mark.parametrize("reply", [LOG_IN, "421 4.7.0 Not that one" + HANG_UP])
async def test_a_refused_recipient_holds_up_no_other(tmp_path, offers, reply):
    fill(tmp_path, mail(sender="", to=["a@y.test", "no@y.test", "bad@y.test", "c@y.test"]))
    with next_hop(answering({"bad@y.test": reply, "no@y.test": "550 no"}), offers=offers) as hop:
        tally = await drain(tmp_path, hop.to)
    states = [fate.state for fate in fates(tmp_path).values()]
    assert (states, tally.unreachable) == (["delivered", "failed", "deferred", "delivered"], None)
    assert [to for _, to, _ in hop.received] == [["a@y.test", "c@y.test"]]


async def test_a_next_hop_that_hangs_up_on_everyone_is_not_hammered(tmp_path):
    fill(tmp_path, mail(to=[f"{n}@y.test" for n in range(50)]))
    with next_hop(lambda command: command[:4] == "RCPT" and "421 busy" + HANG_UP) as hop:
        await drain(tmp_path, hop.to)
    assert hop.count("CONNECT") == 10
    assert {fate.state for fate in fates(tmp_path).values()} == {"deferred"}


STATES = {"250": "delivered", "550": "failed", "553": "failed", "554": "failed"}
CODES = ["250"] * 8 + ["421", "450", "451", "452", "530", "530", "550", "553", "554"]


@pytest.mark.parametrize("seed", range(6))
async def test_every_recipient_ends_by_its_own_reply_whatever_the_others_get(tmp_path, seed):
    chance = random.Random(seed)
    senders = [f"s{n}@x.test" for n in range(8)]
    messages = [
        mail(
            sender=chance.choice(senders),
            to=[f"r{n}-{m}@y.test" for m in range(chance.randint(1, 6))],
        )
        for n in range(30)
    ]
    everyone = [*senders, *(to for message in messages for to in message.recipients)]
    replies = {name: f"{chance.choice(CODES)} about {name}" for name in everyone}
    expected = {}
    for message in messages:
        for to in message.recipients:
            sender_passes = replies[message.sender].startswith("250")
            expected[to] = replies[to if sender_passes else message.sender]

    def script(command):
        if command.startswith("RCPT TO:<s"):
            return None  # Every bounce is taken, so that it can be read below.
        reply = answering(replies)(command)
        return reply and reply + HANG_UP * reply.startswith(("421", "451", "554"))

    fill(tmp_path, *messages)
    with next_hop(script, offers=["PIPELINING"] * (seed % 2)) as hop:
        await drain(tmp_path, hop.to, processes=chance.choice([1, 3, 8]), schedule=NEVER)

    def ending(state):
        return sorted(to for to in expected if STATES.get(expected[to][:3], "deferred") == state)

    assert sorted(to for sender, names, _ in hop.received if sender for to in names) == ending(
        "delivered"
    )
    left = {to: fate for to, fate in fates(tmp_path).items() if fate.state != "delivered"}
    assert sorted(left) == sorted(ending("deferred") + ending("failed"))
    for to, fate in left.items():
        assert fate.state == STATES.get(expected[to][:3], "deferred")
        assert fate.reason.endswith(expected[to])
    bounced = []
    for report in (body.decode() for sender, _, body in hop.received if not sender):
        bounced += re.findall(r"Final-Recipient: rfc822; (\S+)\r\n.*\n.*\n.*smtp; (.*)\r", report)
    assert sorted(bounced) == [(to, expected[to]) for to in ending("failed")]


@pytest.mark.parametrize("access_log", [False, True])
async def test_the_log_has_each_recipient_with_the_next_hops_reply(tmp_path, access_log):
    fill(tmp_path, mail(to=["yes@y.test", "later@y.test"]), mail(to="alone@y.test"))
    with next_hop(answering({"later@y.test": "450 busy"})) as hop, capture_logs() as logs:
        await drain(tmp_path, hop.to, access_log=access_log)
    told = {log["to"]: (log["event"], log.get("reply") or log["reason"]) for log in logs}
    assert told == {
        "yes@y.test": ("message delivered", "250 taken"),
        "later@y.test": ("delivery deferred", "450 busy"),
        **({"alone@y.test": ("message delivered", "250 taken")} if access_log else {}),
    }


@pytest.mark.parametrize("lines", [1, 20_000], ids=["small", "large"])
async def test_international_domains_go_as_idna_where_they_must(tmp_path, lines):
    head = "From: me@Straße.example\r\nTo: <ann@bücher.example>\r\nDate: x\r\nMessage-ID: <1@x>\r\n"
    text = b"\r\n" + (b"x" * 70 + b"\r\n") * lines
    envelope = "MAIL FROM:<me@Straße.example> SMTPUTF8\r\nRCPT TO:<ann@bücher.example>\r\nDATA\r\n"
    async with smtp.serve(smtp.spool(tmp_path), port=0) as server, talking(server.port) as client:
        assert await client.say(envelope.encode(), 3) == [250, 250, 354]
        assert await client.say(head.encode() + text + b".\r\n") == [250]
    with next_hop() as hop:
        await drain(tmp_path, hop.to)
    ((sender, to, body),) = hop.received
    assert (sender, to) == ("me@xn--strae-oqa.example", ["ann@xn--bcher-kva.example"])
    spelled = head.replace("Straße", "xn--strae-oqa").replace("bücher", "xn--bcher-kva")
    assert (body.isascii(), text_of(body)) == (True, spelled.encode() + text)


async def test_only_the_recipient_who_needs_smtputf8_is_bounced(tmp_path):
    fill(tmp_path, mail(sender="me@bücher.example", to=["zoë@y.test", "b@y.test"], utf8=True))
    with next_hop() as hop:
        await drain(tmp_path, hop.to)
    ours = "me@xn--bcher-kva.example"
    assert [sent[:2] for sent in hop.received] == [(ours, ["b@y.test"]), ("", [ours])]
    assert [fate.status for fate in fates(tmp_path).values()] == ["5.6.7", "2.0.0"]
