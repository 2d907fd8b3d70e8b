"""Killing the receiver and the relay while mail flows through them."""

import itertools
import random
import smtplib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from .processes import served, wait_until
from .smtp import STAMPS, entries, next_hop, pipeflow, reserved_port, text_of

MOST_MESSAGES = 200_000


def body_of(number):
    lines = 18_000 if number % 300 == 299 else random.Random(number).choice([1, 10, 60])
    return b"Subject: %d\r\n%b\r\n" % (number, STAMPS) + b".%060d\r\n" % number * lines


def recipients_of(number):
    return [["b@y.test"], ["c@z.test"], ["b@y.test", "c@z.test"]][number % 3]


class Load:
    """Clients that follow the receiver from port to port, and note what it acknowledges."""

    def __init__(self, pause):
        self.pause = pause
        self.port, self.acknowledged, self.done = None, [], threading.Event()
        self._numbers = itertools.count()

    def send(self):
        while not self.done.is_set() and len(self.acknowledged) < MOST_MESSAGES:
            try:
                with smtplib.SMTP("127.0.0.1", self.port, "me.test", timeout=30) as client:
                    while not self.done.is_set() and len(self.acknowledged) < MOST_MESSAGES:
                        number = next(self._numbers)
                        client.sendmail("a@x.test", recipients_of(number), body_of(number))
                        self.acknowledged += [(number, to) for to in recipients_of(number)]
                        self.done.wait(self.pause)
            except OSError:
                time.sleep(0.02)


def survive_kills(spool, kills, seed, routed, pause=0):
    """Returns each number and recipient acknowledged, and how often each arrived intact."""
    chance, load, arrived, mangled = random.Random(seed), Load(pause), Counter(), []
    stacks = {"receiver": ExitStack(), "relay": ExitStack()}
    running = {}

    def start(role):
        command = ["serve", "smtp", "--port", port] if role == "receiver" else relay
        options = ["--spool", spool, "--backend", chance.choice(["asyncio", "trio"])]
        running[role] = stacks[role].enter_context(served(*command, *options))

    def check_arrivals():
        for server in hop, other:
            while server.received:
                _, names, body = server.received.pop()
                number = int((text := text_of(body)).split()[1])
                arrived.update((number, to) for to in names)
                strayed = routed and names != ["b@y.test" if server is hop else "c@z.test"]
                if text != body_of(number) or strayed:
                    mangled.append(number)

    with (
        next_hop() as hop,
        next_hop() as other,
        reserved_port() as port,
        stacks["receiver"],
        stacks["relay"],
        ThreadPoolExecutor(4) as threads,
    ):
        load.port, relay = port, ["relay", "--to", hop.to]
        if routed:
            routes = spool.with_name("routes.toml")
            routes.write_text(f'[[route]]\ndomains = ["z.test"]\nto = ["{other.to}"]\n')
            relay += ["--routes", routes]
        start("receiver")
        start("relay")
        clients = [threads.submit(load.send) for _ in range(4)]
        try:
            for role in itertools.islice(itertools.cycle(stacks), kills):
                check_arrivals()
                before = len(load.acknowledged)
                wait_until(lambda before=before: hop.received and len(load.acknowledged) > before)
                time.sleep(chance.uniform(0, 0.15))
                running[role].process.kill()
                stacks[role].close()
                start(role)
        finally:
            load.done.set()
        for client in clients:
            client.result()
        assert [process.stop() for process in running.values()] == [0, 0]
        assert pipeflow(*relay, "--spool", spool, "--once").returncode == 0
        check_arrivals()
    assert (mangled, entries(spool), list(spool.glob("damaged-*"))) == ([], [], [])
    return set(load.acknowledged), arrived
