"""`pf.recurse`."""

import gc
import itertools
import random
import re
import weakref
from contextvars import ContextVar

import anyio
import pytest
from support.embedding import call_each, outcome
from support.engine import no_task_left, warnings_of, with_receipts

import pipeflow as pf
from pipeflow.observe import check, draw

both_modes = pytest.mark.parametrize("plain", [False, True])
caller = ContextVar("caller", default=None)


def halves(number):
    """The children of a node, in a binary tree of the numbers from 1 to 63."""
    return [2 * number, 2 * number + 1] if number < 32 else []


async def visit(record):
    await anyio.lowlevel.checkpoint()
    return record


def same(record):
    return record


@both_modes
@pytest.mark.parametrize("processes", [1, 7])
async def test_it_visits_what_can_be_reached_in_random_graphs_once_and_ends(processes, plain):
    choose = random.Random(processes)
    for _ in range(10):
        links = {page: choose.sample(range(40), choose.randrange(4)) for page in range(40)}
        seeds = choose.choices(range(40), k=choose.randrange(4))
        reached = list(dict.fromkeys(seeds))
        for page in reached:
            reached += [link for link in links[page] if link not in reached]

        with no_task_left():
            flow = pf.source(seeds) | pf.recurse(pf.map(visit), links.get, processes, key=str)
            assert sorted(await flow.collect(plain=plain)) == sorted(reached)


async def awaited(number):
    return halves(await visit(number))


async def streamed(number):
    for child in halves(number):
        yield await visit(child)


