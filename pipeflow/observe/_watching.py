"""Watching a run from within. A run that nobody watches has none of this in its path."""

from collections import deque
from collections.abc import Coroutine, Generator
from dataclasses import replace
from typing import Any, Literal

from ..core.engine import FAST, PLAIN, Mode
from ..core.io import IO, ITERATE, READ
from ..core.link import EMPTY
from ..core.stage import Stage
from ..errors import EndOfFile

Event = Literal["output", "peek", "consume", "input ended", "output ended", "short"]


class Watcher:
    """What a tool is told of a run."""

    def began(self, stage: Stage) -> None:
        """The stage has been started, and has not had its first step."""

    def before_step(self, stage: Stage) -> None:
        pass

    def event(self, stage: Stage, event: Event, stream: int, record: Any = EMPTY) -> None:
        pass

    def in_engine(self, stage: Stage, inside: bool) -> None:
        """The stage has asked for a record or written one; or else that call has returned."""

    def after_step(self, stage: Stage, signal: object) -> None:
        """The stage has finished, or yielded `signal` to whatever steps it."""


def watch(*watchers: Watcher, plain: bool = False, patient: bool = True) -> Mode:
    """What to pass as `plain=` to have a run watched. Its stages are not fused."""

    class Queue(deque[Stage]):
        def append(self, stage: Stage) -> None:
            # A stage is queued as soon as it has a coroutine, and before that has run.
            if stage.coroutine is not None and not isinstance(stage.coroutine, Steps):
                stage.coroutine = Steps(stage, stage.coroutine, watchers)
                stage.send = stage.coroutine.send
                for watcher in watchers:
                    watcher.began(stage)
            super().append(stage)

    return replace(
        PLAIN if plain else FAST,
        fuse=False,
        patient=patient,
        queue=Queue,
        io=lambda stage: _WatchedIO(stage, watchers),
    )


class Steps(Coroutine[Any, Any, None], Generator[Any, Any, None]):
    """A stage's coroutine, with the watchers told before and after each of its steps."""

    def __init__(
        self, stage: Stage, coroutine: Coroutine[Any, Any, None], watchers: tuple[Watcher, ...]
    ) -> None:
        self.watched = coroutine
        self._stage = stage
        self._watchers = watchers

    def __await__(self) -> "Steps":
        return self

    def send(self, value: Any, /) -> Any:
        return self._step(self.watched.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self.watched.throw, *error)

    def close(self) -> None:
        self.watched.close()

    def _step(self, method: Any, *arguments: Any) -> Any:
        stage, signal = self._stage, None
        for watcher in self._watchers:
            watcher.before_step(stage)
        try:
            return (signal := method(*arguments))
        finally:
            for watcher in reversed(self._watchers):
                watcher.after_step(stage, signal)


class _WatchedIO(IO[Any, Any]):
    __slots__ = ("_watchers",)

    def __init__(self, stage: Stage, watchers: tuple[Watcher, ...]) -> None:
        super().__init__(stage)
        self._watchers = watchers

    def _tell(self, event: Event, stream: int, record: Any = EMPTY) -> None:
        for watcher in self._watchers:
            watcher.event(self._stage, event, stream, record)

    def _in_engine(self, inside: bool) -> None:
        for watcher in self._watchers:
            watcher.in_engine(self._stage, inside)

    async def __anext__(self) -> Any:
        return await self._take(0, None, ITERATE)

    async def _take(self, stream: int, timeout: float | None, how: int) -> Any:
        self._in_engine(True)
        inputs = self._stage.inputs
        if how == ITERATE and stream < len(inputs) and inputs[stream].given:
            self._tell("consume", stream, inputs[stream].record)
        try:
            record = await super()._take(stream, timeout, how)
            self._tell("consume" if how == READ else "peek", stream, record)
            return record
        except (EndOfFile, StopAsyncIteration):
            self._tell("input ended", stream)
            raise
        finally:
            self._in_engine(False)

    def consume(self, stream: int = 0) -> None:
        record = self._stage.inputs[stream].record
        super().consume(stream)
        self._tell("consume", stream, record)

    async def output(self, record: Any, stream: int = 0, *more: Any, **options: Any) -> None:
        self._in_engine(True)
        if self.connected(stream):
            self._tell("output", stream, record)
        try:
            await super().output(record, stream, *more, **options)
        except EndOfFile:
            self._tell("output ended", stream)
            raise
        finally:
            self._in_engine(False)

    def offer(self, record: Any, stream: int = 0, **options: Any) -> None:
        super().offer(record, stream, **options)
        self._tell("output", stream, record)

    def short(self, input: int = 0, output: int | None = None) -> None:
        super().short(input, output)
        self._tell("short", input)
