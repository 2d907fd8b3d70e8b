"""The operating-system processes that are measured."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

from ..children import ChildProcess
from ..compose.pool.sizing import CHECKING, FIRST_SIZE
from .effort import Effort, effort_of
from .plan import AUTO, BenchError, Trial

VARIABLE: Final = "_PIPEFLOW_TRIAL"
START_TIMEOUT: Final = 120.0
STOP_TIMEOUT: Final = 10.0
_KEPT: Final = ("PIPEFLOW_LOCK_TABLE",)


class Child:
    """A process whose standard error is a log in JSON lines, with any other text between."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process
        self._events: dict[str, dict[str, Any]] = {}
        self._pids = {process.pid}
        self._complaints: deque[str] = deque(maxlen=12)
        self._ended = False
        self.has_failed = False  # It has logged an error.
        self.size = FIRST_SIZE  # the last that a pool of its chose
        self._news = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as lines:
            for line in lines:
                with self._news:
                    self._note(line.decode(errors="replace").rstrip())
                    self._news.notify_all()
        with self._news:
            self._ended = True
            self._news.notify_all()

    def _note(self, line: str) -> None:
        try:
            event = json.loads(line)
            name, level = str(event["event"]), event["level"]
        except (ValueError, KeyError, TypeError):
            self._complaints.append(line.removeprefix("Error: "))
            return
        if level != "info":
            self.has_failed |= level != "warning"
            detail = event.get("error") or event.get("reason")
            self._complaints.append(f"{name}: {detail}" if detail else name)
        elif name == "worker started":
            self._pids.add(event["pid"])
        elif name == "size":
            self.size = event["size"]
        elif name in ("listening", "started", "measured", "dealing in turn"):
            self._events[name] = event

    def has_logged(self, name: str) -> bool:
        return name in self._events

    def wait_for(self, name: str, timeout: float | None = START_TIMEOUT) -> dict[str, Any]:
        with self._news:
            self._news.wait_for(lambda: name in self._events or self._ended, timeout)
        if name not in self._events:
            raise self.failure(None if self._ended else f"it did not start in {timeout:g} s")
        return self._events[name]

    def failure(self, what: str | None) -> BenchError:
        """An error that adds the process's own last words."""
        self._reader.join(0.2)
        with self._news:
            said = list(dict.fromkeys(filter(None, [what, *self._complaints])))
        return BenchError("\n".join(said) or f"it ended with status {self.process.wait()}")

    def efforts(self) -> list[Effort]:
        """Of the process and each of its workers."""
        return list(filter(None, map(effort_of, sorted(self._pids))))


@contextmanager
def child(arguments: Sequence[object], trial: Trial, cwd: str | None = None) -> Iterator[Child]:
    """Run Python with these arguments until the block ends. It should call `own_trial`."""
    # The user's settings for a real server, PIPEFLOW_HOST above all, are not for this one.
    env = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith("PIPEFLOW_")}
    env.pop("WEB_CONCURRENCY", None)
    lifeline, held = os.pipe()
    try:
        started = ChildProcess(
            [sys.executable, "-P", *map(str, arguments)],
            env=env | {VARIABLE: trial.to_json()},
            cwd=cwd,
            stdin=lifeline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        try:
            yield Child(started.process)
        finally:
            started.end_sync(STOP_TIMEOUT)
    finally:
        os.close(lifeline)
        os.close(held)


def own_trial() -> Trial:
    """In a child: its trial. From now on it ends if the bench does, even by SIGKILL."""

    def follow() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    trial = Trial.from_json(os.environ[VARIABLE])
    threading.Thread(target=follow, name="pipeflow bench", daemon=True).start()
    if trial.processes == AUTO:
        sizes = logging.getLogger("pipeflow.pool.size")
        sizes.setLevel(logging.DEBUG)
        sizes.addFilter(_report_size)
    return trial


def report(event: str, **details: object) -> None:
    """In a child: tell the bench, on a line of its own whatever the user's code has written."""
    sys.stderr.write(f"\n{json.dumps({'event': event, 'level': 'info', **details})}\n")
    sys.stderr.flush()


def _report_size(record: logging.LogRecord) -> bool:
    if (fields := vars(record)["fields"])["reason"] != CHECKING:
        report("size", size=fields["size"])
    return False
