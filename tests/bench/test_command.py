"""Timings are only held to what a delay implies, which is the same on any machine."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.commands import in_process
from support.processes import is_running, wait_until

from pipeflow.bench import scripts, servers
from pipeflow.bench.plan import BenchError, Trial
from pipeflow.bench.wire import Wire
from pipeflow.cli.bench import bench as command

BENCH = [sys.executable, "-m", "pipeflow", "bench"]
QUICK = ["--repeat", "1", "--duration", "50ms", "--no-search"]
FLOWS = """
import os, anyio, pipeflow as pf

async def note(record):
    with open(f"seen-{os.getpid()}", "a", encoding="utf-8") as file:
        print(repr(record), file=file)
    await anyio.sleep(0.01)

noting = pf.map(note)
failing = pf.map(int)
def note_subject(message):
    with open("message", "ab") as file:
        file.write(message.body)

mail = pf.map(note_subject)

async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    body, headers = (await receive())["body"], dict(scope["headers"])
    with open("request", "a") as file:
        print(scope["method"], scope["path"], headers.get(b"x-key"), body, file=file)
    status = 404 if scope["path"] == "/missing" else 201
    closing = [(b"connection", b"close")] * (scope["path"] == "/close")
    await send({"type": "http.response.start", "status": status, "headers": closing})
    await send({"type": "http.response.body", "body": b"in ", "more_body": True})
    await anyio.sleep(0.02)
    await send({"type": "http.response.body", "body": b"parts"})

async def note_child(record):
    open(f"child-{os.getpid()}", "w").close()
    await anyio.sleep(0.01)

in_children = pf.map(note_child, executor="process", parallel=5)
dying = pf.map(lambda record: os._exit(7))
"""
NARROW = """
import anyio, pipeflow as pf

room = anyio.Semaphore(4)

async def call(record):
    async with room:
        await anyio.sleep(0.02)

flow = pf.map(call)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flows.py").write_text(FLOWS)
    Path("in.txt").write_bytes("\ufeffcafé\r\nb".encode())
    Path("empty.txt").touch()


def bench(*arguments, **variables):
    return in_process("bench", *QUICK, *arguments, env=variables)


def measured(*arguments, **variables):
    result = bench(*arguments, "--json", "-", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("target", ["tcp", "http", "smtp", "relay"])
def test_a_server_is_held_to_its_processes_and_its_delay(target):
    results = measured(target, "--processes", "8,1", "--delay", "30ms", "--size", 70_000)
    one, eight = results["curves"][0]["points"]
    assert (one["processes"], eight["processes"]) == (1, 8)
    ceiling = 1.25 / 0.03
    assert one["throughput"] < ceiling < eight["throughput"] < 8 * ceiling
    assert eight["speedup"] == eight["throughput"] / one["throughput"]
    assert 0.028 < eight["p50"] <= eight["p99"]


@pytest.mark.parametrize("target", ["tcp", "http", "smtp", "relay"])
def test_a_server_can_be_made_to_deal_round_robin(target):
    results = measured(target, "--processes", 4, "--deal", "round-robin", "--backend", "trio")
    (curve,) = results["curves"]
    assert curve["deal"] == "round-robin"
    assert curve["points"][0]["count"] >= 16


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        (["--path", "/é a", "-H", "X-Key: 7", "--body", "{}"], "POST /é a b'7' b'{}'"),
        (["--path", "/close", "--method", "put", "--input", "empty.txt"], "PUT /close None b''"),
    ],
)
def test_an_app_gets_the_users_request_and_is_timed_to_the_end_of_its_response(options, seen):
    results = measured("http", "--app", "flows:app", "--processes", 8, *options)
    assert set(Path("request").read_text().splitlines()) == {seen}
    assert results["curves"][0]["points"][0]["p50"] > 0.018
    assert results["command"] == "pipeflow serve http --app flows:app"
    assert "X-Key" not in json.dumps(results)


@pytest.mark.parametrize("target", ["http", "flows:noting --input in.txt"])
def test_auto_is_measured_and_its_size_is_reported(target):
    results = measured(*target.split(), "--processes", "auto,16")
    fixed, auto = results["curves"][0]["points"]
    assert (fixed["processes"], auto["processes"]) == (16, "auto")
    assert auto["size"] != 4, "it should have moved from its first size"


