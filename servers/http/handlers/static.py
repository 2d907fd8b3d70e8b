"""Static files."""

import errno
import html
import mimetypes
import os
import secrets
import stat
import time
import zlib
from collections.abc import AsyncIterator
from email.utils import formatdate
from urllib.parse import quote

import anyio.to_thread

from .._files import NOT_THERE, NOTHING_HIDDEN, FileBody, Hidden, Tree, read_cached
from .._messages import Request, Response, refusal, system_path
from .conditions import precondition_status, wanted_ranges

INDEX = "index.html"
SMALL = 64 * 1024
_CONDITIONS = frozenset(
    {b"if-match", b"if-modified-since", b"if-none-match", b"if-unmodified-since", b"range"}
)
# Browsers insist on some of these, and the system's table may be old or absent.
_TYPES = {
    ".gz": "application/gzip",
    ".js": "text/javascript",
    ".md": "text/markdown",
    ".mjs": "text/javascript",
    ".svgz": "image/svg+xml",
    ".tgz": "application/gzip",
    ".webp": "image/webp",
    ".woff": "font/woff",
    ".woff2": "font/woff2",
}
_MAX_DESCRIBED = 1024
_described: dict[tuple[object, ...], dict[str, str]] = {}


class Files:
    """Answers a request for a file under `root`. Any other record is returned as it came.

    With `final`, nothing follows that could accept another method, so those get 405.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        dotfiles: bool = False,
        listings: bool = False,
        final: bool = False,
    ) -> None:
        self._tree = Tree(root, dotfiles)
        self._listings = listings
        self._final = final

    def answer(self, record: object) -> object:
        if not isinstance(record, Request) or record._upgrade:
            return record
        if record.method not in ("GET", "HEAD"):
            if not self._final:
                return record
            allow = {"allow": "GET, HEAD, OPTIONS"}
            if record.method == "OPTIONS":
                return Response(b"", 200, allow)
            return refusal(405, headers=allow)
        try:
            names = list(filter(None, system_path(record).split("/")))
            found = self._find(record, names)
        except PermissionError:
            return refusal(403)
        except OSError as error:
            if error.errno in NOT_THERE:
                return record
            if error.errno in (errno.EMFILE, errno.ENFILE):
                return refusal(503, "too many files are open", {"retry-after": "1"})
            raise
        if found is not None and "//" in record.path and found.status != 301:
            # Or "//private/x" would slip past a stage that guards "/private/".
            return _redirect(record, [*names, ""] if record.path.endswith("/") else names)
        return found or record

    def _find(self, request: Request, names: list[str]) -> Response | None:
        if request.path.endswith("/"):
            try:
                return self._open(request, [*names, INDEX], is_index=True)
            except FileNotFoundError:
                if not self._listings:
                    raise
            return self._listing(request, names)
        return self._open(request, names, is_index=False)

    def _open(self, request: Request, names: list[str], is_index: bool) -> Response | None:
        file = FileBody(self._tree.open(names, _hidden_from(request)), ())
        status = os.fstat(file.descriptor)
        if stat.S_ISREG(status.st_mode):
            return _file_response(request, file, status, names[-1])
        if stat.S_ISDIR(status.st_mode) and not is_index:
            return _redirect(request, [*names, ""])
        return None

    def _listing(self, request: Request, names: list[str]) -> Response | None:
        hidden = _hidden_from(request)
        directory = FileBody(self._tree.open(names, hidden), ())
        if not stat.S_ISDIR(os.fstat(directory.descriptor).st_mode):
            return None
        if code := precondition_status(request, None, None):
            return Response(b"", 304) if code == 304 else refusal(code)

        def render() -> bytes:
            with os.scandir(directory.descriptor) as entries:
                shown = [
                    entry.name + ("/" if entry.is_dir(follow_symlinks=False) else "")
                    for entry in entries
                    if self._tree.shows(entry.name) and not _is_covered(entry, hidden)
                ]
            links = "".join(
                f'<li><a href="./{quote(os.fsencode(name))}">{html.escape(name)}</a></li>\n'
                for name in sorted(shown)
            )
            title = html.escape("/".join(["", *names, ""]))
            page = (
                f"<!doctype html>\n<title>{title}</title>\n<h1>{title}</h1>\n<ul>\n{links}</ul>\n"
            )
            return page.encode(errors="replace")

        async def body() -> AsyncIterator[bytes]:
            yield await anyio.to_thread.run_sync(render)

        return Response(body(), 200, {"content-type": "text/html; charset=utf-8"})


def _hidden_from(request: Request) -> Hidden:
    """What its server hides. A request that was made for a test has no server."""
    return request._connection.shared.hidden if hasattr(request, "_connection") else NOTHING_HIDDEN


def _is_covered(entry: os.DirEntry[str], hidden: Hidden) -> bool:
    try:
        return bool(hidden) and hidden.covers(entry.stat())
    except OSError:
        return False


def _redirect(request: Request, names: list[str]) -> Response:
    # Rebuilt from its names, or "//host" would send the client to another site.
    location = quote(request._connection.shared.settings.root_path) + quote(
        os.fsencode("/".join(["", *names]))
    )
    query = "?" + request.query.decode() if request.query else ""
    return refusal(301, headers={"location": location + query})


def _file_response(request: Request, file: FileBody, status: os.stat_result, name: str) -> Response:
    size = status.st_size
    modified = int(min(status.st_mtime, time.time()))
    response = Response(file)
    version = name, size, modified, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
    if (description := _described.get(version)) is None:
        if len(_described) >= _MAX_DESCRIBED:
            _described.clear()
        description = _described[version] = _describe(file, status, name, modified)
    response.headers = {**description}
    parts: list[bytes | range] = [range(size)]
    for field, _ in request.headers:
        if field in _CONDITIONS:
            etag = str(response.headers["etag"])
            if code := precondition_status(request, etag, modified):
                return Response(b"", 304, {"etag": etag}) if code == 304 else refusal(code)
            ranges = wanted_ranges(request, etag, modified, size)
            if ranges == []:
                return refusal(416, headers={"content-range": f"bytes */{size}"})
            # A coding would seem to apply to the multipart wrapping.
            if ranges and (len(ranges) == 1 or "content-encoding" not in description):
                parts = _partial(response, ranges, size)
            break
    if size == 0:
        response.headers["content-length"] = "0"
    elif size <= SMALL and response.status == 200:
        # One small read costs no more than opening the file did.
        cached = read_cached(file.descriptor, 0, size, in_doubt=True)
        if cached is not None:
            response.body = cached
            return response
    file.parts, file.size = parts, sum(map(len, parts))
    return response


def _partial(response: Response, ranges: list[range], size: int) -> list[bytes | range]:
    """Make `response` a 206, and return the parts of its body."""
    response.status = 206
    places = [f"bytes {span.start}-{span.stop - 1}/{size}" for span in ranges]
    if len(ranges) == 1:
        response.headers["content-range"] = places[0]
        return [*ranges]
    boundary, kind = secrets.token_hex(16), response.headers["content-type"]
    response.headers["content-type"] = f"multipart/byteranges; boundary={boundary}"
    parts: list[bytes | range] = []
    for span, place in zip(ranges, places, strict=True):
        head = f"\r\n--{boundary}\r\ncontent-type: {kind}\r\ncontent-range: {place}\r\n\r\n"
        parts += head.encode(), span
    return [*parts, f"\r\n--{boundary}--\r\n".encode()]


def _describe(file: FileBody, status: os.stat_result, name: str, modified: int) -> dict[str, str]:
    # Nothing in the tag is particular to a machine, so that replicas agree on it.
    tag = f"{status.st_mtime_ns:x}-{status.st_size:x}"
    if status.st_size <= SMALL:  # some builds give every version of a file the same time
        tag += f"-{zlib.crc32(os.pread(file.descriptor, status.st_size, 0)):x}"
    suffix = os.path.splitext(name)[1].lower()
    description = {
        "content-type": _media_type(suffix),
        "etag": f'"{tag}"',
        "last-modified": formatdate(modified, usegmt=True),
        "accept-ranges": "bytes",
    }
    if suffix == ".svgz":
        description["content-encoding"] = "gzip"
    return description


def _media_type(suffix: str) -> str:
    # With a coding, the guess is of what the file unpacks to.
    guess, coding = mimetypes.guess_type("x" + suffix)
    kind = _TYPES.get(suffix) or (None if coding else guess) or "application/octet-stream"
    return kind + "; charset=utf-8" if kind.startswith("text/") else kind
