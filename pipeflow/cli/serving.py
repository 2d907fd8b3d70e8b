"""What the servers' commands share: options, logging, signals, draining and workers.

A server's command is this much:

    @click.command()
    @server_options(port=7000)
    def command(settings: Settings) -> None:
        run_server(settings, serve(flow, listen=settings.listen, tls=settings.tls))
"""

import functools
import importlib.util
import os
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, field, replace
from math import inf
from types import SimpleNamespace
from typing import Any, Literal, NoReturn

import click

from .. import net
from ..flow import Flow
from ..net._address import remove_if_abandoned
from ..net._endpoint import EndpointError
from ..observe import dump_on_signal
from ..workers import systemd
from ..workers.lifecycle import Server
from ..workers.reloading import Sources
from ..workers.serving import allow_open_files, serve, supervise
from ..workers.supervisor import Supervision
from ..workers.worker import SupervisorLine
from .addresses import endpoints_of
from .loading import import_stages, load_flow, load_object, search_first, specification_errors
from .logs import command_log
from .repeats import option_once
from .serving_options import (
    COMMON_OPTIONS,
    WORKER_COUNT,
    WORKER_TIMEOUT,
    listener_options,
    option_names,
    original_environment,
)

__all__ = ["Server", "Settings", "option_once", "run_server", "server_options"]

_Body = Callable[..., None]


@dataclass(frozen=True)
class Settings:
    """The shared options. `listen` is for `net.Listener`, and `host` and `port` are its first."""

    host: str
    port: int
    listen: tuple[net.Endpoint, ...]
    tls: ssl.SSLContext | None
    max_connections: int
    processes: int | Literal["auto"] | None
    backend: str
    grace: float
    admin: net.Address | None
    _supervisor: SupervisorLine | None = field(repr=False)

    @property
    def worker(self) -> int:
        """This worker's number, from 1; or 0 without workers."""
        return self._supervisor.number if self._supervisor else 0

    def flow(self, text: str) -> Flow[Any, Any]:
        """The flow of a `--pipeline` option: MODULE:NAME, or a specification."""
        return load_flow(text)

    def load(self, name: str) -> Any:
        """The object that MODULE:NAME names, such as an app."""
        return load_object(name)


def server_options(
    port: int | None,
    *,
    workers_variable: str | None = None,
    check: Callable[..., None] = lambda host, **options: None,
) -> Callable[[_Body], _Body]:
    """Add the shared options to a command, which gets them as its first argument, a `Settings`.

    `port` is the default port, or None for a command that listens on nothing. `workers_variable`
    names an environment variable that is the default for `--workers`. With workers, the command's
    body runs in each of them, and not in the supervisor. `check` gets the host and the command's
    own options before anything is bound, in the supervisor too, and may raise a `ClickException`.
    """
    shared = ([] if port is None else listener_options(port)) + COMMON_OPTIONS

    def decorate(body: _Body) -> _Body:
        @functools.wraps(body)
        def command(**options: Any) -> None:
            values = dict.fromkeys(option_names(listener_options(0)))
            values |= {name: options.pop(name) for name in option_names(shared)}
            with _one_line_errors():
                check_host = functools.partial(check, **options)
                body(_prepare(SimpleNamespace(**values), workers_variable, check_host), **options)

        for option in reversed(shared):
            option(command)
        return command

    return decorate


def _prepare(
    options: SimpleNamespace, workers_variable: str | None, check_host: Callable[[str], None]
) -> Settings:
    """Act on the shared options. A supervisor never returns."""
    _check(options)
    systemd.notify_socket()
    supervisor, context = SupervisorLine.take(), click.get_current_context()
    dump_on_signal(as_json=options.log_format == "json")
    if options.app_dir or options.log_config:  # A log's configuration may name the app's classes.
        search_first(options.app_dir or ".")
    fields = {"worker": supervisor.number} if supervisor else {}
    context.with_resource(
        command_log(options.log_level, options.log_format, options.log_config, **fields)
    )
    max_connections = options.max_connections or net.MAX_CONNECTIONS
    allow_open_files(2 * max_connections + 1024)
    admin = None
    if options.admin_port is not None:
        admin = net.Address(options.admin_host, options.admin_port)
    endpoints = tuple(supervisor.endpoints) if supervisor else endpoints_of(options)
    for host in [each.address.host for each in endpoints] or [""]:
        check_host(host)
    if supervisor is None and (workers := _worker_count(options, workers_variable)):
        _supervise(options, workers, endpoints, admin)

    import_stages(options.imports)
    if supervisor is None and options.uds_mode is not None:
        endpoints = tuple(_bound_with_mode(each, options.uds_mode) for each in endpoints)
    host, port = endpoints[0].address if endpoints else ("", 0)
    cert, key = options.ssl_certfile, options.ssl_keyfile
    return Settings(
        host=host,
        port=port,
        listen=endpoints,
        tls=net.server_context(cert, key) if cert else None,
        max_connections=max_connections,
        processes=options.processes,
        backend=options.backend,
        grace=options.grace,
        admin=admin,
        _supervisor=supervisor,
    )