def test_the_command_that_it_ends_with_runs():
    command = measured("xlate upper | reverse", "--input", "in.txt", "--processes", 2)["command"]
    line = [sys.executable, "-m", *shlex.split(command)]
    assert subprocess.check_output(line, encoding="utf-8").split() == ["ÉFAC", "B"]


def test_a_tcp_pipeline_gets_the_users_lines():
    measured("tcp", "--pipeline", "flows:noting", "--input", "in.txt", "--processes", 4)
    (seen,) = Path().glob("seen-*")
    assert set(seen.read_text("utf-8").split()) == {"'café'", "'b'"}


def test_each_connection_carries_as_many_lines_as_are_asked_for():
    options = "--pipeline", "flows:noting", "--input", "in.txt", "--lines", 5, "--processes", 4
    (point,) = measured("tcp", *options, "--clients", 4)["curves"][0]["points"]
    assert point["p50"] > 5 * 0.009


def test_http_is_measured_both_ways_with_several_numbers_of_workers():
    results = measured("http", "--processes", 4, "--deal", "both", "--workers", "1,2")
    curves = [(curve["workers"], curve["deal"]) for curve in results["curves"]]
    assert curves == [(n, deal) for n in (1, 2) for deal in ("secondary", "round-robin")]


def test_the_search_goes_on_past_the_counts_given_and_auto_is_plotted():
    Path("narrow.py").write_text(NARROW)
    options = "--input", "in.txt", "--processes", "1,2,auto", "--search", "--plot", "out.svg"
    (curve,) = measured("narrow:flow", *options)["curves"]
    assert {1, 2, 4, "auto"} < {point["processes"] for point in curve["points"]}
    assert "auto" in Path("out.svg").read_text()


def test_an_smtp_pipeline_gets_the_users_message():
    Path("in.eml").write_bytes(b"\xef\xbb\xbfSubject: mine\n\n.\nlast")
    measured("smtp", "--pipeline", "flows:mail", "--input", "in.eml", "--processes", 2)
    assert Path("message").read_bytes().endswith(b"\nSubject: mine\r\n\r\n.\r\nlast\r\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("http --app flows:app --path /missing", "404"),
        ("http --app flows:nothing", 'has no "nothing"'),
        ("tcp --pipeline flows:failing --input in.txt", "ValueError"),
    ],
)
def test_a_users_server_that_fails_gives_no_figures(arguments, words):
    result = bench(*arguments.split())
    assert (result.returncode, result.stdout) == (1, "")
    assert words in result.stderr


def test_workers_multiply_the_processes_and_a_real_servers_settings_are_ignored():
    options = "--processes", 1, "--workers", 2, "--delay", "30ms", "--clients", 24
    results = measured("tcp", *options, "--duration", "1s", PIPEFLOW_UDS="real.sock")
    assert 1.1 / 0.03 < results["curves"][0]["points"][0]["throughput"] < 2.5 / 0.03


def test_web_concurrency_does_not_add_workers_to_a_trial():
    options = "--processes", 1, "--delay", "30ms", "--clients", 24
    results = measured("http", *options, WEB_CONCURRENCY="3")
    assert results["command"] == "pipeflow serve http --processes 1 --workers 1"
    assert results["curves"][0]["points"][0]["throughput"] < 1.25 / 0.03


def test_a_relay_that_empties_its_spool_gets_a_larger_one(monkeypatch, tmp_path):

    monkeypatch.setattr(servers, "_FIRST_GUESS", 1)
    trial = Trial(target="relay", processes=2, delay=0.005, duration=0.2)
    result = servers.RelayTrials(str(tmp_path))(trial)
    assert result.count / result.throughput >= trial.duration


