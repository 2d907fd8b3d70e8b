"""The header of a table, and how rows join a table that a file has already. No I/O."""

import csv
import io
import re


class Heading(str):
    """The header of a table, for a stage that declares that it takes one."""

    separator: str

    def fit(self, rows: str, file_start: str, path: str) -> str:
        """The lines `rows`, to go on the table with which a file starts. Raises `ValueError`."""
        if file_start.startswith((f"{self}\n", f"{self}\r\n")):
            return rows
        ours, theirs = self._names(self), self._names(file_start.lstrip("\r\n"))
        if lacking := [name for name in ours if name not in theirs]:
            raise ValueError(
                f'the table in "{path}" has no column {lacking[0]!r}: its first row, parted by '
                f"{self.separator!r}, is {theirs[:20]}. Write to another file, or choose the "
                'columns with "field"; "tocsv noheader" adds rows unchecked'
            )
        separator = re.escape(self.separator)
        cell = re.compile(f'("(?>[^"]|"")*+"|[^{separator}\n]*)([{separator}\n])')
        lines, cells = [], []
        for text, end in cell.findall(rows):
            cells.append(text)
            if end == "\n":
                row, cells = dict(zip(ours, cells, strict=True)), []
                lines.append(self.separator.join([row.get(name, "") for name in theirs]) + "\n")
        return "".join(lines)

    def _names(self, text: str) -> list[str]:
        return next(csv.reader(io.StringIO(text, newline=""), delimiter=self.separator), [])
