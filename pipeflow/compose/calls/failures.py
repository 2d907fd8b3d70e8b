"""What to do about a function that fails, and the record of its having failed."""

import json
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from inspect import iscoroutine
from math import inf
from random import Random
from typing import Any, Generic

from typing_extensions import TypeVar

from ...core.receipts import Receipt
from ...graph.steps import require_plain

T = TypeVar("T", covariant=True, default=Any)

_random = Random()  # our own, so that a program's seeded sequence is not disturbed


@dataclass(frozen=True)
class Retry:
    """Call a function up to `attempts` times in all, while it raises an error that `on` accepts.

    The first pause is `delay` seconds, and each is `backoff` times the last, up to `max_delay`.
    `jitter` shortens each at random by up to a half, so that failures do not return together.
    `on` is an exception class, a tuple of them, or a test of the exception.
    """

    attempts: int = 3
    _: KW_ONLY
    delay: float = 0.1
    backoff: float = 2.0
    max_delay: float = 30.0
    jitter: bool = True
    on: type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], object] = Exception

    def __post_init__(self) -> None:
        if not self.attempts >= 1:
            raise ValueError("attempts counts the first call too, so it must be at least 1")
        if not (self.delay >= 0 and 0 <= self.max_delay < inf and self.backoff >= 1):
            raise ValueError("delay and max_delay must be at least 0, and backoff at least 1")
        if not (callable(self.on) or isinstance(self.on, tuple)):
            raise TypeError("on is an exception class, a tuple of them, or a function")
        require_plain(self.on, "on")

    def allows(self, error: Exception, attempts: int) -> bool:
        """Whether to try again when `attempts` calls have failed, the last with `error`."""
        if attempts >= self.attempts:
            return False
        on = self.on
        verdict = isinstance(error, on) if isinstance(on, type | tuple) else on(error)
        if iscoroutine(verdict):
            verdict.close()
            raise TypeError("on must be a plain function, not async")
        return bool(verdict)

    def pause(self, attempts: int) -> float:
        """The seconds to wait when `attempts` calls have failed."""
        try:
            longest = min(self.delay * self.backoff ** (attempts - 1), self.max_delay)
        except OverflowError:
            longest = self.max_delay if self.delay else 0
        return longest * _random.uniform(0.5, 1) if self.jitter else longest


@dataclass(frozen=True)
class Failed(Generic[T]):
    """What an `errors` flow receives: the record, its last error, and how often it was tried."""

    record: T
    error: Exception
    attempts: int = 1
    stage: str = ""

    def as_json(self, default: Callable[[Any], Any] | None = None) -> dict[str, Any]:
        """What `tojson` writes. Whatever in the record JSON has no form for becomes text."""
        try:
            text = json.dumps(self.record, default=default or _as_text)
            record = json.loads(text, parse_constant=str)
        except (TypeError, ValueError, RecursionError):
            record = repr(self.record)
        error = f"{type(self.error).__name__}: {self.error}".removesuffix(": ")
        return {"record": record, "error": error, "attempts": self.attempts, "stage": self.stage}


def _as_text(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


class CallReceipt(Receipt):
    """The receipt of a caller that is told of its record's failure, so no stage need end for it.

    Its `tag` is the record. `diverted` is the failure of one that went on to an `errors` flow.
    """

    __slots__ = ("diverted", "results")
    results: list[Any]
    diverted: Exception | None
