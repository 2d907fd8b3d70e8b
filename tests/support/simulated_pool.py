"""A pool and the service behind it, on a simulated clock."""

import heapq
import random
from collections import deque
from itertools import count

from pipeflow.compose.pool.sizing import SPARE, Sizer

# Each gives a delay whose mean is 1.
DELAYS = {
    "equal": lambda rng: 1.0,
    "uniform": lambda rng: rng.uniform(0.5, 1.5),
    "exponential": lambda rng: rng.expovariate(1),
    "lognormal": lambda rng: rng.lognormvariate(-0.32, 0.8),
    "mixed": lambda rng: (100 if rng.random() < 0.05 else 1) / 5.95,
}


class Simulation:
    """Times are in round trips, of `unit` seconds each. Attributes may be changed between runs.

    Past its capacity the service queues calls, or with `refusal` fails them after that long.
    `travel` is spent outside the service. `gap` gives the time that the source takes for a record.
    """

    def __init__(self, capacity, delays="exponential", seed=0, sizer=None, **settings):
        self.capacity, self.delay, self.rng = capacity, DELAYS[delays], random.Random(seed)
        self.sizer = sizer or Sizer()
        self.unit, self.slowness, self.travel, self.bad = 0.02, 1, 0, 0
        self.refusal = self.timeout = self.gap = None
        self.retries = 0
        assert settings.keys() <= vars(self).keys()
        vars(self).update(settings)
        self.now, self._events, self._order = 0.0, [], count()
        self._busy = self._serving = self._silent_until = 0
        self._full = False
        self._queue, self._offered = deque(), True

    def run(self, round_trips):
        """Go on for so long, and keep the figures of that period."""
        self.good = self.failures = self.work = 0
        self.sizes = {}  # the time spent at each
        end = self.now + round_trips
        self._deal()
        while self._events and self._events[0][0] <= end:
            when, _, action, arguments = heapq.heappop(self._events)
            self._advance(when)
            action(*arguments)
            self._deal()
        self._advance(end)
        self.throughput = self.good / round_trips
        # The share of the service that was at work: throughput over the best, without the luck.
        self.use = self.work / round_trips / self.capacity
        self.failing = self.failures / max(self.good + self.failures, 1)
        self.mean_size = sum(size * time for size, time in self.sizes.items()) / round_trips
        return self

    def freeze(self, round_trips):
        """The whole machine stops for so long."""
        self._events = [(when + round_trips, *rest) for when, *rest in self._events]
        self.now += round_trips
        return self

    def _advance(self, when):
        self.sizes[self.sizer.size] = self.sizes.get(self.sizer.size, 0) + when - self.now
        self.work += self._serving * (when - self.now)
        self.now = when

    def _later(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def _deal(self):
        while self._offered and self._busy < self.sizer.size:
            self._busy += 1
            if self.gap:
                self._offered = False
                self._later(self.gap(self.rng), setattr, self, "_offered", True)
            self._call(self.now, self.retries)
        if self._busy >= self.sizer.size and not self._full:
            self._full = True
            if self.sizer.reason == SPARE or self.now >= self._silent_until:
                self._silent_until = 0
                self.sizer.filled(self.now * self.unit)

    def _call(self, began, retries):
        call = [began, retries]
        if self.refusal is not None and self._serving >= self.capacity:
            self._later(self.refusal, self._answer, call, False)
            return
        if self.timeout is not None:
            self._later(self.timeout, self._answer, call, False)
        self._queue.append(call)
        self._serve()

    def _serve(self):
        # As most services do, it works even on calls whose callers have given up.
        while self._queue and self._serving < self.capacity:
            self._serving += 1
            delay = self.delay(self.rng) * self.slowness
            self._later(delay, self._served, self._queue.popleft())

    def _served(self, call):
        self._serving -= 1
        self._serve()
        good = self.rng.random() >= self.bad
        if self.travel:
            self._later(self.travel, self._answer, call, good)
        else:
            self._answer(call, good)

    def _answer(self, call, good):
        if not call:
            return
        began, retries = call
        call.clear()
        self.good += good
        if not good:
            self.failures += 1
            self._silent_until = 0
            self.sizer.failed(began * self.unit, self.now * self.unit, retrying=retries > 0)
            if retries:
                self._later(self.rng.uniform(0, 2), self._call, began, retries - 1)
                return
        self._busy -= 1
        self._full = False
        if self.now >= self._silent_until:
            self.sizer.finished(began * self.unit, self.now * self.unit)
        if self.sizer.pause:
            self._silent_until, self.sizer.pause = self.now + self.sizer.pause / self.unit, 0
