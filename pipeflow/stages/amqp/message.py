"""A RabbitMQ message with all that comes with it."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

T = TypeVar("T", default=Any)


@dataclass(slots=True)
class Message(Generic[T]):
    """What `amqpread` writes with `envelope`. `amqpwrite` uses its value, headers and properties.

    `properties` has the other AMQP properties that are set, such as `message_id` and `reply_to`.
    """

    value: T
    headers: dict[str, Any] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict)
    exchange: str = ""
    routing_key: str = ""
    redelivered: bool = False
