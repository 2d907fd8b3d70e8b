"""The fields of an HTTP/2 request to a `Request`, with no I/O (RFC 9113 section 8.3)."""

from .._budget import Share
from .._head import Fields
from .._messages import Request, Upload
from .._proxies import Client
from .._shared import SharedState
from .checks import (
    LARGE_HEAD,
    BadRequest,
    check_body_size,
    check_head_size,
    checked_host,
    expects_continue,
    joined,
    size_of,
    target_too_long,
)

_Headers = list[tuple[bytes, bytes]]
_FRAGMENT_MARK = ord("#")


class RequestMaker:
    """For one connection, from `client`. The session has checked the syntax of the fields."""

    __slots__ = ("_large", "_proxies", "_scheme", "_shared", "_valid_host", "client")

    def __init__(self, shared: SharedState, client: Client | None, scheme: str) -> None:
        self._shared, self.client, self._scheme = shared, client, scheme
        self._proxies = shared.proxies if shared.proxies.includes(client) else None
        self._valid_host: bytes | None = b""
        settings = shared.settings
        self._large = min(LARGE_HEAD, settings.max_header_size, settings.max_target)

    def make(self, fields: Fields, has_body: bool) -> Request:
        """Raises BadRequest."""
        shared = self._shared
        named = {name: value for name, value in fields}  # noqa: C416 (`dict` is slower)
        target, host = named.get(b":path"), named.get(b":authority")
        if target is None:
            raise BadRequest(501, "this server is not a proxy")
        if host is not None and b"host" not in named:
            headers = [(b"host", host), *fields[4:]]
        else:
            host, headers = _with_one_host(fields)
        if len(named) == len(fields):
            size = len(b"".join([*named, *named.values()]))
        else:
            headers = _with_one_cookie(headers)
            named.update(headers if len(dict(headers)) == len(headers) else joined(headers))
            size = size_of(headers) + len(target)
        if host != self._valid_host or not host:
            self._valid_host = checked_host(host, "2")
        if _FRAGMENT_MARK in target or not target.isascii():
            raise BadRequest(400, "the request target is invalid")
        if named[b":scheme"] not in (b"https", b"http"):
            raise BadRequest(400, "the scheme is neither http nor https")
        request = Request(named[b":method"].decode(), target, headers, "2")
        request.client, request.scheme = self.client, self._scheme
        if size > self._large or len(headers) > shared.settings.max_headers:
            if len(target) > shared.settings.max_target:
                raise target_too_long(shared.settings)
            check_head_size(size_of(headers), len(headers), shared.settings, shared.budget)
            request._share = Share(shared.budget, size)
        if self._proxies and (b"x-forwarded-for" in named or b"x-forwarded-proto" in named):
            self._proxies.apply(request, named)
        awaits_continue = b"expect" in named and expects_continue(named[b"expect"])
        if has_body:
            check_body_size(
                int(named.get(b"content-length", b"").lstrip(b"0") or 0), shared.settings
            )
            request._upload = Upload(shared.budget, awaits_continue)
        return request


def _with_one_host(fields: Fields) -> tuple[bytes, _Headers]:
    hosts = [value for name, value in fields if name in (b":authority", b"host")]
    if len({host.lower() for host in hosts}) != 1:
        raise BadRequest(400, "Host and :authority differ, or both are missing")
    others = [field for field in fields if field[0] != b"host" and not field[0].startswith(b":")]
    return hosts[0], [(b"host", hosts[0]), *others]


def _with_one_cookie(headers: _Headers) -> _Headers:
    """Browsers send each cookie in a field of its own (section 8.2.3)."""
    if cookies := [value for name, value in headers if name == b"cookie"]:
        headers = [field for field in headers if field[0] != b"cookie"]
        headers.append((b"cookie", b"; ".join(cookies)))
    return headers
