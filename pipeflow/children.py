"""Starts an operating-system process, and ends it together with whatever it has started."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Final

import anyio

# Seconds of grace once the program has exited. In a container with no init, the dead stay members.
_FOR_DESCENDANTS: Final = 1.0
_FIRST_PAUSE: Final = 0.0005
_LONGEST_PAUSE: Final = 0.02


def signal_group(leader: int, number: int) -> bool:
    """Signal the process group that `leader` made. Returns whether anything is left of it."""
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):  # macOS refuses if it has only dead members.
        return False
    return True


class ChildProcess:
    """A program, started at once in a session of its own. Raises `OSError` if it cannot start.

    The session keeps the terminal's signals from it, and its process group has its descendants.
    `options` are those of `subprocess.Popen`, and `process` is the `Popen`. Whoever starts it must
    end it, even if it has exited.
    """

    def __init__(self, arguments: Sequence[str], **options: Any) -> None:
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            arguments, start_new_session=True, **options
        )

    async def wait(self) -> int:
        """Wait for the program itself, and give its status: negative for a signal."""
        pauses = _pauses()
        while (status := self.process.poll()) is None:
            if (exited := _exit_descriptor(self.process.pid)) is None:
                await anyio.sleep(next(pauses))
                continue
            try:
                await anyio.wait_readable(exited)
            finally:
                os.close(exited)
        return status

    def kill(self) -> None:
        """Send SIGKILL to its whole group, and do not wait."""
        signal_group(self.process.pid, signal.SIGKILL)

    async def end(self, grace: float = 0) -> None:
        """Send its group SIGTERM, and SIGKILL after `grace` seconds. This cannot be cancelled."""
        for pause in self._ending(grace):
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(pause)
            except BaseException:  # asyncio's Task.cancel goes through a shield
                self.kill()
                raise

    def end_sync(self, grace: float = 0) -> None:
        """As `end`, for code that has no event loop."""
        try:
            for pause in self._ending(grace):
                time.sleep(pause)
        except BaseException:
            self.kill()
            raise

    def _ending(self, grace: float) -> Iterator[float]:
        """End the group and reap the program, giving the seconds to pause between the steps."""
        process, pauses, deadline = self.process, _pauses(), time.monotonic() + grace
        is_left = signal_group(process.pid, signal.SIGTERM if grace else 0)
        while is_left and time.monotonic() < deadline:
            yield next(pauses)
            if process.poll() is not None:  # Until it is reaped, it counts as a member.
                deadline = min(deadline, time.monotonic() + _FOR_DESCENDANTS)
            is_left = signal_group(process.pid, 0)
        if is_left:
            self.kill()
        while process.poll() is None:
            yield next(pauses)


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def _exit_descriptor(pid: int) -> int | None:
    """A descriptor that is readable once the process has exited, if the system has such things."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # an old C library or kernel, or a sandbox
            return os.pidfd_open(pid)
    return None
