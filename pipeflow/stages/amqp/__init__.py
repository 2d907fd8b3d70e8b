"""Stages that read RabbitMQ's queues and write to its exchanges. See docs/rabbitmq.md."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Never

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
from .message import Message
from .server import AmqpError, AmqpUnavailable, Unroutable, check_name, server_at

if TYPE_CHECKING:
    import ssl

__all__ = [
    "AmqpError",
    "AmqpUnavailable",
    "Codec",
    "Message",
    "Unroutable",
    "amqpread",
    "amqpwrite",
]

T = TypeVar("T", default=Any)


@builtin(
    "AMQPREAD",
    inputs=0,
    acknowledges=True,
    ends=lambda *args, once=False, **options: once,
    secret=True,
)
def amqpread(
    url: str,
    queue: str,
    *,
    codec: Codec[T] | str = "text",
    envelope: bool = False,
    declare: Literal["no", "classic", "quorum"] = "no",
    once: bool = False,
    attempts: int = 5,
    backoff: float = 1.0,
    dead: str | None = None,
    prefetch: int | None = None,
    batch: int = 1000,
    window: int = 10_000,
    timeout: float = 30.0,
    tls: "ssl.SSLContext | None" = None,
) -> Work[Any, T]:
    """Write this consumer's share of a RabbitMQ queue. A message is acknowledged when finished.

    Delivery is at least once. With `declare`, a missing queue is made. A message that fails is
    tried again after `backoff` seconds, doubled each time. After `attempts` it goes to the queue
    `dead`, by default QUEUE.dead. With `envelope`, each record is a `Message`, which also has the
    routing key and properties. With `once`, the stage ends when the queue is empty. It needs the
    amqp extra.

    Syntax:
        AMQPREAD url queue [codec={text, bytes, json}] [envelope=yes] [declare={classic, quorum}]
            [once=yes] [attempts=n] [backoff=seconds] [dead=queue] [prefetch=n] [batch=n]
            [window=n] [timeout=seconds]

    Example:
        amqpread amqp://127.0.0.1 jobs | console
    """
    server = server_at(url, tls)
    dead = f"{queue}.dead" if dead is None else dead
    if dead == queue:
        raise ValueError("dead must name another queue, or a bad message would go round for ever")
    if declare not in ("no", "classic", "quorum"):
        raise ValueError("declare is no, classic or quorum")
    if prefetch is not None and not 1 <= prefetch <= 65_535:
        raise ValueError("prefetch is from 1 to 65,535")
    delivery = Delivery(
        decode=codec_of(codec).decode,
        once=once,
        attempts=attempts,
        backoff=backoff,
        batch=batch,
        window=min(window, prefetch or window),
        timeout=timeout,
    )
    check_broker_stage("pika", "amqp", timeout, queue=queue, dead=dead)
    check_name(dead, "dead-letter queue")
    check_name(queue, "queue")
    from ...extend import consume
    from .reading import QueueSubscription, Settings

    settings = Settings(server, queue, dead, declare, prefetch, envelope, timeout)
    return consume(lambda: QueueSubscription(settings), delivery)


@builtin("AMQPWRITE", delay=Delay.MAYBE_ANY, outputs=0, effects=True, secret=True)
def amqpwrite(
    url: str,
    routing_key: str | Callable[[T], str],
    exchange: str = "",
    *,
    codec: Codec[T] | str = "text",
    mandatory: bool = True,
    timeout: float = 30.0,
    tls: "ssl.SSLContext | None" = None,
) -> Work[T, Never]:
    """Publish each record to RabbitMQ, as a persistent message. It is finished when confirmed.

    With no exchange, the routing key is the name of a queue. It may be a function of the record.
    A message that reaches no queue is an error, unless `mandatory` is off. While the broker is
    away the stage tries for `timeout` seconds, then fails. It needs the amqp extra.

    Syntax:
        AMQPWRITE url routing_key [exchange] [codec={text, bytes, json}] [mandatory=no]
            [timeout=seconds]

    Example:
        literal fig| amqpwrite amqp://127.0.0.1 jobs
    """
    server, encode = server_at(url, tls), codec_of(codec).encode
    require_plain(routing_key, "routing_key")
    if not callable(routing_key):
        check_name(routing_key, "routing key")
    check_name(exchange, "exchange")
    check_broker_stage("pika", "amqp", timeout)
    from ...extend import publish
    from .writing import Writer

    content_type = {"json": "application/json", "text": "text/plain"}.get(str(codec))
    writer = Writer(server, exchange, routing_key, encode, content_type, mandatory, timeout)
    return publish("amqpwrite", writer.prepare, writer.connected)
