"""RabbitMQ

Each message is a persistent JSON order of about 100 bytes, in a classic queue. A consumer decodes
it, adds it to a total and acknowledges it. It is timed from its first message to its last, by the
CPU time of all its threads. FastStream has uvloop, no logging and a prefetch count of 1,000. The
pika loop acknowledges 500 messages at a time, and recovers nothing.
"""

import json
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from shutil import which

import uvloop

from .brokers import UNIT, Till, in_own_process, order, serve
from .harness import Figure, compare

MANY, FEW = 30_000, 10_000
BY_HAND = "pika, batched by hand"

warnings.filterwarnings("ignore", "BlockingConnection is deprecated")


def run():
    from support.rabbitmq import running_rabbitmq

    with (
        tempfile.TemporaryDirectory() as folder,
        running_rabbitmq(which("rabbitmq-server"), Path(folder)) as broker,
    ):

        def consume(role, count=MANY):
            queue = broker.queue()
            queue.add(*map(order, range(count)), content_type="application/json")
            rate = in_own_process(__name__, role, broker.url, queue.name, count)
            assert queue.ready() == 0
            return rate

        yield from compare(
            "Consume and acknowledge",
            partial(consume, "pipeflow"),
            {"FastStream": partial(consume, "faststream", FEW), BY_HAND: partial(consume, "pika")},
            unit=UNIT,
            goals={"FastStream": 5},
        )
        for work, role in ("on trio", "pipeflow-trio"), ("through a pool of 16", "pipeflow-pool"):
            yield Figure(f"Consume and acknowledge, {work}", f"{consume(role):,.0f} {UNIT}")


def with_pipeflow(url, queue, till, *, shape="map"):
    import pipeflow as pf
    from pipeflow.stages.amqp import amqpread

    async def add(order):
        till.add(order)

    work = pf.pool(pf.map(add), 16, ordered=False) if shape == "pool" else pf.map(till.add)
    flow = amqpread(url, queue, codec="json", once=True) | work
    flow.run_sync(backend="trio") if shape == "trio" else uvloop.run(flow.run())


def with_faststream(url, queue, till):
    from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

    channel = Channel(prefetch_count=1000)
    broker = RabbitBroker(url, logger=None, apply_types=False, default_channel=channel)

    @broker.subscriber(RabbitQueue(queue, declare=False), no_reply=True)
    async def handle(order):
        till.add(order)

    serve(broker, till)


def with_pika(url, queue, till):
    import pika

    def handle(channel, method, _properties, body):
        till.add(json.loads(body.decode()))
        if till.left % 500 == 0:
            channel.basic_ack(method.delivery_tag, multiple=True)

    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        till.on_done = channel.stop_consuming
        channel.basic_qos(prefetch_count=2000)
        channel.basic_consume(queue, handle)
        channel.start_consuming()


CONSUMERS = {
    "pipeflow": with_pipeflow,
    **{f"pipeflow-{each}": partial(with_pipeflow, shape=each) for each in ("trio", "pool")},
    "faststream": with_faststream,
    "pika": with_pika,
}

if __name__ == "__main__":
    role, url, queue, count = sys.argv[1:]
    till = Till(int(count))
    CONSUMERS[role](url, queue, till)
    print(till.rate)
