"""What is asked of every request, whichever version of HTTP has brought it."""

import re
import socket
from functools import lru_cache

from pipeflow.extend import Error

from .._budget import Budget
from .._head import Fields
from .._settings import Settings

LARGE_HEAD = 4096  # one of over this many bytes counts against the budget
_LISTS = frozenset(
    {
        b"connection",
        b"content-length",
        b"expect",
        b"transfer-encoding",
        b"upgrade",
        b"x-forwarded-for",
        b"x-forwarded-proto",
    }
)
_HOST = re.compile(
    rb"""(?ix) (?: (?> [\w.~!$&'()*+,;=-]++ | %[0-9a-f]{2} )*+
               | \[ (?P<ipv6> [0-9a-f:.]+ ) (?: %[\w.~%-]+ )? \]
               | \[ v[0-9a-f]+ \. [\w.~!$&'()*+,;=:-]+ \]
               ) (?: :\d* )?"""
)


class BadRequest(Error):
    """The client's mistake, with the status that it earns. Nothing after it can be trusted."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def target_too_long(settings: Settings) -> BadRequest:
    return BadRequest(414, f"over {settings.max_target} bytes")


def check_head_size(size: int, count: int, settings: Settings, budget: Budget) -> None:
    if size > settings.max_header_size:
        raise BadRequest(431, f"over {settings.max_header_size} bytes of headers")
    if count > settings.max_headers:
        raise BadRequest(431, f"over {settings.max_headers} headers")
    if size > LARGE_HEAD and budget.refuses_more():
        raise BadRequest(503, "the server is short of memory")


def check_body_size(size: int, settings: Settings) -> None:
    if size > settings.max_body:
        raise BadRequest(413, f"the body is over {settings.max_body} bytes")


def expects_continue(expect: bytes) -> bool:
    if (expected := set(tokens(expect))) - {b"100-continue"}:
        raise BadRequest(417, "only 100-continue is understood")
    return bool(expected)


def size_of(fields: Fields) -> int:
    return sum(len(name) + len(value) for name, value in fields)


def joined(fields: Fields) -> dict[bytes, bytes]:
    """The fields by name, where some are repeated. Those that the server acts on become lists."""
    named: dict[bytes, bytes] = {}
    for name, value in fields:
        if name == b"host" and name in named:
            raise BadRequest(400, "more than one Host header")
        named[name] = named[name] + b"," + value if name in named and name in _LISTS else value
    return named


def tokens(value: bytes) -> list[bytes]:
    return [token for item in value.lower().split(b",") if (token := item.strip())]


def checked_host(host: bytes | None, version: str) -> bytes:
    if host is None and version == "1.0":
        return b""
    if host is None or not _is_host(host):
        raise BadRequest(400, "the Host header is missing or invalid")
    return host


@lru_cache(16)
def _is_host(host: bytes) -> bool:
    match = _HOST.fullmatch(host)
    if match is not None and match["ipv6"]:
        try:
            socket.inet_pton(socket.AF_INET6, match["ipv6"].decode())
        except OSError:
            return False
    return match is not None
