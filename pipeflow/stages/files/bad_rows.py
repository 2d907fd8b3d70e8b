"""A row of a file that cannot be read."""

from collections.abc import Callable, Sequence
from typing import Any

from ...extend import Error


class BadRow(Error, ValueError):
    """A row that cannot be read, although the rows after it may be. `line` counts from 1."""

    def __init__(self, text: str, line: int, file: str | None, fault: str) -> None:
        super().__init__(text, line, file, fault)
        self.text, self.line, self.file = text, line, file

    def __str__(self) -> str:
        return f"{where(self.line, self.file)} {self.args[3]}"

    def numbered(self) -> str:
        numbered = f"{self.line}: {self.text}"
        return f"{self.file}:{numbered}" if self.file else numbered


# What to write in place of a bad row. It may raise instead.
OnBad = Callable[[BadRow], Sequence[Any]]


def where(line: int, file: str | None) -> str:
    return f'line {line} of "{file}"' if file else f"line {line}"
