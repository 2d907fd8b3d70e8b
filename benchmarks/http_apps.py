"""What the HTTP benchmark serves, its peers' servers, and a WebSocket load. Not a benchmark."""

import asyncio
import itertools
import os
import sys

import pipeflow as pf

HELLO = b"Hello, world!"
JSON = b"application/json"


async def app(scope, receive, send):
    if scope["type"] == "http":
        if scope["method"] == "POST":
            while (await receive()).get("more_body"):
                pass
        headers = [(b"content-type", b"text/plain"), (b"content-length", b"13")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": HELLO})
    elif scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({"type": "websocket.send", "text": message["text"]})


def _after_waiting(seconds):
    """An app that waits once, as for a database, and whose replies differ as real ones do."""
    numbers = itertools.count()

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await asyncio.sleep(seconds)
            body = b'{"number":%d}' % next(numbers)
            headers = [(b"content-type", JSON), (b"content-length", b"%d" % len(body))]
            if scope["path"] == "/tagged":
                headers.append((b"x-request-id", b"%x" % next(numbers)))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    return app


awaits, sleeps = _after_waiting(0), _after_waiting(0.001)


async def events(scope, receive, send):
    """Twenty events, with a wait before each."""
    if scope["type"] == "http":
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for number in range(20):
            await asyncio.sleep(0)
            event = b"data: %d\n\n" % number
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def __getattr__(name):
    """Each server loads only its own framework."""
    if name not in _BUILDERS:
        raise AttributeError(name)
    return _BUILDERS[name]()


def _flow():
    from pipeflow.servers import http

    return pf.map(lambda request: http.Response("Hello, world!"))


def _fastapi():
    from fastapi import FastAPI

    api = FastAPI()

    @api.get("/items/{number}")
    async def item(number: int, q: str = ""):
        return {"number": number, "q": q}

    return api


def _flask():
    from flask import Flask, request

    site = Flask(__name__)
    site.get("/items/<int:number>")(lambda number: {"number": number, "q": request.args["q"]})
    return site


urlpatterns = []


def _django():
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import JsonResponse
    from django.urls import path

    async def item(request, number):
        return JsonResponse({"number": number, "q": request.GET.get("q", "")})

    if not settings.configured:
        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="bench")
    urlpatterns[:] = [path("items/<int:number>", item)]
    return get_asgi_application()


def _starlette_files():
    from starlette.staticfiles import StaticFiles

    return StaticFiles(directory=os.environ["BENCH_FILES"])


_BUILDERS = {
    "django": _django,
    "flask": _flask,
    "flow": _flow,
    "fastapi": _fastapi,
    "starlette_files": _starlette_files,
}


def aiohttp_server(port, loop):
    import uvloop
    from aiohttp import web

    async def hello(request):
        return web.Response(text="Hello, world!")

    site = web.Application()
    site.add_routes([web.get("/", hello), web.static("/files", os.environ["BENCH_FILES"])])
    loop = uvloop.new_event_loop() if loop == "uvloop" else asyncio.new_event_loop()
    web.run_app(site, host="127.0.0.1", port=int(port), access_log=None, loop=loop)


def websocket_load(port, seconds):
    """Print the echoes a second that 64 clients get, each with one message on its way."""
    import uvloop
    from websockets.frames import Frame, Opcode

    message = Frame(Opcode.TEXT, b"x" * 64)
    sent, expected = message.serialize(mask=True), message.serialize(mask=False)
    handshake = (
        b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )
    echoes = 0

    class Client(asyncio.Protocol):
        def connection_made(self, transport):
            self.write = transport.write
            self.write(handshake)

        def data_received(self, data):
            nonlocal echoes
            echoes += data == expected
            self.write(sent)

    async def main():
        loop = asyncio.get_running_loop()
        for _ in range(64):
            await loop.create_connection(Client, "127.0.0.1", int(port))
        await asyncio.sleep(0.05)
        start, before = loop.time(), echoes
        await asyncio.sleep(float(seconds))
        print((echoes - before) / (loop.time() - start))

    uvloop.run(main())


if __name__ == "__main__":
    {"aiohttp": aiohttp_server, "websocket": websocket_load}[sys.argv[1]](*sys.argv[2:])
