"""The next hop, and one connection to it."""

import re
import ssl
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import anyio.to_thread

from pipeflow import IO, Retry, net
from pipeflow.extend import Bell, Logger

from .._errors import Unreachable
from .._protocol import client
from .._protocol.client import Conversation, Delivery, Extensions, ProtocolError, Reply, ReplyReader
from .._protocol.framing import DataWriter, as_data
from .._protocol.policy import own_name
from .._protocol.trust import is_loopback

log = Logger("pipeflow.smtp")

TIMEOUT = 300.0  # RFC 5321 §4.5.3.2: for a reply; twice this after the final dot.
CONNECT_TIMEOUT = 30.0
IDLE = 60.0
IMPLICIT_TLS_PORT = 465  # RFC 8314 §7.3

Security = Literal["starttls", "implicit", "none"]
T = TypeVar("T")

_PAUSES = Retry(delay=1.0, max_delay=60.0, jitter=False)
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.%\w]+)\]|([\w.-]+))(?::([0-9]{1,5}))?")


@dataclass(eq=False)
class Hop:
    """Where mail goes next, and how. Raises ValueError for settings that are wrong or unsafe."""

    host: str
    port: int
    security: Security
    context: ssl.SSLContext | None
    helo: str
    timeout: float
    login: tuple[str, str] | None = field(repr=False)
    connections: int = 0
    has_taken_mail: bool = False
    has_spare: bool = False
    failures: int = 0
    is_being_tried: bool = False
    set_aside_until: float = 0.0

    @classmethod
    def of(
        cls,
        to: str,
        tls: Security | None,
        user: str | None,
        password: str | None,
        context: ssl.SSLContext | None,
        helo: str | None,
        timeout: float,
    ) -> "Hop":
        found = _ADDRESS.fullmatch(to)
        if found is None or not 0 < int(found[3] or 25) < 65536:
            raise ValueError("the next hop is HOST:PORT, such as mail.example.org:587 or [::1]:25")
        host = found[1] or found[2]
        port = int(found[3] or (IMPLICIT_TLS_PORT if tls == "implicit" else 25))
        if tls is None:
            wanted = user is not None or context is not None or not is_loopback(host)
            # STARTTLS to such a port would hang: each side waits for the other to speak first.
            secure: Security = "implicit" if port == IMPLICIT_TLS_PORT else "starttls"
            tls = secure if wanted else "none"
        if tls not in ("starttls", "implicit", "none"):
            raise ValueError(f"tls is starttls, implicit or none, not {tls!r}")
        if tls == "none" and context is not None:
            raise ValueError("with tls none no certificate is checked, so authorities are no use")
        if (user is None) != (password is None):
            raise ValueError("a login needs both a user and a password")
        if user is not None and tls == "none" and not is_loopback(host):
            raise ValueError("a password is never sent across a network without TLS")
        if not timeout > 0:
            raise ValueError("the timeout must be more than 0")
        login = None if user is None or password is None else (user, password)
        return cls(host, port, tls, context, own_name(helo), timeout, login)

    def set_aside(self, reason: str) -> None:
        """Leave the mail to a spare for a while, and for longer each time."""
        if not self.set_aside_until:
            log.warning("a spare takes over from a next hop", hop=str(self), reason=reason)
        elif time.monotonic() < self.set_aside_until and not self.is_being_tried:
            return  # Another process has met the same failure.
        self.failures, self.is_being_tried = self.failures + 1, False
        self.set_aside_until = time.monotonic() + _PAUSES.pause(self.failures)

    def answered(self) -> None:
        """It has greeted us. A connection that was begun before it was set aside proves nothing."""
        if self.is_being_tried:
            self.set_aside_until, self.is_being_tried = 0.0, False

    def take_turn(self) -> bool:
        """Whether to try it. After a pause only one process does, so that the others go on."""
        if not self.set_aside_until:
            return True
        if time.monotonic() < self.set_aside_until:
            return False
        self.set_aside_until, self.is_being_tried = time.monotonic() + CONNECT_TIMEOUT, True
        return True

    def __str__(self) -> str:
        return str(net.Address(self.host, self.port))


