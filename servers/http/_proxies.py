"""X-Forwarded-For and X-Forwarded-Proto, believed only from trusted proxies."""

from functools import lru_cache
from ipaddress import ip_network
from socket import AF_INET, AF_INET6, inet_pton

from ._messages import Request

Client = tuple[str, int]

# RFC 7239's word for it. The proxy's own address would give a stranger the proxy's privileges.
UNKNOWN: Client = ("unknown", 0)
_SCHEMES = {b"http": "http", b"https": "https", b"ws": "http", b"wss": "https"}
_IPV4_MAPPED = 0xFFFF << 32
_MAX_REMEMBERED = 256
_COMMA, _COLON = b",:"


class Proxies:
    """Addresses and networks, separated by commas, or "*". Raises ValueError for anything else."""

    def __init__(self, allowed: str) -> None:
        names = {name.strip() for name in allowed.split(",")} - {""}
        self._everyone = "*" in names
        self._ranges = []
        for network in (ip_network(name, strict=False) for name in names - {"*"}):
            first = int(network.network_address) | (_IPV4_MAPPED if network.version == 4 else 0)
            self._ranges.append(range(first, first + network.num_addresses))
        self._remembered = lru_cache(4096)(self._trace)

    def includes(self, peer: Client | None) -> bool:
        # A Unix socket's peer is on this machine, as one on the loopback address is.
        return self._trusts(_number(peer[0].partition("%")[0] if peer else "127.0.0.1"))

    def apply(self, request: Request, headers: dict[bytes, bytes]) -> None:
        """Give a request the client and scheme that a trusted proxy reports, if any."""
        hops, schemes = headers.get(b"x-forwarded-for"), headers.get(b"x-forwarded-proto", b"")
        scheme = _SCHEMES.get(schemes)
        if hops and (scheme or not schemes) and _COMMA not in hops and _COLON not in hops:
            try:
                # One proxy, and a client in IPv4: to check that costs less than to remember it.
                inet_pton(AF_INET, host := hops.decode())
            except (OSError, ValueError):
                pass
            else:
                request.client, request.scheme = (host, 0), scheme or request.scheme
                return
        if len(schemes) + len(hops or b"") > _MAX_REMEMBERED:
            client, scheme = self._trace(hops, schemes)
        else:
            client, scheme = self._remembered(hops, schemes)
        request.client, request.scheme = client or request.client, scheme or request.scheme

    def _trace(self, hops: bytes | None, schemes: bytes) -> tuple[Client | None, str | None]:
        # Each proxy appends its own peer, so all to the left of the first stranger is hearsay.
        client, depth = None, 0
        for hop in () if hops is None else hops.decode("latin-1").split(",")[::-1]:
            depth += 1
            if (number := _number(hop := hop.strip())) is None:
                client, number = _parse_hop_with_port(hop)
            else:
                client = hop, 0
            if number is None or not self._trusts(number):
                break
        # Some proxies append a scheme as well, and others pass on the one that they were given.
        if (scheme := _SCHEMES.get(schemes)) is None:
            scheme = _SCHEMES.get(schemes.split(b",")[-max(depth, 1) :][0].strip().lower())
        return client, scheme

    def _trusts(self, number: int | None) -> bool:
        if number is not None:
            for addresses in self._ranges:
                if number in addresses:
                    return True
        return self._everyone


def _number(host: str) -> int | None:
    """An address as a number in the space of IPv6, which has a place for those of IPv4."""
    try:
        if ":" in host:
            return int.from_bytes(inet_pton(AF_INET6, host))
        return int.from_bytes(inet_pton(AF_INET, host)) | _IPV4_MAPPED
    except (OSError, ValueError):
        return None


def _parse_hop_with_port(hop: str) -> tuple[Client, int | None]:
    host, _, port = hop.rpartition(":")
    if not (port.isdecimal() and len(port) <= 5):
        host, port = hop, "0"
    host = host.removeprefix("[").removesuffix("]")
    number = _number(host)
    return UNKNOWN if number is None else (host, int(port)), number
