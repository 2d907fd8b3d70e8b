"""The calls of the benchmark `cores`, apart from it so that a child imports only what they need."""

import asyncio
import time
from contextlib import nullcontext

PAGE_SIZE = 1000
CPU_SECONDS = 0.0004

nothing = nullcontext


def client(port):
    import httpx

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", limits=limits)


async def fetch(client, number):
    assert len((await client.get("/page")).raise_for_status().content) == PAGE_SIZE
    return number


async def handle(_, number):
    await asyncio.sleep(0.001)
    end = time.thread_time() + CPU_SECONDS
    while time.thread_time() < end:
        sum(range(500))
    return number
