"""What a server offers, what it allows, and to whom."""

import re
import socket
from collections.abc import Iterable

import idna

from .._idna import ascii_address
from .trust import TrustedClients

MAX_SIZE = 64 << 20
MAX_RECIPIENTS = 1000

_HOST_NAME = re.compile(r"[A-Za-z0-9.-]{1,255}|\[[A-Za-z0-9.:]+\]")
# A next hop that trusts us might read user%elsewhere@ours as an order to forward.
_ROUTING = re.compile(r"[%!@]")


class Policy:
    """The settings that all of a server's sessions share."""

    def __init__(
        self,
        hostname: str | None = None,
        domains: Iterable[str] = (),
        *,
        trust: Iterable[str] | None = None,
        max_size: int = MAX_SIZE,
        max_recipients: int = MAX_RECIPIENTS,
        starttls: bool = False,
        auth: bool = False,
        check_recipients: bool = False,
        has_queue: bool = False,
    ) -> None:
        if max_size < 1 or max_recipients < 1:
            raise ValueError("the limits on size and recipients must be at least 1")
        self.hostname = own_name(hostname)
        self.domains = set(map(ascii_domain, [domains] if isinstance(domains, str) else domains))
        self.trusted = TrustedClients(trust)
        self.max_size = max_size
        self.max_recipients = max_recipients
        self.starttls = starttls
        self.auth = auth
        self.check_recipients = check_recipients
        self.has_queue = has_queue

    def is_local(self, address: str) -> bool:
        """Whether a stranger may send to `address`."""
        local, at, domain = ascii_address(address).rpartition("@")
        if not at:
            return self.is_postmaster(address)
        return domain.lower() in self.domains and not _ROUTING.search(local)

    def is_postmaster(self, address: str) -> bool:
        """Whether `address` is one that may not be refused (RFC 5321 §4.5.1)."""
        local, at, domain = ascii_address(address).lower().partition("@")
        return local == "postmaster" and (not at or domain in self.domains)


def own_name(given: str | None) -> str:
    """The name for greetings. It is never looked up: a slow resolver must delay nobody."""
    name = given or re.sub(r"[^A-Za-z0-9.-]", "-", socket.gethostname()) or "localhost"
    if not _HOST_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a host name")
    return name


def ascii_domain(domain: str) -> str:
    try:
        name = domain.lower().removesuffix(".")
        if not name.isascii() or "xn--" in name:
            name = idna.encode(name, uts46=True).decode()
        if all(name.split(".")) and _HOST_NAME.fullmatch(name):
            return name
    except UnicodeError:
        pass
    raise ValueError(f"{domain!r} is not a domain, such as example.org")
