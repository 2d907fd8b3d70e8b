"""One caller's exception reaches no other."""

import anyio
import pytest
from support.engine import once

import pipeflow as pf
from pipeflow.extend import supervised


async def answers_beside_a_failure(wrap):
    failed, answers = anyio.Event(), {}

    async def work(number):
        if number == 2:
            raise KeyError("private")
        await failed.wait()
        return number

    async def ask(service, number):
        try:
            answers[number] = await service.call(number)
        except pf.Error as error:
            answers[number] = error
            failed.set()

    flow = wrap(pf.pool(pf.map(work), 2))
    async with flow.service() as service, anyio.create_task_group() as callers:
        for number in 1, 2:
            callers.start_soon(ask, service, number)
            await anyio.wait_all_tasks_blocked()
    assert type(answers[2].__cause__) is KeyError
    return answers[1]


async def test_a_supervised_pool_answers_the_others():
    heard = []
    assert await answers_beside_a_failure(lambda pool: supervised(pool, heard.append)) == 1
    assert len(heard) == 1


async def test_a_pool_within_a_lock_answers_the_others(tmp_path):
    def locked(pool):
        return pf.stages.lock(tmp_path / "file", pool, can_be_missing=True)

    assert await answers_beside_a_failure(locked) == 1


async def test_a_call_that_is_cut_short_with_a_subroutine_is_not_told_why():
    async def calls(io, pool):
        await io.callpipe("*:" | pool | "*:")

    error = await answers_beside_a_failure(pf.stage(calls))
    assert type(error) is pf.Unfinished
    assert error.__cause__ is error.__context__ is None
    assert "private" not in str(error)


async def test_refused_callers_share_no_exception():
    errors = []

    async def ask(service):
        with pytest.raises(pf.Error) as caught:
            await service.call(0)
        errors.append(caught.value)

    async def stuck(io):
        await io.peek()
        await anyio.sleep_forever()

    async with anyio.create_task_group() as callers, once(stuck).service(grace=0.01) as service:
        for _ in range(3):
            callers.start_soon(ask, service)
        await anyio.wait_all_tasks_blocked()
    assert len(set(errors)) == 3


@pytest.mark.parametrize(
    "wrap", [pf.tee, lambda flow: pf.pool(pf.tee(flow), 1), lambda flow: pf.tee(flow | "hole")]
)
async def test_a_stage_whose_results_are_discarded_is_started_afresh(wrap):
    seen = []
    flow = wrap(pf.branch(lambda number: number < 9, pf.map(lambda n: seen.append(1 / n))))
    async with flow.service() as service:
        with pytest.raises(pf.StageError):
            await service.call(0)
        assert [await service.call(1), await service.call(2)] == [1, 2]
    assert seen == [1, 0.5]
