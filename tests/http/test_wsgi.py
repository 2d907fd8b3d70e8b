"""WSGI apps."""

import gc
import io
import sys
import threading
from contextlib import AsyncExitStack
from contextvars import ContextVar
from wsgiref.validate import validator

import anyio
import h11
import pytest
from support import http2
from support.http import chunked, connected, fetch, request, serving, talking_to
from support.sockets import until

from pipeflow.servers import http
from pipeflow.servers.http.apps.wsgi_threads import Threads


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
        client.send(request("/", "POST", ["Content-Length: 100000"]) + b"part")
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


def answering(function):
    """An app whose body is the `repr` of what `function` makes of the environment."""

    def app(environ, start_response):
        body = repr(function(environ)).encode()
        start_response("200 OK", [("Content-Type", "text/plain")])
        return [body]

    return app


async def test_the_standard_librarys_validator_finds_no_fault_in_either_version():
    app = http.wsgi(validator(answering(lambda environ: environ["wsgi.input"].read(9))))
    async with http2.talking_to(app=app) as client:
        assert (await client.ask("/", "POST", body=b"new")).body == b"b'new'"
        assert (await fetch(client.server, "/", "POST", body=b"old")).body == b"b'old'"


async def test_exc_info_before_the_body_replaces_the_head():
    def app(environ, start_response):
        start_response("200 OK", [("X-First", "1"), ("Content-Length", "1")])
        yield b""
        try:
            raise ValueError
        except ValueError:
            start_response("500 Oops", [("X-Second", "2")], sys.exc_info())
        yield b"sorry"

    async with talking_to(app=http.wsgi(app)) as client:
        reply = await client.ask()
    assert (reply.status, reply.body, reply.headers["x-second"]) == (500, b"sorry", "2")
    assert "x-first" not in reply.headers


@pytest.mark.parametrize("is_caught", [False, True])
async def test_exc_info_within_the_body_cuts_the_reply_short(is_caught):
    def app(environ, start_response):
        start_response("200 OK", [])
        yield b"part"
        try:
            start_response("500 Oops", [], (KeyError, KeyError("lost"), None))
        except KeyError:
            if not is_caught:
                raise

    async with talking_to(app=http.wsgi(app), errors=1) as client:
        client.send(request())
        assert ((await client.head()).status, await client.piece()) == (200, b"part")
        with pytest.raises(h11.RemoteProtocolError):
            await client.body()


@pytest.mark.parametrize(
    ("calls", "body"),
    [
        ([], [b"no head"]),
        ([("200 OK", []), ("404 Not Found", [])], [b""]),
        ([("fine", [])], [b""]),
        ([("200 OK", [("X", "a\r\nb: c")])], [b""]),
        ([("200 OK", [])], ["text"]),
        ([("200 OK", [("Content-Length", "2")])], [b"long"]),
        ([("200 OK", [("Content-Length", "9")])], [b"short"]),
    ],
)
async def test_an_app_that_breaks_the_rules_gives_500(calls, body):
    def app(environ, start_response):
        for call in calls:
            start_response(*call)
        return body

    async with talking_to(app=http.wsgi(app), errors=1) as client:
        assert (await client.ask()).status == 500


async def test_what_is_written_goes_out_at_once_and_before_what_is_returned():
    seen = threading.Event()

    def app(environ, start_response):
        start_response("200 OK", [])(b"written")
        assert seen.wait(10)
        return [b", then ", b"returned"]

    async with talking_to(app=http.wsgi(app)) as client:
        client.send(request())
        await client.head()
        assert await client.piece() == b"written"
        seen.set()
        assert await client.body() == b", then returned"


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("body", [b"", b"a\nbc\r\n\nd", b"line\n" * 30_000], ids=len)
async def test_the_input_reads_as_a_file_does(body, is_chunked):
    ways = [
        lambda file: file.readlines(),
        lambda file: list(file),
        lambda file: [
            file.readline(4096),
            file.readline(1),
            file.read(2),
            file.read(),
            file.read(1),
        ],
        lambda file: [file.readlines(3), file.read(None)],
    ]
    app = answering(lambda environ: ways[int(environ["QUERY_STRING"])](environ["wsgi.input"]))
    async with talking_to(app=http.wsgi(app)) as client:
        for number, way in enumerate(ways):
            if is_chunked:
                client.send(request(f"/?{number}", "POST", ["Transfer-Encoding: chunked"]))
                client.send(chunked(*filter(None, [body[:3], body[3:]])))
            else:
                client.send(request(f"/?{number}", "POST", body=body))
            assert (await client.reply()).body == repr(way(io.BytesIO(body))).encode()


