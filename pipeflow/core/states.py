"""What each stage of a run is doing, and has done."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..errors import brief
from ..graph.graph import Node
from .link import EMPTY
from .stage import Stage
from .tallies import Tally


class State(enum.StrEnum):
    """What a stage is doing, in a dump or a stall report. Each can be the `reason` of a `Bell`."""

    INPUT = "waiting for input"
    OUTPUT = "waiting to output"
    SUBPIPELINE = "waiting for its subroutine pipeline"
    RECEIPTS = "waiting for receipts"
    POOL = "waiting for its pool"
    CALL = "waiting for a call that it has made of its own service"
    LOCK = "waiting for a file lock that another stage holds"
    OUTSIDE = "waiting for something outside the pipeline"
    RUNNING = "running"
    ENDED = "ended"


@dataclass(frozen=True)
class StageState:
    name: str
    state: State
    streams: tuple[int, ...] = ()  # those that it waits on
    record: Any = EMPTY  # what it is trying to output
    node: Node | None = field(default=None, repr=False)
    stage: Stage | None = field(default=None, repr=False)  # shared by stages that were fused

    @property
    def stream(self) -> int | None:
        return self.streams[0] if self.streams else None

    @property
    def has_record(self) -> bool:
        return self.record is not EMPTY

    def __str__(self) -> str:
        text = f'"{self.name}" is {self.state}'
        if self.streams:
            more = ", ..." if len(self.streams) > 8 else ""
            text += f" on stream {', '.join(map(str, self.streams[:8]))}{more}"
        return f"{text}, holding {brief(self.record)}" if self.has_record else text


class _Numbers(NamedTuple):
    name: str
    taken: int
    written: int


class Count(_Numbers):
    """How many records a stage has taken, and how many it has written.

    `failed` counts the records on which it failed, `retries` its calls that were repeats, and
    `retrying` the records that are between their first failure and their last attempt now. For a
    pool that sizes itself, `processes` is its size and `reason` says why. None of these is among
    the three items of the tuple.
    """

    failed = retries = retrying = 0
    processes: int | None = None
    reason: str | None = None

    def sized(self, processes: int | None, reason: str | None) -> "Count":
        self.processes, self.reason = processes, reason
        return self

    def tallied(self, tally: Tally | None) -> "Count":
        if tally is not None:
            self.failed, self.retries, self.retrying = tally.failed, tally.retries, tally.retrying
        return self

    def __repr__(self) -> str:
        text = super().__repr__()
        if self.failed or self.retries:
            text = f"{text[:-1]}, failed={self.failed}, retries={self.retries})"
        sizing = f", processes={self.processes}, reason={self.reason!r})"
        return text if self.processes is None else text[:-1] + sizing


def states_of(stage: Stage, *, records: bool) -> Iterator[StageState]:
    """The state of a stage, or of each that was fused into it."""
    for state in _members(stage, _state(stage)):
        yield state if records else replace(state, record=EMPTY)


def _state(stage: Stage) -> StageState:
    def of(state: State, streams: list[int] | None = None, record: Any = EMPTY) -> StageState:
        return StageState(stage.name, state, tuple(streams or ()), record, stage.node, stage)

    if stage.finished:
        return of(State.ENDED)
    # Another stage is taking its step within this one's output.
    is_outer = getattr(stage.coroutine, "cr_running", False) and stage.dispatcher.current not in (
        stage,
        None,
    )
    writing = [
        n
        for n, link in enumerate(stage.outputs)
        if (is_outer or (link.writer and link.writer.parked)) and link.record is not EMPTY
    ]
    if writing:
        return of(State.OUTPUT, writing, stage.outputs[writing[0]].record)
    watcher = stage.streams.watcher
    watching = watcher is not None and watcher.parked
    reading = [
        n
        for n, link in enumerate(stage.inputs)
        if (link.reader and link.reader.parked and link.record is EMPTY and not link.ended)
        or (watching and link.watched)
    ]
    if reading:
        return of(State.INPUT, reading)
    bell = stage.awaiting[1] if stage.awaiting else None
    if bell is not None and bell.ringers is not None:
        calls = any(bell is child.ended for child in stage.pipeline.children)
        return of(State.SUBPIPELINE if calls else State(bell.reason))
    runs = stage.dispatcher.current is stage or stage in stage.dispatcher.ready
    return of(State.RUNNING if runs else State.OUTSIDE)


def _members(stage: Stage, whole: StageState) -> Iterator[StageState]:
    if stage.fusion is None:
        yield whole
        return
    variables = stage.fusion.variables()
    nodes = stage.fusion.nodes
    # The member that acts. Those before it wait for it to take their record, and the rest for one.
    active = 0
    if whole.state is State.OUTPUT:
        active = len(nodes)
    elif whole.state in (State.OUTSIDE, State.RUNNING) and (at := stage.fusion.at()) in nodes:
        active = nodes.index(at)
    for number, part in enumerate(stage.fusion.parts):
        state = replace(whole, name=part.node.name, node=part.node)
        passed_by = any(bool(variables.get(test)) != passed for test, passed in part.path)
        if whole.state is State.ENDED or number < variables.get("flushing", 0):
            yield replace(state, state=State.ENDED, streams=(), record=EMPTY)
        elif number < active and not passed_by:
            stream = 0 if len(part.written) < 2 or variables.get(f"k{number}") else 1
            record = variables.get(part.record, EMPTY)
            yield replace(state, state=State.OUTPUT, streams=(stream,), record=record)
        elif number != active:
            yield replace(state, state=State.INPUT, streams=(0,), record=EMPTY)
        else:
            yield state


def counts_of(stage: Stage) -> list[tuple[Node, int, int]]:
    if stage.fusion is None or len(stage.fusion.nodes) == 1:
        return [(stage.node, *stage.counts())]
    return stage.fusion.counts()
