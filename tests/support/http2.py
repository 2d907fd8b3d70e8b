"""An HTTP/2 client, on a library other than the server's, whose windows a test can hold shut."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
import h2.config
import h2.connection
from h2 import events
from hyperframe.frame import Frame, GoAwayFrame
from support.http import serving
from support.sockets import dial


@dataclass
class Stream:
    number: int
    interim: list = field(default_factory=list)
    fields: list | None = None
    body: bytearray = field(default_factory=bytearray)
    trailers: list | None = None
    ended: bool = False
    reset: int | None = None
    is_read: bool = True

    @property
    def headers(self):
        return {name.decode(): value.decode("latin-1") for name, value in self.fields}

    @property
    def status(self):
        return int(self.headers[":status"])


class Client:
    def __init__(self, stream):
        self.socket, self.connection = stream, stream.connection
        config = h2.config.H2Configuration(
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
            normalize_inbound_headers=False,
        )
        self.h2 = h2.connection.H2Connection(config)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.streams, self.goaways = {}, []
        self.pongs, self.is_closed = 0, False
        self._unparsed = b""

    def flush(self):
        self.connection.write(self.h2.data_to_send())

    def open(self, path="/", method="GET", headers=(), *, end=True, flush=True, **pseudo):
        """Send a head. A pseudo-header that is given as None is left out."""
        named = {"method": method, "scheme": "http", "path": path, "authority": "test"} | pseudo
        fields = [(f":{name}", value) for name, value in named.items() if value is not None]
        number = self.h2.get_next_available_stream_id()
        self.streams[number] = stream = Stream(number)
        self.h2.send_headers(number, [*fields, *headers], end_stream=end)
        if flush:
            self.flush()
        return stream

    def room(self, stream):
        return self.h2.local_flow_control_window(stream.number)

    async def send(self, stream, body, end=True):
        while body:
            await self.until(lambda: self.room(stream))
            size = min(self.room(stream), 16384)
            self.h2.send_data(stream.number, body[:size])
            self.flush()
            body = body[size:]
        if end:
            self.h2.end_stream(stream.number)
            self.flush()

    async def finished(self, stream):
        await self.until(lambda: stream.ended or stream.reset is not None)
        return stream

    async def ask(self, path="/", method="GET", headers=(), body=b"", **pseudo):
        stream = self.open(path, method, headers, end=not body, **pseudo)
        if body:
            await self.send(stream, body)
        return await self.finished(stream)

    def cancel(self, stream):
        self.h2.reset_stream(stream.number, 8)
        self.flush()

    def resume(self, stream):
        stream.is_read = True
        self.h2.acknowledge_received_data(len(stream.body), stream.number)
        self.flush()

    async def round_trip(self):
        """Wait until the server has dealt with all that has been sent."""
        pongs = self.pongs
        self.h2.ping(b"12345678")
        self.flush()
        await self.until(lambda: self.pongs > pongs)

    async def until(self, condition):
        with anyio.fail_after(10):
            while not condition():
                assert not self.is_closed
                data = await self.socket.read()
                self.is_closed = not data
                self._receive(data)
                self.flush()

    def _receive(self, data):
        data = self._unparsed + data
        while len(data) >= 9 and len(data) >= (size := 9 + int.from_bytes(data[:3])):
            frame, _ = Frame.parse_frame_header(memoryview(data[:9]))
            if isinstance(frame, GoAwayFrame):  # h2 would take nothing more after it
                frame.parse_body(memoryview(data[9:size]))
                self.goaways.append((frame.last_stream_id, frame.error_code))
            else:
                for event in self.h2.receive_data(data[:size]):
                    self._note(event)
            data = data[size:]
        self._unparsed = data

    def _note(self, event):
        stream = self.streams.get(getattr(event, "stream_id", None))
        match event:
            case events.InformationalResponseReceived():
                stream.interim.append(dict(event.headers)[b":status"])
            case events.ResponseReceived():
                stream.fields = event.headers
            case events.TrailersReceived():
                stream.trailers = event.headers
            case events.DataReceived():
                stream.body += event.data
                if stream.is_read:
                    self.h2.acknowledge_received_data(len(event.data), stream.number)
            case events.StreamEnded():
                stream.ended = True
            case events.StreamReset():
                stream.reset = event.error_code
            case events.PingAckReceived():
                self.pongs += 1


@asynccontextmanager
async def connected(server, **options):
    with await dial(server.port, **options) as stream:
        try:
            yield Client(stream)
        finally:
            stream.connection.abort()


@asynccontextmanager
async def talking_to(*handler, **options):
    """A client of a new server, which is `client.server`."""
    async with serving(*handler, http2=True, **options) as server, connected(server) as client:
        client.server = server
        yield client
