"""When a row below the first may be a header too. No I/O.

`fromcsv` asks about such rows, and `tocsv` adds the quotes that say that they are data.
"""

import re
from typing import Final

from .csv_layout import bare

SAMPLE: Final = 10  # rows below the header that may show it to be a title
_IS_NO_NAME: Final = re.compile(r"[-+\d\s.,:/%$€£]*").fullmatch  # nothing, a number or a date
_IS_NAME: Final = re.compile(r"(?i)\s*(?!(?:n/?a|nan|null|none|unknown)\Z)[^\W\d]").match
_HAS_DIGIT: Final = re.compile(r"\d").search


def are_names(row: list[str]) -> bool:
    return all(map(_IS_NAME, row)) and len(set(row)) == len(row)


def may_be_title(first: list[str], second: list[str]) -> bool:
    """Whether one row has a word and then a gap, number or date, and the next only words."""
    if len(first) != len(second) or _HAS_DIGIT("".join(second)) or not are_names(second):
        return False
    return any(map(_IS_NO_NAME, first)) and not _IS_NO_NAME(first[0])


def needs_sample(first: list[str], second: list[str]) -> bool:
    """Whether only the rows below can tell that the first is no title."""
    is_plain = (text := "".join(first)).islower() and " " not in text  # as no title is written
    return not is_plain and not any(cell.strip() and _IS_NO_NAME(cell) for cell in second)


def heads_numbers(rows: list[list[str]]) -> int | None:
    """The place of a row of names, below which some column has only numbers."""
    for place, row in enumerate(rows[:3]):
        for column in zip(*rows, strict=True) if are_names(row) else ():
            below = [cell for cell in column[place + 1 :] if cell.strip()]
            is_new = not any(cell.strip() and _IS_NO_NAME(cell) for cell in column[:place])
            if is_new and len(below) > place and all(map(_IS_NO_NAME, below)):
                return place
    return None


def repeats_names(row: list[str], names: list[str]) -> bool:
    """Whether it has the header's names in any order, or most of them in their places."""
    ours, theirs = [*map(bare, row)], [*map(bare, names)]
    in_place = sum(one == other != "" for one, other in zip(ours, theirs, strict=False))
    is_alike = 2 * in_place > len(names) or (sorted(ours) == sorted(theirs) and any(ours))
    return is_alike and ours[0] in theirs
