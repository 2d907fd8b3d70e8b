"""A running program, and the pipes to and from it."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import Final, Self

import anyio

from ...extend import ChildProcess
from ...extend.polling import Reactor

TERMINATION_TIME: Final = 1.0  # seconds between SIGTERM and SIGKILL
_PIPE_SIZE: Final = 1 << 16


class Program:
    """It starts at once, or raises `OSError`. Leaving its block ends it, with its descendants."""

    def __init__(
        self, arguments: Sequence[str], *, has_input: bool, executable: str | None = None
    ) -> None:
        self._child = ChildProcess(
            arguments,
            executable=executable,
            stdin=PIPE if has_input else DEVNULL,
            stdout=PIPE,
            bufsize=0,
        )
        self.wait = self._child.wait
        self.has_printed_all = False
        process = self._child.process
        assert process.stdout is not None
        self._input, self._output = process.stdin, process.stdout
        for pipe in filter(None, (self._input, self._output)):
            os.set_blocking(pipe.fileno(), False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        try:
            await self._child.end(TERMINATION_TIME)
        finally:
            # Only now: to the program, an end of file would mean that its input was complete.
            self.close_input()
            self._output.close()

    async def first_output(self, reactor: Reactor, seconds: float, most: int) -> bytes:
        """What it prints within `seconds`, up to about `most` bytes. The task wakes only once."""
        gathered, is_over = bytearray(), anyio.Event()

        def read() -> None:
            while len(gathered) < most and not self.has_printed_all:
                if (block := self._output.read(_PIPE_SIZE)) is None:
                    return
                gathered.extend(block)
                self.has_printed_all = not block
            stop_reading()
            is_over.set()

        def stop_reading() -> None:
            if watched:
                reactor.set_reader(watched.pop(), None)

        watched = [self._output.fileno()]
        reactor.set_reader(watched[0], read)
        timer = reactor.call_later(seconds, is_over.set)
        try:
            await is_over.wait()
        finally:
            timer.cancel()
            stop_reading()
        return bytes(gathered)

    async def output(self) -> AsyncGenerator[bytes, None]:
        """What it prints from now on. If this is cancelled, no block is lost."""
        while not self.has_printed_all:
            await anyio.wait_readable(self._output)
            if block := self._output.read(_PIPE_SIZE):
                yield block
                block = self._output.read(_PIPE_SIZE)  # Often the end is there already.
                if block:
                    yield block
            self.has_printed_all = block == b""

    async def write(self, data: bytes) -> None:
        """If the program has stopped reading, the rest is dropped. Its return code says why."""
        remaining = memoryview(data)
        with suppress(BrokenPipeError, anyio.ClosedResourceError):
            while remaining and self._input is not None:
                remaining = remaining[self._input.write(remaining) or 0 :]
                if remaining:
                    await anyio.wait_writable(self._input)

    def close_input(self) -> None:
        input, self._input = self._input, None
        if input is not None:
            anyio.notify_closing(input)
            input.close()
