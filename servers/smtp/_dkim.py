"""DKIM signatures (RFC 6376, and RFC 8463 for Ed25519), with relaxed header and body."""

import base64
import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from email.utils import getaddresses
from functools import lru_cache

from pipeflow.extend import Logger, RareWarnings

from ._finishing import finished
from ._keys import SigningKey
from ._message import Message
from ._patterns import domain_of
from ._rewriting import with_start

log = Logger("pipeflow.smtp")

# RFC 6376 §5.4.1, and what RFC 8058 and MIME add to that.
_SIGNED = frozenset(
    b"from sender reply-to to cc subject date message-id in-reply-to references mime-version "
    b"content-type content-transfer-encoding content-disposition content-language feedback-id "
    b"resent-date resent-from resent-to resent-cc list-id list-help list-unsubscribe "
    b"list-unsubscribe-post list-subscribe list-post list-owner list-archive".split()
)
# Named once more than they occur, so that a second one cannot be added on the way (§8.15).
_SEALED = (b"from", b"subject")
_FIELD = re.compile(rb"([!-9;-~]++)[ \t]*+:([^\r]*+(?>\r\n[ \t][^\r]*+)*+)\r\n")
_BLANKS = re.compile(rb"[ \t]+")
_LONGEST_FROM = 4096


class Signer:
    """Signs with every key for the From domain, or else for the nearest domain above that."""

    def __init__(self, keys: Iterable[SigningKey]) -> None:
        self._keys: dict[str, list[SigningKey]] = {}
        for key in keys:
            self._keys.setdefault(key.domain, []).append(key)
        self._warnings = RareWarnings(log)

    def sign(self, message: Message) -> Message:
        """For a large message this blocks. It is never held in memory whole."""
        if not message.trusted:
            return message
        done = finished(message)
        start, end = next(done.blocks(), b""), 0
        fields: dict[bytes, list[bytes]] = defaultdict(list)
        while field := _FIELD.match(start, end):
            if (name := field[1].lower()) in _SIGNED:
                fields[name].append(field[2])
            end = field.end()
        keys = self._keys_for(fields.get(b"from", ()))
        if not keys or (done.large and start.find(b"\n", end) < 0):
            self._warnings.warn("mail is not signed: no key is for its From", id=message.id)
            return message
        # Verifiers disagree on where a header ends, if its text follows with no blank line.
        blank = b"" if start.startswith(b"\r\n", end) else b"\r\n"
        body, blocks = BodyHash(), done.blocks()
        body.feed(next(blocks)[end + 2 - len(blank) :])
        for block in blocks:
            body.feed(block)
        names = [name for name, values in fields.items() for _ in values]
        signed = b"".join(  # §5.4.2: fields of one name are taken from the bottom up.
            _relaxed(name, value) + b"\r\n" for name in fields for value in reversed(fields[name])
        )
        listed, digest = _listed((*names, *_SEALED)), body.digest()
        signatures = [_signature(key, listed, signed, digest) for key in keys]
        return with_start(done, start, b"".join([*signatures, start[:end], blank, start[end:]]))

    def _keys_for(self, authors: Sequence[bytes]) -> Sequence[SigningKey]:
        domain = _domain_in(authors[0][:_LONGEST_FROM]) if len(authors) == 1 else ""
        while domain and domain not in self._keys:
            domain = domain.partition(".")[2]
        return self._keys.get(domain, ())


class BodyHash:
    """The hash of a relaxed body (§3.4.4), from any pieces of text whose lines end in CRLF."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._partial = b""
        self._line_ends = 0  # Held back, since those at the very end count as one.
        self._is_empty = True

    def feed(self, block: bytes) -> None:
        text = self._partial + block
        end = text.rfind(b"\n") + 1
        text, self._partial = text[:end].replace(b"\t", b" "), text[end:]
        if b" " in text:
            while b"  " in text:
                text = text.replace(b"  ", b" ")
            text = text.replace(b" \r\n", b"\r\n")
        if content := text.rstrip(b"\r\n"):
            while self._line_ends:
                self._hash.update(b"\r\n" * (some := min(self._line_ends, 1 << 16)))
                self._line_ends -= some
            self._hash.update(content)
            self._is_empty = False
        self._line_ends += (len(text) - len(content)) // 2

    def digest(self) -> bytes:
        if not self._is_empty:
            self._hash.update(b"\r\n")
        return self._hash.digest()


def _signature(key: SigningKey, names: bytes, signed: bytes, body_hash: bytes) -> bytes:
    value = (
        b" v=1; a=%b; c=relaxed/relaxed; t=%d;\r\n\td=%b; s=%b;\r\n\th=%b;\r\n\tbh=%b;\r\n\tb="
        % (
            key.algorithm.encode(),
            time.time(),
            key.domain.encode(),
            key.selector.encode(),
            names,
            base64.b64encode(body_hash),
        )
    )
    mark = base64.b64encode(key.sign(signed + _relaxed(b"dkim-signature", value)))
    lines = [mark[start : start + 72] for start in range(0, len(mark), 72)]
    return b"DKIM-Signature:%b%b\r\n" % (value, b"\r\n\t".join(lines))


def _relaxed(name: bytes, value: bytes) -> bytes:
    return b"%b:%b" % (name, _BLANKS.sub(b" ", value.replace(b"\r\n", b"")).strip(b" "))


@lru_cache(maxsize=64)
def _listed(names: tuple[bytes, ...]) -> bytes:
    return b":\r\n\t".join(b":".join(names[at : at + 4]) for at in range(0, len(names), 4))


@lru_cache(maxsize=256)
def _domain_in(author: bytes) -> str:
    """The one domain that a From field names, or else ""."""
    try:
        found = getaddresses([author.replace(b"\r\n", b"").decode(errors="replace")])
    except RecursionError:  # Comments within comments.
        return ""
    domains = {domain_of(address) for _, address in found if "@" in address}
    return domains.pop() if len(domains) == 1 else ""
