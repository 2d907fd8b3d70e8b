"""Checking keys, and reading the items that a function gives."""

from ..compose.calls.items import ItemQueue, ItemReader, listed, listed_if_ordered
from ..compose.keys import check_key, check_key_function, check_per_key

__all__ = [
    "ItemQueue",
    "ItemReader",
    "check_key",
    "check_key_function",
    "check_per_key",
    "listed",
    "listed_if_ordered",
]
