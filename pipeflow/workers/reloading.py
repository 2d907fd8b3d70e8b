"""Watching source files, for `--reload`."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from importlib.util import cache_from_source
from pathlib import Path, PurePath

from ..log import Logger

log = Logger("pipeflow.workers")

INCLUDED = "*.py", "*.pipe"
_INSTALLED = "site-packages", "node_modules", "__pycache__"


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
        self._include, self._exclude = [*INCLUDED, *include], exclude

    def __contains__(self, path: Path) -> bool:
        if path == self._also:
            return True
        # The deepest, so that what is named with --reload-dir is watched wherever it lies.
        root = next((each for each in self.directories[::-1] if path.is_relative_to(each)), None)
        if root is None or any(map(path.is_relative_to, self._skipped)):
            return False
        folders = [each for each in path.parents if each != root and each.is_relative_to(root)]
        if any(
            _matches(each, pattern, root) for each in (path, *folders) for pattern in self._exclude
        ):
            return False
        patterns = [pattern for pattern in self._include if _matches(path, pattern, root)]
        # What is left out as a rule is watched for a pattern that spells it, or its first mark.
        shunned = [each.name for each in (path, *folders) if _is_shunned(each)]
        return any(all(_spells(pattern, name) for name in shunned) for pattern in patterns)


def _is_shunned(path: Path) -> bool:
    """Hidden and backup files, and the folders of installed packages."""
    name = path.name
    return name.startswith((".", "~")) or name in _INSTALLED or (path / "pyvenv.cfg").exists()


def _spells(pattern: str, name: str) -> bool:
    return any(part[0] == name[0] and fnmatchcase(name, part) for part in PurePath(pattern).parts)


def _matches(path: Path, pattern: str, root: Path) -> bool:
    """Whether the path ends as the pattern does. `**` is any number of folders."""
    wanted = PurePath(pattern).parts
    if os.path.isabs(pattern):
        return _parts_match(path.parts, wanted)
    base = Path.cwd() if path.is_relative_to(Path.cwd()) else root.parent
    return _parts_match(path.relative_to(base).parts, ("**", *wanted))


def _parts_match(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    if not wanted:
        return not parts
    if wanted[0] == "**":
        return any(_parts_match(parts[skipped:], wanted[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], wanted[0]) and _parts_match(parts[1:], wanted[1:])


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
