"""The stage of a checkpoint that counts the leading records which are finished.

Its position has these fields, of which the last two may be absent:

    records        the count
    crc32          of those records, each followed by a newline; an object is empty, or its `repr`
    objects_crc32  of the forms of those that are not text, likewise
    next_crc32     `crc32` with one more record, which was finished but had no line end yet
"""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import time
from typing import Any, Final
from zlib import crc32

from ...core.io import IO
from ...core.receipts import Receipt
from ...declare import builtin
from ...errors import Error, SpecError, Unfinished
from ...flow import Flow
from ...graph.steps import Select
from ..enclosing import shared
from .checkpoint import Checkpoint, CheckpointFile
from .forms import form_of
from .storage import COUNT, CountFile

MAX_GROUP: Final = 100  # records that share a receipt
STILL_SECONDS: Final = 10.0  # after which nobody is taken to be in the middle of writing a line


class UnendedLine(Error):
    """The file that is its argument may be in the middle of a line. Nothing is lost by it."""

    def __str__(self) -> str:
        return (
            f'the last line of "{self.args[0]}" has no line end and may still grow, so it is left '
            f"for the next run. End the line, or run again once the file is {STILL_SECONDS:g} s "
            "old. If the files are always complete, say --complete; from Python, complete=True"
        )


@dataclass(frozen=True, eq=False)
class Counting:
    """How a flow's records are counted, and what its other stages have to tell the count."""

    file: CheckpointFile
    is_parsed: bool = False  # its records come from files, so their `repr` says all about them
    by_file: bool = False  # each file has a count of its own
    has_many_files: bool = False
    is_complete: bool = False  # no file is still being written

    def stage(self, branch: str = "") -> Flow[Any, Any]:
        """That of the flow's records, or of a `branch` that leaves the flow before that stage."""
        return _branch(self, branch) if branch else _by_count(self)

    def counts(self, io: IO[Any, Any]) -> "Counts":
        checkpoint = self.file.open(io)
        return shared(io, self, lambda: Counts(self, checkpoint))


def skipping_count(path: str) -> Flow[Any, Any]:
    return Counting(CheckpointFile(path, COUNT)).stage()


class Counts:
    """The counters of a running flow: one for its records, and one for each branch."""

    def __init__(self, counting: Counting, checkpoint: Checkpoint) -> None:
        self.counting, self.checkpoint = counting, checkpoint
        self.counters: dict[str, _Counter] = {}
        self._by_file = counting.by_file and not isinstance(checkpoint.store, CountFile)
        self._file: str | None = None
        self._before_file = 0  # records
        checkpoint.before_saving = self._end_groups

    async def counter(self, io: IO[Any, Any], branch: str) -> "_Counter":
        if branch not in self.counters:
            self.counters[branch] = _Counter(self.checkpoint, self.counting.is_parsed)
            await self._begin(io, branch)
        return self.counters[branch]

    async def _begin(self, io: IO[Any, Any], branch: str) -> None:
        file = self._file if self._by_file else None
        name = f"{branch}:{file or ''}"
        self.counters[branch].begin(name, file, await self.checkpoint.position(io, name))

    def _end_groups(self) -> None:
        for counter in self.counters.values():
            counter.end_group()

    # For the stage that reads the files, and the parser behind the checkpoint

    async def begin_file(self, io: IO[Any, Any], name: str) -> None:
        """The lines that follow are this file's."""
        main = await self.counter(io, "")
        self._file = name
        for branch, counter in list(self.counters.items()) if self._by_file else ():
            counter.end_group()
            counter.check_input()
            await self._begin(io, branch)
        self._before_file = main.seen

    async def takes_unended_line(self, io: IO[Any, Any], name: str) -> bool:
        """Whether to write the file's last line, which has no line end and may yet grow.

        If not, the run fails when it has finished the rest.
        """
        await self.counter(io, "")
        is_counted = any(counter.is_skipping for counter in self.counters.values())
        if not (self.counting.is_complete or is_counted) and _is_being_written(name):
            if self.counting.has_many_files and not self._by_file:
                raise UnendedLine(name)  # One count has no way to pass over a line.
            self.checkpoint.close_error = UnendedLine(name)
            return False
        for counter in self.counters.values():
            counter.expect_unended()
        return True

    def line(self) -> tuple[int, str | None]:
        """The number and the file of the line that has just passed the checkpoint."""
        file = self._file if self.counting.has_many_files else None
        return self.counters[""].seen - self._before_file, file


def _is_being_written(name: str) -> bool:
    return os.path.isfile(name) and abs(time() - os.path.getmtime(name)) < STILL_SECONDS


