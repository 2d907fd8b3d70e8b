"""The `spooled` stage: the source of the relay, and the one that hears how each message fared."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import pipeflow as pf
from pipeflow.extend import Delay, Work, builtin

from .._directory import Aliases
from .._message import Message
from .._protocol.policy import own_name
from .._spool.sharing import spool_of_run
from .._spool.spool import Spool
from .attempts import Schedule, Tally
from .bounce import Bouncer
from .claims import SpoolClaims
from .recorder import Recorder, Routing


@builtin("spooled", delay=Delay.NONE, inputs=0, effects=True, acknowledges=True, in_specs=False)
def spooled(
    path: str | os.PathLike[str],
    *,
    once: bool = False,
    schedule: Schedule = Schedule(),  # noqa: B008 - it is frozen
    hostname: str | None = None,
    aliases: Aliases | None = None,
    tally: Tally | None = None,
    access_log: bool = False,
    routing: Routing = Routing(),  # noqa: B008 - it is frozen
) -> Work[Any, Message]:
    """Write each message in a spool as it falls due, and remove it when its receipt succeeds.

    The recipients' domains take turns. A `Reject` with a 5xx code fails the message, as does a
    filter that drops it; its sender gets a bounce from `hostname`, by way of `aliases`. Any other
    error has it tried again, by `schedule`. With `once`, the stage ends when nothing more is due.
    `tally` is kept up to date; `access_log` logs successes. `routing` is for `relay_pipeline`.
    """
    bouncer = Bouncer(own_name(hostname), aliases)

    @contextmanager
    def claims(opened: AbstractContextManager[Spool]) -> Iterator[SpoolClaims]:
        with opened as spool, closing(SpoolClaims(spool, schedule, bouncer, once=once)) as held:
            yield held

    async def work(io: pf.IO[Any, Message]) -> None:
        counts = tally or Tally()
        recorder = Recorder(
            io,
            claims(spool_of_run(io, path)),
            routing,
            counts,
            schedule.first,
            once=once,
            access_log=access_log,
        )
        await recorder.own.deal(io)
        await recorder.helper.join()

    return work
