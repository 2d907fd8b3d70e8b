"""What comes before a connection is handed over: a proxy's header, and then the TLS handshake."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass

from ..log import Logger, RareWarnings
from ._connection import Connection
from ._proxy import TrustedProxies, parse_header
from ._receiver import NOBODY, Receiver

log = Logger("pipeflow.net")

_TLS_HANDSHAKE = 0x16


@dataclass(frozen=True)
class OpeningRules:
    """What one endpoint asks of its clients. Without `proxies`, no header is expected."""

    proxies: TrustedProxies | None
    tls: ssl.SSLContext | None
    timeout: float | None
    not_tls: bytes
    warnings: RareWarnings


class Opening(Receiver):
    """It only peeks at what follows the header, so none of that has to be passed on."""

    __slots__ = ("_connection", "_header", "_on_open", "_rules")

    def __init__(
        self, connection: Connection, rules: OpeningRules, on_open: Callable[[Connection], object]
    ) -> None:
        self._connection, self._rules, self._on_open = connection, rules, on_open
        self._header = b""
        connection._receiver = self
        connection.set_deadline(rules.timeout)
        if rules.proxies is None:
            connection._peek(self._begin_tls)
        elif connection.peer in rules.proxies:
            connection._peek(self._read_header)
        else:
            self._turn_away("it is not a trusted proxy", "name it, as in HOST:PORT,proxy=NETWORK")

    def _read_header(self, data: bytes) -> None:
        connection = self._connection
        try:
            header = parse_header(self._header + data)
        except ValueError as error:
            self._turn_away(str(error), "have the proxy send the PROXY protocol")
            return
        connection._skip(len(data) if header is None else header.size - len(self._header))
        if header is None:
            self._header += data
            connection._peek(self._read_header)
            return
        if header.ends is not None:
            connection._peer, connection._local = header.ends
        if self._rules.tls is None:
            self._finish()
        else:
            connection._peek(self._begin_tls)

    def _begin_tls(self, data: bytes) -> None:
        connection, rules = self._connection, self._rules
        assert rules.tls is not None
        if data[0] == _TLS_HANDSHAKE:
            connection.start_tls(rules.tls, timeout=None)
        else:
            connection.write(rules.not_tls)
            connection.close()

    def _turn_away(self, reason: str, cure: str) -> None:
        connection = self._connection
        self._rules.warnings.warn(
            "a client of a proxy's port is refused",
            address=str(connection.local),
            peer=str(connection.peer),
            reason=reason,
            cure=cure,
        )
        connection.abort()

    def _finish(self) -> None:
        if not self._connection.closed:
            self._connection.set_deadline(None)
            self._connection._receiver = NOBODY
            self._on_open(self._connection)

    def on_secure(self) -> None:
        self._finish()

    def on_deadline(self) -> None:
        log.debug("a client took too long to begin", peer=str(self._connection.peer))
        self._connection.abort()

    def on_lost(self, error: Exception | None) -> None:
        if error is not None:
            log.debug("TLS handshake failed", peer=str(self._connection.peer), reason=str(error))
