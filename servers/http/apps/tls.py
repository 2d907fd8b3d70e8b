"""ASGI's TLS extension: what an app may know of its connection's security."""

import re
import ssl
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from pipeflow import net

_VERSIONS = {"TLSv1": 0x0301, "TLSv1.1": 0x0302, "TLSv1.2": 0x0303, "TLSv1.3": 0x0304}
# RFC 4514, sections 3 and 2.4
_SHORT_NAMES = {
    "commonName": "CN",
    "countryName": "C",
    "domainComponent": "DC",
    "localityName": "L",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "stateOrProvinceName": "ST",
    "streetAddress": "STREET",
    "userId": "UID",
}
_SPECIAL = re.compile(r'["+,;<>\\]|^[ #]| \Z')

_described: WeakKeyDictionary[ssl.SSLObject, dict[str, Any]] = WeakKeyDictionary()


def tls_extension(session: ssl.SSLObject) -> dict[str, Any]:
    """It is worked out once for a connection. Each request gets a copy."""
    if (described := _described.get(session)) is None:
        described = _described[session] = _describe(session)
    return described.copy()


def _describe(session: ssl.SSLObject) -> dict[str, Any]:
    own, cipher = net.Certificate.of(session.context), session.cipher()
    subject = (session.getpeercert() or {}).get("subject")
    return {
        "server_cert": own.pem if own else None,
        "client_cert_chain": tuple(map(ssl.DER_cert_to_PEM_cert, _client_chain(session))),
        "client_cert_name": None if subject is None else _distinguished_name(subject),
        "client_cert_error": None,  # A certificate that fails ends the handshake.
        "tls_version": _VERSIONS.get(session.version() or ""),
        "cipher_suite": _cipher_numbers(session.context).get(cipher[0]) if cipher else None,
    }


def _client_chain(session: ssl.SSLObject) -> list[bytes]:
    """Python tells of more than the first from 3.13. Only those that were verified are given."""
    if (first := session.getpeercert(binary_form=True)) is None:
        return []
    _, *issuers = getattr(session, "get_verified_chain", list)() or [first]
    return [first, *issuers[:-1]]  # The last is our own authority's.


def _distinguished_name(subject: Any) -> str:
    def attribute(name: str, value: str) -> str:
        escaped = _SPECIAL.sub(r"\\\g<0>", value).replace("\0", r"\00")
        return f"{_SHORT_NAMES.get(name, name)}={escaped}"

    return ",".join("+".join(attribute(*each) for each in part) for part in reversed(subject))


@lru_cache(16)
def _cipher_numbers(context: ssl.SSLContext) -> dict[str, int]:
    return {cipher["name"]: cipher["id"] & 0xFFFF for cipher in context.get_ciphers()}
