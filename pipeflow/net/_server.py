"""What `serve` yields."""

from math import inf

import anyio

from ..extend import Run
from ._listener import Listener

_LAST_REPLIES = 0.1  # seconds for them to leave, if the grace is over


class Server:
    """A running server: its `listener`, `endpoints`, first `address` and `port`, and its `run`.

    A server's `serve` yields one. For a server of your own, make it with `Server(listener, run)`.
    """

    def __init__(self, listener: Listener, run: Run) -> None:
        self.listener, self.run = listener, run
        self.address, self.port = listener.address, listener.port
        self.endpoints = listener.endpoints

    @property
    def connections(self) -> int:
        """How many clients are connected."""
        return len(self.listener.connections)

    async def wait(self) -> None:
        """Wait until the server has stopped. Raises what ended its pipeline, if anything did."""
        await self.run.wait()

    async def stop(self, grace: float | None = 30.0) -> None:
        """Stop listening, and give the work under way `grace` seconds before it is cut off."""
        self.listener.close()
        due = anyio.current_time() + (inf if grace is None else grace)
        await self.run.stop(grace)
        with anyio.CancelScope(deadline=max(due, anyio.current_time() + _LAST_REPLIES)):
            await self.listener.wait_idle()
        self.listener.abort()
