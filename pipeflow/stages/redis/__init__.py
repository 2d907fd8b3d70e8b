"""Stages that carry records between machines, through Redis Streams. See docs/redis.md."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from math import inf
from sys import maxsize
from typing import TYPE_CHECKING, Any, Final, Generic, Never

from typing_extensions import TypeVar

from ...compose.calls.failures import Retry
from ...errors import SpecError
from ...extend import IO, Delay, Place, Placed, Sink, Work, builtin
from ...graph.declaration import DISCARD
from ...graph.graph import Port
from ...graph.steps import require_plain
from ..neighbours import downstream
from .server import RedisError, RedisUnavailable, server_at

if TYPE_CHECKING:
    import ssl

__all__ = ["Codec", "RedisError", "RedisUnavailable", "redisappend", "redisread"]

T = TypeVar("T", default=Any)

MAX_BATCH: Final = 10_000
MAX_BACKOFF: Final = 3600.0
_START = re.compile(r"\$|[0-9]{1,19}(-[0-9]{1,19})?")


@dataclass(frozen=True)
class Codec(Generic[T]):
    """How a record becomes the bytes of an entry, and back."""

    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]

    def __post_init__(self) -> None:
        require_plain(self.encode, "encode")
        require_plain(self.decode, "decode")


def _encode_text(record: str) -> bytes:
    if not isinstance(record, str):
        raise TypeError(f"a {type(record).__name__} is not text: give redisappend a codec")
    return record.encode()


def _codec(codec: Codec[Any] | str) -> Codec[Any]:
    if isinstance(codec, Codec):
        return codec
    if codec == "text":
        return Codec(_encode_text, bytes.decode)
    if codec == "bytes":
        return Codec(lambda record: memoryview(record).tobytes(), bytes)
    if codec == "json":
        import json

        encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
        return Codec(lambda record: encode(record).encode(), lambda data: json.loads(data.decode()))
    raise ValueError("the codec is text, bytes, json or, from Python, a Codec")


def _check(timeout: float, **names: str | None) -> None:
    for what, name in names.items():
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"the {what} must be a printable name")
    if not 0 < timeout < inf:
        raise ValueError("the timeout must be above 0")
    if find_spec("coredis") is None:
        raise ModuleNotFoundError(
            "the Redis stages need coredis: pip install '.[redis]'", name="coredis"
        )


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
    server, decode = server_at(url, tls), _codec(codec).decode
    dead = f"{stream}:dead" if dead is None else dead
    if dead == stream:
        raise ValueError("dead must name another stream, or a bad entry would go round for ever")
    if not (isinstance(start, str) and _START.fullmatch(start)):
        raise ValueError("start is 0, $ or the id of an entry")
    if not (attempts >= 1 and window >= 1 and 1 <= batch <= MAX_BATCH):
        raise ValueError(f"attempts, window and batch start at 1; batch goes up to {MAX_BATCH:,}")
    if not (0 <= backoff <= MAX_BACKOFF and 0.1 <= claim_after <= 86_400):
        raise ValueError("backoff is from 0 to 3,600 seconds, and claim_after from 0.1 to 86,400")
    _check(timeout, stream=stream, group=group, consumer=consumer, field=field, dead=dead)
    from .group import Names
    from .reading import Reader
    from .supply import Settings

    # Unique, since workers and machines run the same command line.
    name = consumer or f"{os.uname().nodename}-{os.getpid()}-{os.urandom(4).hex()}"
    settings = Settings(
        server=server,
        names=Names(stream, group, name, dead),
        field=field.encode(),
        decode=decode,
        start=start,
        once=once,
        retry=Retry(attempts, delay=backoff, max_delay=MAX_BACKOFF),
        claim_after=claim_after,
        batch=batch,
        window=window,
        timeout=timeout,
    )

    async def run(place: Place, io: IO[Any, T]) -> None:
        reader = place.node.outputs[0]
        if reader is None or (isinstance(reader, Port) and reader.node.call is DISCARD):
            raise SpecError("nothing reads the entries; to throw them away, add the stage hole")
        # Such a stage finishes no entry before it has had them all.
        needs_all = any(node.keeps_receipts for node in downstream(place))
        await Reader(
            io, place.node, replace(settings, window=maxsize) if needs_all else settings
        ).run()

    return Placed(lambda place: partial(run, place))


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
    server, encode = server_at(url, tls), _codec(codec).encode
    if not (spare if maxlen is None else 1 <= maxlen < 2**53):
        raise ValueError("maxlen must be at least 1, and spare=no needs it")
    _check(timeout, stream=stream, field=field)
    from .appending import Appender, Settings

    sink: Sink[T] = Appender(Settings(server, stream, field, encode, maxlen, spare, timeout)).sink()
    return sink
