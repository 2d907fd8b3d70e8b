"""Drawing a flow, in each of the formats."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal

from ...flow import Flow, as_flow
from .diagram import Box, Diagram, Group, diagram_of
from .svg import as_svg
from .text import as_text

Format = Literal["text", "mermaid", "dot", "svg"]


def draw(flow: Flow[Any, Any] | str, format: Format = "text") -> str:
    """The stages of a flow and their connections. Nothing runs. Raises `SpecError`."""
    if format not in FORMATS:
        raise ValueError(f"the format is one of {', '.join(FORMATS)}, not {format!r}")
    return FORMATS[format](diagram_of(as_flow(flow).graph))


def _as_mermaid(diagram: Diagram) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r"[^\w ,.()/=+?!'-]", lambda match: f"#{ord(match[0])};", text) + '"'

    names = _names(diagram)
    lines = list(
        _nested(
            diagram,
            box=lambda box: f"{names[box]}[{quoted(box.title)}]",
            opening=lambda group, number: f"subgraph g{number} [{quoted(group.title)}]",
            closing="end",
        )
    )
    for arrow in diagram.arrows:
        line = ("-.->" if arrow.runs else "-->") + (f"|{arrow.caption}|" if arrow.caption else "")
        lines.append(f"{names[arrow.source.box]} {line} {names[arrow.target.box]}")
    return "\n".join(["flowchart TD", *(f"  {line}" for line in lines)])


def _as_dot(diagram: Diagram) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'

    names = _names(diagram)
    lines = ['rankdir="LR"', 'node [shape="box", style="rounded", fontname="monospace"]']
    lines += _nested(
        diagram,
        box=lambda box: f"{names[box]} [label={quoted(box.title)}]",
        opening=lambda group, number: f"subgraph cluster{number} {{ label={quoted(group.title)}",
        closing="}",
    )
    for arrow in diagram.arrows:
        style = ', style="dashed"' if arrow.runs else ""
        details = f' [label="{arrow.caption}"{style}]' if arrow.caption else ""
        lines.append(f"{names[arrow.source.box]} -> {names[arrow.target.box]}{details}")
    return "\n".join(["digraph flow {", *(f"  {line}" for line in lines), "}"])


def _names(diagram: Diagram) -> dict[Box, str]:
    return {box: f"s{number}" for number, box in enumerate(diagram.boxes, 1)}


def _nested(
    diagram: Diagram, box: Callable[[Box], str], opening: Callable[[Group, int], str], closing: str
) -> Iterator[str]:
    members: dict[Group | None, dict[Box | Group, None]] = defaultdict(dict)
    for each in diagram.boxes:
        members[group := each.group][each] = None
        while group is not None:
            members[group.parent][group] = None
            group = group.parent
    numbers = {group: number for number, group in enumerate(filter(None, members), 1)}

    def lines(group: Group | None) -> Iterator[str]:
        for member in members[group]:
            if isinstance(member, Box):
                yield box(member)
            else:
                yield opening(member, numbers[member])
                yield from (f"  {line}" for line in lines(member))
                yield closing

    return lines(None)


FORMATS: dict[str, Callable[[Diagram], str]] = {
    "text": as_text,
    "mermaid": _as_mermaid,
    "dot": _as_dot,
    "svg": as_svg,
}
