"""Building blocks for small flows, each with a model of what it makes of one record.

A record is a tuple: its number at the source, then a mark from each stage that changed it. Every
function calls `trial.step()`, which is where a sweep can interrupt the flow.
"""

from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import reduce

import anyio
from support.engine import once

import pipeflow as pf


@dataclass(frozen=True)
class Block:
    name: str
    make: Callable  # from a trial to a flow
    model: Callable  # from a record to its results
    ordered: bool = True
    shares_fate: bool = False  # one record's error may fail another
    needs_more: bool = False  # input, or an end of file, to finish a record; or it mixes callers
    lock_step: bool = False  # one record out for each one in, and no delay
    is_positional: bool = False  # so that a checkpoint refuses it

    def __or__(self, other):
        return Block(
            f"{self.name} | {other.name}",
            lambda trial: self.make(trial) | other.make(trial),
            lambda record: [last for first in self.model(record) for last in other.model(first)],
            self.ordered and other.ordered,
            self.shares_fate or other.shares_fate,
            self.needs_more or other.needs_more,
            self.lock_step and other.lock_step,
            self.is_positional or other.is_positional,
        )


def same(record):
    return [record]


def marked(record):
    return [(*record, "m")]


def copies(record):
    return [(*record, copy) for copy in range((record[0] + 2) % 3)]


def is_first(record):
    return record[0] % 3 == 0 and record[-1] != 1


def either(record):
    return marked(record) if is_first(record) else [record]


def with_child(record):
    return [(*record, "m"), (*record, "m", "child", "m")]


def marking(t):
    def mark(record):
        t.step(record)
        return (*record, "m")

    return mark


def slowly(t):
    async def mark(record):
        t.step(record)
        for _ in range(3 - record[0] % 3):  # so that later records overtake
            await anyio.lowlevel.checkpoint()
        return marking(t)(record)

    return mark


def with_resource(t):
    @asynccontextmanager
    async def resource():
        t.resources += 1
        try:
            yield
        finally:
            await anyio.lowlevel.checkpoint()
            t.resources -= 1

    return pf.map(lambda _, record: slowly(t)(record), resource=resource)


def map_batch(t, within):
    async def mark_all(records):
        return [await slowly(t)(record) for record in records]

    return pf.map_batch(mark_all, 2, within)


def async_flat_map(t):
    async def items(record):
        for copy in copies(record):
            await anyio.lowlevel.checkpoint()
            t.step(record)
            yield copy

    return pf.flat_map(items)


def stage(t):
    async def peeks(io):
        async for record in io:
            await io.output(await slowly(t)(record))

    return once(peeks, delay=pf.Delay.NONE)


def reads_first(t):
    async def reads(io):
        while True:
            await io.output(await slowly(t)(await io.read()))

    return once(reads)


def one_behind(t):
    async def holds(io):
        kept = []
        async for record in io:
            kept.append((marking(t)(record), io.hold()))
            if len(kept) > 1:
                record, hold = kept.pop(0)
                await io.output(record, holds=hold)
        for record, hold in kept:
            await io.output(record, holds=hold)

    return once(holds)


def by_parity(t):
    async def gathers(records):
        kept = {}
        async for record in records:
            group = kept.setdefault(record[0] % 2, [])
            group.append(marking(t)(record))
            if len(group) == 2:
                yield kept.pop(record[0] % 2)
        for group in kept.values():
            yield group

    return pf.transform(gathers, keeps=True) | pf.flat_map(list)


def retrying(t):
    tried = set()

    def flaky(record):
        if record not in tried:
            tried.add(record)
            raise ConnectionError
        return marking(t)(record)

    return pf.map(flaky, retry=pf.Retry(2, delay=0, on=ConnectionError))


def diverting(t):
    def picky(record):
        if is_first(record):
            raise LookupError
        return record

    def set_aside(failed):
        try:
            t.step(failed.record)
        except Exception:
            t.errors_flow_failed = True
            raise

    return pf.map(picky, errors=pf.map(set_aside))


def falling_back(t):
    def picky(record):
        if is_first(record):
            raise LookupError
        return (*record, "m")

    return pf.map(picky, fallback=lambda failed: marking(t)(failed.record), max_failures=1000)


def two_ways(t, how):
    split, join = pf.label(how), pf.label("faninany")
    return pf.pipe(split | pf.map(slowly(t)) | join, split | pf.map(marking(t)) | join)


def recurse(t, inner, **options):
    def children(result):
        return [] if result[-1:-3:-1] == ("m", "child") else [(*result, "child")]

    return pf.recurse(inner(t), children, 2, **options)


def slow_map(t):
    return pf.map(slowly(t))


def parity(record):
    return record[0] % 2


