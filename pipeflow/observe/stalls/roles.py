"""How each pattern of traffic is played, in a rehearsal.

A stage that declares no `Traffic` is played from its delay and its kind of step. If it has several
streams, it is played as obligingly as can be, and is a guess.
"""

from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial
from itertools import cycle
from math import inf
from typing import Final

from ...errors import SpecError
from ...graph.declaration import Call, Delay
from ...graph.graph import Connector, Node, Port
from ...graph.steps import Expand, ExpandInParts, Select, Source, Step
from ...graph.traffic import Pattern, Traffic
from .model import Act, Actor, Role, Scenario, Token

RECORDS: Final = 10

# The outputs that one record is written to, in order.
Route = Callable[[Actor], Iterable[int]]


def scenario_of(nodes: Iterable[Node], pairing: Container[Node] = ()) -> Scenario:
    """`pairing` are stages that were seen to want a record on each input at once."""
    roles = {
        node: _together if node in pairing and is_guess(node) else _role(node) for node in nodes
    }
    fed = {
        Port(node, stream)
        for node in roles
        for stream, end in enumerate(node.inputs)
        if isinstance(end, Connector)
    }
    return Scenario(roles, frozenset(fed), _source, _sink)


def traffic_of(call: Call) -> Traffic | None:
    """What the stage declares, or what the one that it wraps does. None if that is unknown."""
    traffic, declaration = call.traffic, call.declaration
    if traffic is None:
        selects = declaration.stepped and declaration.outputs == 2 and declaration.inner is None
        return Traffic("either") if selects else None
    if traffic.pattern != "wrapper":
        return None if traffic.pattern == "subroutine" else traffic
    inner = traffic_of(traffic.wraps)
    return inner and replace(inner, swapped=inner.swapped != traffic.swapped)


def pattern_of(node: Node) -> Pattern | None:
    traffic = traffic_of(node.call)
    return None if traffic is None else traffic.pattern


def is_guess(node: Node) -> bool:
    """Whether we know too little of the stage to blame it."""
    return pattern_of(node) is None and any(node.inputs[1:] + node.outputs[1:])


def needs_input(node: Node) -> bool:
    """Whether the stage, where it stands, surely writes nothing but what comes of its input."""
    work, traffic = _work(node), traffic_of(node.call)
    if isinstance(work, Source):
        return False
    return isinstance(work, Step) if traffic is None else not traffic.originates


def _work(node: Node) -> object:
    try:
        return node.work()
    except SpecError:  # a file that has gone since the run began
        return None


def _role(node: Node) -> Role:
    if not any(node.inputs) and not needs_input(node):
        return _source
    if (traffic := traffic_of(node.call)) is not None:
        return partial(_as_declared, traffic=traffic)
    if any(node.inputs[1:]):
        return _merge_any
    work = _work(node)
    if isinstance(work, Select) or any(node.outputs[1:]):
        return partial(_filter, route=_to_either)
    return partial(
        _filter, route=_several if isinstance(work, Expand | ExpandInParts) else _straight
    )


def _as_declared(me: Actor, traffic: Traffic) -> Act[None]:
    me.traffic = traffic
    if traffic.swapped:
        me.outputs = {{0: 1, 1: 0}.get(stream, stream): end for stream, end in me.outputs.items()}
    yield from _ROLES[traffic.pattern](me)


# Where one record goes


def _straight(me: Actor) -> Iterable[int]:
    return [0]


def _several(me: Actor) -> Iterable[int]:
    return [0] * me.data.choice((1, 1, 2, 3))


def _to_either(me: Actor) -> Iterable[int]:
    return [me.data.randrange(2)]


def _to_each(me: Actor) -> Iterable[int]:
    return sorted(me.outputs, key=lambda stream: (stream < me.traffic.first, stream))


# One input


