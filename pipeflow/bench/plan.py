"""What to measure."""

import json
from dataclasses import asdict, dataclass
from typing import Final, Literal, Self

from ..errors import Error

SERVERS: Final = ("tcp", "http", "smtp", "relay")
AUTO: Final = "auto"
MAX_PROCESSES: Final = 4096
MAX_CLIENTS: Final = 10_000
SECONDARY, ROUND_ROBIN = "secondary", "round-robin"
DEALS: Final = {SECONDARY: "deal secondary", ROUND_ROBIN: "round robin"}


def children_of(count: int) -> str:
    return "1 child" if count == 1 else f"{count} children"


class BenchError(Error):
    """A trial could not be made, or its figures would have meant nothing."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One measurement. `target` is one of `SERVERS`, or else a flow that reads `input`.

    A server runs the user's `app` or `pipeline`, or else the simulated service.
    """

    target: str
    processes: int | Literal["auto"]
    deal: str = SECONDARY
    workers: int = 1
    children: int | None = None  # of each stage that has executor="process"
    delay: float = 0.0
    uneven: bool = False
    duration: float = 1.0
    clients: int | None = None
    size: int = 1000
    backend: str = "asyncio"
    input: str | None = None
    imports: tuple[str, ...] = ()
    app: str | None = None
    pipeline: str | None = None
    method: str = "GET"
    path: str = "/"
    headers: tuple[str, ...] = ()
    body: str | None = None
    lines: int = 1
    # For `AUTO`: the seconds that it has to settle, and about how many processes it may come to.
    settling: float = 0.0
    expected: int = 1

    @property
    def is_simulated(self) -> bool:
        return self.target in SERVERS and self.app is None and self.pipeline is None

    @property
    def at_once(self) -> int:
        return (self.expected if self.processes == AUTO else self.processes) * self.workers

    @property
    def patience(self) -> float:
        """How long to wait for anything at all to finish."""
        return 30 + 10 * self.delay

    def __str__(self) -> str:
        processes = "1 process" if self.processes == 1 else f"{self.processes} processes"
        workers = f", {self.workers} workers" if self.workers > 1 else ""
        children = "" if self.children is None else f", {children_of(self.children)}"
        return f"{processes}, {DEALS[self.deal]}{workers}{children}"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
