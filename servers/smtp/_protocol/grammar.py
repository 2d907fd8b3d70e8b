"""The arguments of SMTP commands (RFC 5321 §4.1.2, RFC 6531 §3.3). Bad ones raise `Reject`."""

import base64
import re

from .._errors import Reject

MAX_ADDRESS = 320

# Dots may fall anywhere in a local part: such addresses exist, and only their owner can judge.
_LOCAL = rb"""[\w!#$%&'*+/=?^`{|}~.\x80-\xff-]++|"(?>[ !#-\[\]-~\x80-\xff]|\\[ -~])*+\""""
_LABEL = rb"[A-Za-z0-9\x80-\xff-]++"
_DOMAIN = rb"%b(?>\.%b)*+|\[[A-Za-z0-9.:-]++\]" % (_LABEL, _LABEL)
_ROUTE = rb"@(?:%b)(?>,@(?:%b))*+:" % (_DOMAIN, _DOMAIN)  # Accepted and ignored (§4.1.1.3).
_MAILBOX = rb"(?:%b)(?:@(?:%b))?" % (_LOCAL, _DOMAIN)
_PATH = rb" *(?:<(?:(?:%b)?(%b))?>|(%b))(?: +([ -~]*))?" % (_ROUTE, _MAILBOX, _MAILBOX)
_FROM = re.compile(rb"(?i:FROM:)" + _PATH)
_TO = re.compile(rb"(?i:TO:)" + _PATH)
_PARAMETER = re.compile(r"([A-Za-z0-9][A-Za-z0-9-]*)(?:=([!-~]+))?")
_BDAT = re.compile(rb"([0-9]{1,18})( +(?i:LAST))?")
_NOT_IN_A_NAME = re.compile(rb"[^A-Za-z0-9.:\[\]-]")


def parse_mail(argument: bytes) -> tuple[str, dict[str, str]]:
    """The sender, which is "" for a bounce, and the parameters by upper-case name."""
    return _path(_FROM.fullmatch(argument), "5.1.7", "MAIL FROM:<address>")


def parse_rcpt(argument: bytes) -> tuple[str, dict[str, str]]:
    address, parameters = _path(_TO.fullmatch(argument), "5.1.3", "RCPT TO:<address>")
    if not address:
        raise Reject(501, "5.1.3 A recipient cannot be empty")
    return address, parameters


def parse_bdat(argument: bytes) -> tuple[int, bool] | None:
    """The chunk's size, and whether it is the last."""
    found = _BDAT.fullmatch(argument)
    return None if found is None else (int(found[1]), found[2] is not None)


def parse_helo(argument: bytes) -> str:
    """The client's name for itself, made safe for a header. Mail is never refused over it."""
    if not argument:
        raise Reject(501, "5.5.4 Say who you are: EHLO domain")
    return _NOT_IN_A_NAME.sub(b"-", argument.split(b" ")[0][:255]).decode()


def parse_sasl(response: bytes) -> str:
    if response == b"*":
        raise Reject(501, "5.7.0 Authentication cancelled")
    try:
        return "" if response == b"=" else base64.b64decode(response, validate=True).decode()
    except ValueError:
        raise Reject(501, "5.5.2 The response is not UTF-8 in base64") from None


def _path(found: re.Match[bytes] | None, status: str, usage: str) -> tuple[str, dict[str, str]]:
    if found is None:
        raise Reject(501, f"{status} Syntax: {usage}")
    bracketed, bare, rest = found.groups()
    mailbox = bracketed or bare or b""
    if len(mailbox) > MAX_ADDRESS:
        raise Reject(501, f"{status} An address is at most {MAX_ADDRESS} bytes")
    try:
        address = mailbox.decode()
    except UnicodeDecodeError:
        raise Reject(501, f"{status} The address is not UTF-8") from None
    parameters: dict[str, str] = {}
    for word in rest.decode().split() if rest else ():
        parameter = _PARAMETER.fullmatch(word)
        if parameter is None or parameter[1].upper() in parameters:
            raise Reject(501, "5.5.4 A parameter is malformed or repeated")
        parameters[parameter[1].upper()] = parameter[2] or ""
    return address, parameters
