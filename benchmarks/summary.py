"""The head of docs/performance.md, and the README's table: what matters most, and what is lost."""

import os
import platform
import re
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from .harness import ROUNDS

PEERS = (
    "aiohttp aiosmtpd aiostream anyio confluent-kafka faststream filelock granian h2corn pika "
    "quixstreams streamable trio uvicorn uvloop"
)


class Ratio(NamedTuple):
    section: str
    work: str
    peer: str
    value: float
    goal: float
    is_missed: bool


# Each job: its section, the start of its work, and the best known of its peers. The strongest peer
# is always shown too.
HEADLINES = {
    "Five `pf.map`s": ("engine", "`pf.map` chain", "streamable"),
    "Five hand-written stages": ("engine", "`@pf.stage` chain", "`asyncio.Queue(1)` tasks"),
    "An ordered pool of 16 trivial calls": ("engine", "`pf.pool` of 16 maps", "streamable"),
    "Calls through httpx, on two cores": ("cores", "httpx", "streamable"),
    "A service that batches into SQLite": ("embedding", "Service, batched", "streamable"),
    "Kafka: consume and commit": ("kafka", "Consume and commit", "FastStream, batch=True"),
    "Kafka: a handler of 10 ms, each key in order": ("kafka", "A handler of 10 ms", None),
    "RabbitMQ: consume and acknowledge": ("rabbitmq", "Consume and ack", "FastStream"),
    "Redis Streams: the same": ("redis_streams", "Consume and ack", "FastStream, batch=True"),
    "Filtering a log file": ("files", "`< log \\| locate", None),
    "HTTP/1.1: an app that awaits, no two replies alike": ("http", "the same, where", "uvicorn"),
    "HTTP/1.1: FastAPI": ("http", "FastAPI JSON", "uvicorn"),
    "HTTP/2: 16 connections of 10 streams": ("http", "HTTP/2, 16", "uvicorn"),
    "TCP: streamed lines": ("tcp", "xlate upper, streamed", None),
    "TCP: one line at a time": ("tcp", "xlate upper, round trips", "asyncio streams, uvloop"),
    "Mail: receive, sync to disk and relay": (
        "relay",
        "4 KB, through receiver, spool and relay, on all cores",
        "Postfix",
    ),
}

REASONS = """\
| Case | Reason |
| --- | --- |
| `@pf.stage`s, branches and joins | Each record crosses each link by itself, which costs two \
coroutine calls. Tasks with buffered queues handle a hundred records before they switch. |
| Pools and services of trivial calls | A record is dealt, waited for and collected, which costs \
a few microseconds. Beside a call that does real I/O, that is small. |
| Reading through `open()` | The source keeps a task of its own, so that a timeout in the reader \
cannot kill it. A chain of generators needs no such hand-over. |
| Very short flows; a connection for each line | Each run builds its stages and links, and sets \
up the means to cancel them. |
| Small replies over TCP and HTTP | System calls take half of the time or more, and the peer \
makes the same ones. The peer has no timeouts, or is written in C or Rust. |
| Built-in stages and Redis, beside a hand-written loop | The loop makes no function call for \
each step, and keeps no receipt for each record. |
| A crawl over HTTP; 1 MB files | The HTTP client, or the load generator, takes nearly all of the \
time. |
"""


def headlines(ratios):
    lines = ["| Job | pipeflow's speed, as a multiple of the peer's |", "| --- | --- |"]
    for job, row in HEADLINES.items():
        found = _find(ratios, *row)
        cells = "; ".join(
            f"**{ratio.value:.{2 + (ratio.value >= 100)}g}x** {ratio.peer}" for ratio in found
        )
        lines.append(f"| {job} | {cells or 'not measured'} |")
    return "\n".join(lines)


def _find(ratios, section, work, peer):
    """The ratios to the strongest peer and to `peer`, for the first such work."""
    rows = [r for r in ratios if r.section == section and r.work.startswith(work)]
    rows = sorted((r for r in rows if r.work == rows[0].work), key=lambda r: r.value)
    return rows[:1] + [r for r in rows[1:] if r.peer == peer]


def _build():
    flags = sysconfig.get_config_var("CONFIG_ARGS") or ""
    maker = re.search(r"packaged by ([\w-]+)", sys.version)
    how = "optimised" if "--enable-optimizations" in flags else "**not optimised**"
    return f"CPython {platform.python_version()} ({f'{maker[1]}, ' if maker else ''}{how})"


def introduction(ratios):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peers = ", ".join(f"{name} {version(name)}" for name in PEERS.split())
    misses = "\n".join(
        f"| {r.section} | {r.work} | {r.peer} | {r.value:.2f}x | {r.goal:g}x |"
        for r in ratios
        if r.is_missed
    )
    return f"""# Performance

Each job is measured beside the strongest thing that you might write or install instead. Above 1,
pipeflow is faster.

{headlines(ratios)}

## Why it loses where it does

{REASONS}
## Method

`make bench` writes this page. It fetches its Python with micromamba, and uses only loopback. It
needs Debian's `wrk`, `nghttp2-client`, `nginx`, `postfix`, `opendkim`, `postgresql`, `redis-server`
and `rabbitmq-server`.

Each contender runs once a round, in turn, for at least {ROUNDS} rounds. A ratio is the median of
the rounds' ratios. Servers and their load are pinned to different cores. The machine is shared, so
expect about a tenth either way. While its host is busy, a server's ratio can move by half or more.

Measured on {os.cpu_count()} cores of {processor[1] if processor else platform.machine()}, with
{_build()} on {platform.system()}; {peers}.

## Goals that are missed

| Benchmark | Work | Peer | Ratio | Goal |
| --- | --- | --- | --- | --- |
{misses}

![Each ratio that has a goal](images/goals.png)

"""
