"""WSGI apps (PEP 3333), as ASGI apps.

The app runs in a thread, from its call to its body's `close`. The thread posts what it has for the
client, and what it wants of it, to the request's task, which alone calls `send` and `receive`.
"""

import io
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import copy_context
from enum import Enum, auto
from functools import partial
from queue import SimpleQueue
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import anyio
import sniffio

from pipeflow.extend import from_any_thread

from .._head import head_from_pairs
from .._site import App, Message
from .asgi import Disconnected
from .wsgi_environ import Environ, Input, environ_of
from .wsgi_threads import Job, Threads

WsgiApp = Callable[[Environ, Any], Iterable[bytes]]
THREADS, SPARE_THREADS = 10, 256
# Seconds for which a stream or an upload may hold a thread before that counts as a spare one,
# and before it can be cut off if there is no spare one left.
_BRIEF, _PATIENCE = 0.02, 0.5
# Nothing is cut off until a request has waited this long for a thread, since a burst soon passes.
_LONGEST_WAIT = 3.0  # httpx waits 5 s for a reply
# A body no larger than this has arrived, in memory, before the app takes a thread.
_SMALL_BODY = 64 * 1024
# How far a thread may get ahead of its client, and what a piece costs beside its bytes.
_AHEAD, _PIECE_OVERHEAD = 256 * 1024, 64


