"""Reads the lines of a log as it grows and is rotated, and says where each one ends."""

import threading
from collections.abc import AsyncGenerator, Callable
from contextvars import copy_context
from time import monotonic
from typing import Any, Final, NamedTuple, Protocol

import anyio
from anyio import to_thread

from ...extend import IO
from .compression import format_of
from .lines import LineDecoder
from .log_files import Fingerprint, LogFile
from .reading import BLOCK
from .rotation import Generation, Rotation, log

POLL_SECONDS: Final = 0.05
LATE_SECONDS: Final = 300.0  # of silence, after which a rotated file is let go
_LOST: Final = "lines of a log were gone before they were read"
_MAY_BE_LOST: Final = "a log was emptied or replaced, and its last lines may not have been read"
_HINT: Final = "if its rotated files are kept in another folder, name that with OLDDIR"


class Mark(NamedTuple):
    """A place in a log: so many `lines` after an `offset` in a `file`. A checkpoint keeps it."""

    file: Fingerprint
    finished: list[Fingerprint]  # the last few files before it
    offset: int
    lines: int


# Some lines, and the place before them. Those that came late to a rotated file have none.
Block = tuple[Mark | None, list[str]]


class Bookmark(Protocol):
    """Keeps a follower's place from one run to the next."""

    async def load(self, io: IO[Any, Any]) -> Mark | None: ...

    async def begin_block(self, io: IO[Any, Any], block: Block) -> None: ...


def ends_lines_as_ascii(encoding: str) -> bool:
    return "\n".encode(encoding.removesuffix("-sig")) == b"\n"


class _Previous:
    """The last file with text that was finished. One of several writers may yet add to it."""

    def __init__(self, file: LogFile, position: int, decoder: LineDecoder) -> None:
        self.file, self._position, self._decoder = file, position, decoder
        self._deadline = monotonic() + LATE_SECONDS

    @property
    def has_expired(self) -> bool:
        return monotonic() > self._deadline

    def late_lines(self) -> list[str] | None:
        """None if it has not grown."""
        self._decoder.check()
        if not (data := self.file.read(self._position, BLOCK)):
            return None
        self._position += len(data)
        self._deadline = monotonic() + LATE_SECONDS
        return self._decoder.feed(data)

    def finish(self) -> list[str]:
        self.file.close()
        return self._decoder.finish()


