"""Lock-step record pipelines for asyncio and trio."""

from typing import TYPE_CHECKING

from .lazy import on_first_use

# Loaded on first use, so that a short run pays only for what it needs.
_LAZY = {
    "Deadlock": "locks",
    "Delay": "graph.declaration",
    "Dropped": "errors",
    "EndOfFile": "errors",
    "Error": "errors",
    "Failed": "compose.calls.failures",
    "Flow": "flow",
    "Hold": "core.shares",
    "IO": "core.io",
    "LockTimeout": "locks",
    "Outcome": "core.link_states",
    "Overloaded": "compose.service.calls",
    "Receipt": "core.receipts",
    "Records": "records",
    "Retry": "compose.calls.failures",
    "Run": "core.run",
    "Service": "compose.service.service",
    "ServiceClosed": "compose.service.calls",
    "SpecError": "errors",
    "StageError": "errors",
    "Stalled": "errors",
    "StreamState": "core.link_states",
    "Unfinished": "errors",
    "Window": "core.window",
    "as_stream": "stages.python.object_streams",
    "batch": "stages.python.batching",
    "branch": "stages.python.junctions",
    "checkpointed": "stages.files.resuming",
    "debounce": "stages.python.per_key",
    "errors": "errors",
    "filter": "stages.python.functions",
    "flat_map": "stages.python.functions",
    "from_stream": "stages.python.object_streams",
    "jeremy": "observe",
    "label": "flow",
    "lock": "locks",
    "map": "stages.python.functions",
    "map_batch": "stages.python.batching",
    "merge": "stages.python.junctions",
    "observe": "observe",
    "pipe": "flow",
    "pool": "compose.pool.building",
    "recurse": "stages.python.recursion",
    "source": "stages.python.functions",
    "stage": "declare",
    "stages": "stages",
    "subroutine": "stages.streams.subroutines",
    "tee": "stages.python.junctions",
    "testing": "testing",
    "throttle": "compose.calls.throttle",
    "to_stream": "stages.python.object_streams",
    "transform": "stages.python.functions",
}

if TYPE_CHECKING:
    from . import observe, stages, testing
    from .compose.calls.failures import Failed, Retry
    from .compose.calls.throttle import throttle
    from .compose.pool.building import pool
    from .compose.service.calls import Overloaded, ServiceClosed
    from .compose.service.service import Service
    from .core.io import IO
    from .core.link_states import Outcome, StreamState
    from .core.receipts import Receipt
    from .core.run import Run
    from .core.shares import Hold
    from .core.window import Window
    from .declare import stage
    from .errors import Dropped, EndOfFile, Error, SpecError, StageError, Stalled, Unfinished
    from .flow import Flow, label, pipe
    from .graph.declaration import Delay
    from .locks import Deadlock, LockTimeout, lock
    from .observe import jeremy
    from .records import Records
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
