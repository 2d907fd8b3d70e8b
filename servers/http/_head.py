"""The head of a reply. Every header that the server sends is checked here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import time
from typing import Any

Fields = Sequence[tuple[bytes, bytes]]

TOKEN = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %b\r\n" % (n, _PHRASES.get(n, b"")) for n in range(100, 600)}
_STATUS_FIELDS = {n: (b":status", b"%d" % n) for n in _STATUS_LINES}
_SET_BY_SERVER = frozenset({b"connection", b"content-length", b"date", b"transfer-encoding"})
# These are about one HTTP/1.1 connection (RFC 9113 section 8.2.2).
_NOT_IN_HTTP2 = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
)
_NOTABLE = _SET_BY_SERVER | _NOT_IN_HTTP2
_NAMES: dict[bytes, bytes] = {}
_MAX_NAMES = 1024


class Head:
    """A status and header fields, checked and rendered. Raises ValueError or TypeError.

    It is `ordinary` if it has a body, and leaves Date and Connection to the server.
    """

    __slots__ = (
        "_block", "_is_for_any_version", "bodiless", "closes", "dated", "fields", "length",
        "ordinary", "status",
    )  # fmt: skip

    def __init__(self, status: int, *fields: tuple[bytes, bytes], upgrade: bool = False) -> None:
        if not (200 <= status <= 599 or upgrade):
            raise ValueError(f"{status} is not a final HTTP status")
        self.status = int(status)
        self.length: int | None = None
        self.closes = self.dated = False
        self.bodiless = bodiless = status in (101, 204, 205, 304)
        self._block, self._is_for_any_version = b"", True
        self.fields: list[tuple[bytes, bytes]] = []
        kept = self.fields
        # The values are checked together, and not remembered: many are never sent twice.
        values = b""
        for name, value in fields:
            try:
                values += value
                if (notable := _NAMES.get(name)) is None:
                    notable = _learn_name(name)
            except TypeError:
                raise TypeError(
                    f"the header {name!r} must have bytes for its name and value"
                ) from None
            if notable:
                self._note(name, notable, value.strip())
            else:
                kept.append((name, value.strip()))
        if CONTROL.search(values):
            name = next(name for name, value in fields if CONTROL.search(value))
            raise ValueError(f"the value of the header {name!r} holds a control character")
        if status == 205:  # unlike the other bodiless replies, it is not taken to be empty
            kept.append((b"content-length", b"0"))
        self.ordinary = not (bodiless or self.closes or self.dated)

    def _note(self, name: bytes, lowered: bytes, value: bytes) -> None:
        """Take in what a field says about framing, and keep what is to be sent of it."""
        if lowered == b"content-length":
            repeated = self.length is not None
            if not value.isdigit() or (repeated and self.length != int(value)):
                raise ValueError(f"Content-Length {value!r} is invalid or contradicts another")
            self.length = int(value)
            if not (repeated or self.status in (101, 204, 205)):
                self.fields.append((name, value))
        elif lowered == b"date":
            self.dated = True
            self.fields.append((name, value))
        elif lowered != b"transfer-encoding":
            self._is_for_any_version = False
            values = [value]
            if lowered == b"connection" and b"close" in map(bytes.strip, value.lower().split(b",")):
                self.closes, values = True, _other_options(value)
            self.fields += [(name, each) for each in values]

    def for_http1(self) -> bytes:
        """The status line and the fields."""
        if not self._block:
            self._block = _STATUS_LINES[self.status] + rendered(self.fields)
        return self._block

    def for_http2(self, common: Fields) -> list[tuple[bytes, bytes]]:
        fields = self.fields if self._is_for_any_version else _for_http2(self.fields)
        return [_STATUS_FIELDS[self.status], *fields, *common]

    def without_length(self) -> "Head":
        fields = [field for field in self.fields if field[0].lower() != b"content-length"]
        return Head(self.status, *fields)


def rendered(fields: Fields) -> bytes:
    return b"\r\n".join(map(b": ".join, fields)) + b"\r\n" if fields else b""


def _for_http2(fields: Fields) -> list[tuple[bytes, bytes]]:
    return [field for field in fields if field[0].lower() not in _NOT_IN_HTTP2]


def checked_trailers(fields: Iterable[Any]) -> Fields:
    """Raises as `Head` does. Fields that could change the framing are left out."""
    kept = Head(200, *map(frozen_pair, fields)).fields
    return [field for field in kept if field[0].lower() not in _NOTABLE]


def _other_options(connection: bytes) -> list[bytes]:
    """Those of a Connection field that are not about persistence, which `Framing` states."""
    options = map(bytes.strip, connection.split(b","))
    return [option for option in options if option.lower() not in (b"", b"close", b"keep-alive")]


def _learn_name(name: bytes) -> bytes:
    """The name in lower case, if the server has a say in that field; or else nothing."""
    if not TOKEN.fullmatch(name):
        raise ValueError(f"{name!r} is not a valid header name")
    if len(_NAMES) >= _MAX_NAMES:
        _NAMES.clear()
    _NAMES[name] = known = name.lower() if name.lower() in _NOTABLE else b""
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
    # Only text is sure to be sent as any equal value would be: 1 equals True, and objects change.
    for value in headers.values():
        if type(value) is not str:
            return _text_head(status, *headers.items())
    return _known_text_head(status, *headers.items())


def _text_head(status: int, *headers: tuple[str, object]) -> Head:
    # A stage that sets "Content-Type" means to replace "content-type".
    latest = {name.lower(): values for name, values in headers}
    fields = [
        (name.encode("latin-1"), value if type(value) is bytes else str(value).encode("latin-1"))
        for name, values in latest.items()
        for value in map(_frozen, values if isinstance(values, list) else [values])
    ]
    return Head(status, *fields)


_known_text_head = lru_cache(256)(_text_head)


class CommonFields:
    """What the server adds to every reply. Raises ValueError for `headers` that it cannot add."""

    def __init__(self, headers: Iterable[tuple[str, str]]) -> None:
        fields = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers]
        if taken := _SET_BY_SERVER.intersection(name for name, _ in fields):
            raise ValueError(f"the server sets the header {min(taken).decode()} for each reply")
        fields = Head(200, *fields).fields
        self.undated, self._undated_fields = rendered(fields), _for_http2(fields)
        self._from = self._until = 0.0
        self._dated, self._dated_fields = b"", self._undated_fields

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
        if not self._from <= time() < self._until:
            self._renew()
        return self._dated

    def for_http2(self, has_date: bool) -> Fields:
        if has_date:
            return self._undated_fields
        if not self._from <= time() < self._until:
            self._renew()
        return self._dated_fields

    def _renew(self) -> None:
        now = time()
        self._from, self._until = now // 1, now // 1 + 1
        date = [(b"date", formatdate(now, usegmt=True).encode())]
        self._dated, self._dated_fields = self.undated + rendered(date), self._undated_fields + date
