"""Where a server listens, and how: what one `--listen` says."""

import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import Error
from ._address import Address, bind
from ._proxy import TrustedProxies

_HOST_AND_PORT = re.compile(r"(?:\[([^\s\[\]]+)\]|([^\s:\[\]]+)):([0-9]{1,5})")
_FORMS = "HOST:PORT, [IPV6]:PORT, unix:PATH or fd:N"


class EndpointError(Error, ValueError):
    """An endpoint asks for what its server does not have."""


@dataclass(frozen=True)
class Endpoint:
    """An address to listen on, and what is expected of the clients that come by it.

    Attributes:
        tls: They begin with a TLS handshake. With None they do if the listener has a context.
        proxy: They are proxies, and begin with a header of the PROXY protocol.
        proxies: The addresses and networks that may be those proxies, if not the usual ones.
        redirect: An HTTP server sends them on to HTTPS, at `redirect_port` if that is given.
    """

    address: Address
    tls: bool | None = False
    proxy: bool = False
    proxies: tuple[str, ...] = ()
    redirect: bool = False
    redirect_port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        """From `HOST:PORT[,tls][,proxy[=NETWORK]][,redirect[=PORT]]`. Raises `ValueError`."""
        where, *words = map(str.strip, text.split(","))
        try:
            endpoint = cls(_address(where))
            for word in words:
                endpoint = replace(endpoint, **endpoint._changes(word))
            if endpoint.tls and endpoint.redirect:
                raise ValueError("redirect is for the plain port, and tls for the one it leads to")
        except ValueError as error:
            raise ValueError(f'cannot listen on "{text}": {error}') from None
        return endpoint

    @classmethod
    def parse_all(cls, listen: "Endpoints") -> "tuple[Endpoint, ...]":
        """From a server's `listen=`, which is one endpoint or several, each perhaps as text."""
        given = [listen] if isinstance(listen, str | Endpoint) else list(listen)
        if wrong := [each for each in given if not isinstance(each, str | Endpoint)]:
            raise TypeError(f'listen takes text such as "127.0.0.1:8000", not {wrong[0]!r}')
        return tuple(cls.parse(each) if isinstance(each, str) else each for each in given)

    def _changes(self, word: str) -> dict[str, Any]:
        name, _, value = word.partition("=")
        if word in ("tls", "proxy", "redirect"):
            return {word: True}
        if name == "proxy":
            TrustedProxies([value])
            return {"proxy": True, "proxies": (*self.proxies, value)}
        if name == "redirect":
            return {"redirect": True, "redirect_port": _port(value, lowest=1)}
        raise ValueError(f'"{word}" is not tls, proxy or redirect')

    def __str__(self) -> str:
        words = [name for name in ("tls", "proxy", "redirect") if getattr(self, name)]
        return ",".join([str(self.address), *words])


Endpoints = Endpoint | str | Iterable[Endpoint | str]


def _address(text: str) -> Address:
    if re.fullmatch("(unix|fd):.+", text):
        return Address(text, 0)
    if (found := _HOST_AND_PORT.fullmatch(text)) is None:
        raise ValueError(f"an address is {_FORMS}; 0.0.0.0 and [::] stand for all of them")
    return Address(found[1] or found[2], _port(found[3], lowest=0))


def _port(text: str, lowest: int) -> int:
    if not (re.fullmatch("[0-9]{1,5}", text) and lowest <= int(text) <= 65535):
        raise ValueError(f"a port is a number from {lowest} to 65535")
    return int(text)


def bind_among(address: Address, endpoints: Sequence[Endpoint], **options: Any) -> socket.socket:
    """`bind`, but `::` leaves IPv4 to any of these that asks for it on the same port."""
    hosts = [each.address.host for each in endpoints if each.address.port == address.port != 0]
    return bind(*address, dual_stack=all(":" in host for host in hosts), **options)
