"""The stages from the command line, their operands, and life without hiredis."""

import os
import signal
import subprocess
import sys

import pytest
from support.processes import served, wait_until

import pipeflow as pf

WITHOUT_HIREDIS = (
    "import sys; sys.modules['hiredis'] = None; from pipeflow.cli.main import main; main()"
)


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=50, **options)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_lines_go_from_one_command_to_another(server, loop):
    run = "-m", "pipeflow", "run", "--backend", loop
    sent = python(*run, f"console | redisappend {server.url} jobs", input="fig\né\n")
    got = python(*run, f"redisread {server.url} jobs g once=yes | console")
    assert (sent.returncode, got.returncode, sent.stderr + got.stderr) == (0, 0, "")
    assert got.stdout == "fig\né\n"
    assert server.is_done()


def test_sigterm_leaves_nothing_finished_unacknowledged(server, tmp_path):
    server.add("a", "b")
    out = tmp_path / "out"
    with served("run", f"redisread {server.url} jobs g | >> {out}", ready=False) as command:
        wait_until(server.is_done)
        command.stop()
    assert (out.read_text(), server.consumers()) == ("a\nb\n", [])
    assert [event["level"] for event in command.events] == ["info"] * len(command.lines)


def test_workers_share_a_stream_through_a_deploy_and_do_each_entry_once(server, tmp_path):
    out, entries = tmp_path / "out", []
    with served("run", f"redisread {server.url} jobs g | >> {out}", "--workers", 2) as command:
        command.process.send_signal(signal.SIGHUP)
        while not command.logged("workers replaced"):
            entries.append(str(len(entries)))
            server.add(entries[-1])
            wait_until(server.is_done)
        assert command.stop() == 0
    assert (sorted(out.read_text().split()), server.consumers()) == (sorted(entries), [])


def test_workers_do_not_share_a_fixed_name(server, tmp_path):
    spec = f"redisread {server.url} jobs g mine | >> {tmp_path / 'out'}"
    with served("run", spec, "--workers", 2) as command:
        names = {f"mine-{event['pid']}" for event in command.logged("worker started")}

        def have_both_read():
            server.add("a")
            return len(server.consumers()) == 2

        wait_until(have_both_read)
        assert set(server.consumers()) == names


def test_sigterm_finishes_the_entry_in_hand(server, tmp_path):
    begun, go = tmp_path / "begun", tmp_path / "go"
    os.mkfifo(go)
    server.add(f"sh -c 'touch {begun}; cat {go}'")
    spec = f"redisread {server.url} jobs g | command | console"
    command = [sys.executable, "-m", "pipeflow", "run", spec]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        wait_until(begun.exists)
        process.terminate()
        go.write_text("finished\n")
        assert (process.communicate(timeout=20)[0], process.returncode) == ("finished\n", 0)
    assert server.is_done()


async def test_a_reader_that_ends_may_feed_a_stage_that_keeps_every_record(server):
    server.add(*"abcdefg")
    reader = f"redisread {server.url} jobs g window=2"
    with pytest.raises(pf.SpecError, match="has no end"):
        pf.pipe(f"{reader} | count lines")
    assert await pf.pipe(f"{reader} once=yes | count lines").collect() == ["7"]
    assert server.is_done()


@pytest.mark.parametrize(
    ("operands", "words"),
    [
        ("codec=pickle", "text, bytes, json"),
        ("attempts=0", "start at 1"),
        ("batch=10001", "up to 10,000"),
        ("claim_after=nan", "claim_after from"),
        ("timeout=0", "timeout"),
        ("start=yesterday", "start is"),
        ("dead=jobs", "another stream"),
        ("field=''", "field must be"),
        ("tls=yes", "only from Python"),
    ],
)
def test_a_bad_operand_is_refused_before_anything_runs(operands, words):
    with pytest.raises(pf.SpecError, match=words):
        pf.pipe(f"redisread redis://127.0.0.1:1 jobs g {operands} | console")


def test_hiredis_is_imported_only_by_a_use_of_the_stages():
    script = """
import sys, pipeflow as pf, pipeflow.extend
list(pf.extend.Registry())
assert "hiredis" not in sys.modules
pf.stages.redisappend("redis://127.0.0.1:1", "jobs")
assert "hiredis" in sys.modules
"""
    assert python("-c", script).stderr == ""


@pytest.mark.parametrize(
    ("module", "stage"),
    [("pika", "amqpwrite amqp://127.0.0.1:1"), ("confluent_kafka", "kafkawrite 127.0.0.1:1")],
)
def test_the_other_brokers_extras_are_named_in_one_line_too(module, stage):
    done = python("-c", WITHOUT_HIREDIS.replace("hiredis", module), "run", f"literal a| {stage} q")
    [line] = done.stderr.splitlines()
    assert "pip install" in line


def test_without_hiredis_one_line_says_how_to_install_it():
    done = python("-c", WITHOUT_HIREDIS, "run", "literal a | redisappend redis://127.0.0.1:1 jobs")
    [line] = done.stderr.splitlines()
    assert done.returncode != 0
    assert "pip install '.[redis]'" in line
    assert "REDISREAD" in python("-c", WITHOUT_HIREDIS, "help", "redisread").stdout
