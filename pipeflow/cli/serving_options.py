"""The options that every server's command has."""

import os
import re
from typing import Any

import click

from .. import net
from ..log import LEVELS
from .loading import import_option
from .logs import FORMATS
from .repeats import option_once

MAX_WORKERS = 1024
WORKER_TIMEOUT = 60.0
WORKER_COUNT = click.IntRange(1, MAX_WORKERS)

_COUNT = click.IntRange(1, 1_000_000)
_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False)
_DIRECTORY = click.Path(exists=True, file_okay=False)
_FROM_ENV_FILE = "pipeflow.env_file"


def _processes(context: click.Context, option: click.Parameter, text: str | None) -> object:
    if text in (None, "auto"):
        return text
    return _COUNT(text, option, context)


def option_names(options: list[Any]) -> list[str]:
    """The names of the arguments that these option decorators give a command."""
    scratch = click.Command(None)
    for option in options:
        option(scratch)
    return [str(parameter.name) for parameter in scratch.params]


def original_environment() -> dict[str, str]:
    """The variables without those of `--env-file`, which each worker reads afresh."""
    added = click.get_current_context().meta.get(_FROM_ENV_FILE, ())
    return {name: value for name, value in os.environ.items() if name not in added}


def _load_env_file(context: click.Context, _option: object, path: str | None) -> str | None:
    if path is not None:
        from dotenv import load_dotenv

        before = set(os.environ)
        try:
            load_dotenv(path, encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
            raise click.BadParameter(f'cannot read "{path}": {cause}') from None
        context.meta[_FROM_ENV_FILE] = os.environ.keys() - before
    return path


def _parse_mode(_context: object, _option: object, text: str | None) -> int | None:
    if text is not None and not re.fullmatch("(0o?)?[0-7]{3}", text):
        raise click.BadParameter(f'expected three octal digits, such as 660, but found "{text}"')
    return None if text is None else int(text, 8)


def _parse_endpoints(_context: object, _option: object, texts: list[str]) -> object:
    try:
        return net.Endpoint.parse_all(texts)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def listener_options(port: int) -> list[Any]:
    return [
        click.option(
            "--listen",
            multiple=True,
            metavar="HOST:PORT[,tls][,proxy]",
            callback=_parse_endpoints,
            help="Listen here, or on unix:PATH or fd:N; repeatable. HTTP also has ,redirect.",
        ),
        option_once("--host", default="127.0.0.1", help="Address to listen on; :: is all."),
        option_once("--port", default=port, type=_PORT, help="0 picks a free one."),
        option_once("--uds", metavar="PATH", help="Listen on this Unix socket instead."),
        click.option(
            "--uds-mode", metavar="MODE", callback=_parse_mode, help="Its permissions, such as 660."
        ),
        option_once("--fd", type=click.IntRange(0), help="Use this inherited socket instead."),
        option_once("--ssl-certfile", type=_FILE, help="Certificate chain for TLS, in PEM."),
        option_once("--ssl-keyfile", type=_FILE, help="Its key, if in another file."),
        click.option(
            "--max-connections",
            default=net.MAX_CONNECTIONS,
            type=_COUNT,
            help="Refuse clients past this many, in each worker.",
        ),
        click.option(
            "--limit-max-requests",
            type=click.IntRange(1),
            help="Replace a worker after this many HTTP requests, or else connections.",
        ),
        click.option(
            "--limit-max-requests-jitter",
            type=click.IntRange(0),
            show_default="a tenth of the limit",
            help="Add up to this many for each worker, so that they are not replaced together.",
        ),
    ]


COMMON_OPTIONS = [
    click.option(
        "--processes",
        callback=_processes,
        metavar="N|auto",
        help="Pipeline segments working at once, in each worker. auto finds the number as it runs.",
    ),
    click.option(
        "--workers",
        type=WORKER_COUNT,
        help="Run this many operating-system processes under a supervisor, to use more cores.",
    ),
    click.option(
        "--timeout-worker",
        type=click.FloatRange(0, 86_400),
        metavar="SECONDS",
        show_default=f"{WORKER_TIMEOUT:g}",
        help="Replace a worker whose event loop is blocked for this long; 0 for never.",
    ),
    click.option("--reload", is_flag=True, help="Load the code again whenever it changes."),
    click.option(
        "--reload-dir", multiple=True, type=_DIRECTORY, help="Watch this, not the current one."
    ),
    click.option("--reload-include", multiple=True, metavar="GLOB", help="Watch these files too."),
    click.option(
        "--reload-exclude", multiple=True, metavar="GLOB", help="Ignore these, or a directory."
    ),
    option_once("--app-dir", type=_DIRECTORY, help="Look here first for modules."),
    option_once(
        "--env-file",
        type=_FILE,
        is_eager=True,  # The file may have the variables of other options.
        callback=_load_env_file,
        help="Set the variables in this file, except those that are set already.",
    ),
    click.option("--backend", default="asyncio", type=click.Choice(["asyncio", "trio"])),
    click.option(
        "--grace",
        default=30.0,
        type=click.FloatRange(0, 86_400),
        help="Seconds that unfinished work may take after SIGTERM.",
    ),
    option_once("--admin-port", type=_PORT, help="Serve /healthz, /metrics and /dump here."),
    option_once("--admin-host", default="127.0.0.1", help="The address for --admin-port."),
    click.option(
        "--log-level", type=click.Choice(LEVELS, case_sensitive=False), show_default="info"
    ),
    click.option("--log-format", default="text", type=click.Choice(FORMATS)),
    option_once("--log-config", type=_FILE, help="Set logging up from this JSON, YAML or INI."),
    import_option,
]
