"""`pipeflow sendmail`: what cron, PHP and mail clients run. It hands a message to a receiver.

A program may run it once for each message, so it loads nothing but the standard library, and IDNA
if a domain needs that.
"""

import email.utils
import getopt
import os
import pwd
import re
import smtplib
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import BinaryIO

from ._dropping import MODE, Letter, drop, is_prepared
from ._idna import ascii_address, with_ascii_header_domains
from ._overview import overview, pickup_listing

VARIABLE = "PIPEFLOW_SENDMAIL_TO"
DEFAULT_SERVER = "127.0.0.1:2525"
PICKUP_VARIABLE = "PIPEFLOW_SENDMAIL_PICKUP"
DEFAULT_PICKUP = "/var/spool/pipeflow-pickup"
TIMEOUT = 300.0
GREETING = 10.0  # How long to wait for a receiver that is silent, if the mail can wait on disk.
RESTART = 3.0  # How long to wait for a receiver that is not listening, as it may be restarting.
MAX_SIZE = 1 << 30  # The receiver has a lower limit of its own.

USAGE = f"""Usage: pipeflow sendmail [OPTIONS] [RECIPIENT]... < MESSAGE

  Hand a message to the receiver at {VARIABLE}: HOST:PORT or a socket's
  path, by default {DEFAULT_SERVER}. A link to pipeflow that is named sendmail
  does the same. While the receiver is down, mail waits in its --pickup
  directory: {PICKUP_VARIABLE}, or {DEFAULT_PICKUP}.

Options:
  -t           Send to those in To, Cc and Bcc too.
  -i, -oi      Do not take a line with only a dot for the end.
  -f, -r FROM  The sender, to whom bounces go.  [default: your user name]
  -F NAME      The sender's full name, if the message has no From.
  -bs          Speak SMTP on standard input and output.
  -bp          List the queue, as a link named mailq does.
  -bv          Check the recipients, and send nothing.
  -q           Try all the mail that waits now.

  sendmail's other options are accepted, and have no effect.
"""
_OPTIONS = "A:B:b:C:cd:e:F:f:GgH:h:IiL:mN:nO:o:p:q:R:r:stUV:vX:x"
_ACTS_AS = {"mailq": "p", "newaliases": "i"}
_FIELD = re.compile(rb"([!-9;-~]+)[ \t]*:(.*\n(?:[ \t].*\n)*)")
_LINE_END = re.compile(rb"\r{0,3}\n")
_RECIPIENT_FIELDS = (b"to", b"cc", b"bcc")
_ITEM = re.compile(r'(?:"(?:\\.|[^"\\])*"?|\([^)]*\)?|[^,])+')
_GAP = re.compile(r"(?<=[^\s@.])[ \t]+(?=[^\s@.])")
_LENIENT = {"strict": False} if getattr(email.utils, "supports_strict_parsing", False) else {}


class Failure(Exception):
    """The exit status, from sysexits.h, and what to say."""


def main(arguments: Sequence[str], name: str = "sendmail") -> int:
    try:
        return _run(arguments, name)
    except (Failure, OSError) as error:
        status, why = _as_failure(error).args
    except KeyboardInterrupt:
        return 130
    print(f"{name}: {why}", file=sys.stderr)
    return int(status)


def _as_failure(error: Failure | OSError) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, smtplib.SMTPResponseException):
        return _refused(error.smtp_code, error.smtp_error, os.EX_UNAVAILABLE)
    return Failure(os.EX_TEMPFAIL, f"the mail may not have been sent: {error.strerror or error}")


def _run(arguments: Sequence[str], name: str) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    # -q alone takes no value, so the word after it is not one.
    words = ["-q " if word == "-q" else word for word in arguments[:end]]
    try:
        pairs, named = getopt.gnu_getopt([*words, *arguments[end:]], _OPTIONS, ["help"])
    except getopt.GetoptError as error:
        if list(arguments) != ["-h"]:
            raise Failure(os.EX_USAGE, f"{error}; see --help") from None
        pairs, named = [("--help", "")], []
    options = {"-f" if flag == "-r" else flag: value for flag, value in pairs}
    mode = "i" if "-I" in options else options.get("-b", _ACTS_AS.get(name, "m"))
    if "--help" in options:
        sys.stdout.write(USAGE)
    elif options.get("-q", "")[:1].isdigit():
        pass  # An interval for running the queue, which the relay does by itself.
    elif mode == "p":
        _list_queue()
    elif "-q" in options:
        with closing(_connect(_receiver(), can_wait=False)) as client:
            _ask_about_queue(client, "RETRY")
    elif mode == "s":
        _pass_through()
    elif mode in ("m", "v"):
        dot_ends = "-i" not in options and ("-o", "i") not in pairs
        return _submit(options, _addresses(named, os.EX_USAGE), dot_ends, check_only=mode == "v")
    elif mode != "i":  # There is no database of aliases to build.
        raise Failure(
            os.EX_USAGE, f"-b{mode} is not supported; the server is `pipeflow serve smtp`"
        )
    return os.EX_OK


