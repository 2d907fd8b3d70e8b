"""Failing entries, dead consumers, and a Redis that goes away."""

import signal
import subprocess
import sys
import time
from collections import Counter

import anyio
import pytest
from support.redis_server import DURABLE, lossy_proxy
from support.smtp import next_hop, reserved_port
from support.sockets import until

import pipeflow as pf
from pipeflow.stages.redis import RedisUnavailable, redisappend, redisread

NUMBERS = [str(number) for number in range(250)]

pytestmark = pytest.mark.usefixtures("logs")


def read(server, *consumer, **options):
    return redisread(server.url, "jobs", "g", *consumer, **{"backoff": 0} | options)


def isolated(flow, processes=2):
    return pf.pool(flow, processes, ordered=False, on_error="isolate")


def refusing(bad, tried, error=ValueError):
    def work(record):
        tried.append(record)
        if record == bad:
            raise error("no good")

    return pf.map(work)


async def run_until_done(flow, server):
    async with flow.start():
        await until(server.is_done, 20)


def events(logs, words):
    return [event for event in logs if words in event["event"]]


# Entries that fail


async def test_an_entry_that_always_fails_is_dead_lettered_and_the_rest_flow(server):
    _, bad, _ = server.add("a", {"data": "bad", "from": "ann"}, "b")
    tried = []
    await run_until_done(read(server, attempts=3) | isolated(refusing("bad", tried)), server)
    assert Counter(tried) == {"a": 1, "b": 1, "bad": 3}
    [dead] = server.entries("jobs:dead")
    assert b"ValueError: no good" in dead.pop(b"pipeflow-error")
    assert dead == {
        b"data": b"bad",
        b"from": b"ann",
        b"pipeflow-id": bad,
        b"pipeflow-group": b"g",
        b"pipeflow-attempts": b"3",
    }


async def test_an_entry_that_fails_once_is_tried_again_after_the_backoff(server):
    server.add("a")
    times = []

    def work(record):
        times.append(anyio.current_time())
        if len(times) == 1:
            raise OSError("busy")

    # The backoff is the longer, so the claim must be renewed meanwhile.
    flow = read(server, backoff=0.4, claim_after=0.15) | isolated(pf.map(work))
    await run_until_done(flow, server)
    assert len(times) == 2
    assert times[1] - times[0] >= 0.2
    assert server.entries("jobs:dead") == []


async def test_entries_that_cannot_be_read_are_dead_lettered_whole(server):
    wide = {f"f{number}": "x" for number in range(5000)}
    server.add({"other": "x"}, b"\xff", wide, "good")
    assert await read(server, once=True, dead="bin").collect() == ["good"]
    missing, undecodable, packed = server.entries("bin")
    assert (missing[b"other"], undecodable[b"data"]) == (b"x", b"\xff")
    assert b'no field "data"' in missing[b"pipeflow-error"]
    assert b"UnicodeDecodeError" in undecodable[b"pipeflow-error"]
    assert b'"f4999"' in packed[b"pipeflow-fields"]
    assert server.is_done()


async def test_an_entry_is_not_acknowledged_if_its_dead_letter_is_refused(server):
    server.add({"other": "x"})
    server.client.set("jobs:dead", "not a stream")
    with pytest.raises(pf.StageError, match="WRONGTYPE"):
        await read(server).collect()
    assert len(server.pending()) == 1


async def test_a_permanent_error_is_not_retried(server):
    class Hopeless(Exception):
        permanent = True

    server.add("bad")
    tried = []
    await run_until_done(read(server) | isolated(refusing("bad", tried, Hopeless)), server)
    assert tried == server.texts("jobs:dead") == ["bad"]


async def test_a_blameless_error_pauses_the_reader_and_counts_no_attempt(server, logs):
    server.add(*NUMBERS[:20])
    tried, done = [], []

    def work(record):
        tried.append(record)
        if len(events(logs, "paused")) < 2:
            raise RedisUnavailable("the database is down")
        done.append(record)

    await run_until_done(read(server, attempts=1) | isolated(pf.map(work), 1), server)
    assert sorted(done) == sorted(NUMBERS[:20])
    assert len(tried) < 20 + 12
    assert server.entries("jobs:dead") == []


@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_bad_entry_does_not_take_its_batch_to_the_dead_letters(server, attempts):
    server.add("a", "b", "bad", "c", "d")
    stored = []

    def store(batch):
        if "bad" in batch:
            raise ValueError("the whole batch is refused")
        stored.extend(batch)

    flow = read(server, attempts=attempts) | pf.batch(5, within=0.03) | isolated(pf.map(store), 1)
    await run_until_done(flow, server)
    assert sorted(stored) == ["a", "b", "c", "d"]
    assert server.texts("jobs:dead") == ["bad"]


