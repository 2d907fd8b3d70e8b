"""Reads a log as it grows, is rotated and is truncated."""

import os
from collections.abc import AsyncGenerator, Callable
from contextlib import closing, suppress
from io import FileIO
from typing import Any, Final

import anyio
from anyio import to_thread

from ...extend import IO
from .lines import LineDecoder
from .reading import BLOCK, open_without_waiting

POLL_SECONDS: Final = 0.05
_REMEMBERED: Final = 4096  # bytes


async def followed_lines(
    path: str, new_decoder: Callable[[], LineDecoder], from_end: bool, io: IO[Any, str]
) -> AsyncGenerator[list[str], None]:
    with closing(_Log(path, new_decoder, from_end)) as log:
        while not io.stopping:  # a stop does not reach it by itself within `append`
            lines = await to_thread.run_sync(log.read)
            if lines is None:
                await anyio.sleep(POLL_SECONDS)
            else:
                yield lines
                log._decoder.check()


class _Log:
    def __init__(self, path: str, new_decoder: Callable[[], LineDecoder], from_end: bool) -> None:
        self._path = path
        self._new_decoder = new_decoder
        self._decoder = new_decoder()
        self._from_end = from_end
        self._files: list[FileIO] = []  # the one being read, and any that have had its name since
        self._position = 0
        self._latest = b""  # what was read just before that position

    def read(self) -> list[str] | None:
        """Some more lines, or None if there is nothing new. This blocks."""
        self._notice_rotation()
        if self._from_end and self._files:
            self._skip_to_last_line()
        self._from_end = False
        if not self._files:
            return None
        # A writer goes on with the old file until it has written to a new one.
        is_over = any(os.fstat(file.fileno()).st_size for file in self._files[1:])
        data = os.pread(self._files[0].fileno(), BLOCK, self._position - len(self._latest))
        # Its size would not show that the file was truncated and has grown again.
        if not data.startswith(self._latest):
            return self._start_again()
        if new := data[len(self._latest) :]:
            self._position += len(new)
            self._latest = data[-_REMEMBERED:]
            return self._decoder.feed(new)
        if not is_over:
            return None
        self._files.pop(0).close()
        return self._start_again()

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _notice_rotation(self) -> None:
        with suppress(FileNotFoundError):
            named = os.stat(self._path)
            if not any(os.path.samestat(named, os.fstat(f.fileno())) for f in self._files):
                file = FileIO(self._path, opener=open_without_waiting)
                if len(self._files) > 1 and not os.fstat(self._files[-1].fileno()).st_size:
                    self._files.pop().close()  # or an idle log would cost a descriptor a day
                self._files.append(file)

    def _skip_to_last_line(self) -> None:
        descriptor = self._files[0].fileno()
        start = max(0, os.fstat(descriptor).st_size - BLOCK)
        data = os.pread(descriptor, BLOCK, start)
        whole = data[: data.rfind(b"\n") + 1]
        self._position, self._latest = start + len(whole), whole[-_REMEMBERED:]

    def _start_again(self) -> list[str]:
        last = self._decoder.finish()
        self._decoder, self._position, self._latest = self._new_decoder(), 0, b""
        return last