def _submit(options: dict[str, str], to: list[str], dot_ends: bool, *, check_only: bool) -> int:
    if not to and (check_only or "-t" not in options):
        raise Failure(os.EX_USAGE, "name a recipient, or give -t to take them from the header")
    user, full_name = _account()
    given = options.get("-f", user).strip()
    sender = "" if given in ("", "<>") else next(iter(_addresses([given], os.EX_USAGE)), "")
    # All of it is read first: a cron job may take hours to write it.
    text = b"" if check_only or sys.stdin is None else _read(sys.stdin.buffer, dot_ends)
    if "-t" in options:
        to += _recipients_in(_parts(text)[0])
        if not to:
            raise Failure(os.EX_DATAERR, "the header has no recipient in To, Cc or Bcc")
    name = options.get("-F", "" if "-f" in options else full_name)
    date, id = email.utils.formatdate(localtime=True), os.urandom(12).hex()
    letter, pickup = Letter(sender, user, name, date, id, to, text), _pickup()
    can_wait = not check_only and is_prepared(pickup)
    failures = hand_over(letter, _receiver(), can_wait=can_wait, check_only=check_only)
    if letter.to and not check_only and failures[-1].args[0] == os.EX_TEMPFAIL:
        try:
            _keep(letter, pickup)
            failures.pop()
        except Failure as unkept:
            failures.append(unkept)
    for failure in failures[:-1]:
        print(f"sendmail: {failure.args[1]}", file=sys.stderr)
    if failures:
        raise failures[-1]
    return os.EX_OK


def _keep(letter: Letter, pickup: str) -> None:
    """Leave the mail for the receiver to pick up, or say why that cannot be done."""
    if not pickup:
        why = f"{PICKUP_VARIABLE} must name the --pickup directory of {_receiver()}"
    elif not os.path.isdir(pickup):
        why = f"there is no directory {pickup}; give it to `pipeflow serve smtp` as --pickup"
    elif not is_prepared(pickup):
        why = f"{pickup} lacks the mode {MODE:o} of a --pickup directory"
    else:
        try:
            drop(letter, pickup)
            return
        except OSError as error:
            why = f"cannot write in {pickup}: {error.strerror}"
    raise Failure(os.EX_TEMPFAIL, f"the mail is not kept for later, so send it again: {why}")


def hand_over(
    letter: Letter, where: str, *, can_wait: bool, check_only: bool = False
) -> list[Failure]:
    """Returns what went wrong. `letter.to` is left with those who have had no verdict.

    Mail that `can_wait` on disk spends little time on a receiver that is absent or silent.
    """
    failures: list[Failure] = []
    try:
        with closing(_connect(where, can_wait=can_wait)) as client:
            greeting = client.helo_resp or client.ehlo_resp or b"localhost"
            host = greeting.split()[0].decode(errors="replace")
            names = dict.fromkeys(_at(host, address) for address in letter.to)
            letter.to[:] = sorted(names, key=str.isascii, reverse=True)
            text = None if check_only else _text_of(letter, host)
            while letter.to:
                # Those who need SMTPUTF8 go apart. Where it is lacking, a message that declared it
                # may be bounced whole (RFC 6531 §3.2).
                to = list(filter(str.isascii, letter.to)) or letter.to
                count, refusals = _send(client, _at(host, letter.sender), to, text)
                del letter.to[:count]
                failures += refusals
            with suppress(OSError):  # The mail is safe, whatever happens now.
                client.quit()
    except (Failure, OSError) as error:
        failures.append(_as_failure(error))
    return failures


