"""Rows to lines of CSV, which `fromcsv` reads back as they were. No I/O."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from .csv_doubts import SAMPLE, heads_numbers, may_be_title, needs_sample, repeats_names
from .csv_layout import PADDING, SEPARATORS, bare
from .encoding import KEEP_STRAY_BYTES
from .formulas import SIGNS, guarded
from .headings import Heading
from .json_text import json_writer

_nested_json: Final = json_writer(str)
# What `fromcsv` would take for a sign of another layout, were it in the first row unquoted.
_MISLEADS: Final = re.compile(f"[{re.escape(SEPARATORS)}]|^[ \ufeff]| $|^sep=", re.I).search
_HAS_SEPARATOR: Final = re.compile(f"[{re.escape(SEPARATORS)}]").search


def as_text(value: object) -> str:
    """A value as a cell of a table."""
    if type(value) in (str, int, float):
        return str(value)
    if value is None:
        return ""
    if isinstance(value, bool | dict | list | tuple):
        return _nested_json(value)
    return value.decode(errors=KEEP_STRAY_BYTES) if isinstance(value, bytes) else str(value)


class CsvWriter:
    """Takes dicts or lists, and gives lines.

    `known_columns` are for a table that gets no rows, and may be filled in at any time before that.
    """

    def __init__(
        self,
        *,
        header: bool,
        separator: str,
        raw: bool,
        columns: Sequence[str] | None,
        known_columns: list[str],
        marks_heading: bool,
    ) -> None:
        self._owes_header, self._separator = header, separator
        self._names = None if columns is None else list(dict.fromkeys(columns))
        self._known_columns, self._marks_heading = known_columns, marks_heading
        self._is_first = True
        self._blanks = separator + " \t"
        self._may_need_guard = re.compile(re.escape(separator) + SIGNS).search
        self._is_raw = raw
        self._header: list[str] = []  # once it is written
        self._suspects: frozenset[str] = frozenset()  # how a row that is like it may begin
        self._sample: list[list[str]] | None = None  # the rows by which it may seem a title

    def add(self, record: Any) -> Sequence[str]:
        if type(record) is dict or isinstance(record, Mapping):
            if (names := self._names) is None:
                names = self._names = list(record)
            record = record.values() if [*record] == names else _in_order(record, names)
        elif isinstance(record, str | bytes):
            raise TypeError("a row must be a dict or a list, not text")
        if self._owes_header and self._names is not None:
            cells = list(map(as_text, record))
            return self._heading(self._names, cells), self._line(cells)
        return (self._line(record),)

    def finish(self) -> Sequence[str]:
        names = self._names or self._known_columns
        return (self._heading(names, []),) if self._owes_header and self._is_first and names else ()

    def _heading(self, names: list[str], first_row: list[str]) -> str:
        self._owes_header = False
        # Unquoted, a last column with no name would be taken for a separator at the line's end.
        header = list(map(as_text, names))
        line = self._line(header, quotes_all=header[-1:] == [""] or may_be_title(header, first_row))
        self._header = header if self._is_raw else list(map(guarded, header))
        self._suspects = frozenset(map(bare, self._header))
        if line[:1] + line[-1:] != '""' and needs_sample(header, first_row):
            self._sample = []
        if self._marks_heading:
            line = heading = Heading(line)
            heading.separator = self._separator
        return line

    def _line(self, values: Iterable[Any], *, quotes_all: bool = False) -> str:
        separator = self._separator
        cells = [value if type(value) is str else as_text(value) for value in values]
        line = separator.join(cells)
        if not self._is_raw and self._may_need_guard(separator + line):
            cells = list(map(guarded, cells))
            line = separator.join(cells)
        if self._is_first:
            self._is_first = False
            quotes_all |= any(_MISLEADS(cell.replace(separator, "")) for cell in cells)
        if self._sample is not None:
            self._sample.append(cells)
            quotes_all = heads_numbers(self._sample) is not None
            if quotes_all or len(self._sample) >= SAMPLE:
                self._sample = None
        is_suspect = cells and cells[0].strip(PADDING).lower() in self._suspects
        # Unquoted, a row with nothing in it would be passed over, and one cell may look like more.
        if quotes_all or not line.strip(self._blanks) or (len(cells) == 1 and _HAS_SEPARATOR(line)):
            return separator.join(map(_quoted, cells))
        if is_suspect and repeats_names(cells, self._header):
            return separator.join([*self._quoted_as_needed(cells[:-1]), _quoted(cells[-1])])
        if line.count(separator) >= len(cells) or '"' in line or "\n" in line or "\r" in line:
            return separator.join(self._quoted_as_needed(cells))
        return line

    def _quoted_as_needed(self, cells: list[str]) -> list[str]:
        separator = self._separator
        return [
            _quoted(c) if separator in c or '"' in c or "\n" in c or "\r" in c else c for c in cells
        ]


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _in_order(row: Mapping[str, Any], names: list[str]) -> Iterable[Any]:
    if new := row.keys() - names:
        first = next(name for name in row if name in new)
        raise ValueError(f"a row has the column {first!r}, which the header lacks")
    return map(row.get, names)
