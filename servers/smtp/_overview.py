"""What `sendmail -bp` prints. It loads nothing but the standard library."""

import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from typing import NamedTuple

from ._dropping import READY, REFUSED, open_letter, read_envelope

MOST_LINES = 5000


class Listing(NamedTuple):
    """The mail in one place: a spool, or a pickup directory."""

    lines: Iterable[str]
    waiting: int
    given_up: int


def overview(*places: Listing) -> list[str]:
    waiting, given_up = sum(p.waiting for p in places), sum(p.given_up for p in places)
    if not waiting + given_up:
        return ["Mail queue is empty"]  # Monitors look for these words.
    lines = list(islice(chain.from_iterable(place.lines for place in places), MOST_LINES))
    if len(lines) == MOST_LINES:
        lines.append("... `pipeflow spool list` and the pickup directory have the rest.")
    return [*lines, f"-- {waiting} waiting, {given_up} given up."]


def pickup_listing(directory: str | os.PathLike[str]) -> Listing:
    """Raises OSError."""
    names = sorted(name for name in os.listdir(directory) if name.endswith((READY, REFUSED)))
    lines = (line for name in names for line in _describe(os.path.join(directory, name)))
    waiting = sum(name.endswith(READY) for name in names)
    return Listing(lines, waiting, len(names) - waiting)


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _describe(path: str) -> Iterator[str]:
    state, each = ("pickup", "queued") if path.endswith(READY) else ("refused", "")
    start = f"{ascii(os.path.basename(path))[1:-1]}  {state:8}"  # Anyone may have named it.
    try:
        with open_letter(path) as file:
            letter, info = read_envelope(file), os.fstat(file.fileno())
            arrived, size = moment(info.st_mtime), info.st_size - file.tell()
    except FileNotFoundError:
        return  # It has just been taken.
    except (OSError, ValueError, OverflowError) as error:
        yield f"{start}  {getattr(error, 'strerror', None) or error}"
    else:
        yield f"{start}  {arrived}  {size} bytes  from <{letter.sender}>"
        yield from (f"    {each:9}  <{to}>" for to in letter.to)
