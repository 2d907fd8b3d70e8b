import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support.locking import PIPEFLOW, await_waiters, contender, holder, is_free, let_go, running
from support.processes import LIKE_MACOS

from pipeflow.cli.main import main
from pipeflow.locks import history


def pipeflow_lock(*arguments, **options):
    command = [*PIPEFLOW, "lock", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def locks(*arguments):
    result = CliRunner().invoke(main, ["locks", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_the_command_gets_its_streams_and_arguments_and_gives_its_status(data):
    command = ["sh", "-c", 'cat; echo "$@" >&2; exit 7', "sh", "--shared", "--", "-h"]
    result = pipeflow_lock(data, "--", *command, input="text")
    assert (result.returncode, result.stdout, result.stderr) == (7, "text", "--shared -- -h\n")


def test_every_path_is_held_as_asked_while_the_command_runs(data, other):
    options = ["--shared", "--priority", "-4", "--", "sh", "-c", "echo; cat"]
    with running(*PIPEFLOW, "lock", data, other, *options) as process:
        process.stdout.readline()
        assert {(a.program, a.mode, a.priority) for a in history()} == {("sh", "shared", -4)}
        assert not is_free(data) and not is_free(other)
        let_go(process)
    assert is_free(data)


def test_a_timeout_exits_75_naming_the_holder(data):
    with holder(data, program="etl") as process:
        result = pipeflow_lock(data, "--timeout", "0.01", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (75, "")
    assert f"held by etl (pid {process.pid}," in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("absent -- true", 66, "absent does not exist"),
        ("data/x -- true", 71, "Not a directory"),
        ("data -- ./absent", 127, "cannot run ./absent"),
        ("data -- ./data", 126, "Permission denied"),
        ("data true", 2, "Put the command after --"),
        ("data --timeout -1 -- true", 2, "timeout is a number of seconds of at least 0"),
    ],
)
def test_a_mistake_gets_a_line_and_its_own_status(data, arguments, status, message):
    result = pipeflow_lock(*arguments.split(), cwd=data.parent)
    assert result.returncode == status
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_an_unwritable_table_is_mentioned_on_stderr_only(data):
    result = pipeflow_lock(data, "--table", data / "x.db", "--", "echo", "record")
    assert (result.returncode, result.stdout) == (0, "record\n")
    assert "not recorded" in result.stderr


REPORT_SIGNALS = """
import os, signal, sys
watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print(os.getpid(), flush=True)
while (number := signal.sigwait(watched)) != signal.SIGUSR1:
    print(number.name, flush=True)
sys.exit(9)
"""


def test_signals_are_passed_on_and_the_lock_is_kept_until_the_command_ends(data):
    with running(*PIPEFLOW, "lock", data, "--", sys.executable, "-c", REPORT_SIGNALS) as process:
        process.stdout.readline()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            process.send_signal(number)
            assert process.stdout.readline() == f"{number.name}\n"
        assert not is_free(data)
        process.send_signal(signal.SIGUSR1)
        assert process.wait() == 9


@pytest.mark.parametrize("system", [{}, LIKE_MACOS], ids=["this", "macos"])
def test_ctrl_c_at_a_terminal_reaches_the_command_once(data, program, system):
    keyboard, terminal = pty.openpty()
    command = [*PIPEFLOW, "lock", data, "--", sys.executable, "-c", REPORT_SIGNALS]
    options = {"stdin": terminal, "env": os.environ | system}
    with running(program("setsid"), "--ctty", *command, **options) as process:
        process.stdout.readline()
        # Held back, the wrapper could send its copy only after the command has taken the first.
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.read() == ""
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(("name", "status"), [("TERM", 143), ("KILL", 137)])
def test_a_command_that_dies_of_a_signal_gives_the_shells_status(data, name, status):
    assert pipeflow_lock(data, "--", "sh", "-c", f"kill -{name} $$").returncode == status
    assert not history()[0].killed


def test_killing_the_wrapper_frees_the_lock_and_ends_the_command(data):
    with running(*PIPEFLOW, "lock", data, "--", "sh", "-c", "echo; exec sleep 100") as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == ""
        process.wait()
        assert is_free(data)


def test_an_interrupted_wait_ends_quietly_without_running_the_command(data):
    def as_in_the_foreground():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*PIPEFLOW, "lock", data, "--", "echo"]
    with holder(data), running(*command, preexec_fn=as_in_the_foreground) as process:
        await_waiters(data, 1)
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "")
        assert process.returncode == -signal.SIGINT
    assert history()[-1].outcome == "cancelled"


def test_a_deadlock_through_nested_commands_is_named(data, other):
    def nested(outer, inner):
        then = ["sh", "-c", 'echo; read go; exec "$@"', "sh", *PIPEFLOW, "lock", inner]
        return running(*PIPEFLOW, "lock", outer, "--", *then, "--timeout", "20", "--", "true")

    with nested(data, other) as first, nested(other, data) as second:
        first.stdout.readline()
        second.stdout.readline()
        first.stdin.close()
        await_waiters(other, 1)
        second.stdin.close()
        assert (first.wait(), second.wait()) == (0, 75)
        assert "deadlock: true" in second.stderr.read()


def test_a_command_that_asks_for_its_wrappers_lock_is_told_so(data):
    result = pipeflow_lock(data, "--", *PIPEFLOW, "lock", data, "--", "true")
    assert result.returncode == 75
    assert "waiting for this very job" in result.stderr


def test_locks_shows_the_present_then_the_history_and_the_report(data, other):
    with holder(data, program="etl") as etl, contender(data, program="chart", shared=True) as chart:
        await_waiters(data, 1)
        (file,) = locks("--json")
        assert file["path"] == str(data)
        assert [party["pid"] for party in file["holders"] + file["waiters"]] == [etl.pid, chart.pid]
        assert [line.split()[:3] for line in locks(data).splitlines()[2:]] == [
            ["holds", "exclusive", "etl"],
            ["waits", "shared", "chart"],
        ]
        assert locks(other, "--json") == []
        let_go(etl)
        let_go(chart)
    first, second = locks("history", "--json", "--since", "1h")
    assert (first["outcome"], second["outcome"]) == ("immediate", "late")
    assert second["blocked_by"][0]["program"] == "etl"
    assert second["waited"] > 0 and first["held"] > 0
    assert locks("history", "--limit", "1").splitlines()[1].split()[-2:] == ["etl", str(data)]
    (worst,) = locks("--json", "report")["bottlenecks"]
    assert (worst["holder"], worst["waiter"]) == ("etl", "chart")
    assert "delayed readers (chart)" in locks("report")
    assert locks("history", "--json", "--since", "2999-01-01") == []


def test_an_empty_table_says_so():
    assert locks() == "No locks are held or awaited.\n"
    assert locks("history") == locks("report") == "No attempts are recorded.\n"


def test_the_table_may_be_named_before_or_after_the_subcommand(data, tmp_path):
    named = tmp_path / "shared.db"
    assert is_free(data, table=named)
    assert len(locks("--table", named, "history", "--json")) == 1
    assert len(locks("history", "--json", "--table", named)) == 1
    assert locks("history", "--json") == []


@pytest.mark.parametrize("command", [[], ["history"], ["report"]])
def test_an_unreadable_table_is_a_one_line_error(data, command):
    data.write_text("not a database, " * 100)
    result = CliRunner().invoke(main, ["locks", *command, "--table", str(data)])
    assert result.exit_code == 1
    assert result.stderr == f"Error: cannot read the lock table {data}: file is not a database\n"
