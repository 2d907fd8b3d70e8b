"""One process of the server: it serves a connection to its end, and then takes the next."""

from dataclasses import dataclass
from typing import Any, Final

import pipeflow as pf
from pipeflow import net
from pipeflow.extend import Chunks, FramingError, Logger, TextLines, builtin

from ._client import Client, Dismissed, current

log = Logger("pipeflow.tcp")

# How long a pipeline may go on in silence after its input has ended, at the least.
FINISH_TIMEOUT: Final = 300.0

FAILED: Final = "error: the server failed"
CUT_OFF: Final = "error: the server gave up before it had finished"


def between_ends(flow: pf.Flow[Any, Any]) -> pf.Flow[Any, Any]:
    """`receive | flow | send`, less an end that the flow has no use for."""
    whole = pf.pipe(flow)
    for node in whole.graph.nodes:
        for end in node.inputs + node.outputs:
            if end is not None and not isinstance(end, tuple):  # It leads to no stage.
                raise end.error("a server's pipeline is joined to its client with no connectors")
    if whole.graph.takes_input:
        whole = net.receive() | whole
    try:
        return pf.pipe(whole | net.send())
    except pf.SpecError:  # Its last stage must be last.
        return pf.pipe(whole)


@dataclass(frozen=True)
class SessionSettings:
    flow: pf.Flow[Any, Any]  # between its ends
    takes_input: bool
    raw: bool
    max_line: int
    idle_timeout: float | None


@builtin("check", in_specs=False, effects=True)
async def _check(io: pf.IO, flow: pf.Flow[Any, Any]) -> None:
    io.check(between_ends(flow))


async def check(flow: pf.Flow[Any, Any]) -> None:
    """Raise now the `SpecError` that would otherwise meet every client."""
    try:
        await _check(flow).run()
    except pf.StageError as error:
        raise (error.__cause__ or error) from None


@builtin("session", outputs=0, in_specs=False, effects=True, inner=lambda settings: settings.flow)
async def session(io: pf.IO[net.Connection, Any], settings: SessionSettings) -> None:
    """Run the flow afresh for each connection."""
    async for accepted in io:
        channel = _ClientChannel(accepted, settings)
        token = current.set(Client(channel, settings.max_line))
        await channel.drive(io, settings.flow, on_error=channel.report)
        current.reset(token)
        del channel, accepted  # An idle process should keep nothing alive.


class _ClientChannel(net.Channel):
    """How a client's connection ends, by the table in the manual."""

    def __init__(self, accepted: net.Connection, settings: SessionSettings) -> None:
        self._raw = settings.raw
        self._failure: BaseException | None = None
        framing = Chunks() if settings.raw else TextLines(settings.max_line)
        super().__init__(accepted, framing, settings.idle_timeout)
        if not settings.takes_input:
            self.ignore_input()

    def on_idle(self) -> None:
        if not self.ended:
            super().on_idle()
        elif (self.idle_timeout or 0) < FINISH_TIMEOUT:
            self.watch_idle(FINISH_TIMEOUT)
        else:
            log.warning(
                "a pipeline is cancelled, having been silent too long after its input ended",
                peer=str(self.connection.peer),
                cure="raise idle_timeout",
            )
            self.on_cancelled()

    def on_behind(self) -> None:
        super().on_behind()
        self.connection.watch_for_reset()  # Or a stuck pipeline would outlive its client.

    def on_lost(self, error: Exception | None) -> None:
        # Not an end of file: `sort` or a file must not take a broken upload for a whole one.
        for pipeline in self.pipelines:
            pipeline.cancel()

    async def on_sent(self, io: pf.IO) -> None:
        if self._raw and not self.ended:  # Other stages may still be taking input.
            self.flush()
            self.connection.write_eof()

    def on_cancelled(self) -> None:
        if not self._raw:
            self.put(CUT_OFF)
            self.flush()
        self.connection.abort(reset=self._raw)

    def report(self, error: Exception) -> None:
        peer = str(self.connection.peer)
        cause: BaseException = error
        while isinstance(cause, pf.StageError) and cause.__cause__ is not None:
            cause = cause.__cause__
        self._failure = cause
        if getattr(cause, "from_peer", False):
            log.warning("an upstream connection failed", peer=peer, reason=str(cause))
        elif isinstance(cause, Dismissed | FramingError):
            log.warning("client dismissed", peer=peer, reason=str(cause))
        elif self.cut and isinstance(cause, InterruptedError):
            log.warning("a client's input was cut short", peer=peer, effect=str(cause))
        else:
            detail: dict[str, object] = {"error": str(error), "exc_info": cause}
            if isinstance(error, pf.Stalled):
                detail = {"error": "it stalled", "report": str(error)}
            log.error("a connection's pipeline failed", peer=peer, **detail)

    def on_finished(self) -> None:
        failure = self._failure
        if failure is None:
            return
        if isinstance(failure, Dismissed | FramingError) and not hasattr(failure, "from_peer"):
            if self.connection.congested:
                self.connection.abort()
            elif (reply := getattr(failure, "reply", None)) is not None:
                self.put(reply)
            elif not self._raw:
                # The reason may quote the client, and must stay one line.
                self.put(" ".join(f"error: {failure}".splitlines()))
        elif self._raw:
            self.flush()
            self.connection.close(reset=True)
        elif self.cut and isinstance(failure, InterruptedError):
            self.put(CUT_OFF)
        else:
            self.put(FAILED)  # The cause is for the log alone: it may hold secrets.
