"""Listeners and connections: what the servers share, the same on asyncio and on trio."""

from ._address import BACKLOG, Address, bind
from ._certificates import Certificate, server_context
from ._channel import Channel, receive, send
from ._client import CONNECT_TIMEOUT, LineTooLong, Stream, connect
from ._connection import Connection
from ._endpoint import Endpoint, Endpoints
from ._listener import MAX_CONNECTIONS, Listener
from ._reader import Reader
from ._receiver import Receiver
from ._server import Server
from ._wire import HANDSHAKE_TIMEOUT, WRITE_TIMEOUT

__all__ = [
    "BACKLOG",
    "CONNECT_TIMEOUT",
    "HANDSHAKE_TIMEOUT",
    "MAX_CONNECTIONS",
    "WRITE_TIMEOUT",
    "Address",
    "Certificate",
    "Channel",
    "Connection",
    "Endpoint",
    "Endpoints",
    "LineTooLong",
    "Listener",
    "Reader",
    "Receiver",
    "Server",
    "Stream",
    "bind",
    "connect",
    "receive",
    "send",
    "server_context",
]
