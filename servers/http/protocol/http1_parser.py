"""Bytes to requests, with no I/O. llhttp reads the syntax; the rules of RFC 9112 are added here."""

import re
from collections import deque

import httptools

from .._budget import Budget, Share
from .._head import TOKEN
from .._messages import Request, Upload
from .._proxies import Client, Proxies
from .._settings import Settings
from .checks import (
    BadRequest,
    check_body_size,
    check_head_size,
    checked_host,
    expects_continue,
    joined,
    size_of,
    target_too_long,
    tokens,
)

# Parsed input can take thirty times the room of its bytes, so limits are checked this often.
_SLICE = 4096
_ABSOLUTE_TARGET = re.compile(rb"(?i)https?://([^/?]+)/?(.*)")
_METHOD = re.compile(rb"[\r\n]*%b \S+ HTTP/" % TOKEN.pattern)
_FRAGMENT_MARK, _SLASH = b"#/"
_PUNCTUATION = 64  # more than a request line has, beside its target


class Parser:
    """The requests of one connection, from `client`, which may be one of `proxies`.

    Each joins `requests` when its head is complete, and its body collects in its `Upload`. While
    requests wait there, later bytes stay `unparsed`: feed it again when they have been taken.
    Bytes that follow a request which ends the connection are ignored. After a WebSocket
    handshake they are kept in `upgraded`.
    """

    __slots__ = (
        "_budget", "_fields", "_large", "_last", "_llhttp", "_proxies", "_raw", "_scheme",
        "_settings", "_share", "_skipped_body", "_unexplained", "_valid_host", "_websockets",
        "body_left", "client", "ended", "requests", "target", "unparsed", "upgraded", "upload",
    )  # fmt: skip

    def __init__(
        self,
        settings: Settings,
        budget: Budget,
        websockets: bool,
        client: Client | None = None,
        scheme: str = "http",
        proxies: Proxies | None = None,
    ) -> None:
        self.requests: deque[Request] = deque()
        self.upload: Upload | None = None  # the body that is arriving
        self.body_left = 0  # as far as it was declared
        self.ended = False
        self.unparsed = b""
        self.upgraded: bytes | None = None
        self.target = b""  # of the head that is arriving, or was refused
        self.client, self._scheme = client, scheme
        self._proxies = proxies if proxies is not None and proxies.includes(client) else None
        self._settings, self._budget, self._websockets = settings, budget, websockets
        self._raw = b""  # the slices that hold that head's first line
        self._fields: list[tuple[bytes, bytes]] = []
        self._valid_host = b""
        self._skipped_body = b""
        self._last = False  # whether the connection ends with the body that is arriving
        # Bytes fed since any came out as a request or a body: httptools buffers without limit.
        self._unexplained = 0
        # A head may have begun in a slice that is not counted there.
        self._large = min(_SLICE, settings.max_header_size - _SLICE)
        self._share: Share | None = None
        self._start()

    def _start(self) -> None:
        self._llhttp = httptools.HttpRequestParser(self)
        # Neither touches framing: versions and persistence are judged below.
        self._llhttp.set_dangerous_leniencies(lenient_version=True, lenient_keep_alive=True)

    def close(self) -> None:
        """Let go of what will never be used, and of the reference cycle."""
        del self._llhttp
        self.requests.clear()
        self._fields.clear()
        self.upload = self._share = None
        self._raw = self.unparsed = b""

    @property
    def method(self) -> str:
        """Of the head that is arriving, or was refused; "-" if it did not get that far."""
        return self._llhttp.get_method().decode() if self.target else "-"

    def feed(self, data: bytes) -> None:
        """Raises BadRequest. The requests before the bad one stay in `requests`."""
        if self._share is None and len(data) <= _SLICE:
            self._parse(data)
            if not self._unexplained:
                return
        else:
            data, at = self.unparsed + data, 0
            self.unparsed = b""
            while at < len(data) and not self.requests:
                size = max(_SLICE, self.body_left)
                self._parse(data[at : at + size])
                at += size
            self.unparsed = data[at:]
        held = len(self.unparsed) + self._unexplained
        self._share = Share(self._budget, held) if held else None

    def _parse(self, data: bytes) -> None:
        if self.body_left > 0 and not (data := self._take_body(data)):
            return
        self._raw += data
        while not self.ended:
            self._unexplained += len(data)
            try:
                self._llhttp.feed_data(data)
                if self.target or self._unexplained or self._fields:
                    self._check_unfinished(data)
                else:
                    self._raw = b""
                return
            except httptools.HttpParserUpgrade as upgrade:
                self._raw = data = data[upgrade.args[0] :]
            except (httptools.HttpParserError, BadRequest) as error:
                if self.ended:
                    return
                self.ended = True
                if isinstance(error, httptools.HttpParserInvalidURLError):
                    self.target = b"-"
                raise _explain(error, data) from None
            if self._skipped_body:
                self._return_to_body()
        self._raw = b""
        if self.upgraded is not None:
            self.upgraded += data

    def _take_body(self, data: bytes) -> bytes:
        """Go on with a body of declared length, which llhttp would copy. Returns what follows."""
        size = self.body_left
        self.on_body(data[:size])
        if not self.body_left:
            self.on_message_complete()
            self._start()
        return data[size:]

    def _check_unfinished(self, data: bytes) -> None:
        """Apply the limits to a head, a chunk's size line or a trailer that is still arriving."""
        settings = self._settings
        if not self.target:
            self._raw = b""
        elif not self._unexplained:
            self._raw = data
        elif self._unexplained > settings.max_target + 2 * _SLICE:
            self._raw = self._raw[: settings.max_target + 2 * _SLICE]
        punctuation = _PUNCTUATION + len(b": \r\n") * len(self._fields)
        self._check_fields(self._unexplained - len(self.target) - punctuation)

    def _check_fields(self, size: int) -> None:
        check_head_size(size, len(self._fields), self._settings, self._budget)

    def _return_to_body(self) -> None:
        # httptools skips the body of any request with Upgrade, though we ignore the offer.
        # A new parser, shown just the framing, is left at the start of that body.
        self._start()
        self._llhttp.feed_data(b"PUT / HTTP/1.1\r\n%b\r\n\r\n" % self._skipped_body)
        self._skipped_body = b""

    # httptools calls the rest.

    def on_url(self, piece: bytes) -> None:
        self.target = target = self.target + piece
        if len(target) > self._settings.max_target:
            raise target_too_long(self._settings)

    def on_header(self, name: bytes, value: bytes) -> None:
        # This runs for every field, so all judgement waits until the head is complete.
        self._fields.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        target, fields = self.target, self._fields
        if self.upload is not None:
            self.target, self._fields = b"", []
            return  # the stand-in head of `_return_to_body`
        if self.ended:
            raise BadRequest(400, "data after the last request")
        size = 0
        if self._unexplained > self._large or len(fields) > self._settings.max_headers:
            self._check_fields(size := size_of(fields))
        self._fields, self._unexplained = [], 0
        named = {name: value for name, value in fields}  # noqa: C416 (`dict` is slower)
        if len(named) != len(fields):
            named = joined(fields)
        method = self._llhttp.get_method().decode()
        version = self._llhttp.get_http_version()
        if version != "1.1":
            version = _nearest_version(version, self._raw)
        if named.get(b"host") != self._valid_host:
            self._valid_host = checked_host(named.get(b"host"), version)
        if target[0] != _SLASH or _FRAGMENT_MARK in target or method == "CONNECT":
            secure = self._scheme == "https" or self._proxies is not None
            target = _origin_form(method, target, fields, secure)
        request = Request(method, target, fields, version)
        request.client, request.scheme = self.client, self._scheme
        if size:
            request._share = Share(self._budget, size + len(target))
        if self._proxies and (b"x-forwarded-for" in named or b"x-forwarded-proto" in named):
            self._proxies.apply(request, named)
        if (
            version != "1.1"
            or named.get(b"connection", b"keep-alive") != b"keep-alive"
            or b"content-length" in named
            or b"transfer-encoding" in named
            or b"expect" in named
        ):
            self._apply_framing(named, request)
        self.target = b""
        self.requests.append(request)

    def _apply_framing(self, named: dict[bytes, bytes], request: Request) -> None:
        """Find out whether the request has a body, and whether the connection outlasts it."""
        modern = request.version == "1.1"
        options = tokens(named[b"connection"]) if b"connection" in named else ()
        request._keep_alive = b"close" not in options and (modern or b"keep-alive" in options)

        awaits_continue = modern and b"expect" in named and expects_continue(named[b"expect"])

        if b"transfer-encoding" in named:
            codings = tokens(named[b"transfer-encoding"])
            if not modern or b"content-length" in named or codings[-1:] != [b"chunked"]:
                raise BadRequest(400, "the body's length is ambiguous")
            if len(codings) > 1:
                status = 400 if b"chunked" in codings[:-1] else 501
                raise BadRequest(status, "the only transfer coding understood is chunked, once")
            self.body_left = 0
            framing = b"transfer-encoding: chunked"
        elif length := int(named.get(b"content-length", b"").lstrip(b"0") or 0):
            check_body_size(length, self._settings)
            self.body_left = length
            framing = b"content-length: %d" % length
        else:
            offered = tokens(named.get(b"upgrade", b"")) if b"upgrade" in options else ()
            if b"websocket" in offered and self._websockets and modern and request.method == "GET":
                request._upgrade, request._keep_alive = True, False
                self.upgraded = b""
            self.ended = not request._keep_alive
            return

        self.upload = request._upload = Upload(self._budget, awaits_continue)
        self._last = not request._keep_alive
        if self._llhttp.should_upgrade():
            self._skipped_body = framing

    def on_body(self, piece: bytes) -> None:
        upload = self.upload
        assert upload is not None
        check_body_size(upload.received + len(piece), self._settings)
        upload.add(piece)
        self.body_left -= len(piece)
        self._unexplained = 0

    def on_message_complete(self) -> None:
        if self.upload is not None and not self._skipped_body:
            if self._fields:  # a trailer, which must not pass for the next request's headers
                self._check_fields(size_of(self._fields))
                self._fields = []
            self.upload.complete = True
            self.upload = None
            self._unexplained = 0
            self.ended = self._last


