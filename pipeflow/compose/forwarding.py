"""The work of stages that only pass records on, such as `fanout`, `deal` and `faninany`.

Such a stage says where each record goes, and `_Forwarder.run_now` moves it as far as it can go.
Where shortcuts are allowed its links call that, so that a record costs the stage no step.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Final

from ..core.dispatcher import MAX_DEPTH
from ..core.io import IO
from ..core.lifecycle import Life
from ..core.link import EMPTY, UNCONNECTED, Link
from ..core.stage import Stage
from ..core.states import State
from ..core.transfers import give_up_output, load, refusal
from ..core.waiting import Bell, Waiter

_RUNNING: Final = Life.RUNNING

Route = Callable[[Any], tuple[Any, Iterable[int]]]
Reroute = Callable[[int], Iterable[int] | None]


async def forward(
    io: IO[Any, Any], route: Route, reroute: Reroute, *, merges: bool = False
) -> None:
    """Write each record as `route(record)` says: what to write, and to which outputs in turn.

    For an output at end of file, `reroute(stream)` lists those to try instead; or gives None, to
    end the stage once the other outputs have had this record. With `merges`, records come from
    whichever input has one.
    """
    await _Forwarder(io._stage, route, reroute, merges).run()


class _Forwarder(Waiter):
    """The reader of the stage's inputs, and the writer of its outputs."""

    def __init__(self, stage: Stage, route: Route, reroute: Reroute, merges: bool) -> None:
        super().__init__(stage.dispatcher)
        self.parked = True
        self._stage, self._route, self._reroute, self._merges = stage, route, reroute, merges
        self._most_nested = MAX_DEPTH if stage.pipeline.engine.mode.fuse else 0
        self._tell = stage.io._tell
        self._source: Link | None = None  # whose record is being passed on
        self._target: Link | None = None  # which has that record now, or has yet to make room
        self._stream = 0  # its number
        self._before = -1  # how many it had consumed when it was given the record
        self._record: Any = None
        self._pending: deque[int] = deque()
        self._error: BaseException | None = None
        self._is_last = self._busy = self._done = False
        self._bell = Bell(self._wakers, State.INPUT)

    async def run(self) -> None:
        stage = self._stage
        stage.put_down(None)
        try:
            stage.streams.listen(self, to_all=self._merges)
            while True:
                await stage.let_loop_run()
                await stage.check()
                self.run_now(False, in_own_step=True)
                if self._done:
                    break
                await stage.wait(bell=self._bell)
            if self._error is not None:
                raise self._error
        finally:
            self._done = True
            stage.streams.listen(None, to_all=self._merges)
            if (target := self._target) is not None:
                target.set_writer(None)
                if target.record is not EMPTY and target.consumed == self._before:
                    give_up_output(target)

    def wake(self) -> None:
        self.run_now(False)

    def run_now(self, now: bool = True, *, in_own_step: bool = False) -> None:
        if self._busy or self._done:
            return None
        # A long chain would overflow the stack.
        if not in_own_step and self.dispatcher.forwarding >= self._most_nested:
            return self._bell.ring()
        dispatcher, stage, pending, tell = self.dispatcher, self._stage, self._pending, self._tell
        source, target = self._source, self._target
        dispatcher.forwarding += 1
        self._busy = True
        try:
            while stage.failure is None:
                if target is not None:
                    if target.record is not EMPTY:
                        target.set_writer(self)
                        break
                    if target.writer is not None:
                        target.set_writer(None)
                    if target.consumed == self._before:
                        self._try_others()
                    target = None
                if pending:
                    self._stream = stream = pending.popleft()
                    link = stage.outputs[stream]
                    if link.severed:
                        refusal(stage, stream, None, None)
                        self._try_others()
                        continue
                    if link.record is not EMPTY:
                        target, self._before = link, -1
                        pending.appendleft(stream)
                        continue
                    if tell is not None:
                        tell("output", stream, self._record)
                    before = link.consumed
                    if stage.shares is None:
                        link.put(self._record, stage.claim, now)
                    else:
                        link.hand_over(self._record, load(stage, None, None), now)
                    if link.consumed == before:
                        target, self._before = link, before
                        continue
                    if pending:
                        continue
                # With its outputs gone it must still consume a record that they have taken.
                if source is not None and not (self._is_last or stage.failure):
                    link, source, self._record, now = source, None, None, False
                    if stage.claim is not None:
                        stage.put_down(0)
                    if link.record is not EMPTY:
                        if tell is not None:
                            tell("consume", link.stream, link.record)
                        link.consume()
                if source is not None or stage.life is not _RUNNING:
                    self._done = True
                    break
                number = stage.streams.next_arrival(False) if self._merges else 0
                if number is None:
                    break
                link = stage.inputs[number] if number >= 0 else UNCONNECTED
                if link.record is EMPTY:
                    self._done = link.ended
                    if tell is not None and link.ended and not self._merges:
                        tell("input ended", 0, EMPTY)
                    break
                # It has one record at a time, so each can have the place of input 0's.
                stage.pick_up(0, source := link)
                if tell is not None:
                    tell("peek", number, link.record)
                self._record, streams = self._route(link.record)
                pending.extend(streams)
        except Exception as error:
            self._done, self._error = True, error
        self._source, self._target, self._busy = source, target, False
        dispatcher.forwarding -= 1
        return self._bell.ring() if self._done else None

    def _try_others(self) -> None:
        if self._tell is not None:
            self._tell("output ended", self._stream, EMPTY)
        self._is_last |= (others := self._reroute(self._stream)) is None
        self._pending.extend(others or ())

    def _wakers(self) -> Iterable[Stage]:
        if self._target is not None:
            ends = [self._target.consumer]
        else:
            ends = [link.producer for link in self._stage.inputs if link.reader or link.watched]
        return [end.owner for end in ends if end is not None]
