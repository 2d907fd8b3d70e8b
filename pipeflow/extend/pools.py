"""Building pools and supervisors into other stages."""

from ..compose.pool.building import POOL_TRAFFIC, pool, special_pool
from ..compose.pool.recursion import Recursion, children_of, without_tickets
from ..compose.supervision import Guard, OnError

__all__ = [
    "POOL_TRAFFIC",
    "Guard",
    "OnError",
    "Recursion",
    "children_of",
    "pool",
    "special_pool",
    "without_tickets",
]
