"""Spelling international domains in ASCII. `sendmail` uses it, so it loads little until needed."""

import re

from ._headers import ADDRESS_FIELDS, FIELD, headers_of, name_of

MAX_RESPELLED = 64 << 10  # IDNA is slow, and this runs in the event loop.

_DOMAIN_FIELDS = {*ADDRESS_FIELDS, b"received", b"return-path", b"message-id"}
_DOMAIN = re.compile(rb"@[A-Za-z0-9.\x80-\xff-]+")


def ascii_address(address: str) -> str:
    """`address` with its domain spelled as IDNA (RFC 5891), if it can be.

    Python's own idna codec follows older rules, which turn straße.de into another's domain.
    """
    local, at, domain = address.rpartition("@")
    if domain.isascii() or not at:
        return address
    import idna

    try:
        return f"{local}@{idna.encode(domain, uts46=True).decode()}"
    except UnicodeError:
        return address


def with_ascii_header_domains(start: bytes) -> bytes:
    """The start of a message, with the domains in its header spelled as IDNA."""

    def spell(domain: re.Match[bytes]) -> bytes:
        text = ascii_address(domain[0].decode(errors="surrogateescape"))
        return text.encode(errors="surrogateescape")

    def convert(field: re.Match[bytes]) -> bytes:
        return _DOMAIN.sub(spell, field[0]) if name_of(field) in _DOMAIN_FIELDS else field[0]

    head = headers_of(start)
    if len(head) > MAX_RESPELLED or head.isascii():
        return start
    return FIELD.sub(convert, head) + start[len(head) :]
