"""The records of an HTTP pipeline."""

import json
import os
import tempfile
from collections.abc import AsyncIterable, Callable, Mapping
from contextvars import Context
from http import HTTPStatus
from typing import IO, Any, Protocol
from urllib.parse import parse_qsl, unquote, unquote_to_bytes

from pipeflow import net

from ._budget import Budget, Share
from ._files import FileBody
from ._head import Fields, Head
from ._settings import READ_AHEAD
from ._site import Site

TEXT = "text/plain; charset=utf-8"
_SMALL_PIECE = 1024


class Upload(Share):
    """A request body, as far as it has arrived and nobody has taken it.

    `received` counts all its bytes so far, and `size` those that are in memory.
    """

    __slots__ = ("_chunks", "_taken", "awaits_continue", "complete", "file", "received")

    def __init__(self, budget: Budget, awaits_continue: bool) -> None:
        self.budget = budget
        self.awaits_continue = awaits_continue
        self.size = self.received = self._taken = 0
        self.complete = False
        self.file: IO[bytes] | None = None
        self._chunks: list[bytes] = []

    def __del__(self) -> None:
        # A stage may keep a request, and read its body, long after the reply.
        if self.file is not None:
            self.file.close()
        self.budget.used -= self.size

    def add(self, piece: bytes) -> None:
        chunks, size = self._chunks, len(piece)
        # Each object has an overhead, which would dwarf a body that came in tiny pieces.
        if chunks and len(chunks[-1]) < _SMALL_PIECE:
            chunks[-1] += piece
        else:
            chunks.append(piece)
        self.received += size
        self.resize(self.size + size)

    def discard(self) -> None:
        self._chunks.clear()
        self.resize(0)

    def spill(self) -> IO[bytes]:
        """Move what is in memory to the end of a nameless temporary file, and return the file."""
        if self.file is None:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.writelines(self._chunks)
        self.file.flush()
        self.discard()
        return self.file

    def take(self) -> tuple[bytes, bool]:
        """The next piece, which is empty if none is here yet, and whether more is to come."""
        if self.file is None:
            piece = b"".join(self._chunks)
            self.discard()
            return piece, not self.complete
        piece = os.pread(self.spill().fileno(), READ_AHEAD, self._taken)
        self._taken += len(piece)
        return piece, self._taken < self.received

    def whole(self) -> bytes:
        if self.file is None:
            self._chunks[:] = [b"".join(self._chunks)]
            return self._chunks[0]
        file = self.spill()
        file.seek(0)
        return file.read()


class Request:
    """One HTTP request. A stage may change it and pass it on, or answer with a `Response`.

    `path` is decoded; `raw_path` and `query` are as they were sent. `headers` holds
    (name, value) pairs of bytes, in order, with names in lower case. `client` is a
    (host, port) pair, or None on a Unix socket. `state` is for stages to leave notes in.

    To test a stage, make one yourself: `Request("POST", b"/items?page=2", body=b"{}")`.
    """

    __slots__ = (
        "_began",
        "_connection",
        "_context",
        "_keep_alive",
        "_share",
        "_state",
        "_upgrade",
        "_upload",
        "client",
        "headers",
        "method",
        "path",
        "query",
        "raw_path",
        "scheme",
        "version",
    )

    # Only a request that a server has read has these.
    _began: float
    _context: Context
    _connection: "Carrier"
    _share: Share  # only if its head is large

    def __init__(
        self,
        method: str,
        target: bytes,
        headers: list[tuple[bytes, bytes]] | None = None,
        version: str = "1.1",
        body: bytes | None = None,
    ) -> None:
        self.method = method
        self.raw_path, _, self.query = target.partition(b"?")
        path = self.raw_path.decode()
        self.path = unquote(path) if "%" in path else path
        self.headers = [] if headers is None else headers
        self.version = version
        self.client: tuple[str, int] | None = None
        self.scheme = "http"
        self._keep_alive = True
        self._upgrade = False
        self._state: dict[str, Any] | None = None
        self._upload: Upload | None = None
        if body is not None:
            self._upload = upload = Upload(Budget(len(body)), False)
            upload.add(body)
            upload.complete = True

    def __repr__(self) -> str:
        # Dumps and logs show this, and a query or a header may hold a credential.
        return f"<Request {self.method} {self.raw_path.decode()}>"

    def header(self, name: str, default: str = "") -> str:
        """A header's value, by its name in any case. Repeats are joined into one list."""
        wanted = name.lower().encode()
        values = [value for key, value in self.headers if key == wanted]
        if not values:
            return default
        return (b"; " if wanted == b"cookie" else b", ").join(values).decode("latin-1")

    @property
    def params(self) -> dict[str, str]:
        """The query's parameters, decoded. Of a repeated one, the last."""
        return dict(parse_qsl(self.query.decode(), keep_blank_values=True))

    @property
    def state(self) -> dict[str, Any]:
        if self._state is None:
            self._state = {}
        return self._state

    @property
    def body(self) -> bytes:
        """The whole body. It has arrived before a pipeline is given the request."""
        return b"" if self._upload is None else self._upload.whole()

    def json(self) -> Any:
        """The body, parsed. Raises ValueError if it is not JSON."""
        return json.loads(self.body)


