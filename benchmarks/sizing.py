"""Pools that size themselves

A pool calls a service over loopback. The service runs in a process of its own, works on a fixed
number of calls at once, and takes an exponentially distributed time with a mean of 30 ms for each.
Past its capacity it queues calls, or refuses them at once. Each contender has 100 round trips to
settle, and is measured over the next 100. The best fixed count is the capacity where the service
refuses, and a quarter more where it queues. AIMD is a limit that rises by one for each round of
successes, and halves at a failure or when the mean latency is twice what it is told is usual. The
contenders for one service run at once, each against a copy of it, except at the largest capacity.
The last rows compare the CPU time of `auto` and of a fixed pool.
"""

import asyncio
import itertools
import sys
import time
from collections import Counter, defaultdict

import pipeflow as pf
from pipeflow.bench.plan import Trial
from pipeflow.bench.service import delays

from .harness import PLOTS, Comparison, Figure, compare, free_port, server

TRIP = 0.03
SETTLE, MEASURE = 100, 100
CHANGES = (40, 20, 40, 80)


async def serve(port):
    """A request names a copy of the service, and gives its capacity and whether it refuses."""
    busy, queues = Counter(), {}
    times = defaultdict(lambda: delays(Trial(target="", processes=1, delay=TRIP, uneven=True)))

    async def handle(reader, writer):
        while line := await reader.readline():
            name, capacity, refuses = line.split()
            queue, turn = queues.setdefault(name, []), asyncio.Event()
            if refuses == b"1" and busy[name] >= int(capacity):
                writer.write(b"no\n")
                continue
            queue.append(turn)
            admit(name, int(capacity))
            await turn.wait()
            await asyncio.sleep(next(times[name]))
            busy[name] -= 1
            admit(name, capacities[name])
            writer.write(b"ok\n")

    def admit(name, capacity):
        capacities[name] = capacity
        while queues[name] and busy[name] < capacity:
            busy[name] += 1
            queues[name].pop(0).set()

    capacities = {}
    await (await asyncio.start_server(handle, "127.0.0.1", port, backlog=2048)).serve_forever()


