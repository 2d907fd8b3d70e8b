"""One line that shows how far a run has come, on a terminal or in a notebook."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, Final, TextIO

from ..backend.loop import Alarm
from ..core.engine import Engine

_INTERVAL: Final = 0.25
_RATE_SECONDS: Final = 120.0  # over which the rate is taken: longer than a limit's minute
_ERASE: Final = "\r\x1b[K"


def _beneath(stream: TextIO) -> TextIO:
    return stream._stream if isinstance(stream, _Considerate) else stream


def _in_notebook(stream: TextIO) -> bool:
    return type(_beneath(stream)).__module__.startswith(("ipykernel.", "google.colab."))


def _is_seen(stream: TextIO | None) -> bool:
    return stream is not None and (_in_notebook(stream) or stream.isatty())


class Progress:
    """What the counts of a run say about its source's records."""

    def __init__(self, run: Engine) -> None:
        self._run = run
        self._total = run.source_length()
        self._began = monotonic()
        self._samples = deque([(self._began, 0)])  # of the records that this run has finished

    def describe(self) -> str:
        run, now, samples = self._run, monotonic(), self._samples
        tallies = list(run.tallies.values())
        failed, skipped = sum(t.failed for t in tallies), sum(t.skipped for t in tallies)
        if looped := sum(t.looped for t in tallies):  # A crawl is not measured by its seeds.
            self._total, skipped = None, 0
            finished = looped - sum(pool.size - pool.idle for pool in run.pools)
        else:
            finished = self._finished() - skipped
        finished = max(finished, samples[-1][1])
        samples.append((now, finished))
        while len(samples) > 2 and (now - samples[0][0] > _RATE_SECONDS or self._is_resuming()):
            samples.popleft()
        rate = (finished - samples[0][1]) / max(now - samples[0][0], 1e-6)
        of_total = "" if self._total is None else f" of {self._total:,}"
        parts = [f"{max(finished - failed, 0) + skipped:,}{of_total} done", f"{failed:,} failed"]
        parts.append(f"{sum(t.retrying for t in tallies):,} retrying")
        parts.append(f"{rate:,.0f} a second" if rate >= 10 else f"{rate:.2g} a second")
        if self._total is not None and rate and run.root.running:
            parts.append(f"{clock(max(self._total - skipped - finished, 0) / rate)} left")
        return f"{clock(now - self._began)}  {', '.join(parts)}"

    def _is_resuming(self) -> bool:
        """The time before the first result says nothing of the rate."""
        return not self._samples[1][1]

    def _finished(self) -> int:
        """What the source has written, less what later stages are known to have still."""
        run = self._run
        written = next((count.written for count in run.counts() if count.written), 0)
        if not run.root.running:
            return 0 if run.root.error or run.cut_short else written
        kept = sum(tally.kept for tally in run.tallies.values())
        first = next(iter(run.root.stages), None)
        if first is not None and not any(first.node.inputs) and (fusion := first.fusion):
            kept += len(fusion.nodes) > 1 and not fusion.pulling  # a loop counts as it begins
        return written - kept - sum(pool.size - pool.idle + pool.turns.count for pool in run.pools)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class ProgressLine:
    """It appears after `patience` seconds of silence. Any thread may erase it."""

    def __init__(self, patience: float = 0.0) -> None:
        self._mutex, self._stream = threading.Lock(), _beneath(sys.stderr)
        self._patience, self._due = patience, monotonic() + patience
        self._width = 0  # of what is shown
        self.is_held_off = False  # by a line that someone else has begun

    def show(self, text: str, *, is_last: bool = False) -> None:
        with self._mutex, suppress(OSError):  # the terminal may have gone
            if self.is_held_off and not is_last:
                return
            if _in_notebook(self._stream):  # which takes a carriage return, and no other control
                text = f"\r{text:{self._width}}"
            elif monotonic() >= self._due and _in_foreground():
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                text = f"{_ERASE}{text[: columns - 1]}\r"
            else:
                return
            self._width = 0 if is_last else len(text) - 1
            self._print(f"{text}\n" if is_last else text)

    def erase(self) -> None:
        with self._mutex, suppress(OSError):
            self._due = monotonic() + self._patience
            if self._width:
                blank = f"\r{'':{self._width}}\r" if _in_notebook(self._stream) else _ERASE
                self._width = 0
                self._print(blank)

    def _print(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


class _Considerate:
    """Stands in for a stream that shows in the same place as a progress line, and erases that."""

    def __init__(self, stream: TextIO, line: ProgressLine) -> None:
        self._stream, self._line = stream, line

    def write(self, text: str) -> int:
        if text:
            self._line.is_held_off = True
            self._line.erase()
        written = self._stream.write(text)
        if text.endswith("\n"):
            self._line.is_held_off = False
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _erased_by_prints(line: ProgressLine) -> Iterator[None]:
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    ours = {
        name: _Considerate(stream, line)
        for name, stream in streams.items()
        if _is_seen(stream) and not isinstance(stream, _Considerate)  # by another run's line
    }
    vars(sys).update(ours)
    try:
        yield
    finally:
        for name, stand_in in ours.items():
            if getattr(sys, name) is stand_in:
                setattr(sys, name, streams[name])


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:
        return True  # not our controlling terminal, so there is no job control to respect


@contextmanager
def updating(run: Engine, line: ProgressLine, describe: Callable[[], str]) -> Iterator[None]:
    loop = run.dispatcher.loop

    def update() -> None:
        began = monotonic()
        line.show(describe())
        # A pool of many thousands takes a while to count.
        alarm.ring_by(loop.time() + max(_INTERVAL, 50 * (monotonic() - began)))

    alarm = Alarm(loop, update)
    alarm.ring_by(loop.time() + _INTERVAL)
    try:
        yield
    finally:
        alarm.cancel()


async def wait_with_progress(run: Engine) -> None:
    """The line stays when the run has ended. In a pipe or a file there is none."""
    if not _is_seen(sys.stderr):
        await run.wait()
        return
    progress, line = Progress(run), ProgressLine()
    try:
        with _erased_by_prints(line), updating(run, line, progress.describe):
            await run.wait()
    finally:
        line.show(progress.describe(), is_last=True)
