"""`amqpwrite`: publishing a batch, and again whatever the broker did not confirm."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

import pika

from ...extend import Logger, Login, Reconnection
from .connection import MAX_BODY, Connection, Outgoing
from .message import Message
from .server import AmqpError, AmqpUnavailable, check_name


@dataclass
class Writer:
    server: Login
    exchange: str
    routing_key: str | Callable[[Any], str]
    encode: Callable[[Any], bytes]
    content_type: str | None
    mandatory: bool
    timeout: float

    def __post_init__(self) -> None:
        self._usual: dict[str, Any] = {"content_type": self.content_type, "delivery_mode": 2}
        self._properties = pika.BasicProperties(**self._usual)
        self._connection: Connection | None = None
        self._reconnection = Reconnection("RabbitMQ", Logger("pipeflow.amqp"), self.timeout)

    def prepare(self, record: Any) -> tuple[Outgoing, int]:
        key, properties = self.routing_key, self._properties
        if not isinstance(key, str):
            check_name(key := key(record), "routing key")
        if isinstance(record, Message):
            given = self._usual | record.properties
            given["headers"] = record.headers or None
            properties, record = pika.BasicProperties(**given), record.value
            properties.encode()  # so that a bad one fails here, with its own record
        body = self.encode(record)
        if len(body) > MAX_BODY:
            raise ValueError(f"a record has {len(body):,} bytes; RabbitMQ takes {MAX_BODY:,}")
        return Outgoing(self.exchange, key, body, properties), len(body)

    @asynccontextmanager
    async def connected(
        self,
    ) -> AsyncIterator[Callable[[list[Outgoing]], Awaitable[Mapping[int, Exception]]]]:
        try:
            yield self._send
        finally:
            if self._connection is not None:
                self._connection.close()

    async def _send(self, messages: list[Outgoing]) -> dict[int, AmqpError]:
        refused: dict[int, AmqpError] = {}
        positions = list(range(len(messages)))
        while True:
            began = monotonic()
            errors = await self._send_once([messages[position] for position in positions])
            for position in positions if refused else ():
                del refused[position]
            refused |= {positions[number]: error for number, error in errors.items()}
            positions = sorted(n for n in refused if isinstance(refused[n], AmqpUnavailable))
            if not positions:
                self._reconnection.all_is_well()
                break
            try:
                await self._reconnection.back_off(refused[positions[0]], began, patient=False)
            except AmqpUnavailable:
                break
        for error in refused.values():
            error.blameless = error.code != "NO_ROUTE" or isinstance(self.routing_key, str)
        return refused

    async def _send_once(self, messages: list[Outgoing]) -> Mapping[int, AmqpError]:
        try:
            if self._connection is None or self._connection.error is not None:
                self._connection = Connection(self.server, self.timeout)
                await self._connection.opened()
        except AmqpUnavailable as error:
            return dict.fromkeys(range(len(messages)), error)
        return await self._connection.publish(messages, mandatory=self.mandatory)
