"""Delivery status notifications (RFC 3464, and RFC 6533 for international mail)."""

import quopri
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import formatdate

from .._directory import Aliases
from .._errors import Outcome, printable
from .._headers import LINE_END, headers_of
from .._idna import ascii_address
from .._lines import as_lines
from .._message import Message, new_id

MAX_RETURNED = 64 << 10


@dataclass(frozen=True)
class Bouncer:
    """A relay's bounces pass no receiver, so it applies the aliases itself."""

    hostname: str
    aliases: Aliases | None = None

    def report(
        self, original: Message, start: bytes, failures: Mapping[str, Outcome], arrived: float
    ) -> Message:
        message = bounce(original, start, failures, self.hostname, arrived)
        return message if self.aliases is None else self.aliases.expand(message)


def bounce(
    original: Message, start: bytes, failures: Mapping[str, Outcome], hostname: str, arrived: float
) -> Message:
    """Tell the sender of `original`, whose body begins with `start`, of `failures`.

    Only the headers go back, so that a forged sender cannot be sent a payload through us.
    """
    id = new_id()
    boundary = f"report-{id}"
    headers = LINE_END.sub(b"\n", headers_of(start[:MAX_RETURNED]))
    # It is ASCII if it can be, lest it fail for want of 8BITMIME as the original may have.
    sender = ascii_address(original.sender)
    utf8 = not sender.isascii()
    returned = headers.decode("utf-8" if utf8 else "ascii", "backslashreplace")
    encoding = ["Content-Transfer-Encoding: 8bit"] if utf8 else []
    lines = [
        f"From: Mail Delivery System <MAILER-DAEMON@{hostname}>",
        f"To: <{sender}>",
        "Subject: Undelivered mail returned to sender",
        f"Date: {formatdate(localtime=True)}",
        f"Message-ID: <{id}@{hostname}>",
        "Auto-Submitted: auto-replied",
        "MIME-Version: 1.0",
        f"Content-Type: multipart/report; report-type={'global-' if utf8 else ''}delivery-status;",
        f'\tboundary="{boundary}"',
        *encoding,
        "",
        f"--{boundary}",
        *_explanation(failures),
        "",
        f"--{boundary}",
        f"Content-Type: message/{'global-' if utf8 else ''}delivery-status",
        *encoding,
        "",
        f"Reporting-MTA: dns; {hostname}",
        f"Arrival-Date: {formatdate(arrived, localtime=True)}",
    ]
    for to, outcome in failures.items():
        lines += [
            "",
            f"Final-Recipient: {_typed(to, utf8)}",
            "Action: failed",
            f"Status: {outcome.status}",
        ]
        if outcome.remote:
            lines += _folded(f"Diagnostic-Code: smtp; {printable(outcome.reason)}")
    lines += [
        "",
        f"--{boundary}",
        f"Content-Type: {'message/global-headers' if utf8 else 'text/rfc822-headers'}",
        *encoding,
        "",
        *returned.split("\n"),
        f"--{boundary}--",
        "",
    ]
    body = as_lines("\r\n".join(lines).encode())
    return Message("", [original.sender], body, id=id, eight_bit=utf8, utf8=utf8)


def _explanation(failures: Mapping[str, Outcome]) -> list[str]:
    """The part that a person reads, under its headers."""
    lines = ["Your message could not be delivered to these recipients:"]
    for to, outcome in failures.items():
        lines += ["", f"<{to}>", *_folded("    " + printable(outcome.reason))]
        if outcome.status.startswith("4"):
            lines.append("    The time allowed for trying again has run out.")
    head = ["Content-Type: text/plain; charset=utf-8"]
    if not (text := "\n".join(lines)).isascii():
        head.append("Content-Transfer-Encoding: quoted-printable")
        lines = quopri.encodestring(text.encode()).decode().split("\n")
    return [*head, "", *lines]


def _typed(address: str, utf8: bool) -> str:
    if address.isascii():
        return f"rfc822; {address}"
    if not utf8:  # RFC 6533 §3: the 7-bit form.
        address = re.sub(r"[^!-~]|[+=\\]", lambda found: f"\\x{{{ord(found[0]):X}}}", address)
    return f"utf-8; {address}"


def _folded(text: str) -> list[str]:
    return textwrap.wrap(text, 78, subsequent_indent="    ", break_on_hyphens=False)
