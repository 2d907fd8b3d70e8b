"""Where a Redis server is, and what it means when that fails."""

import re
import ssl
from typing import Final

from ...extend import BrokerError, BrokerUnavailable, Login

_PORTS: Final = {"redis": 6379, "rediss": 6379, "unix": 0}
_DATABASE = re.compile(r"[0-9]{1,9}")


class RedisError(BrokerError):
    """Redis refused a command or a connection. `code` is its word for why, such as WRONGTYPE."""


class RedisUnavailable(RedisError, BrokerUnavailable):
    """Redis cannot be reached, or cannot take the command just now."""


def server_at(url: str, context: ssl.SSLContext | None = None) -> Login:
    server = Login.parse(url, context, ports=_PORTS, options=["db"], error=RedisError)
    if not _DATABASE.fullmatch(database_of(server)) or not (server.host or server.path):
        raise ValueError("the URL's path must be a database number, or for unix:// the socket")
    return server


def database_of(server: Login) -> str:
    return server.options.get("db", server.path.removeprefix("/") if server.host else "") or "0"
