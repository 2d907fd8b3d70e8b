"""JSON Lines and CSV, in and out."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from operator import itemgetter
from typing import Any

from ...extend import (
    IO,
    Delay,
    Error,
    Expand,
    Flow,
    Map,
    Node,
    Place,
    Placed,
    Regroup,
    Scanner,
    Select,
    SpecError,
    Step,
    Work,
    as_flow,
    builtin,
    named,
    require_plain,
)
from ...extend.flows import label, pipe
from ...extend.operands import check_character, read_words, suggestion
from ..neighbours import (
    counting_after,
    counting_before,
    downstream,
    maker_of_input,
    next_takes,
)
from ..streams.routing import connector
from ..streams.subroutines import check
from ..text.two_outputs import Outputs, as_stage, replaced_by
from .bad_rows import BadRow, OnBad
from .csv_reading import CsvParser
from .csv_writing import CsvWriter, as_text
from .encoding import JsonText
from .headings import Heading
from .json_text import json_parser, json_writer
from .lines import CrlfLine, FirstLine

Errors = Flow[Any, Any] | str | None


class _BadText(str):
    """The text of a bad row, on its way to output 1 or to the `errors` flow."""

    error: BadRow


def _fail(bad: BadRow) -> Sequence[Any]:
    raise bad from None


def _set_aside(bad: BadRow) -> Sequence[Any]:
    text = _BadText(bad.text)
    text.error = bad
    return (text,)


def _raise_if_bad(row: Any) -> Any:
    if type(row) is _BadText:
        raise row.error
    return row


def _errors_flow(*, errors: Errors = None, **_: object) -> list[Flow[Any, Any]]:
    """Declared, so that a checkpoint can refuse one that would replace its file in every run."""
    return [] if errors is None else [as_flow(errors)]


def _parsing(
    name: str, parser: Callable[[Place, OnBad], Step[Any, Any]], errors: Errors
) -> Placed[Any, Any]:
    """The work of a parser whose bad rows go to output 1 or to `errors`, or else fail it."""

    def choose(place: Place) -> Work[Any, Any]:
        if errors is None and not any(place.outputs[1:]):
            return parser(place, _fail)
        rows = connector() | as_stage(name, lambda: parser(place, _set_aside))
        if errors is not None and any(place.outputs[1:]):
            raise SpecError(f"{name}: bad rows go to errors= or to output 1, not to both")
        good = label(as_stage(name, lambda: Select(lambda row: type(row) is not _BadText), 2))
        # A checkpoint behind this stage has it read the bad rows again, so they need a count too.
        counting = counting_after(place)
        bad: Flow[Any, Any] = good if counting is None else good | counting.stage(name)
        if errors is None:
            bad = bad | as_stage(name, lambda: Map(lambda row: row.error.numbered())) | connector(1)
        else:
            from ..python.functions import map as map_stage  # slow to load, and seldom needed

            check(connector() | errors)
            diverting = named(map_stage(_raise_if_bad, errors=errors), name)
            if counting is None:
                return replaced_by([rows | diverting | connector()])
            bad |= diverting
        kept = rows | good | connector() if place.outputs[0] else rows | good
        return replaced_by([pipe(kept, bad)])

    return Placed(choose)


@builtin("FROMJSON", outputs=2, takes=(FirstLine,), needs=_errors_flow, operands=lambda scanner: {})
def from_json(*, errors: Errors = None) -> Placed[str | bytes, Any]:
    """Read each record as one JSON value, as in JSON Lines. Blank records are passed over.

    A line that is not JSON fails the stage. If output 1 is connected, the line goes there instead,
    behind its number and a colon. From Python, `errors` takes a flow for them, as in `pf.map`.

    Example:
        literal {"name": "fig", "ripe": true}| fromjson
        => {'name': 'fig', 'ripe': True}
    """
    return _parsing("fromjson", _json_step, errors)


def _json_step(place: Place, on_bad: OnBad) -> Expand[Any, Any]:
    if (counting := counting_before(place)) is None:
        return Expand(json_parser(on_bad))

    def resuming(io: IO[Any, Any]) -> AbstractAsyncContextManager[Any]:
        return nullcontext(json_parser(on_bad, counting.counts(io).line))

    return Expand(json_parser(on_bad), open=resuming)


@builtin("TOJSON", gives=(str, JsonText), operands=lambda scanner: {})
def to_json(*, default: Callable[[Any], Any] | None = None) -> Map[Any, str]:
    """Write each record as one line of JSON.

    From Python, `default` converts what JSON has no form for. The `pf.Failed` of an `errors` flow
    becomes an object with its `record`, `error`, `attempts` and `stage`.

    Example:
        literal ripe "fig"| tojson
        => "ripe \\"fig\\""
    """
    require_plain(default, "default")

    def convert(value: object) -> object:
        from ...extend.calls import Failed  # slow to load, and seldom needed

        if isinstance(value, Failed):
            return value.as_json(default)
        return json.JSONEncoder().default(value) if default is None else default(value)

    return Map(json_writer(convert))


def _csv_operands(scanner: Scanner) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while option := scanner.keyword("HEADER", "NOHEADER", "SEParator", "RAW"):
        if option == "separator":
            found[option] = scanner.require(scanner.character(), "one character")
        elif option == "raw":
            found[option] = True
        else:
            found["header"] = option == "header"
    return found


def _columns(place: Place, node: Node | None) -> list[str]:
    """The names in the dicts that `node` writes in this run, as far as it has said."""
    columns: list[str] = place.shared.setdefault((_columns, node), [])
    return columns


def _check_separator(separator: str) -> None:
    check_character(separator, "the separator")
    if separator in '"\r\n':
        raise ValueError(f"the separator cannot be {separator!r}")


@builtin(
    "FROMCSV",
    positional=True,
    outputs=2,
    delay=Delay.SOME,
    takes=(FirstLine, CrlfLine),
    gives=(dict,),
    needs=_errors_flow,
    operands=_csv_operands,
)
def from_csv(
    *,
    header: bool | None = None,
    separator: str | None = None,
    raw: bool = False,
    errors: Errors = None,
) -> Placed[str, Any]:
    """Read lines of CSV, and write each row as a dict; with NOHEADER, as a list.

    Unless it is given, the separator is the comma, semicolon, tab or bar that the file shows. If
    that is not certain, or the first row looks like a title, the stage fails and asks. HEADER says
    that the first row is the header, whatever follows. The apostrophe that `tocsv` puts before a
    formula is taken off, unless RAW is given.

    A quoted field may span lines, and empty rows are passed over. A row that is not valid, or has
    more or fewer fields than the header, or repeats it, fails the stage. If output 1 is connected,
    the row goes there instead, behind its line number and a colon. From Python, `errors` takes a
    flow for such rows, as in `pf.map`.

    Syntax:
        FROMCSV [{HEADER, NOHEADER}] [SEParator xorc] [RAW]

    Example:
        literal fig,"soft, sweet"| literal name,notes| fromcsv
        => {'name': 'fig', 'notes': 'soft, sweet'}
    """
    _check_separator(separator or ",")

    def parser(place: Place, on_bad: OnBad) -> Regroup[str, Any]:
        rows = CsvParser(on_bad, header, separator or "", raw, _columns(place, place.node))
        return Regroup(rows.add, rows.finish, lambda: rows.unfinished, needs_end=True)

    return _parsing("fromcsv", parser, errors)


@builtin("TOCSV", positional=True, takes=(dict,), gives=(str,), operands=_csv_operands)
def to_csv(
    *,
    header: bool = True,
    separator: str = ",",
    raw: bool = False,
    columns: Sequence[str] | None = None,
) -> Placed[Mapping[str, Any] | Iterable[Any], str]:
    """Write each dict or list as a row of CSV. Before the first dict, write its keys as a header.

    A later dict may lack a column, but may not bring a new one. From Python, `columns` names them.
    A cell that is a list, a dict, true or false is written as JSON, and null as nothing. Text that
    a spreadsheet would run as a formula gets an apostrophe before it, unless RAW is given.

    Syntax:
        TOCSV [{HEADER, NOHEADER}] [SEParator xorc] [RAW]

    Example:
        literal {"name": "fig", "notes": "soft, sweet"}| fromjson | tocsv
        => name,notes
        => fig,"soft, sweet"
    """
    _check_separator(separator)

    def choose(place: Place) -> Work[Any, str]:
        maker = maker_of_input(place)
        lines = CsvWriter(
            header=header,
            separator=separator,
            raw=raw,
            columns=columns,
            known_columns=_columns(place, maker),
            marks_heading=any(Heading in node.call.declaration.takes for node in downstream(place)),
        )
        # Only a step with nothing to do at the end can be fused behind receipts.
        may_owe_header = header and (columns or (maker and dict in maker.call.declaration.gives))
        return Regroup(lines.add, lines.finish, bool) if may_owe_header else Expand(lines.add)

    return Placed(choose)


@builtin("FIELD", outputs=2, gives=(dict,), operands=lambda scanner: {"names": read_words(scanner)})
def field(names: str | Sequence[str]) -> Placed[Any, Any]:
    r"""Write named fields of each record from `fromjson` or `fromcsv`, as text.

    A value is written as `tocsv` writes a cell. Several are parted by tabs, so later stages know
    them as f1, f2 and so on; a tab, line end or backslash within one is then written as \t, \n, \r
    or \\. `user.name` and `tags.0` reach into a value, and a name with blanks goes in quotes.
    Directly before `tocsv`, the stage chooses the columns instead.

    A record that lacks a field fails the stage, or goes to output 1 if that is connected.

    Syntax:
        FIELD name...

    Example:
        literal {"user": {"name": "Ann"}, "age": 7}| fromjson | field user.name
        => Ann
    """
    wanted = [names] if isinstance(names, str) else list(names)
    if not wanted:
        raise ValueError("the name of a field is missing")

    by_keys, count = itemgetter(*wanted), len(wanted)
    is_all_text = True  # so far, as the values of a CSV are

    def one(record: Any) -> str:
        value = record.get(wanted[0]) if type(record) is dict else None
        return value if type(value) is str else as_text(_value(record, wanted[0]))

    def several(record: Any) -> str:
        nonlocal is_all_text
        try:
            values = by_keys(record) if type(record) is dict else cells(record)
        except KeyError:  # A name may reach into a value.
            values = cells(record)
        if not is_all_text:
            values = [value if type(value) is str else as_text(value) for value in values]
        try:
            line = "\t".join(values)
        except TypeError:
            is_all_text = False
            return several(record)
        if line.count("\t") >= count or "\\" in line or "\n" in line or "\r" in line:
            return "\t".join(map(_escaped, cells(record)))
        return line

    def cells(record: Any) -> list[str]:
        return [as_text(_value(record, name)) for name in wanted]

    def as_columns(record: Any) -> Any:
        return {name: _value(record, name) for name in wanted}

    def choose(place: Place) -> Work[Any, Any]:
        pick = as_columns if next_takes(place, dict) else one if len(wanted) == 1 else several
        if pick is as_columns:
            _columns(place, place.node)[:] = dict.fromkeys(wanted)

        async def route(io: IO[Any, Any]) -> None:
            outputs = Outputs(io)
            async for record in io:
                try:
                    picked, stream = pick(record), 0
                except LookupError:
                    picked, stream = record, 1
                await outputs.write(picked, stream)

        return route if any(place.outputs[1:]) else Map(pick)

    return Placed(choose)


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\t", r"\t").replace("\n", r"\n").replace("\r", r"\r")


def _value(record: Any, name: str) -> Any:
    if type(record) is dict and name in record:
        return record[name]
    if isinstance(record, str | bytes):
        raise TypeError("text has no named fields: put fromjson or fromcsv first")
    for step in [name] if isinstance(record, Mapping) and name in record else name.split("."):
        if isinstance(record, Mapping) and step in record:
            record = record[step]
        elif isinstance(record, list | tuple) and step.isdecimal() and int(step) < len(record):
            record = record[int(step)]
        else:
            known = map(str, record) if isinstance(record, Mapping) else ()
            raise MissingField(name, step, list(known))
    return record


class MissingField(Error, LookupError):
    def __str__(self) -> str:
        name, step, known = self.args
        listed = f"; it has {', '.join(known[:20])}" if known else ""
        return f'a record has no field "{name}"{suggestion(step, known) or listed}'
