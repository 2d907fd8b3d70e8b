"""A log event for everything that happens to a record."""

from typing import Any

from ..core.link import EMPTY
from ..core.stage import Stage
from ..graph.declaration import DISCARD
from ..log import Logger
from ._watching import Event, Watcher
from ._words import brief, title

log = Logger("pipeflow.trace")


class Trace(Watcher):
    """Logs each output, peek, consume and end, at level info: `run(plain=watch(Trace()))`.

    Stages are numbered as they start, which tells apart those with the same name.
    """

    def __init__(self) -> None:
        self._names: dict[Stage, dict[str, object]] = {}
        self._started = 0

    def began(self, stage: Stage) -> None:
        if stage.node.call is not DISCARD and not stage.is_helper:
            self._started += 1
            self._names[stage] = {"stage": title(stage.node), "number": self._started}

    def event(self, stage: Stage, event: Event, stream: int, record: Any = EMPTY) -> None:
        if stage in self._names:
            shows = record is not EMPTY and stage.pipeline.engine.show_records
            details = {"record": _Shown(brief(record))} if shows else {}
            log.info(event, **self._names[stage], stream=stream, **details)

    def after_step(self, stage: Stage, signal: object) -> None:
        if stage.finished and stage in self._names:
            log.info("stage ended", **self._names.pop(stage))


class _Shown(str):
    """A `repr`, which a renderer need not quote again."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
