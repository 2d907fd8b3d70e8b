"""One client's connection: its requests are offered one at a time, and answered in order.

Invariants:
- `request` is the only request that may be written to. Writing to any other does nothing, so a
  handler that outlives its reply, or its client, cannot touch the next one.
- The connection's one deadline serves whichever wait `_timer` names.
- Nothing is read while a request waits its turn, or while too much of a body lies unread.
"""

from collections.abc import Callable
from enum import Enum, auto
from time import monotonic

from pipeflow import net
from pipeflow.extend import Event, Logger

from .._head import Head, head_from_text
from .._messages import Request, Upload, refusal
from .._shared import SharedState
from .http1_framing import CONTINUE, Framing
from .http1_parser import BadRequest, Parser

log = Logger("pipeflow.http")

# A request may be on its way when the server is told to stop.
_LAST_CALL = 0.1
_PROBE_PAUSES = (0.05, 0.1, 0.35, 0.5, 4.0, 25.0, 90.0, 180.0)  # five minutes in all
_PAUSE_IF_PIPELINED = 1.0
_EVERY_REPLY_BEGINS = b"HTTP/1.1 "
_CLIENT_LEFT = 499  # in logs and metrics, as nginx has it


class _Timer(Enum):
    IDLE = auto()
    HEAD = auto()
    BODY = auto()
    PROBE = auto()


_IDLE = _Timer.IDLE


