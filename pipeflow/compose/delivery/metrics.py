"""The figures of this process's broker sources, for the admin port."""

from collections import Counter
from collections.abc import Callable

Series = tuple[str, ...]  # a metric's name, and then the values of its labels

TOTALS: Counter[Series] = Counter()
GAUGES: set[Callable[[], dict[Series, int]]] = set()  # one for each source that is running


def source_readings() -> dict[Series, float]:
    readings = TOTALS.copy()
    for read in list(GAUGES):
        for series, value in read().items():
            is_shared = series[0] == "source_lag_messages"  # each consumer sees the same backlog
            readings[series] = value if is_shared else readings[series] + value
    return dict(readings)
