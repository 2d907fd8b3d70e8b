"""Lines of CSV to rows. The layout is what the file shows for certain, or is asked for. No I/O."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, Final

from .bad_rows import BadRow, OnBad, where
from .csv_layout import (
    NO_HEADER,
    SEPARATORS,
    may_be_title,
    parse,
    read_header,
    row_reader,
    separators_of,
    valid_fields,
    without_trailing_blanks,
)
from .formulas import SIGNS, unguarded
from .lines import CrlfLine, FirstLine, LfLine

# Of a row that spans lines.
MAX_ROW: Final = 1 << 24  # characters
MAX_ROW_LINES: Final = 250_000
MAX_TITLE: Final = 100  # lines at the top that may turn out to be no part of the table
_SPELLINGS: Final = {"\t": "TAB", "|": "7c"}  # in a specification
_ALL_COMMAS: Final = str.maketrans(dict.fromkeys(SEPARATORS, ","))
_CONVINCING: Final = 20  # misfits in a row, with as many fields as each other
_LINE_ENDS: Final[dict[type, str]] = {CrlfLine: "\r\n", LfLine: "\n"}
_QUOTED: Final = re.compile('"[^"]*"?')
_MAY_HAVE_GUARD: Final = re.compile(f"'{SIGNS}").search


class CsvParser:
    """Takes lines, and gives rows.

    `header` is None if the first row is taken for the header only until the rest speak against it.
    `may_repeat` says, of a row with the header's own names, whether it can be taken for data. It is
    told whether they are in the same order. `columns` is kept filled with the latest names.
    """

    def __init__(
        self,
        on_bad: OnBad,
        *,
        header: bool | None,
        separator: str | None,
        raw: bool,
        may_repeat: Callable[[bool], bool],
        columns: list[str],
    ) -> None:
        self.unfinished: list[str] = []  # the lines, with their ends, of a row that is still open
        self._on_bad, self._may_repeat, self._columns = on_bad, may_repeat, columns
        self._wants_header, self._doubts_header = header is not False, header is None
        self._given_separator, self._is_raw = separator or "", raw
        self._pending: list[str] = []  # for the reader, which raises IndexError if it wants another
        self._begin_file(None)

    def _begin_file(self, file: str | None) -> None:
        self._file = file
        self._number = self._size = self._rowless = 0
        self._line_end = "\n"
        self._separator = self._given_separator  # or nothing, until the file shows one
        self._top: tuple[str, int] | None = None  # the first row's text and line
        self._reader: Any = None  # once the layout is settled
        self._blanks = SEPARATORS + " "  # A row with anything else in it is not empty.
        self._header, self._ends_in_cr = NO_HEADER, False
        self._misfits: Counter[int] = Counter()  # by width, since the last good row near the top
        self._first_misfit = self._good_rows = 0
        # While the next line, if it is a whole and tidy row, needs no more care than these give.
        self._simple: tuple[int, Callable[[list[str]], Any], frozenset[str]] | None = None

    def add(self, line: str) -> Sequence[Any]:
        if type(line) is not str:
            if type(line) is FirstLine:
                ended = self.finish()
                self._begin_file(line.file)
                return (*ended, *self.add(line.line))
            if not isinstance(line, str):
                raise TypeError(f"a {type(line).__name__} is not text, so it has no CSV to read")
            self._line_end = _LINE_ENDS.get(type(line), self._line_end)
        if self._simple and not self.unfinished:
            if '"' in line:
                self._pending.append(line)
                try:
                    fields = next(self._reader)
                except IndexError:
                    self._number += 1
                    return self._keep(line + self._line_end)
                except csv.Error:
                    return self._add_with_care(line, self._line_end)
            else:
                fields = line.split(self._separator)
            if "'" not in line or not _MAY_HAVE_GUARD(line):
                width, as_dict, suspects = self._simple
                if len(fields) == width and not (
                    fields[0].strip() in suspects and fields[-1].strip() in suspects
                ):
                    self._number += 1
                    return (as_dict(fields),)
                if line and not width:
                    self._number += 1
                    return (fields,)
        if self._top is None and "\r" in _QUOTED.sub("", f'"{line}' if self.unfinished else line):
            self._ends_in_cr = True
        if not self._ends_in_cr:
            return self._add_with_care(line, self._line_end)
        *pieces, last = line.split("\r")
        rows = [row for piece in pieces for row in self._add_with_care(piece, "\r")]
        return (*rows, *self._add_with_care(last, self._line_end))

    def finish(self) -> Sequence[Any]:
        rows: Sequence[Any] = ()
        if self.unfinished:
            text, number = "".join(self.unfinished), self._number - len(self.unfinished) + 1
            self.unfinished.clear()
            text = text.removesuffix(self._line_end)
            rows = self._bad(text, number, "opens a quotation that is not closed")
        if self._reader is None and self._top is not None:
            self._settle(None)
        if max(self._misfits.values(), default=0) > max(self._good_rows, 1):
            raise self._title_error(self._first_misfit)
        return rows

    # From lines to the text of a row

    def _add_with_care(self, line: str, end: str) -> Sequence[Any]:
        self._number += 1
        text, number = line, self._number
        if unfinished := self.unfinished:
            # An open field is parsed once more only when it closes.
            if '"' not in line or self._is_open(f'"{line}'):
                return self._keep(line + end)
            text, number = "".join(unfinished) + line, number - len(unfinished)
            unfinished.clear()
        elif '"' in line and self._is_open(line):
            return self._keep(line + end)
        if self._reader and text.strip(self._blanks):
            rows = self._row(text, number)
        else:
            rows = self._add_row(text, number)
        header = self._header
        is_awkward = header.pads_before or header.pads_after or self._ends_in_cr or self._misfits
        is_simple = self._reader and self._separator and not is_awkward
        self._simple = (len(header.names), header.as_dict, header.suspects) if is_simple else None
        return rows

    def _is_open(self, text: str) -> bool:
        try:
            if self._reader and self._separator:
                return self._parse_row(text) is None
            if not self._separator:  # whichever it is, it opens and closes quotations alike
                text = text.translate(_ALL_COMMAS)
            skips_blanks = self._header.pads_before or (self._wants_header and not self._reader)
            return parse(text, self._separator or ",", skips_blanks) is None
        except csv.Error:
            return False

    def _parse_row(self, text: str) -> list[str] | None:
        """As `parse`, with the reader that is there already if that will do."""
        if '"' in text:
            self._pending.append(text)
            try:
                return next(self._reader)  # type: ignore[no-any-return]
            except IndexError:
                return None
            except csv.Error:  # A field may only be too long for it.
                pass
        return parse(text, self._separator or ",", self._header.pads_before)

    def _keep(self, line: str) -> Sequence[Any]:
        unfinished = self.unfinished
        self._size = self._size + len(line) if unfinished else len(line)
        unfinished.append(line)
        if self._size > MAX_ROW or len(unfinished) > MAX_ROW_LINES:
            raise ValueError(
                f"{where(self._number - len(unfinished) + 1, self._file)} opens a quotation "
                f"that is not closed within {MAX_ROW_LINES:,} lines and {MAX_ROW:,} characters"
            )
        return ()

    # The layout, which the first row shows; with a header, the next may be needed too

    def _add_row(self, text: str, number: int) -> Sequence[Any]:
        if self._top is None and len(text) == 5 and text[:4].lower() == "sep=":
            self._separator = self._given_separator or text[4]
        elif not self._is_blank(text):
            if self._top is None:
                self._top = text, number
                if self._wants_header:
                    return ()
            if self._reader is None:
                self._settle(text)
            return self._row(text, number)
        elif self._top is not None:
            self._rowless += 1
        return ()

    def _is_blank(self, text: str) -> bool:
        """Whether this is an empty line, or what a spreadsheet writes for an empty row."""
        if not text or not self._wants_header:
            return not text
        separators = self._separator or SEPARATORS
        if self._top is not None:  # In a table of one column, anything else is a value.
            separators = "".join(s for s in separators if s in self._top[0] or s == self._separator)
            if not any(s in self._top[0] or s in text for s in separators):
                return False
        return not text.strip(separators + " \t")

    def _settle(self, row: str | None) -> None:
        assert self._top is not None
        text, number = self._top
        if not self._separator and (shown := separators_of(text)):
            rivals = shown.items() if row and len(shown) > 1 else ()
            fitting = [s for s, count in rivals if len(valid_fields(row or "", s)) == count]
            first, *others = fitting or shown
            if others:
                raise self._question(number, first, others[0])
            self._separator = first
        separator = self._separator or ","
        if self._wants_header:
            self._read_header(text, number, separator, row or "")
        self._blanks += separator
        self._reader = row_reader(
            map(list.pop, repeat(self._pending)), separator, self._header.pads_before
        )

    def _read_header(self, text: str, number: int, separator: str, row: str) -> None:
        fields = valid_fields(row, separator, f"{separator} " in text)
        is_full = bool(fields and fields[-1].strip())
        try:
            self._header = read_header(text, separator, len(fields), is_full, self._is_raw)
        except ValueError as error:
            hint = f'If it is a title, put "drop {number}" first'
            raise ValueError(f"the header, {where(number, self._file)}, {error}. {hint}") from None
        names = self._columns[:] = self._header.names
        if self._doubts_header and not text.endswith('"') and may_be_title(names, fields):
            raise self._title_error(self._number, "looks less like a header than")

    def _question(self, number: int, one: str, other: str) -> ValueError:
        return ValueError(
            f"{where(number, self._file)} may have its columns parted by {one!r} or by {other!r}: "
            f'say which, as in "fromcsv separator {_SPELLINGS.get(other, other)}"'
        )

    def _title_error(self, number: int, fault: str = "does not have the columns of") -> ValueError:
        assert self._top is not None
        text, top = self._top
        return ValueError(
            f"{where(top, self._file)}, {text[:60]!r}, {fault} line {number}. "
            f'If it is a title, put "drop {number - 1}" first, or drop as many lines as are above '
            'the header. If it is the header, say "fromcsv header"'
        )

    # Rows

    def _row(self, text: str, number: int) -> Sequence[Any]:
        if not self._separator:
            self._check_single_column(text, number)
        try:
            fields = self._parse_row(text)
        except csv.Error as error:
            return self._bad(text, number, f"is not valid CSV: {error}")
        if fields is None:
            return self._bad(text, number, "opens a quotation that is not closed")
        if self._header.pads_after:
            fields = without_trailing_blanks(fields, text)
        if "'" in text and not self._is_raw and _MAY_HAVE_GUARD(text):
            fields = unguarded(fields)
        header = self._header
        if not (names := header.names):
            return (fields,)
        if len(names) != len(fields) == header.width and not "".join(fields[len(names) :]).strip():
            del fields[len(names) :]
        if len(fields) != len(names):
            return self._misfit(text, number, len(fields))
        if self._misfits:
            self._misfits.clear()
        is_like_header = (
            fields[0].strip() in header.suspects and len(names) > 1 and set(fields) == set(names)
        )
        if is_like_header and not self._may_repeat(fields == names):
            raise ValueError(
                f"{where(number, self._file)} looks like the header of another file. To read "
                'each file by its own header, say "getfiles | fromcsv" with no stage between them'
            )
        return (header.as_dict(fields),)

    def _check_single_column(self, text: str, number: int) -> None:
        """No separator has been seen yet. If one comes, the first row may have been a title."""
        shown = separators_of(text)
        if number > MAX_TITLE or (self._wants_header and not self._doubts_header):
            self._separator = ","
        elif shown and self._wants_header:
            raise self._title_error(number)
        elif shown:
            if "," not in shown:
                raise self._question(number, ",", next(iter(shown)))
            self._separator = ","

    def _misfit(self, text: str, number: int, width: int) -> Sequence[Any]:
        fault = f"has {width} fields, but the header has {len(self._header.names)}"
        if self._doubts_header and self._top and (self._misfits or number <= MAX_TITLE):
            if not self._misfits:
                self._first_misfit = number
                self._good_rows = number - self._top[1] - 1 - self._rowless
            self._misfits[width] += 1
            if self._misfits[width] >= max(_CONVINCING, self._good_rows):
                raise self._title_error(self._first_misfit)
            if self._good_rows < 10 and width > len(self._header.names):
                fault += f'. If line {self._top[1]} is a title, put "drop {number - 1}" first'
        return self._bad(text, number, fault)

    def _bad(self, text: str, number: int, fault: str) -> Sequence[Any]:
        bad = BadRow(text, number, self._file, fault)
        if self._wants_header and self._top is None:
            raise ValueError(str(bad))  # it is the header
        return self._on_bad(bad)
