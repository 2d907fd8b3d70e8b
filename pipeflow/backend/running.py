"""The choice of event loop."""

import asyncio
from collections.abc import Callable
from contextvars import Context

from .loop import Loop, on_trio
from .on_asyncio import AsyncioLoop

Backend = tuple[str, dict[str, bool]]


def running_loop(context: Context, cancel: Callable[[], None]) -> Loop:
    """A `Loop` for one run. Its callbacks see `context`. It calls `cancel` if it ends first."""
    if on_trio():
        from .on_trio import TrioLoop

        return TrioLoop(context, cancel)
    return AsyncioLoop(context)


def current_backend() -> Backend:
    """The arguments of `anyio.run` for another event loop of the kind that is running."""
    if on_trio():
        return "trio", {}
    return "asyncio", {"use_uvloop": type(asyncio.get_running_loop()).__module__ == "uvloop"}
