"""Message text on the wire (RFC 5321 §4.5.2), a block at a time and never a line at a time."""

from .._lines import LineWriter, as_lines

_END = b"\r\n.\r\n"
_PARTIAL_ENDS = (b"\r\n.\r", b"\r\n.", b"\r\n", b"\r")


class DataReader:
    """Takes what follows DATA, removes the doubled dots, and finds the end.

    Only CRLF ends a line here, so a dot between bare LFs is text like any other.
    """

    __slots__ = ("_held", "_skip")

    def __init__(self) -> None:
        # Pretend that a line has just ended, so that the first line is no special case.
        self._held = b"\r\n"
        self._skip = 2

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        """Returns more of the text and, once that has ended, the bytes that came after it."""
        block = self._held + data
        # One byte is found many times faster than several, and base64 has no dots.
        dot = block.find(b".")
        if dot >= 0:
            dot = block.find(b"\r\n.", max(dot - 2, 0))
        end = block.find(_END, dot) if dot >= 0 else -1
        if end >= 0:
            stop, rest = end + 2, block[end + 5 :]
        else:
            self._held = next(filter(block.endswith, _PARTIAL_ENDS), b"")
            stop, rest = len(block) - len(self._held), None
        text = block[:stop]
        if dot != end:
            text = text.replace(b"\r\n.", b"\r\n")
        if text and self._skip:
            text, self._skip = text[2:], 0
        return text, rest


class DataWriter:
    """Makes any bytes fit to follow DATA: proper lines, whose leading dots are doubled."""

    __slots__ = ("_lines",)

    def __init__(self) -> None:
        self._lines = LineWriter()

    def feed(self, block: bytes) -> bytes:
        return _with_dots_doubled(self._lines.feed(block))

    def end(self) -> bytes:
        return _with_dots_doubled(self._lines.end()) + b".\r\n"


def as_data(text: bytes) -> bytes:
    """What a DataWriter makes of a whole text."""
    return _with_dots_doubled(as_lines(text)) + b".\r\n"


def _with_dots_doubled(lines: bytes) -> bytes:
    if b"." not in lines:
        return lines
    lines = lines.replace(b"\n.", b"\n..")
    return b"." + lines if lines.startswith(b".") else lines
