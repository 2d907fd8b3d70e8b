"""Mail: a receiver that says 250 only for what it has kept, a spool, and a relay.

    receiver    tcplisten | pool(session) | pool(spool, maildir, mbox or your flow)
    relay       spooled | pool(dkim | smtp)

See docs/mail.md.
"""

from typing import TYPE_CHECKING

from pipeflow.lazy import on_first_use

# Loaded on first use, so that `sendmail` starts quickly.
_LAZY = {
    "Aliases": "_directory",
    "Entry": "_spool.entries",
    "Filter": "_spool.entries",
    "Message": "_message",
    "Outcome": "_errors",
    "Pickup": "_receiver.pickup",
    "Recipient": "_protocol.events",
    "Reject": "_errors",
    "Relay": "_relay.relay",
    "Routes": "_relay.routes",
    "Schedule": "_relay.attempts",
    "Server": "_receiver.server",
    "SigningKey": "_keys",
    "Spool": "_spool.spool",
    "SpoolError": "_errors",
    "Stats": "_spool.spool",
    "Tally": "_relay.attempts",
    "Undelivered": "_errors",
    "Unreachable": "_errors",
    "dkim": "stages",
    "maildir": "stages",
    "mbox": "stages",
    "pipeline": "_receiver.server",
    "relay": "_relay.relay",
    "relay_pipeline": "_relay.relay",
    "send": "_relay.sending",
    "serve": "_receiver.server",
    "smtp": "stages",
    "spool": "stages",
    "spooled": "_relay.spooled",
    "time_relay": "_experiment",
}

if TYPE_CHECKING:
    from pipeflow.net import Server

    from ._directory import Aliases
    from ._errors import Outcome, Reject, SpoolError, Undelivered, Unreachable
    from ._experiment import time_relay
    from ._keys import SigningKey
    from ._message import Message
    from ._protocol.events import Recipient
    from ._receiver.pickup import Pickup
    from ._receiver.server import pipeline, serve
    from ._relay.attempts import Schedule, Tally
    from ._relay.relay import Relay, relay, relay_pipeline
    from ._relay.routes import Routes
    from ._relay.sending import send
    from ._relay.spooled import spooled
    from ._spool.entries import Entry, Filter
    from ._spool.spool import Spool, Stats
    from .stages import dkim, maildir, mbox, smtp, spool
else:
    __getattr__ = on_first_use(globals(), _LAZY)

__all__ = [
    "Aliases",
    "Entry",
    "Filter",
    "Message",
    "Outcome",
    "Pickup",
    "Recipient",
    "Reject",
    "Relay",
    "Routes",
    "Schedule",
    "Server",
    "SigningKey",
    "Spool",
    "SpoolError",
    "Stats",
    "Tally",
    "Undelivered",
    "Unreachable",
    "dkim",
    "maildir",
    "mbox",
    "pipeline",
    "relay",
    "relay_pipeline",
    "send",
    "serve",
    "smtp",
    "spool",
    "spooled",
    "time_relay",
]
