"""A real run, kept as a picture of every stage after each of the dispatcher's steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, NamedTuple

from ...core.dispatcher import PARKED
from ...core.link import EMPTY, Link
from ...core.stage import Stage
from ...core.states import StageState, State, states_of
from ...errors import StageError, Stalled
from ...flow import Flow
from .._watching import Event, Watcher, watch
from .._words import brief, clip, listed, printable, title
from ..drawing.diagram import Arrow, Box, Diagram, End, Group

MAX_STAGES: Final = 100
_MOST_EVENTS_TOLD: Final = 6

Kind = Literal["unstarted", "ready", "reading", "writing", "outside", "waiting", "ended"]
LinkState = Literal["record", "wanted"]

_LOOKS: Final[dict[State, tuple[Kind, str]]] = {
    State.RUNNING: ("ready", "can run"),
    State.INPUT: ("reading", "waits to read"),
    State.OUTPUT: ("writing", "waits to write"),
    State.OUTSIDE: ("outside", "waits outside"),
    State.SUBPIPELINE: ("waiting", "calls a subroutine"),
    State.RECEIPTS: ("waiting", "waits for receipts"),
    State.POOL: ("waiting", "waits for its pool"),
    State.LOCK: ("waiting", "waits for a file lock"),
    State.ENDED: ("ended", "ended"),
}
_DEEDS: Final[dict[Event, str]] = {
    "output": "writes {record}{to}",
    "peek": "peeks at {record}{on}",
    "consume": "consumes {record}{on}",
    "input ended": "meets end of file{on}",
    "output ended": "finds that nothing reads output {stream}",
    "short": "joins its input straight to its output",
}


class Look(NamedTuple):
    """One stage at one moment."""

    kind: Kind = "unstarted"
    doing: str = ""
    record: str = ""  # what it has put on a link, and still owns
    waits_for: str = ""
    taken: int = 0
    written: int = 0


class Frame(NamedTuple):
    caption: str
    actor: Box | None
    looks: dict[Box, Look]
    links: dict[Arrow, LinkState]
    report: str = ""


@dataclass
class Recording:
    diagram: Diagram = field(default_factory=Diagram)
    frames: list[Frame] = field(default_factory=list)


def record(flow: Flow[Any, Any], steps: int, backend: Literal["asyncio", "trio"]) -> Recording:
    """Run `flow`, effects and all, until it ends, has taken `steps` steps, or gets Ctrl-C.

    A stall or a failure is the recording's last frame. Raises `SpecError`.
    """
    recorder = _Recorder(steps)
    try:
        mode = replace(watch(recorder, patient=False), by_clock=False)
        flow.run_sync(backend=backend, plain=mode)
        return recorder.close(recorder.stopped or "Every stage has ended.")
    except Stalled as stall:
        return recorder.close("No stage can run: the pipeline has stalled.", stall.advice)
    except StageError as error:
        return recorder.close("The pipeline has failed.", clip(printable(str(error)), 400))
    except KeyboardInterrupt:
        return recorder.close("The run was interrupted here.")


class _Recorder(Watcher):
    def __init__(self, steps: int) -> None:
        self.stopped = ""
        self._steps = steps
        self._diagram = Diagram()
        self._frames: list[Frame] = []
        self._boxes: dict[Stage, Box] = {}
        self._vacant: dict[tuple[int, str], list[Box]] = {}
        self._arrows: dict[Arrow, None] = {}
        self._newcomers: set[Stage] = set()
        self._deeds: list[str] = []
        self._last_told: Any = EMPTY
        self._away: set[Stage] = set()  # awaiting something other than `io`

    def close(self, caption: str, report: str = "") -> Recording:
        last = self._frames[-1] if self._frames else Frame("", None, {}, {})
        self._diagram.arrows = list(self._arrows)
        ending = last._replace(caption=caption, actor=None, report=report)
        return Recording(self._diagram, [*self._frames, ending])

    def began(self, stage: Stage) -> None:
        if stage.is_helper:
            return
        depth, name = stage.pipeline.depth, title(stage.node)
        if vacant := self._vacant.get((depth, name)):  # a subroutine that is called again
            self._boxes[stage] = vacant.pop(0)
        elif len(self._diagram.boxes) < MAX_STAGES:
            self._boxes[stage] = self._diagram.add(name, Group("", None) if depth else None)
        else:
            self.stopped = f"The run was stopped here: a demo shows at most {MAX_STAGES} stages."
        self._newcomers.add(stage)

    def before_step(self, stage: Stage) -> None:
        stage.dispatcher.count_work()
        if not self._frames:
            self._frames.append(self._frame("Every stage is ready to start.", None))

    def event(self, stage: Stage, event: Event, stream: int, record: Any = EMPTY) -> None:
        stage.dispatcher.count_work()
        if len(self._deeds) < _MOST_EVENTS_TOLD:
            self._deeds.append(
                _DEEDS[event].format(
                    record="it" if record is self._last_told else brief(record),
                    stream=stream,
                    to=f" to output {stream}" if _has_several(stage, stage.node.outputs) else "",
                    on=f" on input {stream}" if _has_several(stage, stage.node.inputs) else "",
                )
            )
            self._last_told = record

    def after_step(self, stage: Stage, signal: object) -> None:
        run = stage.pipeline.engine
        deeds, self._deeds, self._last_told = self._deeds, [], EMPTY
        (self._away.discard if signal is PARKED or stage.finished else self._away.add)(stage)
        if run.root.cancelled:
            return
        if len(self._frames) > self._steps:
            self.stopped = f"The run was stopped here, after {self._steps:,} steps."
        if self.stopped:
            run.dispatcher.loop.soon(run.cancel)
            return
        if (box := self._boxes.get(stage)) is None:
            return
        frame = self._frame("", stage)
        look = frame.looks[box]
        if deeds or frame.looks != self._frames[-1].looks:
            if look.kind != "ready" and not (look.kind == "writing" and deeds):
                deeds.append("ends" if look.kind == "ended" else look.doing)
            self._frames.append(frame._replace(caption=f'"{box.title}" {listed(deeds) or "runs"}.'))
        if stage.finished:
            del self._boxes[stage]
            if stage.pipeline.depth:
                self._vacant.setdefault((stage.pipeline.depth, box.title), []).append(box)

    def _frame(self, caption: str, actor: Stage | None) -> Frame:
        looks = dict(self._frames[-1].looks) if self._frames else {}
        links: dict[Arrow, LinkState] = {}
        for stage, box in self._boxes.items():
            looks[box] = self._look(stage)
            for stream, link in enumerate(stage.outputs):
                self._note_link(End(box, stream), link, links)
        self._newcomers.clear()
        return Frame(caption, self._boxes[actor] if actor else None, looks, links)

    def _note_link(self, source: End, link: Link, links: dict[Arrow, LinkState]) -> None:
        consumer = link.consumer and link.consumer.owner
        if consumer is None or consumer not in self._boxes:
            return
        arrow = Arrow(source, End(self._boxes[consumer], link.stream))
        producer = link.producer and link.producer.owner
        # A link that was rewired is drawn only if it is ever used.
        if link.record is not EMPTY or self._newcomers & {producer, consumer}:
            self._arrows[arrow] = None
        waiter = link.reader or (consumer.streams.watcher if link.watched else None)
        if link.record is not EMPTY:
            links[arrow] = "record"
        elif waiter is not None and waiter.parked:
            links[arrow] = "wanted"

    def _look(self, stage: Stage) -> Look:
        state = next(states_of(stage, records=True))
        taken, written = stage.counts()
        kind, doing = _LOOKS[state.state]
        if kind in ("ready", "outside") and stage not in stage.dispatcher.ready:
            # Otherwise it is only getting its task, or letting the event loop have a turn.
            is_away = stage in self._away or stage.awaiting is not None
            kind, doing = _LOOKS[State.OUTSIDE if is_away else State.RUNNING]
        elif kind == "reading" and _has_several(stage, stage.node.inputs):
            doing = "waits on any input" if state.streams[1:] else f"waits on input {state.stream}"
        elif kind == "writing" and _has_several(stage, stage.node.outputs):
            doing = f"waits on output {state.stream}"
        held = next((link.record for link in stage.outputs if link.record is not EMPTY), EMPTY)
        record = "" if held is EMPTY else brief(held)
        return Look(kind, doing, record, self._awaited(stage, state), taken, written)

    def _awaited(self, stage: Stage, state: StageState) -> str:
        others = [
            stage.outputs[n].consumer if state.state is State.OUTPUT else stage.inputs[n].producer
            for n in state.streams[:3]
        ]
        return " or ".join(title(other.owner.node) for other in others if other is not None)


def _has_several(stage: Stage, ends: Sequence[object]) -> bool:
    """Whether its streams on one side need numbers. It may have added some as it ran."""
    return any(ends[1:]) or len(stage.inputs) > len(ends)
