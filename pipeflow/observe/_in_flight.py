"""The part of a dump that lists a server's work in hand, such as its HTTP requests."""

import asyncio
import site
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from time import monotonic
from types import FrameType
from typing import Any, Final

from ..in_flight import InFlight
from ._frames import frames_of, is_users, place
from ._words import clip, printable

MAX_PLACES: Final = 50
MAX_AT_ONE_PLACE: Final = 20
MAX_FRAMES: Final = 6

_LIBRARIES: Final = (*site.getsitepackages(), site.getusersitepackages())


def describe(work: Iterable[InFlight]) -> Iterator[str]:
    """The oldest first, grouped by where they wait."""
    now, by_place = monotonic(), dict[tuple[str, ...], list[InFlight]]()
    listed: set[FrameType] = set()
    for each in sorted(work, key=lambda each: each.began):
        listed.update(frames := frames_of(each.job))
        by_place.setdefault(_places(frames), []).append(each)
    if not by_place:
        return
    yield f"{sum(map(len, by_place.values())):,} in flight:"
    for places, alike in list(by_place.items())[:MAX_PLACES]:
        for each in alike[:MAX_AT_ONE_PLACE]:
            yield f"  {printable(clip(each.title, 200))}, for {now - each.began:.1f} s"
        if len(alike) > MAX_AT_ONE_PLACE:
            yield f"  and {len(alike) - MAX_AT_ONE_PLACE:,} younger ones"
        yield from places
    if rest := sum(map(len, list(by_place.values())[MAX_PLACES:])):
        yield f"  and {rest:,} at other places"
    # Frameworks hand a request to another task or to a thread, and nothing tells which.
    elsewhere = Counter(
        (kind, _places(frames))
        for kind, frames in _stacks()
        if listed.isdisjoint(frames) and any(map(_is_own, frames))
    )
    for (kind, places), count in list(elsewhere.items())[:MAX_PLACES]:
        yield f"the app's code is also in {count:,} other {kind}{'s' if count > 1 else ''}:"
        yield from places


def _is_own(frame: FrameType) -> bool:
    return is_users(frame) and not frame.f_code.co_filename.startswith(_LIBRARIES)


def _places(frames: list[FrameType]) -> tuple[str, ...]:
    """The app's own frames, and the innermost of any library that it is waiting in."""
    innermost = [frame for frame in frames if is_users(frame)][-1:]
    shown = [frame for frame in frames if _is_own(frame) or frame in innermost]
    return tuple(f"    {place(frame, source=False)}" for frame in shown[-MAX_FRAMES:])


def _stacks() -> Iterator[tuple[str, list[FrameType]]]:
    for thread, frame in sys._current_frames().items():
        if thread != threading.get_ident():
            yield "thread", [each for each, _ in traceback.walk_stack(frame)][::-1]
    for coroutine in _coroutines():
        yield "task", frames_of(coroutine)


def _coroutines() -> list[Any]:
    """Those of all the tasks of this thread's event loop."""
    if (trio := sys.modules.get("trio")) is not None and trio.lowlevel.in_trio_run():
        tasks = [trio.lowlevel.current_root_task()]
        for task in tasks:
            tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        return [task.coro for task in tasks]
    try:
        return [task.get_coro() for task in asyncio.all_tasks()]
    except RuntimeError:  # no loop runs in this thread
        return []
