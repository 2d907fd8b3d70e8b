"""Receipts: how a source learns that a record is really finished.

A receipt is a reference count. Each link that carries the record, each stage that has it in hand
and each hold counts once; at zero the receipt succeeds. A record made from several others carries
one `Claim` that counts once on each of theirs, so carrying costs the same however many there are.
A claim also carries the record's context variables, if it has a caller.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from types import CoroutineType
from typing import Any, Final

from ..log import Logger

log = Logger("pipeflow")

# In place of the context of a record that was made from those of several callers.
MIXED: Final = Context()


class Claim:
    """A share in the receipts of one or more records."""

    __slots__ = ("_count", "_parents", "context", "error", "reached_end")

    def __init__(self, parents: tuple["Claim", ...] = (), context: Context | None = None) -> None:
        self._count = 1
        self._parents = parents
        self.error: BaseException | None = None
        self.reached_end = False
        self.context = context
        for parent in parents:
            parent._count += 1
            if (
                context is None
                and parent.context is not None
                and parent.context is not self.context
            ):
                self.context = parent.context if self.context is None else MIXED

    def retain(self) -> "Claim":
        self._count += 1
        return self

    def let_go(self) -> None:
        self._count -= 1
        if not self._count:
            self._finish()

    share, finish = retain, let_go

    def _finish(self) -> None:
        """The count has reached zero."""
        # A worklist, because a feedback loop can make a chain deeper than the stack.
        done = [self]
        for claim in done:
            claim._settle()
            for parent in claim._parents:
                parent._count -= 1
                if not parent._count:
                    done.append(parent)
            claim._parents = ()

    def fail(self, error: BaseException) -> None:
        """Fail every receipt that this has a share in."""
        pending = [self]
        for claim in pending:
            if claim.error is None and claim._count:
                claim.error = error
                claim._settle()
                pending += claim._parents

    def reach_end(self) -> None:
        if not self._parents:
            self.reached_end = True
            return
        pending = [self]
        for claim in pending:
            if not claim.reached_end:
                claim.reached_end = True
                pending += claim._parents

    def ancestry(self, stop_at: Callable[["Claim"], bool] | None = None) -> list["Claim"]:
        """This and every receipt that waits for it, once each; but none beyond `stop_at`."""
        pending, seen = [self], {self}
        for claim in pending:
            for parent in () if stop_at and stop_at(claim) else claim._parents:
                if parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
        return pending

    def receipts(self) -> list["Receipt"]:
        return [claim for claim in self.ancestry() if isinstance(claim, Receipt)]

    def _settle(self) -> None:
        """Called when the claim fails, and when its count reaches zero."""


class Receipt(Claim):
    """Give one to `io.output` to learn what became of the record.

    It settles once. Then either `error` says why it failed, or every branch has finished and
    `reached_end` tells a record that arrived from one that a filter dropped. `on_settled` is called
    at that moment, inside the engine: it must be quick, and an exception is only logged.
    `tag` is yours. With a `context`, such as `copy_context()` gives in the source, every function
    that works on the record runs in it.
    """

    __slots__ = ("_on_settled", "settled", "tag")

    def __init__(
        self,
        on_settled: Callable[["Receipt"], object] | None = None,
        tag: Any = None,
        context: Context | None = None,
    ) -> None:
        self._count = 1
        self._parents = ()
        self.error = None
        self.reached_end = self.settled = False
        self.context = context
        self._on_settled = on_settled
        self.tag = tag

    def receipts(self) -> list["Receipt"]:
        return [self]

    def _settle(self) -> None:
        if not self.settled:
            self.settled = True
            if self._on_settled is not None:
                try:
                    if type(result := self._on_settled(self)) is CoroutineType:
                        result.close()
                        raise TypeError("on_settled must be a plain function, not async")
                except Exception:
                    log.exception("a receipt's on_settled raised an exception")

    _finish = _settle  # it has no parents


class Hold:
    """Keeps the receipts of a record open after its stage has gone on to others.

    It is false, and its methods do nothing, if the record had no receipts.
    """

    __slots__ = ("_hand", "claim")

    def __init__(self, hand: "Hand | None", claim: Claim | None) -> None:
        self._hand = hand
        self.claim = claim

    def __bool__(self) -> bool:
        return self.claim is not None

    def release(self, *, delivered: bool = False) -> None:
        """Let go. With `delivered`, the record has reached its end here."""
        claim, hand, self.claim = self.claim, self._hand, None
        if claim is not None and hand is not None:
            del hand.holds[self]
            if hand.all_held is not None:
                hand.drop_summary()
            if delivered:
                claim.reach_end()
            claim._count -= 1
            if not claim._count:
                claim._finish()

    def fail(self, error: BaseException) -> None:
        """Fail this record alone. The stage goes on."""
        if self.claim is not None:
            self.claim.fail(error)
            self.release()

    def receipts(self) -> list[Receipt]:
        """The receipts that this keeps open."""
        return [] if self.claim is None else self.claim.receipts()

    def __iter__(self) -> Iterator["Hold"]:
        return iter((self,))


NO_HOLD = Hold(None, None)


def join(claims: list[Claim]) -> Claim | None:
    """One new share in all of `claims`."""
    if len(claims) == 1:
        return claims[0].retain()
    return Claim(tuple(claims)) if claims else None


def claims_of(holds: Iterable[Hold]) -> list[Claim]:
    return [hold.claim for hold in holds if hold.claim is not None]


class Hand:
    """The receipts that one stage answers for. A stage that meets none never gets a `Hand`.

    Most stages only ever have `primary`, and `io` moves that one without a call.
    """

    __slots__ = ("all_held", "holds", "inherited", "kept", "others", "primary", "refused")

    def __init__(self) -> None:
        self.primary: Claim | None = None  # of the record from input 0
        # Of the records from other inputs, by stream; and under -1, -2... of those consumed.
        self.others: dict[int, Claim] = {}
        self.holds: dict[Hold, None] = {}
        self.all_held: Claim | None = None  # one share in all of `holds`, for outputs to carry
        self.inherited: Claim | None = None  # what the caller of a subroutine had in hand
        self.kept: Callable[[], Iterable[Claim]] = tuple  # those that a pool counts for itself
        self.refused = False  # the stage's latest output met end of file

    def pick_up(self, stream: int, claim: Claim) -> None:
        claim._count += 1
        if stream:
            self.others[stream] = claim
        else:
            self.primary = claim

    def spend(self, stream: int) -> None:
        """A consumed record stays in hand until the next is asked for: output may yet follow."""
        if (claim := self._take(stream)) is not None:
            self.others[min(min(self.others, default=0), 0) - 1] = claim

    def put_down(self, stream: int | None) -> None:
        """Let go of what was consumed, and of the record from `stream`: None means every one."""
        if self.others:
            for number in [n for n in self.others if n < 0 or n == stream or stream is None]:
                self.others.pop(number).let_go()
        if not stream and (claim := self.primary) is not None:
            self.primary = None
            claim.let_go()

    def _take(self, stream: int) -> Claim | None:
        if stream:
            return self.others.pop(stream, None)
        claim, self.primary = self.primary, None
        return claim

    def in_hand(self, stream: int | None = None) -> list[Claim]:
        claim = self.others.get(stream) if stream else self.primary
        claims = [] if claim is None else [claim]
        return [*claims, *self.others.values()] if stream is None and self.others else claims

    def hold(self, stream: int | None) -> Hold:
        if stream or self.others:
            claim = join(self.in_hand(stream))
        elif (claim := self.primary) is not None:
            claim._count += 1
        return NO_HOLD if claim is None else self.keep(claim)

    def keep(self, claim: Claim) -> Hold:
        hold = Hold(self, claim)
        self.holds[hold] = None
        if self.all_held is not None:
            self.drop_summary()
        return hold

    def release(self) -> None:
        for hold in list(self.holds):
            hold.release()

    def cargo(self, holds: Iterable[Hold] | None) -> list[Claim]:
        """What an output carries: `holds`, or else all that is in hand or held."""
        if holds is not None:
            claims = claims_of(holds)
        else:
            claims = self.in_hand()
            if self.holds:
                self.all_held = self.all_held or join(claims_of(self.holds))
                claims += filter(None, [self.all_held])
        return claims if self.inherited is None else [*claims, self.inherited]

    def own(self) -> list[Claim]:
        """All that is in hand or held. What is inherited is the caller's to fail."""
        return [*self.in_hand(), *claims_of(self.holds), *self.kept()]

    def empty(self) -> None:
        self.put_down(None)
        self.release()
        rest, self.kept, self.inherited = [*self.kept(), self.inherited], tuple, None
        for claim in filter(None, rest):
            claim.let_go()

    def drop_summary(self) -> None:
        summary, self.all_held = self.all_held, None
        if summary is not None:
            summary.let_go()
