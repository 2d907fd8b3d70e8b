"""The cycle of waits at the heart of a stall, real or foreseen, and how to say it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ...core.states import State
from ...graph.graph import Node
from .._words import title

Who = TypeVar("Who", bound=Hashable)

_LONGEST_SHOWN = 20
_MOST_TRIED = 50


class Wait(NamedTuple):
    """One stage's wait for the next in a cycle."""

    node: Node
    state: State
    stream: int = 0
    record: str = ""


def find_cycle(waits: Mapping[Who, Mapping[Who, Wait]]) -> list[tuple[Who, Wait]]:
    """A cycle in who waits for whom, or nothing.

    If it can, it starts at a stage that is stuck writing to one stream while it is needed on
    another: there lies the cure. Those that come first in `waits` are preferred.
    """
    wanted: dict[Who, set[Who]] = {}
    for reader, others in waits.items():
        for other, wait in others.items():
            if wait.state is State.INPUT:
                wanted.setdefault(other, set()).add(reader)
    splitters = [
        who
        for who, others in waits.items()
        if who in wanted and any(wait.state is State.OUTPUT for wait in others.values())
    ]
    for splitter in splitters[:_MOST_TRIED]:
        if path := _path(waits, splitter, wanted[splitter]):
            return _closed(waits, path)
    for start in list(waits)[:_MOST_TRIED]:
        if path := _path(waits, start, {who for who in waits if start in waits[who]}):
            return _closed(waits, path)
    return []


def _path(waits: Mapping[Who, Mapping[Who, Wait]], start: Who, goals: set[Who]) -> list[Who]:
    before: dict[Who, Who] = {start: start}
    reached = [start]
    for who in reached:
        if who in goals:
            path = [who]
            while path[-1] != start:
                path.append(before[path[-1]])
            return path[::-1]
        for other in waits.get(who, ()):
            if other not in before:
                before[other] = who
                reached.append(other)
    return []


def _closed(waits: Mapping[Who, Mapping[Who, Wait]], path: list[Who]) -> list[tuple[Who, Wait]]:
    return [(who, waits[who][other]) for who, other in zip(path, path[1:] + path[:1], strict=True)]


def describe(cycle: Sequence[Wait]) -> list[str]:
    lines = []
    for wait, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        other = f'"{title(following.node)}"' + (" itself" if len(cycle) == 1 else "")
        if wait.state is State.OUTPUT:
            record = f" {wait.record}" if wait.record else ""
            why = f"waits to write{record} to output {wait.stream}, which leads to {other}"
        elif wait.state is State.INPUT:
            why = f"waits to read input {wait.stream}, which comes from {other}"
        elif wait.state is State.RECEIPTS:
            why = f"waits for the end of records that {other} has not finished"
        else:
            why = f"is {wait.state}, and so for {other}"
        lines.append(f'"{title(wait.node)}" {why}')
    if len(lines) > _LONGEST_SHOWN:
        half = _LONGEST_SHOWN // 2
        lines[half:-half] = [f"and so on, through {len(lines) - 2 * half} more stages"]
    return lines
