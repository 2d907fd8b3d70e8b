"""Messages that wait behind an earlier one with the same key. Nothing here does I/O."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

from .subscription import Id


class Lines:
    """Only the first of each key's line may be tried, and it is first until it has been settled."""

    def __init__(self, key_of: Callable[[Id], Hashable | None] | None) -> None:
        self.key_of = key_of
        self.behind: dict[Id, Callable[[], object]] = {}  # and what to do when each comes first
        self._keys: dict[Id, Hashable] = {}
        self._lines: dict[Hashable, OrderedDict[Id, None]] = {}

    def join(self, id: Id, when_first: Callable[[], object]) -> bool:
        """True if it is first already; then `when_first` is never called."""
        if self.key_of is None or (key := self.key_of(id)) is None:
            return True
        line = self._lines.setdefault(key, OrderedDict())
        if line:
            self.behind[id] = when_first
        self._keys[id], line[id] = key, None
        return len(line) == 1

    def leave(self, ids: Iterable[Id]) -> None:
        for id in self._keys.keys() & ids if self._keys else ():
            key = self._keys.pop(id)
            line = self._lines[key]
            del line[id]
            if not line:
                del self._lines[key]
            elif (when_first := self.behind.pop(next(iter(line)), None)) is not None:
                when_first()
