"""A connection, as the stages that serve it see it."""

import ssl
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import pipeflow as pf
from pipeflow import net

current: ContextVar["Client"] = ContextVar("pipeflow.tcp.client")


class Dismissed(pf.Error):
    """Raise this in a stage to end the connection for the client's fault, with no traceback.

    The pipeline is cancelled and `reason` is logged. The client gets what was already written,
    and then `reply`, as one more record. Without a `reply` it gets the line `error: REASON`, or
    in a raw server nothing. A client that is behind with its reading is reset instead.
    """

    def __init__(self, *reason: object, reply: object = None) -> None:
        super().__init__(*reason)
        self.reply = reply


class Client:
    """One client's connection. `state` is a dictionary for its stages to share."""

    __slots__ = ("_closed", "_limit", "_readers", "channel", "state")

    def __init__(self, channel: net.Channel, limit: int) -> None:
        self.channel = channel
        self.state: dict[str, Any] = {}
        self._limit = limit
        self._readers: WeakSet[net.Reader] | None = None
        self._closed = False

    def __repr__(self) -> str:
        return f"<client {self.peer}>"

    @property
    def peer(self) -> net.Address:
        """The client's address."""
        return self.channel.connection.peer

    @property
    def local(self) -> net.Address:
        """The address that it connected to."""
        return self.channel.connection.local

    @property
    def endpoint(self) -> net.Endpoint | None:
        """Which of the server's endpoints it came by."""
        return self.channel.connection.endpoint

    @property
    def tls(self) -> ssl.SSLObject | None:
        """Its TLS session, if it has one."""
        return self.channel.connection.tls

    def close(self) -> None:
        """Take no more input. The pipeline gets end of file, and its last output is still sent."""
        self._closed = True
        self.channel.end_input(discard=True)
        for each in self._readers or ():
            each.close()

    def abort(self) -> None:
        """Close at once, and cancel the pipeline."""
        self.channel.connection.abort()


def connection() -> Client:
    """The connection that the calling stage serves. Raises `LookupError` if it serves none."""
    try:
        return current.get()
    except LookupError:
        raise LookupError("tcp.connection() works only in a stage that tcp.serve runs") from None


def reader(io: pf.IO[bytes, Any]) -> net.Reader:
    """The stage's input in a raw server, to be read by count or by delimiter.

    Its limit is the server's `max_line`, and the connection's `close()` closes it too. Outside a
    server, as in a test, it is a plain `net.Reader`.
    """
    if (client := current.get(None)) is None:
        return net.Reader(io)
    client._readers = client._readers or WeakSet()
    client._readers.add(made := net.Reader(io, client._limit))
    if client._closed:
        made.close()
    return made
