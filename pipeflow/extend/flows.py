"""Taking flows apart, and putting them together."""

from ..compose.enclosing import calls_in, shared_by_copies
from ..flow import Label, call_of, flow_of, label, pipe
from ..flow_types import AnyBatches, Batches, Selection
from ..graph.declaration import INPUT, OUTPUT, Call
from ..graph.graph import Block, Connector, Element, Pipeline, Port, Use
from ..graph.steps import inline_form
from ..records import Records, write_records

__all__ = [
    "INPUT",
    "OUTPUT",
    "AnyBatches",
    "Batches",
    "Block",
    "Call",
    "Connector",
    "Element",
    "Label",
    "Pipeline",
    "Port",
    "Records",
    "Selection",
    "Use",
    "call_of",
    "calls_in",
    "flow_of",
    "inline_form",
    "label",
    "pipe",
    "shared_by_copies",
    "write_records",
]
