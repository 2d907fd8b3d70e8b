"""Keeping a command's signal handling out of the children that an app forks."""

import os
import signal
import threading
from functools import cache

_STOPPING = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


@cache
def reset_signals_in_forks() -> None:
    """Give each forked child the usual reactions to the signals that stop a program.

    With our handlers it would survive `terminate()`, and pass the signal on to its parent through
    the wake-up descriptor that they share. A handler that the app has set is left alone.
    """
    forking = threading.local()

    def hold() -> None:  # A child can be signalled before it has run any code.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        for number in _STOPPING:
            if str(getattr(signal.getsignal(number), "__module__", "")).startswith("pipeflow."):
                usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                signal.signal(number, usual)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=reset)
