"""Programs for the mail benchmarks: `python -m benchmarks.smtp_peers ROLE ARGUMENTS`."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import uvloop

SENDER, RECIPIENT = "a@example.org", "b@example.org"
CONNECTIONS = 20


def postfix(name):
    path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if path is None:
        raise RuntimeError(f"{name} is not installed: see .ci/run")
    return path


def smtp_sink(port, *options):
    user = ["-u", "nobody"] if os.geteuid() == 0 else []
    return [postfix("smtp-sink"), *user, *options, f"127.0.0.1:{port}", 1024]


_POSTFIX_SETTINGS = """
compatibility_level = 3.6
queue_directory = {folder}/queue
data_directory = {folder}/data
maillog_file_prefixes = {folder}
maillog_file = {folder}/log
myhostname = relay.example.net
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
mynetworks = 127.0.0.0/8
mydestination =
alias_maps =
alias_database =
relayhost = [127.0.0.1]:{hop}
smtp_dns_support_level = disabled
smtpd_peername_lookup = no
# For speed: never slow the clients down, and keep the connections to the next hop.
in_flow_delay = 0
initial_destination_concurrency = {connections}
default_destination_concurrency_limit = {connections}
smtp_connection_cache_destinations = static:all
max_use = 100000
"""
_POSTFIX_SERVICES = """
127.0.0.1:{port} inet n - n - - smtpd
cleanup unix n - n - 0 cleanup
qmgr unix n - n 300 1 qmgr
rewrite unix - - n - - trivial-rewrite
bounce unix - - n - 0 bounce
defer unix - - n - 0 bounce
trace unix - - n - 0 bounce
flush unix n - n 1000? 0 flush
proxymap unix - - n - - proxymap
smtp unix - - n - - smtp
error unix - - n - - error
retry unix - - n - - error
anvil unix - - n - 1 anvil
scache unix - - n - 1 scache
postlog unix-dgram n - n - 1 postlogd
"""


def postfix_relay(folder, port, hop, milter=None):
    """Set up a Postfix wholly within `folder`, and give the command that runs it. It needs root."""
    values = {"folder": folder, "port": port, "hop": hop, "connections": CONNECTIONS}
    (folder / "queue").mkdir(parents=True)
    (config := folder / "config").mkdir()
    settings = _POSTFIX_SETTINGS + (f"smtpd_milters = unix:{milter}\n" if milter else "")
    for name, text in {"main.cf": settings, "master.cf": _POSTFIX_SERVICES}.items():
        (config / name).write_text(text.format(**values))
        os.utime(config / name, (0, 0))  # Postfix waits for a file that has just been changed.
    subprocess.run([postfix("postfix"), "-c", config, "check"], check=True)
    query = [postfix("postconf"), "-c", config, "-h", "daemon_directory"]
    return [f"{subprocess.check_output(query, text=True).strip()}/master", "-c", config, "-d"]


_OPENDKIM_SETTINGS = """
Mode s
Domain example.org
Selector mail
KeyFile {key}
SignatureAlgorithm {algorithm}
Canonicalization relaxed/relaxed
Socket local:{socket}
UMask 000
Background no
Syslog no
RequireSafeKeys no
"""


@contextmanager
def opendkim(key, algorithm):
    """Run an OpenDKIM that only signs, beside its key. Yields the path of its socket."""
    socket, config = key.with_suffix(".socket"), key.with_suffix(".conf")
    config.write_text(_OPENDKIM_SETTINGS.format(key=key, algorithm=algorithm, socket=socket))
    with subprocess.Popen([postfix("opendkim"), "-f", "-x", config]) as process:
        try:
            while not socket.exists():
                if process.poll() is not None:
                    raise RuntimeError("opendkim did not start")
                time.sleep(0.02)
            yield socket
        finally:
            process.kill()  # It takes five seconds over a SIGTERM.


def command(role, *arguments):
    return [sys.executable, "-m", "benchmarks.smtp_peers", role, *arguments]


def smtp_source(port, count, size, *, keep=True):
    options = ["-s", CONNECTIONS, "-m", count, "-l", size, "-M", "bench", *["-d"] * keep]
    return [postfix("smtp-source"), *options, "-f", SENDER, "-t", RECIPIENT, f"127.0.0.1:{port}"]


def body(size):
    return b"Subject: load\r\n\r\n" + (b"X" * 78 + b"\r\n") * (size // 80)


def fill(path, count, size):
    from pipeflow.servers import smtp

    text = body(size)
    with smtp.Spool(path) as spool:
        for start in range(0, count, 1000):
            batch = range(min(1000, count - start))
            spool.add(*(smtp.Message(SENDER, RECIPIENT, text) for _ in batch))


async def aiosmtpd(port):
    from aiosmtpd.smtp import SMTP

    class Discard:
        async def handle_DATA(self, server, session, envelope):
            return "250 OK"

    loop, handler = asyncio.get_running_loop(), Discard()
    server = await loop.create_server(
        lambda: SMTP(handler, hostname="bench", loop=loop), "127.0.0.1", int(port), backlog=1024
    )
    await server.serve_forever()


async def aiosmtplib(port, count, size):
    from aiosmtplib import SMTP

    text, jobs = body(int(size)), iter(range(int(count)))

    async def send():
        options = {"local_hostname": "bench", "start_tls": False}
        async with SMTP(hostname="127.0.0.1", port=int(port), **options) as client:
            for _ in jobs:
                await client.sendmail(SENDER, [RECIPIENT], text)

    began = time.perf_counter()
    await asyncio.gather(*(send() for _ in range(CONNECTIONS)))
    print(int(count) / (time.perf_counter() - began))


async def relay(port, count, spool):
    """From opening the spool until `count` deliveries have been recorded in it."""
    import anyio

    from pipeflow import pool  # noqa: F401 - it loads lazily, and neither side's imports are timed
    from pipeflow.servers import smtp

    await anyio.sleep(0)
    began = time.perf_counter()
    async with smtp.relay(spool, f"127.0.0.1:{port}", processes=CONNECTIONS) as running:
        with anyio.fail_after(60):
            while running.tally.delivered < int(count):
                await anyio.sleep(0.005)
        print(running.tally.delivered / (time.perf_counter() - began))


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    if role == "relay-trio":
        import trio

        trio.run(relay, *arguments)
    else:
        uvloop.run(
            {"aiosmtpd": aiosmtpd, "aiosmtplib": aiosmtplib, "relay": relay}[role](*arguments)
        )
