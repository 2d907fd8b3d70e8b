"""Workers that are killed, stopped and started at random, and a count of what they did."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

POISON_EVERY = 5000

WORKER = """
import random, anyio
import pipeflow as pf
from pipeflow.stages import append_file
from pipeflow.stages import amqpread, kafkaread, redisread

async def work(record):
    await anyio.sleep(random.random() / 50)
    if int(record) % {poison} == 1:
        raise ValueError("poison")
    return record

flow = (
    {source}
    | pf.pool(pf.map(work), 8, ordered=False, on_error="isolate")
    | pf.batch(50, within=0.01)
    | pf.map("\\n".join)
    | append_file({out!r})
)
"""


def last_words(process, out):
    log = out.with_name(f"log-{out.name}").read_text()
    return f"a worker ended with status {process.returncode}:\n{log[-5000:]}"


class Workers:
    def __init__(self, stack, folder, source):
        self.faults = Counter()
        self._stack, self._folder, self._source = stack, folder, source
        self._chance = random.Random(9)
        self._started = 0
        self._running = [self._start() for _ in range(2)]

    def _start(self):
        self._started += 1
        name, backend = f"worker{self._started}", ("asyncio", "trio")[self._started % 2]
        out = self._folder / f"out-{self._started}"
        text = WORKER.format(source=self._source, out=str(out), poison=POISON_EVERY)
        (self._folder / f"{name}.py").write_text(text)
        command = [
            sys.executable,
            "-X",
            "faulthandler",
            "-m",
            "pipeflow",
            "run",
            f"{name}:flow",
            "--backend",
            backend,
        ]
        with out.with_name(f"log-{out.name}").open("w") as log:
            process = subprocess.Popen(command, stderr=log, cwd=self._folder)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process, out

    def disturb(self, *signals):
        """Soon after a worker has begun to write, end one, and start another."""
        before = self.handled().total()
        deadline = time.monotonic() + 30
        while self.handled().total() == before and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(self._chance.uniform(0.2, 1.5))
        for process, out in self._running:
            assert process.poll() is None, last_words(process, out)
        process, out = self._running.pop(self._chance.randrange(2))
        chosen = signals[self.faults.total() % len(signals)]
        had_begun = out.exists()
        process.send_signal(chosen)
        self.faults[chosen.name] += 1
        status = process.wait(60)
        assert status == 0 or chosen == signal.SIGKILL or not had_begun, last_words(process, out)
        self._running.append(self._start())

    def stop(self):
        for process, _ in self._running:
            process.terminate()
            process.wait(60)

    def handled(self):
        # A killed worker may have left half a line.
        outs = self._folder.glob("out-*")
        return Counter(int(line) for out in outs for line in out.read_text().split("\n")[:-1])

    def check(self, count, dead):
        """Says what happened, after asserting that nothing was lost."""
        handled, poison = self.handled(), set(range(1, count, POISON_EVERY))
        assert handled.keys() == set(range(count)) - poison
        assert set(map(int, dead)) == poison
        duplicates = handled.total() - len(handled)
        return f"\n{dict(self.faults)}: none of {count:,} lost, {duplicates} duplicates"


@contextmanager
def workers(folder, source):
    """`source` is the text of the expression that makes each one's first stage."""
    with ExitStack() as stack:
        yield Workers(stack, folder, source)


GROWTH = """
import re
import pipeflow as pf
from pipeflow.stages import amqpread, kafkaread, redisread

count, peaks = 0, []

async def work(record):
    global count
    count += 1
    if count % {tenth} == 0:
        # Not ru_maxrss, which begins at the parent's.
        with open("/proc/self/status") as status:
            peaks.append(int(re.search("VmHWM:(.*)kB", status.read())[1]) >> 10)

({source} | pf.pool(pf.map(work), 16, ordered=False)).run_sync()
print(count, peaks[1], peaks[-1])
"""


def memory_through(source, count):
    """A worker's peak MiB after a fifth of a backlog, and after all of it."""
    script = GROWTH.format(source=source, tenth=count // 10)
    handled, early, late = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert handled == count
    return early, late
