"""How a stage holds a file lock, so that a wait for another stage of its run is seen as one."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import anyio

from ...extend import IO, Bell, State, awaiting_task, shared, spawn
from ...locks import Lock, awaited_by

# The locks that a stage runs within. They lend it their locks, and are not its rivals.
_enclosing: ContextVar[tuple["_StageLock", ...]] = ContextVar("pipeflow.lock.enclosing", default=())


@asynccontextmanager
async def holding(io: IO[Any, Any], files: Lock) -> AsyncIterator[None]:
    """Hold `files`, a lock object of its own, for a stage that has a task.

    What the stage starts within the block may lock them too.
    """
    own = _StageLock(io, files)
    async with AsyncExitStack() as stack:
        # The task that awaits the run can release no lock before this stage has ended.
        with awaited_by(awaiting_task(io)):
            await own.take(stack)
        stack.callback(_enclosing.reset, _enclosing.set(own.enclosing))
        with files.lend():
            yield


class _StageLock:
    """One hold of a lock by a stage."""

    def __init__(self, io: IO[Any, Any], files: Lock) -> None:
        self.enclosing = (*_enclosing.get(), self)
        self._io = io
        self._files = files
        self._names = set(map(os.path.realpath, files.paths))
        self._holding = False
        # Those of this run that hold or want a lock just now.
        self._all: set[_StageLock] = shared(io, _StageLock, set)

    async def take(self, stack: AsyncExitStack) -> None:
        self._all.add(self)
        stack.callback(self._all.remove, self)
        if any(map(self._conflicts_with, self._all)):
            await self._take_visibly(stack)
        else:
            await stack.enter_async_context(self._files)
        self._holding = True

    def _conflicts_with(self, other: "_StageLock") -> bool:
        if other in self.enclosing or (self._files.shared and other._files.shared):
            return False
        return not self._names.isdisjoint(other._names)

    def _holders(self) -> list[IO[Any, Any]]:
        return [t._io for t in self._all if t._holding and self._conflicts_with(t)]

    async def _take_visibly(self, stack: AsyncExitStack) -> None:
        """Wait where the stall detector sees it: the holder may be waiting to write to us."""
        outcome: list[Exception | None] = []
        bell, scope = Bell(self._holders, State.LOCK.value), anyio.CancelScope()

        async def acquire() -> None:
            try:
                with scope:
                    async with AsyncExitStack() as entered:
                        await entered.enter_async_context(self._files)
                        if not scope.cancel_called:
                            stack.push_async_exit(entered.pop_all())
                outcome.append(None)
            except Exception as error:
                outcome.append(error)
            bell.ring()

        # The run's task, not ours: a stage with tasks of its own is never taken for stalled.
        spawn(self._io, acquire, "pipeflow lock")
        try:
            while not outcome:
                await self._io.wait(bell)
        finally:
            scope.cancel()
        if outcome[0] is not None:
            raise outcome[0]
