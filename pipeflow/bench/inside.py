"""A server under trial loads this with `--import`. Nothing else may: it changes its process."""

from typing import Any

import pipeflow as pf
from pipeflow.compose.pool import building as pools

from .children import own_trial, report
from .in_turn import round_robin
from .plan import ROUND_ROBIN
from .scripts import line_of
from .service import waiting

_trial = own_trial()
handler = waiting(_trial)
if _trial.target == "http":
    _body = line_of(_trial.size)
    handler |= pf.map(lambda request: _body)


def _pool_in_turn(flow: pf.Flow[Any, Any], processes: int, *_: Any, **__: Any) -> pf.Flow[Any, Any]:
    report("dealing in turn")  # The bench refuses the trial unless it sees this.
    return round_robin(flow, processes)


# No server offers round robin, as nobody should serve that way. They all call `pool`.
if _trial.deal == ROUND_ROBIN:
    vars(pf)["pool"] = vars(pools)["pool"] = _pool_in_turn
