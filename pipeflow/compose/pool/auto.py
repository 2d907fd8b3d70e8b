"""The `deal` stage of a pool that sizes itself: it times the records, and obeys a `Sizer`.

Timing costs about as much as dealing does. So it is paused while there is little to learn: while
the size is steady, or while no record has to wait.
"""

from collections.abc import Iterator
from math import inf
from typing import Any, Final

from ...backend.loop import Alarm
from ...core.link import EMPTY, Link
from ...core.stage import Stage
from ...log import Logger
from .collector import Collector, Outbox
from .dealer import Dealer, Process
from .settings import PoolSettings
from .sizing import HELD, SLOW_CONSUMER, SPARE, STARTING, Sizer

log = Logger("pipeflow.pool.size")

# A record that is finished sooner was filtered out or put in a batch, or needed only the processor.
INSTANT: Final = 1e-4
_ENOUGH_INSTANTS: Final = 100  # one at a time, to show that nothing needs timing
_STUCK: Final = 10  # times the usual latency
_BURST: Final = 3  # new processes for each that is held, while nothing at all finishes


class TimedProcess(Process):
    """While `is_watched`, it is either being timed or held: neither timed nor counted."""

    __slots__ = ("began", "has_failed", "is_held")
    dealer: "AutoDealer"

    def __init__(self, dealer: Dealer, stream: int, inbox: Link, outbox: Outbox | None) -> None:
        super().__init__(dealer, stream, inbox, outbox)
        self.began = 0.0
        self.has_failed = self.is_held = False

    def note_finish(self) -> None:
        dealer, began = self.dealer, self.began
        self.began = now = dealer.time()  # of the next record with its key, if there is one
        self.is_watched = dealer.is_timing and self.key in dealer.turns.waiting
        if self.is_held:
            self.is_held = False
            dealer.held -= 1
            dealer.resize()
        elif now - began > INSTANT or self.has_failed:
            if dealer.sizer.finished(began, now) or dealer.held:
                dealer.resize()
        else:
            dealer.note_instant()
        self.has_failed = False

    def note_failure(self, retrying: bool, finished: bool) -> None:
        dealer = self.dealer
        dealer.resume_timing()
        if not self.busy or self.is_held or (finished and self.has_failed):
            return
        # What fails at once, with no other call under way, cannot have failed for overload.
        if (now := dealer.time()) - self.began > INSTANT or dealer.busy > 1:
            self.has_failed = self.has_failed or not retrying
            dealer.sizer.failed(self.began, now, retrying=retrying)
            if finished:  # It may now rest with the record in hand, as a refused connection does.
                dealer.sizer.finished(self.began, now)
                self.hold()
            dealer.resize()

    def hold(self) -> None:
        self.is_held = self.is_watched = True
        self.dealer.held += 1


class AutoDealer(Dealer):
    process_type = TimedProcess

    def __init__(self, settings: PoolSettings, collector: Collector) -> None:
        super().__init__(settings, collector)
        loop = self.dispatcher.loop
        self.sizer = Sizer(settings.limit)
        self.room = self.sizer.size
        self.held = 0
        self.time = loop.fine_time
        self.is_timing = self.notes_full = True
        self._take_free = self._take_timed
        self._instants = 0
        self._shrunk_from = 0
        self._behind_since = inf  # when results began to wait for the consumer
        self._resuming = Alarm(loop, self._resume_and_deal)
        self._impatience = Alarm(loop, self._discount_held)
        self._unblocking = Alarm(loop, self._unblock)

    @property
    def busy(self) -> int:
        return len(self.processes) - len(self.free)

    @property
    def size(self) -> int:
        return self.sizer.size if self.settings.patience is None else self.room

    @property
    def idle(self) -> int:
        return min(max(self.room - self.busy, 0), self.size)

    @property
    def reason(self) -> str:
        reason = self.sizer.reason
        if self.held and self.settings.patience is not None:
            return HELD
        if reason == SPARE and self._behind_since < inf:
            return SLOW_CONSUMER
        return SPARE if reason == STARTING and not self.is_timing else reason

    async def run(self, stage: Stage) -> None:
        try:
            await super().run(stage)
        finally:
            for alarm in self._resuming, self._impatience, self._unblocking:
                alarm.cancel()

    def resize(self, extra: int = 0) -> None:
        if pause := self.sizer.pause:
            self.sizer.pause = 0
            self._pause_timing(
                min(pause, self.settings.patience or inf), self.sizer.reason == SPARE
            )
        room = min(self.sizer.size + self.held + extra, self.settings.limit)
        if room != self.room:
            if not extra:
                self._shrunk_from = max(self.room, self._shrunk_from) if room < self.room else 0
            self.room = room
            log.debug("pool resized", size=self.size, reason=self.reason)

    # Timing

    def note_instant(self) -> None:
        self._instants = self._instants + 1 if self.busy == 1 else 0
        if self._instants >= _ENOUGH_INSTANTS:
            self._pause_timing(inf, until_full=True)

    def resume_timing(self) -> None:
        if not self.is_timing:
            self.is_timing = self.notes_full = True
            self._take_free, self._instants, now = self._take_timed, 0, self.time()
            self._resuming.cancel()
            for process in self._counted():
                if not process.is_watched:
                    process.began, process.is_watched = now, True

    def _pause_timing(self, seconds: float, until_full: bool) -> None:
        self.is_timing, self.notes_full, self._take_free = False, until_full, self.free.pop
        self._resuming.ring_by(self.dispatcher.loop.time() + seconds)

    def _resume_and_deal(self) -> None:
        self.resume_timing()
        self.deal()

    def _take_timed(self) -> Process:
        process: Any = self.free.pop()
        process.began, process.is_watched = self.time(), True
        return process  # type: ignore[no-any-return]

    def _start(self) -> Process:
        process: Any = super()._start()
        process.pipeline.on_call_failed = process.note_failure
        process.began, process.is_watched = self.time(), self.is_timing
        return process  # type: ignore[no-any-return]

    def _note_full(self) -> None:
        self.resume_timing()
        now, loop = self.time(), self.dispatcher.loop
        if self.collector.is_waiting_for_consumer:
            self._behind_since = min(self._behind_since, now)
        else:
            self._behind_since = inf
        if now - self._behind_since < INSTANT:
            self.sizer.filled(now)
        if self._shrunk_from and (latency := self.sizer.latency):
            self._unblocking.ring_by(loop.time() + _STUCK * latency)
        if (patience := self.settings.patience) is not None:
            self._impatience.ring_by(loop.time() + patience / 4)

    # Processes that stay busy

    def _counted(self) -> Iterator[Any]:
        processes: Any = self.processes
        return (process for process in processes if process.busy and not process.is_held)

    def _unblock(self) -> None:
        """After a shrink, calls that hang may be all that is left. Let a few others by."""
        since, size = self.time() - _STUCK * self.sizer.latency / 2, self.sizer.size
        if self.is_timing and all(process.began <= since for process in self._counted()):
            room = min(self.busy + size // 4 + 1, self._shrunk_from)
            self.resize(max(room - size - self.held, 0))
        self.deal()

    def _discount_held(self) -> None:
        assert self.settings.patience is not None
        if self.is_timing and self.inputs[0].record is not EMPTY:
            since = self.time() - self.settings.patience
            for process in self._counted():
                if process.began <= since:
                    process.hold()
            self.resize(_BURST * self.held if self.held == self.busy else 0)
            self.deal()