UNORDERED, KEEPS = {"ordered": False}, {"shares_fate": True, "needs_more": True}
BLOCKS = [
    Block("map", lambda t: pf.map(marking(t)), marked, lock_step=True),
    Block("async map", slow_map, marked, lock_step=True),
    Block("resource", with_resource, marked, lock_step=True),
    Block("retry", retrying, marked, lock_step=True),
    Block("errors", diverting, lambda r: [] if is_first(r) else [r], needs_more=True),
    Block("thread", lambda t: pf.map(lambda r: (*r, "m"), executor="thread"), marked),
    Block("throttle", lambda t: pf.throttle(2, per=0.001), same, lock_step=True),
    Block("filter", lambda t: pf.filter(is_first), lambda r: [r] if is_first(r) else []),
    Block("flat_map", lambda t: pf.flat_map(copies), copies),
    Block("async flat_map", async_flat_map, copies),
    Block("stage", stage, marked, lock_step=True),
    Block("reads first", reads_first, marked),
    Block("holds", one_behind, marked, **KEEPS),
    Block("transform", by_parity, marked, is_positional=True, **UNORDERED, **KEEPS),
    Block("elastic", lambda t: pf.pipe("elastic"), same),
    Block("fanout", lambda t: two_ways(t, "fanout"), lambda r: marked(r) * 2),
    Block("deal", lambda t: two_ways(t, "deal"), marked),
    Block("pool", lambda t: pf.pool(slow_map(t), 3, window=2), marked),
    Block("unordered pool", lambda t: pf.pool(slow_map(t), 2, False), marked, **UNORDERED),
    Block("keyed pool", lambda t: pf.pool(slow_map(t), 3, key=parity), marked),
    Block("pool per key", lambda t: pf.pool(slow_map(t), 3, key=bool, per_key=2), marked),
    Block("keyed pool that delays", lambda t: pf.pool(reads_first(t), 3, key=parity), marked),
    Block(
        "unordered pool of batches per key",
        lambda t: pf.pool(map_batch(t, 0), 3, False, key=bool, per_key=2),
        marked,
        shares_fate=True,
        **UNORDERED,
    ),
    Block("fallback", falling_back, marked, lock_step=True),
    Block("keyed throttle", lambda t: pf.throttle(1, 0.001, key=parity), same, **UNORDERED),
    Block(
        "recurse per key",
        lambda t: recurse(t, reads_first, key=parity, per_key=1, unique=lambda record: object()),
        with_child,
        **UNORDERED,
    ),
    Block("restarting pool", lambda t: pf.pool("fanout | take 2", 1), same, is_positional=True),
    Block("batch", lambda t: pf.batch(2) | pf.flat_map(list), same, **KEEPS),
    Block("timed batch", lambda t: pf.batch(3, 0) | pf.flat_map(list), same, **KEEPS),
    Block(
        "keyed batch",
        lambda t: pf.batch(2, 0, key=parity) | pf.flat_map(list),
        same,
        **UNORDERED,
        **KEEPS,
    ),
    Block("map_batch", lambda t: map_batch(t, 0), marked, shares_fate=True),
    Block("debounce", lambda t: pf.debounce(0, key=lambda record: object()), same),
    Block("tee", lambda t: pf.tee(slow_map(t)), same, lock_step=True),
    Block("tee to a branch", lambda t: pf.tee(pf.branch(is_first, slow_map(t))), same),
    Block("branch", lambda t: pf.branch(is_first, slow_map(t)), either, lock_step=True),
    Block("branch to a pool", lambda t: pf.branch(is_first, pf.pool(slow_map(t), 2)), either),
    Block("branch to a batch", lambda t: pf.branch(is_first, map_batch(t, None)), either, **KEEPS),
    Block("recurse", lambda t: recurse(t, with_resource), with_child, **UNORDERED),
    Block(
        "recurse with a batch",
        lambda t: recurse(t, lambda t: map_batch(t, 0)),
        with_child,
        shares_fate=True,
        **UNORDERED,
    ),
]
BY_NAME = {block.name: block for block in BLOCKS}


def chain(*names):
    return reduce(Block.__or__, (BY_NAME[name] for name in names))


# Each of these puts a block within something else


def _around(block, name, wrap, **changes):
    def make(trial):
        return wrap(block.make(trial))

    return replace(block, name=f"{name}({block.name})", make=make, **changes)


def in_pool(block):
    return _around(
        block,
        "pool",
        lambda flow: pf.pool(flow, 2, window=3),
        # What comes of a batch has the place of its oldest record.
        ordered=block.ordered and not block.needs_more,
        lock_step=False,
    )


def in_subroutine(block):
    return _around(block, "subroutine", lambda flow: pf.subroutine("sub", "*:" | flow | "*:")())


def in_callpipe(block):
    def wrap(flow):
        async def calls(io):
            await io.peek()
            await anyio.lowlevel.checkpoint()  # in which the reader may end
            await io.callpipe("*:" | flow | "*:")

        return once(calls)

    return _around(block, "callpipe", wrap, shares_fate=True, lock_step=False)


def in_loop(block):
    """A subroutine for each record. Only a block that is in lock step has none to lose."""

    def wrap(flow):
        async def calls(io):
            while True:
                await io.peek()
                await io.callpipe("*:" | flow | "take 1" | "*:")

        return once(calls)

    return _around(block, "loop", wrap, lock_step=False) if block.lock_step else block


WRAPPERS = [lambda block: block, in_pool, in_subroutine, in_callpipe, in_loop]
