"""HAProxy's PROXY protocol, versions 1 and 2, without I/O."""

import re
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Final, NamedTuple

from ._address import Address

LOOPBACK: Final = "127.0.0.0/8", "::1"

_TEXT_START: Final = b"PROXY "
_MAX_TEXT: Final = 107
_TEXT: Final = re.compile(rb"PROXY TCP([46]) ([0-9a-fA-F.:]+) ([0-9a-fA-F.:]+) (\d+) (\d+)\r\n")
_BINARY_START: Final = b"\r\n\r\n\0\r\nQUIT\n"
_BINARY_HEAD: Final = struct.Struct("!12xBBH")
_LOCAL, _RELAYED = 0x20, 0x21
_LAYOUTS: Final = {0x11: struct.Struct("!4s4sHH"), 0x21: struct.Struct("!16s16sHH")}
_WITHOUT_TCP_ADDRESSES: Final = 0x00, 0x12, 0x22, 0x31, 0x32


class ProxyHeader(NamedTuple):
    """`ends` are the client and what it connected to; None for such as a proxy's health check."""

    size: int
    ends: tuple[Address, Address] | None


class TrustedProxies:
    """Addresses, networks, or "*". Raises `ValueError` for anything else."""

    def __init__(self, names: Iterable[str]) -> None:
        names = set(names)
        self._everyone = "*" in names
        self._networks = [ip_network(name, strict=False) for name in names - {"*"}]

    def __contains__(self, peer: Address) -> bool:
        if self._everyone or peer.path is not None:  # A socket file has permissions of its own.
            return True
        address = ip_address(peer.host.partition("%")[0])
        return any(address in network for network in self._networks)


def parse_header(data: bytes) -> ProxyHeader | None:
    """The header that `data` begins with, or None if it needs more. Raises `ValueError`."""
    if data.startswith(_TEXT_START):
        return _parse_text(data)
    if data.startswith(_BINARY_START):
        return _parse_binary(data)
    if _TEXT_START.startswith(data) or _BINARY_START.startswith(data):
        return None
    raise ValueError("it did not begin with a PROXY header")


def _parse_text(data: bytes) -> ProxyHeader | None:
    if not (size := data.find(b"\n", 0, _MAX_TEXT) + 1):
        if len(data) < _MAX_TEXT:
            return None
        raise ValueError(f"its PROXY header has no end within {_MAX_TEXT} bytes")
    line = data[:size]
    if line.startswith(b"PROXY UNKNOWN") and line.endswith(b"\r\n"):
        return ProxyHeader(size, None)
    if (found := _TEXT.fullmatch(line)) is None:
        raise ValueError("its PROXY header is malformed")
    version, source, destination, source_port, destination_port = map(bytes.decode, found.groups())
    kind = IPv4Address if version == "4" else IPv6Address
    client = _end(kind(source), _port(source_port))
    return ProxyHeader(size, (client, _end(kind(destination), _port(destination_port))))


def _port(digits: str) -> int:
    if str(port := int(digits)) != digits or port > 65535:
        raise ValueError(f"its PROXY header has the port {digits}")
    return port


def _parse_binary(data: bytes) -> ProxyHeader | None:
    if len(data) < _BINARY_HEAD.size:
        return None
    command, family, length = _BINARY_HEAD.unpack_from(data)
    if command not in (_LOCAL, _RELAYED):
        raise ValueError(f"its PROXY header has the version and command {command:#04x}")
    if len(data) < (size := _BINARY_HEAD.size + length):
        return None
    if command == _LOCAL or family in _WITHOUT_TCP_ADDRESSES:
        return ProxyHeader(size, None)
    if (layout := _LAYOUTS.get(family)) is None or length < layout.size:
        raise ValueError("its PROXY header is malformed")
    source, destination, source_port, destination_port = layout.unpack_from(data, _BINARY_HEAD.size)
    client = _end(ip_address(source), source_port)
    return ProxyHeader(size, (client, _end(ip_address(destination), destination_port)))


def _end(address: IPv4Address | IPv6Address, port: int) -> Address:
    return Address(str(getattr(address, "ipv4_mapped", None) or address), port)
