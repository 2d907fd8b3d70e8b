"""The server's side of SMTP, without I/O.

Bytes go in through `receive`, and replies come out of `take_output`. Most commands are answered
on the spot. One that needs the outside world sets `event`, and the session reads no further until
`resolve` gives the answer. So replies keep the order of the commands, pipelined or not.

    event         asks the driver to
    Message       run it through the pipeline
    Recipient     ask the recipient hook
    Login         check a password
    QueueRequest  list the spool, or retry it, for `sendmail`
    Draft         move a large message's text to disk
    START_TLS     send the output, then shake hands
    CLOSE         send the output, then close

`_read` is the state: the method that understands the next bytes, be they a command, a response
to AUTH, the text after DATA or a BDAT chunk. Each returns whether it can go on.
"""

from collections.abc import Callable, Iterable

from .._errors import Reject, printable
from .._message import Message, checked_message
from . import grammar
from .draft import MAX_EXCESS, Draft, too_large
from .events import Event, Login, QueueRequest, Recipient, Signal
from .framing import DataReader
from .policy import Policy
from .trust import is_on_this_machine

MAX_LINE = 12288  # RFC 4954 §4 asks this much for AUTH; other commands need far less.
MAX_LOGINS = 3
MAX_COMMANDS = 1000  # Between messages, on top of one for each allowed recipient.

_OK = b"250 2.0.0 OK\r\n"


