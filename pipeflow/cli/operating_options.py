"""The options that every command which keeps running has: the servers, the relay and `run`.

A short `pipeflow run` loads this, so it imports little.
"""

import os
from typing import Any

import click

from ..log import LEVELS
from .repeats import option_once

MAX_WORKERS = 1024
WORKER_TIMEOUT = 60.0
WORKER_COUNT = click.IntRange(1, MAX_WORKERS)
PORT = click.IntRange(0, 65535)
FILE = click.Path(exists=True, dir_okay=False)

_DIRECTORY = click.Path(exists=True, file_okay=False)
_FROM_ENV_FILE = "pipeflow.env_file"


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


OPERATING_OPTIONS = [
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
        type=FILE,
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
    option_once("--admin-port", type=PORT, help="Serve /healthz, /metrics and /dump here."),
    option_once("--admin-host", default="127.0.0.1", help="The address for --admin-port."),
    click.option(
        "--log-level", type=click.Choice(LEVELS, case_sensitive=False), show_default="info"
    ),
    click.option("--log-format", default="text", type=click.Choice(["text", "json"])),
    option_once("--log-config", type=FILE, help="Set logging up from this JSON, YAML or INI."),
]
