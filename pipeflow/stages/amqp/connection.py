"""One connection to RabbitMQ, with one channel. pika runs it in a thread of its own.

So heartbeats go on whatever the event loop is doing. A connection that fails in any way is over:
the stages make another.
"""

import logging
import ssl
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

import anyio
import pika
from pika import exceptions
from pika.adapters.select_connection import IOLoop
from pika.spec import Basic

from ...extend import Login, result_of
from .server import AmqpError, AmqpUnavailable, Unroutable

T = TypeVar("T")

MAX_BODY: Final = 512 << 20  # the most that a broker can be set to take
ACK_TIMEOUT: Final = "ACK_TIMEOUT"
_THREAD: Final = "pipeflow amqp"
_PASSING: Final = ("CONNECTION_FORCED", "INTERNAL_ERROR", "RESOURCE_ERROR", ACK_TIMEOUT)

# pika logs each failure several times over, with tracebacks. Ours are raised, or logged once.
for _name in [name for name in logging.root.manager.loggerDict if name.startswith("pika.")]:
    logging.getLogger(_name).addFilter(lambda record: record.threadName != _THREAD)


class Outgoing(NamedTuple):
    exchange: str
    routing_key: str
    body: bytes
    properties: pika.BasicProperties


class Connection:
    """`on_closed()` is called in the connection's thread, once `error` has been set."""

    _connection: Any = None
    _channel: Any = None
    _on_got: Callable[[Any], None]

    def __init__(
        self, server: Login, timeout: float, on_closed: Callable[[], object] = lambda: None
    ) -> None:
        self.error: AmqpError | None = None
        self.loop = IOLoop()
        self._server = server
        self._timeout = timeout
        self._on_closed = on_closed
        self._lock = threading.Lock()
        self._opened: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._requests: set[Future[Any]] = {self._opened}
        self._published = 0
        self._batch: _Batch | None = None
        threading.Thread(target=self._run, name=_THREAD, daemon=True).start()

    # For the event loop

    async def opened(self) -> None:
        await self._answer(self._opened)

    def tell(self, action: Callable[[Any], object]) -> bool:
        """Have the thread call `action(channel)`. False if the connection is over."""
        with self._lock:
            if self.error is None:
                self.loop.add_callback_threadsafe(partial(self._act, action))
            return self.error is None

    async def ask(self, request: Callable[[Any, Callable[[T], None]], object]) -> T:
        """Have the thread call `request(channel, reply)`, and wait for the reply."""
        future: Future[T] = Future()
        with self._lock:
            if self.error is not None:
                raise self.error
            self._requests.add(future)
        self.tell(lambda channel: request(channel, partial(self._reply, future)))
        return await self._answer(future)

    async def publish(self, messages: list[Outgoing], *, mandatory: bool) -> dict[int, AmqpError]:
        """Wait for the confirms. Returns, by position, the errors of those that get none."""
        batch = _Batch(messages, self._server)

        def send(channel: Any, reply: Callable[[None], None]) -> None:
            batch.begin(self._published, reply)
            self._batch, self._published = batch, self._published + len(messages)
            for message in messages:
                channel.basic_publish(*message, mandatory)

        try:
            await self.ask(send)
        except AmqpUnavailable as error:
            return dict.fromkeys(batch.unconfirmed.copy(), error) | batch.refused
        return batch.refused

    async def get(self, queue: str) -> tuple[Any, Any, bytes] | None:
        """The method, properties and body of the first message, which stays unacknowledged."""

        def request(channel: Any, reply: Callable[[tuple[Any, Any, bytes] | None], None]) -> None:
            self._on_got = reply
            channel.basic_get(queue, lambda _, *parts: reply(parts))

        return await self.ask(request)

    async def declare(self, queue: str, arguments: dict[str, Any]) -> None:
        """Make a durable queue, unless there is one, whatever its settings."""

        def look(channel: Any, reply: Callable[[bool], None]) -> None:
            def on_open(spare: Any) -> None:  # a refusal closes the channel
                spare.add_on_close_callback(lambda _, why: reply(why.reply_code != 404))
                spare.queue_declare(queue, passive=True, callback=lambda _: spare.close())

            self._connection.channel(on_open_callback=on_open)

        if not await self.ask(look):
            await self.ask(
                lambda channel, reply: channel.queue_declare(
                    queue, durable=True, arguments=arguments, callback=reply
                )
            )

    def close(self, why: AmqpError | None = None) -> None:
        """After all that it has been told. The broker takes back what is unacknowledged."""
        self.tell(lambda _: self.fail(why or AmqpUnavailable("the connection was closed")))

    async def closed(self) -> None:
        await result_of(self._ended)

    async def _answer(self, future: Future[T]) -> T:
        with anyio.move_on_after(self._timeout):
            return await result_of(future)
        error = AmqpUnavailable(
            f"RabbitMQ at {self._server} did not answer in {self._timeout:g} seconds"
        )
        self.close(error)
        self._note_end(error)
        raise error

    # In the thread

    def _run(self) -> None:
        try:
            self._connection = pika.SelectConnection(
                self._parameters(), self._on_open, self._on_end, self._on_end, self.loop
            )
            self.loop.start()
        except Exception as error:
            self._note_end(self._explain(error))
        finally:
            self.loop.close()
            self._ended.set_result(None)

    def _parameters(self) -> pika.ConnectionParameters:
        server, heartbeat = self._server, self._server.options.get("heartbeat")
        context, password = server.load_tls(), server.read_password()
        is_default = server.user is None and password is None
        return pika.ConnectionParameters(
            server.host,
            server.port,
            server.path.removeprefix("/") or "/",
            pika.PlainCredentials(
                server.user or "guest", "guest" if is_default else password or ""
            ),
            heartbeat=None if heartbeat is None else int(heartbeat),
            ssl_options=None if context is None else pika.SSLOptions(context, server.host),
            socket_timeout=self._timeout,
            stack_timeout=self._timeout,
            blocked_connection_timeout=self._timeout * 0.9,  # before ours, since it says why
            max_inbound_message_body_size=MAX_BODY,
        )

    def _on_open(self, connection: Any) -> None:
        connection.channel(on_open_callback=self._on_channel)

    def _on_channel(self, channel: Any) -> None:
        self._channel = channel
        gone = AmqpUnavailable(f"RabbitMQ at {self._server} has cancelled the consumer")
        channel.add_on_cancel_callback(lambda _: self.fail(gone))
        channel.add_on_close_callback(lambda _, why: self.fail(self._explain(why)))
        channel.add_callback(lambda _: self._on_got(None), [Basic.GetEmpty], one_shot=False)
        channel.add_on_return_callback(self._on_return)
        channel.confirm_delivery(self._on_confirm, lambda _: self._reply(self._opened, None))

    def _on_return(self, _channel: Any, method: Any, _properties: Any, body: bytes) -> None:
        if self._batch is not None:
            self._batch.returned(method.routing_key, body)

    def _on_confirm(self, frame: Any) -> None:
        if self._batch is not None and self._batch.confirmed(frame.method):
            self._batch = None

    def _act(self, action: Callable[[Any], object]) -> None:
        with suppress(exceptions.ChannelWrongStateError):  # it has just closed, and will say why
            action(self._channel)

    def _reply(self, future: Future[T], answer: T) -> None:
        with self._lock:
            if future in self._requests:
                self._requests.remove(future)
                future.set_result(answer)

    def fail(self, error: AmqpError) -> None:
        self._note_end(error)
        if not (self._connection.is_closing or self._connection.is_closed):
            self._connection.close()

    def _on_end(self, _connection: Any, why: BaseException) -> None:
        self._note_end(self._explain(why))
        self.loop.stop()

    def _note_end(self, error: AmqpError) -> None:
        with self._lock:
            self.error = self.error or error
            while self._requests:
                self._requests.pop().set_exception(self.error)
        self._on_closed()

    def _explain(self, failure: BaseException) -> AmqpError:
        where, causes = f"RabbitMQ at {self._server}", list(_causes(failure))
        text = " ".join(map(str, causes))
        for cause in causes:
            if isinstance(cause, AmqpError):
                return cause
            if isinstance(cause, ssl.SSLCertVerificationError):
                return AmqpError(f"{where} is not trusted: {cause.verify_message}")
            if isinstance(cause, exceptions.ConnectionBlockedTimeout):
                return AmqpUnavailable(f"{where} takes no messages: it is short of memory or disk")
            if isinstance(
                cause, exceptions.ChannelClosedByBroker | exceptions.ConnectionClosedByBroker
            ):
                return _refusal(where, cause.reply_text)
        if "ACCESS_REFUSED" in text:
            return AmqpError(f"{where} refused the user name or password", "ACCESS_REFUSED")
        if "NOT_ALLOWED" in text:
            return AmqpError(f"{where} has no such virtual host for this user", "NOT_ALLOWED")
        if isinstance(failure, exceptions.IncompatibleProtocolError):
            return AmqpUnavailable(f"what answers at {self._server} does not speak AMQP 0-9-1")
        return AmqpUnavailable(f"{where} cannot be reached: {str(causes[-1]) or repr(causes[-1])}")


