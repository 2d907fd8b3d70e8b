"""Where a running stage stands, as far as that changes how it may take its records."""

from typing import Any

from ...core.io import IO
from ..enclosing import nesting
from ..pool.building import POOL


def in_pool(io: IO[Any, Any]) -> bool:
    """A pool takes the consuming of a record for its end, so such a stage must not read ahead."""
    return any(node.call.declaration is POOL for node in nesting(io))
