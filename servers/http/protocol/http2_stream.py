"""One request of an HTTP/2 connection, with its reply.

The client may send only what the stream's window allows, and the window reopens only when a
handler asks for more. A handler that sends waits while much of its own reply is unsent.
"""

from math import inf
from time import monotonic
from typing import Protocol

from pipeflow import net

from .._files import FileBody
from .._head import Fields, Head
from .._messages import Request, Upload
from .._settings import READ_AHEAD
from .._shared import SharedState
from .checks import BadRequest, check_body_size
from .exchange import Exchange, Progress
from .http2_session import CANCEL, INTERNAL_ERROR, NO_ERROR, Session

# A stream begins with a window of 64 KiB, which would make an upload slow over a long distance.
_WIDE_WINDOW = 1024**2
_HIGH_WATER = 64 * 1024
# Some clients send their whole body before they read, and would lose the reply to a reset.
_LINGER, _MAX_LINGER = 2.0, 30.0


class Parent(Protocol):
    """What a stream needs of its connection."""

    server: tuple[str, int | None]
    session: Session
    shared: SharedState
    transport: net.Connection
    unanswered: int
    writers: set["Http2Stream"]

    def flush(self) -> None: ...
    def flush_held(self) -> None: ...
    def flush_soon(self, streamer: int = 0) -> bool: ...
    def may_widen(self, stream: "Http2Stream") -> bool: ...
    def unread(self) -> int: ...
    def wake_by(self, due: float) -> None: ...