def _send(
    client: smtplib.SMTP, sender: str, to: list[str], text: bytes | None
) -> tuple[int, list[Failure]]:
    """One transaction. Returns how many of `to` it has settled, and the refusals among them.

    A refusal that may pass is raised, and so stops it for all.
    """
    declared = [f"SIZE={len(text)}"] if text and client.has_extn("size") else []
    # BODY=8BITMIME is not declared, since a next hop that lacks it would then mean a bounce.
    if not (sender + "".join(to)).isascii():
        client.command_encoding = "utf-8"
        declared.append("SMTPUTF8")
    code, reply = client.docmd("MAIL", " ".join([f"FROM:<{sender}>", *declared]))
    if code != 250:
        raise _refused(code, reply, os.EX_DATAERR)
    accepted, refusals = 0, []
    for address in to:
        code, reply = client.docmd("RCPT", f"TO:<{address}>")
        if code == 452 and accepted:
            break  # The rest go in another transaction.
        if code < 300:
            accepted += 1
        elif code >= 500:
            refusals.append(_refused(code, reply, os.EX_NOUSER, f"{address}: "))
        else:
            raise _refused(code, reply, os.EX_NOUSER, f"{address}: ")
    code, reply = client.data(text) if accepted and text else client.rset()
    if code != 250:
        raise _refused(code, reply, os.EX_DATAERR)
    return accepted + len(refusals), refusals


def _refused(code: int, reply: bytes | str, status: int, about: str = "") -> Failure:
    text = reply if isinstance(reply, str) else reply.decode(errors="replace")
    if code < 500:
        status = os.EX_TEMPFAIL
    elif text.startswith("5.7.") or code == 530:
        status = os.EX_NOPERM
    return Failure(status, f"{about}{code} {' '.join(text.split())}")


# The message


def _read(file: BinaryIO, dot_ends: bool) -> bytes:
    text = bytearray()
    for line in iter(lambda: file.readline(MAX_SIZE) if dot_ends else file.read(1 << 20), b""):
        if dot_ends and line.rstrip(b"\r\n") == b".":
            break
        text += line
        if len(text) > MAX_SIZE:
            raise Failure(os.EX_DATAERR, f"the message is larger than {MAX_SIZE >> 20} MiB")
    if text.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Failure(os.EX_DATAERR, "the message is in UTF-16, which mail cannot carry")
    lines = _LINE_END.sub(b"\r\n", text.removeprefix(b"\xef\xbb\xbf"))
    return lines if lines.endswith(b"\n") or not lines else lines + b"\r\n"


def _parts(text: bytes) -> tuple[list[re.Match[bytes]], bytes]:
    """The header's fields, and the body. There may be no header, or no blank line after it."""
    fields, end = [], 0
    if text.startswith(b"From ") and _FIELD.match(text, second := text.find(b"\n") + 1):
        end = 0 if _FIELD.match(text) else second  # The separator of an mbox.
    while field := _FIELD.match(text, end):
        fields.append(field)
        end = field.end()
    return fields, text[end:].removeprefix(b"\r\n")


def _recipients_in(fields: list[re.Match[bytes]]) -> list[str]:
    resent = any(field[1].lower().startswith(b"resent-") for field in fields)
    names = [b"resent-" + name if resent else name for name in _RECIPIENT_FIELDS]
    values = (field[2].replace(b"\r\n", b"") for field in fields if field[1].lower() in names)
    return _addresses([value.decode(errors="surrogateescape") for value in values], os.EX_DATAERR)


def _addresses(lists: Sequence[str], status: int) -> list[str]:
    found = []
    for text in lists:
        listed = _ITEM.sub(_with_commas, text)
        try:
            some = [
                address for _, address in email.utils.getaddresses([listed], **_LENIENT) if address
            ]
        except RecursionError:
            some = []
        broken = "\n" in text or "\r" in text or ("@" in text and not some)
        if broken or not all(address.isprintable() for address in some):
            raise Failure(status, f"cannot read the addresses in {text.strip()[:200]!r}")
        found += some
    return found


def _with_commas(item: re.Match[str]) -> str:
    """Bare addresses may have only blanks between them, as Postfix allows."""
    group, colon, names = item[0].rpartition(":")
    return group + colon + _GAP.sub(",", names) if set(item[0]).isdisjoint('"<()') else item[0]


def _text_of(letter: Letter, host: str) -> bytes:
    """With what the header lacks, and without the blind copies."""
    (fields, body), author = _parts(letter.text), _at(host, letter.sender or letter.user)
    names, added = {field[1].lower() for field in fields}, []
    if b"from" not in names:
        name = " ".join(os.fsencode(letter.full_name).decode(errors="replace").split())
        shown = email.utils.formataddr((name, "-")).removesuffix("-").removesuffix("<->")
        added.append(f"From: {shown}<{author}>" if shown else f"From: {author}")
    if b"date" not in names:
        added.append(f"Date: {letter.date}")
    if b"message-id" not in names:
        added.append(f"Message-ID: <{letter.id}@{host}>")
    kept = [field[0] for field in fields if field[1].lower() not in (b"bcc", b"resent-bcc")]
    head = b"".join([*kept, *(f"{line}\r\n".encode() for line in added)])
    return b"".join([with_ascii_header_domains(head), b"\r\n", body])


