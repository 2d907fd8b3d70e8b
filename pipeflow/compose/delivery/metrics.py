"""The figures of this process's broker sources, for the admin port."""

from collections import Counter
from collections.abc import Callable

Series = tuple[str, ...]  # a metric's name, and then the values of its labels

LAG = "source_lag_messages"  # every consumer sees the same backlog, so theirs are not added up
TOTALS: Counter[Series] = Counter()
GAUGES: set[Callable[[], dict[Series, int]]] = set()  # one for each source that is running


def source_readings() -> dict[Series, float]:
    readings = TOTALS.copy()
    for read in list(GAUGES):
        for series, value in read().items():
            readings[series] = value if series[0] == LAG else readings[series] + value
    return dict(readings)
