"""The spool's contents as text and as JSON."""

from typing import Any

from .._overview import Listing, moment
from .entries import STATES, DomainSummary, Entry
from .spool import Spool


def spool_listing(spool: Spool) -> Listing:
    depth, _, failed = spool.stats()
    lines = (line for entry in spool.entries() for line in describe(entry).splitlines())
    return Listing(lines, depth, failed)


def summary_table(summaries: list[DomainSummary], now: float) -> str:
    width = max(len("domain"), *(len(each.domain) for each in summaries))
    lines = [f"{'domain':{width}}{''.join(f'{s:>9}' for s in STATES)}   oldest  latest reply"]
    for each in summaries:
        counts = "".join(f"{each.states[state]:9}" for state in STATES)
        age = _duration(now - each.oldest)
        lines.append(f"{each.domain:{width}}{counts}{age:>9}  {each.reason}".rstrip())
    return "\n".join(lines)


def summary_as_data(summary: DomainSummary) -> dict[str, Any]:
    return {
        "domain": summary.domain,
        "messages": summary.states.total(),
        **{state: summary.states[state] for state in STATES},
        "oldest": moment(summary.oldest),
        "reason": summary.reason,
    }


def _duration(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def describe(entry: Entry) -> str:
    lines = [
        f"{entry.id}  {entry.state:8}  {moment(entry.arrived)}  {entry.size} bytes"
        f"  from <{entry.sender}>"
    ]
    if entry.attempts and entry.next_attempt is not None:
        lines.append(f"    attempts: {entry.attempts}, next: {moment(entry.next_attempt)}")
    for to, outcome in entry.recipients.items():
        lines.append(f"    {outcome.state:9}  <{to}>  {outcome.reason}".rstrip())
    return "\n".join(lines) + "\n"


def as_data(entry: Entry) -> dict[str, Any]:
    return {
        **vars(entry),
        "arrived": moment(entry.arrived),
        "next_attempt": entry.next_attempt and moment(entry.next_attempt),
        "recipients": [
            {"address": to, "state": fate.state, "status": fate.status, "reason": fate.reason}
            for to, fate in entry.recipients.items()
        ],
    }
