"""Writes records behind the pipeline's back.

A stage queues text, and all that is queued goes to the target in one trip to a thread. So one
line typed is answered at once, a million lines cost a few hundred writes, and many receipts share
one sync.
"""

import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, ClassVar, Final

import anyio
from anyio import to_thread

from ...extend import IO, NO_HOLD, EndOfFile, Helper, Hold, Place, Sink, Work, WriteBehind
from .encoding import KEEP_STRAY_BYTES

MAX_BACKLOG: Final = 1 << 20  # characters; past it the stage waits
_LATE: Final = 1 << 14  # characters of it that may be counted late
_IDLE: Final = 0.0002  # seconds. Records that come further apart would each have a write anyway.
_BURST: Final = 8  # records that may come closer than that, as from a pool, and still count as idle
SALVAGE_TIME: Final = 1.0  # seconds in which a failed run may still write its backlog


class Target:
    """Where text goes. `_write` runs in a thread, one call at a time."""

    # What is written shows at once: so it is written promptly, and even if the run fails.
    is_visible: ClassVar[bool] = True
    # A write may wait for ever for a reader, so a cancelled stage leaves its thread behind.
    may_hang: bool = False

    def __init__(self) -> None:
        self.queue: deque[str] = deque()
        self.error: Exception | None = None
        self._mutex = threading.Lock()

    def exclusively(self, io: IO[Any, Any] | None) -> AbstractAsyncContextManager[None]:
        """The block to flush in. `io` is that of the stage that waits, unless it was cancelled."""
        return nullcontext()

    def keeps_heading(self, first: object) -> bool:
        """Whether the first record is a table's header, which this will write where it is due."""
        return False

    def flush_at_once(self) -> bool:
        """Write what is queued in this thread, if that would not have to wait. Says if it has."""
        return False

    async def flush(self, *, sync: bool) -> None:
        """Write what is queued. With `sync`, so that it would survive a power cut."""
        await to_thread.run_sync(self._flush, sync, abandon_on_cancel=self.may_hang)

    async def finish(self, io: IO[Any, Any], *, for_good: bool) -> None:
        """All is written. `for_good`: receipts are about to say so."""

    def close(self) -> None:
        """Called last, in a thread, whether or not `finish` was."""

    def _flush(self, sync: bool) -> None:
        with self._mutex:
            if self.error is not None:
                raise self.error
            text = "".join([self.queue.popleft() for _ in range(len(self.queue))])
            try:
                self._write(text, sync=sync)
            except UnicodeEncodeError as error:
                self.error = ValueError(
                    f"the output's encoding has no form for {error.object[error.start]!a}. Choose "
                    "another with --output-encoding; from Python, with encoding="
                )
                raise self.error from None
            except Exception as error:
                self.error = error
                raise

    def _write(self, text: str, *, sync: bool) -> None:
        raise NotImplementedError


def as_lines(encoding: str) -> Callable[[list[Any]], str]:
    """Records as lines: text as it is, bytes as they are, and anything else as `print` shows it."""

    def line(record: object) -> str:
        is_binary = isinstance(record, bytes | bytearray | memoryview)
        return str(record, encoding, KEEP_STRAY_BYTES) if is_binary else str(record)  # type: ignore[call-overload]

    def render(records: list[Any]) -> str:
        try:
            return "\n".join(records) + "\n"
        except TypeError:
            return "\n".join(map(line, records)) + "\n"

    return render


def writing(
    place: Place, name: str, target: Callable[[], Target], render: Callable[[list[Any]], str]
) -> Work[Any, Any]:
    """The work of a stage that writes each record to `target()`, and then passes it on."""
    backlog = _Backlog(name, target, render, is_last=not place.outputs[0])
    if place.outputs[0]:
        return backlog.pass_through
    return Sink(backlog.records.append, settle=backlog.settle, around=backlog.around)


