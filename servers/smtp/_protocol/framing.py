"""Message text on the wire (RFC 5321 §4.5.2), a block at a time and never a line at a time."""

from .._headers import LINE_END, unfinished_line_end, without_stray_crs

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
    """Makes any bytes fit to follow DATA: every line ends in CRLF, and leading dots are doubled.

    A bare CR or LF becomes CRLF (§2.3.8), so no next hop can see an end where we saw none. So does
    CR CR LF, which as two line ends would put a blank line after the first header field.
    """

    __slots__ = ("_held", "_in_line", "_started")

    def __init__(self) -> None:
        self._held = b""
        self._in_line = self._started = False

    def feed(self, block: bytes) -> bytes:
        block = self._held + block
        self._held = unfinished_line_end(block) if block.endswith(b"\r") else b""
        if self._held:
            block = block[: -len(self._held)]
        if not block:
            return block
        if not _has_only_crlf(block):
            block = LINE_END.sub(b"\r\n", block if self._started else without_stray_crs(block))
        if b"." in block:
            block = block.replace(b"\n.", b"\n..")
            if not self._in_line and block.startswith(b"."):
                block = b"." + block
        self._started, self._in_line = True, block[-1] != 10
        return block

    def end(self) -> bytes:
        return b"\r\n" * (len(self._held) or self._in_line) + b".\r\n"


def _has_only_crlf(block: bytes) -> bool:
    # Replacing a single byte runs on memchr, which makes this the fastest test there is.
    return block.replace(b"\r", b"").replace(b"\n", b"\r\n") == block
