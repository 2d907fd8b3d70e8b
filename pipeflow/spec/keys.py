"""Keys: what `sort`, `unique`, `lookup` and their kin compare, with padding, case and direction."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from ..graph.steps import require_plain
from .expression import Code
from .ranges import MAX_RANGES, WHOLE, Range, RangeReader, RangesLike, as_range, as_ranges
from .scanner import Scanner
from .strings import check_character, read_case, read_padding

# "1,234" and "1.2.3" begin with no one number.
_NUMBER = re.compile(
    r"\s*([+-]?(?:[0-9]++(?>\.[0-9]++)?+|\.[0-9]++)(?>[eE][+-]?[0-9]{1,9}\b)?+)(?![.,][0-9])"
)

KeyFunction = Callable[[Any], Any]
KeyLike = RangesLike | KeyFunction


@dataclass(frozen=True)
class SortKey:
    """One key of an order. `pad` extends the shorter of two values before they are compared.

    With `numeric`, the numbers with which the values begin are compared instead.
    """

    by: Range | str | KeyFunction = WHOLE
    descending: bool = False
    pad: str | None = None
    numeric: bool = False


SortKeyLike = SortKey | Range | str | KeyFunction


def read_comparison(scanner: Scanner) -> dict[str, Any]:
    """`[padding] [case]`, in either order, as the arguments `pad` and `anycase`."""
    anycase = read_case(scanner)
    return {"pad": read_padding(scanner), "anycase": anycase or read_case(scanner)}


def read_order(scanner: Scanner) -> dict[str, Any]:
    """`[padding] [case] {[direction], irange [direction] [padding]...}`, as `key` and `anycase`."""
    comparison = read_comparison(scanner)
    reader, all_numeric = RangeReader(scanner), bool(scanner.keyword("NUMeric"))

    def key(by: Range) -> SortKey:
        numeric = bool(scanner.keyword("NUMeric"))
        descending = scanner.keyword("Ascending", "Descending") == "descending"
        numeric = numeric or bool(scanner.keyword("NUMeric")) or all_numeric
        padded = scanner.peek_word().upper() in ("PAD", "NOPAD")
        pad = read_padding(scanner) if padded else comparison["pad"]
        return SortKey(by, descending, pad, numeric)

    keys = []
    while by := reader.one():
        keys.append(key(by))
    return {"key": keys or [key(WHOLE)], "anycase": comparison["anycase"]}


def as_sort_keys(
    given: SortKeyLike | Sequence[SortKeyLike] | None,
    *,
    descending: bool = False,
    pad: str | None = None,
    numeric: bool = False,
) -> list[SortKey]:
    """Keys from Python, major first. `descending` reverses them all, and `pad` is their default."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        given = [WHOLE if given is None else given]
    if len(given) > MAX_RANGES:
        raise ValueError(f"there are more than {MAX_RANGES} keys")
    keys = [key if isinstance(key, SortKey) else SortKey(key) for key in given or [WHOLE]]
    return [
        SortKey(k.by, k.descending != descending, k.pad or pad, k.numeric or numeric) for k in keys
    ]


def key_expression(
    code: Code, key: KeyLike | None, *, pad: str | None = None, anycase: bool = False
) -> str:
    """An expression whose values are equal for records that match. They can be hashed."""
    parts: Sequence[Range | KeyFunction] = [key] if callable(key) else as_ranges(key)
    values = [comparable(code, _value(code, part), pad, anycase) for part in parts]
    return values[0] if len(values) == 1 else f"({', '.join(values)})"


def match_key(key: KeyLike | None, *, pad: str | None = None, anycase: bool = False) -> KeyFunction:
    """`key_expression` as a function of the record."""
    code = Code()
    return code.function(key_expression(code, key, pad=pad, anycase=anycase))


def order_key(keys: Sequence[SortKey], *, anycase: bool = False) -> KeyFunction:
    """A function whose values compare, by `<` and `==`, as the records do under `keys`."""
    code = Code()
    values = []
    for key in keys:
        value = sort_value(code, key, anycase, ordered=True)
        values.append(f"{code.constant(_Reversed)}({value})" if key.descending else value)
    return code.function(values[0] if len(values) == 1 else f"({', '.join(values)})")


def sort_value(code: Code, key: SortKey, anycase: bool, *, ordered: bool = False) -> str:
    """An expression for what `key` compares, whatever its direction."""
    value = _value(code, key.by)
    if key.numeric:
        return f"{code.constant(_leading_number)}({value})"
    return comparable(code, value, key.pad, anycase, ordered=ordered)


def _leading_number(value: Any) -> Any:
    if isinstance(value, str):
        if value.isdecimal() and len(value) < 100:
            return int(value)
        if match := _NUMBER.match(value):
            return Decimal(match[1])  # a float would make long numbers equal
        raise ValueError(
            f"{value[:40]!r} does not begin with a plain number, such as 1234.5. "
            'Give the range that has the number, or "drop" a heading first'
        )
    if isinstance(value, Real | Decimal):
        return value
    raise TypeError(f'a {type(value).__name__} is not a number: put "field NAME" first')


def comparable(
    code: Code, text: str, pad: str | None, anycase: bool, *, ordered: bool = False
) -> str:
    """The expression `text`, made fit to test for equality or, if `ordered`, for order too."""
    if anycase:
        text = f"{text}.upper()"
    if pad is None:
        return text
    check_character(pad, "the pad")
    pad = pad.upper()[0] if anycase else pad
    if ordered:
        return f"{code.constant(_padded_order(pad))}({text})"
    return f"{text}.rstrip({code.constant(pad)})"


def _value(code: Code, by: Range | str | KeyFunction) -> str:
    require_plain(by, "a key")
    return f"{code.constant(by)}({{record}})" if callable(by) else as_range(by).expression(code)


def _padded_order(pad: str) -> Callable[[str], str]:
    """Recodes text so that it sorts as it would with endless padding.

    Each pad character is followed by a mark for what ends its run: something lower than the pad,
    nothing at all, or something higher.
    """
    lower, endless, higher = pad + "\0", pad + "\1", pad + "\2"
    runs = re.compile(f"({re.escape(pad)}+)(.)", re.DOTALL)

    def mark(run: re.Match[str]) -> str:
        return (lower if run[2] < pad else higher) * len(run[1]) + run[2]

    def recode(text: str) -> str:
        text = text.rstrip(pad)
        if pad not in text:
            return text + endless
        if pad == " " and text.isprintable():
            return text.replace(pad, higher) + endless
        return runs.sub(mark, text) + endless

    return recode


class _Reversed:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __lt__(self, other: "_Reversed") -> Any:
        return other.value < self.value

    def __eq__(self, other: Any) -> Any:
        return self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)
