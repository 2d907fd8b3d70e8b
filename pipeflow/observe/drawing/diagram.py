"""A flow as boxes and arrows: what every drawing is made from."""

from collections import defaultdict
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from ...compose.pool.building import POOL
from ...compose.pool.recursion import CHILDREN, Recursion
from ...compose.pool.settings import PoolSettings
from ...graph.declaration import DISCARD
from ...graph.graph import Connector, Graph, Node, Port
from .._words import title


@dataclass(eq=False)
class Group:
    """Boxes that belong together, such as those of a pool."""

    title: str
    parent: "Group | None"


@dataclass(eq=False)
class Box:
    title: str
    group: Group | None = None


class End(NamedTuple):
    box: Box
    stream: int = 0


class Arrow(NamedTuple):
    source: End
    target: End
    runs: bool = False  # no link: the source runs a flow that starts at the target

    @property
    def caption(self) -> str:
        """The streams that it joins, unless both are primary."""
        ends = (("output", self.source.stream), ("input", self.target.stream))
        return "runs" if self.runs else " to ".join(f"{side} {n}" for side, n in ends if n)


@dataclass
class Diagram:
    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    loops: list[Box] = field(default_factory=list)  # where each unfinished `recurse` feeds back to

    def add(self, title: str, group: Group | None = None) -> Box:
        self.boxes.append(box := Box(title, group))
        return box

    def join(self, source: End | None, target: End | None, *, runs: bool = False) -> None:
        if source is not None and target is not None:
            self.arrows.append(Arrow(source, target, runs))


class Order:
    """The boxes in an order in which every arrow leads onwards, but those of `feedback`."""

    def __init__(self, diagram: Diagram) -> None:
        self.leaving: dict[Box, list[Arrow]] = defaultdict(list)
        self.entering: dict[Box, list[Arrow]] = defaultdict(list)
        for arrow in sorted(diagram.arrows, key=lambda arrow: (arrow.runs, arrow.source.stream)):
            self.leaving[arrow.source.box].append(arrow)
        for arrow in sorted(diagram.arrows, key=lambda arrow: arrow.target.stream):
            self.entering[arrow.target.box].append(arrow)
        self.feedback = self._find_feedback(diagram.boxes)
        self.boxes = self._sort(diagram.boxes)

    def onward(self, arrows: list[Arrow]) -> list[Arrow]:
        return [arrow for arrow in arrows if arrow not in self.feedback]

    def back(self, arrows: list[Arrow]) -> list[Arrow]:
        return [arrow for arrow in arrows if arrow in self.feedback]

    def _find_feedback(self, boxes: list[Box]) -> set[Arrow]:
        feedback: set[Arrow] = set()
        on_path: dict[Box, bool] = {}
        for start in sorted(boxes, key=lambda box: bool(self.entering[box])):
            path = [] if start in on_path else [(start, iter(self.leaving[start]))]
            while path:
                box, arrows = path[-1]
                arrow = next(arrows, None)
                on_path[box] = arrow is not None
                if arrow is None:
                    path.pop()
                elif arrow.target.box not in on_path:
                    path.append((arrow.target.box, iter(self.leaving[arrow.target.box])))
                elif on_path[arrow.target.box]:
                    feedback.add(arrow)
        return feedback

    def _sort(self, boxes: list[Box]) -> list[Box]:
        numbers = {box: number for number, box in enumerate(boxes)}
        awaited = {box: len(self.onward(self.entering[box])) for box in boxes}
        ready = [numbers[box] for box in boxes if not awaited[box]]
        ordered = []
        while ready:
            ordered.append(box := boxes[heappop(ready)])
            for arrow in self.onward(self.leaving[box]):
                awaited[arrow.target.box] -= 1
                if not awaited[arrow.target.box]:
                    heappush(ready, numbers[arrow.target.box])
        return ordered


def diagram_of(graph: Graph) -> Diagram:
    diagram = Diagram()
    _add_graph(diagram, graph, None, has_output=True)
    return diagram


