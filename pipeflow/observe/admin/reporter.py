"""A server's end of its line to the admin port.

A question is a line of text: its number and its topic. An answer is a line of JSON. Answers come
from the event loop, so that getting one at all shows that the loop runs.
"""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any, Final

import anyio

from ...log import Logger
from ...net import Certificate
from .instruments import Instruments
from .spools import find_spools, read_routes

log = Logger("pipeflow.admin")

_SEND_TIMEOUT: Final = 5.0


class Reporter:
    """Set `stopping` once the server has begun to drain."""

    def __init__(self, line: socket.socket, certificate: Certificate | None = None) -> None:
        self.stopping = False
        self._line, self._certificate = line, certificate
        line.settimeout(_SEND_TIMEOUT)

    @asynccontextmanager
    async def reporting(self, server: Any) -> AsyncIterator[None]:
        """Answer for `server` until the block ends, and then send its last readings."""
        with closing(Instruments(server, self._certificate)) as instruments:
            self._run = server.run._engine if hasattr(server, "run") else None
            self._tell(spools=find_spools(self._run) if self._run else {})
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._answer, instruments)
                    yield
                    group.cancel_scope.cancel()
            finally:
                self.stopping = True
                with anyio.CancelScope(shield=True):
                    self._tell(metrics=await self._find_out("metrics", instruments))

    async def _answer(self, instruments: Instruments) -> None:
        unread = b""
        while True:
            await anyio.wait_readable(self._line)
            try:
                data = self._line.recv(65536)
            except OSError:
                return
            if not data:
                return
            *questions, unread = (unread + data).split(b"\n")
            if asked := dict(question.decode().split() for question in questions):
                answers = {
                    each: await self._find_out(each, instruments) for each in {*asked.values()}
                }
                self._tell(answered=max(map(int, asked)), **answers)

    async def _find_out(self, topic: str, instruments: Instruments) -> object:
        try:
            if topic == "metrics":
                routes = read_routes(self._run) if self._run else {}
                return list((await instruments.read() | routes).items())
            if topic == "dump":
                from .._dump import jeremy

                return jeremy(records=False)
        except Exception:  # Looking at a server must never be the end of it.
            log.exception(f"no {topic} could be made")
        return None

    def _tell(self, **news: object) -> None:
        news["state"] = "stopping" if self.stopping else "serving"
        try:
            self._line.sendall(json.dumps(news).encode() + b"\n")
        except OSError:
            pass  # The supervisor has gone, and this worker is about to.