class Carrier(Protocol):
    """What brought a request, and takes its reply.

    `request` is the only request that may be written to. Writing to any other does nothing, so a
    handler that outlives its reply, or its client, cannot touch the next one.
    """

    request: Request | None
    transport: net.Connection
    server: tuple[str, int | None]
    file_piece: int  # how much of a file to read and write at a time
    holds_output: bool  # whether what was last written is kept, for other replies to join it

    @property
    def is_abandoned(self) -> bool:
        """Whether the client has left."""

    @property
    def shared(self) -> Site: ...

    def awaits_reply(self, request: Request) -> bool: ...

    def ask_for_body(self, upload: Upload) -> None:
        """Somebody is waiting for more of the current request's body."""

    async def changed(self) -> None:
        """Wait until more body has arrived, output has drained, or the request has ended."""

    async def drain(self, request: Request) -> None: ...

    def flush(self) -> None:
        """Send any output that is being kept."""

    def call_on_end(self, request: Request, callback: Callable[[], object]) -> None:
        """Call back once `request` has been answered, or its client has left."""

    def respond(self, request: Request, head: Head, body: bytes) -> None:
        """Send a whole reply. Raises ValueError, sending nothing, if its length is wrong."""

    def refuse(self, request: Request, status: int, cause: str = "", **headers: str) -> None:
        """Answer with an error; or, if a reply has begun, end it so that it looks cut short."""

    def turn_away(self, request: Request) -> None: ...

    def begin(
        self,
        request: Request,
        head: Head,
        size: int | None = None,
        first: bytes = b"",
        has_trailers: bool = False,
    ) -> None:
        """Begin a reply, which `write` continues and `end` ends."""

    def write(self, request: Request, data: bytes) -> bool:
        """Returns whether more may follow at once; if not, `drain`.

        Raises ValueError if the body would be longer than was declared.
        """

    def end(self, request: Request, data: bytes = b"", trailers: Fields = ()) -> None:
        """Raises ValueError if the body is not as long as was declared."""

    async def sendfile(self, request: Request, file: FileBody, span: range) -> int:
        """Have the system send some of a file, and say how much: none, if it has to be written."""


def path_bytes(path: str, raw_path: bytes) -> bytes:
    """A decoded path's bytes: those that were sent, UTF-8 or not, unless it has been changed."""
    sent = unquote_to_bytes(raw_path)
    return sent if sent.decode(errors="replace") == path else path.encode(errors="surrogateescape")


def server_protocol(version: str) -> str:
    """CGI's form of a version, which has two numbers (RFC 9113 section 8.3.1)."""
    return "HTTP/2.0" if version == "2" else f"HTTP/{version}"


def system_path(request: Request) -> str:
    """The request's path, as the name of a file or the value of an environment variable."""
    path = request.path
    return path if path.isascii() else os.fsdecode(path_bytes(path, request.raw_path))


class Response:
    """The answer to a request.

    `body` is bytes, text, or an async iterable of either, which the server reads as fast as the
    client does and then closes. `headers` has its names in lower case; a list of values repeats
    the header. The server adds Content-Length, Date and Connection.
    """

    __slots__ = ("body", "headers", "status")

    def __init__(
        self,
        body: bytes | str | AsyncIterable[bytes | str] = b"",
        status: int = 200,
        headers: Mapping[str, str | list[str]] | None = None,
    ) -> None:
        self.status = status
        self.headers = {name.lower(): value for name, value in headers.items()} if headers else {}
        if isinstance(body, str):
            body = body.encode()
            self.headers.setdefault("content-type", TEXT)
        self.body: bytes | AsyncIterable[bytes | str] = body

    def __repr__(self) -> str:
        return f"<Response {self.status}>"

    @classmethod
    def json(
        cls, value: object, status: int = 200, headers: Mapping[str, str | list[str]] | None = None
    ) -> "Response":
        """A response with `value` as JSON."""
        response = cls(_to_json(value).encode(), status, headers)
        response.headers.setdefault("content-type", "application/json")
        return response


_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def refusal(status: int, cause: str = "", headers: Mapping[str, str] | None = None) -> Response:
    """The server's own plain-text answer."""
    phrase = HTTPStatus(status).phrase
    return Response(f"{phrase}: {cause}\n" if cause else f"{phrase}\n", status, headers)
