"""The options that `serve smtp --relay` and `relay` share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ._arguments import DURATION, FILE
from ._keys import SigningKey
from ._relay.attempts import Schedule
from ._relay.credentials import HopFiles, client_context, read_password
from ._relay.hop import Hop
from ._relay.routes import Routes
from ._relay.sending import send_to
from ._spool.notes import ask_for_retry
from .stages import dkim

if TYPE_CHECKING:
    from pipeflow.cli.serving import Settings

Command = TypeVar("Command", bound=Callable[..., None])

_WAITS = ("retry_after", "retry_max", "give_up", "keep_failed")
_NEED_A_RELAY = (
    *("routes", "dkim", "relay_pipeline", "tls", "user", "password_file", "ca_file", "helo"),
    *("reply_timeout", *_WAITS),
)
_RELAY_OPTIONS = [
    click.option(
        "--routes", type=FILE, help="Send some mail by other next hops, as this TOML says."
    ),
    click.option(
        "--dkim",
        multiple=True,
        metavar="DOMAIN:SELECTOR:KEYFILE",
        help="Sign mail that is From this domain. Repeatable.",
    ),
    click.option(
        "--relay-pipeline",
        metavar="SPEC",
        help="Run each message through this, or MODULE:NAME, on its way to a next hop.",
    ),
    click.option(
        "--tls",
        type=click.Choice(["starttls", "implicit", "none"]),
        help="To the next hop.  [default: starttls, except to loopback]",
    ),
    click.option("--user", help="Log in to the next hop as this user."),
    click.option("--password-file", type=FILE, help="Its password is this file's first line."),
    click.option("--ca-file", type=FILE, help="Trust these authorities, not the system's."),
    click.option("--helo", metavar="NAME", help="Our name to the next hop, and in bounces."),
    click.option(
        "--reply-timeout", type=DURATION, default="5m", help="For a reply; twice this for the last."
    ),
    click.option("--retry-after", type=DURATION, default="1m", help="The first wait; it doubles."),
    click.option("--retry-max", type=DURATION, default="1h", help="The longest wait."),
    click.option("--give-up", type=DURATION, default="5d", help="Bounce mail that is this old."),
    click.option("--keep-failed", type=DURATION, default="7d", help="Then forget failed mail."),
]


def relay_options(command: Command) -> Command:
    for option in reversed(_RELAY_OPTIONS):
        option(command)
    return command


def refuse_relay_options() -> None:
    """Ignored, --tls would leave its user believing that the server itself is encrypted."""
    context = click.get_current_context()
    for name in _NEED_A_RELAY:
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} is about the next hop, and so needs --relay")


def relay_settings(
    spool: str, to: str, settings: "Settings", options: dict[str, Any]
) -> tuple[dict[str, Any], list[Callable[[], None]]]:
    """The arguments after `spool` that `relay` and `relay_pipeline` share, and what SIGHUP does."""
    password_file, ca_file, file = options["password_file"], options["ca_file"], options["routes"]
    common = {"helo": options["helo"], "timeout": options["reply_timeout"]}
    hop = Hop.of(
        to,
        tls=options["tls"],
        user=options["user"],
        password=None if password_file is None else read_password(password_file),
        context=None if ca_file is None else client_context(ca_file),
        **common,
    )
    before = settings.flow(options["relay_pipeline"]) if options["relay_pipeline"] else None
    if options["dkim"]:
        signing = dkim(*map(SigningKey.named, options["dkim"]))
        before = signing if before is None else before | signing
    routes = None if file is None else Routes(file, **common)
    rereads = [routes.reload] if routes else []
    if password_file or ca_file:
        # A route that has paused over the old ones should try the new ones at once.
        end_pauses = partial(ask_for_retry, Path(spool).absolute())
        rereads += [HopFiles(hop, password_file, ca_file).reload, end_pauses]
    arguments = {
        "to": send_to(hop),
        "processes": settings.processes,
        "routes": routes,
        "before": before,
        "schedule": Schedule(*(options[name] for name in _WAITS)),
        "hostname": options["helo"],
        "access_log": options["access_log"],
    }
    return arguments, rereads