async def test_attempts_add_up_over_runs_that_an_entry_ends(server):
    server.add("a", "bad", "b", "c")
    tried = []
    flow = read(server, attempts=3, once=True) | refusing("bad", tried)
    for _ in range(3):
        with pytest.raises(pf.StageError, match="no good"):
            await flow.run()
    await flow.run()
    assert tried == ["a", "bad", "bad", "bad", "b", "c"]
    assert server.texts("jobs:dead") == ["bad"]


def test_a_target_that_is_set_up_wrongly_is_no_fault_of_the_entries(server):
    server.add("a")
    server.client.set("copy", "not a stream")
    with pytest.raises(pf.StageError, match="WRONGTYPE"):
        (read(server, attempts=1) | redisappend(server.url, "copy")).run_sync()
    assert [row["times_delivered"] for row in server.pending()] == [0]


KILLED_BY_AN_ENTRY = """
import os, signal, sys
import pipeflow as pf

def store(batch):
    if "bad" in batch:
        os.kill(os.getpid(), signal.SIGKILL)
    print(*batch, flush=True)

source = pf.stages.redisread(sys.argv[1], "jobs", "g", "me", attempts=2, once=True)
(source | pf.batch(4, within=0.01) | pf.map(store)).run_sync()
"""


def test_an_entry_that_kills_its_consumer_is_the_only_one_to_be_dead_lettered(server):
    server.add(*NUMBERS[:6], "bad", *NUMBERS[6:12])
    command = [sys.executable, "-c", KILLED_BY_AN_ENTRY, server.url]
    runs = [subprocess.run(command, capture_output=True, text=True, timeout=50) for _ in range(3)]
    assert [run.returncode for run in runs] == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert {word for run in runs for word in run.stdout.split()} == set(NUMBERS[:12])
    assert server.texts("jobs:dead") == ["bad"]
    assert server.is_done()


# Consumers that die, and ones that are only slow


async def test_a_restarted_consumer_reads_its_own_pending_entries_first(server):
    numbers = [str(number) for number in range(1200)]
    server.add(*numbers)
    server.abandon("other", 10)
    server.abandon("me", 1100)
    assert await read(server, "me", once=True).collect() == numbers[10:]
    assert {row["consumer"] for row in server.pending()} == {b"other"}


async def test_all_the_entries_of_a_dead_consumer_are_claimed_and_then_it_is_forgotten(server):
    server.add(*NUMBERS)
    server.abandon("dead")
    seen = []
    async with (read(server, "heir", claim_after=0.1) | pf.map(seen.append)).start():
        await until(lambda: server.consumers() == ["heir"])
    assert sorted(seen, key=int) == NUMBERS
    assert server.is_done()


async def test_a_consumer_with_pending_entries_is_never_deleted(server):
    server.add("a", "b")
    server.abandon("silent", 1)
    assert await read(server, "other", once=True).collect() == ["b"]
    assert server.consumers() == ["silent"]
    server.add("c")
    with pytest.raises(pf.StageError):
        await (read(server, "leaving") | refusing("c", [])).run()
    assert server.consumers() == ["leaving", "silent"]
    assert await read(server, "heir", once=True).collect() == ["c"]
    assert server.consumers() == ["silent"]


async def test_slow_work_and_what_waits_behind_it_keep_their_claims(server):
    server.add("quick", "slow", "behind", "behind")
    started, stolen, go = [], [], anyio.Event()

    async def work(record):
        started.append(record)
        if record == "slow":
            await go.wait()

    options = {"claim_after": 0.8, "attempts": 1}
    async with (read(server, "slow", **options) | pf.map(work)).start():
        await until(lambda: "slow" in started)
        held = server.pending()
        async with (read(server, "rival", **options) | pf.map(stolen.append)).start():
            await anyio.sleep(1.2)
            kept = [row for row in server.pending() if row["consumer"] == b"slow"]
            assert [row["times_delivered"] for row in kept] == [1] * len(kept)
            assert held[-1]["message_id"] == kept[-1]["message_id"]
            go.set()
            await until(server.is_done)
    assert sorted(started + stolen) == ["behind", "behind", "quick", "slow"]


@pytest.mark.backends("asyncio", "uvloop", "trio")
async def test_claims_are_renewed_between_calls_that_block_the_event_loop(server):
    server.add(*NUMBERS[:100])
    silences = []

    def work(record):
        if 40 <= int(record) < 52:  # well after the reader has learnt to fetch ahead
            time.sleep(0.1)
            silences.append(max(row["time_since_delivered"] for row in server.pending()))

    await (read(server, claim_after=0.8, once=True) | pf.map(work)).run()
    assert max(silences) < 800


async def test_entries_that_were_claimed_from_us_are_not_taken_back_or_started(server, logs):
    ids = server.add(*NUMBERS[:5])
    started, go = [], anyio.Event()

    async def work(record):
        started.append(record)
        if record == "1":
            await go.wait()

    async with (read(server, claim_after=1) | pf.map(work)).start():
        await until(lambda: "1" in started)
        server.client.xclaim("jobs", "g", "rival", 0, ids[1:])
        server.abandon("rival")
        await until(lambda: events(logs, "another consumer has claimed"))
        assert {row["consumer"] for row in server.pending()} == {b"rival"}
        go.set()
        await until(lambda: len(server.pending()) == 3)
    assert started == ["0", "1"]


