"""`follow --checkpoint` is stopped and killed while its log is written and rotated."""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.stages.test_following import EACH_METHOD, Application

COMMAND = [sys.executable, "-m", "pipeflow", "run", "--checkpoint", "job"]


def wait_for(line):
    deadline = time.monotonic() + 20
    while not (Path("out").exists() and f"{line}\n".encode() in Path("out").read_bytes()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@EACH_METHOD
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_line_is_lost(method, ending, program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app, chance = Application(program("logrotate")), random.Random(method)
    app.appends = ending == signal.SIGTERM

    def be_busy():
        for _ in range(12):
            app.write(chance.choice([1, 5, 2000]))
            time.sleep(chance.choice([0, 0, 0.02, 0.06]))
            app.rotate(method, keep=99)
        app.write()

    app.write()
    for turn in range(3):
        with subprocess.Popen([*COMMAND, "follow app.log | >> out"]) as follower:
            try:
                wait_for(app.lines[-1])
                time.sleep(0.3)  # for its first save
                be_busy()
                if turn == 2:
                    wait_for(app.lines[-1])
            finally:
                follower.send_signal(ending)
        expected = app.lines.copy()
        be_busy()
    app.close()
    found = Path("out").read_text("utf-8").splitlines()
    assert (found if ending == signal.SIGTERM else list(dict.fromkeys(found))) == expected
