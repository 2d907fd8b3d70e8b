"""Lines of JSON and of CSV to values, and what is wrong with those that are neither. No I/O."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Final

from .lines import CrlfLine, FirstLine

MAX_ROW: Final = 1 << 24  # characters, in a row that spans lines
_NEAR_THE_TOP: Final = 10  # lines
SEPARATORS: Final = ",;\t|"  # that a header may show


class BadRow(ValueError):
    """A row that cannot be read, although the rows after it may be. `line` counts from 1."""

    def __init__(self, text: str, line: int, file: str | None, fault: str) -> None:
        super().__init__(text, line, file, fault)
        self.text, self.line, self.file = text, line, file

    def __str__(self) -> str:
        return f"{_where(self.line, self.file)} {self.args[3]}"

    def numbered(self) -> str:
        return f"{self.file}:" * bool(self.file) + f"{self.line}: {self.text}"


class Header(tuple[str, ...]):
    """The columns of a table, which may have had no rows. Only a stage that takes it gets one."""


# What to write in place of a bad row. It may raise instead.
OnBad = Callable[[BadRow], Sequence[Any]]


def _where(line: int, file: str | None) -> str:
    return f"line {line}" + f' of "{file}"' * bool(file)


def json_parser(
    on_bad: OnBad, place: Callable[[], tuple[int, str | None]] | None = None
) -> Callable[[Any], Sequence[Any]]:
    """Where lines are being skipped, `place()` gives the number and the file of the latest."""
    scan = json.JSONDecoder().raw_decode
    number, has_begun = 0, False
    file: str | None = None

    def parse(line: Any) -> Sequence[Any]:
        nonlocal number, file, has_begun
        number += 1
        if type(line) is FirstLine:
            number, file, has_begun = 1, line.file, False
        try:  # `loads` spends half its time on blanks and bytes that are seldom there
            value, end = scan(line)
            if end == len(line):
                has_begun = True
                return (value,)
        except (ValueError, TypeError, RecursionError):
            pass
        if not isinstance(line, str | bytes | bytearray):
            raise TypeError(f"a {type(line).__name__} is not text, so it has no JSON to read")
        if not line.strip():
            return ()
        if place is not None:
            number, file = place()
            has_begun |= number > 1
        is_first, has_begun = not has_begun, True
        try:
            return (json.loads(line),)
        except json.JSONDecodeError as error:
            fault = f"is not one JSON value: {error.msg} at column {error.colno}"
            if is_first and error.doc.lstrip()[:1] in "[{" and error.doc.rstrip()[-1] in "[{,":
                # No row of such a file is good, although some of its lines are JSON.
                raise ValueError(
                    f"{_where(number, file)} begins a JSON value that goes on over several lines, "
                    "but fromjson takes one value on each line. To read the whole as one value, "
                    'put "join *" first; for the items of an array, "through jq -c .[]"'
                ) from None
        except (ValueError, RecursionError) as error:
            fault = f"cannot be read as JSON: {error}"
        text = line if isinstance(line, str) else line.decode(errors="surrogateescape")
        return on_bad(BadRow(text, number, file, fault))

    return parse


class CsvParser:
    """Takes lines, and gives rows. The header and the first row together show the file's layout.

    `may_repeat` says, of a row with the header's own names, whether it can be taken for data. It is
    told whether they are in the same order.
    """

    def __init__(
        self,
        on_bad: OnBad,
        *,
        header: bool,
        separator: str | None,
        may_repeat: Callable[[bool], bool],
        reports_header: bool,
    ) -> None:
        self.unfinished: list[str] = []  # the lines of a row whose quoted field is still open
        self._on_bad = on_bad
        self._wants_header = header
        self._given_separator = separator
        self._may_repeat = may_repeat
        self._reports_header = reports_header
        self._begin_file(None)

    def _begin_file(self, file: str | None) -> None:
        self._file = file
        self._number = self._size = self._first_row = 0
        self._separator = self._given_separator or ""  # until it is known
        self._header: tuple[str, int] | None = None  # its text and line, until the first row
        self._names: list[str] | None = None
        self._width = 0  # of a row, with any blank cells after the last named one
        self._tidy_width = 0  # of a row that needs no tidying, if there can be such a row
        self._suspects: set[str] = set()  # first cells that call for a look at the whole row
        self._pads_before = self._pads_after = False
        self._is_settled = False  # the separator and any names are known

    def add(self, line: str) -> Sequence[Any]:
        if type(line) is not str and type(line) is not CrlfLine:
            if type(line) is FirstLine:
                ended = self.finish()
                self._begin_file(line.file)
                return (*ended, *self.add(line.line))
            if not isinstance(line, str):
                raise TypeError(f"a {type(line).__name__} is not text, so it has no CSV to read")
        self._number += 1
        if self.unfinished or '"' in line or not self._is_settled:
            return self._add_with_care(line)
        fields = line.split(self._separator)
        if len(fields) == self._tidy_width and fields[0] not in self._suspects:
            return (dict(zip(self._names, fields)),)  # type: ignore[arg-type]  # noqa: B905
        return self._row(fields, line, self._number)

    def finish(self) -> Sequence[Any]:
        rows: Sequence[Any] = ()
        if self.unfinished:
            rows = self._bad(*self._take_unfinished(), "opens a quotation that is not closed")
        names = self._names if self._header is None else self._read_header(None)
        return (*rows, Header(names)) if names and self._reports_header else rows

    # From lines to the text of a row

    def _add_with_care(self, line: str) -> Sequence[Any]:
        text, number = line, self._number
        if self.unfinished or not self._is_settled:
            # An open field is parsed once more only when it closes.
            if self._is_open('"' + line if self.unfinished else line):
                return self._keep(line)
            if self.unfinished:
                self.unfinished.append(line)
                text, number = self._take_unfinished()
        if not self._is_settled and not self._settle(text, number):
            return ()
        rows = self._parse_row(text, number)
        return self._keep(line) if rows is None else rows

    def _parse_row(self, text: str, number: int) -> Sequence[Any] | None:
        try:
            fields = _parse(text, self._separator, self._pads_before)
        except csv.Error as error:
            return self._bad(text, number, f"is not valid CSV: {error}")
        return None if fields is None else self._row(fields, text, number)

    def _is_open(self, text: str) -> bool:
        if '"' not in text:
            return False
        if not self._separator:  # whichever it is, it opens and closes quotations alike
            text = text.translate(dict.fromkeys(map(ord, SEPARATORS), ","))
        try:
            skips_blanks = self._pads_before or (self._wants_header and not self._is_settled)
            return _parse(text, self._separator or ",", skips_blanks) is None
        except csv.Error:
            return False

    def _keep(self, line: str) -> Sequence[Any]:
        self._size = len(line) + 1 + (self._size if self.unfinished else 0)
        self.unfinished.append(line)
        if self._size > MAX_ROW:
            raise ValueError(
                f"{_where(self._take_unfinished()[1], self._file)} opens a quotation that is not "
                f"closed within {MAX_ROW:,} characters"
            )
        return ()

    def _take_unfinished(self) -> tuple[str, int]:
        *lines, last = self.unfinished
        self.unfinished.clear()
        ended = (line + ("\r\n" if type(line) is CrlfLine else "\n") for line in lines)
        return "".join(ended) + last, self._number - len(lines)

    # The layout

    def _settle(self, text: str, number: int) -> bool:
        """Whether this is the first row of data. If so, the layout is now known."""
        if self._header is None and len(text) == 5 and text[:4].lower() == "sep=":
            self._separator = self._given_separator or text[4]
            return False
        if not self._wants_header:
            if text and not self._separator:
                self._separator = next((s for s in ",;\t" if _count(text, s) > 1), ",")
            self._is_settled = bool(text)
            return self._is_settled
        separators = self._separator or SEPARATORS
        if self._header is not None:
            separators = "".join(s for s in separators if s in self._header[0])
        if not text.strip(separators and separators + " "):
            return False
        if self._header is None:
            if "\r" in text.split('"')[0]:
                raise ValueError(
                    f"{_where(number, self._file)} has carriage returns in it. "
                    'If they end its rows, put "deblock linend 0d" first'
                )
            self._header = text, number
            return False
        self._read_header(text)
        self._first_row, self._is_settled = number, True
        return True

    def _choose_separator(self, row: str | None) -> str:
        assert self._header is not None
        header, number = self._header
        counts = {s: count for s in SEPARATORS if (count := _count(header, s)) > 1}
        fitting = {s: n for s, n in counts.items() if row is None or _count(row, s) == n}
        if not fitting:  # the first row is bad, or ends otherwise than the header
            fitting = {s: n for s, n in counts.items() if s != "|"} or {",": 1}
        first, *others = (s for s, count in fitting.items() if count == max(fitting.values()))
        if others:
            raise ValueError(
                f"{_where(number, self._file)} may have its columns parted by {first!r} or by "
                f'{others[0]!r}: say which, as in "fromcsv separator {first.strip() or "TAB"}"'
            )
        return first

    def _read_header(self, row: str | None) -> list[str]:
        assert self._header is not None
        text, number = self._header
        where = _where(number, self._file)
        separator = self._separator = self._separator or self._choose_separator(row)
        try:
            cells = _parse(text, separator, True) or []
        except csv.Error as error:
            raise ValueError(f"{where} is not valid CSV: {error}") from None
        names = _without_trailing_blanks(cells, text)
        self._pads_after = names != cells
        self._pads_before = cells != _fields(text, separator, False)
        while len(names) > 1 and not names[-1] and not text.endswith('""'):
            names.pop()
        fields = _fields(row or "", separator, self._pads_before)
        self._width = len(fields) if len(fields) > len(names) else len(cells)
        filled = max((n for n, field in enumerate(fields, 1) if field.strip()), default=0)
        if len(names) == 1 and (filled > 1 or self._has_other_separator(row or "")):
            raise ValueError(
                f"{where} has one column, but the next row has more. If it is a title, put "
                f'"drop {number}" first, or drop as many lines as there are above the header'
                + '. If the file has one column, say "fromcsv separator ,"'
                * (filled < 2)
            )
        if filled == len(cells) == len(names) + 1:  # a last column without a name
            names.append("")
        if len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            raise ValueError(
                f"the header has two columns named {twice!r}; NOHEADER gives lists"
                + f'. If {where} is a title, put "drop {number}" first' * (not twice)
            )
        self._tidy_width = 0 if self._pads_before or self._pads_after else len(names)
        self._header, self._names, self._suspects = None, names, {"", *names}
        return names

    def _has_other_separator(self, row: str) -> bool:
        return not self._given_separator and any(_count(row, other) > 1 for other in ";\t")

    # Rows

    def _row(self, fields: list[str], text: str, number: int) -> Sequence[Any]:
        names = self._names
        if names is None:
            return (fields,) if text else ()
        if self._pads_before or self._pads_after:
            fields = self._unpadded(fields, text)
        if len(fields) != len(names) or fields[0] in self._suspects:
            if self._is_blank(text):
                return ()
            if len(fields) == self._width and not "".join(fields[len(names) :]).strip():
                del fields[len(names) :]
            if len(fields) != len(names):
                fault = f"has {len(fields)} fields, but the header has {len(names)}"
                if number < self._first_row + _NEAR_THE_TOP and len(fields) > len(names):
                    fault += '. If there is a title above the header, "drop" its lines first'
                return self._bad(text, number, fault)
            if len(names) > 1 and set(fields) == set(names):
                self._check_repeat(fields, number)
        return (dict(zip(names, fields)),)  # noqa: B905 - checked above, and `strict` is slow

    def _is_blank(self, text: str) -> bool:
        """Whether this is an empty line, or what a spreadsheet writes for an empty row."""
        if len(self._names or ()) == 1 and self._separator not in text:
            return not text
        return not text.strip(self._separator + " \t")

    def _unpadded(self, fields: list[str], text: str) -> list[str]:
        if self._pads_before and '"' not in text:
            fields = [field.lstrip(" ") for field in fields]
        return _without_trailing_blanks(fields, text) if self._pads_after else fields

    def _check_repeat(self, fields: list[str], number: int) -> None:
        if not self._may_repeat(fields == self._names):
            raise ValueError(
                f"{_where(number, self._file)} looks like the header of another file. To read "
                'each file by its own header, say "getfiles | fromcsv" with no stage between them'
            )

    def _bad(self, text: str, number: int, fault: str) -> Sequence[Any]:
        bad = BadRow(text, number, self._file, fault)
        if self._wants_header and self._names is None and self._header is None:
            raise ValueError(str(bad))  # it is the header
        return self._on_bad(bad)


def _parse(text: str, separator: str, skips_blanks: bool) -> list[str] | None:
    """The fields of a row, or None if a quoted field is still open. Raises `csv.Error`."""
    reader = csv.reader(
        (text, ""),
        delimiter=separator,
        skipinitialspace=skips_blanks and separator != " ",
        strict=True,
    )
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


def _count(text: str, separator: str) -> int:
    return len(_fields(text, separator))


def _without_trailing_blanks(fields: list[str], text: str) -> list[str]:
    """Blanks before a closing quotation mark stay."""
    return [f if f.replace('"', '""') + '"' in text else f.rstrip(" ") for f in fields]
