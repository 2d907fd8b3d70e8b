"""`tcplisten`, `tcpdata` and `tcpclient`."""

import ssl
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Final, Literal, TypedDict, Unpack

from ... import net
from ...extend import (
    IO,
    MAX_RECORD,
    Bell,
    Chunks,
    Delay,
    Delimited,
    Place,
    Placed,
    Prefixed,
    Receipt,
    Scanner,
    TextLines,
    Work,
    builtin,
)
from ...extend.operands import require_string
from .dialogue import Dialogue, Rules, blame_peer

_MAX_SECONDS: Final = 1e9


def _port(scanner: Scanner) -> int:
    return scanner.require(scanner.integer(), "a port number")


def _check_port(port: int, lowest: int) -> None:
    if not lowest <= port <= 65535:
        raise ValueError(f"a port is a number from {lowest} to 65535, not {port}")


def _listen_operands(scanner: Scanner) -> dict[str, Any]:
    options: dict[str, Any] = {"port": _port(scanner)}
    while keyword := scanner.keyword("BACKLOG", "LOCALIPaddress", "REUSEADDR", "GETSOCKName"):
        if keyword == "backlog":
            options["backlog"] = scanner.require(scanner.integer(), "a number")
        elif keyword == "localipaddress":
            options["host"] = scanner.require(scanner.word(), "an address")
        elif keyword == "getsockname":
            options["getsockname"] = True
    return options


@builtin("TCPLISTEN", inputs=0, endless=True, operands=_listen_operands)
def tcplisten(
    port: int | net.Listener,
    *,
    host: str = "127.0.0.1",
    backlog: int = net.BACKLOG,
    getsockname: bool = False,
) -> Work[Any, Any]:
    """Write a record, a `net.Connection`, for each client that connects.

    A connection is closed if its record is finished with before `tcpdata`, or a stage of your own,
    has taken it up. The address is loopback unless given. GETSOCKNAME first writes the address
    that is listened on, which tells you the port if you gave 0. REUSEADDR is always in effect.
    A stop ends the listening, but the clients that have been accepted are still written.
    From Python, `port` may be a `net.Listener`, which this stage closes.

    Syntax:
        TCPLISTEN port [BACKLOG n] [LOCALIPaddress address] [REUSEADDR] [GETSOCKName]

    Example:
        tcplisten 0 getsockname | take 1 | count lines
        => 1
    """
    if isinstance(port, int):
        _check_port(port, 0)
    if not 0 <= backlog < 2**31:
        raise ValueError(f"the backlog cannot be {backlog}")

    async def listen(io: IO) -> None:
        listener = net.Listener(host, port, backlog=backlog) if isinstance(port, int) else port
        waiting, arrived = listener.waiting, Bell()

        def accept(connection: net.Connection) -> None:
            waiting.append(connection)
            arrived.ring()
            if io.stopping:
                listener.close()

        io.until_stopped()  # A stop is ours to notice: the clients that wait are still passed on.
        try:
            listener.start(accept)
            if getsockname:
                await io.output(listener.address)
            while waiting or not io.stopping:
                if not waiting:
                    await io.wait(arrived)
                    continue
                connection = waiting[0]
                receipt = Receipt(_close_unclaimed, connection, copy_context())
                try:
                    await io.output(connection, receipt=receipt)
                finally:
                    waiting.popleft()  # Only now, so that metrics count the one on offer.
        finally:
            listener.close()
            while waiting:
                waiting.popleft().abort()

    return listen


def _close_unclaimed(receipt: Receipt) -> None:
    if not receipt.tag.attached:
        receipt.tag.abort()


class Options(TypedDict, total=False):
    """The operands of `tcpdata` and `tcpclient`. `prefix` is 2 for SF, and 4 for SF4."""

    prefix: Literal[2, 4]
    deblock: str
    lines: bool
    max_record: int
    greeting: bool
    oneresponse: bool
    linger: float
    timeout: float
    keepalive: bool


def _seconds(word: str) -> float | None:
    return float(word) if word.replace(".", "", 1).isdecimal() else None


