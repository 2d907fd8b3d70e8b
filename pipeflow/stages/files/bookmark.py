"""The checkpoint stage behind `follow`, which keeps its place in the log."""

from contextlib import nullcontext
from typing import Any, Final

from ...extend import IO, Checkpoint, CheckpointFile, Place, Placed, Receipt, Select, Work, builtin
from .following import Block, Follower, Mark
from .log_files import Fingerprint

_NAME: Final = "log"  # whatever its path: its files are known by their content


class _Bookmark:
    """A position is a `Mark`, and a number of further lines."""

    _checkpoint: Checkpoint
    _mark: Mark

    def __init__(self, file: CheckpointFile) -> None:
        self._file = file
        self._lines = 0
        self._is_late = self._has_place = False

    async def load(self, io: IO[Any, Any]) -> Mark | None:
        self._checkpoint = self._file.open(io)
        if (position := await self._checkpoint.position(io, _NAME)) is None:
            return None
        self._has_place = True
        (file, finished, offset, lines), further = position
        return Mark(
            Fingerprint(*file), [Fingerprint(*f) for f in finished], offset, lines + further
        )

    async def begin_block(self, io: IO[Any, Any], block: Block) -> None:
        mark, lines = block
        self._is_late = mark is None
        if mark is None:
            return
        self._mark, self._lines = mark, 0
        if not self._has_place:  # Without one, the next run would take no rotated file.
            await self._checkpoint.begin_at(io, _NAME, (self._mark, 0))
            self._has_place = True
        elif not lines:
            self._checkpoint.reach(_NAME, (self._mark, 0))

    def admit(self, line: str) -> Receipt:
        self._lines += not self._is_late
        return self._checkpoint.receipt(_NAME, (self._mark, self._lines))


@builtin("checkpoint", needs=lambda file: [file], resumes=lambda _: None, in_specs=False)
def bookmarking(file: CheckpointFile) -> Placed[str, str]:
    def choose(place: Place) -> Work[str, str]:
        bookmark = place.shared[Follower, place.node.inputs[0].node] = _Bookmark(file)
        return Select(bool, open=lambda io: nullcontext(bookmark.admit), gives_receipts=True)

    return Placed(choose)
