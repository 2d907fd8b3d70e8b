"""The client's side of SMTP, without I/O.

Each conversation is a generator. It yields what to send and how many replies to wait for, is
resumed with those replies, and returns its result. The driver owns the socket and the clock.
"""

import base64
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple, TypeVar

from pipeflow.extend import Error

from .._errors import Outcome, Unreachable, printable, split_status
from .._headers import headers_of, is_looping
from .._idna import ascii_address
from .._message import Message
from .._rewriting import with_ascii_domains

MAX_REPLY = 64 << 10
# RFC 5321 §4.5.3.1.8 promises 100 recipients a transaction. It also keeps a pipelined group's
# replies inside the TCP window (RFC 2920 §3.1).
RECIPIENTS_AT_ONCE = 100

_KNOWN_SIZE, _KNOWN_COUNT = 512, 16
_LOGIN_DEMANDED = 530  # RFC 4954 §6 and RFC 3207 §4: it wants a login, or TLS.
_CLOSING = 421  # RFC 5321 §3.8: the server is ending the session.
_NO_SMTPUTF8 = Outcome("failed", "5.6.7", "the next hop does not accept SMTPUTF8 mail")


class ProtocolError(Error):
    """The next hop said something that is not SMTP, or not now."""


class Reply(NamedTuple):
    code: int
    text: bytes

    def __str__(self) -> str:
        return f"{self.code} {printable(self.text[:900].decode(errors='replace'))}".rstrip()


