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
# Changes a value only if it has a control character, which is quicker than a search.
_BLANK_CONTROLS = bytes(32 if CONTROL.match(bytes([byte])) else byte for byte in range(256))
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %b" % (n, _PHRASES.get(n, b"")) for n in range(100, 600)}
_STATUS_FIELDS = {n: (b":status", b"%d" % n) for n in _STATUS_LINES}
_SET_BY_SERVER = frozenset({b"connection", b"content-length", b"date", b"transfer-encoding"})
# These are about one HTTP/1.1 connection (RFC 9113 section 8.2.2).
_NOT_IN_HTTP2 = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
)
_NOT_IN_TRAILERS = _SET_BY_SERVER | _NOT_IN_HTTP2
_LENGTH = frozenset({b"content-length"})
_BODILESS = frozenset({101, 204, 205, 304})
_WITHOUT_LENGTH = frozenset({101, 204, 205})
_MAX_KNOWN_HEADS, _RUN_OF_NEW_HEADS = 128, 16
_MAX_PLAIN_NAMES = 1024
_plain_names: set[bytes] = set()  # those found to be valid, and to mean nothing to the server


class Head:
    """A status and header fields, checked. Raises ValueError or TypeError.

    `fields` has those that are to be sent. It is `ordinary` if it has a body, and leaves Date and
    all that concerns the connection to the server.
    """

    __slots__ = ("_block", "bodiless", "closes", "dated", "fields", "length", "ordinary", "status")

    def __init__(self, status: int, fields: Iterable[Any], upgrade: bool = False) -> None:
        if not (200 <= status <= 599 or upgrade):
            raise ValueError(f"{status} is not a final HTTP status")
        self.status = status if type(status) is int else int(status)
        self.length: int | None = None
        self.closes = self.dated = False
        self.bodiless = bodiless = status in _BODILESS
        self.ordinary = not bodiless
        self._block = b""
        kept: list[tuple[bytes, bytes]] = []
        self.fields = kept
        for name, value in fields:
            if type(name) is not bytes or type(value) is not bytes:
                self._add(name, value)
            elif name in _plain_names and value.strip().translate(_BLANK_CONTROLS) == value:
                kept.append((name, value))
            elif name == b"content-length" and self.length is None and value.isdigit():
                self.length = int(value)
                kept.append((name, value))
            else:
                self._add(name, value)
        if bodiless and status in _WITHOUT_LENGTH:
            self.fields = _without(kept, _LENGTH)
            if status == 205:  # unlike the other bodiless replies, it is not taken to be empty
                self.fields.append((b"content-length", b"0"))

    def _add(self, name: bytes, value: bytes) -> None:
        """Take in what any field says about framing, and keep what is to be sent of it."""
        if not (isinstance(name, bytes | bytearray) and isinstance(value, bytes | bytearray)):
            raise TypeError(f"the header {name!r} must have bytes for its name and value")
        if not TOKEN.fullmatch(name := bytes(name)):
            raise ValueError(f"{name!r} is not a valid header name")
        if CONTROL.search(value):
            raise ValueError(f"the value of the header {name!r} holds a control character")
        value = bytes(value).strip()
        match name.lower():
            case b"content-length":
                if not value.isdigit():
                    raise ValueError(f"Content-Length {value!r} is invalid")
                if self.length is not None:
                    if int(value) != self.length:
                        raise ValueError(f"Content-Length {value!r} contradicts another")
                    return
                self.length = int(value)
            case b"connection" if b"close" in map(bytes.strip, value.lower().split(b",")):
                self.closes, self.ordinary = True, False
                self.fields += [(name, option) for option in _other_options(value)]
                return
            case b"transfer-encoding":
                return
            case b"date":
                self.dated, self.ordinary = True, False
            case lowered if lowered in _NOT_IN_HTTP2:
                self.ordinary = False
            case _:
                if len(_plain_names) >= _MAX_PLAIN_NAMES:
                    _plain_names.clear()
                _plain_names.add(name)
        self.fields.append((name, value))

    def for_http1(self) -> bytes:
        """The status line and the fields."""
        if not self._block:
            lines = [_STATUS_LINES[self.status]]
            for field in self.fields:
                lines.append(b": ".join(field))
            lines.append(b"")
            self._block = b"\r\n".join(lines)
        return self._block

    def for_http2(self, common: "CommonFields", size: int | None) -> Fields:
        """All the fields. `size` is that of the body, if it is known."""
        own = self.fields if self.ordinary else _without(self.fields, _NOT_IN_HTTP2)
        fields = [_STATUS_FIELDS[self.status], *own, *common.for_http2(self.dated)]
        if self.length is None and size is not None and not self.bodiless:
            fields.append((b"content-length", b"%d" % size))
        return fields

    def without_length(self) -> "Head":
        return Head(self.status, _without(self.fields, _LENGTH))


