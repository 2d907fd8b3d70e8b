"""The HTTP server

The server has one core and the load the other, over loopback. The load is wrk, with 64 connections
unless a row says otherwise (8 for the 1 MB transfers), or h2load for HTTP/2, which is in clear
text. Each server runs the same app, with no access log.

A browser's request has ten headers beside Host (nine in HTTP/2), with X-Forwarded-For and
X-Forwarded-Proto among them. pipeflow and uvicorn act on those two; granian and h2corn leave them
to the app. In the row where all differ, 20,000 clients' cookies and addresses come in turn, and
each reply has its own id. In HTTP/2 too each reply has its own id.

uvicorn has uvloop, and httptools unless zttp is named or the row is for HTTP/2. granian and h2corn
have uvloop and one runtime thread, and granian speaks one version only. Starlette's files run on
uvicorn. aiohttp has uvloop, except for 1 MB files, where asyncio's own loop lets it use sendfile.
nginx has one worker and sendfile, and shows the limit. Any failed request is an error.
"""

import os
import re
import resource
import shutil
import signal
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import trustme

from .harness import BIN, LOAD_CORE, Figure, compare, free_port, pinned, resident_bytes, server

SECONDS = 0.4
IDLE = 10_000
APPS = "benchmarks.http_apps"
ROOT = Path(__file__).resolve().parents[1]
UPLOAD = 'wrk.method = "POST"; wrk.body = string.rep("x", 1048576)'
BROWSER = {
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/126.0 Safari/537.36",
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language": "en-GB,en;q=0.9",
    "Accept-Encoding": "gzip, deflate, br",
    "Referer": "https://shop.example/items",
    "Cookie": "session=0123456789abcdef0123456789abcdef; theme=dark",
    "Connection": "keep-alive",
    "Sec-Fetch-Mode": "navigate",
    "X-Forwarded-For": "203.0.113.7",
    "X-Forwarded-Proto": "https",
}
HEADERS = [part for name, value in BROWSER.items() for part in ("-H", f"{name}: {value}")]
MANY_CLIENTS = """local all, at = {}, 0
function init()
    for n = 1, 20000 do
        wrk.headers["Cookie"] = string.format("session=%032x; theme=dark", n)
        wrk.headers["X-Forwarded-For"] = string.format("10.1.%d.%d", n / 256, n % 256)
        all[n] = wrk.format(nil, wrk.path .. "?page=" .. n)
    end
end
function request() at = at % #all + 1; return all[at] end"""
NGINX = """daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
    scgi_temp_path t;
    server { listen 127.0.0.1:%d; root .; }
}"""


def pipeflow(*arguments):
    return lambda port: [BIN / "pipeflow", "serve", "http", *arguments, "--port", port]


def uvicorn(app, *options):
    quick = ["--loop", "uvloop", "--http", "httptools", "--no-server-header"]
    quiet = [] if "--access-log" in options else ["--no-access-log", "--log-level", "warning"]
    return lambda port: [BIN / "uvicorn", f"{APPS}:{app}", *quick, *quiet, *options, "--port", port]


def granian(app, version="1", interface="asginl"):
    options = ["--interface", interface, "--loop", "uvloop", "--http", version, "--no-ws"]
    return lambda port: [BIN / "granian", *options, "--no-log", "--port", port, f"{APPS}:{app}"]


def h2corn(app):
    options = ["--loop", "uvloop", "--runtime-threads", "1", "--no-access-log", "--lifespan", "off"]
    return lambda port: [BIN / "h2corn", *options, "--port", port, f"{APPS}:{app}"]


def aiohttp(loop):
    return lambda port: [sys.executable, "-m", APPS, "aiohttp", port, loop]


def nginx(folder, port):
    (folder / "nginx.conf").write_text(NGINX % port)
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    return [program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]


