"""Where events go: in a program that embeds pipeflow, and under its commands."""

import io
import json
import logging
import re
import subprocess
import sys

import httpx
import pytest
import structlog
from structlog.testing import capture_logs
from support.processes import served, wait_until

from pipeflow.cli.logs import command_log
from pipeflow.extend import Logger

log = Logger("pipeflow.example")

APP = """
import logging, logging.config, structlog
assert not structlog.is_configured() and not logging.root.handlers
SETUP

async def app(scope, receive, send):
    if scope["type"] == "http":
        logging.getLogger("shop").warning("sold out")
        structlog.get_logger().warning("from the app")
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})
"""


def test_a_handler_gets_the_event_its_fields_and_its_traceback(caplog):
    log.error("100% lost", peer="a\nb", counts={"x": 1}, exc_info=KeyError("boom"))
    (record,) = caplog.records
    assert record.getMessage() == r"100% lost peer='a\nb' counts={'x': 1}"
    assert (record.event, record.fields) == ("100% lost", {"peer": "a\nb", "counts": {"x": 1}})
    assert (record.name, record.pathname) == ("pipeflow.example", __file__)
    assert "KeyError: 'boom'" in caplog.text


def test_structlog_gets_events_only_while_it_is_set_up(caplog, capsys):
    with capture_logs() as events:
        log.warning("first", n=1)
    log.warning("second")
    structlog.configure(processors=[structlog.processors.JSONRenderer()])
    try:
        log.warning("third")
    finally:
        structlog.reset_defaults()
    assert events == [{"event": "first", "n": 1, "log_level": "warning"}]
    assert caplog.messages == ["second"]
    assert capsys.readouterr().out == '{"event": "third"}\n'


@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ("", "note n=1\ntrouble\n"),
        ("logging.disable()", ""),
        ("logging.getLogger('pipeflow').setLevel('WARNING')", "trouble\n"),
        ("logging.basicConfig()", "WARNING:pipeflow.x:trouble\n"),
    ],
)
def test_a_programs_own_settings_decide_what_is_shown(setup, shown):
    script = f"""
import logging; {setup or "pass"}
from pipeflow.log import Logger
log = Logger("pipeflow.x")
log.debug("detail"), log.info("note", n=1), log.warning("trouble")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("", shown)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_line_of_text_quotes_its_values_and_is_followed_by_its_stack(monkeypatch, terminal):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    shown.isatty = lambda: terminal
    with command_log(None, "text", worker=2):
        log.warning("stuck", target="/\n\x1b[2J", stack="one\ntwo")
        log.error("failed", exc_info=KeyError("boom"))
    assert ("\x1b" in shown.getvalue()) == terminal
    assert re.fullmatch(
        r"\S+Z \[warning +\] stuck +target='/\\n\\x1b\[2J' worker=2\n  one\n  two\n"
        r"\S+Z \[error +\] failed +worker=2\n  KeyError: 'boom'\n",
        re.sub(r"\x1b\[\d+m", "", shown.getvalue()),
    )


@pytest.mark.parametrize("terminal", [False, True])
def test_no_text_that_is_logged_can_pass_for_another_event(monkeypatch, terminal):
    class Lines:
        def __repr__(self):
            return "a\nforged"

    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    shown.isatty = lambda: terminal
    with command_log(None, "text"):
        logging.getLogger("pipeflow.library").warning("Not Found: %s", "/a\nforged\r\x1b[2J\u2028")
        log.warning("odd", value=Lines())
        log.error("failed", exc_info=ValueError("/a\nforged\rforged"))
    lines = shown.getvalue().splitlines()
    assert len([line for line in lines if not line.startswith("  ")]) == 3
    assert r"Not Found: /a\nforged\r\x1b[2J\u2028" in lines[0]


def serve_one_request(folder, setup, *options):
    (folder / "shop.py").write_text(APP.replace("SETUP", setup))
    with served("serve", "http", "--app", "shop:app", "--access-log", *options, cwd=folder) as s:
        assert httpx.get(f"http://127.0.0.1:{s.port}/", trust_env=False).status_code == 200
        assert s.stop() == 0
    return s


def test_the_command_and_the_app_each_keep_their_own_log(tmp_path):
    setup = """
structlog.configure(
    processors=[structlog.processors.KeyValueRenderer()],
    wrapper_class=structlog.make_filtering_bound_logger("warning"),
    logger_factory=structlog.WriteLoggerFactory(open("app.log", "a")),
)
logging.getLogger("pipeflow.http")
logging.config.dictConfig({"version": 1})
logging.basicConfig(filename="app.log", format="%(message)s")
logging.getLogger("pipeflow.http").addHandler(logging.FileHandler("http.log"))
"""
    server = serve_one_request(tmp_path, setup)
    assert [event["status"] for event in server.logged("request")] == [200]
    assert (tmp_path / "app.log").read_text() == "sold out\nevent='from the app'\n"
    assert "status=200" in (tmp_path / "http.log").read_text()


def test_other_warnings_and_bound_variables_appear_in_the_commands_log(tmp_path):
    server = serve_one_request(tmp_path, "structlog.contextvars.bind_contextvars(site='north')")
    (event,) = server.logged("sold out")
    assert (event["logger"], event["level"], event["site"]) == ("shop", "warning", "north")


CONFIG = {
    "version": 1,
    "formatters": {"f": {"format": "é %(message)s"}},
    "handlers": {"h": {"class": "logging.StreamHandler", "formatter": "f"}},
    "root": {"handlers": ["h"], "level": "INFO"},
}
YAML = """
version: 1
formatters: {f: {format: é %(message)s}}
handlers: {h: {class: logging.StreamHandler, formatter: f}}
root: {handlers: [h], level: INFO}
"""
INI = """
[loggers]
keys=root
[handlers]
keys=h
[formatters]
keys=f
[logger_root]
level=INFO
handlers=h
[handler_h]
class=StreamHandler
formatter=f
[formatter_f]
format=é %(message)s
"""


@pytest.mark.parametrize(
    ("name", "text"), [("a.json", json.dumps(CONFIG)), ("a.yaml", YAML), ("a.ini", INI)]
)
def test_a_configuration_file_takes_the_place_of_the_commands_format(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    with served("serve", "tcp", "--log-config", tmp_path / name, ready=False) as server:
        wait_until(lambda: server.lines)
        assert server.lines[0].startswith("é listening address='127.0.0.1:")


def test_a_bad_configuration_file_is_named_with_its_fault(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(CONFIG).replace("Stream", "Steam"))
    with served("serve", "tcp", "--log-config", tmp_path / "a.json", ready=False) as server:
        assert server.wait() == 2
    assert "a.json" in server.lines[-1] and "SteamHandler" in server.lines[-1]
