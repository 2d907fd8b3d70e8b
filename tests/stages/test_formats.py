"""JSON Lines, CSV, and framing."""

import csv
import io
import pickle
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.effort import examples

import pipeflow as pf

stages = pf.stages


def through(flow, records, plain=False):
    return (pf.source(records) | flow).collect_sync(plain=plain)


def test_json_values_survive_a_file(tmp_path):
    values = [{"é": [1.5, None, "two\nlines\u2028"]}, "", 0]
    through("tojson" | stages.write_file(tmp_path / "f"), values)
    assert (stages.read_file(tmp_path / "f") | "fromjson").collect_sync() == values


def test_json_lines_may_be_blank_indented_or_bytes():
    assert through("fromjson", ["", " [1] ", "  ", b"2"]) == [[1], 2]


@pytest.mark.parametrize(
    ("spec", "records", "reason"),
    [
        ("fromjson", ["1", "", "{"], "line 3 is not one JSON value"),
        ("fromjson", ['"a'], "string starting at column 1"),
        ("fromjson", ["1 2"], "line 1 .*Extra data"),
        ("tojson", [float("nan")], "not JSON compliant"),
        ("fromcsv", ["a,b", "1,2", "1,2,3"], "line 3 has 3 fields, but the header has 2"),
        ("fromcsv", ["a,b", '1,"2', "3,4"], "line 2 opens a quotation that is not closed"),
        ("fromcsv", ["a,b", '"1"x,2'], "line 2 is not valid CSV"),
        ("fromcsv", ["name;price, EUR;n", "fig;1,5;3"], "parted by ',' or by ';'"),
        ("fromcsv noheader", ["fig;1,5"], "parted by ',' or by ';'.*separator ;"),
        ("fromcsv noheader", ["Sales", "a|b"], "line 2 .* or by '[|]'.*separator 7c"),
        ("fromcsv", ["a,a"], "two columns named 'a'"),
        ("fromcsv", ["name;price, EUR", "fig;1,5"], "parted by ',' or by ';'"),
        ("fromcsv", ["a,b", "1,2", "3,4,5"], 'all that is above it is a title, put "drop 2"'),
        ("fromcsv", ["Sales", "", "a,b", "1,2"], 'title, put "drop 2"'),
        ("fromcsv", ["Sales", "a;b", "1;2"], 'title, put "drop 1"'),
        ("fromcsv", ["Sales,,", "a,b,c", "1,2,3"], 'title, put "drop 1"'),
        ("fromcsv", ["Sales, 2026", "a,b,c", "1,2,3"], 'title, put "drop 1"'),
        ("fromcsv", ["a,b", "1,2", "b,a", "2,1"], "line 3 looks like the header of another file"),
        ("strip | fromcsv", ["a,b", "1,2", "a,b"], "line 3 looks like the header of another file"),
        ("fromcsv", ["a,b", "1,2", "Smith, J,"], "line 3 has 3 fields"),
        ("fromcsv", [{"a": 1}], "a dict is not text"),
        ("fromjson", ["[", '  {"a": 1}', "]"], r'several lines.*"join \*"'),
        ("fromjson", ['[{"a": 1},', '{"a": 2}]'], "several lines"),
        ("fromjson", ["[" * 100_000 + "1"], "line 1 cannot be read as JSON"),
        ("field nmae", [{"name": 1}], 'no field "nmae"; did you mean "name"'),
        ("field name", ['{"name": 1}'], "put fromjson or fromcsv first"),
        ("sort numeric", ["1", "size"], "'size' does not begin with a plain number"),
        ("sort numeric", ["1", "1,200"], "'1,200' does not begin with a plain number"),
        ("tocsv", [{"a": 1}, {"b": 2}], "column 'b'"),
        ("tocsv", ["text"], "dict or a list"),
        ("frame", [b"a\nb"], "line end"),
        ("frame length 1", [bytes(256)], "too many"),
        ("deframe length 2", [b"\0\2a"], "ends 3 bytes into a message"),
        ("deframe length", [b"\x7f\0\0\0"], "limit"),
        ("deframe limit 3", [b"ab", b"cd"], "limit"),
        ("deframe limit 3", [b"abcd\n"], "limit"),
        ("deframe", ["text"], "bytes"),
    ],
)
def test_bad_data_is_an_error_that_names_the_cause(spec, records, reason):
    with pytest.raises(pf.StageError, match=reason):
        through(spec, records)


