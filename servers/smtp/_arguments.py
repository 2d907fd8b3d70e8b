"""The kinds of argument that the mail commands take, and how they report an error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import pipeflow as pf

from ._errors import causes

FILE = click.Path(exists=True, dir_okay=False)


class NamedPath(click.ParamType[str]):
    """An empty path is an unset shell variable, and would mean the current directory."""

    name = "path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value) or self.fail("the path is empty", param, ctx)


class Quantity(click.ParamType[float]):
    """A number with an optional unit."""

    def __init__(self, name: str, units: dict[str, int], example: str) -> None:
        self.name = name
        self._units = units
        self._example = example

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*)", str(value).lower())
        if found is None or found[2] not in ("", *self._units):
            self.fail(f"{value!r} is not a {self.name}, such as {self._example}", param, ctx)
        return float(found[1]) * self._units.get(found[2], 1)


PATH = NamedPath()
DURATION = Quantity("duration", {"s": 1, "m": 60, "h": 3600, "d": 86400}, "90, 10m, 4h or 5d")
SIZE = Quantity("size", {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}, "50000, 512k or 64m")


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects.
    except (OSError, pf.StageError) as error:
        cause = next((cause for cause in causes(error) if isinstance(cause, OSError)), None)
        if cause is None:
            raise
        why = f"{cause.filename}: {cause.strerror}" if cause.filename else str(cause)
        raise click.ClickException(why) from error
