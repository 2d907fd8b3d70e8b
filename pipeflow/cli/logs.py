"""A command's own log: one event a line, on standard error.

It is a handler on the `pipeflow` logger. The root logger and structlog are left to the app.
"""

import importlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import click

from ..log import LEVELS, Logger

_encode = json.JSONEncoder(default=repr).encode


@contextmanager
def command_log(
    level: str | None, format: str, config: str | None = None, **context: object
) -> Iterator[None]:
    """Log in this format until the block ends. Every event carries `context`.

    A `config` file sets `logging` up instead, if it gives pipeflow's events a handler.
    """
    if config is not None:
        _load_config(config)
    logger = logging.getLogger("pipeflow")
    with ExitStack() as undo:

        def change(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        change(Logger, "in_command", True)
        undo.callback(logger.setLevel, logger.level)
        if level is not None:
            logger.setLevel(LEVELS[level])
        if config is None or not logger.hasHandlers():
            logger.setLevel(logger.level or logging.INFO)
            change(logger, "handlers", [*logger.handlers, _Lines(format, context)])
            change(logger, "propagate", False)
            # Other libraries' warnings take the same form, until the app gives them a handler.
            others = _Lines(format, context)
            others.setLevel(max(logging.WARNING, logger.level))
            change(logging, "lastResort", others)
        yield


def _load_config(path: str) -> None:
    from logging.config import dictConfig, fileConfig

    try:
        if path.endswith(".json"):
            dictConfig(json.loads(Path(path).read_bytes()))
        elif path.endswith((".yaml", ".yml")):
            yaml = importlib.import_module("yaml")
            dictConfig(yaml.safe_load(Path(path).read_bytes()))
        else:
            fileConfig(path, disable_existing_loggers=False, encoding="utf-8-sig")
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == "yaml":
            cause = "YAML needs PyYAML: pip install pyyaml"
        elif error.__cause__ is not None:
            cause += f": {error.__cause__}"
        raise click.BadParameter(f"{path}: {cause}", param_hint="--log-config") from None


class _Lines(logging.StreamHandler[Any]):
    def __init__(self, format: str, context: dict[str, object]) -> None:
        super().__init__(sys.stderr)
        self._as_json, self._context = format == "json", context
        self._in_colour = None
        if not self._as_json and sys.stderr.isatty():
            from structlog.dev import ConsoleRenderer

            self._in_colour = ConsoleRenderer(repr_native_str=True, sort_keys=False)

    def format(self, record: logging.LogRecord) -> str:
        attributes = record.__dict__
        if "fields" in attributes and "event" in attributes:
            event, fields = attributes["event"], attributes["fields"] | self._context
        else:
            event, fields = record.getMessage(), {"logger": record.name, **self._context}
        if bound := getattr(sys.modules.get("structlog.contextvars"), "get_contextvars", None):
            fields = bound() | fields
        level, (second, fraction) = record.levelname.lower(), divmod(record.created, 1)
        timestamp = f"{_date_and_time(second)}.{int(fraction * 1e6):06}Z"
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            fields.update(event=event, level=level, timestamp=timestamp)
            return _encode(fields | {"exception": trace} if trace else fields)
        trace = fields.pop("stack", trace)
        if not trace and isinstance(fields.get("report"), str):
            trace = fields.pop("report")  # of a stall, which is read by the line
        event = _escaped(str(event))
        if self._in_colour:
            fields.update(event=event, level=level, timestamp=timestamp)
            line = "\x1b".join(map(_escaped, self._in_colour(None, level, fields).split("\x1b")))
        else:
            values = "".join([f" {name}={value!r}" for name, value in fields.items()])
            line = f"{timestamp} [{level:9}] {event:30}{_escaped(values)}"
        # An error's text may quote a client. Only an event begins in the first column.
        return "\n  ".join([line, *map(_escaped, str(trace).split("\n"))]) if trace else line


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join([each if each.isprintable() else repr(each)[1:-1] for each in text])


@lru_cache(1)
def _date_and_time(second: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
