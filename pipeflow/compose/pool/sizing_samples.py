"""What a `Sizer` has measured: the latencies of some period, and failures against the usual."""

from dataclasses import dataclass
from math import inf, sqrt
from typing import Final

MOST_SPREAD: Final = 30.0  # so that one freak call cannot make a measurement endless
OUTAGE: Final = 0.98  # More failures than this are never taken as usual.
TOLERATED: Final = 0.02  # of calls may fail, beyond those that fail at any size


@dataclass(slots=True)
class Sample:
    """The records that finished in some period. Old ones fade, so the counts are not whole."""

    count: float = 0
    seconds: float = 0  # the sum of their latencies
    squares: float = 0
    failures: float = 0
    retries: float = 0
    full: float = 0  # seconds for which every process was busy
    lasted: float = 0
    alarming: bool = False  # It was cut short by failures.

    @property
    def latency(self) -> float:
        return self.seconds / self.count if self.seconds else 1e-9

    @property
    def spread(self) -> float:
        """The variance over the square of the mean: 0 for equal calls, 1 for exponential ones."""
        ratio = self.squares * self.count / self.seconds**2 if self.seconds else 1
        return min(max(ratio - 1, 0), MOST_SPREAD)

    @property
    def calls(self) -> float:
        return max(self.count + self.retries, self.failures, 1)

    @property
    def failing(self) -> float:
        return self.failures / self.calls

    def demand(self, size: int) -> float:
        """The share of the work that was done with every process busy."""
        return self.full * size / self.seconds if self.seconds else 0

    def fails_like(self, more: "Sample") -> bool:
        """Whether calls fail as often as in `more`, which had twice the processes."""
        return more.failing / 2 < self.failing < 0.8 and 1 - self.failing < 1.4 * (1 - more.failing)

    def after(self, older: "Sample", weight: float) -> "Sample":
        return Sample(
            self.count + weight * older.count,
            self.seconds + weight * older.seconds,
            self.squares + weight * older.squares,
            self.failures + weight * older.failures,
            self.retries + weight * older.retries,
            self.full + weight * older.full,
        )


class FailureAlarm:
    """Tells when more calls fail than usual. It is a cumulative sum, so a flood is told at once."""

    def __init__(self) -> None:
        self.usual = Sample()  # Its failures are those of any size: bad records, for instance.
        self.ignore_before = -inf  # Earlier calls were made at a size that has been given up.
        self.delay = 0.0  # how long a call takes to fail
        self.surplus = 0.0  # of failures over the usual, ever
        self.reset(armed=True)

    def reset(self, armed: bool) -> None:
        """A new sample begins."""
        usual = self.usual
        share = (usual.failures + 0.5) / (usual.count + usual.retries + 2)
        variance = share * (1 - share)
        margin = TOLERATED + variance / 5 + sqrt(variance / (usual.calls + 2))
        self._allowed = share + margin
        self._too_many = 2 + 4 * variance / margin if armed else inf
        self._excess = self._calls = 0.0

    def rings(self, sample: Sample, began: float, now: float, retrying: bool) -> bool:
        self.surplus += 1 - self.usual.failing
        if began <= self.ignore_before:
            return False
        if not retrying:
            self.delay += (now - began - self.delay) / 4
        sample.failures += 1
        sample.retries += retrying
        calls = sample.count + sample.retries
        self._excess = max(self._excess - self._allowed * (calls - self._calls), 0) + 1
        self._calls = calls
        return self._excess > self._too_many

    def is_usual(self, sample: Sample, luck: float = 0) -> bool:
        """`luck` is how many standard errors to allow besides."""
        allowed = self._allowed + luck * sqrt(self.usual.failing / sample.calls)
        return sample.failing <= min(allowed, OUTAGE)

    def is_creeping(self, sample: Sample) -> bool:
        """Whether a long sample shows a surplus that was too slight to ring."""
        share, usual = sample.failing, self.usual
        error = sqrt(share * (1 - share) / sample.calls + usual.failing / usual.calls)
        return share > min(usual.failing + TOLERATED + 2 * error, OUTAGE)

    def expect(self, sample: Sample) -> None:
        """Its failures were not for want of capacity."""
        before = self.usual
        self.doubt(sample)
        if self.usual is before:
            self.usual = sample.after(self.usual, 0.75)

    def doubt(self, sample: Sample) -> None:
        """Fewer failures than usual are believed at any size."""
        share = self.usual.failing
        if sample.failing < share - 3 * sqrt(share * (1.01 - share) / sample.calls):
            self.usual = sample
        elif not sample.failures and share * sample.calls < 1 + sample.calls / 50:
            self.usual = sample.after(self.usual, 0.7)
