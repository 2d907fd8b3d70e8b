"""A checkpoint for a flow that begins with files, as `pipeflow run --checkpoint` gives it."""

import os
from collections.abc import Callable, Iterator
from inspect import unwrap
from itertools import takewhile
from typing import Any, TypeVar

from ...extend import CheckpointFile, Flow, Node, SpecError, as_flow
from ...extend.checkpoints import COUNT, Counting, line_from, skipping_keys
from ...extend.flows import Block, Element, Pipeline, Port, Use, call_of
from .bookmark import bookmarking
from .formats import from_csv, from_json
from .lines import FirstLine
from .stages import follow, getfiles, glob, read_file

B = TypeVar("B")


def checkpointed(
    flow: Flow[Any, B] | str, path: str | os.PathLike[str], *, complete: bool = False
) -> Flow[Any, B]:
    """`flow`, which begins with `<`, `glob` or `follow`, made to skip what is finished.

    The file at `path` keeps how many lines or rows of each file are finished. For a `glob` that no
    `getfiles` follows, it keeps the names that are. For `follow`, it keeps a place in the log.

    If a file that has just changed ends within a line, that line is left for the next run, and this
    one raises `StageError`. `complete` says that no file is still being written.
    """
    flow, path = as_flow(flow), os.fspath(path)
    entry = flow.graph.entry
    if not (isinstance(entry, Port) and _is(entry.node, read_file, glob, follow)):
        raise SpecError(
            "a checkpoint needs a pipeline that begins with <, glob or follow; "
            "in Python, pf.source has checkpoint="
        )
    first = entry.node
    if _is(first, follow):
        return _with_stage(flow, first, bookmarking(CheckpointFile(path, "a place in a log")))
    reader = first
    if _is(first, glob):
        readers = (n for n in takewhile(_only_computes, line_from(first)) if _is(n, getfiles))
        if (found := next(readers, None)) is None:
            return _with_stage(flow, first, skipping_keys(path, os.fspath))
        reader = found
    passed = _read_again(reader)
    by_file = reader is not first and all(map(_knows_files, passed[1:]))
    has_branches = any(map(_sets_rows_aside, passed))
    content = "a count for each file" if by_file else COUNT
    if has_branches:
        content += ", and of bad rows"
    file = CheckpointFile(path, content, accepts_count=not has_branches)
    counting = Counting(
        file,
        is_parsed=True,
        by_file=by_file,
        has_many_files=reader is not first,
        is_complete=complete,
    )
    return _with_stage(flow, passed[-1], counting.stage())


def _is(node: Node, *stages: Callable[..., object]) -> bool:
    return node.call.declaration.function in map(unwrap, stages)


def _only_computes(node: Node) -> bool:
    kind = node.call.declaration
    is_straight = not any(node.outputs[1:]) or _sets_rows_aside(node)
    return kind.in_specs and not kind.effects and is_straight


def _sets_rows_aside(node: Node) -> bool:
    has_way = any(node.outputs[1:]) or node.call.kwargs.get("errors") is not None
    return has_way and _is(node, from_csv, from_json)


def _read_again(reader: Node) -> list[Node]:
    """The stages before the checkpoint: up to the last that must see all of its input."""
    line = list(takewhile(_only_computes, line_from(reader)))
    while len(line) > 1 and not line[-1].call.is_positional:
        line.pop()
    return line or [reader]


def _knows_files(node: Node) -> bool:
    """Whether what it writes for one file does not depend on the others."""
    source = node.inputs[0]
    is_told = isinstance(source, Port) and FirstLine in source.node.call.declaration.gives
    return (is_told and FirstLine in node.call.declaration.takes) or not node.call.is_positional


def _with_stage(flow: Flow[Any, B], before: Node, stage: Flow[Any, Any]) -> Flow[Any, B]:
    def inserted(pipeline: Pipeline) -> Iterator[Element]:
        for element in pipeline:
            if isinstance(element, Block):
                element = Block(tuple(tuple(inserted(each)) for each in element.pipelines))
            yield element
            if element is before.use:
                yield Use(call_of(stage))

    return Flow(tuple(tuple(inserted(pipeline)) for pipeline in flow.pipelines), flow.stages)
