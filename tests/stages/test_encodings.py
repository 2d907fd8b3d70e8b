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
