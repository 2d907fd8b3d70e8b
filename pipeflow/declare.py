"""The decorators that make a function a kind of stage."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from .core.io import IO
from .flow import Flow, call_of, flow_of
from .graph.declaration import Call, Declaration, Delay
from .graph.graph import Describable
from .graph.steps import Place, Step
from .graph.traffic import Traffic
from .spec.scanner import Scanner

P = ParamSpec("P")
# The defaults make a stage for any kind of record a Flow[Any, Any], not a Flow[Never, Never].
A = TypeVar("A", default=Any)
B = TypeVar("B", default=Any)


class Traits(TypedDict, total=False):
    """What a stage may declare. `Declaration` says what each means."""

    delay: Delay | Callable[..., Delay]
    delay_at: Callable[[Place], Delay | None]
    inputs: int | None
    outputs: int | None
    traffic: Traffic | Callable[..., Traffic]
    stepped: bool
    effects: bool
    ends_with_output: bool
    discards_output: bool
    keeps_receipts: bool
    acknowledges: bool
    retries: bool
    merges: bool
    selects: bool
    takes: tuple[type, ...]
    gives: tuple[type, ...]
    stateless: bool
    reusable: bool
    positional: bool | Callable[..., bool]
    resumes: Callable[..., Any]
    pooled: Callable[[Call], Call]
    length: Callable[..., int | None]
    batches: bool
    flushes: bool
    only_waits: bool
    endless: bool
    ends: Callable[..., bool]
    second_half: Call
    hidden: bool
    guarded: Callable[..., Call]
    needs: Callable[..., Iterable[Any]]
    in_specs: bool
    secret: bool
    operands: Callable[[Scanner], Mapping[str, Any]]
    inner: Callable[..., Describable | None]


class _StageDecorator(Protocol):
    def __call__(
        self, function: Callable[Concatenate[IO[A, B], P], Awaitable[object]], /
    ) -> Callable[P, Flow[A, B]]: ...


class _BuiltinDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Step[A, B]], /) -> Callable[P, Flow[A, B]]: ...
    @overload
    def __call__(
        self, function: Callable[P, Callable[[IO[A, B]], Awaitable[object]]], /
    ) -> Callable[P, Flow[A, B]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[IO[A, B], P], Awaitable[object]], /
    ) -> Callable[P, Flow[A, B]]: ...
    @overload
    def __call__(
        self, function: Callable[P, Step[A, B] | Callable[[IO[A, B]], Awaitable[object]]], /
    ) -> Callable[P, Flow[A, B]]: ...


@overload
def stage(
    function: Callable[Concatenate[IO[A, B], P], Awaitable[object]], /
) -> Callable[P, Flow[A, B]]: ...
@overload
def stage(*, name: str | None = None, **traits: Unpack[Traits]) -> _StageDecorator: ...
def stage(function: Any = None, /, *, name: str | None = None, **traits: Unpack[Traits]) -> Any:
    """Make an async function of `io` a kind of stage. Call it with its other arguments to get one.

    It runs in a task of its own, where timeouts, task groups and context variables work as usual.
    """
    usual: Traits = {
        "delay": Delay.UNKNOWN,
        "inputs": None,
        "outputs": None,
        "stepped": False,
        "effects": True,
        "discards_output": True,
    }

    def decorate(function: Callable[..., Any]) -> Any:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(
                f"@pf.stage needs an async function of io, and {function.__name__} is not one; "
                "see pf.map for a plain function, and pf.transform for an async generator"
            )
        return _kind_of_stage(function, (name or function.__name__.lower(),), usual | traits)

    return decorate if function is None else decorate(function)


def builtin(*names: str, **traits: Unpack[Traits]) -> _BuiltinDecorator:
    """Declare a stage as the built-ins are: with abbreviations, a record delay, and no task.

    The function is either async, taking `io` first; or a factory, called for each run, that checks
    its operands (raising `ValueError`) and returns a `Step` or an async function of `io`. Unless it
    has `stepped=False` or calls `io.take_task`, it may await only `io`, and use no cancel scope.
    """

    def decorate(function: Callable[..., Any], /) -> Any:
        return _kind_of_stage(function, names or (function.__name__.rstrip("_"),), traits)

    return decorate


def _kind_of_stage(function: Callable[..., Any], names: tuple[str, ...], traits: Traits) -> Any:
    is_factory = not inspect.iscoroutinefunction(function)
    declaration = Declaration(function, names, is_factory=is_factory, **traits)

    @wraps(function)
    def make(*args: Any, **kwargs: Any) -> Flow[Any, Any]:
        call = Call(declaration, args, kwargs)
        # Wrong arguments are reported here, at the caller's own line.
        if is_factory:
            call.work()
        else:
            function(None, *args, **kwargs).close()
        return flow_of(call)

    make.__dict__["declaration"] = declaration
    return make


def declaration_of(kind: object) -> Declaration:
    """That of a function which `@pf.stage` or `@builtin` has made, to know its stages by."""
    return vars(kind)["declaration"]  # type: ignore[no-any-return]


def named(flow: Flow[A, B], text: str) -> Flow[A, B]:
    """The one stage of `flow`, under another name in errors and dumps."""
    call = call_of(flow)
    return flow_of(Call(call.declaration, call.args, call.kwargs, text))
