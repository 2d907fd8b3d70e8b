"""`service.stream`: a call whose results are read one by one, and whose work ends if it is left."""

from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any, Final, Generic

from ...core.engine import Engine
from ...core.link import EMPTY
from ...core.stage import Stage
from ...core.subpipeline import Subpipeline
from ...errors import Unfinished
from ...flow import Out
from ..pool.bypass import Bypass
from .calls import CallerLeft, Owner, ServiceCall

READ_AHEAD: Final = 16  # results that wait for the reader, before the call's process must wait too
MAX_UNREAD: Final = 4096  # ... and before a stage that is shared with other calls must
SHARED_GRACE: Final = 0.1  # seconds for a `@pf.stage` to finish with a record that nobody wants


class StreamCall(ServiceCall, Generic[Out]):
    """The iterator that the block of `service.stream` is given."""

    __slots__ = ("_has_left", "_is_reading", "on_room", "unread")
    bypass: Bypass

    def __init__(self, line: Owner, record: Any, context: Context) -> None:
        super().__init__(line, record, context)
        self._has_left = self._is_reading = False
        self.unread: deque[Out] = deque()
        self.on_room: Callable[[], None] | None = None

    @property
    def has_room(self) -> bool:
        limit = MAX_UNREAD if self.bypass.is_paced else READ_AHEAD
        return len(self.unread) < limit or self.settled

    def put(self, result: Any) -> None:
        if not (self.settled or self._has_left):
            self.unread.append(result)
            if (resume := self.resume) is not None:
                self.resume = None
                resume()
            elif len(self.unread) >= READ_AHEAD:
                self.bypass.is_full = True
                self.bypass.is_at_limit = len(self.unread) >= MAX_UNREAD - READ_AHEAD

    def make_room(self) -> None:
        self.bypass.is_full = self.bypass.is_at_limit = False
        self.bypass.release()
        on_room, self.on_room = self.on_room, None
        if on_room is not None:
            on_room()

    def __aiter__(self) -> "StreamCall[Out]":
        return self

    async def __anext__(self) -> Out:
        unread = self.unread
        while not unread:
            if self._has_left:
                raise Unfinished("the block of this stream has been left")
            if self.settled:
                self.raise_failure()
                raise StopAsyncIteration
            if self._is_reading:
                raise RuntimeError("another task is already reading this stream")
            self._is_reading = True
            try:
                await self.sleep(self)
            finally:
                self.resume, self._is_reading = None, False
        result = unread.popleft()
        if (self.bypass.is_full or self.on_room) and len(unread) <= READ_AHEAD // 2:
            self.make_room()
        return result

    def leave(self) -> None:
        self._has_left = True
        self.unread.clear()
        self.wake()
        if not self.settled and self.line.withdraw(self):
            self.line.note_giving_up(self)
        self.make_room()
        _cancel_work(self.line.run, self, {})


Progress = dict[Stage, tuple[int, int]]


def _cancel_work(run: Engine, call: ServiceCall, before: Progress) -> None:
    """Restart each stage that works for `call` alone. Look again, while any of it is left.

    A function of one record has nothing to lose. A `@pf.stage` may, so it is restarted only if it
    is still at work on the same record when it is next looked at.
    """
    if not (call.has_shares and run.root.running):
        return
    progress: Progress = {}
    for pipeline in _supervised_for(run.root, call.context):
        stateful = [s for s in pipeline.stages if not s.node.call.declaration.stateless]
        progress |= {stage: stage.counts() for stage in stateful}
        if all(_is_still_at_work(stage, before) for stage in stateful):
            pipeline.fail(CallerLeft(pipeline.issuer.name, Unfinished("the caller has left")))  # type: ignore[union-attr]
    loop = run.dispatcher.loop
    loop.at(loop.time() + SHARED_GRACE, lambda: _cancel_work(run, call, progress))


def _supervised_for(root: Subpipeline, context: Context) -> list[Subpipeline]:
    """The pipelines that a supervisor would restart, and that hold records of this context only."""
    found, pipelines = [], [root]
    for pipeline in pipelines:
        pipelines += pipeline.children
        if pipeline.isolated and pipeline.issuer and pipeline.issuer.call.declaration.hidden:
            claims = [claim for stage in pipeline.stages for claim in stage.claims()]
            if claims and not pipeline.cancelled and all(c.context is context for c in claims):
                found.append(pipeline)
    return found


def _is_still_at_work(stage: Stage, before: Progress) -> bool:
    # A built-in, such as one that writes a file, is never restarted for this.
    if stage.node.call.declaration.stepped or stage not in before:
        return False
    (taken, written), (taken_before, written_before) = stage.counts(), before[stage]
    is_held_up = written == written_before and any(k.record is not EMPTY for k in stage.outputs)
    return taken == taken_before and not is_held_up
