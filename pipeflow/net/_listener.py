"""Accepting connections, within limits."""

import errno
import socket
import ssl
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self, cast
from weakref import WeakSet

import anyio

from pipeflow.log import Logger, RareWarnings

from ..backend.reactor import Timer, current_reactor
from ._address import BACKLOG, Address, remove_socket_file
from ._clock import Clock
from ._connection import Connection
from ._endpoint import Endpoint, EndpointError, Endpoints, bind_among
from ._opening import Opening, OpeningRules
from ._proxy import LOOPBACK, TrustedProxies
from ._wire import HANDSHAKE_TIMEOUT, WRITE_TIMEOUT

log = Logger("pipeflow.net")

MAX_CONNECTIONS = 16_384
_ACCEPTS_AT_ONCE = 32
_MAX_REFUSING = 128
_RETRY_AFTER = 0.1
_LINGER_WHEN_STOPPING = 0.1
_STREAM = int(socket.SOCK_STREAM)
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


@dataclass(eq=False)
class _Socket:
    """A listening socket, with any of other workers on the same address that it stands in for."""

    own: socket.socket
    family: int
    endpoint: Endpoint  # with the address that was bound
    host: str  # as it was given
    opening: OpeningRules | None
    accepts_at_once: int
    borrowed: list[socket.socket] = field(default_factory=list)