def rendered(fields: Fields) -> bytes:
    return b"".join([b"%b: %b\r\n" % field for field in fields])


def _without(fields: Fields, names: frozenset[bytes]) -> list[tuple[bytes, bytes]]:
    return [field for field in fields if field[0].lower() not in names]


def checked_trailers(fields: Iterable[Any]) -> Fields:
    """Raises as `Head` does. Fields that could change the framing are left out."""
    return _without(Head(200, fields).fields, _NOT_IN_TRAILERS)


def _other_options(connection: bytes) -> list[bytes]:
    """Those of a Connection field that are not about persistence, which `Framing` states."""
    options = map(bytes.strip, connection.split(b","))
    return [option for option in options if option.lower() not in (b"", b"close", b"keep-alive")]


class _KnownHeads:
    """A server sends the same few heads over and over, or else heads that all differ.

    After a run of new ones, only one in seven is looked up, until one is found.
    """

    __slots__ = ("_heads", "_misses")

    def __init__(self) -> None:
        self._heads: dict[tuple[Any, ...], Head] = {}
        self._misses = 0

    def head(self, status: int, fields: Iterable[Any]) -> Head:
        self._misses = misses = self._misses + 1
        if misses > _RUN_OF_NEW_HEADS and misses % 7:
            return Head(status, fields)
        key = *fields, status
        try:
            head = self._heads.get(key)
        except TypeError:  # pairs may be lists, which have no hash
            return Head(status, key[:-1])
        if head is not None:
            self._misses = 0
            return head
        if len(self._heads) >= _MAX_KNOWN_HEADS:
            self._heads.clear()
        self._heads[key] = head = Head(status, key[:-1])
        return head


head_from_pairs = _KnownHeads().head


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
        (name.encode("latin-1"), _encoded(value))
        for name, values in latest.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return Head(status, fields)


def _encoded(value: object) -> bytes | bytearray:
    return value if isinstance(value, bytes | bytearray) else str(value).encode("latin-1")


_known_text_head = lru_cache(256)(_text_head)


class CommonFields:
    """What the server adds to every reply. Raises ValueError for `headers` that it cannot add."""

    def __init__(self, headers: Iterable[tuple[str, str]]) -> None:
        fields = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers]
        if taken := _SET_BY_SERVER.intersection(name for name, _ in fields):
            raise ValueError(f"the server sets the header {min(taken).decode()} for each reply")
        fields = Head(200, fields).fields
        self.undated, self._undated_fields = rendered(fields), _without(fields, _NOT_IN_HTTP2)
        self._from = self._until = 0.0
        self._dated, self._dated_fields = b"", self._undated_fields

    def busy(self) -> bytes:
        """The whole reply to a client for whose connection there is no room."""
        fields = b"retry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
        return Head(503, ()).for_http1() + self.undated + fields

    def not_tls(self) -> bytes:
        """The whole reply to plain HTTP on a port for HTTPS."""
        body = b"Bad Request: this port speaks HTTPS, and the request was plain HTTP\n"
        fields = b"content-type: text/plain\r\ncontent-length: %d\r\n" % len(body)
        end = b"connection: close\r\n\r\n"
        return b"".join((Head(400, ()).for_http1(), self.undated, fields, end, body))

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
