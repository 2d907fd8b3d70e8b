"""How `getfiles` reads one file after another."""

import os
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from contextvars import Context
from time import perf_counter
from typing import TYPE_CHECKING, Any, Final

from anyio import to_thread

from ...extend import IO
from .encoding import Decoding
from .lines import FirstLine, LineDecoder
from .reading import counted_lines, file_lines, small_file

if TYPE_CHECKING:
    from ...extend.checkpoints import Counting

# Seconds. A trip to a thread costs ten times as much as a small file that the system has cached.
# So while files come quicker than this they are read in the event loop, and otherwise in a thread.
QUICK: Final = 0.001


class FileReader:
    """Gives the lines of each file to a running `ExpandInParts`."""

    def __init__(
        self,
        io: IO[Any, str],
        decoding: Decoding,
        *,
        marks_crlf: bool,
        marks_first: bool,
        counting: "Counting | None",
    ) -> None:
        self.has_more = False
        self._io, self._decoding, self._counting = io, decoding, counting
        self._marks_crlf, self._marks_first = marks_crlf, marks_first
        self._is_quick = self._is_at_top = False
        self._blocks: AsyncGenerator[Iterable[str], None] | None = None

    def begin(self, record: str | os.PathLike[str], context: Context | None) -> Iterable[str]:
        name = os.fspath(record)
        if isinstance(record, str) and name != name.strip() and not os.path.lexists(name):
            name = name.strip()
        if not name:
            return ()
        name = os.fsdecode(name)
        decoder = LineDecoder(self._decoding, f'"{name}"', marks_crlf=self._marks_crlf)
        self._is_at_top = self._marks_first
        was_tried = self._is_quick
        data = self._timed(name) if was_tried else None
        if data is not None and self._counting is None:
            return self._whole(name, decoder, data)
        self._blocks, self.has_more = self._in_blocks(name, decoder, data, was_tried), True
        return ()

    async def more(self) -> Iterable[str]:
        assert self._blocks is not None
        await self._io.take_task()
        lines = await anext(self._blocks, None)
        self.has_more = lines is not None
        return lines or ()

    async def close(self, part: object) -> None:
        if self._blocks is not None:
            await self._blocks.aclose()

    async def _in_blocks(
        self, name: str, decoder: LineDecoder, data: bytes | None, was_tried: bool
    ) -> AsyncGenerator[Iterable[str], None]:
        if not was_tried:
            data = await to_thread.run_sync(self._timed, name)
        if self._counting is not None:
            blocks = counted_lines(self._io, self._counting, name, decoder, data)
        elif data is None:
            blocks = file_lines(name, decoder)
        else:
            yield self._whole(name, decoder, data)
            return
        async with aclosing(blocks):
            async for lines in blocks:
                yield self._marked(name, lines)

    def _whole(self, name: str, decoder: LineDecoder, data: bytes) -> Iterable[str]:
        lines = self._marked(name, decoder.feed(data, is_last=True))
        return lines if decoder.fault is None else _followed_by(lines, decoder.fault)

    def _timed(self, name: str) -> bytes | None:
        began = perf_counter()
        data = small_file(name)
        self._is_quick = perf_counter() - began < QUICK
        return data

    def _marked(self, name: str, lines: list[str]) -> list[str]:
        if self._is_at_top and lines:
            first = FirstLine(lines[0])
            first.file, first.line = name, lines[0]
            lines[0], self._is_at_top = first, False
        return lines


def _followed_by(lines: list[str], fault: Exception) -> Iterator[str]:
    yield from lines
    raise fault
