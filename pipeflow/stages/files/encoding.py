"""The encoding of files, of the console and of programs' input and output."""

import codecs
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import dropwhile
from typing import Final, NamedTuple

from ...extend import Place
from ..neighbours import upstream

# A stray byte is kept as a character that is written as that byte again.
KEEP_STRAY_BYTES: Final = "surrogateescape"


class Defaults(NamedTuple):
    """For stages that name no encoding. The options of `pipeflow run` set them."""

    reading: str = "utf-8"
    writing: str = "utf-8"
    keep_stray_bytes: bool = False


defaults: ContextVar[Defaults] = ContextVar("pipeflow.encodings", default=Defaults())  # noqa: B039


class Decoding(NamedTuple):
    encoding: str
    errors: str


class JsonText:
    """A stage declares that it gives this if its records are JSON, which is always UTF-8."""


def encoding_of(name: str) -> str:
    """The usual name of the encoding `name`. Raises `ValueError`."""
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f'there is no text encoding "{name}"') from None
    return codecs.lookup(name).name


def decoding_of(name: str | None, keep_stray_bytes: bool) -> Decoding:
    """How a stage that was given these arguments reads."""
    usual = defaults.get()
    errors = KEEP_STRAY_BYTES if keep_stray_bytes or usual.keep_stray_bytes else "strict"
    return Decoding(encoding_of(name or usual.reading), errors)


def encoding_at(place: Place, name: str | None) -> str:
    """The encoding in which a stage writes, if it was given the argument `name`."""
    if name is None and defaults.get().writing != "utf-8":
        for node in upstream(place):
            kind = node.call.declaration
            if JsonText in kind.gives:
                return "utf-8"
            if kind.takes and not kind.selects:  # a parser, after which it is JSON no longer
                break
    return encoding_of(name or defaults.get().writing)


def refuse_other_encoding(start: bytes, encoding: str) -> None:
    """Raise `ValueError` if a text that starts so shows that it is not in `encoding`."""
    if start.startswith(codecs.BOM_UTF8) and not encoding.startswith("utf-8"):
        raise ValueError(f"is marked as UTF-8, so it is not {encoding}: give the encoding utf-8")
    if 0 in start and not encoding.startswith(("utf-16", "utf-32")):
        _refuse_utf16(start, encoding)


def _refuse_utf16(start: bytes, encoding: str) -> None:
    """Its English text would be valid in most encodings, with a NUL beside every letter."""
    end = start.find(b"\n")
    is_marked = start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    pair = start[end & ~1 :][:2] if end >= 0 else b""
    if (pair in (b"\n\0", b"\0\n") and (is_marked or 0 in start[: end & ~1])) or (
        is_marked and 0 in start[:4]
    ):
        name = "utf-16" if is_marked else "utf-16-be" if end & 1 else "utf-16-le"
        raise ValueError(f"is UTF-16, not {encoding}: give its encoding (--input-encoding {name})")


def telling_part(blocks: Iterable[bytes]) -> bytes:
    """The first of a text's blocks that is not ASCII, with enough to end its last character."""
    rest = dropwhile(bytes.isascii, blocks)
    return next(rest, b"") + next(rest, b"\n")


def refuse_mixture(start: bytes, addition: bytes, path: str) -> None:
    """Raise `ValueError` if one is UTF-8 and the other is not: no encoding would read both."""
    if start.isascii() or addition.isascii() or (was_utf8 := _is_utf8(start)) == _is_utf8(addition):
        return
    fault, cure = ("is", "utf-8") if was_utf8 else ("is not", "cp1252, if it is Excel's plain CSV")
    raise ValueError(
        f'the table in "{path}" {fault} UTF-8, unlike the rows to add. Give its encoding with '
        f"--output-encoding, or from Python with encoding=: {cure}"
    )


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)  # it may end within a character
    except UnicodeDecodeError:
        return False
    return True