class Target:
    """A running server, and the 99th percentile of each run against it, in milliseconds."""

    def __init__(self, port, process):
        self.port, self.process, self.p99, self.served = port, process, [], 0
        self.scheme = "https" if "--ssl-certfile" in process.args else "http"

    def wrk(self, path="/", *options, connections=64):
        url = f"{self.scheme}://127.0.0.1:{self.port}{path}"
        command = ["wrk", "-t1", f"-c{connections}", "-d5s", "--latency", *options, url]

        def measure():
            with subprocess.Popen(
                pinned(LOAD_CORE, command), stdout=subprocess.PIPE, text=True
            ) as wrk:
                time.sleep(SECONDS)  # it can be told only whole seconds
                wrk.send_signal(signal.SIGINT)
                report = wrk.stdout.read()
            if "Non-2xx" in report or "Socket errors" in report:
                raise RuntimeError(f"requests to {self.process.args} failed:\n{report}")
            number, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
            self.p99.append(float(number) * {"us": 1e-3, "ms": 1, "s": 1e3}[unit])
            self.served += int(re.search(r"(\d+) requests in", report)[1])
            return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])

        return measure

    def h2load(self, path, connections, streams):
        headers = [
            part
            for name, value in BROWSER.items()
            if name != "Connection"
            for part in ("-H", f"{name}: {value}")
        ]
        size = f"-c{connections}", f"-m{streams}", f"-D{SECONDS * 1000:.0f}ms"
        command = ["h2load", *size, *headers, f"http://127.0.0.1:{self.port}{path}"]

        def measure():
            report = subprocess.check_output(pinned(LOAD_CORE, command), text=True)
            succeeded, failed = re.search(r"(\d+) succeeded, (\d+) failed", report).groups()
            if int(failed) or not int(succeeded):
                raise RuntimeError(f"requests to {self.process.args} failed:\n{report}")
            self.served += int(succeeded)
            return int(succeeded) / SECONDS

        return measure

    def per_cpu_second(self, load):
        def cpu():
            threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
            return sum(int(each.read_text().split()[0]) for each in threads) / 1e9

        def measure():
            served, used = self.served, cpu()
            load()
            return (self.served - served) / (cpu() - used)

        return measure

    def echoes(self):
        load = pinned(LOAD_CORE, [sys.executable, "-m", APPS, "websocket", self.port, SECONDS])
        return float(subprocess.check_output(load, cwd=ROOT))


@contextmanager
def running(folder, *commands):
    with ExitStack() as stack:
        targets = []
        for command in commands:
            port, environment = free_port(), os.environ | {"BENCH_FILES": str(folder)}
            process = stack.enter_context(server(command(port), port, cwd=ROOT, env=environment))
            targets.append(Target(port, process))
            ask(port, targets[-1].scheme).close()  # some listen before they have loaded their app
        yield targets


def ask(port, scheme="http"):
    client = socket.create_connection(("127.0.0.1", port), 10)
    if scheme == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        client = context.wrap_socket(client)
    client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    client.recv(1000)
    return client


def requests(work, ours, peers, **goals):
    return compare(work, ours, peers, unit="requests/s", goals=goals)


def serving(app, *options):
    return pipeflow("--app", f"{APPS}:{app}", *options)


def browsers(folder):
    """Apps that wait, asked as a browser behind a proxy asks."""
    names = "uvicorn", "uvicorn with zttp", "granian", "h2corn"

    def commands(app):
        return serving(app), uvicorn(app), uvicorn(app, "--http", "zttp"), granian(app), h2corn(app)

    def each_of(work, loads, **goals):
        ours, *theirs = loads
        return requests(work, ours, dict(zip(names, theirs, strict=True)), **goals)

    with running(folder, *commands("awaits")) as targets:
        loads = (target.wrk("/", *HEADERS) for target in targets)
        yield from each_of("an app that awaits once", loads, uvicorn=1.5, granian=1)
        mine, theirs = (statistics.median(target.p99) for target in targets[:2])
        yield Figure("its p99", f"{mine:.2f} ms", f"uvicorn's {theirs:.2f} ms", mine <= theirs)

        (folder / "many.lua").write_text(MANY_CLIENTS)
        loads = (target.wrk("/tagged", *HEADERS, "-s", folder / "many.lua") for target in targets)
        work = "the same, where all requests and replies differ"
        yield from each_of(work, loads, uvicorn=2, h2corn=1)

    for work, app, connections, goals in (
        ("an app that sleeps 1 ms, 512 connections", "sleeps", 512, {"uvicorn": 1.5, "granian": 1}),
        ("a stream of 20 small events", "events", 64, {"uvicorn": 2}),
    ):
        with running(folder, *commands(app)) as targets:
            loads = (each.wrk("/", *HEADERS, connections=connections) for each in targets)
            yield from each_of(work, loads, **goals)

    pem = folder / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    for work, app, options in (
        ("FastAPI JSON", "fastapi", []),
        ("Django JSON", "django", []),
        ("an app that awaits once, over TLS", "awaits", ["--ssl-certfile", pem]),
        ("an app that awaits once, with the access log", "awaits", ["--access-log"]),
    ):
        with running(folder, serving(app, *options), uvicorn(app, *options)) as targets:
            ours, peer = (target.wrk("/items/7?q=abc", *HEADERS) for target in targets)
            yield from requests(work, ours, {"uvicorn": peer}, uvicorn=1)


