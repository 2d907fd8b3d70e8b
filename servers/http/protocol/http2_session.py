"""HTTP/2's frames and HPACK, with no I/O. This is all that the server knows of ngh2.

ngh2 binds libnghttp2, which keeps the states and windows of RFC 9113, and resets the stream of a
malformed request (section 8.1.1).
"""

from collections.abc import Callable
from typing import Any, Protocol

import ngh2
from ngh2 import ErrorCode, Setting

from .._head import Fields
from .._settings import Settings

NO_ERROR, INTERNAL_ERROR = int(ErrorCode.NO_ERROR), int(ErrorCode.INTERNAL_ERROR)
CANCEL, ENHANCE_YOUR_CALM = int(ErrorCode.CANCEL), int(ErrorCode.ENHANCE_YOUR_CALM)

MAX_RESETS, RESETS_A_SECOND = 1000, 100
_MAX_UNSENT_ACKS = 1000  # of PING and SETTINGS frames
_MAX_ODD_FRAMES, _ODD_FRAMES_A_SECOND = 10_000, 330  # those that are ignored, or are errors
_MAX_COOKIES = 1024  # a client may send each in a field of its own
_MAX_REPLY_HEAD = 1024**2
# HPACK's table soon fills with values that never come again, and each field is sought among them.
_REPLY_TABLE = 1024
_FIELD_OVERHEAD = 32  # RFC 9113 section 6.5.2
_FRAME = 16 * 1024
_LARGEST_WINDOW = 2**31 - 1
_OUTPUT_STEP = 128 * 1024
_LAST = ngh2.Priority(urgency=7, incremental=True)
# The session is ahead of its events. One that tells of the end of this stream is yet to come.
_TOO_LATE = (ngh2.StreamProtocolError, ngh2.ConnectionStateError)
# httpx is known by these, since the libraries that are built on it change its User-Agent.
_HTTPX_SETTINGS: dict[int, int] = {
    Setting.HEADER_TABLE_SIZE: 4096,
    Setting.ENABLE_PUSH: 0,
    Setting.MAX_CONCURRENT_STREAMS: 100,
    Setting.INITIAL_WINDOW_SIZE: 65535,
    Setting.MAX_FRAME_SIZE: 16384,
    Setting.MAX_HEADER_LIST_SIZE: 65536,
}


class Events(Protocol):
    """What a session tells of. These may call the session, but not `receive` or `send`."""

    def on_request(self, number: int, fields: Fields, is_last: bool) -> None: ...

    def on_body(self, number: int, piece: bytes, is_last: bool) -> None: ...

    def on_stream_closed(self, number: int, our_fault: Exception | None) -> None: ...

    def on_pong(self) -> None: ...

    def on_finished(self, cause: str) -> None:
        """The connection is to be closed. If the client was at fault, `cause` says how."""


