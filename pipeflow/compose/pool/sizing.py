"""How a pool finds its own size. There is no I/O here, and no clock: the pool gives the times.

The knee is the number of calls that the service can work on at once. Below it, a call takes the
same time however many there are; above it, calls queue, and take longer in proportion. So

    knee = size * latency with no queue / latency now

and the pool keeps somewhat above that. Three things make this hold up in practice:

- The latency with no queue is measured, now and then, just below the knee. So a service that has
  become slower is told from one that has become smaller, and a standing queue never looks normal.
- A measurement lasts until its error is small, however uneven the calls, and the size moves only
  by what the error cannot explain. Everything is counted in calls, so any time scale will do.
- Failures count against the size only if they go away when it falls.
"""

from collections.abc import Generator
from math import ceil, copysign, exp, hypot, inf, log, sqrt
from typing import Final, TypeVar

from .sizing_samples import OUTAGE, FailureAlarm, Sample

T = TypeVar("T")

DEFAULT_LIMIT: Final = 1000
FIRST_SIZE: Final = 4
HEADROOM: Final = 1.45  # size over knee: about midway, as a ratio, from 0.9 to 2
PRECISE, ROUGH = 0.12, 0.2  # standard errors of a mean latency, as shares of it
DRIFT: Final = 0.05  # the error that no length of measurement removes, on a real machine
FEWEST_CALLS: Final = 8  # in a measurement
MOST_ROUNDS: Final = 12  # calls for each process in a measurement, unless they are very uneven
SHORTEST: Final = 0.01  # seconds in a measurement
LONGEST_REST: Final = 24  # measurements between two of the latency with no queue
PAUSE_ROUNDS: Final = 12  # latencies between measurements, while the size is steady
SPENT_ON_TRIES: Final = 0.02  # of calls may fail in finding whether capacity has grown
IN_DEMAND: Final = 0.1  # of the work is done with every process busy, or there are enough

STARTING: Final = "starting"
GROWING: Final = "more processes are doing more"
AT_KNEE: Final = "more processes would only queue"
CHECKING: Final = "trying fewer processes"
FAILING: Final = "calls fail with more processes"
ALL_FAILING: Final = "nearly every call fails"
SPARE: Final = "no work is waiting for a process"
SLOW_CONSUMER: Final = "results are waiting for the next stage"
HELD: Final = "some processes are held for long, and not counted"
AT_LIMIT: Final = "at max_processes"


# Part of the policy. It yields the count that the present sample must reach before it goes on.
Steps = Generator[float, None, T]


