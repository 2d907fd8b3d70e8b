"""Keeps the files of a log in order as it is rotated, however far behind its reader is.

A file that has had the log's name is held open, so it can be read whatever becomes of it. One that
came and went between two looks, or before a restart, is found among the log's rotated
files: it was written no earlier than the last that was seen, and its content is new. The copy of a
file that has been truncated is found there too. Every call blocks.
"""

import os
import time
from collections import deque
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Final

from ...extend import Logger, RareWarnings
from .log_files import Archive, Fingerprint, LogFile, archives, oldest_first

MAX_OPEN: Final = 256  # files of one log
# Nanoseconds. A file may be written to after it has been copied, until it is truncated.
_COPYING_TIME: Final = 3600 * 10**9

log = Logger("pipeflow.follow")


@dataclass(eq=False)
class Generation:
    """What was written to the log between two rotations. It has no `file` if that is lost."""

    file: LogFile | None
    seen: Fingerprint  # when it last had the log's name, or was found


class Rotation:
    """`waiting` has the generations that are still to be read, oldest first."""

    def __init__(self, path: str, old_folder: str | None) -> None:
        self.waiting: deque[Generation] = deque()
        self.live: Generation | None = None  # the one that has the log's name
        self.finished: deque[Fingerprint] = deque(maxlen=MAX_OPEN)
        self._path, self._old_folder = path, old_folder
        self._archive = next(archives(path, old_folder))
        self._latest = Generation(None, Fingerprint(0, time.time_ns(), 0, ()))
        self._is_new = self._must_search = True
        self._warnings = RareWarnings(log)

    def resume(self, seen: Fingerprint, finished: list[Fingerprint]) -> None:
        """Before the first look: go on with the file that an earlier run was reading."""
        self._latest, self._is_new = Generation(None, seen), False
        self.waiting.append(self._latest)
        self.finished += finished

    @property
    def is_current(self) -> bool:
        """Whether the latest change to the log has been made sense of."""
        return not self._must_search

    def look(self) -> None:
        """Notice growth, rotation and truncation. What cannot be read is tried again next time."""
        try:
            if len(self.waiting) < MAX_OPEN and (self._must_search or self._has_changed()):
                self._must_search = True
                self._search()
        except OSError as error:
            self._warnings.warn("a log cannot be read for now", file=self._path, cause=str(error))

    def finish_oldest(self) -> LogFile | None:
        """The caller closes the file."""
        if (file := self.waiting[0].file) is not None and (seen := file.fingerprint()).samples:
            self.finished.append(seen)
        return self.waiting.popleft().file

    def close(self) -> None:
        while self.waiting:
            if (file := self.waiting.pop().file) is not None:
                file.close()

    def _inode(self) -> int | None:
        try:
            return os.stat(self._path).st_ino
        except FileNotFoundError:
            return None

    def _has_changed(self) -> bool:
        """Whether anything has happened to the log but that it has grown."""
        live, inode = self.live, self._inode()
        if live is None or live.file is None:
            return inode is not None
        now = live.file.fingerprint()
        if not live.seen.samples:  # It may have been filled, copied and emptied again.
            return inode != now.inode or now != live.seen
        # Its size would not show that the file was truncated and has grown again.
        if inode != now.inode or not live.file.continues(live.seen):
            return True
        live.seen = now
        return False

    def _search(self) -> None:
        inode = self._inode()
        opened: list[LogFile] = []
        with ExitStack() as stack:
            stack.callback(self._close_unused, opened)
            try:
                if inode is not None:
                    opened.append(LogFile(self._path))
                new = opened[0] if opened else None
                self._archive = self._find_archive(new)
                names = self._archive.names()
                rotated = self._open_recent(names, new, opened)
            except FileNotFoundError:
                return
            is_steady = names == self._archive.names() and inode == self._inode()
            if is_steady and (new is None or (new.seen.inode == inode and new.continues(new.seen))):
                self._take_up(new, rotated)
                self._is_new = self._must_search = False

    def _find_archive(self, new: LogFile | None) -> Archive:
        """The one that has the latest text that was seen in the log, if the log has it no more."""
        seen = [*self.finished, *(each.seen for each in self.waiting)]
        clue = next((each for each in reversed(seen) if each.samples), None)
        if clue and new and new.seen.inode == clue.inode and new.continues(clue):
            return self._archive
        for archive in archives(self._path, self._old_folder):
            for path, _ in archive.names().values():
                if _has(path, clue) if clue else not archive.extension:
                    return archive
        return self._archive

    def _close_unused(self, files: list[LogFile]) -> None:
        for file in set(files) - {generation.file for generation in self.waiting}:
            file.close()

    def _open_recent(
        self, names: dict[str, tuple[str, int]], new: LogFile | None, opened: list[LogFile]
    ) -> list[LogFile]:
        since = (new if new and self._is_new else self._latest).seen.modified
        files = []
        for label, (path, _) in names.items():
            status = os.stat(path)
            if status.st_size and status.st_mtime_ns >= since - _COPYING_TIME:
                try:
                    files.append(LogFile(path, label))
                    opened.append(files[-1])
                except FileNotFoundError:
                    raise
                except OSError as error:
                    if status.st_mtime_ns >= since:
                        self._warnings.warn("a rotated log is passed over", cause=str(error))
        return [file for file in files if file.seen.samples]

    def _take_up(self, new: LogFile | None, rotated: list[LogFile]) -> None:
        # A copy of a file that is still there is nothing new, and may be unfinished.
        originals = [file for file in rotated if file.label == ".tmp"]
        if new is not None and (self._is_new or new.seen.inode == self._latest.seen.inode):
            originals.append(new)
        rotated = [
            file
            for file in rotated
            if not any(each is not file and each.continues(file.seen) for each in originals)
        ]
        if self._is_new:
            self.finished += [file.seen for file in oldest_first(rotated, None)]
        else:
            self._add_missed(new, rotated)
        if new is None:
            self.live = None
        elif self._latest.file is new:
            self.live = self._latest
            self.live.seen = new.seen
        else:
            self.live = self._latest = Generation(new, new.seen)
            self.waiting.append(self.live)

    def _add_missed(self, new: LogFile | None, rotated: list[LogFile]) -> None:
        latest, since = self._latest, self._latest.seen.modified
        is_truncated = latest.file is not None and (
            (new is not None and new.seen.inode == latest.seen.inode)
            or not latest.file.continues(latest.seen)
        )
        held = [each.file for each in self.waiting if each.file and each is not latest]
        known = [*self.finished, *(file.fingerprint() for file in held)]

        def is_known(file: LogFile) -> bool:
            return any(map(file.is_same, known))

        newer = [f for f in oldest_first(rotated, None) if f.seen.modified >= since]
        newer = [file for file in newer if not is_known(file)]
        if latest.file is not None and not is_truncated:
            own = next((f for f in newer if f.is_same(latest.file.fingerprint())), None)
        elif latest in self.waiting:
            copies = [f for f in newer if latest.seen.samples and f.continues(latest.seen)]
            own = next((f for f in copies if f.seen.inode == latest.seen.inode), None)
            own = own or next(iter(copies), None)
            if own is None and new and latest.seen.samples and new.continues(latest.seen):
                own = new
            if own is None:
                short = [f for f in rotated if f.is_start_of(latest.seen) and not is_known(f)]
                own = next(reversed(oldest_first(short, None)), None)
            if latest.file is not None:
                latest.file.close()
            latest.file = own
        else:
            own = None
        # Or an idle log would cost a descriptor a day.
        for each in [each for each in self.waiting if each.file and each is not latest][1:]:
            if each.file and not each.file.fingerprint().samples:
                each.file.close()
                self.waiting.remove(each)
        if own is not new or new is None:
            for file in oldest_first([file for file in newer if file is not own], own):
                self._latest = Generation(file, file.seen)
                self.waiting.append(self._latest)


def _has(path: str, seen: Fingerprint) -> bool:
    """Whether this is the file that was seen, or a copy of it."""
    with suppress(OSError):
        if os.stat(path).st_mtime_ns >= seen.modified - _COPYING_TIME:
            with closing(LogFile(path)) as file:
                return file.is_start_of(seen)
    return False
