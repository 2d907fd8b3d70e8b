"""Ranges, strings, keys, and what the operand parsers make of anything at all."""

import importlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.effort import examples

import pipeflow as pf
from pipeflow.extend import Scanner
from pipeflow.spec.keys import SortKey, order_key
from pipeflow.spec.ranges import Range, as_range
from pipeflow.spec.strings import as_xrange, read_old_and_new, read_string

ends = st.integers(-11, 11).filter(bool)
simple_ranges = st.builds(
    lambda pair, unit, separator: Range(*pair, unit, separator),
    st.tuples(ends, ends).filter(lambda p: p[0] <= p[1] or (p[0] > 0) != (p[1] > 0)),
    st.sampled_from(["columns", "words", "fields"]),
    st.sampled_from(" ^"),
)
ranges = simple_ranges | st.builds(Range.of, simple_ranges, simple_ranges)


def by_counting(part, record):
    if part.within:
        record = by_counting(part.within, record)
    gap = re.escape(part.separator)
    unit = {"columns": "(?s:.)", "words": f"[^{gap}]+", "fields": f"(?:\\A|(?<={gap}))[^{gap}]*"}
    units = list(re.finditer(unit[part.unit], record))
    first, last = (n if n > 0 else len(units) + 1 + n for n in (part.first, part.last))
    chosen = [unit for number, unit in enumerate(units, 1) if first <= number <= last]
    return record[chosen[0].start() : chosen[-1].end()] if chosen else ""


@examples(500)
@given(ranges, st.text("ab  ^^\t\n", max_size=40))
def test_a_range_is_the_units_between_its_ends(part, record):
    start, stop = part.span()(record)
    assert 0 <= start <= stop <= len(record)
    assert part.getter()(record) == record[start:stop] == by_counting(part, record)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", "e"),
        ("*-3", "one"),
        ("5.3", "two"),
        ("2;5", "ne t"),
        ("2;-12", "ne"),
        ("-4.2", "fo"),
        ("W2", "two,3"),
        ("word 2-*", "two,3 four"),
        ("w -1", "four"),
        ("fieldsep , field 2", "3 four"),
        ("ws o fs 2c f1", "one two"),
        ("substr -1 of substring 1.3 of w2", "o"),
        ("w9", ""),
    ],
)
def test_every_way_to_write_a_range(text, expected):
    assert as_range(text).getter()("one two,3 four") == expected


@pytest.mark.parametrize("text", ["0", "5-2", "-1;-3", "-3--1", "3.0", "w", "fs ,", "substr 1 2"])
def test_a_bad_range_is_refused(text):
    with pytest.raises(pf.SpecError):
        as_range(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("/a b/", "a b"), ("//", ""), ("H6162", "ab"), ("b01100001", "a"), ("xabcx", "abc")],
)
def test_every_way_to_write_a_string(text, expected):
    assert read_string(Scanner(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/a/b/", ("a", "b")),
        ("/a/ /", ("a", " ")),
        ("/a/ b/ 2", ("a", " b")),
        ("/a/ /b/", ("a", "b")),
        ("/a/ //", ("a", "")),
        ("/a/ ,b/c,", ("a", "b/c")),
        ("x61 /1/", ("a", "1")),
    ],
)
def test_old_and_new_may_share_a_delimiter(text, expected):
    assert read_old_and_new(Scanner(text)) == expected


@pytest.mark.parametrize(
    ("word", "expected"),
    [("4", "4"), ("41", "A"), ("--/", "-./"), ("a.3", "abc"), ("fe-01", "\xfe\xff\0\1")],
)
def test_every_way_to_write_a_range_of_characters(word, expected):
    assert as_xrange(word) == expected


@examples(300)
@given(st.text("\0\t a5", max_size=6), st.text("\0\t a5", max_size=6), st.sampled_from(" 5\0"))
def test_padded_keys_compare_as_if_they_were_padded(left, right, pad):
    key = order_key([SortKey(pad=pad)])
    assert (key(left) < key(right)) == (left.ljust(6, pad) < right.ljust(6, pad))
    assert (key(left) == key(right)) == (left.ljust(6, pad) == right.ljust(6, pad))


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ("locate mixed /m/x", "mixed"),
        ("xlate a2e", "a2e"),
        ("spec a: 1-* 1", "a:"),
        ("spec 1-* 1 if a>b then", "if"),
        ("spec 1-* c2f 1", "c2f"),
        ("spec select second 1-* 1", "second"),
        ("block 80 vb", "vb"),
        ("deblock cms", "cms"),
        ("count pages", "pages"),
        ("sort w1 natural", "natural"),
        ("take 3 lines", "lines"),
        ("pick w1 like /a/", "like"),
        ("not reverse", "reverse"),
        ("totarget unique", "unique"),
    ],
)
def test_an_unsupported_operand_is_refused_by_name(spec, named):
    with pytest.raises(pf.SpecError) as refusal:
        pf.pipe(spec)
    assert named in refusal.value.reason


@pytest.mark.parametrize(
    "spec",
    [
        "not " * 2000 + "locate",
        "all " + "(" * 5000,
        "all " + "/a/ & " * 5000 + "/a/",
        "locate " + "substr 1 of " * 2000 + "1",
        "locate (" + "1 " * 5000 + ")",
        "sort " + "1 " * 5000,
        "spec " + "1 n " * 5000,
        "spec /a/ 99999999999",
        "pad 99999999999",
        "grep /" + "(" * 5000 + "/",
    ],
    ids=lambda spec: spec[:12],
)
def test_an_operand_past_a_limit_is_refused(spec):
    with pytest.raises(pf.SpecError):
        pf.pipe(spec)


FAMILIES = (
    "selecting changing cutting taking sorting joining specs sections comparing wrapping patterns "
    "blocking"
)
STAGES = [
    stage
    for family in FAMILIES.split()
    for stage in vars(importlib.import_module(f"pipeflow.stages.text.{family}")).values()
    if hasattr(stage, "declaration")
]
TOKENS = (
    "0 1 2 -1 40 * 1-* 2.3 -2;-1 w1 w-2 f2 w2-* fs ws , ( ) (1 3) /a/ // /a/b/ / x61 x6 a-z blank "
    "substr of string anyof not pad 999999999999999999 == > ¬ & ! {record} { \\ /(/ /\\9/ ß ² "
    "locate take chop n nw.2 anycase"
)


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.declaration.name)
@examples(40)
@given(data=st.data())
def test_any_operands_give_a_stage_or_a_spec_error(stage, data):
    keywords = re.findall(r"\b[A-Z]\w+", stage.__doc__.partition("Syntax:")[2]) or ["x"]
    word = st.sampled_from(TOKENS.split()) | st.sampled_from(keywords) | st.text(max_size=3)
    operands = " ".join(data.draw(st.lists(word, max_size=6)))
    try:
        flow = pf.pipe(f"{stage.declaration.name} {operands}")
    except pf.SpecError as error:
        assert error.reason
    else:
        assert flow.graph.nodes


@pytest.mark.parametrize(
    ("stage", "argument", "message"),
    [
        ("join", "-", "number of records must be a whole number, not '-'"),
        ("take", 1.5, "count must be a whole number"),
        ("spec", "1-* 1", "pf.pipe"),
        ("pick", "w1 == /a/", "from compare or contains"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_in_words(stage, argument, message):
    with pytest.raises(TypeError, match=message):
        getattr(pf.stages, stage)(argument).run_sync()


def test_dir_lists_the_stages_and_their_operands_for_completion():
    assert {"locate", "read_file", "not_", "words"} <= set(dir(pf.stages))
