"""The source that acknowledges by callbacks."""

from ..compose.delivery.callbacks import Callbacks, acknowledged_source

__all__ = ["Callbacks", "acknowledged_source"]
