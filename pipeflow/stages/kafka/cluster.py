"""Where a Kafka cluster is, its clients' settings, and what it means when they fail."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Final, TypeVar

from ...extend import BrokerError, BrokerUnavailable

T = TypeVar("T")

_SERVER = re.compile(r"(?:[A-Za-z_]+://)?(?:[\w.-]+|\[[\w:.%]+\])(?::[0-9]{1,5})?")
_SECRET = re.compile(r"password|secret|key\.pem|passphrase|jaas")
# The stages' promises rest on these.
_OURS: Final = (
    *("bootstrap.servers", "group.id", "enable.auto.commit", "enable.partition.eof"),
    *("error_cb", "on_commit", "on_delivery", "transactional.id", "delivery.report.only.error"),
)
_PASSING: Final = frozenset(
    [
        *("_TRANSPORT", "_RESOLVE", "_ALL_BROKERS_DOWN", "_TIMED_OUT", "_MSG_TIMED_OUT"),
        *("_TIMED_OUT_QUEUE", "_WAIT_COORD", "_MAX_POLL_EXCEEDED", "_ASSIGNMENT_LOST"),
        *("REQUEST_TIMED_OUT", "NETWORK_EXCEPTION", "NOT_COORDINATOR", "REBALANCE_IN_PROGRESS"),
        *("COORDINATOR_NOT_AVAILABLE", "COORDINATOR_LOAD_IN_PROGRESS", "LEADER_NOT_AVAILABLE"),
        *("NOT_LEADER_FOR_PARTITION", "NOT_ENOUGH_REPLICAS", "NOT_ENOUGH_REPLICAS_AFTER_APPEND"),
        *("UNKNOWN_MEMBER_ID", "ILLEGAL_GENERATION", "STALE_MEMBER_EPOCH", "KAFKA_STORAGE_ERROR"),
    ]
)
_OF_THE_RECORD: Final = frozenset(["MSG_SIZE_TOO_LARGE", "INVALID_RECORD", "INVALID_TIMESTAMP"])


class KafkaError(BrokerError):
    """Kafka refused a request or a login. `code` is librdkafka's name for why."""


class KafkaUnavailable(KafkaError, BrokerUnavailable):
    """Kafka cannot be reached, or cannot take the request just now."""


@dataclass(frozen=True, repr=False)
class Cluster:
    """It shows as its addresses alone, so that no log or traceback can hold a password."""

    servers: str
    config: Mapping[str, Any]
    timeout: float

    @classmethod
    def at(cls, servers: str, config: Mapping[str, Any] | str | None, timeout: float) -> "Cluster":
        if not isinstance(servers, str):
            raise TypeError("the servers are one string: HOST:PORT, with commas between several")
        if not all(_SERVER.fullmatch(server.strip()) for server in servers.split(",")):
            raise ValueError("the servers are HOST:PORT, with commas between; a login is in config")
        settings = _read(config) if isinstance(config, str | PathLike) else dict(config or {})
        if ours := next((name for name in _OURS if name in settings), None):
            raise ValueError(f"the stage sets {ours} itself: leave it out of config")
        guarded = next((name for name in settings if name.startswith(("ssl.", "sasl."))), None)
        if guarded and "security.protocol" not in settings and "://" not in servers:
            raise ValueError(f"{guarded} would be ignored: config also needs security.protocol")
        return cls(servers, settings, timeout)

    def __repr__(self) -> str:
        return self.servers

    def client(self, kind: Callable[..., T], defaults: dict[str, Any], ours: dict[str, Any]) -> T:
        """A consumer or a producer. The user's settings come between `defaults` and `ours`."""
        from confluent_kafka import KafkaException

        # Its errors come to us, so its own log would only repeat them on standard error.
        quiet = {} if "debug" in self.config else {"log_level": 0}
        try:
            return kind(
                quiet | defaults | {**self.config, "bootstrap.servers": self.servers} | ours
            )
        except KafkaException as error:
            reason = self._masked(error.args[0].str())
        raise KafkaError(f"the Kafka client refuses its config: {reason}", "_INVALID_ARG")

    def explain(self, error: Any, about: str = "") -> KafkaError:
        """One of our errors for one of librdkafka's."""
        code, text = error.name(), self._masked(error.str())
        is_passing = not error.fatal() and (code in _PASSING or error.retriable())
        if code == "_SSL":
            is_passing = "certificate" not in text
        message = f"Kafka at {self}{about and ', ' + about}: {text} ({code})"
        explained = (KafkaUnavailable if is_passing else KafkaError)(message, code)
        explained.blameless = code not in _OF_THE_RECORD
        return explained

    def _masked(self, text: str) -> str:
        for name, value in self.config.items():
            if _SECRET.search(name) and value and isinstance(value, str):
                text = text.replace(value, "***")
        return text


def _read(file: str | PathLike[str]) -> dict[str, Any]:
    """Lines of `name=value`, as Kafka's own tools take them."""
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise ValueError(f"cannot read the config file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("the config file is not in UTF-8") from None
    settings = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "!")):
            name, equals, value = line.partition("=")
            if not equals:
                raise ValueError(f"line {number} of the config file is not name=value")
            settings[name.strip()] = value.strip()
    return settings
