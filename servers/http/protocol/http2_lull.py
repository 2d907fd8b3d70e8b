"""Ending the connection of a client that fails every request which is open when GOAWAY comes.

httpx does that, but it sends again those that GOAWAY says were never begun (RFC 9113 section 8.7).
So new requests are put off until the others have finished, and only then is GOAWAY sent.
"""

from collections.abc import Callable, Mapping
from math import inf
from time import monotonic

from .._settings import LAST_CALL
from .._shared import SharedState
from .http2_stream import Http2Stream

_LONGEST_DELAY = 3.0  # httpx waits 5 s for a reply
_QUIET = 0.25  # it also fails a request that it is just about to send
_KEPT_IDLE = 5.0  # for so long it may send on an idle connection, without seeing that it has ended


class Lull:
    """Waits until all the open `streams` are ones that it has put off. Then it calls `leave`.

    That is given the number of the last stream that was begun, or None if all were.
    """

    def __init__(
        self,
        shared: SharedState,
        streams: Mapping[int, Http2Stream],
        ping: Callable[[], None],
        wake_by: Callable[[float], None],
        leave: Callable[[int | None], None],
    ) -> None:
        self._streams, self._ping, self._wake_by, self._leave = streams, ping, wake_by, leave
        self._pings_left, self._awaits_pong = 0, False
        self._put_off: dict[int, Http2Stream] = {}
        self._lone: int | None = None  # a stream that had to be begun, with no other open
        self._last_call = _KEPT_IDLE if shared.has_successor else LAST_CALL
        self._quiet_at = self._overdue_at = inf
        self._wait_for_quiet()

    def put_off(self, number: int, stream: Http2Stream) -> None:
        stream.is_put_off = True
        self._put_off[number], self._lone = stream, None
        self._overdue_at = min(self._overdue_at, monotonic() + _LONGEST_DELAY)
        self._wait_for_quiet()

    def on_stream_closed(self, number: int) -> None:
        self._put_off.pop(number, None)
        if number == self._lone:
            self._leave(None)  # its client's next request would be no better
        else:
            self._wait_for_quiet()

    def _has_come(self) -> bool:
        return len(self._streams) == len(self._put_off)

    def _wait_for_quiet(self) -> None:
        # Its requests take turns to read, and one whose reply is there still waits for its turn.
        # So each that has been put off is given something to read.
        self._pings_left, self._quiet_at = len(self._put_off) if self._has_come() else 0, inf
        self._wake_by(self._overdue_at)
        if not self._awaits_pong:
            self._ping_or_wait()

    def on_pong(self) -> None:
        if self._awaits_pong:
            self._ping_or_wait()

    def _ping_or_wait(self) -> None:
        self._awaits_pong = self._pings_left > 0
        if self._awaits_pong:
            self._pings_left -= 1
            self._ping()
        elif self._has_come():
            self._quiet_at = monotonic() + (_QUIET if self._put_off else self._last_call)
            self._wake_by(self._quiet_at)

    def on_time(self, now: float) -> float:
        """Act on a deadline that has passed. Returns the next."""
        if (due := min(self._quiet_at, self._overdue_at)) > now:
            return due
        has_come, put_off, self._put_off = self._has_come(), self._put_off, {}
        self._quiet_at = self._overdue_at = inf
        self._pings_left = 0
        # httpx takes a last stream of 0 to mean that there is no such limit.
        if has_come and 1 not in put_off and all(map(Http2Stream.can_come_again, put_off.values())):
            self._leave(min(put_off) - 2 if put_off else None)
            return inf
        if has_come and len(put_off) == 1:
            [self._lone] = put_off
        for stream in put_off.values():
            stream.is_put_off = False
            stream.advance()
        return inf
