"""The manual's worker for NATS JetStream, on a real server."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import anyio
import nats
import pytest
from support.sockets import until

PAGE = Path(__file__).parents[2] / "docs" / "queue-workers.md"


@pytest.fixture
def url(program, tmp_path):
    command = [program("nats-server"), "-js", "-sd", tmp_path, "-a", "127.0.0.1", "-p", "-1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (line for line in server.stderr if "Listening for client" in line)
            yield f"nats://{next(lines).split()[-1]}"
        finally:
            server.kill()


@pytest.mark.backends("asyncio")  # as its client is
async def test_the_manual_s_worker_does_each_message_once_though_slow_or_failing(url):
    recipe, done, tried = {}, [], Counter()
    exec(re.search(r"# jetstream\.py\n(.*?)```", PAGE.read_text(), re.S)[1], recipe)

    async def handle(message):
        tried[number := int(message.data)] += 1
        await anyio.sleep(3 if number == 5 else 0)
        if number == 7 and tried[number] == 1:
            raise OSError("busy")
        done.append(number)

    async with await nats.connect(url) as connection:
        stream = connection.jetstream()
        await stream.add_stream(name="jobs", subjects=["jobs"])
        await stream.add_consumer("jobs", durable_name="workers", ack_wait=2.5)
        for number in range(500):
            await stream.publish("jobs", b"%d" % number)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(recipe["work"], url, handle)
            await until(lambda: len(done) == 500, 30)
            tasks.cancel_scope.cancel()
        state = await stream.consumer_info("jobs", "workers")
    assert sorted(done) == list(range(500))
    assert (tried.total(), state.num_pending, state.num_ack_pending) == (501, 0, 0)
