"""`ChildProcess`."""

import os
import signal
from subprocess import PIPE

import anyio
import pytest

from pipeflow.extend import ChildProcess


def started(script):
    child = ChildProcess(["sh", "-c", script], stdout=PIPE)
    assert child.process.stdout.readline() == b"ready\n"
    return child


@pytest.mark.parametrize("has_pidfd", [True, False])
async def test_several_tasks_can_wait_for_the_status(has_pidfd, monkeypatch):
    if not has_pidfd:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    child = ChildProcess(["sh", "-c", "sleep 0.05; exit 3"])
    async with anyio.create_task_group() as group:
        group.start_soon(child.wait)
        assert await child.wait() == 3
    await child.end()


@pytest.mark.parametrize(
    ("trap", "grace", "cause"),
    [("", 60, signal.SIGTERM), ("trap '' TERM;", 0.02, signal.SIGKILL), ("", 0, signal.SIGKILL)],
)
async def test_a_cancelled_task_still_ends_the_program(trap, grace, cause):
    child = started(f"{trap} echo ready; exec sleep 100")
    with child.process.stdout, anyio.CancelScope() as scope:
        scope.cancel()
        await child.end(grace)
    assert child.process.returncode == -cause


def test_what_a_program_has_left_behind_is_ended():
    child = started("sleep 100 & echo ready")
    child.process.wait()
    child.end_sync()
    with child.process.stdout as output:
        assert output.read() == b""  # which would wait, as long as `sleep` had the pipe