def test_a_flow_gets_the_files_records_in_every_worker_and_everything_is_written():
    options = "--processes", 2, "--workers", 2, "--deal", "both", "--input", "in.txt"
    result = bench("flows:noting", *options, "--json", "out.json", "--plot", "out.PNG")
    assert result.returncode == 0, result.stderr
    seen = [set(path.read_text("utf-8").split()) for path in Path().glob("seen-*")]
    assert seen == [{"'café'", "'b'"}] * 4
    assert [line[:3] for line in result.stderr.splitlines() if "records/s" in line] == [
        "1/2",
        "2/2",
    ]
    assert "Deal secondary against round robin: " in result.stdout
    curves = json.loads(Path("out.json").read_text())["curves"]
    assert [curve["deal"] for curve in curves] == ["secondary", "round-robin"]
    assert all(curve["points"][0]["throughput"] < 4 * 1.25 / 0.01 for curve in curves)
    assert Path("out.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flow", "words"),
    [("flows:failing", 'stage "map(int)" failed: ValueError'), ("flows:dying", "status 7")],
)
def test_a_flow_that_fails_gives_one_line_and_no_figures(flow, words):
    result = bench(flow, "--input", "in.txt")
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: with 1 process, deal secondary: ")
    assert words in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("htp", "give tcp, http, smtp or relay"),
        ("tcp --input in.txt", "--input is for a flow"),
        ("tcp --processes 1,,2", "not a valid integer"),
        ("tcp --processes 0", "not in the range"),
        ("tcp --delay 10", "such as 20ms"),
        ("tcp --delay 11s", "not from 0s to 10s"),
        ("tcp --delay 0 --uneven", "needs a --delay"),
        ("relay --clients 4", "--clients is for"),
        ("relay --size 1000000 --delay 0", "over 2 GiB"),
        ("http --deal round-robin --processes auto", "no auto"),
        ("tcp --app a:b", "--app is for http"),
        ("http --app a:b --delay 5ms", "--delay is for the simulated"),
        ("http --app a:b --body x --input in.txt", "not both"),
        ("http --path orders", "not like /a"),
        ("http -H nonsense", "not like 'Accept"),
        ("http -H Content-Length:3", "the bench adds it"),
        ("tcp --workers 1,auto", "not a valid integer"),
        ("tcp --pipeline reverse --input empty.txt", "has no records"),
        ("tcp --plot a.gif", "must end in .png"),
        ("tcp --json no/such.json", 'no file can be made in "no"'),
        ("sort --input in.txt", "until end of file"),
        ("nosuch --input in.txt", "nosuch"),
        ("reverse --input empty.txt", "has no records"),
        ("reverse --input /dev/null", "regular file"),
    ],
)
def test_mistakes_are_refused_before_anything_is_measured(arguments, words):
    result = CliRunner().invoke(command, arguments.split())
    assert isinstance(result.exception, SystemExit)
    assert words in result.stderr
    assert result.stdout == ""


def test_a_missing_matplotlib_is_a_one_line_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = CliRunner().invoke(command, ["tcp", "--plot", "a.png"])
    assert result.stderr == "Error: --plot needs matplotlib: pip install '.[plot]'\n"


def children_of(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_server_outlives_the_bench(number, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    line = [*BENCH, "tcp", "--workers", "2", "--duration", "20s"]
    env = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            (supervisor,) = wait_until(lambda: children_of(process.pid))
            wait_until(lambda: len(children_of(supervisor)) == 2)
            started = [supervisor, *children_of(supervisor)]
        finally:
            process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    wait_until(lambda: not any(map(is_running, started)))
    assert number == signal.SIGKILL or not any(scratch.iterdir())


@pytest.mark.parametrize(
    ("script", "reply"),
    [
        (scripts.tcp_client, b"error: too many connections\n"),
        (scripts.http_client, b"HTTP/1.1 503 Busy\r\nContent-Length: 2\r\n\r\nx\n"),
        (scripts.smtp_client, b"421 Too many connections\r\n"),
    ],
)
def test_a_refusal_is_never_counted_as_throughput(script, reply):
    finished = []
    with socket.create_server(("127.0.0.1", 0)) as listening, closing(Wire()) as wire:
        wire.dial(listening.getsockname()[1], lambda: script(b"x\n", lambda *_: finished.append(1)))
        with listening.accept()[0] as peer, pytest.raises(BenchError, match="wrong answer"):
            peer.sendall(reply)
            peer.shutdown(socket.SHUT_WR)
            for _ in range(9):
                wire.turn(1)
    assert not finished


def test_children_are_varied_as_processes_are():
    arguments = ["--input", "in.txt", "--processes", "4", "--children", "1,2"]
    done = bench("flows:in_children", *arguments, "--json", "out.json")
    assert "deal secondary, 2 children" in done.stdout
    assert [curve["children"] for curve in json.loads(Path("out.json").read_text())["curves"]] == [
        1,
        2,
    ]
    assert len(list(Path().glob("child-*"))) == 1 + 2
    refused = bench("flows:noting", *arguments)
    assert "--children is for a flow with" in refused.stderr
