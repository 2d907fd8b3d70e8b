"""Naming some domains or some senders, as routes and the spool's filters do."""

from collections.abc import Iterable

from ._idna import ascii_address
from ._protocol.policy import ascii_domain


def domain_of(address: str) -> str:
    """In lower case and ASCII, so that each domain has one spelling. It is "" if there is none."""
    _, at, domain = (address if address.isascii() else ascii_address(address)).rpartition("@")
    return domain.lower() if at else ""


def canonical(address: str) -> str:
    return ascii_address(address).lower()


class Domains:
    """`example.org`, `*.example.org` for all below that, or `*`. Raises ValueError."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.exact: set[str] = set()
        self.endings: tuple[str, ...] = ()
        for pattern in patterns:
            self.add(pattern)

    def add(self, pattern: str) -> None:
        if pattern == "*":
            self.endings += ("",)
        elif pattern.startswith(("*.", ".")):
            self.endings += ("." + ascii_domain(pattern.partition(".")[2]),)
        else:
            self.exact.add(ascii_domain(pattern))

    def __contains__(self, domain: str) -> bool:
        return domain in self.exact or domain.endswith(self.endings)


class Addresses:
    """Whole addresses, `<>` for a bounce's sender, and what `Domains` takes, bare or after `@`.

    Case is ignored. Raises ValueError.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._exact: set[str] = set()
        self._domains = Domains(())
        for pattern in patterns:
            local, _, domain = pattern.rpartition("@")
            if pattern in ("", "<>"):
                self._exact.add("")
            elif local in ("", "*"):
                self._domains.add(domain)
            elif local[0] != '"' and not set(local).isdisjoint("*<> ,"):
                raise ValueError(f"{pattern!r} is not an address, such as ann@example.org")
            else:
                self._exact.add(f"{local.lower()}@{ascii_domain(domain)}")

    def __contains__(self, address: str) -> bool:
        return canonical(address) in self._exact or domain_of(address) in self._domains
