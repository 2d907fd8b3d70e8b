"""CSV and JSON through files and the console, with the standard library as the oracle."""

import csv
import gzip
import io
import json
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support.effort import examples

import pipeflow as pf
from pipeflow.stages.files.csv_doubts import repeats_names

AWKWARD = "a=1 ,;\t|\"'\n\r\\é\u2028\x0c\x00\ufeff🍋"
ROUTES = st.sampled_from(["file", "file.gz", "console"])
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(AWKWARD + "\udce9", max_size=5),
    lambda values: st.lists(values) | st.dictionaries(st.text(AWKWARD, max_size=3), values),
    max_leaves=6,
)
quick = examples(100)


@st.composite
def tables(draw, names):
    header = draw(st.lists(names, min_size=1, max_size=3, unique=True))
    cells = st.text(AWKWARD, max_size=4)
    row = st.lists(cells, min_size=len(header), max_size=len(header))
    return [dict(zip(header, values, strict=True)) for values in draw(st.lists(row, min_size=1))]


@pytest.fixture(autouse=True, scope="module")
def folder(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("trips")):
        yield


def written(flow, route):
    if route == "console":
        with open("file", "w") as file, redirect_stdout(file):
            (flow | "console").run_sync()
    else:
        (flow | f"> {route}").run_sync()
    data = Path(route.replace("console", "file")).read_bytes()
    return (gzip.decompress(data) if route.endswith(".gz") else data).decode()


def read(text, route, rest):
    data = gzip.compress(text.encode()) if route.endswith(".gz") else text.encode()
    Path(route).write_bytes(data)
    with open(route) as file, patch.object(sys, "stdin", file):
        return pf.pipe(f"{'' if route == 'console' else '<'} {route} | {rest}").collect_sync()


@quick
@given(tables(st.text(AWKWARD.replace("\r", "").replace("\0", ""), max_size=3)), ROUTES)
def test_what_tocsv_writes_is_read_back_by_the_library_and_by_fromcsv(rows, route):
    text = written(pf.source(rows) | "tocsv raw", route)
    assert list(csv.DictReader(io.StringIO(text, newline=""))) == rows
    # Where the names need quotes, none are left to tell a row of them from a second header.
    assume(not any(repeats_names([*row.values()], [*row]) for row in rows))
    assert read(written(pf.source(rows) | "tocsv", route), route, "fromcsv") == rows


@quick
@given(tables(st.sampled_from(["id", "é", "a b"])), ROUTES, st.sampled_from(",;\t"), st.booleans())
def test_what_the_library_writes_is_read_by_fromcsv(rows, route, separator, quote_all):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=int(quote_all))
    writer.writerows([rows[0], *(row.values() for row in rows)])
    # Unquoted, blank cells are an empty row.
    expected = [
        row
        for row in rows
        if quote_all or len(row) == 1 or "".join(row.values()).strip(" \t".replace(separator, ""))
    ]
    assume(not any(repeats_names([*row.values()], [*row]) for row in rows))
    # Nothing shows the separator of a single column.
    option = f"separator {ord(separator):02x}" * (len(rows[0]) == 1)
    assert read(text.getvalue(), route, f"fromcsv header raw {option}") == expected


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_round_trip_keeps_each_kind_of_line_break_within_quotes(end):
    lines = ['id,"two\r\nlines"', '1,"a\r\nb\r\nc\nd\re"', "2,f"]
    assert read(end.join(lines) + end, "file", "fromcsv | tocsv") == lines
    assert pf.pipe("literal file| getfiles | fromcsv | tocsv").collect_sync() == lines


@quick
@given(st.lists(JSON, max_size=4), ROUTES, st.booleans())
def test_json_lines_agree_with_the_library_both_ways(values, route, crlf):
    text = written(pf.source(values) | "tojson", route)
    assert list(map(json.loads, text.split("\n")[:-1])) == values
    assert read(text, route, "fromjson") == values
    theirs = "".join(json.dumps(value) + ("\r\n" if crlf else "\n") for value in values)
    assert read(theirs, route, "fromjson") == values
