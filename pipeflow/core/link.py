"""A link joins one output stream to one input stream, and has no buffer.

A record on a link still belongs to its producer, which waits until the consumer has consumed it
or severed the link. The link has one share in the record's claim. Nothing here blocks: a stage
that reacts by callback uses these methods as they are, and `io` adds the waiting.
"""

from collections.abc import Callable
from typing import Any, Final, Protocol

from ..backend.loop import protected
from ..errors import Unfinished
from .receipts import Claim
from .waiting import Waiter

EMPTY: Final[Any] = object()

# A consumer's way to have a record at once, so that it never lies on the link. It is given the
# record, its claim and `now`; takes a share if it keeps the record; and returns False to decline.
Taker = Callable[[Any, Claim | None, bool], bool]


class End(Protocol):
    """The streams at one end of a link."""

    owner: Any  # their stage, for tools
    retries: bool  # a record that is refused would be written elsewhere
    watcher: Waiter | None
    cut: bool

    def note_arrival(self, link: "Link") -> None: ...
    def lose_output(self, link: "Link") -> None: ...
    def take_back(self, claim: Claim, error: BaseException) -> None: ...


@protected
class Link:
    __slots__ = (
        "claim",
        "consumed",
        "consumer",
        "cut",
        "ended",
        "given",
        "left_at",
        "listed",
        "peeked",
        "producer",
        "reader",
        "record",
        "refusal",
        "severed",
        "stream",
        "taker",
        "unwanted",
        "watched",
        "withdrawn_at",
        "writer",
    )

    def __init__(self) -> None:
        self.record: Any = EMPTY
        self.claim: Claim | None = None
        self.peeked = False
        self.given = False  # by `async for`, whose next step consumes it
        self.consumed = 0
        self.withdrawn_at = -1  # `consumed`, when an output last gave up
        self.left_at = -1  # `consumed`, when a writer last went on without waiting
        # The consumer could not write what came of the record. That loses it if it is consumed.
        self.refusal: BaseException | None = None

        self.producer: End | None = None
        self.writer: Waiter | None = None
        self.ended = False  # by the producer; a record that it left can still be read
        self.cut = False  # ... because a source was stopped, not because it had no more

        self.consumer: End | None = None
        self.stream = 0  # the consumer's number for it
        self.reader: Waiter | None = None
        self.taker: Taker | None = None
        self.severed = False  # by the consumer
        self.unwanted = False  # the consumer will take no more, and is about to sever it
        self.watched = False  # by `any_input`
        self.listed = False  # among the consumer's arrivals

    @property
    def is_retried(self) -> bool:
        """Whether the producer would write a refused record elsewhere."""
        return self.producer is not None and self.producer.retries

    def set_reader(self, reader: Waiter | None, taker: Taker | None = None) -> None:
        """Have `reader` woken for the end of file, and for each record that `taker` declines."""
        if self is not UNCONNECTED:
            self.reader, self.taker = reader, taker

    def set_writer(self, writer: Waiter | None) -> None:
        """Have `writer` woken whenever a record has been consumed, or the link severed."""
        if self is not UNCONNECTED:
            self.writer = writer

    def put(self, record: Any, claim: Claim | None, now: bool = False) -> bool:
        """Write a record on a link that has none. The link takes a share of its own in `claim`.

        With `now`, from a writer that is about to wait, the consumer may run within this call.
        True if a taker has had the record. The writer is then not woken.
        """
        if self.taker is not None and self.taker(record, claim, now):
            self.consumed += 1
            return True
        if not self.severed:
            self.place(record, claim, now)
        elif claim is not None:
            claim.fail(Unfinished("the next stage had ended"))
        return False

    def place(self, record: Any, claim: Claim | None, now: bool) -> None:
        """The rest of `put`, for a record that has to lie on the link."""
        if claim is not None:
            claim._count += 1
            self.claim = claim
        self.record = record
        if self.watched:
            self.announce(now)
        elif (reader := self.reader) is not None:
            reader.run_now() if now else reader.wake()

    def hand_over(self, record: Any, claim: Claim | None, now: bool = False) -> bool:
        """`put`, but the share is the writer's own, which it gives up."""
        if self.taker is not None and self.taker(record, claim, now):
            self.consumed += 1
            if claim is not None:
                claim.finish()
            return True
        if not self.severed:
            self.claim = claim
            self.place(record, None, now)
        elif claim is not None:
            claim.abandon(Unfinished("the next stage had ended"))
        return False

    def offer_again(self, now: bool = False) -> bool:
        """Consume the record that waits here, if the taker will now have it."""
        if (
            self.record is EMPTY
            or self.taker is None
            or not self.taker(self.record, self.claim, now)
        ):
            return False
        self.consume()
        return True

    def announce(self, now: bool = False) -> None:
        """Tell the consumer that there is a record, or an end of file."""
        if self.watched and (consumer := self.consumer) is not None:
            consumer.note_arrival(self)
            if (watcher := consumer.watcher) is not None:
                watcher.run_now() if now else watcher.wake()
        if self.reader is not None:
            self.reader.run_now() if now else self.reader.wake()

    def consume(self) -> None:
        """Be done with the record: the link's share is finished, and the writer may go on."""
        self.record = EMPTY
        self.peeked = self.given = False
        self.consumed += 1
        # Before the writer is woken: a pool puts its next record here at once.
        if (claim := self.claim) is not None:
            self.claim = None
            if self.refusal is not None:
                self._lose(claim)
            claim._count -= 1
            if not claim._count:
                claim._close()
        if self.writer is not None:
            self.writer.wake()
        if self.ended:
            self.announce()

    def take(self) -> Claim | None:
        """`consume`, but the link's share becomes the caller's, to finish or to abandon."""
        if (claim := self.claim) is not None:
            self.claim = None
            if self.refusal is not None:
                self._lose(claim)
        self.consume()
        return claim

    def _lose(self, claim: Claim) -> None:
        refusal, self.refusal = self.refusal, None
        assert refusal is not None
        claim.fail(refusal)

    def withdraw(self) -> Claim | None:
        """Take back a record that has not been peeked. The link's share becomes the caller's."""
        self.record = EMPTY
        self.peeked = self.given = False
        self.withdrawn_at = self.consumed
        claim, self.claim = self.claim, None
        return claim

    def start_afresh(self) -> None:
        """Its next consumer has seen nothing of the record that is here."""
        self.peeked = False

    def end(self, *, cut: bool) -> None:
        """End of file, forwards."""
        self.ended, self.cut = True, cut
        if cut and self.consumer is not None:
            self.consumer.cut = True
        self.announce()

    def sever(self, by: str) -> None:
        """End of file, backwards."""
        self.severed = True
        if self.record is not EMPTY:
            peeked, refusal = self.peeked, self.refusal
            if self.claim is not None and not self.is_retried:
                error = refusal or Unfinished(f'"{by}" did not take the record')
                if self.producer is None or self.left_at == self.consumed:
                    self.claim.fail(error)
                else:
                    self.producer.take_back(self.claim, error)
            if (claim := self.withdraw()) is not None:
                claim.finish()  # it has failed, or else its writer still answers for it
            self.peeked = peeked
        if self.writer is not None:
            self.writer.wake()
        if self.producer is not None:
            self.producer.lose_output(self)


# Stands for every stream that leads nowhere. It is never written to.
UNCONNECTED: Final = Link()
UNCONNECTED.ended = UNCONNECTED.severed = True
