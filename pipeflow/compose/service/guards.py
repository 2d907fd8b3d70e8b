"""Rewrites a flow so that a stage which raises fails only the records in its own charge.

Each stage gets a supervisor of its own, called its guard. When the stage fails, its neighbours,
with their batches and their calls under way, notice nothing.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from ...flow import Flow
from ...graph.declaration import INPUT, OUTPUT, Call, Declaration, Delay
from ...graph.graph import Block, Connector, Element, Graph, Pipeline, Use
from ...graph.steps import Place, Placed, Work
from ...graph.traffic import Traffic
from ..supervision import OnError, keep_running


def guarded(flow: Flow[Any, Any], on_error: OnError) -> Flow[Any, Any]:
    """`on_error` hears of each failure after the receipts that it touched have failed."""
    return Flow(_pipelines(flow.pipelines, on_error), flow.stages)


def counted(graph: Graph) -> Iterator[Call]:
    """The calls of a guarded flow that count the records of the original flow's stages."""
    for node in graph.nodes:
        if not node.call.declaration.hidden:
            yield node.call
        if (inner := node.call.inner) is not None:
            yield from counted(inner.graph)


def _pipelines(pipelines: tuple[Pipeline, ...], on_error: OnError) -> tuple[Pipeline, ...]:
    return tuple(_pipeline(pipeline, on_error) for pipeline in pipelines)


def _pipeline(pipeline: Pipeline, on_error: OnError) -> Pipeline:
    elements: list[Element] = []
    for together, group in groupby(pipeline, _has_nothing_to_lose):
        if together:
            calls = [use.call for use in group if isinstance(use, Use) and use.call]
            elements.append(Use(_guard(calls, on_error)))
        else:
            elements += [_element(element, on_error) for element in group]
    return tuple(elements)


def _has_nothing_to_lose(element: Element) -> bool:
    """Such neighbours share a guard, so that they still fuse."""
    if not isinstance(element, Use) or element.call is None:
        return False
    is_plain = element.label is None and element.stream_id is None
    return is_plain and element.call.declaration.stateless and element.call.delay is Delay.NONE


def _element(element: Element, on_error: OnError) -> Element:
    if isinstance(element, Block):
        return replace(element, pipelines=_pipelines(element.pipelines, on_error))
    if not isinstance(element, Use) or (call := element.call) is None:
        return element
    if (own_way := call.declaration.guarded) is not None:
        return replace(element, call=own_way(call, guarded, on_error))
    return replace(element, call=_guard([call], on_error))


def _guard(calls: list[Call], on_error: OnError) -> Call:
    inner = Flow[Any, Any]((tuple(map(Use, calls)),))

    def choose(place: Place) -> Work[Any, Any]:
        # A source, or a stage such as `lookup`, has had records that would not come again.
        restarts = not (place.first or any(place.inputs[1:]) or place.stream_ids)
        flow = _connected(inner, place)
        for node in flow.graph.nodes:
            node.guard = place.node
        return partial(keep_running, flow=flow, on_error=on_error if restarts else None)

    declaration: Declaration = replace(
        calls[-1].declaration,
        function=lambda: Placed(choose),
        names=("guard",),
        is_factory=True,
        delay=calls[-1].delay if len(calls) == 1 else Delay.NONE,
        traffic=Traffic("wrapper", wraps=calls[0]) if len(calls) == 1 else None,
        stepped=True,
        stateless=False,
        hidden=True,
        inner=lambda: inner,
        needs=None,
        takes=calls[0].declaration.takes,
    )
    return Call(declaration, text=" | ".join(call.name for call in calls))


def _connected(inner: Flow[Any, Any], place: Place) -> Flow[Any, Any]:
    """`inner`, with a connector for each of its guard's streams."""
    *before, last = inner.pipelines[0]
    assert isinstance(last, Use)
    ids = {number: name for name, number in place.stream_ids.items()}
    label = object()
    return Flow(
        tuple(
            (
                *[Connector(INPUT, stream)] * place.inputs[stream],
                *before * (stream == 0),
                replace(last, label=label, stream_id=ids.get(stream)),
                *[Connector(OUTPUT, stream)] * place.outputs[stream],
            )
            for stream in range(place.streams)
        )
    )
