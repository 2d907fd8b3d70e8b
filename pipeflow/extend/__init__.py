"""What new stages and servers are written with: see docs/extending.md."""

from typing import TYPE_CHECKING

from ..arguments import check_choice, check_count, check_seconds
from ..backend.tasks import Event, Tasks, is_interruption, open_tasks
from ..backend.threads import from_any_thread
from ..children import ChildProcess
from ..compose.enclosing import awaiting_task, shared, spawn, when_ended
from ..compose.forwarding import forward
from ..compose.helper import Helper, Nudge
from ..compose.write_behind import Write, WriteBehind
from ..core.engine import Mode
from ..core.gathering import Gathered, sift
from ..core.group import Group
from ..core.io import IO
from ..core.link_states import StreamState
from ..core.receipts import Receipt
from ..core.run import Run
from ..core.shares import NO_HOLD, Hold
from ..core.states import State
from ..core.waiting import Bell
from ..core.window import Window
from ..declare import Traits, builtin, declaration_of, named
from ..disk import sync_directory, sync_file
from ..errors import EndOfFile, Error, Flush, SpecError, StageError, Unfinished
from ..flow import Flow, as_flow
from ..framing import MAX_RECORD, Chunks, Delimited, FramingError, Lines, Prefixed, TextLines
from ..graph.declaration import Declaration, Delay
from ..graph.graph import Graph, Node
from ..graph.steps import (
    Expand,
    ExpandInParts,
    Fold,
    Map,
    Place,
    Placed,
    Primed,
    Regroup,
    Select,
    Sink,
    Source,
    Step,
    Work,
    inline,
    require_plain,
)
from ..graph.traffic import Traffic
from ..in_flight import InFlight, shown_in_dumps
from ..lazy import on_first_use
from ..log import Logger, RareWarnings
from ..spec.registry import Registry
from ..spec.scanner import Scanner

_LAZY = {
    "Checkpoint": "compose.checkpoints.checkpoint",
    "CheckpointFile": "compose.checkpoints.checkpoint",
    "BrokerError": "compose.delivery.policy",
    "BrokerUnavailable": "compose.delivery.policy",
    "ClientThread": "compose.delivery.threads",
    "Codec": "compose.delivery.codecs",
    "DeadLetter": "compose.delivery.subscription",
    "Delivery": "compose.delivery.policy",
    "Login": "compose.delivery.login",
    "Reconnection": "compose.delivery.policy",
    "Subscription": "compose.delivery.subscription",
    "Unreadable": "compose.delivery.subscription",
    "Words": "compose.delivery.subscription",
    "check_broker_stage": "compose.delivery.policy",
    "codec_of": "compose.delivery.codecs",
    "consume": "compose.delivery.consuming",
    "publish": "compose.delivery.publishing",
    "result_of": "compose.delivery.threads",
    "log_failure": "compose.supervision",
    "server_pool": "compose.pool.building",
    "supervised": "compose.supervision",
}

if TYPE_CHECKING:
    from ..compose.checkpoints.checkpoint import Checkpoint, CheckpointFile
    from ..compose.delivery.codecs import Codec, codec_of
    from ..compose.delivery.consuming import consume
    from ..compose.delivery.login import Login
    from ..compose.delivery.policy import (
        BrokerError,
        BrokerUnavailable,
        Delivery,
        Reconnection,
        check_broker_stage,
    )
    from ..compose.delivery.publishing import publish
    from ..compose.delivery.subscription import DeadLetter, Subscription, Unreadable, Words
    from ..compose.delivery.threads import ClientThread, result_of
    from ..compose.pool.building import server_pool
    from ..compose.supervision import log_failure, supervised
else:
    __getattr__ = on_first_use(globals(), _LAZY, "pipeflow")

__all__ = [
    "IO",
    "MAX_RECORD",
    "NO_HOLD",
    "Bell",
    "BrokerError",
    "BrokerUnavailable",
    "Checkpoint",
    "CheckpointFile",
    "ChildProcess",
    "Chunks",
    "ClientThread",
    "Codec",
    "DeadLetter",
    "Declaration",
    "Delay",
    "Delimited",
    "Delivery",
    "EndOfFile",
    "Error",
    "Event",
    "Expand",
    "ExpandInParts",
    "Flow",
    "Flush",
    "Fold",
    "FramingError",
    "Gathered",
    "Graph",
    "Group",
    "Helper",
    "Hold",
    "InFlight",
    "Lines",
    "Logger",
    "Login",
    "Map",
    "Mode",
    "Node",
    "Nudge",
    "Place",
    "Placed",
    "Prefixed",
    "Primed",
    "RareWarnings",
    "Receipt",
    "Reconnection",
    "Registry",
    "Regroup",
    "Run",
    "Scanner",
    "Select",
    "Sink",
    "Source",
    "SpecError",
    "StageError",
    "State",
    "Step",
    "StreamState",
    "Subscription",
    "Tasks",
    "TextLines",
    "Traffic",
    "Traits",
    "Unfinished",
    "Unreadable",
    "Window",
    "Words",
    "Work",
    "Write",
    "WriteBehind",
    "as_flow",
    "awaiting_task",
    "builtin",
    "check_broker_stage",
    "check_choice",
    "check_count",
    "check_seconds",
    "codec_of",
    "consume",
    "declaration_of",
    "forward",
    "from_any_thread",
    "inline",
    "is_interruption",
    "log_failure",
    "named",
    "open_tasks",
    "publish",
    "require_plain",
    "result_of",
    "server_pool",
    "shared",
    "shown_in_dumps",
    "sift",
    "spawn",
    "supervised",
    "sync_directory",
    "sync_file",
    "when_ended",
]