@pytest.mark.parametrize(
    ("root_path", "target", "path_info"),
    [
        ("", "/shop/a", "/a"),
        ("", "/shop", ""),
        ("", "/a", "/a"),
        ("", "/shopping", "/shopping"),
        ("/shop", "/shop/a", "/shop/a"),
    ],
)
async def test_the_variable_script_name_is_taken_off_the_path(
    monkeypatch, root_path, target, path_info
):
    monkeypatch.setenv("SCRIPT_NAME", "/shop")
    app = answering(lambda environ: (environ["SCRIPT_NAME"], environ["PATH_INFO"]))
    async with talking_to(app=http.wsgi(app), root_path=root_path) as client:
        assert (await client.ask(target)).body == repr(("/shop", path_info)).encode()


async def test_the_reply_does_not_wait_for_close_but_a_stop_does():
    replied, closed = threading.Event(), []

    class Body:
        def __iter__(self):
            yield b"ok"

        def close(self):
            closed.append(replied.wait(10))

    def app(environ, start_response):
        start_response("200 OK", [])
        return Body()

    async with talking_to(app=http.wsgi(app)) as client:
        assert (await client.ask()).body == b"ok"
        replied.set()
    assert closed == [True]


async def test_an_endless_body_ends_for_head_and_waits_for_a_client_that_does_not_read(monkeypatch):
    monkeypatch.setattr("pipeflow.servers.http.apps.asgi._PATIENCE", 0.01)
    made = []

    def app(environ, start_response):
        start_response("200 OK", [])
        while True:
            made.append(10_000)
            yield bytes(10_000)

    async with http2.talking_to(app=http.wsgi(app)) as client:
        assert (await client.ask("/", "HEAD")).ended
        stream = client.open()
        stream.is_read = False
        await client.until(lambda: len(stream.body) == 65_535)
        for _ in range(20):
            await client.round_trip()
        assert sum(made) < 1_000_000
        client.cancel(stream)


@pytest.mark.parametrize("size", [0, 5, 300_000])
async def test_a_body_of_no_declared_length_is_given_one(size):
    def read_as_django_does(environ):
        assert "HTTP_TRANSFER_ENCODING" not in environ  # or Bottle would decode it again
        return environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH", 0)))

    body, app = b"x" * size, http.wsgi(answering(read_as_django_does))
    async with http2.talking_to(app=app) as new, connected(new.server) as old:
        old.send(request("/", "POST", ["Transfer-Encoding: chunked"]))
        old.send(chunked(*filter(None, [body])))
        assert (await old.reply()).body == repr(body).encode()
        assert (await new.ask("/", "POST", body=body)).body == repr(body).encode()


async def test_the_app_is_not_called_with_part_of_a_body_of_no_declared_length():
    calls = []
    async with talking_to(app=http.wsgi(answering(calls.append))) as client:
        client.send(request("/", "POST", ["Transfer-Encoding: chunked"]) + b"4\r\npart\r\n")
        await until(lambda: client.server.requests_in_flight)
        client.connection.abort()
        await until(lambda: client.server.served)
    assert not calls


async def test_the_protocol_has_two_numbers_in_http2():
    app = http.wsgi(answering(lambda environ: environ["SERVER_PROTOCOL"]))
    async with http2.talking_to(app=app) as client:
        assert (await client.ask()).body == b"'HTTP/2.0'"


async def test_a_small_body_that_comes_slowly_holds_no_thread():
    app = http.wsgi(answering(lambda environ: environ["wsgi.input"].read()), threads=1)
    async with talking_to(app=app) as slow:
        slow.send(request("/", "POST", ["Content-Length: 4"]) + b"sl")
        await until(lambda: slow.server.requests_in_flight)
        assert (await fetch(slow.server)).body == b"b''"
        slow.send(b"ow")
        assert (await slow.reply()).body == b"b'slow'"


async def test_threads_run_at_once_keep_no_context_and_end_with_the_app():
    everyone, threads = threading.Barrier(3, timeout=10), set()
    variable = ContextVar("variable", default="unset")

    def meet(environ):
        threads.add(threading.current_thread())
        everyone.wait()
        return variable.get(), variable.set("set") and None

    async with http2.talking_to(app=http.wsgi(answering(meet), threads=3)) as client:
        for stream in [client.open() for _ in range(6)]:
            assert (await client.finished(stream)).body == b"('unset', None)"
    assert len(threads) == 3
    del client
    await anyio.wait_all_tasks_blocked()
    gc.collect()
    await until(lambda: not any(each.is_alive() for each in threads))


