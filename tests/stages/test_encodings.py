"""Text is decoded strictly, and an error names the file, the line and the cure."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest

import pipeflow as pf

EXCEL = "id,city\r\n1,Bonn\r\n2,München\r\n".encode("cp1252")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f").write_bytes(EXCEL)


def run(*arguments):
    command = [sys.executable, "-m", "pipeflow", "run", *arguments]
    return subprocess.run(command, input=EXCEL, capture_output=True, check=False)


@pytest.mark.parametrize("block", [1, 7, 1000])
@pytest.mark.parametrize(
    ("reader", "source"),
    [
        ("< f", '"f"'),
        ("< f.gz", '"f.gz"'),
        ("literal empty f| split | getfiles", '"f"'),
        ("literal f| getfiles", '"f"'),
        ("follow f", '"f"'),
        ("command cat f", 'the output of "cat"'),
        ("literal f| command cat {}", 'the output of "cat"'),
        ("literal x| through cat f", 'the output of "cat"'),
    ],
)
def test_a_stray_byte_fails_the_run_after_the_lines_before_it(reader, source, block, monkeypatch):
    monkeypatch.setattr("pipeflow.stages.files.reading.BLOCK", block)
    Path("f.gz").write_bytes(gzip.compress(EXCEL))
    Path("empty").touch()
    seen = []
    with pytest.raises(pf.StageError, match=f"line 3 of {source} is not utf-8.*0xFC.*--encoding"):
        (pf.pipe(reader) | pf.map(seen.append)).run_sync()
    assert seen == ["id,city", "1,Bonn"]


def test_a_file_that_ends_within_a_character_is_refused():
    Path("f").write_bytes("a\né".encode()[:-1])
    with pytest.raises(pf.StageError, match="line 2 of"):
        pf.pipe("< f").collect_sync()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["id\r\nBonn\r\n", "München\n", "город 1\n"])
def test_utf16_without_a_mark_is_named(encoding, text):
    Path("f").write_bytes(text.encode(encoding))
    with pytest.raises(pf.StageError, match=f'"f" is UTF-16.*encoding {encoding}'):
        pf.pipe("< f").collect_sync()
    assert pf.stages.read_file("f", encoding=encoding).collect_sync() == text.splitlines()


def test_a_character_that_cannot_be_written_is_named():
    with pytest.raises(pf.StageError, match=r"no form for '.u0142'.*--output-encoding"):
        (pf.source(["Wrocław"]) | pf.stages.write_file("f", encoding="cp1252")).run_sync()
    assert Path("f").read_bytes() == EXCEL


def test_decode_is_strict_unless_it_keeps_stray_bytes():
    with pytest.raises(pf.StageError, match="can't decode byte 0xfc"):
        pf.pipe("readbytes f | decode").collect_sync()
    assert pf.pipe("readbytes f | decode keepstraybytes | encode").collect_sync() == [EXCEL]


@pytest.mark.parametrize(
    ("options", "rest", "printed"),
    [
        ("--keep-stray-bytes", "take last", b"2,M\xfcnchen"),
        ("--encoding cp1252", "take last", b"2,M\xfcnchen"),
        ("--input-encoding cp1252", "take last | through cat", "2,München".encode()),
        ("--encoding cp1252 --output-encoding cp850", "take last", b"2,M\x81nchen"),
        ("--encoding cp1252", "take last | tojson | through cat | strip", '"2,München"'.encode()),
        ("--encoding cp1252", "take last | tojson | fromjson", b"2,M\xfcnchen"),
    ],
)
def test_the_command_takes_each_encoding_and_writes_json_in_utf8(options, rest, printed):
    done = run(*options.split(), f"console | {rest} | > out | console")
    assert done.stdout == Path("out").read_bytes() == printed + b"\n", done.stderr


@pytest.mark.parametrize("true", ["utf-8-sig", "utf-16"])
def test_a_mark_that_belies_the_given_encoding_is_named(true):
    Path("f").write_bytes(content := "city\nKöln\n".encode(true))
    reading = pf.stages.read_file("f", encoding="cp1252")
    adding = pf.source(["Bonn"]) | pf.stages.append_file("f", encoding="cp1252")
    for flow in reading, adding:
        with pytest.raises(
            pf.StageError, match=f'f" is .*{true[:6].upper().rstrip("-")}, .*not cp1252'
        ):
            flow.collect_sync()
    assert Path("f").read_bytes() == content


@pytest.mark.parametrize("header", ["city", "Straße"])
@pytest.mark.parametrize(("true", "other"), [("cp1252", "utf-8"), ("utf-8", "cp1252")])
def test_rows_do_not_mix_encodings_in_a_table(true, other, header):
    def add(city, encoding):
        rows = pf.source([{header: city}])
        (rows | "tocsv" | pf.stages.append_file("t", encoding=encoding)).run_sync()

    add("München", true)
    with pytest.raises(pf.StageError, match=r"UTF-8, unlike the rows.*--output-encoding"):
        add("Köln", other)
    add("Zürich", true)
    add("Bonn", other if header.isascii() else true)
    assert Path("t").read_text(true).split() == [header, "München", "Zürich", "Bonn"]


@pytest.mark.parametrize("name", ["t", "t.gz"])
@pytest.mark.parametrize(("rows", "end"), [(100_000, "\n"), (1, "")])
@pytest.mark.parametrize(("true", "other"), [("cp1252", "utf-8"), ("utf-8", "cp1252")])
async def test_a_table_may_show_its_encoding_only_at_its_end(true, other, rows, end, name):
    def adding(encoding):
        return (
            pf.source([{"city": "Köln"}]) | "tocsv" | pf.stages.append_file(name, encoding=encoding)
        )

    parts = [b"city\n" + b"Bonn\n" * rows, f"Lomé{end}".encode(true)]
    Path(name).write_bytes(b"".join(map(gzip.compress, parts) if name == "t.gz" else parts))
    with pytest.raises(pf.StageError, match="UTF-8, unlike the rows"):
        await adding(other).run()
    await adding(true).run()
    lines = await pf.stages.read_file(name, encoding=true).collect()
    assert lines[-3:] == ["Bonn", "Lomé", "Köln"]
