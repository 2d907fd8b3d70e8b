"""Puts a record into the arguments of a command, so that it can be nothing but data."""

import os
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Final

from ...extend import SpecError

# As GNU parallel has them, and one for a record that may be taken for an option.
_FORMS: Final[dict[str, Callable[[str], str]]] = {
    "{}": str,
    "{raw}": str,
    "{.}": lambda path: os.path.splitext(path)[0],
    "{/}": os.path.basename,
    "{//}": lambda path: os.path.dirname(path) or ".",
    "{/.}": lambda path: os.path.splitext(os.path.basename(path))[0],
}
_BRACES: Final = "{{}}"
_COUNTERS: Final = "{#}", "{%}"
_PLACE: Final = re.compile(f"({'|'.join(map(re.escape, [_BRACES, *_FORMS, *_COUNTERS]))})")
_OPTION: Final = re.compile(r"-(-|[^\W\d])")
_INTERPRETER: Final = re.compile(r"(?:(?:[a-z]|ba|da)?sh|fish|python|perl|ruby|node|php)[\d.]*")
_BEFORE_CODE: Final = re.compile(r"-[A-Za-z]*(?:[ceEr]|c[eilux]+)|--eval")
_BEGINS_WORD: Final = re.compile(r"""\s['"]?\Z""")
_HARMLESS: Final = re.compile(r"[\w@%+=:,./-]+")


class Template:
    """The words of a command, in which `{}` and its kin stand for a record."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        # Text and places by turns.
        self._parts = [_PLACE.split(word) for word in words]
        self._places = {place for parts in self._parts for place in parts[1::2]}
        self._is_code = [*map(self._is_within_code, range(len(words)))]
        self.has_fixed_program = len(self._parts[0]) == 1
        self.takes_record = bool(self._places & _FORMS.keys())
        for counter in self._places.intersection(_COUNTERS):
            raise SpecError(f"{counter} stands for nothing here: only the record can be put in")

    def arguments(self, record: str) -> list[str]:
        """Raises `ValueError` if the program would take the record for an option or for code."""
        return [
            parts[0] if len(parts) == 1 else self._filled(number, record)
            for number, parts in enumerate(self._parts)
        ]

    def _filled(self, number: int, record: str) -> str:
        parts = self._parts[number].copy()
        for at in range(1, len(parts), 2):
            place = parts[at]
            parts[at] = value = "{}" if place == _BRACES else _FORMS[place](record)
            if place in (_BRACES, "{raw}"):
                continue
            is_code = self._is_code[number]
            if is_code and not _HARMLESS.fullmatch(value):
                raise ValueError(
                    f"the record {record[:80]!r} would be run as part of a script. Give it as an "
                    """argument instead, as in: sh -c 'wc -l < "$1"' sh {}"""
                )
            if value.startswith("-"):
                before = "".join(parts[:at])
                if not before or (is_code and _BEGINS_WORD.search(before)):
                    parts[at] = self._as_operand(value, record, self._words[:number], before)
        return "".join(parts)

    def _is_within_code(self, number: int) -> bool:
        options = takewhile(lambda word: word.startswith("-"), reversed(self._words[:number]))
        return (
            any(map(_BEFORE_CODE.fullmatch, options))
            and self._words[number] not in _FORMS  # The whole script is the record, on purpose.
            and any(_INTERPRETER.fullmatch(os.path.basename(w)) for w in self._words[:number])
        )

    def _as_operand(self, value: str, record: str, words: Sequence[str], script: str) -> str:
        """`words` and `script`: what comes before it in the command, and within its own word."""
        if "--" in (script.rstrip("'\"").split()[-1:] if script else words):
            return value
        if os.path.lexists(record):
            return f"./{value}"
        if _OPTION.match(value):
            raise ValueError(
                f'"{self._words[0]}" would take the record {record[:80]!r} for an option. Put -- '
                "before the {}; or write {raw} in its place, to give the record as it is"
            )
        return value
