"""Stages that cut a record where they find a target."""

from collections.abc import Callable, Iterator
from sys import maxsize
from typing import Any, Literal

from ...extend import Expand, Map, Scanner, Traffic, builtin, inline
from ...extend.operands import (
    MAX_NUMBER,
    Target,
    as_target,
    check_number,
    compile_pattern,
    read_case_before_target,
    read_target,
)
from .text_only import for_text
from .two_outputs import Cut

_BLANK = Target(" ")


def _read_side(scanner: Scanner) -> dict[str, Any]:
    """`[k] {BEFORE, AFTER}`. A number without either keyword is left for another operand."""
    start, offset = scanner.position, scanner.integer()
    if side := scanner.keyword("BEFORE", "AFTER"):
        return {"side": side, "offset": offset or 0}
    scanner.position = start
    return {}


def _read_limited_target(scanner: Scanner, *negations: str) -> dict[str, Any]:
    negated, target = scanner.keyword(*negations), read_target(scanner)
    limit = scanner.integer() if target else None
    target = target or _BLANK
    return {"target": ~target if negated else target, "limit": limit}


def _check_side(side: str, *sides: str) -> None:
    if side not in sides:
        raise ValueError(f"the side must be one of {', '.join(sides)}, not {side!r}")


def _chop_operands(scanner: Scanner) -> dict[str, Any]:
    anycase, side = read_case_before_target(scanner), _read_side(scanner)
    if not (anycase or side):
        column = 80 if scanner.at_end() else scanner.integer()
        if column is not None:
            return {"at": column}
    negated = scanner.keyword("NOT")
    target = scanner.require(read_target(scanner), "a character, a range of them, STRING or ANYOF")
    return {"at": ~target if negated else target, "anycase": anycase, **side}


@builtin(
    "CHOP",
    "TRUNCate",
    outputs=2,
    operands=_chop_operands,
    reusable=True,
    gives=(str,),
    traffic=Traffic("each"),
)
@for_text
def chop(
    at: int | Target | str = 80,
    *,
    side: Literal["before", "after"] = "before",
    offset: int = 0,
    anycase: bool = False,
) -> Cut:
    """Cut each record after a column, or at the first match of a target.

    The head goes to output 0, and then the tail, even if it is empty, to output 1. A negative
    column counts from the end. `k` moves the cut further from the match. With no match, all is
    head.

    Syntax:
        CHOP [{80, n}]
        CHOP [ANYcase] [[k] {BEFORE, AFTER}] [NOT] target

    Example:
        literal fig=purple| chop =
        => fig
    """
    _check_side(side, "before", "after")
    if isinstance(at, int):
        if offset or side != "before":
            raise ValueError("a side and an offset apply to a target, not to a column")
        return Cut(inline("{record}[:{at}]", at=at), inline("{record}[{at}:]", at=at))
    target = as_target(at)
    if not (anycase or offset or target.any_of or target.negated):
        if side == "before":
            head, tail = "{record}.partition({t})[0]", "(_p := {record}.partition({t}))[1] + _p[2]"
        else:
            head, tail = "(_p := {record}.partition({t}))[0] + _p[1]", "{record}.partition({t})[2]"
        return Cut(inline(head, t=target.text), inline(tail, t=target.text))
    find = target.finder(anycase)
    edge, shift = (0, -offset) if side == "before" else (1, offset)
    cut = "(max(_s[{edge}] + {shift}, 0) if (_s := {find}({record}, 0)) else len({record}))"
    constants = {"find": find, "edge": edge, "shift": shift}
    return Cut(
        inline("{record}[:" + cut + "]", **constants), inline("{record}[" + cut + ":]", **constants)
    )


def _split_operands(scanner: Scanner) -> dict[str, Any]:
    operands: dict[str, Any] = {"anycase": read_case_before_target(scanner)}
    if scanner.keyword("MINimum"):
        operands["minimum"] = scanner.require(scanner.integer(), "a number of characters")
    if not scanner.keyword("AT"):
        operands |= _read_side(scanner)
    return operands | _read_limited_target(scanner, "NOT")


