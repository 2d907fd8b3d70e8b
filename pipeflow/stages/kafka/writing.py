"""Producing a batch of records, and learning what became of each."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from operator import itemgetter
from typing import Any, Final, NamedTuple

from confluent_kafka import KafkaException, Producer

from ...extend import ClientThread, Logger, RareWarnings
from .cluster import Cluster, KafkaError, KafkaUnavailable
from .message import Message

log = Logger("pipeflow.kafka")

_POLL_SECONDS: Final = 0.05


class Outgoing(NamedTuple):
    value: bytes | None
    key: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


def preparer(
    encode: Callable[[Any], bytes], key: Callable[[Any], Any] | str | None
) -> Callable[[Any], tuple[Outgoing, int]]:
    key_of = itemgetter(key) if isinstance(key, str) else key

    def prepare(record: Any) -> tuple[Outgoing, int]:
        is_message = isinstance(record, Message)
        plain, chosen = (record.value, record.key) if is_message else (record, None)
        if key_of is not None:
            chosen = key_of(plain if isinstance(key, str) else record)
        value = None if plain is None else encode(plain)
        headers = _checked(record.headers) if is_message else ()
        return Outgoing(value, _as_key(chosen), headers), len(value or b"")

    return prepare


def _as_key(key: object) -> bytes | None:
    if key is None or isinstance(key, bytes):
        return key
    if isinstance(key, str | int):
        return str(key).encode()
    raise TypeError(f"a key is text, bytes or a whole number, not a {type(key).__name__}")


def _checked(headers: Any) -> list[tuple[str, Any]]:
    pairs = list(headers.items() if isinstance(headers, Mapping) else headers)
    if not all(isinstance(n, str) and isinstance(v, str | bytes | None) for n, v in pairs):
        raise TypeError("a header is a pair: a name, and text, bytes or None")
    return pairs


@asynccontextmanager
async def connected(
    cluster: Cluster, topic: str
) -> AsyncIterator[Callable[[list[Outgoing]], Awaitable[Mapping[int, Exception]]]]:
    with closing(Sender(cluster, topic)) as sender:
        yield sender.send


class Sender:
    """A producer in a thread. Neither is made before there is something to send."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self._cluster = cluster
        self._topic = topic
        self._thread: ClientThread | None = None
        self._producer: Any = None
        self._trouble: KafkaError | None = None
        self._error: KafkaError | None = None
        self._has_sent = self._is_closed = False
        self._warnings = RareWarnings(log)

    async def send(self, records: list[Outgoing]) -> dict[int, KafkaError]:
        """Returns once Kafka has answered for them all, with the errors by position."""
        self._thread = self._thread or ClientThread("kafka producer")
        return await self._thread.call(self._send, records)

    def close(self) -> None:
        self._is_closed = True
        if self._thread is not None:
            self._thread.submit(self._discard_producer)
            self._thread.close()

    def _discard_producer(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.purge()
            producer.poll(0)

    def _send(self, records: list[Outgoing]) -> dict[int, KafkaError]:
        producer, topic = self._producer or self._connect(), self._topic
        failures: dict[int, Any] = {}

        def report(position: int, error: Any, _message: object) -> None:
            if error is not None:
                failures[position] = error

        for position, (value, key, headers) in enumerate(records):
            while True:
                try:
                    on_delivery = partial(report, position)
                    producer.produce(
                        topic, value, key, on_delivery=on_delivery, headers=headers or None
                    )
                except BufferError:
                    if len(producer):  # its queue is full
                        producer.flush(_POLL_SECONDS)
                        self._check()
                        continue
                    raise KafkaError("a record is larger than the producer's queue") from None
                except KafkaException as error:
                    failures[position] = error.args[0]
                break
        while producer.flush(_POLL_SECONDS):
            self._check()
        self._has_sent |= len(failures) < len(records)
        # The one that caused a batch to fail cannot be told from the rest, so they share an error.
        causes = {error.name(): self._explain(error) for error in failures.values()}
        return {position: causes[error.name()] for position, error in failures.items()}

    def _connect(self) -> Any:
        milliseconds = max(1, round(self._cluster.timeout * 1000))
        defaults = {
            "enable.idempotence": True,  # so retries keep their order, and all replicas confirm
            "message.timeout.ms": milliseconds,
            "topic.metadata.propagation.max.ms": milliseconds // 2,
            "partitioner": "murmur2_random",  # a key goes where the Java client would send it
        }
        if "delivery.timeout.ms" in self._cluster.config:  # another name for it
            del defaults["message.timeout.ms"]
        self._producer = self._cluster.client(Producer, defaults, {"error_cb": self._on_error})
        return self._producer

    def _check(self) -> None:
        if self._error is not None:
            raise self._error
        if self._is_closed:
            raise KafkaUnavailable("the stage has ended")

    def _on_error(self, error: Any) -> None:
        explained = self._cluster.explain(error)
        if error.fatal() or not (self._has_sent or isinstance(explained, KafkaUnavailable)):
            self._error = explained
        elif explained.code != "_ALL_BROKERS_DOWN":
            self._trouble = explained
        else:
            reason = str(self._trouble or explained)
            self._warnings.warn("Kafka is unavailable, and will be tried again", reason=reason)

    def _explain(self, error: Any) -> KafkaError:
        if error.name() == "_MSG_TIMED_OUT" and self._trouble is not None:
            return KafkaUnavailable(str(self._trouble), self._trouble.code)
        return self._cluster.explain(error, f"topic {self._topic}")
