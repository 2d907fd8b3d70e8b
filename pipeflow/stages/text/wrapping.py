"""Stages that run another stage, and change what it sees or where its records go."""

from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, TypeVar

from ...extend import (
    IO,
    Delay,
    EndOfFile,
    Flow,
    Map,
    Place,
    Placed,
    Scanner,
    Select,
    Sink,
    Traffic,
    Work,
    builtin,
    declaration_of,
)
from ...extend.flows import OUTPUT, Call, Label, call_of, flow_of
from ...extend.operands import Code, RangeLike, as_range, read_range
from ..streams.routing import connector
from .text_only import OnText, for_text
from .two_outputs import Cut, Outputs, Test, as_stage, pass_the_rest, replaced_by, switch

A = TypeVar("A")
B = TypeVar("B")


def _stage_operand(scanner: Scanner) -> dict[str, Any]:
    return {"stage": flow_of(scanner.registry.read_stage(scanner))}


def _inner(stage: Flow[Any, Any] | str, *args: Any, **options: Any) -> Flow[Any, Any]:
    return flow_of(call_of(stage))


def _delay(stage: Flow[Any, Any] | str, *args: Any, **options: Any) -> Delay:
    return call_of(stage).delay


def _traffic(
    stage: Flow[Any, Any] | str, *args: Any, swapped: bool = False, **options: Any
) -> Traffic:
    return Traffic("wrapper", wraps=call_of(stage), swapped=swapped)


def _two_way(stage: Flow[Any, Any] | str, anycase: bool) -> Call:
    call = call_of(stage)
    if call.declaration.outputs in (0, 1) or call.declaration.inputs == 0:
        raise ValueError(f'"{call.declaration.name}" is not a stage with two outputs')
    if not anycase:
        return call
    if call.declaration is declaration_of(casei):
        return call
    if "anycase" in signature(call.declaration.function).parameters:
        return replace(call, kwargs={**call.kwargs, "anycase": True})

    def upper(operand: Any) -> Any:
        return operand.upper() if isinstance(operand, str) else operand

    kwargs = {name: upper(operand) for name, operand in call.kwargs.items()}
    return replace(call, args=tuple(map(upper, call.args)), kwargs=kwargs)


def _as_test(work: Work[Any, Any], place: Place) -> Test[Any] | None:
    """The plain test that a stage amounts to, if it does. That can be fused."""
    while isinstance(work, Placed):
        work = work.choose(replace(place, inputs=(True, False), outputs=(True, True)))
    return work.function if isinstance(work, Select) and not work.awaits else None


@builtin(
    "NOT",
    inputs=None,
    outputs=None,
    operands=_stage_operand,
    delay=_delay,
    inner=_inner,
    traffic=partial(_traffic, swapped=True),
)
def not_(stage: Flow[A, B] | str, *, anycase: bool = False) -> Placed[A, B]:
    """Run a stage with its outputs 0 and 1 exchanged.

    Syntax:
        NOT stage

    Example:
        literal grapefruit| not chop 5
        => fruit
    """
    call = _two_way(stage, anycase)

    def choose(place: Place) -> Work[Any, Any]:
        work = call.work()
        if not any(place.inputs[1:] + place.outputs[2:]):
            cut = work.work if isinstance(work, OnText) else None
            if isinstance(cut, Cut) and not any(place.outputs[1:]):
                return OnText(Map(cut.tail))
            if test := _as_test(work, place):
                code = Code()
                return Select(code.function(f"not {code.call(test)}"))
        inner, pipelines = Label[Any, Any](call), []
        for stream in range(max(place.streams, 2)):
            pipeline: Flow[Any, Any] = inner
            if any(place.inputs[stream : stream + 1]):
                pipeline = connector(stream) | pipeline
            output = stream if stream > 1 else 1 - stream
            if any(place.outputs[output : output + 1]):
                pipeline |= connector(output)
            pipelines.append(pipeline)
        return replaced_by(pipelines)

    return Placed(choose)


class _View(str):
    """What a stage is shown of a record. A selection passes it on, and so the record too."""

    __slots__ = ("record",)

    record: str


def _seeing(call: Call, within: RangeLike | None, anycase: bool, reverse: bool) -> Placed[str, str]:
    part = as_range(within)

    def view(code: Code) -> str:
        return (
            part.expression(code) + (".upper()" if anycase else "") + ("[::-1]" if reverse else "")
        )

    shown = Code()
    show = shown.function(view(shown))

    def wrap(record: str) -> _View:
        seen = _View(show(record))
        seen.record = record
        return seen

    def unwrap(seen: object) -> str:
        if not isinstance(seen, _View):
            raise TypeError(f'"{call.name}" changes records, so it is not a selection stage')
        return seen.record

    def choose(place: Place) -> Work[str, str]:
        if test := _as_test(call.work(), place):
            code = Code()
            return Select(code.function(f"{code.constant(test)}({view(code)})"))
        inner = Label[Any, Any](call)
        pipelines = [connector(0) | as_stage("zone", lambda: Map(wrap)) | inner, inner]
        for stream, connected in enumerate(place.outputs[:2]):
            if connected:
                pipelines[stream] |= as_stage("zone", lambda: Map(unwrap)) | connector(stream)
        return replaced_by(pipelines)

    return Placed(choose)


