"""Faults that can be seen in a flow without running it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Final, Literal

from ...errors import SpecError
from ...flow import Flow, as_flow
from ...graph.declaration import DISCARD, Delay
from ...graph.graph import Connector, Graph, Node, Port
from .._words import listed, title
from .cure import MAX_STAGES, TRIALS, cure, cure_lines, rehearsals
from .cycles import describe
from .inlining import is_written_out, written_out
from .model import Rehearsal, Scenario
from .roles import is_guess, needs_input, pattern_of, scenario_of, traffic_of

Severity = Literal["error", "warning", "note"]
Kind = Literal["specification", "unconnected", "stall", "order"]

_DISPATCH_ORDERS: Final = 12
_RACES: Final = ("any", "juxtapose", "gate")


@dataclass(frozen=True)
class Finding:
    """An error stops the flow from starting. A note is no fault: it says what was assumed."""

    severity: Severity
    kind: Kind
    message: str
    details: tuple[str, ...] = ()
    text: str | None = field(default=None, repr=False)  # the specification, if there is one
    offset: int = 0

    def __str__(self) -> str:
        located = SpecError(self.message, self.text, self.offset)
        return "\n  ".join([f"{self.severity}: {located}", *self.details])


def check(flow: Flow[Any, Any] | str) -> list[Finding]:
    """Bad operands, unconnected streams, likely stalls, and order that is left to chance.

    No stage runs. The flow may be a part of a larger one: its two ends need no connection.
    """
    return list(dict.fromkeys(_findings(flow, rehearse=True)))


def error_finding(error: SpecError) -> Finding:
    return Finding("error", "specification", error.reason, (), error.text, error.offset)


def _about(node: Node, severity: Severity, kind: Kind, message: str, *details: str) -> Finding:
    message = f'"{title(node)}" {message}'
    return Finding(severity, kind, message, details, node.use.text, node.use.offset)


def _findings(flow: Flow[Any, Any] | str, *, rehearse: bool) -> Iterator[Finding]:
    try:
        flow = as_flow(flow).discarding()
        graph = flow.graph
    except SpecError as error:
        yield error_finding(error)
        return
    errors = []
    for node in graph.nodes:
        try:
            node.work()
        except SpecError as error:
            errors.append(error_finding(error))
    yield from errors
    if errors:
        return
    for node in graph.nodes:
        if node.call is not DISCARD:
            yield from _unconnected(node, graph)
        if (inner := node.call.inner) is not None:
            yield from _findings(inner, rehearse=not is_written_out(node))
    nodes = written_out(flow.pipelines) if rehearse else []
    joins = [node for node in nodes if any(node.inputs[1:])]
    if joins and len(nodes) > MAX_STAGES:
        reason = f"was not checked for stalls or order: the flow has over {MAX_STAGES} stages"
        yield _about(joins[0], "note", "stall", reason)
    elif joins:
        scenario = scenario_of(nodes)
        stalls = list(_stalls(scenario))
        yield from stalls or _races(scenario, joins)
        yield from _assumptions(joins)


def _unconnected(node: Node, graph: Graph) -> Iterator[Finding]:
    def warning(message: str, advice: str) -> Finding:
        return _about(node, "warning", "unconnected", message, advice)

    declaration, last = node.call.declaration, len(node.inputs) - 1
    is_entry = isinstance(graph.entry, Port) and graph.entry.node is node
    is_exit = isinstance(graph.exit, Port) and graph.exit.node is node
    if not any(node.inputs) and not is_entry and needs_input(node):
        yield warning(
            "gets no records: none of its inputs is connected",
            "Put a source, or the label of a stage that feeds it, in front of it.",
        )
    elif not (any(node.outputs) or is_exit or declaration.effects or declaration.outputs == 0):
        yield warning(
            "ends at once: none of its outputs is connected",
            "Follow it with a stage or a label; or with `hole`, to discard its records.",
        )
    elif pattern_of(node) == "juxtapose" and not any(node.inputs[1:] + node.outputs[1:]):
        # Other joins refuse to start without it.
        yield warning(
            "needs records on input 1, which is not connected",
            "Label it, and end another pipeline with that label.",
        )
    elif last and node.inputs[last] is None and node.outputs[last] is None and not is_exit:
        yield warning(
            f"has a stream {last} that is connected on neither side",
            "The last use of its label stands alone.",
        )
    elif not last and isinstance(node.use.label, str):
        yield warning(
            "has a label that is never used again, so it has no secondary stream",
            "Each further use of a label connects the stage's next stream.",
        )


def _stalls(scenario: Scenario) -> Iterator[Finding]:
    cycles = [rehearsal.stall() for rehearsal in rehearsals(scenario, {})]
    known = [cycle for cycle in cycles if cycle and not any(is_guess(w.node) for w in cycle)]
    if known:
        cycle = known[0]
        verdict = "is likely to stall" if len(known) == TRIALS else "can stall, on some data"
        details = [*describe(cycle), *cure_lines(cure(cycle, scenario))]
        yield _about(cycle[0].node, "warning", "stall", verdict, *details)


def _races(scenario: Scenario, joins: list[Node]) -> Iterator[Finding]:
    suspects = [node for node in joins if _may_race(node) and _order_shows(node)]
    for join in _varying(scenario, suspects):
        message = "takes its records in an order that depends on the dispatcher"
        yield _about(join, "warning", "order", message, *_why_unordered(join))


def _may_race(join: Node) -> bool:
    traffic = traffic_of(join.call)
    return traffic is not None and traffic.pattern in _RACES and not traffic.unordered


def _varying(scenario: Scenario, joins: list[Node]) -> list[Node]:
    """Those that, on the same data, choose differently under different dispatch orders."""
    steady = dict.fromkeys(joins)
    first_choices: dict[tuple[int, Node], list[int]] = {}
    for data, dispatch in product(range(3), range(_DISPATCH_ORDERS)):
        if steady and not (rehearsal := Rehearsal(scenario, {}, data, dispatch)).endless:
            for join in list(steady):
                choices = rehearsal.actors[join].choices
                if first_choices.setdefault((data, join), choices) != choices:
                    del steady[join]
    return [join for join in joins if join not in steady]


def _order_shows(join: Node) -> bool:
    """Whether the order of its output can be seen, and is not undone first, as by `sort`."""
    reached, seen = [join], {join}
    for node in reached:
        for end in node.outputs:
            if isinstance(end, Connector):
                return True
            if end is None or end.node in seen or _ignores_order(end):
                continue
            if end.node.call.declaration.effects or not any(end.node.outputs):
                return True
            seen.add(end.node)
            reached.append(end.node)
    return not any(join.outputs)


def _ignores_order(port: Port) -> bool:
    pattern = pattern_of(port.node)
    if port.stream:
        return pattern in ("deal", "lookup")  # requests for work; master records
    return pattern in ("sort", "sink") or (pattern == "count" and len(port.node.outputs) == 1)


def _branches(join: Node) -> tuple[list[Node], bool]:
    """The stages that feed just one of its inputs, and whether any feeds several."""
    feeds: dict[Node, int] = {}
    for end in join.inputs:
        reached = [end.node] if isinstance(end, Port) and end.node is not join else []
        seen = {join, *reached}
        for node in reached:
            feeds[node] = feeds.get(node, 0) + 1
            for before in node.inputs:
                if isinstance(before, Port) and before.node not in seen:
                    seen.add(before.node)
                    reached.append(before.node)
    own = [node for node, count in feeds.items() if count == 1]
    return own, len(own) < len(feeds)


def _why_unordered(join: Node) -> Iterator[str]:
    stages, share_a_source = _branches(join)
    delaying = [node for node in stages if node.delay not in (Delay.NONE, Delay.UNKNOWN)]
    if share_a_source and delaying:
        for node in delaying[:5]:
            yield f'"{title(node)}" {node.delay.value}, so others can overtake.'
    else:
        yield "Its inputs get records independently of one another."
    if pattern_of(join) == "any":
        undelayed = "keep delay off its branches, or " if share_a_source and delaying else ""
        yield f"If order matters, {undelayed}join with `fanin`, `gather` or `merge`."


def _assumptions(joins: list[Node]) -> Iterator[Finding]:
    for join in joins:
        stages, share_a_source = _branches(join)
        if share_a_source and is_guess(join):
            yield _about(join, "note", "stall", "was assumed to read whichever input has a record")
        silent = [node for node in stages if node.delay is Delay.UNKNOWN and any(node.inputs)]
        if share_a_source and silent and not is_guess(join):
            names = listed([f'"{title(node)}"' for node in silent[:5]])
            yield _about(
                join,
                "note",
                "order",
                f"was checked on the assumption that no record is delayed by {names}",
                "A stage can say so: @pf.stage(delay=pf.Delay.NONE).",
            )
