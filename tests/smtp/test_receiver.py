"""The receiver, over real sockets."""

import errno
import gc
import mailbox
import os
import socket
import threading
import tracemalloc

import anyio
import pytest
from structlog.testing import capture_logs
from support.processes import wait_until
from support.smtp import STAMPS, Talk, entries, mail, talking, text_of
from support.sockets import client_tls, dial, exchange, server_tls, until

import pipeflow as pf
from pipeflow.servers import smtp
from pipeflow.servers.smtp._body import ScratchBody
from pipeflow.servers.smtp._receiver import sinks as _sinks

pytestmark = pytest.mark.usefixtures("both_modes")

WHOLE = b"MAIL FROM:<a@x.test>\r\nRCPT TO:<b@y.test>\r\nDATA\r\nhello\r\n.\r\n"


def keeping(messages, **options):
    return smtp.serve(pf.map(messages.append), port=0, **options)


def scratch_files(directory):
    links = []
    for fd in os.listdir("/proc/self/fd"):
        try:
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
        except OSError:
            pass
    return [link for link in links if link.startswith(str(directory))]


async def test_a_message_is_a_record_with_its_envelope():
    messages = []
    async with keeping(messages) as server, talking(server.port) as client:
        assert await client.send(b"Subject: hi\r\n\r\n..dot\r\n") == 250
    (message,) = messages
    assert (message.sender, message.recipients) == ("a@x.test", ("b@y.test",))
    assert (message.peer, text_of(message)) == ("127.0.0.1", b"Subject: hi\r\n\r\n.dot\r\n")
    assert message.id.encode() in client.last


async def test_a_whole_session_in_one_packet_is_answered_after_a_half_close():
    messages = []
    async with keeping(messages) as server:
        replies = await exchange(server.port, b"HELO c\r\n" + WHOLE * 300)
    codes = [int(line[:3]) for line in replies.splitlines()]
    assert codes == [220, 250, *[250, 250, 354, 250] * 300]
    assert len(messages) == 300


async def test_250_waits_for_the_end_of_the_flow_even_past_a_stage_that_delays():
    arrived, release = anyio.Event(), anyio.Event()

    async def slow(message):
        arrived.set()
        await release.wait()

    flow = pf.pipe("copy | elastic") | pf.map(slow)
    async with smtp.serve(flow, port=0) as server, talking(server.port) as client:
        await client.begin()
        await client.stream.send(b".\r\n")
        await arrived.wait()
        async with talking(server.port):
            assert client.stream.unread == 0
        release.set()
        assert await client.reply() == 250


@pytest.mark.parametrize(
    "place",
    [lambda flow: flow, lambda flow: flow | "copy", lambda flow: pf.pool(flow, 2)],
    ids=["in the session's process", "in a second pool", "once for all"],
)
async def test_each_end_of_a_message_has_its_reply_and_the_connection_goes_on(place):
    def judge(message):
        verdict = message.recipients[0].partition("@")[0]
        errors = {
            "bug": KeyError("secret detail"),
            "full": OSError(errno.ENOSPC, "No space left on device"),
            "spam": smtp.Reject(554, "5.7.1 Spam"),
            "later": smtp.Reject(450, "Greylisted"),
        }
        if verdict in errors:
            raise errors[verdict]
        return verdict != "filtered"

    replies = {}
    with capture_logs() as logs:
        async with (
            smtp.serve(place(pf.filter(judge)), port=0) as server,
            talking(server.port) as client,
        ):
            for verdict in ("bug", "full", "spam", "later", "filtered", "good"):
                await client.send(to=f"{verdict}@y.test")
                replies[verdict] = client.last.decode()
    assert [reply[:3] for reply in replies.values()] == ["451", "452", "554", "450", "550", "250"]
    assert replies["spam"] == "554 5.7.1 Spam\r\n"
    assert "secret" not in replies["bug"]
    assert [log["log_level"] for log in logs] == ["error", "error"]


async def test_a_message_that_is_discarded_on_purpose_is_acknowledged():
    async with smtp.serve("hole", port=0) as server, talking(server.port) as client:
        assert await client.send() == 250


@pytest.mark.parametrize("spec", ["sort", "< nothing", "nonsense"])
async def test_a_pipeline_that_could_never_acknowledge_is_refused_at_the_start(spec):
    with pytest.raises(pf.SpecError):
        async with smtp.serve(spec, port=0):
            pass