def _check(options: SimpleNamespace) -> None:
    if options.uds_mode is not None and not (
        options.uds or any(each.address.path for each in options.listen)
    ):
        raise click.UsageError("--uds-mode needs --uds, or --listen unix:PATH")
    needs = {
        "ssl-keyfile": "ssl-certfile",
        "limit-max-requests-jitter": "limit-max-requests",
        **dict.fromkeys(["reload-dir", "reload-include", "reload-exclude"], "reload"),
    }
    for flag, needed in needs.items():
        given, present = (getattr(options, name.replace("-", "_")) for name in (flag, needed))
        if given not in (None, ()) and not present:
            raise click.UsageError(f"--{flag} needs --{needed}")
    if "" in (*options.reload_include, *options.reload_exclude):
        raise click.UsageError("a pattern for --reload cannot be empty")
    if options.reload:
        _require("--reload", "watchfiles", extra="reload")
    if options.admin_port is not None:
        _require("--admin-port", "prometheus-client", extra="metrics")


def _require(flag: str, package: str, extra: str) -> None:
    if importlib.util.find_spec(package.replace("-", "_")) is None:
        raise click.ClickException(f"{flag} needs {package}: pip install '.[{extra}]'")


def _bound_with_mode(endpoint: net.Endpoint, mode: int) -> net.Endpoint:
    if (path := endpoint.address.path) is None:
        return endpoint
    fd = net.bind(*endpoint.address, mode=mode).detach()
    click.get_current_context().call_on_close(functools.partial(remove_if_abandoned, path))
    return replace(endpoint, address=net.Address(f"fd:{fd}", 0))


def _worker_count(options: SimpleNamespace, variable: str | None) -> int:
    """How many workers to supervise, or 0 to serve in this process."""
    if options.workers or options.reload:
        return int(options.workers or 1)
    if variable and (text := os.environ.get(variable)):
        try:
            return int(WORKER_COUNT(text))
        except click.BadParameter as error:
            raise click.UsageError(f"{variable}: {error.message}") from None
    return 1 if options.limit_max_requests or options.timeout_worker else 0


def _supervise(
    options: SimpleNamespace,
    workers: int,
    endpoints: Sequence[net.Endpoint],
    admin: net.Address | None,
) -> NoReturn:
    timeout, jitter = options.timeout_worker, options.limit_max_requests_jitter
    if timeout is None:  # In development, what blocks a worker for long is a debugger.
        timeout = 0 if options.reload else WORKER_TIMEOUT
    supervision = Supervision(
        workers=workers,
        grace=options.grace,
        timeout=timeout or inf,
        max_requests=options.limit_max_requests or inf,
        jitter=(options.limit_max_requests or 0) // 10 if jitter is None else jitter,
        reload=options.reload,
        socket_mode=options.uds_mode,
    )
    sources = None
    if options.reload:
        directories = options.reload_dir or [".", options.app_dir or "."]
        patterns = options.reload_include, options.reload_exclude
        sources = Sources(directories, *patterns, also=options.env_file)
    sys.exit(supervise(supervision, original_environment(), endpoints, admin, sources))


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        with specification_errors():
            yield
    except EndpointError as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        plain = error.strerror if error.filename is None else None
        raise click.ClickException(plain or str(error)) from error


@asynccontextmanager
async def _listening_as_asked(
    serving: AbstractAsyncContextManager[Server], asked: Sequence[net.Endpoint]
) -> AsyncIterator[Server]:
    """A server that takes only `host` and `port` must not drop the rest of --listen in silence."""
    async with serving as server:
        have = getattr(server, "endpoints", asked)
        if len(have) < len(asked) or any(
            (wanted.proxy, wanted.redirect) != (got.proxy, got.redirect)
            or (wanted.tls and not got.tls)
            for wanted, got in zip(asked, have, strict=False)
        ):
            raise EndpointError("this server takes one plain address: it needs settings.listen")
        yield server


def run_server(settings: Settings, serving: AbstractAsyncContextManager[Server]) -> None:
    """Run a server on the chosen back end until a signal has drained it, or it has finished.

    An `OSError` or `SpecError` becomes a `click.ClickException`. Other errors escape as they are.
    """
    serving = _listening_as_asked(serving, settings.listen)
    with _one_line_errors():
        serve(serving, settings.backend, settings.grace, settings._supervisor, settings.admin)
