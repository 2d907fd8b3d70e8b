"""Long jobs: limits, and what the options cost

A mock service allows 60 requests and 8,000 tokens a second, by a sliding window or by a bucket, and
otherwise answers 429 with Retry-After. A pool of 16 makes 1,000 calls of 20 to 300 tokens through
httpx, with two throttles and `Retry(4)`. The share of the budget is the least time in which the
service could have taken those tokens, over the time that it was given them in.

The options are timed in a pool of 64, on calls that yield once to the event loop.
"""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import httpx
import uvloop

import pipeflow as pf

from . import limited_service as service
from .harness import Figure, compare, free_port, rate, server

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
