"""WSGI apps."""

import threading

import pytest
from support.http import connected, fetch, request, serving, talking_to
from support.sockets import until

from pipeflow.servers import http

pytestmark = pytest.mark.backends("asyncio")


async def test_the_environment_has_the_paths_bytes_and_no_header_that_could_pass_for_another():
    seen = {}

    def app(environ, start_response):
        seen.update(environ)
        start_response("200 OK", [])
        return [b"ok"]

    async with talking_to(app=http.wsgi(app), root_path="/api") as client:
        reply = await client.ask("/caf%E9", headers=["X-User: ann", "X_User: eve"])
    assert reply.body == b"ok"
    assert (seen["SCRIPT_NAME"], seen["PATH_INFO"]) == ("/api", "/caf\xe9")
    assert seen["HTTP_X_USER"] == "ann"


async def test_an_error_before_the_body_gives_500():
    def app(environ, start_response):
        start_response("200 OK", [])
        yield b""
        raise ValueError

    async with talking_to(app=http.wsgi(app), errors=1) as client:
        assert (await client.ask()).status == 500


async def test_a_body_that_was_cut_short_is_not_taken_for_the_whole():
    reading, outcomes = threading.Event(), []

    def app(environ, start_response):
        reading.set()
        try:
            outcomes.append(environ["wsgi.input"].read())
        except OSError:
            outcomes.append("failed")
            raise

    async with talking_to(app=http.wsgi(app)) as client:
        client.send(request("/", "POST", ["Transfer-Encoding: chunked"]) + b"4\r\npart\r\n")
        await until(reading.is_set)
        client.connection.abort()
        await until(lambda: outcomes)
    assert outcomes == ["failed"]


async def test_a_stream_whose_client_leaves_gives_its_thread_back(monkeypatch):
    monkeypatch.setattr("pipeflow.servers.http.apps.asgi._PATIENCE", 0.01)
    closed = []

    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            yield b"first"
            while environ["PATH_INFO"] == "/endless":
                yield b"more"
        finally:
            closed.append(environ["PATH_INFO"])

    async with serving(app=http.wsgi(app, threads=1)) as server:
        async with connected(server) as client:
            client.send(request("/endless"))
            await client.head()
        assert (await fetch(server)).body == b"first"
    assert closed == ["/endless", "/"]


@pytest.mark.backends("trio")
async def test_on_trio_it_does_not_start():
    with pytest.raises(http.StartupFailed, match="asyncio"):
        async with serving(app=http.wsgi(print)):
            pass
