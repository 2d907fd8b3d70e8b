"""Messages and peers for the mail tests."""

import os
import re
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from click.testing import CliRunner

from pipeflow.cli.main import main
from pipeflow.servers import smtp

from .processes import wait_until
from .sockets import dial

STAMPS = b"Date: Mon, 1 Jan 2024 00:00:00 +0000\r\nMessage-ID: <1@x.test>\r\n"
"""Mail that has these is spooled unchanged."""
AWKWARD = STAMPS + (
    b"Subject: awkward\r\n\r\n.\r\n..\r\n.x\r\nFrom me\r\n\xc3\xa9\xff\r\n" + b"y" * 998 + b"\r\n"
)
HANG_UP = "hang up"


def mail(body=b"Subject: hi\r\n\r\nhello\r\n", *, sender="a@x.test", to="b@y.test", **more):
    return smtp.Message(sender, to, body, **more)


def text_of(message):
    """What the client sent: the body without the Received header that the server added."""
    body = message if isinstance(message, bytes) else message.body
    return body[re.search(rb"Received: .*?;\r\n\t[^\r]*\r\n", body, re.DOTALL).end() :]


def entries(path):
    with smtp.Spool(path) as spool:
        return list(spool.entries())


def fill(path, *messages):
    with smtp.Spool(path) as spool:
        spool.add(*messages)
    return messages


async def drain(path, to, **options):
    async with smtp.relay(path, to, once=True, **{"processes": 1, **options}) as relay:
        await relay.wait()
    return relay.tally


def pipeflow(*arguments, **options):
    command = [sys.executable, "-m", "pipeflow", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=50, check=False, **options)


def refusal_of(*arguments):
    """The status and complaint of a command that ends before it serves, run within this process."""
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return done.exit_code, done.stderr


class Talk:
    """A client that says exactly what it is told to."""

    def __init__(self, stream):
        self.stream = stream
        self.last = b""

    async def reply(self):
        """The next reply's code, or None if the server has closed."""
        while (line := await self.stream.readline())[3:4] == b"-":
            pass
        self.last = line
        return int(line[:3]) if line else None

    async def say(self, data, replies=1):
        await self.stream.send(data)
        return [await self.reply() for _ in range(replies)]

    async def begin(self, to="b@y.test"):
        envelope = f"MAIL FROM:<a@x.test>\r\nRCPT TO:<{to}>\r\nDATA\r\n"
        assert await self.say(envelope.encode(), 3) == [250, 250, 354]

    async def send(self, text=b"hello\r\n", to="b@y.test"):
        await self.begin(to)
        return (await self.say(text + b".\r\n"))[0]


@asynccontextmanager
async def talking(port, **options):
    with await dial(port, **options) as stream:
        talk = Talk(stream)
        assert await talk.reply() == 220
        assert await talk.say(b"EHLO client.test\r\n") == [250]
        yield talk


class NextHop(socketserver.ThreadingTCPServer):
    """A mail server that can refuse, stall or hang up.

    `script(command)` sees "CONNECT", each command, and "." after a text. It returns a reply, or
    None for the usual one. A reply that ends in HANG_UP is followed by a close.
    """

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, script, port, offers, tls):
        super().__init__(("127.0.0.1", port), _Conversation)
        self.script, self.offers, self.tls = script, offers, tls
        self.port = self.server_address[1]
        self.to = f"127.0.0.1:{self.port}"
        self.commands, self.received, self.sockets = [], [], set()
        self.on_line = None

    def count(self, command):
        return sum(said.startswith(command) for said in self.commands)

    @property
    def open_connections(self):
        """Those that the client has not closed, though a script may still be stalling them."""
        return sum(map(_is_open, list(self.sockets)))

    @property
    def bodies(self):
        return [body for _, _, body in self.received]

    def hang_up(self, farewell=b""):
        for sock in list(self.sockets):
            try:
                sock.sendall(farewell)
                sock.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            raise


def _is_open(sock):
    try:
        return bool(sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError as error:
        return isinstance(error, BlockingIOError)


class _Conversation(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.sockets.add(self.request)
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.lines = self.request.makefile("rb")
        try:
            self.converse()
        finally:
            self.lines.close()
            self.server.sockets.discard(self.request)
            self.request.close()

    def answer(self, command, usual, on_success=None):
        self.server.commands.append(command)
        scripted = self.server.script(command) or usual
        reply = scripted.removesuffix(HANG_UP)
        if on_success and reply[:1] in ("2", ""):
            on_success()
        self.request.sendall(reply.encode() + b"\r\n" * bool(reply))
        if reply != scripted:
            raise ConnectionAbortedError
        return reply[0] in "23"

    def converse(self):
        hop, sender, to = self.server, None, []
        self.answer("CONNECT", "220 hop.test")
        while line := self.lines.readline():
            command = (line[:4].upper() + line[4:]).decode().rstrip()
            verb, address = command[:4], "".join(re.findall("<(.*?)>", command)[:1])
            if verb == "EHLO":
                offers = "".join(f"250-{offer}\r\n" for offer in ("hop.test", *hop.offers))
                self.answer(command, offers + "250 HELP")
            elif verb == "MAIL":
                if self.answer(command, "250 ok" if sender is None else "503 nested MAIL"):
                    sender, to = address, []
            elif verb == "RCPT":
                to += [address] * self.answer(command, "503 no" if sender is None else "250 ok")
            elif verb == "DATA":
                if self.answer(command, "354 go on" if to else "554 no recipients"):
                    self.take_text(sender, to)
                    sender, to = None, []
            elif verb == "STAR":
                if self.answer(command, "220 go on"):
                    self.request = hop.tls.wrap_socket(self.request, server_side=True)
                    self.lines = self.request.makefile("rb")
            else:
                sender, to = None, []
                usual = {"QUIT": "221 bye" + HANG_UP, "AUTH": "235 ok"}.get(verb, "250 ok")
                self.answer(command, usual)

    def take_text(self, sender, to):
        lines = []
        while (line := self.lines.readline()) != b".\r\n":
            if not line:
                raise ConnectionAbortedError
            lines.append(line.removeprefix(b"."))
            if self.server.on_line:
                self.server.on_line(self.request)
        message = (sender, to, b"".join(lines))
        self.answer(".", "250 taken", lambda: self.server.received.append(message))


@contextmanager
def next_hop(script=lambda command: None, *, port=0, offers=("PIPELINING", "8BITMIME"), tls=None):
    with NextHop(script, port, offers, tls) as hop:
        threading.Thread(target=hop.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield hop
        finally:
            hop.shutdown()
            hop.hang_up()


@contextmanager
def reserved_port():
    """A port that is handed to nobody else. It refuses connections until a server is given it."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@contextmanager
def smtp_sink(program):
    """Postfix's test server. Yields its address, and a function that gives what it has dumped."""

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # It refuses to run as root, and so needs a folder that anyone can reach.
    user = ["-u", "nobody"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        os.chmod(folder, 0o777)
        command = [program, *user, "-d", f"{folder}/mail.", f"127.0.0.1:{port}", "100"]
        with subprocess.Popen(command) as sink:
            try:
                wait_until(listening)
                yield f"127.0.0.1:{port}", lambda: [f.read_bytes() for f in Path(folder).iterdir()]
            finally:
                sink.terminate()