def http2(folder):
    """An app that awaits once, and whose replies all differ."""
    commands = {
        "pipeflow": serving("awaits", "--http2"),
        "uvicorn": uvicorn("awaits", "--http", "zttp", "--http2"),
        "granian": granian("awaits", "2"),
        "h2corn": h2corn("awaits"),
    }
    with running(folder, *commands.values()) as targets:
        for work, connections, streams, goals in (
            ("16 connections of 10 streams", 16, 10, {"uvicorn": 2, "granian": 2, "h2corn": 1}),
            ("64 connections of one stream", 64, 1, {"granian": 1.5}),
        ):
            loads = (target.h2load("/tagged", connections, streams) for target in targets)
            peers = dict(zip(commands, loads, strict=True))
            yield from requests(f"HTTP/2, {work}", peers.pop("pipeflow"), peers, **goals)


def wsgi(folder):
    with running(folder, serving("flask", "--wsgi"), granian("flask", "1", "wsgi")) as targets:
        ours, peer = (target.wrk("/items/7?q=abc", *HEADERS) for target in targets)
        yield from requests("Flask JSON", ours, {"granian": peer})


def asgi(folder):
    """An app that never waits, asked with no header but Host."""
    peers = uvicorn("app", "--no-proxy-headers"), granian("app")
    with running(folder, serving("app"), serving("app", "--backend", "trio"), *peers) as targets:
        ours, on_trio, peer, rust = targets
        peers = {"uvicorn": peer.wrk(), "granian": rust.wrk()}
        yield from requests("small ASGI reply", ours.wrk(), peers)
        yield Figure("small ASGI reply, on trio", f"{on_trio.wrk()():,.0f} requests/s")

        (folder / "upload.lua").write_text(UPLOAD)
        loads = {
            "1 MB upload": lambda to: to.wrk("/", "-s", folder / "upload.lua", connections=8),
            "no keep-alive": lambda to: to.wrk("/", "-H", "Connection: close"),
            "WebSocket echo": lambda to: to.echoes,
        }
        for work, load in loads.items():
            yield from requests(work, load(ours), {"uvicorn": load(peer)}, uvicorn=1)


def pipeline(folder):
    with running(folder, pipeflow("--pipeline", f"{APPS}:flow"), aiohttp("uvloop")) as (ours, peer):
        yield from requests("`--pipeline` reply", ours.wrk(), {"aiohttp": peer.wrk()}, aiohttp=2)


def files(folder):
    commands = (
        pipeflow(folder),
        uvicorn("starlette_files", "--no-proxy-headers"),
        partial(nginx, folder),
    )
    with running(folder, *commands, aiohttp("uvloop"), aiohttp("asyncio")) as targets:
        ours, starlette, limit, *best = targets
        for name, size, connections in (("1 KB", 2**10, 64), ("1 MB", 2**20, 8)):
            (folder / str(size)).write_bytes(os.urandom(size))
            peers = {
                "aiohttp": best.pop(0).wrk(f"/files/{size}", connections=connections),
                "Starlette": starlette.wrk(f"/{size}", connections=connections),
                "nginx": limit.wrk(f"/{size}", connections=connections),
            }
            load = ours.wrk(f"/{size}", connections=connections)
            yield from requests(f"static file, {name}", load, peers, aiohttp=2, Starlette=2)
        # wrk cannot read large files as fast as they can be sent, so see also what they cost.
        cost = {"aiohttp": targets[-1].per_cpu_second(peers["aiohttp"])}
        yield from compare(
            "static file, 1 MB, by server CPU",
            ours.per_cpu_second(load),
            cost,
            unit="requests/CPU s",
        )


def idle(folder):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * IDLE), hard))
    command = serving("app", "--timeout-keep-alive", "600")
    with running(folder, command, command) as (crowded, alone), ExitStack() as clients:
        before = resident_bytes(crowded.process.pid)
        for _ in range(IDLE):
            clients.enter_context(ask(crowded.port))
        each = (resident_bytes(crowded.process.pid) - before) / IDLE / 1000
        yield Figure("memory for an idle connection", f"{each:.1f} KB", "under 20 KB", each < 20)
        work = f"small ASGI reply beside {IDLE:,} idle connections"
        yield from requests(work, crowded.wrk(), {"none idle": alone.wrk()})


def run():
    with tempfile.TemporaryDirectory() as folder:
        for part in (browsers, http2, wsgi, asgi, pipeline, files, idle):
            yield from part(Path(folder))
