"""What the exception that ends a stage means for the run, and how that is shown."""

from pathlib import Path
from types import TracebackType
from typing import Any, Final

import anyio

from ..errors import EndOfFile, StageError, Stalled, Unfinished, brief
from ..fusion.loop_writer import FILENAME
from ..graph.graph import Node
from .link import EMPTY
from .receipts import Claim

_OUR_FILES: Final = f"{Path(__file__).parents[1]}/", FILENAME


class Cancelled(BaseException):
    """Ends a stage that has no task, and so no cancel scope."""


def failure_of(stage: Any, error: BaseException) -> BaseException | None:
    """What to raise from the run, or None if this is one of a stage's ordinary ways to end."""

    def is_expected(error: BaseException) -> bool:
        if isinstance(error, EndOfFile):
            is_own_code = stage.fusion is None and not stage.node.call.declaration.stateless
            is_deliberate = error.owner is None and is_own_code
            return error.owner is stage or is_deliberate
        cancellations = Cancelled, Unfinished, anyio.get_cancelled_exc_class()
        return stage.life.cancelled and isinstance(error, cancellations)

    rest = error.split(is_expected)[1] if isinstance(error, BaseExceptionGroup) else error
    while isinstance(rest, BaseExceptionGroup) and len(rest.exceptions) == 1:
        rest = rest.exceptions[0]
    if rest is None or is_expected(rest):
        return None
    if isinstance(rest, Stalled | KeyboardInterrupt | SystemExit):
        return rest
    node, record = stage.node, stage.inputs[0].record if stage.inputs[0].peeked else EMPTY
    if stage.fusion is not None:
        node, record = stage.fusion.blame(error, record)
    failure = rest if isinstance(rest, StageError) else StageError(node.name, rest)
    if failure.stage == node.name and not node.call.declaration.hidden:
        stage.pipeline.engine.tally(stage.pipeline, node).failed += 1
    if failure.stage == node.name and record is not EMPTY:
        show_record(failure, record, stage.claim, stage, node)
    if (cause := failure.__cause__) is not None:
        cause.__traceback__ = _from_users_line(cause.__traceback__)
    return failure.with_traceback(None)


def show_record(
    error: StageError, record: object, claim: Claim | None, stage: Any, node: Node
) -> None:
    """Unless it is a client's, which could then reach a log or another client."""
    has_client = (claim and claim.context) is not None or stage.pipeline.context is not None
    if stage.pipeline.engine.show_records and not (has_client or node.call.declaration.secret):
        error.record = error.record or brief(record)


def _from_users_line(traceback: TracebackType | None) -> TracebackType | None:
    """Without the engine's frames at its start. If it has no others, they all stay."""
    entry = traceback
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
        entry = entry.tb_next
    return entry or traceback
