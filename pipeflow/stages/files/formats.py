"""JSON Lines and CSV, in and out."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, Final

from ...compose.calls.failures import Failed
from ...errors import SpecError
from ...extend import (
    IO,
    Delay,
    Expand,
    Map,
    Place,
    Placed,
    Regroup,
    Scanner,
    Select,
    Step,
    Work,
    builtin,
    named,
)
from ...flow import Flow, label, pipe
from ...graph.steps import require_plain
from ...spec.scanner import suggestion
from ...spec.signature import read_words
from ...spec.strings import check_character
from ..neighbours import counting_after, counting_before, is_given, next_takes, upstream
from ..python.functions import map as map_stage
from ..streams.routing import connector
from ..streams.subroutines import check
from ..text.two_outputs import Outputs, as_stage, replaced_by
from .encoding import KEEP_STRAY_BYTES, JsonText
from .lines import CrlfLine, FirstLine
from .parsing import SEPARATORS, BadRow, CsvParser, Header, OnBad, json_parser

Errors = Flow[Any, Any] | str | None

_SURROGATE: Final = re.compile("[\ud800-\udfff]")
_ESCAPES: Final = str.maketrans({"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"})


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
            check(connector() | errors)
            diverting = named(map_stage(_raise_if_bad, errors=errors), name)
            if counting is None:
                return replaced_by([rows | diverting | connector()])
            bad |= diverting
        kept = rows | good | connector() if place.outputs[0] else rows | good
        return replaced_by([pipe(kept, bad)])

    return Placed(choose)


@builtin("FROMJSON", outputs=2, takes=(FirstLine,), operands=lambda scanner: {})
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


def _json_writer(default: Callable[[Any], Any] | None) -> Callable[[Any], str]:
    encode = json.JSONEncoder(
        ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=default
    ).encode

    def write(value: Any) -> str:
        try:
            text = encode(value)
        except ValueError as error:
            if "float" in str(error):
                raise ValueError("NaN and infinity are not JSON compliant") from None
            raise
        # Half of a pair, or a stray byte: UTF-8 has no form for either.
        return text if text.isascii() else _SURROGATE.sub(lambda c: ascii(c[0])[1:-1], text)

    return write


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
        if isinstance(value, Failed):
            return value.as_json(default)
        return json.JSONEncoder().default(value) if default is None else default(value)

    return Map(_json_writer(convert))


_nested_json: Final = _json_writer(str)


def _as_text(value: object) -> str:
    """A value as a cell of a table."""
    if type(value) in (str, int, float):
        return str(value)
    if value is None:
        return ""
    if isinstance(value, bool | dict | list | tuple):
        return _nested_json(value)
    return value.decode(errors=KEEP_STRAY_BYTES) if isinstance(value, bytes) else str(value)


def _csv_operands(scanner: Scanner) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while option := scanner.keyword("HEADER", "NOHEADER", "SEParator"):
        if option == "separator":
            found[option] = scanner.require(scanner.character(), "one character")
        else:
            found["header"] = option == "header"
    return found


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
    operands=_csv_operands,
)
def from_csv(
    *, header: bool = True, separator: str | None = None, errors: Errors = None
) -> Placed[str, Any]:
    """Read lines of CSV, and write each row as a dict; with NOHEADER, as a list.

    Unless it is given, the separator is the comma, semicolon, tab or bar that the header shows. A
    quoted field may span lines, and empty rows are passed over. A row that is not valid, or has
    more or fewer fields than the header, fails the stage. If output 1 is connected, the row goes
    there instead, behind its line number and a colon. From Python, `errors` takes a flow for such
    rows, as in `pf.map`.

    Syntax:
        FROMCSV [{HEADER, NOHEADER}] [SEParator xorc]

    Example:
        literal fig,"soft, sweet"| literal name,notes| fromcsv
        => {'name': 'fig', 'notes': 'soft, sweet'}
    """
    _check_separator(separator or ",")

    def parser(place: Place, on_bad: OnBad) -> Regroup[str, Any]:
        # Straight from a file, a row is data. From elsewhere, files may have been run together.
        from_file, from_source = is_given(place, CrlfLine), len(list(upstream(place))) < 2
        rows = CsvParser(
            on_bad,
            header=header,
            separator=separator,
            may_repeat=lambda same_order: from_file or (same_order and from_source),
            reports_header=next_takes(place, Header),
        )
        return Regroup(rows.add, rows.finish, lambda: rows.unfinished)

    return _parsing("fromcsv", parser, errors)


@builtin("TOCSV", positional=True, takes=(Header, dict), gives=(str,), operands=_csv_operands)
def to_csv(
    *, header: bool = True, separator: str = ",", columns: Sequence[str] | None = None
) -> Step[Mapping[str, Any] | Iterable[Any], str]:
    """Write each dict or list as a row of CSV. Before the first dict, write its keys as a header.

    A later dict may lack a column, but may not bring a new one. From Python, `columns` names them.
    A cell that is a list, a dict, true or false is written as JSON, and null as nothing.

    Syntax:
        TOCSV [{HEADER, NOHEADER}] [SEParator xorc]

    Example:
        literal {"name": "fig", "notes": "soft, sweet"}| fromjson | tocsv
        => name,notes
        => fig,"soft, sweet"
    """
    _check_separator(separator)
    # `writerow` returns what `write` does: here, the row less its line end.
    lines = SimpleNamespace(write=itemgetter(slice(-2)))
    plainly: Callable[[Iterable[Any]], str] = csv.writer(lines, delimiter=separator).writerow
    quoted: Callable[[Iterable[Any]], str] = csv.writer(
        lines, delimiter=separator, quoting=csv.QUOTE_ALL
    ).writerow
    # What `fromcsv` would take for a sign of another layout, were it in the first line unquoted.
    misleading = re.compile(f"[{re.escape(SEPARATORS)}]|^[ \ufeff]| $|^sep=", re.IGNORECASE).search
    names = None if columns is None else list(dict.fromkeys(columns))
    blank = separator + " \t"
    lines_to_guard = 2  # the first; and the next, which might make one column look like a title

    def render(values: Iterable[Any]) -> str:
        nonlocal lines_to_guard
        cells = list(values)
        try:
            line = separator.join(cells)
        except TypeError:
            cells = [value if type(value) is str else _as_text(value) for value in cells]
            line = separator.join(cells)
        if line.count(separator) >= len(cells) or '"' in line or "\n" in line or "\r" in line:
            line = plainly(cells)
        if lines_to_guard:
            lines_to_guard -= 1
            is_telling = lines_to_guard or len(cells) == 1
            if is_telling and any(misleading(cell.replace(separator, "")) for cell in cells):
                return quoted(cells)
        # Unquoted, a row with nothing in it would be passed over.
        return line if line.strip(blank) else quoted(cells)

    def rows(record: Any) -> tuple[str, ...]:
        nonlocal header, names
        if type(record) is dict or isinstance(record, Mapping):
            if names is None:
                names = list(record)
            record = record.values() if [*record] == names else _in_order(record, names)
        elif type(record) is Header:
            names = names or list(record)
            is_due, header = header, False
            return (heading(),) if is_due else ()
        elif isinstance(record, str | bytes):
            raise TypeError("a row must be a dict or a list, not text")
        if header and names is not None:
            header = False
            return heading(), render(record)
        return (render(record),)

    def heading() -> str:
        line = render(names or ())
        return quoted(names or ()) if line.endswith(separator) else line

    return Regroup(rows, lambda: rows(Header()), bool) if columns else Expand(rows)


def _in_order(row: Mapping[str, Any], names: list[str]) -> Iterable[Any]:
    if new := row.keys() - names:
        first = next(name for name in row if name in new)
        raise ValueError(f"a row has the column {first!r}, which the header lacks")
    return map(row.get, names)


@builtin("FIELD", outputs=2, operands=lambda scanner: {"names": read_words(scanner)})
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

    def as_text(record: Any) -> str:
        if len(wanted) == 1:
            return _as_text(_value(record, wanted[0]))
        return "\t".join([_as_text(_value(record, name)).translate(_ESCAPES) for name in wanted])

    def as_columns(record: Any) -> Any:
        return {name: _value(record, name) for name in wanted}

    def choose(place: Place) -> Work[Any, Any]:
        pick = as_columns if next_takes(place, dict) else as_text
        last = [Header(dict.fromkeys(wanted))] if next_takes(place, Header) else []

        async def route(io: IO[Any, Any]) -> None:
            outputs = Outputs(io)
            async for record in io:
                try:
                    picked, stream = pick(record), 0
                except LookupError:
                    picked, stream = record, 1
                await outputs.write(picked, stream)
            for header in last:
                await outputs.write(header, 0)

        if any(place.outputs[1:]):
            return route
        return Regroup(lambda record: (pick(record),), lambda: last, bool) if last else Map(pick)

    return Placed(choose)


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


class MissingField(LookupError):
    def __str__(self) -> str:
        name, step, known = self.args
        listed = f"; it has {', '.join(known[:20])}" * bool(known)
        return f'a record has no field "{name}"{suggestion(step, known) or listed}'