def _data_operands(scanner: Scanner, *more_flags: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    flags = ("LINES", "GREETING", "ONERESPONSE", "KEEPALIVe", *more_flags)
    while word := scanner.keyword("SF", "SF4", "DEBLOCK", "LINGER", "TIMEOUT", "LIMIT", *flags):
        if word in ("sf", "sf4"):
            options["prefix"] = 2 if word == "sf" else 4
        elif word == "deblock":
            options[word] = _delimiter(scanner)
        elif word in ("linger", "timeout"):
            options[word] = scanner.require(scanner.convert(_seconds), "a number of seconds")
        elif word == "limit":
            options["max_record"] = scanner.require(scanner.integer(), "a number of bytes")
        else:
            options[word] = True
    return options


def _delimiter(scanner: Scanner) -> str:
    form = scanner.require(scanner.keyword("CRLF", "LINEND", "STRing"), "CRLF, LINEND or STRING")
    if form == "linend":
        return scanner.character() or "\n"
    return "\r\n" if form == "crlf" else require_string(scanner)


def _rules(options: Options) -> Rules:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if not all(0 <= options.get(name, 0) <= _MAX_SECONDS for name in ("linger", "timeout")):  # type: ignore[operator]
        raise ValueError(f"a time is from 0 to {_MAX_SECONDS:,.0f} seconds")
    return Rules(
        _framing(options),
        greeting=options.get("greeting", False),
        in_turns=options.get("oneresponse", False),
        linger=options.get("linger"),
        timeout=options.get("timeout") or None,
        keepalive=options.get("keepalive", False),
    )


def _framing(options: Options) -> Callable[[], Chunks]:
    if ("prefix" in options) + ("deblock" in options) + options.get("lines", False) > 1:
        raise ValueError("give only one of SF, SF4, DEBLOCK and LINES")
    if (limit := options.get("max_record", MAX_RECORD)) < 1:
        raise ValueError("the limit must be at least 1")
    if "prefix" in options:
        return partial(Prefixed, options["prefix"], limit)
    if "deblock" in options:
        if not options["deblock"]:
            raise ValueError("the delimiter is empty")
        return partial(Delimited, options["deblock"].encode("utf-8", "surrogateescape"), limit)
    return partial(TextLines, limit) if options.get("lines") else Chunks


@builtin(
    "TCPDATA", delay=Delay.MAYBE_ANY, effects=True, discards_output=True, operands=_data_operands
)
def tcpdata(**options: Unpack[Options]) -> Work[Any, Any]:
    """Talk to the client whose connection, from `tcplisten`, is the first input record.

    Later input records are sent, and what is received is written. The operands are those of
    `tcpclient`. When the client has finished sending, the output ends, but the input is still
    sent until it ends too.

    Syntax:
        TCPDATA [{SF, SF4, LINES, DEBLOCK {CRLF, LINEND [xorc], STRing dstring}}] [LIMIT n]
            [GREETING] [ONERESPONSE] [LINGER n] [TIMEOUT n] [KEEPALIVe]
    """
    rules = _rules(options)

    async def serve(io: IO) -> None:
        connection = await io.peek()
        if not isinstance(connection, net.Connection):
            kind = type(connection).__name__
            raise TypeError(f"the first record must be a connection from tcplisten, not a {kind}")
        dialogue = Dialogue(connection, rules, serving=True)
        io.consume()
        await dialogue.run(io)

    return serve


def _client_operands(scanner: Scanner) -> dict[str, Any]:
    host = scanner.require(scanner.word(), "an address")
    port = 0 if host.startswith("unix:") else _port(scanner)
    return {"host": host, "port": port, **_data_operands(scanner, "TLS")}


@builtin(
    "TCPCLIENT",
    delay=Delay.MAYBE_ANY,
    stepped=False,
    effects=True,
    discards_output=True,
    operands=_client_operands,
)
def tcpclient(
    host: str, port: int = 0, *, tls: bool | ssl.SSLContext = False, **options: Unpack[Options]
) -> Work[Any, Any]:
    """Connect to a server, send it the input records, and write what it sends.

    Text is sent as UTF-8 with nothing added, and output records are chunks of bytes. SF and SF4
    frame records both ways, behind a 2- or 4-byte length that counts itself. DEBLOCK cuts what is
    received into text. LINES is text lines both ways. LIMIT bounds a received record, at 1 MiB.

    GREETING: the server speaks first. ONERESPONSE: one reply is awaited for each record sent.
    TIMEOUT n: fail after n seconds in which nothing is sent or received. TLS checks the server's
    certificate against the system's authorities.

    The stage ends when the server closes. At the end of its input it closes its own side, and
    goes on receiving, for at most LINGER seconds. Without LINGER or TIMEOUT it fails if the server
    is then silent for 10. It also fails if the server resets, or TLS is cut off within a record.

    In the pipeline of a raw TCP server it is a proxy: it waits for a slow reply, and half-closes
    and resets pass both ways.

    Syntax:
        TCPCLIENT {address port, unix:path} [TLS]
            [{SF, SF4, LINES, DEBLOCK {CRLF, LINEND [xorc], STRing dstring}}] [LIMIT n]
            [GREETING] [ONERESPONSE] [LINGER n] [TIMEOUT n] [KEEPALIVe]
    """
    rules = _rules(options)
    if not host.startswith("unix:"):
        _check_port(port, 1)

    async def call(io: IO, place: Place) -> None:
        context = ssl.create_default_context() if tls is True else tls or None
        timeout = rules.timeout or net.CONNECT_TIMEOUT
        served = net.Channel.current()
        try:
            connection = await net.connect(host, port, tls=context, timeout=timeout)
        except OSError as error:
            raise blame_peer(error) from None
        await Dialogue(connection, rules, sending=not place.first, served=served).run(io)

    return Placed(lambda place: partial(call, place=place))
