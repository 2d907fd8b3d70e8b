"""One call of a service: its receipt, and what its caller is told."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Final, Protocol

from ...backend.loop import Timer
from ...core.run import Run
from ...errors import StageError, Stalled
from ...log import Logger
from ..calls.failures import CallReceipt
from ..pool.bypass import Bypass, bypasses_of

log = Logger("pipeflow.service")

TOO_BUSY: Final = "the service is too busy to answer this call in time"


class Overloaded(Exception):
    """The service could not have answered in time, or is full. This call was not started."""


class NeverBegun(Overloaded, TimeoutError):
    """The call's time ran out before it could be started."""


class ServiceClosed(Exception):
    """The service is ending, or has ended. This call was not started."""


class CallerLeft(StageError):
    """Ends the stages that work for a stream that has been left. It is nobody's fault."""


class Owner(Protocol):
    """A service's line, as its calls see it."""

    run: Run
    unfinished: int
    told: Any  # the errors that have reached a call

    def withdraw(self, call: "ServiceCall") -> bool: ...
    def note_giving_up(self, call: "ServiceCall") -> None: ...
    def note_duration(self, call: "ServiceCall") -> None: ...


class ServiceCall(CallReceipt):
    """A call's receipt, and its caller's wait."""

    __slots__ = (
        "bypass",
        "deadline",
        "entered",
        "future",
        "is_answered",
        "is_reviewed",
        "left_with",
        "line",
        "made",
        "resume",
        "sleep",
        "task",
        "timer",
    )
    context: Context
    made: float
    entered: float  # when the flow began on it
    task: Any  # the caller's
    sleep: Callable[[Any], Awaitable[object]]  # how the caller waits
    future: Any

    def __init__(self, line: Owner, record: Any) -> None:
        # All that `Receipt` would set, without the cost of calling it.
        self._count = 1
        self._parents = ()
        self.error = self.diverted = None
        self.reached_end = self.settled = self.is_reviewed = self.is_answered = False
        self.line = line
        self.tag = record
        self.results = []
        self.deadline: float | None = None  # until it has been looked for
        self.timer: Timer | None = None
        self.bypass: Bypass | None = None
        self.resume: Callable[[], object] | None = None  # while the caller waits
        self.left_with: Exception | None = None  # if the caller stopped waiting: what it is told

    def bypass_pools(self) -> None:
        """Have pools neither keep it in order with other calls, nor them with it."""
        self.bypass = bypasses_of(self.line.run).setdefault(id(self.context), Bypass())

    def wake(self) -> None:
        resume, self.resume = self.resume, None
        if resume is not None:
            resume()

    def _settle(self) -> None:
        if self.bypass is not None and not self._count:
            del bypasses_of(self.line.run)[id(self.context)]
        if self.settled:
            return
        self.settled = True
        self.line.unfinished -= 1
        error = self.error
        if error is not None and isinstance(error, StageError | Stalled):
            self.line.told.add(error)
        if (resume := self.resume) is not None:
            self.resume = None
            resume()
        elif type(self.left_with) is TimeoutError:
            if error is None:
                self.line.note_duration(self)
            else:
                log.warning("a call failed after its caller had left", exc_info=error)

    _finish = _settle  # it has no parents

    def raise_failure(self) -> None:
        """Raise its error, if it has one."""
        error = self.left_with or self.error or self.diverted
        # One exception raised in many tasks would gather the tracebacks of them all.
        if type(error) is StageError:
            raise StageError(*error.args)
        if error is not None:
            raise error.with_traceback(None)
