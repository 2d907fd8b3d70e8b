"""The command's line of progress, which keeps out of the way of the records that it prints."""

import os
from time import monotonic
from typing import Final

import anyio

from ..core.engine import Engine
from ..core.states import Count
from ..observe.progress import Progress, ProgressLine, clock, updating
from ..spec.scanner import abbreviates
from ..stages.files.targets import before_printing

PATIENCE: Final = 2.0  # seconds of silence before the line appears


async def show_progress(run: Engine) -> None:
    """Until cancelled; and not at all while a person types the input."""
    if os.isatty(0) and _is_console(run.counts()[0].name):
        return
    line, progress, began = ProgressLine(PATIENCE), Progress(run), monotonic()

    def describe() -> str:
        is_job = run.tallies or run.source_length() is not None
        return progress.describe() if is_job else _summary(run.counts(), monotonic() - began)

    # What goes down a pipe may well reach this terminal too.
    if not os.path.isfile("/dev/stdout"):
        before_printing.add(line.erase)
    try:
        with updating(run, line, describe):
            await anyio.sleep_forever()
    finally:
        before_printing.discard(line.erase)
        line.erase()


def _summary(counts: list[Count], seconds: float) -> str:
    first = next((count for count in counts if count.written), counts[0])
    name = "".join(filter(str.isprintable, first.name))
    rate = first.written / seconds
    return f"{clock(seconds)}  {first.written:,} records, {rate:,.0f} a second, from {name}"


def _is_console(stage: str) -> bool:
    return any(abbreviates(stage.partition(" ")[0], name) for name in ("CONSole", "TERMinal"))
