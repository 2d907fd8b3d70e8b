"""Options that are tested in depth elsewhere, here through each server's command."""

import signal
import smtplib
import socket

import pytest
from support.processes import is_running, served, wait_until

APP = """
import sys

async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        print('{"event": "lifespan"}', file=sys.stderr)
        raise TypeError("only HTTP")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
"""


def status_of(port, target="/", headers=""):
    with socket.create_connection(("127.0.0.1", port), 20) as sock, sock.makefile("rb") as reply:
        sock.sendall(f"GET {target} HTTP/1.1\r\nHost: a\r\n{headers}\r\n".encode())
        return int(reply.readline().split()[1])


@pytest.mark.usefixtures("each_command_backend")
def test_mail_workers_are_recycled_and_replaced_and_no_message_is_refused(tmp_path):
    sent = []

    def send():
        with smtplib.SMTP("127.0.0.1", server.port, "me.test", 20) as client:
            client.sendmail("a@a.test", "b@b.test", f"Subject: {len(sent)}\r\n\r\n")
        sent.append(True)

    with served("serve", "smtp", "--limit-max-requests=10", cwd=tmp_path) as server:
        wait_until(lambda: send() or len(server.logged("worker started")) > 1)
        old = [event["pid"] for event in server.logged("worker started")]
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: send() or not any(map(is_running, old)))
        server.wait_for("workers replaced")
        assert server.stop() == 0
    assert server.logged("worker recycled") and not server.logged("worker died")
    assert len(list(tmp_path.glob("mail/new/*"))) == len(sent)


@pytest.mark.parametrize(("mode", "loop"), [("auto", "trio"), ("off", "asyncio"), ("on", "trio")])
def test_lifespan_decides_about_an_app_that_has_none(tmp_path, mode, loop):
    (tmp_path / "shop.py").write_text(APP)
    options = "--app=shop:app", "--lifespan", mode, "--backend", loop
    with served("serve", "http", *options, cwd=tmp_path, ready=mode != "on") as server:
        if mode == "on":
            assert server.wait() == 1
        else:
            assert status_of(server.port) == 200
    assert len(server.logged("lifespan")) == (mode != "off")


@pytest.mark.usefixtures("each_command_backend")
def test_the_limits_on_a_head(tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    options = "--max-target=50", "--max-headers=3", "--max-header-size=200", "--timeout-header=0.5"
    with served("serve", "http", "--app=shop:app", *options, cwd=tmp_path) as server:
        assert status_of(server.port, "/" + "a" * 49, "A: b\r\n" * 2) == 200
        assert status_of(server.port, "/" + "a" * 50) == 414
        assert status_of(server.port, headers="A: b\r\n" * 3) == 431
        assert status_of(server.port, headers=f"A: {'b' * 200}\r\n") == 431
        assert status_of(server.port, headers="A: no end") == 408