async def test_a_batch_gathers_the_messages_of_many_clients():
    batches = []

    async def send(port):
        async with talking(port) as client:
            assert await client.send() == 250

    async with (
        smtp.serve(pf.batch(5, within=30) | pf.map(batches.append), port=0) as server,
        anyio.create_task_group() as group,
    ):
        for _ in range(10):
            group.start_soon(send, server.port)
    assert [len(batch) for batch in batches] == [5, 5]


@pytest.mark.parametrize("then", ["hole", "copy"])
async def test_a_slow_message_or_hook_delays_no_other_client(then):
    release = anyio.Event()

    async def slow(message):
        if message.recipients == ("slow@y.test",):
            await release.wait()

    async def check(address):
        if address == "slowhook@y.test":
            await release.wait()

    async with (
        smtp.serve(pf.map(slow) | then, port=0, recipient=check) as server,
        talking(server.port) as first,
        talking(server.port) as second,
    ):
        await first.begin("slow@y.test")
        await first.stream.send(b".\r\n")
        await second.say(b"MAIL FROM:<>\r\nRCPT TO:<slowhook@y.test>\r\n")
        async with talking(server.port) as third:
            assert await third.send() == 250
        release.set()
        assert (await first.reply(), await second.reply()) == (250, 250)


async def test_no_name_is_looked_up(monkeypatch):
    looked_up = []
    for name in ("getfqdn", "gethostbyaddr", "gethostbyname", "getnameinfo"):
        monkeypatch.setattr(socket, name, lambda *arguments: looked_up.append(arguments))
    async with keeping([]) as server, talking(server.port) as client:
        assert await client.send() == 250
    assert looked_up == []


async def test_a_hook_refuses_recipients_one_by_one():
    def check(address):
        if address == "full@y.test":
            raise smtp.Reject(452, "4.2.2 Mailbox full")
        return {"yes@y.test": True, "quiet@y.test": None, "no@y.test": False}[address]

    messages = []
    names = [b"yes", b"no", b"full", b"bug", b"quiet"]
    commands = b"".join(b"RCPT TO:<%b@y.test>\r\n" % name for name in names)
    async with keeping(messages, recipient=check) as server, talking(server.port) as client:
        replies = await client.say(b"MAIL FROM:<>\r\n" + commands + b"DATA\r\n.\r\n", 8)
    assert replies == [250, 250, 550, 452, 451, 250, 354, 250]
    assert messages[0].recipients == ("yes@y.test", "quiet@y.test")


