"""The server's topology, and its life from listening to drained."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from typing import Any, Final, Literal

import pipeflow as pf
from pipeflow import net
from pipeflow.extend import MAX_RECORD, as_flow, inline, named, server_pool
from pipeflow.net import Server
from pipeflow.stages import tcplisten

from ._session import SessionSettings, between_ends, check, session

IDLE_TIMEOUT: Final = 300.0
_FIRST_PROCESSES: Final = 4
_ECHO: Final = named(pf.map(inline("{record}")), "echo")


def pipeline(
    flow: pf.Flow[Any, Any] | str | None = None,
    listener: net.Listener | int = 0,
    *,
    processes: int | Literal["auto"] | None = None,
    max_connections: int = net.MAX_CONNECTIONS,
    raw: bool = False,
    max_line: int = MAX_RECORD,
    idle_timeout: float | None = IDLE_TIMEOUT,
) -> pf.Flow[Any, Any]:
    """The whole server as a flow that has not been started. `serve` runs one of these."""
    if max_line < 1 or max_connections < 1:
        raise ValueError("max_line and max_connections must be at least 1")
    if idle_timeout is not None and not 0 < idle_timeout < inf:
        raise ValueError("idle_timeout must be more than 0, or None for no limit")
    each = _ECHO if flow is None else as_flow(flow)
    takes_input = each.graph.takes_input
    process = session(SessionSettings(between_ends(each), takes_input, raw, max_line, idle_timeout))
    return tcplisten(listener) | server_pool(process, processes, max_connections, _FIRST_PROCESSES)


@asynccontextmanager
async def serve(
    flow: pf.Flow[Any, Any] | str | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 7000,
    listen: net.Endpoints = (),
    sock: socket.socket | None = None,
    tls: ssl.SSLContext | None = None,
    raw: bool = False,
    processes: int | Literal["auto"] | None = None,
    max_connections: int = net.MAX_CONNECTIONS,
    max_line: int = MAX_RECORD,
    idle_timeout: float | None = IDLE_TIMEOUT,
    write_timeout: float | None = net.WRITE_TIMEOUT,
    grace: float = 30.0,
    plain: bool = False,
) -> AsyncIterator[Server]:
    """Serve until the block ends, and then drain as `stop(grace)` does.

    Each connection gets a fresh run of `flow`, with its lines as records, and is sent what comes
    out as lines. With no flow, the server echoes. With `raw`, records are chunks of bytes. `host`
    may be `unix:PATH` or `fd:N`. `listen` takes the values of `--listen`, in place of `host` and
    `port`. `processes` is how many clients are served at once, or "auto".

    Entering raises `OSError` if the address cannot be used, and `SpecError` for a bad flow. A
    failure in a connection's pipeline is logged, and ends only that connection.
    """
    refusal = b"" if raw else b"error: too many connections\n"
    with net.Listener(
        host,
        port,
        listen=listen,
        sock=sock,
        tls=tls,
        handshake_timeout=min(idle_timeout or net.HANDSHAKE_TIMEOUT, net.HANDSHAKE_TIMEOUT),
        write_timeout=write_timeout,
        max_connections=max_connections,
        refusal=refusal,
        not_tls=b"" if raw else b"error: this port speaks TLS\n",
    ) as listener:
        if flow is not None:
            await check(as_flow(flow))
        whole = pipeline(
            flow,
            listener,
            processes=processes,
            max_connections=max_connections,
            raw=raw,
            max_line=max_line,
            idle_timeout=idle_timeout,
        )
        async with whole.start(grace=0, plain=plain, show_records=False, on_timeout="log") as run:
            server = Server(listener, run)
            yield server
            await server.stop(grace)
