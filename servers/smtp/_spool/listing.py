"""The spool's contents as text and as JSON."""

from datetime import datetime
from itertools import islice
from typing import Any

from .entries import STATES, DomainSummary, Entry
from .spool import Spool

MOST_IN_OVERVIEW = 5000  # lines


def overview(spool: Spool) -> list[str]:
    """What `sendmail -bp` prints."""
    depth, _, failed = spool.stats()
    if not depth + failed:
        return ["Mail queue is empty"]  # Monitors look for these words.
    every_line = (line for entry in spool.entries() for line in describe(entry).splitlines())
    lines = list(islice(every_line, MOST_IN_OVERVIEW))
    if len(lines) == MOST_IN_OVERVIEW:
        lines.append("... `pipeflow spool list` has the rest.")
    return [*lines, f"-- {depth} waiting, {failed} given up."]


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
        "oldest": _moment(summary.oldest),
        "reason": summary.reason,
    }


def _duration(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def describe(entry: Entry) -> str:
    lines = [
        f"{entry.id}  {entry.state:8}  {_moment(entry.arrived)}  {entry.size} bytes"
        f"  from <{entry.sender}>"
    ]
    if entry.attempts and entry.next_attempt is not None:
        lines.append(f"    attempts: {entry.attempts}, next: {_moment(entry.next_attempt)}")
    for to, outcome in entry.recipients.items():
        lines.append(f"    {outcome.state:9}  <{to}>  {outcome.reason}".rstrip())
    return "\n".join(lines) + "\n"


def as_data(entry: Entry) -> dict[str, Any]:
    return {
        **vars(entry),
        "arrived": _moment(entry.arrived),
        "next_attempt": entry.next_attempt and _moment(entry.next_attempt),
        "recipients": [
            {"address": to, "state": fate.state, "status": fate.status, "reason": fate.reason}
            for to, fate in entry.recipients.items()
        ],
    }
