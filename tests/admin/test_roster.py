import json
import re
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from pipeflow.observe.admin import roster as _roster
from pipeflow.observe.admin.metrics import DURATIONS, METRICS
from pipeflow.observe.admin.roster import Roster


@pytest.fixture
def roster(monkeypatch):
    monkeypatch.setattr(_roster, "PATIENCE", 0.3)
    return Roster()


def tell(line, answered=0, **metrics):
    readings = [[[name], value] for name, value in metrics.items()]
    news = {"state": "serving", "answered": answered, "metrics": readings}
    line.sendall(json.dumps(news).encode() + b"\n")


@contextmanager
def answering(roster, **metrics):
    """A worker that answers one question."""
    with roster.line_to(1) as line:
        tell(line)
        thread = threading.Thread(
            target=lambda: tell(line, int(line.recv(99).split()[0]), **metrics)
        )
        thread.start()
        yield
        thread.join()


def test_a_silent_worker_counts_with_its_last_readings(roster):
    with roster.line_to(2) as silent, answering(roster, connections=1, cpu_seconds_total=5):
        tell(silent, connections=2, cpu_seconds_total=7)
        readings = roster.readings()
    assert (readings["connections",], readings["cpu_seconds_total",]) == (3, 12)
    assert (readings["workers", "serving"], readings["workers", "blocked"]) == (1, 1)


def test_one_answer_is_enough_for_health(roster, monkeypatch):
    monkeypatch.setattr(_roster, "PATIENCE", 1000)
    with roster.line_to(2) as silent, answering(roster):
        tell(silent)
        assert roster.health() == "serving"


def test_a_worker_killed_in_mid_answer_leaves_its_counters_and_not_its_gauges(roster):
    with roster.line_to(1) as line:
        tell(line, connections=2, cpu_seconds_total=7)
        line.sendall(b'{"state": "serving", "metr')
    readings = roster.readings()
    assert readings["cpu_seconds_total",] == 7
    assert ("connections",) not in readings


def test_questions_to_a_deaf_worker_never_block_the_asker(roster, monkeypatch):
    monkeypatch.setattr(_roster, "PATIENCE", 0)
    with roster.line_to(1) as line:
        tell(line)
        states = [roster.health() for _ in range(2000)]
    assert states[-1] == "blocked"


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    assert set(re.findall(r"(?:^\||,) `pipeflow_(\w+)`", page, re.M)) == {*METRICS, DURATIONS}
