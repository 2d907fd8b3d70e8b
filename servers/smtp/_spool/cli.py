"""`pipeflow spool`: looking after a spool, while servers and relays use it."""

import json
import sys
import time
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from email.message import EmailMessage
from email.parser import Parser
from email.policy import default
from functools import wraps
from typing import IO, Any

import click

from .._arguments import DURATION, PATH, one_line_errors
from .._body import BLOCK, ScratchBody
from .._headers import BOM, FIELD, LINE_END, headers_of, name_of, without_stray_crs
from .._message import Message
from .entries import STATES, Filter, summarize
from .listing import as_data, describe, summary_as_data, summary_table
from .spool import Spool

_FILTERS = ("states", "domains", "senders", "older_than", "newer_than")


@click.group()
@click.option("--spool", "path", type=PATH, required=True, help="The spool's directory.")
@click.pass_context
def spool(context: click.Context, path: str) -> None:
    """List, add, retry, hold and delete spooled mail, even while a server or relay runs."""
    context.obj = path


@contextmanager
def _opened(*, create: bool = False) -> Iterator[Spool]:
    with one_line_errors(), Spool(click.get_current_context().obj, create=create) as opened:
        yield opened


def _filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Add the filters to a command, which gets them as `only`. That is None if there are none."""

    @click.option("--state", "states", type=click.Choice(STATES), multiple=True, help="Repeatable.")
    @click.option(
        "--domain", "domains", multiple=True, help="Of a recipient who lacks the message."
    )
    @click.option("--sender", "senders", multiple=True, help="An address, a domain, or <>.")
    @click.option("--older-than", type=DURATION, help="By the time of its arrival.")
    @click.option("--newer-than", type=DURATION)
    @wraps(command)
    def with_filter(**options: Any) -> None:
        given = {name: options.pop(name) for name in _FILTERS}
        given = {name: value for name, value in given.items() if value not in (None, ())}
        if "" in given.get("senders", ()):  # As from a shell variable that is not set.
            raise click.UsageError("--sender is empty: the sender of a bounce is written <>")
        with one_line_errors():
            only = Filter(**given) if given else None
        command(only=only, **options)

    # A variable such as PIPEFLOW_DOMAIN is for the server, and must not choose what is deleted.
    for option in with_filter.__click_params__:  # type: ignore[attr-defined]
        if option.name in _FILTERS:
            option.envvar = []
    return with_filter


@spool.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@_filtered
def list_(as_json: bool, only: Filter | None) -> None:
    """List the messages, oldest first."""
    write = sys.stdout.write
    with _opened() as opened:
        if as_json:
            _print_array(map(as_data, opened.entries(only)))
            return
        empty = True
        for entry in opened.entries(only):
            write(describe(entry))
            empty = False
        if empty:
            click.echo("No message matches." if only else "The spool is empty.", err=True)


@spool.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@_filtered
def summary(as_json: bool, only: Filter | None) -> None:
    """Count the messages for each domain, the one with the most first."""
    with _opened() as opened:
        summaries = summarize(opened.entries(only))
    if as_json:
        _print_array(map(summary_as_data, summaries))
    elif summaries:
        click.echo(summary_table(summaries, time.time()))
    else:
        click.echo("No message matches." if only else "The spool is empty.", err=True)


def _print_array(items: Iterable[object]) -> None:
    sys.stdout.write("[")
    for number, item in enumerate(items):
        sys.stdout.write(f",\n{json.dumps(item)}" if number else json.dumps(item))
    sys.stdout.write("]\n")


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
        click.echo(describe(entry), err=True)
        sys.stdout.buffer.writelines(message.blocks())


@spool.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Failed messages too.")
@_filtered
def retry(ids: tuple[str, ...], everything: bool, only: Filter | None) -> None:
    """Try messages again now: those named, or else all that wait and pass the filters.

    A failed message starts afresh, for the recipients who never got it, and its bounce is deleted
    if that has not gone yet.
    """
    with _opened() as opened:
        _report(opened.retry(ids or None, only, failed=everything), ids, only, "due now")


@spool.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, envvar=[], help="Every message.")
@_filtered
def delete(ids: tuple[str, ...], everything: bool, only: Filter | None) -> None:
    """Delete messages, with no bounce. One that is already on the wire may still arrive.

    With --domain, a message stays for those who wait for it in other domains.
    """
    _require_choice(ids or only or everything)
    with _opened() as opened:
        found = opened.prune(ids or None, only)
    lost = [count for count in found.values() if count is not None]
    click.echo(f"{_counted(len(found) - len(lost), 'message')} deleted", err=True)
    if lost:
        people, kept = _counted(sum(lost), "recipient"), _counted(len(lost), "message")
        click.echo(f"{people} removed from {kept} that others still wait for", err=True)
    _require_found(found, ids, only, "message")


@spool.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, envvar=[], help="Every message that waits.")
@_filtered
def hold(ids: tuple[str, ...], everything: bool, only: Filter | None) -> None:
    """Keep messages from being sent or given up, until they are released."""
    _require_choice(ids or only or everything)
    with _opened() as opened:
        _report(opened.hold(ids or None, only), ids, only, "on hold", "waiting message")


@spool.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, envvar=[], help="Every message on hold.")
@_filtered
def release(ids: tuple[str, ...], everything: bool, only: Filter | None) -> None:
    """End the hold on messages, and try them now."""
    _require_choice(ids or only or everything)
    with _opened() as opened:
        _report(opened.release(ids or None, only), ids, only, "released")


def _require_choice(chosen: object) -> None:
    if not chosen:
        raise click.UsageError("name some messages, or give a filter such as --domain, or --all")


def _report(
    found: set[str], asked: Iterable[str], only: Filter | None, what: str, kind: str = "message"
) -> None:
    click.echo(f"{_counted(len(found), 'message')} {what}", err=True)
    _require_found(found, asked, only, kind)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _require_found(
    found: Container[str], asked: Iterable[str], only: Filter | None, kind: str
) -> None:
    if missing := [id for id in asked if id not in found]:
        such = "such " if only else ""
        raise click.ClickException(f"the spool has no {such}{kind} {', '.join(missing)}")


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
        found: list[Any] = [each for name in names for each in headers.get_all(name, [])]
    except (IndexError, AttributeError, TypeError):  # How `email` meets some malformed lists.
        raise ValueError(f"cannot read the addresses in {' or '.join(names)}") from None
    for header in found:  # `email` would keep the first of two that have no comma between them.
        if any("invalid address" in str(defect) for defect in header.defects):
            raise ValueError(f"cannot read the addresses in {header.name}: is a comma missing?")
    addresses = [address.addr_spec for header in found for address in header.addresses]
    if "\ufffd" in "".join(addresses):
        raise ValueError(f"an address in {' or '.join(names)} is not UTF-8")
    return addresses
