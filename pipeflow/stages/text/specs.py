"""`spec`: builds records from pieces of others."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Final

from ...extend import (
    IO,
    Delay,
    EndOfFile,
    Expand,
    Map,
    Place,
    Placed,
    Scanner,
    Traffic,
    Work,
    builtin,
)
from ...extend.operands import Code, Item, Number, Put, Range, SelectInput, layout, read_items
from ..streams.routing import Stop, read_stop, stream_number, streams_to_stop
from .joining import grouped, peek_each
from .text_only import OnText

MAX_ITEMS: Final = 1000

# A function that adds to the output record, or the name of an action; and the input it applies to.
_Instruction = tuple[Callable[[str, str], str] | str, int]


def _operands(scanner: Scanner) -> dict[str, Any]:
    return {**read_stop(scanner), "items": read_items(scanner)}


def _delay(items: Sequence[Item], **options: Any) -> Delay:
    return Delay.SOME if "read" in items or "readstop" in items else Delay.NONE


def _counts_records(items: Sequence[Item], **options: Any) -> bool:
    return any(isinstance(item, Put) and isinstance(item.source, Number) for item in items)


@builtin(
    "SPECs",
    inputs=None,
    gives=(str,),
    operands=_operands,
    delay=_delay,
    positional=_counts_records,
    traffic=Traffic("together"),
)
def spec(items: Sequence[Item], *, stop: Stop = "alleof") -> Work[str, str]:
    """Build an output record by running a list of items, once for each input record.

    A data item puts a range, a string or the record number at a place. Gaps are padded, later items
    overwrite earlier ones, and an empty source with no fixed width is skipped. An alignment strips
    the data first. READ goes on with the next record, and WRITE starts another output record.
    SELECT takes ranges from another input: each cycle then peeks all that are in use, writes, and
    consumes them. An input that has ended gives empty records, until STOP says that enough have.

    From Python: `spec([Put(words(2)), Put(words(1), "nextword")])`.

    Syntax:
        SPECs [STOP {ALLEOF, ANYEOF, n}] item...
        item:       source [STRIP] [conversion] place [{Left, Right, Centre}]
                    {PAD, WORDSEParator, FIELDSEParator} xorc
                    {READ, READSTOP, WRITE, SELECT stream}
        source:     {irange, dstring, {NUMBER, RECNO} [FROM n] [BY n]}
        conversion: {C2X, X2C, C2B, B2C, C2D, D2C}
        place:      {n, n.width, n-m, {Next, NEXTWord, NWord, NEXTField, NField}[.width]}

    Example:
        literal fig 12| spec w2 1.4 right /x/ next w1 nextword
        =>   12x fig
    """
    if isinstance(items, str):
        raise TypeError('spec takes a list of items; for text, use pf.pipe("spec ...")')
    if not 0 < len(items) <= MAX_ITEMS:
        raise ValueError(f"there must be from 1 to {MAX_ITEMS:,} items")
    for item in items:
        if not isinstance(item, Put | SelectInput) and item not in ("read", "readstop", "write"):
            raise ValueError(f"{item!r} is not an item; to put it in the record, use Put")
    streams_to_stop(stop, 1)
    work = _work(items, stop)
    reads = any(isinstance(item, Put) and isinstance(item.source, Range) for item in items)
    return OnText(work) if reads else work


def _work(items: Sequence[Item], stop: Stop) -> Work[str, str]:
    if all(isinstance(item, Put) or item == "write" for item in items):
        return _undelayed(items)
    program = _instructions(items, lambda name: 0)
    if not any(isinstance(item, SelectInput) or item == "write" for item in items):
        return _reading(program)

    def choose(place: Place) -> Work[str, str]:
        program = _instructions(items, lambda name: stream_number(name, place))
        selected = {stream_number(i.stream, place) for i in items if isinstance(i, SelectInput)}
        in_use = sorted(selected | {0} if place.inputs[0] or not selected else selected)
        return lambda io: _cycle(io, program, in_use, streams_to_stop(stop, len(in_use)))

    return Placed(choose)


def _undelayed(items: Sequence[Item]) -> Work[str, str]:
    records: list[list[Put]] = [[]]
    for item in items:
        if isinstance(item, Put):
            records[-1].append(item)
        else:
            records.append([])
    if not records[-1]:
        records.pop()
    code = Code()
    function = code.function(", ".join(layout(code, record) for record in records))
    return Map(function) if len(records) == 1 else Expand(function)


def _reading(program: list[_Instruction]) -> Work[str, str]:
    """One output from a fixed number of records of input 0: a `join`, which can be fused."""

    def merge(group: list[str]) -> str:
        records = iter(group)
        built, record = "", next(records)
        for action, _ in program:
            if not isinstance(action, str):
                built = action(built, record)
            elif (following := next(records, None)) is None and action == "readstop":
                break
            else:
                record = following or ""
        return built

    return grouped(merge, sum(isinstance(action, str) for action, _ in program))


def _instructions(items: Sequence[Item], number: Callable[[int | str], int]) -> list[_Instruction]:
    program: list[_Instruction] = []
    stream = 0
    for _, run in groupby(items, type):
        puts = []
        for item in run:
            if isinstance(item, Put):
                puts.append(item)
            elif isinstance(item, SelectInput):
                stream = number(item.stream)
            else:
                program.append((item, stream))
        if puts:
            code = Code()
            program.append((code.function(layout(code, puts, continues=True)), stream))
    return program


async def _cycle(
    io: IO[str, str], program: list[_Instruction], in_use: list[int], enough: int
) -> None:
    while records := await peek_each(io, in_use, enough):
        built, written = "", False
        for action, stream in program:
            if not isinstance(action, str):
                built, written = action(built, records.get(stream, "")), False
            elif action == "write":
                await io.output(built)
                io.release()
                built, written = "", True
            elif not await _read_on(io, records, stream) and action == "readstop":
                break
        if not written:
            await io.output(built)
        io.release()
        for stream in in_use:
            if stream in records:
                io.consume(stream)


async def _read_on(io: IO[str, str], records: dict[int, str], stream: int) -> bool:
    """Replace the current record of `stream` by the next. Says whether there was one."""
    if records.pop(stream, None) is None:
        return False
    io.hold(stream)
    io.consume(stream)
    try:
        records[stream] = await io.peek(stream)
    except EndOfFile:
        return False
    return True
