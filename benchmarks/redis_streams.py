"""Redis Streams

Each entry is a JSON order of about 100 bytes. A consumer decodes it, adds it to a total and
acknowledges it, and is timed from before it connects until the group has nothing pending, by its
own CPU time. A producer encodes and appends it, and is timed by the clock.
Redis has one core, without persistence unless that is stated, and
the contender has the other. The peers have hiredis, and FastStream has uvloop and no logging. The
redis-py loops read, acknowledge and append 1,000 entries at a time, and recover nothing.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import redis
import uvloop

from . import smtp
from .harness import BIN, LOAD_CORE, Figure, compare, free_port, pinned, server

UNIT = "entries/s"
CPU_UNIT = "entries per CPU second"
BATCH = 1000
MANY, SOME, FEW = 300_000, 100_000, 8_000
BY_HAND = "redis-py, batched by hand"
STREAM, GROUP = "orders", "billing"


def order(number):
    return {
        "id": number,
        "customer": "ann@example.org",
        "item": "fig",
        "cents": 3,
        "note": "x" * 20,
    }


def run():
    assert redis.utils.HIREDIS_AVAILABLE, "the peers need hiredis to be at their best"
    with running() as (client, timed):
        yield from consuming(client, timed)
        yield from appending(client, timed, "Append")
    with running("--appendonly", "yes", "--appendfsync", "always") as (client, timed):
        yield from appending(client, timed, "Append, with appendfsync always")
        yield receiving_mail(client)


@contextmanager
def running(*options):
    port = free_port()

    def timed(role, count):
        command = [sys.executable, "-m", __name__, role, port, count]
        done = subprocess.run(pinned(LOAD_CORE, command), check=True, stdout=subprocess.PIPE)
        return count / float(done.stdout)

    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
        with server([*command, "--dir", folder, *options], port), connect(port) as client:
            yield client, timed


def connect(port):
    return redis.Redis("127.0.0.1", port)


def url(port):
    return f"redis://127.0.0.1:{port}"


def port_of(client):
    return client.connection_pool.connection_kwargs["port"]


def consuming(client, timed):
    append_by_hand(client, MANY, "plain")
    append_for_faststream(client, FEW, "faststream")
    append_for_faststream(client, SOME, "faststream-batch")

    def consume(role):
        client.copy(role if client.exists(role) else "plain", STREAM, replace=True)
        client.xgroup_create(STREAM, GROUP, "0")
        return timed(role, client.xlen(STREAM))

    yield from compare(
        "Consume and acknowledge",
        partial(consume, "pipeflow"),
        {
            "FastStream": partial(consume, "faststream"),
            "FastStream, batch=True": partial(consume, "faststream-batch"),
            BY_HAND: partial(consume, "redis-py"),
        },
        unit=CPU_UNIT,
        goals={"FastStream": 2, "FastStream, batch=True": 2, BY_HAND: 0.9},
    )
    for work, role in ("on trio", "pipeflow-trio"), ("through a pool of 16", "pipeflow-pool"):
        yield Figure(f"Consume and acknowledge, {work}", f"{consume(role):,.0f} {CPU_UNIT}")

    def redis_seconds():
        used = client.info("cpu")
        return used["used_cpu_user"] + used["used_cpu_sys"]

    client.flushall()
    before, empty = redis_seconds(), client.info("memory")["used_memory"]
    timed("pipeflow-append", MANY)
    size = (client.info("memory")["used_memory"] - empty) / MANY
    timed("pipeflow", MANY)
    ceiling = MANY / (redis_seconds() - before)
    yield Figure("What one Redis core can append, deliver and clear", f"{ceiling:,.0f} {UNIT}")
    yield Figure("Redis's memory for each entry", f"{size:.0f} bytes")


def appending(client, timed, work):
    def append(role):
        client.flushall()
        rate = timed(role, SOME)
        assert client.xlen(STREAM) == SOME
        return rate

    yield from compare(
        work,
        partial(append, "pipeflow-append"),
        {BY_HAND: partial(append, "redis-py-append")},
        unit=UNIT,
        goals={BY_HAND: 0.8},
    )


def receiving_mail(client):
    port, count = free_port(), 5000
    sink = "benchmarks.redis_streams:mail_sink"
    command = [BIN / "pipeflow", "serve", "smtp", "--port", port, "--pipeline", sink]
    with server(command, port, env=os.environ | {"REDIS_URL": url(port_of(client))}):
        rate = smtp.load(port, count, smtp.SMALL)()
    assert client.xlen("mail") == count
    work = "Receive 4 KB mail into a stream, with appendfsync always; Redis shares the core"
    return Figure(work, f"{rate:,.0f} {smtp.UNIT}")


def mail_sink():
    from pipeflow.servers.smtp import Message
    from pipeflow.stages.redis import Codec, redisappend

    codec = Codec(Message.to_bytes, Message.from_bytes)
    return redisappend(os.environ["REDIS_URL"], "mail", codec=codec)


# The contenders. Each runs in a process of its own: it sets up, and returns the job to be timed.


class Till:
    def __init__(self):
        self.cents = 0

    def add(self, order):
        self.cents += order["cents"]


def with_pipeflow(port, count, till, *, backend="uvloop", pool=False):
    import pipeflow as pf
    from pipeflow.stages.redis import redisread

    async def add(order):
        till.add(order)

    source = redisread(url(port), STREAM, GROUP, codec="json", once=True)
    flow = source | (pf.pool(pf.map(add), 16, ordered=False) if pool else pf.map(till.add))
    if backend == "trio":
        import trio

        return lambda: trio.run(flow.run)
    return lambda: uvloop.run(flow.run())


def with_redis_py(port, count, till):
    def job():
        with connect(port) as client:
            while reply := client.xreadgroup(GROUP, "me", {STREAM: ">"}, count=BATCH):
                entries = reply[0][1]
                for _, fields in entries:
                    till.add(json.loads(fields[b"data"].decode()))
                client.xack(STREAM, GROUP, *[id for id, _ in entries])

    return job


def with_faststream(port, count, till, *, batch=False):
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(url(port), logger=None, apply_types=False)
    stream = StreamSub(STREAM, group=GROUP, consumer="me", batch=batch, max_records=BATCH)
    done = asyncio.Event()

    @broker.subscriber(stream=stream, no_reply=True)
    async def handle(body):
        for order in body if batch else (body,):
            till.add(order)
        if till.cents == 3 * count:
            done.set()

    async def job():
        await broker.start()
        await done.wait()
        with connect(port) as client:
            while client.xpending(STREAM, GROUP)["pending"]:
                await asyncio.sleep(0.001)
        finished = time.process_time()
        await broker.stop()
        return finished

    return lambda: uvloop.run(job())


def append_with_pipeflow(port, count):
    import pipeflow as pf
    from pipeflow.stages.redis import redisappend

    sink = redisappend(url(port), STREAM, codec="json")
    flow = pf.source(range(count)) | pf.map(order) | sink
    return lambda: uvloop.run(flow.run())


def append_by_hand(client, count, stream=STREAM):
    encode = json.JSONEncoder(separators=(",", ":")).encode
    commands = client.pipeline(transaction=False)
    for start in range(0, count, BATCH):
        for number in range(start, min(start + BATCH, count)):
            commands.xadd(stream, {"data": encode(order(number))})
        commands.execute()


def append_for_faststream(client, count, stream):
    """In FastStream's own format, which it reads fastest."""
    from faststream.redis import RedisBroker

    async def publish():
        async with RedisBroker(url(port_of(client)), logger=None) as broker:
            await broker.publish(order(count), stream=stream)

    uvloop.run(publish())
    [(_, fields)] = client.xrange(stream)
    commands = client.pipeline(transaction=False)
    for _ in range(count - 1):
        commands.xadd(stream, fields)
    commands.execute()


CONSUMERS = {
    "pipeflow": with_pipeflow,
    "pipeflow-trio": partial(with_pipeflow, backend="trio"),
    "pipeflow-pool": partial(with_pipeflow, pool=True),
    "redis-py": with_redis_py,
    "faststream": with_faststream,
    "faststream-batch": partial(with_faststream, batch=True),
}
PRODUCERS = {
    "pipeflow-append": append_with_pipeflow,
    "redis-py-append": lambda port, count: partial(append_by_hand, connect(port), count),
}


def contend(role, port, count):
    till = Till()
    job = CONSUMERS[role](port, count, till) if role in CONSUMERS else PRODUCERS[role](port, count)
    clock = time.process_time if role in CONSUMERS else time.perf_counter
    began = clock()
    seconds = (job() or clock()) - began
    if role in CONSUMERS:
        assert till.cents == 3 * count
        assert connect(port).xpending(STREAM, GROUP)["pending"] == 0
    return seconds


if __name__ == "__main__":
    print(contend(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
