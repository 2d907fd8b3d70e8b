"""A member of a consumer group. All its calls to librdkafka are made in a thread of its own.

So it goes on polling, committing and answering rebalances, whatever the event loop is doing. What
the two threads share is guarded by `lock`.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Final

from confluent_kafka import OFFSET_END, Consumer, KafkaException, Message, TopicPartition

from ...extend import ClientThread, Logger, RareWarnings
from .cluster import Cluster, KafkaError, KafkaUnavailable
from .progress import Commit, Progress

log = Logger("pipeflow.kafka")

COMMIT_SECONDS: Final = 0.2
HANDOVER_SECONDS: Final = 10.0  # for the records under way, while the whole group waits
MAX_METADATA: Final = 4096  # a broker's offset.metadata.max.bytes, by default
MAX_INBOX_BYTES: Final = 8 << 20
_POLL_SECONDS: Final = 0.05
_LAG_SECONDS: Final = 2.0
_SESSION_MS: Final = 10_000
# After these, librdkafka would go no further, or would pass over records.
_HOPELESS: Final = "_AUTO_OFFSET_RESET", "_BAD_COMPRESSION", "_BAD_MSG", "_NOT_IMPLEMENTED"
_REFUSALS: Final = (
    "AUTHORIZATION_FAILED",
    "INVALID_SESSION_TIMEOUT",
    "INCONSISTENT_GROUP_PROTOCOL",
)


@dataclass(frozen=True)
class Membership:
    cluster: Cluster
    topic: str
    group: str
    start: str
    batch: int
    once: bool

    def __post_init__(self) -> None:
        for name in "max.poll.interval.ms", "session.timeout.ms":
            if not str(self.cluster.config.get(name, 0)).isdecimal():
                raise ValueError(f"{name} must be a whole number")


class Member:
    """`on_news()` and `on_revoked(ids)` are called in the member's thread."""

    _consumer: Any = None

    def __init__(
        self,
        membership: Membership,
        on_news: Callable[[], object],
        on_revoked: Callable[[list[int]], object],
    ) -> None:
        self.lock = threading.Condition()
        self.messages: dict[int, Any] = {}  # those that are unfinished, by serial numbers of ours
        self.inbox: list[int] = []
        self.inbox_bytes = 0
        self.earlier_attempts: dict[int, int] = {}  # of messages in the inbox
        self.released: set[int] = set()
        self.stale: set[int] = set()  # under way, although their partition has gone
        self.partitions: dict[int, Progress] = {}
        self.is_assigned = False
        self.awaits_others = False  # with `once`: their unread partitions may yet come to us
        self.error: Exception | None = None
        self.trouble: KafkaError | None = None  # the latest, which may yet pass
        self.lag: dict[str, int] = {}
        self.uncommitted = 0
        self._membership, self._cluster = membership, membership.cluster
        self._on_news, self._on_revoked = on_news, on_revoked
        self._serial = 0
        self._all_partitions: set[int] = set()
        self._assigned_at = 0.0
        self._handed_over: dict[int, Commit] = {}  # whose last commit was refused
        self._is_subscribed = self._is_paused = self.is_closing = self.is_down = False
        self._polled_at = self._commit_at = self._lag_at = 0.0
        self._metadata_limit = MAX_METADATA
        self._warnings = RareWarnings(log)
        interval = float(self._cluster.config.get("max.poll.interval.ms", 300_000)) / 1000
        self._longest_rest = min(1.0, interval / 4)
        self._handover_seconds = min(HANDOVER_SECONDS, interval / 2, self._cluster.timeout)
        self.thread = ClientThread("kafkaread", self._between_calls)

    @property
    def is_full(self) -> bool:
        return len(self.inbox) >= self._membership.batch or self.inbox_bytes > MAX_INBOX_BYTES

    # Calls from the subscription

    def join(self) -> None:
        """Reach the cluster, find the topic, and subscribe."""
        membership, cluster = self._membership, self._cluster
        if self._is_subscribed:
            return
        if self._consumer is None:
            self._consumer = cluster.client(Consumer, self._defaults(), self._settings())
        found = self._describe_topic()
        if (missing := found.topics[membership.topic].error) is not None:
            explained = cluster.explain(missing, f"topic {membership.topic}")
            if explained.code == "UNKNOWN_TOPIC_OR_PART":  # it may be on its way
                raise KafkaUnavailable(str(explained), explained.code)
            raise explained
        self._all_partitions = set(found.topics[membership.topic].partitions)
        self._consumer.subscribe(
            [membership.topic], self._on_assign, self._on_revoke, self._on_lost
        )
        self._is_subscribed, self._polled_at = True, monotonic()

    def _describe_topic(self) -> Any:
        """In short steps, since only a poll tells us why the cluster does not answer."""
        deadline, step = monotonic() + self._cluster.timeout, 0.25
        while True:
            try:
                return self._consumer.list_topics(self._membership.topic, step)
            except KafkaException as error:
                failure = self._cluster.explain(error.args[0])
            for _ in range(10):
                self._consumer.poll(0)
            if self.error or self.trouble or self.is_closing or monotonic() > deadline:
                raise self.error or self.trouble or failure
            step = min(2 * step, 2.0)

    def note_tried_alone(self, number: int, offset: int) -> None:
        if (progress := self.partitions.get(number)) is not None:
            progress.alone = offset
            self._commit_now(list(self.partitions))

    def flush(self) -> None:
        """Make the last commit, and wait for the answer."""
        if self._is_subscribed:
            self._commit_last(list(self.partitions))
            if not self._handed_over:
                self.uncommitted = 0

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._is_subscribed = False
            if self._consumer is not None:
                self._consumer.close()

    def _defaults(self) -> dict[str, Any]:
        defaults = {
            "auto.offset.reset": self._membership.start,
            "queued.max.messages.kbytes": 16_384,
            "fetch.queue.backoff.ms": 10,  # by default it idles for a second when its queue is full
        }
        if self._cluster.config.get("group.protocol") != "consumer":
            # A thread of librdkafka's sends the heartbeats, so only death makes them late.
            longest = int(self._cluster.config.get("max.poll.interval.ms", _SESSION_MS))
            session = int(self._cluster.config.get("session.timeout.ms", min(_SESSION_MS, longest)))
            defaults |= {"session.timeout.ms": session, "heartbeat.interval.ms": session // 10}
        return defaults

    def _settings(self) -> dict[str, Any]:
        return {
            "group.id": self._membership.group,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "error_cb": self._on_error,
            "on_commit": self._on_commit,
        }

    # Polling

    def _between_calls(self) -> float:
        if not self._is_subscribed or self.error is not None:
            return 60.0
        try:
            return self._work()
        except Exception as error:
            is_theirs = isinstance(error, KafkaException)
            self._fail(self._cluster.explain(error.args[0]) if is_theirs else error)
            return 0.0

    def _work(self) -> float:
        consumer, now = self._consumer, monotonic()
        if now >= self._commit_at:
            self._commit_at = now + COMMIT_SECONDS
            self._commit_soon(measuring=now >= self._lag_at)
            if self.awaits_others and self._may_leave():
                self.awaits_others = False
                self._on_news()
        # Pausing throws away what has been fetched, so it is put off for a while.
        if self.is_full and not self._is_paused and now < self._polled_at + self._longest_rest:
            self._take(consumer.consume(1, 0))  # only a poll hears of a rebalance
            return _POLL_SECONDS
        if is_full := self.is_full:
            consumer.pause(consumer.assignment())
        elif self._is_paused:
            self._mend_positions()
            consumer.resume(consumer.assignment())
        self._is_paused = is_full
        batch = consumer.consume(self._membership.batch, 0)
        if not (batch or is_full):
            batch = consumer.consume(1, _POLL_SECONDS)
        self._polled_at = monotonic()
        self._take(batch)
        return _POLL_SECONDS if is_full else 0.0

    def _take(self, batch: list[Any]) -> None:
        if batch:
            self.is_down = False
            self._begin_partitions(batch)
            with self.lock:
                self._receive(batch)
            self._on_news()

    def _mend_positions(self) -> None:
        """librdkafka 2.12 counts the event at a partition's end as a record.

        So it would skip one after any pause, including its own in a cooperative rebalance.
        """
        consumer = self._consumer
        for theirs in consumer.position(consumer.assignment()):
            ours = self.partitions.get(theirs.partition)
            if ours and ours.position is not None and theirs.offset > ours.position:
                try:
                    consumer.seek(TopicPartition(theirs.topic, theirs.partition, ours.position))
                except KafkaException as error:
                    if error.args[0].name() != "_STATE":  # not being fetched, as in a rebalance
                        raise

    def _begin_partitions(self, batch: list[Any]) -> None:
        """Commit before a partition's first record is tried, in case it kills this process."""
        new = {n for n, progress in self.partitions.items() if progress.began_at is None}
        if new and (begun := new.intersection(map(Message.partition, batch))):
            for message in batch:
                if (number := message.partition()) in new and not message.error():
                    self.partitions[number].begin(message.offset())
                    new.remove(number)
            with suppress(KafkaError):  # the next commit will report it
                self._commit_now(list(begun - new))

    def _receive(self, batch: list[Any]) -> None:
        if any(map(Message.error, batch)):
            start = 0
            for end in [n for n, message in enumerate(batch) if message.error()]:
                self._receive_records(batch[start:end])
                self._receive_event(batch[end])
                start = end + 1
            batch = batch[start:]
        self._receive_records(batch)

    def _receive_records(self, batch: list[Any]) -> None:
        partitions = self.partitions
        newest: dict[Any, Any] = dict(zip(map(Message.partition, batch), batch, strict=True))
        touched = [partitions.get(number) for number in newest]
        if all(each and not (each.done_before or each.attempts) for each in touched):
            for number, message in newest.items():
                partitions[number].position = message.offset() + 1
        else:
            batch = self._sift(batch)
        for progress in filter(None, touched):
            progress.at_end = False
        ids = range(self._serial, self._serial + len(batch))
        self._serial = ids.stop
        self.messages.update(zip(ids, batch, strict=True))
        self.inbox += ids
        self.inbox_bytes += sum(map(len, batch))

    def _sift(self, batch: list[Any]) -> list[Any]:
        """Leave out what is no longer ours, and what an earlier owner finished."""
        kept: list[Any] = []
        for message in batch:
            progress = self.partitions.get(message.partition())
            if progress is not None and progress.is_new(message.offset()):
                if attempts := progress.attempts.get(message.offset()):
                    self.earlier_attempts[self._serial + len(kept)] = attempts
                kept.append(message)
        return kept

    def _receive_event(self, event: Any) -> None:
        if event.error().name() != "_PARTITION_EOF":
            self._on_error(event.error(), is_final=True)
        elif (progress := self.partitions.get(event.partition())) is not None:
            # It may be past the last record, as after a transaction's marker.
            progress.position, progress.at_end = event.offset(), True

    def _on_error(self, error: Any, *, is_final: bool = False) -> None:
        """librdkafka tries again by itself after most. `is_final`: it has handed this one to us."""
        explained = self._cluster.explain(error)
        is_refusal = not isinstance(explained, KafkaUnavailable)
        is_hopeless = explained.code in _HOPELESS if self._is_subscribed else is_refusal
        if error.fatal() or is_hopeless or explained.code.endswith(_REFUSALS):
            self._fail(explained)
        elif explained.code != "_ALL_BROKERS_DOWN":
            self.trouble = explained
        else:
            self.is_down = True
        is_notable = is_final or is_refusal or explained.code == "_ALL_BROKERS_DOWN"
        if is_notable and self._is_subscribed and not self.error:
            reason = str(self.trouble or explained)
            self._warnings.warn("Kafka is unavailable, and will be tried again", reason=reason)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, KafkaUnavailable):
            self._warnings.warn("a request to Kafka failed", reason=str(error))
        else:
            self.error = self.error or error
            self._on_news()

    # Committing

    def _commits(self, numbers: list[int]) -> dict[int, Commit]:
        with self.lock:
            unfinished = defaultdict(list)
            for id, message in self.messages.items():
                if id not in self.stale:
                    unfinished[message.partition()].append(message.offset())
            commits = {n: self.partitions[n].commit(unfinished[n]) for n in numbers}
        return {number: commit for number, commit in commits.items() if commit is not None}

    def _offsets(self, commits: dict[int, Commit]) -> list[TopicPartition]:
        topic, limit = self._membership.topic, self._metadata_limit
        return [TopicPartition(topic, n, c.offset, c.metadata(limit)) for n, c in commits.items()]

    def _commit_soon(self, *, measuring: bool) -> None:
        commits = self._commits(list(self.partitions))
        if changed := {n: c for n, c in commits.items() if c != self.partitions[n].sent}:
            self._consumer.commit(offsets=self._offsets(changed), asynchronous=True)
            for number, commit in changed.items():
                self.partitions[number].sent = commit
        self._measure_lag(commits, asking=measuring and self._is_paused)

    def _on_commit(self, error: Any, offsets: list[TopicPartition]) -> None:
        error = error or next((each.error for each in offsets if each.error), None)
        if error is None:
            self.uncommitted = 0
            return
        for each in offsets:
            if (progress := self.partitions.get(each.partition)) is not None:
                progress.sent = None
        if error.name() == "OFFSET_METADATA_TOO_LARGE":
            self._metadata_limit //= 2
        elif error.name().endswith(_REFUSALS):
            self._fail(self._cluster.explain(error, "committing"))
        elif error.name() != "REBALANCE_IN_PROGRESS":
            self._warnings.warn("a commit failed, and will be tried again", reason=error.str())

    def _commit_last(self, numbers: list[int]) -> None:
        for number in numbers:
            self.partitions[number].is_left = True
        self._commit_now(numbers)

    def _commit_now(self, numbers: list[int]) -> None:
        while offsets := self._offsets(self._commits(numbers)):
            try:
                answers = self._consumer.commit(offsets=offsets, asynchronous=False)
                error = next((each.error for each in answers if each.error), None)
            except KafkaException as failure:
                error = failure.args[0]
            if error is None:
                return
            if error.name() != "OFFSET_METADATA_TOO_LARGE" or not self._metadata_limit:
                raise self._cluster.explain(error, "committing")
            self._metadata_limit //= 2

    def _measure_lag(self, commits: dict[int, Commit], *, asking: bool) -> None:
        """Each fetch tells where its partition ends. While none is made, we have to ask."""
        if self._is_paused and not asking:
            return
        ends = [TopicPartition(self._membership.topic, number, OFFSET_END) for number in commits]
        self._lag_at = monotonic() + _LAG_SECONDS
        try:
            if asking and ends:
                found = self._consumer.offsets_for_times(ends, self._longest_rest)
                highs = [each.offset for each in found]
            else:
                highs = [self._consumer.get_watermark_offsets(end, cached=True)[1] for end in ends]
        except KafkaException:
            highs = []
        self.lag = {
            str(number): max(0, high - commit.offset - sum(b - a for a, b in commit.finished))
            for (number, commit), high in zip(commits.items(), highs, strict=False)
            if high >= 0
        }

    # Rebalancing

    def _on_assign(self, consumer: Any, assigned: list[TopicPartition]) -> None:
        self._mend_positions()
        progress = {each.partition: Progress() for each in assigned}
        try:
            found = consumer.committed(assigned, self._handover_seconds) if assigned else []
        except KafkaException:
            found = []  # librdkafka finds the offsets for itself, and only their metadata is lost
        for each in found:
            if each.offset >= 0:
                commit = Commit.read(each.offset, each.metadata)
                if (ours := self._handed_over.get(each.partition)) is not None:
                    commit = ours.resumed_from(commit)
                progress[each.partition] = Progress.resumed(commit)
        self._handed_over.clear()
        with self.lock:
            self.partitions |= progress
            self.is_assigned, self._assigned_at = True, monotonic()
            self.awaits_others = self._membership.once and bool(self._others_partitions())
        self._on_news()

    def _others_partitions(self) -> set[int]:
        return self._all_partitions - self.partitions.keys()

    def _may_leave(self) -> bool:
        """Whether the other partitions are finished, or have owners that are sure to stay.

        An owner that has died or is leaving causes a rebalance within a session. The commits alone
        would not do, since two members that commit only at the end would wait for each other.
        """
        if self.inbox or not all(progress.at_end for progress in self.partitions.values()):
            return False
        session = int(self._cluster.config.get("session.timeout.ms", _SESSION_MS))
        if monotonic() > self._assigned_at + 2 * session / 1000 + self._handover_seconds:
            return True
        others = [TopicPartition(self._membership.topic, n) for n in self._others_partitions()]
        for each in self._consumer.committed(others, self._longest_rest):
            ends = self._consumer.get_watermark_offsets(each, self._longest_rest)
            if ends is None or max(each.offset, ends[0]) < ends[1]:
                return False
        return True

    def _on_revoke(self, consumer: Any, revoked: list[TopicPartition]) -> None:
        """Let what is under way finish, so that the next owner neither repeats nor overtakes it."""
        if self.is_closing:
            return
        numbers = [each.partition for each in revoked if each.partition in self.partitions]
        taken = self._recall(numbers)
        with self.lock:
            self.lock.wait_for(
                lambda: all(id in self.released or id not in self.messages for id in taken),
                self._handover_seconds,
            )
        try:
            self._commit_last(numbers)
        except KafkaError as error:
            self._handed_over |= self._commits(numbers)
            log.info("the last commit before a rebalance was refused", reason=str(error))
        self._drop(numbers, revoked)

    def _on_lost(self, consumer: Any, lost: list[TopicPartition]) -> None:
        numbers = [each.partition for each in lost if each.partition in self.partitions]
        if numbers and not self.is_closing:
            log.warning(
                "the group has taken partitions away, so some records may be handled twice",
                topic=self._membership.topic,
                partitions=numbers,
            )
        self._recall(numbers)
        self._drop(numbers, lost)

    def _ids_in(self, numbers: list[int]) -> set[int]:
        going = set(numbers)
        return {id for id, each in self.messages.items() if each.partition() in going} - self.stale

    def _recall(self, numbers: list[int]) -> list[int]:
        """Begin no more records of these partitions. Returns those that the stage has taken."""
        with self.lock:
            self.is_assigned = False
            ids = self._ids_in(numbers)
            untaken = ids.intersection(self.inbox)
            self.released |= untaken
            self.inbox = [id for id in self.inbox if id not in untaken]
            self.inbox_bytes = sum(len(self.messages[id]) for id in self.inbox)
        self._on_revoked(taken := list(ids - untaken))
        return taken

    def _drop(self, numbers: list[int], partitions: list[TopicPartition]) -> None:
        with self.lock:
            ids = self._ids_in(numbers)
            for id in ids & self.released:
                del self.messages[id]
                self.earlier_attempts.pop(id, None)
            self.stale |= ids - self.released
            self.released -= ids
            for number in numbers:
                del self.partitions[number]
            self.is_assigned = bool(self.partitions)
            self.awaits_others, self._assigned_at = self._membership.once, monotonic()
        self._mend_positions()
        self._consumer.resume(partitions)  # or they would come back paused
