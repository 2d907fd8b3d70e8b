"""What an error suggests by itself: a bad message, or a service that is down.

pipeflow imports none of the clients that raise these, so it goes by what they have in common.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Final

# What Python raises when it is given the wrong data.
_ABOUT_DATA: Final = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, AssertionError, RecursionError),
)
# A message may well name a file that is not there.
_ABOUT_A_PATH: Final = FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError
# The first two are the names that every database driver uses (PEP 249).
_OUTAGE_WORDS: Final = re.compile(
    r"OperationalError|InterfaceError|TransportError|connect|timeout|timed out|unavailable"
    r"|unreachable|outage|throttl|rate ?limit|(?-i:Down(?![a-z]))|\bdown\b",
    re.IGNORECASE,
)
_OUTAGE_STATUSES: Final = frozenset([401, 403, 407, 408, 429, *range(500, 600)])
_DEEPEST: Final = 10


def is_about_data(error: BaseException) -> bool:
    return isinstance(error, _ABOUT_DATA)


def is_lost_connection(error: BaseException) -> bool:
    return any(isinstance(each, ConnectionError) for each in islice(_causes(error), _DEEPEST))


def is_about_a_service(error: BaseException) -> bool:
    """A wrong yes only makes a message wait, so this leans that way."""
    for each in islice(_causes(error, implicit=True), _DEEPEST):
        if (status := _http_status(each)) is not None:
            return status in _OUTAGE_STATUSES
        if isinstance(each, OSError) and not isinstance(each, _ABOUT_A_PATH):
            return True
        names = " ".join(kind.__name__ for kind in type(each).__mro__)
        if _OUTAGE_WORDS.search(f"{names} {each}"):
            return True
    return False


def _causes(error: BaseException | None, *, implicit: bool = False) -> Iterator[BaseException]:
    """Client libraries wrap an error in their own."""
    while error is not None:
        yield error
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            error = error.__cause__ or (error.__context__ if implicit else None)


def _http_status(error: BaseException) -> int | None:
    for holder in error, getattr(error, "response", None):
        for name in "status_code", "status":
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status
    return None