class Slow:
    """An app whose calls last, and clients that make them last."""

    def __init__(self):
        self.began, self.ended, self.go_on = [], [], threading.Event()

    def __call__(self, environ, start_response):
        start_response("200 OK", [])
        return [b"quick"] if environ["PATH_INFO"] == "/" else self._body(environ)

    def _body(self, environ):
        self.began.append(thread := threading.current_thread())
        try:
            environ["wsgi.input"].read()
            yield b"first"
            while environ["PATH_INFO"] == "/download" and not self.go_on.is_set():
                yield bytes(100_000)
            self.go_on.wait(20)
        finally:
            self.ended.append(thread is threading.current_thread())

    async def add_client(self, stack, server, kind):
        client, before = await stack.enter_async_context(connected(server)), len(self.began)
        stack.callback(self.go_on.set)
        client.send(request(f"/{kind}", "POST", ["Content-Length: 100000"] * (kind == "upload")))
        await until(lambda: len(self.began) > before)
        return client


def warnings_of(server):
    return [event["event"] for event in server.log if event["log_level"] == "warning"]


@pytest.mark.parametrize("kind", ["events", "download", "upload"])
async def test_slow_clients_leave_threads_for_the_others(kind):
    slow = Slow()
    async with serving(app=http.wsgi(slow)) as server:
        async with AsyncExitStack() as stack:
            for _ in range(12):
                await slow.add_client(stack, server, kind)
            assert (await fetch(server)).body == b"quick"
            assert not slow.ended
        await until(lambda: slow.ended == [True] * 12)
        await until(lambda: sum(each.is_alive() for each in slow.began) <= 10)


@pytest.mark.parametrize("kind", ["download", "upload"])
async def test_past_the_spare_threads_a_slow_client_makes_way(kind, monkeypatch):
    monkeypatch.setattr("pipeflow.servers.http.apps.wsgi._PATIENCE", 0)
    monkeypatch.setattr("pipeflow.servers.http.apps.wsgi._LONGEST_WAIT", 0.05)
    slow = Slow()
    app = http.wsgi(slow, threads=1, spare_threads=1)
    async with serving(app=app, errors=int(kind == "download")) as server:
        async with AsyncExitStack() as stack:
            await slow.add_client(stack, server, kind)
            late = await slow.add_client(stack, server, kind)
            assert (await fetch(server)).body == b"quick"
            assert slow.ended == [True]
            if kind == "upload":
                assert (await late.reply()).status == 503
            else:
                with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
                    await late.reply()
        assert any("cut off" in event for event in warnings_of(server))


async def test_past_the_spare_threads_a_short_wait_cuts_nobody_off(monkeypatch):
    monkeypatch.setattr("pipeflow.servers.http.apps.wsgi._PATIENCE", 0)
    slow, set_aside, tries = Slow(), Threads.set_aside, []
    app = http.wsgi(slow, threads=1, spare_threads=1)
    async with serving(app=app) as server, AsyncExitStack() as stack:
        clients = [await slow.add_client(stack, server, "events") for _ in range(2)]
        clients.append(await stack.enter_async_context(connected(server)))
        clients[-1].send(request("/events"))
        await until(lambda: server.requests_in_flight == 3)
        monkeypatch.setattr(
            Threads, "set_aside", lambda *given: tries.append(1) or set_aside(*given)
        )
        await until(lambda: len(tries) > 2 or "cut off" in str(warnings_of(server)))
        slow.go_on.set()
        assert [(await each.reply()).body for each in clients] == [b"first"] * 3


async def test_one_thread_stays_one_and_a_wait_for_it_is_logged():
    slow = Slow()
    async with serving(app=http.wsgi(slow, threads=1)) as server, AsyncExitStack() as stack:
        first = await slow.add_client(stack, server, "events")
        assert not warnings_of(server)
        second = await stack.enter_async_context(connected(server))
        second.send(request("/events"))
        await until(lambda: warnings_of(server) == ["requests wait for a WSGI thread"])
        slow.go_on.set()
        assert (await first.reply()).body == (await second.reply()).body == b"first"
    assert len(set(slow.began)) == 1
