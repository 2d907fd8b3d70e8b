"""Random multistream graphs, run in every mode on both back ends, against plain mode and a model.

A record is a tuple: its number at the source, then a mark from each stage that changed it.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

import anyio
from hypothesis import given
from hypothesis import strategies as st
from support.effort import examples
from support.engine import first, no_task_left, null, once, with_receipts

import pipeflow as pf
from pipeflow.extend import Expand, Mode, builtin

STRICT = ["map", "async map", "stage", "null", "filter", "expand", "short"]
DELAYING = ["copy", "elastic", "reads first", "hiccup"]


def graphs(kinds, *, delays):
    undelayed = [kind for kind in kinds if kind not in DELAYING]

    def nest(inner):
        chain = st.lists(inner, max_size=3)
        shapes = [st.tuples(st.just("callpipe"), chain)]
        if delays:
            shapes += [st.tuples(st.sampled_from(["fanout", "deal"]), chain, chain)]
            shapes += [st.tuples(st.just("pool"), st.lists(leaves(undelayed), max_size=2))]
            chain = st.lists(
                graphs(STRICT, delays=False).map(lambda g: ("callpipe", g)) | leaves(STRICT),
                max_size=2,
            )
        return st.one_of(*shapes, st.tuples(st.just("diamond"), chain, chain))

    return st.lists(st.recursive(leaves(kinds), nest, max_leaves=5), min_size=1, max_size=4)


def leaves(kinds):
    return st.tuples(st.sampled_from(kinds), st.integers(1, 4))


def passes(record, n):
    return (record[0] + len(record)) % (n + 1) > 0


@builtin()
def expand(n):
    return Expand(lambda record: [(*record, copy) for copy in range(record[0] % n)])


@dataclass
class Builder:
    log: list = field(default_factory=list)
    stages: int = 0

    def chain(self, shapes):
        flow = pf.map(lambda record: record)
        for shape in shapes:
            flow |= self.one(*shape)
        return flow

    def one(self, kind, n, other=None):
        self.stages += 1
        name = f"{kind} {self.stages}"

        def mark(record):
            self.log.append((name, record))
            if kind == "fail" and record[0] == n:
                raise ValueError(name)
            if kind == "cancel" and record[0] == n:
                self.scope.cancel()
            return (*record, n)

        async def mark_later(record):
            for _ in range(record[0] % 3):
                await anyio.sleep(0)
            return mark(record)

        async def stage(io):
            async for record in io:
                with anyio.move_on_after(0 if record[0] % 2 else 60):
                    await anyio.sleep(0)
                await io.output(mark(record))

        async def reads_first(io):
            while True:
                await io.output(mark(await io.read()))

        async def hiccup(io):
            previous = None
            async for record in io:
                if previous:
                    await io.output(previous[0], holds=previous[1])
                previous = record, io.hold()
            if previous:
                await io.output(previous[0], holds=previous[1])

        async def short(io):
            await io.callpipe("*:" | first(n) | "*:")
            io.short()

        async def callpipe(io):
            await io.callpipe("*:" | inner | "*:")

        mark.__name__ = name
        match kind:
            case "map" | "fail" | "cancel":
                return pf.map(mark)
            case "async map":
                return pf.map(mark_later)
            case "filter":
                return pf.filter(lambda record: passes(record, n))
            case "expand":
                return expand(n)
            case "null":
                return null()
            case "take":
                return first(n)
            case "copy" | "elastic":
                return pf.pipe(kind)
            case "callpipe":
                inner = self.chain(n)
                return once(callpipe)
            case "pool":
                return pf.pool(self.chain(n), 3, window=4)
            case "diamond":
                split, join = pf.label(pf.filter(lambda r: passes(r, 2))), pf.label("faninany")
                return pf.pipe(split | self.chain(n) | join, split | self.chain(other) | join)
            case "fanout" | "deal":
                split, join = pf.label(kind), pf.label("fanin")
                return pf.pipe(
                    split | self.chain(n) | join, split | self.chain(other) | "elastic" | join
                )
        return once(
            {"stage": stage, "reads first": reads_first, "hiccup": hiccup, "short": short}[kind]
        )


def model(shapes, records):
    for kind, n, *other in shapes:
        match kind:
            case "map" | "async map" | "stage" | "reads first" | "fail" | "cancel":
                records = [(*record, n) for record in records]
            case "filter":
                records = [record for record in records if passes(record, n)]
            case "expand":
                records = [(*record, copy) for record in records for copy in range(record[0] % n)]
            case "take":
                records = records[:n]
            case "callpipe" | "pool":
                records = model(n, records)
            case "diamond":
                records = [
                    out for r in records for out in model(n if passes(r, 2) else other[0], [r])
                ]
            case "fanout":
                records = model(n, records) + model(other[0], records)
            case "deal":
                records = model(n, records[::2]) + model(other[0], records[1::2])
    return records


@dataclass
class Result:
    error: str | None
    output: list
    fates: dict
    log: list


async def observe(shapes, records, mode, *, receipts):
    builder, output, settled, error = Builder(), [], {}, None
    source = with_receipts(records, settled) if receipts else pf.source(records)
    flow = source | builder.chain(shapes) | pf.map(output.append)
    with no_task_left(), anyio.CancelScope() as builder.scope:
        try:
            await flow.run(plain=mode)
        except pf.StageError as failure:
            error = str(failure)
            assert type(failure.__cause__) is ValueError
    fates = {tag: fate if isinstance(fate, str) else "failed" for tag, fate in settled.items()}
    return Result(error, output, fates, builder.log)


def everywhere(shapes, count, seed, *, receipts=True):
    """The result in plain mode on asyncio, then in every other way."""

    class Shuffled(deque):
        def popleft(self, choose=random.Random(seed).randrange):  # noqa: B008
            self.rotate(choose(len(self)))
            return super().popleft()

    records = [(number,) for number in range(count)]
    modes = True, False, Mode(fuse=False, queue=Shuffled), Mode(hand_off=False)

    async def each_mode():
        return [await observe(shapes, records, mode, receipts=receipts) for mode in modes]

    return records, anyio.run(each_mode, backend="asyncio") + anyio.run(each_mode, backend="trio")


COUNTS, SEEDS = st.integers(0, 9), st.integers(0, 999)


@examples(100)
@given(graphs([*STRICT, "fail"], delays=False), COUNTS, SEEDS, st.booleans())
def test_without_delays_every_mode_does_the_same_things_in_the_same_order(
    shapes, count, seed, receipts
):
    _, (reference, *others) = everywhere(shapes, count, seed, receipts=receipts)
    for result in others:
        assert result == reference


@examples(100)
@given(graphs(STRICT + DELAYING, delays=True), COUNTS, SEEDS)
def test_every_mode_gives_the_records_and_the_receipts_of_the_model(shapes, count, seed):
    records, results = everywhere(shapes, count, seed)
    expected = model(shapes, records)
    arrived = {record[:1] for record in expected}
    for result in results:
        assert (result.error, result.output) == (None, expected)
        assert result.fates == {r: "done" if r in arrived else "dropped" for r in records}


@examples(100)
@given(graphs([*STRICT, *DELAYING, "fail", "cancel"], delays=True), COUNTS, SEEDS, st.booleans())
def test_errors_cancellations_and_early_ends_never_double_or_falsely_acknowledge(
    shapes, count, seed, ends_early
):
    records, results = everywhere(shapes + [("take", 3)] * ends_early, count, seed)
    complete = model(shapes, records)
    for result in results:
        assert result.output == complete[: len(result.output)]
        missing = Counter(complete) - Counter(result.output)
        assert not [r for r in missing if result.fates.get(r[:1], "failed") != "failed"]
        # Whatever the source sent has settled, and `with_receipts` sees that it did so once.
        assert {record[:1] for _, record in result.log} <= set(result.fates)
