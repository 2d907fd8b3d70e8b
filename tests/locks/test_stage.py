import anyio
import pytest
from support.locking import holder, is_free, let_go, waiters

import pipeflow as pf
from pipeflow.locks import history, status
from pipeflow.stages import lock

pytestmark = pytest.mark.filterwarnings("error")
both_modes = pytest.mark.parametrize("plain", [False, True])


def held(path):
    return any(file.holders for file in status(path))


@both_modes
async def test_the_lock_is_held_once_from_before_the_flow_starts_until_it_has_ended(data, plain):
    seen = []

    @pf.stage
    async def watch(io):
        seen.append(held(data))
        async for record in io:
            await io.output(record * 2)
        await anyio.sleep(0)
        seen.append(held(data))

    assert await (pf.source([1, 2]) | lock(data, watch())).collect(plain=plain) == [2, 4]
    assert seen == [True, True]
    assert len(history()) == 1 and is_free(data)


async def test_nothing_within_runs_until_the_lock_is_granted(data):
    seen = []
    with holder(data) as process:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lock(data, pf.source([1, 2]) | pf.map(seen.append)).run)
            await waiters(data, 1)
            assert seen == []
            let_go(process)
    assert seen == [1, 2]


async def test_a_timeout_fails_the_flow_and_names_the_holder(data):
    with holder(data, program="etl"), pytest.raises(pf.StageError, match="held by etl") as caught:
        await lock(data, pf.source([1]), timeout=0).run()
    assert isinstance(caught.value.__cause__, pf.LockTimeout)


@both_modes
async def test_an_error_or_an_early_exit_releases_the_lock(data, plain):
    with pytest.raises(pf.StageError) as caught:
        await (pf.source([0]) | lock(data, pf.map(lambda n: 1 / n))).run(plain=plain)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert is_free(data)
    async with lock(data, pf.source(range(9))).open(plain=plain) as records:
        async for _ in records:
            assert held(data)
            break
    assert is_free(data)


@both_modes
async def test_with_each_a_pools_processes_take_turns(data, plain):
    async def increment(record):
        value = int(data.read_text())
        await anyio.sleep(0)
        data.write_text(str(value + 1))
        return record

    flow = pf.source(range(20)) | pf.pool(lock(data, pf.map(increment), each=True), 4)
    assert await flow.collect(plain=plain) == list(range(20))
    assert data.read_text() == "20"
    assert len(history()) == 20


async def test_with_each_an_idle_service_holds_nothing_and_receipts_pass_through(data):
    async with lock(data, pf.filter(bool) | pf.map(str), each=True).service() as service:
        assert await service.call(7) == "7"
        with pytest.raises(pf.Dropped):
            await service.call(0)
        await anyio.wait_all_tasks_blocked()
        assert is_free(data)


@both_modes
async def test_with_each_the_stage_ends_when_its_records_are_not_wanted(data, plain):
    @pf.stage
    async def first(io):
        await io.output(await io.read())

    @pf.stage
    async def nothing(io):
        pass

    numbers = pf.source(range(10**9))
    assert await (numbers | lock(data, pf.map(str), each=True) | first()).collect(plain=plain) == [
        "0"
    ]
    assert await (numbers | lock(data, nothing(), each=True)).collect(plain=plain) == []


@both_modes
async def test_stages_within_may_take_the_same_lock(data, plain):
    async def append(record):
        async with pf.lock(data, timeout=5):
            return record

    inner = pf.map(append) | lock(data, pf.map(str), each=True, timeout=5)
    assert await (pf.source([1, 2]) | lock(data, inner)).collect(plain=plain) == ["1", "2"]


@both_modes
@pytest.mark.usefixtures("quick_checks")
async def test_two_stages_that_need_one_lock_at_once_are_reported_as_a_stall(data, plain):
    flow = lock(data, pf.source([1, 2])) | lock(data, pf.map(str))
    with anyio.fail_after(10), pytest.raises(pf.Stalled):
        await flow.run(plain=plain)
    assert is_free(data)


@both_modes
async def test_two_stages_that_wait_for_another_process_are_no_stall(data, plain):
    seen = []
    job = lock(data, pf.source([1]) | pf.map(seen.append))
    with holder(data) as process:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: pf.pipe(job, job).run(plain=plain))
            await waiters(data, 2)
            let_go(process)
    assert seen == [1, 1]


@both_modes
async def test_stopping_drains_a_flow_whose_source_is_within_the_lock(data, plain):
    kept, idle = [], anyio.Event()

    async def records():
        yield 1
        idle.set()
        await anyio.sleep_forever()

    @pf.stage
    async def keep_to_the_end(io):
        kept.extend([record async for record in io])

    async with lock(data, pf.source(records()) | keep_to_the_end()).start(
        plain=plain, grace=5
    ) as run:
        await idle.wait()
    assert (kept, run.cut_short) == ([1], None)


async def test_a_specification_gives_options_paths_and_a_stage(data, monkeypatch):
    monkeypatch.chdir(data.parent)
    spec = "lock shared priority -2 timeout 1.5 data and 'a b' canbemissing program job copy"
    assert await (pf.source("xy") | spec).collect() == ["x", "y"]
    assert {(a.path, a.mode, a.priority, a.program) for a in history()} == {
        (str(path), "shared", -2, "job") for path in (data, data.with_name("a b"))
    }


async def test_a_specification_may_give_a_pipeline_of_ones_own_stages(data):
    @pf.stage
    async def tag(io, label: str):
        async for record in io:
            await io.output(record + label)

    flow = pf.pipe(f"lock {data} (tag a || tag b) | tag c", stages=[tag])
    assert await (pf.source("x") | flow).collect() == ["xabc"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lock", "a path is missing"),
        ("lock f", "a stage is missing"),
        ("lock f nosuch", 'no stage "nosuch"'),
        ("lock f (copy || nosuch)", 'no stage "nosuch"'),
        ("lock f (copy | copy)", r"write \|\| for \|"),
        ("lock timeout soon f copy", "number of seconds"),
        ("lock timeout -1 f copy", "timeout is a number of seconds of at least 0"),
        pytest.param("lock f " * 1000 + "copy", "nested more than", id="deep"),
        pytest.param("lock f (" * 1000 + "copy" + ")" * 1000, "nested", id="deep pipelines"),
        ("lock each f copy", "cannot be first"),
    ],
)
def test_a_bad_specification_is_refused_before_any_lock_is_taken(spec, message):
    with pytest.raises(pf.SpecError, match=message):
        pf.pipe(spec).run_sync()
    assert history() == []


async def test_a_timeout_behind_another_stage_is_the_cause_of_the_failure(data):
    first = lock(data, pf.source([60]) | pf.map(anyio.sleep), priority=1)
    second = pf.source([0.05]) | pf.map(anyio.sleep) | lock(data, "copy", each=True, timeout=0.05)
    with pytest.raises(pf.StageError) as caught:
        await pf.pipe(first, second).run()
    assert isinstance(caught.value.__cause__, pf.LockTimeout)
