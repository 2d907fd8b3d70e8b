"""Having batches go out early, when others wait for their records and no more input can come."""

from collections.abc import Callable, Collection, Iterable
from math import inf
from typing import Any, Final

from ..backend.loop import Alarm
from .receipts import Claim
from .stage import Stage

_SOON: Final = 0.001
_LATER: Final = 0.025


def waiting_batches(
    run: Any, wanted: Collection[Claim], *, timed: bool = False, whole: bool = False
) -> list[Stage]:
    """The stages that can flush, and keep any of `wanted` while they wait for input.

    With `timed`, only those that also wait for a time. With `whole`, none unless they have all,
    but for results that a pool keeps until earlier ones have come.
    """
    stages, found = [], set()
    for stage in run.flushers:
        is_timed = stage.awaiting is not None and stage.awaiting[2] < inf
        is_waiting = stage.inputs[0].reader is not None and (is_timed or not timed)
        if is_waiting and (kept := _kept_by(stage, wanted)):
            stages.append(stage)
            found |= kept
    for pool in run.pools if whole and stages and len(found) < len(wanted) else ():
        if pool.collector.buffered and not pool.collector.due:
            found |= _kept_by(pool.collector.stage, wanted)
    return [] if whole and len(found) < len(wanted) else stages


def _kept_by(stage: Stage, wanted: Collection[Claim]) -> set[Claim]:
    return {part for claim in stage.claims() for part in claim.ancestry() if part in wanted}


class FlushRequest:
    """Flushes the stages that `find` gives, and looks again until `find` gives None.

    Records move on without a word to us, so it has to look; but not while they are moving.
    """

    def __init__(self, run: Any, find: Callable[[], Iterable[Stage] | None]) -> None:
        self._run, self._find = run, find
        self._alarm = Alarm(run.dispatcher.loop, self._look)
        self._pause = _SOON
        self._is_postponed = False

    def look_soon(self) -> None:
        """Look once a moment has passed with no further call of this."""
        if self._run.flushers:
            self._pause, self._is_postponed = _SOON, self._alarm.is_set
            self._alarm.ring_by(self._run.dispatcher.loop.time() + _SOON)

    def look_now(self) -> None:
        self._pause = _SOON
        self._look()

    def _look(self) -> None:
        is_postponed, self._is_postponed = self._is_postponed, False
        stages = () if is_postponed else self._find()
        if stages is not None and self._run.flushers:
            for stage in stages:
                stage.must_flush = True
                stage.nudge()
            self._alarm.ring_by(self._run.dispatcher.loop.time() + self._pause)
            self._pause = min(2 * self._pause, _LATER)