class HttpConnection(net.Receiver):
    __slots__ = (
        "_ahead", "_bad", "_changed", "_eof", "_framing", "_offered", "_on_end", "_parser",
        "_probes", "_status", "_timer", "_usual", "request", "server", "shared", "transport",
    )  # fmt: skip

    def __init__(self, transport: net.Connection, shared: SharedState) -> None:
        self.transport = transport
        self.shared = shared
        self.request: Request | None = None
        peer, local = transport.peer, transport.local
        path = local.path
        self.server: tuple[str, int | None] = (
            (local.host, local.port) if path is None else (path, None)
        )
        self._parser = Parser(
            shared.settings,
            shared.budget,
            shared.app is not None,
            (peer.host, peer.port) if path is None else None,
            "http" if transport.tls is None else "https",
            shared.proxies,
        )
        self._bad: BadRequest | None = None
        self._framing: Framing | None = None  # of a reply that has begun and not ended
        self._changed: Event | None = None
        self._on_end: list[Callable[[], object]] | None = None
        self._offered = self._eof = False
        self._usual = not shared.stopping
        self._ahead = self._probes = self._status = 0
        self._timer: _Timer | None = None
        shared.connections[transport] = self
        transport.attach(self)
        patience = shared.settings.timeout_keep_alive or shared.settings.timeout_header
        self._arm(_IDLE, _LAST_CALL if shared.stopping else patience)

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
            self._offered = True
            shared = self.shared
            if not shared.waiting:
                shared.arrived.ring()
            elif len(shared.waiting) >= shared.max_waiting:
                self.turn_away(request)
                return
            shared.waiting.append(request)

    def turn_away(self, request: Request) -> None:
        self.shared.note_overload()
        request._keep_alive = False
        self.refuse(request, 503, "the server is overloaded", retry_after="1")

    def _follow_body(self, request: Request, upload: Upload) -> bool:
        """Returns whether the request can be in a handler's hands."""
        if not upload.complete and (self._bad or self._eof):
            self._give_up(self._bad or BadRequest(400, "the body ended early"))
            return False
        if self._timer is _Timer.BODY:
            self._timer = None
        is_too_much = upload.size > self.shared.budget.read_ahead
        if self._offered or not self.shared.gathers(request):
            if is_too_much and not upload.complete:
                self.transport.pause_reading()
            return True
        if is_too_much:
            try:
                upload.spill()
            except OSError as error:
                log.error("cannot store a request body", reason=str(error), cure="see TMPDIR")
                self._give_up(BadRequest(507, "there is no room for the body"))
                return False
        if not upload.complete:
            self.ask_for_body(upload)
        return upload.complete

    def ask_for_body(self, upload: Upload) -> None:
        """Somebody is waiting for more of the current request's body."""
        if upload.awaits_continue and self._framing is None:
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
                idle = _LAST_CALL if self.shared.stopping else settings.timeout_keep_alive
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
        request, framing = self.request, self._framing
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
            self.transport.set_deadline(_LAST_CALL)

    # Waiting, for handlers

    def awaits_reply(self, request: Request) -> bool:
        return request is self.request and not self.transport.closed

    async def changed(self) -> None:
        """Wait until more body has arrived, output has drained, or the request has ended."""
        if self._changed is None:
            self._changed = self.shared.tasks.event()
        await self._changed.wait()

    async def drain(self, request: Request) -> None:
        while request is self.request and self.transport.congested:
            await self.changed()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def call_on_end(self, request: Request, callback: Callable[[], object]) -> None:
        """Call back once `request` has been answered, or its client has left."""
        if request is self.request:
            self._on_end = [*(self._on_end or ()), callback]
        else:
            callback()

    # Writing

    def respond(self, request: Request, head: Head, body: bytes) -> None:
        """Send a whole reply. Raises ValueError, sending nothing, if its length is wrong."""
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
            self.transport.write(b"".join((head.block, common, end, body)))
            self._finish(True, head.status, size)
        else:
            framing = self._frame(request, head, size)
            self._write_head(b"".join((framing.head, framing.piece(body), framing.end())))
            self._finish(framing.keep_alive, head.status, framing.size)

    def refuse(self, request: Request, status: int, cause: str = "", **headers: str) -> None:
        """Answer with an error; or, if a reply has begun, end it so that it looks cut short."""
        if request is not self.request:
            return
        if self._framing is None:
            fields = {name.replace("_", "-"): value for name, value in headers.items()}
            response = refusal(status, cause, fields)
            assert isinstance(response.body, bytes)
            self.respond(request, head_from_text(status, response.headers), response.body)
        elif self._framing.ends_by_closing:
            self._cut_short()
            self.transport.abort(reset=True)
        else:
            self._finish(False, self._status, self._framing.size)

    def begin(
        self, request: Request, head: Head, size: int | None = None, first: bytes = b""
    ) -> None:
        """Begin a reply, which `write` continues and `end` ends."""
        if request is self.request:
            framing = self._frame(request, head, size)
            self._write_head(framing.head + framing.piece(first))
            self._framing, self._status = framing, head.status
            if self._probes:
                self._count_probes_afresh()

    def write(self, request: Request, data: bytes) -> None:
        """Raises ValueError if the body would be longer than was declared."""
        if request is self.request and self._framing is not None and data:
            self.transport.write(self._framing.piece(data))
            if self._probes:
                self._count_probes_afresh()

    def end(self, request: Request, data: bytes = b"") -> None:
        """Raises ValueError if the body is not as long as was declared."""
        if request is self.request and (framing := self._framing) is not None:
            # An app may give a memoryview, which has no `+`.
            self.transport.write(bytes(framing.piece(data)) + framing.end())
            self._finish(framing.keep_alive, self._status, framing.size)

    def sent_aside(self, request: Request, size: int) -> None:
        """Count bytes of the body that were written straight to the connection."""
        if request is self.request and self._framing is not None and self._framing.left:
            self._framing.left -= size
            self._framing.size += size

    def switch_protocols(self, request: Request, head: Head) -> bytes:
        """Send a 101, give up the connection, and return what arrived after the request."""
        interim = CONTINUE if "100-continue" in request.header("expect").lower() else b""
        self._write_head(interim + head.block + self.shared.common_fields.undated + b"\r\n")
        self._forget_request(head.status, 0)
        early, self._parser.upgraded = self._parser.upgraded, None
        self._parser.close()
        self.transport.set_deadline(None)
        return early or b""

    def _count_probes_afresh(self) -> None:
        if self._timer is _Timer.PROBE:
            self._start_probing()

    def _frame(self, request: Request, head: Head, size: int | None) -> Framing:
        upload = request._upload
        # A client that was never told to continue may or may not send its body.
        in_doubt = upload is not None and upload.awaits_continue and not upload.complete
        last = not (self.shared.keeps_alive or self._parser.requests)
        keep_alive = request._keep_alive and not (in_doubt or last)
        return Framing(request, head, size, keep_alive, self.shared.common_fields)

    def _write_head(self, data: bytes) -> None:
        self.transport.write(data[self._ahead :])
        self._ahead = 0

    def _give_up(self, bad: BadRequest) -> None:
        if (request := self.request) is None:
            self.request = request = Request(self._parser.method, b"-")
            request.client, request._connection = self._parser.client, self
            request._began, request._context = monotonic(), self.shared.context
        request._keep_alive = False
        self.refuse(request, bad.status, str(bad))

    def _finish(self, keep_alive: bool, status: int, size: int) -> None:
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

    def _cut_short(self) -> None:
        if self._framing is not None:
            self._forget_request(self._status, self._framing.size)
        elif self.request is not None:
            self._forget_request(_CLIENT_LEFT, 0)

    def _forget_request(self, status: int, size: int) -> None:
        request, shared = self.request, self.shared
        self.request = self._framing = self._timer = None
        shared.served += 1
        if shared.observers:
            assert request is not None
            seconds = monotonic() - request._began
            for observer in shared.observers:
                try:
                    # So that a log's event has what the request's handlers have bound to it.
                    request._context.copy().run(observer, request, status, size, seconds)
                except Exception:
                    log.exception("an observer of requests raised")
        if self._changed is not None:
            self._notify()
        if self._on_end is not None:
            callbacks, self._on_end = self._on_end, None
            for callback in callbacks:
                callback()
