"""What the frames of a waiting coroutine show of its timeouts, and of the tasks that it started."""

import asyncio
import gc
import threading
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from itertools import islice, pairwise
from math import inf
from types import AsyncGeneratorType, CellType, FunctionType, MethodType
from typing import Any, Final

import anyio
from anyio.abc import TaskGroup

from .contexts import awaited_in
from .timeouts import AsyncioLimit

_MOST_FRAMES: Final = 3  # of each other task, from its outermost
_MOST_ITEMS: Final = 100  # of a local list, set or dictionary


def awaited_chain(awaited: Any) -> Iterator[Any]:
    """A coroutine, then the coroutine or generator that it awaits, and so on."""
    while awaited is not None:
        kind = next((k for k in ("cr", "ag", "gi") if hasattr(awaited, f"{k}_frame")), None)
        if kind is None:  # a step of an async generator has no attribute that leads to it
            referents = gc.get_referents(awaited)
            awaited = next((r for r in referents if type(r) is AsyncGeneratorType), None)
        else:
            yield awaited
            if kind != "gi":
                awaited = getattr(awaited, f"{kind}_await")
            elif awaited.gi_code is awaited_in.__code__:  # which steps its coroutine by hand
                awaited = awaited.gi_frame and awaited.gi_frame.f_locals["pending"]
            else:
                awaited = awaited.gi_yieldfrom


def has_timeout(coroutine: Any) -> bool:
    """Whether it waits within a timeout of asyncio's. Those of anyio and trio can be asked for."""
    return any(
        (type(each) is asyncio.Timeout and each.when() is not None)
        or (type(each) is AsyncioLimit and each.deadline < inf)
        for each in _in_use(awaited_chain(coroutine))
    )


def has_other_actors(task: Any, coroutine: Any) -> bool:
    """Whether it has to hand a task, a thread or a timer that may yet act."""
    if any(nursery.child_tasks for nursery in getattr(task, "child_nurseries", ())):
        return True
    chain = list(awaited_chain(coroutine))
    things = _in_use(chain) + [item for each in _locals(chain) for item in _with_items(each)]
    return any(_may_act(thing) for thing in things)


def used_by_other_tasks(owners: dict[int, Any]) -> set[int]:
    """Which of these objects a task other than its owner has to hand. Each is known by its `id`."""
    found = set()
    for task in anyio.get_running_tasks():
        things = gc.get_referents(*islice(awaited_chain(task.coro), _MOST_FRAMES))
        things += gc.get_referents(*(each for each in things if type(each) is CellType))
        found |= {key for key in map(id, things) if key in owners and id(owners[key]) != task.id}
    return found


def _may_act(thing: Any) -> bool:
    kind = type(thing)  # `isinstance` would run the code of a proxy
    if issubclass(kind, asyncio.Task):
        return not thing.done()
    if issubclass(kind, asyncio.TaskGroup | TaskGroup):
        return bool(getattr(thing, "_tasks", True))
    if issubclass(kind, threading.Thread):
        return True  # even one that has ended may have left a callback
    is_timer = hasattr(kind, "when") and hasattr(kind, "cancelled")  # uvloop has its own class
    return is_timer and not thing.cancelled()


def _locals(chain: Iterable[Any]) -> Iterator[Any]:
    for each in chain:
        frame = next(filter(None, (getattr(each, f"{k}_frame", None) for k in ("cr", "ag", "gi"))))
        free = frame.f_code.co_freevars
        yield from (value for name, value in frame.f_locals.items() if name not in free)


def _with_items(thing: Any) -> list[Any]:
    items = thing.values() if type(thing) is dict else thing if type(thing) in (list, set) else ()
    return [thing, *islice(items, _MOST_ITEMS)]


def _in_use(chain: Iterable[Any]) -> list[Any]:
    """The context managers of the open blocks, with those that they have entered in their turn.

    Each block keeps its `__exit__` on the frame's stack: as a bound method or, from Python 3.14,
    as a function and then its object.
    """
    found = []
    for before, thing in pairwise([None, *gc.get_referents(*chain)]):
        is_exit = type(before) is FunctionType and before.__name__ in ("__exit__", "__aexit__")
        if type(thing) is MethodType and thing.__name__ in ("__exit__", "__aexit__"):
            found.append(thing.__self__)
        elif is_exit or type(thing) is AsyncioLimit:
            found.append(thing)
    for manager in found:
        if type(manager) is AsyncExitStack:
            exits = [exit for _, exit in vars(manager).get("_exit_callbacks", ())]
            found += [exit.__self__ for exit in exits if type(exit) is MethodType]
        elif type(generator := getattr(manager, "gen", None)) is AsyncGeneratorType:
            found += _in_use([generator])
    return found
