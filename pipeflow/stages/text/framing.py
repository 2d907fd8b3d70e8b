"""Messages within a stream of bytes, and bytes to and from text."""

from typing import Any, Final

from ...extend import Delay, Lines, Map, Prefixed, Regroup, Scanner, builtin, inline
from ...extend.operands import check_number
from ..files.encoding import KEEP_STRAY_BYTES, decoding_of, defaults, encoding_of

MAX_FRAME: Final = 1 << 24


def _frame_operands(scanner: Scanner) -> dict[str, Any]:
    if scanner.keyword("LINEs", "LENgth") != "length":
        return {}
    width = scanner.integer()
    return {"length": 4 if width is None else width}


def _check_width(length: int | None) -> None:
    if length is not None:
        check_number(length, "the number of bytes in a length", 1, 8)


@builtin("FRAME", operands=_frame_operands)
def frame(*, length: int | None = None) -> Map[bytes, bytes]:
    """End each record of bytes with a line feed, or put its length in front of it.

    The length has n bytes, by default 4, is big-endian and does not count itself. A record that
    could not be read back as it is, such as a line with a line feed in it, is an error.

    Syntax:
        FRAME [{LINEs, LENgth [n]}]

    Example:
        literal fig| encode | frame length 2
        => b'\\x00\\x03fig'
    """
    _check_width(length)

    def as_line(record: bytes) -> bytes:
        if record.find(b"\n") >= 0 or record.endswith(b"\r"):
            raise ValueError("a record has a line end in it: frame it by LENGTH instead")
        return record + b"\n"

    return Map(Prefixed(length, counts_itself=False).pack if length else as_line)


def _deframe_operands(scanner: Scanner) -> dict[str, Any]:
    found = _frame_operands(scanner)
    if scanner.keyword("LIMIT"):
        found["limit"] = scanner.require(scanner.integer(), "a number of bytes")
    return found


@builtin("DEFRAME", positional=True, delay=Delay.SOME, operands=_deframe_operands)
def deframe(*, length: int | None = None, limit: int = MAX_FRAME) -> Regroup[bytes, bytes]:
    """Undo `frame`, however the bytes were cut into records.

    A line ends in LF or CRLF, or at end of file. A message of more than LIMIT bytes, by default
    16 MiB, is an error; so is an end of file within a message that has a length.

    Syntax:
        DEFRAME [{LINEs, LENgth [n]}] [LIMIT n]

    Example:
        strliteral x0366696703796577 | encode | deframe length 1 | decode
        => fig
        => yew
    """
    _check_width(length)
    check_number(limit, "the limit", 1)
    cutter = Prefixed(length, limit, counts_itself=False) if length else Lines(b"\r\n", limit)
    return Regroup(cutter.feed, cutter.finish, lambda: cutter.unfinished, spans=True)


@builtin("ENCODE")
def encode(encoding: str | None = None) -> Map[str, bytes]:
    """Turn each record of text into bytes, by default in UTF-8.

    Syntax:
        ENCODE [encoding]

    Example:
        literal é| encode latin-1
        => b'\\xe9'
    """
    codec = encoding_of(encoding or defaults.get().writing)
    return Map(inline("{record}.encode({codec}, {errors})", codec=codec, errors=KEEP_STRAY_BYTES))


def _decode_operands(scanner: Scanner) -> dict[str, Any]:
    keeps = bool(scanner.keyword("KEEPSTRAYBYTES"))
    return {"keep_stray_bytes": keeps, "encoding": scanner.word() or None}


@builtin("DECODE", operands=_decode_operands)
def decode(encoding: str | None = None, *, keep_stray_bytes: bool = False) -> Map[bytes, str]:
    """Turn each record of bytes into text, by default from UTF-8.

    A byte that is not valid in the encoding fails the stage. With KEEPSTRAYBYTES it is kept, and
    `encode` gives it back.

    Syntax:
        DECODE [KEEPSTRAYBYTES] [encoding]

    Example:
        literal é| encode | decode latin-1
        => Ã©
    """
    codec, errors = decoding_of(encoding, keep_stray_bytes)
    return Map(inline("{record}.decode({codec}, {errors})", codec=codec, errors=errors))
