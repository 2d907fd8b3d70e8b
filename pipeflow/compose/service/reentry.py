"""A call that a service's own flow makes of it.

It works if some process is free to take it. If none ever can be, the caller's stage is part of a
stall, and must be seen to wait for the others.
"""

from collections.abc import Iterator
from math import inf
from typing import Final

from ...backend.loop import Alarm
from ...core.engine import Engine
from ...core.link import EMPTY
from ...core.stage import Stage
from ...core.stalls.analysis import holders_of
from ...core.states import State
from ...core.waiting import Bell
from ...graph.declaration import Delay
from ...log import Logger, RareWarnings
from .admission import Admission
from .calls import ServiceCall

log = Logger("pipeflow.service")

DOUBT_SECONDS: Final = 2.0


async def wait_from_within(run: Engine, line: Admission, call: ServiceCall) -> None:
    """Wait until `call` is woken, in a task that has the context of one of the flow's stages."""
    loop, current = run.dispatcher.loop, run.dispatcher.current
    for stage in run.root.all_stages() if current is None else [current]:
        if stage.task is loop.current_task():
            return await _wait_as(stage, line, call)
    # A stage has started this task, and may or may not be waiting for it.
    doubts = Alarm(loop, lambda: look(line.taken))
    seen = line.taken

    def look(taken: int) -> None:
        nonlocal seen
        doubts.ring_by(loop.time() + DOUBT_SECONDS)
        if taken != seen:
            seen = taken
        elif line.has(call):
            run.shared.setdefault(wait_from_within, RareWarnings(log)).warn(
                "the service may have stalled: it has called itself, and takes no calls",
                cure="give the inner calls a service of their own, or a timeout",
            )

    doubts.ring_by(loop.time() + DOUBT_SECONDS)
    try:
        await loop.sleep(call)
    finally:
        doubts.cancel()


async def _wait_as(stage: Stage, line: Admission, call: ServiceCall) -> None:
    def answerers() -> Iterator[Stage]:
        if call.deadline < inf:
            return
        if holders := list(_holders(stage.pipeline.engine, call)):
            yield from holders
        elif line.blocked_by is not None:
            yield line.blocked_by

    bell = Bell(answerers, State.CALL)
    call.resume = bell.ring
    while call.resume is not None:
        await stage.check()
        await stage.wait(bell=bell)
    await stage.check()


def _holders(run: Engine, call: ServiceCall) -> Iterator[Stage]:
    """The stages that must act before the call can go further."""
    for stage in holders_of(run, [call]):
        # A buffer wakes for more input too, but only the stages after it can move the call on.
        is_buffer = stage.node.call.delay is Delay.MAYBE_ANY and stage.node.call.declaration.stepped
        onward = [k.consumer for k in stage.outputs if is_buffer and k.record is not EMPTY]
        yield from [end.owner for end in onward if end is not None] or [stage]
