"""Signing, routes and sendmail

Signed mail goes through receiver, spool and relay as in the relay's benchmark, with one key and
relaxed forms. Postfix signs through OpenDKIM on a Unix socket; it needs root, and without that its
rows are left out. Each server's first message is checked for a signature.

sendmail and the script each start a process, and hand 4 KB to a receiver that spools it. The script
only imports smtplib and sends.

Behind a slow domain, the next hop takes five seconds over each of that domain's recipients. The
time runs from when a message for another domain is spooled until the next hop has it.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import anyio
import uvloop

import pipeflow as pf
from pipeflow.servers import smtp

from . import smtp_peers as peers
from .harness import BIN, Figure, compare, free_port, rate, server
from .relay import SMALL, UNIT, relaying

DEPTH = 1_000_000
SCRIPT = """
import smtplib, sys
with smtplib.SMTP("127.0.0.1", int(sys.argv[1]), "bench") as client:
    client.sendmail("a@example.org", "b@example.org", sys.stdin.buffer.read())
"""


def run():
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)  # Postfix runs as its own user.
        if os.geteuid() == 0:
            yield from signed(folder)
        yield from routed(folder)
        yield from sendmail(folder)
        yield uvloop.run(behind_a_slow_domain(folder / "deep"))


def ours(*more):
    def command(folder, port, hop):
        options = ["--relay", f"127.0.0.1:{hop}", "--processes", peers.CONNECTIONS, "--access-log"]
        options += [word(hop) if callable(word) else word for word in more]
        return [BIN / "pipeflow", "serve", "smtp", "--port", port, "--spool", folder, *options]

    return command


def signed(folder):
    for name in "RSA", "Ed25519":
        file = folder / f"{name}.key"
        key = smtp.SigningKey.create("example.org", "mail", file, ed25519=name != "RSA")
        with (
            peers.opendkim(file, key.algorithm) as milter,
            relaying(ours("--dkim", f"example.org:mail:{file}"), False, signs=True) as pipeflow,
            relaying(partial(peers.postfix_relay, milter=milter), False, signs=True) as postfix,
        ):
            yield from compare(
                f"4 KB, received, spooled, signed with {name} and relayed, on all cores",
                lambda: pipeflow(5000),
                {"Postfix with OpenDKIM": lambda: postfix(1500)},
                unit=UNIT,
                goals={"Postfix with OpenDKIM": 3},
            )


def routed(folder):
    def routes(hop):
        domains = [*(f"{number}.example.net" for number in range(19)), "example.org"]
        tables = (f'[[route]]\ndomains = "{name}"\nto = "127.0.0.1:{hop}"\n' for name in domains)
        (folder / "routes.toml").write_text("".join(tables))
        return folder / "routes.toml"

    with relaying(ours("--routes", routes), False) as several, relaying(ours(), False) as one:
        yield from compare(
            "4 KB, received, spooled and relayed by the last of 20 routes",
            lambda: several(8000),
            {"with no routes": lambda: one(8000)},
            unit=UNIT,
        )


def sendmail(folder):
    def sending(*command):
        def twenty():
            for _ in range(20):
                subprocess.run(command, input=peers.body(SMALL), env=env, check=True)

        return rate(20, twenty)

    port = free_port()
    env = {**os.environ, "PIPEFLOW_SENDMAIL_TO": f"127.0.0.1:{port}"}
    with server([BIN / "pipeflow", "serve", "smtp", "--port", port, "--spool", folder / "s"], port):
        yield from compare(
            "pipeflow sendmail, 4 KB",
            sending(BIN / "pipeflow", "sendmail", "-i", peers.RECIPIENT),
            {"a script with smtplib": sending(sys.executable, "-c", SCRIPT, str(port))},
            unit=UNIT,
            goals={"a script with smtplib": 0.5},
        )


async def behind_a_slow_domain(path):
    async def consider(to):
        if to == peers.RECIPIENT:
            await anyio.sleep(5)

    def note(message):
        if message.recipients != (peers.RECIPIENT,):
            arrived.set()

    peers.fill(path, DEPTH, 80)
    waits = []
    async with (
        smtp.serve(pf.map(note), port=0, recipient=consider, grace=6) as hop,
        smtp.relay(path, str(hop.address)),
    ):
        with smtp.Spool(path) as spool, anyio.fail_after(60):
            for number in range(20):
                await anyio.sleep(0.33)
                arrived, began = anyio.Event(), time.perf_counter()
                spool.add(smtp.Message(peers.SENDER, f"a@{number}.example.net", peers.body(SMALL)))
                await arrived.wait()
                waits.append(1000 * (time.perf_counter() - began))
    value = f"{statistics.median(waits):.0f} ms, and at worst {max(waits):.0f}"
    return Figure(
        f"One message behind {DEPTH:,} for a slow domain", value, "1 s", max(waits) < 1000
    )
