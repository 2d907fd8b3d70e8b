"""How the sinks store mail: each receipt stays open until the disk has the message."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Never

from anyio.lowlevel import checkpoint

import pipeflow as pf
from pipeflow.extend import Helper, Logger, Write, WriteBehind

from .._body import BLOCK
from .._disk import open_private
from .._errors import source_handles_failure
from .._message import Message, require_message
from .._rewriting import completed
from .._spool.spool import Spool
from .mailboxes import LOCK_TIMEOUT, Maildir, append_to_mbox

log = Logger("pipeflow.smtp")

MAX_BATCH = 256
MAX_BATCH_BYTES = 8 * BLOCK
GATHERING_TURNS = 4

Store = AbstractContextManager[Callable[..., None]]  # It gives the function that adds messages.


def open_spool(path: Path) -> Store:
    return adding_to(Spool(path))


@contextmanager
def adding_to(spool: AbstractContextManager[Spool]) -> Iterator[Callable[..., None]]:
    with spool as opened:
        yield lambda *messages: opened.add(*map(completed, messages))


@contextmanager
def open_maildir(path: Path) -> Iterator[Callable[..., None]]:
    yield Maildir(path.absolute()).add


@contextmanager
def open_mbox(path: Path) -> Iterator[Callable[..., None]]:
    path = path.absolute()
    os.close(open_private(path))

    def add(*messages: Message) -> None:
        with pf.lock(path, can_be_missing=True, timeout=LOCK_TIMEOUT):
            append_to_mbox(path, messages)

    yield add


async def store(io: pf.IO[Any, Never], name: str, place: Callable[[], Store]) -> None:
    """The work of a sink. What arrives during one sync is written together, with the next."""

    @asynccontextmanager
    async def opened(helper: Helper) -> AsyncIterator[Write[Message]]:
        async with helper.opened(place()) as add:
            yield partial(_store_batch, helper, add)

    async def gather() -> None:
        """Let the event loop turn for as long as that brings more messages, within reason."""
        for _ in range(GATHERING_TURNS):
            before = len(writer.items)
            await checkpoint()
            await checkpoint()
            if len(writer.items) == before:
                return

    writer = WriteBehind(
        io,
        f"{name} writer",
        opened,
        max_items=MAX_BATCH,
        max_size=MAX_BATCH_BYTES,
        gather=gather,
        stays=True,
    )
    async for record in io:
        writer.add(require_message(record), record.size, io.hold())
        if (pause := writer.settle()) is not None:
            await pause
        del record
    await writer.finish()


async def _store_batch(
    helper: Helper, add: Callable[..., None], messages: list[Message], holds: list[pf.Hold]
) -> None:
    if len(holds) == len(messages) > 1 and any(message.large for message in messages):
        # A large message may not fit, or its text may be gone. That must not fail the others.
        for _, run in groupby(zip(messages, holds, strict=True), _large_one):
            some, their_holds = map(list, zip(*run, strict=True))
            await _store_together(helper, add, some, their_holds)
    else:
        await _store_together(helper, add, messages, holds)


def _large_one(pair: tuple[Message, pf.Hold]) -> int | None:
    return id(pair[1]) if pair[0].large else None


async def _store_together(
    helper: Helper, add: Callable[..., None], messages: list[Message], holds: list[pf.Hold]
) -> None:
    try:
        await helper.in_thread(add, *messages)
    except Exception as error:
        if sum(source_handles_failure(hold.receipts()) for hold in holds) < len(messages):
            raise
        log.error("cannot store mail", reason=str(error), messages=len(messages))
        for hold in holds:
            hold.fail(error)
