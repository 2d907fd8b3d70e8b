"""What the operands of `tcpdata` and `tcpclient` add to a `Channel`.

Each direction is a pipeline of its own, `receive | *:` and `*: | send`, so that neither waits for
the other. With ONERESPONSE one stage does both, in turn.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Final, TypeVar

from ... import net
from ...extend import IO, Bell, Chunks, Flow, FramingError, builtin, named

E = TypeVar("E", bound=Exception)

SILENCE: Final = 10.0  # seconds for a peer that has our end of input to speak or close
_CLOSING: Final = 2.0  # seconds for the last bytes to leave


@dataclass(frozen=True)
class Rules:
    framing: Callable[[], Chunks]
    greeting: bool
    in_turns: bool
    linger: float | None
    timeout: float | None
    keepalive: bool


def blame_peer(error: E) -> E:
    """Mark an error as the other end's doing, so that a server logs it with no traceback."""
    vars(error)["from_peer"] = True
    return error


@cache
def _directions(name: str) -> tuple[Flow[Any, Any], Flow[Any, Any]]:
    return named(net.receive(), name) | "*:", "*:" | named(net.send(), name)


@builtin("dialogue", effects=True, in_specs=False)
async def _part(io: IO, body: Callable[[IO], Awaitable[None]]) -> None:
    await body(io)


