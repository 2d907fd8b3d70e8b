"""The paper's experiment: how fast N processes empty a spool into a slow next hop."""

import tempfile
import time
from collections.abc import Sequence

import anyio

import pipeflow as pf

from ._message import Message
from ._receiver.server import serve
from ._relay.attempts import Tally
from ._relay.relay import relay_pipeline
from ._spool.spool import Spool

_LINE = b"x" * 78 + b"\r\n"


async def time_relay(
    sizes: Sequence[int],
    processes: int,
    *,
    round_robin: bool = False,
    delay: float = 0.03,
    bandwidth: float = 1e6,
) -> float:
    """Spool a message of each size, relay them all over loopback, and return messages a second.

    The next hop takes `delay` seconds over each message, plus its size at `bandwidth` bytes a
    second for each connection. The time includes starting the relay and connecting.
    """

    async def linger(message: Message) -> None:
        await anyio.sleep(delay + message.size / bandwidth)

    tally = Tally()
    with tempfile.TemporaryDirectory() as path:
        with Spool(path) as spool:
            bodies = (b"\r\n" + _LINE * (size // len(_LINE)) for size in sizes)
            spool.add(*(Message("a@example.org", "b@example.org", body) for body in bodies))
        async with serve(pf.map(linger), port=0) as hop:
            flow = relay_pipeline(
                path, str(hop.address), processes, round_robin=round_robin, once=True, tally=tally
            )
            began = time.perf_counter()
            await flow.run()
            elapsed = time.perf_counter() - began
    if tally.delivered != len(sizes):
        raise RuntimeError(f"only {tally.delivered} of {len(sizes)} messages were delivered")
    return len(sizes) / elapsed
