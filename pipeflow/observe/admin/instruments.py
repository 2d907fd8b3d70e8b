"""Reading a running server. Only the count of HTTP requests is on the path of the work."""

import random
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Final

from ...compose.delivery.metrics import source_readings
from ...compose.enclosing import calls_in
from ...compose.service.service import Service
from ...core.engine import Engine
from ...net import Certificate
from .records import RecordCounts

SAMPLE_INTERVAL: Final = 0.05
_SAMPLING_SHARE: Final = 0.005  # of the time, at most, so that many pools are sampled less often
# The upper bounds, in seconds, of the histogram of requests' durations.
_BOUNDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BUCKETS: Final = (*(str(float(bound)) for bound in _BOUNDS), "+Inf")
EXPIRY: Final = "certificate_expiry_timestamp_seconds"

# A metric's name, and then the values of its labels.
Series = tuple[str, ...]
Readings = dict[Series, float]


class _Requests:
    """The counts of a server that tells of each request as it finishes."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._by_status: Counter[int] = Counter()
        self._by_duration = [0] * len(BUCKETS)
        self._seconds = 0.0
        server.on_request_finished(self._count)

    def _count(self, _request: object, status: int, _size: int, seconds: float) -> None:
        self._by_status[status] += 1
        self._by_duration[bisect_left(_BOUNDS, seconds)] += 1
        self._seconds += seconds

    def read(self) -> Iterator[tuple[Series, float]]:
        yield ("http_requests_in_flight",), self._server.requests_in_flight
        for status, count in self._by_status.items():
            yield ("http_requests_total", str(status)), count
        # As counters, which the workers' can be added to. They are exposed as one histogram.
        for bound, count in zip(BUCKETS, accumulate(self._by_duration), strict=True):
            yield ("http_requests_within_total", bound), count
        yield ("http_request_seconds_total",), self._seconds


class Instruments:
    """What can be learned from a server's `run`, `listener` and `waiting`, each if it has one.

    Times are the sums of samples, which a thread takes until `close`. A callback of the event
    loop's could never catch a process in the middle of a plain function.
    """

    def __init__(self, server: object, certificate: Certificate | None = None) -> None:
        self._certificate = certificate
        self._run: Engine | None = server.run._engine if hasattr(server, "run") else None
        self._records = RecordCounts(self._run)
        self._listener = getattr(server, "listener", None)
        self._waiting = getattr(server, "waiting", getattr(self._listener, "waiting", None))
        self._own_pool: str = getattr(server, "pool_label", "")
        self._requests = _Requests(server) if hasattr(server, "on_request_finished") else None
        self._seconds: Readings = {}
        self._closed = threading.Event()
        threading.Thread(target=self._keep_sampling, name="pipeflow sampler", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._records.close()

    async def read(self) -> Readings:
        readings: Readings = dict.fromkeys(self._rates(), 0.0) | self._seconds
        readings["cpu_seconds_total",] = time.process_time()
        if (certificate := self._certificate) is not None and certificate.expires is not None:
            readings[EXPIRY, certificate.path] = certificate.expires
        if (listener := self._listener) is not None:
            readings["connections",] = len(listener.connections)
            readings["connections_accepted_total",] = listener.accepted
            readings["connections_refused_total",] = listener.refused
        if self._waiting is not None:
            readings["waiting",] = len(self._waiting)
        if self._requests is not None:
            readings.update(self._requests.read())
        counts: Counter[Series] = Counter()
        for name, busy, idle in self._pools():
            counts["processes", name, "busy"] += busy
            counts["processes", name, "idle"] += idle
        for name, pool in self._named_pools():
            if pool.settings.is_auto:
                counts["pool_size", name, pool.reason] += pool.size
        for run in self._records.runs():
            for service in (each for each in run._nodes[0].call.args if isinstance(each, Service)):
                calls = calls_in(service._graph.nodes)
                first = self._records.app_label(next(c.name for c in calls if c.inner is None))
                counts["service_calls", first] += service.pending
        return readings | counts | source_readings() | await self._records.read()

    def _pools(self) -> Iterator[tuple[str, int, int]]:
        for name, pool in self._named_pools():
            idle = pool.idle
            yield name, max(0, pool.size - idle), idle

    def _named_pools(self) -> Iterator[tuple[str, Any]]:
        for run in self._records.runs():
            for number, pool in enumerate(list(run.pools)):
                # A server's own pool starts first, and may begin with a user's stage.
                if run is self._run and not number and self._own_pool:
                    yield self._own_pool, pool
                else:
                    calls = calls_in(pool.settings.flow.graph.nodes)
                    kinds = (call.declaration for call in calls)
                    yield next((kind.name for kind in kinds if not kind.hidden), "pool"), pool

    def _rates(self) -> Counter[Series]:
        """How fast each sum of seconds is growing now."""
        rates: Counter[Series] = Counter()
        if self._waiting is not None:
            rates["waiting_seconds_total",] = len(self._waiting)
        for name, busy, idle in self._pools():
            rates["process_busy_seconds_total", name] += busy
            rates["pool_full_seconds_total", name] |= busy > 0 and idle <= 0
        return rates

    def _keep_sampling(self) -> None:
        jitter = random.Random()  # A fixed beat could keep in step with the work.
        interval, before = SAMPLE_INTERVAL, time.monotonic()
        while not self._closed.wait(interval * jitter.uniform(0.5, 1.5)):
            now, spent = time.monotonic(), time.thread_time()
            for series, rate in self._rates().items():
                self._seconds[series] = self._seconds.get(series, 0.0) + rate * (now - before)
            before = now
            interval = max(SAMPLE_INTERVAL, (time.thread_time() - spent) / _SAMPLING_SHARE)
