"""Stages that make one record of several."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from sys import maxsize
from typing import Any, Final, Literal

from ...extend import (
    IO,
    Delay,
    EndOfFile,
    Fold,
    Map,
    Place,
    Placed,
    Regroup,
    Scanner,
    SpecError,
    Traffic,
    Work,
    builtin,
    inline,
)
from ...extend.operands import (
    Code,
    RangeLike,
    Target,
    check_number,
    read_case,
    read_count,
    read_range,
    read_string,
    require_string,
)
from .selecting import containing
from .text_only import for_text
from .two_outputs import undelayed_with_stream_1

Merge = Callable[[list[str]], str]


def _read_grouping(scanner: Scanner) -> dict[str, Any]:
    if scanner.keyword("KEYLENgth"):
        return {"key_length": scanner.require(scanner.integer(), "the length of the key")}
    return {"further": read_count(scanner, 1)}


def _grouping_delay(further: int | None, key_length: int | None, limit: int | None) -> Delay:
    if key_length is None and further == 0:
        return Delay.NONE
    return Delay.ALL if (further, key_length, limit) == (None, None, None) else Delay.SOME


def grouped(
    merge: Merge,
    further: int | None,
    key_length: int | None = None,
    room: int = maxsize,
    joint: int = 0,
) -> Work[str, str]:
    """Merges groups of records. A group has at most `room` characters, with `joint` between each.

    With a key, only the first record of a group keeps it.
    """
    check_number(further or 0, "the number of records", most=maxsize - 1)
    check_number(key_length or 0, "the length of the key")
    if key_length is not None and further != 1:
        raise ValueError("give a number of records or the length of a key, not both")
    size = maxsize if further is None or key_length is not None else further + 1
    group: list[str] = []
    key, length, skip = "", 0, key_length or 0

    def flush() -> Sequence[str]:
        if not group:
            return ()
        merged = merge(group)
        group.clear()
        return (merged,)

    def add(record: str) -> Sequence[str]:
        nonlocal key, length
        length += joint + len(record) - skip
        if group and length <= room and record[:skip] == key:
            group.append(record[skip:])
            return flush() if len(group) == size else ()
        done = flush()
        group.append(record)
        key, length = record[:skip], len(record)
        return done

    if size == 1:
        return Map(inline("{merge}([{record}])", merge=merge))
    if key_length is not None or room != maxsize:
        return Regroup(add, flush, group.__len__)
    if further is None:
        return Fold(group, inline("{total}.append({record}) or {total}"), lambda _: flush())
    counted = "() if {group}.append({record}) or len({group}) < {size} else {flush}()"
    return Regroup(inline(counted, group=group, size=size, flush=flush), flush, group.__len__)


def _join_operands(scanner: Scanner) -> dict[str, Any]:
    operands = {"count": bool(scanner.keyword("COUNT")), **_read_grouping(scanner)}
    if (limit := scanner.integer()) is None:
        operands["joint"] = read_string(scanner) or ""
        operands["terminate"] = bool(scanner.keyword("TERMinate"))
        limit = scanner.integer()
    return operands | {"limit": limit}


def _join_delay(further: int | None = 1, joint: str = "", **options: Any) -> Delay:
    return _grouping_delay(further, options.get("key_length"), options.get("limit"))


@builtin("JOIN", operands=_join_operands, delay=_join_delay, gives=(str,))
@for_text
def join(
    further: int | None = 1,
    joint: str = "",
    *,
    key_length: int | None = None,
    terminate: bool = False,
    limit: int | None = None,
    count: bool = False,
) -> Work[str, str]:
    """Append `n` further records to each first one; `*`, or None, takes them all.

    The string goes between them, and with TERMINATE at the end too. KEYLENGTH joins runs that
    agree in their first columns, and keeps that key once. A record that would take the result past
    `max` characters starts a new one. COUNT prefixes how many were joined, in 10 columns.

    Syntax:
        JOIN [COUNT] [{1, n, *, KEYLENgth k}] [dstring [TERMinate]] [max]

    Example:
        literal fig lime plum| split | join 1 /, /
        => fig, lime
        => plum
    """
    check_number(limit or 0, "the greatest length")
    end = joint * terminate

    def decorated(group: list[str]) -> str:
        text = joint.join(group) + end
        return f"{len(group):10}{text}" if count else text

    room = maxsize if limit is None else limit - len(end)
    merge = decorated if end or count else joint.join
    return grouped(merge, further, key_length, room, len(joint))


def _joincont_operands(scanner: Scanner) -> dict[str, Any]:
    operands: dict[str, Any] = {
        "anycase": read_case(scanner),
        "negated": bool(scanner.keyword("NOT")),
    }
    where = scanner.keyword("TRAILING", "LEADING", "RANGE")
    if where == "range":
        operands["within"] = scanner.require(read_range(scanner), "a range")
    operands |= {"leading": where == "leading", "delay": bool(scanner.keyword("DELAY"))}
    any_of, mark = scanner.keyword("ANYof"), require_string(scanner)
    return operands | {
        "mark": Target(mark, any_of=True) if any_of and mark else mark,
        "keep": bool(scanner.keyword("KEEP")),
        "joint": read_string(scanner) or "",
    }


@builtin("JOINCONT", operands=_joincont_operands, delay=Delay.SOME, gives=(str,))
@for_text
def joincont(
    mark: Target | str,
    joint: str = "",
    *,
    leading: bool = False,
    within: RangeLike | None = None,
    negated: bool = False,
    keep: bool = False,
    delay: bool = False,
    anycase: bool = False,
) -> Regroup[str, str]:
    """Join continued lines.

    A record that ends in the mark, or has it in the RANGE, takes on the next. With LEADING, one
    that starts with it is added to the one before. NOT inverts the test. The mark is deleted unless
    KEEP, RANGE or NOT is given, and the second string goes in at each joint. DELAY keeps a finished
    record until the next arrives.

    Syntax:
        JOINCONT [ANYcase] [NOT] [{TRAILING, LEADING, RANGE irange}] [DELAY]
                 [ANYof] dstring [KEEP] [dstring]

    Example:
        literal fig+ lime plum| split | joincont /+/ / /
        => fig lime
        => plum
    """
    if leading and within is not None:
        raise ValueError("the mark is either leading or within a range, not both")
    if not isinstance(mark, Target):
        mark = Target(mark)
    width = 1 if mark.any_of else len(mark.text)
    edge = f"1.{width}" if leading else f"-{width};-1"
    code = Code()
    test = containing(code, Target(mark.text, mark.any_of), within or edge, anycase)
    negated = negated != mark.negated
    is_marked = code.function(f"not ({test})" if negated else test)
    deleted = 0 if keep or negated or within is not None else width
    rest = slice(deleted, None) if leading else slice(-deleted or None)
    group: list[str] = []
    complete = False

    def flush() -> Sequence[str]:
        done = (joint.join(group),) if group else ()
        group.clear()
        return done

    def add_leading(record: str) -> Sequence[str]:
        if group and is_marked(record):
            group.append(record[rest])
            return ()
        done = flush()
        group.append(record)
        return done

    def add_trailing(record: str) -> Sequence[str]:
        if is_marked(record):
            group.append(record[rest])
            return ()
        if not group:
            return (record,)
        group.append(record)
        return flush()

    def add_delayed(record: str) -> Sequence[str]:
        nonlocal complete
        done = flush() if complete else ()
        complete = not is_marked(record)
        group.append(record if complete else record[rest])
        return done

    add = add_leading if leading else add_delayed if delay else add_trailing
    return Regroup(add, flush, group.__len__)


def _bitwise(operation: Callable[[int, int], int]) -> Callable[[str, str], str]:
    def merge(first: str, second: str) -> str:
        shared = min(len(first), len(second))
        # As two long numbers, so that one operation serves every column.
        left = int.from_bytes(first[:shared].encode("utf-32-be", "surrogatepass"))
        right = int.from_bytes(second[:shared].encode("utf-32-be", "surrogatepass"))
        merged = operation(left, right).to_bytes(4 * shared).decode("utf-32-be", "surrogatepass")
        return merged + first[shared:] + second[shared:]

    return merge


_COMBINATIONS: Final[dict[str, Callable[[str, str], str]]] = {
    "or": _bitwise(operator.or_),
    "and": _bitwise(operator.and_),
    "xor": _bitwise(operator.xor),
    "first": lambda first, second: first + second[len(first) :],
    "last": lambda first, second: second + first[len(second) :],
}


def _combine_operands(scanner: Scanner) -> dict[str, Any]:
    operands = _read_grouping(scanner)
    word = scanner.keyword("Or", "AND", "N", "EXClusiveor", "X", "FIRST", "LAST")
    how = scanner.require(word, "OR, AND, EXCLUSIVEOR, FIRST or LAST")
    return operands | {"how": {"n": "and", "x": "xor", "exclusiveor": "xor"}.get(how, how)}


def _combine_delay(how: str, further: int | None = 1, *, key_length: int | None = None) -> Delay:
    return _grouping_delay(further, key_length, None)


@builtin(
    "COMBINE",
    inputs=2,
    operands=_combine_operands,
    delay=_combine_delay,
    delay_at=undelayed_with_stream_1,
    gives=(str,),
    traffic=Traffic("together"),
)
@for_text
def combine(
    how: Literal["or", "and", "xor", "first", "last"],
    further: int | None = 1,
    *,
    key_length: int | None = None,
) -> Placed[str, str]:
    """Group records as `join` does, and merge each group column by column.

    A column is merged bit by bit, or taken from the first or last record that has it. A key is kept
    as it is. With input 1 defined, a group is one record from each input, and is not delayed.

    Syntax:
        COMBINE [{1, n, *, KEYLENgth k}] {Or, aNd, eXclusiveor, FIRST, LAST}

    Example:
        literal fig melon| split | combine first
        => figon
    """
    if how not in _COMBINATIONS:
        raise ValueError(f"records are combined by {', '.join(_COMBINATIONS)}, not {how!r}")
    pair, skip = _COMBINATIONS[how], key_length or 0

    def merge(group: list[str]) -> str:
        return group[0][:skip] + reduce(pair, group[1:], group[0][skip:])

    async def across(io: IO[str, str]) -> None:
        while records := await peek_each(io, (0, 1), enough=2):
            await io.output(reduce(pair, records.values()))
            for stream in records:
                io.consume(stream)

    along = grouped(merge, further, key_length)

    def choose(place: Place) -> Work[str, str]:
        if place.streams > 1 and (further != 1 or key_length is not None):
            raise SpecError("combine: with two inputs, there can be no number and no KEYLENGTH")
        return across if place.streams > 1 else along

    return Placed(choose)


async def peek_each(io: IO[str, str], streams: Sequence[int], enough: int) -> dict[int, str]:
    """A record from each of `streams` that has not ended; none at all once `enough` have."""
    records = {}
    for stream in streams:
        try:
            records[stream] = await io.peek(stream)
        except EndOfFile:
            enough -= 1
            if not enough:
                return {}
    return records
