"""Telling SIGHUP's two meanings apart: the terminal has closed, or a reload is asked for."""

import os
import signal


class Terminal:
    """Make it before SIGHUP gets a handler."""

    def __init__(self) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._matters = not under_nohup and _is_there()

    def has_closed(self) -> bool:
        return self._matters and not _is_there()


def _is_there() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
