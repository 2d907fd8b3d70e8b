"""Cancelling a stage's task, in a way that leaves it time to clean up."""

from types import TracebackType
from typing import Any, Final

import anyio

from .loop import Loop, Timer

# How long a cancelled stage may await its clean-up on asyncio without a shield.
CLEANUP_GRACE: Final = 5.0


class CancelOnceScope:
    """A cancel scope that, on asyncio, cancels once and insists only after `CLEANUP_GRACE`.

    anyio cancels every await in a cancelled scope. Trio code expects that, but asyncio code expects
    to await freely in `finally`. So a second scope inside the first shields the clean-up.
    """

    __slots__ = ("_inner", "_loop", "_outer", "_task", "_timer")

    def __init__(self, loop: Loop, task: Any) -> None:
        self._loop = loop
        self._task = task
        self._outer = anyio.CancelScope()
        self._inner = anyio.CancelScope()
        self._timer: Timer | None = None

    def __enter__(self) -> "CancelOnceScope":
        self._outer.__enter__()
        self._inner.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._task = None
        if self._timer is not None:
            self._timer.cancel()
        self._inner.__exit__(kind, error, traceback)
        return bool(self._outer.__exit__(kind, error, traceback))

    @property
    def cancel_called(self) -> bool:
        return self._outer.cancel_called

    def cancel(self) -> None:
        if self._outer.cancel_called:
            self.insist()
        else:
            self._loop.after_cancel(self._task, self._outer.cancel, self._allow_cleanup)

    def _allow_cleanup(self) -> None:
        if self._task is not None and not self._inner.shield:
            self._inner.shield = True
            self._timer = self._loop.at(self._loop.time() + CLEANUP_GRACE, self.insist)

    def spare(self) -> None:
        """Take the cancellation back, until `insist`."""
        self._inner.shield = True

    def insist(self) -> None:
        self._inner.shield = False
