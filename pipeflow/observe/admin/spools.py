"""The spools that a run uses, found through the `pipeflow.spools` entry points.

Each is named for a stage whose first operand is a spool's path. It loads something that is called
with `(path, create=False)`, and gives a context manager with `stats()`. A stage that
sends a spool's mail on has a `tally` among its keywords, with the counts of each of its `routes`.
"""

import os
from collections import defaultdict
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from ...compose.enclosing import calls_in
from ...core.engine import Engine
from ...log import Logger
from .instruments import Readings

log = Logger("pipeflow.admin")


@cache
def _openers() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="pipeflow.spools")}


def find_spools(run: Engine) -> dict[str, str]:
    """The path of each spool, with the name of a stage that uses it."""
    return {
        os.path.abspath(call.args[0] if call.args else call.kwargs["path"]): call.declaration.name
        for call in calls_in(run._nodes)
        if call.declaration.name in _openers()
    }


def read_routes(run: Engine) -> Readings:
    readings: Readings = defaultdict(float)
    for call in calls_in(run._nodes):
        if call.declaration.name in _openers() and (tally := call.kwargs.get("tally")):
            for route, counts in tally.routes.items():
                readings["mail_delivered_total", route] += counts.delivered
                readings["mail_deferred_total", route] += counts.deferred
                readings["mail_bounced_total", route] += counts.failed
                readings["mail_route_up", route] += counts.unreachable is None
    return readings


def read_spools(spools: dict[str, str]) -> Readings:
    """This blocks. A spool that cannot be read is left out, so that it is not taken for empty."""
    readings: Readings = {}
    for path, stage in spools.items():
        try:
            with _openers()[stage].load()(path, create=False) as spool:
                depth, age, failed = spool.stats()
        except OSError as error:
            log.warning("a spool cannot be read for metrics", spool=path, reason=str(error))
        else:
            readings["spool_messages", path] = depth
            readings["spool_oldest_age_seconds", path] = age
            readings["spool_failed_messages", path] = failed
    return readings