class Sizer:
    """Tell it what happens in a pool, and keep at most `size` processes busy. `reason` says why.

    When it sets `pause`, it can do without news for so many seconds, unless a call fails, or
    a record has to wait after none has had to.
    """

    def __init__(self, limit: int = DEFAULT_LIMIT) -> None:
        self.size, self.reason = min(FIRST_SIZE, limit), STARTING
        self.pause = 0.0
        self._limit = limit
        self._now = 0.0
        self._full_since = inf
        self._sample = Sample()
        self._settled = 0  # the size that the calls under way began at
        self._unqueued = Sample()  # calls at a size below the knee
        self._spread = 0.0
        self._alarm = FailureAlarm()
        self._ceiling = limit  # the most that did not make calls fail
        self._step = 1  # by which to try to raise it
        self._owed = 0.0  # calls to make before that, so that such tries fail few of all calls
        self._policy = self._steer()
        self._due = next(self._policy)

    @property
    def latency(self) -> float:
        """How long a call takes with no queue; 0 until that is known."""
        return self._unqueued.latency if self._unqueued.count else 0

    def filled(self, now: float) -> None:
        """A record waits because every process is busy. It does so until one finishes."""
        if now < self._full_since:
            self._full_since = now

    def finished(self, began: float, now: float) -> bool:
        """A process has finished with a record, well or badly. True if the size may be new."""
        sample, latency = self._sample, now - began
        sample.count += 1
        sample.seconds += latency
        sample.squares += latency * latency
        if self._full_since < now:
            sample.full += now - self._full_since
        self._full_since = inf
        if sample.count < self._due:
            return False
        self._now = now
        self._due = next(self._policy)
        return True

    def failed(self, began: float, now: float, *, retrying: bool = False) -> None:
        """A call has failed. Unless it is to be tried again, `finished` follows."""
        if self._alarm.rings(self._sample, began, now, retrying):
            self._now = now
            self._sample.alarming = True
            self._due = next(self._policy)

    def _steer(self) -> Steps[None]:
        """The whole policy. `held` pools the measurements at one size while they agree."""
        yield from self._climb(2)
        rest, rested, held = 1, 0, Sample()
        while True:
            size = self.size
            sample = yield from self._measure(PRECISE)
            if sample.alarming or self._alarm.is_creeping(sample.after(held, 1)):
                yield from self._back_off()
                held = Sample()
                continue
            self._alarm.doubt(sample)
            if sample.demand(size) < IN_DEMAND:
                self._spare(sample)
                held = Sample()
                continue
            is_confirmed = self._agree(sample, held)
            held = sample.after(held, 0.85) if is_confirmed else sample
            wanted = self._wanted(size, held)
            is_doubtful = wanted < 0.85 * size or (wanted > size and self._error(held) > 0.17)
            if is_doubtful and not is_confirmed:
                continue  # It may be luck, or one pause of the machine.
            rested += 1
            if rested >= rest or not 0.85 < min(wanted, self._ceiling) / size < 1.2:
                steady = yield from self._check(max(self._knee(size, held), wanted / 2))
                rest, rested = (
                    min(4 * rest, LONGEST_REST) if steady else 1 + (size <= 2 * FIRST_SIZE),
                    0,
                )
                self.size, wanted = size, self._wanted(size, held)
            surplus = sample.failures - self._alarm.usual.failing * sample.calls
            self._owed = max(self._owed + surplus / SPENT_ON_TRIES - sample.calls, 0)
            if self._ceiling < min(wanted, self._limit) and self._owed <= 0:
                yield from self._raise_ceiling(min(wanted, self._limit))
            self._resize(wanted)
            is_unbounded = self._ceiling == self._limit
            if is_unbounded and self.size > size and self._knee(size, held) > 0.9 * size:
                yield from self._climb(HEADROOM)
                rest = 1
            if self.size != size:
                held = Sample()
            elif rest > 2 and size > 2 * FIRST_SIZE and is_unbounded:
                self._pause(sample)

    def _climb(self, factor: float) -> Steps[None]:
        """Multiply the size until calls take longer."""
        last, doubted = Sample(), 0
        while True:
            size = self.size
            # All that follows is compared with the first.
            sample = yield from self._measure(ROUGH if self._unqueued.count else PRECISE)
            if sample.alarming:
                yield from self._back_off()
                if self._ceiling < self._limit:
                    return
                continue
            if not self._unqueued.count:
                self._alarm.expect(sample)
            elif sample.failing > 0.5 + self._alarm.usual.failing / 2:
                yield from self._back_off()  # The alarm was deafened by the first calls' failures.
                return
            elif last.count and sample.failing < last.failing + 0.1:
                self._alarm.expect(last)
            if (demand := sample.demand(size)) < IN_DEMAND:
                self._spare(sample)
                continue
            if not self._unqueued.count:
                self._unqueued = sample
            rise, error = log(sample.latency / self._unqueued.latency), self._error(sample)
            if rise < -2.5 * error:  # The first calls were slow, as those that connect are.
                self._unqueued, last = sample.after(self._unqueued, 0.1), Sample()
            elif rise > 0.15 + 2 * error:
                if size > 3 * FIRST_SIZE and doubted != size:
                    doubted = size  # Look again: the machine may have paused.
                    continue
                knee = size / min(exp(rise), self._largest_cut(4))
                self._resize(max(round(HEADROOM * knee), FIRST_SIZE if error > 0.1 else 2))
                return
            if last.count and last is not self._unqueued and sample.latency < 1.2 * last.latency:
                # Only now is it known that the last size was below the knee.
                self._unqueued, factor = last.after(self._unqueued, 1), 2
            last, step = sample, HEADROOM if rise > 0.15 + error / 2 else factor
            self._resize(ceil(size * min(step, 1 + demand)))
            if self.size == size:
                return

    def _check(self, knee: float) -> Steps[bool]:
        """Measure the latency with no queue afresh. True if it is as it was."""
        # Many failures were put down to the records. A deeper cut would show if that was wrong.
        share = 0.5 if self._alarm.usual.failing > 0.35 else 0.76
        self.size, self.reason = max(round(share * knee - 0.1), 1), CHECKING
        sample = yield from self._measure(PRECISE)
        if (
            sample.latency > self._unqueued.latency * (1 + 2 * self._error(sample))
            and not sample.alarming
        ):
            again = yield from self._measure(PRECISE)
            sample = again if again.alarming else min(sample, again, key=lambda one: one.latency)
        if sample.alarming:
            return False
        steady = self._agree(sample, self._unqueued)
        # If it has fallen, the last measurement may have had a queue, and so may this one.
        fell = log(self._unqueued.latency / sample.latency) > 1.3 * self._error(sample)
        # One that is a single measurement may have ended the climb only by being low by luck.
        weight = 0.3 if fell or self._unqueued.lasted else 0.7
        self._unqueued = sample.after(self._unqueued, weight) if steady else sample
        self._alarm.expect(sample)
        return steady and not fell

    def _back_off(self) -> Steps[None]:
        """Halve the size until the failures stop. If that makes no difference, go back."""
        start, self.reason = self.size, FAILING
        if start == self._ceiling < self._limit:
            self._ceiling = max(start * 9 // 10, 1)
            self._retreat(self._ceiling)
            failures = self._alarm.surplus - self._sample.failures
            if not (yield from self._measure(PRECISE)).alarming:
                self._owed, self._step = (self._alarm.surplus - failures) / SPENT_ON_TRIES, 1
                return
        more = yield from self._count_failures(self._sample.failing)
        if self._alarm.is_usual(more):
            return
        while self.size > 1:
            self._retreat(self.size // 2)
            fewer = yield from self._count_failures(more.failing)
            self._unqueued = self._unqueued if self._unqueued.count else fewer
            if fewer.fails_like(more):
                more = fewer.after(more, 1)
                break
            if self._alarm.is_usual(fewer):
                self._alarm.expect(fewer)
                self._ceiling, self._step = self.size, (self.size + 1) // 2
                yield from self._raise_ceiling(start, overshot=True)
                if self._ceiling == start:  # The failures have not come back.
                    self._ceiling = self._limit
                return
            more = fewer
        # The service is down, or still at work on calls that were given up. Wait for it.
        while more.failing > OUTAGE:
            self.reason = ALL_FAILING
            if (more := (yield from self._count_failures(1))).failing <= OUTAGE:
                more = yield from self._count_failures(1)
        self._alarm.usual, self.size = more, start

    def _raise_ceiling(self, wanted: int, *, overshot: bool = False) -> Steps[None]:
        """Try larger sizes: by growing steps until calls fail, and then by shrinking ones."""
        self.reason = FAILING
        while self._ceiling < wanted:
            failures = self._alarm.surplus
            self.size = min(self._ceiling + self._step, wanted)
            sample = yield from self._measure(ROUGH, least=30)
            if sample.alarming or not self._alarm.is_usual(sample, luck=2):
                overshot = True
                self._retreat(self._ceiling)
                yield from self._measure(ROUGH)
                self._owed = (self._alarm.surplus - failures) / SPENT_ON_TRIES
                if self._step <= max(self.size // 25, 1):
                    return
            else:
                self._ceiling = self.size
                overshot = overshot and self._step > self.size // 25
            self._step = (self._step + 1) // 2 if overshot else min(2 * self._step, self.size)

    def _spare(self, sample: Sample) -> None:
        """Work seldom waited. If it never did, let some spare processes go."""
        self.reason = SPARE
        if not sample.full:
            needed = ceil(2 * sample.seconds / sample.lasted) + FIRST_SIZE
            if needed < self.size:
                self.size = max(needed, self.size * 4 // 5)
            else:
                self._pause(sample)

    def _pause(self, sample: Sample) -> None:
        self.pause, self._settled = PAUSE_ROUNDS * max(sample.latency, SHORTEST), 0

    def _retreat(self, size: int) -> None:
        self.size, self._alarm.ignore_before = size, self._now

    def _knee(self, size: int, sample: Sample) -> float:
        """Where it seems to be, though no further from the size than one step should go."""
        return size / min(max(sample.latency / self._unqueued.latency, 1), self._largest_cut(2.5))

    def _largest_cut(self, usual: float) -> float:
        """With long calls among short ones, earlier measurements may have missed the long ones."""
        return HEADROOM if max(self._spread, self._sample.spread) > 1.8 else usual

    def _wanted(self, size: int, sample: Sample) -> int:
        """The size that `sample` calls for, by as much as its error cannot explain."""
        change = log(HEADROOM * min(self._unqueued.latency / sample.latency, 1))
        error = self._error(sample)
        # A small pool that is too small loses much, and learns slowly that it is.
        if abs(change) < (2 if change < 0 and size <= 6 else 1.3) * error:
            return size
        wanted = size * max(exp(change - copysign(error / 2, change)), 0.5)
        return max(round(min(wanted, size * (1 + sample.demand(size)))), 2)

    def _resize(self, wanted: int) -> None:
        size = min(wanted, self._ceiling)
        if wanted > self.size and self._alarm.usual.failing > 0.9:
            size, self.reason = self.size, ALL_FAILING
        elif size < wanted or size == self._limit:
            self.reason = AT_LIMIT if size == self._limit else FAILING
        else:
            self.reason = GROWING if size > 1.2 * self.size else AT_KNEE
        self.size = size

    def _error(self, sample: Sample, other: Sample | None = None) -> float:
        """The standard error of the ratio of two latencies."""
        other = other or self._unqueued
        spread = max(sample.spread, other.spread, self._spread)
        return hypot(sqrt(spread / max(sample.count, 1) + spread / max(other.count, 1)), DRIFT)

    def _agree(self, new: Sample, old: Sample) -> bool:
        return old.count > 0 and abs(log(new.latency / old.latency)) < 2.5 * self._error(new, old)

    def _begin(self, *, armed: bool = True) -> Sample:
        self._settled = self.size
        self._alarm.reset(armed)
        self._sample = Sample()
        return self._sample

    def _measure(self, error: float, least: int = FEWEST_CALLS) -> Steps[Sample]:
        """Watch the present size until its latency is known, or too many calls have failed."""
        size, until = self.size, self._now + self._alarm.delay * (self._ceiling < self._limit)
        if size != self._settled:
            # Calls that began at another size say nothing of this one.
            under_way = max(size, self._settled)
            sample = self._begin()
            yield under_way + size * self._spread / 2
            if sample.alarming:
                return sample
        sample, opened, until = self._begin(), self._now, max(until, self._now + SHORTEST)
        while not sample.alarming:
            spread = max(sample.spread, self._spread)
            precise = min(spread / error**2, MOST_ROUNDS * size * sqrt(max(spread, 1)))
            precise = max(precise, min(spread / PRECISE**2, 4 * size))
            enough = max(least * (1 + (spread > 0.02)), size * (1 + 2 * spread), precise)
            if sample.count >= enough and self._now >= until:
                sample.lasted = self._now - opened
                self._spread = max(sample.spread, 0.9 * self._spread)
                break
            yield max(enough, 1.25 * sample.count)
        return sample

    def _count_failures(self, share: float) -> Steps[Sample]:
        """Watch the present size for long enough to tell whether about this share of calls fail."""
        under_way = self._settled if self.size != self._settled else 0
        sample, until = self._begin(armed=False), self._now + self._alarm.delay
        while sample.count < under_way or (under_way and self._now < until and sample.failures < 9):
            yield sample.count + 1
        sample, until = self._begin(armed=False), self._now + self._alarm.delay
        enough = min(10 / max(share, 0.05), 200)
        while sample.failures < (20 if sample.failing > 0.8 else 60) and (
            self._now < until or sample.calls < max(enough, self.size, 60 * bool(sample.failures))
        ):
            yield sample.count + 4
        return sample