class Listener:
    """A server's listening sockets, and the connections that came from them.

    Make it inside the event loop. It binds at once, raising `OSError` if it cannot, and accepts
    after `start`. As a context manager it closes the sockets and aborts what is still connected.
    `endpoints` lists what it has bound, and `address` and `port` are those of the first.

    Args:
        host: A name or address (`::` takes IPv4 too), `unix:PATH`, or `fd:N`.
        listen: One `Endpoint` or several, such as "[::]:443,tls", instead of `host` and `port`.
        sock: A listening socket to take over, instead of `host` and `port`.
        tls: Hand over connections only once they have completed a TLS handshake. With `listen`,
            that holds for the endpoints that say `tls`.
        proxies: The addresses and networks that an endpoint's `proxy` trusts, unless it names any.
        redirects: Whether the server acts on an endpoint's `redirect`. If not, that is refused.
        handshake_timeout: Seconds for a proxy's header and the TLS handshake together.
        refusal: What to tell a client that is past `max_connections`, before closing.
        not_tls: What to tell a client that sends plain text where TLS is expected.
    """

    _inherited: ClassVar["WeakSet[Listener]"] = WeakSet()

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        listen: Endpoints = (),
        sock: socket.socket | None = None,
        tls: ssl.SSLContext | None = None,
        proxies: Iterable[str] = LOOPBACK,
        redirects: bool = False,
        handshake_timeout: float | None = HANDSHAKE_TIMEOUT,
        write_timeout: float | None = WRITE_TIMEOUT,
        max_connections: int = MAX_CONNECTIONS,
        refusal: bytes = b"",
        not_tls: bytes = b"",
        backlog: int = BACKLOG,
    ) -> None:
        wanted = Endpoint.parse_all(listen)
        if wanted and sock is not None:
            raise ValueError("give listen or sock, not both")
        wanted = wanted or (Endpoint(Address("" if sock else host, port), tls=None),)
        wanted = _checked(wanted, tls is not None, redirects)
        self._reactor = current_reactor()
        self._clock = Clock(self._reactor)
        self._write_timeout = write_timeout
        self._max_connections, self._refusal = max_connections, refusal
        self._on_connection: Callable[[Connection], object] = Connection.abort
        self._opening: set[Connection] = set()
        self._refusing: set[Connection] = set()
        self._accepting = self.closed = False
        self._retry: Timer | None = None
        self._emptied: anyio.Event | None = None
        self._warnings = RareWarnings(log)
        self._sockets: list[_Socket] = []
        usual = TrustedProxies(proxies)
        rules = OpeningRules(usual, tls, handshake_timeout, not_tls, self._warnings)
        self._reactor.hold()
        try:
            for each in wanted:
                self._add(sock or bind_among(each.address, wanted, backlog=backlog), each, rules)
        except BaseException:
            self._stop_listening()
            raise
        self.endpoints = [each.endpoint for each in self._sockets]
        self.address = self.endpoints[0].address
        self.connections: set[Connection] = set()
        self.waiting: deque[Connection] = deque()  # those that `tcplisten` has yet to pass on
        self.accepted = self.refused = 0

    def _add(self, sock: socket.socket, endpoint: Endpoint, rules: OpeningRules) -> None:
        host, accepts_at_once = endpoint.address.host, _ACCEPTS_AT_ONCE
        if host.startswith("fd:"):
            self._inherited.add(self)
            if not _is_one_workers_own(sock):
                accepts_at_once = 1  # Leave some for the other workers on this socket.
        if not endpoint.tls:
            rules = replace(rules, tls=None)
        if not endpoint.proxy:
            rules = replace(rules, proxies=None)
        elif endpoint.proxies:
            rules = replace(rules, proxies=TrustedProxies(endpoint.proxies))
        opening = rules if endpoint.tls or endpoint.proxy else None
        bound = replace(endpoint, address=Address.of(sock.getsockname()))
        self._sockets.append(_Socket(sock, int(sock.family), bound, host, opening, accepts_at_once))

    @classmethod
    async def hand_over_inherited(cls) -> None:
        """Leave the `fd:N` sockets to the other processes that hold them, and wait until idle."""
        listeners = list(cls._inherited)
        for listener in listeners:
            listener._stop_listening()
        for listener in listeners:
            await listener.wait_idle()

    @classmethod
    def _stand_in(cls, socks: list[socket.socket]) -> None:
        """Accept on these other workers' sockets too, in place of those that were given before."""
        for listener in cls._inherited:
            for each in listener._sockets:
                same = [s for s in socks if Address.of(s.getsockname()) == each.endpoint.address]
                if same != each.borrowed:
                    if accepting := listener._accepting:
                        listener.pause()
                    each.borrowed = same
                    if accepting:
                        listener.resume()

    @property
    def port(self) -> int:
        """The port that is listened on, which the system chose if you gave 0."""
        return self.address.port

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def start(self, on_connection: Callable[[Connection], object]) -> None:
        """Call `on_connection`, from the event loop, with each new connection. It then owns it."""
        self._on_connection = on_connection
        self.resume()

    def pause(self) -> None:
        """Leave new clients waiting in the system's backlog."""
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None
        if self._accepting:
            self._accepting = False
            for each in self._sockets:
                for sock in each.own, *each.borrowed:
                    self._reactor.set_reader(sock.fileno(), None)

    def resume(self) -> None:
        """Undo `pause`."""
        if not (self._accepting or self.closed):
            self._accepting = True
            for each in self._sockets:
                for sock in each.own, *each.borrowed:
                    sock.setblocking(False)
                    self._reactor.set_reader(sock.fileno(), partial(self._accept, sock, each))

    def close(self) -> None:
        """Stop listening. Connections that have been handed over carry on."""
        self._stop_listening()
        for connection in list(self._refusing):
            connection.abort()
        for connection in self.connections:
            connection._shorten_linger(_LINGER_WHEN_STOPPING)
        for connection in list(self._opening):
            connection.abort()

    def _stop_listening(self) -> None:
        if not self.closed:
            self.pause()
            self.closed = True
            for each in self._sockets:
                remove_socket_file(each.host)
                each.own.close()
            self._reactor.release()

    def abort(self) -> None:
        """Stop listening, and abort every connection."""
        self.close()
        for connection in list(self.connections):
            connection.abort()

    async def wait_idle(self) -> None:
        """Wait until no connection is left, so that all that was written has been sent."""
        while self.connections:
            if self._emptied is None:
                self._emptied = anyio.Event()
            await self._emptied.wait()

    def _accept(self, listening: socket.socket, by: _Socket) -> None:
        is_tcp = by.endpoint.address.port != 0
        for _ in range(by.accepts_at_once):
            try:
                # `accept` wraps this, and spends more on enums than the system does on the call.
                fd, peer = listening._accept()  # type: ignore[attr-defined]
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    self._rest(error)
                    return
                continue  # That client left before it was accepted.
            sock = cast(socket.socket, socket.SocketType(by.family, _STREAM, 0, fd))
            if is_tcp and peer is None:
                sock.close()  # That is how macOS says so.
            elif len(self.connections) < self._max_connections:
                if is_tcp:
                    send_promptly(sock)
                self._admit(sock, peer, by)
            else:
                self._refuse(sock, peer, by)
            if not self._accepting:
                return

    def _rest(self, error: OSError) -> None:
        self._warn(
            "cannot accept: new clients wait until others leave",
            reason=error.strerror,
            cure="raise the limit on open files (ulimit -n)",
        )
        self.pause()
        self._retry = self._reactor.call_later(_RETRY_AFTER, self.resume)

    def _admit(self, sock: socket.socket, peer: Any, by: _Socket) -> None:
        connection = Connection(
            sock, peer, self._clock, self._write_timeout, self._forget, by.endpoint
        )
        self.connections.add(connection)
        self.accepted += 1
        if by.opening is None:
            connection._tell(self._on_connection, connection)
        else:
            self._opening.add(connection)
            connection._tell(Opening, connection, by.opening, self._hand_over)

    def _hand_over(self, connection: Connection) -> None:
        self._opening.discard(connection)
        connection._tell(self._on_connection, connection)

    def _refuse(self, sock: socket.socket, peer: Any, by: _Socket) -> None:
        self.refused += 1
        self._warn(
            "connection limit reached: new clients are refused",
            limit=self._max_connections,
            cure="raise max_connections",
        )
        if by.endpoint.tls or len(self._refusing) >= _MAX_REFUSING:
            sock.close()
            return
        connection = Connection(sock, peer, self._clock, on_closed=self._refusing.discard)
        self._refusing.add(connection)
        connection.write(self._refusal)
        connection.close()

    def _forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._opening.discard(connection)
        if not self.connections and self._emptied is not None:
            self._emptied.set()
            self._emptied = None

    def _warn(self, event: str, **details: object) -> None:
        self._warnings.warn(event, address=str(self.address), **details)


def _checked(wanted: Sequence[Endpoint], has_tls: bool, redirects: bool) -> tuple[Endpoint, ...]:
    """The endpoints, each of which now says whether it has TLS. Raises `ValueError`."""
    wanted = tuple(replace(each, tls=has_tls) if each.tls is None else each for each in wanted)
    for each in wanted:
        if each.tls and not has_tls:
            raise EndpointError(f"listening on {each} needs a certificate")
        if each.redirect and not redirects:
            raise EndpointError(f"cannot listen on {each}: only an HTTP server can redirect")
    if has_tls and not any(each.tls for each in wanted):
        raise EndpointError(f"the certificate would not be used: listen on {wanted[0].address},tls")
    return wanted


def _is_one_workers_own(sock: socket.socket) -> bool:
    """Only Linux spreads connections over sockets that share a port."""
    if sys.platform != "linux" or sock.family == socket.AF_UNIX:
        return False
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT))


def send_promptly(sock: socket.socket) -> None:
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError:
        pass  # The peer has gone, as the first read will say.