@examples(60)
@given(st.lists(st.lists(st.text('a ,"\n', max_size=4), min_size=1, max_size=3)), st.booleans())
def test_csv_agrees_with_the_standard_library(rows, plain):
    text = "".join(f"{row}\n" for row in through("tocsv", rows))
    assert list(csv.reader(io.StringIO(text))) == rows
    assert through("fromcsv noheader", text.split("\n"), plain) == rows


def test_csv_rows_are_dicts_under_a_header():
    rows = through("fromcsv separator ;", ["a;b", "", "  ", '1,5;"x;y"'])
    assert rows == [{"a": "1,5", "b": "x;y"}]
    assert through("tocsv", [*rows, {"b": 2}]) == ["a,b", '"1,5",x;y', ",2"]
    assert through(stages.to_csv(columns=["b", "a"], header=False), [{"a": 1}]) == [",1"]


ROWS = [{"id": "1", "name": "fig"}, {"id": "2", "name": "soft, sweet"}]


@pytest.mark.parametrize(
    "text",
    [
        "id;name\n1;fig\n2;soft, sweet",
        '"id";"name"\n"1";"fig"\n"2";"soft, sweet"',
        "id\tname\n1\tfig\n2\tsoft, sweet",
        "id|name\n1|fig\n2|soft, sweet",
        "sep=:\nid:name\n1:fig\n2:soft, sweet",
        'id, name\n1, fig\n2, "soft, sweet"',
        'id , name \n1  , fig \n2  , "soft, sweet"',
        ',\nid,name\n,\n1,fig\n,,,\n\n2,"soft, sweet"\n,',
        'id,name,\n1,fig,\n2,"soft, sweet",',
        'id,name\n1,fig,\n2,"soft, sweet",',
        'id,name,,\n1,fig\n2,"soft, sweet",,',
    ],
)
def test_csv_as_people_save_it_gives_the_clean_records(text):
    assert through("fromcsv", text.split("\n")) == ROWS


def test_columns_without_a_name_keep_their_values():
    assert through("fromcsv", [",a", "0,x"]) == [{"": "0", "a": "x"}]
    assert through("fromcsv", ["a,b,", "1,2,3"]) == [{"a": "1", "b": "2", "": "3"}]


@pytest.mark.parametrize("plain", [False, True])
def test_each_file_is_read_by_its_own_header(tmp_path, plain):
    texts = ["id,name\n1,fig\n", "", "x,y\n", "name;id\r\nsoft, sweet;2\r\n", 'id,name\nid,"name"']
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text)
    flow = stages.glob(tmp_path / "*.csv") | "getfiles | fromcsv"
    assert flow.collect_sync(plain=plain) == [*ROWS, {"id": "id", "name": "name"}]
    (tmp_path / "5.csv").write_text("id,name\n3\n")
    with pytest.raises(pf.StageError, match=r'line 2 of ".*5.csv" has 1 fields'):
        flow.run_sync(plain=plain)


@pytest.mark.parametrize("plain", [False, True])
def test_a_header_without_rows_survives_and_is_no_record(plain):
    assert through("fromcsv | tocsv", ["a;b"], plain) == ["a,b"]
    assert through("fromcsv | tocsv noheader", ["a,b"], plain) == []
    assert through("fromcsv", ["a,b"], plain) == through("fromcsv | tocsv", [], plain) == []


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("rows", "written"), [([], []), (["1,2"], []), (["1,2", "3,4"], ["4,3"])])
async def test_columns_that_are_named_are_written_with_or_without_rows(rows, written, plain):
    kept = pf.source(["a,b", *rows]) | "fromcsv | drop 1"
    for rest in "field b a | tocsv", stages.to_csv(columns=["b", "a"]):
        assert await (kept | rest).collect(plain=plain) == ["b,a", *written]


async def test_field_names_the_columns_although_every_row_goes_to_output_1(capsys):
    spec = "(end ?) literal {}| fromjson | f: field a | tocsv | console ? f: | hole"
    await pf.pipe(spec).run()
    assert capsys.readouterr().out == "a\n"


