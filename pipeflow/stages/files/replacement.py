"""How `>` replaces a file: whole, or not at all."""

import errno
import os
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from anyio import to_thread

from ...extend import IO, spawn, sync_directory, sync_file, when_ended
from .access import copy_access
from .compression import Format
from .in_place import copy, copy_in_place, finish_copy
from .targets import NEW_FILE, Encoder, write_all
from .writing import Target


class Replacement(Target):
    """Fills a file beside the old one, and renames it at end of file.

    Where the new file could not have the old one's access, or may not take its name, its content is
    copied into the old one instead. Later stages may read the result. If one of them fails, the old
    content is put back.
    """

    is_visible = False

    def __init__(self, path: str, encoding: str, format: Format | None) -> None:
        super().__init__()
        self._path = Path(path).resolve()
        stem = f".{self._path.name[:40]}.{os.urandom(6).hex()}"
        self._new, self._old = (self._path.with_name(stem + end) for end in (".new", ".old"))
        self._encoder = Encoder(encoding, format)
        self._file: FileIO | None = None
        self._result: os.stat_result | None = None
        self._was_missing = self._in_place = False

    async def finish(self, io: IO[Any, Any], *, for_good: bool) -> None:
        if io.input_cut and io.stopping:
            raise InterruptedError(
                f'the run was stopped before the end of its input, so "{self._path}" is left as it '
                "was. To get the whole file, wait for the run to end before you stop it"
            )
        if io.input_cut:
            raise InterruptedError(
                "the input was cut short at its source, as an idle timeout does, "
                f'so "{self._path}" is left as it was'
            )
        await to_thread.run_sync(self._complete)
        await io.breathe()  # the last moment at which a cancellation changes nothing
        if not for_good:
            when_ended(io, partial(self._keep_or_undo, io))
        await to_thread.run_sync(self._replace, not for_good)

    def _keep_or_undo(self, io: IO[Any, Any], has_succeeded: bool) -> None:
        async def tidy() -> None:
            with suppress(OSError):
                await to_thread.run_sync(self.forget_old)  # slow, if it is large

        if not has_succeeded:
            with suppress(OSError):  # the run's own failure is the one to report
                self.undo()
        spawn(io, tidy, "pipeflow tidying")

    def close(self) -> None:
        with self._mutex:  # after a cancellation, a write may be under way or about to start
            self.error = ValueError("the file has been closed")
            if self._file is not None:
                self._file.close()
                self._new.unlink(missing_ok=True)

    def undo(self) -> None:
        with suppress(FileNotFoundError):
            # Unless someone else has replaced it since.
            if self._result and os.path.samestat(self._result, self._path.stat()):
                if self._was_missing:
                    self._path.unlink()
                elif self._in_place:
                    copy_in_place(self._old, self._path)
                else:
                    self._old.replace(self._path)

    def forget_old(self) -> None:
        self._old.unlink(missing_ok=True)

    def _write(self, text: str, *, sync: bool) -> None:
        write_all(self._descriptor(), self._encoder.pack(text, is_last=False))

    def _descriptor(self) -> int:
        if self._file is None:
            exists = self._path.exists()
            mode = 0o600 if exists else NEW_FILE
            self._file = FileIO(self._new, "x", opener=lambda p, flags: os.open(p, flags, mode))
            self._in_place = exists and not copy_access(self._path, self._file.fileno())
        return self._file.fileno()

    def _complete(self) -> None:
        write_all(self._descriptor(), self._encoder.pack("", is_last=True))
        sync_file(self._descriptor())

    def _replace(self, keep_old: bool) -> None:
        finish_copy(self._path)
        self._was_missing = not self._path.exists()
        if not self._in_place:
            try:
                self._rename(keep_old)
                return
            except OSError as error:
                if error.errno != errno.EBUSY:  # a file that is mounted, as into a container
                    raise
        self._in_place = True
        self.forget_old()  # a link to the file would change with it
        with suppress(PermissionError):  # it may be write-only
            copy(self._path, self._old)
        self._result = self._path.stat()
        try:
            copy_in_place(self._new, self._path, self._old)
        except OSError:
            self._result = None  # There is nothing left to undo.
            raise
        finally:
            if not keep_old:
                self.forget_old()

    def _rename(self, keep_old: bool) -> None:
        if keep_old:
            with suppress(OSError):  # no old file, or a file system without links
                self._old.hardlink_to(self._path)
        self._new.replace(self._path)
        self._result = os.fstat(self._descriptor())
        if not sync_directory(self._path.parent):
            sync_file(self._descriptor())  # a file system with a journal then saves the name too
