"""Other programs as stages."""

import codecs
import os
import shlex
import shutil
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, nullcontext, suppress
from subprocess import CalledProcessError
from typing import Any, Final

from ...extend import (
    IO,
    NO_HOLD,
    Bell,
    Delay,
    EndOfFile,
    Hold,
    Place,
    Placed,
    Sink,
    Source,
    SpecError,
    Traffic,
    Work,
    WriteBehind,
    builtin,
    named,
)
from ...extend.flows import Call, shared_by_copies
from ...extend.polling import current_reactor
from ..streams.routing import connector
from .arguments import Template
from .encoding import KEEP_STRAY_BYTES, Decoding, decoding_of, encoding_at
from .lines import LineDecoder
from .programs import Program
from .reading import BLOCK, lines_of
from .writing import as_lines

Command = str | Sequence[str | os.PathLike[str]]

# Seconds. Most commands for a record end by then, and their output needs no stage of its own.
_BRIEF: Final = 0.02
# As a shell reports them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def _arguments(command: Command) -> list[str]:
    if isinstance(command, str):
        return shlex.split(command)
    if not isinstance(command, Sequence):
        raise TypeError(f"a command is text or a list of words, not a {type(command).__name__}")
    return [*map(os.fsdecode, command)]


def _as_argument(record: Any) -> str:
    return str(record) if type(record) in (int, float) else os.fsdecode(record)


@builtin(
    "COMMAND",
    outputs=2,
    stepped=False,
    effects=True,
    operands=lambda s: {"first": s.rest()},
    traffic=Traffic("each", originates=True),
)
def command(
    first: Command = (), *, encoding: str | None = None, keep_stray_bytes: bool = False
) -> Placed[Command, str]:
    """Run commands, and write the lines that they print.

    First in a pipeline, it runs its operand. Elsewhere it runs the operand for each record, with
    the record in place of each `{}`, even within a word. `{.}` is the record less its extension,
    `{/}` its base name, `{//}` its folder, and `{/.}` its base name less its extension. With no
    operand, each record is a whole command. To give records to one program, use `through`.

    There is no shell: text is split into words, with quotes as a shell has them, and nothing is
    expanded. From Python a command may be a list of arguments. A command has no input and no
    terminal, and shares the run's standard error. Whatever it has started ends with it.

    If stream 1 is defined, its output gets each return code. If not, a code other than 0 fails the
    stage once all commands have run. A command is ended if nothing wants the rest of its output.

    Syntax:
        COMMAND [text]

    Example:
        literal two  blanks| command echo said: {}
        => said: two  blanks
    """
    words, decoding = _arguments(first), decoding_of(encoding, keep_stray_bytes)

    def choose(place: Place) -> Work[Command, str]:
        template = Template(words) if words and not place.first else None
        if template and not template.takes_record:
            raise SpecError(
                f'"command {words[0]}" has no use for its input. To give the records to that '
                'program, say "through"; to run it for each record, write {} where the record '
                'goes; to run it after them, say "append command"'
            )

        async def run(io: IO[Command, str]) -> None:
            # Found once, the program need not be looked for along the whole path each time.
            found = shutil.which(words[0]) if template and template.has_fixed_program else None
            copies = shared_by_copies(io, _Copies)
            with (
                closing(_Runner(io, decoding, found)) as runner,
                copies.at_work(io),
                suppress(EndOfFile),
            ):
                if place.first:
                    await runner.run(words, wait=0)
                async for record in io:
                    await runner.run(
                        template.arguments(_as_argument(record)) if template else _arguments(record)
                    )
            if runner.failure is not None:
                await copies.wait(io)  # The failure would end their commands.
                raise runner.failure

        return run

    return Placed(choose)


@builtin("command", inputs=0, in_specs=False)
def _response(blocks: AsyncGenerator[list[str], None]) -> Source[str]:
    return Source(lambda io: blocks, asynchronous=True, blocks=True)


class _Copies:
    """Those of one `command` stage, in a pool, that may still run a command."""

    def __init__(self) -> None:
        self._working: list[IO[Any, Any]] = []
        self._ended = Bell(self._working.copy)

    @contextmanager
    def at_work(self, io: IO[Any, Any]) -> Iterator[None]:
        self._working.append(io)
        try:
            yield
        finally:
            self._working.remove(io)
            self._ended.ring()

    async def wait(self, io: IO[Any, Any]) -> None:
        with suppress(EndOfFile):
            while self._working:
                await io.wait(self._ended)


