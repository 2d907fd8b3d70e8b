"""What is known about a kind of stage before it runs, and one use of it with operands."""

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from ..errors import SpecError
from .steps import Map, Place, Sink, Work, inline
from .traffic import Traffic

INPUT, OUTPUT = "input", "output"


class Delay(enum.Enum):
    """Whether a stage consumes a record before its output for that record has been consumed."""

    NONE = "does not delay the record"
    MAYBE_ONE = "may delay one record"
    ONE = "delays one record"
    SOME = "delays as many records as it needs"
    MAYBE_ANY = "may delay any number of records"
    ALL = "delays all records until end of file"
    UNKNOWN = "does not say whether it delays the record"


@dataclass(frozen=True, eq=False)
class Declaration:
    """A kind of stage. `function` gives its signature and docstring."""

    function: Callable[..., Any]
    names: tuple[str, ...]  # the first is its own; capitals show the shortest abbreviation
    _: KW_ONLY
    is_factory: bool = True  # `function` returns the `Work`; otherwise it takes `io` and is it
    delay: Delay | Callable[..., Delay] = Delay.NONE  # a function gets the stage's arguments
    delay_at: Callable[[Place], Delay | None] | None = None  # if its streams change its delay
    inputs: int | None = 1  # how many may be connected; None for any number
    outputs: int | None = 1
    traffic: Traffic | Callable[..., Traffic] | None = None  # a function gets the arguments
    stepped: bool = True  # its coroutine awaits only `io`, so it needs no task
    effects: bool = False  # it reads on although nothing takes its output
    ends_with_output: bool = False  # it ends as soon as nothing takes output 0
    discards_output: bool = False  # an output that leads nowhere takes every record
    keeps_receipts: bool | None = None  # until end of file; by default, if it delays everything
    acknowledges: bool = False  # it gives receipts without end, and watches `io.stopping` itself
    retries: bool = False  # it writes a refused record elsewhere, so a refusal fails no receipt
    merges: bool = False  # it passes on each record from any input, unchanged and undelayed
    selects: bool = False  # it writes only records that it has read, unchanged
    takes: tuple[type, ...] = ()  # special kinds of record that its neighbour may send it
    gives: tuple[type, ...] = ()  # the kinds of record that it writes, if they are known
    in_specs: bool = True  # a specification can name it
    secret: bool = False  # its operands are left out of errors and dumps
    operands: Callable[[Any], Mapping[str, Any]] | None = None  # from text to arguments
    inner: Callable[..., Any] | None = None  # from its arguments to the flow that it runs within
    # From its arguments to what a run awaits before any stage starts: async functions of the run
    # and its graph; and flows, other than `inner`, whose stages may have needs too.
    needs: Callable[..., Iterable[Any]] | None = None
    stateless: bool = False  # a function of each record: it keeps nothing, and never ends itself
    reusable: bool = False  # its work keeps nothing and calls no user, so all runs share one
    # What it does with a record depends on those before, so a run cannot resume in the middle.
    positional: bool | Callable[..., bool] = False
    # It passes on, unchanged, what no earlier run has finished. From its arguments: what the stages
    # that read and parse files are to tell of their place, if anything.
    resumes: Callable[..., Any] | None = None
    length: Callable[..., int | None] | None = None  # from its arguments: a source's, if known
    pooled: Callable[["Call"], "Call"] | None = None  # the stage as a pool's process runs it
    collects: bool = False  # what it takes is lost unless the run succeeds
    batches: bool = False  # what it writes belongs to no one caller, and has no caller's context
    flushes: bool = False  # it writes what it keeps when its wait for input raises `Flush`
    only_waits: bool = False  # while it waits for receipts, only they can let it go on
    endless: bool = False  # a source with no end of its own, so a stop does not cut it short
    ends: Callable[..., bool] | None = None  # from its arguments: whether it has an end this time
    # A stage that is always joined on behind it, so that each half can fuse with its neighbours.
    second_half: "Call | None" = None
    hidden: bool = False  # the engine's own: `counts` leaves it out
    # The stage as a service runs it: from its call, a function that guards a flow, and `on_error`.
    guarded: Callable[..., "Call"] | None = None

    @cached_property
    def name(self) -> str:
        return self.names[0].lower()

    @cached_property
    def is_prompt(self) -> bool:
        """Whether it never delays the record, wherever it stands and whatever its operands."""
        return self.delay is Delay.NONE and self.delay_at is None

    @cached_property
    def traits(self) -> str:
        """Those that a plan depends on, in a form that is quick to compare."""
        traits = self.stepped, self.merges, self.stateless, self.effects, self.outputs == 0
        return repr(traits)


@dataclass(frozen=True, eq=False)
class Call:
    """A stage with its operands."""

    declaration: Declaration
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    text: str | None = None  # as it was written, or else what to call it

    @cached_property
    def name(self) -> str:
        """For errors and dumps. Arguments given from Python may be secrets, and are left out."""
        return self.text or self.declaration.name

    @property
    def delay(self) -> Delay:
        delay = self.declaration.delay
        return delay if isinstance(delay, Delay) else delay(*self.args, **self.kwargs)

    @property
    def is_positional(self) -> bool:
        positional = self.declaration.positional
        return positional(*self.args, **self.kwargs) if callable(positional) else positional

    @property
    def is_endless(self) -> bool:
        """Whether it is a source that only a stop will end."""
        kind = self.declaration
        if kind.ends is not None:
            return not kind.ends(*self.args, **self.kwargs)
        return kind.endless or kind.acknowledges

    @property
    def length(self) -> int | None:
        length = self.declaration.length
        return length(*self.args, **self.kwargs) if length else None

    @property
    def traffic(self) -> Traffic | None:
        traffic = self.declaration.traffic
        return traffic(*self.args, **self.kwargs) if callable(traffic) else traffic

    @property
    def inner(self) -> Any:
        """The flow that it runs within itself, if any."""
        inner = self.declaration.inner
        return inner(*self.args, **self.kwargs) if inner else None

    def work(self) -> Work[Any, Any]:
        """Work for one run. Raises `SpecError` for a bad operand."""
        return self._shared_work if self.declaration.stateless else self._fresh_work()

    @cached_property
    def _shared_work(self) -> Work[Any, Any]:
        return self._fresh_work()

    def _fresh_work(self) -> Work[Any, Any]:
        function = self.declaration.function
        if not self.declaration.is_factory:
            return lambda io: function(io, *self.args, **self.kwargs)
        try:
            return function(*self.args, **self.kwargs)  # type: ignore[no-any-return]
        except SpecError:
            raise
        except ValueError as error:
            raise SpecError(f"{self.declaration.name}: {error}") from error


def _ignore(record: object) -> None:
    pass


# The two stages that the engine adds by itself.
PASS = Call(
    Declaration(lambda: Map(inline("{record}")), ("connector",), stateless=True, hidden=True)
)
DISCARD = Call(
    Declaration(
        lambda: Sink(_ignore, instant=True), ("end",), effects=True, stateless=True, hidden=True
    )
)
