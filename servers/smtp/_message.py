"""The record that mail pipelines carry."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ._body import BLOCK, LargeBody
from ._headers import MAX_CRS

if TYPE_CHECKING:
    from email.message import EmailMessage

_FORMAT = b"pipeflow-mail"
_VERSION = b"1"
_ENVELOPE = ("sender", "recipients", "peer", "user", "id", "eight_bit", "utf8")
_envelope_of = attrgetter(*_ENVELOPE)
# Whatever else an address is, it must not be able to end a command, a path or a header.
_SAFE = r"\x00-\x1f\x7f\ud800-\udfff"
_ADDRESS = re.compile(rf'(?:"(?:[^"\\{_SAFE}]|\\[ -~])*")?[^<> "{_SAFE}]*')
_ID = re.compile(r"[0-9A-Za-z_-]{1,64}")
_DOUBLED_CR = re.compile(rb"\r{2,%d}\n" % MAX_CRS)


class Message:
    """One mail message and its envelope. Treat it as immutable: `replace` makes a changed copy.

    `sender` is "" for a bounce. `peer` is the client's IP address and `user` the name that it
    logged in with, if any. `eight_bit` and `utf8` say whether the sender declared BODY=8BITMIME
    and SMTPUTF8. A body of over 1 MiB is `large`: it may be on disk, and is best read in a thread.
    `submitted_to` is our own host name if the client was trusted or logged in, and else None.
    `trusted` is False for a stranger's mail, which is never signed.
    Raises ValueError if an address could not be sent in a command.
    """

    __slots__ = ("_body", "size", "large", "submitted_to", "trusted", *_ENVELOPE)

    def __init__(
        self,
        sender: str,
        recipients: Iterable[str],
        body: bytes | LargeBody,
        *,
        peer: str | None = None,
        user: str | None = None,
        id: str | None = None,
        eight_bit: bool = False,
        utf8: bool = False,
    ) -> None:
        to = dict.fromkeys([recipients] if isinstance(recipients, str) else recipients)
        if not to or "" in to:
            raise ValueError("a message needs at least one recipient, and none may be empty")
        for address in (sender, *to):
            if not _ADDRESS.fullmatch(address):
                raise ValueError(f"{address!r} is not a bare address, such as ann@example.org")
        if not isinstance(body, (bytes, LargeBody)):
            raise TypeError(f"a message's body is bytes, not {type(body).__name__}")
        if peer is not None and not (isinstance(peer, str) and peer.isprintable() and peer):
            raise ValueError(f"{peer!r} is not a client's address")
        if id is not None and not _ID.fullmatch(id):
            raise ValueError(f"{id!r} is not a message id")
        self._fill(body, sender, to, peer, user, id or new_id(), eight_bit, utf8)

    def _fill(
        self,
        body: bytes | LargeBody,
        sender: str,
        recipients: Iterable[str],
        peer: str | None,
        user: str | None,
        id: str,
        eight_bit: bool,
        utf8: bool,
        submitted_to: str | None = None,
        trusted: bool = False,
    ) -> "Message":
        self._body = body
        self.size = len(body) if isinstance(body, bytes) else body.size
        self.large = self.size > BLOCK
        self.sender = sender
        self.recipients = tuple(recipients)
        self.peer = peer
        self.user = user
        self.id = id
        self.eight_bit = eight_bit
        self.utf8 = utf8
        self.submitted_to = submitted_to
        self.trusted = trusted or peer is None or user is not None
        return self

    @property
    def body(self) -> bytes:
        """Headers and text, exactly as received. This reads a large message into memory."""
        body = self._body
        return body if isinstance(body, bytes) else b"".join(body.blocks())

    @property
    def ascii(self) -> bool:
        body = self._body
        return body.isascii() if isinstance(body, bytes) else body.ascii

    def blocks(self) -> Iterator[bytes]:
        """The body in pieces of at most 1 MiB. For a large message, each step may read the disk."""
        body = self._body
        if isinstance(body, bytes):
            return (body[start : start + BLOCK] for start in range(0, len(body), BLOCK))
        return body.blocks()

    def parse(self) -> "EmailMessage":
        """The body as the standard library's `email` package reads it."""
        import email.policy

        text = _DOUBLED_CR.sub(b"\r\n", self.body)  # Or it would see a blank line after each.
        return email.message_from_bytes(text, policy=email.policy.default)

    def replace(self, **changes: Any) -> "Message":
        """A copy with some of the constructor's arguments changed."""
        copy = Message(**{**self._fields(), "body": self._body, **changes})
        copy.submitted_to, copy.trusted = self.submitted_to, copy.trusted or self.trusted
        return copy

    def to_bytes(self) -> bytes:
        """Three parts: the line `pipeflow-mail 1`, the envelope as a line of JSON, and the body."""
        envelope = json.dumps(self._fields()).encode()
        return b"%b %b\n%b\n%b" % (_FORMAT, _VERSION, envelope, self.body)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Message":
        """The inverse of `to_bytes`. Raises ValueError for anything else, or a newer version."""
        parts = data.split(b"\n", 2)
        name, _, version = parts[0].partition(b" ")
        if name != _FORMAT or len(parts) < 3 or not version.isdigit():
            raise ValueError("these bytes are not an encoded mail message")
        if version != _VERSION:
            raise ValueError(
                f"this message is in format {version[:9].decode()}, and this pipeflow reads "
                f"format {_VERSION.decode()}: upgrade pipeflow"
            )
        try:
            return cls(body=parts[2], **json.loads(parts[1].decode()))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the message's envelope is damaged: {error}") from None

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ENVELOPE}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        return self._fields() == other._fields() and self.body == other.body

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        """All of it, so that `console` shows the mail and `>>` keeps it."""
        return (envelope_headers(self) + self.body).decode(errors="backslashreplace")

    def __repr__(self) -> str:
        to = ", ".join(self.recipients)
        return f"<Message {self.id} from <{self.sender}> to {to}, {self.size} bytes>"


def require_message(record: object) -> Message:
    if not isinstance(record, Message):
        raise TypeError(f"this stage takes smtp.Message records, not {type(record).__name__}")
    return record


def new_id() -> str:
    return os.urandom(8).hex()


def checked_message(body: bytes | LargeBody, *envelope: Any) -> Message:
    """A message whose envelope, in the constructor's order, is known to be sound."""
    return Message.__new__(Message)._fill(body, *envelope)


def with_body(message: Message, body: bytes | LargeBody) -> Message:
    """`message.replace(body=body)`, without checking the envelope again."""
    return checked_message(body, *_envelope_of(message), message.submitted_to, message.trusted)


def pack_envelope(message: Message) -> bytes:
    """The spool's form of an envelope: a line for each field. No address holds a newline."""
    flags = ("8" if message.eight_bit else "") + ("U" if message.utf8 else "")
    flags += "" if message.trusted else "S"
    user = "" if message.user is None else json.dumps(message.user)
    fields = (message.id, flags, message.peer or "", user, message.sender, *message.recipients)
    return "\n".join(fields).encode()


def unpack_envelope(envelope: bytes, body: bytes | LargeBody) -> Message:
    id, flags, peer, user, sender, *to = envelope.decode().split("\n")
    name = json.loads(user) if user else None
    marks = "8" in flags, "U" in flags, None, "S" not in flags
    return checked_message(body, sender, to, peer or None, name, id, *marks)


def envelope_headers(message: Message) -> bytes:
    """What final delivery puts above the body (RFC 5321 §4.4)."""
    to = ",\r\n\t".join(message.recipients)
    return f"Return-Path: <{message.sender}>\r\nEnvelope-To: {to}\r\n".encode()
