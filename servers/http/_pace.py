"""Whether the server is writing so often that it pays for replies to share their writes."""

# At 5,000 a second the writes take a fortieth of a core.
WRITES, WITHIN = 512, 0.1


class Pace:
    """A reply that waits for others also waits for any handler that blocks the loop meanwhile.

    A server whose handlers do that is not brisk, and one that was stops being so.
    """

    __slots__ = ("_brisk_until", "_count", "_since")

    def __init__(self) -> None:
        self._count = 0
        self._brisk_until = self._since = 0.0

    def is_brisk(self, now: float) -> bool:
        """Count a write that could be shared, and say whether it should be."""
        self._count = count = self._count + 1
        if count >= WRITES:
            if now - self._since < WITHIN:
                self._brisk_until = now + WITHIN
            self._count, self._since = 0, now
        return now < self._brisk_until
