"""Stages that order records, find the ones that repeat, and count them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Final, Literal, TypeVar, get_args

from ...extend import IO, Delay, Fold, Placed, Scanner, Select, Traffic, Work, builtin, inline
from ...extend.operands import (
    WHOLE,
    Code,
    KeyFunction,
    KeyLike,
    Range,
    SortKey,
    SortKeyLike,
    as_sort_keys,
    match_key,
    order_key,
    read_comparison,
    read_order,
    read_ranges,
    sort_value,
)
from .text_only import OnText
from .two_outputs import LateSelection, Outputs, Reject, Verdicts, undelayed_with_stream_1

T = TypeVar("T")

Keep = Literal["last", "first", "singles", "multiple", "pairwise"]
Total = Literal["characters", "words", "lines", "minline", "maxline"]

_NOTHING: Final[Any] = object()


def _sort_operands(scanner: Scanner) -> dict[str, Any]:
    mode = scanner.keyword("COUNT", "UNIQue")
    return read_order(scanner) | ({mode: True} if mode else {})


@builtin("SORT", selects=True, operands=_sort_operands, delay=Delay.ALL, traffic=Traffic("sort"))
def sort(
    key: SortKeyLike | Sequence[SortKeyLike] | None = None,
    *,
    descending: bool = False,
    unique: bool = False,
    count: bool = False,
    numeric: bool = False,
    pad: str | None = None,
    anycase: bool = False,
) -> Work[T, T]:
    """Read everything, and write it in order of its keys, major key first.

    Characters are compared, unless a key is NUMERIC. Then the number with which it begins is, such
    as -1.5 or 2e6, and a key that begins with none fails the stage. NUMERIC before the ranges holds
    for them all.

    Records with equal keys stay in order. UNIQUE keeps only the first of them; so does COUNT, which
    prefixes how many there were, in 10 columns. From Python, a key may also be a function of the
    record.

    Syntax:
        SORT [{COUNT, UNIQue}] [padding] [ANYcase] [NUMeric] {order, {irange order [padding]}...}
        order: [NUMeric] [{Ascending, Descending}]

    Example:
        literal plum fig lime fig| split | sort unique descending
        => plum
        => lime
        => fig
    """
    keys = as_sort_keys(key, descending=descending, pad=pad, numeric=numeric)
    work = _sorting(keys, unique, count, anycase)
    return OnText(work) if any(_cuts_text(each.by) for each in keys) else work


def _cuts_text(key: object) -> bool:
    return isinstance(key, str | Range) and key != WHOLE


def _sorting(keys: list[SortKey], unique: bool, count: bool, anycase: bool) -> Fold[Any, Any]:
    # Stable passes from the minor key to the major one: each compares plain values, in C.
    passes = [
        (order_key([replace(each, descending=False)], anycase=anycase), each.descending)
        for each in reversed(keys)
    ]
    is_plain = not anycase and keys == [SortKey(descending=keys[0].descending)]

    def ordered(records: list[Any]) -> list[Any]:
        for value, reverse in passes:
            records.sort(key=None if is_plain else value, reverse=reverse)
        return records

    if not (unique or count):
        return Fold([], inline("{total}.append({record}) or {total}"), ordered)
    code = Code()
    values = [sort_value(code, each, anycase) for each in keys]
    identity = f"({', '.join(values)})"
    identify = code.function(identity)
    if not count:
        keep = f"({{total}}.setdefault({identity}, {{record}}), {{total}})[1]"
        return Fold({}, code.function(keep), lambda firsts: ordered(list(firsts.values())))

    def tally(found: dict[Any, list[Any]], record: Any) -> dict[Any, list[Any]]:
        if entry := found.get(value := identify(record)):
            entry[1] += 1
        else:
            found[value] = [record, 1]
        return found

    def counted(found: dict[Any, list[Any]]) -> Iterable[Any]:
        firsts = ordered([entry[0] for entry in found.values()])
        return (f"{found[identify(record)][1]:10}{record}" for record in firsts)

    return Fold({}, tally, counted)


def _unique_operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "count": bool(scanner.keyword("COUNT")),
        **read_comparison(scanner),
        "key": read_ranges(scanner),
        "keep": scanner.keyword("LAST", "FIRST", "SINGLEs", "MULTiple", "PAIRwise") or "last",
    }


def _unique_delay(key: object = None, *, keep: Keep = "last", **options: Any) -> Delay:
    return {"first": Delay.NONE, "pairwise": Delay.MAYBE_ONE}.get(keep, Delay.ONE)


@builtin(
    "UNIQue",
    selects=True,
    positional=True,
    outputs=2,
    operands=_unique_operands,
    delay=_unique_delay,
)
def unique(
    key: KeyLike | None = None,
    *,
    keep: Keep = "last",
    count: bool = False,
    pad: str | None = None,
    anycase: bool = False,
) -> Work[T, T]:
    """Select from each run of adjacent records with equal keys. The rest go to output 1.

    LAST or FIRST selects that member; SINGLES, runs of one; MULTIPLE, all of each longer run.
    PAIRWISE takes records two by two, and selects both if they differ. COUNT prefixes each record's
    place in its run, in 10 columns. FIRST alone does not delay the record.

    Syntax:
        UNIQue [COUNT] [padding] [ANYcase] [iranges] [{LAST, FIRST, SINGLEs, MULTiple, PAIRwise}]

    Example:
        literal fig fig lime fig| split | unique
        => fig
        => lime
        => fig
    """
    if keep not in get_args(Keep):
        raise ValueError(f"keep must be one of {', '.join(get_args(Keep))}, not {keep!r}")
    value = match_key(key, pad=pad, anycase=anycase)
    if keep == "pairwise":
        return LateSelection(lambda reject: _pairs(value, count, reject))
    if keep != "first":
        return LateSelection(lambda reject: _runs(value, keep, count, reject))
    latest, place = _NOTHING, 0

    def is_first(record: Any) -> bool:
        nonlocal latest, place
        previous, latest = latest, value(record)
        place = place + 1 if latest == previous else 1
        return place == 1

    async def numbered(io: IO[Any, Any]) -> None:
        outputs = Outputs(io)
        async for record in io:
            stream = 0 if is_first(record) else 1
            await outputs.write(f"{place:10}{record}", stream)

    return numbered if count else Select(is_first)


def _runs(value: KeyFunction, keep: Keep, count: bool, reject: Reject) -> Verdicts[Any]:
    # Whether to select a record that is followed by its like, is alone, or ends a longer run.
    inner, alone, last = keep == "multiple", keep != "multiple", keep != "singles"
    held = held_value = _NOTHING
    place = 0

    def add(record: Any) -> Sequence[Any]:
        nonlocal held, held_value, place
        previous, previous_value = held, held_value
        held, held_value = record, value(record)
        if count:
            previous = f"{place:10}{previous}"
        if not place:
            place = 1
            return ()
        if held_value == previous_value:
            selected, place = inner, place + 1
        else:
            selected, place = alone if place == 1 else last, 1
        return (previous,) if selected else reject(previous)

    def finish() -> Sequence[Any]:
        if not place:
            return ()
        record = f"{place:10}{held}" if count else held
        return (record,) if (alone if place == 1 else last) else reject(record)

    return add, finish


def _pairs(value: KeyFunction, count: bool, reject: Reject) -> Verdicts[Any]:
    held: list[Any] = []

    def add(second: Any) -> Sequence[Any]:
        if not held:
            held.append(second)
            return ()
        first = held.pop()
        alike = value(first) == value(second)
        if count:
            first, second = f"{1:10}{first}", f"{1 + alike:10}{second}"
        return reject(first) + reject(second) if alike else (first, second)

    return add, lambda: [f"{1:10}{odd}" if count else odd for odd in held]


_NO_MINIMUM: Final = 2**31 - 1
# What each total starts from, and the expression that takes one more record into it.
_TOTALS: Final[dict[str, tuple[int, str]]] = {
    "characters": (0, "TOTAL + len({record})"),
    "words": (0, "TOTAL + len(_w := {record}.split(' ')) - _w.count('')"),
    "lines": (0, "TOTAL + 1"),
    "minline": (_NO_MINIMUM, "(TOTAL if len({record}) > TOTAL else len({record}))"),
    "maxline": (0, "(TOTAL if len({record}) < TOTAL else len({record}))"),
}
_SYNONYMS: Final = {"chars": "characters", "bytes": "characters", "records": "lines"}


def _count_operands(scanner: Scanner) -> dict[str, Any]:
    spellings = "CHARACTErs", "CHARS", "BYTES", "WORDS", "LINES", "RECORDS", "MINline", "MAXline"
    totals = []
    while word := scanner.keyword(*spellings):
        totals.append(_SYNONYMS.get(word, word))
    if not totals:
        raise scanner.expected("CHARACTERS, WORDS, LINES, MINLINE or MAXLINE")
    return {"totals": totals}


@builtin(
    "COUNT",
    positional=True,
    outputs=2,
    operands=_count_operands,
    delay=Delay.ALL,
    delay_at=undelayed_with_stream_1,
    traffic=Traffic("count", originates=True),
)
def count(totals: Total | Sequence[Total] = "lines") -> Placed[Any, str]:
    """Write one record of totals at end of file, always in the order in which they are listed here.

    If stream 1 is defined, the totals go there, and the records pass to output 0 without delay.

    Syntax:
        COUNT {CHARACTErs, WORDS, LINES, MINline, MAXline}...

    Example:
        literal fig and lime| count lines words
        => 3 1
    """
    wanted = {totals} if isinstance(totals, str) else set(totals)
    if not wanted or not wanted <= _TOTALS.keys():
        raise ValueError(f"the totals are {', '.join(_TOTALS)}, not {totals!r}")
    starts, steps = zip(*(_TOTALS[name] for name in _TOTALS if name in wanted), strict=True)
    several = len(steps) > 1
    each = (
        step.replace("TOTAL", "{total}" + (f"[{number}]" if several else ""))
        for number, step in enumerate(steps)
    )
    start, add = starts if several else starts[0], inline(", ".join(each))

    def report(total: Any) -> list[str]:
        return [" ".join(map(str, total)) if several else str(total)]

    async def alongside(io: IO[Any, str]) -> None:
        outputs, total = Outputs(io), start
        async for record in io:
            total = add(total, record)
            await outputs.write(record, 0)
        io.sever_output(0)
        await outputs.write(report(total)[0], 1)

    work = Placed(lambda place: alongside if place.streams > 1 else Fold(start, add, report))
    return work if wanted == {"lines"} else OnText(work)
