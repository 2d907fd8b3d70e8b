"""The file of users who may log in."""

import base64
import hashlib
import hmac
import os
import re
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.to_thread

from .._disk import read_lines

_COST = 15, 8, 3  # log2(N), r and p: 32 MiB, and a few tenths of a second.
_MAX_MEMORY = 256 << 20
_CHECKS_AT_ONCE = 2
_SCRYPT = re.compile(
    r"\$scrypt\$ln=(\d\d?),r=([1-9]\d?),p=([1-9]\d?)\$([\w+/]+)\$([\w+/]{22,})", re.A
)
_ANY_HASH = re.compile(
    r"\$(?:[156y7]|2[abxy]|apr1|argon2\w+|scrypt|pbkdf2[\w-]*)\$|\{[A-Z0-9.-]{3,}\}"
)


class _Hash(NamedTuple):
    log_n: int
    r: int
    p: int
    salt: bytes
    digest: bytes

    def of(self, password: str) -> bytes:
        options = {"n": 1 << self.log_n, "r": self.r, "p": self.p, "dklen": len(self.digest)}
        return hashlib.scrypt(password.encode(), salt=self.salt, maxmem=2 * _MAX_MEMORY, **options)


def hash_password(password: str) -> str:
    """scrypt (RFC 7914), in the PHC string format."""
    form = _Hash(*_COST, os.urandom(16), bytes(32))
    salt, digest = (
        base64.b64encode(b).decode().rstrip("=") for b in (form.salt, form.of(password))
    )
    return f"$scrypt$ln={form.log_n},r={form.r},p={form.p}${salt}${digest}"


class Accounts:
    """Lines of `user:password`, where the password may be hashed. Raises ValueError."""

    def __init__(self, file: str | os.PathLike[str]) -> None:
        self._file = Path(file).absolute()
        self._secret = os.urandom(32)
        self._limiter: anyio.CapacityLimiter | None = None
        self.reload()

    def reload(self) -> None:
        """Read the file again. After an error, nothing changes."""
        hashes: dict[str, _Hash] = {}
        known: dict[str, bytes] = {}
        for number, line in enumerate(read_lines(self._file), 1):
            user, _, password = line.partition(":")
            if not line.strip() or line.startswith("#"):
                continue
            if not (user and password):
                raise ValueError(f"line {number} of {self._file} is not user:password")
            hashes.pop(user, None)
            known.pop(user, None)
            if not _ANY_HASH.match(password):
                known[user] = self._fingerprint(password)
            elif (parsed := _parse(password.strip())) is not None:
                hashes[user] = parsed
            else:  # Or the hash itself would be taken for the password.
                raise ValueError(
                    f"line {number} of {self._file} has a hash that pipeflow cannot check: "
                    "make the line with `pipeflow password USER`"
                )
        self._hashes, self._known = hashes, known

    async def authenticate(self, user: str, password: str) -> bool:
        """A password that has been right is remembered, so only its first use takes long."""
        hashes, known, given = self._hashes, self._known, self._fingerprint(password)
        if hmac.compare_digest(given, known.get(user, b"")):
            return True
        # Another's hash is tried for a stranger, lest the time tell who has an account.
        if (stored := hashes.get(user) or next(iter(hashes.values()), None)) is None:
            return False
        self._limiter = self._limiter or anyio.CapacityLimiter(_CHECKS_AT_ONCE)
        digest = await anyio.to_thread.run_sync(stored.of, password, limiter=self._limiter)
        if hmac.compare_digest(digest, stored.digest) and user in hashes:
            known[user] = given
            return True
        return False

    def _fingerprint(self, password: str) -> bytes:
        return hmac.digest(self._secret, password.encode(), "sha256")


def _parse(text: str) -> _Hash | None:
    if (found := _SCRYPT.fullmatch(text)) is None:
        return None
    log_n, r, p = map(int, found.groups()[:3])
    try:
        salt, digest = (base64.b64decode(part + "==") for part in found.groups()[3:])
    except ValueError:
        return None
    usable = 0 < log_n < 16 * r and 128 * r << log_n <= _MAX_MEMORY
    return _Hash(log_n, r, p, salt, digest) if usable else None
