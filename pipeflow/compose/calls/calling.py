"""Calling a user's function with retries, a timeout, a resource, an executor or `errors`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

from ...backend.contexts import awaited_in, changes
from ...backend.timeouts import Timed, time_limit
from ...core.io import IO
from ...core.receipts import Hold
from ...core.waiting import Bell
from ...errors import StageError
from ...graph.graph import Node
from ...graph.steps import NOTHING, is_pending
from .allowances import spend_together
from .equipment import provided
from .error_flow import diverting, errors_of
from .executors import Executor, Outcome, Submission
from .failures import CallReceipt, Failed
from .settings import CallSettings
from .throttle import ThrottlesBefore


class GaveUp(NamedTuple):
    """In place of a result: the last attempt has failed."""

    error: BaseException
    attempts: int


class Submitted(NamedTuple):
    """An attempt that an executor has, and the context that its function's variables go back to."""

    submission: Submission
    context: Context
    before: Context


class Caller:
    """One running stage's calls of its function."""

    def __init__(self, io: IO[Any, Any], settings: CallSettings, node: Node | None = None) -> None:
        """A step that may be fused with others says which `node` it is."""
        self.io, self.stage = io, io._stage
        self.settings = settings
        self.function = settings.function  # with its resource, once that is open
        self.executor: Executor | None = None
        self.bell = Bell()  # rings when the executor has finished a call
        self._node = node or io._stage.node
        self._throttles: ThrottlesBefore | None = None
        self._timed: Timed | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Caller"]:
        io, settings = self.io, self.settings
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            stack.enter_context(diverting(io, settings.errors))
            if settings.executor is not None:
                self.executor = await enter(provided(io, settings, settings.new_executor))
            elif settings.resource is not None:
                resources = await enter(provided(io, settings, settings.new_resources))
                self.function = partial(self.function, await enter(resources.borrowed(io)))
            yield self

    # As a step: the fused loop makes the first attempt, and comes here only if that fails

    @asynccontextmanager
    async def as_step(self) -> AsyncIterator[tuple[Callable[[Any], Any], Callable[..., Any]]]:
        async with self.opened():
            yield self.function if self.settings.timeout is None else self._begin, self.recover

    async def recover(self, record: Any, error: BaseException) -> Any:
        """The result of a later attempt on the record in hand, or else `NOTHING`."""
        result = await self.retried(record, self.stage.record_context(), error)
        if type(result) is not GaveUp:
            return result
        await self.give_up(record, self.io.hold(), result, spare=False)
        return NOTHING

    # One attempt

    def _begin(self, record: Any) -> Any:
        result = self.function(record)
        if self.settings.timeout is not None and is_pending(result, record):
            return (self._timed or self.timed)(result)
        return result

    async def timed(self, pending: Awaitable[Any], spent: float = 0.0) -> Any:
        """Await within the timeout, of which `spent` seconds have gone."""
        if self._timed is None:
            assert self.settings.timeout is not None
            self._timed = time_limit(self.stage.dispatcher.loop, self.settings.timeout)
        return await self._timed(pending, spent)

    async def attempt(self, record: Any, context: Context | None) -> Outcome:
        """An error is returned, since a `StopIteration` could not be raised from here."""
        if self.executor is not None:
            context = self.io.context if context is None else context
            return await self.outcome(self.submit(record, context, urgent=True))
        try:
            result = self._begin(record) if context is None else context.run(self._begin, record)
            if is_pending(result, record):
                await self.io.take_task()
                result = await (result if context is None else awaited_in(context, result))
                await self.stage.check()  # the function may have swallowed a cancellation
        except Exception as error:
            return None, error
        return result, None

    def submit(self, record: Any, context: Context, *, urgent: bool = False) -> Submitted:
        # A copy, as the record's own may be wanted here while the thread is in it.
        assert self.executor is not None
        submission = self.executor.submit(record, self.bell.ring, context.copy(), urgent=urgent)
        return Submitted(submission, context, context.copy())

    async def outcome(self, submitted: Submitted) -> Outcome:
        submission, context, before = submitted
        try:
            while not submission.done:
                await self.io.wait(self.bell)
        finally:
            submission.done = True
        self.copy_variables(submission.context, context, before)
        return submission.outcome

    def copy_variables(self, source: Context, target: Context, before: Context) -> None:
        """Set in `target` what a thread has set in `source`."""
        for variable, value in changes(source.copy(), before):
            if target is self.stage.context:
                variable.set(value)
            else:
                target.run(variable.set, value)

    # After a failure

    async def retried(self, record: Any, context: Context | None, error: BaseException) -> Any:
        """The result of a later attempt, or `GaveUp`. The first has failed with `error`."""
        attempts = 1
        while self.may_retry(error, attempts):
            await self.pause(attempts, [record])
            result, again = await self.attempt(record, context)
            if again is None:
                return result
            error, attempts = again, attempts + 1
        return GaveUp(error, attempts)

    def may_retry(self, error: BaseException, attempts: int) -> bool:
        """Raises `error` itself if it is the end of the stage, and no failure of the record."""
        is_own = self.stage.life.cancelled or getattr(error, "owner", None) is self.stage
        if is_own or isinstance(error, KeyboardInterrupt | SystemExit):
            raise error
        retry = self.settings.retry
        return retry is not None and isinstance(error, Exception) and retry.allows(error, attempts)

    async def pause(self, attempts: int, records: list[Any]) -> None:
        """Wait before the next attempt, and for the throttles that it must pass."""
        assert self.settings.retry is not None
        io, seconds = self.io, self.settings.retry.pause(attempts)
        self.stage.pipeline.call_failed(retrying=True)
        due = io.now() + seconds
        await io.wait(self.bell, seconds)  # even for no time, to notice a cancellation
        while io.now() < due:
            await io.wait(self.bell, due - io.now())
        self._throttles = self._throttles or ThrottlesBefore(io, self._node)
        await spend_together(self._throttles.charges(records))

    async def give_up(self, record: Any, hold: Hold, failure: GaveUp, *, spare: bool) -> None:
        """Send the record to the `errors` flow, or else raise its error.

        With `spare`, the stage has more to lose than this record, and goes on if a caller can be
        told instead.
        """
        name, errors = self._node.name, self.settings.errors
        error = StageError(name, failure.error)
        callers = [receipt for receipt in hold.receipts() if isinstance(receipt, CallReceipt)]
        if errors is not None or (spare and callers):  # Otherwise its supervisor will say so.
            self.stage.pipeline.call_failed()
        if errors is not None and isinstance(failure.error, Exception):
            for caller in callers:
                caller.diverted = error
            failed = Failed(record, failure.error, failure.attempts, name)
            if await errors_of(self.io, errors).send(self.io, failed, hold):
                hold.release()
                return
        if not (spare and callers):
            raise failure.error if isinstance(failure.error, StageError) else error
        hold.fail(error)
