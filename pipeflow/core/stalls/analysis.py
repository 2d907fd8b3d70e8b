"""Finding the stages that can never go on.

A stage is live if it runs, awaits something other than `io`, has a deadline, has other tasks
that may use its `io`, or waits on a live stage. The rest are stalled. For the engine's own stages
that is certain. Of a stage whose `io` is in a user's hands, it is a guess.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from math import inf

import anyio

from ...backend.inspection import has_children, has_timeout, is_known_elsewhere, keepers_of_scopes
from ..stage import Stage
from ..waiting import Sleeper

Waits = dict[Stage, list[Stage | None]]


def stalled_among(
    stages: Iterable[Stage], may_wake: Callable[[Stage], bool], *, trust_shared: bool = True
) -> list[Stage]:
    """Those of `stages` that wait only on one another. `may_wake` has the last word."""
    waits = {stage: waits_on(stage, trust_shared=trust_shared) for stage in stages}
    return _closed({stage: [] if may_wake(stage) else waits[stage] for stage in _closed(waits)})


def is_users(stage: Stage) -> bool:
    """Whether code that we cannot see has its `io`, or one of its holds."""
    declaration = stage.node.call.declaration
    if not declaration.stepped:
        return True
    has_holds = stage.hand is not None and bool(stage.hand.holds)
    return has_holds and not declaration.function.__module__.startswith("pipeflow.")


def has_scope_deadline(stage: Stage) -> bool:
    if stage.host is None or stage.innermost_scope() is stage.quiet_scope:
        return False
    return stage.dispatcher.as_task(stage.task, anyio.current_effective_deadline) != inf


def seems_alive(stage: Stage) -> bool:
    """Search for anything of the user's that could wake the stage. This is slow."""
    if not is_users(stage):
        return False
    if stage.task is not None and (has_scope_deadline(stage) or has_timeout(stage.task)):
        return True
    holds = stage.hand.holds if stage.hand else ()
    things = [stage.io, *keepers_of_scopes(stage.coroutine), *holds]
    stage.shared = has_children(stage.task, stage.coroutine) or is_known_elsewhere(
        things, stage.coroutine
    )
    return stage.shared


def _closed(waits: Waits) -> list[Stage]:
    steps = closed_in_steps(waits)
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def closed_in_steps(waits: Waits) -> Generator[None, None, list[Stage]]:
    """The stages from which no chain of waits leads to a live one. It may be paused at a yield."""
    waiters: dict[Stage | None, list[Stage]] = defaultdict(list)
    for stage, others in waits.items():
        for other in others or [None]:
            waiters[other if other in waits else None].append(stage)
        yield
    live = dict.fromkeys(waiters[None])
    pending = list(live)
    for stage in pending:
        for waiter in waiters.get(stage, ()):
            if waiter not in live:
                live[waiter] = None
                pending.append(waiter)
        yield
    return [stage for stage in waits if stage not in live]


def waits_on(stage: Stage, *, trust_shared: bool = True) -> list[Stage | None]:
    """The stages of which any one could wake `stage`. Empty if it needs none of them."""
    waiter, bell, deadline = stage.awaiting or (stage, None, inf)
    if stage.shared:
        if trust_shared:
            return []
    elif not waiter.parked or (isinstance(waiter, Sleeper) and waiter.interrupted()):
        return []
    if deadline != inf:
        return []
    if bell is not None:
        return [getattr(each, "_stage", each) for each in bell.ringers()] if bell.ringers else []
    watching = stage.streams.watcher is not None
    ends = [link.producer for link in stage.inputs if link.reader or (watching and link.watched)]
    ends += [link.consumer for link in stage.outputs if link.writer]
    return [None if end is None else end.owner for end in ends]
