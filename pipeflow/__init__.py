"""Lock-step record pipelines for asyncio and trio."""

from typing import TYPE_CHECKING

from . import stages
from .core.io import IO
from .core.link_states import Outcome, StreamState
from .core.receipts import Hold, Receipt
from .core.run import Run
from .core.window import Window
from .declare import stage
from .errors import Dropped, EndOfFile, Error, SpecError, StageError, Stalled, Unfinished
from .flow import Flow, label, pipe
from .graph.declaration import Delay
from .lazy import on_first_use
from .records import Records

# Loaded on first use, so that a short run pays only for what it needs.
_LAZY = {
    "Deadlock": "locks",
    "Failed": "compose.calls.failures",
    "LockTimeout": "locks",
    "Overloaded": "compose.service.calls",
    "Retry": "compose.calls.failures",
    "Service": "compose.service.service",
    "ServiceClosed": "compose.service.calls",
    "as_stream": "stages.python.object_streams",
    "batch": "stages.python.batching",
    "branch": "stages.python.junctions",
    "debounce": "stages.python.per_key",
    "filter": "stages.python.functions",
    "flat_map": "stages.python.functions",
    "from_stream": "stages.python.object_streams",
    "jeremy": "observe",
    "lock": "locks",
    "map": "stages.python.functions",
    "map_batch": "stages.python.batching",
    "merge": "stages.python.junctions",
    "observe": "observe",
    "pool": "compose.pool.building",
    "recurse": "stages.python.recursion",
    "source": "stages.python.functions",
    "subroutine": "stages.streams.subroutines",
    "tee": "stages.python.junctions",
    "testing": "testing",
    "checkpointed": "stages.files.resuming",
    "throttle": "compose.calls.throttle",
    "to_stream": "stages.python.object_streams",
    "transform": "stages.python.functions",
}

if TYPE_CHECKING:
    from . import observe, testing
    from .compose.calls.failures import Failed, Retry
    from .compose.calls.throttle import throttle
    from .compose.pool.building import pool
    from .compose.service.calls import Overloaded, ServiceClosed
    from .compose.service.service import Service
    from .locks import Deadlock, LockTimeout, lock
    from .observe import jeremy
    from .stages.files.resuming import checkpointed
    from .stages.python.batching import batch, map_batch
    from .stages.python.functions import filter, flat_map, map, source, transform
    from .stages.python.junctions import branch, merge, tee
    from .stages.python.object_streams import as_stream, from_stream, to_stream
    from .stages.python.per_key import debounce
    from .stages.python.recursion import recurse
    from .stages.streams.subroutines import subroutine
else:
    __getattr__ = on_first_use(globals(), _LAZY)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "IO",
    "Deadlock",
    "Delay",
    "Dropped",
    "EndOfFile",
    "Error",
    "Failed",
    "Flow",
    "Hold",
    "LockTimeout",
    "Outcome",
    "Overloaded",
    "Receipt",
    "Records",
    "Retry",
    "Run",
    "Service",
    "ServiceClosed",
    "SpecError",
    "StageError",
    "Stalled",
    "StreamState",
    "Unfinished",
    "Window",
    "as_stream",
    "batch",
    "branch",
    "checkpointed",
    "debounce",
    "filter",
    "flat_map",
    "from_stream",
    "jeremy",
    "label",
    "lock",
    "map",
    "map_batch",
    "merge",
    "observe",
    "pipe",
    "pool",
    "recurse",
    "source",
    "stage",
    "stages",
    "subroutine",
    "tee",
    "testing",
    "throttle",
    "to_stream",
    "transform",
]
