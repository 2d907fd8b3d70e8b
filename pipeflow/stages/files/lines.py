"""From the bytes of a file, a console or a program to its lines. No I/O."""

import codecs
from typing import Final

from ...extend import FramingError, Lines
from .compression import refuse_compressed
from .encoding import Decoding, refuse_other_encoding

# Characters. If there is a CR but no LF among the first so many, lines end in CR.
MAX_FIRST_LINE: Final = 1 << 22


# The marks below go only to a stage that declares that it takes them.


class FirstLine(str):
    """The line with which one of several files begins."""

    file: str
    line: str  # as it was read, which may have been with another mark


class CrlfLine(str):
    """A line that ended in CRLF, which is data if it is within quotes. So do those that follow."""

    __slots__ = ()


class LfLine(str):
    """A line that ended in LF alone, as do those that follow."""

    __slots__ = ()


class Withheld(str):
    """No line, but a sign that the file's last one is left for a later run."""

    __slots__ = ()


def refuse_other_data(start: bytes, encoding: str, source: str) -> None:
    """Raise `ValueError` if `source`, which starts so, cannot be text in this encoding."""
    try:
        refuse_compressed(start)
        refuse_other_encoding(start, encoding)
    except ValueError as error:
        raise ValueError(f"{source} {error}") from None


class LineDecoder:
    """Decodes bytes, drops a byte order mark, and cuts the text at its line ends.

    `source` is what an error calls the bytes' origin. The lines before a fault are given first, so
    call `check` once they have been passed on.
    """

    def __init__(self, decoding: Decoding, source: str, *, marks_crlf: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder(decoding.encoding)(decoding.errors)
        self._encoding = decoding.encoding
        self._source = source
        self._marks_crlf = marks_crlf
        self._lines = Lines("\r\n")
        self._count = 0
        self.fault: ValueError | None = None
        self._is_new = self._may_have_mark = True
        self._opening: list[str] | None = []  # the text so far, until its line ends are known
        self._opening_size = 0
        self._ends_in_cr = self._after_cr = self._is_in_crlf = False

    def feed(self, data: bytes, *, is_last: bool = False) -> list[str]:
        """The lines that `data` completes. Raises `ValueError` for what is not text."""
        self.check()
        if self._is_new:
            self._is_new = False
            refuse_other_data(data, self._encoding, self._source)
        state = self._decoder.getstate()
        try:
            lines = self._cut(self._decoder.decode(data, is_last), is_last)
            if is_last:
                lines += self._lines.finish()
        except UnicodeDecodeError as error:
            self._decoder.setstate(state)
            good = data[: max(0, len(data) - len(error.object) + error.start)]
            lines = self._cut(self._decoder.decode(good), True)
            self.fault = self._undecodable(error, self._count + len(lines) + 1)
        except FramingError as error:
            raise ValueError(f"{self._source}: {error}") from None
        self._count += len(lines)
        return lines

    def finish(self) -> list[str]:
        """The last line, if it had no line end."""
        lines = self.feed(b"", is_last=True)
        self.check()
        return lines

    def withhold(self) -> list[str]:
        """In place of `finish`, if the last line is not to be taken."""
        return [Withheld()] if self._marks_crlf else []

    def check(self) -> None:
        if self.fault is not None:
            raise self.fault

    def _undecodable(self, error: UnicodeDecodeError, line: int) -> ValueError:
        return ValueError(
            f"line {line} of {self._source} is not {self._encoding} text: it has the byte "
            f"0x{error.object[error.start]:02X}. Give its encoding with --encoding or "
            "--input-encoding (Excel's plain CSV is often cp1252), or pass such bytes on with "
            "--keep-stray-bytes. From Python, these are encoding= and keep_stray_bytes="
        )

    def _cut(self, text: str, is_last: bool) -> list[str]:
        if self._may_have_mark and text:
            text, self._may_have_mark = text.removeprefix("\ufeff"), False
        if self._opening is not None:
            self._opening.append(text)
            self._opening_size += len(text)
            if not (is_last or "\n" in text or self._opening_size >= MAX_FIRST_LINE):
                return []
            text, self._opening = "".join(self._opening), None
            if text.find("\n", 0, MAX_FIRST_LINE) < 0:
                first = text[:MAX_FIRST_LINE]
                self._ends_in_cr = "\r" in (first if is_last else first.removesuffix("\r"))
        if not text:
            return []
        after_cr, self._after_cr = self._after_cr, text.endswith("\r")
        if self._ends_in_cr:
            text = text.removeprefix("\n") if after_cr else text
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        elif self._marks_crlf and (self._is_in_crlf or after_cr or "\r" in text):
            return self._marked(self._lines.feed(text), f"\r{text}" if after_cr else text)
        return self._lines.feed(text)

    def _marked(self, lines: list[str], text: str) -> list[str]:
        """Mark the lines at which the kind of line end changes. They all end within `text`."""
        is_uniform = text.count("\r\n") in (0, len(lines))
        for number, raw in enumerate(text.split("\n", 1 if is_uniform else -1)[:-1]):
            if raw.endswith("\r") != self._is_in_crlf:
                self._is_in_crlf = not self._is_in_crlf
                lines[number] = (CrlfLine if self._is_in_crlf else LfLine)(lines[number])
        return lines
