"""Counting the records of every flow in the process: a server's own, and those of its app."""

import re
import threading
from collections import Counter
from typing import Any, Final

from anyio.lowlevel import checkpoint

from ...compose.enclosing import calls_in
from ...core.engine import LIVE, WATCHERS, Engine
from ...flow import Flow
from ...graph.declaration import Call

MAX_APP_LABELS: Final = 500
_STAGES_AT_ONCE: Final = 256
_OF_A_FUNCTION: Final = re.compile(r"\w+\([\w.<>]+\)")

# For each row of `Run.counts`, the records that were taken and written.
_Totals = dict[Any, tuple[int, int]]


class RecordCounts:
    """From when it is made until `close`. A flow may start and end in any thread."""

    def __init__(self, own: Engine | None) -> None:
        self._own = own
        self._mutex = threading.Lock()
        self._running: dict[Engine, None] = {}
        self._of_ended: Counter[tuple[str, ...]] = Counter()
        self._app_labels: set[str] = set()
        WATCHERS.append(self)
        for run in list(LIVE):
            self.on_launched(run)

    def close(self) -> None:
        WATCHERS.remove(self)

    def runs(self) -> list[Engine]:
        with self._mutex:
            return list(self._running)

    def on_launched(self, run: Engine) -> None:
        run.itemized.update(call for call in calls_in(run._nodes) if not _wraps(call))
        with self._mutex:
            self._running[run] = None

    def on_closed(self, run: Engine) -> None:
        with self._mutex:
            if run in self._running:
                del self._running[run]
                self._of_ended.update(self._series(run, run._counted))

    async def read(self) -> Counter[tuple[str, ...]]:
        with self._mutex:
            counts, runs = self._of_ended.copy(), list(self._running)
        for run in runs:
            try:
                totals = await _totals_of(run)
            except RuntimeError:
                continue  # Another thread has just changed it. It is counted next time.
            counts.update(self._series(run, totals))
        return counts

    def _series(self, run: Engine, totals: _Totals) -> Counter[tuple[str, ...]]:
        counts: Counter[tuple[str, ...]] = Counter()
        for key, (taken, written) in totals.items():
            name = key if isinstance(key, str) else key.name
            label = name if run is self._own else self.app_label(name)
            counts["records_taken_total", label] += taken
            counts["records_written_total", label] += written
            if (tally := run.tallies.get(key)) is not None:
                counts["records_failed_total", label] += tally.failed
                counts["retries_total", label] += tally.retries
        return counts

    def app_label(self, name: str) -> str:
        """An app may build a flow of what a client sent, so operands are left out."""
        label = name if _OF_A_FUNCTION.fullmatch(name) else re.split(r"[\s(]", name)[0]
        if len(self._app_labels) < MAX_APP_LABELS:
            self._app_labels.add(label)
        return label if label in self._app_labels else "other"


def _wraps(call: Call) -> bool:
    """If so, its name has the text of the stages within it, whose operands may be secret."""
    operands = *call.args, *call.kwargs.values()
    return call.inner is not None or any(isinstance(each, Flow) for each in operands)


async def _totals_of(run: Engine) -> _Totals:
    """`run.counts()`, without holding up the event loop while thousands of stages are visited.

    A stage that ends meanwhile keeps its counts, and is not in this copy of the ended ones'.
    """
    totals, stages = dict(run._counted), list(run.root.all_stages())
    for number, stage in enumerate(stages, 1):
        run._add_counts(stage, totals)
        if not number % _STAGES_AT_ONCE:
            await checkpoint()
    return totals
