"""The relay:

    spooled | pool(smtp)

Each `smtp` process keeps a connection, and is given a message when it is ready for one.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal

import pipeflow as pf

from .._message import Message
from .claims import Schedule, Tally
from .sending import send
from .spooled import spooled

PROCESSES = 8
MAX_AUTO_PROCESSES = 100  # Each is a connection to a server that is not ours.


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
    round_robin: bool = False,
    **options: Any,
) -> pf.Flow[Any, Any]:
    """The relay's pipeline, not started. `options` are those of `spooled`.

    `round_robin` deals the messages in a fixed rotation, for comparison: `deal | copy | smtp`.
    """
    process = send(to) if isinstance(to, str) else to
    source, count = spooled(spool, **options), processes or PROCESSES
    if round_robin and count != "auto":
        deal = pf.label("deal")
        return pf.pipe(
            source | deal | "copy" | process, *(deal | "copy" | process for _ in range(count - 1))
        )
    most = MAX_AUTO_PROCESSES if count == "auto" else None
    return source | pf.pool(process, count, ordered=False, on_error="isolate", max_processes=most)


@asynccontextmanager
async def relay(
    spool: str | os.PathLike[str],
    to: pf.Flow[Message, Any] | str,
    *,
    processes: int | Literal["auto"] | None = None,
    once: bool = False,
    schedule: Schedule = Schedule(),  # noqa: B008 - it is frozen
    hostname: str | None = None,
    access_log: bool = False,
    grace: float | None = 30.0,
    plain: bool = False,
) -> AsyncIterator[Relay]:
    """Deliver a spool's mail until the block ends; with `once`, await `wait()` to drain it.

    `to` is HOST:PORT, or the flow that each process runs, such as `send(...)` with its options.
    A spool that cannot be used ends the relay with a `pf.StageError`, caused by a `SpoolError`.
    """
    tally = Tally()
    flow = relay_pipeline(
        spool,
        to,
        processes,
        once=once,
        schedule=schedule,
        hostname=hostname,
        tally=tally,
        access_log=access_log,
    )
    async with flow.start(grace=grace, plain=plain, show_records=False, on_timeout="log") as run:
        yield Relay(run, tally)
