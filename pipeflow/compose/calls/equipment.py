"""What the copies of one stage share, and keep when they are restarted: resources or an executor.

A run prepares the equipment of every stage that its flow declares, before any stage starts, and
closes it after the last has ended. A stage that nothing declared, such as one in a `callpipe`,
has its equipment for as long as some copy of it runs.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any, Final, TypeVar

import anyio

from ...backend.loop import Alarm
from ...core.engine import Engine
from ...core.io import IO
from ...errors import EndOfFile, SpecError, StageError, Unfinished
from ..enclosing import shared

SPARE_SECONDS: Final = 5.0  # for which a resource or a thread that no stage needs is kept


class Equipment:
    def __init__(self, run: Engine, name: str) -> None:
        self.run, self.loop = run, run.dispatcher.loop
        self.name = name
        self.users = 0
        self.close_error: BaseException | None = None
        self.trimming = Alarm(self.loop, self.trim)

    async def open_first(self) -> None:
        """Raise now if it cannot work."""

    def leave(self) -> None:
        """A stage has stopped using it."""
        self.users -= 1
        self.trimming.ring_by(self.loop.time() + SPARE_SECONDS)

    def trim(self) -> None:
        """Close what is more than the present users need."""

    async def close_all(self, error: BaseException | None, *, hurried: bool) -> None:
        """Context managers are told of `error`. If `hurried`, the wait has a limit."""
        raise NotImplementedError

    async def close(self, error: BaseException | None, *, hurried: bool) -> None:
        self.trimming.cancel()
        await self.close_all(error, hurried=hurried)
        failure, self.close_error = self.close_error, None
        if failure is not None and failure is not error:
            raise StageError(self.name, failure)


P = TypeVar("P", bound=Equipment)


async def prepare(key: Hashable, equipment: Equipment) -> None:
    """Open `equipment`, and have it last as long as its run."""
    run = equipment.run

    async def close(hurried: bool) -> None:
        error = run.root.error or (Unfinished(run.cut_short) if run.cut_short else None)
        try:
            await equipment.close(error, hurried=hurried or error is not None)
        except StageError as failure:
            run.root.fail(failure)

    run.shared[key] = equipment
    run.closers.append(close)
    try:
        await equipment.open_first()
    except SpecError:
        raise
    except Exception as error:
        raise StageError(equipment.name, error) from error


@asynccontextmanager
async def provided(
    io: IO[Any, Any], key: Hashable, make: Callable[[Engine], P]
) -> AsyncIterator[P]:
    """The block in which a stage uses the equipment that its run knows by `key`."""
    run = io._stage.pipeline.engine
    is_prepared = key in run.shared
    if not is_prepared:
        await io.take_task()
    equipment: P = run.shared[key] if is_prepared else shared(io, key, lambda: make(run))
    equipment.users += 1
    error: BaseException | None = None
    try:
        yield equipment
    except BaseException as caught:
        error = None if isinstance(caught, EndOfFile) else io._stage.pipeline.error or caught
        raise
    finally:
        equipment.leave()
        if not (is_prepared or equipment.users):
            with anyio.CancelScope(shield=True):
                await equipment.close(error, hurried=True)
