"""A message while it arrives."""

import os
import time
from collections.abc import Callable
from functools import partial

from .._body import BLOCK, LargeBody, ScratchBody
from .._errors import Reject
from .._headers import BOM, FIELD, is_looping
from .._idna import ascii_address
from .._message import new_id
from .._rewriting import date_header

MAX_EXCESS = 1 << 30
"""How much text past the size limit is read and dropped, for the sake of a proper reply."""


class Draft:
    """One mail transaction: the envelope so far, and the text so far."""

    __slots__ = (
        "_parts", "_room", "_scratch", "_unspilled",
        "begun", "eight_bit", "id", "recipients", "refusal", "sender", "utf8",
    )  # fmt: skip

    def __init__(self, sender: str, max_size: int, *, eight_bit: bool, utf8: bool) -> None:
        self.sender = sender
        self.eight_bit = eight_bit
        self.utf8 = utf8
        self.recipients: list[str] = []
        self.id = new_id()
        self.begun = False
        self.refusal: Reject | None = None
        self._room = max_size
        self._parts: list[bytes] = []
        self._unspilled = 0
        self._scratch: ScratchBody | None = None

    @property
    def endless(self) -> bool:
        return self._room < -MAX_EXCESS

    def begin(self, route: str) -> None:
        """Start the text with its Received header (RFC 5321 §4.4)."""
        # With several recipients, naming one would give away a blind copy.
        only = ascii_address(self.recipients[0]) if len(self.recipients) == 1 else ""
        to = f"\r\n\tfor <{only}>" if "@" in only else ""
        date = date_header(int(time.time()))
        self._parts.append(f"Received: {route} id {self.id}{to};\r\n\t{date}\r\n".encode())
        self.begun = True

    def add(self, text: bytes) -> None:
        self._room -= len(text)
        if self.refusal is not None:
            return
        if self._room < 0:
            self.refuse(too_large())
        else:
            self._parts.append(text)
            self._unspilled += len(text)

    def refuse(self, refusal: Reject) -> None:
        """Let go of the text. The client is told when it has sent the rest."""
        self.refusal = refusal
        self.discard()

    def discard(self) -> None:
        """Give back the memory and the disk space. A message made from this loses a large text."""
        self._parts = []
        self._unspilled = 0
        if self._scratch is not None:
            self._scratch.close()
            self._scratch = None

    def must_spill(self, *, ended: bool) -> bool:
        if ended and self._scratch is not None:
            return self._unspilled > 0
        return self._unspilled > BLOCK

    def spill(self, directory: str | os.PathLike[str] | None) -> Callable[[], None]:
        """Returns a function that moves the text so far to disk. That blocks, and raises OSError.

        Raises Reject if the message cannot be accepted.
        """
        text = self._take()
        if self._scratch is None:
            self._scratch = ScratchBody(directory)
        return partial(self._scratch.append, text)

    def finish(self) -> bytes | LargeBody:
        """The whole text. Raises Reject if the message cannot be accepted."""
        if self.refusal is not None:
            raise self.refusal
        return self._scratch or self._take()

    def _take(self) -> bytes:
        parts, self._parts, self._unspilled = self._parts, [], 0
        text = b"".join(parts)
        if self._scratch is None:
            # Below our Received header, a saved file's mark would spoil the name of a field.
            ours = len(parts[0])
            if text.startswith(BOM, ours) and FIELD.match(text[ours + len(BOM) :]):
                text = text[:ours] + text[ours + len(BOM) :]
            if is_looping(text):
                raise Reject(554, "5.4.6 Too many Received headers: this message is in a loop")
        return text


def too_large() -> Reject:
    return Reject(552, "5.3.4 The message is larger than this server accepts")
