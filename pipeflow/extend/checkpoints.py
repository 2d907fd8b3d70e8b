"""The stages that skip what an earlier run has finished."""

from ..compose.checkpoints.by_count import Counting, skipping_count
from ..compose.checkpoints.by_key import skipping_keys
from ..compose.checkpoints.checkpoint import line_from
from ..compose.checkpoints.storage import COUNT

__all__ = ["COUNT", "Counting", "line_from", "skipping_count", "skipping_keys"]
