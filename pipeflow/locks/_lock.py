"""`lock`: the context manager."""

import functools
import math
import operator
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Self

from pipeflow.arguments import check_seconds
from pipeflow.locks import _process as process
from pipeflow.locks._acquisition import Acquisition, LockRequest
from pipeflow.locks._errors import Deadlock
from pipeflow.locks._locations import AnyPath, Location, locations_of
from pipeflow.locks._pauses import Sleeper, Steps, TaskSleeper, ThreadSleeper
from pipeflow.locks._queue import PRIORITIES
from pipeflow.locks._system import printable, program_name
from pipeflow.locks._table import table_path

DEFAULT_TIMEOUT = 300.0

_lent: ContextVar[tuple[Acquisition, ...]] = ContextVar("pipeflow.locks.lent", default=())
_awaiter: ContextVar[object] = ContextVar("pipeflow.locks.awaiter", default=None)


class Lock:
    """What `lock` returns. Any number of tasks and threads may use one, again and at once."""

    def __init__(
        self,
        *paths: AnyPath,
        shared: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        priority: int = 0,
        can_be_missing: bool = False,
        program: str | None = None,
        table: AnyPath | None = None,
    ) -> None:
        if not paths:
            raise TypeError("lock needs at least one path")
        if timeout is not None:
            check_seconds("timeout", timeout, may_be_endless=True)
        if operator.index(priority) not in PRIORITIES:
            raise ValueError(f"priority must be from {PRIORITIES[0]} to {PRIORITIES[-1]}")
        self.paths = tuple(map(os.fsdecode, paths))
        self.shared = bool(shared)
        self._timeout = math.inf if timeout is None else timeout
        self._priority = operator.index(priority)
        self._can_be_missing = can_be_missing
        self._program = printable(program or os.environ.get("PIPEFLOW_PROGRAM") or _own_program())
        self._table = table_path(table)
        self._holds: dict[object, list[list[Acquisition]]] = {}

    def __repr__(self) -> str:
        return f"<{'shared' if self.shared else 'exclusive'} lock on {', '.join(self.paths)}>"

    def __enter__(self) -> Self:
        sleeper = ThreadSleeper()
        sleeper.run(self._acquire(sleeper))
        return self

    def __exit__(self, *error: object) -> None:
        with process.mutex:
            owner = self._owner()
            acquisitions = self._holds[owner].pop()
            if not self._holds[owner]:
                del self._holds[owner]
            _release(acquisitions)

    async def __aenter__(self) -> Self:
        sleeper = TaskSleeper()
        await sleeper.run(self._acquire(sleeper))
        return self

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    @contextmanager
    def lend(self) -> Iterator[None]:
        """While holding the lock, let the tasks and threads started in this block take it too.

        They exclude one another as usual. They must end before the lock is released.
        """
        token = _lent.set((*_lent.get(), *self._holds[self._owner()][-1]))
        try:
            yield
        finally:
            _lent.reset(token)

    def environment(self) -> dict[str, str]:
        """While holding the lock, the variables to give a command that we will wait for.

        With them, a deadlock that runs through that command is detected.
        """
        owners = self._holds[self._owner()][-1][0].attempt.owners
        return {process.ENCLOSING_VARIABLE: owners}

    def _owner(self) -> object:
        if not self._holds:
            raise RuntimeError(f"{self!r} is not held")
        owner = process.current_task() or threading.current_thread()
        # An exit stack may be closed by another task than the one that filled it.
        return owner if owner in self._holds else next(iter(self._holds))

    def _acquire(self, sleeper: Sleeper) -> Steps:
        thread, task = threading.current_thread(), process.current_task()
        lenders = [acquisition for acquisition in _lent.get() if acquisition.is_held]
        owners = [process.owner_name(task or thread), process.owner_name(thread)]
        owners += [lender.request.owners[0] for lender in lenders]
        if (awaiter := _awaiter.get()) is not None:
            owners.append(process.owner_name(awaiter))
        owners += printable(os.environ.get(process.ENCLOSING_VARIABLE, "")).split()
        request = LockRequest(
            self.shared,
            self._priority,
            self._can_be_missing,
            self._program,
            self._table,
            time.monotonic() + self._timeout,
            sleeper,
            thread,
            task,
            owners,
        )
        acquisitions: list[Acquisition] = []
        locations = locations_of(self.paths)
        try:
            while not acquisitions:
                for location in locations:
                    acquisitions.append(_acquisition(request, location, lenders))
                    yield from acquisitions[-1].acquire()
                # While we waited, a link may have been pointed elsewhere or a directory replaced.
                waited = any(acquisition.attempt.outcome == "late" for acquisition in acquisitions)
                if waited and (moved := locations_of(self.paths)) != locations:
                    _release(acquisitions)
                    acquisitions, locations = [], moved
            with process.mutex:
                self._holds.setdefault(task or thread, []).append(acquisitions)
        except BaseException:
            _release(acquisitions)
            raise


def lock(
    *paths: AnyPath,
    shared: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
    priority: int = 0,
    can_be_missing: bool = False,
    program: str | None = None,
    table: AnyPath | None = None,
) -> Lock:
    """Lock files against other tasks, threads and processes, for a `with` or `async with` block.

    Waiters are served by `priority`, higher first, then by arrival. `timeout` is in seconds, for
    all the paths together; 0 tries once, and None waits for ever. No file is created or changed.
    The attempt is recorded under the name `program` in the control table `table`.

    Entering raises LockTimeout, Deadlock, FileNotFoundError (for the file, unless
    `can_be_missing`; for its directory, always) or another OSError. After an error or a
    cancellation, none of the paths is held.
    """
    return Lock(
        *paths,
        shared=shared,
        timeout=timeout,
        priority=priority,
        can_be_missing=can_be_missing,
        program=program,
        table=table,
    )


@contextmanager
def awaited_by(task: object) -> Iterator[None]:
    """Count the waits in this block as that task's too, so that a deadlock through it is found."""
    token = _awaiter.set(task)
    try:
        yield
    finally:
        _awaiter.reset(token)


def _acquisition(
    request: LockRequest, location: Location, lenders: list[Acquisition]
) -> Acquisition:
    lender = None
    for candidate in lenders:
        if candidate.attempt.key == location.key:
            lender = candidate
            location = location.inside(lender.attempt.seat or 0)
    acquisition = Acquisition(request, location, borrowed=lender is not None)
    if lender and lender.request.shared and not request.shared:
        cure = "The enclosing lock is shared: make it exclusive."
        raise Deadlock(((acquisition.attempt, lender.attempt),), cure)
    return acquisition


def _release(acquisitions: list[Acquisition]) -> None:
    if len(acquisitions) == 1:
        acquisitions[0].release()
        return
    with ExitStack() as releases:
        for acquisition in acquisitions:
            releases.callback(acquisition.release)


@functools.cache
def _own_program() -> str:
    return program_name(sys.orig_argv)