def test_a_long_field_passes_and_the_librarys_limit_is_left_alone():
    lines, limit = ["a,b", '1,"' + "x," * 100_000, 'y"'], csv.field_size_limit()
    assert through("fromcsv | tocsv", lines) == ["a,b", "\n".join(lines[1:])]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize(
    "titles",
    [
        ["Sales", "First quarter"],
        ["Sales, 2026", "Region, North", ""],
        ["Sales{0}{0}", "First quarter{0}{0}"],
        ["Sales", "", "Printed on Monday, by Ann", ""],
    ],
)
@pytest.mark.parametrize("rows", [1, 500])
def test_titles_are_named_although_bad_rows_are_set_aside(titles, separator, rows):
    lines = [line.format(separator) for line in [*titles, "a{0}b{0}c", *["1{0}2{0}3"] * rows]]
    with pytest.raises(pf.StageError, match=r"line 1, 'Sales.*title, put .drop"):
        through(stages.from_csv(errors="hole"), lines)
    assert len(through(f"drop {len(titles)} | fromcsv", lines)) == rows


@pytest.mark.parametrize(
    ("title", "row"), [("note {}", "a;b"), ("note {}", "a,b"), ("key,{}", "a,b,c")]
)
async def test_titles_are_asked_about_however_many_there_are(title, row):
    lines = pf.source([*map(title.format, range(300)), *[row] * 400])
    with pytest.raises(pf.StageError, match=r'columns of line 301.*"drop 300"'):
        await (lines | stages.from_csv(errors="hole")).run()


@pytest.mark.parametrize("row", ["fig;1", "fig;1,5"])
@pytest.mark.parametrize("before", [1, 300])
async def test_without_a_header_a_separator_that_shows_late_is_asked_about(before, row):
    with pytest.raises(pf.StageError, match=f"line {before + 1} .*parted by ',' or by ';'"):
        await (pf.source([*["Sales"] * before, row]) | "fromcsv noheader").run()


async def test_a_single_column_is_read_with_the_same_care_far_from_the_top():
    lines = pf.source(["id", *map(str, range(300)), "'=1", '"a;b"', "", "ID", " x ", "y"])
    rows = await (lines | stages.from_csv(errors="hole") | "drop 300 | field id").collect()
    assert rows == ["=1", "a;b", " x ", "y"]


@pytest.mark.parametrize("title", ["Sales,2026,", "Sales,,Page 1", "Printed,2026-01-31,Ann"])
def test_a_title_as_wide_as_the_table_is_asked_about(title):
    lines = [title, "id,name,price", "1,fig,2"]
    with pytest.raises(pf.StageError, match=r'less like a header than line 2.*"drop 1"'):
        through("fromcsv", lines)
    assert len(through("fromcsv header", lines)) == 2
    assert len(through("fromcsv", [title, "1,fig,2"])) == 1


@pytest.mark.parametrize(
    ("titles", "table"),
    [
        (["Sales report,North"], ["name,q1", "fig,2"]),
        (["Sales,North", "Printed by,Ann", ","], ["name,price", *["fig,$2.50"] * 50]),
        (['Sales,"March, 2026"'], ["name,day", "fig,", "lime,2026-03-01"]),
        (["Staff list, London"], ["name,city", "Ann,Paris"]),
        (["Sales"], ["price", "2"]),
    ],
)
async def test_a_wordy_title_is_asked_about(titles, table):
    lines = pf.source(titles + table)
    with pytest.raises(pf.StageError, match=f'less like a header.*"drop {len(titles)}"'):
        await (lines | stages.from_csv(errors="hole")).run()
    assert len(await (lines | f"drop {len(titles)} | fromcsv").collect()) == len(table) - 1
    assert len(await (lines | "fromcsv header").collect()) >= len(table)


@pytest.mark.parametrize(
    "text",
    ["name,age Ann,old Bo,3", "Name,Age Ann,NA Bo,3", "Name,Code Ann,X Bo,3 Cy,Y", "A,B x,y z,w"],
)
def test_words_in_the_first_rows_make_no_title_of_the_header(text):
    assert through("fromcsv", text.split()) == list(csv.DictReader(text.split()))


