"""Finding lines and header fields in a message's bytes, however its lines end.

The standard library's parser cannot say where a field lies, and does not give back the same bytes.
"""

import re
from collections.abc import Iterator

MAX_HOPS = 100  # RFC 5321 §6.3
MAX_CRS = 3
"""Each program that wrongly turns LF into CRLF adds a CR. Up to this many are one line end."""

ADDRESS_FIELDS = {b"from", b"sender", b"reply-to", b"to", b"cc", b"bcc"}
BOM = b"\xef\xbb\xbf"
_END = rb"(?>\r{0,%d}\n|\r)" % MAX_CRS
_NAME = rb"[!-9;-~]++"
# A lone CR ends a header's line only where what follows could begin one.
_STRAY_CR = rb"\r(?![\r\n \t]|%b:|\Z)" % _NAME
# In Python 3.11.2, `(?:...)*+` may keep the text of a round that failed. `(?>...)*+` does not.
_LINE = rb"(?>[^\r\n]++|%b)*+(?:%b|\Z)" % (_STRAY_CR, _END)

LINE_END = re.compile(_END)
# The second form is an mbox's separator, which is often left on saved mail.
FIELD = re.compile(rb"(?<![^\r\n])(?:(%b)[ \t]*:|From )(%b(?>[ \t]%b)*+)" % (_NAME, _LINE, _LINE))
_BEFORE_BLANK_LINE = re.compile(rb"%b(?=[\r\n])" % _END)


def fields(start: bytes) -> Iterator[re.Match[bytes]]:
    """The fields with which a message begins. Group 1 is the name, and group 2 the value."""
    position = 0
    while field := FIELD.match(start, position):
        yield field
        position = field.end()


def name_of(field: re.Match[bytes]) -> bytes:
    return (field[1] or b"").lower()


def headers_of(start: bytes) -> bytes:
    """All that comes before the first blank line of the message that begins with `start`."""
    if start.startswith((b"\r", b"\n")):
        return b""
    last = _BEFORE_BLANK_LINE.search(start)
    return start if last is None else start[: last.end()]


def without_stray_crs(start: bytes) -> bytes:
    """Turn each CR in the middle of a field into a space. As a line end it would end the header."""
    head = b"".join(field[0] for field in fields(headers_of(start)))
    return re.sub(_STRAY_CR, b" ", head) + start[len(head) :]


def unfinished_line_end(block: bytes) -> bytes:
    """The CRs at the end of `block` that an LF in the next block would make one line end."""
    tail = block[-MAX_CRS:]
    return tail[len(tail.rstrip(b"\r")) :]


def is_looping(start: bytes) -> bool:
    if start.find(b"\n\r\n", 0, 10 * MAX_HOPS) >= 0:
        return False  # Its headers are too short to hold so many.
    return (b"\n" + headers_of(start).lower()).count(b"\nreceived:") > MAX_HOPS
