"""What a route's connections are busy with, and how one is found for mail that a stall holds up.

A delivery is *prompt* until it has taken too long, and then *late*. Mail that was known to be slow
is neither. When no connection is free and none is prompt, the late deliveries are put off. One
whose text has gone cannot be, or it might arrive twice. Then other mail gets a spare connection.
Bulk mail for many domains can stall on every spare too, so a reserve is kept for mail unlike it.
"""

import math
from collections import deque

from .attempts import ClaimedMessage
from .shares import Shares

LATE = 0.5  # Seconds, on a route whose deliveries are usually much quicker.
_USUAL_OF = 32  # How many of the latest deliveries say what is usual.


class Load:
    """`review` brings it up to date with the clock."""

    def __init__(self, shares: Shares) -> None:
        self.shares = shares
        self.jammed = False  # Whether all that is under way takes unusually long.
        self._prompt: set[ClaimedMessage] = set()
        self._late: set[ClaimedMessage] = set()
        self._resting: list[ClaimedMessage] = []  # Or the pool would replace their processes.
        self._stalled: set[str] = set()  # The destinations of the late ones.
        self._times: deque[float] = deque(maxlen=_USUAL_OF)
        self._newest_stalled = math.inf  # When the last of the late ones came to the spool.
        self._needs_spare = False

    def has_room(self) -> bool:
        shares, counted = self.shares, len(self._prompt) + self._refused()
        return counted < shares.for_prompt and self.in_use() < shares.connections

    @property
    def spare_is_due(self) -> bool:
        """Whether one message may go though there is no room, if there is a spare for it."""
        return self._needs_spare and not (self._prompt or self._resting)

    def has_spare_for(self, claim: ClaimedMessage) -> bool:
        """Stalled bulk mail may be for quick domains too, so newer mail has more of the reserve."""
        shares, is_quick = self.shares, self.shares.is_quick(claim.destination)
        if claim.arrived > self._newest_stalled:
            reserve = shares.reserve if is_quick else shares.reserve // 2
        else:
            reserve = shares.reserve // 4 if is_quick else 0
        most = shares.connections + shares.spares + reserve
        return not self.is_suspect(claim.destination) and self.in_use() < most

    def good_signs(self, claim: ClaimedMessage) -> int:
        """In how many ways it is unlike the stalled mail."""
        return self.shares.is_quick(claim.destination) + (claim.arrived > self._newest_stalled)

    def is_suspect(self, destination: str) -> bool:
        return destination in self._stalled or destination in self.shares.slow

    def begin(self, claim: ClaimedMessage) -> None:
        shares = self.shares
        if claim.destination in shares.slow or claim.message.id in shares.put_off:
            shares.going_slowly.add(id(claim.message))
        else:
            self._prompt.add(claim)

    def end(self, claim: ClaimedMessage, now: float) -> None:
        shares, seconds = self.shares, now - claim.began
        if claim in self._prompt or claim in self._late:
            self._prompt.discard(claim)
            self._late.discard(claim)
            if seconds >= 0 and not claim.is_put_off:
                self._times.append(seconds)
        else:
            shares.going_slowly.discard(id(claim.message))
        if claim.refused_beside:
            self._resting.append(claim)
        if claim.is_put_off:
            shares.note(claim.destination, math.inf)
        elif seconds >= 0:
            shares.note(claim.destination, seconds)
            shares.put_off.discard(claim.message.id)
        if self._needs_spare and self.has_room():
            self._needs_spare = False

    def review(self, now: float, waiting: list[str]) -> None:
        """`waiting` has the destinations whose mail could go now."""
        shares = self.shares
        self._resting = [claim for claim in self._resting if claim.refused_beside]
        usual = sorted(self._times)[len(self._times) // 2] if self._times else 0.0
        ages = [now - claim.began for claim in self._prompt if claim.began <= now]
        patience = min(max(LATE, 4 * usual), 3 * LATE) if shares.spares else LATE
        late = [claim for claim in self._prompt if now - claim.began >= patience]
        self._prompt.difference_update(late)
        self._late.update(late)
        self._stalled = {claim.destination for claim in self._late}
        self._newest_stalled = max((claim.arrived for claim in self._late), default=math.inf)
        is_stuck = not self._prompt and self.in_use() >= shares.connections
        self.jammed = is_stuck or min(ages, default=0.0) >= max(LATE / 2, 2 * usual)
        if is_stuck and shares.connections > 1 and not all(map(self.is_suspect, waiting)):
            put_off = [claim for claim in self._late if claim.put_off()]
            shares.put_off.update(claim.message.id for claim in put_off)
            waited = min((now - claim.began for claim in self._late), default=0.0)
            self._needs_spare = not put_off and waited >= self._wait_for_spare(usual)

    def held_up(self, waiting: list[ClaimedMessage]) -> int:
        """How many of these are not suspects, and yet can have no spare."""
        if not self.spare_is_due:
            return 0
        return sum(not (self.is_suspect(c.destination) or self.has_spare_for(c)) for c in waiting)

    def _wait_for_spare(self, usual: float) -> float:
        """A next hop that is slow for everyone must not get more than its connections."""
        if self._times or len(self._stalled) == 1:
            return 4 * usual
        return 6 * LATE  # It has never been quick, and is not so now for several domains.

    def _refused(self) -> int:
        """How many of the usual connections the next hop will not have."""
        if not self._resting:
            return 0
        usual = min(self.shares.for_prompt, self.shares.connections)
        return max(min(len(self._resting), usual - self._resting[-1].refused_beside), 0)

    def in_use(self) -> int:
        # Slow mail that waits for its key's turn in the pool takes no process.
        slow = min(len(self.shares.going_slowly), self.shares.for_slow)
        return len(self._prompt) + len(self._late) + self._refused() + slow
