"""What a conversation can ask of the outside world."""

import enum
from typing import NamedTuple

from .._message import Message
from .draft import Draft


class Recipient(str):
    """The address that a recipient hook is asked about, and who asks.

    `peer` is the client's IP address, `helo` the name that it gave itself, and `sender` the
    message's. `user` is its login or None, and `trusted` says whether it may send anywhere.
    """

    peer: str
    helo: str
    sender: str
    user: str | None
    trusted: bool


class QueueRequest(enum.Enum):
    LIST = b"LIST"
    RETRY = b"RETRY"


class Login(NamedTuple):
    user: str
    password: str


class Signal(enum.Enum):
    START_TLS = enum.auto()
    CLOSE = enum.auto()


Event = Message | Recipient | Login | QueueRequest | Draft | Signal
