"""Long jobs: limits, checkpoints by key, and what the options cost

A mock service allows 60 requests and 8,000 tokens a second, by a sliding window or by a bucket, and
otherwise answers 429 with Retry-After. A pool of 16 makes 1,000 calls of 20 to 300 tokens through
httpx, with two throttles and `Retry(4)`. The share of the budget is the least time in which the
service could have taken those tokens, over the time that it was given them in.

A checkpoint's cost is the CPU time that it adds to a flow. sqlite3 looks up the same keys, which
are hashes, 500 to a query, and inserts the new ones, with a commit for each 50,000 and a cache of
64 MB. A job is a run over the first half of the keys, a run over all of them, and the opening of
the file once more, which is when pipeflow sorts the last run's keys.

The options are timed in a pool of 64, on calls that yield once to the event loop.
"""

import asyncio
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import httpx
import uvloop

import pipeflow as pf

from . import limited_service as service
from .harness import ROUNDS, Figure, compare, free_port, rate, server

AT_MOST = 1 / 1.5


def limits(kind, count=1000):
    costs = random.Random(1).choices(range(20, 301), k=count)
    port = free_port()

    async def job():
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as client:

            async def ask(cost):
                return int((await client.get(f"/ask/{cost}")).raise_for_status().text)

            work = (
                pf.throttle(service.REQUESTS, service.PER)
                | pf.throttle(service.TOKENS, service.PER, cost=int)
                | pf.map(ask, retry=pf.Retry(4), timeout=10, fallback=lambda failed: None)
            )
            results = await (pf.source(costs) | pf.pool(work, 16)).collect()
            return results.count(None), (await client.get("/report")).json()

    with server([sys.executable, service.__file__, port, kind], port):
        failed, report = uvloop.run(job())
    refused = report["refused"] / report["calls"]
    least = (report["tokens"] / service.TOKENS - 1) * service.PER
    used = least / (report["last"] - report["first"])
    yield Figure(f"Good jobs that failed, {kind}", str(failed), "0", not failed)
    yield Figure(f"Calls that got a 429, {kind}", f"{refused:.1%}", "under 1%", refused < 0.01)
    yield Figure(f"Share of the budget used, {kind}", f"{used:.1%}", "95%", used >= 0.95)


def keys(count):
    return (f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}" for number in range(count))


def our_job(path, count):
    options = {} if path is None else {"checkpoint": path, "key": str}
    for size in count // 2, count, 0:
        pf.source(keys(size), **options).run_sync()


def sqlite_job(path, count):
    for size in count // 2, count:
        source = keys(size)
        if path is None:
            while list(islice(source, 500)):
                pass
            continue
        with closing(sqlite3.connect(path)) as db:
            db.executescript(
                "pragma locking_mode = exclusive; pragma cache_size = -65536;"
                "create table if not exists done (key primary key) without rowid"
            )
            while batch := list(islice(source, 50_000)):
                new = []
                for start in range(0, len(batch), 500):
                    some = batch[start : start + 500]
                    query = f"select key from done where key in ({','.join('?' * len(some))})"
                    known = {key for (key,) in db.execute(query, some)}
                    new += [(key,) for key in some if key not in known]
                with db:
                    db.executemany("insert into done values (?)", new)


def added_cost(job, count):
    def measure():
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            job(None, count)
            between = time.process_time()
            job(Path(folder, "state"), count)
            return count / (time.process_time() - between - (between - began))

    return measure


def checkpoints(count, rounds):
    return compare(
        f"A checkpoint of {count:,} keys",
        added_cost(our_job, count),
        {"sqlite3 alone": added_cost(sqlite_job, count)},
        unit="keys/CPU s",
        goals={"sqlite3 alone": AT_MOST},
        rounds=rounds,
    )


async def call(record):
    await asyncio.sleep(0)
    return record


def options(count=30_000):
    def pooled(work, **source):
        def job():
            with tempfile.TemporaryDirectory() as folder:
                more = {"checkpoint": Path(folder, "state"), **source} if source else {}
                uvloop.run((pf.source(range(count), **more) | pf.pool(work, 64)).collect())

        return rate(count, job, time.process_time)

    plain, roomy = pf.map(call), 10**9
    for name, contender in {
        "throttle(cost=)": pooled(pf.throttle(roomy, cost=int) | plain),
        "throttle(key=)": pooled(pf.throttle(roomy, key=(7).__and__) | plain),
        "Retry": pooled(pf.map(call, retry=pf.Retry())),
        "fallback and max_failures": pooled(pf.map(call, fallback=str, max_failures=50)),
        "a checkpoint by key": pooled(plain, key=int),
    }.items():
        yield from compare(
            f"A pool with {name}",
            contender,
            {"itself, without": pooled(plain)},
            unit="records/CPU s",
            goals={"itself, without": AT_MOST},
        )


def run():
    for kind in "window", "bucket":
        yield from limits(kind)
    yield from options()
    yield from checkpoints(100_000, ROUNDS)
    yield from checkpoints(10_000_000, 1)