@builtin("SPLIT", operands=_split_operands, reusable=True, gives=(str,))
@for_text
def split(
    target: Target | str = " ",
    *,
    side: Literal["at", "before", "after"] = "at",
    offset: int = 0,
    minimum: int = 0,
    limit: int | None = None,
    anycase: bool = False,
) -> Expand[str, str]:
    """Cut each record into pieces at every match of a target, by default a blank.

    AT discards the match; BEFORE and AFTER keep it, and `k` moves the cut further from it. No piece
    is empty, but an empty record is passed. MINIMUM skips so many characters of each piece before
    looking, and `max` limits the cuts in a record.

    Syntax:
        SPLIT [ANYcase] [MINimum n] [{AT, [k] BEFORE, [k] AFTER}] [NOT] [target [max]]

    Example:
        literal fig,,lime| split ,
        => fig
        => lime
    """
    _check_side(side, "at", "before", "after")
    check_number(minimum, "the minimum")
    check_number(offset, "the offset", -MAX_NUMBER)
    check_number(limit or 0, "the number of cuts")
    if offset and side == "at":
        raise ValueError('an offset needs the side "before" or "after"')
    target = as_target(target)
    if side != "at" or minimum or limit is not None or target.negated:
        return Expand(_pieces(target, anycase, side, offset, minimum, limit))
    if anycase or target.any_of:
        pieces, by = "{by}({record})", compile_pattern(target.pattern, anycase).split
    else:
        pieces, by = "{record}.split({text})", None
    each = f"filter(None, {pieces}) if {{record}} else ({{record}},)"
    return Expand(inline(each, by=by, text=target.text))


def _pieces(
    target: Target, anycase: bool, side: str, offset: int, minimum: int, limit: int | None
) -> Callable[[str], Iterator[str]]:
    find = target.finder(anycase)
    # Which edge of a match ends a piece and which starts the next, and how far both are moved.
    ends, starts, shift = {"at": (0, 1, 0), "before": (0, 0, -offset), "after": (1, 1, offset)}[
        side
    ]

    def pieces(record: str) -> Iterator[str]:
        start, position, cuts = 0, minimum, maxsize if limit is None else limit
        while cuts and (span := find(record, position)):
            if (end := span[ends] + shift) > start:
                yield record[start:end]
                cuts -= 1
            if (following := span[starts] + shift) > start:
                start = following
            position = start + minimum
            if position < span[1]:
                position = span[1]
        if start < len(record) or not record:
            yield record[start:]

    return pieces


def _strip_operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "anycase": read_case_before_target(scanner),
        "side": scanner.keyword("BOTH", "LEADING", "TRAILING") or "both",
        **_read_limited_target(scanner, "TO", "NOT"),
    }


@builtin("STRIP", operands=_strip_operands, reusable=True, gives=(str,))
@for_text
def strip(
    target: Target | str = " ",
    *,
    side: Literal["both", "leading", "trailing"] = "both",
    limit: int | None = None,
    anycase: bool = False,
) -> Map[str, str]:
    """Remove repeated matches of a target, by default a blank, from the ends of each record.

    At most `n` characters go from each end. TO or NOT removes all up to the first match instead.

    Syntax:
        STRIP [ANYcase] [{BOTH, LEADING, TRAILING}] [{TO, NOT}] [target [n]]

    Example:
        literal 00420| strip leading 0
        => 420
    """
    _check_side(side, "both", "leading", "trailing")
    check_number(limit or 0, "the number of characters")
    target = as_target(target)
    by_character = target.any_of or len(target.text) == 1
    if by_character and limit is None and not (anycase or target.negated):
        method = {"both": "strip", "leading": "lstrip", "trailing": "rstrip"}[side]
        return Map(inline(f"{{record}}.{method}({{characters}})", characters=target.text))
    most = maxsize if limit is None else limit
    leading = _margin(target, anycase)
    trailing = _margin(Target(target.text[::-1], target.any_of, target.negated), anycase)

    def stripped(record: str) -> str:
        if side != "trailing":
            record = record[min(leading(record), most) :]
        if side != "leading":
            record = record[: len(record) - min(trailing(record[::-1]), most)]
        return record

    return Map(stripped)


def _margin(target: Target, anycase: bool) -> Callable[[str], int]:
    """A function that counts the characters to strip from the start of a record."""
    find = (~target).finder(anycase)
    return lambda record: span[0] if (span := find(record, 0)) else len(record)
