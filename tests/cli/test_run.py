"""`pipeflow run` as a process: its pipes, signals and terminal."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

BACKENDS = pytest.mark.parametrize("loop", ["asyncio", "trio"])
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@contextmanager
def running(*arguments, before="", **options):
    # A test run in the background inherits an ignored SIGINT.
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"{before}\nfrom pipeflow.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "run", *arguments]
    with subprocess.Popen(command, bufsize=0, **PIPES | options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("loop", "number"),
    [
        ("asyncio", signal.SIGINT),
        ("trio", signal.SIGINT),
        ("asyncio", signal.SIGTERM),
        ("trio", signal.SIGHUP),
    ],
)
def test_lines_are_answered_one_by_one_and_one_signal_ends_the_wait(loop, number, tmp_path):
    (tmp_path / "f").write_text("old\n")
    spec = "console | xlate upper | console | pad 600000 | > f"
    with running("--backend", loop, spec, cwd=tmp_path) as process:
        for word in b"fig\n", b"lime\n":
            process.stdin.write(word)
            assert process.stdout.readline() == word.upper()
        process.send_signal(number)
        assert (process.wait(5), process.stderr.read()) == (128 + number, b"")
    assert os.listdir(tmp_path) == ["f"]
    assert (tmp_path / "f").read_text() == "old\n"


@BACKENDS
def test_ctrl_c_ends_a_run_whose_output_nobody_reads(loop):
    with running("--backend", loop, "literal a| duplicate * | console") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(5), process.stderr.read()) == (130, b"")


@pytest.mark.parametrize(
    ("loop", "rest", "status"), [("asyncio", "", 0), ("trio", "", 0), ("asyncio", "| > f", 141)]
)
def test_a_reader_that_leaves_ends_the_run_quietly(loop, rest, status, tmp_path):
    with running("--backend", loop, f"literal a| dup * | console {rest}", cwd=tmp_path) as process:
        assert process.stdout.readline() == b"a\n"
        process.stdout.close()
        assert (process.wait(5), process.stderr.read()) == (status, b"")
    assert os.listdir(tmp_path) == []


@BACKENDS
@pytest.mark.parametrize("options", [[], ["--checkpoint", "job"]])
def test_an_idle_log_is_followed_no_longer_than_it_has_a_reader(loop, options, tmp_path):
    (tmp_path / "log").write_text("a\n")
    spec = "follow log | locate /a/ | console"
    with running("--backend", loop, *options, spec, cwd=tmp_path) as process:
        assert process.stdout.readline() == b"a\n"
        process.stdout.close()
        assert (process.wait(5), process.stderr.read()) == (0, b"")


@BACKENDS
def test_a_flow_that_also_writes_a_file_outlasts_its_reader(loop, tmp_path):
    (tmp_path / "log").write_text("a\n")
    with running("--backend", loop, "follow log | >> copy | console", cwd=tmp_path) as process:
        assert process.stdout.readline() == b"a\n"
        process.stdout.close()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.4)


def test_the_encoding_holds_for_files_and_the_console(tmp_path):
    with running(
        "--encoding", "latin-1", "console | xlate | > f | console", cwd=tmp_path
    ) as process:
        assert process.communicate(b"caf\xe9") == (b"CAF\xc9\n", b"")
    assert (tmp_path / "f").read_bytes() == b"CAF\xc9\n"


def test_progress_shows_on_a_terminal_and_is_erased_before_a_record_is_printed():
    screen, terminal = pty.openpty()
    hurry = "import pipeflow.cli.progress as progress; progress.PATIENCE = 0.01"
    spec = "console | count lines | console"
    with (
        open(screen, "rb", 0) as screen,
        open(terminal, "wb"),
        running(spec, before=hurry, stdout=terminal, stderr=terminal) as process,
    ):
        process.stdin.write(b"a\n" * 1234)
        shown = b""
        while b"1,234 records" not in shown:
            shown += screen.read(1000)
        process.stdin.close()
        while b"1234\r\n" not in shown:
            shown += screen.read(1000)
        assert b"\r\x1b[K1234\r\n" in shown
        assert process.wait(5) == 0


def test_a_short_run_loads_nothing_heavy():
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    with running("literal x| console", before=report) as process:
        first, *modules = process.communicate()[0].decode().split()
    assert first == "x"
    assert not {"trio", "structlog", "rich", "sqlite3", "importlib.metadata"} & set(modules)
    assert not {"pipeflow.compose.pool.building", "pipeflow.compose.supervision"} & set(modules)


@BACKENDS
@pytest.mark.parametrize(
    "source", ["follow log", "< empty | append follow log", "hole | preface follow log"]
)
def test_sigterm_lets_the_records_of_an_endless_source_finish(loop, source, tmp_path):
    (tmp_path / "log").write_text("b\na\n")
    (tmp_path / "empty").touch()
    with running("--backend", loop, f"{source} | console | sort | > f", cwd=tmp_path) as process:
        assert [process.stdout.readline() for _ in "ba"] == [b"b\n", b"a\n"]
        process.terminate()
        assert (process.wait(5), process.stderr.read()) == (0, b"")
    assert (tmp_path / "f").read_text() == "a\nb\n"


@BACKENDS
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("follow log | console | command sleep {} | > f", b"--grace"),
        ("(end ?) follow log | f: faninany | console | > f ? console | f:", b""),
    ],
    ids=["out of time", "another source is cut short"],
)
def test_a_drain_that_leaves_work_undone_is_no_success(loop, spec, message, tmp_path):
    (tmp_path / "log").write_text("100\n")
    with running("--backend", loop, "--grace", "0.05", spec, cwd=tmp_path) as process:
        assert process.stdout.readline() == b"100\n"
        process.terminate()
        assert process.wait(5) == 143
        assert message in process.stderr.read()
    assert os.listdir(tmp_path) == ["log"]