async def test_a_pending_entry_that_was_deleted_is_reported(server, logs):
    gone, _ = server.add("a", "b")
    server.abandon("me")
    server.client.xdel("jobs", gone)
    assert await read(server, "me", once=True).collect() == ["b"]
    assert [event["entries"] for event in events(logs, "deleted")] == [1]
    assert server.is_done()


# Redis that goes away


@pytest.mark.parametrize("start", ["0", "$"])
async def test_after_an_empty_restart_the_group_is_made_again(server, logs, start):
    seen = []
    async with (read(server, start=start) | pf.map(seen.append)).start():
        await until(server.blocked)
        server.restart()
        server.add("while it was reconnecting")
        await until(server.is_done)
    assert seen == ["while it was reconnecting"]
    assert len(events(logs, "unavailable")) == len(events(logs, "made again")) == 1


@pytest.mark.parametrize("how", [("DEL", "jobs"), ("XGROUP", "DESTROY", "jobs", "g")])
async def test_a_group_that_is_deleted_under_a_blocked_read_is_made_again(server, how):
    seen = []
    async with (read(server) | pf.map(seen.append)).start():
        await until(server.blocked)
        server.client.execute_command(*how)
        server.add("a")
        await until(lambda: seen == ["a"])


async def test_work_that_finishes_while_redis_is_down_is_acknowledged_afterwards(start_redis):
    server = start_redis(*DURABLE)
    server.add("a", "b")
    seen = []

    def work(record):
        seen.append(record)
        if record == "a":
            server.kill()

    async with (read(server, timeout=0.6) | pf.map(work)).start():
        await until(lambda: seen)
        await anyio.sleep(0.8)  # a reader that has once been connected never gives up
        server.start()
        await until(server.is_done)
    assert seen == ["a", "b"]


async def test_entries_whose_reply_was_lost_are_fetched_again_as_a_first_attempt(server):
    server.add("marked", "b")
    tried = []
    with lossy_proxy(server.port, b"marked") as url:
        source = redisread(url, "jobs", "g", attempts=2, backoff=0)
        await run_until_done(source | isolated(refusing("marked", tried)), server)
    assert Counter(tried) == {"marked": 2, "b": 1}


async def test_a_redis_that_stops_answering_is_noticed(server, logs):
    seen = []
    async with (read(server, timeout=0.6, claim_after=0.4) | pf.map(seen.append)).start():
        await until(server.blocked)
        with server.frozen():
            await until(lambda: events(logs, "unavailable"))
        server.add("a")
        await until(server.is_done)
    assert "did not answer" in events(logs, "unavailable")[0]["reason"]
    assert seen == ["a"]


async def test_reconnecting_backs_off(server):
    server.client.config_set("maxclients", 1)
    with pytest.raises(pf.StageError) as caught:
        await read(server, timeout=0.5).collect()
    assert isinstance(caught.value.__cause__, RedisUnavailable)
    assert 2 <= server.client.info("stats")["rejected_connections"] <= 7


async def test_a_primary_that_turns_read_only_is_waited_for(server, logs):
    seen = []
    with reserved_port() as nobody:
        async with (read(server) | pf.map(seen.append)).start():
            await until(server.blocked)
            server.client.replicaof("127.0.0.1", nobody)
            await until(lambda: "errorstat_READONLY" in server.client.info("errorstats"))
            server.client.replicaof("NO", "ONE")
            server.add("a")
            await until(lambda: seen)
    assert len(events(logs, "unavailable")) == len(events(logs, "is back")) == 1


async def test_a_server_that_is_not_redis_is_named_as_such():
    with next_hop() as mail_server, pytest.raises(pf.StageError, match="is not Redis"):
        await redisread(f"redis://{mail_server.to}", "jobs", "g").collect()


def test_cluster_mode_is_refused(start_redis):
    with reserved_port() as bus:
        server = start_redis("--cluster-enabled", "yes", "--cluster-port", bus)
    with pytest.raises(pf.StageError, match="cluster mode"):
        read(server).collect_sync()


async def test_stopping_while_redis_is_down_says_what_will_be_handled_again(server, logs):
    server.add("a")
    async with (read(server, timeout=0.6) | pf.map(lambda _: server.kill())).start() as run:
        await until(lambda: events(logs, "unavailable"))
    assert not run.cut_short
    assert [event["entries"] for event in events(logs, "could not be acknowledged")] == [1]


async def test_a_full_redis_can_still_be_drained(server):
    server.add("a")
    server.abandon("me")
    server.add("b")
    server.client.config_set("maxmemory", 1)
    assert await read(server, "me", once=True, timeout=2).collect() == ["a", "b"]
    assert server.is_done()
