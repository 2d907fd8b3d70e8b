"""Callbacks for descriptors that are ready, where a task's wait for each event costs too much."""

from ..backend.reactor import Reactor, current_reactor

__all__ = ["Reactor", "current_reactor"]
