"""Lines of CSV to rows. The layout is what the file shows for certain, or is asked for. No I/O."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, Final

from ...extend import inline
from .bad_rows import BadRow, OnBad, where
from .formulas import SIGNS, unguarded
from .lines import CrlfLine, FirstLine, LfLine

# Of a row that spans lines.
MAX_ROW: Final = 1 << 24  # characters
MAX_ROW_LINES: Final = 250_000
MAX_TITLE: Final = 100  # lines at the top that may turn out to be no part of the table
SEPARATORS: Final = ",;\t|"  # that a file may show
_SPELLINGS: Final = {"\t": "TAB", "|": "7c"}  # in a specification
_ALL_COMMAS: Final = str.maketrans(dict.fromkeys(SEPARATORS, ","))
_NARROW: Final = 16  # columns, up to which a dict is quicker written out than made by `zip`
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
        self._names: list[str] = []
        self._width = 0  # of a row, with any blank cells after the last named one
        self._suspects: set[str] = set()  # what an empty row or a second header has at each end
        self._pads_before = self._pads_after = self._ends_in_cr = False
        self._misfits: Counter[int] = Counter()  # by width, since the last good row near the top
        self._first_misfit = self._good_rows = 0
        self._is_simple = False  # the next line, if it is a whole and tidy row, needs no more care

    def add(self, line: str) -> Sequence[Any]:
        if type(line) is not str:
            if type(line) is FirstLine:
                ended = self.finish()
                self._begin_file(line.file)
                return (*ended, *self.add(line.line))
            if not isinstance(line, str):
                raise TypeError(f"a {type(line).__name__} is not text, so it has no CSV to read")
            self._line_end = _LINE_ENDS.get(type(line), self._line_end)
        if self._is_simple and not self.unfinished:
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
                names, suspects = self._names, self._suspects
                if len(fields) == len(names) and not (
                    fields[0].strip() in suspects and fields[-1].strip() in suspects
                ):
                    self._number += 1
                    return (self._as_dict(fields),)
                if line and not names:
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
        is_awkward = self._pads_before or self._pads_after or self._ends_in_cr or self._misfits
        self._is_simple = bool(self._reader and self._separator and not is_awkward)
        return rows

    def _is_open(self, text: str) -> bool:
        try:
            if self._reader and self._separator:
                return self._parse_row(text) is None
            if not self._separator:  # whichever it is, it opens and closes quotations alike
                text = text.translate(_ALL_COMMAS)
            skips_blanks = self._pads_before or (self._wants_header and not self._reader)
            return _parse(text, self._separator or ",", skips_blanks) is None
        except csv.Error:
            return False

    def _parse_row(self, text: str) -> list[str] | None:
        """As `_parse`, with the reader that is there already if that will do."""
        if '"' in text:
            self._pending.append(text)
            try:
                return next(self._reader)  # type: ignore[no-any-return]
            except IndexError:
                return None
            except csv.Error:  # A field may only be too long for it.
                pass
        return _parse(text, self._separator or ",", self._pads_before)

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
        if not self._separator and (shown := _separators(text)):
            fitting = [s for s, count in shown.items() if row and len(_fields(row, s)) == count]
            first, *others = fitting or shown
            if others:
                raise self._question(number, first, others[0])
            self._separator = first
        separator = self._separator or ","
        if self._wants_header:
            self._read_header(text, number, separator, row or "")
        self._blanks += separator
        self._reader = _reader(map(list.pop, repeat(self._pending)), separator, self._pads_before)

    def _read_header(self, text: str, number: int, separator: str, row: str) -> None:
        try:
            cells = _parse(text, separator, True) or []
        except csv.Error as error:
            raise ValueError(f"{where(number, self._file)} is not valid CSV: {error}") from None
        names = _without_trailing_blanks(cells, text)
        self._pads_after = names != cells
        self._pads_before = cells != _fields(text, separator, False)
        while len(names) > 1 and not names[-1] and not text.endswith('""'):
            names.pop()
        fields = _fields(row, separator, self._pads_before)
        self._width = len(fields) if len(fields) > len(names) else len(cells)
        if len(fields) == len(cells) == len(names) + 1 > 2 and fields[-1].strip():
            names.append("")  # a last column without a name
        if len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            hint = "" if twice else f'. If it is a title, put "drop {number}" first'
            raise ValueError(
                f"the header, {where(number, self._file)}, has two columns named {twice!r}; "
                f"NOHEADER gives lists{hint}"
            )
        self._names = self._columns[:] = names if self._is_raw else unguarded(names)
        self._as_dict = _dict_maker(self._names)
        self._suspects = {"", *map(str.strip, self._names)}

    def _question(self, number: int, one: str, other: str) -> ValueError:
        return ValueError(
            f"{where(number, self._file)} may have its columns parted by {one!r} or by {other!r}: "
            f'say which, as in "fromcsv separator {_SPELLINGS.get(other, other)}"'
        )

    def _title_error(self, number: int) -> ValueError:
        assert self._top is not None
        text, top = self._top
        return ValueError(
            f"{where(top, self._file)}, {text[:60]!r}, does not have the columns of line {number}. "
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
        if self._pads_after:
            fields = _without_trailing_blanks(fields, text)
        if "'" in text and not self._is_raw and _MAY_HAVE_GUARD(text):
            fields = unguarded(fields)
        if not (names := self._names):
            return (fields,)
        if len(names) != len(fields) == self._width and not "".join(fields[len(names) :]).strip():
            del fields[len(names) :]
        if len(fields) != len(names):
            return self._misfit(text, number, len(fields))
        if self._misfits:
            self._misfits.clear()
        is_like_header = (
            fields[0].strip() in self._suspects and len(names) > 1 and set(fields) == set(names)
        )
        if is_like_header and not self._may_repeat(fields == names):
            raise ValueError(
                f"{where(number, self._file)} looks like the header of another file. To read "
                'each file by its own header, say "getfiles | fromcsv" with no stage between them'
            )
        return (self._as_dict(fields),)

    def _check_single_column(self, text: str, number: int) -> None:
        """No separator has been seen yet. If one comes, the first row may have been a title."""
        shown = _separators(text)
        if number > MAX_TITLE or (self._wants_header and not self._doubts_header):
            self._separator = ","
        elif shown and self._wants_header:
            raise self._title_error(number)
        elif shown:
            if "," not in shown:
                raise self._question(number, ",", next(iter(shown)))
            self._separator = ","

    def _misfit(self, text: str, number: int, width: int) -> Sequence[Any]:
        fault = f"has {width} fields, but the header has {len(self._names)}"
        if self._doubts_header and self._top and (self._misfits or number <= MAX_TITLE):
            if not self._misfits:
                self._first_misfit = number
                self._good_rows = number - self._top[1] - 1 - self._rowless
            self._misfits[width] += 1
            if self._misfits[width] >= max(_CONVINCING, self._good_rows):
                raise self._title_error(self._first_misfit)
            if self._good_rows < 10 and width > len(self._names):
                fault += f'. If line {self._top[1]} is a title, put "drop {number - 1}" first'
        return self._bad(text, number, fault)

    def _bad(self, text: str, number: int, fault: str) -> Sequence[Any]:
        bad = BadRow(text, number, self._file, fault)
        if self._wants_header and self._top is None:
            raise ValueError(str(bad))  # it is the header
        return self._on_bad(bad)


def _dict_maker(names: list[str]) -> Callable[[list[str]], dict[str, str]]:
    if len(names) > _NARROW:
        return lambda fields: dict(zip(names, fields, strict=True))
    keys = {f"k{number}": name for number, name in enumerate(names)}
    items = ", ".join(f"{{{key}}}: {{record}}[{number}]" for number, key in enumerate(keys))
    return inline("{{" + items + "}}", **keys)


def _reader(lines: Iterable[Any], separator: str, skips_blanks: bool) -> Any:
    skips_blanks = skips_blanks and separator != " "
    return csv.reader(lines, delimiter=separator, skipinitialspace=skips_blanks, strict=True)


def _parse(text: str, separator: str, skips_blanks: bool) -> list[str] | None:
    """The fields of a row, or None if a quoted field is still open. Raises `csv.Error`."""
    if '"' not in text:  # The library would refuse a CR, which within a line is data.
        fields = text.split(separator)
        return [field.lstrip(" ") for field in fields] if skips_blanks else fields
    reader = _reader((text, ""), separator, skips_blanks)
    # The library's limit is the whole process's, so it is raised only while a long row needs it.
    usual = csv.field_size_limit()
    if len(text) > usual:
        csv.field_size_limit(len(text))
    try:
        return next(reader) or [""]
    except csv.Error:
        if reader.line_num > 1:  # it asked for the second line
            return None
        raise
    finally:
        if len(text) > usual:
            csv.field_size_limit(usual)


def _fields(text: str, separator: str, skips_blanks: bool = True) -> list[str]:
    """The fields of a row, or none if it is not valid with this separator."""
    try:
        return _parse(text, separator, skips_blanks) or []
    except csv.Error:
        return []


def _separators(text: str) -> dict[str, int]:
    """Each that would part this row, with the number of fields that it would give."""
    return {s: count for s in SEPARATORS if s in text and (count := len(_fields(text, s))) > 1}


def _without_trailing_blanks(fields: list[str], text: str) -> list[str]:
    """Blanks before a closing quotation mark stay."""
    return [f if f.replace('"', '""') + '"' in text else f.rstrip(" ") for f in fields]
