"""What the Kafka and RabbitMQ benchmarks share."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import uvloop

from .harness import LOAD_CORE, pinned

# The tests' private brokers serve here too.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

UNIT = "records per CPU second"


def order(number):
    fields = {"id": number, "customer": "ann@example.org", "item": "fig", "cents": 3}
    return json.dumps(fields | {"note": "x" * 20}, separators=(",", ":")).encode()


class Till:
    """Adds up `count` orders, and times them from the first to the last."""

    def __init__(self, count, clock=time.process_time):
        self.left, self.cents, self.seconds = count, 0, None
        self.on_done = lambda: None
        self._count, self._clock, self._began = count, clock, None

    def add(self, order):
        if self._began is None:
            self._began = self._clock()
        self.cents += order["cents"]
        self.left -= 1
        if not self.left:
            self.seconds = self._clock() - self._began
            self.on_done()

    @property
    def rate(self):
        assert self.cents == 3 * self._count
        return self._count / self.seconds


def in_own_process(module, *arguments):
    """Run a contender, which prints its rate."""
    command = pinned(LOAD_CORE, [sys.executable, "-m", module, *arguments])
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=100).stdout)


def serve(broker, till):
    """Run a broker of FastStream's until the till is full."""

    async def job():
        done = asyncio.Event()
        till.on_done = done.set
        await broker.start()
        await done.wait()
        await broker.stop()

    uvloop.run(job())
