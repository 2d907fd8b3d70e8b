"""A rehearsal of a graph's record flow, in which none of its stages runs.

Each stage is played by an `Actor`, which moves made-up records over lock-step links as a stage of
its kind would. Choices that depend on the data are drawn from one seed, and the dispatcher's from
another, so that each can be varied alone.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush
from random import Random
from typing import Final, NamedTuple, TypeVar

from ...core.states import State
from ...graph.graph import Node, Port
from ...graph.traffic import Traffic
from .cycles import Wait, find_cycle

T = TypeVar("T")
Act = Generator[None, None, T]
Role = Callable[["Actor"], Act[None]]

_STRAIGHT: Final = Traffic("straight")
_STEPS_PER_ACTOR: Final = 600  # past this, records are taken to be going round for ever


class Token(NamedTuple):
    rank: int  # its place in its source's order, which also serves as its key
    via: int = 0  # the input by which it last came to a merge


@dataclass(slots=True)
class _Link:
    producer: "Actor"
    output: int  # its number as the user sees it, although a wrapper may swap two
    consumer: "Actor"
    token: Token | None = None
    ended: bool = False
    severed: bool = False


class Actor:
    def __init__(self, rehearsal: "Rehearsal", node: Node, role: Role, data: Random) -> None:
        self.node = node
        self.data = data
        self.traffic = _STRAIGHT
        self.inputs: dict[int, _Link] = {}
        self.outputs: dict[int, _Link] = {}
        self.reading: list[int] = []
        self.writing: list[int] = []
        self.choices: list[int] = []  # the inputs that it took from, where any would do
        self.passed_early = False  # a record of its own was taken before its input had ended
        self.finished = self.queued = False
        self.script = role(self)
        self.rehearsal = rehearsal

    def offered(self, stream: int) -> Token | None:
        return self.inputs[stream].token if stream in self.inputs else None

    def has_ended(self, stream: int) -> bool:
        link = self.inputs.get(stream)
        return link is None or link.severed or (link.ended and link.token is None)

    def connected(self, stream: int) -> bool:
        link = self.outputs.get(stream)
        return link is not None and not (link.severed or link.ended)

    @property
    def is_wanted(self) -> bool:
        return self.node.call.declaration.effects or any(map(self.connected, self.outputs))

    def peek(self, stream: int = 0) -> Act[Token | None]:
        while self.offered(stream) is None and not self.has_ended(stream):
            yield from self.wait(reading=[stream])
        return self.offered(stream)

    def read(self, stream: int = 0) -> Act[Token | None]:
        token = yield from self.peek(stream)
        self.consume(stream)
        return token

    def consume(self, stream: int = 0) -> None:
        if self.offered(stream) is not None:
            link = self.inputs[stream]
            link.token = None
            link.producer.passed_early |= not link.producer.has_ended(0)
            self.rehearsal.wake(link.producer)

    def any_input(self) -> Act[int | None]:
        while live := [stream for stream in self.inputs if not self.has_ended(stream)]:
            if ready := [stream for stream in live if self.offered(stream) is not None]:
                self.choices.append(self.rehearsal.whim.choice(ready))
                return self.choices[-1]
            yield from self.wait(reading=live)
        return None

    def offer(self, token: Token, stream: int = 0) -> None:
        self.outputs[stream].token = token
        self.rehearsal.wake(self.outputs[stream].consumer)

    def write(self, token: Token, stream: int = 0) -> Act[None]:
        self.rehearsal.wake(self)  # another stage that can run may go first
        yield
        if self.connected(stream):
            self.offer(token, stream)
            while self.outputs[stream].token is not None:
                yield from self.wait(writing=[stream])

    def wait(self, reading: list[int] | None = None, writing: list[int] | None = None) -> Act[None]:
        self.reading, self.writing = reading or [], writing or []
        yield
        self.reading, self.writing = [], []

    def sever_output(self, stream: int) -> None:
        if stream in self.outputs:
            self.outputs[stream].ended = True
            self.rehearsal.wake(self.outputs[stream].consumer)

    def finish(self) -> None:
        self.finished = True
        for stream in self.outputs:
            self.sever_output(stream)
        for link in self.inputs.values():
            link.severed, link.token = True, None
            self.rehearsal.wake(link.producer)


@dataclass(frozen=True)
class Scenario:
    """The stages to rehearse, and the roles of what lies beyond them."""

    roles: Mapping[Node, Role]
    fed: frozenset[Port]  # the inputs that get records from outside
    source: Role
    sink: Role


class Rehearsal:
    """One rehearsal, played to its end. `slack` adds a role after some outputs."""

    def __init__(
        self, scenario: Scenario, slack: Mapping[Port, Role], data: int, dispatch: int
    ) -> None:
        self.whim = Random(dispatch)
        self._data = data
        self._ready: list[tuple[float, int, Actor]] = []
        self._priority: dict[Actor, tuple[float, int]] = {}
        self.actors = {node: self._add(node, role) for node, role in scenario.roles.items()}
        self.added: dict[Port, Actor] = {}
        for node, actor in self.actors.items():
            for stream, end in enumerate(node.outputs):
                producer, output = actor, stream
                if (port := Port(node, stream)) in slack:
                    producer = self.added[port] = self._add(node, slack[port])
                    _join(actor, stream, producer, output := 0)
                if isinstance(end, Port):
                    _join(producer, output, self.actors[end.node], end.stream)
                elif end is not None:
                    _join(producer, output, self._add(node, scenario.sink), 0)
                if Port(node, stream) in scenario.fed:
                    _join(self._add(node, scenario.source), 0, actor, stream)
        self.endless = not self._perform()

    def _add(self, node: Node, role: Role) -> Actor:
        # Stages that are written alike choose alike.
        actor = Actor(self, node, role, Random(f"{self._data} {node.name}"))
        self._priority[actor] = self.whim.random(), len(self._priority)
        self.wake(actor)
        return actor

    def wake(self, actor: Actor) -> None:
        if not (actor.queued or actor.finished):
            actor.queued = True
            heappush(self._ready, (*self._priority[actor], actor))

    def _perform(self) -> bool:
        for _ in range(_STEPS_PER_ACTOR * len(self._priority)):
            if not self._ready:
                return True
            actor = heappop(self._ready)[-1]
            actor.queued = False
            if not actor.finished and next(actor.script, True):
                actor.finish()
        return False

    def stall(self) -> list[Wait]:
        """The cycle in which it stalled, if it did."""
        waits = {
            actor: {
                actor.inputs[n].producer: Wait(actor.node, State.INPUT, n) for n in actor.reading
            }
            | {
                link.consumer: Wait(actor.node, State.OUTPUT, link.output)
                for link in (actor.outputs[n] for n in actor.writing)
            }
            for actor in self._priority
            if not (actor.finished or self.endless)
        }
        return [wait for _, wait in find_cycle(waits)]


def _join(producer: Actor, output: int, consumer: Actor, input: int) -> None:
    producer.outputs[output] = consumer.inputs[input] = _Link(producer, output, consumer)
