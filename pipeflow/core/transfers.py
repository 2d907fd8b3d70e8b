"""The general way to take or write a record: right in every case, where `io` has short paths."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from math import inf
from typing import Any

from anyio.lowlevel import checkpoint

from ..errors import EndOfFile, Flush, Unfinished
from . import transitions
from .dispatcher import MAX_DEPTH
from .lifecycle import Action, Event
from .link import EMPTY, UNCONNECTED, Link
from .receipts import MIXED, Claim, Receipt, join
from .shares import Hold, claims_of
from .stage import Stage


def deadline_in(stage: Stage, timeout: float | None) -> float:
    return inf if timeout is None else stage.dispatcher.loop.time() + timeout


def check_deadline(stage: Stage, deadline: float) -> None:
    if deadline != inf and stage.dispatcher.loop.time() >= deadline:
        raise TimeoutError


async def await_record(stage: Stage, stream: int, timeout: float | None) -> Link:
    """The link of `stream` once it has a record, or `UNCONNECTED` at end of file."""
    deadline = deadline_in(stage, timeout)
    if not stage.life.finishing:
        helps = stage.inputs[stream].record is EMPTY and not stage.lends_context
        if helps and stage.dispatcher.dispatch_before_waiting():
            await checkpoint()
        await stage.let_loop_run()
    while True:
        await stage.check()
        link = stage.inputs[stream]
        must_flush, stage.must_flush = stage.must_flush, False
        if stage.life.finishing:
            if stage.life.orphaned:
                stage.note_refusal()
            return UNCONNECTED
        if link.record is not EMPTY:
            if link.reader is None:
                return link
        elif link.ended:
            return UNCONNECTED
        elif must_flush:
            raise Flush
        check_deadline(stage, deadline)
        await stage.wait(reading=link, deadline=deadline)


def consume_and_step_writer(stage: Stage) -> bool:
    """For the reader of an opened flow. True if its task must now yield, to be cancelled."""
    link = stage.inputs[0]
    if stage.claim is not None:
        stage.put_down(0)
    writer, link.writer = link.writer, None
    link.consume()
    link.writer = writer
    return stage.dispatcher.dispatch_before_waiting(stage, writer)


def peek_if_ready(stage: Stage) -> Any:
    link = stage.inputs[0]
    if link.record is EMPTY or stage.life.finishing or link.reader is not None:
        return EMPTY
    link.peeked = link.given = True
    if link.claim is not None:
        stage.pick_up(0, link)
    return link.record


async def write(
    stage: Stage, record: object, stream: int, holds: Iterable[Hold] | None, receipt: Receipt | None
) -> None:
    link = await _await_room(stage, stream, holds, receipt)
    holds = holds if holds is None else tuple(holds)
    before = link.consumed
    link.hand_over(record, load(stage, holds, receipt))
    await await_consumption(stage, link, before, stream, receipt)
    for hold in holds or ():
        hold.release()
    if not stage.life.finishing:  # a consumer that reacts by callback never makes it wait
        await stage.let_loop_run()


def load(stage: Stage, holds: Sequence[Hold] | None, receipt: Receipt | None) -> Claim | None:
    """A share in all the receipts that an output is to carry. It includes that of `receipt`."""
    shares = stage.shares
    if shares is not None:
        shares.was_refused = False
        shares.adds_to_outputs = bool(shares.holds or shares.others or shares.inherited)
    if shares is not None and shares.adds_to_outputs and (shares.inherited or holds is None):
        claims = cargo(stage, holds)
    elif holds is not None:
        claims = claims_of(holds)
    else:
        claims = [] if stage.claim is None else [stage.claim]
    if not claims:
        return receipt
    if receipt is not None:
        both = Claim((*claims, receipt), receipt.context)
        receipt.finish()
        return both
    if stage.batches and any(claim.context is not None for claim in claims):
        return Claim(tuple(claims), MIXED)
    return claims[0].share() if len(claims) == 1 else join(claims)


def cargo(stage: Stage, holds: Iterable[Hold] | None) -> list[Claim]:
    """What an output carries: `holds`, or else all that is in hand or held."""
    shares = stage.shares
    claims = stage.in_hand() if holds is None else claims_of(holds)
    if shares is not None:
        if holds is None and shares.holds and (held := shares.held()) is not None:
            claims.append(held)
        if shares.inherited is not None:
            claims.append(shares.inherited)
    return claims


async def _await_room(
    stage: Stage, stream: int, holds: Iterable[Hold] | None, receipt: Receipt | None
) -> Link:
    """The link of `stream` once it is empty. Raises `EndOfFile` if it has been severed."""
    if stage.life.finishing:
        transitions.happen(stage, Event.OUTPUT_BEGUN)
    try:
        if stage.outputs[stream].severed and not stage.life.finishing:
            await stage.let_loop_run()
        while True:
            await stage.check()
            link = stage.outputs[stream]
            if link.severed or (link.record is EMPTY and link.writer is None):
                break
            await stage.wait(writing=link)
    except BaseException:
        link = stage.outputs[stream]
        if link is not UNCONNECTED:
            # Behind a record that is still pending, it is that record's turn to be counted.
            link.withdrawn_at = link.consumed + (link.record is not EMPTY)
        _abandon(receipt, "the output was cancelled")
        raise
    if link.severed:
        raise refusal(stage, stream, holds, receipt)
    return link


async def await_consumption(
    stage: Stage, link: Link, before: int, stream: int, receipt: Receipt | None
) -> None:
    """Wait until `link` has had more than `before` records consumed."""
    try:
        while link.consumed == before:
            await stage.check()
            if link.severed:
                stage.note_refusal()
                raise stage.end_of_file(f"output {stream} has been severed")
            await stage.wait(writing=link)
    except BaseException:
        if link.consumed == before and link.record is not EMPTY:
            _abandon(None if link.peeked else receipt, "the output was cancelled")
            give_up_output(link)
        raise
    if (
        stage.life.finishing
        and transitions.happen(stage, Event.OUTPUT_TAKEN) is Action.INTERRUPT_NOW
    ):
        await stage.check()


def give_up_output(link: Link) -> None:
    """The writer waits no longer. It still answers for a record that has not been seen."""
    if link.peeked:
        link.left_at = link.consumed
    elif (claim := link.withdraw()) is not None:
        claim.finish()


def refusal(
    stage: Stage, stream: int, holds: Iterable[Hold] | None, receipt: Receipt | None
) -> EndOfFile:
    """Account for a record that cannot be written, and return the exception to raise."""
    stage.note_refusal()
    _abandon(receipt, f'"{stage.name}" had nowhere to write the record')
    link = stage.outputs[stream]
    if link is UNCONNECTED:
        return stage.end_of_file(f"output {stream} is not connected")
    link.withdrawn_at, link.peeked = link.consumed, False
    # The same fate as if the record had been on the link when it was severed.
    for claim in () if stage.streams.retries else cargo(stage, holds):
        stage.streams.take_back(claim, Unfinished(f'the stage after "{stage.name}" had ended'))
    return stage.end_of_file(f"output {stream} has been severed")


def _abandon(receipt: Receipt | None, reason: str) -> None:
    if receipt is not None:
        receipt.fail(Unfinished(reason))


class LentContext:
    """A record's context, in which a stage may use its `io`. The next stage will want it too."""

    __slots__ = ("_context", "_stage")

    def __init__(self, stage: Stage, context: Context) -> None:
        self._stage, self._context = stage, context
        stage.lends_context = True

    def run(self, step: Callable[[Any], Any], value: object) -> Any:
        self._stage.depth = MAX_DEPTH  # so that no other stage is stepped within this
        return self._context.run(step, value)
