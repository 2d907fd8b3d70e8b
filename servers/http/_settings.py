"""What a server can be told, and its limits."""

import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Literal, TypedDict, get_args

MAX_WAITING = 1024
CGI_TIMEOUT = 60.0
# Past this much unread body or unread WebSocket messages, the server stops reading the socket.
READ_AHEAD = 256 * 1024
# A sender that never has to wait for its client still lets the event loop run this often.
SENDS_PER_TURN = 32
# A request may be on its way when the server is told to stop.
LAST_CALL = 0.1

LifespanMode = Literal["auto", "on", "off"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """Sizes are in bytes and times in seconds.

    `timeout_keep_alive` is how long a connection may idle between requests. `timeout_header`
    covers a request's whole head. `timeout_body` is the longest silence within a body.
    `max_waiting` is how many requests may wait for a process before more get 503: by default
    1,024 if the number of processes is fixed, and otherwise one for each connection.
    `max_buffered` is how much input all connections together may hold in memory.
    `max_streams` is how many requests an HTTP/2 connection may have open.
    `pathsend` is whether apps are offered that extension: by default, unless they compress replies.
    `headers` are added to every reply. `hidden` files and directories are never served.
    """

    http2: bool = False
    pathsend: bool | None = None
    dotfiles: bool = False
    listings: bool = False
    hidden: Collection[str | os.PathLike[str]] = ()
    headers: Collection[tuple[str, str]] = ()
    lifespan: LifespanMode = "auto"
    cgi_timeout: float = CGI_TIMEOUT
    root_path: str = ""
    proxy_headers: bool = True
    forwarded_allow_ips: str = "127.0.0.1,::1"
    access_log: bool = False
    timeout_keep_alive: float = 5.0
    timeout_header: float = 10.0
    timeout_body: float = 60.0
    max_target: int = 8 * 1024
    max_header_size: int = 64 * 1024
    max_headers: int = 128
    max_buffered: int = 256 * 1024**2
    max_body: int = 1024**3
    max_waiting: int | None = None
    max_streams: int = 100
    ws_max_size: int = 16 * 1024**2
    ws_ping_interval: float = 20.0
    ws_ping_timeout: float = 20.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "root_path", self.root_path.rstrip("/"))
        if self.lifespan not in get_args(LifespanMode):
            raise ValueError(f"lifespan is auto, on or off, not {self.lifespan!r}")
        if isinstance(self.hidden, str):
            raise TypeError("hidden is a list of paths, not one path")
        if self.max_streams < 1:
            raise ValueError(f"max_streams cannot be {self.max_streams}")
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int | float) and not value >= 0:
                raise ValueError(f"{field.name} cannot be {value}")


class Options(TypedDict, total=False):
    """`Settings`, as keyword arguments."""

    http2: bool
    pathsend: bool | None
    dotfiles: bool
    listings: bool
    hidden: Collection[str | os.PathLike[str]]
    headers: Collection[tuple[str, str]]
    lifespan: LifespanMode
    cgi_timeout: float
    root_path: str
    proxy_headers: bool
    forwarded_allow_ips: str
    access_log: bool
    timeout_keep_alive: float
    timeout_header: float
    timeout_body: float
    max_target: int
    max_header_size: int
    max_headers: int
    max_buffered: int
    max_body: int
    max_waiting: int | None
    max_streams: int
    ws_max_size: int
    ws_ping_interval: float
    ws_ping_timeout: float
