"""What a run does when the reader of its standard output has gone."""

import os
import select
import stat
from inspect import unwrap
from typing import Final

import anyio

from ..compose.enclosing import calls_in
from ..core.engine import Engine
from ..graph.graph import Graph

_POLL_SECONDS: Final = 0.1


def reader_has_gone() -> bool:
    output = select.poll()
    output.register(1, select.POLLOUT)  # macOS tells nothing to one who asks for no event.
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in output.poll(0))


def only_feeds_a_pipe(graph: Graph) -> bool:
    """Whether the flow has no end of its own, and no use but to print to a pipe."""
    calls = list(calls_in(graph.nodes))
    if not any(call.is_endless for call in calls):
        return False
    from ..stages.files.stages import console

    reading_on = [c for c in calls if c.declaration.effects or c.declaration.outputs == 0]
    last = [node.call for node in graph.nodes if not any(node.outputs)]
    if len(last) != 1 or reading_on != last or last[0].declaration.function is not unwrap(console):
        return False
    try:
        return stat.S_ISFIFO(os.fstat(1).st_mode)
    except OSError:  # It is closed.
        return False


async def stop_with_reader(grace: float, run: Engine) -> None:
    """A write would find the pipe broken, but an idle source may never bring one."""
    while not reader_has_gone():
        await anyio.sleep(_POLL_SECONDS)
    run.stop(grace)
