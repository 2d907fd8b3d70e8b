"""What stages tell of their work, beyond the records that the engine counts for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Tally:
    """That of one row of `run.counts()`, which all the copies of a stage share."""

    __slots__ = ("_kept", "failed", "left", "looped", "retries", "retrying", "skipped")

    def __init__(self) -> None:
        self.failed = 0  # records
        self.retries = 0  # calls
        self.retrying = 0  # records, now
        self.skipped = 0  # records that an earlier run had finished
        self.looped = 0  # records that `recurse` has begun, which are the job's real work
        self._kept: dict[Callable[[], int], None] = {}

    @property
    def kept(self) -> int:
        """How many records the stage has consumed and is not yet done with."""
        return sum(count() for count in self._kept)

    @contextmanager
    def keeping(self, count: Callable[[], int]) -> Iterator[None]:
        self._kept[count] = None
        try:
            yield
        finally:
            del self._kept[count]
