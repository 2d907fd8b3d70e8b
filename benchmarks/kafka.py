"""Kafka

Each record is a JSON order of about 100 bytes, in one of 8 partitions of librdkafka's mock cluster,
which is in another process. A consumer decodes it, adds it to a total and commits it. It is timed
from its first record to its last, by the CPU time of all its threads. All have confluent-kafka with
the same fetch settings, and no logging. FastStream takes batches of 1,000, and by default commits
them before they are handled. Quix Streams has orjson.

The slow handler waits 10 ms, the orders have 1,000 keys, each key's must stay in order, and it is
timed by the clock. FastStream's best safe setting is a consumer for each partition, committing
after each record. Quix Streams handles one record at a time in a process.
"""

import asyncio
import sys
import tempfile
import time
import uuid
from functools import partial

import uvloop

from .brokers import UNIT, Till, in_own_process, order, serve
from .harness import Figure, compare

MANY, PARTITIONS, KEYS, BATCH = 200_000, 8, 1000, 1000
HANDLER_SECONDS = 0.01
FETCHING = {"fetch.queue.backoff.ms": 10, "queued.max.messages.kbytes": 16_384}
FASTSTREAM, QUIX = "FastStream, batch=True", "Quix Streams"
FASTSTREAM_OPTIONS = {
    "logger": None,
    "apply_types": False,
    "allow_auto_create_topics": False,
    "config": FETCHING,
}


def run():
    from support.kafka import running_kafka

    with running_kafka() as kafka:

        def filled(count):
            topic, producer = kafka.topic(PARTITIONS), kafka.producer()
            for number in range(count):
                key = number % KEYS
                producer.produce(topic.name, order(number), b"%d" % key, key % PARTITIONS)
                if number % 50_000 == 0:
                    producer.flush()
            producer.flush()
            return lambda role: in_own_process(__name__, role, kafka.servers, topic.name, count)

        many = filled(MANY)
        peers = {FASTSTREAM: partial(many, "faststream"), QUIX: partial(many, "quix")}
        yield from compare(
            "Consume and commit",
            partial(many, "pipeflow"),
            peers,
            unit=UNIT,
            goals=dict.fromkeys(peers, 1.2),
        )
        for work, role in ("on trio", "pipeflow-trio"), ("through a pool of 16", "pipeflow-pool"):
            yield Figure(f"Consume and commit, {work}", f"{many(role):,.0f} {UNIT}")
        peers = {
            "FastStream, a consumer for each partition": partial(filled(2000), "faststream-slow"),
            QUIX: partial(filled(200), "quix-slow"),
        }
        yield from compare(
            "A handler of 10 ms, with each key in order",
            partial(filled(50_000), "pipeflow-slow"),
            peers,
            goals=dict.fromkeys(peers, 10),
            rounds=1,
        )


class SlowHandler:
    def __init__(self, till):
        self._till, self._latest = till, {}

    def note(self, order):
        key = order["id"] % KEYS
        assert order["id"] > self._latest.get(key, -1), "a key's order was not kept"
        self._latest[key] = order["id"]
        self._till.add(order)

    async def handle(self, order):
        await asyncio.sleep(HANDLER_SECONDS)
        self.note(order)


def with_pipeflow(servers, topic, group, till, *, shape="map"):
    import pipeflow as pf
    from pipeflow.stages.kafka import kafkaread

    async def add(order):
        till.add(order)

    slow = pf.map(SlowHandler(till).handle)
    work = {
        "pool": pf.pool(pf.map(add), 16, ordered=False),
        "slow": pf.pool(slow, 512, ordered=False, key=lambda order: order["id"] % KEYS),
    }.get(shape, pf.map(till.add))
    flow = kafkaread(servers, topic, group, codec="json", once=True, config=FETCHING) | work
    flow.run_sync(backend="trio") if shape == "trio" else uvloop.run(flow.run())


def with_faststream(servers, topic, group, till):
    from faststream.confluent import KafkaBroker

    broker = KafkaBroker(servers, **FASTSTREAM_OPTIONS)
    options = {"batch": True, "max_records": BATCH, "no_reply": True}

    @broker.subscriber(topic, group_id=group, auto_offset_reset="earliest", **options)
    async def handle(orders):
        for each in orders:
            till.add(each)

    serve(broker, till)


def with_slow_faststream(servers, topic, group, till):
    from faststream import AckPolicy
    from faststream.confluent import KafkaBroker, TopicPartition

    broker = KafkaBroker(servers, **FASTSTREAM_OPTIONS)
    handler = SlowHandler(till)
    for number in range(PARTITIONS):

        @broker.subscriber(
            partitions=[TopicPartition(topic, number)],
            group_id=group,
            auto_offset_reset="earliest",
            ack_policy=AckPolicy.ACK,
            no_reply=True,
        )
        async def handle(order):
            await handler.handle(order)

    serve(broker, till)


def with_quix(servers, topic, group, till, *, slow=False):
    from quixstreams import Application
    from quixstreams.models import TopicAdmin, TopicConfig, TopicManager

    class Admin(TopicAdmin):
        def inspect_topics(self, topic_names, timeout=30):
            """The mock cannot describe a topic's settings, which Quix asks for at its start."""
            return dict.fromkeys(topic_names, TopicConfig(PARTITIONS, 1))

    def handle_slowly(order):
        time.sleep(HANDLER_SECONDS)
        handler.note(order)

    handler = SlowHandler(till)
    with tempfile.TemporaryDirectory() as state:
        app = Application(
            servers,
            consumer_group=group,
            auto_offset_reset="earliest",
            consumer_extra_config=FETCHING,
            state_dir=state,
            loglevel=None,
            auto_create_topics=False,
            topic_manager=TopicManager(Admin(servers), group, auto_create_topics=False),
        )
        app.dataframe(app.topic(topic)).update(handle_slowly if slow else till.add)
        till.on_done = app.stop
        app.run()


CONSUMERS = {
    "pipeflow": with_pipeflow,
    **{f"pipeflow-{each}": partial(with_pipeflow, shape=each) for each in ("trio", "pool", "slow")},
    "faststream": with_faststream,
    "faststream-slow": with_slow_faststream,
    "quix": with_quix,
    "quix-slow": partial(with_quix, slow=True),
}

if __name__ == "__main__":
    role, servers, topic, count = sys.argv[1:]
    till = Till(int(count), time.perf_counter if role.endswith("slow") else time.process_time)
    CONSUMERS[role](servers, topic, uuid.uuid4().hex, till)
    print(till.rate)
