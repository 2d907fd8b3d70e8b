"""The threads of a WSGI app.

A call stays in one thread, since its body may rely on that. So a call that is slow on account of
its client cannot give its thread back. Instead that thread stops counting, and another may start.
"""

import threading
import weakref
from collections.abc import Callable
from itertools import islice
from queue import SimpleQueue
from time import monotonic

from pipeflow.extend import Logger, RareWarnings

log = Logger("pipeflow.http")

Job = Callable[[], object]


class Threads:
    """They start as they are needed, and end with this object. One that hangs holds up no exit."""

    def __init__(self, limit: int, spare: int) -> None:
        self.spare = spare
        self.warnings = RareWarnings(log)
        self._crew = _Crew(limit)
        weakref.finalize(self, self._crew.queue.put, None)

    def have_been_awaited(self, seconds: float) -> bool:
        """Whether some job has had no thread for this long."""
        crew = self._crew
        with crew.lock:
            # Jobs get threads in the order in which they came.
            since = next(islice(crew.jobs.values(), crew.count, None), None)
        return since is not None and monotonic() - since >= seconds

    def submit(self, job: Job) -> None:
        crew = self._crew
        with crew.lock:
            if crew.count <= len(crew.jobs):
                crew.grow()
            crew.jobs[job] = monotonic()
            must_wait = len(crew.jobs) > crew.count
        crew.queue.put(job)
        if must_wait:
            self.warnings.warn(
                "requests wait for a WSGI thread",
                threads=crew.limit,
                spare_in_use=len(crew.aside),
                cure="raise --processes, or threads= in a program",
            )

    def set_aside(self, job: Job) -> bool:
        """Count a running job's thread as a spare one. Returns False if none is left."""
        crew = self._crew
        with crew.lock:
            if job not in crew.jobs:
                return True
            if len(crew.aside) >= self.spare:
                return False
            crew.aside.add(job)
            try:
                if len(crew.jobs) > crew.count:
                    crew.grow()
            except RuntimeError:  # the system allows no more threads
                crew.aside.remove(job)
                return False
        return True


class _Crew:
    """What the threads share. They must not refer to `Threads`, or it would never end."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.count = 0
        self.lock = threading.Lock()
        self.queue: SimpleQueue[Job | None] = SimpleQueue()
        self.jobs: dict[Job, float] = {}  # queued or running, with when each came
        self.aside: set[Job] = set()

    def grow(self) -> None:
        if self.count < self.limit + len(self.aside):
            threading.Thread(target=self._work, name="WSGI", daemon=True).start()
            self.count += 1

    def _work(self) -> None:
        while (job := self.queue.get()) is not None:
            job()
            with self.lock:
                del self.jobs[job]
                self.aside.discard(job)
                if self.count > self.limit + len(self.aside):
                    self.count -= 1
                    return
            del job
        self.queue.put(None)  # for the next thread
