"""Finding the line that blocks an event loop."""

import sys
import threading
import traceback

import anyio

from ..log import Logger
from .stacks import describe_stack

log = Logger("pipeflow.serve")

BLOCKED_AFTER = 2.0  # seconds
_CHECKS = 4  # Counted, not timed, so that a machine that was paused does not seem blocked.


async def warn_when_blocked() -> None:
    """Until cancelled, log once for each time that this event loop is held up."""
    loop_thread, done = threading.get_ident(), threading.Event()
    missed = 0

    def watch() -> None:
        nonlocal missed
        while not done.wait(BLOCKED_AFTER / _CHECKS):
            missed += 1
            if missed == _CHECKS + 1:
                frames = traceback.extract_stack(sys._current_frames().get(loop_thread))
                log.warning(
                    "the event loop is blocked",
                    **describe_stack(frames),
                    cure="await the call, or run it in a thread",
                )

    threading.Thread(target=watch, name="pipeflow watchdog", daemon=True).start()
    try:
        while True:
            await anyio.sleep(BLOCKED_AFTER / _CHECKS)
            missed = 0
    finally:
        done.set()
