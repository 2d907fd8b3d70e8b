"""What a stall report says under its list of stages: the cycle of waits, and the cure."""

from collections.abc import Iterator, Sequence

from ...core.link import EMPTY
from ...core.stage import Stage
from ...core.stalls.analysis import waits_on
from ...core.states import StageState, State
from ...core.subpipeline import Subpipeline
from ...graph.declaration import Delay
from ...graph.graph import Connector, Node, Port
from ...log import Logger
from .._words import brief
from .cure import MAX_STAGES, cure, cure_lines
from .cycles import Wait, describe, find_cycle
from .roles import scenario_of

log = Logger("pipeflow")


def advise(states: Sequence[StageState]) -> str:
    try:
        cycle = _cycle(states)
        if not cycle:
            return ""
        nodes = _connected(cycle[0].node)
        scenario = (
            scenario_of(nodes, pairing=_pairing(states)) if len(nodes) <= MAX_STAGES else None
        )
        waits = [f"  {line}" for line in describe(cycle)]
        return "\n".join(["The cycle:", *waits, *cure_lines(cure(cycle, scenario))])
    except Exception:  # this runs in the dispatcher, and the stall must be raised regardless
        log.exception("no cure could be worked out for a stall")
        return ""


def _cycle(states: Sequence[StageState]) -> list[Wait]:
    members: dict[Stage, list[StageState]] = {}
    for state in states:
        if state.stage is not None:
            members.setdefault(state.stage, []).append(state)
    # The outermost first: the user's own splitter, rather than one within a pool.
    stages = sorted(members, key=lambda stage: stage.pipeline.depth)
    waits = {stage: dict(_waits(stage, members[stage][0].state)) for stage in stages}
    return [
        written
        for stage, whole in find_cycle(waits)
        for wait in _apart(whole, members[stage])
        if (written := _as_written(wait, stage.pipeline))
    ]


def _as_written(wait: Wait, pipeline: Subpipeline) -> Wait | None:
    """A wait within a wrapper, as the wrapper's own: a cure can go only on that one's streams."""
    while pipeline.parent and pipeline.issuer and _is_wrapper(pipeline.issuer):
        ends = wait.node.outputs if wait.state is State.OUTPUT else wait.node.inputs
        end = ends[wait.stream] if wait.stream < len(ends) else None
        if not isinstance(end, Connector):
            return None
        wait = wait._replace(node=pipeline.issuer, stream=int(end.stream))
        pipeline = pipeline.parent
    return wait


def _is_wrapper(node: Node) -> bool:
    traffic = node.call.traffic
    return traffic is not None and traffic.pattern == "wrapper"


def _waits(stage: Stage, state: State) -> Iterator[tuple[Stage, Wait]]:
    if state in (State.SUBPIPELINE, State.RECEIPTS, State.POOL, State.LOCK):
        for other in filter(None, waits_on(stage)):
            if other is not stage:
                yield other, Wait(stage.node, state)
        return
    is_passing_on = state is State.OUTPUT and stage.node.delay is Delay.NONE
    for stream, link in enumerate(stage.inputs):
        is_read = link.reader or (stage.streams.watcher and link.watched)
        if link.producer and is_read and link.record is EMPTY and not is_passing_on:
            yield link.producer.owner, Wait(stage.node, State.INPUT, stream)
    for stream, link in enumerate(stage.outputs):
        if link.consumer and link.writer and link.record is not EMPTY:
            yield link.consumer.owner, Wait(stage.node, State.OUTPUT, stream)


def _apart(whole: Wait, members: list[StageState]) -> Iterator[Wait]:
    """The waits of the stages that were fused into one, each for the next."""
    stage = members[0].stage
    assert stage is not None
    on_branch = {part.node for part in stage.fusion.parts if part.path} if stage.fusion else ()
    if whole.state is State.INPUT:
        members = [member for member in reversed(members) if member.node not in on_branch]
    for member in members:
        if member.node is not None and (stage.fusion is None or member.state is whole.state):
            stream = whole.stream if stage.fusion is None else member.stream or 0
            record = brief(member.record) if member.has_record else ""
            yield Wait(member.node, whole.state, stream, record)


def _pairing(states: Sequence[StageState]) -> set[Node]:
    """The stages that have peeked at one input, and wait for another, as `spec` does."""
    return {
        state.stage.node
        for state in states
        if state.stage and state.state is State.INPUT
        if len(state.streams) == 1 and any(link.peeked for link in state.stage.inputs)
    }


def _connected(start: Node) -> list[Node]:
    nodes, seen = [start], {start}
    for node in nodes:
        for end in node.inputs + node.outputs:
            if isinstance(end, Port) and end.node not in seen:
                seen.add(end.node)
                nodes.append(end.node)
    return nodes
