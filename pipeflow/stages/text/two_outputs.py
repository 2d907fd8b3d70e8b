"""What the stages that write to two outputs have in common."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...extend import (
    IO,
    Declaration,
    Delay,
    EndOfFile,
    Flow,
    Hold,
    Map,
    Place,
    Placed,
    Regroup,
    Select,
    Work,
    inline,
)
from ...extend.flows import Call, flow_of, pipe
from ...extend.operands import RECORD, Code

T = TypeVar("T")

Test = Callable[[T], object]


def as_stage(name: str, step: Callable[[], Any], outputs: int = 1) -> Flow[Any, Any]:
    """A stage of one step, for a subroutine that another stage builds."""
    return flow_of(Call(Declaration(step, (name,), outputs=outputs)))


def replaced_by(pipelines: list[Flow[Any, Any]]) -> Work[Any, Any]:
    """The work of a stage that gives its streams to these pipelines."""
    flow = pipe(*pipelines)

    async def run(io: IO[Any, Any]) -> None:
        io.addpipe(flow)

    return run


def undelayed_with_stream_1(place: Place) -> Delay | None:
    """`delay_at` for a stage that keeps records only when it has a single stream."""
    return Delay.NONE if place.streams > 1 else None


class Outputs(Generic[T]):
    """The first `count` outputs. What belongs on one that is gone is dropped, until all are."""

    def __init__(self, io: IO[Any, T], count: int = 2) -> None:
        self._io = io
        self.wired = tuple(map(io.connected, range(count)))

    async def write(self, record: T, stream: int, hold: Hold | None = None) -> None:
        try:
            if self.wired[stream]:
                await self._io.output(record, stream, holds=hold)
        except EndOfFile:
            if not any(map(self._io.connected, range(len(self.wired)))):
                raise
        if hold:
            hold.release()

    def sever(self, stream: int) -> None:
        if self.wired[stream]:
            self._io.sever_output(stream)


def pass_the_rest(io: IO[T, T], stream: int) -> None:
    """Short the input to one output. The stage then ends, which severs the other."""
    if io.connected(stream):
        io.short(0, stream)


class Leading(Regroup[T, T]):
    """Selects records until `is_last` passes one, which is selected too if `inclusive`; then ends.

    That is its work when it is fused. Otherwise it is `unfused`, which may also serve output 1.
    """

    def __init__(
        self, is_last: Test[T], inclusive: bool, unfused: Callable[[IO[T, T]], Awaitable[None]]
    ) -> None:
        def end(record: T) -> Iterator[T]:
            if inclusive:
                yield record
            raise EndOfFile("the selection is complete")

        code = Code()
        each = f"{code.constant(end)}({RECORD}) if {code.call(is_last)} else ({RECORD},)"
        super().__init__(code.function(each), tuple, bool, ends=True)
        self._unfused = unfused

    async def route(self, io: IO[T, T]) -> None:
        await self._unfused(io)


async def _run_switch(io: IO[T, T], test: Test[T], first: int, inclusive: bool) -> None:
    outputs = Outputs(io)
    async for record in io:
        hit = test(record)
        if inclusive or not hit:
            await outputs.write(record, first)
        if hit:
            if inclusive:
                io.consume()
            pass_the_rest(io, 1 - first)
            return


def switch(test: Test[T], *, first: int, inclusive: bool = False) -> Placed[T, T]:
    """Records go to output `first` until one passes `test`, and then all go to the other.

    The one that passes is the first of the rest, unless `inclusive`.
    """

    def run(io: IO[T, T]) -> Awaitable[None]:
        return _run_switch(io, test, first, inclusive)

    def choose(place: Place) -> Work[T, T]:
        if any(place.outputs[1:]):
            return run
        if first == 0:
            return Leading(test, inclusive, run)
        # With no output to sever, this is an ordinary selection, and can be fused.
        note = "{hits}.append(1)" if inclusive else "not {hits}.append(1)"
        return Select(inline(f"{{hits}} or ({{test}}({{record}}) and {note})", hits=[], test=test))

    return Placed(choose)


class Cut(Placed[str, str]):
    """Writes the head of each record to output 0, and then its tail to output 1."""

    def __init__(self, head: Callable[[str], str], tail: Callable[[str], str]) -> None:
        self.head, self.tail = head, tail
        super().__init__(lambda place: self._both if any(place.outputs[1:]) else Map(head))

    async def _both(self, io: IO[str, str]) -> None:
        outputs = Outputs(io)
        async for record in io:
            await outputs.write(self.head(record), 0)
            await outputs.write(self.tail(record), 1)


def changing_or_passing(change: Callable[[str], str], matches: Test[str]) -> Placed[str, str]:
    """Changes each record; but if stream 1 is defined, those with no match go there instead."""

    async def route(io: IO[str, str]) -> None:
        outputs = Outputs(io)
        async for record in io:
            if matches(record):
                await outputs.write(change(record), 0)
            else:
                await outputs.write(record, 1)

    return Placed(lambda place: route if place.streams > 1 else Map(change))


@dataclass(slots=True)
class _Rejected:
    record: Any


Reject = Callable[[Any], tuple[Any, ...]]
Verdicts = tuple[Callable[[T], Iterable[T]], Callable[[], Iterable[T]]]


class LateSelection(Regroup[T, T]):
    """A selection that decides about a record only after it has seen later ones.

    `judge(reject)` gives a function for each record and one for end of file. Between them they
    give every record back once, in order: as it is, or through `reject`. `done_at_end` is an output
    that the second never writes to, and so is severed before it.
    """

    def __init__(
        self, judge: Callable[[Reject], Verdicts[T]], done_at_end: int | None = None
    ) -> None:
        self._judge, self._done_at_end = judge, done_at_end
        # Fused, it has neither receipts nor an output 1.
        super().__init__(*judge(lambda record: ()), holding=lambda: True)

    async def route(self, io: IO[T, T]) -> None:
        take, finish = self._judge(lambda record: (_Rejected(record),))
        outputs = Outputs(io)
        holds: deque[Hold] = deque()

        def write(verdict: Any) -> Awaitable[None]:
            if type(verdict) is _Rejected:
                return outputs.write(verdict.record, 1, holds.popleft())
            return outputs.write(verdict, 0, holds.popleft())

        async for record in io:
            holds.append(io.hold())
            for verdict in take(record):
                await write(verdict)
        if self._done_at_end is not None:
            outputs.sever(self._done_at_end)
        for verdict in finish():
            await write(verdict)
