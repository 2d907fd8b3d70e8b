"""A private RabbitMQ on loopback, in a folder of its own, and ways to look in."""

import os
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pika
from support.processes import wait_until

# Debian's rabbitmq-server on the path changes user, and works in the system's own folders.
_DEBIAN = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
_OPTIONS = "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false"
_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1}"


class RabbitMQ:
    def __init__(self, program, folder, ports, settings):
        self.port, self.tls_port, node_port, self._epmd_port = ports
        self.url = f"amqp://127.0.0.1:{self.port}"
        self.folder, self.process, self._epmd = folder, None, None
        self._program = _DEBIAN if program == "/usr/sbin/rabbitmq-server" else program
        lines = [f"listeners.tcp.1 = 127.0.0.1:{self.port}", *settings]
        (folder / "rabbitmq.conf").write_text("\n".join(lines).format(tls=self.tls_port) + "\n")
        (folder / "plugins").write_text("[].")
        self._environment = os.environ | {
            "HOME": str(folder),
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": "tests@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_OPTIONS} {_LOOPBACK}",
        }

    def _spawn(self, command):
        with (self.folder / "output").open("a") as output:
            return subprocess.Popen(
                command,
                env=self._environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def start(self):
        self._epmd = self._epmd or self._spawn(["epmd"])
        self.process = self._spawn([self._program])
        wait_until(self._answers, 120)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "output").read_text()
        with suppress(OSError, pika.exceptions.AMQPError):
            socket.create_connection(("127.0.0.1", self.port)).close()
            with self.channel():
                return True

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def close(self):
        self.kill()
        if self._epmd is not None:
            self._epmd.kill()
            self._epmd.wait()

    @contextmanager
    def channel(self):
        with pika.BlockingConnection(pika.URLParameters(self.url)) as connection:
            yield connection.channel()

    def queue(self, kind="classic", **arguments):
        name = f"jobs-{uuid.uuid4().hex[:8]}"
        with self.channel() as channel:
            channel.queue_declare(name, durable=True, arguments={"x-queue-type": kind} | arguments)
        return Queue(self, name)


class Queue:
    def __init__(self, broker, name):
        self.broker, self.name = broker, name

    @property
    def dead(self):
        return Queue(self.broker, f"{self.name}.dead")

    def add(self, *bodies, ids=False, **properties):
        with self.broker.channel() as channel:
            for number, body in enumerate(bodies, 1):
                if number == len(bodies):
                    channel.confirm_delivery()  # one for the last is one for all
                named = {"message_id": uuid.uuid4().hex} if ids else {}
                given = pika.BasicProperties(delivery_mode=2, **named | properties)
                channel.basic_publish("", self.name, body, given)

    def ready(self):
        """How many messages no consumer has."""
        with suppress(pika.exceptions.ChannelClosedByBroker), self.broker.channel() as channel:
            return channel.queue_declare(self.name, passive=True).method.message_count
        return 0

    def take(self):
        """Empty the queue. Gives each message's properties and body."""
        found = []
        with suppress(pika.exceptions.ChannelClosedByBroker), self.broker.channel() as channel:
            while (got := channel.basic_get(self.name, auto_ack=True))[0]:
                found.append(got[1:])
        return found

    def texts(self):
        return [body.decode() for _, body in self.take()]


@contextmanager
def running_rabbitmq(program, folder, *settings, ack_timeout=None):
    """`{tls}` in a setting stands for a second port."""
    with ExitStack() as stack:
        ports = []
        for _ in range(4):  # bound but not listening, so they stay ours while the broker is down
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            ports.append(reservation.getsockname()[1])
        timing = f"{{consumer_timeout, {ack_timeout}}}, {{channel_tick_interval, 200}}"
        (folder / "advanced.config").write_text(f"[{{rabbit, [{timing if ack_timeout else ''}]}}].")
        broker = RabbitMQ(program, folder, ports, settings)
        stack.callback(broker.close)
        broker.start()
        yield broker
