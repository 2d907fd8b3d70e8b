"""Many deadlines on one coarse timer.

A deadline is moved on every request and almost never reached. So moving it later is one
assignment: its owner stays in its slot, and is filed again when that slot comes round.
"""

import math
from abc import ABC, abstractmethod
from time import monotonic

from ..backend.reactor import Reactor, Timer

TICK = 0.05
NEVER = math.inf


class Timed(ABC):
    """Something that has deadlines."""

    __slots__ = ("_slot",)
    _slot: float

    @abstractmethod
    def _wake(self, now: float) -> None:
        """Act on the deadlines that have passed, and ask to be woken for the rest."""


class Clock:
    """Wakes each entry up to a tick late. It holds a timer only while it has entries."""

    __slots__ = ("_armed_for", "_slots", "_timer", "reactor")

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self._slots: dict[float, set[Timed]] = {}
        self._timer: Timer | None = None
        self._armed_for = NEVER

    def wake_by(self, timed: Timed, due: float) -> None:
        if due >= timed._slot:
            return
        self._unfile(timed)
        timed._slot = slot = math.ceil(due / TICK) * TICK
        self._slots.setdefault(slot, set()).add(timed)
        if slot < self._armed_for:
            self._arm(slot)

    def forget(self, timed: Timed) -> None:
        self._unfile(timed)
        if not self._slots:
            self._arm(NEVER)

    def _unfile(self, timed: Timed) -> None:
        if entries := self._slots.get(timed._slot):
            entries.discard(timed)
            if not entries:
                del self._slots[timed._slot]
        timed._slot = NEVER

    def _arm(self, slot: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._armed_for, self._timer = slot, None
        if slot != NEVER:
            # uvloop counts whole milliseconds, and would fire just short of the slot.
            self._timer = self.reactor.call_later(slot - monotonic() + 0.001, self._tick)

    def _tick(self) -> None:
        now = monotonic()
        woken = [each for slot, filed in self._slots.items() if slot <= now for each in filed]
        for timed in woken:
            self._unfile(timed)
        for timed in woken:
            timed._wake(now)
        self._arm(min(self._slots, default=NEVER))
