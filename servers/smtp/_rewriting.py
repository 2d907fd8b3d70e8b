"""The two changes that a relay makes to a header. Each leaves all other bytes as they are."""

import re
import time
from collections.abc import Container
from email.utils import formatdate
from functools import lru_cache
from itertools import chain, islice

from ._body import DerivedBody
from ._headers import ADDRESS_FIELDS, FIELD, LINE_END
from ._idna import with_ascii_header_domains
from ._message import Message, with_body

_QUOTE_OR_COMMENT = re.compile(rb'(?s)"(?>[^"\\]|\\.)*+"?|\((?>[^)\\]|\\.)*+\)?')
_BARE_NAME = re.compile(rb"(?:^|(?<=[,:<]))\s*+([\w.+=-]++)\s*+(?=[,;>]|\Z)")


def completed(message: Message) -> Message:
    """Add what our own user's mail lacks, and other servers require (RFC 6409 §8).

    That is a Date, a Message-ID, and the domain of an address such as `root`. This may block.
    """
    message, domain = with_complete_header(message), message.submitted_to
    names = message.sender, *message.recipients
    if domain is None or not [name for name in names if name and "@" not in name]:
        return message
    sender, *to = (f"{name}@{domain}" if name and "@" not in name else name for name in names)
    return message.replace(sender=sender, recipients=to)


def with_complete_header(message: Message) -> Message:
    domain = message.submitted_to
    if domain is None:
        return message
    start = next(message.blocks()) if message.large else message.body
    names, end, unsure = set(), 0, []
    while field := FIELD.match(start, end):
        names.add(name := (field[1] or b"").lower())
        if name in ADDRESS_FIELDS and (b"@" not in field[2] or b"," in field[2]):
            unsure.append(field)
        end = field.end()
    if b"date" in names and b"message-id" in names and not unsure:
        return message
    bare = {name.encode() for name in (message.sender, *message.recipients) if "@" not in name}
    parts, copied = [], 0
    for field in () if b"dkim-signature" in names else unsure:
        parts += [start[copied : field.start()], _qualified(field, bare, domain)]
        copied = field.end()
    parts.append(start[copied:end])
    added = "" if b"date" in names else f"Date: {date_header(int(time.time()))}\r\n"
    if b"message-id" not in names:
        added += f"Message-ID: <{message.id}@{domain}>\r\n"
    if added and end and start[end - 1] not in b"\r\n":
        added = "\r\n" + added
    if added and end < len(start) and not LINE_END.match(start, end):
        added += "\r\n"  # The text began with no blank line above it.
    if end < len(start) or not message.large:  # Otherwise the header goes on past this block.
        message = with_start(message, start, b"".join([*parts, added.encode(), start[end:]]))
    return message


def with_ascii_domains(message: Message, start: bytes) -> tuple[Message, bytes]:
    """`message` and its first block `start`, with the domains in its header spelled as IDNA."""
    new = with_ascii_header_domains(start)
    return with_start(message, start, new), new


@lru_cache(maxsize=1)
def date_header(second: int) -> str:
    return formatdate(second, localtime=True)


def _qualified(field: re.Match[bytes], in_envelope: Container[bytes], domain: str) -> bytes:
    value = field[2]
    parts, position = [field[0][: -len(value) or None]], 0
    blanked = _QUOTE_OR_COMMENT.sub(lambda found: b" " * len(found[0]), value)
    only_words = b"@" not in blanked and b"<" not in blanked
    for name in _BARE_NAME.finditer(blanked):
        # Beside a whole address, a lone word may be half of a name, as in `Lee, Ann <ann>`.
        if only_words or blanked.startswith(b">", name.end()) or name[1] in in_envelope:
            parts += [value[position : name.end(1)], b"@", domain.encode()]
            position = name.end(1)
    return b"".join([*parts, value[position:]])


def with_start(message: Message, old: bytes, new: bytes) -> Message:
    """`message` with `new` in place of its first block, which is `old`."""
    if new == old:
        return message
    if not message.large:
        return with_body(message, new)
    size, ascii = message.size + len(new) - len(old), message.ascii and new.isascii()
    return with_body(
        message, DerivedBody(lambda: chain([new], islice(message.blocks(), 1, None)), size, ascii)
    )
