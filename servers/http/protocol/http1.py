"""An HTTP/1.1 connection: its requests are offered one at a time, and answered in order.

Invariants:
- The connection's one deadline serves whichever wait `_timer` names.
- Nothing is read while a request waits its turn, or while too much of a body lies unread.
"""

from enum import Enum, auto
from time import monotonic
from typing import BinaryIO, cast

from pipeflow import net

from .._files import PIECE, FileBody
from .._head import Fields, Head
from .._messages import Request, Upload
from .._settings import LAST_CALL
from .._shared import SharedState
from .checks import BadRequest
from .exchange import Exchange, ends_of
from .http1_framing import CONTINUE, Framing
from .http1_parser import Parser

_PROBE_PAUSES = (0.05, 0.1, 0.35, 0.5, 4.0, 25.0, 90.0, 180.0)  # five minutes in all
_PAUSE_IF_PIPELINED = 1.0
_EVERY_REPLY_BEGINS = b"HTTP/1.1 "


class _Timer(Enum):
    IDLE = auto()
    HEAD = auto()
    BODY = auto()
    PROBE = auto()


_IDLE = _Timer.IDLE


class HttpConnection(Exchange, net.Receiver):
    __slots__ = ("_ahead", "_bad", "_eof", "_parser", "_probes", "_reply", "_timer", "_usual")

    file_piece, holds_output = PIECE, False
    _reply: Framing | None

    def __init__(self, transport: net.Connection, shared: SharedState) -> None:
        self.transport = transport
        self.shared = shared
        client, self.server, scheme = ends_of(transport)
        self._parser = Parser(
            shared.settings, shared.budget, shared.app is not None, client, scheme, shared.proxies
        )
        self._bad: BadRequest | None = None
        self.request = self._reply = self._changed = self._on_end = None
        self._offered = self._eof = False
        self._usual = not shared.stopping
        self._ahead = self._probes = 0
        self._timer: _Timer | None = None
        shared.connections[transport] = self
        transport.attach(self)
        patience = shared.settings.timeout_keep_alive or shared.settings.timeout_header
        self._arm(_IDLE, LAST_CALL if shared.stopping else patience)

    def requests(self) -> list[Request]:
        return [] if self.request is None else [self.request]

    @property
    def is_abandoned(self) -> bool:
        return self.transport.closed

    def hand_over(self) -> None:
        """Give up the connection, to another protocol."""
        self._timer = None
        self._parser.close()
        self.transport.set_deadline(None)

    # Reading

    def on_data(self, data: bytes) -> None:
        try:
            self._parser.feed(data)
        except BadRequest as bad:
            self._bad = bad.with_traceback(None)
        self._advance()

    def on_eof(self) -> None:
        self._eof, self._usual = True, False
        self._advance()

    def on_drained(self) -> None:
        self._advance()

    def on_lost(self, error: Exception | None) -> None:
        self._cut_short()
        self._parser.close()
        del self.shared.connections[self.transport]

    def _advance(self) -> None:
        """Do whatever the state of the connection now calls for."""
        request, parser = self.request, self._parser
        queued = parser.requests
        if request is None:
            if not queued or self.transport.congested:
                self._between_requests()
                return
            self.request = request = queued.popleft()
            self._timer, self._offered = None, False
            request._connection, request._began = self, monotonic()
            request._context = self.shared.context.copy()
            if parser.unparsed and not queued:
                self.on_data(b"")  # which goes on from here
                return
        elif self._changed is not None:
            self._notify()
        if request._upload is not None and not self._follow_body(request, request._upload):
            return
        if queued or self._eof or parser.upgraded:
            self.transport.pause_reading()
            if self._timer is None:
                self._start_probing()
        if not self._offered:
            self._offer(request)

    def _follow_body(self, request: Request, upload: Upload) -> bool:
        """Returns whether the request can be in a handler's hands."""
        if not upload.complete and (self._bad or self._eof):
            self._give_up(self._bad or BadRequest(400, "the body ended early"))
            return False
        if self._timer is _Timer.BODY:
            self._timer = None
        if not self._offered and self.shared.gathers(request):
            return self._gather(request, upload)
        if upload.size > self.shared.budget.read_ahead and not upload.complete:
            self.transport.pause_reading()
        return True

    def ask_for_body(self, upload: Upload) -> None:
        if upload.awaits_continue and self._reply is None:
            upload.awaits_continue = False
            self.transport.write(CONTINUE)
        self.transport.resume_reading()
        self._arm(_Timer.BODY, self.shared.settings.timeout_body)

    def _between_requests(self) -> None:
        parser, settings = self._parser, self.shared.settings
        if parser.upload is not None and not parser.requests:
            # The handler did not read its body. Closing now could cost the client its reply.
            parser.upload.discard()
            if self._bad or self._eof:
                self.transport.close()
            else:
                self.transport.resume_reading()
                self._arm(_Timer.BODY, settings.timeout_body)
        elif self.transport.congested:
            self._timer = None
            self.transport.pause_reading()
        elif self._bad is not None:
            self._give_up(self._bad)
        elif self._eof:
            self.transport.close()
        else:
            self.transport.resume_reading()
            if parser.target:
                if self._timer is not _Timer.HEAD:
                    self._arm(_Timer.HEAD, settings.timeout_header)
            elif self._timer is not _IDLE:
                idle = LAST_CALL if self.shared.stopping else settings.timeout_keep_alive
                self._arm(_IDLE, idle)

    # Time

    def _arm(self, timer: _Timer, seconds: float) -> None:
        self._timer = timer
        self.transport.set_deadline(seconds)

    def on_deadline(self) -> None:
        settings = self.shared.settings
        if self._timer is _Timer.PROBE:
            self._probe()
        elif self._timer is _Timer.HEAD:
            self._give_up(BadRequest(408, f"the head took over {settings.timeout_header:g} s"))
        elif self._timer is _Timer.BODY and self.request is not None:
            self._give_up(BadRequest(408, f"the body paused for {settings.timeout_body:g} s"))
        elif self._timer is not None:
            self.transport.close()

    def _start_probing(self) -> None:
        self._probes = 0
        self._arm(_Timer.PROBE, _PROBE_PAUSES[0] if self._eof else _PAUSE_IF_PIPELINED)

    def _probe(self) -> None:
        """Find out whether the client has left, for a handler that listens for that.

        Reading cannot tell, if the client has finished sending or its next request is waiting.
        But one that has left answers a write with a reset. So send a byte that was coming anyway,
        of the status line, or a zero to lead the next chunk's size.
        """
        request, framing = self.request, self._reply
        if request is None:
            return
        if self._eof and request._upgrade:
            self.transport.abort()
        elif self._changed is None and self._on_end is None:
            self.transport.set_deadline(_PROBE_PAUSES[1])
        elif self._probes < len(_PROBE_PAUSES):
            if framing is None and self._ahead < len(_EVERY_REPLY_BEGINS):
                self.transport.write(_EVERY_REPLY_BEGINS[self._ahead : self._ahead + 1])
                self._ahead, self._usual = self._ahead + 1, False
            elif framing is not None and framing.chunked:
                self.transport.write(b"0")
            self.transport.set_deadline(_PROBE_PAUSES[self._probes])
            self._probes += 1
        elif self.transport.unsent:
            self.transport.set_deadline(_PROBE_PAUSES[-1])  # the write timeout will tell
        else:
            self.transport.abort(reset=True)

    def stop(self) -> None:
        self._usual = False
        if self._timer is _IDLE:
            self.transport.set_deadline(LAST_CALL)

    # Writing

    def respond(self, request: Request, head: Head, body: bytes) -> None:
        if request is not self.request:
            return
        size, length = len(body), head.length
        if (
            self._usual
            and self.shared.keeps_alive
            and head.ordinary
            and (length == size or length is None)
            and request._keep_alive
            and request.version == "1.1"
            and request.method != "HEAD"
            and (request._upload is None or request._upload.complete)
        ):
            # What Framing comes to in the commonest case.
            end = b"content-length: %d\r\n\r\n" % size if length is None else b"\r\n"
            common = self.shared.common_fields.dated()
            self.transport.write(b"".join((head.for_http1(), common, end, body)))
            self._finish(True, head.status, size)
        else:
            framing = self._frame(request, head, size)
            self._write_head(b"".join((framing.head, framing.piece(body), framing.end())))
            self._finish(framing.keep_alive, head.status, framing.size)

    def begin(
        self,
        request: Request,
        head: Head,
        size: int | None = None,
        first: bytes = b"",
        has_trailers: bool = False,
    ) -> None:
        if request is self.request:
            framing = self._frame(request, head, size, has_trailers)
            self._write_head(framing.head + framing.piece(first))
            self._reply = framing
            if self._probes:
                self._count_probes_afresh()

    def write(self, request: Request, data: bytes) -> bool:
        if request is not self.request or (framing := self._reply) is None:
            return False
        transport = self.transport
        if data:
            transport.write(framing.piece(data))
            if self._probes:
                self._count_probes_afresh()
        return not (transport.congested or transport.closed)

    def end(self, request: Request, data: bytes = b"", trailers: Fields = ()) -> None:
        if request is self.request and (framing := self._reply) is not None:
            # An app may give a memoryview, which has no `+`.
            self.transport.write(bytes(framing.piece(data)) + framing.end(trailers))
            self._finish(framing.keep_alive, framing.status, framing.size)

    async def sendfile(self, request: Request, file: FileBody, span: range) -> int:
        framing = self._reply
        if request is not self.request or framing is None or (framing.left or 0) < len(span):
            return 0
        # sendfile would block the loop on a disk.
        if framing.chunked or not file.is_cached(span):
            return 0
        sent = await self.transport.sendfile(cast(BinaryIO, file), span.start, len(span))
        framing.count(sent)
        return sent

    def flush(self) -> None:
        pass

    def _is_congested(self) -> bool:
        return self.transport.congested

    def _break_off(self) -> None:
        assert self._reply is not None
        if self._reply.ends_by_closing:
            self.transport.abort(reset=True)
            self._cut_short()
        else:
            self._finish(False, self._reply.status, self._reply.size)

    def switch_protocols(self, request: Request, head: Head) -> bytes:
        """Send a 101, give up the connection, and return what arrived after the request."""
        interim = CONTINUE if "100-continue" in request.header("expect").lower() else b""
        self._write_head(interim + head.for_http1() + self.shared.common_fields.undated + b"\r\n")
        self._forget_request(head.status, 0)
        early, self._parser.upgraded = self._parser.upgraded, None
        self.hand_over()
        return early or b""

    def _count_probes_afresh(self) -> None:
        if self._timer is _Timer.PROBE:
            self._start_probing()

    def _frame(
        self, request: Request, head: Head, size: int | None, has_trailers: bool = False
    ) -> Framing:
        upload = request._upload
        # A client that was never told to continue may or may not send its body.
        in_doubt = upload is not None and upload.awaits_continue and not upload.complete
        last = not (self.shared.keeps_alive or self._parser.requests)
        keep_alive = request._keep_alive and not (in_doubt or last)
        return Framing(request, head, size, keep_alive, self.shared.common_fields, has_trailers)

    def _write_head(self, data: bytes) -> None:
        self.transport.write(data[self._ahead :])
        self._ahead = 0

    def _give_up(self, bad: BadRequest) -> None:
        if (request := self.request) is None:
            self.request = request = Request(self._parser.method, b"-")
            request.client, request._connection = self._parser.client, self
            request._began, request._context = monotonic(), self.shared.context
        self._reject(request, bad)

    def _finish(self, keep_alive: bool, status: int, size: int) -> None:
        self._reply = self._timer = None
        self._forget_request(status, size)
        parser, transport = self._parser, self.transport
        if not keep_alive:
            parser.requests.clear()
            transport.close()
            return
        if len(parser.requests) <= 1:
            transport.resume_reading()
        if parser.requests or parser.target or parser.upload or self._bad or transport.congested:
            self._advance()
        elif self._usual:
            self._timer = _IDLE
            transport.set_deadline(self.shared.settings.timeout_keep_alive)
        else:
            self._between_requests()
