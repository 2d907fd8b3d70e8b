"""Copies new content into a file that cannot be replaced by a rename. Every call blocks.

While it is copied, the whole content lies beside the file under a name that later runs look for.
The run that is copying has a lock on it, which tells its copy from one that a crash cut short.
"""

import fcntl
import os
import shlex
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Final
from zlib import crc32

from ...extend import sync_directory, sync_file
from .targets import write_all

_LONGEST: Final = 50  # characters of a name, so that the longer one is allowed too
_BLOCK: Final = 1 << 18


def whole_name(path: str) -> str:
    """Where the whole content is kept while it is copied into `path`, which is no link."""
    folder, slash, name = path.rpartition("/")
    if len(name) > _LONGEST:
        name = f"{name[:_LONGEST]}{crc32(os.fsencode(name)):x}"
    return f"{folder}{slash}.{name}.pipeflow-whole"


def refuse_partial(path: str) -> None:
    """Raise `ValueError` if the file has only a part of what was being copied into it."""
    if _is_partial(path, whole := whole_name(os.path.realpath(path))):
        kept, file = shlex.quote(whole), shlex.quote(path)
        raise ValueError(
            f'"{path}" has only a part of its content, as a copy into it has not finished. '
            f"If no run is writing it, put the whole back: cat {kept} > {file} && rm {kept}"
        )


def _is_partial(path: str | Path, whole: str | Path) -> bool:
    try:
        return os.path.getsize(whole) > os.path.getsize(path)
    except OSError:
        return False


def finish_copy(target: Path) -> None:
    """Wait for a copy that is under way, or finish one that a crash has cut short."""
    whole = Path(whole_name(str(target)))
    if not os.path.lexists(whole):
        return
    with suppress(FileNotFoundError):
        owners = os.geteuid(), (target if target.exists() else whole).stat().st_uid
        if whole.lstat().st_uid not in owners or whole.is_symlink():
            raise PermissionError(
                f'"{whole}" is left from another user\'s copy into "{target}". Once that file is '
                "as it should be, remove this one"
            )
        with FileIO(whole) as file:
            _lock(file)
            if os.path.samestat(os.fstat(file.fileno()), whole.stat()):
                if _is_partial(target, whole):
                    copy(whole, target)
                whole.unlink()


def copy_in_place(source: Path, target: Path, fallback: Path | None = None) -> None:
    """If that fails, as on a full disk, `target` gets the content of `fallback`, or is refused."""
    whole = Path(whole_name(str(target)))
    with FileIO(source) as file:
        _lock(file)
        while not _claim(source, whole):
            finish_copy(target)
        sync_directory(whole.parent)
        try:
            copy(whole, target)
        except OSError:
            if fallback is not None and fallback.exists():
                copy(fallback, target)
                whole.unlink()
            raise
        whole.unlink()
        sync_directory(whole.parent)


def _lock(file: FileIO) -> None:
    with suppress(OSError):  # a file system without locks
        fcntl.flock(file, fcntl.LOCK_EX)


def _claim(source: Path, whole: Path) -> bool:
    """Rename `source`, unless another copy has that name."""
    try:
        whole.hardlink_to(source)
    except OSError:
        if os.path.lexists(whole):
            return False
        source.rename(whole)  # a file system without links
    else:
        source.unlink()
    return True


def copy(source: Path, target: Path) -> None:
    """Give `target` the content of `source`, durably. If it is new, it is private."""
    # Linux may refuse O_CREAT on another user's file in a sticky directory.
    flags = os.O_WRONLY if target.exists() else os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with FileIO(source) as old, FileIO(os.open(target, flags, 0o600), "w") as new:
        # Emptied first: a crash is to leave a part of one content, never a mixture of the two.
        new.truncate(0)
        sync_file(new.fileno())
        while block := old.read(_BLOCK):
            write_all(new.fileno(), block)
        sync_file(new.fileno())
