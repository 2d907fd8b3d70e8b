"""Stages that select runs of records, which other records open and close."""

from typing import Any

from ...extend import Placed, Scanner, Select, Traffic, builtin
from ...extend.operands import Code, check_number, read_case, require_string
from .selecting import beginning
from .text_only import for_text
from .two_outputs import Test, switch


def grouping(
    opens: Test[str],
    closes: Test[str] | int,
    *,
    with_opening: bool,
    with_closing: bool,
    negated: bool = False,
    reopens: bool = False,
) -> Select[str]:
    """Selects groups. A number for `closes` is how many records follow the opening one.

    With `reopens`, the record that closes a group may open the next.
    """
    inside, outside = not negated, negated
    opening, closing = with_opening != negated, with_closing != negated
    left = 0  # how many more records the open group may have

    def counted(record: str) -> bool:
        nonlocal left
        if left:
            left -= 1
            return inside
        if opens(record):
            left = size
            return opening
        return outside

    def marked(record: str) -> bool:
        nonlocal left
        if left:
            if not ends(record):
                return inside
            left = 0
            if not reopens:
                return closing
        if opens(record):
            left = 1
            return opening
        return outside

    if isinstance(closes, int):
        size = closes
        return Select(counted)
    ends = closes
    return Select(marked)


def _begins(text: str, anycase: bool, *, negated: bool = False) -> Test[str]:
    code = Code()
    return code.function(("not " if negated else "") + beginning(code, text, anycase))


def _section(
    start: str, end: str | int, anycase: bool, *, ends: bool, negated: bool = False
) -> Select[str]:
    if isinstance(end, int):
        check_number(end, "the count", 2 if ends else 0)
    return grouping(
        _begins(start, anycase),
        end - ends if isinstance(end, int) else _begins(end, anycase),
        with_opening=ends,
        with_closing=ends,
        negated=negated,
    )


def _section_operands(scanner: Scanner) -> dict[str, Any]:
    anycase, start, count = read_case(scanner), require_string(scanner), scanner.integer()
    end = require_string(scanner) if count is None else count
    return {"start": start, "end": end, "anycase": anycase}


@builtin("BETWEEN", positional=True, outputs=2, operands=_section_operands, gives=(str,))
@for_text
def between(start: str, end: str | int, *, anycase: bool = False) -> Select[str]:
    """Select each group from a record that begins with one string to one that begins with another.

    Both are included. A number in place of the second string is the size of a group.

    Syntax:
        BETWEEN [ANYcase] dstring {dstring, n}

    Example:
        literal a ( b ) c| split | between /(/ /)/ | join *
        => (b)
    """
    return _section(start, end, anycase, ends=True)


@builtin("OUTSIDE", positional=True, outputs=2, operands=_section_operands, gives=(str,))
@for_text
def outside(start: str, end: str | int, *, anycase: bool = False) -> Select[str]:
    """Select the records that `between` would not.

    Syntax:
        OUTSIDE [ANYcase] dstring {dstring, n}

    Example:
        literal a ( b ) c| split | outside /(/ /)/ | join *
        => ac
    """
    return _section(start, end, anycase, ends=True, negated=True)


@builtin("INSIDE", positional=True, outputs=2, operands=_section_operands, gives=(str,))
@for_text
def inside(start: str, end: str | int, *, anycase: bool = False) -> Select[str]:
    """`between`, without the opening and closing records. A number counts those after the opening.

    Syntax:
        INSIDE [ANYcase] dstring {dstring, n}

    Example:
        literal a ( b ) c| split | inside /(/ /)/
        => b
    """
    return _section(start, end, anycase, ends=False)


@builtin("NOTINSIDe", positional=True, outputs=2, operands=_section_operands, gives=(str,))
@for_text
def notinside(start: str, end: str | int, *, anycase: bool = False) -> Select[str]:
    """Select the records that `inside` would not.

    Syntax:
        NOTINSIDe [ANYcase] dstring {dstring, n}

    Example:
        literal a ( b ) c| split | notinside /(/ /)/ | join *
        => a()c
    """
    return _section(start, end, anycase, ends=False, negated=True)


def _label_operands(scanner: Scanner) -> dict[str, Any]:
    return {"text": scanner.rest()}


@builtin(
    "TOLABel",
    positional=True,
    outputs=2,
    operands=_label_operands,
    gives=(str,),
    traffic=Traffic("switch"),
)
@for_text
def tolabel(text: str, *, anycase: bool = False) -> Placed[str, str]:
    """Select the records before the first that begins with the text, trailing blanks included.

    Syntax:
        TOLABel text

    Example:
        literal fig lime plum| split | tolabel li
        => fig
    """
    return switch(_begins(text, anycase), first=0)


@builtin(
    "FRLABel",
    positional=True,
    outputs=2,
    operands=_label_operands,
    gives=(str,),
    traffic=Traffic("switch", first=1),
)
@for_text
def frlabel(text: str, *, anycase: bool = False) -> Placed[str, str]:
    """Select the records from the first that begins with the text, trailing blanks included.

    Syntax:
        FRLABel text

    Example:
        literal fig lime plum| split | frlabel li
        => lime
        => plum
    """
    return switch(_begins(text, anycase), first=1)


@builtin(
    "WHILELABel",
    positional=True,
    outputs=2,
    operands=_label_operands,
    gives=(str,),
    traffic=Traffic("switch"),
)
@for_text
def whilelabel(text: str, *, anycase: bool = False) -> Placed[str, str]:
    """Select the opening run of records that begin with the text, trailing blanks included.

    Syntax:
        WHILELABel text

    Example:
        literal pear fig plum| split | whilelabel p
        => pear
    """
    return switch(_begins(text, anycase, negated=True), first=0)
