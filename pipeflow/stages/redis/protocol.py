"""Commands as bytes, and bytes as replies. Only this module imports hiredis."""

from typing import Any, Final

import hiredis

Argument = bytes | str | int

INCOMPLETE: Final = object()


class Refusal(Exception):
    """Redis has answered with an error."""


class NotRedis(Exception):
    """What has come is not in Redis's protocol."""


def pack(words: tuple[Argument, ...]) -> bytes:
    return hiredis.pack_command(words)  # type: ignore[arg-type, no-any-return]  # its stub is wrong


class Reply:
    """One reply, as its bytes arrive."""

    def __init__(self) -> None:
        self._reader = hiredis.Reader(
            protocolError=NotRedis, replyError=Refusal, notEnoughData=INCOMPLETE
        )

    def feed(self, data: bytes) -> Any:
        """Returns the reply, or `INCOMPLETE`."""
        self._reader.feed(data)
        if isinstance(reply := self._reader.gets(), Refusal):
            raise reply
        return reply
