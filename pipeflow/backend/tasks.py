"""Tasks for work that outlasts the stage that starts it, such as an app's call or a slow body.

Every job gets a task and a context of its own, so that neither a late `cancel()` nor a context
variable can reach another job.
"""

import asyncio
import sys
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Sized
from contextlib import asynccontextmanager
from contextvars import Context
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from .reactor import current_reactor

if TYPE_CHECKING:
    import trio

Job = Coroutine[Any, Any, None]


class Event(Protocol):
    """Set once, and waited for only before that."""

    def set(self) -> None: ...
    def wait(self) -> Awaitable[object]: ...


class Tasks(Protocol):
    """What `open_tasks` yields."""

    def event(self) -> Event:
        """A new event, at less cost than one of anyio's."""

    @property
    def running(self) -> Sized:
        """The jobs that have not ended."""

    def jobs(self) -> list[tuple[Job, object]]:
        """Each of those, with what it is about."""

    def soon(self, callback: Callable[[], object]) -> None:
        """Call back from the event loop, once the running code has returned to it."""

    def pause(self) -> Awaitable[None]:
        """Let the other tasks that are ready run, at less cost than one of anyio's checkpoints."""

    def start(self, job: Job, context: Context, about: object = None) -> None:
        """Run a job, which handles its own errors, in a `context` that nothing else uses.

        It may begin, and even end, in this call.
        """

    async def join(self) -> None:
        """Wait until no job is running."""

    async def cancel(self) -> None:
        """Cancel every job, and wait for them. Start no more afterwards."""


def is_interruption(error: BaseException) -> bool:
    """Whether a job must let this escape. Any other exception is its own failure, to be logged."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_interruption, error.exceptions))
    if isinstance(error, GeneratorExit | KeyboardInterrupt):
        return True
    if not isinstance(error, anyio.get_cancelled_exc_class()):
        return False
    # On asyncio, it also comes of awaiting some other task that was cancelled.
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return task is None or task.cancelling() > 0


@asynccontextmanager
async def open_tasks() -> AsyncIterator[Tasks]:
    """A home for jobs on either event loop. Leaving the block cancels those that are left."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        tasks = _AsyncioTasks()
        try:
            yield tasks
        finally:
            with anyio.CancelScope(shield=True):
                await tasks.cancel()
        return
    failure: BaseException | None = None
    async with anyio.create_task_group() as keeper:
        nursery = await keeper.start(_keep_shielded_nursery)
        try:
            yield _TrioTasks(nursery)
        except BaseException as error:
            failure = error  # raised below, where no exception group will wrap it
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


async def _keep_shielded_nursery(task_status: "trio.TaskStatus[trio.Nursery]") -> None:
    """As on asyncio, jobs must outlast their owner's cancellation: an app has yet to shut down."""
    import trio

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.shield = True
        task_status.started(nursery)
        await trio.sleep_forever()


class _TrioTasks:
    def __init__(self, nursery: "trio.Nursery") -> None:
        import trio

        self._new_event = trio.Event
        self.pause = trio.lowlevel.cancel_shielded_checkpoint
        self.running: dict[Job, object] = {}
        self._nursery = nursery
        self._idle: Event | None = None

    def event(self) -> Event:
        return self._new_event()

    def jobs(self) -> list[tuple[Job, object]]:
        return list(self.running.items())

    def soon(self, callback: Callable[[], object]) -> None:
        current_reactor().call_soon(callback)

    def start(self, job: Job, context: Context, about: object = None) -> None:
        self.running[job] = about
        context.run(self._nursery.start_soon, self._run, job)

    async def _run(self, job: Job) -> None:
        try:
            await job
        finally:
            del self.running[job]
            if self._idle is not None and not self.running:
                self._idle.set()
                self._idle = None

    async def join(self) -> None:
        while self.running:
            self._idle = self.event() if self._idle is None else self._idle
            await self._idle.wait()

    async def cancel(self) -> None:
        self._nursery.cancel_scope.cancel()
        await self.join()


class _AsyncioEvent:
    __slots__ = ("_loop", "_waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: list[asyncio.Future[None]] = []

    def set(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def wait(self) -> Awaitable[None]:
        if self._waiters:  # an app may poll, and give up each time
            self._waiters = [waiter for waiter in self._waiters if not waiter.done()]
        self._waiters.append(waiter := self._loop.create_future())
        return waiter


class _AsyncioTasks:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.running: dict[Job, tuple[asyncio.Task[None] | None, object]] = {}

    def event(self) -> Event:
        return _AsyncioEvent(self._loop)

    def jobs(self) -> list[tuple[Job, object]]:
        return [(job, about) for job, (_, about) in list(self.running.items())]

    def soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(callback)

    @types.coroutine
    def pause(self) -> Generator[None, None, None]:
        yield  # as asyncio.sleep(0) does

    def start(self, job: Job, context: Context, about: object = None) -> None:
        loop = self._loop
        if loop.get_task_factory() is not None:
            task = loop.create_task(self._run(job), context=context)
        elif sys.version_info >= (3, 12):
            self.running[job] = None, about  # a dump may be wanted while its first step blocks
            task = asyncio.Task(self._run(job), loop=loop, context=context, eager_start=True)
        else:
            task = asyncio.Task(self._run(job), loop=loop, context=context, name="job")
        if not task.done():
            self.running[job] = task, about

    async def _run(self, job: Job) -> None:
        # A callback at the task's end would cost another turn of the loop.
        try:
            await job
        finally:
            self.running.pop(job, None)

    def _unfinished(self) -> list[asyncio.Task[None]]:
        for job, (task, _) in list(self.running.items()):
            if task is not None and task.done():  # cancelled before it began
                del self.running[job]
                job.close()
        return [task for task, _ in self.running.values() if task is not None]

    async def join(self) -> None:
        while tasks := self._unfinished():
            await asyncio.wait(tasks)

    async def cancel(self) -> None:
        while self.running:
            await asyncio.sleep(0)  # so that every job has begun, and will see its cancellation
            if tasks := self._unfinished():
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)