def wsgi(app: WsgiApp, threads: int = THREADS, *, spare_threads: int | None = None) -> App:
    """An ASGI app that runs a WSGI app, such as Flask, in `threads` threads.

    Streamed replies and slow uploads may have `spare_threads` more: 256, or none if `threads` is 1.
    """
    if threads < 1:
        raise ValueError(f"threads cannot be {threads}")
    if spare_threads is None:
        spare_threads = SPARE_THREADS if threads > 1 else 0  # the app may not be safe with two
    if spare_threads < 0:
        raise ValueError(f"spare_threads cannot be {spare_threads}")
    pool = Threads(threads, spare_threads)

    async def call(scope: Message, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await _Relay(receive, send).run(app, environ_of(scope), pool)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            for _ in range(2):
                await send({"type": (await receive())["type"] + ".complete"})

    return call


class _Signal(Enum):
    WANTS_BODY = auto()
    WANTS_ROOM = auto()
    DONE = auto()


class _Relay:
    """One request's task, and the way to it from the thread."""

    def __init__(self, receive: Any, send: Any) -> None:
        self._receive, self._send = receive, send
        self._posts: deque[Message | bytes | _Signal] = deque()
        self._answers: SimpleQueue[Message | None] = SimpleQueue()
        self._call_soon = from_any_thread()
        self._posted: anyio.Event | None = None
        self._is_waking = self._has_begun = self._is_streaming = self._awaits_body = False
        self._raised: BaseException | None = None  # by the app
        self.failure: BaseException | None = None  # why the client can be sent no more

    async def run(self, app: WsgiApp, environ: Environ, threads: Threads) -> None:
        length = environ.get("CONTENT_LENGTH")
        if length and (int(length) > _SMALL_BODY or "HTTP_EXPECT" in environ):
            arriving = Input(lambda: self.ask(_Signal.WANTS_BODY))
            environ["wsgi.input"] = io.BufferedReader(arriving, _SMALL_BODY)
            await self._call(app, environ, threads)
            return
        # An app need not read past CONTENT_LENGTH, so a body that declares none must be measured.
        with SpooledTemporaryFile(_SMALL_BODY) as body:
            if await self._gather(body):
                if environ.pop("HTTP_TRANSFER_ENCODING", None) or body.tell():
                    environ["CONTENT_LENGTH"] = str(body.tell())
                body.seek(0)
                environ["wsgi.input"] = body
                await self._call(app, environ, threads)

    async def _gather(self, body: IO[bytes]) -> bool:
        """Returns whether all of it has come."""
        while (message := await self._receive())["type"] == "http.request":
            body.write(message.get("body", b""))
            if not message.get("more_body"):
                return True
        return False

    async def _call(self, app: WsgiApp, environ: Environ, threads: Threads) -> None:
        job = partial(copy_context().run, self._in_thread, app, environ)
        try:
            threads.submit(job)
            if not await self._relay(while_quick=threads.spare > 0):
                await self._relay_slowly(job, threads)
        except BaseException:
            self._give_up("the request has been cancelled")
            raise
        try:
            if (error := self._raised or self.failure) is not None:
                raise error
        finally:
            error = self._raised = self.failure = None

    def _give_up(self, reason: str) -> None:
        self.failure = Disconnected(reason)
        self._answers.put(None)

    async def _relay_slowly(self, job: Job, threads: Threads) -> None:
        """Go on with a call that may last as long as its client likes."""
        is_done = False
        async with anyio.create_task_group() as group:
            group.start_soon(self._make_way, job, threads, group.cancel_scope)
            is_done = await self._relay()
            group.cancel_scope.cancel()
        if is_done:
            return
        threads.warnings.warn(
            "slow requests are cut off, since no spare WSGI thread is left",
            spare_threads=threads.spare,
            cure="add workers, or raise spare_threads= in a program",
        )
        self._give_up("the server cut the request off, since others were waiting for its thread")
        await self._relay()
        if not self._has_begun:
            self._raised = self.failure = None
            headers = [(b"retry-after", b"1")]
            await self._send({"type": "http.response.start", "status": 503, "headers": headers})
            await self._send(_body_message(b"", False))

    async def _make_way(self, job: Job, threads: Threads, relaying: anyio.CancelScope) -> None:
        """See that this call does not keep others from a thread on its client's account."""
        cut_off_at = anyio.current_time() + _PATIENCE
        while True:
            await anyio.sleep(_BRIEF)
            if self._is_streaming or self._awaits_body:
                if threads.set_aside(job):
                    return
                if anyio.current_time() >= cut_off_at and threads.have_been_awaited(_LONGEST_WAIT):
                    relaying.cancel()
                    return

    async def _relay(self, *, while_quick: bool = False) -> bool:
        """Returns whether the call is done. `while_quick` stops where the client sets the pace."""
        posts = self._posts
        while True:
            while not posts:
                self._posted = anyio.Event()
                await self._posted.wait()
            post = posts.popleft()
            if post is _Signal.DONE:
                return True
            may_be_slow = while_quick and type(post) is not dict
            if may_be_slow and not (posts and posts[-1] is _Signal.DONE):
                posts.appendleft(post)
                return False
            if post is _Signal.WANTS_BODY:
                self._awaits_body = True
                self._answers.put(None if self.failure else await self._receive())
                self._awaits_body = False
            elif post is _Signal.WANTS_ROOM:
                self._answers.put(None)
            elif isinstance(post, dict):
                await self._pass_on(post)
            else:
                assert isinstance(post, bytes)
                pieces = [post]
                while posts and isinstance(following := posts[0], bytes):
                    pieces.append(following)
                    posts.popleft()
                await self._pass_on(_body_message(b"".join(pieces), True))

    async def _pass_on(self, message: Message) -> None:
        if self.failure is None:
            self._has_begun, self._is_streaming = True, message.get("more_body", False)
            try:
                await self._send(message)
            except Exception as error:
                self.failure = error  # the thread has yet to close the body

    def _wake(self) -> None:
        self._is_waking = False
        if self._posted is not None:
            self._posted.set()

    # In the thread

    def post(self, *posts: Message | bytes | _Signal) -> None:
        self._posts.extend(posts)
        if not self._is_waking:
            self._is_waking = True
            self._call_soon(self._wake)

    def ask(self, signal: _Signal) -> Message | None:
        """Post this and wait for the task's answer, which is None if it has gone."""
        if self.failure is not None:
            return None
        self.post(signal)
        return self._answers.get()

    def _in_thread(self, app: WsgiApp, environ: Environ) -> None:
        sniffio.current_async_library_cvar.set(None)  # there is no event loop in this thread
        try:
            if self.failure is None:
                _Reply(self, environ["REQUEST_METHOD"] == "HEAD").get_from(app, environ)
        except BaseException as error:
            self._raised = error
        self.post(_Signal.DONE)


def _body_message(body: bytes, has_more: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": has_more}


class _Reply:
    """The server's side of PEP 3333, in the thread."""

    def __init__(self, relay: _Relay, is_for_head: bool) -> None:
        self._relay, self._is_silent = relay, is_for_head
        self._start: Message | None = None
        self._left: int | None = None  # of a declared length
        self._ahead = 0
        self._is_started = self._has_begun = self._has_ended = False

    def get_from(self, app: WsgiApp, environ: Environ) -> None:
        body = app(environ, self.start_response)
        try:
            if isinstance(body, list | tuple):
                self._send(b"".join(body), is_last=True)
                return
            for piece in body:
                self._send(piece)
                if self._relay.failure is not None or (self._is_silent and self._has_ended):
                    return
            self._send(b"", is_last=True)
        finally:
            if hasattr(body, "close"):
                body.close()

    def start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and self._has_begun:
            # Even if the app catches this, its reply must not end as though all were well.
            self._start = None
            try:
                raise exc_info[1].with_traceback(exc_info[2])
            finally:
                exc_info = None
        if self._is_started and not exc_info:
            raise RuntimeError("start_response has been called twice, without exc_info")
        self._is_started, self._start = True, None
        fields = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers]
        head = head_from_pairs(int(status.partition(" ")[0]), fields)
        self._start = {"type": "http.response.start", "status": head.status, "headers": fields}
        self._left = None if head.bodiless or self._is_silent else head.length
        return self.write

    def write(self, piece: bytes) -> None:
        if self._relay.failure is not None:
            raise self._relay.failure
        self._send(piece, forces_head=True)

    def _send(self, piece: bytes, *, is_last: bool = False, forces_head: bool = False) -> None:
        if type(piece) is not bytes:
            piece = b"".join([piece])  # a copy of a buffer, and an error for text
        if not (piece or is_last or forces_head):
            return
        if self._start is None:
            raise RuntimeError(
                "the app went on with a reply that had failed"
                if self._is_started
                else "the app has given a body without calling start_response"
            )
        if self._left is not None:
            self._left -= len(piece)
            if self._left < 0 or (is_last and self._left):
                raise ValueError("the response body is not as long as its Content-Length says")
            is_last |= not self._left
        if self._has_ended:
            return
        if self._is_silent and not is_last:
            piece, is_last = b"", True
        post = _body_message(piece, False) if is_last else piece
        self._relay.post(*([post] if self._has_begun else [self._start, post]))
        self._has_begun, self._has_ended = True, is_last
        self._ahead += len(piece) + _PIECE_OVERHEAD
        if self._ahead > _AHEAD and not is_last:
            self._ahead = 0
            self._relay.ask(_Signal.WANTS_ROOM)
