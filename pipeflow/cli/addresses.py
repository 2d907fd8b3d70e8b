"""From --listen, --host, --port, --uds, --fd and the service manager's sockets, to endpoints."""

import os
import socket
from dataclasses import replace
from types import SimpleNamespace

import click
from click.core import ParameterSource

from ..log import Logger
from ..net import Address, Endpoint
from ..workers import systemd

log = Logger("pipeflow.serve")

_WAYS = {"listen": "listen", "uds": "uds", "fd": "fd", "host": "port", "port": "port"}


def endpoints_of(options: SimpleNamespace) -> tuple[Endpoint, ...]:
    """Where the command is to listen. Raises a `ClickException` if its options disagree."""
    if options.host is None:
        return ()
    way, passed = _chosen_way(options), systemd.passed_sockets()
    if way == "listen":
        endpoints = [each for given in options.listen for each in _among_passed(given, passed)]
    elif way == "fd":
        endpoints = [Endpoint(_inherited(options.fd), tls=None)]
    elif passed:
        endpoints = [Endpoint(_inherited(fd), tls=None) for fd in passed]
    elif way == "uds":
        endpoints = [Endpoint(Address(f"unix:{options.uds}", 0), tls=None)]
    else:
        endpoints = [Endpoint(Address(options.host, options.port), tls=None)]
    for fd, name in passed.items():
        if all(each.address != _inherited(fd) for each in endpoints):
            cure = f"add --listen fd:{fd}"
            log.warning("a socket that was passed in is not served", name=name, cure=cure)
    return tuple(endpoints)


def _chosen_way(options: SimpleNamespace) -> str:
    """An option overrides a variable. Of two that are equals, neither is dropped."""
    source_of = click.get_current_context().get_parameter_source
    for source in ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT:
        given = {way: name for name, way in _WAYS.items() if source_of(name) is source}
        if len(given) > 1 and given.get("port") == "port" and options.port == 0:
            del given["port"]  # It asks for no port in particular.
        if len(given) > 1:
            first, second, *_ = given.values()
            raise click.UsageError(
                f"give --{first} or --{second}, not both; for several addresses, repeat --listen"
            )
        if given:
            return next(iter(given))
    return "port"


def _inherited(fd: int) -> Address:
    return Address(f"fd:{fd}", 0)


def _among_passed(endpoint: Endpoint, passed: dict[int, str]) -> list[Endpoint]:
    """The passed sockets that have this name or address, and otherwise the endpoint itself."""
    host = endpoint.address.host
    if host.startswith("fd:") and not host[3:].isdecimal():
        fds = [fd for fd, name in passed.items() if name == host[3:]]
        if not fds:
            raise click.ClickException(f"cannot listen on {host}: no socket was passed in as that")
    else:
        fds = [fd for fd in passed if _bound_to(fd) == endpoint.address]
    return [replace(endpoint, address=_inherited(fd)) for fd in fds] or [endpoint]


def _bound_to(fd: int) -> Address:
    with socket.socket(fileno=os.dup(fd)) as sock:
        return Address.of(sock.getsockname())
