"""Runs a flow under many dispatch orders, to find results that depend on the order."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from reprlib import Repr
from typing import Any, Final

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint

from ..compose.enclosing import calls_in
from ..core.dispatcher import PARK
from ..core.io import IO
from ..core.receipts import Receipt
from ..core.shares import Hold
from ..core.stage import Stage
from ..errors import StageError, Stalled
from ..extend import Mode, as_flow
from ..flow import Flow
from ..graph.steps import require_plain
from ..stages.python.reuse import ReadOnce

Subject = Flow[Any, Any] | str | Callable[[], Flow[Any, Any]]

_STEPS_KEPT: Final = 100_000
_STEPS_SHOWN: Final = 8
_MOST_PASSES: Final = 8  # of the event loop, for which a task gives way
_brief = Repr()
_brief.maxlist, _brief.maxstring, _brief.maxother = 12, 60, 60


@dataclass(frozen=True)
class Order:
    """One run: the stages in the order that they were dispatched, and what came of it."""

    seed: int
    steps: list[str]
    records: list[Any] | None  # None if it failed
    error: StageError | Stalled | None


@dataclass(frozen=True)
class Exploration:
    """The first run, and one that differed from it if there was any. It is true if none did."""

    runs: int
    first: Order
    different: Order | None

    @property
    def determinate(self) -> bool:
        return self.different is None

    def __bool__(self) -> bool:
        return self.determinate

    def __repr__(self) -> str:
        if self.different is None:
            return f"{self.runs} dispatch orders all gave {_result(self.first, 0)}"
        step = _agreement(self.first.steps, self.different.steps)
        record = _agreement(self.first.records or [], self.different.records or [])
        lines = ["the result depends on the dispatch order"]
        for order in self.first, self.different:
            lines.append(f"seed {order.seed} gave {_result(order, record)}")
            steps = ", ".join(order.steps[step : step + _STEPS_SHOWN])
            lines.append(f"  from step {step + 1}: {steps}")
        return "\n".join(lines)


async def explore(
    flow: Subject,
    seeds: int | Iterable[int] = 100,
    *,
    key: Callable[[list[Any]], object] | None = None,
) -> Exploration:
    """Collect from `flow` once for each seed, until two runs differ.

    `flow` may be a function that makes one, for sources that can be read only once. `key` says what
    to compare: `sorted` ignores the order of the records. A failure or a stall is a result too,
    unless every run ends with the same one: then it is raised.
    """
    require_plain(flow, "what makes the flow")
    require_plain(key, "the key")
    first, runs = None, 0
    for runs, seed in enumerate(range(seeds) if isinstance(seeds, int) else seeds, 1):
        if runs == 2 and not callable(flow):
            _check_repeatable(as_flow(flow))
        order = await _run(flow() if callable(flow) else as_flow(flow), seed)
        if first is None:
            first = order
        elif _essence(order, key) != _essence(first, key):
            return Exploration(runs, first, order)
    if first is None:
        raise ValueError("explore needs at least one seed")
    if first.error is not None:
        raise first.error
    return Exploration(runs, first, None)


def explore_sync(
    flow: Subject,
    seeds: int | Iterable[int] = 100,
    *,
    key: Callable[[list[Any]], object] | None = None,
    backend: str = "asyncio",
) -> Exploration:
    """`explore`, in an event loop of its own."""
    return anyio.run(partial(explore, flow, seeds, key=key), backend=backend)


class _Shuffled(deque[Stage]):
    """A ready queue that gives its stages out in a seeded order.

    Tossing a coin at each step almost never leaves one stage waiting for long, so odd seeds rank
    the stages instead, and only now and then change a rank.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.steps: list[str] = []
        self.random = Random(seed)
        self._reranking = 0.02 if seed % 2 else 1.0
        self._ranks: dict[Stage, float] = {}

    def popleft(self) -> Stage:
        for stage in self:
            if stage not in self._ranks or self.random.random() < self._reranking:
                self._ranks[stage] = self.random.random()
        stage = min(self, key=self._ranks.__getitem__)
        self.remove(stage)
        stage.dispatcher.count_work()
        if len(self.steps) < _STEPS_KEPT:
            self.steps.append(stage.name)
        return stage


class _Preemptible(IO[Any, Any]):
    """Gives way wherever the paper lets the dispatcher choose: after a record has been consumed."""

    async def read(self, stream: int = 0, timeout: float | None = None) -> Any:
        record = await super().read(stream, timeout)
        await self._give_way()
        return record

    async def output(
        self,
        record: Any,
        stream: int = 0,
        holds: Iterable[Hold] | None = None,
        receipt: Receipt | None = None,
    ) -> None:
        await self._give_way()
        await super().output(record, stream, holds, receipt)

    async def _give_way(self) -> None:
        stage = self._stage
        if stage.is_stepped_here():
            stage.dispatcher.ready.append(stage)
            await PARK
        elif isinstance(queue := stage.dispatcher.ready, _Shuffled):
            # Under a debugger it runs in its own task, which the queue has no say over.
            for _ in range(queue.random.randrange(_MOST_PASSES)):
                await cancel_shielded_checkpoint()


def _check_repeatable(flow: Flow[Any, Any]) -> None:
    """A spent source would differ from the first run, and the order would get the blame."""
    for call in calls_in(flow.graph.nodes):
        is_source = call.declaration.inputs == 0
        read_once = (isinstance(arg, Iterator | AsyncIterator | ReadOnce) for arg in call.args)
        if is_source and any(read_once):
            raise TypeError(
                f'the records of "{call.name}" can be read only once: '
                "give explore a function that makes the flow"
            )


async def _run(flow: Flow[Any, Any], seed: int) -> Order:
    queue = _Shuffled(seed)
    try:
        records = await flow.collect(
            plain=Mode(
                fuse=False, patient=False, by_clock=False, io=_Preemptible, queue=lambda: queue
            )
        )
    except (StageError, Stalled) as error:
        return Order(seed, queue.steps, None, error)
    return Order(seed, queue.steps, records, None)


def _essence(order: Order, key: Callable[[list[Any]], object] | None) -> tuple[object, object]:
    if order.records is None:
        return type(order.error), None if isinstance(order.error, Stalled) else str(order.error)
    return None, order.records if key is None else key(order.records)


def _agreement(one: list[Any], other: list[Any]) -> int:
    """How many items the lists have in common at their start."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _result(order: Order, difference: int) -> str:
    if order.records is None:
        return f"{type(order.error).__name__}: {order.error}"
    if difference < _brief.maxlist:
        return _brief.repr(order.records)
    return f"{difference} records, then {_brief.repr(order.records[difference:])}"
