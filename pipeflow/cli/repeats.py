"""Options that name one thing, such as a port or an app, and so refuse a second.

Click keeps the last value in silence. That suits a setting, which a later one may override.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import click


class _Once(click.Option):
    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        self.multiple = True  # Only the parser is to gather them.
        super().add_to_parser(parser, ctx)
        self.multiple = False

    def handle_parse_result(
        self, ctx: click.Context, opts: Mapping[str, Any], args: list[str]
    ) -> tuple[Any, list[str]]:
        if self.name and isinstance(values := opts.get(self.name), list):
            first, *others = dict.fromkeys(values)
            if others:
                message = f'{self.opts[0]} takes one value, but has "{first}" and "{others[0]}"'
                if self.name in ("host", "port", "uds", "fd"):
                    message += "; for several addresses, repeat --listen"
                raise click.UsageError(message, ctx)
            opts = {**opts, self.name: first}
        return super().handle_parse_result(ctx, opts, args)


option_once = partial(click.option, cls=_Once)
