"""Which trials to make: the counts that were asked for, any more that the knee needs, and auto."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

from .meter import Measurement
from .plan import AUTO, MAX_CLIENTS, MAX_PROCESSES, SECONDARY, SERVERS, BenchError, Trial
from .results import Curve, curves_of, next_count

MAX_FURTHER: Final = 12  # counts, for each curve
SETTLING_TRIPS: Final = 60
MAX_SETTLING: Final = 120.0
_UNKNOWN_KNEE: Final = 64

Measured = dict[Trial, list[Measurement]]


class Search:
    """`measure` makes some trials, each several times. `notes` tell where a search stopped."""

    def __init__(self, measure: Callable[[list[Trial]], Measured]) -> None:
        self._measure = measure
        self._measured: Measured = {}
        self.notes: list[str] = []

    def run(
        self, bases: list[Trial], counts: list[int], *, auto: bool, further: bool
    ) -> list[Curve]:
        """A curve for each of `bases`."""
        most = max(counts, default=_UNKNOWN_KNEE)
        self._measured = self._measure([_trial(each, n, most) for n in counts for each in bases])
        for base in bases:
            if further and counts:
                self._go_further(base, most)
            if auto and base.deal == SECONDARY:
                self._measured |= self._measure([self._auto_trial(base, most)])
        return curves_of(self._measured)

    def _curve(self, base: Trial) -> Curve | None:
        curves = curves_of(self._measured)
        return next((curve for curve in curves if curve.is_of(base)), None)

    def _go_further(self, base: Trial, most: int) -> None:
        for _ in range(MAX_FURTHER):
            count = (curve := self._curve(base)) and next_count(curve)
            if not count or count > min(
                MAX_PROCESSES, (base.clients or MAX_CLIENTS) // base.workers
            ):
                return
            try:
                self._measured |= self._measure([_trial(base, count, max(most, count))])
            except BenchError as error:
                # Nobody asked for this count, so it must not cost the figures that were asked for.
                self.notes.append(f"The search stopped {str(error).splitlines()[0]}")
                return

    def _auto_trial(self, base: Trial, most: int) -> Trial:
        round_trip = max(base.delay, base.duration / SETTLING_TRIPS)
        if curve := self._curve(base):
            first, most = curve.points[0], max(most, curve.choice.size)
            round_trip = first.size * base.workers / first.throughput
        settling = min(max(SETTLING_TRIPS * round_trip, base.duration / 2), MAX_SETTLING)
        return replace(_trial(base, 1, most), processes=AUTO, settling=settling, expected=most)


def _trial(base: Trial, count: int, most: int) -> Trial:
    """With enough clients for `most` processes, unless the user has said how many."""
    clients = base.clients
    if clients is None and base.target in SERVERS and base.target != "relay":
        # Connections fall to workers by chance, so some get fewer than their share.
        clients = min((2 if base.workers == 1 else 4) * most * base.workers, MAX_CLIENTS)
    return replace(base, processes=count, clients=clients)