def _add_graph(
    diagram: Diagram, graph: Graph, group: Group | None, *, has_output: bool
) -> tuple[End | None, End | None]:
    """Returns where records enter the graph's first pipeline, and where they leave it."""
    takers: dict[Node, Box] = {}
    givers: dict[Node, Box] = {}
    for node in graph.nodes:
        if node.call is DISCARD:
            continue
        if node.call.declaration is not POOL:
            takers[node] = givers[node] = _add_stage(diagram, node, group)
        else:
            leaves = has_output and graph.exit == Port(node, 0)
            # Last in a flow that is run for its effects, a pool has no collector.
            collects = _leads_on(node) or (leaves and group is not None)
            takers[node], givers[node] = _add_pool(
                diagram, node.call.args[0], group, collects=collects
            )
    for node in takers:
        for stream, end in enumerate(node.inputs):
            if isinstance(end, Connector):
                diagram.join(End(diagram.add(_connector(end), group)), End(takers[node], stream))
        for stream, end in enumerate(node.outputs):
            if isinstance(end, Connector):
                diagram.join(End(givers[node], stream), End(diagram.add(_connector(end), group)))
            elif end is not None and end.node in takers:
                diagram.join(End(givers[node], stream), End(takers[end.node], end.stream))

    def find(end: object, boxes: dict[Node, Box]) -> End | None:
        found = isinstance(end, Port) and end.node in boxes
        return End(boxes[end.node], end.stream) if isinstance(end, Port) and found else None

    return find(graph.entry, takers), find(graph.exit, givers)


def _add_stage(diagram: Diagram, node: Node, group: Group | None) -> Box:
    box = diagram.add(title(node), group)
    if node.call.declaration is CHILDREN:
        diagram.join(End(box, 1), End(diagram.loops.pop(), 1))
    inner = node.call.inner
    # `append literal x` says all that there is to say.
    if inner is not None and not all(part.name in node.name for part in inner.graph.nodes):
        first, arrows = len(diagram.boxes), len(diagram.arrows)
        _add_graph(diagram, inner.graph, Group(f"within {box.title}", group), has_output=True)
        fed = {arrow.target.box for arrow in diagram.arrows[arrows:]}
        starts = [each for each in diagram.boxes[first:] if each not in fed]
        diagram.join(End(box), End(starts[0] if starts else diagram.boxes[first]), runs=True)
    return box


def _add_pool(
    diagram: Diagram, plan: PoolSettings, outer: Group | None, *, collects: bool
) -> tuple[Box, Box]:
    """The first process in full and one box for all the others."""
    size = f"{plan.processes:,}" + (f" to {plan.limit:,}" if plan.limit > plan.processes else "")
    pool = Group(f"pool of {size} process{'es' if plan.limit > 1 else ''}", outer)
    is_loop = isinstance(plan.make_dealer, Recursion)
    first = deal = diagram.add("elastic" if is_loop else "deal", pool)
    if is_loop:
        diagram.loops.append(first)
        diagram.join(End(first), End(deal := diagram.add("deal", pool)))
    processes = [
        _add_graph(diagram, plan.flow.graph, Group("process 1", pool), has_output=collects)
    ]
    if plan.limit > 1:
        others = "process 2" if plan.limit == 2 else f"processes 2 to {plan.limit:,}"
        box = diagram.add(f"{others}, alike", pool)
        processes.append((End(box), End(box)))
    name = "collector, in order" if plan.ordered else "collector"
    last = diagram.add(name, pool) if collects else deal
    for number, (entry, results) in enumerate(processes):
        diagram.join(End(deal, number), entry)
        if collects:
            diagram.join(results, End(last, number + 1))
    return first, last


def _leads_on(node: Node) -> bool:
    end = node.outputs[0]
    return end is not None and not (isinstance(end, Port) and end.node.call is DISCARD)


def _connector(connector: Connector) -> str:
    stream = f".{connector.stream}" if connector.stream else ""
    return f"*.{connector.side or ''}{stream}:" if connector.side or stream else "*:"
