"""A stage's manual, from its declaration: as text for the terminal, and as docs/stages.md."""

import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from .. import stages
from ..extend import Declaration, Delay

_SECTION = re.compile(r"^(Syntax|Example):\n((?:    .*(?:\n|$))+)", re.MULTILINE)

_INTRODUCTION = """\
# Stages

<!-- Generated from the declarations: pipeflow stages --markdown > docs/stages.md -->

`pipeflow stages` lists these, and `pipeflow help STAGE` shows one.
[Specifications](specifications.md) explains the notation and the operand types. The lines after
`=>` in an example are what leaves its first pipeline: end that with `| console` to see them.

[Record flow](record-flow.md) explains streams, and what it means to peek at, consume or delay a
record. A *null record* is an empty one. To *sever* a stream is to disconnect it, so that the stage
at its other end gets end of file. In `lookup` and `collate`, the *masters* are the records of a
reference table, and the *details* are the records that are matched against them.
"""


@dataclass(frozen=True)
class Manual:
    declaration: Declaration
    summary: str
    detail: str
    syntax: str
    example: str

    @classmethod
    def of(cls, declaration: Declaration) -> "Manual":
        text = inspect.getdoc(declaration.function) or ""
        sections = {
            name: textwrap.dedent(body).rstrip("\n") for name, body in _SECTION.findall(text)
        }
        summary, _, detail = _SECTION.sub("", text).strip().partition("\n\n")
        syntax = sections.get("Syntax") or _syntax_of(declaration)
        return cls(
            declaration,
            " ".join(summary.split()),
            detail.strip(),
            syntax,
            sections.get("Example", ""),
        )

    @property
    def specification(self) -> str:
        """Of the example."""
        lines = self.example.split("\n")
        return " ".join(line.strip() for line in lines if not line.startswith("=>"))

    @property
    def results(self) -> list[str]:
        """Of the example."""
        return [line[3:] for line in self.example.split("\n") if line.startswith("=>")]

    def facts(self) -> str:
        declaration = self.declaration
        delay = declaration.delay
        delays = delay.value if isinstance(delay, Delay) else "may delay records, by its operands"
        inputs, outputs = (
            _streams(declaration.inputs, "input"),
            _streams(declaration.outputs, "output"),
        )
        others = ", ".join(declaration.names[1:])
        also = f"Also {others}. " if others else ""
        return f"{also}It takes {inputs} and {outputs}, and {delays}."

    def in_python(self) -> str | None:
        function = self.declaration.function
        stage = getattr(stages, function.__name__, None)
        if getattr(stage, "declaration", None) is not self.declaration:
            return None
        bare = [p.replace(annotation=p.empty) for p in _parameters(self.declaration)]
        return f"pf.stages.{function.__name__}{inspect.Signature(bare)}"

    def as_text(self) -> str:
        parts = [
            f"{self.declaration.name}: {self.summary}" if self.summary else self.declaration.name,
            textwrap.indent(self.syntax, "    "),
            self.detail,
            textwrap.fill(self.facts(), 100),
            (call := self.in_python()) and f"From Python:\n    {call}",
            self.example and f"Example:\n{textwrap.indent(self.example, '    ')}",
        ]
        return "\n\n".join(filter(None, parts))

    def as_markdown(self) -> str:
        name = self.declaration.name
        parts = [
            f'<a id="{_anchor(self.declaration)}"></a>' if not name.isalnum() else "",
            f"### `{name}`",
            self.summary,
            f"```\n{self.syntax}\n```",
            self.detail,
            self.facts(),
            (call := self.in_python()) and f"From Python: `{call}`",
            self.example and f"```\n{self.example}\n```",
        ]
        return "\n\n".join(filter(None, parts))


def _parameters(declaration: Declaration) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(declaration.function).parameters.values())
    return parameters[not declaration.is_factory :]


def _syntax_of(declaration: Declaration) -> str:
    """For a stage that describes none: its operands are read from its signature, if it has any."""
    words = [declaration.names[0]]
    for parameter in _parameters(declaration) if declaration.operands is None else ():
        word = parameter.name
        if parameter.kind is parameter.KEYWORD_ONLY:
            word += "=value"
        elif parameter.kind is parameter.VAR_POSITIONAL:
            word += "..."
        words.append(word if parameter.default is parameter.empty else f"[{word}]")
    return " ".join(words)


def _streams(count: int | None, side: str) -> str:
    if count is None:
        return f"any number of {side}s"
    return f"up to {count} {side}s" if count > 1 else f"{'one' if count else 'no'} {side}"


def _anchor(declaration: Declaration) -> str:
    return declaration.name if declaration.name.isalnum() else declaration.function.__name__


def families(declarations: Iterable[Declaration]) -> Iterator[tuple[str, list[Manual]]]:
    """The stages of each module, under the first sentence of its docstring."""
    for module, members in groupby(declarations, lambda d: d.function.__module__):
        title = (inspect.getdoc(sys.modules.get(module)) or module).partition("\n")[0]
        yield title.removesuffix("."), list(map(Manual.of, members))


def reference_page(declarations: Iterable[Declaration]) -> str:
    groups = list(families(declarations))
    index = ["| Stage | What it does |", "| --- | --- |"]
    for manual in sorted(
        (m for _, group in groups for m in group), key=lambda m: m.declaration.name
    ):
        link = f"[`{manual.declaration.name}`](#{_anchor(manual.declaration)})"
        index.append(f"| {link} | {manual.summary.replace('|', '&#124;')} |")
    parts = [_INTRODUCTION.rstrip(), "\n".join(index)]
    for title, group in groups:
        parts += [f"## {title}", *(manual.as_markdown() for manual in group)]
    return "\n\n".join(parts)
