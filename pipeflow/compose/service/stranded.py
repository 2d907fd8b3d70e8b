"""Reports calls that only further calls can move, as in a batch that has no time limit.

That is no certain stall, for another caller may come. So it is a warning, with the stage's name.
"""

from typing import Final

from ...backend.loop import Alarm
from ...core.stage import Stage
from ...core.stalls.analysis import has_deadline, waits_on
from ...log import Logger, RareWarnings
from .admission import Admission

log = Logger("pipeflow.service")

PATIENCE: Final = 1.0  # seconds


class StrandedWatch:
    def __init__(self, line: Admission, feeder: Stage) -> None:
        self._line, self._feeder = line, feeder
        self._seen = line.taken, line.unfinished
        self._warnings = RareWarnings(log)
        self.alarm = Alarm(line.dispatcher.loop, self._look)
        self._look()

    def _look(self) -> None:
        line = self._line
        self.alarm.ring_by(line.dispatcher.loop.time() + PATIENCE)
        before, self._seen = self._seen, (line.taken, line.unfinished)
        if before != self._seen or not line.unfinished or not line.is_empty:
            return
        stages = [stage for stage in line.run.root.all_stages() if stage is not self._feeder]
        if not all(map(waits_on, stages)) or any(map(has_deadline, stages)):
            return
        if keepers := {s.name: None for s in stages if s.inputs[0].reader and _keeps_calls(s)}:
            self._warnings.warn(
                "calls are kept until more calls come",
                calls=line.unfinished,
                by=", ".join(keepers),
                cure="give a batch within=, or a stage of your own a timeout",
            )


def _keeps_calls(stage: Stage) -> bool:
    return stage.shares is not None and bool(stage.shares.kept())