class _Runner:
    def __init__(self, io: IO[Any, str], decoding: Decoding, executable: str | None) -> None:
        self.failure: Exception | None = None
        self._io = io
        self._decoding = decoding
        self._executable = executable
        self._has_readers = io.connected(0) or io.connected(1)
        self._reactor = current_reactor()
        self._reactor.hold()

    def close(self) -> None:
        self._reactor.release()

    async def run(self, arguments: list[str], wait: float = _BRIEF) -> None:
        """`wait`: seconds for which its output is gathered before any is passed on."""
        io = self._io
        if not arguments:
            return
        self._check_wanted()
        failure: Exception | None
        await io.breathe()  # so that a run that has been cancelled starts nothing more
        try:
            program = Program(arguments, has_input=False, executable=self._executable)
        except OSError as error:
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
            failure = error
        else:
            async with program:
                if io.connected(0):
                    await self._pass_on(program, _decoder(self._decoding, arguments), wait)
                if not program.has_printed_all:
                    await self._discard_rest(program)
                code = await program.wait()
            failure = CalledProcessError(code, arguments[0]) if code else None
        if io.streams > 1:
            with suppress(EndOfFile):
                await io.output(str(code), 1)
        elif failure:
            io.fail(failure)
            self.failure = self.failure or failure
        if not code and not self._has_readers:
            io.delivered()

    def _check_wanted(self) -> None:
        if self._has_readers and not (self._io.connected(0) or self._io.connected(1)):
            raise EndOfFile("every output has been severed")

    async def _pass_on(self, program: Program, decoder: LineDecoder, wait: float) -> None:
        gathered = await program.first_output(self._reactor, wait, BLOCK) if wait else b""
        if program.has_printed_all:
            with suppress(EndOfFile):
                for line in decoder.feed(gathered, is_last=True):
                    await self._io.output(line)
                decoder.check()
            return

        async def output() -> AsyncGenerator[bytes, None]:
            if gathered:
                yield gathered
            async with aclosing(program.output()) as blocks:
                async for block in blocks:
                    yield block

        # As a stage of its own, which ends at once if its reader does, however idle the pipe.
        lines = named(_response(lines_of(output(), decoder)), "command")
        await self._io.callpipe(lines | connector())

    async def _discard_rest(self, program: Program) -> None:
        if self._io.stopping and self._io.connected(0):
            raise EndOfFile("the run was stopped")
        self._check_wanted()
        async for _ in program.output():
            pass


def _decoder(decoding: Decoding, arguments: list[str]) -> LineDecoder:
    return LineDecoder(decoding, f'the output of "{arguments[0]}"')


@builtin("through", gives=(str,), discards_output=True, in_specs=False)
def _program_output() -> Source[str]:
    return Source(_read_program, asynchronous=True, blocks=True)


@builtin(
    "THROUGH",
    delay=Delay.MAYBE_ANY,
    effects=True,
    keeps_receipts=True,
    second_half=Call(_program_output.declaration),  # type: ignore[attr-defined]
    operands=lambda scanner: {"program": scanner.rest()},
)
def through(
    program: Command, *, encoding: str | None = None, keep_stray_bytes: bool = False
) -> Placed[Any, str]:
    """Give the records to one program as lines of input, and write the lines that it prints.

    It is started and ended as `command` does that, with no shell. A return code other than 0 fails
    the stage. The program may end before it has read everything, as `head` does.

    Syntax:
        THROUGH program [argument]...

    Example:
        literal fig lime| split | through tr a-z A-Z
        => FIG
        => LIME
    """
    arguments, decoding = _arguments(program), decoding_of(encoding, keep_stray_bytes)
    if not arguments:
        raise ValueError("the name of a program is missing")

    def choose(place: Place) -> Work[Any, str]:
        if not shutil.which(arguments[0]):
            raise SpecError(f'through: there is no program "{arguments[0]}" that can be run')
        # A filter answers in the encoding that it is given.
        return _Filter(arguments, decoding._replace(encoding=encoding_at(place, encoding))).sink()

    return Placed(choose)


class _Filter:
    """One run of the program of `through`.

    The stage's first half is a sink that feeds it, and passes this object on as its only record.
    The second half is a source that starts the program, reads it and ends it.
    """

    _program: Program
    _writer: WriteBehind[bytes]
    _sink_io: IO[Any, Any]
    _source_io: IO[Any, str]

    def __init__(self, arguments: list[str], decoding: Decoding) -> None:
        self._arguments = arguments
        self._decoding = decoding
        self._render = as_lines(decoding.encoding)
        self._encode = codecs.getincrementalencoder(decoding.encoding)(KEEP_STRAY_BYTES).encode
        self._records: list[Any] = []
        self._has_ended = False

    def __repr__(self) -> str:
        return f"<the program {self._arguments[0]}>"

    def sink(self) -> Sink[Any]:
        return Sink(self._records.append, settle=self._settle, around=self._feeding)

    @asynccontextmanager
    async def _feeding(self, io: IO[Any, Any]) -> AsyncIterator[None]:
        self._sink_io = io
        self._writer = WriteBehind(
            io, "through", lambda helper: nullcontext(self._write), max_size=BLOCK
        )
        await io.output(self)
        yield
        self._queue()
        if io.input_cut:
            self._source_io.mark_cut()
        await self._writer.finish()
        self._program.close_input()

    def _settle(self) -> Awaitable[None] | None:
        if self._has_ended:
            raise EndOfFile
        self._queue()
        return self._writer.settle()

    def _queue(self) -> None:
        if self._records and not self._has_ended:
            data = self._encode(self._render(self._records))
            self._records.clear()
            # Any later line may stem from these records, and none is finished before the program.
            self._source_io.adopt(self._sink_io.hold())
            self._writer.add(data, len(data), NO_HOLD)

    async def _write(self, blocks: list[bytes], holds: list[Hold]) -> None:
        await self._program.write(b"".join(blocks))

    async def lines(self, io: IO[Any, str]) -> AsyncGenerator[list[str], None]:
        self._source_io = io
        try:
            async with Program(self._arguments, has_input=True) as self._program:
                io.consume()
                decoder = _decoder(self._decoding, self._arguments)
                async with aclosing(lines_of(self._program.output(), decoder)) as blocks:
                    async for lines in blocks:
                        yield lines
                if code := await self._program.wait():
                    raise CalledProcessError(code, self._arguments[0])
        finally:
            self._has_ended = True


async def _read_program(io: IO[_Filter, str]) -> AsyncGenerator[list[str], None]:
    async with aclosing((await io.peek()).lines(io)) as blocks:
        async for lines in blocks:
            yield lines
