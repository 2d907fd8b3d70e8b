"""What the owner of a run can do with it."""

from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine import Engine
    from .stage import Stage
    from .states import Count, StageState


class Run:
    """A running flow."""

    __slots__ = ("__weakref__", "_engine")

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    @property
    def done(self) -> bool:
        """Whether every stage has ended. `wait` then says how."""
        return not self._engine.root.running

    @property
    def stopping(self) -> bool:
        """Whether it has been told to stop."""
        return self._engine.stopping

    @property
    def cut_short(self) -> str | None:
        """Why it was cancelled while its stages ran, if it was."""
        return self._engine.cut_short

    async def wait(self) -> None:
        """Wait until every stage has ended.

        Raises `StageError` or `Stalled`; or `Unfinished`, if `stop` ran out of time.
        """
        await self._engine.wait()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._engine.wait().__await__()

    def stop(self, grace: float | None = 30.0) -> "Run":
        """End the sources, so that what is under way drains. After `grace` seconds, cancel.

        This returns at once. Await the result to wait for the end.
        """
        self._engine.stop(grace)
        return self

    def cancel(self) -> None:
        """End every stage now, without an end of file. Open receipts fail."""
        self._engine.cancel()

    def counts(self) -> "list[Count]":
        """A row for each stage of the flow, then one for each kind of stage in its subroutines."""
        return self._engine.counts()

    def states(self, stages: "Iterable[Stage] | None" = None) -> "list[StageState]":
        """What each stage that has not ended is doing."""
        return self._engine.states(stages)

    def __repr__(self) -> str:
        return f"<Run, {'done' if self.done else 'stopping' if self.stopping else 'running'}>"