class _Backlog:
    _io: IO[Any, Any]
    _target: Target
    _writer: WriteBehind[None]

    def __init__(
        self,
        name: str,
        target: Callable[[], Target],
        render: Callable[[list[Any]], str],
        *,
        is_last: bool,
    ) -> None:
        self.records: list[Any] = []
        self._name = name
        self._open = target
        self._render = render
        self._is_last = is_last
        self._until_finished: list[Hold] = []  # of records in a target that shows nothing before
        self._is_at_top = True
        self._busy_until = 0.0
        self._is_due = False  # a write has been asked for, and has not begun
        self._uncounted = 0  # characters in the queue that the writer has not been told of
        self._reader_left = False

    async def pass_through(self, io: IO[Any, Any]) -> None:
        wanted = True
        async with self.around(io):
            async for record in io:
                self.records.append(record)
                if (pause := self.settle()) is not None:
                    await pause
                if wanted:
                    hold = io.hold(0)  # the output is not to carry the rest of the backlog's
                    try:
                        await io.output(record, holds=hold)
                    except EndOfFile:
                        wanted = False
                        hold.release()

    @asynccontextmanager
    async def around(self, io: IO[Any, Any]) -> AsyncIterator[None]:
        self._io, self._target = io, self._open()
        await io.take_task()
        target = self._target
        self._writer = WriteBehind(
            io,
            self._name,
            lambda helper: nullcontext(partial(self._write, helper)),
            max_size=MAX_BACKLOG,
            min_size=0 if target.is_visible else MAX_BACKLOG // 2,
        )
        try:
            yield
            self._queue()
            await self._writer.finish()
            await target.finish(io, for_good=bool(self._until_finished))
            for hold in self._until_finished:
                hold.release(delivered=True)
        except BaseException:
            if target.is_visible and target.error is None:
                await self._salvage()
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(target.close)

    def settle(self) -> Awaitable[None] | None:
        if self._reader_left:
            self._io.fail(BrokenPipeError())
            raise EndOfFile
        records = self.records
        # Behind another stage, records come one at a time. Each can join the write that is due.
        can_join = self._is_due and len(records) == 1 and self._uncounted < _LATE
        if not can_join:
            self._queue()
        elif (hold := self._io.hold()) is not NO_HOLD:
            self._add(self._take_text(), hold)
        else:
            self._target.queue.append(text := self._render(records))
            self._uncounted += len(text)
            records.clear()
            return None
        return self._writer.settle()

    def _queue(self) -> None:
        if self.records or self._uncounted:
            self._add(self._take_text(), self._io.hold())

    def _add(self, text: str, hold: Hold) -> None:
        if hold and not self._target.is_visible:
            self._until_finished.append(hold)
            hold = NO_HOLD
        # The target's own queue keeps the order among the stages that share it.
        self._target.queue.append(text)
        if not (hold or self._writer.helper or self._writer.items):
            now = perf_counter()
            self._busy_until = max(self._busy_until, now - _BURST * _IDLE) + _IDLE
            if self._busy_until <= now and self._target.flush_at_once():
                return
        self._writer.add(None, len(text) + self._uncounted or 1, hold)
        self._is_due, self._uncounted = True, 0

    def _take_text(self) -> str:
        if self._is_at_top and self._target.keeps_heading(self.records[0]):
            del self.records[0]
        self._is_at_top = False
        text = self._render(self.records) if self.records else ""
        self.records.clear()
        return text

    async def _write(self, helper: Helper, items: list[None], holds: list[Hold]) -> None:
        self._is_due = False
        try:
            async with self._target.exclusively(helper.io):
                await self._target.flush(sync=bool(holds))
        except ValueError:
            # A cancelled stage closes its file at once, under a write that is about to start.
            if not helper.pipeline.cancelled:
                raise
        except BrokenPipeError as error:
            # As with `| head`. In the middle of a pipeline, ending would pass for completion.
            if not self._is_last:
                raise
            self._reader_left = True
            for hold in holds:
                hold.fail(error)

    async def _salvage(self) -> None:
        """What reached this stage before the run failed is still written."""
        queue, writer = self._target.queue, self._writer
        with anyio.move_on_after(SALVAGE_TIME, shield=True):
            try:
                if self.records:
                    queue.append(self._take_text())
                if queue or writer.helper is not None:
                    async with self._target.exclusively(None):
                        await self._target.flush(sync=False)
            except Exception:
                pass  # the failure that brought us here is the one to report
