"""The least buffering that cures a stall, found by trying each kind in rehearsal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from ...core.states import State
from ...graph.declaration import Delay
from ...graph.graph import Node, Port
from ...graph.traffic import Traffic
from .._words import listed, title
from .cycles import Wait
from .model import Rehearsal, Scenario
from .roles import buffer, copy, elastic, is_guess, pattern_of, traffic_of

MAX_STAGES: Final = 300  # a larger graph is not rehearsed
TRIALS: Final = 8
_MAX_INSERTIONS: Final = 16

_ROLES: Final = {"copy": copy, "elastic": elastic, "buffer": buffer}
_REASONS: Final = {
    "copy": "One record of slack is enough.",
    "elastic": "How many records must wait there depends on the data.",
    "buffer": "Every record must wait there until end of file.",
}

Slack = dict[Port, str]


def rehearsals(scenario: Scenario, slack: Mapping[Port, str]) -> Iterator[Rehearsal]:
    roles = {port: _ROLES[stage] for port, stage in slack.items()}
    return (Rehearsal(scenario, roles, data=trial, dispatch=trial) for trial in range(TRIALS))


def cure(cycle: Sequence[Wait], scenario: Scenario | None) -> list[str]:
    """What to do about this stall: a line, and then why. A `scenario` lets it rehearse."""
    place = _place(cycle)
    if place is None or any(wait.state is State.LOCK for wait in cycle):
        return _beyond_buffering(cycle)
    names = list(scenario.roles) if scenario else [wait.node for wait in cycle]
    for wait in cycle:
        if traffic_of(wait.node.call) == Traffic("elastic") and wait.state is State.OUTPUT:
            return [
                f"give {_name(wait.node, names)} a higher limit, or replace it with `buffer`.",
                "It is full, and so takes no more.",
            ]
    slack = _enough(scenario) if scenario else None
    if (
        scenario is not None
        and slack
        and any(rehearsal.endless for rehearsal in rehearsals(scenario, slack))
    ):
        if not any(_is_opaque(wait.node) for wait in cycle):
            return [
                f"break the loop at output {place.stream} of {_name(place.node, names)}.",
                "With room to wait in, the records would only go round it for ever.",
            ]
        slack = None
    unknown = listed(list({f'"{title(w.node)}"': None for w in cycle if _is_opaque(w.node)}))
    if scenario and slack and place in slack:
        slack = _least(scenario, slack)
        reasons = [_REASONS[stage] for stage in dict.fromkeys(slack.values())]
        if unknown and set(slack.values()) == {"copy"}:
            reasons = [f"That is enough unless records are dropped or kept by {unknown}."]
    else:
        slack, reasons = {place: "elastic"}, ["It holds as many records as need to wait there."]
    edits = [_edit(port, stage, names) for port, stage in slack.items()]
    return [f"{listed(edits)}.", " ".join(reasons) if len(reasons) == 1 else ""]


def _place(cycle: Sequence[Wait]) -> Port | None:
    """The output whose writer must be let go."""
    if cycle[0].state is State.OUTPUT and cycle[-1].state is State.INPUT:
        return Port(cycle[0].node, cycle[0].stream)
    if all(wait.state is State.OUTPUT for wait in cycle):  # a full feedback loop
        return Port(cycle[-1].node, cycle[-1].stream)
    return None


def _enough(scenario: Scenario) -> Slack | None:
    slack: Slack = {}
    while cycle := next(filter(None, map(Rehearsal.stall, rehearsals(scenario, slack))), None):
        place = _place(cycle)
        if place is None:  # that is another fault, which shows once this one is cured
            return slack
        if place in slack or len(slack) == _MAX_INSERTIONS:
            return None
        slack[place] = "elastic"
    return slack


def _least(scenario: Scenario, slack: Slack) -> Slack:
    def finishes(trial: Slack) -> bool:
        return not any(
            rehearsal.endless or rehearsal.stall() for rehearsal in rehearsals(scenario, trial)
        )

    for port in list(slack):
        if finishes(fewer := {other: slack[other] for other in slack if other != port}):
            slack = fewer
        elif finishes(slack | {port: "copy"}):
            slack[port] = "copy"
        elif not any(
            rehearsal.added[port].passed_early for rehearsal in rehearsals(scenario, slack)
        ):
            slack[port] = "buffer" if finishes(slack | {port: "buffer"}) else "elastic"
    return slack


def _is_opaque(node: Node) -> bool:
    return is_guess(node) or node.delay is Delay.UNKNOWN


def _edit(port: Port, stage: str, names: Sequence[Node]) -> str:
    where = f"after output {port.stream} of {_name(port.node, names)}"
    outputs = port.node.outputs
    after = outputs[port.stream] if port.stream < len(outputs) else None
    if stage != "copy" and isinstance(after, Port) and pattern_of(after.node) == "copy":
        return f"replace the `copy` {where} with `{stage}`"
    return f"insert `{stage}` {where}"


def _name(node: Node, among: Sequence[Node]) -> str:
    """The stage's first word, if no other has it."""
    word = node.name.split()[0]
    is_unique = sum(other.name.split()[0] == word for other in among) <= 1
    return f"`{word if is_unique and word.isprintable() else title(node)}`"


def _beyond_buffering(cycle: Sequence[Wait]) -> list[str]:
    for wait in cycle:
        if wait.state is State.LOCK:
            return [
                f'move "{title(wait.node)}" within the `lock` stage that holds its file.',
                "That stage keeps the lock while it waits to write, but shares it with its own.",
            ]
        if wait.state is State.RECEIPTS:
            return [
                f'let "{title(wait.node)}" have more records under way, or have what follows it '
                "keep fewer back.",
                "It sends no more until some have finished, and none finishes until more come.",
            ]
    if [wait.state for wait in cycle] == [State.POOL, State.INPUT]:
        return [
            "have the stage that keeps records declare it: @pf.stage(delay=pf.Delay.SOME).",
            "No more will come until its results are fed back, so `recurse` must flush it.",
        ]
    if all(wait.state is State.INPUT for wait in cycle):
        return [
            "start the loop with a record, as from `literal`; or, if its work is done, end it, as "
            "with `take` or `gate`. `pf.recurse` is a loop that ends by itself.",
            "No record is in the loop, and end of file cannot get into it.",
        ]
    return []


def cure_lines(advice: list[str]) -> list[str]:
    return [f"Cure: {advice[0]}", *(f"  {why}" for why in advice[1:] if why)] if advice else []
