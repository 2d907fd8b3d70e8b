"""Relaying mail, and the paper's experiment

Against Postfix, smtp-source sends over 20 kept connections to a server that syncs each message
before its 250, relays it over 20 connections to smtp-sink, and logs both steps to a file. The time
runs until the sink has the last message. Postfix has its own configuration directory, no DNS, no
flow control and a connection cache; it needs root, and without that its rows are left out. Either
each server has one core and the source and sink the other, or the system places them all.

Alone, the relay empties its spool into Postfix's smtp-sink, and records each delivery with a sync;
aiosmtplib sends one message again and again from memory. Each has 20 connections, uvloop and one
core, and is timed from before it connects.

In the experiment the next hop takes 30 ms over each message. To compare the two ways of dealing,
with 1,000 messages and five processes as in the paper, it takes 10 ms plus 1 ms a kilobyte. Mixed
sizes are 1 KB (nine in ten) and 31 KB, shuffled: the same total as the identical 4 KB ones.
"""

import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from math import inf
from pathlib import Path

import uvloop

from pipeflow.servers.smtp import time_relay

from . import smtp_peers as peers
from .harness import (
    BIN,
    LOAD_CORE,
    PLOTS,
    SERVER_CORE,
    Figure,
    compare,
    free_port,
    pinned,
    server,
)

UNIT = "messages/s"
SMALL, LARGE = 4 << 10, 256 << 10
PROCESSES = (1, 2, 4, 8, 16)
GOALS = {4: 3.8, 16: 14}


def run():
    if os.geteuid() == 0:
        yield from against_postfix()
    yield from experiment()
    yield from speed()


def against_postfix():
    def ours(folder, port, hop):
        options = ["--relay", f"127.0.0.1:{hop}", "--processes", peers.CONNECTIONS, "--access-log"]
        return [BIN / "pipeflow", "serve", "smtp", "--port", port, "--spool", folder, *options]

    for pin, where in (True, "on one core"), (False, "on all cores"):
        with relaying(ours, pin) as pipeflow, relaying(peers.postfix_relay, pin) as postfix:
            yield from compare(
                f"4 KB, through receiver, spool and relay, {where}",
                lambda: pipeflow(10_000),
                {"Postfix": lambda: postfix(3000)},
                unit=UNIT,
                goals={"Postfix": 3},
            )


@contextmanager
def relaying(command_for, pin, *, signs=False):
    """Run a mail server and its next hop. Yields a function of a count, which gives the rate."""

    def placed(command):
        return pinned(LOAD_CORE, command) if pin else list(map(str, command))

    def arrived():
        last = os.pread(counts.fileno(), 100, max(os.fstat(counts.fileno()).st_size - 100, 0))
        return max(map(int, re.findall(rb"mesg=(\d+)", last)), default=0)

    def measure(count):
        total, began = arrived() + count, time.perf_counter()
        subprocess.run(placed(peers.smtp_source(port, count, SMALL)), check=True, timeout=120)
        while arrived() < total:
            if time.perf_counter() > began + 120:
                raise RuntimeError(f"{total - arrived()} messages did not arrive")
            time.sleep(0.005)
        return count / (time.perf_counter() - began)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # Postfix runs as its own user.
        counts, log = (
            stack.enter_context(open(folder / name, "w+b")) for name in ("counts", "log")
        )
        hop, port = free_port(), free_port()
        command = command_for(folder / "server", port, hop)
        stack.enter_context(server(command, port, pin=pin, stderr=log, start_new_session=True))
        if signs:
            require_signature(folder / "dump", port, hop)
        sink = placed(peers.smtp_sink(hop, "-c"))
        stack.enter_context(server(sink, hop, pin=False, stdout=counts))
        measure(500)
        yield measure


def require_signature(folder, port, hop):
    """A server that had failed to sign would be all the faster for it."""
    folder.mkdir()
    folder.chmod(0o777)
    with server(peers.smtp_sink(hop, "-d", f"{folder}/mail."), hop, pin=False):
        subprocess.run(list(map(str, peers.smtp_source(port, 1, SMALL))), check=True, timeout=30)
        deadline = time.monotonic() + 10
        while not any(b"DKIM-Signature:" in file.read_bytes() for file in folder.iterdir()):
            if time.monotonic() > deadline:
                raise RuntimeError("the mail was not signed")
            time.sleep(0.05)
        time.sleep(0.2)  # For the reply to that message.


