"""What can go wrong with a message, and what became of it for each recipient."""

import errno
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from pipeflow import Error, Receipt
from pipeflow.extend import Logger

log = Logger("pipeflow.smtp")

_STATUS = re.compile(r"([245]\.[0-9]{1,3}\.[0-9]{1,3})(?: +|\Z)")
_UNPRINTABLE = re.compile(r"[^ -~]+")
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

State = Literal["queued", "delivered", "deferred", "uncertain", "failed"]


class Outcome(NamedTuple):
    """Where a message stands for one recipient."""

    state: State
    status: str = ""  # RFC 3463, as in "5.1.1"
    reason: str = ""
    remote: bool = False  # Whether `reason` is the next hop's own reply.


DELIVERED = Outcome("delivered", "2.0.0")


class Reject(Error):
    """Raise this in a stage or a hook to refuse mail: 4xx for now, 5xx for good.

    The client sees `text`, as one line of ASCII. It may begin with a status such as "5.7.1".
    """

    deliberate = True  # So a pool does not log it as a fault.

    def __init__(self, code: int = 550, text: str = "Message refused") -> None:
        if not 400 <= code <= 599:
            raise ValueError(f"a refusal has a code from 400 to 599, not {code}")
        super().__init__(code, text)
        self.code = code
        self.permanent = code >= 500  # For a source that retries, such as a Redis reader.
        self.status, self.text = split_status(code, text)

    def __str__(self) -> str:
        return f"{self.code} {self.status} {self.text}"

    def reply(self) -> bytes:
        # RFC 5321 §4.5.3.1.5: a reply line is at most 512 octets.
        return printable(str(self))[:510].encode() + b"\r\n"


class Undelivered(Reject):
    """The next hop did not take a message for every recipient. `outcomes` has each one's fate."""

    def __init__(self, outcomes: Mapping[str, Outcome]) -> None:
        refused = {to: fate for to, fate in outcomes.items() if fate.state != "delivered"}
        # Permanent only if trying again could help nobody.
        to, fate = min(refused.items(), key=lambda item: item[1].state == "failed")
        super().__init__(
            554 if fate.state == "failed" else 451, f"{fate.status} <{to}>: {fate.reason}"
        )
        self.outcomes = outcomes


class Unreachable(Reject):
    """The next hop cannot take any mail now. It is no fault of the message."""

    blameless = True  # So a source that counts attempts does not count this one.

    def __init__(self, reason: str) -> None:
        super().__init__(451, f"4.4.1 {reason}")


class LoginDemanded(Unreachable):
    """The next hop answered 530, and has taken no mail from us: our settings may be at fault."""

    def __init__(self, outcomes: Mapping[str, Outcome]) -> None:
        super().__init__(f"the next hop refused mail: {next(iter(outcomes.values())).reason}")
        self.outcomes = outcomes


class TooManyConnections(Unreachable):
    """The next hop refused one more connection, while it goes on serving our others."""


class Withdrawn(Error):
    """A spooled message was not tried after all."""


class FailureHandler:
    """The tag of a receipt whose source acts on a failure, so that a stage need not raise it.

    Having a receipt is no proof of that: tcplisten's, say, only closes a connection.
    """

    __slots__ = ()


def source_handles_failure(receipts: Iterable[Receipt]) -> bool:
    return any(isinstance(receipt.tag, FailureHandler) for receipt in receipts)


def log_in_context(receipt: Receipt, event: str, **fields: object) -> None:
    """Log what became of a message, with whatever its flow has bound in its context variables."""
    assert receipt.context is not None
    receipt.context.copy().run(log.info, event, **fields)  # The original may be in use just now.


class SpoolError(Error, OSError):
    """The spool cannot be opened, read or written. `errno` is ENOSPC if the disk is full."""

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class DamagedSpool(SpoolError):
    """The database is damaged or gone. Only opening it afresh can help."""


class DamagedMessage(SpoolError):
    """A spooled message is not as it was written."""


def printable(text: str) -> str:
    if text.isascii() and text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda run: " " if run[0].isspace() else "?", text)


def split_status(code: int, text: str) -> tuple[str, str]:
    """The enhanced status that `text` begins with, or a general one, and the rest of it."""
    found = _STATUS.match(text)
    if found is None:
        return f"{code // 100}.0.0", text
    return f"{code // 100}{found[1][1:]}", text[found.end() :]


def causes(error: BaseException) -> Iterator[BaseException]:
    """`error` and what lies under it: the engine and task groups both wrap what a stage raises."""
    found = [error]
    for each in found:
        yield each
        under = each.exceptions if isinstance(each, BaseExceptionGroup) else [each.__cause__]
        found += [cause for cause in under if cause is not None and cause not in found]


def refusal_for(error: BaseException) -> Reject:
    """The reply that `error` earns. Only a deliberate refusal is permanent, or shows its text."""
    for cause in causes(error):
        if isinstance(cause, Reject):
            return cause
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return Reject(452, "4.3.1 Insufficient storage, try again later")
    return Reject(451, "4.3.0 Local error in processing, try again later")
