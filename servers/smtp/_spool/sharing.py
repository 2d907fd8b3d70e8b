"""One connection to a spool for all the stages of a run.

With one each, the receiver and the relay would poll for the lock, and each commit would empty the
other's cache.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pipeflow as pf
from pipeflow.extend import shared

from .spool import Spool


def spool_of_run(
    io: pf.IO[Any, Any], path: str | os.PathLike[str]
) -> AbstractContextManager[Spool]:
    """Entering and leaving it block."""
    name = os.path.abspath(path)
    return shared(io, (_SharedSpool, name), _SharedSpool).opened(name)


class _SharedSpool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def opened(self, path: str) -> Iterator[Spool]:
        with self._lock:
            if not self._users:
                self._spool = Spool(path)
            self._users += 1
        try:
            yield self._spool
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._spool.close()