@pytest.mark.parametrize(
    ("second", "is_same"),
    [
        *(
            (same, True)
            for same in ["id,name,n", "\ufeffid,name,n", '"id","name","n"', "ID, Name, N"]
        ),
        *((other, False) for other in ["name,id,n", "id,name,price"]),
    ],
)
async def test_a_second_header_in_one_file_is_not_data(tmp_path, second, is_same):
    (tmp_path / "f").write_text(f"id,name,n\n1,fig,2\n{second}\n3,lime,4\n")
    lines, aside = stages.read_file(tmp_path / "f"), stages.from_csv(errors="hole")
    for parser in ["fromcsv", "fromcsv header"] if is_same else [aside]:
        with pytest.raises(pf.StageError, match="line 3 looks like the header of another file"):
            await (lines | parser).run()
    if is_same:
        assert await (lines | aside | "field name").collect() == ["fig", "lime"]


@pytest.mark.parametrize(
    "rows",
    [
        [{"name": "Ann", "2026-01-31": "present"}],
        [{"Name": "Ann", "Age": "old"}, {"Name": "Bo", "Age": "3"}],
        [{"a": "1", "b": "2"}, {"a": "a", "b": "b"}, {"a": "B", "b": "a"}],
        [{"word": "word"}],
    ],
)
def test_what_tocsv_wrote_is_never_taken_for_a_title_or_a_second_header(rows):
    assert through("tocsv | fromcsv", rows) == rows


@pytest.mark.parametrize("plain", [False, True])
async def test_a_stop_within_a_row_makes_no_bad_row_of_its_start(plain):
    async def lines():
        for line in "a,b", "1,2", '3,"x':
            yield line
        waiting.set()
        await anyio.sleep_forever()

    waiting, rows = anyio.Event(), []
    async with (pf.source(lines()) | "fromcsv" | pf.map(rows.append)).start(plain=plain):
        await waiting.wait()
    assert rows == [{"a": "1", "b": "2"}]


def test_bad_rows_near_the_top_make_no_title_of_the_header():
    lines = ["a,b", "1,2,3", "4,5,6", "7,8"]
    assert through(stages.from_csv(errors="hole"), lines) == [{"a": "7", "b": "8"}]
    assert through(stages.from_csv(header=True, errors="hole"), lines[:3]) == []
    assert through("fromcsv header", ["to", "ann;bo"]) == [{"to": "ann;bo"}]


def test_without_a_header_the_one_separator_that_shows_is_used():
    assert through("fromcsv noheader", ["fig|1", 'a,b|"2|3"']) == [["fig", "1"], ["a,b", "2|3"]]
    assert through("fromcsv noheader separator ;", ["fig;1,5"]) == [["fig", "1,5"]]


@pytest.mark.parametrize("name", ["street", "street\nand number"])
def test_rows_may_end_in_cr_although_a_cell_has_a_line_feed(tmp_path, name):
    (tmp_path / "f").write_text(f'id,"{name}"\r1,"Main St\n12"\r2,"a\rb\r\nc"\r3,d\r')
    rows = (stages.read_file(tmp_path / "f") | "fromcsv").collect_sync()
    assert [row[name] for row in rows] == ["Main St\n12", "a\rb\r\nc", "d"]


def test_an_open_quotation_is_refused_within_a_limit_of_lines(monkeypatch):
    monkeypatch.setattr("pipeflow.stages.files.csv_reading.MAX_ROW_LINES", 10)
    lines = iter(["a,b", "1,2", '3,"4', *["5,6"] * 100])
    with pytest.raises(pf.StageError, match=r"line 3 opens a quotation.*within 10 lines"):
        through("fromcsv", lines)
    assert len(list(lines)) == 90


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("rows", [[], ["1,2"]])
def test_the_header_survives_stages_that_select(rows, plain):
    never = pf.filter(lambda row: False)
    for parser in "fromcsv", stages.from_csv(errors="hole"):
        for selecting in never, "drop 1 | take 5 | copy", pf.pool(never, 2):
            assert through(pf.pipe(parser) | selecting | "tocsv", ["a,b", *rows], plain) == ["a,b"]
    assert through("fromcsv" | never | pf.map(dict) | "tocsv", ["a,b", *rows], plain) == []