class Http2Stream(Exchange):
    __slots__ = (
        "_body_due", "_has_all", "_is_wide", "_linger_until", "_number", "_output_due", "_parent",
        "_reply", "_unacknowledged", "_unsent", "holds_output", "is_abandoned", "is_put_off",
    )  # fmt: skip

    file_piece = _HIGH_WATER
    _reply: Progress | None

    def __init__(self, parent: Parent, number: int, request: Request, has_all: bool) -> None:
        self._parent, self._number, self._has_all = parent, number, has_all
        self.shared = shared = parent.shared
        self.transport, self.server = parent.transport, parent.server
        self.request = request
        self._reply = self._changed = self._on_end = None
        self._offered = self._is_wide = self.holds_output = self.is_abandoned = False
        self.is_put_off = False
        self._unacknowledged = self._unsent = 0
        self._body_due = self._output_due = self._linger_until = inf
        request._connection, request._began = self, monotonic()
        request._context = shared.context.copy()

    # Reading

    def advance(self) -> None:
        """Do whatever a head, or more of a body, calls for."""
        if (request := self.request) is None or self.is_put_off:
            return
        if self._offered:
            self._notify()
        elif (
            (upload := request._upload) is None
            or not self.shared.gathers(request)
            or self._gather(request, upload)
        ):
            self._offer(request)

    def can_come_again(self) -> bool:
        """Not if its body is still being sent, or may be one that can be read only once."""
        request = self.request
        if request is None or request._upload is None:
            return True
        return self._has_all and bool(request.header("content-length"))

    def on_body(self, piece: bytes, is_last: bool) -> None:
        self._unacknowledged += len(piece)
        self._has_all, self._body_due = is_last, inf
        request, shared = self.request, self.shared
        if request is None or (upload := request._upload) is None:
            self._discard_body()
            return
        try:
            check_body_size(upload.received + len(piece), shared.settings)
            if not shared.budget.read_ahead and self._parent.unread() > READ_AHEAD:
                shared.budget.refuses_more()
                raise BadRequest(503, "the server is short of memory")
        except BadRequest as bad:
            upload.discard()
            self._reject(request, bad)
            return
        upload.add(piece)
        upload.complete = is_last

    def ask_for_body(self, upload: Upload) -> None:
        parent = self._parent
        if upload.awaits_continue and self._reply is None:
            upload.awaits_continue = False
            parent.session.send_continue(self._number)
        self._acknowledge()
        if not self._is_wide and upload.received and parent.may_widen(self):
            self._is_wide = True
            parent.session.set_window(self._number, _WIDE_WINDOW)
        self._body_due = due = monotonic() + self.shared.settings.timeout_body
        parent.wake_by(due)
        parent.flush()

    def _acknowledge(self) -> None:
        if size := self._unacknowledged:
            self._unacknowledged = 0
            self._parent.session.acknowledge(self._number, size)

    def _discard_body(self) -> None:
        self._acknowledge()
        if not self._has_all:
            now = monotonic()
            self._linger_until = min(self._linger_until, now + _MAX_LINGER)
            self._body_due = due = min(self._linger_until, now + _LINGER)
            self._parent.wake_by(due)

    # Writing

    def respond(self, request: Request, head: Head, body: bytes) -> None:
        if request is not self.request:
            return
        size, parent, common = len(body), self._parent, self.shared.common_fields
        if head.bodiless or request.method == "HEAD":
            # An app may leave out the body for HEAD, which says nothing of its length.
            fields, body, size = head.for_http2(common, size or None), b"", 0
        else:
            if head.length != size and head.length is not None:
                reply = Progress(request, head, None)
                reply.count(size)
                reply.check_complete()
            fields = head.for_http2(common, size)
        parent.session.send_head(self._number, fields, body, True)
        parent.unanswered -= 1
        self._finish(request, head.status, size, size)

    def begin(
        self,
        request: Request,
        head: Head,
        size: int | None = None,
        first: bytes = b"",
        has_trailers: bool = False,
    ) -> None:
        if request is self.request:
            reply = Progress(request, head, size)
            first = first if reply.count(len(first)) else b""
            self._reply = reply
            self._parent.unanswered -= 1
            fields = head.for_http2(self.shared.common_fields, size)
            self._parent.session.send_head(self._number, fields, first, False)
            self._send(len(first))

    def write(self, request: Request, data: bytes) -> bool:
        if request is not self.request or (reply := self._reply) is None:
            return False
        if reply.count(len(data)):
            self._parent.session.send_body(self._number, data, False)
            self._send(len(data))
        return self._unsent <= _HIGH_WATER and not self.transport.closed

    def end(self, request: Request, data: bytes = b"", trailers: Fields = ()) -> None:
        if request is not self.request or (reply := self._reply) is None:
            return
        data = data if reply.count(len(data)) else b""
        reply.check_complete()
        session, has_trailers = self._parent.session, bool(trailers) and not reply.silent
        if data or not has_trailers:
            session.send_body(self._number, data, not has_trailers)
        if has_trailers:
            session.send_trailers(self._number, trailers)
        self._finish(request, reply.status, reply.size, len(data))

    async def sendfile(self, request: Request, file: FileBody, span: range) -> int:
        return 0  # every byte has to go into a frame

    def _send(self, size: int) -> None:
        parent = self._parent
        self._count_unsent(size)
        if self._unsent > _HIGH_WATER:
            parent.flush()
        else:
            self.holds_output = parent.flush_soon(self._number)

    def _count_unsent(self, size: int) -> None:
        self._unsent += size
        self._parent.writers.add(self)
        if self._unsent > _HIGH_WATER:
            self._parent.session.put_last(self._number)

    def flush(self) -> None:
        self.holds_output = False
        self._parent.flush_held()

    def _is_congested(self) -> bool:
        return self._unsent > _HIGH_WATER

    def follow_output(self) -> bool:
        """See how the reply has got on. Returns whether some of it is still unsent."""
        unsent = self._parent.session.unsent(self._number)
        if unsent < self._unsent or self._output_due == inf:
            if self._unsent > _HIGH_WATER >= unsent:
                self._notify()
            self._unsent, self._output_due = unsent, inf
            if unsent and (patience := self.transport.write_timeout) is not None:
                self._output_due = due = monotonic() + patience
                self._parent.wake_by(due)
        return unsent > 0

    # Ending

    def _finish(self, request: Request, status: int, size: int, last: int) -> None:
        self._forget_request(status, size)
        if not self._has_all:
            if request._upload is not None:
                request._upload.discard()
            self._discard_body()
        if last:
            self._count_unsent(last)
        self.holds_output = self._parent.flush_soon(0 if self._reply is None else self._number)

    def _break_off(self) -> None:
        self._parent.flush()  # a reset would overtake what has been written
        self._reset(INTERNAL_ERROR)
        self._parent.flush()

    def _reset(self, code: int) -> None:
        self._parent.session.reset(self._number, code)
        self._body_due = self._output_due = inf
        self._cut_short()

    def _cut_short(self) -> None:
        if self.request is not None and self._reply is None:
            self._parent.unanswered -= 1
        super()._cut_short()

    def on_time(self, now: float) -> float:
        """Act on a deadline that has passed. Returns the next."""
        if self._output_due <= now:
            self.is_abandoned = True
            self._reset(CANCEL)
        elif self._body_due <= now:
            self._body_due = inf
            if self.request is not None:
                seconds = self.shared.settings.timeout_body
                self._reject(self.request, BadRequest(408, f"the body paused for {seconds:g} s"))
            elif self._unsent or self.transport.congested:
                self._body_due = now + _LINGER
            else:
                self._reset(NO_ERROR)  # the reply is complete (RFC 9113 section 8.1)
        return min(self._body_due, self._output_due)

    def on_closed(self) -> None:
        """The stream is over, whether by its natural end, a reset or the connection's loss."""
        self._parent.writers.discard(self)
        if self._unacknowledged:
            self._acknowledge()
        if self.is_put_off:
            self.request = None  # it is counted and logged by whoever gets it next
        elif self.request is not None:
            self.is_abandoned = True
            self._cut_short()
