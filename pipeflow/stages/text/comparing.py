"""Stages that select a record by a condition."""

from typing import Any

from ...extend import Scanner, Select, Traffic, Work, builtin
from ...extend.operands import (
    Condition,
    RangeReader,
    check_number,
    read_comparison,
    read_comparisons,
    read_expression,
)
from .sections import grouping
from .text_only import for_text
from .two_outputs import Test, switch


def _as_test(condition: Condition, pad: str | None, anycase: bool) -> Test[str]:
    if not isinstance(condition, Condition):
        raise TypeError(f"expected a condition, from compare or contains, not {condition!r}")
    return condition.function(pad=pad, anycase=anycase)


def _pick_operands(scanner: Scanner) -> dict[str, Any]:
    operands, ranges = read_comparison(scanner), RangeReader(scanner)
    if scanner.keyword("WHILE"):
        return operands | {"stop": ~read_comparisons(scanner, ranges)}
    for keyword, name in ("FROM", "start"), ("TO", "stop"):
        if scanner.keyword(keyword):
            operands[f"{name}_after"] = bool(scanner.keyword("AFTER"))
            operands[name] = read_comparisons(scanner, ranges)
    if "stop" in operands:
        return operands
    if "start" not in operands:
        return operands | {"condition": read_comparisons(scanner, ranges)}
    if scanner.keyword("COUNT"):
        operands["count"] = scanner.require(scanner.integer(), "a number of records")
    return operands


def _pick_traffic(
    *_: object, start: object = None, stop: object = None, count: object = None, **options: object
) -> Traffic:
    if (start is None) != (stop is None) and count is None:
        return Traffic("switch", first=int(stop is None))
    return Traffic("either")


@builtin("PICK", outputs=2, operands=_pick_operands, gives=(str,), traffic=_pick_traffic)
@for_text
def pick(
    condition: Condition | None = None,
    *,
    start: Condition | None = None,
    start_after: bool = False,
    stop: Condition | None = None,
    stop_after: bool = False,
    count: int | None = None,
    pad: str | None = None,
    anycase: bool = False,
) -> Work[str, str]:
    """Select records by comparing ranges and strings.

    `==`, `/==`, `<<`, `<<=`, `>>` and `>>=` compare text. `=`, `/=`, `<`, `<=`, `>` and `>=`
    compare numbers, and anything else there is an error. `¬` or a backslash may stand for `/`. FROM
    selects from the first hit on, TO up to it, and WHILE up to the first miss. AFTER moves the
    boundary past the hit. FROM with TO or COUNT selects groups, which can recur.

    From Python: `pick(compare(words(2), ">", 9))`, or `start=` and `stop=` for FROM and TO.

    Syntax:
        PICK [padding] [ANYcase] [{FROM [AFTER], TO [AFTER], WHILE}] test
        PICK [padding] [ANYcase] FROM [AFTER] test {TO [AFTER] test, COUNT n}
        test: {irange, dstring} operator {irange, dstring} [{AND, OR} test]

    Example:
        literal fig 12,lime 7| split , | pick w2 > /9/
        => fig 12
    """

    def test(condition: Condition) -> Test[str]:
        return _as_test(condition, pad, anycase)

    if (condition is None) == (start is None and stop is None):
        raise ValueError("give either a condition, or where to start or stop")
    if count is not None and (start is None or stop is not None):
        raise ValueError("a count needs a start, and no stop")
    if (start_after and start is None) or (stop_after and stop is None):
        raise ValueError("start_after needs a start, and stop_after a stop")
    if start is None:
        if stop is not None:
            return switch(test(stop), first=0, inclusive=stop_after)
        assert condition is not None
        return Select(test(condition))
    closes: Test[str] | int
    if stop is not None:
        closes = test(stop)
    elif count is not None:
        check_number(count, "the count", 1)
        closes = count - (not start_after)
    else:
        return switch(test(start), first=1, inclusive=start_after)
    return grouping(
        test(start),
        closes,
        with_opening=not start_after,
        with_closing=stop_after,
        reopens=not stop_after,
    )


@builtin(
    "ALL", outputs=2, operands=lambda scanner: {"condition": read_expression(scanner)}, gives=(str,)
)
@for_text
def all_(condition: Condition, *, anycase: bool = False) -> Select[str]:
    """Select the records that contain a combination of strings.

    The operators are `¬` or `^` (not), `&` (and) and `!` (or), binding in that order.

    From Python: `all_(contains("a") & ~contains("b"))`.

    Syntax:
        ALL expression

    Example:
        literal fig lime plum| split | all /i/ & ^/m/ ! /u/
        => fig
        => plum
    """
    return Select(_as_test(condition, None, anycase))