@pytest.mark.parametrize("how", ["drops", "stalls"])
async def test_an_unfinished_message_leaves_nothing_behind(how, tmp_path):
    messages = []
    async with keeping(
        messages, scratch=tmp_path, timeout=0.5 if how == "stalls" else 60
    ) as server:
        async with talking(server.port) as client:
            await client.begin()
            await client.stream.send(b"x" * 1_500_000)
            await until(lambda: scratch_files(tmp_path))
            if how == "stalls":
                assert (await client.reply(), await client.reply()) == (421, None)
        await until(lambda: not scratch_files(tmp_path) and not server.listener.connections, 4)
    assert (messages, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize("code", [550, 452])
async def test_a_large_message_that_is_refused_frees_its_space_at_once(code, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise smtp.Reject() if code == 550 else OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(smtp.Spool, "add", refuse)
    flow = pf.map(refuse) if code == 550 else smtp.spool(tmp_path / "spool")
    (scratch := tmp_path / "scratch").mkdir()
    gc.disable()  # An idle server never collects.
    try:
        async with smtp.serve(flow, port=0, scratch=scratch) as server:
            async with talking(server.port) as client:
                assert await client.send(b"x" * 1_500_000 + b"\r\n") == code
            await until(lambda: not scratch_files(scratch), 4)
    finally:
        gc.enable()


@pytest.mark.parametrize("ending", ["dropped", "reset", "refused", "spooled"])
async def test_a_scratch_file_is_closed_though_nothing_is_collected(ending, tmp_path, monkeypatch):
    def remembered(directory):
        kept.append(ScratchBody(directory))
        return kept[-1]

    kept, line = [], b"x" * 1_500_000 + b"\r\n"
    monkeypatch.setattr("pipeflow.servers.smtp._protocol.draft.ScratchBody", remembered)
    flow = smtp.spool(tmp_path / "spool") if ending == "spooled" else pf.filter(lambda _: False)
    (scratch := tmp_path / "scratch").mkdir()
    async with smtp.serve(flow, port=0, scratch=scratch) as server:
        async with talking(server.port) as client:
            if ending in ("refused", "spooled"):
                await client.send(line)
            else:
                await client.say(
                    b"MAIL FROM:<>\r\nRCPT TO:<b>\r\nBDAT %d\r\n" % len(line) + line, 3
                )
                assert scratch_files(scratch)
            if ending == "reset":
                await client.say(b"RSET\r\n")
            assert ending == "dropped" or not scratch_files(scratch)
        await until(lambda: not scratch_files(scratch), 4)
    assert len(kept) == 1


async def test_a_large_message_that_the_flow_keeps_can_be_read_later():
    messages, line = [], b"x" * 1_500_000 + b"\r\n"
    async with keeping(messages) as server, talking(server.port) as client:
        assert await client.send(line) == 250
    assert text_of(messages[0]) == line


async def test_a_message_that_is_stuck_in_the_flow_is_never_acknowledged():
    async def stuck(message):
        await anyio.sleep_forever()

    async with (
        smtp.serve(pf.map(stuck), port=0, timeout=0.5, grace=0) as server,
        talking(server.port) as client,
    ):
        assert await client.send() == 421


@pytest.mark.backends("asyncio")
async def test_a_50_mb_message_with_1_mb_lines_streams_to_the_spool(tmp_path):
    line = b"x" * 1_000_000 + b"\r\n"
    async with smtp.serve(smtp.spool(tmp_path), port=0) as server, talking(server.port) as client:
        await client.begin()
        await client.stream.send(STAMPS)
        tracemalloc.start()
        try:
            for _ in range(50):
                await client.stream.send(line)
            assert await client.say(b".\r\n") == [250]
            assert tracemalloc.get_traced_memory()[1] < 12_000_000
        finally:
            tracemalloc.stop()
    with smtp.Spool(tmp_path) as spool:
        assert text_of(spool.get(entries(tmp_path)[0].id)[1]) == STAMPS + line * 50


async def test_a_large_message_with_nowhere_to_wait_is_refused_for_now(tmp_path):
    async with keeping([], scratch=tmp_path / "gone") as server, talking(server.port) as client:
        assert await client.send(b"x" * 3_000_000 + b"\r\n") == 451
        assert await client.send() == 250


async def test_a_client_past_the_connection_limit_gets_421():
    async with keeping([], max_connections=1) as server, talking(server.port) as first:
        with await dial(server.port) as stream:
            assert await Talk(stream).reply() == 421
        assert await first.send() == 250


async def test_starttls_then_a_login():
    async def authenticate(user, password):
        return (user, password) == ("ann", "pw")

    messages = []
    async with (
        keeping(messages, tls=server_tls(), authenticate=authenticate) as server,
        talking(server.port) as client,
    ):
        assert await client.say(b"STARTTLS\r\nRSET\r\n") == [220]
        await client.stream.start_tls(client_tls(), server_hostname="localhost")
        logins = b"EHLO c\r\nAUTH PLAIN AGFubgBubw==\r\nAUTH PLAIN AGFubgBwdw==\r\n"
        assert await client.say(logins, 3) == [250, 535, 235]
        assert await client.send() == 250
    assert messages[0].user == "ann"


async def test_implicit_tls():
    messages = []
    async with (
        keeping(messages, tls=server_tls(), implicit_tls=True) as server,
        talking(server.port, tls=client_tls()) as client,
    ):
        assert await client.say(b"STARTTLS\r\n") == [503]
        assert await client.send() == 250
    assert b"with ESMTPS id" in messages[0].body


async def test_a_stop_sends_idle_clients_away_and_lets_a_message_finish():
    messages = []
    async with (
        keeping(messages) as server,
        talking(server.port) as idle,
        talking(server.port) as busy,
        anyio.create_task_group() as group,
    ):
        await busy.begin()
        group.start_soon(server.stop)
        assert (await idle.reply(), await idle.reply()) == (421, None)
        assert await busy.say(b"late\r\n.\r\n", 3) == [250, 421, None]
    assert len(messages) == 1


async def test_a_stop_cuts_off_a_client_that_outlasts_the_grace():
    messages = []
    async with keeping(messages) as server, talking(server.port) as client:
        await client.begin()
        await server.stop(0.05)
        assert await client.reply() == 421
    assert messages == []


async def test_a_stop_flushes_a_stage_that_holds_messages_back():
    held = []

    @pf.stage
    async def until_the_end(io):
        async for message in io:
            held.append(message)
            io.hold()
        await io.output(held)

    async with smtp.serve(until_the_end(), port=0) as server, talking(server.port) as client:
        await client.begin()
        await client.stream.send(b".\r\n")
        await until(lambda: held)
        await server.stop()
        assert await client.reply() == 250


@pytest.mark.parametrize(
    ("sink", "count"),
    [
        (smtp.spool, lambda path: len(entries(path))),
        (smtp.maildir, lambda path: len(mailbox.Maildir(path))),
        (smtp.mbox, lambda path: path.read_bytes().count(b"\nReturn-Path:")),
    ],
)
async def test_each_sink_has_a_message_by_the_time_it_is_acknowledged(sink, count, tmp_path):
    acknowledged = []

    async def send(port):
        async with talking(port) as client:
            for _ in range(3):
                acknowledged.append(await client.send())
                assert count(tmp_path / "box") >= len(acknowledged)

    async with (
        smtp.serve(sink(tmp_path / "box"), port=0) as server,
        anyio.create_task_group() as group,
    ):
        for _ in range(5):
            group.start_soon(send, server.port)
    assert (acknowledged, count(tmp_path / "box")) == ([250] * 15, 15)


async def test_messages_that_arrive_during_a_sync_share_the_next_and_wait_for_it(
    tmp_path, monkeypatch
):
    batches, syncing = [], threading.Semaphore(0)

    def add(self, *messages):
        batches.append(len(messages))
        assert syncing.acquire(timeout=10)

    monkeypatch.setattr(_sinks.Spool, "add", add)
    seen = []
    monkeypatch.setattr(_sinks, "require_message", lambda message: seen.append(message) or message)
    async with (
        smtp.serve(smtp.spool(tmp_path), port=0) as server,
        talking(server.port) as first,
        talking(server.port) as second,
        talking(server.port) as third,
    ):
        for count, client in enumerate((first, second, third), 1):
            await client.begin()
            await client.stream.send(b".\r\n")
            await until(lambda count=count: len(seen) == count and batches)
        syncing.release()
        assert await first.reply() == 250
        await until(lambda: len(batches) == 2)
        assert (second.stream.unread, third.stream.unread, batches) == (0, 0, [1, 2])
        syncing.release()
        assert (await second.reply(), await third.reply()) == (250, 250)


async def test_a_large_message_that_does_not_fit_fails_none_that_came_with_it(
    tmp_path, monkeypatch
):
    def require_room(database, size):
        wait_until(lambda: len(seen) == 4)  # So that those behind the first make one batch.
        if size > 1_000_000:
            raise smtp.SpoolError(errno.ENOSPC, "full")

    async def send(port, size):
        async with talking(port) as client:
            replies[size] = await client.send(b"x" * size + b"\r\n")

    replies, seen = {}, []
    monkeypatch.setattr(_sinks, "require_message", lambda message: seen.append(message) or message)
    monkeypatch.setattr("pipeflow.servers.smtp._spool.database.Database.require_room", require_room)
    async with (
        smtp.serve(smtp.spool(tmp_path), port=0) as server,
        anyio.create_task_group() as group,
    ):
        for count, size in enumerate((0, 1, 1_500_000, 2), 1):
            group.start_soon(send, server.port, size)
            await until(lambda count=count: len(seen) == count)
    assert (replies, len(entries(tmp_path))) == ({0: 250, 1: 250, 1_500_000: 452, 2: 250}, 3)


async def test_a_flow_that_ends_is_started_afresh_for_the_next_message():
    async with smtp.serve("take 1", port=0) as server, talking(server.port) as client:
        assert [await client.send() for _ in range(3)] == [250] * 3


async def test_the_mbox_sink_waits_for_the_files_lock(tmp_path):
    path = tmp_path / "mbox"
    path.touch()
    async with smtp.serve(smtp.mbox(path), port=0) as server, talking(server.port) as client:
        async with pf.lock(path):
            await client.begin()
            await client.stream.send(b".\r\n")
            with anyio.move_on_after(0.2):
                await client.reply()
            assert path.read_bytes() == b""
        assert await client.reply() == 250


async def test_a_sink_with_no_source_to_tell_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(_sinks.Maildir, "add", lambda *messages: open(tmp_path / "no" / "room"))  # noqa: SIM115
    with pytest.raises(pf.StageError, match="No such file"):
        await (pf.source([mail()]) | smtp.maildir(tmp_path)).run()
    with pytest.raises(pf.StageError, match="is a file"):
        (tmp_path / "file").touch()
        await (pf.source([]) | smtp.spool(tmp_path / "file")).run()
    with pytest.raises(pf.StageError, match=r"takes smtp\.Message records, not str"):
        await (pf.source(["text"]) | smtp.maildir(tmp_path)).run()