class ServerProtocol:
    """One client's conversation. It begins with the greeting in its output."""

    def __init__(self, policy: Policy, peer: str, *, secure: bool = False) -> None:
        self.event: Event | None = None
        self._policy = policy
        self._peer = peer
        self._trusted = peer in policy.trusted
        self._secure = secure
        self._user: str | None = None
        self._client = ""
        self._extended = False
        self._draft: Draft | None = None
        self.finished: Draft | None = None  # What the latest message was made from.
        self._input = b""
        self._position = 0
        self._output = [f"220 {policy.hostname} ESMTP pipeflow\r\n".encode()]
        self._read: Callable[[ServerProtocol], bool] = ServerProtocol._read_line
        self._on_response: Callable[[ServerProtocol, str], None] | None = None
        self._overlong = False
        self._logins = self._commands = 0

    @property
    def unread(self) -> int:
        return len(self._input) - self._position

    @property
    def in_text(self) -> bool:
        return self._read is not ServerProtocol._read_line

    @property
    def idle(self) -> bool:
        """Whether closing now would interrupt no mail transaction."""
        return self._draft is None and self.event is None

    def receive(self, data: bytes) -> None:
        self._input = self._input[self._position :] + data
        self._position = 0
        self._advance()

    def take_output(self) -> bytes:
        output = b"".join(self._output)
        self._output.clear()
        return output

    def resolve(self, refusal: Reject | None = None) -> None:
        """Answer `event`: it succeeded, unless there is a `refusal`."""
        event, self.event = self.event, None
        if isinstance(event, Draft):
            if refusal is not None:
                event.refuse(refusal)
        elif refusal is not None:
            self._refuse(refusal)
        elif isinstance(event, Message):
            self._output.append(f"250 2.0.0 Accepted as {event.id}\r\n".encode())
            self._commands = 0
        elif isinstance(event, Recipient):
            self._add_recipient(str(event))
        elif isinstance(event, Login):
            self._user, self._trusted = event.user, True
            self._output.append(b"235 2.7.0 Authenticated\r\n")
        elif event is Signal.START_TLS:
            # RFC 3207 §4.2: nothing that was said in the clear counts any longer.
            self._secure, self._client, self._extended = True, "", False
        self._advance()

    def tell(self, lines: Iterable[str]) -> None:
        """Give the reply to a QueueRequest, which is then to be resolved."""
        text = [f"|{printable(line)[:500]}\r\n" for line in lines]
        self._output += [f"250-{line}".encode() for line in text[:-1]]
        self._output.append(f"250 {text[-1]}".encode())

    def close(self, status: str, why: str) -> None:
        """End the session from our side (RFC 5321 §3.8), dropping any unfinished message."""
        self._refuse(Reject(421, f"{status} {self._policy.hostname} {why}"))

    def reset(self) -> None:
        """Drop any unfinished message."""
        if self._draft is not None:
            self._draft.discard()
            self._draft = None

    def _advance(self) -> None:
        while self.event is None:
            try:
                if not self._read(self):
                    return
            except Reject as refusal:
                self._refuse(refusal)

    def _refuse(self, refusal: Reject) -> None:
        self._output.append(refusal.reply())
        if refusal.code == 421:
            self.reset()
            self.event = Signal.CLOSE
        elif refusal.code == 535:
            self._logins += 1
            if self._logins >= MAX_LOGINS:
                self.close("4.7.0", "Too many failed logins")

    # Lines

    def _read_line(self) -> bool:
        start = self._position
        end = self._input.find(b"\n", start)
        if end < 0:
            if len(self._input) - start > MAX_LINE:
                self._overlong, self._position = True, len(self._input)
            return False
        self._position = end + 1
        on_response, self._on_response = self._on_response, None
        self._commands += 1
        if self._commands > MAX_COMMANDS + self._policy.max_recipients:
            self.close("4.7.0", "Too many commands without a message")
        elif self._overlong or end - start > MAX_LINE:
            self._overlong = False
            raise Reject(500, f"5.5.{6 if on_response else 2} Line too long")
        elif self._input[end - 1] != 13 or end == start:  # RFC 5321 §4.1.1.4
            if self._input[start:end].partition(b" ")[0].upper() == b"BDAT":
                self.close("4.5.0", "Lines must end in CRLF")  # Or its chunk would be run.
                return False
            raise Reject(500, "5.5.2 Lines must end in CRLF")
        elif on_response is not None:
            on_response(self, grammar.parse_sasl(self._input[start:end].rstrip()))
        else:
            verb, _, argument = self._input[start:end].rstrip().partition(b" ")
            _COMMANDS.get(verb.upper(), ServerProtocol._unknown)(self, argument.lstrip(b" "))
        return self._position < len(self._input) or self._read is not ServerProtocol._read_line

    def _unknown(self, argument: bytes) -> None:
        raise Reject(500, "5.5.2 Command not recognized")

    def _unimplemented(self, argument: bytes) -> None:
        raise Reject(502, "5.5.1 Command not implemented")

    def _http(self, argument: bytes) -> None:
        # A web page can make a browser post commands to loopback, which may send anywhere.
        self.close("4.7.0", "This is a mail server, not a web server")

    def _helo(self, argument: bytes) -> None:
        self._client, self._extended = grammar.parse_helo(argument), False
        self.reset()
        self._output.append(f"250 {self._policy.hostname}\r\n".encode())

    def _ehlo(self, argument: bytes) -> None:
        self._client, self._extended = grammar.parse_helo(argument), True
        self.reset()
        policy = self._policy
        lines = [policy.hostname, "PIPELINING", f"SIZE {policy.max_size}", "8BITMIME", "SMTPUTF8"]
        lines += ["CHUNKING", "ENHANCEDSTATUSCODES"]
        if policy.starttls and not self._secure:
            lines.append("STARTTLS")
        if policy.auth and self._secure:
            lines.append("AUTH PLAIN LOGIN")
        reply = "\r\n250-".join(lines)
        self._output.append(f"250-{reply}\r\n250 HELP\r\n".encode())

    def _noop(self, argument: bytes) -> None:
        self._output.append(_OK)

    def _rset(self, argument: bytes) -> None:
        _expect_none(argument)
        self.reset()
        self._output.append(_OK)

    def _vrfy(self, argument: bytes) -> None:
        if not argument:
            raise Reject(501, "5.5.4 Syntax: VRFY address")
        self._output.append(b"252 2.0.0 Cannot verify, but will try to deliver\r\n")

    def _help(self, argument: bytes) -> None:
        self._output.append(b"214 2.0.0 See RFC 5321\r\n")

    def _quit(self, argument: bytes) -> None:
        _expect_none(argument)
        self._output.append(f"221 2.0.0 {self._policy.hostname} Goodbye\r\n".encode())
        self.reset()
        self.event = Signal.CLOSE

    def _xqueue(self, argument: bytes) -> None:
        if not (self._policy.has_queue and self._trusted and is_on_this_machine(self._peer)):
            raise Reject(502, "5.5.1 There is no queue here that you may see")
        try:
            self.event = QueueRequest(argument.upper())
        except ValueError:
            raise Reject(501, "5.5.4 Syntax: XQUEUE LIST or XQUEUE RETRY") from None

    # Security

    def _starttls(self, argument: bytes) -> None:
        if self._secure:
            raise Reject(503, "5.5.1 TLS is already active")
        if not self._policy.starttls:
            raise Reject(502, "5.5.1 TLS is not offered")
        _expect_none(argument)
        self._output.append(b"220 2.0.0 Ready to start TLS\r\n")
        # What came after the command came in the clear, and must not pass for protected.
        self._input, self._position = b"", 0
        self.reset()
        self.event = Signal.START_TLS

    def _auth(self, argument: bytes) -> None:
        if not self._policy.auth:
            raise Reject(502, "5.5.1 Authentication is not offered")
        if not self._secure:
            raise Reject(538, "5.7.11 Authentication needs TLS: send STARTTLS first")
        if not self._extended or self._user is not None or self._draft is not None:
            raise Reject(503, "5.5.1 AUTH comes once, after EHLO and outside a transaction")
        mechanism, _, initial = argument.partition(b" ")
        if mechanism.upper() not in _MECHANISMS:
            raise Reject(504, "5.5.4 Use AUTH PLAIN or AUTH LOGIN")
        challenge, on_response = _MECHANISMS[mechanism.upper()]
        if initial:
            on_response(self, grammar.parse_sasl(initial))
        else:
            self._output.append(challenge)
            self._on_response = on_response

    def _plain(self, response: str) -> None:
        fields = response.split("\0")
        if len(fields) != 3 or fields[0] not in ("", fields[1]):
            raise bad_login()
        self.event = Login(fields[1], fields[2])

    def _login(self, user: str) -> None:
        def on_password(protocol: ServerProtocol, password: str) -> None:
            protocol.event = Login(user, password)

        self._output.append(b"334 UGFzc3dvcmQ6\r\n")
        self._on_response = on_password

    # The envelope

    def _mail(self, argument: bytes) -> None:
        if not self._client:
            raise Reject(503, "5.5.1 Send EHLO first")
        if self._draft is not None:
            raise Reject(503, "5.5.1 A transaction is already open")
        sender, parameters = grammar.parse_mail(argument)
        eight_bit, utf8 = self._declared(parameters) if parameters else (False, False)
        _check_alphabet(sender, utf8)
        self._draft = Draft(sender, self._policy.max_size, eight_bit=eight_bit, utf8=utf8)
        self._output.append(b"250 2.1.0 Sender OK\r\n")

    def _declared(self, parameters: dict[str, str]) -> tuple[bool, bool]:
        size = parameters.pop("SIZE", "0")
        body = parameters.pop("BODY", "7BIT").upper()
        utf8 = parameters.pop("SMTPUTF8", None)
        parameters.pop("AUTH", None)  # RFC 4954 §5: it must be accepted, and need not be trusted.
        if parameters or body not in ("7BIT", "8BITMIME"):
            raise Reject(555, "5.5.4 A parameter is not supported")
        if utf8 or not size.isdigit() or len(size) > 20:
            raise Reject(501, "5.5.4 A parameter has a bad value")
        if int(size) > self._policy.max_size:
            raise too_large()
        return body == "8BITMIME", utf8 is not None

    def _rcpt(self, argument: bytes) -> None:
        draft, policy = self._draft, self._policy
        if draft is None or draft.begun:
            raise Reject(503, "5.5.1 RCPT comes after MAIL and before the text")
        address, parameters = grammar.parse_rcpt(argument)
        if parameters:
            raise Reject(555, "5.5.4 A parameter is not supported")
        _check_alphabet(address, draft.utf8)
        if not (self._trusted or policy.is_local(address)):
            raise Reject(550, "5.7.1 Relaying denied")
        if len(draft.recipients) >= policy.max_recipients:
            raise Reject(452, "4.5.3 Too many recipients")
        if policy.check_recipients and not policy.is_postmaster(address):
            self.event = asked = Recipient(address)
            asked.peer, asked.helo, asked.sender = self._peer, self._client, draft.sender
            asked.user, asked.trusted = self._user, self._trusted
        else:
            self._add_recipient(address)

    def _add_recipient(self, address: str) -> None:
        assert self._draft is not None
        self._draft.recipients.append(address)
        self._output.append(b"250 2.1.5 Recipient OK\r\n")

    # The text

    def _addressed(self) -> Draft:
        if self._draft is None:
            raise Reject(503, "5.5.1 Send MAIL first")
        if not self._draft.recipients:
            raise Reject(554, "5.5.1 No valid recipients")
        return self._draft

    def _begin(self, draft: Draft) -> None:
        protocol = "UTF8SMTP" if draft.utf8 else "ESMTP" if self._extended else "SMTP"
        if protocol != "SMTP":  # RFC 3848
            protocol += ("S" if self._secure else "") + ("A" if self._user is not None else "")
        draft.begin(
            f"from {self._client} ({_address_literal(self._peer)})\r\n"
            f"\tby {self._policy.hostname} (pipeflow) with {protocol}"
        )

    def _data(self, argument: bytes) -> None:
        _expect_none(argument)
        draft = self._addressed()
        if draft.begun:
            raise Reject(503, "5.5.1 DATA cannot follow BDAT")
        self._begin(draft)
        self._output.append(b"354 End with <CRLF>.<CRLF>\r\n")
        self._reader = DataReader()
        self._read = ServerProtocol._read_data

    def _read_data(self) -> bool:
        draft = self._draft
        assert draft is not None
        if self._position == len(self._input):
            return False
        text, rest = self._reader.feed(self._input[self._position :])
        self._input, self._position = rest or b"", 0
        draft.add(text)
        if draft.endless:
            self.close("4.3.4", "The message is far too large")
        elif rest is not None:
            self._read = ServerProtocol._finish
        elif draft.must_spill(ended=False):
            self.event = draft
        return rest is not None

    def _bdat(self, argument: bytes) -> None:
        chunk = grammar.parse_bdat(argument)
        if chunk is None:
            # Without a size there is no telling the chunk from the commands after it.
            self._refuse(Reject(501, "5.5.4 Syntax: BDAT size [LAST]"))
            if self.event is None:
                self.close("4.5.0", "Cannot find the end of that chunk")
            return
        self._chunk_left, self._last_chunk = chunk
        if self._chunk_left > self._policy.max_size + MAX_EXCESS:
            self.close("4.3.4", "The message is far too large")
            return
        draft = self._draft
        if draft is not None and draft.recipients and not draft.begun:
            self._begin(draft)
        if self._chunk_left:
            self._commands -= 1  # The size limit bounds these.
        self._read = ServerProtocol._read_chunk

    def _read_chunk(self) -> bool:
        text = self._input[self._position : self._position + self._chunk_left]
        self._position += len(text)
        self._chunk_left -= len(text)
        draft = self._draft
        if draft is not None and draft.begun:
            draft.add(text)
            if draft.must_spill(ended=False):
                self.event = draft
                return False
        if self._chunk_left:
            return False
        # RFC 3030 §2: even a chunk that is refused is read to its end first.
        self._read = ServerProtocol._read_line
        if draft is None or not draft.begun:
            self._commands += 1
        if self._addressed().refusal is not None or self._last_chunk:
            self._read = ServerProtocol._finish
        else:
            self._output.append(b"250 2.0.0 Chunk received\r\n")
        return True

    def _finish(self) -> bool:
        draft = self._addressed()
        if draft.must_spill(ended=True):
            self.event = draft
            return False
        self._draft, self._read = None, ServerProtocol._read_line
        envelope = draft.sender, dict.fromkeys(draft.recipients), self._peer, self._user, draft.id
        ours = self._policy.hostname if self._trusted else None
        marks = draft.eight_bit, draft.utf8, ours, self._trusted
        self.event = checked_message(draft.finish(), *envelope, *marks)
        self.finished = draft
        return False


