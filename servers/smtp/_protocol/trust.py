"""Which clients may relay without logging in."""

from collections.abc import Iterable
from ipaddress import (
    IPv4Address,
    IPv4Network,
    IPv6Address,
    IPv6Network,
    collapse_addresses,
    ip_address,
    ip_network,
)

_WORDS = {"none": (), "unix": (), "loopback": ("127.0.0.0/8", "::1")}
_MAPPED = IPv6Network("::ffff:0:0/96")
_IPV6_INTERNET = IPv6Network("2000::/3")
# No one organisation has more of the Internet than this.
_WIDEST_IPV4, _WIDEST_IPV6 = 8, 12


class TrustedClients:
    """Networks, addresses, and the words loopback, unix and none. Raises ValueError."""

    def __init__(self, given: Iterable[str] | None = None) -> None:
        if given is None:
            given = ["loopback", "unix"]
        names = [given] if isinstance(given, str) else list(map(str, given))
        if "none" in names and len(set(names)) > 1:
            raise ValueError("trust none cannot be given together with a network")
        self._unix = "unix" in names
        networks = [_network(text) for name in names for text in _WORDS.get(name, [name])]
        # Joined first, so that two halves of the Internet are refused as the whole is.
        self._networks: list[IPv4Network | IPv6Network] = [
            *collapse_addresses(each for each in networks if each.version == 4),
            *collapse_addresses(each for each in networks if each.version == 6),
        ]
        for network in filter(_is_too_wide, self._networks):
            raise ValueError(
                f"trusting {network} would make an open relay, which anyone could use for spam: "
                "name your own networks, such as 172.16.0.0/12, or have clients log in"
            )

    def __contains__(self, peer: str) -> bool:
        if peer.startswith("unix:"):
            return self._unix
        address = _address(peer)
        return address is not None and any(address in network for network in self._networks)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def is_on_this_machine(peer: str) -> bool:
    return peer.startswith("unix:") or is_loopback(peer)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise ValueError(
            f"{text!r} is not a network to trust: give one such as 172.16.0.0/12 or fd00::/8, "
            "an IP address, loopback, unix or none"
        ) from None
    if network.version == 6 and network.subnet_of(_MAPPED):
        return IPv4Network((network.network_address.ipv4_mapped, network.prefixlen - 96))
    return network


def _is_too_wide(network: IPv4Network | IPv6Network) -> bool:
    if network.version == 4:
        return network.prefixlen < _WIDEST_IPV4
    public = network.overlaps(_IPV6_INTERNET) and network.prefixlen < _WIDEST_IPV6
    return public or network.supernet_of(_MAPPED)
