"""What a pool was asked for, and what follows from that."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...flow import Flow, pipe
from ...graph.declaration import Delay
from ..enclosing import calls_in
from ..supervision import CONNECTOR, OnError, supervised


@dataclass(frozen=True)
class PoolSettings:
    flow: Flow[Any, Any]
    processes: int
    limit: int
    ordered: bool
    window: int
    key: Callable[[Any], Hashable] | None
    per_key: int
    on_error: OnError | None  # if errors are isolated
    is_auto: bool = False
    patience: float | None = None
    restarts: bool = True  # a process that ends before its input does
    make_dealer: Callable[["PoolSettings", Any], Any] | None = None  # also given the collector

    @cached_property
    def is_stateless(self) -> bool:
        return all(node.call.declaration.stateless for node in self.flow.graph.nodes)

    @cached_property
    def has_lasting_turns(self) -> bool:
        """Whether a process may still be at work on a key's record after it has consumed it."""
        return self.key is not None and self.flow.delays and not self.flow.graph.keeps_receipts

    @cached_property
    def has_keepers(self) -> bool:
        """Whether some stage may keep a record until more come, and cannot be told to flush."""
        keeping = Delay.ONE, Delay.SOME, Delay.ALL, Delay.UNKNOWN
        return any(
            call.delay in keeping and not call.declaration.flushes and call.inner is None
            for call in calls_in(self.flow.graph.nodes)
        )

    @cached_property
    def may_need_input(self) -> bool:
        """Whether a process may need more records, in order to finish one that it has consumed."""
        calls = calls_in(self.flow.graph.nodes)
        return self.has_keepers or any(call.declaration.flushes for call in calls)

    @cached_property
    def fed(self) -> Flow[Any, Any]:
        return CONNECTOR | pipe(self.flow)

    @cached_property
    def last(self) -> Flow[Any, Any]:
        """A process's whole pipeline, in a pool whose results nobody takes."""
        return CONNECTOR | supervised(self.flow, self.on_error, again=self.restarts)

    @cached_property
    def writing(self) -> Flow[Any, Any]:
        return self.last | CONNECTOR
