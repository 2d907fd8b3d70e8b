"""What the delivery policy asks of a broker. A broker's folder in `stages` is one of these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol

from ...errors import Error
from ...log import Logger

Id = Any  # whatever the broker's adapter knows a message by; it is hashable
Values = dict[Id, bytes | None]


class Unreadable(Error):
    """A message cannot be made into a record."""

    permanent = True


class DeadLetter(NamedTuple):
    """A message to be given up, how often it was tried, and its last error."""

    id: Id
    attempts: int
    reason: str


class Words(NamedTuple):
    """What a broker calls things, for the log."""

    broker: str
    source: str
    one: str = "a message"
    many: str = "messages"


class Consumer(Protocol):
    """What a `Subscription` may tell the stage that reads it, in the event loop's thread."""

    def adopt(self, id: Id, attempts: int, *, failed: bool = False) -> None:
        """Here is a message that has been tried before. It will be asked for by `retake`.

        `failed`: the attempts are those that `release` was given, so no crash is in them.
        """

    def adopt_suspect(self, id: Id, *, is_fatal: bool) -> None:
        """Here is one that may kill its workers, from a broker that counts no attempts.

        It makes its last attempt, alone. `is_fatal`: it has died of that, and is a dead letter.
        """

    def give_up(self, ids: Iterable[Id]) -> None:
        """These are passing to another consumer. Those that are not under way will be released."""


class Subscription(ABC):
    """One consumer's dealings with a broker. `consume` adds the retries, pacing and dead letters.

    One task calls `join`, `fetch`, `is_exhausted` and `retake`, and another the rest. Any may raise
    `BrokerUnavailable`, and is then called again later; any other error ends the run.
    """

    words: ClassVar[Words]
    log: ClassVar[Logger]
    hands_back: ClassVar[bool] = False  # another consumer can have a message that this one releases
    leaving_seconds: ClassVar[float] = 5.0
    source: str  # the stream, topic or queue
    group = ""
    fetch_seconds = 1.0  # the longest that `fetch` is asked to wait
    renew_seconds = 2.0
    envelope: Callable[[Id, Any], Any] | None = None  # makes the record from the decoded value
    # With this, a message waits until the earlier ones with its key are settled. None is no key.
    key_of: Callable[[Id], Hashable | None] | None = None
    consumer: Consumer

    def running(self) -> AbstractAsyncContextManager[object]:
        """Encloses all the calls but those within `leaving`."""
        return nullcontext()

    @abstractmethod
    def leaving(self) -> AbstractAsyncContextManager[object]:
        """Encloses the last calls, for at most `leaving_seconds`, however the run has ended."""

    @abstractmethod
    async def join(self) -> None:
        """Begin to consume, at the start and after each `BrokerUnavailable`."""

    @abstractmethod
    async def fetch(self, count: int, wait: float) -> Values:
        """At most `count` new messages, in order. Wait for the first for up to `wait` seconds."""

    @abstractmethod
    async def is_exhausted(self) -> bool:
        """Whether the last fetch gave nothing because there is nothing."""

    @abstractmethod
    async def retake(self, attempts: dict[Id, int]) -> Values:
        """These messages again, for these attempts. Leave out any that is no longer ours."""

    @abstractmethod
    async def acknowledge(self, ids: list[Id]) -> None:
        """These are finished."""

    @abstractmethod
    async def release(self, attempts: dict[Id, int]) -> None:
        """These are left for a later consumer, with the attempts that count against each."""

    @abstractmethod
    async def bury(self, letters: list[DeadLetter]) -> None:
        """Store a copy of each among the dead letters, and only then acknowledge it."""

    @abstractmethod
    async def lag(self) -> dict[str, int]:
        """How many messages await the group, by partition; or under "" if there are none."""

    async def renew(self, held: Callable[[], list[Id]]) -> None:  # noqa: B027
        """Show that the messages which `held` gives are still being worked on."""

    async def flush(self) -> None:  # noqa: B027
        """Wait until the broker has all the acknowledgements."""

    def unconfirmed(self) -> int:
        """How many of those that `acknowledge` has taken may not have reached the broker."""
        return 0

    def no_value(self) -> Any:
        """The record for a message whose value is None. It may raise `Unreadable`."""
        return None

    def warn(self, event: str, **facts: object) -> None:
        """Log a warning that names the source."""
        self.log.warning(event, **{self.words.source: self.source}, **facts)

    def describe(self, id: Id) -> str:
        """How the log is to name a message."""
        return str(id)
