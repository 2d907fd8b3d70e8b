import pytest
import structlog
from structlog.testing import capture_logs


@pytest.fixture
def logs():
    was_configured = structlog.is_configured()
    with capture_logs() as events:
        yield events
    if not was_configured:
        structlog.reset_defaults()


@pytest.fixture
def prompt_lag(monkeypatch):
    monkeypatch.setattr("pipeflow.compose.delivery.consuming.LAG_SECONDS", 0.05)
