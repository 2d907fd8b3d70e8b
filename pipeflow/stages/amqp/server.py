"""Where a RabbitMQ broker is, and what it means when that fails."""

import ssl
from typing import Final

from ...extend import BrokerError, BrokerUnavailable, Login

_PORTS: Final = {"amqp": 5672, "amqps": 5671}


class AmqpError(BrokerError):
    """The broker refused a request or a login. `code` is its word for why, such as NOT_FOUND."""


class AmqpUnavailable(AmqpError, BrokerUnavailable):
    """The broker cannot be reached, or cannot take the request just now."""


class Unroutable(AmqpError):
    """No queue is bound to a message's exchange and routing key."""


def server_at(url: str, context: ssl.SSLContext | None = None) -> Login:
    server = Login.parse(url, context, ports=_PORTS, options=["heartbeat"], error=AmqpError)
    heartbeat = server.options.get("heartbeat", "0")
    if not (heartbeat.isascii() and heartbeat.isdecimal() and int(heartbeat) <= 65_535):
        raise ValueError("the URL's heartbeat is a whole number of seconds")
    if "@" in server.path:
        raise ValueError("the URL is malformed; in a password, percent-encode / ? # [ ] and |")
    return server


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the {what} must be text, not a {type(name).__name__}")
    if len(name.encode()) > 255:
        raise ValueError(f"the {what} may have at most 255 bytes")
