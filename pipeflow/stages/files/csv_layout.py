"""What the text of one row of CSV says: its fields, its separator, or a table's names. No I/O."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Final, NamedTuple

from ...extend import inline
from .formulas import unguarded

SEPARATORS: Final = ",;\t|"  # that a file may show
_NARROW: Final = 16  # columns, up to which a dict is quicker written out than made by `zip`
_IS_NO_NAME: Final = re.compile(r"[\d\s.,:/-]*").fullmatch  # nothing, a number or a date
_IS_NAME: Final = re.compile(r"\s*[^\W\d]\D*").fullmatch


class Header(NamedTuple):
    names: list[str]
    width: int  # of a row, with any blank cells after the last named one
    pads_before: bool  # There are blanks on that side of the names, and so of the values.
    pads_after: bool
    as_dict: Callable[[list[str]], dict[str, str]]
    suspects: frozenset[str]  # what an empty row or a second header has at each end


NO_HEADER: Final = Header([], 0, False, False, dict, frozenset())  # type: ignore[arg-type]


@lru_cache(maxsize=16)  # Files that are read together mostly begin alike.
def read_header(text: str, separator: str, row_width: int, is_row_full: bool, raw: bool) -> Header:
    """`is_row_full`: the next row has something in its last field. Raises `ValueError`."""
    try:
        cells = parse(text, separator, True) or []
    except csv.Error as error:
        raise ValueError(f"is not valid CSV: {error}") from None
    names = without_trailing_blanks(cells, text)
    pads_before, pads_after = cells != valid_fields(text, separator, False), names != cells
    while len(names) > 1 and not names[-1] and not text.endswith('""'):
        names.pop()
    width = row_width if row_width > len(names) else len(cells)
    if row_width == len(cells) == len(names) + 1 > 2 and is_row_full:
        names.append("")  # a last column without a name
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"has two columns named {name!r}; NOHEADER gives lists")
    names = names if raw else unguarded(names)
    suspects = frozenset({"", *map(str.strip, names)})
    return Header(names, width, pads_before, pads_after, _dict_maker(names), suspects)


def may_be_title(first: list[str], second: Iterable[str]) -> bool:
    """Whether one row has a word and then a gap, number or date, and the next only names."""
    if not any(map(_IS_NO_NAME, first)) or _IS_NO_NAME(first[0]):
        return False
    cells = list(second)
    return len(set(cells)) == len(cells) == len(first) and all(map(_IS_NAME, cells))


def _dict_maker(names: list[str]) -> Callable[[list[str]], dict[str, str]]:
    if len(names) > _NARROW:
        return lambda fields: dict(zip(names, fields, strict=True))
    keys = {f"k{number}": name for number, name in enumerate(names)}
    items = ", ".join(f"{{{key}}}: {{record}}[{number}]" for number, key in enumerate(keys))
    return inline("{{" + items + "}}", **keys)


def row_reader(lines: Iterable[Any], separator: str, skips_blanks: bool) -> Any:
    skips_blanks = skips_blanks and separator != " "
    return csv.reader(lines, delimiter=separator, skipinitialspace=skips_blanks, strict=True)


def parse(text: str, separator: str, skips_blanks: bool) -> list[str] | None:
    """The fields of a row, or None if a quoted field is still open. Raises `csv.Error`."""
    if '"' not in text:  # The library would refuse a CR, which within a line is data.
        fields = text.split(separator)
        return [field.lstrip(" ") for field in fields] if skips_blanks else fields
    reader = row_reader((text, ""), separator, skips_blanks)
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


def valid_fields(text: str, separator: str, skips_blanks: bool = True) -> list[str]:
    """The fields of a row, or none if it is not valid with this separator."""
    try:
        return parse(text, separator, skips_blanks) or []
    except csv.Error:
        return []


def separators_of(text: str) -> dict[str, int]:
    """Each that would part this row, with the number of fields that it would give."""
    return {s: count for s in SEPARATORS if s in text and (count := len(valid_fields(text, s))) > 1}


def without_trailing_blanks(fields: list[str], text: str) -> list[str]:
    """Blanks before a closing quotation mark stay."""
    return [f if f.replace('"', '""') + '"' in text else f.rstrip(" ") for f in fields]
