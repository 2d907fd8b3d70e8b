"""Stages that carry records between machines, through Redis Streams. See docs/redis.md."""

import os
import re
from typing import TYPE_CHECKING, Any, Never

from typing_extensions import TypeVar

from ...extend import Codec, Delay, Delivery, Work, builtin, check_broker_stage, codec_of
from .server import RedisError, RedisUnavailable, server_at

if TYPE_CHECKING:
    import ssl

__all__ = ["Codec", "RedisError", "RedisUnavailable", "redisappend", "redisread"]

T = TypeVar("T", default=Any)

_START = re.compile(r"\$|[0-9]{1,19}(-[0-9]{1,19})?")


@builtin(
    "REDISREAD",
    inputs=0,
    acknowledges=True,
    ends=lambda *args, once=False, **options: once,
    secret=True,
)
def redisread(
    url: str,
    stream: str,
    group: str,
    consumer: str | None = None,
    *,
    codec: Codec[T] | str = "text",
    field: str = "data",
    start: str = "0",
    once: bool = False,
    attempts: int = 5,
    backoff: float = 1.0,
    dead: str | None = None,
    claim_after: float = 30.0,
    batch: int = 1000,
    window: int = 10_000,
    timeout: float = 30.0,
    tls: "ssl.SSLContext | None" = None,
) -> Work[Any, T]:
    """Write this consumer's share of a Redis stream. Each entry is acknowledged when finished.

    Delivery is at least once. A missing group is made, and reads after `start`: 0 for every entry,
    $ for new ones. An entry that fails is tried again after `backoff` seconds, doubled each time.
    After `attempts` it goes to the stream `dead`, by default STREAM:dead. The entries of a consumer
    that has been silent for `claim_after` seconds are taken over. With `once`, the stage ends when
    nothing more is due. It needs the redis extra.

    Syntax:
        REDISREAD url stream group [consumer] [codec={text, bytes, json}] [field=name] [start=id]
            [once=yes] [attempts=n] [backoff=seconds] [dead=stream] [claim_after=seconds]
            [batch=n] [window=n] [timeout=seconds]

    Example:
        redisread redis://127.0.0.1 jobs printers | console
    """
    server = server_at(url, tls)
    delivery = Delivery(
        decode=codec_of(codec).decode,
        once=once,
        attempts=attempts,
        backoff=backoff,
        batch=batch,
        window=window,
        timeout=timeout,
    )
    dead = f"{stream}:dead" if dead is None else dead
    if dead == stream:
        raise ValueError("dead must name another stream, or a bad entry would go round for ever")
    if not (isinstance(start, str) and _START.fullmatch(start)):
        raise ValueError("start is 0, $ or the id of an entry")
    if not 0.1 <= claim_after <= 86_400:
        raise ValueError("give a claim_after from 0.1 to 86,400 seconds")
    given = {"stream": stream, "group": group, "consumer": consumer, "field": field, "dead": dead}
    check_broker_stage("hiredis", "redis", timeout, **given)
    from ...extend import consume
    from .group import Names
    from .reading import StreamSubscription

    # Unique, since workers and machines run the same command line.
    name = consumer or f"{os.uname().nodename}-{os.getpid()}-{os.urandom(4).hex()}"
    if consumer and "PIPEFLOW_WORKER_NUMBER" in os.environ:
        name += f"-{os.getpid()}"  # not the number, which a worker shares with its successor
    names = Names(stream, group, name, dead)
    return consume(
        lambda: StreamSubscription(server, names, field, start, claim_after, timeout), delivery
    )


@builtin("REDISAPPEND", delay=Delay.MAYBE_ANY, outputs=0, effects=True, secret=True)
def redisappend(
    url: str,
    stream: str,
    *,
    codec: Codec[T] | str = "text",
    field: str = "data",
    maxlen: int | None = None,
    spare: bool = True,
    timeout: float = 30.0,
    tls: "ssl.SSLContext | None" = None,
) -> Work[T, Never]:
    """Add each record to a Redis stream, in order. It is finished when Redis has answered.

    While Redis is away the stage tries for `timeout` seconds, then fails. `maxlen` trims the stream
    to about that many entries, but spares all that some group has not finished, unless `spare` is
    off. It needs the redis extra.

    Syntax:
        REDISAPPEND url stream [codec={text, bytes, json}] [field=name] [maxlen=n [spare=no]]
            [timeout=seconds]

    Example:
        literal fig| redisappend redis://127.0.0.1 jobs
    """
    server, encode = server_at(url, tls), codec_of(codec).encode
    if not (spare if maxlen is None else 1 <= maxlen < 2**53):
        raise ValueError("maxlen must be at least 1, and spare=no needs it")
    check_broker_stage("hiredis", "redis", timeout, stream=stream, field=field)
    from ...extend import publish
    from .appending import Appender, Settings

    appender = Appender(Settings(server, stream, field, encode, maxlen, spare, timeout))
    return publish("redisappend", appender.prepare, appender.connected)
