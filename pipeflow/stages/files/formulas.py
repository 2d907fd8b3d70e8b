"""Keeps a cell's text from being run by a spreadsheet, with an apostrophe before it. No I/O."""

import re
from typing import Final

SIGNS: Final = r"[=+\-@\t\r']"  # as a regular expression; a cell that needs a guard begins with one
# Text that has apostrophes already gets one more, so that it too can be given back.
_NEEDS_GUARD: Final = re.compile(r"'*(?![+-][\d.,]*(?:[eE][+-]?\d+)?%?\Z)[=+\-@\t\r]").match


def guarded(cell: str) -> str:
    return f"'{cell}" if _NEEDS_GUARD(cell) else cell


def unguarded(cells: list[str]) -> list[str]:
    return [cell[1:] if cell[:1] == "'" and _NEEDS_GUARD(cell) else cell for cell in cells]
