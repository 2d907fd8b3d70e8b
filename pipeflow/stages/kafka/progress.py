"""How far a group has got in one partition, and how a commit's metadata says so. No I/O.

The committed offset is the oldest that is unfinished. The metadata has what else is known:

    pipeflow/1 BASE64(ZLIB(JSON([offset, [gap, length, ...], [[distance, attempts]...], *deaths])))

Each `gap, length` is a run of finished offsets, counted from the end of the one before. Each
`distance` is from `offset` to a record that has failed. Metadata that is not ours, or that belongs
to another offset, says nothing, and so can only cause work to be done twice.

Kafka counts no deliveries. So to find a record that kills its process, each owner adds a null to
`deaths` before it begins, and takes it out when it leaves or gets further. After a few, the next
records are *suspects*: each is tried alone, and its offset is put in that place first.
"""

import base64
import json
import zlib
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple

_PREFIX: Final = "pipeflow/1 "
_MAX_UNPACKED: Final = 1 << 20
_DEATHS_BEFORE_SEARCH: Final = 3
_DEATHS_ALONE: Final = 2  # one may be chance
_SUSPECTS: Final = 1000

Run = tuple[int, int]  # the first offset, and the one after the last


class Commit(NamedTuple):
    offset: int
    finished: list[Run]
    attempts: dict[int, int]
    deaths: tuple[int | None, ...] = ()

    def metadata(self, limit: int) -> str:
        """At most `limit` characters. If all does not fit, the earliest part is kept."""
        runs, attempts = self.finished, sorted(self.attempts.items())
        while runs or attempts or self.deaths:
            steps: list[int] = []
            end = self.offset
            for first, after in runs:
                steps += first - end, after - first
                end = after
            failures = [(offset - self.offset, count) for offset, count in attempts]
            text = json.dumps([self.offset, steps, failures, *self.deaths], separators=(",", ":"))
            packed = _PREFIX + base64.b64encode(zlib.compress(text.encode())).decode()
            if len(packed) <= limit:
                return packed
            if not (runs or attempts):
                break
            runs, attempts = runs[: len(runs) * 3 // 4], attempts[: len(attempts) * 3 // 4]
        return ""

    def resumed_from(self, stored: "Commit") -> "Commit":
        """This commit, which was refused, as it looks from the offset that the group has stored."""
        if stored.offset > self.offset:
            return stored
        offset = stored.offset
        return Commit(offset, [(offset, self.offset), *self.finished], self.attempts)

    @classmethod
    def read(cls, offset: int, metadata: str | None) -> "Commit":
        if not (metadata and metadata.startswith(_PREFIX)):
            return cls(offset, [], {})
        try:
            packed = base64.b64decode(metadata.removeprefix(_PREFIX))
            base, steps, failures, *deaths = json.loads(
                zlib.decompressobj().decompress(packed, _MAX_UNPACKED)
            )
            runs, end = [], offset
            for gap, length in zip(steps[::2], steps[1::2], strict=True):
                runs.append((end + gap, end := end + gap + length))
            attempts = {offset + distance: int(count) for distance, count in failures}
            found = cls(offset, runs, attempts, tuple(deaths))
        except (ValueError, TypeError, RecursionError, zlib.error):
            return cls(offset, [], {})
        return found if base == offset else cls(offset, [], {})


@dataclass
class Progress:
    """An offset below `position` is finished unless we hold it, so gaps need no thought."""

    position: int | None = None  # the next to be fetched
    done_before: list[Run] = field(default_factory=list)  # by an earlier owner, past `position`
    attempts: dict[int, int] = field(default_factory=dict)
    deaths: tuple[int | None, ...] = ()  # of earlier owners
    began_at: int | None = None
    alone: int | None = None  # the latest suspect to be tried
    at_end: bool = False
    is_left: bool = False
    sent: Commit | None = None

    @classmethod
    def resumed(cls, commit: Commit) -> "Progress":
        return cls(commit.offset, list(commit.finished), dict(commit.attempts), commit.deaths)

    def begin(self, offset: int) -> None:
        if self.position is None:
            self.position = offset
        self.began_at = self.position

    def is_suspect(self, offset: int) -> bool:
        if self.began_at is None or len(self.deaths) < _DEATHS_BEFORE_SEARCH:
            return False
        return offset < self.began_at + _SUSPECTS

    def is_fatal(self, offset: int) -> bool:
        return self.deaths.count(offset) >= _DEATHS_ALONE

    def _deaths_at(self, offset: int, held: list[int]) -> tuple[int | None, ...]:
        if self.began_at is None:
            return self.deaths
        is_searching = self.is_suspect(offset) and (held or not self.at_end)
        if offset > self.began_at and not is_searching:
            self.deaths = ()
            return ()
        ours = () if self.is_left else (self.alone if self.alone in held else None,)
        return (*self.deaths, *ours)[-10:]

    def is_new(self, offset: int) -> bool:
        """Note that `offset` has been fetched, and say whether it is still to be done."""
        if self.position is not None and offset < self.position:
            # The log was cut or made anew, so these offsets are now other records'.
            self.done_before, self.attempts = [], {}
        runs = self.done_before
        del runs[: bisect_right(runs, offset, key=lambda run: run[1])]
        self.position = offset + 1
        return not (runs and runs[0][0] <= offset)

    def commit(self, unfinished: Iterable[int]) -> Commit | None:
        if self.position is None:
            return None
        held = sorted(set(unfinished))
        end = max(self.position, held[-1] + 1) if held else self.position
        bounds = zip(held, [*held[1:], end], strict=False)
        runs = [(before + 1, after) for before, after in bounds if after > before + 1]
        runs += ((max(first, end), after) for first, after in self.done_before if after > end)
        still_held = set(held) if self.attempts else ()
        self.attempts = {at: n for at, n in self.attempts.items() if at >= end or at in still_held}
        offset = held[0] if held else end
        return Commit(offset, runs, dict(self.attempts), self._deaths_at(offset, held))
