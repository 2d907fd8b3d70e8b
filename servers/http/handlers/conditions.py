"""Conditional requests and byte ranges (RFC 9110 sections 13 and 14), with no I/O."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_tz

from .._messages import Request

MAX_RANGES = 32
_TAG = re.compile(r'(W/)?("[^"]*")')
_RANGE = re.compile(r"([0-9]*)-([0-9]*)")


def precondition_status(request: Request, etag: str | None, modified: int | None) -> int | None:
    """304 or 412 if the conditions of a GET or HEAD say so, in the order of section 13.2.2."""
    present = {name for name, _ in request.headers}
    if b"if-match" in present:
        tags = request.header("if-match")
        if tags != "*" and ("", etag) not in _TAG.findall(tags):
            return 412
    elif modified is not None and b"if-unmodified-since" in present:
        since = _date(request.header("if-unmodified-since"))
        if since is not None and modified > since:
            return 412
    if b"if-none-match" in present:
        tags = request.header("if-none-match")
        if tags == "*" or any(tag == etag for _, tag in _TAG.findall(tags)):
            return 304
    elif modified is not None:
        since = _date(request.header("if-modified-since"))
        if since is not None and modified <= since:
            return 304
    return None


def wanted_ranges(request: Request, etag: str, modified: int, size: int) -> list[range] | None:
    """What `parse_ranges` gives, unless the method or If-Range calls for the whole file."""
    validator = request.header("if-range", etag)
    if request.method != "GET" or (validator != etag and _date(validator) != modified):
        return None
    return parse_ranges(request.header("range"), size)


def parse_ranges(header: str, size: int) -> list[range] | None:
    """The satisfiable ranges of a Range header, which may be none; or None to ignore it.

    It is ignored if it is malformed, or asks for too many pieces or more bytes than there are.
    """
    unit, _, listed = header.partition("=")
    specs = [spec for item in listed.split(",") if (spec := item.strip(" \t"))]
    if unit.lower() != "bytes" or not 0 < len(specs) <= MAX_RANGES or size == 0:
        return None
    ranges = []
    for spec in specs:
        match = _RANGE.fullmatch(spec)
        if match is None or spec == "-":
            return None
        first, last = match.groups()
        if not first:
            span = range(max(0, size - _number(last)), size)
        elif not last:
            span = range(_number(first), size)
        elif _number(last) < _number(first):
            return None
        else:
            span = range(_number(first), min(size, _number(last) + 1))
        if span:
            ranges.append(span)
    return ranges if sum(map(len, ranges)) <= size else None


def _number(digits: str) -> int:
    # Thirty digits are past the end of any file, and int() refuses a few thousand.
    return int(digits.lstrip("0")[:30] or 0)


def _date(text: str) -> int | None:
    # A date has at most one comma, and a list of dates must be ignored.
    parts = parsedate_tz(text) if text.count(",") <= 1 else None
    if parts is None or not 0 <= parts[5] <= 60:  # datetime knows no leap second
        return None
    try:
        return int(datetime(*parts[:5], tzinfo=UTC).timestamp()) + parts[5] - (parts[9] or 0)
    except (ValueError, OverflowError):
        return None
