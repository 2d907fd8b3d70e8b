"""`pipeflow demo`: in words, in a real terminal, and in a real browser."""

import html
import json
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE

import pytest
from support.commands import in_process
from support.processes import wait_until

DEMO = [sys.executable, "-m", "pipeflow", "demo"]
STALLING = (
    "(end ?) literal abc def| c: chop blank | xlate | i: spec 1-* 1 select 1 1-* n | hole ? c: | i:"
)

# Appended to the page. It uses the controls as a reader would, and notes what can be seen.
READER = """<script>
const control = id => document.getElementById(id), seen = {};
const note = name => seen[name] = {
  place: control("place").textContent,
  caption: control("caption").textContent.trim(),
  report: control("report").textContent,
  button: control("play").textContent,
  boxes: [...document.querySelectorAll(".box")].map(
    box => [...box.querySelectorAll(".name, .line")].map(text => text.textContent)),
  records: document.querySelectorAll(".arrow.record").length,
  fetched: performance.getEntriesByType("resource").length,
  injected: Boolean(window.injected || document.querySelector("img")),
};
note("start");
control("step").click(); control("step").click(); control("back").click(); note("stepped");
control("scrubber").value = 3; control("scrubber").dispatchEvent(new Event("input"));
note("scrubbed");
document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowLeft", bubbles: true}));
note("keyed");
control("play").click(); note("playing");
setTimeout(() => { note("played"); document.body.textContent = JSON.stringify(seen); }, 30000);
</script>"""


def demo(*arguments, check=False, **options):
    result = in_process("demo", *arguments, **options)
    assert not (check and result.returncode), result.stderr
    return result


def read_in_browser(chromium, page):
    page.write_text(page.read_text() + READER)
    command = [
        chromium,
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent / 'profile'}",
        "--virtual-time-budget=60000",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


@contextmanager
def terminal(tmux, folder, command, height=24):
    def ask(*arguments):
        words = [tmux, "-u", "-f", "/dev/null", "-S", "socket", *arguments]
        return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True).stdout

    def type_until(wanted, *keys):
        if keys:
            ask("send-keys", *keys)
        return wait_until(lambda: wanted in (screen := ask("capture-pane", "-p")) and screen)

    script = f"{command}; echo status $?; stty -a; echo over; sleep 60"
    ask("new-session", "-d", "-x", "100", "-y", str(height), "sh", "-c", script)
    try:
        yield type_until
    finally:
        ask("kill-server")


def test_without_a_terminal_it_tells_each_step():
    assert demo("literal a| xlate | hole").stdout.splitlines() == [
        "   0  Every stage is ready to start.",
        """   1  "literal a" writes 'a'.""",
        """   2  "xlate" peeks at 'a' and writes 'A'.""",
        """   3  "hole" peeks at 'A', consumes it and waits to read.""",
        """   4  "xlate" consumes 'a' and waits to read.""",
        '   5  "literal a" ends.',
        '   6  "xlate" meets end of file and ends.',
        '   7  "hole" meets end of file and ends.',
        "   8  Every stage has ended.",
    ]


def test_without_a_pipeline_it_shows_an_example():
    assert "'to tell Sid(!)'" in demo().stdout


def test_a_stall_ends_with_its_cure():
    assert "Cure: insert `copy` after output 0 of `chop`." in demo(STALLING).stdout


def test_an_endless_flow_is_cut_short_and_replaces_no_file(tmp_path):
    result = demo("literal a| duplicate * | > made", "--steps", "20", cwd=tmp_path)

    assert result.stdout.splitlines()[-1].endswith("stopped here, after 20 steps.")
    assert list(tmp_path.iterdir()) == []


def test_a_python_flow_shows_its_pool_at_work_and_its_failure(tmp_path):
    (tmp_path / "app.py").write_text(
        "import pipeflow as pf\n"
        "flow = pf.source('1x') | pf.pool(pf.map(int), 2)\n"
        "huge = pf.source('1') | pf.pool('copy', 500)\n"
    )

    told = demo("app:flow", cwd=tmp_path).stdout

    assert re.search(r""""map\(int\)".* '1'.* writes 1""", told)
    assert 'stage "map(int)" failed: ValueError' in told
    assert "at most 100 stages" in demo("app:huge", cwd=tmp_path).stdout


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_ctrl_c_shows_the_run_so_far(loop):
    command = [*DEMO, "console | console | hole", "--backend", loop]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as child:
        for line in "fig\n", "lime\n":  # The second shows that the first has reached the end.
            child.stdin.write(line)
            assert child.stdout.readline() == line
        child.send_signal(signal.SIGINT)
        told = child.stdout.read()

    assert "\"hole\" peeks at 'fig'" in told
    assert told.endswith("The run was interrupted here.\n")


