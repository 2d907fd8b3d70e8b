"""Commands as bytes, and bytes as replies. Only this module imports coredis, for its parser."""

from typing import Any, Final

from coredis.exceptions import InvalidResponse
from coredis.parser import NotEnoughData, Parser

Argument = bytes | str | int

INCOMPLETE: Final = object()


class Refusal(Exception):
    """Redis has answered with an error."""


class NotRedis(Exception):
    """What has come is not in Redis's protocol."""


def pack(words: tuple[Argument, ...]) -> bytes:
    encoded = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    strings = [b"$%d\r\n%b\r\n" % (len(word), word) for word in encoded]
    return b"".join([b"*%d\r\n" % len(words), *strings])


class Reply:
    """One reply, as its bytes arrive."""

    def __init__(self) -> None:
        self._parser = Parser()
        self._start = b""  # the parser would take an error's code off it

    def feed(self, data: bytes) -> Any:
        """Returns the reply, or `INCOMPLETE`."""
        self._start = self._start + data if self._start.startswith(b"-") else self._start or data
        self._parser.feed(data)
        try:
            parsed = self._parser.parse()
        except (InvalidResponse, ValueError):
            raise NotRedis from None
        if isinstance(parsed, NotEnoughData):
            return INCOMPLETE
        if self._start.startswith(b"-"):
            raise Refusal(self._start[1:-2].decode(errors="replace"))
        return parsed[1]
