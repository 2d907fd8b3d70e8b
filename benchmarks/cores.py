"""Async calls on every core

64 calls are in flight, and their results are taken in order. pipeflow spreads them over a child
process for each core; streamable has one event loop. Both run on uvloop.
One job fetches 1 kB from nginx on loopback through httpx, and nginx shares the cores. The
other awaits a millisecond and then computes for 0.4 ms. Rates are by the clock, and include
starting the children, with bytecode cached.
"""

import compileall
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import streamable
import uvloop

import pipeflow as pf

from . import cores_work as work
from .harness import compare, free_port, rate, server
from .http import nginx

IN_FLIGHT = 64


async def ours(function, resource, count):
    stage = pf.map(function, resource=resource, executor="process")
    return await (pf.source(range(count)) | pf.pool(stage, IN_FLIGHT)).collect()


async def with_streamable(function, resource, count):
    async with resource() as client:
        results = streamable.stream(range(count)).map(
            partial(function, client), concurrency=IN_FLIGHT
        )
        return [result async for result in results]


def job(name, function, resource, count):
    def timed(contender):
        def checked():
            assert uvloop.run(contender(function, resource, count)) == list(range(count))

        return rate(count, checked)

    peers = {"streamable": timed(with_streamable)}
    return compare(name, timed(ours), peers, unit="calls/s", goals={"streamable": 1.5})


def run():
    for package in "pipeflow", "anyio", "httpx", "httpcore", "h11", "idna", "uvloop":
        compileall.compile_dir(Path(import_module(package).__file__).parent, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "page").write_bytes(b"x" * work.PAGE_SIZE)
        port = free_port()
        with server(nginx(Path(folder), port), port, pin=False):
            yield from job("httpx against nginx", work.fetch, partial(work.client, port), 8000)
    yield from job("A handler with 0.4 ms of CPU", work.handle, work.nothing, 12_000)