@both_modes
@pytest.mark.parametrize(
    "children", [halves, awaited, streamed, lambda n: awaited(n), lambda n: iter(halves(n))]
)
async def test_children_may_be_plain_or_async_and_follow_their_parent(children, plain):
    found = await (pf.source([1]) | pf.recurse(pf.map(visit), children, 4)).collect(plain=plain)

    assert sorted(found) == list(range(1, 64))
    assert all(found.index(number // 2) < found.index(number) for number in range(2, 64))


async def test_one_process_goes_breadth_first():
    flow = pf.source([1]) | pf.recurse(pf.map(same), halves)

    assert await flow.collect() == list(range(1, 64))


@both_modes
@pytest.mark.parametrize(
    "flow",
    [
        pf.map_batch(list, 10),
        pf.map_batch(list, 10, within=0),
        pf.batch(5, key=lambda number: number % 2) | pf.flat_map(iter),
        pf.pool(pf.map(visit), 3),
        pf.pool(pf.map_batch(list, 4), 2),
        pf.map(same, executor="thread"),
        pf.recurse(pf.map(visit), lambda number: [], 2),
        "buffer",
        "elastic",
    ],
    ids=repr,
)
async def test_a_flow_that_delays_records_does_not_stall_the_loop(flow, plain):
    settled = {}

    found = await (with_receipts([2, 3], settled) | pf.recurse(flow, halves, 2)).collect(
        plain=plain
    )

    assert sorted(found) == list(range(2, 64))
    assert settled == {2: "done", 3: "done"}


@both_modes
async def test_what_is_kept_downstream_does_not_keep_the_loop_open(plain):
    flow = with_receipts([1], settled := {}) | pf.recurse(pf.map(visit), halves, 4) | pf.batch(1000)

    assert [len(batch) for batch in await flow.collect(plain=plain)] == [63]
    assert settled == {1: "done"}


@both_modes
async def test_a_receipt_waits_for_every_descendant(plain):
    settled, settled_early = {}, []
    flow = with_receipts([1], settled) | pf.recurse(pf.filter(lambda n: n != 3), halves, 4)

    await (flow | pf.map(lambda _: settled_early.append(bool(settled)))).run(plain=plain)

    assert settled_early == [False] * 32
    assert settled == {1: "done"}


async def test_a_slow_record_holds_up_no_others():
    others_done = anyio.Event()

    async def fetch(number):
        if number == 2:
            await others_done.wait()
        if number == 63:
            others_done.set()
        return number

    assert len(await (pf.source([1]) | pf.recurse(pf.map(fetch), halves, 2)).collect()) == 63


@both_modes
async def test_each_call_of_a_service_has_its_own_keys_context_and_failure(plain):
    def page(number):
        if caller.get() == "b" and number == 9:
            raise KeyError(number)
        return number, caller.get()

    def links(result):
        assert caller.get() == result[1]
        return [1, *halves(result[0])]

    async def call(name):
        caller.set(name)
        outcomes[name] = await outcome(service.call_all(1))

    outcomes = {}
    flow = pf.recurse(pf.map(visit) | pf.map(page), links, 3, key=lambda n: (n, caller.get()[0]))
    async with flow.service(plain=plain) as service, anyio.create_task_group() as tasks:
        for name in "a", "aa", "b":
            tasks.start_soon(call, name)

    assert isinstance(outcomes.pop("b").__cause__, KeyError)
    for name, results in outcomes.items():
        assert sorted(results) == [(number, name) for number in range(1, 64)]


async def test_a_call_that_never_ends_starves_no_other_and_fails_alone():
    def children(number):
        return [number + 1, number + 1] if number > 0 else []

    async with pf.recurse(pf.map(visit), children, 2, max_waiting=500).service() as service:
        endless, short = await call_each(service, [1, 0])

    assert short == 0
    assert "max_waiting" in str(endless)


async def test_a_bad_key_fails_only_its_own_call():
    async with pf.recurse(pf.map(visit), halves, key=same).service() as service:
        good, bad, other = await call_each(service, [40, [], 41])

    assert (good, type(bad.__cause__), other) == (40, TypeError, 41)


async def test_a_finished_call_leaves_no_keys_behind():
    class Page:
        pass

    async with pf.recurse(pf.map(lambda page: 1), lambda _: [], key=same).service() as service:
        await service.call(page := Page())
        reference, page = weakref.ref(page), None
        await service.call(Page())
        gc.collect()

        assert reference() is None


async def test_a_record_that_failed_can_be_tried_again():
    fates, seen = [], []

    @pf.stage
    async def twice(io):
        window = pf.Window(io, 1, lambda receipt: fates.append(receipt.error is None))
        for _ in range(2):
            await io.output(16, receipt=await window.receipt())

    @pf.stage
    async def fail_once(io):
        async for record in io:
            seen.append(record)
            if seen == [16, 32, 33]:
                io.fail(OSError())

    await (twice() | pf.recurse(pf.map(same), halves, key=same) | fail_once()).run()

    assert (fates, seen) == ([False, True], [16, 32, 33] * 2)


@both_modes
async def test_an_endless_loop_ends_when_its_results_are_not_wanted(plain):
    flow = with_receipts([1], settled := {}) | pf.recurse(pf.map(visit), lambda n: [n + 1] * 2, 3)

    with no_task_left():
        assert len(await (flow | "take 20").collect(plain=plain)) == 20
    assert isinstance(settled[1], pf.Unfinished)


@both_modes
async def test_cancelling_fails_the_receipt_of_what_is_queued(plain):
    flow = with_receipts([1], settled := {}) | pf.recurse(pf.map(visit), lambda n: [n + 1] * 3, 2)

    with no_task_left():
        async with flow.open(plain=plain) as results:
            for _ in range(9):
                await results.read()
    assert isinstance(settled[1], pf.Unfinished)


async def test_input_is_not_read_far_ahead():
    numbers = itertools.count()

    await (pf.source(numbers) | pf.recurse(pf.map(visit), lambda n: [], 4) | "take 10").run()

    assert next(numbers) < 20


def test_a_wide_tree_needs_only_a_short_queue():
    def children(depth):
        return [depth + 1] * 6 if depth < 6 else []

    flow = pf.source([0]) | pf.recurse(pf.map(same), children, max_waiting=10_100)

    assert flow.collect_sync().count(6) == 6**6


@pytest.mark.parametrize(
    ("children", "options", "words"),
    [
        (lambda n: [n + 1], {"key": same, "max_keys": 9}, "more than 9 keys: raise max_keys"),
        (lambda n: [n, n], {"max_waiting": 9}, "more than 9 records waiting"),
        (itertools.count, {"max_waiting": 9}, "more than 9 records waiting"),
        (lambda n: None, {}, "not a NoneType"),
        (lambda n: "/next", {}, "not a str"),
        (halves, {"key": lambda n: visit(n)}, "not async"),
        (halves, {"key": lambda n: n if n == 1 else visit(n)}, "not async"),
    ],
)
async def test_a_limit_or_a_wrong_function_is_a_clear_error(children, options, words):
    with pytest.raises(pf.StageError, match=words):
        await (pf.source([1]) | pf.recurse(pf.map(same), children, **options)).run()


async def test_the_children_of_a_result_made_at_end_of_file_are_not_lost_silently():
    @pf.stage(delay=pf.Delay.NONE)
    async def with_total(io):
        async for record in io:
            await io.output(record)
        await io.output(1)

    with pytest.raises(pf.StageError, match="cannot be fed back"):
        await (pf.source([63]) | pf.recurse(with_total(), halves)).run()


async def test_a_stage_that_keeps_a_record_without_saying_so_loses_no_children_silently():
    @pf.stage
    async def late(io):
        for record in [record async for record in io]:
            await io.output(record)

    with pytest.raises(pf.StageError, match=r"io\.hold"):
        await (pf.source([1]) | pf.recurse(late(), halves)).run()


@both_modes
async def test_a_users_stage_that_waits_for_more_than_will_come_is_reported(plain, quick_checks):
    @pf.stage
    async def pairs(io):
        async for _ in io:
            io.hold()

    [warning] = await warnings_of(pf.source([1]) | pf.recurse(pairs(), halves), plain)
    assert re.search(r'(?s)"pairs".*Cure: .*Delay\.SOME', warning["report"])


def test_it_is_drawn_as_a_loop_and_passes_the_check():
    flow = pf.source([1]) | pf.recurse(pf.map(visit), halves, 4, key=str)

    assert "output 1, back to elastic" in draw(flow)
    assert check(flow) == []
