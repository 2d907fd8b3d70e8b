"""A share of the interruption sweep. All of it is in tests/soak."""

import random

import anyio
import pytest
from support import sweep
from support.blocks import (
    BLOCKS,
    BY_NAME,
    WRAPPERS,
    chain,
    in_callpipe,
    in_loop,
    in_pool,
    in_subroutine,
)

# Those in which it has found faults, at every step.
KNOWN = [
    (BY_NAME["async map"], sweep.checkpointed, "cancel"),
    (in_callpipe(BY_NAME["tee"]), sweep.with_receipts, "reader ends"),
    (BY_NAME["transform"], sweep.with_receipts, "cancel"),
    (chain("pool") | in_loop(BY_NAME["branch"]), sweep.with_receipts, "stop"),
    (chain("pool", "restarting pool"), sweep.with_receipts, "stop"),
    (chain("flat_map", "branch to a pool"), sweep.streamed, "caller leaves"),
    (BY_NAME["recurse"], sweep.with_receipts, "reader ends"),
    (in_callpipe(BY_NAME["resource"]), sweep.with_receipts, "reader ends"),
    (in_subroutine(BY_NAME["pool"]), sweep.called, "error"),
    (BY_NAME["keyed pool"], sweep.called, "cancel"),
    (BY_NAME["recurse per key"], sweep.called, "cancel"),
    (chain("thread", "recurse"), sweep.merged, "reader ends"),
    (BY_NAME["map"], sweep.threaded, "stop"),
]


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize(
    ("block", "driver", "interruption"), KNOWN, ids=[block.name for block, _, _ in KNOWN]
)
async def test_an_interruption_at_every_step(block, driver, interruption, plain):
    await sweep.sweep(block, driver, plain, [interruption])


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize("first", ["elastic", "map_batch", "pool"])
async def test_streams_whose_readers_keep_their_processes_waiting(first, plain, monkeypatch):
    for module in "service", "streams":
        monkeypatch.setattr(f"pipeflow.compose.service.{module}.READ_AHEAD", 1)
    block = in_pool(chain(first, "flat_map", "flat_map"))
    await sweep.sweep(block, sweep.streamed, plain, ["caller leaves"])


@pytest.mark.parametrize("first", BLOCKS, ids=lambda block: block.name)
def test_each_block_in_random_flows_with_an_interruption_at_random(first):
    chance = random.Random(first.name)
    for driver, interruptions in chance.sample(list(sweep.DRIVERS.items()), 5):
        for backend in "asyncio", "trio":
            block = first
            for _ in range(chance.randint(1, 2)):
                pair = chance.sample([block, chance.choice(BLOCKS)], 2)
                block = chance.choice(WRAPPERS)(pair[0] | pair[1])
            if sweep.fits(block, driver):
                plain, interruption = chance.random() < 0.5, chance.choice(interruptions)
                for at in chance.randint(1, 40), float("inf"):
                    arguments = block, driver, plain, interruption, at
                    anyio.run(sweep.attempt, *arguments, backend=backend)
