"""How an operator's command reaches a running relay: by a line added to the relay's own file."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

RELAY = "relay-"  # How a relay's name begins. No other state comes later in the alphabet.
_RETRY = b"retry"
_READ_EVERY = 0.0005


def recall(spool: Path, rows: Iterable[tuple[int, str]]) -> None:
    """Of these keys and states, have each that a relay holds put back unsent."""
    by_relay = defaultdict(list)
    for key, state in rows:
        if state.startswith(RELAY):
            by_relay[state].append(b"%d" % key)
    for relay, keys in by_relay.items():
        _leave(spool / "relays" / relay, b"\n".join(keys))


def ask_for_retry(spool: Path) -> None:
    for relay in spool.glob("relays/*"):
        _leave(relay, _RETRY)


def _leave(relay: Path, note: bytes) -> None:
    with suppress(FileNotFoundError), open(os.open(relay, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(note + b"\n")


class Notes:
    """A relay's end. `recalled` has the keys that it must not send, as of the last `read`."""

    def __init__(self, fd: int) -> None:
        self.recalled: set[int] = set()
        self._fd = fd
        self._retry_asked = False
        self._partial = b""
        self._next_reading = 0.0

    def retry_asked(self) -> bool:
        """Whether an operator has asked for a retry since the last call."""
        self.read()
        asked, self._retry_asked = self._retry_asked, False
        return asked

    def read(self) -> None:
        if (now := time.monotonic()) < self._next_reading:
            return
        self._next_reading = now + _READ_EVERY
        while notes := os.read(self._fd, 400):
            *lines, self._partial = (self._partial + notes).split(b"\n")
            self._retry_asked |= _RETRY in lines
            self.recalled.update(int(line) for line in lines if line.isdigit())
