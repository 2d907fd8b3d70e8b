"""`recurse`: a pool in a feedback loop, which ends by itself."""

from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable
from typing import Any, Final

from typing_extensions import TypeVar

from ...extend import IO, Delay, Flow, builtin, check_count, named, supervised
from ...extend.flows import calls_in, pipe
from ...extend.functions import check_key_function, check_per_key
from ...extend.pools import Recursion, children_of, special_pool, without_tickets
from .functions import name_of
from .per_key import SHORTEST_WAIT

A = TypeVar("A", bound=Any, default=Any)
B = TypeVar("B", default=Any)

MAX_KEYS: Final = 10_000_000
MAX_WAITING: Final = 10_000_000


def recurse(
    flow: Flow[A, B] | str,
    children: Callable[[B], Iterable[A] | Awaitable[Iterable[A]] | AsyncIterable[A]],
    processes: int = 1,
    *,
    key: Callable[[A], Hashable] | None = None,
    per_key: int | None = None,
    unique: Callable[[A], Hashable] | None = None,
    max_keys: int = MAX_KEYS,
    max_waiting: int = MAX_WAITING,
) -> Flow[A, B]:
    """Run `flow` in a pool, write each result, and feed `children(result)` back into the pool.

    It ends when its input has ended and nothing is left in the loop. Results come as they are
    ready, and a record's receipts wait for all its descendants. `children` may be plain or async.

    With `unique`, a plain function, a record goes in only if none with the same value has before.
    Each call of a service has values of its own. More than `max_keys` values, or more than
    `max_waiting` records waiting for a process, are an error.

    With `key` and `per_key`, at most that many records of one key, such as a host, are worked on at
    once; `unique` is then by default the record itself. A `key` alone does the work of `unique`.
    """
    for function in filter(None, [key, unique]):
        check_key_function(function)
    check_per_key(per_key, key)
    if unique is None:
        key, unique = (None, key) if per_key is None else (key, _itself)
    check_count("processes", processes)
    check_count("max_keys", max_keys)
    check_count("max_waiting", max_waiting)
    loop = Recursion(unique, max_keys, max_waiting)
    process = pipe(flow)
    if any(
        call.delay in (Delay.ONE, Delay.SOME, Delay.ALL) for call in calls_in(process.graph.nodes)
    ):
        # It waits for more input, and there may be none until its results have been fed back.
        process = supervised(_until_pause() | process, None, again=True)
    process |= named(children_of(children), f"children({name_of(children)})")
    if process.delays:
        process |= without_tickets()
    name = f"recurse({processes})"
    turns = {"key": key, "per_key": per_key or 1}
    return special_pool(process, processes, name, ordered=False, make_dealer=loop, **turns)


def _itself(record: Any) -> Hashable:
    if not isinstance(record, Hashable):
        kind = type(record).__name__
        raise TypeError(f"a {kind} cannot be told from those that came before: give unique=")
    return record


@builtin("until_pause", in_specs=False)
async def _until_pause(io: IO[A, A]) -> None:
    """Pass records until they stop coming. The end of file then flushes the stages after it."""
    timeout = None
    try:
        while True:
            await io.output(await io.peek(0, timeout))
            io.consume()
            timeout = SHORTEST_WAIT
    except TimeoutError:
        pass
