"""`jeremy`: what every stage of a running flow is doing, and where in its code."""

import os
from collections.abc import Iterator
from typing import Any, Final, NamedTuple, Protocol

from ..core.engine import LIVE
from ..core.link import EMPTY
from ..core.run import Run
from ..core.stage import Stage
from ..core.states import StageState, State, counts_of, states_of
from ..core.subpipeline import Subpipeline
from ..graph.declaration import DISCARD
from ..in_flight import LISTERS
from ._frames import frames_of, is_users, place
from ._in_flight import describe
from ._watching import Steps
from ._words import brief, title

MAX_KINDS: Final = 50  # of subroutine, under one pipeline
MAX_ALIKE: Final = 3  # subroutines that differ only in their records
MAX_FRAMES: Final = 4


class _Row(NamedTuple):
    text: str
    record: Any = EMPTY

    def __str__(self) -> str:
        return self.text if self.record is EMPTY else f"{self.text}, holding {brief(self.record)}"


class HasRun(Protocol):
    @property
    def run(self) -> Run: ...


def jeremy(of: Run | HasRun | None = None, *, records: bool | None = None) -> str:
    """A dump of a run, an opened flow, a service or a server; by default, of all that are running.

    Records and the text of source lines are left out where the run hides records, as a server's
    does. `records` overrides that.
    """
    runs = list(LIVE) if of is None else [(of if isinstance(of, Run) else of.run)._engine]
    dumps = []
    for number, run in enumerate(runs, 1):
        condition = ", stopping" if run.stopping else ""
        lines = _pipeline(run.root, run.show_records if records is None else records)
        heading = f"flow {number} of {len(runs)} in process {os.getpid()}{condition}"
        lines = lines or [_Row("every stage has ended")]
        if run.handle in LISTERS:
            lines += map(_Row, describe(LISTERS[run.handle]()))
        dumps.append("\n  ".join([heading, *map(str, lines)]))
    return "\n".join(dumps) or f"no flow is running in process {os.getpid()}"


def _pipeline(pipeline: Subpipeline, records: bool) -> list[_Row]:
    lines = [line for stage in list(pipeline.stages) for line in _stage(stage, records)]
    alike: dict[tuple[str, ...], list[list[_Row]]] = {}
    for child in list(pipeline.children):
        block = _pipeline(child, records)
        alike.setdefault(tuple(line.text for line in block), []).append(block)
    # The rarest first: among a thousand idle processes, the one that is stuck.
    kinds = sorted(alike.values(), key=len)
    for blocks in kinds[:MAX_KINDS]:
        shown = blocks[: MAX_ALIKE if any(line.record is not EMPTY for line in blocks[0]) else 1]
        for block in shown:
            lines.append(_Row("subroutine:"))
            lines += (_Row(f"  {line.text}", line.record) for line in block)
        if len(blocks) > len(shown):
            lines.append(_Row(f"and {len(blocks) - len(shown):,} more like that one"))
    if rest := sum(map(len, kinds[MAX_KINDS:])):
        lines.append(_Row(f"and {rest:,} other subroutines"))
    return lines


def _stage(stage: Stage, records: bool) -> Iterator[_Row]:
    # Counts would keep the processes of a pool from being alike.
    counts = {} if stage.pipeline.depth else {node: both for node, *both in counts_of(stage)}
    for state in states_of(stage, records=records):
        if state.node is None or state.node.call is DISCARD:
            continue
        tally = " ({:,} in, {:,} out)".format(*counts[state.node]) if counts else ""
        if (pool := stage.pipeline.engine.sized.get(stage)) is not None:
            tally += f" (size {pool.size:,}: {pool.reason})"
        yield _Row(f'"{title(state.node)}"{tally} is {_doing(state, stage)}', state.record)
        if stage.fusion is None or state.state in (State.RUNNING, State.OUTSIDE):
            for frame in [f for f in frames_of(_coroutine(stage)) if is_users(f)][-MAX_FRAMES:]:
                yield _Row(f"    {place(frame, source=records)}")


def _doing(state: StageState, stage: Stage) -> str:
    if getattr(_coroutine(stage), "cr_running", False):
        if state.state is State.OUTSIDE:  # in a task of its own
            return State.RUNNING
    elif state.state is State.RUNNING:
        return "ready to run"
    streams = ", ".join(map(str, state.streams[:8])) + (", ..." if len(state.streams) > 8 else "")
    return f"{state.state}{streams and ' on stream '}{streams}"


def _coroutine(stage: Stage) -> Any:
    return stage.coroutine.watched if isinstance(stage.coroutine, Steps) else stage.coroutine
