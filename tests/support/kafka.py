"""A Kafka cluster: librdkafka's mock, or the real one that PIPEFLOW_TEST_KAFKA names."""

import ctypes
import os
import uuid
from contextlib import contextmanager

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition, cimpl
from confluent_kafka.admin import AdminClient, NewTopic

PRODUCE, FETCH, OFFSET_COMMIT, HEARTBEAT = 0, 1, 8, 12  # the protocol's numbers for its requests
# A mock's rebalance lasts for a session, less one second. A real broker wants at least six.
IS_REAL = bool(os.environ.get("PIPEFLOW_TEST_KAFKA"))
QUICK = {
    "session.timeout.ms": 6000 if IS_REAL else 1500,
    "heartbeat.interval.ms": 100,
    "fetch.wait.max.ms": 20,
    "reconnect.backoff.max.ms": 200,
}


class Mock:
    """confluent-kafka's wheel has the mock cluster, but offers it only to C."""

    def __init__(self):
        self._library = library = ctypes.CDLL(cimpl.__file__)
        for name in "conf_new", "new", "mock_cluster_new":
            getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        settings = ctypes.c_void_p(library.rd_kafka_conf_new())
        library.rd_kafka_conf_set(settings, b"log_level", b"0", None, 0)
        self._owner = ctypes.c_void_p(library.rd_kafka_new(0, settings, None, 0))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._owner, 1))
        self.servers = self.call("cluster_bootstraps").decode()
        self.call("group_initial_rebalance_delay_ms", 0)

    def call(self, name, *arguments):
        return getattr(self._library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)

    def refuse(self, request, *errors):
        """Answer the next requests of this kind with these errors."""
        codes = (ctypes.c_int * len(errors))(*(getattr(KafkaError, name) for name in errors))
        self.call("push_request_errors_array", request, ctypes.c_size_t(len(errors)), codes)

    def close(self):
        self.call("cluster_destroy")
        self._library.rd_kafka_destroy(self._owner)


class Kafka:
    def __init__(self, servers, mock=None):
        self.servers, self.mock = servers, mock
        self._settings = {"bootstrap.servers": servers, "log_level": 0}

    def topic(self, partitions=1):
        """A new topic, with one for its dead letters."""
        name = f"jobs-{uuid.uuid4().hex[:8]}"
        for each, count in (name, partitions), (f"{name}.dead", 1):
            if self.mock:
                self.mock.call("topic_create", each.encode(), count, 1)
            else:
                admin = AdminClient(self._settings)
                admin.create_topics([NewTopic(each, count)])[each].result()
        return Topic(self, name, partitions)

    def producer(self, **settings):
        return Producer(self._settings | settings)

    @contextmanager
    def consumer(self, group):
        settings = {"group.id": group, "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer(self._settings | settings | {"fetch.wait.max.ms": 10})
        try:
            yield consumer
        finally:
            consumer.close()


class Topic:
    def __init__(self, kafka, name, partitions):
        self.kafka, self.name, self.partitions = kafka, name, partitions
        self.group = f"{name}-readers"

    @property
    def dead(self):
        return Topic(self.kafka, f"{self.name}.dead", 1)

    def add(self, *values, key=lambda value: None, **options):
        producer = self.kafka.producer()
        for number, value in enumerate(values):
            where = {} if key(value) else {"partition": number % self.partitions}
            producer.produce(self.name, value, key(value), **where | options)
        assert producer.flush(30) == 0

    def _all(self, offset=-1001):
        return [TopicPartition(self.name, number, offset) for number in range(self.partitions)]

    def records(self):
        found, ended = [], 0
        with self.kafka.consumer("onlookers") as consumer:
            consumer.assign(self._all(0))
            while ended < self.partitions:
                for message in consumer.consume(10_000, 0.01):
                    ended += bool(message.error())
                    found += [] if message.error() else [message]
        return found

    def texts(self):
        return [record.value().decode() for record in self.records()]

    def committed(self):
        with self.kafka.consumer(self.group) as consumer:
            return [max(each.offset, 0) for each in consumer.committed(self._all(), 30)]


@contextmanager
def running_kafka():
    if IS_REAL:
        yield Kafka(os.environ["PIPEFLOW_TEST_KAFKA"])
        return
    mock = Mock()
    try:
        yield Kafka(mock.servers, mock)
    finally:
        mock.close()
