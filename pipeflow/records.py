"""The records that leave an opened flow."""

from collections.abc import Awaitable, Callable, Generator
from sys import maxsize
from typing import Any, Generic, TypeVar

from anyio.lowlevel import checkpoint

from .core import transitions
from .core.engine import Engine
from .core.io import IO
from .core.link import EMPTY
from .core.receipts import Receipt
from .core.states import Count
from .core.transfers import consume_and_step_writer, peek_if_ready
from .core.window import Window
from .errors import Unfinished
from .graph.declaration import Call, Declaration
from .graph.steps import Outlet

Out = TypeVar("Out", covariant=True)

OUTLET = Call(Declaration(Outlet, ("open",), effects=True))


class Records(Generic[Out]):
    """A plain async iterator. Advancing consumes the record that it gave; nothing is read ahead.

    It ends when every stage has, and raises the flow's `StageError` or `Stalled`; or `Unfinished`,
    if it was cancelled or `stop` ran out of time.
    """

    def __init__(self, run: Engine) -> None:
        self.run, self._engine = run.handle, run
        self._reported = False
        self._before_end: Callable[[], Awaitable[None]] | None = None
        self._stage = next(stage for stage in run.root.stages if stage.node.call is OUTLET)
        self._stage.at_end = True
        self._dispatcher = run.dispatcher
        self._stage.task = run.dispatcher.loop.current_task()
        run.dispatcher.expected += 1  # the reader is busy elsewhere, until it waits for a record

    def __enter__(self) -> "Records[Out]":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self._reported:
            self._engine.root.error = None  # the block has caught it

    def __aiter__(self) -> "Records[Out]":
        self._stage.io.__aiter__()
        return self

    async def __anext__(self) -> Out:
        stage = self._stage
        dispatcher, link = self._dispatcher, stage.inputs[0]
        stage.task = task = dispatcher.loop.current_task()
        # Most often the next record is one step of its producer away.
        if link.given and stage.shares is None and not dispatcher.loop.may_be_cancelled(task):
            if consume_and_step_writer(stage):
                await checkpoint()
            if (record := peek_if_ready(stage)) is not EMPTY:
                return record  # type: ignore[no-any-return]
        if not stage.finished:
            try:
                return await stage.io.__anext__()  # type: ignore[no-any-return]
            except StopAsyncIteration:
                if self._before_end is not None:
                    await self._before_end()
            except Unfinished:
                pass
            if not stage.finished:
                transitions.end(stage, None)
        try:
            await self.run.wait()
        except Exception:
            self._reported = True
            raise
        if self.run.cut_short:
            raise Unfinished(self.run.cut_short)
        raise StopAsyncIteration

    async def read(self) -> Out:
        """Take the next record, and consume it. Raises `EndOfFile` after the last."""
        try:
            record = await self.__anext__()
        except StopAsyncIteration:
            raise self._stage.end_of_file("the flow has ended") from None
        self._stage.io.consume()
        return record

    def stop(self, grace: float | None = 30.0) -> Awaitable[None]:
        """End the sources; read on to get what is under way. After `grace` seconds, cancel."""
        self.run.stop(grace)
        return _Done()

    def counts(self) -> list[Count]:
        return self.run.counts()


async def write_records(io: IO[Any, Any], records: Records[Any]) -> None:
    """Write them in another flow, for which their receipts then wait."""
    window = Window(io, maxsize, _settle_hold)

    async def drain() -> None:  # or the end of the opened flow would finish what is held
        if window:
            io.sever_output()
            await window.drain()

    records._before_end = drain
    try:
        async for record in records:
            hold = records._stage.io.hold()
            await io.output(record, receipt=await window.receipt(hold) if hold else None)
    finally:
        records._before_end = None


def _settle_hold(receipt: Receipt) -> None:
    receipt.tag.release() if receipt.error is None else receipt.tag.fail(receipt.error)


class _Done:
    """So that `await records.stop()` reads like `await run.stop()`, without waiting on itself."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()
