"""Specification files: comments, several lines, and subroutines.

# Everything in capitals
define shout
    *: | xlate upper | *:
end

console
| shout
| console
"""

import re
from bisect import bisect_right
from dataclasses import replace
from typing import IO, Any, NamedTuple

from ..errors import SpecError
from ..flow import Flow
from ..spec.parser import MAX_LENGTH, Syntax, parse, read_options
from ..spec.registry import Registry
from ..spec.scanner import Scanner
from ..stages.streams.subroutines import subroutine

_LINE = re.compile(r"^[^\S\n]*([^#\s](?:.*\S)?)", re.MULTILINE)


class _ScriptLine(NamedTuple):
    text: str
    offset: int


def read_script(file: IO[str], stages: list[Any]) -> tuple[list[Any], Flow[Any, Any] | None]:
    """The subroutines that `file` defines, and its pipeline if it has one. Raises `SpecError`."""
    text = file.read(MAX_LENGTH + 1)
    if len(text) > MAX_LENGTH:
        raise SpecError(f"a specification may have at most {MAX_LENGTH:,} characters")
    defined: dict[str, Any] = {}
    main: list[_ScriptLine] = []
    lines = (_ScriptLine(match[1], match.start(1)) for match in _LINE.finditer(text))
    for line in lines:
        keyword, *names = line.text.lower().split()
        if keyword != "define":
            main.append(line)
            continue
        if len(names) != 1:
            raise SpecError("write DEFINE and a name, alone on a line", text, line.offset)
        if names[0] in defined:
            raise SpecError(f'"{names[0]}" is already defined', text, line.offset)
        body = []
        while (following := next(lines, None)) and following.text.lower() != "end":
            body.append(following)
        if following is None or not body:
            raise SpecError("a definition needs a pipeline, and then END", text, line.offset)
        flow = _flow(text, body, [*stages, *defined.values()])
        try:
            defined[names[0]] = subroutine(names[0], flow)
        except SpecError as error:
            raise (error if error.text else SpecError(error.reason, text, line.offset)) from None
    return [*defined.values()], _flow(text, main, [*stages, *defined.values()]) if main else None


def _flow(text: str, lines: list[_ScriptLine], stages: list[Any]) -> Flow[Any, Any]:
    """The flow of these lines, whose errors point into the file."""
    registry = Registry(*stages)
    starts: list[int] = []

    def in_file(offset: int) -> int:
        row = bisect_right(starts, offset) - 1
        return lines[row].offset + min(offset - starts[row], len(lines[row].text))

    try:
        read_options(Scanner(_join(lines, (), starts)), syntax := Syntax())
        marks = syntax.separator, syntax.end or syntax.separator
        pipelines = parse(_join(lines, marks, starts), registry.read_stage, registry.is_secret)
    except SpecError as error:
        raise SpecError(error.reason, text, in_file(error.offset)) from error.__cause__
    return Flow(
        tuple(
            tuple(replace(part, text=text, offset=in_file(part.offset)) for part in pipeline)
            for pipeline in pipelines
        ),
        registry,
    )


def _join(lines: list[_ScriptLine], marks: tuple[str, ...], starts: list[int]) -> str:
    """A line break is one blank; but none before a separator, where `literal` would write it."""
    parts: list[str] = []
    length = 0
    starts.clear()
    for line in lines:
        if parts and (parts[-1].endswith(marks) or not line.text.startswith(marks)):
            parts.append(" ")
            length += 1
        starts.append(length)
        parts.append(line.text)
        length += len(line.text)
    return "".join(parts)
