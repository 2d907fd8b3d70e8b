"""Readings, as Prometheus takes them. Only this module needs prometheus-client."""

from collections.abc import Iterator
from typing import Final

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from .instruments import BUCKETS, EXPIRY, Readings
from .roster import is_counter

_SOURCE: Final = "stage", "source", "group"
# Each metric's help, and then the names of its labels.
METRICS: Final = {
    "records_taken_total": ("Records that a stage has taken.", "stage"),
    "records_written_total": ("Records that a stage has written.", "stage"),
    "records_failed_total": ("Records on which a stage has failed.", "stage"),
    "retries_total": ("Calls that a stage has repeated.", "stage"),
    "processes": ("Processes in a pool, busy or idle.", "pool", "state"),
    "pool_size": ("The size that a pool has chosen for itself, and why.", "pool", "reason"),
    "process_busy_seconds_total": ("Time for which a pool's processes were busy; sampled.", "pool"),
    "pool_full_seconds_total": ("Time for which a pool had no idle process; sampled.", "pool"),
    "service_calls": ("Calls of a service that are waiting or under way.", "service"),
    "waiting": ("Connections or requests that wait for a process.",),
    "waiting_seconds_total": ("Time that they have all spent waiting for a process; sampled.",),
    "connections": ("Open connections.",),
    "connections_accepted_total": ("Connections accepted.",),
    "connections_refused_total": ("Connections refused at the limit.",),
    "http_requests_total": ("HTTP requests that have finished, by status.", "status"),
    "http_requests_in_flight": ("HTTP requests that have been read, and have not finished.",),
    "spool_messages": ("Messages in a spool that are still to be delivered.", "spool"),
    "spool_oldest_age_seconds": ("The age of the oldest of them.", "spool"),
    "spool_failed_messages": ("Messages in a spool that were given up, or are damaged.", "spool"),
    "mail_delivered_total": ("Messages that a route has delivered.", "route"),
    "mail_deferred_total": ("Attempts by a route after which a message had to wait.", "route"),
    "mail_bounced_total": ("Messages that a route has given up.", "route"),
    "mail_route_up": ("Workers for which a route is not paused.", "route"),
    "source_acknowledged_total": ("Messages that a source has acknowledged.", *_SOURCE),
    "source_failures_total": ("Attempts at its messages that have failed.", *_SOURCE),
    "source_dead_letters_total": ("Messages that it has made dead letters.", *_SOURCE),
    "source_held_messages": ("Messages that it has taken, and not settled.", *_SOURCE),
    "source_paused": ("Consumers that are paused, since every message fails.", *_SOURCE),
    "source_lag_messages": ("Messages that await its group.", *_SOURCE, "partition"),
    "workers": ("Workers, by state.", "state"),
    "worker_starts_total": ("Workers started, replacements included.",),
    "reloads_total": ("Reloads that were asked for, and have succeeded.",),
    "reload_failures_total": ("Reloads that failed, and left the old code or certificate.",),
    "last_reload_successful": ("1, or 0 if the latest reload failed.",),
    EXPIRY: ("When the certificate in use expires; the earliest among the workers.", "file"),
    "cpu_seconds_total": ("Processor time used by the workers.",),
}
DURATIONS: Final = "http_request_duration_seconds"


class _Families(Collector):
    def __init__(self, readings: Readings) -> None:
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        readings = dict(self._readings)
        if (seconds := readings.pop(("http_request_seconds_total",), None)) is not None:
            text = "Time from a request's head to the end of its reply."
            buckets = [(le, readings.pop(("http_requests_within_total", le))) for le in BUCKETS]
            yield HistogramMetricFamily(f"pipeflow_{DURATIONS}", text, buckets, seconds)
        for (name, *values), value in sorted(readings.items()):
            if name not in families:
                text, *labels = METRICS[name]
                kind = CounterMetricFamily if is_counter(name) else GaugeMetricFamily
                families[name] = kind(f"pipeflow_{name}", text, labels=labels)
            # A path or an operand from the command line need not be valid UTF-8.
            values = [each.encode(errors="backslashreplace").decode() for each in values]
            families[name].add_metric(values, value)
        yield from families.values()


def expose(readings: Readings, accept: str) -> tuple[bytes, str]:
    """The body and content type for a request with this Accept header."""
    registry = CollectorRegistry()
    registry.register(_Families(readings))
    encode, content_type = choose_encoder(accept)
    return encode(registry), content_type
