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
# Makes control characters the only bytes that are not ASCII, which is quicker than a search.
_MARK_CONTROLS = bytes(0xFF if CONTROL.match(bytes([byte])) else 0 for byte in range(256))
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %b\r\n" % (n, _PHRASES.get(n, b"")) for n in range(100, 600)}
_STATUS_FIELDS = {n: (b":status", b"%d" % n) for n in _STATUS_LINES}
_SET_BY_SERVER = frozenset({b"connection", b"content-length", b"date", b"transfer-encoding"})
# These are about one HTTP/1.1 connection (RFC 9113 section 8.2.2).
_NOT_IN_HTTP2 = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
)
_NOT_IN_TRAILERS = _SET_BY_SERVER | _NOT_IN_HTTP2
_BODILESS = (101, 204, 205, 304)


class _Layout:
    """What a status and the names of the fields settle. Replies share it, whatever their values.

    It is `usual` if every field is to be sent as it is, in both versions of HTTP.
    """

    __slots__ = ("dated", "length_at", "lowered", "names", "template", "usual")

    def __init__(self, status: int, *names: bytes) -> None:
        for name in names:
            if not TOKEN.fullmatch(name):
                raise ValueError(f"{name!r} is not a valid header name")
        self.names = names
        self.lowered = lowered = [name.lower() for name in names]
        self.dated = b"date" in lowered
        lengths = lowered.count(b"content-length")
        self.length_at = lowered.index(b"content-length") if lengths else None
        self.usual = lengths < 2 and status not in _BODILESS and _NOT_IN_HTTP2.isdisjoint(lowered)
        fields = [(name.replace(b"%", b"%%"), b"%b") for name in names]
        self.template = _STATUS_LINES[status] + rendered(fields)


_layout = lru_cache(256)(_Layout)


class Head:
    """A status and header fields, checked. Raises ValueError or TypeError.

    It is `ordinary` if it has a body, and leaves Date and Connection to the server.
    """

    __slots__ = (
        "_block", "_for_http2", "_layout", "_values", "bodiless", "closes", "dated", "length",
        "ordinary", "status",
    )  # fmt: skip

    def __init__(self, status: int, *fields: tuple[bytes, bytes], upgrade: bool = False) -> None:
        if not (200 <= status <= 599 or upgrade):
            raise ValueError(f"{status} is not a final HTTP status")
        self.status = int(status)
        names, values = zip(*fields) if fields else ((), ())  # noqa: B905 (`strict` is slow)
        try:
            self._layout = layout = _layout(status, *names)
            is_clean = b"".join(values).translate(_MARK_CONTROLS).isascii()
            self._values = stripped = (*map(bytes.strip, values),)
        except TypeError:
            name = next(field[0] for field in fields if {*map(type, field)} != {bytes})
            raise TypeError(f"the header {name!r} must have bytes for its name and value") from None
        if not is_clean:
            name = next(name for name, value in fields if CONTROL.search(value))
            raise ValueError(f"the value of the header {name!r} holds a control character")
        if layout.length_at is None:
            self.length = None
        elif (length := stripped[layout.length_at]).isdigit():
            self.length = int(length)
        else:
            raise ValueError(f"Content-Length {length!r} is invalid")
        self.closes = self.bodiless = False
        self.dated, self.ordinary = layout.dated, not layout.dated
        self._block = b""
        self._for_http2 = fields if layout.usual and stripped == values else None
        if not layout.usual:
            self._sift()

    def _sift(self) -> None:
        """Take in what the fields say about framing, and keep only what is to be sent of them."""
        layout, kept = self._layout, []
        for at, (name, value) in enumerate(self.fields):
            match layout.lowered[at]:
                case b"content-length":
                    if not value.isdigit() or int(value) != self.length:
                        raise ValueError(f"Content-Length {value!r} contradicts another")
                    if at == layout.length_at and self.status not in (101, 204, 205):
                        kept.append((name, value))
                case b"connection" if b"close" in map(bytes.strip, value.lower().split(b",")):
                    self.closes = True
                    kept += [(name, option) for option in _other_options(value)]
                case b"transfer-encoding":
                    pass
                case _:
                    kept.append((name, value))
        if self.status == 205:  # unlike the other bodiless replies, it is not taken to be empty
            kept.append((b"content-length", b"0"))
        self._layout = _layout(self.status, *(name for name, _ in kept))
        self._values = tuple(value for _, value in kept)
        self.bodiless = self.status in _BODILESS
        self.ordinary = not (self.bodiless or self.closes or self.dated)

    @property
    def fields(self) -> list[tuple[bytes, bytes]]:
        return [*zip(self._layout.names, self._values, strict=True)]

    def for_http1(self) -> bytes:
        """The status line and the fields."""
        if not self._block:
            self._block = self._layout.template % self._values
        return self._block

    def for_http2(self, common: "CommonFields", size: int | None) -> Fields:
        """All the fields. `size` is that of the body, if it is known."""
        fields = [
            _STATUS_FIELDS[self.status],
            *(self._for_http2 or _for_http2(self.fields)),
            *common.for_http2(self.dated),
        ]
        if self.length is None and size is not None and not self.bodiless:
            fields.append((b"content-length", b"%d" % size))
        return fields

    def without_length(self) -> "Head":
        fields = [field for field in self.fields if field[0].lower() != b"content-length"]
        return Head(self.status, *fields)


def rendered(fields: Fields) -> bytes:
    return b"".join([b"%b: %b\r\n" % field for field in fields])


def _for_http2(fields: Fields) -> list[tuple[bytes, bytes]]:
    return [field for field in fields if field[0].lower() not in _NOT_IN_HTTP2]


def checked_trailers(fields: Iterable[Any]) -> Fields:
    """Raises as `Head` does. Fields that could change the framing are left out."""
    kept = Head(200, *map(frozen_pair, fields)).fields
    return [field for field in kept if field[0].lower() not in _NOT_IN_TRAILERS]


def _other_options(connection: bytes) -> list[bytes]:
    """Those of a Connection field that are not about persistence, which `Framing` states."""
    options = map(bytes.strip, connection.split(b","))
    return [option for option in options if option.lower() not in (b"", b"close", b"keep-alive")]


# A server sends the same few heads over and over. To remember more slows heads that all differ.
_known_head = lru_cache(32)(Head)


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
