"""The admin port's end of the lines to the workers. A server without workers is one of them."""

import json
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Final

from ...compose.delivery.metrics import LAG
from .instruments import EXPIRY, Readings

PATIENCE: Final = 2.0  # seconds, for an event loop to answer
STATES: Final = ("starting", "serving", "stopping", "blocked")

_OWN_COUNTERS: Final = "worker_starts_total", "reloads_total", "reload_failures_total"
_MOMENT: Final = 0.1
# More could fill a line and block the asker: macOS ignores MSG_DONTWAIT when it sends.
_MAX_UNANSWERED: Final = 64


@dataclass(eq=False)
class _Worker:
    number: int
    line: socket.socket
    state: str = "starting"
    answered: int = 0
    unanswered: int = 0
    dump: str | None = None
    readings: Readings = field(default_factory=dict)


class Roster:
    """The workers there are, and what all that there ever were have counted. For any thread."""

    def __init__(self) -> None:
        self.spools: dict[str, str] = {}
        self._workers: list[_Worker] = []
        self._totals: Readings = defaultdict(float, {(name,): 0.0 for name in _OWN_COUNTERS})
        self._totals["last_reload_successful",] = 1
        self._asked = 0
        self._news = threading.Condition()

    @contextmanager
    def line_to(self, number: int) -> Iterator[socket.socket]:
        """The far end of a new line, for a `Reporter`. Leave the block when its worker ends."""
        ours, theirs = socket.socketpair()
        worker = _Worker(number, ours)
        listener = threading.Thread(
            target=self._listen, args=(worker,), name="pipeflow roster", daemon=True
        )
        with ours, theirs:
            with self._news:
                self._workers.append(worker)
                self._totals["worker_starts_total",] += 1
            listener.start()
            try:
                yield theirs
            finally:
                # What was sent can still be read. Closing would not do: a child may have a copy.
                theirs.shutdown(socket.SHUT_WR)
                listener.join()
                with self._news:
                    self._workers.remove(worker)
                    self._news.notify_all()

    def note_reload(self, succeeded: bool) -> None:
        with self._news:
            self._totals["reloads_total" if succeeded else "reload_failures_total",] += 1
            self._totals["last_reload_successful",] = succeeded

    def health(self) -> str:
        """`serving` as soon as any worker says so, and otherwise what the trouble is."""
        with self._news:
            states = {*self._ask("health", enough=lambda states: "serving" in states).values()}
        return next((s for s in ("serving", "blocked", "stopping") if s in states), "starting")

    def readings(self) -> Readings:
        """The sums over all workers. One that does not answer counts with its last readings."""
        with self._news:
            states = self._ask("metrics")
            readings = defaultdict(float, self._totals)
            for state in STATES:
                readings["workers", state] = [*states.values()].count(state)
            for worker in states:
                for series, value in worker.readings.items():
                    if series[0] == EXPIRY:
                        readings[series] = min(value, readings.get(series, value))
                    elif series[0] == LAG:
                        readings[series] = max(value, readings[series])
                    elif not is_counter(series[0]):
                        readings[series] += value
        return readings

    def dump(self) -> str:
        parts = []
        with self._news:
            for worker, state in sorted(self._ask("dump").items(), key=lambda w: w[0].number):
                parts.append(f"worker {worker.number} is {state}" if worker.number else state)
                if state == "blocked":
                    parts.append("its event loop does not answer: SIGUSR1 will show where it is")
                elif worker.dump is not None:
                    parts.append(worker.dump)
        return "\n".join(parts)

    def _ask(
        self, topic: str, enough: Callable[[set[str]], bool] = lambda states: False
    ) -> dict[_Worker, str]:
        """Put a question to every worker, wait for the answers, and give each one's state."""
        question = self._asked = self._asked + 1
        for worker in self._workers:
            worker.unanswered += 1
            if worker.unanswered <= _MAX_UNANSWERED:
                with suppress(OSError):
                    worker.line.sendall(f"{question} {topic}\n".encode())

        def states() -> dict[_Worker, str]:
            return {
                w: w.state if w.answered >= question or w.state == "starting" else "blocked"
                for w in self._workers
            }

        def lacks(state: str) -> bool:
            now = {*states().values()}
            return state not in now or enough(now)

        # A worker that has announced itself may not have been heard here yet.
        self._news.wait_for(lambda: lacks("starting"), _MOMENT)
        self._news.wait_for(lambda: lacks("blocked"), PATIENCE)
        return states()

    def _listen(self, worker: _Worker) -> None:
        with worker.line.makefile("rb") as lines, suppress(OSError, ValueError):
            for news in map(json.loads, lines):  # The last is cut short if its worker was killed.
                with self._news:
                    self._note(worker, news)
                    self._news.notify_all()

    def _note(self, worker: _Worker, news: dict[str, Any]) -> None:
        worker.state = news["state"]
        if "answered" in news:
            worker.answered, worker.unanswered = news["answered"], 0
        worker.dump = news.get("dump", worker.dump)
        self.spools = self.spools | news.get("spools", {})
        if (metrics := news.get("metrics")) is None:
            return
        # A gauge that is no longer reported, such as that of a pool that has ended, is nought.
        latest = {s: value if is_counter(s[0]) else 0.0 for s, value in worker.readings.items()}
        for series, value in ((tuple(series), value) for series, value in metrics):
            if is_counter(series[0]):
                before = latest.get(series, 0.0)
                value = max(value, before)
                self._totals[series] += value - before
            latest[series] = value
        worker.readings = latest


def is_counter(name: str) -> bool:
    return name.endswith("_total")
