"""Making now every change that the spool and the relay would make later, so that one may sign."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import anyio.to_thread

from pipeflow.extend import Map, builtin

from ._body import DerivedBody
from ._headers import headers_of
from ._lines import LineWriter, as_lines
from ._message import Message, require_message, with_body
from ._rewriting import with_ascii_domains, with_complete_header


def finished(message: Message) -> Message:
    """`message` as any next hop would get it. For a large one this blocks, and reads it once."""
    message = with_complete_header(message)
    if not message.ascii and not headers_of(start := next(message.blocks())).isascii():
        message, _ = with_ascii_domains(message, start)
    if not message.large:
        text = as_lines(message.body)
        return message if text == message.body else with_body(message, text)
    lines = partial(_lines_of, message)
    return with_body(message, DerivedBody(lines, sum(map(len, lines())), message.ascii))


def changing(change: Callable[[Message], Message]) -> Map[Message, Message]:
    """The step that changes each message: at once, or in a thread if it is large."""

    def step(record: Message) -> Message | Awaitable[Message]:
        if require_message(record).large:
            return anyio.to_thread.run_sync(change, record)
        return change(record)

    return Map(step, awaits=True)  # type: ignore[arg-type]


@builtin("finish", stateless=True, in_specs=False)
def finish(*, submitted_only: bool = False) -> Map[Message, Message]:
    if submitted_only:
        return changing(lambda mail: mail if mail.submitted_to is None else finished(mail))
    return changing(finished)


def _lines_of(message: Message) -> Iterator[bytes]:
    writer = LineWriter()
    yield from map(writer.feed, message.blocks())
    yield writer.end()
