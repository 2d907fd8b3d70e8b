"""Who there is: the aliases file, and the file of known recipients. Each raises ValueError."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ._disk import read_lines
from ._message import Message
from ._patterns import Addresses, canonical

_TARGET = re.compile(r'(?:"[^"]*"|[^,])+')


class Aliases:
    """Lines of `name: address, ...`, as in /etc/aliases.

    A name with no domain stands for itself, and for itself at each of `local_domains`. An
    address with no domain gets the first of those.
    """

    def __init__(self, file: str | os.PathLike[str], local_domains: Iterable[str] = ()) -> None:
        self._file = Path(file).absolute()
        names = [canonical(f"@{name}")[1:] for name in local_domains]
        self._local, self._at_home = {"", "localhost", *names}, f"@{names[0]}" if names else ""
        self.reload()

    def reload(self) -> None:
        """Read the file again. After an error, nothing changes."""
        table: dict[str, list[str]] = {}
        for number, line in _entries(self._file):
            name, colon, rest = (part.strip() for part in line.partition(":"))
            targets = [each.strip().removeprefix("\\") for each in _TARGET.findall(rest)]
            try:
                if not (colon and name and any(targets)):
                    raise ValueError("an alias is a name, a colon, and addresses")
                if any(each.lstrip('"').startswith(("|", "/", ":include:")) for each in targets):
                    raise ValueError("an alias cannot run a command, or read or write a file")
                if canonical(name) in table:
                    raise ValueError(f"{name} already has an alias")
                table[canonical(name)] = list(Message(name, filter(None, targets), b"").recipients)
            except ValueError as error:
                raise ValueError(f"line {number} of {self._file}: {error}") from None
        self._table = table

    def __contains__(self, address: str) -> bool:
        return self._name_for(address) is not None

    def expand(self, message: Message) -> Message:
        """Put addresses in place of aliases, in the envelope only."""
        if not any(map(self.__contains__, message.recipients)):
            return message
        found = [address for to in message.recipients for address in self._addresses(to)]
        return message.replace(recipients=found)

    def _addresses(self, first: str) -> list[str]:
        """An alias that leads back to itself is an address there, as in `ann: ann, archive`."""
        found, done = [], set()
        todo: list[tuple[str, tuple[str, ...]]] = [(first, ())]
        while todo:
            address, path = todo.pop()
            if (name := self._name_for(address)) is None or name in path:
                found.append(address if "@" in address or not path else address + self._at_home)
            elif name not in done:
                done.add(name)
                todo += [(target, (*path, name)) for target in reversed(self._table[name])]
        return found

    def _name_for(self, address: str) -> str | None:
        if (name := canonical(address)) in self._table:
            return name
        local, _, domain = name.partition("@")
        return local if local in self._table and domain in self._local else None


class KnownRecipients:
    """A line for each address, or `@domain` for all at a domain. Further words are ignored."""

    def __init__(self, file: str | os.PathLike[str]) -> None:
        self._file = Path(file).absolute()
        self.reload()

    def reload(self) -> None:
        """Read the file again. After an error, nothing changes."""
        number = 0

        def addresses() -> Iterator[str]:
            nonlocal number
            for number, line in entries:  # noqa: B007 - for the error
                if "@" not in (address := line.split()[0]):
                    raise ValueError(f"{address!r} is neither name@domain nor @domain")
                yield address

        entries = list(_entries(self._file, continued=False))
        try:
            self._known = Addresses(addresses())
        except ValueError as error:
            raise ValueError(f"line {number} of {self._file}: {error}") from None

    def __contains__(self, address: str) -> bool:
        return address in self._known


def _entries(file: Path, *, continued: bool = True) -> Iterable[tuple[int, str]]:
    """Each entry with its line's number. A line that is indented may go on from the one before."""
    entries: list[tuple[int, str]] = []
    for number, line in enumerate(read_lines(file), 1):
        if not (text := re.sub(r"(?:^|\s)#.*", "", line)).strip():
            continue
        if continued and entries and text[0].isspace():
            entries[-1] = entries[-1][0], f"{entries[-1][1]} {text}"
        else:
            entries.append((number, text))
    return entries
