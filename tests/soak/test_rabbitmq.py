"""RabbitMQ workers that are killed and stopped, while the broker is killed too."""

from shutil import which
from signal import SIGKILL, SIGTERM

import pytest
from support.killing import memory_through, workers
from support.processes import wait_until
from support.rabbitmq import running_rabbitmq

import pipeflow as pf
from pipeflow.stages import amqpwrite

RECORDS = 20_000

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated"),
]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with running_rabbitmq(which("rabbitmq-server"), tmp_path_factory.mktemp("broker")) as running:
        yield running


def fill(queue, count):
    (pf.source(range(count)) | pf.map(str) | amqpwrite(queue.broker.url, queue.name)).run_sync()


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_no_message_is_lost(broker, tmp_path, capsys, kind):
    queue = broker.queue(kind)
    fill(queue, RECORDS)
    with workers(
        tmp_path, f"amqpread(*{broker.url, queue.name}, backoff=0.05, timeout=120)"
    ) as crew:
        while len(crew.handled()) < 0.8 * RECORDS:
            crew.disturb(SIGKILL, SIGTERM)
            if crew.faults.total() == 2:
                broker.kill()
                broker.start()
                crew.faults["restarts of the broker"] += 1
        wait_until(lambda: len(crew.handled()) == RECORDS - 4 and queue.dead.ready() >= 4, 60)
        wait_until(lambda: not queue.ready())
        crew.stop()
    with capsys.disabled():
        print(crew.check(RECORDS, queue.dead.texts()))
    assert len(crew.faults) == 3


@pytest.mark.timeout(1800)
def test_memory_is_flat_with_a_backlog(broker, capsys):
    queue, count = broker.queue(**{"x-queue-mode": "lazy"}), 2_000_000
    fill(queue, count)
    early, late = memory_through(f"amqpread(*{broker.url, queue.name}, once=True)", count)
    with capsys.disabled():
        print(f"\n{early} MiB after a fifth, and {late} MiB at the end")
    assert late < 1.25 * early
