"""An HTTP/2 connection (RFC 9113): many requests at once, each on a stream of its own.

Invariants:
- A stream is in `_streams` from its head until the session has closed it, which may be long after
  its request has ended: the end of its reply can wait for a window.
- Nothing is taken from the session while the socket is congested, so a short reply never waits
  behind much of a long one.
- The connection's one deadline is no later than `_due`, nor than any deadline of a stream.
"""

from math import inf
from time import monotonic

from pipeflow import net
from pipeflow.extend import Logger

from .._head import Fields
from .._messages import Request
from .._settings import LAST_CALL, READ_AHEAD
from .._shared import SharedState
from .checks import BadRequest
from .exchange import ends_of
from .http2_lull import Lull
from .http2_requests import RequestMaker
from .http2_session import ENHANCE_YOUR_CALM, MAX_RESETS, NO_ERROR, RESETS_A_SECOND, Session
from .http2_stream import Http2Stream

log = Logger("pipeflow.http")

# HPACK can make a head thousands of times its size, so limits are checked this often.
_SLICE = 16 * 1024
_TIME_FOR_PONG = 1.0
_LONGEST_HOLD = 0.001  # of output, for other streams' output to join it
_MAX_WIDE_WINDOWS = 8


class Http2Connection(net.Receiver):
    __slots__ = (
        "_arrived", "_backlog", "_due", "_held_since", "_is_busy", "_is_leaving", "_is_warned",
        "_lull", "_maker", "_resets", "_resets_at", "_streamed_at", "_streamer", "_streams",
        "_wake_at", "_wide", "server", "session", "shared", "transport", "unanswered", "writers",
    )  # fmt: skip

    def __init__(self, transport: net.Connection, shared: SharedState) -> None:
        self.transport, self.shared = transport, shared
        client, self.server, scheme = ends_of(transport)
        self.session = Session(shared.settings, self, transport.write)
        self.unanswered = 0  # the requests whose replies have not begun
        self.writers: set[Http2Stream] = set()  # the streams that have output in the session
        self._maker = RequestMaker(shared, client, scheme)
        self._streams: dict[int, Http2Stream] = {}
        self._arrived: list[Http2Stream] = []  # those that this read has brought something for
        self._lull: Lull | None = None
        self._wide: set[Http2Stream] = set()
        self._is_busy = self._is_warned = self._is_leaving = False
        self._held_since = self._resets = self._resets_at = self._streamed_at = 0.0
        self._streamer = 0
        self._backlog = 0  # the input, bodies aside, since the socket became congested
        self._due = self._wake_at = inf
        shared.connections[transport] = self
        transport.attach(self)
        self._wait(shared.settings.timeout_keep_alive or shared.settings.timeout_header)
        self.flush()
        if shared.stopping:
            self._wait(_TIME_FOR_PONG)  # its first request shows how it is to be sent away

    def requests(self) -> list[Request]:
        return [request for each in list(self._streams.values()) if (request := each.request)]

    # From the socket

    def on_data(self, data: bytes) -> None:
        transport = self.transport
        self._is_busy = True
        if len(data) <= _SLICE:
            self.session.receive(data)
        else:
            for at in range(0, len(data), _SLICE):
                self.session.receive(data[at : at + _SLICE])
        # Only now, so that a request which was reset within this read costs no handler anything.
        arrived, self._arrived = self._arrived, []
        for stream in arrived:
            stream.advance()
        self._is_busy = False
        if not self.shared.keeps_alive and arrived:
            self.stop()
        if not transport.closing and self.session.has_output:
            self.flush()
        if transport.congested:
            # A frame may call for another in answer, which the session has to keep.
            self._backlog += len(data)
            if self._backlog > READ_AHEAD:
                transport.pause_reading()
        else:
            self._backlog = 0

    def on_drained(self) -> None:
        self._backlog = 0
        self.transport.resume_reading()
        self.flush()

    def on_eof(self) -> None:
        self.on_finished("")

    def on_lost(self, error: Exception | None) -> None:
        self._lose_streams()
        self.session.let_go()
        del self.shared.connections[self.transport]

    # From the session

    def on_request(self, number: int, fields: Fields, is_last: bool) -> None:
        self.unanswered += 1
        try:
            request = self._maker.make(fields, not is_last)
        except BadRequest as bad:
            request = Request(dict(fields)[b":method"].decode(), b"-", None, "2")
            request.client = self._maker.client
            self._streams[number] = stream = Http2Stream(self, number, request, is_last)
            stream.refuse(request, bad.status, str(bad))
        else:
            self._streams[number] = stream = Http2Stream(self, number, request, is_last)
            self._arrived.append(stream)
            if self._lull is not None:
                self._lull.put_off(number, stream)

    def on_body(self, number: int, piece: bytes, is_last: bool) -> None:
        self._backlog -= len(piece)
        if (stream := self._streams.get(number)) is None:
            self.session.acknowledge(number, len(piece))
            return
        stream.on_body(piece, is_last)
        if not self._arrived or self._arrived[-1] is not stream:
            self._arrived.append(stream)

    def on_stream_closed(self, number: int, our_fault: Exception | None) -> None:
        if (stream := self._streams.pop(number, None)) is None:
            return
        if our_fault is not None:
            log.error("a reply cannot be sent in HTTP/2", cause=str(our_fault))
        if stream.request is not None:
            self._count_reset()
        stream.on_closed()
        if self._wide:
            self._wide.discard(stream)
        if self._lull is not None:
            self._lull.on_stream_closed(number)
        elif not (self._streams or self._is_warned):
            self._wait(self.shared.settings.timeout_keep_alive)

    def on_pong(self) -> None:
        if self._lull is not None:
            self._lull.on_pong()
        elif self._is_warned:
            self._leave()

    def on_finished(self, cause: str) -> None:
        if cause:
            log.info("an HTTP/2 connection failed", client=str(self.transport.peer), cause=cause)
        self.transport.close()
        self._lose_streams()

    def _lose_streams(self) -> None:
        streams, self._streams, self._lull = self._streams, {}, None
        for stream in streams.values():
            stream.on_closed()
        self._wide.clear()

    def _count_reset(self) -> None:
        """A stream that is reset makes room for another, though its handler may still work."""
        now = monotonic()
        forgiven = (now - self._resets_at) * RESETS_A_SECOND
        self._resets, self._resets_at = max(self._resets - forgiven, 0) + 1, now
        if self._resets > MAX_RESETS:
            self._leave(code=ENHANCE_YOUR_CALM)

    # For the streams

    def unread(self) -> int:
        """The bytes of request bodies that are in memory."""
        return sum(request._upload.size for request in self.requests() if request._upload)

    def may_widen(self, stream: Http2Stream) -> bool:
        """Whether this stream may have a wide window, from now until it closes."""
        if len(self._wide) < _MAX_WIDE_WINDOWS and self.shared.budget.read_ahead:
            self._wide.add(stream)
        return stream in self._wide

    def flush_soon(self, streamer: int = 0) -> bool:
        """Send now; or, if other streams are likely to add something, when the apps pause.

        That is so while any request is unanswered, and while replies that are sent in pieces
        take turns; but only in a brisk server. `streamer` is the number of the stream, if its
        reply is one of those. Returns whether the output is being kept.
        """
        is_shared = self.unanswered
        if streamer:
            now = monotonic()
            is_shared |= streamer != self._streamer and now - self._streamed_at < _LONGEST_HOLD
            self._streamer, self._streamed_at = streamer, now
        if is_shared and self.shared.pace.is_brisk(now := monotonic()):
            if not self._held_since:
                self._held_since = now
                self.shared.once_apps_pause(self, self.flush_held)
            if now - self._held_since < _LONGEST_HOLD:
                return True
        self.flush()
        return False

    def flush_held(self) -> None:
        if self._held_since:
            self.flush()

    def flush(self) -> None:
        if self._is_busy:
            return  # whoever is busy will flush
        transport, self._held_since, self._is_busy = self.transport, 0.0, True
        # An idle httpx reads nothing, so it sees GOAWAY in time only if that comes with a reply.
        may_leave = self._lull is not None
        try:
            while not (transport.congested or transport.closing) and self.session.send(may_leave):
                pass
        finally:
            self._is_busy = False
        if self.writers:
            self.writers = {stream for stream in self.writers if stream.follow_output()}

    def wake_by(self, due: float) -> None:
        if due < self._wake_at:
            self._wake_at = due
            self.transport.set_deadline(due - monotonic())

    # Time

    def _wait(self, seconds: float) -> None:
        self._due = due = monotonic() + seconds
        if due < self._wake_at:
            self.wake_by(due)

    def on_deadline(self) -> None:
        now, self._wake_at = monotonic(), inf
        if self._due <= now:
            self._due = inf
            if self._is_warned or not self._streams:
                self._leave()
        if self._lull is not None:
            self.wake_by(self._lull.on_time(now))
        for stream in list(self._streams.values()):
            self.wake_by(stream.on_time(now))
        self.wake_by(self._due)
        self.flush()

    def stop(self) -> None:
        if self._is_warned or self.transport.closing:
            return
        self._is_warned = True
        if self.session.is_httpx:
            self._due = inf
            self._lull = Lull(
                self.shared, self._streams, self.session.ping, self.wake_by, self._leave
            )
        else:
            self.session.warn_of_goaway()
            self._wait(_TIME_FOR_PONG if self._streams else LAST_CALL)
            self.flush()

    def _leave(self, last: int | None = None, code: int = NO_ERROR) -> None:
        if not self._is_leaving:
            self._is_warned = self._is_leaving = True
            self._lull = None
            self.session.goaway(code, last)
