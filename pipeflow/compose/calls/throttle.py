"""`throttle`: a limit on the rate of records."""

from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from math import inf
from typing import Any, Final, cast
from weakref import WeakKeyDictionary

from typing_extensions import TypeVar

from ...core.io import IO
from ...core.waiting import Bell
from ...declare import builtin, named
from ...flow_types import AnySelection
from ...graph.graph import Node
from ...graph.steps import Map
from ..enclosing import upstream

T = TypeVar("T", default=Any)


@dataclass(frozen=True, eq=False)
class Rate:
    count: int
    per: float


class Limiter:
    """A sliding window, so the limit holds for every interval. Waiters pass in their order."""

    def __init__(self, count: int, per: float) -> None:
        self._count = count
        self._per = per
        self._expiries: deque[float] = deque()
        self._queue: deque[Bell] = deque()

    def admits(self, now: float) -> bool:
        """Use up one of the allowance, if that needs no wait."""
        if self._queue or self._delay(now):
            return False
        self._expiries.append(now + self._per)
        return True

    async def admit(self, io: IO[Any, Any], record: T) -> T:
        """Wait for one of the allowance, and return `record`."""
        if not self.admits(io.now()):
            await self._wait_in_turn(io)
            self._expiries.append(io.now() + self._per)
        return record

    def _delay(self, now: float) -> float:
        expiries = self._expiries
        while expiries and expiries[0] <= now:
            expiries.popleft()
        return expiries[0] - now if len(expiries) >= self._count else 0

    async def _wait_in_turn(self, io: IO[Any, Any]) -> None:
        queue = self._queue
        queue.append(bell := Bell())
        try:
            while queue[0] is not bell:
                await io.wait(bell)
            while delay := self._delay(io.now()):
                await io.wait(bell, delay)
        finally:
            queue.remove(bell)
            if queue:
                queue[0].ring()


def throttle(count: int, per: float = 1.0) -> AnySelection:
    """Pass at most `count` records in any `per` seconds. It does not delay the record.

    The processes of a pool share one allowance, and each retry by a later `map` uses it too.
    """
    if not (isinstance(count, int) and count >= 1 and 0 < per < inf):
        raise ValueError("throttle needs a whole count of at least 1, and a time above 0")
    return cast(AnySelection, named(_throttle(Rate(count, per)), f"throttle({count}, per={per:g})"))


@builtin("throttle", stateless=True, in_specs=False)
def _throttle(rate: Rate) -> Map[Any, Any]:
    def opened(io: IO[Any, Any]) -> nullcontext[Any]:
        limiter = limiter_for(io, rate)
        return nullcontext(lambda r: r if limiter.admits(io.now()) else limiter.admit(io, r))

    return Map(lambda record: record, awaits=True, open=opened)


_THROTTLE: Final = vars(_throttle)["declaration"]


def limiters_before(io: IO[Any, Any], node: Node) -> list[Limiter]:
    """Those of the throttles that records have come through to `node`, in the same order."""
    rates = [call.args[0] for call in upstream(io, node) if call.declaration is _THROTTLE]
    return [limiter_for(io, rate) for rate in reversed(rates)]


def limiter_for(io: IO[Any, Any], rate: Rate) -> Limiter:
    """It lasts as long as its throttle: the allowance is not renewed when a process is."""
    of_run = io.subpipeline.run.shared
    limiters: WeakKeyDictionary[Rate, Limiter] = of_run.setdefault(Limiter, WeakKeyDictionary())
    return limiters.setdefault(rate, Limiter(rate.count, rate.per))
