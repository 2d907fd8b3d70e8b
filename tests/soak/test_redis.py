"""100,000 records through three consumers, while they are killed and Redis is restarted."""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from shutil import which

import pytest
from support.killing import memory_through
from support.processes import wait_until
from support.redis_server import DURABLE, running_redis

RECORDS = 100_000
POISON_EVERY = 10_000

# It writes 5,000 records a second at most, so that appending too meets the restarts.
PRODUCER = """
import sys, anyio
import pipeflow as pf
from pipeflow.stages.redis import redisappend

async def numbers():
    for number in range(int(sys.argv[2])):
        if number % 100 == 0:
            await anyio.sleep(0.02)
        yield str(number)

(pf.source(numbers()) | redisappend(sys.argv[1], "jobs", maxlen=1000)).run_sync()
"""

CONSUMER = """
import random, sys, anyio
import pipeflow as pf
from pipeflow.stages import append_file
from pipeflow.stages.redis import redisread

url, out, backend, poison_every, name = sys.argv[1:]

async def work(record):
    await anyio.sleep(random.random() / 200)
    if int(record) % int(poison_every) == 0:
        raise ValueError("poison")
    return record

flow = (
    redisread(url, "jobs", "g", name or None, claim_after=2, backoff=0.05)
    | pf.pool(pf.map(work), 16, ordered=False, on_error="isolate")
    | pf.batch(50, within=0.01)
    | pf.map("\\n".join)
    | append_file(out)
)
flow.run_sync(backend=backend)
"""


@pytest.mark.timeout(400)
def test_no_record_is_lost(tmp_path, capsys):
    assert which("redis-server"), "redis-server is not installed"
    chance = random.Random(9)
    faults = Counter()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(running_redis("redis-server", folder, *DURABLE))
        log = stack.enter_context((tmp_path / "log").open("w"))

        def start(script, *arguments):
            command = [sys.executable, "-c", script, server.url, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, stderr=log))
            stack.callback(process.kill)
            return process

        def consumer(slot):
            # One comes back under its name. The others' entries must be claimed.
            name = "steady" if slot == 0 else ""
            out = tmp_path / f"out-{faults.total()}-{slot}"
            return start(CONSUMER, out, ("asyncio", "trio")[slot % 2], POISON_EVERY, name)

        consumers = [consumer(slot) for slot in range(3)]
        producer = start(PRODUCER, RECORDS)
        while producer.poll() is None:
            time.sleep(chance.uniform(0.5, 2))
            assert [process.poll() for process in consumers] == [None] * 3
            if faults.total() % 3 == 1:
                faults["restarts of Redis"] += 1
                server.kill()
                time.sleep(chance.uniform(0, 0.5))
                server.start()
            else:
                faults["consumers killed"] += 1
                slot = chance.randrange(3)
                consumers[slot].kill()
                consumers[slot].wait()
                consumers[slot] = consumer(slot)
        assert producer.returncode == 0
        wait_until(server.is_done, 200)
        dead = set(map(int, server.texts("jobs:dead")))
        appended = server.client.xinfo_stream("jobs")["entries-added"]
        kept = server.client.xlen("jobs")

    # A killed consumer may have left half a line.
    lines = (line for out in tmp_path.glob("out-*") for line in out.read_text().split("\n")[:-1])
    handled = Counter(map(int, lines))
    poison = set(range(0, RECORDS, POISON_EVERY))
    with capsys.disabled():
        print(
            f"\n{dict(faults)}: {len(set(range(RECORDS)) - poison - handled.keys())} lost, "
            f"{handled.total() - len(handled)} duplicates "
            f"({appended - RECORDS} appended twice), {len(dead)} dead letters"
        )
    assert handled.keys() == set(range(RECORDS)) - poison
    assert dead == poison
    assert min(faults.values()) >= 2
    assert kept < RECORDS, "nothing was trimmed, so trimming was not put to the test"


@pytest.mark.timeout(900)
def test_memory_is_flat_with_a_backlog_of_ten_million(capsys):
    fill = "for _ = 1, 100000 do redis.call('XADD', 'jobs', '*', 'data', 'fig') end"
    with tempfile.TemporaryDirectory() as name, running_redis("redis-server", Path(name)) as server:
        for _ in range(100):
            server.client.eval(fill, 0)
        source = f"redisread({server.url!r}, 'jobs', 'g', once=True)"
        early, late = memory_through(source, 10_000_000)
    with capsys.disabled():
        print(f"\n{early} MiB after a fifth, and {late} MiB at the end")
    assert late < 1.25 * early
