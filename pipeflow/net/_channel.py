"""A connection as stages see it: `receive` writes what arrives, and `send` sends its input.

Nothing is read ahead of the pipeline but one chunk. Records out are gathered, and written once:
when all that a read brought has been handled, or else when the event loop next has a turn.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar, copy_context
from math import ceil
from typing import Any, Final

from ..extend import IO, Bell, Sink, Source, builtin, inline
from ..flow import Flow
from ..framing import Chunks, FramingError, TextLines, encode
from ._connection import Connection
from ._receiver import Receiver
from ._wire import HIGH_WATER

DRAIN_BYTES: Final = 16 << 20  # read after a stop: more than two systems' socket buffers hold
_BATCH_RECORDS: Final = 512
# A short record that needs no packing is only kept. `settle` comes often enough to bound those.
_KEEP: Final = (
    "{keep}({record}) if type({record}) is %s and len({record}) < 1024 else {put}({record})"
)
_KEEP_TEXT: Final = _KEEP % "str"
_KEEP_BYTES: Final = _KEEP % "bytes"
_IDLE_CHECK: Final = 15.0  # seconds apart at most; an idle timeout can be late by one

_current: Final[ContextVar["Channel"]] = ContextVar("pipeflow.net.channel")


@builtin("receive", inputs=0, reusable=True, in_specs=False)
def receive() -> Source[Any]:
    """Write the records that arrive on the `Channel` that drives this stage."""
    return Source(_open, asynchronous=True, stepped=True, blocks=True)


def _open(io: IO) -> AsyncGenerator[list[Any], None]:
    blocks = _current.get().blocks(io)
    # Take the empty first block now: a generator that never began would not run its `finally`.
    try:
        blocks.asend(None).send(None)
    except StopIteration:
        pass
    return blocks


@builtin("send", outputs=0, in_specs=False)
def send() -> Sink[Any]:
    """Send each record on the `Channel` that drives this stage."""
    channel = _current.get(None)
    # There is no channel while the flow is only being built or checked.
    return Sink(lambda record: None) if channel is None else channel.sink()


class Channel(Receiver):
    """Joins a connection to a pipeline: `await channel.drive(io, receive() | flow | send())`.

    Make one with `Channel(connection, framing, idle_timeout=None)`. The framing, such as
    `extend.TextLines()`, cuts what arrives into records and packs those that are sent. `on_idle`
    is called when the pipeline has waited `idle_timeout` seconds for input, or has had the end of
    it, and has sent nothing meanwhile. Override the `on_` methods to change how it ends.

    Attributes:
        ended: No more input will be read.
        cut: We ended the input, and the peer may have had more to say.
        pipelines: What `drive` has started, in the order of its flows.
    """

    def __init__(
        self, connection: Connection, framing: Chunks, idle_timeout: float | None = None
    ) -> None:
        self.connection, self.framing = connection, framing
        self.ended = self.cut = False
        self.pipelines: list[Any] = []
        self._reactor = connection._reactor
        self._wanted = True
        self.arrived, self._room = Bell(), Bell()  # The reactor rings the first, then flushes.
        self._receiver: Any = None  # the `io` of `receive`, and of `send`
        self._sender: Any = None
        self._data = b""
        self._block: list[Any] | None = None
        self._drain_left: int | None = None
        self._lines: list[str] = []
        self._packed = bytearray()
        self._waiting = self._complete = self._flush_due = self._held_back = False
        self.watch_idle(idle_timeout)
        connection.attach(self)

    @staticmethod
    def current() -> "Channel | None":
        """The channel that drives the calling stage, if any."""
        return _current.get(None)

    async def drive(
        self,
        io: IO,
        *flows: Flow[Any, Any],
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        """Run the flows beside the stage that has `io`, as `addpipe` does, and wait for their end.

        Their `receive` and `send` stages use this connection, and they share one new copy of the
        context variables. The connection is then closed; or aborted, if the stage is cancelled.
        """
        try:
            token = _current.set(self)
            try:
                context = copy_context()
                for flow in flows:
                    self.pipelines.append(io.addpipe(flow, on_error=on_error, context=context))
            finally:
                _current.reset(token)
            for pipeline in self.pipelines:
                while pipeline.running:
                    if io.stopping:
                        self.on_stop()
                    await io.wait(pipeline.ended)
            self.on_finished()
        except BaseException:
            self.flush()
            self.on_cancelled()
            raise
        # These lead back here, and a cycle would wait for the garbage collector.
        self.pipelines, self._receiver, self._sender = [], None, None
        self.flush()
        self.connection.close()

    # How it ends

    def on_stop(self) -> None:
        """The run is stopping. Pass on what has arrived, and then cut the input."""
        if self._drain_left is None:
            self._drain_left = DRAIN_BYTES
            self.arrived.ring()

    def on_idle(self) -> None:
        """The idle timeout has passed. Cut the input."""
        self.end_input(cut=True)

    def on_lost(self, error: Exception | None) -> None:
        """The socket is closed. `receive` writes what had arrived, and then raises the error."""
        if not self.ended and self._wanted:
            self._data += self.connection.last_input
        self.end_input()
        self._room.ring()

    async def on_sending(self, io: IO) -> None:
        """`send`, whose `io` this is, is about to take its first record."""

    async def on_sent(self, io: IO) -> None:
        """`send`, whose `io` this is, has reached the end of its input."""

    def on_finished(self) -> None:
        """Every stage has ended. What is `put` now is still sent."""

    def on_cancelled(self) -> None:
        """The pipeline was cut short. Reset the connection, so that the peer can tell."""
        self.connection.abort(reset=True)

    # Records in

    async def blocks(self, io: IO) -> AsyncGenerator[list[Any], None]:
        """The records of each read, for `receive`. Raises `FramingError`, or a loss's `OSError`."""
        connection, feed = self.connection, self.framing.feed
        self._receiver = io
        try:
            yield []
            while True:
                if data := self._data:
                    self._data = b""
                    if self._held_back and not self.ended:
                        self._held_back = False
                        connection.resume_reading()
                    try:
                        self._block = feed(data)
                    except FramingError as fault:
                        self._block = fault.records
                        yield self._block
                        if self._wanted:
                            raise
                    else:
                        yield self._block
                    self._block = None
                    self._quiet = -1
                    if self._drain_left is not None:
                        self._drain_left -= len(data)
                        if self._drain_left <= 0:
                            self.end_input(cut=True)
                elif self.ended:
                    break
                elif self._drain_left is not None and not connection.has_input():
                    self.end_input(cut=True)
                else:
                    self._waiting = True
                    await io.wait(self.arrived)
                    self._waiting = False
        finally:
            self.ignore_input()
        if not self._complete:
            if connection.error is not None:
                raise connection.loss()
        elif last := self.framing.finish():
            if connection.lacks_close_notify:
                self.on_truncated()
            else:
                self._block = last
                yield last
        if self.cut:
            io.mark_cut()

    def on_truncated(self) -> None:
        """TLS ended within a record, with no close_notify. Drop that part, and cut the input."""
        self.cut = True

    def end_input(self, *, cut: bool = False, discard: bool = False) -> None:
        """Read no more. A part of a record is dropped; with `discard`, so are those unseen.

        With `cut`, the end of file says that it is not the true end of the data.
        """
        if not self.ended:
            self.ended, self.cut, self._quiet = True, self.cut or cut, -1
        if self._wanted:
            self.connection.pause_reading()
        if discard:
            self._data, self._wanted, self._complete, self.cut = b"", False, False, False
            if self._block:
                self._block.clear()
            if self._receiver is not None:
                self._receiver.withdraw()
        if self._waiting:
            self.arrived.ring()

    def ignore_input(self) -> None:
        """Throw away what arrives from now on. Only by reading can we see the peer leave."""
        self._data, self._wanted, self._waiting = b"", False, False
        self.connection.resume_reading()

    def on_data(self, data: bytes) -> None:
        if self._waiting and not self._data:
            self._data = data
            self._flush_due = True
            self._reactor.defer(self)
        elif self._wanted:
            if self._data or self._block is not None:
                self._held_back = True
                self.on_behind()
            self._data += data

    def on_behind(self) -> None:
        """More has arrived while the pipeline is busy. Read no further until it has caught up."""
        self.connection.pause_reading()

    def on_eof(self) -> None:
        self._complete = not self.ended
        self.end_input()

    def watch_idle(self, timeout: float | None) -> None:
        """Start the idle timer afresh."""
        # It counts the checks that find the connection quiet, so traffic need read no clock.
        self.idle_timeout, self._quiet = timeout, 0
        self._checks = max(4, ceil((timeout or 0) / _IDLE_CHECK))
        self.connection.set_deadline(timeout and timeout / self._checks)

    def on_deadline(self) -> None:
        assert self.idle_timeout is not None
        self.connection.set_deadline(self.idle_timeout / self._checks)
        is_quiet = (self._waiting or self.ended) and not self.connection.unsent
        self._quiet = self._quiet + 1 if is_quiet else -1
        if self._quiet == self._checks:
            self.on_idle()

    # Records out

    def sink(self) -> Sink[Any]:
        """The work of `send`."""
        put = self.put
        if isinstance(self.framing, TextLines):
            put = inline(_KEEP_TEXT, keep=self._lines.append, put=put)
        elif type(self.framing) is Chunks:
            put = inline(_KEEP_BYTES, keep=self._packed.extend, put=put)
        return Sink(put, settle=self.settle, around=self._send_from)

    def _send_from(self, io: IO) -> "_Sending":
        self._sender = io
        return _Sending(self, io)

    def put(self, record: object) -> None:
        """Add a record to those that are to be written."""
        if self._lines:
            self._packed += self.framing.pack("\n".join(self._lines))
            self._lines.clear()
        self._packed += self.framing.pack(record)
        if len(self._packed) >= HIGH_WATER:
            self.flush(self._flush_due)

    def settle(self) -> Awaitable[None] | None:
        """See that what was put gets written. `send` awaits any result: the peer is behind."""
        if len(self._lines) >= _BATCH_RECORDS or len(self._packed) >= HIGH_WATER:
            self.flush(self._flush_due)
        elif not self._flush_due:
            self._flush_due = True
            self._sender.soon(self.flush)
        return self._wait_for_room(self._sender) if self.connection.congested else None

    async def sent(self, io: IO) -> None:
        """Wait until the system has taken all that was put, or the connection is closed."""
        self.flush(self._flush_due)
        self.connection.congested = self.connection.unsent > 0
        await self._wait_for_room(io)

    def flush(self, due_again: bool = False) -> None:
        """Write what has been put. `due_again`: another flush is already sure to follow."""
        self._flush_due = due_again
        if lines := self._lines:
            text = (lines[0] if len(lines) == 1 else "\n".join(lines)) + "\n"
            lines.clear()
            try:
                data = text.encode()
            except UnicodeEncodeError:
                data = encode(text)
            if not self._packed:
                self._quiet = -1
                self.connection.write(data)
                return
            self._packed += data
        if self._packed:
            self._quiet = -1
            self.connection.write(self._packed)
            self._packed.clear()

    async def _wait_for_room(self, io: IO) -> None:
        while self.connection.congested:
            await io.wait(self._room)

    def on_drained(self) -> None:
        self._room.ring()


class _Sending:
    """Encloses the run of a `send` stage."""

    __slots__ = ("_channel", "_io")

    def __init__(self, channel: Channel, io: IO) -> None:
        self._channel, self._io = channel, io

    def __aenter__(self) -> Any:
        return self._channel.on_sending(self._io)

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is None:
            await self._channel.on_sent(self._io)