class ReplyReader:
    """Collects whole replies, of one line or many, in `replies`."""

    def __init__(self) -> None:
        self.replies: list[Reply] = []
        self._partial = b""
        self._lines: list[bytes] = []
        self._size = 0
        self._known: dict[bytes, list[Reply]] = {}

    def feed(self, data: bytes) -> None:
        """Raises ProtocolError, after which the connection is of no use."""
        if self._partial or self._lines or len(data) > _KNOWN_SIZE:
            self._parse(data)
        elif (known := self._known.get(data)) is not None:
            self.replies += known  # A server answers most envelopes in the very same words.
        else:
            before = len(self.replies)
            self._parse(data)
            if len(self._known) < _KNOWN_COUNT and not (self._partial or self._lines):
                self._known[data] = self.replies[before:]

    def _parse(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            code, mark = line[:3], line[3:4]
            if not (b"200" <= code < b"600" and len(code) == 3 and code.isdigit()) or (
                mark not in b" -\r"
            ):
                raise ProtocolError(f"{line[:60]!r} is not an SMTP reply")
            self._size += len(line)
            if self._size > MAX_REPLY:
                break
            text = line[4:].rstrip(b"\r")
            if mark == b"-":
                self._lines.append(text)
                continue
            if self._lines:
                text, self._lines = b"\n".join([*self._lines, text]), []
            self._size = 0
            self.replies.append(Reply(int(code), text))
        if self._size + len(self._partial) > MAX_REPLY:
            raise ProtocolError(f"a reply is longer than {MAX_REPLY} bytes")


TEXT = b"<text>"
"""Stands for the message's text and its final dot, which the driver streams."""

T = TypeVar("T")
Conversation = Generator[tuple[bytes, int], list[Reply], T]
Extensions = dict[str, str]


def greeting() -> Conversation[None]:
    (reply,) = yield b"", 1
    _require(reply, 220, "the connection")


def hello(name: str) -> Conversation[Extensions]:
    (reply,) = yield f"EHLO {name}\r\n".encode(), 1
    if reply.code >= 500:  # RFC 5321 §3.2: a server from before extensions.
        (reply,) = yield f"HELO {name}\r\n".encode(), 1
        _require(reply, 250, "HELO")
        return {}
    _require(reply, 250, "EHLO")
    offers = reply.text.decode(errors="replace").upper().split("\n")[1:]
    return {keyword: value for keyword, _, value in (offer.partition(" ") for offer in offers)}


def start_tls(extensions: Extensions) -> Conversation[None]:
    if "STARTTLS" not in extensions:
        raise Unreachable("the next hop does not offer STARTTLS, and mail is not sent in the clear")
    (reply,) = yield b"STARTTLS\r\n", 1
    _require(reply, 220, "STARTTLS")


def log_in(extensions: Extensions, user: str, password: str) -> Conversation[None]:
    offered = extensions.get("AUTH", "").split()
    if "PLAIN" in offered:
        secret = _base64(f"\0{user}\0{password}")
        # RFC 4954 §4: an initial response must not make the command too long.
        steps = [b"AUTH PLAIN " + secret] if len(secret) < 499 else [b"AUTH PLAIN", secret]
    elif "LOGIN" in offered:
        steps = [b"AUTH LOGIN", _base64(user), _base64(password)]
    else:
        raise Unreachable("the next hop offers neither AUTH PLAIN nor AUTH LOGIN")
    for step in steps:
        (reply,) = yield step + b"\r\n", 1
        if reply.code != 334:
            break
    _require(reply, 235, "the login")


class Delivery:
    """One message's passage to the next hop.

    `outcomes` fills as the replies come, so it is right even if the connection breaks midway.
    With `whole`, the text is sent only if every recipient is accepted.
    """

    __slots__ = (
        "_awaiting_verdict",
        "_group",
        "_replies",
        "_start",
        "_whole",
        "message",
        "outcomes",
    )

    def __init__(self, message: Message, start: bytes, *, whole: bool) -> None:
        self.message = message
        self.outcomes: dict[str, Outcome] = {}
        self._start = start
        self._whole = whole
        self._group: Sequence[str] = ()  # Those whose envelope is being sent, and its replies.
        self._replies: Sequence[Reply] = ()
        self._awaiting_verdict: Sequence[str] = ()

    @property
    def committed(self) -> bool:
        """Whether the text is on its way, so that the next hop may come to have it."""
        return bool(self._awaiting_verdict)

    @property
    def succeeded(self) -> bool:
        """Whether every outcome so far is a delivery."""
        for outcome in self.outcomes.values():  # noqa: SIM110 - all() takes five times as long
            if outcome.state != "delivered":
                return False
        return True

    @property
    def login_demanded(self) -> bool:
        """Whether every outcome is the next hop's demand for a login."""
        code = str(_LOGIN_DEMANDED)
        return all(fate.remote and fate.reason[:3] == code for fate in self.outcomes.values())

    def turned_away(self) -> dict[str, Outcome]:
        """The refusals that are about the server or our session, so that another may say yes."""
        codes = str(_LOGIN_DEMANDED), str(_CLOSING)
        found = {to: f for to, f in self.outcomes.items() if f.remote and f.reason[:3] in codes}
        return {} if self._whole and len(found) < len(self.outcomes) else found

    def reopen(self, recipients: Iterable[str] = ()) -> None:
        """Leave these to another server, and any whose text this one is known not to have taken."""
        self._awaiting_verdict = ()
        for to in recipients:
            del self.outcomes[to]

    def converse(self, extensions: Extensions) -> Conversation[None]:
        """Try every recipient that has no outcome yet. Raises ProtocolError."""
        outcomes, pipelining = self.outcomes, "PIPELINING" in extensions
        waiting = self._waiting() if outcomes else self.message.recipients
        utf8 = not (self.message.sender + "".join(waiting)).isascii()
        utf8 = utf8 or (self.message.utf8 and not headers_of(self._start).isascii())
        as_idna = utf8 and "SMTPUTF8" not in extensions
        if as_idna:
            waiting, utf8 = self._do_without_smtputf8(), False
        mail = self._mail_command(extensions, utf8)
        if not isinstance(mail, str):
            outcomes.update(dict.fromkeys(waiting, mail))
            return
        while waiting:
            group = waiting if self._whole else waiting[:RECIPIENTS_AT_ONCE]
            names = list(map(ascii_address, group)) if as_idna else group
            self._group, self._replies, go_ahead = group, (), None
            # DATA cannot be taken back, so it waits if one refusal is to stop the message.
            if pipelining and (len(group) == 1 or not self._whole):
                to = ">\r\nRCPT TO:<".join(names)
                replies = yield f"{mail}RCPT TO:<{to}>\r\nDATA\r\n".encode(), len(group) + 2
                go_ahead = replies.pop()
            else:
                replies = yield from self._address(mail, names, pipelining)
            self._group = ()
            accepted = group if max(replies).code < 300 else self._accepted(group, replies)
            if accepted and go_ahead is None:
                (go_ahead,) = yield b"DATA\r\n", 1
            if go_ahead is not None and 300 <= go_ahead.code < 400:
                self._awaiting_verdict = accepted
                # RFC 2920 §3.1: a server may say 354 though it refused everyone. It gets a dot.
                (verdict,) = yield (TEXT if accepted else b".\r\n"), 1
                fate = _delivered(verdict) if verdict.code < 300 else _refused(verdict)
                self._awaiting_verdict = ()
                for to in accepted:
                    outcomes[to] = fate
            else:
                if go_ahead is not None and accepted:
                    outcomes.update(dict.fromkeys(accepted, _refused(go_ahead)))
                (reset,) = yield b"RSET\r\n", 1
                if reset.code >= 300:
                    raise ProtocolError(f"RSET was answered with {reset}")
            waiting = self._waiting() if len(outcomes) < len(self.message.recipients) else ()

    def _waiting(self) -> Sequence[str]:
        return [to for to in self.message.recipients if to not in self.outcomes]

    def note_refusals(self, last_replies: list[Reply]) -> None:
        """Record who was refused before the connection broke in the middle of an envelope."""
        replies = [*self._replies, *last_replies]
        if replies and replies[0].code >= 400:
            self.outcomes.update(dict.fromkeys(self._group, _refused(replies[0])))
        elif not self._whole:
            for to, reply in zip(self._group, replies[1:], strict=False):
                if reply.code >= 400 and not _is_one_too_many(reply):
                    self.outcomes[to] = _refused(reply)

    def break_off(self, why: str, *, dot_sent: bool) -> None:
        """Account for everyone who has no outcome, now that the connection is gone."""
        if dot_sent:
            doubt = Outcome("uncertain", "4.4.2", f"{why} after the final dot; it may have arrived")
            self.outcomes.update(dict.fromkeys(self._awaiting_verdict, doubt))
        for to in self.message.recipients:
            self.outcomes.setdefault(to, Outcome("deferred", "4.4.2", why))

    def _do_without_smtputf8(self) -> Sequence[str]:
        """Spell domains as IDNA, and fail those who need more (RFC 6531 §3.2). Returns the rest."""
        message, self._start = with_ascii_domains(self.message, self._start)
        self.message = message.replace(sender=ascii_address(message.sender))
        waiting = self._waiting()
        failed: Sequence[str] = [to for to in waiting if not ascii_address(to).isascii()]
        if (
            (failed and self._whole)
            or not self.message.sender.isascii()
            or (message.utf8 and not headers_of(self._start).isascii())
        ):
            failed = waiting
        self.outcomes.update(dict.fromkeys(failed, _NO_SMTPUTF8))
        return self._waiting()

    def _mail_command(self, extensions: Extensions, utf8: bool) -> str | Outcome:
        message = self.message
        if is_looping(self._start):
            return Outcome("failed", "5.4.6", "too many Received headers: this is a mail loop")
        command = f"MAIL FROM:<{message.sender}>"
        if "SIZE" in extensions:
            command += f" SIZE={message.size}"
        plain = message.ascii
        if not plain and "8BITMIME" in extensions:
            command += " BODY=8BITMIME"
        elif not plain and message.eight_bit:  # RFC 6152 §3
            return Outcome("failed", "5.6.3", "the next hop does not accept 8-bit mail")
        return command + (" SMTPUTF8\r\n" if utf8 else "\r\n")

    def _address(
        self, mail: str, names: Sequence[str], pipelining: bool
    ) -> Conversation[list[Reply]]:
        """Send the envelope, and return its replies."""
        commands = [f"RCPT TO:<{to}>\r\n".encode() for to in names]
        self._replies = replies = yield mail.encode(), 1
        at_once = RECIPIENTS_AT_ONCE if pipelining else 1
        for start in range(0, len(commands), at_once) if replies[0].code < 300 else ():
            some = commands[start : start + at_once]
            replies += yield b"".join(some), len(some)
        return replies

    def _accepted(self, group: Sequence[str], replies: list[Reply]) -> Sequence[str]:
        """Those who may be sent the text. The refused get their outcome."""
        if replies[0].code >= 300:
            self.outcomes.update(dict.fromkeys(group, _refused(replies[0])))
            return []
        accepted: list[str] = []
        for to, reply in zip(group, replies[1:], strict=True):
            if reply.code < 300:
                accepted.append(to)
            elif not _is_one_too_many(reply):
                self.outcomes[to] = _refused(reply)
            elif not accepted or self._whole:  # Otherwise the next transaction takes this one.
                self.outcomes[to] = Outcome("deferred", "4.5.3", str(reply), remote=True)
        if not self._whole:
            return accepted
        worst = min((self.outcomes[to] for to in group if to not in accepted), key=_is_temporary)
        self.outcomes.update(dict.fromkeys(accepted, worst))
        return []


def _is_temporary(outcome: Outcome) -> bool:
    return outcome.state != "failed"


def _is_one_too_many(reply: Reply) -> bool:
    """RFC 5321 §4.5.3.1.10: that is 452, or from an old server 552, unless it says otherwise."""
    status = split_status(reply.code, reply.text.decode(errors="replace"))[0]
    return reply.code in (452, 552) and status[1:] in (".0.0", ".5.3")


def _delivered(reply: Reply) -> Outcome:
    return Outcome("delivered", "2.0.0", str(reply), True)


def _refused(reply: Reply) -> Outcome:
    if reply.code < 400:
        raise ProtocolError(f"{reply} is out of place")
    status = split_status(reply.code, str(reply)[4:])[0]
    if reply.code < 500 or reply.code == _LOGIN_DEMANDED:  # An operator can put the latter right.
        return Outcome("deferred", f"4{status[1:]}", str(reply), remote=True)
    return Outcome("failed", status, str(reply), remote=True)


def _require(reply: Reply, code: int, what: str) -> None:
    if reply.code // 100 != code // 100:  # RFC 5321 §4.2: only the first digit is certain.
        raise Unreachable(f"the next hop refused {what}: {reply}")


def _base64(text: str) -> bytes:
    return base64.b64encode(text.encode())
