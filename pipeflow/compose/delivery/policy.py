"""The options that the stages of all brokers share, and what it means when a broker fails."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from math import inf
from time import monotonic
from typing import Any, Final

import anyio

from ...errors import Error
from ...log import Logger
from ..calls.failures import Retry

MAX_BATCH: Final = 10_000
MAX_BACKOFF: Final = 3600.0
_RECONNECTING: Final = Retry(delay=0.05, max_delay=2.0)


class BrokerError(Error):
    """A broker refused a request or a connection. `code` is its own word for why."""

    blameless = True  # no record is at fault

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class BrokerUnavailable(BrokerError):
    """A broker cannot be reached, or cannot take the request just now."""


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """How a broker's messages are read and retried. See docs/queue-workers.md for each option."""

    decode: Callable[[bytes], Any]
    once: bool
    attempts: int
    backoff: float
    batch: int
    window: int
    timeout: float

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) for n in (self.attempts, self.window, self.batch)):
            raise TypeError("attempts, window and batch are whole numbers")
        if not (self.attempts >= 1 and self.window >= 1 and 1 <= self.batch <= MAX_BATCH):
            raise ValueError(
                f"attempts, window and batch start at 1; batch goes up to {MAX_BATCH:,}"
            )
        if not 0 <= self.backoff <= MAX_BACKOFF:
            raise ValueError("backoff is from 0 to 3,600 seconds")

    @cached_property
    def retry(self) -> Retry:
        return Retry(self.attempts, delay=self.backoff, max_delay=MAX_BACKOFF)


def check_broker_stage(module: str, extra: str, timeout: float, **names: str | None) -> None:
    """Check a stage's timeout and names, and that its client `module` is installed."""
    for what, name in names.items():
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"the {what} must be a printable name")
    if not 0 < timeout < inf:
        raise ValueError("the timeout must be above 0")
    if find_spec(module) is None:
        package = module.replace("_", "-")
        raise ModuleNotFoundError(
            f"the {extra} stages need {package}: pip install '.[{extra}]'", name=module
        )


class Reconnection:
    """Pauses between attempts to reach a broker, and logs once that it has gone and come back."""

    def __init__(self, broker: str, log: Logger, timeout: float) -> None:
        self._broker = broker
        self._log = log
        self._timeout = timeout
        self._failures = 0
        self._failing_since = 0.0

    async def back_off(self, error: BrokerError, began: float, *, patient: bool) -> None:
        """Pause after a request has failed. `began` is when it was made, by `time.monotonic`.

        Unless `patient`, raise `error` once the failures have lasted the timeout.
        """
        if not self._failures:
            self._failing_since = began
            event = f"{self._broker} is unavailable, and will be tried again"
            self._log.warning(event, reason=str(error))
        self._failures += 1
        left = inf if patient else self._failing_since + self._timeout - monotonic()
        if left <= 0:
            self._failures = 0
            raise error
        await anyio.sleep(min(_RECONNECTING.pause(self._failures), left))

    def all_is_well(self) -> None:
        """End a run of `back_off`s."""
        if self._failures:
            self._failures = 0
            self._log.info(f"{self._broker} is back")
