"""The relay:

    spooled | pool(your flow | dkim | smtp, key=...)

and beside that, for each route of a routes file:

    route | throttle | pool(your flow | dkim | smtp, key=...)

Each `smtp` process keeps a connection, and is given a message when it is ready for one.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal

import pipeflow as pf
from pipeflow.extend import as_flow

from .._directory import Aliases
from .._finishing import finish
from .._message import Message
from .attempts import Schedule, Tally
from .recorder import Routing
from .routes import Route, Routes
from .sending import send, sends_mail
from .shares import PROCESSES, Shares
from .spooled import spooled


class Relay:
    """A running relay. `run` is its pipeline's, and `tally` counts what it has done."""

    def __init__(self, run: pf.Run, tally: Tally) -> None:
        self.run = run
        self.tally = tally

    async def wait(self) -> None:
        """Wait until it has stopped or, with `once`, has drained the spool."""
        await self.run.wait()

    async def stop(self, grace: float | None = 30.0) -> None:
        """Take no more from the spool, and give the messages on the wire `grace` seconds."""
        await self.run.stop(grace)


def relay_pipeline(
    spool: str | os.PathLike[str],
    to: pf.Flow[Message, Any] | str,
    processes: int | Literal["auto"] | None = None,
    *,
    routes: Routes | str | os.PathLike[str] | None = None,
    before: pf.Flow[Message, Message] | str | None = None,
    round_robin: bool = False,
    **options: Any,
) -> pf.Flow[Any, Any]:
    """The relay's pipeline, not started. `options` are those of `spooled`; see also `relay`.

    `round_robin` deals the messages in a fixed rotation, for comparison: `deal | copy | smtp`.
    """
    first = None if before is None else as_flow(before)
    if first is not None and (not first.graph.takes_input or first.graph.keeps_receipts):
        raise pf.SpecError("the pipeline before the next hop must read mail, and pass it on")

    def process_for(sender: pf.Flow[Message, Any]) -> pf.Flow[Message, Any]:
        process = sender if first is None else first | sender
        kinds = [node.call.declaration for node in process.graph.nodes]
        is_ours = all(Message in kind.takes or kind.hidden for kind in kinds)
        # A stage of the user's may sign, and must see the message as the next hop will.
        return finish() | process if sends_mail(process) and not is_ours else process

    def outlet(route: Route) -> tuple[pf.Flow[Message, Any], Shares | None]:
        shares, process = Shares(route.processes or processes), process_for(route.send)
        pool = shares.pool(process, keyed=not _gathers(process))
        if route.rate is not None:
            pool = pf.throttle(route.rate.messages, per=route.rate.per) | pool
        return pool, None if _gathers(process) else shares

    process, shares = process_for(send(to) if isinstance(to, str) else to), Shares(processes)
    # A flow that gathers messages must never be kept short of them.
    keyed = sends_mail(process) and not (_gathers(process) or round_robin)
    table = routes if routes is None or isinstance(routes, Routes) else Routes(routes)
    options["tally"] = options.get("tally") or Tally()  # Metrics read it.
    source = spooled(spool, routing=Routing(shares if keyed else None, table, outlet), **options)
    if round_robin and (count := processes or PROCESSES) != "auto":
        deal = pf.label("deal")
        return pf.pipe(
            source | deal | "copy" | process, *(deal | "copy" | process for _ in range(count - 1))
        )
    return source | shares.pool(process, keyed=keyed)


def _gathers(flow: pf.Flow[Any, Any]) -> bool:
    return any(node.delay not in (pf.Delay.NONE, pf.Delay.UNKNOWN) for node in flow.graph.nodes)


@asynccontextmanager
async def relay(
    spool: str | os.PathLike[str],
    to: pf.Flow[Message, Any] | str,
    *,
    processes: int | Literal["auto"] | None = None,
    routes: Routes | str | os.PathLike[str] | None = None,
    before: pf.Flow[Message, Message] | str | None = None,
    once: bool = False,
    schedule: Schedule = Schedule(),  # noqa: B008 - it is frozen
    hostname: str | None = None,
    aliases: Aliases | None = None,
    access_log: bool = False,
    grace: float | None = 30.0,
    plain: bool = False,
) -> AsyncIterator[Relay]:
    """Deliver a spool's mail until the block ends; with `once`, await `wait()` to drain it.

    `to` is HOST:PORT, or the flow that each process runs, such as `send(...)` with its options.
    It gets the mail that none of `routes` takes. On every route, a message first passes through
    `before`, such as `dkim(...)`, at each attempt. `aliases` are for the bounces that it makes.

    A spool that cannot be used ends the relay with a `pf.StageError`, caused by a `SpoolError`.
    """
    tally = Tally()
    flow = relay_pipeline(
        spool,
        to,
        processes,
        routes=routes,
        before=before,
        once=once,
        schedule=schedule,
        hostname=hostname,
        aliases=aliases,
        tally=tally,
        access_log=access_log,
    )
    async with flow.start(grace=grace, plain=plain, show_records=False, on_timeout="log") as run:
        yield Relay(run, tally)
