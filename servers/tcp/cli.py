"""`pipeflow serve tcp`."""

import click

from pipeflow import net
from pipeflow.cli.serving import Settings, option_once, run_server, server_options
from pipeflow.extend import MAX_RECORD

from ._server import IDLE_TIMEOUT, serve

_SECONDS = click.FloatRange(0, 1e9)


@click.command("tcp")
@server_options(port=7000)
@option_once("--pipeline", metavar="SPEC", help="Or MODULE:NAME. Without it, the server echoes.")
@click.option("--raw", is_flag=True, help="Records are chunks of bytes, not lines of text.")
@click.option(
    "--max-line",
    default=MAX_RECORD,
    type=click.IntRange(1),
    help="In bytes. With --raw, it bounds a tcp.reader.",
)
@click.option(
    "--idle-timeout",
    default=IDLE_TIMEOUT,
    type=_SECONDS,
    help="Seconds without traffic that end a connection; 0 for no limit.",
)
@click.option(
    "--write-timeout",
    default=net.WRITE_TIMEOUT,
    type=_SECONDS,
    help="Seconds for which a client may read nothing of its reply; 0 for no limit.",
)
def command(
    settings: Settings,
    pipeline: str | None,
    raw: bool,
    max_line: int,
    idle_timeout: float,
    write_timeout: float,
) -> None:
    """Give each TCP client a fresh run of a pipeline: its lines in, and records out as lines."""
    server = serve(
        None if pipeline is None else settings.flow(pipeline),
        listen=settings.listen,
        tls=settings.tls,
        processes=settings.processes,
        max_connections=settings.max_connections,
        raw=raw,
        max_line=max_line,
        idle_timeout=idle_timeout or None,
        write_timeout=write_timeout or None,
    )
    run_server(settings, server)
