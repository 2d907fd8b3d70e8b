"""What a stage can learn, before it runs, about the stages around it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..extend import Node, Place
from ..extend.flows import INPUT, OUTPUT, Port, calls_in

if TYPE_CHECKING:
    from ..extend.checkpoints import Counting


def next_takes(place: Place, kind: type) -> bool:
    """Whether the stage on output 0 has asked for this special kind of record."""
    end = place.node and place.node.ends(OUTPUT)[0]
    if isinstance(end, Port) and end.node.call.declaration.resumes:
        end = end.node.outputs[0]
    return isinstance(end, Port) and kind in end.node.call.declaration.takes


def counting_before(place: Place) -> "Counting | None":
    """That of a checkpoint which feeds this stage."""
    end = place.node and place.node.inputs[0]
    return _counting(end.node) if isinstance(end, Port) else None


def counting_after(place: Place) -> "Counting | None":
    """That of a checkpoint which counts what comes of this stage's records."""
    return next(filter(None, map(_counting, downstream(place))), None)


def _counting(node: Node) -> "Counting | None":
    resumes = node.call.declaration.resumes
    return resumes(*node.call.args, **node.call.kwargs) if resumes else None


def is_given(place: Place, kind: type) -> bool:
    """Whether every stage that feeds this one declares that it writes this kind of record."""
    return place.node is not None and all(
        isinstance(end, Port) and kind in end.node.call.declaration.gives
        for end in place.node.ends(INPUT)
        if end is not None
    )


def maker_of_input(place: Place) -> Node | None:
    """The nearest stage before this one that does not just pass records on."""
    for node in upstream(place):
        kinds = [call.declaration for call in calls_in([node])]
        if not all(kind.selects or kind.merges or kind.inner or kind.hidden for kind in kinds):
            return node
    return None


def upstream(place: Place) -> Iterator[Node]:
    """Each stage from which records can come to this one, the nearest first."""
    return _reached(place, INPUT)


def downstream(place: Place) -> Iterator[Node]:
    """Each stage to which records can go from this one, the nearest first."""
    return _reached(place, OUTPUT)


def _reached(place: Place, side: str) -> Iterator[Node]:
    found: list[Node] = [place.node] if place.node else []
    seen = set(found)
    for node in found:
        for end in node.ends(side):
            if isinstance(end, Port) and end.node not in seen:
                seen.add(end.node)
                found.append(end.node)
                yield end.node