def _source(me: Actor) -> Act[None]:
    repeats_keys = me.data.randrange(2)
    for number in range(RECORDS):
        yield from me.write(Token(number // 3 if repeats_keys else number))


def _sink(me: Actor) -> Act[None]:
    while (yield from me.read()) is not None:
        pass


def _filter(me: Actor, route: Route = _straight, delay: Delay | None = None) -> Act[None]:
    delay = delay or me.node.delay
    if delay is Delay.MAYBE_ANY and route is _straight:
        return (yield from elastic(me))
    lag = {Delay.ONE: 1, Delay.SOME: me.data.randint(1, 2), Delay.ALL: RECORDS**3}.get(delay, 0)
    kept: deque[Token] = deque()
    while (me.is_wanted or not me.outputs) and (token := (yield from me.peek())) is not None:
        if delay in (Delay.MAYBE_ONE, Delay.MAYBE_ANY):
            me.consume()
        kept.append(token)
        if len(kept) > lag:
            yield from _write(me, kept.popleft(), route)
        if delay not in (Delay.MAYBE_ONE, Delay.MAYBE_ANY):
            me.consume()
    for token in kept:
        yield from _write(me, token, route)


def _write(me: Actor, token: Token, route: Route) -> Act[None]:
    for stream in route(me):
        yield from me.write(token, stream)


copy: Final[Role] = partial(_filter, delay=Delay.MAYBE_ONE)
buffer: Final[Role] = partial(_filter, delay=Delay.ALL)


def elastic(me: Actor) -> Act[None]:
    limit = me.traffic.count or inf
    queue: deque[Token] = deque()
    while me.connected(0):
        for stream in me.inputs:
            if len(queue) < limit and (token := me.offered(stream)) is not None:
                queue.append(token)
                me.consume(stream)
        if queue and me.outputs[0].token is None:
            me.offer(queue.popleft())
        reading = [stream for stream in me.inputs if not me.has_ended(stream)]
        if not (reading or queue):
            return
        if len(queue) >= limit or not any(map(me.offered, reading)):
            yield from me.wait(reading if len(queue) < limit else [], [0] if queue else [])


def _prefix(me: Actor) -> Act[None]:
    yield from me.write(Token(-1, via=-1))
    yield from _filter(me, delay=Delay.NONE)


def _count(me: Actor) -> Act[None]:
    passes = len(me.node.outputs) > 1 or me.traffic.swapped
    yield from _filter(me, delay=Delay.NONE) if passes else _sink(me)
    if passes:
        me.sever_output(0)
    yield from me.write(Token(RECORDS), int(passes))


def _switch(me: Actor) -> Act[None]:
    first, count = me.traffic.first, me.traffic.count
    count = me.data.randint(0, RECORDS - 2) if count is None else min(count, RECORDS - 3)
    for _ in range(count):
        if (token := (yield from me.peek())) is not None:
            yield from me.write(token, first)
            me.consume()
    me.sever_output(first)
    yield from _filter(me, lambda _: [1 - first])


def _switch_late(me: Actor) -> Act[None]:
    first = me.traffic.first
    kept: deque[Token] = deque()
    while (token := (yield from me.peek())) is not None:
        kept.append(token)
        if len(kept) > 2:
            yield from me.write(kept.popleft(), first)
        me.consume()
    me.sever_output(first)
    for token in kept:
        yield from me.write(token, 1 - first)


def _deal(me: Actor, by_data: bool = False) -> Act[None]:
    turns = cycle(range(len(me.node.outputs)))
    while (token := (yield from me.peek())) is not None:
        request = (yield from me.peek(1)) if 1 in me.inputs else token
        live = [stream for stream in sorted(me.outputs) if me.connected(stream)]
        if request is None or not live:
            return
        if 1 in me.inputs or by_data:
            # In the paper's graph, process n asks for work through input n of a merge.
            asks = 1 in me.inputs and request.via in live
            stream = request.via if asks else me.data.choice(live)
        else:
            stream = next(turn for turn in turns if turn in live)
        yield from me.write(token, stream)
        me.consume(1)
        me.consume()


# Several inputs


def _merge_any(me: Actor) -> Act[None]:
    while me.is_wanted and (stream := (yield from me.any_input())) is not None:
        token = yield from me.peek(stream)
        assert token is not None
        yield from me.write(token._replace(via=stream))
        me.consume(stream)


def _pass_all(me: Actor, stream: int) -> Act[None]:
    while me.is_wanted and (token := (yield from me.peek(stream))) is not None:
        yield from me.write(token)
        me.consume(stream)


def _drain(me: Actor) -> Act[None]:
    for name in me.traffic.order or sorted(me.inputs):
        yield from _pass_all(me, int(me.node.stream_ids.get(str(name), name)))


def _peek_all(me: Actor) -> Act[dict[int, Token]]:
    tokens = {}
    for stream in sorted(me.inputs):
        if (token := (yield from me.peek(stream))) is not None:
            tokens[stream] = token
    return tokens


def _together(me: Actor) -> Act[None]:
    """One record from each input makes one."""
    if len(me.inputs) < 2:
        return (yield from _filter(me))
    while me.is_wanted and (tokens := (yield from _peek_all(me))):
        yield from me.write(min(tokens.values()))
        for stream in tokens:
            me.consume(stream)


def _synchronise(me: Actor) -> Act[None]:
    while me.inputs and len(tokens := (yield from _peek_all(me))) == len(me.inputs):
        for stream, token in tokens.items():
            yield from me.write(token, stream)
        for stream in tokens:
            me.consume(stream)


def _gather(me: Actor) -> Act[None]:
    while me.is_wanted and not all(map(me.has_ended, me.inputs)):
        for stream in sorted(me.inputs):
            if (token := (yield from me.peek(stream))) is not None:
                yield from me.write(token)
                me.consume(stream)


def _merge_sorted(me: Actor) -> Act[None]:
    while me.is_wanted and (tokens := (yield from _peek_all(me))):
        stream = min(tokens, key=lambda n: tokens[n].rank)
        yield from me.write(tokens[stream])
        me.consume(stream)


def _collate(me: Actor) -> Act[None]:
    while me.is_wanted and (tokens := (yield from _peek_all(me))):
        # A master stays until a detail with a later key has come.
        stream = min(tokens, key=lambda n: (tokens[n].rank, -n))
        matched = len(tokens) == 2 and tokens[0].rank == tokens[1].rank
        yield from me.write(tokens[stream], 0 if matched else stream + 1)
        me.consume(stream)


def _lookup(me: Actor) -> Act[None]:
    while (yield from me.read(1)) is not None:
        pass
    while (stream := (yield from me.any_input())) is not None:
        if stream == 0 and (token := me.offered(0)) is not None:
            yield from _write(me, token, _to_either)
        me.consume(stream)
    me.sever_output(0)
    me.sever_output(1)
    yield from me.write(Token(RECORDS), 2)


def _juxtapose(me: Actor) -> Act[None]:
    """Input 0 is only remembered. Each of the others' records is written."""
    while me.is_wanted and (stream := (yield from me.any_input())) is not None:
        if stream and (token := me.offered(stream)) is not None:
            yield from me.write(token, stream - 1)
        me.consume(stream)


def _gate(me: Actor) -> Act[None]:
    while stream := (yield from me.any_input()):
        yield from _pass_across(me, stream)


def _dam(me: Actor) -> Act[None]:
    if (yield from me.peek()) is not None:
        while (stream := (yield from me.any_input())) is not None:
            yield from _pass_across(me, stream)


def _pass_across(me: Actor, stream: int) -> Act[None]:
    if (token := me.offered(stream)) is not None:
        yield from me.write(token, stream)
    me.consume(stream)


_ROLES: Final[dict[Pattern, Role]] = {
    "straight": _filter,
    "either": partial(_filter, route=_to_either),
    "each": partial(_filter, route=_to_each),
    "switch": _switch,
    "switch_late": _switch_late,
    "deal": _deal,
    "deal_by_data": partial(_deal, by_data=True),
    "prefix": _prefix,
    "count": _count,
    "sort": buffer,
    "sink": _sink,
    "copy": copy,
    "elastic": elastic,
    "any": _merge_any,
    "drain": _drain,
    "gather": _gather,
    "together": _together,
    "synchronise": _synchronise,
    "merge": _merge_sorted,
    "collate": _collate,
    "lookup": _lookup,
    "juxtapose": _juxtapose,
    "gate": _gate,
    "dam": _dam,
}
