"""The files that hold a next hop's password, and the authorities that vouch for it."""

import os
import ssl
from pathlib import Path

from .._disk import read_lines
from .hop import Hop


def read_password(file: str | os.PathLike[str]) -> str:
    """The first line of `file`. Raises ValueError."""
    password = read_lines(file)[0]
    if not password:
        raise ValueError(f"{file} has no password on its first line")
    return password


def client_context(ca_file: str | os.PathLike[str]) -> ssl.SSLContext:
    """A context that trusts only the authorities in `ca_file`. Raises ValueError."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"cannot load authorities from {ca_file}: {error.strerror}") from None


class HopFiles:
    """The files from which `hop` was made."""

    def __init__(self, hop: Hop, password_file: str | None, ca_file: str | None) -> None:
        self._hop = hop
        self._password_file = Path(password_file).absolute() if password_file else None
        self._ca_file = Path(ca_file).absolute() if ca_file else None

    def reload(self) -> None:
        """Read them again, for the connections to come. After an error, nothing changes."""
        hop, login = self._hop, self._hop.login
        if login and self._password_file:
            login = login[0], read_password(self._password_file)
        if self._ca_file:
            hop.context = client_context(self._ca_file)
        hop.login = login
