"""A source's bounded set of open receipts."""

from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any

from .io import IO
from .receipts import Receipt
from .stage import Stage
from .waiting import Bell


class Window:
    """Gives a source its receipts, at most `size` of them open at a time.

        window = pf.Window(io, 1000, on_settled)
        await io.output(record, receipt=await window.receipt(tag))
        ...
        await window.drain()

    A wait here is a wait on the stages that hold the receipts, so it can be part of a stall.
    """

    def __init__(
        self,
        io: IO[Any, Any],
        size: int,
        on_settled: Callable[[Receipt], object] | None = None,
    ) -> None:
        if size < 1:
            raise ValueError("a window must have room for at least one receipt")
        self._io = io
        self._size = size
        self._on_settled = on_settled
        self._open: set[Receipt] = set()
        self._settled = Bell(self._holders, "waiting for receipts")

    def __len__(self) -> int:
        return len(self._open)

    async def receipt(self, tag: Any = None, context: Context | None = None) -> Receipt:
        """Wait for room, and return a receipt to give to the next output."""
        while len(self._open) >= self._size:
            await self._wait()
        receipt = Receipt(self._settle, tag, context)
        self._open.add(receipt)
        return receipt

    async def room(self) -> None:
        """Wait until `receipt` would not have to, for a source that takes no record before then."""
        while len(self._open) >= self._size:
            await self._wait()

    async def drain(self) -> None:
        """Wait until every receipt has settled. Sever the outputs first, so that batches flush."""
        while self._open:
            await self._wait()

    async def _wait(self) -> None:
        stage = self._io._stage
        await stage.check()
        await stage.wait(bell=self._settled)
        await stage.check()

    def _settle(self, receipt: Receipt) -> None:
        self._open.discard(receipt)
        if self._settled.waiters:
            self._settled.ring()
        if self._on_settled is not None:
            self._on_settled(receipt)

    def _holders(self) -> Iterator[Stage]:
        for stage in self._io._stage.pipeline.run.root.all_stages():
            claims = [link.claim for link in stage.inputs if link.claim is not None]
            claims += stage.hand.own() if stage.hand is not None else []
            if any(not self._open.isdisjoint(claim.receipts()) for claim in claims):
                yield stage