def _nearest_version(version: str, raw: bytes) -> str:
    if not version.startswith("1."):
        raise BadRequest(505, "this connection speaks HTTP/1.0 and HTTP/1.1")
    # llhttp also reads RTSP and ICE, and httptools tells only the number.
    if b"HTTP/" + version.encode() not in raw:
        raise BadRequest(400, "the protocol is not HTTP")
    return "1.0" if version == "1.0" else "1.1"


def _origin_form(
    method: str, target: bytes, fields: list[tuple[bytes, bytes]], secure: bool
) -> bytes:
    """The path and query of an unusual target. An absolute one also replaces Host."""
    if method == "CONNECT":
        raise BadRequest(501, "this server is not a proxy")
    if target == b"*" and method == "OPTIONS":
        return target
    absolute = _ABSOLUTE_TARGET.fullmatch(target)
    if absolute is None or _FRAGMENT_MARK in target:
        raise BadRequest(400, "the request target is invalid")
    host = checked_host(absolute[1], "1.1")
    if target[:6].lower() == b"https:" and not secure:
        raise BadRequest(421, "an https target needs TLS")
    fields[:] = [(b"host", host), *(field for field in fields if field[0] != b"host")]
    return b"/" + absolute[2]


def _explain(error: Exception, data: bytes) -> BaseException:
    if isinstance(error, BadRequest):
        return error
    if isinstance(error, httptools.HttpParserCallbackError) and error.__context__ is not None:
        return error.__context__
    unknown = isinstance(error, httptools.HttpParserInvalidMethodError)
    # llhttp knows the methods of RTSP, and has no class of error for them.
    if (unknown or "method for HTTP" in str(error)) and _METHOD.match(data):
        return BadRequest(501, "the method is unknown")
    return BadRequest(400, str(error))
