"""Which neighbouring stages can run as one loop.

A run has one way in and one way out, so from outside it behaves like a single stage that does not
delay the record. A selection whose branches meet again at a merge is still such a run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from ..graph.graph import End, Node, Port
from ..graph.steps import (
    Expand,
    ExpandInParts,
    Fold,
    Map,
    Primed,
    Regroup,
    Select,
    Sink,
    Source,
    Step,
    Work,
)

# Python limits how deeply loops and blocks may nest.
_MAX_LOOPS: Final = 8
_MAX_TESTS: Final = 40

_FOLLOWERS: Final = Map, Select, Expand, ExpandInParts, Sink
_STEPS: Final = Source, *_FOLLOWERS

Works = dict[Node, Work[Any, Any]]


@dataclass
class Member:
    node: Node
    work: Work[Any, Any]
    # For a selection with two outputs: what follows on each, and the merge if they end it.
    branches: "tuple[list[Member], list[Member]] | None" = None
    merge: Node | None = None

    @property
    def last_node(self) -> Node:
        return self.merge or self.node

    def nodes(self) -> Iterator[Node]:
        yield self.node
        for branch in self.branches or ():
            for member in branch:
                yield from member.nodes()
        if self.merge is not None:
            yield self.merge


def find_runs(works: Works, *, fuse: bool) -> Iterator[list[Member] | Node]:
    """Every node once: in a run, or alone if it needs a coroutine of its own."""
    free = dict(works)
    for node in works:
        if node not in free:
            continue
        run = _run_from(node, free, works) if fuse else _single(node, free)
        for member in run:
            for taken in member.nodes():
                del free[taken]
        if not run:
            del free[node]
        yield run or node


def _single(node: Node, free: Works) -> list[Member]:
    work = free[node]
    fits = isinstance(work, _STEPS) and not isinstance(work, Primed) and _is_straight(node)
    return [Member(node, work)] if fits else []


def _run_from(node: Node, free: Works, works: Works) -> list[Member]:
    run: list[Member] = []
    seen: set[Node] = set()
    loops = tests = 0
    has_receipts = False
    end: End | None = Port(node, 0)
    while isinstance(end, Port) and end.stream == 0 and end.node in free and end.node not in seen:
        node, work = end.node, free[end.node]
        member = Member(node, work)
        # Behind a source, other kinds of step take it that there are no receipts.
        if has_receipts and type(work) not in (Map, Select, Expand, ExpandInParts):
            break
        has_receipts |= isinstance(work, Select) and work.gives_receipts
        if isinstance(work, Select) and not _is_straight(node):
            if work.open or _fork(member, free, seen, 0) is None or member.merge is None:
                break
        elif isinstance(work, Primed):
            is_only = not any(isinstance(earlier.work, Primed) for earlier in run)
            if not (run and is_only and _is_fed_by_sources(node, run, works)):
                break
        elif not _is_straight(node):
            break
        elif isinstance(work, (Fold, Regroup)):
            # Behind a source there are no receipts to tell apart.
            if not run or not isinstance(run[0].work, Source):
                break
            # Ending the loop early must not flush what comes before.
            ends = isinstance(work, Regroup) and work.ends
            if ends and any(isinstance(earlier.work, Fold | Regroup) for earlier in run):
                break
        elif not isinstance(work, _FOLLOWERS if run else _STEPS):
            break
        loops += isinstance(work, (Expand, Regroup)) + (getattr(work, "open", None) is not None)
        loops += 3 * isinstance(work, ExpandInParts)
        tests += isinstance(work, Select)
        if loops > _MAX_LOOPS or tests > _MAX_TESTS:
            break
        run.append(member)
        seen.update(member.nodes())
        end = None if isinstance(work, Sink) else member.last_node.outputs[0]
    return run


def _fork(member: Member, free: Works, seen: set[Node], depth: int) -> tuple[Node, int] | None:
    """Fill in the branches of `member`. Returns their merge, and how many of them reach it."""
    if len(member.node.outputs) != 2 or member.node.inputs[1] is not None:
        return None
    seen = seen | {member.node}
    first, second = (_branch(end, free, seen, depth + 1) for end in member.node.outputs)
    if first is None or second is None or first[1] is not second[1]:
        return None
    merge, arrivals = first[1], first[2] + second[2]
    member.branches = first[0], second[0]
    if arrivals == sum(map(bool, merge.inputs)) and not any(merge.outputs[1:]):
        member.merge = merge
    return merge, arrivals


def _branch(
    end: End | None, free: Works, seen: set[Node], depth: int
) -> tuple[list[Member], Node, int] | None:
    members: list[Member] = []
    while isinstance(end, Port) and end.node in free and end.node not in seen:
        node, work = end.node, free[end.node]
        if node.call.declaration.merges:
            return members, node, 1
        depth += isinstance(work, Select)
        if end.stream or not isinstance(work, Map | Select) or depth > _MAX_TESTS // 2:
            return None
        if work.open is not None:
            return None
        members.append(member := Member(node, work))
        if not _is_straight(node):
            joined = _fork(member, free, seen, depth) if isinstance(work, Select) else None
            if joined is None:
                return None
            if member.merge is None:
                return members, *joined
        seen = seen.union(member.nodes())
        end = member.last_node.outputs[0]
    return None


def _is_fed_by_sources(node: Node, run: list[Member], works: Works) -> bool:
    """Whether input 0 comes from the run's source, and input 1 through steps from another."""
    end = node.inputs[1]
    for _ in works:  # a bound, as the way back may be a loop
        if not isinstance(end, Port) or not _is_straight(end.node):
            break
        if isinstance(works[end.node], Source):
            return isinstance(run[0].work, Source)
        end = end.node.inputs[0] if isinstance(works[end.node], Step) else None
    return False


def _is_straight(node: Node) -> bool:
    return len(node.inputs) == 1 or not (any(node.inputs[1:]) or any(node.outputs[1:]))
