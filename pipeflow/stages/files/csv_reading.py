"""Lines of CSV to rows. The layout is what the file shows for certain, or is asked for. No I/O."""

import csv
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any, Final

from . import csv_doubts as doubts
from . import csv_layout as layout
from .bad_rows import BadRow, OnBad, where
from .csv_layout import NO_HEADER, PADDING, SEPARATORS
from .formulas import SIGNS, unguarded
from .lines import CrlfLine, FirstLine, LfLine, Withheld

# Of a row that spans lines.
MAX_ROW: Final = 1 << 24  # characters
MAX_ROW_LINES: Final = 250_000
_SPELLINGS: Final = {"\t": "TAB", "|": "7c"}  # in a specification
_CONVINCING: Final = 20  # misfits in a row, with as many fields as each other
_LINE_ENDS: Final[dict[type, str]] = {CrlfLine: "\r\n", LfLine: "\n"}
_QUOTED: Final = re.compile('"[^"]*"?')
_MAY_HAVE_GUARD: Final = re.compile(f"'{SIGNS}").search
_IS_ONE_CELL: Final = re.compile(f'[^{SEPARATORS}"\' ][^{SEPARATORS}"]*(?<! )').fullmatch


class CsvParser:
    """Takes lines, and gives rows.

    `header` is None if the first row is taken for the header only until the rest speak against it.
    `columns` is kept filled with the latest names.
    """

    def __init__(
        self, on_bad: OnBad, header: bool | None, separator: str, raw: bool, columns: list[str]
    ) -> None:
        self.unfinished: list[str] = []  # the lines, with their ends, of a row that is still open
        self._on_bad, self._columns = on_bad, columns
        self._wants_header, self._doubts_header = header is not False, header is None
        self._given_separator, self._is_raw = separator, raw
        self._pending: list[str] = []  # for the reader, which raises IndexError if it wants another
        self._reader = cache(partial(layout.row_reader, map(list.pop, repeat(self._pending))))
        self._begin_file(None)

    def _begin_file(self, file: str | None) -> None:
        self._file, self._line_end, self._ends_in_cr = file, "\n", False
        self._number = self._size = self._top_number = self._rowless = 0
        self._top = ""  # the first row's text
        self._header, self._is_settled = NO_HEADER, False
        self._use(self._given_separator, self._wants_header)
        self._sample: dict[int, list[str]] = {}  # rows by line, while one may be the true header
        self._misfits: dict[int, int] = {}  # by width, since the last good row
        self._first_misfit = 0
        # While the next row, if it is tidy, needs no more care than these give.
        self._simple: tuple[Any, int, Callable[[list[str]], Any], frozenset[str]] | None = None

    def _use(self, separator: str, skips_blanks: bool) -> None:
        self._separator = separator  # or nothing, until the file shows one
        self._is_open = layout.open_test(separator or SEPARATORS, skips_blanks)

    def add(self, text: str, end: str = "") -> Sequence[Any]:
        if type(text) is not str:
            if type(text) is FirstLine:
                ended = self.finish()
                self._begin_file(text.file)
                return (*ended, *self.add(text.line))
            if type(text) is Withheld:  # The rest of the row is left with its last line.
                self.unfinished.clear()
                return ()
            if not isinstance(text, str):
                raise TypeError(f"a {type(text).__name__} is not text, so it has no CSV to read")
            self._line_end = _LINE_ENDS.get(type(text), self._line_end)
        if "\r" in text and self._has_cr_ends(text):
            *pieces, last = text.split("\r")
            return (*[row for piece in pieces for row in self.add(piece, "\r")], *self.add(last))
        number = self._number = self._number + 1
        if unfinished := self.unfinished:
            if '"' not in text or self._is_open(f'"{text}'):
                return self._keep(text, end)
            text, number = "".join(unfinished) + text, number - len(unfinished)
            unfinished.clear()
        if self._simple:
            reader, width, as_row, suspects = self._simple
            if '"' in text:
                self._pending.append(text)
                try:
                    fields = next(reader)
                except IndexError:
                    return self._keep(text, end)
                except csv.Error:  # A field may only be too long for it.
                    fields = []
            else:
                fields = text.split(self._separator)
            if (
                len(fields) == width
                and (fields[0] or fields[-1]).strip(PADDING).lower() not in suspects
                and not ("'" in text and _MAY_HAVE_GUARD(text))
            ):
                return (as_row(fields),)
        elif self._is_settled and not (self._separator or self._sample):
            is_tidy = _IS_ONE_CELL(text) and layout.bare(text) not in self._header.suspects
            if is_tidy:
                return (self._header.as_row([text]),)
        if '"' in text and self._is_open(text):
            return self._keep(text, end)
        return self._add_with_care(text, number)

    def finish(self) -> Sequence[Any]:
        rows: Sequence[Any] = ()
        if self.unfinished:
            text, number = "".join(self.unfinished), self._number - len(self.unfinished) + 1
            self.unfinished.clear()
            text = text.removesuffix(self._line_end)
            rows = self._bad(text, number, "opens a quotation that is not closed")
        if self._top and not self._is_settled:
            self._settle("", 0)
        if self._sample:
            self._judge_sample()
        if self._misfits and max(self._misfits.values()) > max(self._good_rows, 1):
            raise self._title_error(self._first_misfit)
        return rows

    def _has_cr_ends(self, line: str) -> bool:
        if not self._top and "\r" in _QUOTED.sub("", f'"{line}' if self.unfinished else line):
            self._ends_in_cr = True
        return self._ends_in_cr

    def _keep(self, line: str, end: str) -> Sequence[Any]:
        unfinished = self.unfinished
        self._size = self._size + len(line) if unfinished else len(line)
        unfinished.append(line + (end or self._line_end))
        if self._size > MAX_ROW or len(unfinished) > MAX_ROW_LINES:
            raise ValueError(
                f"{where(self._number - len(unfinished) + 1, self._file)} opens a quotation "
                f"that is not closed within {MAX_ROW_LINES:,} lines and {MAX_ROW:,} characters"
            )
        return ()

    # The layout, which the first row shows; with a header, the next may be needed too

    def _add_with_care(self, text: str, number: int) -> Sequence[Any]:
        if not self._top and len(text) == 5 and text[:4].lower() == "sep=":
            self._use(self._given_separator or text[4], self._wants_header)
            return ()
        if self._is_blank(text):
            self._rowless += bool(self._top)
            return ()
        if not self._top:
            self._top, self._top_number = text, number
            if self._wants_header:
                return ()
        if not self._is_settled:
            self._settle(text, number)
        return self._row(text, number)

    def _is_blank(self, text: str) -> bool:
        """Whether this is an empty line, or what a spreadsheet writes for an empty row."""
        if not text or not self._wants_header or text.strip(f"{SEPARATORS} {self._separator}"):
            return not text
        separators = self._separator or SEPARATORS
        if self._top:  # In a table of one column, anything else is a value.
            separators = "".join(s for s in separators if s in self._top or s == self._separator)
            if not any(s in self._top or s in text for s in separators):
                return False
        return not text.strip(separators + " \t")

    def _settle(self, row: str, number: int) -> None:
        top, separator, self._is_settled = self._top, self._separator, True
        if not separator and (shown := layout.separators_of(top)):
            rivals = shown.items() if row and len(shown) > 1 else ()
            fitting = [s for s, count in rivals if len(layout.valid_fields(row, s)) == count]
            separator, *others = fitting or shown
            if others:
                raise self._question(self._top_number, separator, others[0])
        if self._wants_header:
            self._read_header(separator or ",", row, number)
        self._use(separator, self._header.pads_before)

    def _read_header(self, separator: str, row: str, number: int) -> None:
        top, blank_after = self._top, f"{separator} "
        fields = layout.valid_fields(row, separator, blank_after in top)
        is_full = bool(fields and fields[-1].strip())
        try:
            header = layout.read_header(top, separator, len(fields), is_full, self._is_raw)
        except ValueError as error:
            raise ValueError(
                f"the header, {where(self._top_number, self._file)}, {error}. "
                f'If it is a title, put "drop {self._top_number}" first'
            ) from None
        self._header, self._columns[:] = header, header.names
        if self._doubts_header and not _is_quoted(top) and len(fields) >= len(header.names):
            fields = fields[: len(header.names)] if not is_full else fields
            is_prose = header.pads_before and blank_after not in row and doubts.are_names(fields)
            if is_prose or doubts.may_be_title(header.names, fields):
                raise self._title_error(number, "looks less like a header than")
            if len(fields) == len(header.names) and doubts.needs_sample(header.names, fields):
                self._sample[number] = fields

    def _judge_sample(self) -> None:
        sample, self._sample = self._sample, {}
        if (place := doubts.heads_numbers([*sample.values()])) is not None:
            raise self._title_error([*sample][place], "looks less like a header than")

    def _question(self, number: int, one: str, other: str) -> ValueError:
        return ValueError(
            f"{where(number, self._file)} may have its columns parted by {one!r} or by {other!r}: "
            f'say which, as in "fromcsv separator {_SPELLINGS.get(other, other)}"'
        )

    def _title_error(self, number: int, fault: str = "does not have the columns of") -> ValueError:
        return ValueError(
            f"{where(self._top_number, self._file)}, {self._top[:60]!r}, {fault} line {number}. "
            f'If it is a title, put "drop {number - 1}" first, or drop as many lines as are above '
            'the header. If it is the header, say "fromcsv header"'
        )

    # Rows

    def _row(self, text: str, number: int) -> Sequence[Any]:
        if not self._separator:
            self._check_single_column(text, number)
        header, names = self._header, self._header.names
        try:
            fields = layout.parse(text, self._separator or ",", header.pads_before)
        except ValueError as error:
            return self._bad(text, number, str(error))
        if header.pads_after:
            fields = layout.without_trailing_blanks(fields, text)
        if "'" in text and not self._is_raw:
            fields = unguarded(fields)
        if names:
            if len(fields) == header.width and not "".join(fields[len(names) :]).strip():
                del fields[len(names) :]
            if len(fields) != len(names):
                return self._misfit(text, number, len(fields))
            self._misfits.clear()
            if layout.bare(fields[0]) in header.suspects and self._is_header(text, fields):
                return self._second_header(text, number, fields)
        if self._sample:
            self._sample[number] = fields
            if _is_quoted(text):  # as `tocsv` says that the first row is the header
                self._sample.clear()
            elif len(self._sample) >= doubts.SAMPLE:
                self._judge_sample()
        is_awkward = header.pads_before or header.pads_after or self._sample
        if self._separator and not (self._simple or is_awkward):
            reader = self._reader(self._separator)
            self._simple = reader, len(fields), header.as_row, header.suspects
        return (header.as_row(fields),)

    def _is_header(self, text: str, fields: list[str]) -> bool:
        is_wholly_quoted = len(fields) > 1 and text.count('"') == 2 * len(fields)
        is_marked_as_data = text[-1] == '"' and not (
            is_wholly_quoted or text.lstrip("\ufeff") == self._top
        )
        return not is_marked_as_data and doubts.repeats_names(fields, self._header.names)

    def _second_header(self, text: str, number: int, fields: list[str]) -> Sequence[Any]:
        fault = (
            "looks like the header of another file. To read each file by its own header, say "
            '"getfiles | fromcsv" with no stage between them. If it is data, quote its last field'
        )
        if [*map(layout.bare, fields)] != [*map(layout.bare, self._header.names)]:
            raise ValueError(f"{where(number, self._file)} {fault}")  # No row below is right.
        return self._bad(text, number, fault)

    def _check_single_column(self, text: str, number: int) -> None:
        """No separator has been seen yet. If one comes, the first row may have been a title."""
        if self._doubts_header or not self._wants_header:
            if not (shown := layout.separators_of(text)):
                return
            if self._wants_header:
                raise self._title_error(number)
            if others := [each for each in shown if each != ","]:
                raise self._question(number, ",", others[0])
        self._use(",", self._header.pads_before)

    def _misfit(self, text: str, number: int, width: int) -> Sequence[Any]:
        fault = f"has {width} fields, but the header has {len(self._header.names)}"
        if self._doubts_header:
            if not self._misfits:
                self._first_misfit, self._simple = number, None
                self._good_rows = number - self._top_number - 1 - self._rowless
            count = self._misfits[width] = self._misfits.get(width, 0) + 1
            if count >= max(_CONVINCING, self._good_rows):
                raise self._title_error(self._first_misfit)
            if self._good_rows < 10 and width > len(self._header.names):
                fault += f'. If all that is above it is a title, put "drop {number - 1}" first'
        return self._bad(text, number, fault)

    def _bad(self, text: str, number: int, fault: str) -> Sequence[Any]:
        bad = BadRow(text, number, self._file, fault)
        if self._wants_header and not self._top:
            raise ValueError(str(bad))  # it is the header
        return self._on_bad(bad)


def _is_quoted(text: str) -> bool:
    return text[0] == '"' == text[-1]
