"""gzip, bzip2 and xz, chosen by a file's suffix. No I/O."""

import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Final, NamedTuple

_GZIP: Final = 31  # zlib's largest window, with gzip's header and check sum
_MAX_XZ_MEMORY: Final = 1 << 28
# A decompressor copies all the input that it has left, and a log may have many short members.
_PIECE: Final = 1 << 15
_SIGNATURE: Final = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<lz4>\x04\x22\x4d\x18)|(?P<zip>PK\x03\x04)"
)


class Format(NamedTuple):
    """Its library is imported on first use: a Python may have been built without it."""

    name: str
    library: str

    def compressor(self) -> Any:
        library = import_module(self.library)
        if self.name == "gzip":
            return library.compressobj(wbits=_GZIP)
        return library.BZ2Compressor() if self.name == "bzip2" else library.LZMACompressor()

    def decompressor(self) -> Any:
        library = import_module(self.library)
        if self.name == "gzip":
            return library.decompressobj(_GZIP)
        if self.name == "bzip2":
            return library.BZ2Decompressor()
        return library.LZMADecompressor(memlimit=_MAX_XZ_MEMORY)


_FORMATS: Final = {
    ".gz": Format("gzip", "zlib"),
    ".bz2": Format("bzip2", "bz2"),
    ".xz": Format("xz", "lzma"),
}


def format_of(path: str) -> Format | None:
    return _FORMATS.get(path[path.rfind(".") :].lower())


def refuse_compressed(start: bytes) -> None:
    """Raise `ValueError` if what was to be text starts as compressed data does."""
    if match := _SIGNATURE.match(start):
        raise ValueError(
            f"is {match.lastgroup} data, not text: unpack it first. Only a file whose name ends in "
            f"{', '.join(_FORMATS)} is unpacked as it is read"
        )


class Unpacker:
    """Decompresses one member after another. Raises `ValueError` for any damage.

    The libraries' own file objects would not do: two of them take a damaged member for the end.
    """

    def __init__(self, format: Format, path: str) -> None:
        self._format, self._path = format, path
        self._member: Any = None

    def feed(self, data: bytes, size: int) -> Iterator[bytes]:
        """What `data` unpacks to, in blocks of at most `size` bytes."""
        for start in range(0, len(data), _PIECE):
            yield from filter(None, self._unpack(data[start : start + _PIECE], size))

    def finish(self) -> None:
        if self._member is None or not self._member.eof:
            raise ValueError(
                f'"{self._path}" is cut short: its {self._format.name} data has no end'
            )

    def _unpack(self, data: bytes, size: int) -> Iterator[bytes]:
        part = b""
        while data or (part and not self._member.eof):
            if self._member is None or self._member.eof:
                if not (data := data.lstrip(b"\0")):  # padding, as on a tape
                    return
                self._member = self._format.decompressor()
            member = self._member
            try:
                part = member.decompress(data, size)
            except Exception as error:  # each library has its own
                raise ValueError(
                    f'"{self._path}" is damaged, or is not {self._format.name} data: {error}'
                ) from None
            yield part
            data = member.unused_data if member.eof else getattr(member, "unconsumed_tail", b"")