def test_text_that_a_spreadsheet_would_run_is_written_as_text():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "'=1"]
    others = ["-5", "+1.5e3", "-1,5", "-", "a=1", "'tis", "'-5"]
    rows = [{"=h": cell, "n": "-1"} for cell in formulas + others]
    lines = through("tocsv", rows)
    assert [row[0] for row in csv.reader(lines)] == [f"'{c}" for c in ["=h", *formulas]] + others
    assert through("fromcsv", lines) == rows
    assert through("tocsv raw", [["=1", -2]]) == ["=1,-2"]
    assert through("fromcsv raw", ["a,b", "'=1,2", "'=1,2"]) == [{"a": "'=1", "b": "2"}] * 2


@pytest.mark.parametrize("name", ["f.csv", "f.csv.gz"])
@pytest.mark.parametrize("plain", [False, True])
def test_rows_that_are_appended_join_the_files_table(tmp_path, name, plain):
    appending = "tocsv" | stages.append_file(tmp_path / name)
    through("fromcsv" | appending, ["a,b"], plain)
    for rows in [{"a": 1, "b": 2}], [{"b": 'x,"\n', "a": 3}], [{"b": 4}], []:
        through(appending, rows, plain)
    with pytest.raises(pf.StageError, match="has no column 'c'"):
        through(appending, [{"a": 5, "c": 6}], plain)
    lines = stages.read_file(tmp_path / name).collect_sync()
    assert lines == ["a,b", "1,2", '3,"x,""', '"', ",4"]


def test_a_table_from_a_spreadsheet_is_extended(tmp_path):
    Path(path := tmp_path / "f").write_bytes(b'\xef\xbb\xbf"b","a"\r\n1,2')
    through("tocsv" | stages.append_file(path), [{"a": 4, "b": 3}])
    assert path.read_bytes() == b'\xef\xbb\xbf"b","a"\r\n1,2\n3,4\n'


def test_a_number_keeps_all_its_digits():
    line = '{"at":1700000000.123456789,"more":[0.10000000000000000001,1e400,1e-400,0.1,7,"é"]}'
    assert through("fromjson | tojson", [line]) == [line]
    assert through("fromjson | field at", [line]) == ["1700000000.123456789"]
    [row] = pickle.loads(pickle.dumps(through("fromjson", [line])))
    assert through("tocsv noheader", [[row["at"], row["at"] + 1]]) == [
        "1700000000.123456789,1700000001.1234567"
    ]
    assert through("tojson", [{1: (row["at"], None)}]) == ['{"1":[1700000000.123456789,null]}']


def test_a_cell_that_is_not_text_is_json():
    row = '{"tags":["é",null],"ok":true,"n":1.5,"none":null}'
    assert through("fromjson | tocsv noheader", [row]) == ['"[""é"",null]",true,1.5,']


@pytest.mark.parametrize("number", ["1", "1700000000.123456789"])
def test_a_value_that_holds_itself_is_no_json(number):
    (value := through("fromjson", [number])).append(value)
    with pytest.raises(pf.StageError, match="Circular reference"):
        through("tojson", [value])


def test_json_is_valid_whatever_the_text():
    assert through("tojson", ["\ud83d", "caf\udce9 é"]) == [r'"\ud83d"', r'"caf\udce9 é"']


@pytest.mark.parametrize("plain", [False, True])
async def test_bad_rows_go_to_output_1_with_their_line_numbers(plain):
    lines = ["a,b", "1,2", "", '"3', '",4,5', '"6"x,7', "8,9", '"open', "end"]
    report = await pf.testing.probe("fromcsv", lines, outputs=2, plain=plain)
    assert report.outputs == [
        [{"a": "1", "b": "2"}, {"a": "8", "b": "9"}],
        ['4: "3\n",4,5', '6: "6"x,7', '8: "open\nend'],
    ]
    report = await pf.testing.probe("fromjson", ["1", "", "oops", "2"], outputs=2, plain=plain)
    assert report.outputs == [[1, 2], ["3: oops"]]


