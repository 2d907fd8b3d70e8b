"""Reads files and pipes a block at a time, without blocking the event loop."""

import os
import select
import stat
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from io import BufferedReader, FileIO
from math import inf
from typing import TYPE_CHECKING, Any, Final

import anyio
from anyio import to_thread

from ...extend import IO
from .compression import Unpacker, format_of
from .encoding import KEEP_STRAY_BYTES, Decoding
from .in_place import refuse_partial, whole_name
from .lines import LineDecoder

if TYPE_CHECKING:
    from ...extend.checkpoints import Counting

# A trip to a thread costs as much as a few thousand lines; much more would not stay in the cache.
BLOCK: Final = 1 << 18


async def file_blocks(path: str) -> AsyncGenerator[bytes, None]:
    """What the file holds now. Reading on as it grows would make `< f | >> f` endless."""
    with await to_thread.run_sync(_open, path) as file:
        status = os.fstat(file.fileno())
        # Files under /proc claim to be empty.
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        async with aclosing(blocks_of(file, size or inf)) as blocks:
            async for block in blocks:
                yield block


def _open(path: str) -> FileIO:
    refuse_partial(path)
    return FileIO(path, opener=open_without_waiting)


def small_file(path: str) -> bytes | None:
    """All of a sound, regular file that unpacks to less than a block; or else None. This blocks."""
    real, status = path, os.lstat(path)  # before it is opened, which a FIFO's writer would notice
    if stat.S_ISLNK(status.st_mode):
        real, status = os.path.realpath(path), os.stat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size >= BLOCK:
        return None
    descriptor = open_without_waiting(path, os.O_RDONLY)
    try:
        data = os.read(descriptor, status.st_size + 1)
    finally:
        os.close(descriptor)
    if len(data) != status.st_size or os.access(whole_name(real), os.F_OK):
        return None
    format = format_of(path)
    return _unpacked_whole(data, Unpacker(format, path)) if format else data


def _unpacked_whole(data: bytes, unpacker: Unpacker) -> bytes | None:
    whole = b""
    try:
        for part in unpacker.feed(data, BLOCK):
            if len(whole := whole + part) >= BLOCK:
                return None
        unpacker.finish()
    except ValueError:
        return None  # so that it is read in blocks, and its good lines come before the error
    return whole


def open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # or a FIFO would wait here for its writer


async def blocks_of(file: FileIO | BufferedReader, remaining: float) -> AsyncGenerator[bytes, None]:
    descriptor = file.fileno()
    read = file.read1 if isinstance(file, BufferedReader) else file.read
    mode, was_blocking = os.fstat(descriptor).st_mode, os.get_blocking(descriptor)
    # A thread that waited for an idle pipe could not be cancelled.
    can_poll = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or file.isatty()
    try:
        while size := int(min(BLOCK, remaining)):
            if can_poll:
                await _readable(descriptor)
                block = read(size)
            else:
                block = await to_thread.run_sync(read, size)
            if block == b"":
                return
            if block is not None:
                remaining -= len(block)
                yield block
    finally:
        os.set_blocking(descriptor, was_blocking)  # uvloop changes it, and the shell shares it


async def _readable(descriptor: int) -> None:
    # macOS's kqueue refuses /dev/tty, and is silent when the last writer of a named pipe leaves.
    if sys.platform == "darwin" and os.fstat(descriptor).st_nlink:
        while not (await to_thread.run_sync(select.select, [descriptor], [], [], 0.1))[0]:
            pass
    else:
        await anyio.wait_readable(descriptor)


def file_lines(path: str, decoder: LineDecoder) -> AsyncGenerator[list[str], None]:
    """The lines of a file, which is decompressed if its suffix says so."""
    return lines_of(_text_blocks(path), decoder)


def _text_blocks(path: str) -> AsyncGenerator[bytes, None]:
    blocks, format = file_blocks(path), format_of(path)
    return _unpacked(blocks, Unpacker(format, path)) if format else blocks


async def _one_block(block: bytes) -> AsyncGenerator[bytes, None]:
    yield block


async def counted_lines(
    io: IO[Any, Any],
    counting: "Counting",
    path: str,
    decoder: LineDecoder,
    whole: bytes | None = None,
) -> AsyncGenerator[list[str], None]:
    """`file_lines` before a checkpoint, which must not take half of a line for a record.

    `whole` is the file's content, if that has been read already.
    """
    counts = counting.counts(io)
    await counts.begin_file(io, path)
    blocks, block = _text_blocks(path) if whole is None else _one_block(whole), b""
    async with aclosing(blocks):
        async for block in blocks:
            yield decoder.feed(block)
            decoder.check()
    line_end = b"\n" if b"\n" in block else b"\r"
    is_ended = (
        format_of(path) or not block or block.rstrip(b"\0").endswith(line_end)
    )  # UTF-16 has zeros
    if is_ended or await counts.takes_unended_line(io, path):
        yield decoder.finish()
    else:
        yield decoder.withhold()


async def _unpacked(
    blocks: AsyncGenerator[bytes, None], unpacker: Unpacker
) -> AsyncGenerator[bytes, None]:
    async with aclosing(blocks):
        async for data in blocks:
            unpacked = unpacker.feed(data, BLOCK)
            while some := await to_thread.run_sync(_take_some, unpacked):
                for block in some:
                    yield block
    unpacker.finish()


def _take_some(blocks: Iterator[bytes]) -> list[bytes]:
    """Enough to be worth a trip to a thread."""
    some, size = [], 0
    while size < 6 * BLOCK and (block := next(blocks, b"")):
        some.append(block)
        size += len(block)
    return some


async def lines_of(
    blocks: AsyncGenerator[bytes, None], decoder: LineDecoder
) -> AsyncGenerator[list[str], None]:
    """The lines of `blocks`, many at a time. Closes `blocks`."""
    async with aclosing(blocks):
        async for block in blocks:
            yield decoder.feed(block)
            decoder.check()
    yield decoder.finish()


def standard_input_lines(
    decoding: Decoding, *, marks_crlf: bool
) -> AsyncGenerator[list[str], None]:
    buffer = getattr(sys.stdin, "buffer", None)
    if isinstance(buffer, BufferedReader):
        blocks = blocks_of(buffer, inf)
    else:
        blocks, decoding = _replaced_standard_input(), decoding._replace(encoding="utf-8")
    return lines_of(blocks, LineDecoder(decoding, "standard input", marks_crlf=marks_crlf))


async def _replaced_standard_input() -> AsyncGenerator[bytes, None]:
    """From what a test or a notebook has put in its place. There is none if it was closed."""
    while sys.stdin and (
        line := await to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    ):
        yield line.encode("utf-8", KEEP_STRAY_BYTES)
