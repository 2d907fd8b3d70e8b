"""How `>>` adds to a file."""

import codecs
import errno
import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread

from ...extend import IO, sync_directory, sync_file
from .compression import Format, Unpacker
from .encoding import KEEP_STRAY_BYTES, refuse_mixture, telling_part
from .headings import Heading
from .in_place import refuse_partial
from .lines import refuse_other_data
from .reading import BLOCK
from .targets import NEW_FILE, Encoder, write_all
from .torn_writes import noting_write, undo_torn_write
from .writing import Target

_SAMPLE = 4096  # bytes in which a line is likely to end
_POLL_SECONDS = 0.01
_NOTHING_CHECKED = -1, 0, b"", b""


class Extension(Target):
    """Adds whole lines to a file, each batch under its lock."""

    def __init__(self, path: str, encoding: str, format: Format | None) -> None:
        super().__init__()
        self._path = Path(path).absolute()
        self._encoding = encoding
        self._format = format
        self._synced_file: int | None = None
        self._searched_file: int | None = None  # for what shows its encoding
        self._can_track_lock = True
        self._heading: Heading | None = None
        # Of a compressed file: its inode, how far it is known to be whole, and its text's two ends.
        self._checked = _NOTHING_CHECKED

    def keeps_heading(self, first: object) -> bool:
        if type(first) is Heading:
            self._heading = first
        return self._heading is not None

    @asynccontextmanager
    async def exclusively(self, io: IO[Any, Any] | None) -> AsyncIterator[None]:
        try:
            async with AsyncExitStack() as stack:
                await self._lock(io, stack)
                yield
        except Exception as error:
            self.error = error
            raise

    async def finish(self, io: IO[Any, Any], *, for_good: bool) -> None:
        await to_thread.run_sync(self._create)
        if self._format and not self._path.stat().st_size:  # it needs a member to be valid
            async with self.exclusively(io):
                await self.flush(sync=False)

    async def _lock(self, io: IO[Any, Any] | None, stack: AsyncExitStack) -> None:
        from ...locks import DEFAULT_TIMEOUT, LockTimeout, Party, lock
        from .stage_locks import holding

        await to_thread.run_sync(self._create)  # so that flock(1) has something to lock
        if self._can_track_lock:
            tracked = lock(self._path, can_be_missing=True)
            try:
                await stack.enter_async_context(tracked if io is None else holding(io, tracked))
                return
            except OSError as error:
                # It needs to read the directory, and a kind of lock that not every system has.
                if error.errno not in (errno.EACCES, errno.ENOLCK):
                    raise
                self._can_track_lock = False
        file = stack.enter_context(FileIO(self._path, "a"))
        with anyio.move_on_after(DEFAULT_TIMEOUT):
            while not _try_flock(file):
                await anyio.sleep(_POLL_SECONDS)
            return
        raise LockTimeout(str(self._path), DEFAULT_TIMEOUT, (Party(tracked=False),))

    def _create(self) -> None:
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, NEW_FILE))

    def _write(self, text: str, *, sync: bool) -> None:
        refuse_partial(str(self._path))
        # Opened afresh: the file may have been rotated or replaced since the last batch.
        with FileIO(self._path, "a+" if os.access(self._path, os.R_OK) else "a") as file:
            undo_torn_write(file.fileno())
            status = os.fstat(file.fileno())
            try:
                data = self._continuation(file, status, text)
                with noting_write(file.fileno(), status.st_size, len(data)):
                    write_all(file.fileno(), data)
            except OSError:
                with suppress(OSError):
                    file.truncate(status.st_size)  # a full disk is to leave no half line
                raise
            if sync:
                sync_file(file.fileno())
                if self._synced_file != status.st_ino:
                    sync_directory(self._path.resolve().parent)
                    self._synced_file = status.st_ino

    def _continuation(self, file: FileIO, status: os.stat_result, text: str) -> bytes:
        if not (text or self._heading) and (status.st_size or not self._format):
            return b""
        encoder = Encoder(self._encoding, self._format)
        start = end = line_end = b""
        if status.st_size:
            # A byte order mark comes only at the start.
            mark, line_end = encoder.encode(""), encoder.encode("\n")
            start, end = self._ends(file, status) if file.readable() else (b"", b"")
            refuse_other_data(start, self._encoding, f'"{self._path}"')
            if start == (codecs.BOM_UTF8 if self._encoding == "utf-8" else mark):
                start = b""
        if self._heading is not None:
            if line_end == b"\n":  # and so not UTF-16, whose bytes could pass for anything
                self._check_encoding(file, status, start, f"{self._heading}{text}")
            text = self._in_table(self._heading, text, start)
        if text and start and not end.endswith(line_end):
            text = "\n" + text
        return encoder.pack(text, is_last=True)

    def _check_encoding(
        self, file: FileIO, status: os.stat_result, start: bytes, rows: str
    ) -> None:
        addition = rows.encode(self._encoding, KEEP_STRAY_BYTES).removeprefix(codecs.BOM_UTF8)
        if start and not addition.isascii() and self._searched_file != status.st_ino:
            start = telling_part(self._text(file, 0, status.st_size))
            self._searched_file = status.st_ino
        refuse_mixture(start, addition, str(self._path))

    def _text(self, file: FileIO, start: int, end: int) -> Iterator[bytes]:
        """That between two offsets, a block at a time. Raises `ValueError` if it is damaged."""
        blocks = (os.pread(file.fileno(), BLOCK, offset) for offset in range(start, end, BLOCK))
        if self._format is None:
            yield from blocks
            return
        unpacker = Unpacker(self._format, str(self._path))
        for block in blocks:
            yield from unpacker.feed(block, BLOCK)
        unpacker.finish()

    def _in_table(self, heading: Heading, rows: str, start: bytes) -> str:
        if (top := start.decode(self._encoding, "replace").removeprefix("\ufeff")).strip():
            return heading.fit(rows, top, str(self._path))
        return f"{heading}\n{rows}"

    def _ends(self, file: FileIO, status: os.stat_result) -> tuple[bytes, bytes]:
        """How the text in the file begins and ends."""
        descriptor, size = file.fileno(), status.st_size
        sample = _SAMPLE if self._heading is None else BLOCK
        if self._format is None:
            return os.pread(descriptor, sample, 0), os.pread(descriptor, 4, max(size - 4, 0))
        # Unpacking also finds a damaged member, behind which no line could be read.
        inode, known, start, end = self._checked
        if inode != status.st_ino or known >= size:
            known, start, end = 0, b"", b""
        try:
            for block in self._text(file, known, size):
                start, end = start or block[:sample], (end + block)[-4:]
        except ValueError:
            if not known:
                raise
            self._checked = _NOTHING_CHECKED  # it may have been truncated, and have grown again
            return self._ends(file, status)
        self._checked = status.st_ino, size, start, end
        return start, end


def _try_flock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # With no locks at all, each batch is still one write to the end of the file.
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            raise
    return True
