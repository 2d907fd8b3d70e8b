"""The exceptions of the engine."""

import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

# A URL, or what was meant for one: the scheme may have been forgotten or mistyped.
_MAY_BE_SECRET = re.compile(
    r"(?<=://)\S+|(?<!\S)(?!\S*://)(?=[^\s:]*:[^\s<]\S*@|\S*password=)\S+",
    re.IGNORECASE,
)
_OPERAND_WITH_LOGIN = re.compile(r"(?<![^\s|:])([A-Za-z]\w*)(\s+)([^\s:@]+)(?=@)")


def without_passwords(text: str, is_secret: Callable[[str], bool] | None = None) -> str:
    """`text` with stars for the passwords in its URLs. Every other character keeps its place.

    After a stage whose name `is_secret`, even what looks like a mail address is taken for a login.
    """
    if is_secret is not None and "@" in text:
        text = _OPERAND_WITH_LOGIN.sub(
            lambda m: m[1] + m[2] + "*" * len(m[3]) if is_secret(m[1]) else m[0], text
        )

    def masked(word: re.Match[str]) -> str:
        login, at, place = word[0].rpartition("@")
        user, colon, password = login.partition(":") if ":" in login else ("", "", login)
        place, option, value = place.partition("password=")
        return f"{user}{colon}{'*' * len(password)}{at}{place}{option}{'*' * len(value)}"

    return _MAY_BE_SECRET.sub(masked, text) if "@" in text or "password=" in text else text


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def brief(record: object) -> str:
    """A record, for a message: on one line, and cut short."""
    try:
        text = _brief.repr(record)
    except Exception:
        text = f"<{type(record).__name__}>"
    text = without_passwords(" ".join(text.splitlines()))
    return text if len(text) <= 200 else f"{text[:197]}..."


class Error(Exception):
    """The base of all of pipeflow's own exceptions."""


class EndOfFile(Error):
    """No record will come from this input, or none will be taken from this output.

    If it escapes from the stage whose `io` raised it, that stage ends normally. Anywhere else it is
    an error like any other.
    """

    owner: object = None  # the stage whose `io` raised it


class SpecError(Error, ValueError):
    """The pipeline cannot run as described. Raised before any of it has run."""

    def __init__(self, reason: str, text: str | None = None, offset: int = 0) -> None:
        self.reason = without_passwords(reason)
        super().__init__(self.reason)
        self.text = text and without_passwords(text)
        self.offset = offset

    @property
    def column(self) -> int:
        """Where the fault is on its line of `text`, counted from 1."""
        return self.offset - (self.text or "").rfind("\n", 0, self.offset)

    def __str__(self) -> str:
        if self.text is None:
            return self.reason
        lines = self.text.split("\n")
        row = self.text.count("\n", 0, self.offset)
        place = (f"line {row + 1}, " if len(lines) > 1 else "") + f"column {self.column}"
        start = max(0, self.column - 61)
        shown = "".join(c if c.isprintable() else " " for c in lines[row][start : start + 100])
        return f"{self.reason} ({place})\n  {shown}\n  {'^':>{self.column - start}}"


class StageError(Error):
    """A stage raised an exception, which is the `__cause__` of this one.

    `record` shows briefly what the stage was working on. It is None if that is not known, if the
    stage is `secret`, or if the record is a client's or a caller's.
    """

    record: str | None = None
    has_receipts = False  # the stage had records whose source hears, or has heard, of a failure
    culprits: frozenset[int] = frozenset()  # the `id`s of their receipts

    def __init__(self, stage: str, cause: BaseException) -> None:
        super().__init__(stage, cause)
        self.stage = stage
        self.__cause__ = cause

    def __str__(self) -> str:
        cause = self.args[1]
        detail = f": {cause}" if str(cause) else ""
        record = "" if self.record is None else f" (record: {self.record})"
        return f'stage "{self.stage}" failed: {type(cause).__name__}{detail}{record}'


class Flush(Error, TimeoutError):
    """Ends the wait for input of a stage that declares `flushes`: it is to write what it keeps."""


class Stalled(Error):
    """Stages wait for one another, and none of them can ever go on."""

    def __init__(self, stages: Sequence[Any], advice: str = "") -> None:
        super().__init__(stages)
        self.stages = stages
        self.advice = advice

    def __str__(self) -> str:
        lines = [f"  {stage}" for stage in self.stages[:50]]
        if len(self.stages) > len(lines):
            lines.append(f"  and {len(self.stages) - len(lines)} more stages")
        return "\n".join(["the pipeline stalled", *lines, self.advice]).rstrip()


class Unfinished(Error):
    """Work was cut short although no stage failed: it was cancelled, or nothing took it."""


class Dropped(Error):
    """A record was filtered out before it reached the end of the flow."""
