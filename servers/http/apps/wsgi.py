"""WSGI apps (PEP 3333). a2wsgi runs them in threads; what it leaves to a server is added here."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import anyio

from .._messages import path_bytes
from .._site import App, Message
from .asgi import Disconnected

WsgiApp = Callable[[dict[str, Any], Any], Iterable[bytes]]
THREADS = 10
_FAILURES = "pipeflow.failures"


def wsgi(app: WsgiApp, threads: int = THREADS) -> App:
    """An ASGI app that runs a WSGI app, such as Flask, in `threads` threads. For asyncio only."""
    try:
        from a2wsgi import WSGIMiddleware
    except ImportError:
        raise ImportError("a WSGI app needs a2wsgi: pip install '.[wsgi]'") from None

    def in_thread(environ: Any, start_response: Any) -> Iterator[bytes]:
        scope = environ["asgi.scope"]
        path = path_bytes(scope["path"], scope["raw_path"]).removeprefix(
            scope["root_path"].encode()
        )
        environ["PATH_INFO"] = path.decode("latin-1")
        environ["wsgi.errors"] = sys.stderr
        environ["wsgi.input_terminated"] = True  # or a chunked body is taken to be empty
        body = app(environ, start_response)
        try:
            for piece in body:
                yield piece
                if scope[_FAILURES]:
                    break
        finally:
            if hasattr(body, "close"):
                body.close()

    adapter: Any = WSGIMiddleware(in_thread, workers=threads)

    async def call(scope: Message, receive: Any, send: Any) -> None:
        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            raise SystemExit("a WSGI app needs the asyncio back end")
        if scope["type"] != "http":
            await adapter(scope, receive, send)
            return
        failures: list[Exception] = []
        unsent: list[Message] = []

        async def receive_whole() -> Any:
            # a2wsgi would pass off the part that came as the whole body.
            if (message := await receive())["type"] == "http.disconnect":
                raise Disconnected("the client left before it had sent its body")
            return message

        async def send_or_note(message: Message) -> None:
            if message.get("more_body") and not message["body"]:
                return
            unsent.append(message)
            if message["type"] == "http.response.start":
                return  # it waits for the body, so that an error before then can still give 500
            try:
                while unsent and not failures:
                    await send(unsent.pop(0))
            except Exception as error:
                # If it escaped, a2wsgi would take no more from the thread, which would hang.
                failures.append(error)

        # With an underscore, a client's X_User could pass for a proxy's X-User.
        headers = [field for field in scope["headers"] if b"_" not in field[0]]
        scope = scope | {"headers": headers, _FAILURES: failures}
        await adapter(scope, receive_whole, send_or_note)
        if failures:
            raise failures[0]

    return call
