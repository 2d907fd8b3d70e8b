"""Addresses as people write them, and the listening sockets that they name."""

import errno
import os
import socket
import stat
from contextlib import suppress
from typing import Any, NamedTuple

BACKLOG = 4096


class Address(NamedTuple):
    """A host and port. A Unix socket has the host `unix:PATH` and port 0."""

    host: str
    port: int

    @classmethod
    def of(cls, name: Any) -> "Address":
        """From what `getsockname` or `accept` gave."""
        if not isinstance(name, tuple):
            return cls("unix:" + os.fsdecode(name or ""), 0)
        host = name[0]
        return cls(host.removeprefix("::ffff:") if "." in host else host, name[1])

    @property
    def path(self) -> str | None:
        """The file of a Unix socket, or None for any other address."""
        return self.host.removeprefix("unix:") if self.host.startswith("unix:") else None

    def __str__(self) -> str:
        if self.path is not None or self.host.startswith("fd:"):
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def bind(
    host: str,
    port: int,
    *,
    backlog: int = BACKLOG,
    share: bool = False,
    mode: int | None = None,
    dual_stack: bool = True,
) -> socket.socket:
    """A listening socket, which the caller closes. Raises `OSError`, naming the address.

    `host` is a name or address (`::` takes IPv4 too, if `dual_stack`), `unix:PATH`, or `fd:N` to
    take over an inherited socket. With `share`, others that also share may listen on the port.
    `mode` gives a Unix socket its permissions. By default it keeps those of a dead server's socket
    that it replaces, and otherwise the umask decides.
    """
    address = Address(host.removeprefix("[").removesuffix("]"), port)
    try:
        if host.startswith("fd:") and host[3:].isdecimal():
            return _inherit(int(host[3:]), backlog)
        if address.path is not None:
            return _bind_path(address.path, backlog, mode)
        return _bind_port(address, backlog, share, dual_stack)
    except (OSError, UnicodeError) as error:
        raise explained(error, f"cannot listen on {address}") from None


def explained(error: OSError | UnicodeError, what: str) -> OSError:
    """An error of the same kind, whose message says what was being tried."""
    if isinstance(error, UnicodeError):
        return OSError(f"{what}: that is not a valid host name")
    by_number = error.errno and not isinstance(error, socket.gaierror)
    reason = os.strerror(error.errno or 0) if by_number else error.strerror or str(error)
    message = f"{what}: {reason}"
    return type(error)(error.errno, message) if error.errno else type(error)(message)


def _inherit(fd: int, backlog: int) -> socket.socket:
    sock = socket.socket(fileno=fd)
    if not _is_listening(sock, backlog):
        sock.detach()
        raise OSError("it is not a listening socket")
    sock.set_inheritable(False)
    return sock


def _is_listening(sock: socket.socket, backlog: int) -> bool:
    with suppress(OSError, AttributeError):
        return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    # macOS cannot say. Listening again does no harm, and fails on a socket of the wrong kind.
    with suppress(OSError):
        address = Address.of(sock.getsockname())
        if address.port or address.path:
            sock.listen(backlog)
            return True
    return False


def _bind_port(address: Address, backlog: int, share: bool, dual_stack: bool) -> socket.socket:
    if not 0 <= address.port <= 65535:
        raise OSError("a port is a number from 0 to 65535")
    found = socket.getaddrinfo(
        address.host or None, address.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    family, *_, name = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    both = dual_stack and name[0] == "::"
    return socket.create_server(
        name, family=family, backlog=backlog, reuse_port=share, dualstack_ipv6=both
    )


def _bind_path(path: str, backlog: int, mode: int | None) -> socket.socket:
    before = remove_if_abandoned(path)
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(path)
        # Nobody can connect before `listen`, so the umask's permissions never apply.
        if before is not None:
            with suppress(PermissionError):  # Only a member may give a file to a group.
                os.chown(path, before.st_uid if os.geteuid() == 0 else -1, before.st_gid)
            mode = stat.S_IMODE(before.st_mode) if mode is None else mode
        if mode is not None:
            os.chmod(path, mode)
        sock.listen(backlog)
    except OSError:
        sock.close()
        raise
    return sock


def remove_if_abandoned(path: str) -> os.stat_result | None:
    """If this is a socket file on which nobody listens, remove it, and say what it was like."""
    if not os.path.exists(path) or not stat.S_ISSOCK((status := os.stat(path)).st_mode):
        return None
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            return None
    os.unlink(path)
    return status


def remove_socket_file(host: str) -> None:
    """Tidy up after `bind(host, ...)`. Call it just before closing the socket."""
    if path := Address(host, 0).path:
        try:
            os.unlink(path)
        except (OSError, ValueError):
            pass
