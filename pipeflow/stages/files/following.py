"""Reads the lines of a log as it grows and is rotated, and says where each one ends."""

import threading
from collections.abc import AsyncGenerator, Callable
from contextvars import copy_context
from typing import Any, Final, NamedTuple, Protocol

import anyio
from anyio import to_thread

from ...extend import IO
from .lines import LineDecoder
from .log_files import Fingerprint, LogFile
from .reading import BLOCK
from .rotation import Generation, Rotation, log

POLL_SECONDS: Final = 0.05
_LOST: Final = "lines of a log were gone before they were read"
_MAY_BE_LOST: Final = "a log was emptied or replaced, and its last lines may not have been read"
_HINT: Final = "if its rotated files are kept in another folder, name that with OLDDIR"


class Mark(NamedTuple):
    """A place in a log: so many `lines` after an `offset` in a `file`. A checkpoint keeps it."""

    file: Fingerprint
    finished: list[Fingerprint]  # the last few files before it
    offset: int
    lines: int


Block = tuple[Mark, list[str]]  # some lines, and the place before them


class Bookmark(Protocol):
    """Keeps a follower's place from one run to the next."""

    async def load(self, io: IO[Any, Any]) -> Mark | None: ...

    async def begin_block(self, io: IO[Any, Any], block: Block) -> None: ...


def ends_lines_as_ascii(encoding: str) -> bool:
    return "\n".encode(encoding.removesuffix("-sig")) == b"\n"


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
            if data := self._read(oldest):
                return self._block(data)
            if not (is_over or (oldest.file is None and rotation.is_current)):
                return None
            if oldest.file is None and oldest.seen.samples:
                is_sure = self._position < oldest.seen.size
                log.warning(_LOST if is_sure else _MAY_BE_LOST, file=self._path, hint=_HINT)
            block = self._block(b"")
            rotation.finish_oldest()
            return block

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
    start = max(0, file.seen.size - BLOCK)
    return start + file.read(start, file.seen.size - start).rfind(b"\n") + 1