@pytest.mark.parametrize("plain", [False, True])
async def test_bad_rows_go_to_an_errors_flow(plain):
    failures = []
    errors = pf.map(failures.append)
    flow = pf.source(["a,b", "1", "2,3"]) | stages.from_csv(errors=errors)
    assert await flow.collect(plain=plain) == [{"a": "2", "b": "3"}]
    flow = pf.source(["1", "2", "{", "3"]) | stages.from_json(errors=errors)
    assert await flow.collect(plain=plain) == [1, 2, 3]
    found = [(failed.record, failed.error.line, failed.stage) for failed in failures]
    assert found == [("1", 2, "fromcsv"), ("{", 3, "fromjson")]
    with pytest.raises(pf.StageError, match="two columns"):
        await (pf.source(["a,a", "1,2"]) | stages.from_csv(errors=errors)).run(plain=plain)
    with pytest.raises(pf.SpecError, match="No such file"):
        await (pf.source([]) | stages.from_json(errors="> /no/such/folder/f")).run(plain=plain)


async def test_field_writes_text_or_chooses_columns():
    row = {"a b": "x\ty", "user": {"tags": ["t", {"n": None}]}, "user.id": 7}
    picks = {
        "field 'a b'": ["x\ty"],
        "field user.id 'a b' user.tags.1": ['7\tx\\ty\t{"n":null}'],
        "field user.tags.0 user.id | tocsv": ["user.tags.0,user.id", "t,7"],
    }
    for spec, expected in picks.items():
        assert await (pf.source([row]) | spec).collect() == expected
    report = await pf.testing.probe("field a", [{"a": 1}, {"b": 2}, 3], outputs=2)
    assert report.outputs == [["1"], [{"b": 2}, 3]]


@pytest.mark.parametrize("record", [{"ERROR": 1}, ["ERROR"], 7, None])
@pytest.mark.parametrize(
    "spec",
    [
        *("locate /ERROR/", "nlocate /x/", "not locate /x/", "all /ERROR/", "grep /E/", "reverse"),
        *("chop 1", "not chop 1", "change /a/b/", "split", "spec 1 1", "zone 1 locate", "join"),
        *("count chars", "sort 1", "tolabel x", "totarget locate /z/", "pick 1 == /a/", "xlate"),
        *("(end ?) c: chop 1 | hole ? c: | hole", "(end ?) l: locate /x/ | hole ? l: | hole"),
    ],
)
def test_a_text_stage_refuses_what_is_not_text(spec, record):
    for plain in False, True:
        with pytest.raises(pf.StageError, match=r"works on text.*field NAME.*tojson"):
            through(spec, ["text", record], plain)


def test_stages_that_need_no_text_take_anything():
    assert through("spec /x/ 1 | count lines", [{}, 1]) == through("count lines", [{}, 1]) == ["2"]
    assert through("sort unique", [(2,), (1,), (2,)]) == [(1,), (2,)]
    assert through("chop 2 | count bytes", [b"abc"]) == ["2"]


@pytest.mark.parametrize(
    ("spec", "lines"),
    [
        ("sort numeric", ["-1e3", " -2.5 x", ".5", "9", "10 kg", str(10**20), str(10**20 + 1)]),
        ("sort numeric descending", ["10", "9.5", "9"]),
        ("sort w2 numeric d w1", ["z 10", "a 9", "b 9.0"]),
        ("sort numeric w1 w2", ["2 9", "2 10", "10 1"]),
    ],
)
def test_numbers_sort_by_value(spec, lines):
    assert through(spec, lines[::-1]) == lines


def test_numeric_keys_are_equal_by_value_and_follow_a_count():
    assert through("sort unique numeric", ["1.0", "01", "2"]) == ["1.0", "2"]
    counted = through("sort count | sort numeric descending", ["b"] * 9 + ["e"] * 10)
    assert [line.strip() for line in counted] == ["10e", "9b"]


@pytest.mark.parametrize("framing", ["line", "length 1", "length", "length 8"])
@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize("plain", [False, True])
def test_frames_do_not_depend_on_how_the_bytes_arrive(framing, size, plain):
    messages = [b"fig", b"", b"\xff" * 20, b"a\rb"]
    data = b"".join(through(f"frame {framing}", messages))
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    assert through(f"deframe {framing} limit 20", pieces, plain) == messages


def test_a_line_may_end_in_crlf_or_at_end_of_file():
    assert through("deframe | decode", [b"a\r", b"\nb\nc"]) == ["a", "b", "c"]


async def test_no_piece_of_a_message_is_left_without_its_receipt():
    report = await pf.testing.probe("deframe", [b"a", b"b\nc", b"d", b"\n"])
    assert (report.output, report.dropped) == ([b"ab", b"cd"], [[]])
