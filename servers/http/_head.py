"""The head of a reply. Every header that the server sends is checked here."""

import re
from collections.abc import Iterable, Mapping
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import time
from typing import Any

TOKEN = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %b\r\n" % (n, _PHRASES.get(n, b"")) for n in range(100, 600)}
_NOTABLE = frozenset({b"connection", b"content-length", b"date", b"transfer-encoding"})
_NAMES: dict[bytes, tuple[bytes, bytes | None]] = {}
_MAX_NAMES = 1024


class Head:
    """A status and header fields, checked and rendered. Raises ValueError or TypeError.

    It is `ordinary` if it has a body, and leaves Date and Connection to the server.
    """

    __slots__ = ("block", "bodiless", "closes", "dated", "length", "ordinary", "status")

    def __init__(self, status: int, *fields: tuple[bytes, bytes], upgrade: bool = False) -> None:
        if not (200 <= status <= 599 or upgrade):
            raise ValueError(f"{status} is not a final HTTP status")
        self.status = int(status)
        self.length: int | None = None
        self.closes = self.dated = False
        self.bodiless = bodiless = status in (101, 204, 205, 304)
        lines = [_STATUS_LINES[status]]
        # The values are checked together, and not remembered: many are never sent twice.
        values = b""
        for name, value in fields:
            try:
                values += value
                start, notable = _NAMES.get(name) or _learn_name(name)
            except TypeError:
                raise TypeError(
                    f"the header {name!r} must have bytes for its name and value"
                ) from None
            if notable is None:
                lines += start, value.strip(), b"\r\n"
            else:
                for each in self._note(notable, value.strip()):
                    lines += start, each, b"\r\n"
        if CONTROL.search(values):
            name = next(name for name, value in fields if CONTROL.search(value))
            raise ValueError(f"the value of the header {name!r} holds a control character")
        if status == 205:  # unlike the other bodiless replies, it is not taken to be empty
            lines.append(b"content-length: 0\r\n")
        self.block = b"".join(lines)
        self.ordinary = not (bodiless or self.closes or self.dated)

    def _note(self, name: bytes, value: bytes) -> list[bytes]:
        """Take in what a field says about framing. Returns the values to send for it."""
        if name == b"content-length":
            repeated = self.length is not None
            if not value.isdigit() or (repeated and self.length != int(value)):
                raise ValueError(f"Content-Length {value!r} is invalid or contradicts another")
            self.length = int(value)
            return [] if repeated or self.status in (101, 204, 205) else [value]
        if name == b"connection" and b"close" in map(bytes.strip, value.lower().split(b",")):
            self.closes = True
            return _other_options(value)
        self.dated |= name == b"date"
        return [] if name == b"transfer-encoding" else [value]


def _other_options(connection: bytes) -> list[bytes]:
    """Those of a Connection field that are not about persistence, which `Framing` states."""
    options = map(bytes.strip, connection.split(b","))
    return [option for option in options if option.lower() not in (b"", b"close", b"keep-alive")]


def _learn_name(name: bytes) -> tuple[bytes, bytes | None]:
    """How its line starts; and itself in lower case, if the server has a say in that field."""
    if not TOKEN.fullmatch(name):
        raise ValueError(f"{name!r} is not a valid header name")
    if len(_NAMES) >= _MAX_NAMES:
        _NAMES.clear()
    _NAMES[name] = known = name + b": ", name.lower() if name.lower() in _NOTABLE else None
    return known


# A server sends the same few heads over and over.
_known_head = lru_cache(256)(Head)


def head_from_pairs(status: int, fields: Iterable[Any]) -> Head:
    if type(fields) is list:
        try:
            return _known_head(status, *fields)
        except TypeError:
            pass  # pairs may be lists, which have no hash
    pairs = [*map(tuple, fields)]
    try:
        return _known_head(status, *pairs)
    except TypeError:
        return _known_head(status, *map(frozen_pair, pairs))


def frozen_pair(pair: Iterable[object]) -> tuple[Any, ...]:
    """An app's header, with bytes in place of any bytearray."""
    return tuple(map(_frozen, pair))


def _frozen(part: object) -> object:
    return bytes(part) if isinstance(part, bytearray) else part


def head_from_text(status: int, headers: Mapping[str, Any]) -> Head:
    try:
        return _known_text_head(status, *headers.items())
    except TypeError:
        return _known_text_head.__wrapped__(status, *headers.items())


@lru_cache(256)
def _known_text_head(status: int, *headers: tuple[str, object]) -> Head:
    # A stage that sets "Content-Type" means to replace "content-type".
    latest = {name.lower(): values for name, values in headers}
    fields = [
        (name.encode("latin-1"), value if type(value) is bytes else str(value).encode("latin-1"))
        for name, values in latest.items()
        for value in map(_frozen, values if isinstance(values, list) else [values])
    ]
    return Head(status, *fields)


class CommonFields:
    """What the server adds to every reply. Raises ValueError for `headers` that it cannot add."""

    def __init__(self, headers: Iterable[tuple[str, str]]) -> None:
        fields = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers]
        if taken := _NOTABLE.intersection(name for name, _ in fields):
            raise ValueError(f"the server sets the header {min(taken).decode()} for each reply")
        self.undated = Head(200, *fields).block.removeprefix(_STATUS_LINES[200])
        self._from = self._until = 0.0
        self._dated = b""

    def busy(self) -> bytes:
        """The whole reply to a client for whose connection there is no room."""
        fields = b"retry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
        return _STATUS_LINES[503] + self.undated + fields

    def not_tls(self) -> bytes:
        """The whole reply to plain HTTP on a port for HTTPS."""
        body = b"Bad Request: this port speaks HTTPS, and the request was plain HTTP\n"
        fields = b"content-type: text/plain\r\ncontent-length: %d\r\n" % len(body)
        return _STATUS_LINES[400] + self.undated + fields + b"connection: close\r\n\r\n" + body

    def dated(self) -> bytes:
        """The fields with Date, which is rendered once a second."""
        now = time()
        if not self._from <= now < self._until:
            self._from, self._until = now // 1, now // 1 + 1
            self._dated = self.undated + b"date: %b\r\n" % formatdate(now, usegmt=True).encode()
        return self._dated