def bad_login() -> Reject:
    return Reject(535, "5.7.8 Wrong user name or password")


def _address_literal(peer: str) -> str:
    if peer.startswith("unix:"):
        return "local socket"
    return f"[IPv6:{peer.partition('%')[0]}]" if ":" in peer else f"[{peer}]"


def _expect_none(argument: bytes) -> None:
    if argument:
        raise Reject(501, "5.5.4 This command takes no argument")


def _check_alphabet(address: str, utf8: bool) -> None:
    if not utf8 and not address.isascii():
        raise Reject(553, "5.6.7 An address that is not ASCII needs SMTPUTF8")


_MECHANISMS: dict[bytes, tuple[bytes, Callable[[ServerProtocol, str], None]]] = {
    b"PLAIN": (b"334 \r\n", ServerProtocol._plain),
    b"LOGIN": (b"334 VXNlcm5hbWU6\r\n", ServerProtocol._login),
}

_COMMANDS: dict[bytes, Callable[[ServerProtocol, bytes], None]] = {
    b"HELO": ServerProtocol._helo,
    b"EHLO": ServerProtocol._ehlo,
    b"MAIL": ServerProtocol._mail,
    b"RCPT": ServerProtocol._rcpt,
    b"DATA": ServerProtocol._data,
    b"BDAT": ServerProtocol._bdat,
    b"RSET": ServerProtocol._rset,
    b"NOOP": ServerProtocol._noop,
    b"VRFY": ServerProtocol._vrfy,
    b"HELP": ServerProtocol._help,
    b"QUIT": ServerProtocol._quit,
    b"XQUEUE": ServerProtocol._xqueue,
    b"STARTTLS": ServerProtocol._starttls,
    b"AUTH": ServerProtocol._auth,
    **dict.fromkeys(
        [b"EXPN", b"TURN", b"ETRN", b"SEND", b"SOML", b"SAML"], ServerProtocol._unimplemented
    ),
    **dict.fromkeys(
        [b"GET", b"POST", b"PUT", b"OPTIONS", b"CONNECT", b"HOST:"], ServerProtocol._http
    ),
}
