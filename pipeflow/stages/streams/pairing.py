"""Stages that make one record of records from several streams."""

import re
from functools import reduce
from typing import Any

from ...extend import IO, NO_HOLD, Delay, EndOfFile, Scanner, StreamState, Traffic, Work, builtin
from ...extend.operands import check_character
from ..text.joining import peek_each
from ..text.two_outputs import Outputs


@builtin(
    "JUXTAPOSe",
    inputs=2,
    outputs=2,
    delay=Delay.ONE,
    operands=lambda scanner: {"count": bool(scanner.keyword("COUNT"))},
    traffic=Traffic("juxtapose"),
)
async def juxtapose(io: IO[str, str], *, count: bool = False) -> None:
    """Write each record from input 1 behind the latest record from input 0.

    A record from input 0 is consumed at once; those from input 1 are not delayed. Output 1 gets
    the prefixes that were never used. With COUNT it gets every prefix, behind the number of its
    uses in 10 columns.

    Syntax:
        JUXTAPOSe [COUNT]

    Example:
        (endchar ?) literal fruit: fig lime| split | l: locate /:/ | j: juxtapose ? l: | j:
        => fruit:fig
        => fruit:lime
    """
    prefix: str | None = None
    hold, uses = NO_HOLD, 0
    outputs = Outputs(io)

    async def retire_prefix() -> None:
        if prefix is not None and (count or not uses):
            await outputs.write(f"{uses:10}{prefix}" if count else prefix, 1, hold)
        hold.release()

    while True:
        try:
            stream = await io.any_input()
        except EndOfFile:
            return await retire_prefix()
        if prefix is None and io.input_state(0) is StreamState.WAITING:
            stream = 0
        record = await io.peek(stream)
        if stream == 0:
            await retire_prefix()
            prefix, hold, uses = record, io.hold(0), 0
        else:
            uses += 1
            await outputs.write(record if prefix is None else prefix + record, 0)
        io.consume(stream)


def _overlay_operands(scanner: Scanner) -> dict[str, Any]:
    return {"transparent": scanner.character() or " "}


@builtin("OVERlay", inputs=None, operands=_overlay_operands, traffic=Traffic("together"))
def overlay(transparent: str = " ") -> Work[str, str]:
    """Lay one record from each input over those of the lower streams.

    They show through wherever it has the given character, by default a blank. Inputs at end of
    file drop out.

    Syntax:
        OVERlay [xorc]

    Example:
        (endchar ?) literal a   e| o: overlay ? literal  bc| o:
        => abc e
    """
    check_character(transparent, "the transparent character")
    opaque = re.compile(f"[^{re.escape(transparent)}]+").finditer

    def lay(lower: str, upper: str) -> str:
        parts: list[str] = []
        done = 0
        lower = lower.ljust(len(upper), transparent)
        for match in opaque(upper):
            parts += lower[done : match.start()], match[0]
            done = match.end()
        return "".join(parts) + lower[done:]

    async def run(io: IO[str, str]) -> None:
        streams = list(range(io.streams))
        while records := await peek_each(io, streams, len(streams)):
            await io.output(reduce(lay, records.values()))
            streams = list(records)
            for stream in streams:
                io.consume(stream)

    return run
