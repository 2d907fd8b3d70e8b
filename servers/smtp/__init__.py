"""Mail: a receiver that says 250 only for what it has kept, a spool, and a relay.

    receiver    tcplisten | pool(session) | pool(spool, maildir, mbox or your flow)
    relay       spooled | pool(smtp)

See docs/mail.md.
"""

from pipeflow.net import Server

from ._errors import Outcome, Reject, SpoolError, Undelivered, Unreachable
from ._experiment import time_relay
from ._message import Message
from ._receiver.server import pipeline, serve
from ._relay.claims import Schedule, Tally
from ._relay.relay import Relay, relay, relay_pipeline
from ._relay.sending import send
from ._relay.spooled import spooled
from ._spool.spool import Entry, Spool, Stats
from .stages import maildir, mbox, smtp, spool

__all__ = [
    "Entry",
    "Message",
    "Outcome",
    "Reject",
    "Relay",
    "Schedule",
    "Server",
    "Spool",
    "SpoolError",
    "Stats",
    "Tally",
    "Undelivered",
    "Unreachable",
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
