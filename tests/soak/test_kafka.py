"""Kafka workers that are killed, stopped and rebalanced; and a backlog of ten million."""

import subprocess
import sys
from signal import SIGKILL, SIGTERM

import pytest
from support.kafka import QUICK, running_kafka
from support.killing import memory_through, workers
from support.processes import wait_until

RECORDS = 20_000


@pytest.mark.timeout(400)
@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_no_record_is_lost(tmp_path, capsys, strategy):
    with running_kafka() as kafka:
        topic = kafka.topic(4)
        topic.add(*map(str, range(RECORDS)))
        config = QUICK | {"partition.assignment.strategy": strategy}
        operands = kafka.servers, topic.name, topic.group
        with workers(tmp_path, f"kafkaread(*{operands}, backoff=0.05, config={config})") as crew:
            while len(crew.handled()) < 0.8 * RECORDS:
                crew.disturb(SIGKILL, SIGTERM)
            wait_until(lambda: sum(topic.committed()) == RECORDS, 120)
        with capsys.disabled():
            print(crew.check(RECORDS, topic.dead.texts()))
    assert min(crew.faults.values()) >= 2


KILLED_BY_A_RECORD = """
import os, anyio, pipeflow as pf
from pipeflow.stages import kafkaread

async def work(record):
    await anyio.sleep(0.001)
    if record == "50":
        os._exit(9)
    print(record, flush=True)

source = kafkaread(*{operands}, once=True, config={config})
(source | pf.pool(pf.map(work), 8, ordered=False, on_error="isolate")).run_sync()
"""


@pytest.mark.timeout(200)
def test_a_record_that_kills_its_worker_becomes_the_only_dead_letter():
    with running_kafka() as kafka:
        topic, handled = kafka.topic(2), set()
        topic.add(*map(str, range(400)))
        operands = kafka.servers, topic.name, topic.group
        script = KILLED_BY_A_RECORD.format(operands=operands, config=QUICK)
        for _ in range(10):
            worker = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE)
            handled.update(map(int, worker.stdout.split()))
            if worker.returncode != 9:
                break
        assert (worker.returncode, topic.dead.texts()) == (0, ["50"])
        assert (handled, topic.committed()) == (set(range(400)) - {50}, [200, 200])


@pytest.mark.timeout(900)
def test_memory_is_flat_with_a_backlog_of_ten_million(capsys):
    count = 10_000_000
    with running_kafka() as kafka:
        topic = kafka.topic(50)  # and compressed, since the mock keeps 5 MB of each
        producer = kafka.producer(**{"compression.type": "lz4", "linger.ms": 200})
        for number in range(count):
            producer.produce(topic.name, b"fig", partition=number // 50_000 % 50)
            if number % 50_000 == 49_999:
                producer.flush()
        source = f"kafkaread(*{kafka.servers, topic.name, topic.group}, once=True)"
        early, late = memory_through(source, count)
    with capsys.disabled():
        print(f"\n{early} MiB after a fifth, and {late} MiB at the end")
    assert late < 1.25 * early
