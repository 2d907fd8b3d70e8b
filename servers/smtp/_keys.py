"""DKIM keys: loading one, making one, and its DNS record. Only this module needs cryptography."""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pipeflow.extend import sync_directory, sync_file

from ._body import write_all
from ._disk import open_private
from ._protocol.policy import ascii_domain

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

RSA_BITS = 2048
_FEWEST_BITS = 1024  # RFC 8301 §3.2
_SELECTOR = re.compile(r"[A-Za-z0-9_-]{1,63}(?:\.[A-Za-z0-9_-]{1,63}){0,3}")
_SEED = re.compile(rb"[A-Za-z0-9+/]{43}=")  # An Ed25519 key, as dkimpy and rspamd keep one.


class SigningKey:
    """A private key, RSA or Ed25519, and where DNS has its public half. Raises ValueError."""

    def __init__(self, domain: str, selector: str, file: str | os.PathLike[str]) -> None:
        self.domain, self.selector = _checked(domain, selector)
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa

        key = _load(Path(file))
        self._sign: Callable[[bytes], bytes]
        if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= _FEWEST_BITS:
            scheme = padding.PKCS1v15(), hashes.SHA256()
            self._kind, self._sign = "rsa", lambda data: key.sign(data, *scheme)
            self._public = key.public_key().public_bytes(
                serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
            )
        elif isinstance(key, ed25519.Ed25519PrivateKey):
            self._kind, self._sign = "ed25519", lambda data: key.sign(hashlib.sha256(data).digest())
            self._public = key.public_key().public_bytes_raw()
        else:
            raise ValueError(f"{file} is neither Ed25519 nor RSA of at least {_FEWEST_BITS} bits")
        self.algorithm = f"{self._kind}-sha256"

    @classmethod
    def named(cls, text: str) -> Self:
        """The key that DOMAIN:SELECTOR:KEYFILE names."""
        return cls(*split_name(text))

    @classmethod
    def create(
        cls, domain: str, selector: str, file: str | os.PathLike[str], *, ed25519: bool = False
    ) -> Self:
        """Make a key in a new file, which only its owner can read. Raises OSError too."""
        _checked(domain, selector)
        from cryptography.hazmat.primitives import serialization as form
        from cryptography.hazmat.primitives.asymmetric import rsa
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.generate() if ed25519 else rsa.generate_private_key(65537, RSA_BITS)
        text = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption())
        fd = open_private(path := Path(file).absolute(), os.O_WRONLY | os.O_EXCL)
        try:
            write_all(fd, text)
            sync_file(fd)
        except BaseException:
            path.unlink()
            raise
        finally:
            os.close(fd)
        sync_directory(path.parent)
        return cls(domain, selector, file)

    @property
    def record(self) -> tuple[str, str]:
        """The name and the text of its TXT record."""
        text = f"v=DKIM1; k={self._kind}; p={base64.b64encode(self._public).decode()}"
        return f"{self.selector}._domainkey.{self.domain}", text

    def sign(self, data: bytes) -> bytes:
        return self._sign(data)

    def __repr__(self) -> str:
        return f"<SigningKey {self.domain}:{self.selector}>"


def split_name(text: str) -> tuple[str, str, str]:
    domain, _, rest = text.partition(":")
    selector, _, file = rest.partition(":")
    if not file:
        raise ValueError(f"{text!r} is not DOMAIN:SELECTOR:KEYFILE, such as example.org:mail:a.key")
    return domain, selector, os.path.expanduser(file)


def _checked(domain: str, selector: str) -> tuple[str, str]:
    if find_spec("cryptography") is None:
        raise ValueError("DKIM needs cryptography: pip install '.[dkim]'")
    if not _SELECTOR.fullmatch(selector):
        raise ValueError(f"{selector!r} is not a selector: use letters and digits, as in mail2027")
    return ascii_domain(domain), selector


@lru_cache(maxsize=16)
def _parse(pem: bytes) -> "PrivateKeyTypes":
    """Checking an RSA key takes as long as 200 signatures, and each process of a pool asks."""
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    return load_pem_private_key(pem, None)


def _load(file: Path) -> "PrivateKeyTypes":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    try:
        data = file.read_bytes().strip()
        if _SEED.fullmatch(data):
            return Ed25519PrivateKey.from_private_bytes(base64.b64decode(data))
        return _parse(data)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except TypeError:
        raise ValueError(f"{file} has a passphrase: remove it with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError(f"{file} is not a private key in PEM form") from None
