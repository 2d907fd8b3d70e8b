"""--listen, and the sockets that a service manager passes in, through the commands."""

import signal
import smtplib
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support.processes import served
from support.sockets import ask, authority, certificate, client_tls

from pipeflow.cli.main import main

# As systemd does: the sockets are moved to 3 and up, and the variable names the new process.
ACTIVATE = """
import fcntl, os, sys
fds = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 100) for fd in sys.argv[1].split(",")]
for place, fd in enumerate(fds, 3):
    os.dup2(fd, place)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(fds)))
os.execv(sys.executable, [sys.executable, "-m", "pipeflow", *sys.argv[2:]])
"""


@pytest.fixture
def pem(tmp_path):
    certificate().private_key_and_cert_chain_pem.write_to_path(tmp_path / "site.pem")
    return tmp_path / "site.pem"


def ports(server, count):
    server.wait_for("listening", count=count)
    return [event["port"] for event in server.logged("listening")]


@pytest.mark.parametrize("options", [["--backend=trio"], ["--workers=2"]])
def test_every_endpoint_is_served_before_and_after_sighup(pem, options):
    path = pem.with_name("s")
    listen = [f"--listen={each}" for each in ("127.0.0.1:0,tls", "127.0.0.1:0,proxy")]
    listen += [f"--listen=unix:{path}", "--uds-mode=660"]
    with served("serve", "tcp", *listen, "--ssl-certfile", pem, *options) as server:
        secure, proxied, _ = ports(server, 3)
        for is_first in True, False:
            for _ in range(8):
                assert ask(secure, b"a\n", client_tls()) == b"a\n"
                assert ask(proxied, b"PROXY UNKNOWN\r\nb\n") == b"b\n"
                assert ask(path, b"c\n") == b"c\n"
            if is_first:
                server.process.send_signal(signal.SIGHUP)
                server.wait_for("workers replaced", "certificate reloaded")
        assert path.stat().st_mode & 0o777 == 0o660
        assert server.stop() == 0
    assert not path.exists()


def test_one_mail_server_has_starttls_on_one_port_and_implicit_tls_on_another(pem):
    listen = "--listen=127.0.0.1:0", "--listen=127.0.0.1:0,tls"
    with served("serve", "smtp", *listen, "--ssl-certfile", pem, cwd=pem.parent) as server:
        plain, secure = ports(server, 2)
        with smtplib.SMTP("127.0.0.1", plain, "client", 20) as client:
            client.starttls(context=client_tls())
            client.sendmail("a@a.test", "b@b.test", "Subject: 1\r\n\r\n")
        with smtplib.SMTP_SSL("127.0.0.1", secure, "client", context=client_tls()) as client:
            client.sendmail("a@a.test", "b@b.test", "Subject: 2\r\n\r\n")
    assert len(list(pem.parent.glob("mail/new/*"))) == 2


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("options", [[], ["--workers=1"]])
def test_the_sockets_of_listen_fds_are_served(pem, options, named):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        first, second = a.getsockname()[1], b.getsockname()[1]
        if named:
            options = [*options, f"--listen=127.0.0.1:{first}", "--listen=fd:secure,tls"]
            options += ["--ssl-certfile", pem]
        with served(
            *("serve", "tcp", *options),
            program=("-c", ACTIVATE, f"{a.fileno()},{b.fileno()}"),
            pass_fds=[a.fileno(), b.fileno()],
            env={"LISTEN_FDNAMES": "plain:secure"},
        ) as server:
            assert ports(server, 2) == [first, second]
            assert ask(first, b"a\n") == b"a\n"
            assert ask(second, b"b\n", client_tls() if named else None) == b"b\n"


def test_systemds_own_activator_starts_a_server(program, tmp_path):
    path = tmp_path / "s"
    command = [program("systemd-socket-activate"), "-l", path, sys.executable, "-m", "pipeflow"]
    with subprocess.Popen([*command, "serve", "tcp"], stderr=subprocess.PIPE) as activator:
        try:
            assert b"Listening" in activator.stderr.readline()
            assert ask(path, b"a\n") == b"a\n"
        finally:
            activator.terminate()
        assert activator.wait(20) == 0


def test_curl_speaks_the_proxy_protocol_and_follows_a_redirection(program, pem):
    authority().cert_pem.write_to_path(ca := pem.with_name("ca.pem"))
    pem.with_name("a.txt").write_text("secure")
    listen = [f"--listen=127.0.0.1:0,{words}" for words in ("redirect", "tls", "tls,proxy")]
    with served("serve", "http", pem.parent, *listen, "--ssl-certfile", pem) as server:
        plain, _, proxied = ports(server, 3)
        curl = program("curl"), "-sS", "--noproxy", "*", "--cacert", ca
        for way in (
            ["-L", f"http://localhost:{plain}/a.txt"],
            ["--haproxy-protocol", f"https://localhost:{proxied}/a.txt"],
        ):
            assert subprocess.check_output([*curl, *way], timeout=30) == b"secure"


def test_sockets_that_were_meant_for_another_process_are_left_alone():
    with served("serve", "tcp", env={"LISTEN_PID": "1", "LISTEN_FDS": "1"}) as server:
        assert ask(server.port, b"a\n") == b"a\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tcp --port 7001 --port 7002", '--port takes one value, but has "7001" and "7002"'),
        ("tcp --host 127.0.0.1 --host ::1", "repeat --listen"),
        ("tcp --port 7001 --listen 127.0.0.1:0", "give --listen or --port"),
        ("tcp --port 7001 --uds s", "give --uds or --port"),
        ("tcp --fd 9 --uds s", "give --uds or --fd"),
        ("tcp --pipeline reverse --pipeline xlate", "--pipeline takes one value"),
        ("http --app a:app --app b:app", "--app takes one value"),
        ("smtp --relay a:25 --relay b:25", "--relay takes one value"),
        ("tcp --listen 7001", "HOST:PORT"),
        ("tcp --listen fd:web", "no socket was passed in"),
        ("http --listen 127.0.0.1:0 --listen 192.0.2.1:0", "name the directory to publish"),
    ],
)
def test_no_address_or_app_is_dropped_in_silence(arguments, message):
    result = CliRunner().invoke(main, ["serve", *arguments.split()])
    assert result.exit_code and message in result.stderr, result.stderr


def test_a_server_that_knows_only_host_and_port_refuses_more(tmp_path):
    program = """
import click
from pipeflow.cli.serving import run_server, server_options
from pipeflow.servers import tcp

@click.command()
@server_options(port=0)
def command(settings):
    run_server(settings, tcp.serve(host=settings.host, port=settings.port))

command()
"""
    with served("--listen=127.0.0.1:0", "--log-format=json", program=("-c", program)) as server:
        assert ask(server.port, b"a\n") == b"a\n"
    with served("--listen=127.0.0.1:0,proxy", program=("-c", program), ready=False) as server:
        assert server.wait() == 2
    assert "settings.listen" in server.lines[-1]