def _at(host: str, address: str) -> str:
    return ascii_address(address if "@" in address or not address else f"{address}@{host}")


def _account() -> tuple[str, str]:
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:  # A container may run as a user who has no name.
        return f"uid-{os.getuid()}", ""
    return entry.pw_name, entry.pw_gecos.partition(",")[0]


# The receiver


def _receiver() -> str:
    return os.environ.get(VARIABLE) or DEFAULT_SERVER


def _pickup() -> str:
    """The usual directory is only for the usual receiver: mail must never go to another's."""
    usual = DEFAULT_PICKUP if _receiver() == DEFAULT_SERVER else ""
    return os.environ.get(PICKUP_VARIABLE) or usual


def _dial(where: str, patience: float) -> socket.socket:
    found = re.fullmatch(r"\[?([\w.:%-]+?)\]?:([0-9]{1,5})", where)
    is_path = "/" in where or where.startswith("unix:") or (not found and os.path.exists(where))
    if not is_path and not (found and 0 < int(found[2]) < 65536):
        raise Failure(os.EX_CONFIG, f"{VARIABLE} is HOST:PORT or a socket's path, not {where!r}")
    deadline = time.monotonic() + patience
    while True:
        try:
            if found and not is_path:
                return socket.create_connection((found[1], int(found[2])), TIMEOUT)
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(where.removeprefix("unix:"))
                sock.settimeout(TIMEOUT)
                return sock.dup()
        except OSError as error:
            absent = isinstance(error, (ConnectionRefusedError, FileNotFoundError))
            if not absent or time.monotonic() >= deadline:
                status = os.EX_NOPERM if isinstance(error, PermissionError) else os.EX_TEMPFAIL
                what = f"cannot reach the mail server at {where} ({VARIABLE})"
                raise Failure(status, f"{what}: {error.strerror or error}") from None
            time.sleep(0.1)


def _connect(where: str, *, can_wait: bool) -> smtplib.SMTP:
    client = smtplib.SMTP(local_hostname="localhost")  # Its own default would ask DNS.
    sock = client.sock = _dial(where, 0 if can_wait else RESTART)
    try:
        sock.settimeout(GREETING if can_wait else TIMEOUT)
        code, reply = client.getreply()
        sock.settimeout(TIMEOUT)
        if code != 220:
            raise _refused(code, reply, os.EX_UNAVAILABLE)
        client.ehlo_or_helo_if_needed()
    except BaseException:
        client.close()
        raise
    return client


def _list_queue() -> None:
    try:
        client = _connect(_receiver(), can_wait=False)
    except (Failure, OSError):
        # The spool is out of sight, but this is just when mail gathers in the pickup directory.
        if is_prepared(_pickup()) and (
            (left := pickup_listing(_pickup())).waiting or left.given_up
        ):
            print("\n".join(overview(left)))
        raise
    with closing(client):
        _ask_about_queue(client, "LIST")


def _ask_about_queue(client: smtplib.SMTP, what: str) -> None:
    code, reply = client.docmd("XQUEUE", what)
    if code != 250:
        raise _refused(code, reply, os.EX_UNAVAILABLE)
    if what == "LIST":
        # smtplib strips the blanks with which a line begins, so the receiver sends a bar first.
        print("\n".join(line[1:] for line in reply.decode(errors="replace").split("\n")))


def _pass_through() -> None:
    import threading

    def forward() -> None:
        counted = False  # After BDAT, bytes are counted, and must not be changed.
        with suppress(OSError), open(0, "rb", closefd=False) as commands:
            for line in iter(lambda: commands.readline(1 << 20), b""):
                counted = counted or line[:5].upper() == b"BDAT "
                sock.sendall(line if counted else _LINE_END.sub(b"\r\n", line))
            sock.shutdown(socket.SHUT_WR)

    try:
        sock = _dial(_receiver(), RESTART)
    except Failure:
        os.write(1, b"421 4.3.2 The mail server cannot be reached\r\n")
        raise
    with sock:
        sock.settimeout(None)
        threading.Thread(target=forward, daemon=True).start()
        while replies := sock.recv(1 << 16):
            sys.stdout.buffer.write(replies)
            sys.stdout.buffer.flush()
