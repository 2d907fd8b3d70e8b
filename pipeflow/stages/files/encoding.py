"""The encoding of files, of the console and of programs' input and output."""

import codecs
from contextvars import ContextVar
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


def refuse_utf16(start: bytes) -> None:
    """Raise `ValueError` if the first line of what was to be UTF-8 ends as one of UTF-16 does.

    Its English text would be valid as UTF-8, with a NUL beside every letter.
    """
    end = start.find(b"\n")
    is_marked = start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    pair = start[end & ~1 :][:2] if end >= 0 else b""
    if (pair in (b"\n\0", b"\0\n") and (is_marked or 0 in start[: end & ~1])) or (
        is_marked and 0 in start[:4]
    ):
        name = "utf-16" if is_marked else "utf-16-be" if end & 1 else "utf-16-le"
        raise ValueError(f"is UTF-16, not UTF-8: give its encoding (--input-encoding {name})")
