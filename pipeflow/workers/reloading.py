"""Watching source files, for `--reload`."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import cache_from_source
from pathlib import Path

from ..log import Logger

log = Logger("pipeflow.workers")

INCLUDED = "*.py", "*.pipe"
EXCLUDED = ".*", "~*"


class Sources:
    """Some directories, and the patterns of the files in them that matter. `also` is one more."""

    def __init__(
        self,
        directories: Sequence[str],
        include: Sequence[str],
        exclude: Sequence[str],
        also: str | None,
    ) -> None:
        # Real paths, since those are what macOS reports.
        self._also = Path(also).resolve() if also else None
        self.directories = sorted({Path(each).resolve() for each in directories})
        self._skipped = [Path(each).resolve() for each in exclude if os.path.isdir(each)]
        self._include = [*INCLUDED, *include]
        self._exclude = [*(each for each in EXCLUDED if each not in include), *exclude]
        self._named = include

    def __contains__(self, path: Path) -> bool:
        if path == self._also or path.name in self._named:
            return True
        return (
            any(map(path.match, self._include))
            and not any(map(path.match, self._exclude))
            and not any(map(path.is_relative_to, self._skipped))
        )


@contextmanager
def watching(sources: Sources, on_change: Callable[[], object]) -> Iterator[None]:
    """Call `on_change`, in a thread, after any change from now until the block ends."""
    from watchfiles import watch

    begun, done = False, threading.Event()
    batches = watch(
        *sources.directories,
        watch_filter=lambda _, path: not begun or Path(path) in sources,
        debounce=400,
        stop_event=done,
        rust_timeout=1,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next(batches)  # Nothing is watched before this, and a worker is about to read the files.
    begun = True
    log.info("watching for changes", directories=list(map(str, sources.directories)))

    def follow() -> None:
        try:
            for batch in filter(None, batches):
                paths = sorted({Path(path) for _, path in batch})
                log.info("reloading", changed=list(map(str, paths[:5])))
                for path in paths:
                    _discard_bytecode(path)
                on_change()
        except Exception:
            log.exception("changes are no longer watched for")

    thread = threading.Thread(target=follow, name="pipeflow reload", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _discard_bytecode(source: Path) -> None:
    """Python would trust it after an edit that kept the size, within the same second."""
    with suppress(OSError):
        Path(cache_from_source(source)).unlink()
