"""Lines of JSON to values and back, with every number as it was. No I/O."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Final, Self

from .bad_rows import BadRow, OnBad, where
from .lines import FirstLine

_SURE_DIGITS: Final = 15  # Any number with no more than these comes back from a float unchanged.
_long_numbers: Final[set[int]] = set()  # the ids of those that exist


class LongNumber(float):
    """A number with more digits than a float has. It computes as a float, and prints as it was."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        _long_numbers.add(id(number))
        return number

    def __del__(self, forget: Callable[[int], None] = _long_numbers.discard) -> None:
        forget(id(self))

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self._text,)


def _number(text: str) -> float:
    number = float(text)
    if len(text) <= _SURE_DIGITS and (1e-300 < abs(number) < 1e300 or not text.strip("-0.")):
        return number
    return number if repr(number) == text else LongNumber(text)


def json_parser(
    on_bad: OnBad, place: Callable[[], tuple[int, str | None]] | None = None
) -> Callable[[Any], Sequence[Any]]:
    """Where lines are being skipped, `place()` gives the number and the file of the latest."""
    scan = json.JSONDecoder(parse_float=_number).raw_decode
    number, has_begun = 0, False
    file: str | None = None

    def parse(line: Any) -> Sequence[Any]:
        nonlocal number, file, has_begun
        number += 1
        if type(line) is FirstLine:
            number, file, has_begun = 1, line.file, False
        try:  # `loads` spends half its time on blanks and bytes that are seldom there
            value, end = scan(line)
            if end == len(line):
                has_begun = True
                return (value,)
        except (ValueError, TypeError, RecursionError):
            pass
        if not isinstance(line, str | bytes | bytearray):
            raise TypeError(f"a {type(line).__name__} is not text, so it has no JSON to read")
        if not line.strip():
            return ()
        if place is not None:
            number, file = place()
            has_begun |= number > 1
        is_first, has_begun = not has_begun, True
        try:
            return (json.loads(line, parse_float=_number),)
        except json.JSONDecodeError as error:
            fault = (
                f"is not one JSON value: {error.msg.removesuffix(' at')} at column {error.colno}"
            )
            if is_first and error.doc.lstrip()[:1] in "[{" and error.doc.rstrip()[-1] in "[{,":
                # No row of such a file is good, although some of its lines are JSON.
                raise ValueError(
                    f"{where(number, file)} begins a JSON value that goes on over several lines, "
                    "but fromjson takes one value on each line. To read the whole as one value, "
                    'put "join *" first; for the items of an array, "through jq -c .[]"'
                ) from None
        except (ValueError, RecursionError) as error:
            fault = f"cannot be read as JSON: {error}"
        text = line if isinstance(line, str) else line.decode(errors="surrogateescape")
        return on_bad(BadRow(text, number, file, fault))

    return parse


def _encoder(default: Callable[[Any], Any] | None) -> Callable[[Any], str]:
    """The library's, which left to itself spends most of its time setting up for each value."""
    usual = json.JSONEncoder(
        ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=default
    )
    try:
        pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
            None, usual.default, json.encoder.encode_basestring, None, ":", ",", False, False, False
        )
    except (AttributeError, TypeError):  # a Python without that, or with another
        return usual.encode

    def encode(value: Any) -> str:
        try:
            return "".join(pieces(value, 0))
        except RecursionError:  # The usual way tells whether it holds itself.
            return usual.encode(value)

    return encode


def json_writer(default: Callable[[Any], Any] | None) -> Callable[[Any], str]:
    encode = _encoder(default)

    def exactly(value: Any) -> str:
        """The library writes any kind of float as a plain one."""
        if type(value) is LongNumber:
            return repr(value)
        if type(value) is int:
            return str(value)
        if isinstance(value, dict):
            return "{" + ",".join([name(key) + exactly(item) for key, item in value.items()]) + "}"
        if isinstance(value, list | tuple):
            return f"[{','.join(map(exactly, value))}]"
        if default is None or value is None or isinstance(value, str | int | float):
            return encode(value)
        return exactly(default(value))

    def name(key: object) -> str:
        return encode(key) + ":" if type(key) is str else encode({key: 0})[1:-2]

    def write(value: Any) -> str:
        try:
            text = exactly(value) if _long_numbers else encode(value)
        except ValueError as error:
            if "float" in str(error):
                raise ValueError("NaN and infinity are not JSON compliant") from None
            raise
        except RecursionError:
            encode(value)  # which tells whether it holds itself
            raise
        # Half of a pair, or a stray byte: UTF-8 has no form for either, so it gets an escape.
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()

    return write
