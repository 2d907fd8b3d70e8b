"""`pipeflow serve smtp`, `pipeflow relay` and `pipeflow spool`."""

import hmac
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import click

import pipeflow as pf
from pipeflow.cli.serving import Settings, run_server, server_options
from pipeflow.extend import Logger

from . import stages
from ._disk import read_lines
from ._options import (
    DURATION,
    FILE,
    PATH,
    SIZE,
    one_line_errors,
    refuse_relay_options,
    relay_options,
    relay_settings,
)
from ._protocol.policy import MAX_RECIPIENTS
from ._receiver.server import MAX_CONNECTIONS, PORT, serve
from ._receiver.session import LoginHook
from ._receiver.sinks import open_maildir, open_mbox, open_spool
from ._relay import relay as _relay
from ._spool.cli import spool
from ._spool.spool import Spool

__all__ = ["command", "relay", "spool"]

log = Logger("pipeflow.smtp")

TRY_AGAIN_LATER = 75
_SINKS = {
    "spool": (stages.spool, open_spool),
    "maildir": (stages.maildir, open_maildir),
    "mbox": (stages.mbox, open_mbox),
}


@click.command("smtp")
@click.option("--spool", type=PATH, help="Keep mail in this spool, for a relay.")
@click.option("--maildir", type=PATH, metavar="DIR", help="Deliver here.  [default: ./mail]")
@click.option("--mbox", type=PATH, metavar="FILE", help="Append to this mbox.")
@click.option("--pipeline", metavar="SPEC", help="Run each message through this, or MODULE:NAME.")
@click.option("--relay", "to", metavar="HOST:PORT", help="Also relay the spool to this next hop.")
@click.option("--domain", multiple=True, help="Let anyone send to this domain. Repeatable.")
@click.option(
    "--trust",
    multiple=True,
    metavar="NETWORK",
    help="Let its clients send anywhere; or none. Repeatable.  [default: loopback, unix]",
)
@click.option("--hostname", help="Our name in greetings and Received headers.")
@click.option("--implicit-tls", is_flag=True, help="Speak only TLS, rather than offer STARTTLS.")
@click.option("--auth-file", type=FILE, help="Lines of user:password, for clients to log in.")
@click.option("--max-size", type=SIZE, default="64m", help="The largest message.")
@click.option("--max-recipients", type=click.IntRange(1), default=MAX_RECIPIENTS)
@click.option("--timeout", type=DURATION, default="5m", help="Drop a client that is this silent.")
@click.option("--access-log", is_flag=True, help="Log each message received or relayed.")
@server_options(port=PORT)
@relay_options
def command(settings: Settings, to: str | None, **options: Any) -> None:
    """Receive mail. A message is acknowledged only once it is on disk.

    Clients on loopback, or else on the networks given with --trust, may send anywhere, as may
    those who log in. Others may send only to a --domain. With --ssl-certfile, STARTTLS is offered.
    With --relay, --processes is the number of connections to the next hop.
    """
    with one_line_errors():
        alongside = None
        if to is None:
            refuse_relay_options()
        elif options["spool"] is None:
            raise click.UsageError("--relay needs --spool, to keep mail until it is delivered")
        else:
            options["helo"] = options["helo"] or options["hostname"]
            process, schedule = relay_settings(to, options)
            alongside = _relay.relay_pipeline(
                options["spool"],
                process,
                settings.processes,
                schedule=schedule,
                hostname=options["helo"],
                access_log=options["access_log"],
            )
        authenticate = _accounts(options["auth_file"]) if options["auth_file"] else None
        flow, scratch = _sink(settings, options)
        server = serve(
            flow,
            listen=settings.listen,
            authenticate=authenticate,
            domains=options["domain"],
            trust=options["trust"] or None,
            hostname=options["hostname"],
            tls=settings.tls,
            implicit_tls=options["implicit_tls"],
            max_size=int(options["max_size"]),
            max_recipients=options["max_recipients"],
            max_connections=settings.max_connections,
            timeout=options["timeout"],
            # With a relay, --processes counts its connections, and must not hold clients up.
            processes=settings.processes if to is None else None,
            scratch=scratch,
            access_log=options["access_log"],
            alongside=alongside,
        )
        run_server(settings, server)


# Each connection may have a megabyte of text in memory, so the shared default is too high.
next(p for p in command.params if p.name == "max_connections").default = MAX_CONNECTIONS


def _sink(settings: Settings, options: dict[str, Any]) -> tuple[pf.Flow[Any, Any], Path | None]:
    """The flow that takes the mail, and a directory on the same disk for large messages."""
    given = [name for name in (*_SINKS, "pipeline") if options[name] is not None]
    if len(given) > 1:
        raise click.UsageError(f"give only one of --{given[0]} and --{given[1]}")
    if given == ["pipeline"]:
        return settings.flow(options["pipeline"]), None
    name = given[0] if given else "maildir"
    path = Path(options[name] or "mail").absolute()
    stage, opener = _SINKS[name]
    with opener(path):  # Fail now, rather than refuse every message.
        return stage(path), {"spool": path, "maildir": path / "tmp"}.get(name)


def _accounts(file: str) -> LoginHook:
    passwords: dict[str, bytes] = {}
    for number, line in enumerate(read_lines(file), 1):
        user, _, password = line.partition(":")
        if line.strip() and not line.startswith("#"):
            if not (user and password):
                raise ValueError(f"line {number} of {file} is not user:password")
            passwords[user] = password.encode()

    def authenticate(user: str, password: str) -> bool:
        matches = hmac.compare_digest(password.encode(), passwords.get(user, b""))
        return matches and user in passwords

    return authenticate


@click.command()
@click.option("--spool", "path", type=PATH, required=True, help="The spool to deliver from.")
@click.option("--to", metavar="HOST:PORT", required=True, help="The next hop.")
@click.option("--once", is_flag=True, help="Deliver what is due, then exit.")
@click.option("--access-log", is_flag=True, help="Log each message delivered.")
@relay_options
@server_options(port=None)
def relay(settings: Settings, path: str, to: str, once: bool, **options: Any) -> None:
    """Deliver a spool's mail to a next hop, over --processes connections (by default 8).

    With --once, the exit status is 75 if the next hop could not be reached.
    """
    started: list[_relay.Relay] = []

    @asynccontextmanager
    async def relaying() -> AsyncIterator[_relay.Relay]:
        async with _relay.relay(
            path,
            process,
            processes=settings.processes,
            once=once,
            schedule=schedule,
            hostname=options["helo"],
            access_log=options["access_log"],
        ) as running:
            started.append(running)
            yield running

    with one_line_errors():
        process, schedule = relay_settings(to, options)
        # A mistyped path would otherwise look like a spool with nothing to send.
        Spool(path, create=not once).close()
        run_server(settings, relaying())
    for tally in (running.tally for running in started):
        log.info(
            "relay ended", delivered=tally.delivered, deferred=tally.deferred, failed=tally.failed
        )
        if once and tally.unreachable is not None:
            sys.exit(TRY_AGAIN_LATER)
