"""Stages that use Python's regular expressions."""

import re
from typing import Any

from ...extend import Placed, Scanner, Select, builtin
from ...extend.operands import RangesLike, as_ranges, read_case, read_ranges, require_string
from .changing import read_change, searching, substituting
from .text_only import for_text


def _compiled(pattern: str | re.Pattern[str], anycase: bool) -> re.Pattern[str]:
    text, flags = (pattern, 0) if isinstance(pattern, str) else (pattern.pattern, pattern.flags)
    try:
        return re.compile(text, flags | re.IGNORECASE * anycase)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the regular expression is not valid: {error}") from None


def _grep_operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "anycase": read_case(scanner),
        "within": read_ranges(scanner),
        "pattern": require_string(scanner),
    }


@builtin("GREP", "REGEX", outputs=2, operands=_grep_operands, gives=(str,))
@for_text
def grep(
    pattern: str | re.Pattern[str], within: RangesLike | None = None, *, anycase: bool = False
) -> Select[str]:
    """Select the records in which a Python regular expression finds a match, within one range.

    Write `||` for the expression's `|`, and `not grep` for the opposite selection.

    Syntax:
        GREP [ANYcase] [iranges] dstring

    Example:
        literal fig lime plum| split | grep /^f||m$/
        => fig
        => plum
    """
    return Select(searching(_compiled(pattern, anycase), as_ranges(within)))


@builtin("REPLACE", outputs=2, operands=read_change, gives=(str,))
@for_text
def replace(
    old: str | re.Pattern[str],
    new: str,
    within: RangesLike | None = None,
    *,
    count: int | None = None,
    anycase: bool = False,
) -> Placed[str, str]:
    r"""`change`, for a Python regular expression. The new string may name its groups, as `\1` does.

    Syntax:
        REPLACE [ANYcase] [iranges] {/old/new/, dstring dstring} [{*, n}]

    Example:
        literal fig=12| replace /(\w+)=(\d+)/\2 \1s/
        => 12 figs
    """
    pattern = _compiled(old, anycase)
    try:
        pattern.sub(new, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"the new string is not valid: {error}") from None
    return substituting(pattern, new, as_ranges(within), count)
