"""`lock`: a file lock, held around another stage or flow."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, Final, TypeVar

from ... import locks
from ...extend import IO, Delay, Flow, Place, Placed, Scanner, SpecError, Work, as_flow, builtin
from ...extend.flows import Call, call_of, flow_of, pipe
from ..streams.routing import connector
from ..streams.subroutines import check, read_flow, with_output
from .stage_locks import holding

if TYPE_CHECKING:  # A short run should not load this.
    from ...extend.pools import Guard, OnError

A = TypeVar("A")
B = TypeVar("B")

AnyPath = str | os.PathLike[str]

_PATH: Final = re.compile(r"""\s*(?:"([^"]+)"|'([^']+)'|([^\s"']\S*))""")


def _read_operands(scanner: Scanner) -> dict[str, Any]:
    operands: dict[str, Any] = {"path": []}
    while True:
        if flag := scanner.keyword("SHARED", "CANBEMISSING", "EACH"):
            operands["can_be_missing" if flag == "canbemissing" else flag] = True
        elif scanner.keyword("TIMEOUT"):
            operands["timeout"] = scanner.require(scanner.convert(_seconds), "a number of seconds")
        elif scanner.keyword("PRIORITY"):
            operands["priority"] = scanner.require(scanner.integer(), "a whole number")
        elif scanner.keyword("PROGRAM"):
            operands["program"] = scanner.require(scanner.word(), "a name")
        elif not operands["path"] or scanner.keyword("AND"):
            match = scanner.require(_PATH.match(scanner.text, scanner.position), "a path")
            operands["path"].append(match[1] or match[2] or match[3])
            scanner.position = match.end()
        else:
            return operands | {"flow": read_flow(scanner)}


def _seconds(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _inner(path: object, flow: Flow[A, B] | str, **options: Any) -> Flow[A, B] | None:
    # What is run for each record keeps nothing from one to the next.
    return None if options.get("each") else as_flow(flow)


def _delay(path: object, flow: Flow[A, B] | str, **options: Any) -> Delay:
    delays = [node.call.delay for node in as_flow(flow).graph.nodes]
    delays = [delay for delay in delays if delay is not Delay.NONE]
    if not delays:
        return Delay.NONE
    if options.get("each"):
        return Delay.MAYBE_ONE
    return delays[0] if len(delays) == 1 else Delay.MAYBE_ANY


def _guarded(call: Call, guard: "Guard", on_error: "OnError") -> Call:
    """In a service the stages within fail one by one, and the lock stays held."""
    given = signature(call.declaration.function).bind(*call.args, **call.kwargs).arguments
    if not given.get("each"):
        given["flow"] = guard(pipe(as_flow(given["flow"])), on_error)
    declaration = replace(call.declaration, guarded=None)
    whole = replace(call, declaration=declaration, args=(), kwargs=given, text=call.name)
    return call_of(guard(flow_of(whole), on_error))


@builtin(
    "LOCK",
    operands=_read_operands,
    delay=_delay,
    inner=_inner,
    guarded=_guarded,
    stepped=False,
    effects=True,
    discards_output=True,
)
def lock(
    path: AnyPath | Sequence[AnyPath],
    flow: Flow[A, B] | str,
    *,
    each: bool = False,
    shared: bool = False,
    timeout: float | None = locks.DEFAULT_TIMEOUT,
    priority: int = 0,
    can_be_missing: bool = False,
    program: str | None = None,
) -> Work[A, B]:
    """Run another stage, or a pipeline, while holding a lock on files.

    The lock is taken before it starts, and released when it has ended. With EACH, it is run afresh
    for each record, and the lock is held only that long. Stages within may lock the same files, as
    `>>` does. A path with blanks goes in quotes. A pipeline goes in parentheses, with || for |.

    Syntax:
        LOCK [SHARED] [EACH] [CANBEMISSING] [TIMEOUT seconds] [PRIORITY n] [PROGRAM name]
             path [AND path]... {stage, (pipeline)}

    Example:
        literal fig| lock canbemissing fruit.txt xlate upper
        => FIG
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    files = partial(
        locks.lock,
        *paths,
        shared=shared,
        timeout=timeout,
        priority=priority,
        can_be_missing=can_be_missing,
        program=program,
    )
    files()  # Bad options are refused now.
    inner = pipe(as_flow(flow))

    def choose(place: Place) -> Work[A, B]:
        if each and not place.inputs[0]:
            raise SpecError("lock: EACH needs records, so the stage cannot be first")
        fed = connector() | inner if place.inputs[0] else inner
        check(pipe(fed), may_be_made=lambda path: True)  # by whoever has the lock now

        async def around_all(io: IO[A, B]) -> None:
            async with holding(io, files()):
                await io.callpipe(with_output(io, fed))

        async def around_each(io: IO[A, B]) -> None:
            taken: list[None] = []
            once = with_output(io, connector() | _one_record(taken) | inner)
            while io.connected():
                await io.peek()
                async with holding(io, files()):
                    await io.callpipe(once)
                if not taken:
                    return
                taken.clear()

        return around_each if each else around_all

    return Placed(choose)


@builtin("lock each", in_specs=False)
async def _one_record(io: IO[Any, Any], taken: list[None]) -> None:
    await io.output(await io.peek())
    io.consume()
    taken.append(None)