class _Counter:
    """Skips the records that are counted as finished, and gives each later one a receipt.

    A receipt costs more than many a stage, so in a long run a group of neighbours shares one.
    """

    def __init__(self, checkpoint: Checkpoint, is_parsed: bool) -> None:
        self._checkpoint, self._is_parsed = checkpoint, is_parsed
        self._group: list[Any] = []  # its records as text
        self._objects: list[str] = []  # the forms of those that were not
        self._room = 0  # for more records in the group
        self._receipt: Receipt | None = None  # the group's, unless it is skipped
        self._taken = 0  # by this run
        self.begin("", None, None)

    def begin(self, name: str, file: str | None, saved: dict[str, int] | None) -> None:
        self._name, self._file = name, file
        self._saved = saved or {"records": 0, "crc32": 0}
        self._count = self._crc = 0  # of the records before the group
        self._objects_crc: int | None = None
        self._compares_objects, self._is_unended = True, False

    @property
    def seen(self) -> int:
        return self._count + len(self._group)

    @property
    def is_skipping(self) -> bool:
        return self.seen < self._saved["records"]

    def admit(self, record: Any) -> object:
        kind = type(record)
        if self._room:
            text = record if kind is str or kind is bytes else self._as_text(record)
        else:
            self.end_group()
            self._begin_group(text := self._as_text(record))
        self._room -= 1
        self._group.append(text)
        return None if self._receipt is None else self._receipt.share()

    def _as_text(self, record: object) -> str | bytes:
        if isinstance(record, str):
            return record
        if isinstance(record, bytes | bytearray):
            return bytes(record)
        if self._is_parsed:
            return repr(record)
        try:
            if self._compares_objects:
                self._objects.append(form_of(record))
        except TypeError as error:
            if not self.is_skipping or "objects_crc32" in self._saved:
                self._refuse(
                    f'the checkpoint "{self._checkpoint.path}" could not tell if a record had '
                    f"changed: {error}. Give pf.source a key= that says which record it is"
                )
            self._compares_objects = False  # as the release that counted them did not
        return ""

    def expect_unended(self) -> None:
        self.end_group()
        self._is_unended = True

    def _begin_group(self, first: str | bytes) -> None:
        ahead = self._count - self._saved["records"]
        if ahead < 0:
            self._room = min(-ahead, MAX_GROUP)
            return
        self._room = 1
        if not ahead:
            self.check_input()
            if self._saved.get("next_crc32") == crc32(_as_lines([first]), self._crc):
                return
        if not self._is_unended:
            self._room = min(1 + self._taken // 1000, MAX_GROUP)
        self._receipt = self._checkpoint.receipt(self._name, None)

    def end_group(self) -> None:
        if not self._group:
            return
        before = {"records": self._count, "crc32": self._crc}
        self._count += len(self._group)
        self._crc = crc32(_as_lines(self._group), self._crc)
        if self._objects:
            self._objects_crc = crc32(_as_lines(self._objects), self._objects_crc or 0)
        if (receipt := self._receipt) is not None:
            self._taken += len(self._group)
            receipt.tag = {"records": self._count, "crc32": self._crc}
            if self._is_unended:
                receipt.tag = before | {"next_crc32": self._crc}
            elif self._objects_crc is not None and self._compares_objects:
                receipt.tag["objects_crc32"] = self._objects_crc
            receipt.finish()
        else:
            self._checkpoint.tally.skipped += len(self._group)
        self._receipt, self._group, self._objects = None, [], []
        self._room, self._is_unended = 0, False

    def check_input(self) -> None:
        """Every record that was to be skipped has been, or there are no more."""
        saved, count = self._saved, self._saved["records"]
        objects_crc = saved.get("objects_crc32", self._objects_crc)
        is_same = self._crc == saved["crc32"] and self._objects_crc == objects_crc
        if self._count < count:
            reason = f"it has {self._count:,} records, and {count:,} were finished"
        elif self._count == count and not is_same:
            reason = f"its first {count:,} records have changed"
        else:
            return
        what, cure = "the input", "To start again, remove the checkpoint"
        if self._file is not None:
            what, cure = f'"{self._file}"', "To have it read as a new file, rename it"
        elif not self._is_parsed:
            cure += "; for input that changes, give pf.source a key="
        checkpoint = f'the checkpoint "{self._checkpoint.path}"'
        self._refuse(f"{what} is not the one that {checkpoint} counted: {reason}. {cure}")

    def _refuse(self, reason: str) -> None:
        self._checkpoint.run.root.fail(SpecError(reason))
        raise Unfinished(reason)


def _as_lines(records: list[Any]) -> bytes:
    try:
        if isinstance(records[0], bytes):
            return b"\n".join(records) + b"\n"
        return ("\n".join(records) + "\n").encode(errors="surrogatepass")
    except TypeError:
        return b"".join(_as_lines([record]) for record in records)


def _step(counting: Counting, branch: str) -> Select[Any]:
    @asynccontextmanager
    async def opened(io: IO[Any, Any]) -> AsyncIterator[Callable[[Any], object]]:
        counter = await counting.counts(io).counter(io, branch)
        try:
            yield counter.admit
        finally:
            counter.end_group()
        if not (io.input_cut or io.stopping) and io.connected():
            counter.check_input()

    return Select(bool, open=opened, gives_receipts=True)


@builtin(
    "checkpoint",
    needs=lambda counting: [counting.file],
    resumes=lambda counting: counting,
    in_specs=False,
)
def _by_count(counting: Counting) -> Select[Any]:
    return _step(counting, "")


@builtin("checkpoint", in_specs=False)
def _branch(counting: Counting, branch: str) -> Select[Any]:
    return _step(counting, branch)