def _causes(error: BaseException) -> Iterator[BaseException]:
    """pika wraps an error in several others, each in its own way."""
    yield error
    for inner in (
        *error.args,
        *getattr(error, "exceptions", ()),
        getattr(error, "exception", None),
    ):
        if isinstance(inner, BaseException):
            yield from _causes(inner)


def _refusal(where: str, text: str) -> AmqpError:
    code = text.partition(" ")[0]
    if "acknowledgement" in text and "timed out" in text:
        code, text = ACK_TIMEOUT, f"a message took longer than its consumer_timeout ({text})"
    kind = AmqpUnavailable if code in _PASSING else AmqpError
    error = kind(f"{where} answered: {text}", code)
    error.blameless = "message size" not in text
    return error


class _Batch:
    """Messages whose confirms are awaited."""

    def __init__(self, messages: list[Outgoing], server: Login) -> None:
        self.unconfirmed = set(range(len(messages)))
        self.refused: dict[int, AmqpError] = {}
        self._messages = messages
        self._server = server
        self._lowest = self._next_return = 0

    def begin(self, published_before: int, reply: Callable[[None], None]) -> None:
        self._first_tag, self._reply = published_before + 1, reply

    def returned(self, routing_key: str, body: bytes) -> None:
        """A return has no tag. But returns come in order, each before its own confirm."""
        for position in range(self._next_return, len(self._messages)):
            message = self._messages[position]
            if position in self.unconfirmed and message[1:3] == (routing_key, body):
                self._next_return = position + 1
                self.refused[position] = Unroutable(
                    f'RabbitMQ at {self._server} has no queue for the routing key "{routing_key}" '
                    f'on the exchange "{message.exchange}"',
                    "NO_ROUTE",
                )
                return

    def confirmed(self, method: Any) -> bool:
        """Whether that was the last."""
        last = method.delivery_tag - self._first_tag
        answered = self.unconfirmed.intersection(
            range(self._lowest, last + 1) if method.multiple else [last]
        )
        self._lowest = max(self._lowest, last + 1) if method.multiple else self._lowest
        if isinstance(method, Basic.Nack):
            refusal = f"RabbitMQ at {self._server} refused a message, as it does if a queue is full"
            self.refused |= dict.fromkeys(answered, AmqpUnavailable(refusal, "NACK"))
        self.unconfirmed -= answered
        if not self.unconfirmed:
            self._reply(None)
        return not self.unconfirmed
