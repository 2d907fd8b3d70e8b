"""Stages that pack records into blocks of characters, and take them out again."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from ...extend import Delay, Expand, Regroup, Scanner, Work, builtin, inline
from ...extend.operands import MAX_WIDTH, check_character, check_number, require_string
from .text_only import for_text

_DELIMITERS: Final = {"crlf": "\r\n", "c": "\n"}


def _pieces(text: str, size: int) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def _packing(
    size: int, prepare: Callable[[str], str] | None, fill: str | None = None
) -> Regroup[str, str]:
    """Runs the records together, each as `prepare` makes it, and cuts that into blocks."""
    check_number(size, "the size", 1)
    parts: list[str] = []
    length = 0

    def add(record: str) -> Sequence[str]:
        nonlocal length
        if prepare is not None:
            record = prepare(record)
        parts.append(record)
        length += len(record)
        if length < size:
            return ()
        text = "".join(parts)
        length %= size
        whole = len(text) - length
        parts[:] = (text[whole:],)
        return (text[:size],) if whole == size else _pieces(text[:whole], size)

    def finish() -> Sequence[str]:
        text = "".join(parts)
        return (text.ljust(size, fill) if fill else text,) if text else ()

    return Regroup(add, finish, lambda: length, spans=True)


def _fblock_operands(scanner: Scanner) -> dict[str, Any]:
    return {"size": scanner.require(scanner.integer(), "a size"), "fill": scanner.character()}


@builtin("FBLOCK", operands=_fblock_operands, delay=Delay.SOME, gives=(str,))
@for_text
def fblock(size: int, fill: str | None = None) -> Regroup[str, str]:
    """Run the records together, and cut that into records of one size.

    The last is short, unless there is a character to pad it with.

    Syntax:
        FBLOCK n [xorc]

    Example:
        literal fig lime| split | fblock 4 .
        => figl
        => ime.
    """
    if fill is not None:
        check_character(fill, "the pad")
        check_number(size, "the size", 1, MAX_WIDTH)
    return _packing(size, None, fill)


def _read_delimiter(scanner: Scanner) -> str | None:
    """The delimiter of a format, or None for FIXED."""
    word = scanner.keyword("Fixed", "LINEND", "STRing", "CRLF", "C")
    match scanner.require(word, "FIXED, LINEND, STRING, CRLF or C"):
        case "linend":
            return scanner.require(scanner.character(), "the character that ends a line")
        case "string":
            return require_string(scanner)
        case name:
            return _DELIMITERS.get(name)


def _block_operands(scanner: Scanner) -> dict[str, Any]:
    return {
        "size": scanner.require(scanner.integer(), "a size"),
        "delimiter": _read_delimiter(scanner),
        "terminate": bool(scanner.keyword("TERMinate")),
    }


@builtin("BLOCK", operands=_block_operands, delay=Delay.SOME, gives=(str,))
@for_text
def block(size: int, delimiter: str | None = None, *, terminate: bool = False) -> Regroup[str, str]:
    """Pack records into blocks of at most `n` characters.

    FIXED, or no delimiter, needs records of one length that divides `n`. The other formats put the
    delimiter between records, and with TERMINATE after the last too; records span blocks. C is a
    line feed.

    Syntax:
        BLOCK n {Fixed, LINEND xorc, STRing dstring, CRLF, C} [TERMinate]

    Example:
        literal fig lime| split | block 6 linend ;
        => fig;li
        => me
    """
    if delimiter is None:
        if terminate:
            raise ValueError("TERMINATE needs a delimiter, which FIXED does not have")
        return _packing(size, _of_one_length(size))
    if terminate:
        return _packing(size, inline("{record} + {delimiter}", delimiter=delimiter))
    between = inline("next({first}, {d}) + {record}", first=iter([""]), d=delimiter)
    return _packing(size, between)


def _of_one_length(size: int) -> Callable[[str], str]:
    length = None

    def check(record: str) -> str:
        nonlocal length
        if len(record) != length:
            if length is not None:
                raise ValueError(f"a record has {len(record)} characters, after ones of {length}")
            if not record or size % len(record):
                raise ValueError(
                    f"records of {len(record)} characters do not fill blocks of {size}"
                )
            length = len(record)
        return record

    return check


def _deblock_operands(scanner: Scanner) -> dict[str, Any]:
    if (delimiter := _read_delimiter(scanner)) is None:
        size = scanner.integer()
        return {"at": 80 if size is None else size}
    scanner.keyword("TERMinate")  # it promises a final delimiter, which gives no record anyway
    return {"at": delimiter}


def _deblock_delay(at: int | str = 80) -> Delay:
    return Delay.NONE if isinstance(at, int) else Delay.SOME


@builtin("DEBLOCK", positional=True, operands=_deblock_operands, delay=_deblock_delay, gives=(str,))
@for_text
def deblock(at: int | str = 80) -> Work[str, str]:
    """Take records out of blocks: by their size, or at each delimiter.

    FIXED cuts each block on its own. The other formats join text across blocks. Adjacent delimiters
    give an empty record, a final one gives nothing more, and what is left is written at end of
    file.

    Syntax:
        DEBLOCK {Fixed [{80, n}], {LINEND xorc, STRing dstring, CRLF, C} [TERMinate]}

    Example:
        literal fig;li me| split | deblock linend ;
        => fig
        => lime
    """
    if isinstance(at, int):
        check_number(at, "the size", 1)
        return Expand(inline("{pieces}({record}, {size})", pieces=_pieces, size=at))
    if not at:
        raise ValueError("the delimiter is empty")
    # The unfinished record. Only its tail, where a delimiter may have begun, is searched again.
    searched: list[str] = []
    tail, overlap = "", len(at) - 1

    def add(record: str) -> Sequence[str]:
        nonlocal tail
        records = (tail + record).split(at)
        rest = records.pop()
        if records and searched:
            records[0] = "".join(searched) + records[0]
            searched.clear()
        if (settled := len(rest) - overlap) > 0:
            searched.append(rest[:settled])
            rest = rest[settled:]
        tail = rest
        return records

    def finish() -> Sequence[str]:
        return ("".join(searched) + tail,) if searched or tail else ()

    return Regroup(add, finish, lambda: searched or tail, spans=True)
