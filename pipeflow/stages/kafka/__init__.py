"""Stages that read and write Kafka topics. See docs/kafka.md."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, Never

from typing_extensions import TypeVar

from ...extend import (
    Codec,
    Delay,
    Delivery,
    Work,
    builtin,
    check_broker_stage,
    codec_of,
    require_plain,
)
from .cluster import Cluster, KafkaError, KafkaUnavailable
from .message import Message

__all__ = ["Codec", "KafkaError", "KafkaUnavailable", "Message", "kafkaread", "kafkawrite"]

T = TypeVar("T", default=Any)

_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")


def _check_topic(name: str, what: str) -> None:
    if not _TOPIC.fullmatch(name):
        raise ValueError(f"the {what} is up to 249 letters, digits, dots, hyphens and underscores")


@builtin(
    "KAFKAREAD",
    inputs=0,
    acknowledges=True,
    ends=lambda *args, once=False, **options: once,
    secret=True,
)
def kafkaread(
    servers: str,
    topic: str,
    group: str,
    *,
    codec: Codec[T] | str = "text",
    envelope: bool = False,
    key_order: bool = False,
    start: Literal["earliest", "latest"] = "earliest",
    once: bool = False,
    attempts: int = 5,
    backoff: float = 1.0,
    dead: str | None = None,
    batch: int = 1000,
    window: int = 10_000,
    timeout: float = 30.0,
    config: Mapping[str, Any] | str | None = None,
) -> Work[Any, T]:
    """Write this consumer's share of a Kafka topic. An offset is committed when it is finished.

    Delivery is at least once, and many records of a partition may be under way. A new group reads
    from `start`. A record that fails is tried again after `backoff` seconds, doubled each time.
    After `attempts` it goes to the topic `dead`, by default TOPIC.dead. With `envelope`, each
    record is a `Message`, which also has the key, headers, partition and offset. With `key_order`,
    a record waits until the one before it with its key is finished or a dead letter. `config` has
    librdkafka's settings, or names a file of them. It needs the kafka extra.

    Syntax:
        KAFKAREAD servers topic group [codec={text, bytes, json}] [envelope=yes]
            [start={earliest, latest}] [once=yes] [attempts=n] [backoff=seconds] [dead=topic]
            [key_order=yes] [batch=n] [window=n] [timeout=seconds] [config=file]

    Example:
        kafkaread 127.0.0.1:9092 jobs printers | console
    """
    cluster = Cluster.at(servers, config, timeout)
    delivery = Delivery(
        decode=codec_of(codec).decode,
        once=once,
        attempts=attempts,
        backoff=backoff,
        batch=batch,
        window=window,
        timeout=timeout,
    )
    dead = f"{topic}.dead" if dead is None else dead
    if dead == topic:
        raise ValueError("dead must name another topic, or a bad record would go round for ever")
    if start not in ("earliest", "latest"):
        raise ValueError("start is earliest or latest")
    check_broker_stage("confluent_kafka", "kafka", timeout, topic=topic, group=group, dead=dead)
    _check_topic(topic, "topic")
    _check_topic(dead, "dead-letter topic")
    from ...extend import consume
    from .member import Membership
    from .reading import TopicSubscription

    membership = Membership(cluster, topic, group, start, batch, once)
    return consume(
        lambda: TopicSubscription(membership, dead, envelope=envelope, key_order=key_order),
        delivery,
    )


@builtin("KAFKAWRITE", delay=Delay.MAYBE_ANY, outputs=0, effects=True, secret=True)
def kafkawrite(
    servers: str,
    topic: str,
    *,
    key: Callable[[T], str | bytes | int | None] | str | None = None,
    codec: Codec[T] | str = "text",
    timeout: float = 30.0,
    config: Mapping[str, Any] | str | None = None,
) -> Work[T, Never]:
    """Add each record to a Kafka topic. It is finished when all in-sync replicas have it.

    `key` is a function of the record, or the name of one of its fields. Records with one key go to
    one partition, in order. A `Message` brings its own key and headers, and None is a tombstone.
    While Kafka is away the stage tries for `timeout` seconds, then fails. It needs the kafka extra.

    Syntax:
        KAFKAWRITE servers topic [key=field] [codec={text, bytes, json}] [timeout=seconds]
            [config=file]

    Example:
        literal fig| kafkawrite 127.0.0.1:9092 jobs
    """
    cluster, encode = Cluster.at(servers, config, timeout), codec_of(codec).encode
    if not (key is None or isinstance(key, str) or callable(key)):
        raise TypeError("key is a function of the record, or the name of a field")
    require_plain(key, "key")
    check_broker_stage("confluent_kafka", "kafka", timeout, topic=topic)
    _check_topic(topic, "topic")
    from ...extend import publish
    from .writing import connected, preparer

    return publish("kafkawrite", preparer(encode, key), lambda: connected(cluster, topic))
