"""The service manager's two protocols: sockets that it passes in, and news that it is sent.

Their variables are taken out of the environment, since they are meant for this process alone.
"""

import os
import socket
import time
from contextlib import suppress
from functools import cache
from itertools import zip_longest

_FIRST_PASSED = 3


def passed_sockets() -> dict[int, str]:
    """The descriptors that LISTEN_FDS counts, each with its name."""
    pid, count, names = (os.environ.pop(f"LISTEN_{part}", "") for part in ("PID", "FDS", "FDNAMES"))
    if pid != str(os.getpid()) or not count.isdecimal():
        return {}
    fds = range(_FIRST_PASSED, _FIRST_PASSED + int(count))
    return {fd: name or "" for fd, name in zip_longest(fds, names.split(":")) if fd is not None}


@cache
def notify_socket() -> str:
    """Where news goes, if anywhere. Call this before any other program is started."""
    name = os.environ.pop("NOTIFY_SOCKET", "")
    return "\0" + name[1:] if name.startswith("@") else name


def ready(status: str = "running") -> None:
    _notify("READY=1", f"STATUS={status}")


def reloading() -> None:
    _notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}", "STATUS=reloading")


def stopping() -> None:
    _notify("STOPPING=1", "STATUS=draining")


def _notify(*lines: str) -> None:
    if name := notify_socket():
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(1)
            sock.sendto("\n".join(lines).encode(), name)
