"""Random pools and services, in every mode on both back ends, against a model that is a list.

Pools are keyed, growing, unordered, isolating and nested, with small windows and with batches
within them. A record is a tuple: its number at the source, then a mark from each stage.
"""

import random
from collections import Counter, deque
from contextvars import ContextVar

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs
from support.effort import examples
from support.engine import no_task_left, once, with_receipts

import pipeflow as pf
from pipeflow.extend import Mode

PROMPT = ["map", "async map", "careful map", "stage", "filter", "flat_map", "async flat_map"]
DELAYING = ["reads first", "elastic", "map_batch"]
MARKING = {"map", "async map", "careful map", "stage", "reads first", "map_batch", "fail"}

caller = ContextVar("caller", default=None)
latest = ContextVar("latest", default=None)


def flows(kinds, *, ordered=True, isolates=False):
    leaves = st.tuples(st.sampled_from(kinds), st.integers(1, 4))
    options = st.fixed_dictionaries(
        {
            "processes": st.integers(1, 4),
            "ordered": st.just(True) if ordered else st.booleans(),
            "window": st.sampled_from([None, 1, 2, 5]),
            "grows": st.booleans(),
            "keys": st.sampled_from([0, 0, 1, 3]),
            "isolates": st.just(True) if isolates else st.booleans(),
        }
    )

    def pools(inner):
        return st.tuples(st.just("pool"), st.lists(inner, min_size=1, max_size=3), options)

    return st.lists(pools(st.recursive(leaves, pools, max_leaves=4)), min_size=1, max_size=2)


async def pause(record):
    for _ in range(random.Random(repr(record)).randrange(5)):
        await anyio.lowlevel.checkpoint()


def build(shapes, *, within=None, has_callers=False):
    def one(kind, n, options=None):
        def look(record):
            if has_callers:  # each function sees its own caller, and what the last one set
                assert caller.get() == record[0] and latest.get() in (None, record[0])
                latest.set(record[0])

        def mark(record):
            look(record)
            if kind == "fail" and record[0] % 5 == n:
                raise ValueError(record)
            return (*record, n)

        async def mark_later(record):
            await pause(record)
            return mark(record)

        def copies(record):
            look(record)
            for copy in range(record[0] % (n + 1)):
                yield (*record, copy)

        async def copies_later(record):
            for copy in copies(record):
                await pause(copy)
                yield copy

        async def stage(io):
            async for record in io:
                await io.output(await io.call(mark_later, record))

        async def reads_first(io):
            while True:
                await io.output(await io.call(mark_later, await io.read()))

        async def mark_all(records):
            assert caller.get() is None
            await pause(records)
            return [(*record, n) for record in records]

        match kind:
            case "map" | "fail":
                return pf.map(mark)
            case "async map":
                return pf.map(mark_later)
            case "careful map":
                return pf.map(mark_later, retry=pf.Retry(2), timeout=30)
            case "filter":
                return pf.filter(lambda record: look(record) or record[0] % (n + 1))
            case "flat_map" | "async flat_map":
                return pf.flat_map(copies if kind == "flat_map" else copies_later)
            case "stage" | "reads first":
                return once(stage if kind == "stage" else reads_first)
            case "elastic":
                return pf.pipe("elastic")
            case "map_batch":
                return pf.map_batch(mark_all, n + 1, within)
        keys = options["keys"]
        return pf.pool(
            build(n, within=within, has_callers=has_callers),
            options["processes"],
            options["ordered"],
            window=options["window"],
            max_processes=options["processes"] + 3 * options["grows"],
            key=(lambda record: record[0] % keys) if keys else None,
            on_error="isolate" if options["isolates"] else "raise",
        )

    flow = one(*shapes[0])
    for shape in shapes[1:]:
        flow |= one(*shape)
    return flow


def model(shapes, records):
    for kind, n, *_ in shapes:
        if kind == "pool":
            records = model(n, records)
        elif kind == "filter":
            records = [record for record in records if record[0] % (n + 1)]
        elif "flat_map" in kind:
            records = [(*r, copy) for r in records for copy in range(r[0] % (n + 1))]
        elif kind in MARKING:
            records = [(*r, n) for r in records if not (kind == "fail" and r[0] % 5 == n)]
    return records


def everywhere(seed, observe):
    class Shuffled(deque):
        def popleft(self, choose=random.Random(seed).randrange):  # noqa: B008
            self.rotate(choose(len(self)))
            return super().popleft()

    async def each_mode():
        for mode in False, True, Mode(fuse=False, queue=Shuffled), Mode(hand_off=False):
            with no_task_left(), anyio.fail_after(30), capture_logs():
                await observe(mode)

    for backend in "asyncio", "trio":
        anyio.run(each_mode, backend=backend)


COUNTS, SEEDS = st.integers(0, 14), st.integers(0, 999)


@pytest.mark.parametrize("ordered", [True, False])
@examples(40)
@given(st.data(), COUNTS, SEEDS, st.booleans())
def test_pools_give_the_records_and_receipts_of_the_model(ordered, data, count, seed, receipts):
    shapes = data.draw(flows(PROMPT + DELAYING, ordered=ordered))
    records = [(number,) for number in range(count)]
    expected = model(shapes, records)
    arrived = {record[:1] for record in expected}

    async def observe(mode):
        fates = {}
        source = with_receipts(records, fates) if receipts else pf.source(records)
        results = await (source | build(shapes)).collect(plain=mode)
        assert results == expected if ordered else Counter(results) == Counter(expected)
        if receipts:
            assert fates == {r: "done" if r in arrived else "dropped" for r in records}

    everywhere(seed, observe)


@examples(40)
@given(flows([*PROMPT, "fail", "fail"], isolates=True), COUNTS, SEEDS)
def test_an_isolated_error_fails_the_records_in_its_process_and_no_others(shapes, count, seed):
    records = [(number,) for number in range(count)]
    expected = model(shapes, records)

    async def observe(mode):
        fates = {}
        results = await (with_receipts(records, fates) | build(shapes)).collect(plain=mode)
        assert set(fates) == set(records)
        if not any(inner[0] == "pool" for outer in shapes for inner in outer[1]):
            assert results == expected  # otherwise a process may have had several records
        rest = iter(expected)
        assert all(result in rest for result in results)
        missing = Counter(expected) - Counter(results)
        assert all(isinstance(fates[record[:1]], Exception) for record in missing)

    everywhere(seed, observe)


@examples(40)
@given(flows([*PROMPT, *DELAYING, "fail"], ordered=False), COUNTS, SEEDS)
def test_a_service_gives_each_caller_its_own_results_in_its_own_context(shapes, count, seed):
    async def call(service, number):
        caller.set(number)
        try:
            results = await service.call_all((number,))
        except pf.StageError as error:
            assert type(error.__cause__) is ValueError and error.__cause__.args[0][0] == number
            results = []
        assert Counter(results) == Counter(model(shapes, [(number,)]))
        assert latest.get() is None

    async def observe(mode):
        flow = build(shapes, within=0, has_callers=True)
        async with flow.service(plain=mode) as service, anyio.create_task_group() as callers:
            for number in range(count):
                callers.start_soon(call, service, number)

    everywhere(seed, observe)
