"""What the text of one row of CSV says: its fields, its separator, or a table's names. No I/O."""

import csv
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Final, NamedTuple

from ...extend import inline
from .formulas import unguarded

SEPARATORS: Final = ",;\t|"  # that a file may show
PADDING: Final = '\ufeff" \t'  # that may be around a name, where one file runs on into another
_NARROW: Final = 16  # columns, up to which a dict is quicker written out than made by `zip`


class Header(NamedTuple):
    names: list[str]
    width: int  # of a row, with any blank cells after the last named one
    pads_before: bool  # There are blanks on that side of the names, and so of the values.
    pads_after: bool
    as_row: Callable[[list[str]], Any]
    suspects: frozenset[str]  # the `bare` first field of an empty row, or of a second header


NO_HEADER: Final = Header([], 0, False, False, lambda fields: fields, frozenset({""}))


@lru_cache(maxsize=16)  # Files that are read together mostly begin alike.
def read_header(text: str, separator: str, row_width: int, is_row_full: bool, raw: bool) -> Header:
    """`is_row_full`: the next row has something in its last field. Raises `ValueError`."""
    cells = parse(text, separator, True)
    names = without_trailing_blanks(cells, text)
    pads = cells != valid_fields(text, separator, False), names != cells
    while len(names) > 1 and not names[-1] and not text.endswith('""'):
        names.pop()
    width = row_width if row_width > len(names) else len(cells)
    if row_width == len(cells) == len(names) + 1 > 2 and is_row_full:
        names.append("")  # a last column without a name
    if len(set(names)) < len(names):
        raise ValueError(
            f"has two columns named {max(names, key=names.count)!r}; NOHEADER gives lists"
        )
    names = names if raw else unguarded(names)
    return Header(names, width, *pads, _dict_maker(names), frozenset({"", *map(bare, names)}))


def bare(name: str) -> str:
    return name.strip(PADDING).lower()


def _dict_maker(names: list[str]) -> Callable[[list[str]], dict[str, str]]:
    if len(names) > _NARROW:
        return lambda fields: dict(zip(names, fields, strict=True))
    keys = {f"k{number}": name for number, name in enumerate(names)}
    items = ", ".join(f"{{{key}}}: {{record}}[{number}]" for number, key in enumerate(keys))
    return inline("{{" + items + "}}", **keys)


@lru_cache(maxsize=16)
def open_test(separators: str, skips_blanks: bool) -> Callable[[str], object]:
    """Tests whether a text ends within a quoted field."""
    ends, blanks = re.escape(separators), " *+" if skips_blanks and separators != " " else ""
    quoted = '"[^"]*+(?>""[^"]*+)*+'
    field = f'{blanks}(?:{quoted}"|(?!")[^{ends}]*+)'
    return re.compile(f"(?>{field}[{ends}])*+{blanks}{quoted}").fullmatch


def row_reader(lines: Iterable[Any], separator: str, skips_blanks: bool = False) -> Any:
    skips_blanks = skips_blanks and separator != " "
    return csv.reader(lines, delimiter=separator, skipinitialspace=skips_blanks, strict=True)


def parse(text: str, separator: str, skips_blanks: bool) -> list[str]:
    """The fields of a row. Raises `ValueError`."""
    if '"' not in text:  # The library would refuse a CR, which within a line is data.
        fields = text.split(separator)
        return [field.lstrip(" ") for field in fields] if skips_blanks else fields
    # The library's limit is the whole process's, so it is raised only while a long row needs it.
    if is_long := len(text) > (usual := csv.field_size_limit()):
        csv.field_size_limit(len(text))
    try:
        return next(row_reader((text,), separator, skips_blanks)) or [""]
    except csv.Error as error:
        raise ValueError(f"is not valid CSV: {error}") from None
    finally:
        if is_long:
            csv.field_size_limit(usual)


def valid_fields(text: str, separator: str, skips_blanks: bool = True) -> list[str]:
    """The fields of a row, or none if it is not valid with this separator."""
    try:
        return parse(text, separator, skips_blanks)
    except ValueError:
        return []


@lru_cache(maxsize=16)
def separators_of(text: str) -> dict[str, int]:
    """Each that would part this row, with the number of fields that it would give."""
    return {s: count for s in SEPARATORS if s in text and (count := len(valid_fields(text, s))) > 1}


def without_trailing_blanks(fields: list[str], text: str) -> list[str]:
    """Blanks before a closing quotation mark stay."""
    return [f if f.replace('"', '""') + '"' in text else f.rstrip(" ") for f in fields]