class HopConnection(net.Receiver):
    """A connection to the next hop. Its owner calls `quit` or `abort`.

    Replies drive the conversation straight from the socket's callback, so that the stage is woken
    once for each message and not once for each round trip.
    """

    def __init__(self, io: IO[Any, Any], hop: Hop, connection: net.Connection) -> None:
        self.dot_sent = False
        self._io = io
        self._hop = hop
        self._connection = connection
        self._bell = Bell()
        self._reader = ReplyReader()
        self._extensions: Extensions = {}
        self._conversation: Conversation[Any] | None = None
        self._expected = 0
        self._result: Any = None
        self._error: Exception | None = None
        self._delivery: Delivery | None = None
        self._streaming = self._counted = False
        connection.attach(self)

    @classmethod
    async def open(cls, io: IO[Any, Any], hop: Hop) -> "HopConnection":
        """Connect, secure the connection and log in. Raises Unreachable."""
        try:
            if hop.security != "none" and hop.context is None:
                hop.context = await anyio.to_thread.run_sync(ssl.create_default_context)
            connection = await net.connect(
                hop.host,
                hop.port,
                tls=hop.context if hop.security == "implicit" else None,
                timeout=min(hop.timeout, CONNECT_TIMEOUT),
                write_timeout=hop.timeout,
            )
            line = cls(io, hop, connection)
            try:
                await line._introduce()
            except Unreachable:
                line.quit()
                raise
            except BaseException:
                line.abort()
                raise
        except ssl.SSLError as error:
            raise Unreachable(f"TLS with {hop} failed: {_tls_fault(error)}") from error
        except (OSError, ProtocolError) as error:
            raise Unreachable(reason_for(error)) from error
        return line

    @property
    def usable(self) -> bool:
        return not self._connection.closing

    @property
    def last_replies(self) -> list[Reply]:
        """Those that had come, of a group that was cut short."""
        return self._reader.replies

    def deliver(self, delivery: Delivery) -> Awaitable[None]:
        """Raises OSError or ProtocolError if the connection breaks."""
        self._delivery, self.dot_sent = delivery, False
        return self._talk(delivery.converse(self._extensions))

    def quit(self) -> None:
        self._connection.write(b"QUIT\r\n")
        self._connection.close()
        self._uncount()

    def abort(self) -> None:
        self._connection.abort()
        self._uncount()

    def hang_up(self) -> None:
        """Make the delivery that is under way fail, from outside the stage that awaits it."""
        self._break(ConnectionAbortedError("the connection is wanted for other mail"))

    async def finish(self) -> None:
        """Say goodbye, and give the next hop a moment to answer (RFC 5321 §4.1.1.10)."""
        self.quit()
        with anyio.move_on_after(0.5):
            await self._connection.wait_closed()

    async def _introduce(self) -> None:
        hop = self._hop
        await self._talk(client.greeting())
        self._extensions = await self._talk(client.hello(hop.helo))
        if hop.security == "starttls":
            assert hop.context is not None
            await self._talk(client.start_tls(self._extensions))
            self._reader = ReplyReader()  # Half a line from before the handshake is not to be kept.
            self._connection.start_tls(hop.context, server_hostname=hop.host)
            await self._connection.handshake()
            self._extensions = await self._talk(client.hello(hop.helo))
        if hop.login is not None:
            await self._talk(client.log_in(self._extensions, *hop.login))
        if self.usable:
            self._counted = True
            hop.connections += 1

    def _uncount(self) -> None:
        self._hop.connections -= self._counted
        self._counted = False

    async def _talk(self, conversation: Conversation[T]) -> T:
        if not self.usable:
            raise self._error or ConnectionResetError("the next hop closed the connection")
        self._conversation, self._error = conversation, None
        self._step(None)
        while self._conversation is not None:
            if self._streaming:
                await self._stream()
            else:
                await self._io.wait(self._bell)
        self._delivery = None
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        result: T = self._result
        return result

    def _step(self, replies: list[Reply] | None) -> None:
        assert self._conversation is not None
        try:
            data, self._expected = self._conversation.send(replies)  # type: ignore[arg-type]
        except StopIteration as end:
            self._conversation, self._result = None, end.value
            self._connection.set_deadline(IDLE)
        except (ProtocolError, Unreachable) as error:
            self._conversation, self._error = None, error
        else:
            self.dot_sent = False
            if self._reader.replies:
                self._break(ProtocolError(f"{self._reader.replies[0]} answers nothing"))
            elif data is not client.TEXT:
                self._send(data)
            elif self._delivery is not None and not self._delivery.message.large:
                self.dot_sent = True
                self._send(as_data(self._delivery.message.body))
            else:
                self._streaming = True
                self._connection.set_deadline(None)

    def _send(self, data: bytes) -> None:
        self._connection.write(data)
        self._await_reply()

    def _await_reply(self) -> None:
        seconds = self._hop.timeout * (1 + self.dot_sent)
        if self._hop.has_spare and not self._counted:  # It has yet to greet us.
            seconds = min(seconds, CONNECT_TIMEOUT)
        self._connection.set_deadline(seconds)

    async def _stream(self) -> None:
        assert self._delivery is not None
        writer = DataWriter()
        blocks = map(writer.feed, self._delivery.message.blocks())
        while (block := await anyio.to_thread.run_sync(next, blocks, None)) is not None:
            self._connection.write(block)
            while self._connection.congested:
                await self._io.wait(self._bell)
            if not self._streaming:
                return
        if self._streaming:
            self._streaming, self.dot_sent = False, True
            self._send(writer.end())

    def _break(self, error: Exception) -> None:
        if self._conversation is not None:
            self._conversation, self._error = None, error
        self._streaming = False
        self.abort()
        self._bell.ring()

    def on_data(self, data: bytes) -> None:
        replies = self._reader.replies
        try:
            self._reader.feed(data)
        except ProtocolError as error:
            self._answer(replies)  # A 250 still counts, though nonsense follows it.
            self._break(error)
        else:
            self._answer(replies)
            if self._conversation is None or self._streaming:
                self._bell.ring()  # Not ring_now: stepping many processes together is cheaper.

    def _answer(self, replies: list[Reply]) -> None:
        if not replies:
            return
        group = replies[: self._expected]
        for reply in group:
            if reply.code == 421:
                self.dot_sent = False  # It has said that it did not take the message.
                self._break(ConnectionAbortedError(f"the next hop hung up: {reply}"))
                return
        if self._streaming:
            # Only a refusal may come before the text is complete.
            if replies[0].code >= 400:
                self._streaming = False
                self.abort()
                self._step(replies[:1])
            self._break(ProtocolError(f"{replies[0]} came before the end of the text"))
            return
        if self._conversation is not None and len(replies) < self._expected:
            self._await_reply()
            return
        if self._conversation is not None:
            del replies[: self._expected]
            self._step(group)
        if replies:
            self._break(ProtocolError(f"{replies[0]} answers nothing"))

    def on_drained(self) -> None:
        if self._streaming:
            self._bell.ring()
        elif self._conversation is not None:
            self._await_reply()

    def on_deadline(self) -> None:
        if self._conversation is None:
            self.quit()
        elif self._connection.unsent:
            self._await_reply()  # A slow upload has a timeout of its own, for each block.
        else:
            self._break(TimeoutError("the next hop did not answer in time"))

    def on_eof(self) -> None:
        self._break(ConnectionResetError("the next hop closed the connection"))

    def on_lost(self, error: Exception | None) -> None:
        self._break(error or ConnectionResetError("the connection is closed"))


def _tls_fault(error: ssl.SSLError) -> str:
    if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
        return "it answered in the clear, so it may want starttls rather than implicit"
    return re.sub(r"^\[SSL.*?\] | \(_ssl\.c:\d+\)$", "", reason_for(error))


def reason_for(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
