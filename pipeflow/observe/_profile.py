"""Which stage took the time."""

from dataclasses import dataclass
from math import inf
from time import perf_counter

from ..core.dispatcher import PARKED
from ..core.stage import Stage
from ..core.states import counts_of
from ..graph.declaration import DISCARD, PASS
from ._watching import Watcher
from ._words import clip, title


@dataclass
class Row:
    """One stage of the flow; or all the stages of one name in its pools and subroutines."""

    name: str
    copies: int = 0
    taken: int = 0
    written: int = 0
    busy: float = 0.0  # seconds for which its code ran
    outside: float = 0.0  # seconds for which it awaited something other than its neighbours


class Profile(Watcher):
    """Times each stage: `run(plain=watch(profile))`, and then `print(profile)`.

    Time within `io` is not counted: it is the engine's, or a neighbour's.
    """

    def __init__(self) -> None:
        self._rows: dict[object, Row] = {}
        self._row_of: dict[Stage, Row] = {}
        self._away_since: dict[Stage, float] = {}
        self._in_engine: set[Stage] = set()
        self._current: Stage | None = None
        self._since = 0.0

    @property
    def rows(self) -> list[Row]:
        """The slowest first. A stage's records are counted when it ends."""
        return sorted(self._rows.values(), key=lambda row: -row.busy - row.outside)

    def began(self, stage: Stage) -> None:
        if stage.node.call is not DISCARD and stage.node.call is not PASS:
            name = title(stage.node)
            if stage.is_helper:
                row = next((row for row in self._rows.values() if row.name == name), None)
                if row is not None:
                    self._row_of[stage] = row
                    return
            row = self._rows.setdefault(name if stage.pipeline.depth else stage.node, Row(name))
            row.copies += 1
            self._row_of[stage] = row

    def before_step(self, stage: Stage) -> None:
        if stage in self._away_since:
            self._row_of[stage].outside += perf_counter() - self._away_since.pop(stage)
        self._current = stage if stage in self._row_of else None
        self._since = perf_counter()

    def in_engine(self, stage: Stage, inside: bool) -> None:
        now = perf_counter()
        if stage is not self._current:  # a task that the stage has shared its `io` with
            return
        if inside:
            self._row_of[stage].busy += now - self._since
            self._in_engine.add(stage)
        else:
            self._in_engine.discard(stage)
        self._since = perf_counter()

    def after_step(self, stage: Stage, signal: object) -> None:
        now, self._current = perf_counter(), None
        if (row := self._row_of.get(stage)) is None:
            return
        if stage not in self._in_engine:
            row.busy += now - self._since
        if stage.finished:
            del self._row_of[stage]
            self._in_engine.discard(stage)
            for _, taken, written in counts_of(stage):
                row.taken += taken
                row.written += written
        elif stage not in self._in_engine and _waits_outside(stage, signal):
            self._away_since[stage] = now

    def __str__(self) -> str:
        rows = self.rows
        total = sum(row.busy + row.outside for row in rows) or inf
        table = [("stage", "in", "out", "busy s", "outside s", "share")] + [
            (
                clip(row.name, 36) + (f" (x{row.copies:,})" if row.copies > 1 else ""),
                f"{row.taken:,}",
                f"{row.written:,}",
                f"{row.busy:.3f}",
                f"{row.outside:.3f}",
                f"{(row.busy + row.outside) / total:.0%}",
            )
            for row in rows
        ]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
        )


def _waits_outside(stage: Stage, signal: object) -> bool:
    if stage.awaiting is None:
        return signal is not PARKED
    bell = stage.awaiting[1]
    return bell is not None and bell.ringers is None
