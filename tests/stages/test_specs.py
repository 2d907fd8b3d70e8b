"""The `spec` stage. `;` separates records here."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.effort import examples

import pipeflow as pf
from pipeflow.stages import Number, Put, SelectInput, columns, spec, words

items = st.builds(
    Put,
    st.sampled_from([words(1), words(2), columns(2, 4), columns(1, -1), "", "k", " kk "]),
    st.integers(1, 12) | st.sampled_from(["next", "nextword", "nextfield"]),
    st.none() | st.integers(1, 5),
    st.sampled_from([None, "left", "right"]),
    strip=st.booleans(),
    pad=st.sampled_from(" ."),
)


def one_item_at_a_time(items, record):
    output = ""
    for item in items:
        data = item.source if isinstance(item.source, str) else item.source.getter()(record)
        if item.strip or item.align:
            data = data.strip(" ")
        if item.width and item.align == "right":
            data = (item.pad * item.width + data)[-item.width :]
        elif item.width:
            data = (data + item.pad * item.width)[: item.width]
        if not data:
            continue
        if isinstance(item.at, int):
            start = item.at - 1
            output = output.ljust(start, item.pad)[:start] + data + output[start + len(data) :]
        else:
            gap = {"next": "", "nextword": " ", "nextfield": "\t"}[item.at]
            output += gap * bool(output) + data
    return output


@examples(300)
@given(st.lists(items, min_size=1, max_size=6))
def test_the_compiled_layout_is_that_of_running_the_items_in_order(items):
    records = ["", " ", "a", "ab cde", " a  bcdefgh ij "]
    expected = [one_item_at_a_time(items, record) for record in records]
    assert (pf.source(records) | spec(items)).collect_sync() == expected


@pytest.mark.parametrize(
    ("operands", "records", "expected"),
    [
        ("pad . 1-* 1.4 centre", "a;abcdefg", ".a..;bcde"),
        ("1-* 2-4 r", " a ", "   a"),
        ("fs , f2 nf f1 nfield.2", "a,b", "b,a "),
        ("recno from -1 by -2 strip 1", "a;b", "-1;-3"),
        ("1-* d2c 1 /=/ n", "-2;65", "\xff\xff\xff\xfe=;\0\0\0A="),
        ("1-* c2d 1", "\xff;\1\0", "         -1;        256"),
        ("1-* b2c 1 x41 c2x nw", "01100001", "a 41"),
        ("1 1 read /-/ n 1 n", "a;b;c", "a-b;c-"),
        ("1 1 readstop /-/ n 1 n", "a;;c", "a-;c"),
        ("1 1 write readstop 1 2", "a;b;c", "a; b;c"),
        ("1 1 write", "a;b", "a;b"),
        ("write 1 1", "a", ";a"),
        ("read 1 1", "a;b;c", "b;"),
        ("1 n " * 1000, "a", "a" * 1000),
    ],
    ids=lambda value: value[:30],
)
async def test_each_kind_of_item(operands, records, expected):
    flow = pf.source(records.split(";")) | f"spec {operands}"
    assert await flow.collect() == await flow.collect(plain=True) == expected.split(";")


@pytest.mark.parametrize(
    ("conversion", "record"), [("x2c", "6"), ("b2c", "0110"), ("d2c", "2147483648"), ("c2x", "€")]
)
def test_data_that_cannot_be_converted_is_an_error(conversion, record):
    with pytest.raises(pf.StageError, match=f"{conversion.upper()} needs"):
        (pf.source([record]) | f"spec 1-* {conversion} 1").collect_sync()


@pytest.mark.parametrize(("stop", "expected"), [("alleof", ["ax", "y"]), ("anyeof", ["ax"])])
async def test_stop_says_how_many_inputs_must_end(stop, expected):
    stage = pf.label(spec([Put(words(1)), SelectInput(1), Put(words(1))], stop=stop))
    assert await pf.pipe(pf.source("a") | stage, pf.source("xy") | stage).collect() == expected


async def test_read_applies_to_the_selected_input():
    stage = pf.label("spec 1 1 select 1 1 n read 1 n")
    flow = pf.pipe(pf.source("ab") | stage, pf.source("wxyz") | stage)
    assert await flow.collect() == ["awx", "byz"]


def test_an_undefined_input_is_refused_before_anything_runs():
    with pytest.raises(pf.SpecError, match="stream 1 is not defined"):
        (pf.source("a") | "spec select 1 1 1").collect_sync()


def test_each_run_counts_afresh():
    flow = pf.source("ab") | spec([Put(Number(), strip=True)])
    assert flow.collect_sync() == flow.collect_sync() == ["1", "2"]