class Session:
    """Streams are known by their numbers. Whatever is done to one that has closed is ignored."""

    __slots__ = ("_engine", "_events", "_is_between_frames", "_last_request", "_write", "is_httpx")

    def __init__(
        self, settings: Settings, events: Events, write: Callable[[bytes], object]
    ) -> None:
        # Past these ngh2 drops the connection. Past the server's own, which are lower, comes 431.
        count = settings.max_headers + _MAX_COOKIES
        size = 2 * (settings.max_header_size + settings.max_target) + _FIELD_OVERHEAD * count
        size = min(size, _LARGEST_WINDOW)
        limits = ngh2.Configuration(
            auto_window_update=False,
            max_inbound_header_list_size=size,
            max_inbound_header_count=count,
            max_continuations=2 * (size // _FRAME + 1),
            max_send_header_block_length=_MAX_REPLY_HEAD,
            max_deflate_dynamic_table_size=_REPLY_TABLE,
            max_outbound_ack=_MAX_UNSENT_ACKS,
            # The connection counts resets too, and its GOAWAY has the more telling code.
            stream_reset_rate_limit=(2 * MAX_RESETS, RESETS_A_SECOND),
            glitch_rate_limit=(_MAX_ODD_FRAMES, _ODD_FRAMES_A_SECOND),
        )
        self._events, self._write = events, write
        self._is_between_frames, self._last_request = True, 0
        self.is_httpx = False
        self._engine = engine = ngh2.Connection(ngh2.Role.SERVER, limits)
        engine.initiate_connection(
            {
                Setting.MAX_CONCURRENT_STREAMS: min(settings.max_streams, _LARGEST_WINDOW),
                Setting.MAX_HEADER_LIST_SIZE: size,
                Setting.NO_RFC7540_PRIORITIES: 1,
            }
        )
        # The streams' own windows bound the memory, so an unread body holds up no other.
        engine.set_local_window_size(_LARGEST_WINDOW)

    def receive(self, data: bytes) -> None:
        try:
            self._engine.receive_data(data)
        except ngh2.ConnectionStateError:
            return
        except ngh2.ConnectionProtocolError as error:
            self._fail(error)
            return
        self._tell()

    def send(self, joins_sequel: bool) -> bool:
        """Write some of what the windows allow. Returns whether there may be more.

        With `joins_sequel`, what is sent on hearing of a stream's end is in the same write.
        """
        engine = self._engine
        try:
            # To ask for a step is to allocate one.
            is_much = engine.queued_body_size() > _OUTPUT_STEP
            data = engine.data_to_send(_OUTPUT_STEP if is_much else None)
            if joins_sequel and not is_much:
                self._tell(data)
                data += engine.data_to_send()
        except ngh2.ConnectionStateError:
            return False
        self._is_between_frames = not is_much or len(data) < _OUTPUT_STEP
        if data:
            self._write(data)
        self._tell()  # which may give the session more to send
        return bool(data) and self.has_output

    @property
    def has_output(self) -> bool:
        return not self._is_between_frames or self._engine.want_write

    def _tell(self, unwritten: bytes = b"") -> None:
        events = self._events
        event: Any
        for event in self._engine.events():
            kind = type(event)
            if kind is ngh2.RequestReceived:
                self._last_request = number = event.stream_id
                events.on_request(number, event.headers, event.end_stream)
            elif kind is ngh2.StreamClosed:
                events.on_stream_closed(event.stream_id, event.local_error)
            elif kind is ngh2.DataReceived:
                events.on_body(event.stream_id, event.data, event.end_stream)
            elif kind is ngh2.TrailersReceived:
                events.on_body(event.stream_id, b"", True)
            elif kind is ngh2.SettingsReceived:
                self.is_httpx |= event.settings == _HTTPX_SETTINGS
            elif kind is ngh2.PingAcknowledged:
                events.on_pong()
            elif kind is ngh2.ConnectionClosed:
                self._write(unwritten + self._engine.data_to_send())
                events.on_finished(_cause(event.error_code, event.debug_data))

    def _fail(self, error: Exception) -> None:
        if self._is_between_frames:
            # A session that has failed can send nothing, so a new one makes the GOAWAY.
            spare = ngh2.Connection(ngh2.Role.SERVER)
            spare.initiate_connection()
            spare.data_to_send()
            is_flood = isinstance(error, ngh2.DenialOfServiceError)
            code = ENHANCE_YOUR_CALM if is_flood else ErrorCode.PROTOCOL_ERROR
            spare.send_goaway(code, last_stream_id=self._last_request)
            self._write(spare.data_to_send())
        self._events.on_finished(str(error))

    def let_go(self) -> None:
        """Break the reference cycle, so that memory is freed at once."""
        del self._events, self._engine

    # One stream

    def send_head(self, number: int, fields: Fields, body: bytes, is_last: bool) -> None:
        try:
            self._engine.send_response(number, fields, end_stream=is_last and not body)
            if body:
                self._engine.send_data(number, body, end_stream=is_last)
        except _TOO_LATE:
            pass

    def send_body(self, number: int, piece: bytes, is_last: bool) -> None:
        try:
            self._engine.send_data(number, piece, end_stream=is_last)
        except _TOO_LATE:
            pass

    def send_trailers(self, number: int, fields: Fields) -> None:
        self._try(self._engine.send_trailers, number, fields)

    def send_continue(self, number: int) -> None:
        self._try(self._engine.send_informational_response, number, [(b":status", b"100")])

    def reset(self, number: int, code: int) -> None:
        self._try(self._engine.reset_stream, number, code)

    def put_last(self, number: int) -> None:
        """Have a reply give way to short ones, and take turns with others that are long."""
        self._try(self._engine.set_stream_priority, number, _LAST, ignore_client_signal=True)

    def unsent(self, number: int) -> int:
        """The bytes of a reply's body that wait for a window or for the socket."""
        return self._engine.queued_body_size(number)

    def acknowledge(self, number: int, size: int) -> None:
        """Let the client send this much more."""
        self._try(self._engine.acknowledge_received_data, size, number)

    def set_window(self, number: int, size: int) -> None:
        self._try(self._engine.set_local_window_size, size, stream_id=number)

    # Ending

    def warn_of_goaway(self) -> None:
        """Ask for no more requests. Those on their way have come by `on_pong` (section 6.8)."""
        self._try(self._engine.send_shutdown_notice)
        self.ping()

    def ping(self) -> None:
        self._try(self._engine.ping)

    def goaway(self, code: int, last: int | None) -> None:
        """Take no more requests, nor any after `last`. `on_finished` follows the last stream."""
        self._try(self._engine.send_goaway, code, last_stream_id=last)

    def _try(self, method: Callable[..., object], *arguments: object, **options: object) -> None:
        try:
            method(*arguments, **options)
        except _TOO_LATE:
            pass


def _cause(code: int, detail: bytes) -> str:
    if code == NO_ERROR:
        return ""
    name = next((each.name for each in ErrorCode if each == code), f"error {code}")
    return f"{name}: {detail[:200].decode('latin-1')}" if detail else name
