"""`pipeflow spool`: looking after a spool, while servers and relays use it."""

import json
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from email.headerregistry import AddressHeader
from email.message import EmailMessage
from email.parser import Parser
from email.policy import default
from typing import IO, Any

import click

from .._body import BLOCK, ScratchBody
from .._headers import BOM, FIELD, LINE_END, headers_of, name_of, without_stray_crs
from .._message import Message
from .._options import PATH, one_line_errors
from .spool import Entry, Spool


@click.group()
@click.option("--spool", "path", type=PATH, required=True, help="The spool's directory.")
@click.pass_context
def spool(context: click.Context, path: str) -> None:
    """List, add, show, retry and delete spooled mail, even while a server or relay runs."""
    context.obj = path


@contextmanager
def _opened(*, create: bool = False) -> Iterator[Spool]:
    with one_line_errors(), Spool(click.get_current_context().obj, create=create) as opened:
        yield opened


@spool.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
def list_(as_json: bool) -> None:
    """List the messages, oldest first."""
    write = sys.stdout.write
    with _opened() as opened:
        if as_json:
            write("[")
            for number, entry in enumerate(opened.entries()):
                write(",\n" * bool(number) + json.dumps(_as_data(entry)))
            write("]\n")
            return
        empty = True
        for entry in opened.entries():
            write(_describe(entry))
            empty = False
        if empty:
            click.echo("The spool is empty.", err=True)


@spool.command()
@click.option("--from", "sender", metavar="ADDRESS", help="[default: from the From header]")
@click.option("--to", multiple=True, metavar="ADDRESS", help="Repeatable.  [default: To, Cc, Bcc]")
@click.argument("files", nargs=-1, type=click.Path(dir_okay=False, allow_dash=True))
def add(sender: str | None, to: tuple[str, ...], files: tuple[str, ...]) -> None:
    """Add a message from each of FILES, or from standard input, and print their ids.

    If the recipients are taken from the headers, any Bcc header is removed.
    """
    with _opened(create=True) as opened, ExitStack() as scratch_files:
        messages = []
        for name in files or ["-"]:
            with click.open_file(name, "rb") as file:
                try:
                    scratch = scratch_files.enter_context(closing(ScratchBody(opened.path)))
                    messages.append(_read(file, sender, to, scratch))
                except ValueError as error:
                    source = "standard input" if name == "-" else name
                    raise click.ClickException(f"{source}: {error}") from None
        opened.add(*messages)
    for message in messages:
        click.echo(message.id)


@spool.command()
@click.argument("id")
def show(id: str) -> None:
    """Print a message exactly as it is stored, and its state on standard error."""
    with _opened() as opened:
        try:
            entry, message = opened.get(id)
        except KeyError:
            raise click.ClickException(f"the spool has no message {id}") from None
        click.echo(_describe(entry), err=True)
        sys.stdout.buffer.writelines(message.blocks())


@spool.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Failed messages too.")
def retry(ids: tuple[str, ...], everything: bool) -> None:
    """Try messages again now: those named, or else all that wait.

    A failed message starts afresh, for the recipients who never got it.
    """
    with _opened() as opened:
        chosen = [entry.id for entry in opened.entries()] if everything else ids or None
        _report(opened.retry(chosen), ids, "due now")


@spool.command()
@click.argument("ids", nargs=-1, required=True)
def delete(ids: tuple[str, ...]) -> None:
    """Delete messages, with no bounce. One that is already on the wire may still arrive."""
    with _opened() as opened:
        _report(opened.delete(ids), ids, "deleted")


def _report(found: set[str], asked: Iterable[str], what: str) -> None:
    click.echo(f"{len(found)} message{'s' * (len(found) != 1)} {what}", err=True)
    if missing := [id for id in asked if id not in found]:
        raise click.ClickException(f"the spool has no message {', '.join(missing)}")


def _read(file: IO[bytes], sender: str | None, to: Iterable[str], scratch: ScratchBody) -> Message:
    start = file.read(BLOCK).removeprefix(BOM)
    if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise ValueError("the message is in UTF-16, which mail cannot carry: save it as UTF-8")
    if (first := FIELD.match(start)) and not name_of(first) and FIELD.match(start, first.end()):
        start = start[first.end() :]  # The separator of the mbox from which it was saved.
    if not start:
        raise ValueError("the message is empty")
    head = headers_of(start)
    if sender is None or not to:
        text = LINE_END.sub(b"\n", without_stray_crs(head)).decode(errors="replace")
        headers = Parser(policy=default).parsestr(text, headersonly=True)
    if sender is None:
        sender = next(iter(_addresses(headers, "Sender", "From")), None)
        if sender is None:
            raise ValueError("there is no From header: give --from")
    if not to:
        to = _addresses(headers, "To", "Cc", "Bcc")
        if not to:
            raise ValueError("there is no To, Cc or Bcc header: give --to")
        shown = FIELD.sub(lambda field: b"" if name_of(field) == b"bcc" else field[0], head)
        start = shown + start[len(head) :]
    sender = "" if sender == "<>" else sender
    if not (more := file.read(BLOCK)):
        return Message(sender, to, start)
    scratch.append(start)
    while more:
        scratch.append(more)
        more = file.read(BLOCK)
    return Message(sender, to, scratch)


def _addresses(headers: EmailMessage, *names: str) -> list[str]:
    try:
        found: list[AddressHeader] = [each for name in names for each in headers.get_all(name, [])]
    except (IndexError, AttributeError, TypeError):  # How `email` meets some malformed lists.
        raise ValueError(f"cannot read the addresses in {' or '.join(names)}") from None
    addresses = [address.addr_spec for header in found for address in header.addresses]
    if "\ufffd" in "".join(addresses):
        raise ValueError(f"an address in {' or '.join(names)} is not UTF-8")
    return addresses


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _describe(entry: Entry) -> str:
    lines = [
        f"{entry.id}  {entry.state:8}  {_moment(entry.arrived)}  {entry.size} bytes"
        f"  from <{entry.sender}>"
    ]
    if entry.attempts and entry.next_attempt is not None:
        lines.append(f"    attempts: {entry.attempts}, next: {_moment(entry.next_attempt)}")
    for to, outcome in entry.recipients.items():
        lines.append(f"    {outcome.state:9}  <{to}>  {outcome.reason}".rstrip())
    return "\n".join(lines) + "\n"


def _as_data(entry: Entry) -> dict[str, Any]:
    return {
        **vars(entry),
        "arrived": _moment(entry.arrived),
        "next_attempt": entry.next_attempt and _moment(entry.next_attempt),
        "recipients": [
            {"address": to, "state": fate.state, "status": fate.status, "reason": fate.reason}
            for to, fate in entry.recipients.items()
        ],
    }