class Follower:
    """`new_decoder(offset)` makes the decoder for a file that is read from that byte on."""

    def __init__(
        self,
        path: str,
        encoding: str,
        new_decoder: Callable[[int], LineDecoder],
        *,
        from_end: bool,
        old_folder: str | None,
    ) -> None:
        self._path, self._new_decoder, self._from_end = path, new_decoder, from_end
        self._can_find_lines = ends_lines_as_ascii(encoding)
        self._rotation = Rotation(path, old_folder)
        self._mutex, self._is_closed = threading.Lock(), threading.Event()
        self._reading: Generation | None = None
        self._previous: _Previous | None = None
        self._decoder = new_decoder(0)
        self._position = 0  # of the next byte to read
        self._offset = self._lines = 0  # where a line began, and how many have been cut since
        self._to_skip = 0  # lines that an earlier run has finished
        self._has_moved = False  # since a block last told its place

    async def lines(
        self, io: IO[Any, Any], bookmark: Bookmark | None
    ) -> AsyncGenerator[list[str], None]:
        if bookmark and (mark := await bookmark.load(io)):
            self._rotation.resume(mark.file, mark.finished)
            self._begin(self._rotation.waiting[0], mark.offset)
            self._to_skip = mark.lines
        try:
            await to_thread.run_sync(self._start)
            while not io.stopping:  # a stop does not reach it by itself within `append`
                if (block := await to_thread.run_sync(self._next_block)) is None:
                    await anyio.sleep(POLL_SECONDS)
                    continue
                if bookmark:
                    await bookmark.begin_block(io, block)
                yield block[1]
                self._decoder.check()
        finally:
            self._is_closed.set()
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(self._close)

    def _start(self) -> None:
        with self._mutex:
            if self._is_closed.is_set():
                return
            self._rotation.look()
            if self._reading is None and (live := self._rotation.live) and live.file:
                self._begin(live, _last_line(live.file) if self._from_end else 0)
        watch = copy_context().run
        threading.Thread(target=watch, args=[self._watch], name="follow", daemon=True).start()

    def _watch(self) -> None:
        """Hold on to each new file of the log, even while the pipeline or its loop is busy."""
        while not self._is_closed.wait(POLL_SECONDS):
            with self._mutex:
                if not self._is_closed.is_set():
                    self._rotation.look()

    def _close(self) -> None:
        with self._mutex:
            self._rotation.close()
            if self._previous is not None:
                self._previous.file.close()

    def _begin(self, generation: Generation, offset: int) -> None:
        self._reading, self._decoder = generation, self._new_decoder(offset)
        self._position = self._offset = offset
        self._lines = self._to_skip = 0
        self._has_moved = True

    def _mark(self) -> Mark:
        assert self._reading is not None
        finished = list(self._rotation.finished)[-3:]
        return Mark(self._reading.seen, finished, self._offset, self._lines + self._to_skip)

    def _next_block(self) -> Block | None:
        """None if there is nothing new. Between others, a block with no lines tells the place."""
        with self._mutex:
            rotation = self._rotation
            if not self._is_closed.is_set():
                rotation.look()
            if not rotation.waiting:
                return None
            oldest, *later = rotation.waiting
            if oldest is not self._reading:
                self._begin(oldest, 0)
            # A writer goes on with the old file until it has written to a new one.
            is_over = any(each.file and each.file.start() is not None for each in later)
            if self._has_moved:
                self._has_moved = False
                return self._mark(), []
            if (late := self._late_lines()) is not None:
                return None, late
            if data := self._read(oldest):
                return self._block(data)
            if not (is_over or (oldest.file is None and rotation.is_current)):
                return None
            has_text = oldest.file is not None and oldest.file.start() is not None
            if has_text and self._previous is not None:
                return None, self._leave_previous()
            if oldest.file is None and oldest.seen.samples:
                is_sure = self._position < oldest.seen.size
                log.warning(_LOST if is_sure else _MAY_BE_LOST, file=self._path, hint=_HINT)
            block = self._block(b"")
            if (file := rotation.finish_oldest()) is not None:
                if has_text and self._can_find_lines and not format_of(file.path):
                    decoder = self._new_decoder(self._position)
                    self._previous = _Previous(file, self._position, decoder)
                else:
                    file.close()
            return block

    def _late_lines(self) -> list[str] | None:
        if (previous := self._previous) is None:
            return None
        rotation, file = self._rotation, previous.file
        is_back = any(each.seen.inode == file.seen.inode for each in rotation.waiting if each.file)
        if is_back or not file.continues(rotation.finished[-1]):
            return self._leave_previous()
        if (lines := previous.late_lines()) is None:
            return self._leave_previous() if previous.has_expired else None
        rotation.finished[-1] = file.fingerprint()  # or a copy of it would seem to be a new file
        return lines

    def _leave_previous(self) -> list[str]:
        assert self._previous is not None
        previous, self._previous = self._previous, None
        return previous.finish()

    def _read(self, generation: Generation) -> bytes:
        if (file := generation.file) is None or (start := file.start()) is None:
            return b""
        if start > self._position and (self._can_find_lines or start > 3):
            self._position = self._offset = start if self._can_find_lines else start & ~1
        if generation is not self._rotation.live:
            return file.read(self._position, BLOCK)
        seen = generation.seen
        data = file.read(self._position, max(0, min(BLOCK, seen.size - self._position)))
        return data if file.continues(seen) else b""  # It may have been truncated just now.

    def _block(self, data: bytes) -> Block:
        """With no `data`, the file has ended."""
        mark = self._mark()
        lines = self._decoder.feed(data, is_last=not data)
        self._lines += len(lines)
        if self._can_find_lines and (end := data.rfind(b"\n") + 1) and data.find(b"\r", end) < 0:
            self._offset, self._lines = self._position + end, 0
        self._position += len(data)
        self._has_moved = 0 < len(data) < BLOCK
        skipped = min(self._to_skip, len(lines))
        self._to_skip -= skipped
        return mark, lines[skipped:]


def _last_line(file: LogFile) -> int:
    """Where the line that is not yet finished begins."""
    for end in range(file.seen.size, 0, -BLOCK):
        start = max(0, end - BLOCK)
        if after := file.read(start, end - start).rfind(b"\n") + 1:
            return start + after
    return 0
