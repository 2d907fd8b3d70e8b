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
        self._when_idle: list[Callable[[], object]] = []

    def once_apps_pause(self, callback: Callable[[], object]) -> None:
        """Call back when the event loop next has a turn. All such calls share one trip."""
        if not self._when_idle:
            self.tasks.soon(self._call_back)
        self._when_idle.append(callback)

    def _call_back(self) -> None:
        callbacks, self._when_idle = self._when_idle, []
        for callback in callbacks:
            callback()
