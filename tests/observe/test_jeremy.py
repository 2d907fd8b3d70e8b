"""Dumps of running flows: by a call, by a stage and by a signal."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from support.processes import served, wait_until
from support.sockets import until

import pipeflow as pf

MODES = pytest.mark.parametrize("plain", [False, True, pf.observe.watch()])


async def hang(record):
    await anyio.sleep_forever()  # the line of hang


@pf.stage
async def relay(io):
    async for record in io:
        await io.output(record)  # the line of relay


async def dump_of(flow, wanted, count=1, **options):
    async with flow.start(**options) as run:
        await until(lambda: pf.jeremy(run).count(wanted) >= count)
        dumps = pf.jeremy(run), pf.jeremy(run, records=True)
        run.cancel()
    return dumps


def after(dump, stage):
    """A stage's own line, and the next."""
    lines = [*dump.splitlines(), ""]
    at = next(n for n, line in enumerate(lines) if line.strip().startswith(f'"{stage}"'))
    return lines[at], lines[at + 1]


@MODES
async def test_it_shows_each_stages_state_record_and_line(plain):
    flow = pf.source(["fig"]) | relay() | "xlate" | pf.map(hang) | "reverse"

    dump, _ = await dump_of(flow, "in hang", plain=plain)

    state, line = after(dump, "relay")
    assert state.endswith("is waiting to output on stream 0, holding 'fig'")
    assert __file__ in line
    assert line.endswith("in relay: await io.output(record)  # the line of relay")
    assert after(dump, "xlate")[0].endswith("holding 'FIG'")
    state, line = after(dump, "map(hang)")
    assert state.endswith("is waiting for something outside the pipeline")
    assert line.endswith("# the line of hang")
    assert dump.count("# the line of") == 2


@MODES
async def test_it_finds_the_line_within_an_async_generator(plain):
    async def feed():
        yield 1
        await hang(None)

    dump, _ = await dump_of(pf.source(feed()) | pf.map(str), "in hang", plain=plain)

    assert after(dump, "source")[1].endswith("in feed: await hang(None)")


@MODES
async def test_a_stage_that_is_running_shows_the_line_that_it_runs(plain):
    def look(record):
        return pf.jeremy()

    [dump] = await (pf.source([1]) | pf.map(look)).collect(plain=plain)

    state, line = after(dump, "map(look)")
    assert state.endswith("is running")
    assert line.endswith("in look: return pf.jeremy()")


@pytest.mark.parametrize("process", [pf.map(hang), pf.map(str) | pf.map(hang)])
async def test_a_large_pool_takes_few_lines_and_shows_where_its_processes_are(process):
    flow = pf.source(range(1000)) | pf.pool(process, 200)

    async with flow.start() as run:
        await until(lambda: "(200 in" in (dump := pf.jeremy(run)) and "in hang" in dump)
        dump = pf.jeremy(run)
        run.cancel()

    assert "more like that one" in dump
    assert len(dump.splitlines()) < 60


async def test_a_run_that_hides_records_shows_neither_them_nor_source_text():
    flow = pf.source(["hunter2"]) | relay() | pf.map(hang)

    hidden, shown = await dump_of(flow, "in hang", show_records=False)

    assert "hunter2" not in hidden
    assert "# the line of" not in hidden
    assert "hunter2" in shown


async def test_a_record_cannot_forge_lines_or_terminal_codes():
    class Sly:
        def __repr__(self):
            return "\x1b[2J\nforged" + "x" * 10_000

    dump, _ = await dump_of(pf.source([Sly()]) | relay() | pf.map(hang), "in hang")

    assert all(line.isprintable() and not line.startswith("forged") for line in dump.split("\n"))
    assert len(dump) < 2000


async def test_without_an_argument_it_dumps_every_flow_until_each_has_ended():
    async with pf.pipe("literal first").open() as one, pf.pipe("literal second").open():
        both, single = pf.jeremy(), pf.jeremy(one)

    assert "literal first" in both
    assert "literal second" in both
    assert "literal second" not in single
    assert "literal first" not in pf.jeremy()


async def test_a_service_can_be_dumped():
    async with pf.map(hang).service() as service:
        await until(lambda: '"map(hang)" is waiting for input' in pf.jeremy(service))


async def test_the_stage_dumps_for_each_record_while_it_is_held():
    lines = await pf.pipe(
        "literal a b| split | jeremy | locate /split/ | locate /holding/"
    ).collect()

    assert [line[-11:] for line in lines] == ["holding 'a'", "holding 'b'"]


async def test_the_stage_dumps_once_where_it_is_first():
    lines = await pf.pipe("jeremy").collect()

    assert sum(line.startswith("flow ") for line in lines) == 1


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_sigusr1_shows_a_stage_that_blocks_the_loop_and_the_run_goes_on(tmp_path, loop):
    (tmp_path / "app.py").write_text(
        "import sys, pipeflow as pf\n"
        "def ask(record):\n"
        "    print('asking', flush=True); return sys.stdin.readline().strip()\n"
        "flow = pf.source([1]) | pf.map(ask) | 'console'\n"
    )
    command = [sys.executable, "-m", "pipeflow", "run", "app:flow", "--backend", loop]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as child:
        assert child.stdout.readline() == "asking\n"
        # Python cannot see a signal that comes just before it enters a system call.
        wait_until(lambda: Path(f"/proc/{child.pid}/stat").read_text().split()[2] == "S")
        child.send_signal(signal.SIGUSR1)
        dump = [child.stderr.readline() for _ in range(5)]
        output, _ = child.communicate("answer\n")

    assert "app.py:3 in ask" in "".join(dump)
    assert (output, child.returncode) == ("answer\n", 0)


@pytest.mark.parametrize("options", [[], ["--workers", "1"]])
def test_a_servers_dump_is_one_log_event_without_what_clients_sent(tmp_path, options):
    (tmp_path / "app.py").write_text(
        "import sys, anyio, pipeflow as pf\n"
        "async def hang(line):\n"
        """    print('{"event": "hanging"}', file=sys.stderr); await anyio.sleep_forever()\n"""
        "flow = pf.map(str) | 'copy' | pf.map(hang)\n"
    )
    arguments = ["serve", "tcp", "--pipeline", "app:flow", "--grace", "0", *options]
    with (
        served(*arguments, cwd=tmp_path) as server,
        socket.create_connection(("127.0.0.1", server.port)) as client,
    ):
        client.sendall(b"hunter2\nhunter2\n")
        server.wait_for("hanging")
        server.process.send_signal(signal.SIGUSR1)
        event = server.wait_for("dump")

    assert "app.py:3 in hang" in event["dump"]
    assert "hunter2" not in json.dumps(event)
