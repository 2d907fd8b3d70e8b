"""Sending a `Response`. A body that takes time is sent by a task, so that no process waits."""

from collections.abc import AsyncIterable
from contextvars import Context

import anyio
from anyio.lowlevel import checkpoint

from pipeflow.extend import Error, Logger, is_interruption

from ._files import FileBody
from ._head import Head, head_from_text
from ._messages import Request, Response
from ._settings import SENDS_PER_TURN

log = Logger("pipeflow.http")

_FILE_STEP = 2 * 1024**2


class CutShort(Error):
    """A body cannot be completed, for a reason that has been logged."""


def as_response(record: object) -> Response:
    """What a pipeline's output means. Raises TypeError if it means nothing."""
    if isinstance(record, str):
        return Response(record)
    if isinstance(record, bytes):
        return Response(record, 200, {"content-type": "application/octet-stream"})
    if isinstance(record, dict | list):
        return Response.json(record)
    kind = type(record).__name__
    raise TypeError(f"a pipeline must answer with a Response, str, bytes, dict or list, not {kind}")


def deliver(request: Request, response: Response, context: Context) -> None:
    """Raises ValueError or TypeError, sending nothing, if the response is not valid."""
    head, body = head_from_text(response.status, response.headers), response.body
    connection = request._connection
    if isinstance(body, bytes):
        connection.respond(request, head, body)
    elif isinstance(body, str):
        connection.respond(request, head, body.encode())
    elif isinstance(body, bytearray | memoryview):
        connection.respond(request, head, bytes(body))
    elif isinstance(body, AsyncIterable):
        request._context = context.copy()
        connection.shared.tasks.start(_send(request, head, body), request._context, request)
    else:
        raise TypeError(f"a body is bytes, str or an async iterable, not {type(body).__name__}")


async def _send(request: Request, head: Head, body: AsyncIterable[bytes | str]) -> None:
    connection = request._connection
    try:
        connection.begin(request, head, body.size if isinstance(body, FileBody) else None)
        if head.bodiless or request.method == "HEAD":
            connection.end(request)
        if isinstance(body, FileBody):
            await send_file(request, body)
        else:
            await _send_pieces(request, body)
        connection.end(request)
    except CutShort:
        pass
    except BaseException as error:
        if is_interruption(error):
            raise
        if not (isinstance(error, OSError) and connection.is_abandoned):
            log.error("a response body failed", path=request.path, exc_info=error)
    finally:
        connection.refuse(request, 500)


async def _send_pieces(request: Request, body: AsyncIterable[bytes | str]) -> None:
    connection, pieces, count = request._connection, aiter(body), 0
    try:
        with anyio.CancelScope() as scope:
            connection.call_on_end(request, scope.cancel)
            while request is connection.request:
                try:
                    piece = await anext(pieces)
                except StopAsyncIteration:
                    break
                if piece is None:
                    raise TypeError("a piece of a body is bytes or str, not None")
                data = piece.encode() if isinstance(piece, str) else piece
                if not connection.write(request, data):
                    await connection.drain(request)
                count += 1
                if count % SENDS_PER_TURN == 0:
                    await checkpoint()
    finally:
        if hasattr(pieces, "aclose"):
            await pieces.aclose()


async def send_file(request: Request, file: FileBody) -> None:
    """Write a file into a reply that has begun."""
    connection = request._connection
    if request is connection.request:
        await file.watch()
    for part in file.parts:
        if isinstance(part, bytes):
            connection.write(request, part)
            continue
        while part and request is connection.request:
            # The last byte is left to `read`, so that a mix of two versions never looks whole.
            step = part[:-1][:_FILE_STEP]
            sent = await connection.sendfile(request, file, step) if step else 0
            if not sent:
                data = await file.read(part.start, min(len(part), connection.file_piece))
                connection.write(request, data)
                await connection.drain(request)
                sent = len(data)
            if part := part[sent:]:
                await checkpoint()