class Contender:
    """A pool of `processes`, which may be "auto" or "AIMD", with its own copy of the service."""

    _names = itertools.count()

    def __init__(self, processes, port, capacity, refuses):
        self.processes, self.port, self.capacity, self.refuses = processes, port, capacity, refuses
        self.name, self.idle, self.tally = next(self._names), [], Counter()
        self.limit, self.at_once, self.cut_at, self.latency = 4.0, 0, 0.0, TRIP
        self.room = asyncio.Condition()

    async def call(self, record):
        reader, writer = self.idle.pop() if self.idle else await self.connect()
        try:
            writer.write(b"%d %d %d\n" % (self.name, self.capacity, self.refuses))
            reply = await reader.readline()
        finally:
            self.idle.append((reader, writer))
        self.tally[reply] += 1
        if reply != b"ok\n":
            raise ConnectionRefusedError

    async def connect(self):
        return await asyncio.open_connection("127.0.0.1", self.port)

    async def call_by_aimd(self, record):
        async with self.room:
            await self.room.wait_for(lambda: self.at_once < int(self.limit))
        self.at_once += 1
        began, is_good = time.monotonic(), False
        try:
            await self.call(record)
            self.latency += (time.monotonic() - began - self.latency) / max(self.limit, 16)
            is_good = self.latency < 2 * TRIP
        finally:
            self.at_once -= 1
            if is_good:
                self.limit += 1 / self.limit
            elif began > self.cut_at:  # once for each round
                self.limit, self.cut_at = max(self.limit / 2, 1), time.monotonic()
                self.latency = min(self.latency, 1.5 * TRIP)
            async with self.room:
                self.room.notify(max(int(self.limit) - self.at_once, 0))

    async def run(self, capacities, trips):
        """A row for each round trip: the size, and the calls that succeeded and that failed."""
        is_aimd = self.processes == "AIMD"
        call = self.call_by_aimd if is_aimd else self.call
        retry = pf.Retry(10**9, delay=TRIP, max_delay=TRIP)
        pool = pf.pool(pf.map(call, retry=retry), 1000 if is_aimd else self.processes, False)
        rows, began = [], time.monotonic()
        async with (pf.source(itertools.count()) | pool).start() as run:
            for trip in range(trips * len(capacities)):
                self.capacity = capacities[trip // trips]
                await asyncio.sleep(began + (trip + 1) * TRIP - time.monotonic())
                (dealer,) = run._engine.pools
                size = int(self.limit) if is_aimd else dealer.size
                rows.append((size, self.tally.pop(b"ok\n", 0), self.tally.pop(b"no\n", 0)))
            run.cancel()
        for _, writer in self.idle:
            writer.close()
        return rows


def race(port, contenders, capacities, refuses, trips):
    async def together(some):
        runs = (Contender(n, port, capacities[0], refuses).run(capacities, trips) for n in some)
        return dict(zip(some, await asyncio.gather(*runs), strict=True))

    groups = [[each] for each in contenders] if max(capacities) > 100 else [contenders]
    return {n: rows for some in groups for n, rows in asyncio.run(together(some)).items()}


def steady(port, capacity, refuses):
    best = capacity if refuses else capacity * 5 // 4
    peers = {best: f"the best fixed count, {best}", 10: "10", 100: "100", "AIMD": "AIMD"}
    results = race(port, ["auto", *peers], [capacity], refuses, SETTLE + MEASURE)
    totals = {n: list(map(sum, zip(*rows[SETTLE:], strict=True))) for n, rows in results.items()}
    rates = {n: good / (MEASURE * TRIP) for n, (_, good, _) in totals.items()}
    work = f"capacity {capacity}, {'refusing' if refuses else 'queueing'}"
    for n, peer in peers.items():
        ours, goal = rates["auto"], 0.9 if n == best else None
        yield Comparison(work, peer, ours, rates[n], ours / rates[n], "calls/s", goal)
    size, good, bad = totals["auto"]
    if refuses:
        shares = (f"{n}: {no / (ok + no):.1%}" for n, (_, ok, no) in totals.items())
        yield Figure(
            f"{work}: calls that fail", ", ".join(shares), "auto under 5%", bad < good / 19
        )
    else:
        value = f"auto: {size / MEASURE:.0f}, AIMD: {totals['AIMD'][0] / MEASURE:.0f}"
        goal = f"auto at most {2 * capacity}"
        yield Figure(f"{work}: mean size", value, goal, size / MEASURE <= 2 * capacity)


def draw(port):
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(10, 6), dpi=110, layout="constrained")
    styles = {"auto": "#0072b2", "AIMD": "#d55e00", 10: "#009e73", 100: "#cc79a7"}
    capacity = [each for each in CHANGES for _ in range(SETTLE)]
    for refuses, (sizes, rates) in enumerate(picture.subplots(2, 2, sharex=True).T):
        results = race(port, list(styles), CHANGES, refuses, SETTLE)
        sizes.plot(capacity, "k:", label="capacity")
        rates.plot([each / TRIP for each in capacity], "k:")
        for n, rows in results.items():
            sizes.plot([row[0] for row in rows], color=styles[n], label=str(n))
            trips = range(0, len(rows), 10)
            means = [sum(row[1] for row in rows[at : at + 10]) / (10 * TRIP) for at in trips]
            rates.plot([at + 5 for at in trips], means, color=styles[n])
        sizes.set(title=f"A service that {'refuses' if refuses else 'queues'}", ylabel="processes")
        rates.set(xlabel="round trips", ylabel="good calls a second")
        for axes in sizes, rates:
            axes.set_ylim(0)
            axes.spines[["top", "right"]].set_visible(False)
    picture.legend(*sizes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    picture.savefig(PLOTS / "sizing.png")


def per_cpu_second(function, processes, count):
    def measure():
        began = time.process_time()
        pool = pf.pool(pf.map(function), processes, max_processes=64)
        asyncio.run((pf.source(range(count)) | pool).run())
        return count / (time.process_time() - began)

    return measure


async def wait(record):
    await asyncio.sleep(0.002)


def cost():
    for work, function, fixed, count in [
        ("calls that wait 2 ms", wait, 64, 60_000),
        ("calls that do nothing", abs, 64, 200_000),
    ]:
        yield from compare(
            work,
            per_cpu_second(function, "auto", count),
            {"a fixed pool": per_cpu_second(function, fixed, count)},
            unit="records a CPU second",
            goals={"a fixed pool": 1 / 1.1},
        )


def run():
    port = free_port()
    with server([sys.executable, "-m", __name__, port], port):
        for capacity, refuses in (4, False), (40, False), (400, False), (4, True), (40, True):
            yield from steady(port, capacity, refuses)
        draw(port)
    yield from cost()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
