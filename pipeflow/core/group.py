"""What a stage may see of a subpipeline, and do to it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from .stage import Stage
from .waiting import Bell

if TYPE_CHECKING:
    from .run import Run


class Group(Protocol):
    """Stages that start and fail together: a whole flow, a `callpipe` or an `addpipe`."""

    ended: Bell
    error: BaseException | None
    cancelled: bool
    depth: int

    @property
    def run(self) -> "Run":
        """The whole run."""

    @property
    def running(self) -> bool:
        """Whether any of its stages has yet to end. `ended` rings when the last has."""

    def all_stages(self) -> Iterable[Stage]: ...

    def stop_sources(self) -> None:
        """End its sources, so that what is under way drains."""

    def fail(self, error: BaseException) -> None:
        """End it as if one of its stages had raised `error`."""

    def cancel(self, reason: BaseException | None = None) -> None:
        """End it now, without an end of file. Open receipts fail."""
