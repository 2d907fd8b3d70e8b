"""When to look for a stall, and which pipeline to fail for it."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from time import perf_counter
from typing import Any, Final

from ...backend.loop import Timer
from ...errors import Stalled
from ...log import Logger
from ..dispatcher import SLICE
from ..stage import Stage
from ..states import StageState
from ..subpipeline import Subpipeline
from .analysis import (
    Waits,
    certain_among,
    closed_in_steps,
    has_deadline,
    has_users_frames,
    stalled_among,
    waits_on,
)

log = Logger("pipeflow")

INTERVAL: Final = 0.5
_SHARE: Final = 0.02  # of the time, at most, so a large run is swept less often


class StallWatch:
    """Sweeps a run for a partial stall, a slice at a time, as the run goes on.

    What a sweep sees is of many moments, so it only names suspects. A stall does not change, so it
    is always among them; and they are then judged at one moment. A wrong report would kill a
    healthy service, so users' stages are judged only when they have not moved for a whole sweep.
    """

    def __init__(
        self,
        root: Subpipeline,
        states: Callable[[list[Stage]], list[StageState]],
        advise: Callable[[list[StageState]], str],
    ) -> None:
        self.timer: Timer | None = None
        self._root = root
        self._states = states
        self._advise = advise
        self._sweep: Generator[None, None, None] | None = None
        self._last_seen: dict[Stage, Any] = {}
        self._has_warned = False

    def go_on_in(self, seconds: float | None = None) -> None:
        loop = self._root.engine.dispatcher.loop
        self.timer = loop.at(loop.time() + (seconds or INTERVAL), self._go_on)

    def _go_on(self) -> None:
        began = perf_counter()
        self._sweep = self._sweep or self._sweep_once()
        for _ in self._sweep:
            if perf_counter() - began > SLICE:
                break
        else:
            self._sweep = None
        if self._root.running:
            pause = (perf_counter() - began) / _SHARE
            self.go_on_in(pause if self._sweep else max(pause, INTERVAL))

    def _sweep_once(self) -> Generator[None, None, None]:
        waits: Waits = {}
        pipelines = [self._root]
        for pipeline in pipelines:
            pipelines += pipeline.children
            for stage in list(pipeline.stages):
                waits[stage] = waits_on(stage)
                yield
        suspects = yield from closed_in_steps(waits)
        self.judge(suspects)
        seen = {s: (s.counts(), s.shares and len(s.shares.holds)) for s in suspects}
        unmoved = [stage for stage in suspects if self._last_seen.get(stage) == seen[stage]]
        self._last_seen = seen
        self._report(certain_among(unmoved, has_deadline))
        self._warn(unmoved)

    def judge(self, suspects: Iterable[Stage]) -> None:
        """Report the stalls among `suspects` that are certain."""
        doubt = has_users_frames if self._root.engine.mode.patient else has_deadline
        self._report(certain_among(suspects, doubt))

    def _report(self, stalled: list[Stage]) -> None:
        """Fail the innermost pipeline that holds a whole stall, whose caller may cope."""
        within: dict[Subpipeline, list[Stage]] = defaultdict(list)
        for stage in stalled:
            for pipeline in stage.pipeline.lineage():
                within[pipeline].append(stage)
        for pipeline in sorted(within, key=lambda pipeline: -pipeline.depth):
            # Asked afresh: the failure of an inner one may have freed these.
            if stalled_among(within[pipeline], has_deadline):
                # With its callers and all that wait behind it, although of those we cannot be sure.
                outer = [stage for each in pipeline.lineage()[:0:-1] for stage in each.stages]
                pipeline.fail(self._error([*outer, *pipeline.all_stages()]))

    def _error(self, stages: list[Stage]) -> Stalled:
        states = self._states(stalled_among(stages, has_deadline))
        return Stalled(states, self._advise(states))

    def _warn(self, unmoved: list[Stage]) -> None:
        """What is left is not certain: other code could still end it."""
        if not self._has_warned and stalled_among(unmoved, has_deadline):
            self._has_warned = True
            log.warning("the pipeline may have stalled", report=str(self._error(unmoved)))