class Dialogue(net.Channel):
    """`serving`: the peer is a client. `served`: the client of the server that runs this stage."""

    def __init__(
        self,
        connection: net.Connection,
        rules: Rules,
        *,
        serving: bool = False,
        sending: bool = True,
        served: net.Channel | None = None,
    ) -> None:
        super().__init__(connection, rules.framing(), rules.timeout)
        self._rules, self._serving, self._sending, self._served = rules, serving, sending, served
        self._peer = connection.peer
        self._changed = Bell()
        self._greeted = not rules.greeting
        self._answered = True  # something has arrived since the last record was sent
        self._sent_some = self._sent_all = self._received_all = False
        self._timed_out = self._left_early = False
        self._is_proxy = sending and served is not None and type(served.framing) is Chunks
        if self._is_proxy and served is not None:
            served.connection.watch_for_reset()
            connection.watch_for_reset()
        if rules.keepalive:
            connection.set_keepalive()

    async def run(self, io: IO) -> None:
        """Run to the end on the streams of `io`, and close the connection."""
        name = "tcpdata" if self._serving else "tcpclient"
        if self._sending and self._rules.in_turns:
            await self.drive(io, "*:" | named(_part(self._take_turns), name) | "*:")
        else:
            await self.drive(io, *_directions(name)[: 1 + self._sending])
        try:
            await self._wait(io, lambda: self.connection.closed, _CLOSING)
        finally:
            self.connection.abort()

    async def _wait(self, io: IO, is_over: Callable[[], bool], limit: float | None = None) -> None:
        due = None if limit is None else io.now() + limit
        while not is_over() and (due is None or io.now() < due):
            await io.wait(self._changed, None if due is None else due - io.now())

    # Receiving

    async def blocks(self, io: IO) -> AsyncGenerator[list[Any], None]:
        try:
            async with aclosing(super().blocks(io)) as blocks:
                async for block in blocks:
                    if block and not self._greeted:
                        yield [block.pop(0)]
                        self._greeted = True
                    self._answered |= bool(block)
                    self._changed.ring()
                    yield block
        except OSError as error:
            raise self._failure(error) from None
        except FramingError as error:
            raise blame_peer(error) from None
        else:
            self._check_end()
            if self._left_early and self._has_part_of_a_record():
                io.mark_cut()
            self._received_all = True
        finally:
            self.end_input()
            # The other end of a half-close is still owed the rest of our input.
            if not (self._received_all and (self._serving or self._is_proxy)):
                self._stop_sending()

    def _has_part_of_a_record(self) -> bool:
        try:
            return bool(self.framing.finish())
        except FramingError:
            return True

    def _check_end(self) -> None:
        if self._timed_out:
            reason = f"nothing from {self._peer} for {self.idle_timeout:g} s"
            cure = "; give TIMEOUT n to wait longer, or LINGER n to leave without failing"
            raise blame_peer(TimeoutError(reason + cure * (self._rules.timeout is None)))
        if not (self._greeted or self._serving):
            raise self._closed_without("a greeting")

    def _closed_without(self, what: str) -> OSError:
        return blame_peer(ConnectionError(f"{self._peer} closed without sending {what}"))

    def _failure(self, error: OSError) -> OSError:
        if error.errno and error.strerror:
            error.strerror = f"the connection with {self._peer} was lost: {error.strerror}"
        return blame_peer(error)

    def on_truncated(self) -> None:
        raise ConnectionError(f"{self._peer} ended TLS within a record, with no close_notify")

    def end_input(self, *, cut: bool = False, discard: bool = False) -> None:
        super().end_input(cut=cut, discard=discard)
        self._changed.ring()

    # Sending

    async def on_sending(self, io: IO) -> None:
        self._io = io
        await self._wait(io, lambda: self._greeted or self.ended)

    def settle(self) -> Awaitable[None] | None:
        self._sent_some, self._answered = True, False
        if self._io.receipts() or self.connection.closed:
            return self._confirm(self._io)
        return super().settle()

    async def _confirm(self, io: IO) -> None:
        await self.sent(io)
        # `on_lost` cancels this stage. The error is raised after what had arrived before it.
        await self._wait(io, lambda: self.connection.error is None)

    async def on_sent(self, io: IO) -> None:
        await self._confirm(io)
        self.cut |= io.input_cut  # The reply to part of an input is not whole either.
        if self._is_proxy and io.input_cut:
            # To a server that waits for the end of an upload, a half-close would be a lie.
            await self._wait(io, lambda: self._answered or self.ended)
            if not self._answered:
                return
        self._half_close(io, self._rules.linger)

    def _half_close(self, io: IO, linger: float | None) -> None:
        self._sent_all = True
        self.connection.write_eof()
        if linger is not None:
            io.addpipe(_part(partial(self._linger, seconds=linger)))
        elif self.idle_timeout is None and self._served is None:  # A server has its own timeouts.
            self.watch_idle(SILENCE)

    async def _linger(self, io: IO, seconds: float) -> None:
        await self._wait(io, lambda: self.ended, seconds)
        self._left_early = not self.ended
        self.end_input()

    def _stop_sending(self) -> None:
        for sender in self.pipelines[1:]:
            sender.cancel()

    # Both in turn

    async def _take_turns(self, io: IO) -> None:
        async with aclosing(self._records(io)) as records:
            if not self._greeted and not await self._pass_on_one(io, records):
                return
            async for record in io:
                self.put(record)
                await self.sent(io)
                if not await self._pass_on_one(io, records):
                    if not self._serving:
                        raise self._closed_without("a reply")
                    break
            self._half_close(io, self._rules.linger or 0)
            async for record in records:
                await io.output(record)

    async def _records(self, io: IO) -> AsyncGenerator[Any, None]:
        async with aclosing(self.blocks(io)) as blocks:
            async for block in blocks:
                for record in block:
                    yield record

    async def _pass_on_one(self, io: IO, records: AsyncGenerator[Any, None]) -> bool:
        async for record in records:
            await io.output(record)
            return True
        return False

    # Ending

    def on_stop(self) -> None:
        if self._serving:
            super().on_stop()

    def on_idle(self) -> None:
        if not self.ended:
            self._timed_out = True
            self.end_input()

    def on_lost(self, error: Exception | None) -> None:
        super().on_lost(error)
        self._stop_sending()

    def on_finished(self) -> None:
        if self._sent_all:
            self.connection.close(linger=0.1)
        elif self.connection.error is not None:
            raise self._failure(self.connection.loss())
        else:
            self.on_cancelled()

    def on_cancelled(self) -> None:
        # The peer must not take part of our input for the whole.
        is_partial = self._sent_some and not self._sent_all
        self.connection.abort(reset=is_partial or self._is_proxy)
