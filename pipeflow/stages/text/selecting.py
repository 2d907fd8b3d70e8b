"""Stages that select a record by the text in it.

A selected record goes to output 0. Any other goes to output 1, or is dropped if that is
unconnected.
"""

import re
from typing import Any

from ...extend import Scanner, Select, builtin
from ...extend.operands import (
    RECORD,
    Code,
    RangeLike,
    RangesLike,
    Target,
    as_range,
    as_ranges,
    compile_pattern,
    read_case,
    read_range,
    read_ranges,
    read_string,
    require_string,
)
from .text_only import for_text


def containing(
    code: Code, text: Target | str, within: RangesLike | None = None, anycase: bool = False
) -> str:
    """An expression that is true of a record with `text` in one of the ranges."""
    target = text if isinstance(text, Target) else Target(text) if text else None
    parts = [part.expression(code) for part in as_ranges(within)]
    if target is None:
        return " or ".join(parts)
    if target.negated:
        raise ValueError("the target cannot be negated; use the opposite stage")
    if anycase:
        target = Target(target.text.upper(), target.any_of)
        parts = [f"{part}.upper()" for part in parts]
    if target.any_of:
        search = code.constant(re.compile(target.pattern).search)
        return " or ".join(f"{search}({part})" for part in parts)
    needle = code.constant(target.text)
    return " or ".join(f"{needle} in {part}" for part in parts)


def beginning(code: Code, text: str, anycase: bool = False) -> str:
    """An expression that is true of a record that begins with exactly `text`."""
    if anycase:
        return f"{RECORD}.upper().startswith({code.constant(text.upper())})"
    return f"{RECORD}.startswith({code.constant(text)})"


def _locate_operands(scanner: Scanner) -> dict[str, Any]:
    anycase, within = read_case(scanner), read_ranges(scanner)
    any_of = scanner.keyword("ANYof")
    text = read_string(scanner) or ""
    return {
        "text": Target(text, any_of=True) if any_of and text else text,
        "within": within,
        "anycase": anycase,
    }


@builtin("Locate", outputs=2, operands=_locate_operands, reusable=True, gives=(str,))
@for_text
def locate(
    text: Target | str = "", within: RangesLike | None = None, *, anycase: bool = False
) -> Select[str]:
    """Select the records that contain a string, wholly within one of the ranges.

    With ANYOF, any one of its characters will do. With no string, the range must merely not be
    empty: `locate 7` selects records of seven characters or more.

    Syntax:
        Locate [ANYcase] [iranges] [ANYof] [dstring]

    Example:
        literal fig lime plum| split | locate /l/
        => lime
        => plum
    """
    code = Code()
    return Select(code.function(containing(code, text, within, anycase)))


@builtin("NLOCate", outputs=2, operands=_locate_operands, reusable=True, gives=(str,))
@for_text
def nlocate(
    text: Target | str = "", within: RangesLike | None = None, *, anycase: bool = False
) -> Select[str]:
    """Select the records that `locate` would not.

    Syntax:
        NLOCate [ANYcase] [iranges] [ANYof] [dstring]

    Example:
        literal fig lime plum| split | nlocate /l/
        => fig
    """
    code = Code()
    return Select(code.function(f"not ({containing(code, text, within, anycase)})"))


def _finding(pattern: str, anycase: bool, *, negated: bool = False) -> Select[str]:
    code = Code()
    if " " in pattern:
        wild = ".".join(re.escape(part.replace("_", " ")) for part in pattern.split(" "))
        test = f"{code.constant(compile_pattern(wild, anycase).match)}({RECORD})"
    else:
        test = beginning(code, pattern.replace("_", " "), anycase)
    return Select(code.function(f"not {test}" if negated else test))


def _find_operands(scanner: Scanner) -> dict[str, Any]:
    return {"pattern": scanner.rest()}


def _strfind_operands(scanner: Scanner) -> dict[str, Any]:
    return {"anycase": read_case(scanner), "pattern": require_string(scanner)}


@builtin("FIND", outputs=2, operands=_find_operands, reusable=True, gives=(str,))
@for_text
def find(pattern: str = "", *, anycase: bool = False) -> Select[str]:
    """Select the records that begin with a pattern.

    A blank in it matches any one character, and `_` matches a blank. Blanks before the next stage
    separator are part of it.

    Syntax:
        FIND [text]

    Example:
        literal fig lime plum| split | find  i
        => fig
        => lime
    """
    return _finding(pattern, anycase)


@builtin("NFIND", outputs=2, operands=_find_operands, reusable=True, gives=(str,))
@for_text
def nfind(pattern: str = "", *, anycase: bool = False) -> Select[str]:
    """Select the records that `find` would not.

    Syntax:
        NFIND [text]

    Example:
        literal fig lime| split | nfind li
        => fig
    """
    return _finding(pattern, anycase, negated=True)


@builtin("STRFIND", outputs=2, operands=_strfind_operands, reusable=True, gives=(str,))
@for_text
def strfind(pattern: str, *, anycase: bool = False) -> Select[str]:
    """`find`, with the pattern as a delimited string.

    Syntax:
        STRFIND [ANYcase] dstring

    Example:
        literal Fig lime| split | strfind anycase /f/
        => Fig
    """
    return _finding(pattern, anycase)


@builtin("STRNFIND", outputs=2, operands=_strfind_operands, reusable=True, gives=(str,))
@for_text
def strnfind(pattern: str, *, anycase: bool = False) -> Select[str]:
    """`nfind`, with the pattern as a delimited string.

    Syntax:
        STRNFIND [ANYcase] dstring

    Example:
        literal Fig lime| split | strnfind anycase /f/
        => lime
    """
    return _finding(pattern, anycase, negated=True)


def _verify_operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "anycase": read_case(scanner),
        "within": read_range(scanner),
        "characters": require_string(scanner),
    }


@builtin("VERIFY", outputs=2, operands=_verify_operands, reusable=True, gives=(str,))
@for_text
def verify(
    characters: str, within: RangeLike | None = None, *, anycase: bool = False
) -> Select[str]:
    """Select the records whose range has only the given characters. An empty range passes.

    Syntax:
        VERIFY [ANYcase] [irange] dstring

    Example:
        literal 101 102| split | verify /01/
        => 101
    """
    code = Code()
    part = as_range(within).expression(code)
    if anycase:
        part, characters = f"{part}.upper()", characters.upper()
    return Select(code.function(f"not {part}.lstrip({code.constant(characters)})"))
