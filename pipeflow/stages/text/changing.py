"""Stages that make one record into another, or into copies of itself."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, repeat
from sys import maxsize
from typing import Any, Literal, TypeVar

from ...extend import Expand, Map, Placed, Scanner, builtin, inline
from ...extend.operands import (
    MAX_WIDTH,
    RECORD,
    WHOLE,
    Code,
    Range,
    RangeLike,
    RangesLike,
    as_range,
    as_ranges,
    check_character,
    check_number,
    compile_pattern,
    read_case,
    read_count,
    read_old_and_new,
    read_range,
    read_ranges,
    read_string,
    read_xrange,
    require_string,
)
from .selecting import containing
from .text_only import for_text
from .two_outputs import changing_or_passing

T = TypeVar("T")

Edit = Callable[[str], str]
Substitute = Callable[[str, int], tuple[str, int]]


def editing(code: Code, part: Range, edit: Callable[[str], str]) -> Edit:
    """A function that replaces one part of a record. `edit` makes an expression of another."""
    if part == WHOLE:
        return code.function(edit(RECORD))
    if part.is_columns and part.first > 0 and part.last >= -1:
        head = f"{RECORD}[:{code.constant(part.first - 1)}] + " if part.first > 1 else ""
        tail = f" + {RECORD}[{code.constant(part.last)}:]" if part.last > 0 else ""
        return code.function(head + edit(part.expression(code)) + tail)
    span = code.variable()
    return code.function(
        f"{RECORD}[:({span} := {code.constant(part.span())}({RECORD}))[0]]"
        f" + {edit(f'{RECORD}[{span}[0]:{span}[1]]')} + {RECORD}[{span}[1]:]"
    )


def read_change(scanner: Scanner) -> dict[str, Any]:
    anycase, within = read_case(scanner), read_ranges(scanner)
    old, new = read_old_and_new(scanner)
    count = read_count(scanner, None)
    return {"old": old, "new": new, "within": within, "count": count, "anycase": anycase}


@builtin("CHANGE", outputs=2, operands=read_change, gives=(str,))
@for_text
def change(
    old: str,
    new: str,
    within: RangesLike | None = None,
    *,
    count: int | None = None,
    anycase: bool = False,
) -> Placed[str, str]:
    """Replace a string, from left to right, at most `count` times in each record.

    A match must lie within one range. An empty old string puts the new one at the start of the
    range. If stream 1 is defined, records with no match go there. With ANYCASE and no capital in
    either string, the new text takes on the capitals of the text that it replaces.

    Syntax:
        CHANGE [ANYcase] [iranges] {/old/new/, dstring dstring} [{*, n}]

    Example:
        literal banana| change /an/AN/ 1
        => bANana
    """
    parts = as_ranges(within)
    if count is not None and count < 1:
        return _unchanged(count)
    code = Code()
    if not old:
        insertion = editing(code, parts[0], lambda text: f"{code.constant(new)} + {text}")
        return changing_or_passing(insertion, inline("True"))
    if anycase:
        imitates = old[0].isalpha() and (old + new) == (old + new).lower()
        template = _imitating(new) if imitates else new.replace("\\", "\\\\")
        return substituting(compile_pattern(re.escape(old), True), template, parts, count)
    if len(parts) > 1:
        edit = _in_ranges(
            lambda text, most: (text.replace(old, new, most), text.count(old)), parts, count
        )
    else:
        operands = ", ".join(map(code.constant, (old, new, count) if count else (old, new)))
        edit = editing(code, parts[0], lambda text: f"{text}.replace({operands})")
    test = Code()
    return changing_or_passing(edit, test.function(containing(test, old, parts)))


def substituting(
    pattern: re.Pattern[str],
    new: str | Callable[[re.Match[str]], str],
    parts: Sequence[Range],
    count: int | None,
) -> Placed[str, str]:
    """`change`, for a regular expression and its template."""
    if count is not None and count < 1:
        return _unchanged(count)
    if len(parts) > 1:
        edit = _in_ranges(lambda text, most: pattern.subn(new, text, most), parts, count)
    else:
        code = Code()
        sub, template, most = map(code.constant, (pattern.sub, new, count or 0))
        edit = editing(code, parts[0], lambda text: f"{sub}({template}, {text}, {most})")
    return changing_or_passing(edit, searching(pattern, parts))


def _unchanged(count: int) -> Placed[str, str]:
    check_number(count, "the count")
    return changing_or_passing(inline(RECORD), inline("False"))


def searching(pattern: re.Pattern[str], parts: Sequence[Range]) -> Callable[[str], object]:
    code = Code()
    search = code.constant(pattern.search)
    return code.function(" or ".join(f"{search}({part.expression(code)})" for part in parts))


def _imitating(new: str) -> Callable[[re.Match[str]], str]:
    capitals, capitalised = new.upper(), new[:1].upper() + new[1:]

    def imitate(match: re.Match[str]) -> str:
        found = match[0]
        if not found[0].isupper():
            return new
        return capitals if found[1:2].isupper() else capitalised

    return imitate


def _in_ranges(substitute: Substitute, parts: Sequence[Range], count: int | None) -> Edit:
    for left, right in pairwise(parts):
        alike = (left.unit, left.separator, left.within) == (
            right.unit,
            right.separator,
            right.within,
        )
        known = (left.last > 0) == (right.first > 0) or left.last == -1
        if alike and known and (left.last >= right.first or left.last == -1):
            raise ValueError("the ranges must ascend, and must not overlap")
    spans = [part.span() for part in parts]

    def edit(record: str) -> str:
        pieces: list[str] = []
        done, left = 0, count or maxsize
        for span in spans:
            start, stop = span(record)
            start = max(start, done)  # ranges counted from both ends meet in a short record
            if start < stop and left > 0:
                text, made = substitute(record[start:stop], left)
                pieces += record[done:start], text
                done, left = stop, left - made
        return "".join(pieces) + record[done:]

    return edit


def _xlate_operands(scanner: Scanner) -> dict[str, Any]:
    within, table = read_ranges(scanner), scanner.keyword("UPper", "LOWer")
    pairs = []
    while old := read_xrange(scanner):
        pairs.append((old, scanner.require(read_xrange(scanner), "what to translate it to")))
    return {"table": table, "pairs": pairs, "within": within}


@builtin("XLATE", "TRANSlate", operands=_xlate_operands, reusable=True, gives=(str,))
@for_text
def xlate(
    table: Literal["upper", "lower"] | None = None,
    pairs: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    *,
    within: RangesLike | None = None,
) -> Map[str, str]:
    """Translate the characters within the ranges; by default, to upper case.

    Each pair maps characters to their counterparts, and overrides the table and earlier pairs. If
    its second half is shorter, the last character repeats. A first operand that reads as a range is
    one, so write `xlate 1-* 0-9 #`.

    Syntax:
        XLATE [iranges] [{UPper, LOWer}] [xrange xrange]...

    Example:
        literal fig 42| xlate upper 0-9 #
        => FIG ##
    """
    if table not in ("upper", "lower", None):
        raise ValueError(f'the table must be "upper" or "lower", not {table!r}')
    mapping: dict[int, str] = _CaseTable(getattr(str, table)) if table else {}
    for old, new in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not new:
            raise ValueError(f"there is nothing to translate {old!r} to")
        mapping.update(zip(map(ord, old), new.ljust(len(old), new[-1]), strict=False))

    def translating(part: Range) -> Edit:
        code = Code()
        method = f"translate({code.constant(mapping)})" if pairs else f"{table or 'upper'}()"
        return editing(code, part, lambda text: f"{text}.{method}")

    edits = [translating(part) for part in as_ranges(within)]

    def in_turn(record: str) -> str:
        for edit in edits:
            record = edit(record)
        return record

    return Map(edits[0] if len(edits) == 1 else in_turn)


class _CaseTable(dict[int, str]):
    """A table for `str.translate` that changes the case of whatever it does not list."""

    def __init__(self, convert: Edit) -> None:
        self._convert = convert

    def __missing__(self, code: int) -> str:
        self[code] = self._convert(chr(code))
        return self[code]


def _insert_operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "text": require_string(scanner),
        "after": scanner.keyword("BEFORE", "AFTER") == "after",
        "at": read_range(scanner),
    }


@builtin("INSERT", operands=_insert_operands, reusable=True, gives=(str,))
@for_text
def insert(text: str, at: RangeLike | None = None, *, after: bool = False) -> Map[str, str]:
    """Add a string before or after a range, by default the whole record.

    Syntax:
        INSERT dstring [{BEFORE, AFTER}] [irange]

    Example:
        literal fig lime| insert /,/ after w1
        => fig, lime
    """
    code = Code()
    new = code.constant(text)
    return Map(
        editing(code, as_range(at), lambda old: f"{old} + {new}" if after else f"{new} + {old}")
    )


@builtin("REVERSE", reusable=True, gives=(str,))
@for_text
def reverse() -> Map[str, str]:
    """Reverse the characters of each record.

    Example:
        literal lemon| reverse
        => nomel
    """
    return Map(inline("{record}[::-1]"))


def _pad_operands(scanner: Scanner) -> dict[str, Any]:
    left, width, modulo = scanner.keyword("Right", "Left") == "left", scanner.integer(), None
    if scanner.keyword("MODULO"):
        modulo, width = width or 0, scanner.integer()
    width = scanner.require(width, "a length")
    return {"width": width, "fill": scanner.character() or " ", "left": left, "modulo": modulo}


@builtin("PAD", operands=_pad_operands, reusable=True, gives=(str,))
@for_text
def pad(
    width: int, fill: str = " ", *, left: bool = False, modulo: int | None = None
) -> Map[str, str]:
    """Extend short records to a length. No record is shortened.

    `k MODULO` extends each to the nearest length that is `k` more than a multiple of `n`.

    Syntax:
        PAD [{Right, Left}] [[k] MODULO] n [xorc]

    Example:
        literal 42| pad left 5 0
        => 00042
    """
    check_character(fill, "the pad")
    check_number(width, "the length", 0 if modulo is None else 1, MAX_WIDTH)
    check_number(modulo or 0, "the offset")
    length = "{width}" if modulo is None else "len({record}) + ({k} - len({record})) % {width}"
    padded = f"{RECORD}.{'rjust' if left else 'ljust'}({length}, {{fill}})"
    return Map(inline(padded, width=width, fill=fill, k=modulo))


def _space_operands(scanner: Scanner) -> dict[str, Any]:
    def text(keyword: str) -> str:
        if scanner.keyword(keyword):
            return require_string(scanner)
        found = scanner.character() or read_string(scanner)
        return " " if found is None else found

    count = scanner.integer()
    return {
        "count": 1 if count is None else count,
        "joint": text("STRing"),
        "delimiters": text("ANYof"),
    }


@builtin("SPACE", operands=_space_operands, reusable=True, gives=(str,))
@for_text
def space(count: int = 1, joint: str = " ", delimiters: str = " ") -> Map[str, str]:
    """Remove delimiters from both ends, and turn each inner run of them into `n` joints.

    The joint comes first and the delimiters second. Both are a blank by default.

    Syntax:
        SPACE [{1, n}] [{xorc, [STRing] dstring} [{xorc, [ANYof] dstring}]]

    Example:
        literal  fig   lime | space 1 -
        => fig-lime
    """
    check_number(count, "the count", most=MAX_WIDTH // max(len(joint), 1))
    if not delimiters:
        raise ValueError("there must be at least one delimiter")
    code = Code()
    if len(delimiters) == 1:
        found = f"filter(None, {RECORD}.split({code.constant(delimiters)}))"
    else:
        found = f"{code.constant(re.compile(f'[^{re.escape(delimiters)}]+').findall)}({RECORD})"
    return Map(code.function(f"{code.constant(joint * count)}.join({found})"))


@builtin("DUPlicate", operands=lambda scanner: {"copies": read_count(scanner, 1)})
def duplicate(copies: int | None = 1) -> Expand[T, T]:
    """Write each record and `n` further copies: never for -1, and without end for `*` or None.

    Syntax:
        DUPlicate [{1, n, *, -1}]

    Example:
        literal fig| duplicate
        => fig
        => fig
    """
    if copies is None:
        return Expand(repeat)
    check_number(copies, "the number of copies", -1, maxsize - 1)
    if 0 <= copies < 4:
        return Expand(inline("{record}, " * (copies + 1)))
    return Expand(inline("{repeat}({record}, {times})", repeat=repeat, times=copies + 1))
