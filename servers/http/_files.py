"""Opening files that lie inside a directory, and reading them without blocking the event loop."""

import errno
import os
import stat
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from os.path import samestat
from time import monotonic

import anyio.to_thread

PIECE = 256 * 1024
_ENDING = 16 * 1024  # more than the zeros that end a tar file
# O_NONBLOCK, because opening a named pipe would wait for a writer.
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
# A directory on the way need only be searchable.
_DIRECTORY_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_NOWAIT: int | None = getattr(os, "RWF_NOWAIT", None)
# Where the kernel cannot be asked, it is taken to keep what has been read for this many seconds.
_STAYS_CACHED = 5.0
_MAX_READ_LATELY = 4096
_read_lately: dict[tuple[int, int, int], tuple[range, float]] = {}
NOT_THERE = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO})


class Hidden:
    """Files and directories that are never served.

    They are known by device and inode, since a name has other spellings: through a link, or in
    another case where the file system ignores case.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]] = ()) -> None:
        self._paths = {os.path.abspath(path) for path in paths}
        # A key that is renamed to make way for a new one is still the key in use.
        self._at_first = [s for s in self._statuses() if not stat.S_ISDIR(s.st_mode)]

    def add(self, path: str) -> None:
        self._paths.add(path)

    def _statuses(self) -> Iterator[os.stat_result]:
        for path in list(self._paths):
            try:
                yield os.stat(path)
            except OSError:
                pass

    def covers(self, status: os.stat_result) -> bool:
        for first in self._at_first:
            # The time tells it from a later file that has been given its inode.
            if samestat(first, status) and first.st_mtime_ns == status.st_mtime_ns:
                return True
        return any(samestat(each, status) for each in self._statuses())

    def __bool__(self) -> bool:
        return bool(self._paths)


NOTHING_HIDDEN = Hidden()


class Tree:
    """What may be reached under `root`. The root itself may be a link, and may be repointed."""

    def __init__(self, root: str | os.PathLike[str], dotfiles: bool = False) -> None:
        self.root = os.path.abspath(root)
        if not os.path.isdir(self.root):
            raise NotADirectoryError(f"{os.fspath(root)} is not a directory")
        self._dotfiles = dotfiles

    def shows(self, name: str) -> bool:
        if name[0] == ".":
            return name == ".well-known" or (self._dotfiles and name not in (".", ".."))
        return True

    def resolve(self, names: Sequence[str]) -> list[str]:
        """The same place, by way of no link. Raises FileNotFoundError if it is out of bounds."""
        self._check(names)
        root = os.path.realpath(self.root)
        path = os.path.realpath(os.path.join(root, *names), strict=True)
        resolved = [] if path == root else os.path.relpath(path, root).split(os.sep)
        self._check(resolved)
        return resolved

    def open(self, names: Sequence[str], hidden: Hidden) -> int:
        """A descriptor, which the caller closes. Raises OSError."""
        self._check(names)
        try:
            return self._open_without_links(names, hidden)
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.ENOTDIR, errno.EMLINK):
                raise
        # A link that is swapped in after this check is refused by the second walk.
        return self._open_without_links(self.resolve(names), hidden)

    def _check(self, names: Sequence[str]) -> None:
        for name in names:
            if "\0" in name or not self.shows(name):
                raise FileNotFoundError(errno.ENOENT, "hidden")

    def _open_without_links(self, names: Sequence[str], hidden: Hidden) -> int:
        path, parent = f"{self.root}/{names[0] if names else '.'}", None
        try:
            for name in names[1:]:
                above, parent = parent, _open(path, _DIRECTORY_FLAGS, parent, hidden)
                if above is not None:
                    os.close(above)
                path = name
            return _open(path, _FLAGS, parent, hidden)
        finally:
            if parent is not None:
                os.close(parent)


def _open(name: str, flags: int, parent: int | None, hidden: Hidden) -> int:
    descriptor = os.open(name, flags, dir_fd=parent)
    if hidden and hidden.covers(os.fstat(descriptor)):
        os.close(descriptor)
        raise FileNotFoundError(errno.ENOENT, "hidden")
    return descriptor


def read_cached(descriptor: int, offset: int, size: int, *, in_doubt: bool = False) -> bytes | None:
    """Exactly these bytes, if the kernel has them in memory.

    Some systems cannot tell. There they are read anyway if `in_doubt`.
    """
    try:
        if _NOWAIT is not None:
            buffer = bytearray(size)
            return (
                bytes(buffer) if os.preadv(descriptor, [buffer], offset, _NOWAIT) == size else None
            )
    except BlockingIOError:
        return None
    except OSError:
        pass
    data = os.pread(descriptor, size, offset) if in_doubt else b""
    return data if len(data) == size else None


class FileBody:
    """Ranges of an open file, with literal bytes between them. It owns the descriptor."""

    __slots__ = ("_identity", "_watched", "descriptor", "parts", "size")

    def __init__(self, descriptor: int, parts: Sequence[bytes | range]) -> None:
        self.descriptor = descriptor
        self.parts = parts
        self.size = sum(map(len, parts))
        self._identity: tuple[int, int, int] | None = None
        self._watched: tuple[os.stat_result, bytes] | None = None  # with the file's last bytes

    def __del__(self) -> None:
        # A stage may drop a response, and a thread may outlast a cancelled read.
        os.close(self.descriptor)

    def fileno(self) -> int:
        return self.descriptor

    def is_cached(self, span: range) -> bool:
        """Whether the kernel seems to have all of `span` in memory, judged by its ends."""
        return all(self.read_now(at, 1) for at in (span[0], span[-1]))

    def read_now(self, offset: int, size: int) -> bytes | None:
        """Exactly these bytes, if that needs no wait for a disk."""
        known, _ = self._lately()
        is_known = offset in known and offset + size <= known.stop
        return read_cached(self.descriptor, offset, size, in_doubt=is_known)

    async def read(self, offset: int, size: int) -> bytes:
        """At least one byte. Raises OSError if the file has shrunk, or fails its `watch`."""
        if not (data := self.read_now(offset, size)):
            data = await anyio.to_thread.run_sync(lambda: os.pread(self.descriptor, size, offset))
            if not data:
                raise OSError("the file shrank while it was being sent")
            self._note_read(offset, offset + len(data))
        if self._watched is not None:
            await self._check(*self._watched)
        return data

    async def watch(self) -> None:
        """Have `read` fail once the file is rewritten, as by `cp`."""
        status = os.fstat(self.descriptor)
        self._watched = status, await self._ending(status.st_size)

    async def _check(self, before: os.stat_result, ending: bytes) -> None:
        now = os.fstat(self.descriptor)
        if now.st_mtime_ns == before.st_mtime_ns and now.st_size == before.st_size:
            return
        if now.st_size < before.st_size:
            raise OSError("the file shrank while it was being sent")
        # One that has only been added to, such as a log, still has all that was promised.
        if now.st_size == before.st_size or await self._ending(before.st_size) != ending:
            raise OSError("the file was rewritten while it was being sent")

    async def _ending(self, end: int) -> bytes:
        size = min(end, _ENDING)
        return self.read_now(end - size, size) or await anyio.to_thread.run_sync(
            lambda: os.pread(self.descriptor, size, end - size)
        )

    def _identify(self) -> tuple[int, int, int]:
        if self._identity is None:
            status = os.fstat(self.descriptor)
            self._identity = status.st_dev, status.st_ino, status.st_mtime_ns
        return self._identity

    def _lately(self) -> tuple[range, float]:
        """The part of this file that any request has just read, and until when that counts."""
        noted = _read_lately.get(self._identify()) if _read_lately else None
        return noted if noted and monotonic() < noted[1] else (range(0), 0.0)

    def _note_read(self, start: int, stop: int) -> None:
        known, until = self._lately()
        if known and start <= known.stop and known.start <= stop:
            start, stop = min(start, known.start), max(stop, known.stop)
        else:
            until = monotonic() + _STAYS_CACHED
        if len(_read_lately) >= _MAX_READ_LATELY:
            _read_lately.clear()
        _read_lately[self._identify()] = range(start, stop), until

    async def __aiter__(self) -> AsyncIterator[bytes]:
        await self.watch()
        for part in self.parts:
            if isinstance(part, bytes):
                yield part
                continue
            while part:
                data = await self.read(part.start, min(len(part), PIECE))
                part = part[len(data) :]
                yield data


def whole_file(path: str) -> FileBody:
    """Raises OSError if it cannot be opened, or is not a regular file."""
    descriptor = os.open(path, _FLAGS & ~os.O_NOFOLLOW)
    status = os.fstat(descriptor)
    file = FileBody(descriptor, [range(status.st_size)])
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{path} is not a regular file")
    return file
