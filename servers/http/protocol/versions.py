"""Which version of HTTP a new connection speaks (RFC 9113 section 3)."""

import ssl
from collections.abc import Callable

from pipeflow import net

from .._shared import SharedState
from .http1 import HttpConnection

Opener = Callable[[net.Connection, SharedState], object]
_PREFACE = b"PRI * HTTP/2.0\r\n"


def announce_versions(tls: ssl.SSLContext, http2: bool) -> None:
    tls.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    if http2:
        tls.options |= ssl.OP_NO_RENEGOTIATION  # section 9.2.1


def opener(http2: bool) -> Opener:
    """What takes up each connection. Raises ImportError if HTTP/2's library is missing."""
    if not http2:
        return HttpConnection
    try:
        from .http2 import Http2Connection
    except ModuleNotFoundError as error:
        if error.name != "ngh2":
            raise
        raise ImportError("HTTP/2 needs ngh2: pip install '.[http2]'") from None

    def take_up(transport: net.Connection, shared: SharedState) -> None:
        if (tls := transport.tls) is None:
            transport.attach(_FirstBytes(HttpConnection(transport, shared), Http2Connection))
        elif tls.selected_alpn_protocol() == "h2":
            Http2Connection(transport, shared)
        else:
            HttpConnection(transport, shared)

    return take_up


class _FirstBytes(net.Receiver):
    """Stands before a plain connection, which is HTTP/1.1 unless it begins as HTTP/2 does."""

    __slots__ = ("_http1", "_http2", "_seen")

    def __init__(
        self, http1: HttpConnection, http2: Callable[[net.Connection, SharedState], net.Receiver]
    ) -> None:
        self._http1, self._http2, self._seen = http1, http2, b""

    def on_data(self, data: bytes) -> None:
        http1 = self._http1
        self._seen = seen = self._seen + data
        if seen.startswith(_PREFACE):
            http1.hand_over()
            self._http2(http1.transport, http1.shared).on_data(seen)
        elif not _PREFACE.startswith(seen):
            http1.transport.attach(http1)
            http1.on_data(seen)

    def on_eof(self) -> None:
        self._http1.on_eof()

    def on_deadline(self) -> None:
        self._http1.on_deadline()

    def on_lost(self, error: Exception | None) -> None:
        self._http1.on_lost(error)
