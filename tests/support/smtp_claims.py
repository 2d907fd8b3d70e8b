"""Playing a relay's part against a spool, without a network."""

from contextlib import closing

from pipeflow.servers.smtp import Schedule
from pipeflow.servers.smtp._relay.bounce import Bouncer
from pipeflow.servers.smtp._relay.claims import Demand, SpoolClaims
from pipeflow.servers.smtp._relay.routes import RouteTable


def relay(spool, **schedule):
    return closing(SpoolClaims(spool, Schedule(**schedule), Bouncer("mx.test")))


def exchange(claims, finished, wanted, **options):
    demand = Demand(0, wanted, **options)
    claims.exchange(finished, [demand], RouteTable())
    return demand.claims


def attempt(claims, error):
    """Claim what is due, and report the same end for all of it."""
    held = exchange(claims, [], 1000)
    for claim in held:
        claim.error = error
    exchange(claims, held, 0)
    return [claim.message for claim in held]