def _read_view(scanner: Scanner) -> dict[str, Any]:
    return {"reverse": bool(scanner.keyword("REVERSE")), **_stage_operand(scanner)}


def _zone_operands(scanner: Scanner) -> dict[str, Any]:
    within = scanner.require(read_range(scanner), "a range")
    return {"within": within, "anycase": bool(scanner.keyword("CASEI")), **_read_view(scanner)}


@builtin(
    "ZONE",
    outputs=2,
    operands=_zone_operands,
    delay=_delay,
    inner=_inner,
    gives=(str,),
    traffic=_traffic,
)
@for_text
def zone(
    stage: Flow[str, str] | str, within: RangeLike, *, anycase: bool = False, reverse: bool = False
) -> Placed[str, str]:
    """Show a selection stage only one range of each record, reversed if asked.

    The whole record comes out.

    Syntax:
        ZONE irange [CASEI] [REVERSE] stage

    Example:
        literal red fig,ripe lime| split , | zone w2 find l
        => ripe lime
    """
    return _seeing(_two_way(stage, anycase), within, anycase, reverse)


def _casei_operands(scanner: Scanner) -> dict[str, Any]:
    within = scanner.require(read_range(scanner), "a range") if scanner.keyword("ZONE") else None
    scanner.keyword("CASEI")
    return {"within": within, **_read_view(scanner)}


@builtin(
    "CASEI",
    outputs=2,
    operands=_casei_operands,
    delay=_delay,
    inner=_inner,
    gives=(str,),
    traffic=_traffic,
)
@for_text
def casei(
    stage: Flow[str, str] | str, within: RangeLike | None = None, *, reverse: bool = False
) -> Placed[str, str]:
    """Run a selection stage as if its operands and the records were in upper case.

    The original record comes out.

    Syntax:
        CASEI [ZONE irange] [REVERSE] stage

    Example:
        literal Fig lime| split | casei find f
        => Fig
    """
    return _seeing(_two_way(stage, anycase=True), within, True, reverse)


def _at_target(stage: Flow[Any, Any] | str, anycase: bool, first: int) -> Placed[Any, Any]:
    call = _two_way(stage, anycase)
    if call.delay not in (Delay.NONE, Delay.UNKNOWN):
        raise ValueError(f'"{call.declaration.name}" {call.delay.value}, so it cannot be the test')

    async def probing(io: IO[Any, Any]) -> None:
        hits: list[object] = []
        while (probe := io.add_stream()) < 2:
            pass
        io.addpipe(
            connector(probe, OUTPUT) | flow_of(call) | as_stage("hit", lambda: Sink(hits.append))
        )
        outputs = Outputs(io)
        async for record in io:
            try:
                await io.output(record, probe, holds=())
            except EndOfFile:
                pass  # the test has ended, and will select nothing more
            if hits or not (io.connected(probe) and (io.connected(0) or io.connected(1))):
                pass_the_rest(io, 1 - first if hits else first)
                return
            await outputs.write(record, first)

    def choose(place: Place) -> Work[Any, Any]:
        test = _as_test(call.work(), place)
        return probing if test is None else switch(test, first=first)

    return Placed(choose)


@builtin("TOTARGET", positional=True, outputs=2, operands=_stage_operand, traffic=Traffic("switch"))
def totarget(stage: Flow[A, Any] | str, *, anycase: bool = False) -> Placed[A, A]:
    """Select the records before the first that a selection stage would select.

    Syntax:
        TOTARGET stage

    Example:
        literal fig lime plum| split | totarget locate /m/
        => fig
    """
    return _at_target(stage, anycase, first=0)


@builtin(
    "FRTARGET",
    positional=True,
    outputs=2,
    operands=_stage_operand,
    traffic=Traffic("switch", first=1),
)
def frtarget(stage: Flow[A, Any] | str, *, anycase: bool = False) -> Placed[A, A]:
    """Select the first record that a selection stage would select, and all after it.

    Syntax:
        FRTARGET stage

    Example:
        literal fig lime pear| split | frtarget locate /m/
        => lime
        => pear
    """
    return _at_target(stage, anycase, first=1)
