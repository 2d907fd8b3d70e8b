"""ASGI's extensions for trailers and for sending a file, in both versions of HTTP."""

import os
import sys

import anyio
import pytest
from support import http2
from support.http import browser, finish, more, plain, request, serving, start, talking_to
from support.sockets import until

TAKES_TRAILERS = ["TE: trailers", "Connection: close"]


def with_trailers(*trailers, headers=(), pieces=(b"bo", b"dy")):
    @plain
    async def app(scope, receive, send):
        head = {"type": "http.response.start", "status": 200, "headers": list(headers)}
        await send(head | {"trailers": True})
        for piece in pieces[:-1]:
            await more(send, piece)
        await finish(send, pieces[-1])
        for left, field in zip(range(len(trailers))[::-1], trailers, strict=True):
            message = {"type": "http.response.trailers", "headers": [field]}
            await send(message | {"more_trailers": left > 0})

    return app


@pytest.mark.parametrize("headers", [(), [(b"content-length", b"4")]])
async def test_trailers_follow_the_last_chunk_even_of_a_body_of_known_length(headers):
    app = with_trailers((b"a", b"1"), (b"Content-Length", b"7"), (b"b", b"2"), headers=headers)
    async with talking_to(app=app) as client:
        client.send(request(headers=TAKES_TRAILERS))
        head, _, body = (await client.rest()).partition(b"\r\n\r\n")
    assert b"content-length" not in head
    assert body == b"2\r\nbo\r\n2\r\ndy\r\n0\r\na: 1\r\nb: 2\r\n\r\n"


@pytest.mark.parametrize(
    ("given", "ending"),
    [
        ({"headers": ["Connection: close"]}, b"dy\r\n0\r\n\r\n"),
        ({"headers": TAKES_TRAILERS, "version": "1.0"}, b"\r\n\r\nbody"),
        ({"headers": TAKES_TRAILERS, "method": "HEAD"}, b"close\r\n\r\n"),
    ],
)
async def test_trailers_are_dropped_for_a_client_that_cannot_take_them(given, ending):
    async with talking_to(app=with_trailers((b"a", b"1"))) as client:
        client.send(request(**given))
        assert (await client.rest()).endswith(ending)


@pytest.mark.parametrize("body", [b"", b"body", bytes(200_000)], ids=len)
async def test_trailers_end_an_http2_stream(body):
    app = with_trailers((b"A", b"1"), (b"b", b"2"), pieces=[body])
    async with http2.talking_to(app=app) as client:
        taken, dropped = await client.ask(headers=[("te", "trailers")]), await client.ask()
    assert (taken.body, taken.trailers, taken.ended) == (body, [(b"a", b"1"), (b"b", b"2")], True)
    assert (dropped.body, dropped.trailers, dropped.ended) == (body, None, True)


@pytest.mark.parametrize("trailers", [[], [(b"a", b"1\r\nb: 2")]], ids=["missing", "invalid"])
async def test_a_reply_without_the_trailers_that_it_promised_is_cut_short(trailers):
    async with talking_to(app=with_trailers(*trailers), errors=1) as client:
        client.send(request(headers=TAKES_TRAILERS))
        assert (await client.rest()).endswith(b"dy\r\n")


def sending(path, headers=(), wait=False):
    @plain
    async def app(scope, receive, send):
        await start(send, 200, headers)
        if wait:
            await anyio.wait_all_tasks_blocked()
        await send({"type": "http.response.pathsend", "path": str(path)})

    return app


@pytest.mark.parametrize("size", [0, 100, 3_000_000])
@pytest.mark.parametrize("has_head_gone", [False, True])
@pytest.mark.parametrize("version", [{}, {"http1": False, "http2": True}], ids=["1.1", "2"])
async def test_a_file_is_sent_by_its_path(tmp_path, size, has_head_gone, version):
    (tmp_path / "file").write_bytes(content := os.urandom(size))
    app = sending(tmp_path / "file", wait=has_head_gone)
    async with serving(app=app, http2=True) as server, browser(server, **version) as client:
        assert (await client.head("/")).content == b""
        reply = await client.get("/")
    assert reply.content == content
    assert has_head_gone or reply.headers["content-length"] == str(size)


@pytest.mark.parametrize("name", ["missing", ".", "pipe", "longer"])
async def test_a_path_that_cannot_be_sent_gives_500(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "longer").write_bytes(bytes(200_000))
    app = sending(tmp_path / name, [(b"content-length", b"100000")])
    async with talking_to(app=app, errors=1) as client:
        assert (await client.ask()).status == 500


async def test_a_client_that_leaves_during_a_file_is_no_error(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        file.truncate(100_000_000)
    async with talking_to(app=sending(tmp_path / "file")) as client:
        client.send(request())
        await client.head()
        client.connection.abort()
        await until(lambda: client.server.served)


async def test_starlette_sends_its_files_so_through_its_middleware(tmp_path):
    from fastapi import FastAPI
    from fastapi.responses import FileResponse

    (tmp_path / "file").write_bytes(content := os.urandom(300_000))
    api, kinds = FastAPI(), []
    api.get("/")(lambda: FileResponse(tmp_path / "file"))

    @api.middleware("http")
    async def pass_on(request, call_next):
        return await call_next(request)

    async def app(scope, receive, send):
        await api(scope, receive, lambda message: kinds.append(message["type"]) or send(message))

    async with talking_to(app=app) as client:
        assert (await client.ask()).body == content
    assert "http.response.pathsend" in kinds


@pytest.mark.parametrize(("pathsend", "encoding"), [(None, "gzip"), (True, None)])
async def test_files_are_still_compressed_by_middleware(tmp_path, request, pathsend, encoding):
    from starlette.middleware.gzip import GZipMiddleware
    from starlette.staticfiles import StaticFiles

    request.addfinalizer(lambda: sys.modules.pop(GZipMiddleware.__module__))
    (tmp_path / "a.js").write_bytes(content := b"let a;" * 1000)
    app = GZipMiddleware(StaticFiles(directory=tmp_path))
    async with (
        serving(app=app, pathsend=pathsend, lifespan="off") as server,
        browser(server) as client,
    ):
        reply = await client.get("/a.js")
    assert (reply.content, reply.headers.get("content-encoding")) == (content, encoding)
