"""Finding the stages that can never go on.

A stage is live if it runs, awaits something other than `io`, has a deadline, or waits on a live
stage. The rest are stalled. That is certain, unless other code could still end one of their waits:
a task or a timer that the stage has started, or whoever has its cancel scope or its holds.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from math import inf
from typing import Any

import anyio

from ...backend.inspection import has_other_actors, has_timeout, used_by_other_tasks
from ..receipts import Claim
from ..stage import Stage
from ..states import State
from ..waiting import Sleeper

Waits = dict[Stage, list[Stage | None]]


def stalled_among(stages: Iterable[Stage], *may_wake: Callable[[Stage], bool]) -> list[Stage]:
    """Those of `stages` that wait only on one another, but for any that one of `may_wake` frees."""
    waits = {stage: waits_on(stage) for stage in stages}
    stuck = _closed(waits)
    return _closed({s: [] if any(test(s) for test in may_wake) else waits[s] for s in stuck})


def certain_among(stages: Iterable[Stage], *may_wake: Callable[[Stage], bool]) -> list[Stage]:
    stalled = stalled_among(stages, *may_wake, _may_be_woken_by_others)
    bells = (stage.awaiting[1] for stage in stalled if stage.awaiting)
    if any(bell and bell.reason in (State.RECEIPTS, State.POOL, State.CALL) for bell in bells):
        stalled = stalled_among(stalled, _has_given_out_holds)
    # Last, as it reads every task: one may have been given a stage's `io`, and be kept elsewhere.
    if owners := {id(stage.io): stage.task for stage in stalled if has_users_frames(stage)}:
        given_out = used_by_other_tasks(owners)
        for stage in stalled:
            stage.shared |= id(stage.io) in given_out
        return stalled_among(stalled, _may_be_woken_by_others)
    return stalled


def has_users_frames(stage: Stage) -> bool:
    """Whether it waits within code that is not a built-in's."""
    kind, bell = stage.node.call.declaration, stage.awaiting[1] if stage.awaiting else None
    if bell is not None and bell.reason == State.RECEIPTS and kind.only_waits:
        return False
    return not kind.stepped or (bell is not None and bell.reason == State.CALL)


def has_deadline(stage: Stage) -> bool:
    if stage.task is None:
        return False
    is_scoped = stage.host is not None and stage.has_entered_scope()
    if is_scoped and stage.dispatcher.as_task(stage.task, anyio.current_effective_deadline) != inf:
        return True
    return has_users_frames(stage) and has_timeout(stage.coroutine)


def _may_be_woken_by_others(stage: Stage) -> bool:
    if stage.shared or not has_users_frames(stage):
        return stage.shared
    return stage.has_entered_scope() or has_other_actors(stage.task, stage.coroutine)


def _has_given_out_holds(stage: Stage) -> bool:
    """A built-in with no effects has holds only in order to write its records later."""
    kind = stage.node.call.declaration
    is_private = kind.stepped and (kind.keeps_receipts or not (kind.effects or kind.outputs == 0))
    return stage.shares is not None and bool(stage.shares.holds) and not is_private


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


def waits_on(stage: Stage) -> list[Stage | None]:
    """The stages of which any one could wake `stage`. Empty if it needs none of them."""
    waiter, bell, deadline = stage.awaiting or (stage, None, inf)
    is_awake = not waiter.parked or (isinstance(waiter, Sleeper) and waiter.interrupted())
    if (is_awake and not stage.shared) or deadline != inf:
        return []
    if bell is not None:
        return [getattr(each, "_stage", each) for each in bell.ringers()] if bell.ringers else []
    watching = stage.streams.watcher is not None
    ends = [link.producer for link in stage.inputs if link.reader or (watching and link.watched)]
    ends += [link.consumer for link in stage.outputs if link.writer]
    return [None if end is None else end.owner for end in ends]


def holders_of(run: Any, wanted: Collection[Claim]) -> Iterator[Stage]:
    """The stages that have a share in any of these receipts, or such a record on an input."""
    for stage in run.root.all_stages():
        claims = [link.claim for link in stage.inputs if link.claim is not None] + stage.claims()
        if any(receipt in wanted for claim in claims for receipt in claim.receipts()):
            yield stage
