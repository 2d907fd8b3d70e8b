"""What handlers and apps may know of the server that they run in."""

from collections.abc import Awaitable, Callable
from typing import Any

from pipeflow.extend import Tasks

from ._budget import Budget
from ._files import Hidden
from ._head import CommonFields
from ._settings import Settings

Message = dict[str, Any]
App = Callable[[Any, Any, Any], Awaitable[None]]


class Site:
    tasks: Tasks

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.common_fields = CommonFields(settings.headers)
        self.hidden = Hidden(settings.hidden)
        self.budget = Budget(settings.max_buffered)
        self.offers_pathsend = False
        self.awaiting_pause: dict[object, Callable[[], object]] = {}
        self._is_turn_due = False

    def once_apps_pause(self, owner: object, callback: Callable[[], object]) -> None:
        """Call back when the event loop next has a turn. All such calls share one trip.

        An owner that has no more need of it takes itself out of `awaiting_pause`.
        """
        if not self._is_turn_due:
            self._is_turn_due = True
            self.tasks.soon(self._call_back)
        self.awaiting_pause[owner] = callback

    def _call_back(self) -> None:
        callbacks, self.awaiting_pause, self._is_turn_due = self.awaiting_pause, {}, False
        for callback in callbacks.values():
            callback()