def speed():
    port = free_port()
    sink = pinned(LOAD_CORE, peers.smtp_sink(port))
    with tempfile.TemporaryDirectory() as folder, server(sink, port, pin=False):

        def timed(role, count, argument):
            command = pinned(SERVER_CORE, peers.command(role, port, count, argument))
            return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

        def ours(count, size, role="relay"):
            def measure():
                with tempfile.TemporaryDirectory(dir=folder) as spool:
                    peers.fill(spool, count, size)
                    return timed(role, count, spool)

            return measure

        def versus(work, count, size, role="relay", goal=None):
            theirs = {"aiosmtplib, from memory": lambda: timed("aiosmtplib", count // 2, size)}
            goals = dict.fromkeys(theirs, goal) if goal else None
            return compare(work, ours(count, size, role), theirs, unit=UNIT, goals=goals)

        yield from versus("4 KB, from the spool", 8000, SMALL, goal=1.5)
        yield from versus("256 KB, from the spool", 400, LARGE, goal=1.5)
        yield from versus("4 KB, from the spool, on trio", 4000, SMALL, "relay-trio")

        deep = Path(folder) / "deep"
        peers.fill(deep, 100_000, SMALL)

        def from_deep():
            rate = timed("relay", 8000, deep)
            peers.fill(deep, 8000, SMALL)
            return rate

        yield from compare(
            "4 KB, from a spool of 100,000",
            from_deep,
            {"from a spool of 8,000": ours(8000, SMALL)},
            unit=UNIT,
            goals={"from a spool of 8,000": 0.9},
        )


def experiment():
    rates = {
        count: uvloop.run(time_relay([SMALL] * 70 * count, count, bandwidth=inf))
        for count in PROCESSES
    }
    for count, rate in rates.items():
        gain, goal = rate / rates[1], GOALS.get(count)
        work = f"{count} process{'es' * (count > 1)}, 30 ms at the next hop"
        value = f"{rate:.0f} messages/s, {gain:.1f}x one"
        yield Figure(work, value, f"{goal}x", gain >= goal) if goal else Figure(work, value)

    mixed = [1000] * 900 + [31_000] * 100
    random.Random(0).shuffle(mixed)
    seconds = {}
    for name, sizes in {"identical": [int(statistics.mean(mixed))] * 1000, "mixed": mixed}.items():
        turns, asking = seconds[name] = [
            len(sizes) / uvloop.run(time_relay(sizes, 5, round_robin=way, delay=0.01))
            for way in (True, False)
        ]
        yield Figure(
            f"1,000 messages of {name} sizes, 5 processes",
            f"deal secondary {asking:.2f} s, round robin {turns:.2f} s: {asking / turns - 1:+.0%}",
        )
    plot(rates, seconds)


def plot(rates, seconds):
    from matplotlib.figure import Figure as Drawing

    drawing = Drawing(figsize=(9, 3.6), layout="constrained")
    scaling, dealing = drawing.subplots(1, 2)
    gains = [rate / rates[1] for rate in rates.values()]
    scaling.plot(PROCESSES, PROCESSES, ":", color="grey", label="linear")
    scaling.plot(PROCESSES, gains, "o-", label="pipeflow relay")
    scaling.plot([4], [2], "s", label="the paper's client")
    for count, gain in list(zip(PROCESSES, gains, strict=True))[1:]:
        scaling.annotate(f"{gain:.1f}x", (count, gain), (-26, 5), textcoords="offset points")
    scaling.set(title="Next hop takes 30 ms a message", xticks=PROCESSES, ylim=(0, 18))
    scaling.set(xlabel="processes", ylabel="throughput, relative to one process")
    for way, (label, color) in enumerate([("round robin", "grey"), ("deal secondary", "C0")]):
        places = [place + 0.36 * way - 0.18 for place in range(len(seconds))]
        heights = [pair[way] for pair in seconds.values()]
        dealing.bar_label(dealing.bar(places, heights, 0.36, label=label, color=color), fmt="%.2f")
    dealing.set_xticks(range(len(seconds)), [f"{name} sizes" for name in seconds])
    dealing.set(title="1,000 messages, five processes", ylabel="seconds (less is better)")
    dealing.margins(y=0.25)
    for axes in (scaling, dealing):
        axes.legend(frameon=False, loc="upper left")
        axes.spines[["top", "right"]].set_visible(False)
    PLOTS.mkdir(exist_ok=True)
    drawing.savefig(PLOTS / "relay.png", dpi=110)
