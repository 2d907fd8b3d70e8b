"""A fused loop at work, and how to tell its members apart from outside."""

from operator import itemgetter
from time import perf_counter
from types import TracebackType
from typing import Any, Final, NamedTuple

from ..backend.scopes import CancelOnceScope
from ..errors import EndOfFile, StageError
from ..graph.graph import Node
from ..graph.steps import Regroup, Sink
from .loop_writer import GeneratedLoop, Path

# Records between looks at the clock. A user's function may turn slow at any one of them.
_MAX_STRIDE: Final = 256
_MAX_STRIDE_WITH_FUNCTIONS: Final = 64
_MOST_RUNS: Final = 128


class Part(NamedTuple):
    """One stage within a fused loop, by the names of its local variables."""

    node: Node
    taken: str
    written: list[str]
    record: str
    path: Path


class Fusion:
    """As a context manager, it is the block in which the loop reads an async source."""

    __slots__ = (
        "_coroutine",
        "_failed",
        "_final",
        "_loop",
        "_operands",
        "_paced_at",
        "_scope",
        "_stage",
        "_stride",
        "exhausted",
        "nodes",
        "pulling",
    )

    def __init__(
        self, loop: GeneratedLoop, nodes: list[Node], operands: list[object], stage: Any
    ) -> None:
        self.nodes = nodes
        self.pulling = False  # it waits for its source, and has no record on its way
        self.exhausted = False  # its source has come to an end, and was not stopped first
        self._loop = loop
        self._operands = operands
        self._stage = stage
        self._coroutine: Any = None
        self._scope: CancelOnceScope | None = None
        self._failed = -1  # the member that raised
        self._final: dict[str, Any] = {}
        self._stride, self._paced_at = 8, 0.0

    def body(self, io: Any) -> Any:
        self._coroutine = self._loop.function(io, self._stage, self, self._final, *self._operands)
        self._operands.clear()
        return self._coroutine

    # For the loop

    async def pace(self) -> int:
        """Let the event loop run if it is due to. Returns how many records until we look again."""
        stage, dispatcher = self._stage, self._stage.dispatcher
        now, slice_end, length = perf_counter(), dispatcher.slice_end, dispatcher.slice_length
        longest = _MAX_STRIDE_WITH_FUNCTIONS if self._loop.calls_users else _MAX_STRIDE
        quick = now - max(self._paced_at, slice_end - length) < length / 4
        self._stride = min(self._stride * 2, longest) if quick else max(self._stride // 4, 1)
        self._paced_at = now
        if now > slice_end:
            await stage.let_loop_run()
        if not stage.is_undisturbed():
            await stage.check()
        return self._stride

    def check_end(self, end: EndOfFile) -> None:
        """Raise, unless this end of file is the stage's own or a step's way to end it."""
        if end.owner is not self._stage:
            member = self._loop.shapes.get(self._author_of(end))
            may_end = member and (member.kind in (Regroup, Sink) or "stepped" in member.flags)
            if end.owner is not None or not may_end:
                raise StageError(self.blame(end, None)[0].name, end)

    def __enter__(self) -> None:
        stage = self._stage
        # Scopes are much of a short run's cost, so the stage's own serves unless others are open.
        self._scope = stage.scope
        if self._loop.opens_blocks:
            self._scope = CancelOnceScope(stage.dispatcher.loop, stage.task).__enter__()
            stage.trust_scope()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        stage, scope, self._scope = self._stage, self._scope, None
        assert scope is not None
        is_borrowed = scope is stage.scope
        if is_borrowed and (stage.life.cancelled or not scope.cancel_called):
            return False
        try:
            return scope.__exit__(kind, error, traceback)
        finally:
            if is_borrowed:
                stage.scope = CancelOnceScope(stage.dispatcher.loop, stage.task).__enter__()
            stage.trust_scope()

    def spare_record(self) -> None:
        """The stage was told to stop just as a record arrived, which must still go through."""
        if self._scope is not None and self._scope.cancel_called and not self._stage.life.cancelled:
            self._scope.spare()

    # For the stage

    def interrupt_source(self) -> None:
        if self._scope is not None and self.pulling:
            self._scope.cancel()

    def stop_sparing(self) -> None:
        if self._scope is not None and self._scope is not self._stage.scope:
            self._scope.insist()

    # From outside

    @property
    def parts(self) -> list[Part]:
        variables = [self._loop.variables[number] for number in range(len(self.nodes))]
        return [
            Part(node, v.taken, v.written, v.record, v.path)
            for node, v in zip(self.nodes, variables, strict=True)
        ]

    def variables(self) -> dict[str, Any]:
        frame = self._coroutine and self._coroutine.cr_frame
        return dict(frame.f_locals) if frame else self._final

    def counts(self) -> list[tuple[Node, int, int]]:
        return _counts(self._loop, self.nodes, self.variables(), self._failed)

    def ended_runs(self) -> "EndedRuns | None":
        """A place for its counters, and those of later runs, if they can simply be added up."""
        is_plain = self._failed < 0 and self._final and len(self.nodes) > 1
        return EndedRuns(self._loop, self.nodes, [self._final]) if is_plain else None

    def add_to(self, runs: "EndedRuns") -> bool:
        is_same = runs.loop is self._loop and runs.nodes == self.nodes
        if not (is_same and self._failed < 0 and self._final and len(runs.counters) < _MOST_RUNS):
            return False
        runs.counters.append(self._final)
        return True

    def at(self) -> Node | None:
        """The member whose line is running or awaiting."""
        frame = self._coroutine and self._coroutine.cr_frame
        return self.nodes[self._loop.authors[frame.f_lineno]] if frame else None

    def blame(self, error: BaseException, unknown: object) -> tuple[Node, object]:
        """The member whose line raised `error`, and the record that it had been given."""
        author = self._failed = self._author_of(error)
        entry, variables = self._entry_of(error), self._loop.variables.get(author)
        is_flushing = entry is not None and entry.tb_frame.f_locals.get("flushing") == author
        if entry is None or variables is None or is_flushing:
            return self.nodes[max(author, 0)], unknown
        return self.nodes[author], entry.tb_frame.f_locals.get(variables.given, unknown)

    def _author_of(self, error: BaseException) -> int:
        entry = self._entry_of(error)
        return -1 if entry is None else self._loop.authors[entry.tb_lineno]

    def _entry_of(self, error: BaseException) -> TracebackType | None:
        # A StopIteration leaves a coroutine as the cause of a RuntimeError.
        for suspect in error, error.__cause__:
            entry = None if suspect is None else suspect.__traceback__
            while entry is not None:
                if entry.tb_frame.f_code is self._loop.function.__code__:
                    return entry
                entry = entry.tb_next
        return None


class EndedRuns(NamedTuple):
    """The last values of one loop's counters, as in a server's connections: added up at once."""

    loop: GeneratedLoop
    nodes: list[Node]
    counters: list[dict[str, int]]

    def counts(self) -> list[tuple[Node, int, int]]:
        sums = {name: sum(map(itemgetter(name), self.counters)) for name in self.counters[0]}
        return _counts(self.loop, self.nodes, sums, -1)


def _counts(
    loop: GeneratedLoop, nodes: list[Node], counters: dict[str, Any], failed_at: int
) -> list[tuple[Node, int, int]]:
    counts, values, variables = [], counters.get, loop.variables
    failed = variables.get(failed_at)
    # Maps share a counter, which has also counted a record on which one of them raised.
    shared = failed.taken if failed and failed.written == [failed.taken] else None
    for n, node in enumerate(nodes):
        taken, written = variables[n].taken, variables[n].written
        unwritten = n >= failed_at and written == [shared]
        untaken = n > failed_at and taken == shared
        total = sum([values(counter, 0) for counter in written])
        counts.append((node, values(taken, 0) - untaken, total - unwritten))
    return counts
