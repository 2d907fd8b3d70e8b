"""The header block that a CGI script prints (RFC 3875 section 6), with no I/O."""

import re
from codecs import BOM_UTF8

from pipeflow.extend import Error

from .._head import CONTROL, TOKEN, head_from_text
from .._messages import Response

MAX_HEAD = 64 * 1024

_BLANK_LINE = re.compile(rb"(?:\A|\n)\r?\n")
_STATUS = re.compile(r"([2-5][0-9][0-9])(?:[ \t].*)?")
_LOCAL_PATH = re.compile(r"/(?!/)[!-\"$-~]*")
# These describe the connection to the client, which is the server's business.
_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
)


class BadOutput(Error):
    """The script printed something that is not a CGI response."""


def split_output(output: bytes) -> tuple[bytes, bytes] | None:
    """The header block and the start of the body, or None if the block has not ended yet."""
    blank = _BLANK_LINE.search(output, 0, MAX_HEAD)
    if blank is not None:
        return output[: blank.start()], output[blank.end() :]
    if len(output) >= MAX_HEAD:
        raise BadOutput(f"its headers are over {MAX_HEAD} bytes")
    return None


def parse_head(block: bytes) -> Response | bytes:
    """A response that lacks only its body, or the target of a local redirect."""
    fields: dict[str, list[str]] = {}
    for line in block.removeprefix(BOM_UTF8).split(b"\n"):
        key, colon, value = line.removesuffix(b"\r").partition(b":")
        if not colon or not TOKEN.fullmatch(key) or CONTROL.search(value):
            raise BadOutput(f"{line[:80]!r} is not a header")
        fields.setdefault(key.decode().lower(), []).append(value.strip().decode("latin-1"))

    essential = [
        name for name in ("content-type", "location", "status") if any(fields.get(name, ()))
    ]
    if not essential:
        raise BadOutput("it printed none of Content-Type, Location and Status")
    for name in essential:
        if len(fields[name]) > 1:
            raise BadOutput(f"it printed {name} twice")
    if list(fields) == ["location"] and _LOCAL_PATH.fullmatch(fields["location"][0]):
        return fields["location"][0].encode()

    given = fields.pop("status", [""])[0] or ("302" if "location" in essential else "200")
    status = _STATUS.fullmatch(given)
    if status is None:
        raise BadOutput(f"{given[:80]!r} is not a final status")
    headers = {
        name: values if len(values) > 1 else values[0]
        for name, values in fields.items()
        if name not in _HOP_BY_HOP and any(values)
    }
    try:
        head_from_text(int(status[1]), headers)
    except ValueError as error:
        raise BadOutput(str(error)) from None
    return Response(b"", int(status[1]), headers)
