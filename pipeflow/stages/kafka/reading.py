"""`kafkaread`, as the event loop sees it: taking records from a `Member`, and settling them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import anyio
import confluent_kafka

from ...extend import DeadLetter, Nudge, Subscription, Words, from_any_thread, result_of
from .cluster import KafkaError, KafkaUnavailable
from .member import COMMIT_SECONDS, Member, Membership, log
from .message import Message
from .writing import Outgoing, Sender


class TopicSubscription(Subscription):
    words = Words("Kafka", "topic", "a record", "records")
    log = log
    _member: Member

    def __init__(
        self, membership: Membership, dead: str, *, envelope: bool, key_order: bool
    ) -> None:
        self.source, self.group = membership.topic, membership.group
        self.envelope = self._with_envelope if envelope else None
        self.key_of = self._key_of if key_order else None
        self._membership = membership
        self._dead = Sender(membership.cluster, dead)
        self._news = Nudge()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        call_soon = from_any_thread()
        self._member = Member(
            self._membership,
            on_news=partial(call_soon, self._news.give),
            on_revoked=lambda ids: call_soon(partial(self.consumer.give_up, ids)),
        )
        yield

    @asynccontextmanager
    async def leaving(self) -> AsyncIterator[None]:
        thread = self._member.thread
        try:
            yield
        finally:
            self._member.is_closing = True
            closed = thread.submit(self._member.close)
            thread.close()
            self._dead.close()
            await result_of(closed)

    # Getting records

    async def join(self) -> None:
        await self._member.thread.call(self._member.join)

    async def fetch(self, count: int, wait: float) -> dict[int, bytes | None]:
        member = self._member
        if not member.inbox and (wait or not await self.is_exhausted()):
            await self._news.wait(wait or self.fetch_seconds)
        if member.error is not None:
            raise member.error
        if member.is_down and not (wait or member.inbox or await self.is_exhausted()):
            raise KafkaUnavailable(str(member.trouble))  # so that a run with an end has one
        with member.lock:
            is_searching = any(progress.deaths for progress in member.partitions.values())
            if is_searching and member.inbox and self._is_suspect(member.inbox[0]):
                self._adopt_suspect(member.inbox.pop(0))
                return {}
            was_full, ids, earlier = member.is_full, member.inbox[:count], member.earlier_attempts
            if is_searching:
                ids = list(takewhile(lambda id: not self._is_suspect(id), ids))
            is_retry = bool(ids) and ids[0] in earlier
            if earlier:  # those go by way of the ledger, and must not be overtaken
                ids = list(takewhile(lambda id: (id in earlier) == is_retry, ids))
            del member.inbox[: len(ids)]
            messages = list(map(member.messages.__getitem__, ids))
            member.inbox_bytes -= sum(map(len, messages))
            attempts = [earlier.pop(id) for id in ids] if is_retry else []
            if was_full and not member.is_full:
                member.thread.submit(bool)  # to end its rest
        if not is_retry:
            return dict(zip(ids, map(confluent_kafka.Message.value, messages), strict=True))
        for id, count in zip(ids, attempts, strict=True):
            self.consumer.adopt(id, count, failed=True)
        return {}

    def _is_suspect(self, id: int) -> bool:
        message = self._member.messages[id]
        progress = self._member.partitions.get(message.partition())
        return progress is not None and progress.is_suspect(message.offset())

    def _is_fatal(self, id: int) -> bool:
        message = self._member.messages[id]
        progress = self._member.partitions.get(message.partition())
        return progress is not None and progress.is_fatal(message.offset())

    def _adopt_suspect(self, id: int) -> None:
        member = self._member
        member.inbox_bytes -= len(member.messages[id])
        member.earlier_attempts.pop(id, None)
        self.consumer.adopt_suspect(id, is_fatal=self._is_fatal(id))

    async def is_exhausted(self) -> bool:
        member = self._member
        with member.lock:
            at_end = all(progress.at_end for progress in member.partitions.values())
            return member.is_assigned and at_end and not (member.inbox or member.awaits_others)

    async def retake(self, attempts: dict[int, int]) -> dict[int, bytes | None]:
        member = self._member
        for message in [member.messages[id] for id in attempts if self._is_suspect(id)]:
            await member.thread.call(member.note_tried_alone, message.partition(), message.offset())
        with member.lock:
            stale = member.stale & attempts.keys()
            self._forget(list(stale))
            # So that a commit counts the failures so far, in case this process dies.
            self._note_attempts({id: n - 1 for id, n in attempts.items() if id not in stale})
            return {id: member.messages[id].value() for id in attempts if id not in stale}

    def _with_envelope(self, id: int, value: Any) -> Message:
        message = self._member.messages[id]
        kind, milliseconds = message.timestamp()
        return Message(
            value,
            message.key(),
            message.headers() or (),
            self.source,
            message.partition(),
            message.offset(),
            milliseconds / 1000 if kind else None,
        )

    def _key_of(self, id: int) -> tuple[int, bytes] | None:
        message = self._member.messages[id]
        return None if (key := message.key()) is None else (message.partition(), key)

    def describe(self, id: int) -> str:
        message = self._member.messages[id]
        return f"partition {message.partition()}, offset {message.offset()}"

    # Settling them

    async def acknowledge(self, ids: list[int]) -> None:
        with self._member.lock:
            self._forget(ids)
            self._member.uncommitted += len(ids)

    def _forget(self, ids: list[int]) -> None:
        member = self._member
        messages = member.messages
        for id in ids:
            del messages[id]
        if member.stale:
            member.stale.difference_update(ids)
        member.lock.notify()

    async def release(self, attempts: dict[int, int]) -> None:
        member = self._member
        with member.lock:
            stale = member.stale & attempts.keys()
            self._note_attempts({id: n for id, n in attempts.items() if id not in stale})
            member.released |= attempts.keys() - stale
            self._forget(list(stale))

    def _note_attempts(self, attempts: dict[int, int]) -> None:
        for id, count in attempts.items():
            message = self._member.messages[id]
            noted = self._member.partitions[message.partition()].attempts
            if count:
                noted[message.offset()] = count
            else:
                noted.pop(message.offset(), None)

    async def bury(self, letters: list[DeadLetter]) -> None:
        member = self._member
        ours = [letter for letter in letters if letter.id not in member.stale]
        refused = await self._dead.send([self._copy(letter) for letter in ours]) if ours else {}
        if too_large := [n for n, error in refused.items() if error.code == "MSG_SIZE_TOO_LARGE"]:
            # It is still in its own topic, where the headers say.
            pointers = [Outgoing(b"", None, self._facts(ours[n], "omitted")) for n in too_large]
            refused = {n: error for n, error in refused.items() if n not in too_large}
            refused = refused or await self._dead.send(pointers)
        for error in refused.values():
            kind = KafkaUnavailable if isinstance(error, KafkaUnavailable) else KafkaError
            raise kind(f"a dead letter could not be stored: {error}", error.code)
        with member.lock:
            if any(self._is_fatal(letter.id) for letter in ours):  # so the search is over
                for progress in member.partitions.values():
                    progress.deaths = ()
        await self.acknowledge([letter.id for letter in letters])

    def _copy(self, letter: DeadLetter) -> Outgoing:
        message = self._member.messages[letter.id]
        headers = [each for each in message.headers() or () if not each[0].startswith("pipeflow-")]
        return Outgoing(message.value(), message.key(), headers + self._facts(letter))

    def _facts(self, letter: DeadLetter, value: str = "") -> list[tuple[str, bytes]]:
        message = self._member.messages[letter.id]
        facts = {
            "topic": self.source,
            "partition": message.partition(),
            "offset": message.offset(),
            "group": self.group,
            "attempts": letter.attempts,
            "error": letter.reason,
        } | ({"value": value} if value else {})
        return [(f"pipeflow-{name}", str(fact).encode()) for name, fact in facts.items()]

    async def flush(self) -> None:
        with anyio.move_on_after(self._membership.cluster.timeout):
            while True:
                try:
                    return await self._member.thread.call(self._member.flush)
                except KafkaUnavailable as error:
                    if error.code != "REBALANCE_IN_PROGRESS":
                        raise
                await anyio.sleep(COMMIT_SECONDS)
        raise KafkaUnavailable(f"Kafka at {self._membership.cluster} did not answer a commit")

    def unconfirmed(self) -> int:
        return self._member.uncommitted

    async def lag(self) -> dict[str, int]:
        return self._member.lag
