"""The routes file: which mail leaves by which next hops."""

import os
import re
import tomllib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pipeflow as pf

from .._disk import read_lines
from .._message import Message
from .._patterns import Addresses, Domains, domain_of
from .._protocol.policy import own_name
from .credentials import client_context, read_password
from .hop import TIMEOUT
from .sending import send
from .shares import Processes

DEFAULT = "default"
MAX_ROUTES = 1000
MAX_PROCESSES = 1000
_KEYS = (
    *("name", "domains", "senders", "to", "tls", "user", "password_file", "ca_file", "helo"),
    *("processes", "rate"),
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_RATE = re.compile(r"([0-9]{1,9}) */ *([0-9]{1,6})? *(s|m|h|d)(?:ec|econd|in|inute|our|ay)?s?")


class Rate(NamedTuple):
    messages: int
    per: float


@dataclass(frozen=True)
class Route:
    """Two routes are equal if they send in the same way, whatever mail they take."""

    name: str
    settings: tuple[object, ...] = field(repr=False)
    processes: Processes
    rate: Rate | None
    send: pf.Flow[Message, Message] = field(compare=False)
    domains: Domains | None = field(compare=False)
    senders: Addresses | None = field(compare=False)


class RouteTable:
    """One reading of a routes file. `numbers` has the relay's own route, and then each of `routes`.

    The numbers are stored in the spool. Other rules have other numbers, so mail is routed again.
    """

    def __init__(self, routes: Sequence[Route] = (), rules: str = "") -> None:
        self.routes = routes
        first = (zlib.crc32(rules.encode()) + 1) << 16 if routes else 0
        self.numbers = range(first, first + len(routes) + 1)
        self._candidates = lru_cache(4096)(self._open_to)

    def split(self, sender: str, recipients: Iterable[str]) -> dict[int, list[str]]:
        """The recipients of each route, by its number."""
        groups: dict[int, list[str]] = defaultdict(list)
        for to in recipients:
            for number, senders in self._candidates(domain_of(to)):
                if senders is None or sender in senders:
                    groups[number].append(to)
                    break
        return groups

    def _open_to(self, domain: str) -> list[tuple[int, Addresses | None]]:
        """The routes that take mail for `domain`, in order, and whose mail each takes."""
        found = [
            (number, route.senders)
            for number, route in zip(self.numbers[1:], self.routes, strict=True)
            if route.domains is None or domain in route.domains
        ]
        return [*found, (self.numbers[0], None)]


class Routes:
    """A routes file, which a relay follows. Raises ValueError, with the line of the mistake.

    `helo` and `timeout` are as for `send`, for every route that does not give its own.
    """

    def __init__(
        self, file: str | os.PathLike[str], *, helo: str | None = None, timeout: float = TIMEOUT
    ) -> None:
        self._file, self._helo, self._timeout = Path(file).absolute(), helo, timeout
        self.reload()

    def reload(self) -> None:
        """Read the file again, for running relays too. After an error, nothing changes."""
        self.table = _RoutesFile(self._file, self._helo, self._timeout).read()


class _RoutesFile:
    def __init__(self, file: Path, helo: str | None, timeout: float) -> None:
        self._file, self._helo, self._timeout = file, helo, timeout
        self._lines = read_lines(file)
        self._place = -1  # Which route is being read.
        self._names = {DEFAULT}

    def read(self) -> RouteTable:
        try:
            data = tomllib.loads("\n".join(self._lines))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            why, line = str(error), len("\n".join(self._lines).rstrip().split("\n"))
            if found := re.search(r" \(at line (\d+), column \d+\)", why):
                why, line = why[: found.start()], int(found[1])
            raise ValueError(f"line {line} of {self._file}: {why}") from None
        for key, value in data.items():
            with self._blaming(key):
                tables = isinstance(value, list) and all(isinstance(each, dict) for each in value)
                if key != "route" or not tables:
                    raise ValueError("each route begins with the line [[route]]")
                if len(value) > MAX_ROUTES:
                    raise ValueError(f"there may be at most {MAX_ROUTES:,} routes")
        routes = []
        for self._place, given in enumerate(data.get("route", ())):
            routes.append(self._route(given))
        rules = [(given.get("domains"), given.get("senders")) for given in data.get("route", ())]
        return RouteTable(routes, repr(rules))

    def _route(self, given: dict[str, Any]) -> Route:
        def value(key: str, convert: Callable[[Any], Any]) -> Any:
            with self._blaming(key):
                return convert(given[key]) if key in given else None

        for key in given:
            with self._blaming(key):
                if key not in _KEYS:
                    like = get_close_matches(key, _KEYS, 1)
                    hint = f"did you mean {like[0]}?" if like else f"use {', '.join(_KEYS)}"
                    raise ValueError(f"a route has no such setting: {hint}")
        domains = value("domains", lambda names: Domains(_texts(names)))
        senders = value("senders", lambda names: Addresses(_texts(names)))
        to = value("to", _hops)
        with self._blaming(None):
            if to is None:
                raise ValueError('this route needs its next hop, as in to = "mail.example.org:587"')
            if domains is None and senders is None:
                raise ValueError(
                    'this route needs domains or senders; domains = "*" takes all mail'
                )
        options = {
            "tls": value("tls", _security),
            "user": value("user", _text),
            "password": value("password_file", lambda name: read_password(self._beside(name))),
            "helo": value("helo", _helo) or self._helo,
        }
        context = value("ca_file", lambda name: client_context(str(self._beside(name))))
        with self._blaming(
            next((k for k in ("user", "password_file", "ca_file") if k in given), None)
        ):
            sender = send(to, context=context, timeout=self._timeout, **options)
        authorities = context and context.get_ca_certs(binary_form=True)
        name = value("name", self._new_name) or self._new_name(to[0], numbered=True)
        processes, rate = value("processes", _processes), value("rate", _rate)
        return Route(name, (to, options, authorities), processes, rate, sender, domains, senders)

    def _beside(self, name: object) -> Path:
        return self._file.parent / _text(name)

    def _new_name(self, given: object, *, numbered: bool = False) -> str:
        name = _text(given)
        if name in self._names and numbered:
            name = f"{name} (route {self._place + 1})"
        if name in self._names:
            raise ValueError(f"another route is called {name}")
        self._names.add(name)
        return name

    @contextmanager
    def _blaming(self, key: str | None) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            about = f"{key}: " if key else ""
            raise ValueError(f"line {self._line_of(key)} of {self._file}: {about}{error}") from None

    def _line_of(self, key: str | None) -> int:
        """tomllib keeps no places, so look for the key below its route's heading."""
        heading = re.compile(r"""\s*\[\[\s*["']?route["']?\s*\]\]""").match
        starts = [number for number, line in enumerate(self._lines) if heading(line)]
        start = starts[self._place] if 0 <= self._place < len(starts) else 0
        setting = re.compile(
            rf"""(?:^[\s\[]*|[{{,.]\s*)["']?{re.escape(key or "")}["']?\s*[=.\]]"""
        )
        below = range(start, len(self._lines)) if key else ()
        return 1 + next((number for number in below if setting.search(self._lines[number])), start)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("give some text, in quotes")
    return value


def _texts(value: object) -> list[str]:
    values: list[Any] = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(each, str) for each in values):
        raise ValueError('give one name in quotes, or a list such as ["one", "another"]')
    return values


def _hops(value: object) -> list[str]:
    send(hops := _texts(value))
    return hops


def _helo(value: object) -> str:
    return own_name(_text(value))


def _security(value: object) -> object:
    if value not in ("starttls", "implicit", "none"):
        raise ValueError('give "starttls", "implicit" or "none"')
    return value


def _processes(value: object) -> object:
    if value != "auto" and not (type(value) is int and 1 <= value <= MAX_PROCESSES):
        raise ValueError(f'give a whole number from 1 to {MAX_PROCESSES:,}, or "auto"')
    return value


def _rate(value: object) -> Rate:
    if isinstance(value, (int, float)) and not isinstance(value, bool) and 1e-6 < value < 1e9:
        count = max(int(value), 1)
        return Rate(count, count / value)
    found = _RATE.fullmatch(value) if isinstance(value, str) else None
    if found is None or not int(found[1]) or not int(found[2] or 1):
        raise ValueError('give messages a second, such as 14, or a limit such as "500/h"')
    return Rate(int(found[1]), int(found[2] or 1) * _SECONDS[found[3]])
