"""The answers to `sendmail -bp` and `-q`, for whom the queue is all the mail that waits."""

import os
from contextlib import nullcontext

from .._overview import overview, pickup_listing
from .._protocol.events import QueueRequest
from .._spool.listing import spool_listing
from .._spool.spool import Spool
from .pickup import Pickup


def answer(
    request: QueueRequest, path: str | os.PathLike[str] | None, pickup: Pickup | None
) -> list[str]:
    """`path` is the spool's. This blocks."""
    if pickup and request is QueueRequest.RETRY:
        pickup.retry()
    # The directory comes first, so that mail which moves to the spool meanwhile is not missed.
    places = [pickup_listing(pickup.directory)] if pickup else []
    with nullcontext() if path is None else Spool(path, create=False) as spool:
        if request is QueueRequest.RETRY:
            due = len(spool.retry()) if spool else 0
            return [f"{due + sum(place.waiting for place in places)} due"]
        return overview(*places, spool_listing(spool)) if spool else overview(*places)
