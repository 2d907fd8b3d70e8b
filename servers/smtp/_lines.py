"""Lines as SMTP carries them: at most 998 bytes, and then CRLF (RFC 5321 §4.5.3.1.6)."""

from ._headers import LINE_END, unfinished_line_end, without_stray_crs

MAX_LINE = 998


class LineWriter:
    """Turns any bytes into whole lines of that kind. Those that already are come out unchanged.

    A bare CR or LF becomes CRLF (§2.3.8), so no next hop can see an end where we saw none. So does
    CR CR LF, which as two line ends would put a blank line after the first header field. A long
    line goes on after CRLF and a space, and is broken between words if it has any.
    """

    __slots__ = ("_crs", "_in_header", "_partial", "_started")

    def __init__(self) -> None:
        self._crs = self._partial = b""
        self._started, self._in_header = False, True

    def feed(self, block: bytes) -> bytes:
        block = self._crs + block
        self._crs = unfinished_line_end(block) if block.endswith(b"\r") else b""
        if self._crs:
            block = block[: -len(self._crs)]
        if not block:
            return block
        if not _has_only_crlf(block):
            block = LINE_END.sub(b"\r\n", block if self._started else without_stray_crs(block))
        self._started = True
        text = self._partial + block
        if len(text) > MAX_LINE:
            text = self._folded(text)
        end = text.rfind(b"\n") + 1
        self._partial = text[end:]
        self._in_header = self._in_header and _header_end(text) > end
        return text[:end]

    def end(self) -> bytes:
        return self._partial + b"\r\n" * (len(self._crs) or bool(self._partial))

    def _folded(self, text: bytes) -> bytes:
        parts: list[bytes] = []
        copied = start = indent = 0  # `start` is that of a line, which may be `indent` longer.
        header_end = -1
        while (limit := start + MAX_LINE - indent) < len(text):
            if (newline := text.rfind(b"\n", start, limit + 2)) >= 0:
                start, indent = newline + 1, 0
                continue
            if header_end < 0:
                header_end = _header_end(text) if self._in_header else 0
            start, indent = _break(text, limit, in_header=start < header_end)
            parts += [text[copied:start], b"\r\n " if indent else b"\r\n"]
            copied = start
        return b"".join([*parts, text[copied:]]) if parts else text


def as_lines(text: bytes) -> bytes:
    start = 0
    while end := text.rfind(b"\n", start, start + MAX_LINE + 2) + 1:
        start = end
    if start == len(text) and _has_only_crlf(text):
        return text
    writer = LineWriter()
    return writer.feed(text) + writer.end()


def _break(text: bytes, limit: int, *, in_header: bool) -> tuple[int, int]:
    """Where to break a line that goes past `limit`, and whether that takes a new space."""
    earliest = limit - MAX_LINE // 2
    space = max(text.rfind(b" ", earliest, limit), text.rfind(b"\t", earliest, limit))
    if space >= 0:
        return (space, 0) if in_header else (space + 1, 1)  # Such a fold changes no field.
    if in_header and (comma := text.rfind(b",", earliest, limit)) >= 0:
        return comma + 1, 1
    whole_character = (at for at in range(limit, limit - 4, -1) if text[at] & 0xC0 != 0x80)
    return next(whole_character, limit), 1


def _header_end(text: bytes) -> int:
    if text.startswith(b"\r\n"):
        return 0
    blank = text.find(b"\n\r\n")
    return len(text) + 1 if blank < 0 else blank


def _has_only_crlf(block: bytes) -> bool:
    # Replacing a single byte runs on memchr, which makes this the fastest test there is.
    return block.replace(b"\r", b"").replace(b"\n", b"\r\n") == block