def test_the_page_leaves_out_secret_operands(tmp_path):
    (tmp_path / "vault.py").write_text(
        "import pipeflow as pf\n"
        "@pf.stage(secret=True)\n"
        "async def login(io, password: str): await io.output('in')\n"
    )

    options = "--import", "vault", "--html", "page"  # In a child, since the stage stays known.
    subprocess.run([*DEMO, "login hunter2 | hole", *options], input=b"", cwd=tmp_path, check=True)

    assert "login | hole" in (tmp_path / "page").read_text()
    assert "hunter2" not in (tmp_path / "page").read_text()


def test_a_page_that_cannot_be_written_is_refused_before_anything_runs(tmp_path):
    result = demo("literal a| > made", "--html", "absent/demo.html", cwd=tmp_path)

    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert 'no folder "absent"' in result.stderr


def test_the_terminal_steps_plays_and_is_left_as_it_was(program, tmp_path):
    command = (
        f"echo abc def | {shlex.join([*DEMO, STALLING.replace('literal abc def', 'console')])}"
    )
    with terminal(program("tmux"), tmp_path, command) as type_until:
        type_until("step 0 of")
        type_until("step 1 of", "Right", "Right", "Left")
        screen = type_until("Cure:", "+", "+", "+", "+", "Space")
        assert re.search(r"xlate .* waits to write 'ABC' → i: spec", screen)
        assert re.search(r"i: spec .* waits on input 1 ← c: chop blank", screen)
        type_until("step 0 of", "Home")
        screen = type_until("over", "q")
    assert "status 0" in screen
    assert " icanon" in screen


def test_a_small_terminal_follows_the_stage_that_runs(program, tmp_path):
    command = shlex.join([*DEMO, "literal a|" + "xlate|" * 20 + "reverse|hole"])
    with terminal(program("tmux"), tmp_path, command, height=12) as type_until:
        assert "reverse" not in type_until("step 0 of")
        assert re.search("▶ .* reverse", type_until("step 22 of", *["Right"] * 22))


def test_the_page_steps_scrubs_and_plays(program, tmp_path):
    demo(STALLING, "--html", tmp_path / "demo.html", check=True)

    seen = read_in_browser(program("chromium"), tmp_path / "demo.html")

    steps = {name: int(view["place"].split()[1]) for name, view in seen.items()}
    assert steps == {"start": 0, "stepped": 1, "scrubbed": 3, "keyed": 2, "playing": 3, "played": 6}
    assert seen["scrubbed"]["boxes"][2] == ["xlate", "waits to write", "'ABC'"]
    assert [view["records"] for view in seen.values()] == [0, 1, 3, 2, 3, 3]
    assert (seen["playing"]["button"], seen["played"]["button"]) == ("Pause", "Play")
    assert "Cure: insert `copy`" in seen["played"]["report"]
    assert seen["played"]["fetched"] == 0


def test_a_record_stays_text_in_the_page(program, tmp_path):
    text = "</script><img src=x onerror=injected=1><!--<script>{{data}}"
    demo(f"literal {text}| xlate lower | hole", "--html", tmp_path / "demo.html", check=True)

    seen = read_in_browser(program("chromium"), tmp_path / "demo.html")

    assert seen["stepped"]["caption"].endswith(f"writes '{text}'.")
    assert not seen["played"]["injected"]


def test_a_stage_that_waits_for_a_lock_is_shown_so(tmp_path):
    (data := tmp_path / "data").touch()
    spec = f"literal a| lock {data} xlate | lock {data} reverse | hole"

    done = subprocess.run([*DEMO, spec], capture_output=True, text=True, check=True)

    assert "waits for a file lock" in done.stdout
