"""Every stage's declared record delay is what a probe measures.

A stage is probed with the operands and the streams of its own example, unless `PROBES` says more.
"""

import sys

import pytest

import pipeflow as pf
from pipeflow.cli.reference import Manual
from pipeflow.extend import Registry
from pipeflow.flow import call_of, flow_of
from pipeflow.servers import smtp
from pipeflow.stages.streams.buffering import Stored

LINES = ["a 1", "a 1", "b 2", "box 30", "fig 12", "fig 12", "lime 7", "pear 40"]
LETTER = smtp.Message("a@x.test", ["b@y.test"], b"From: a@x.test\r\n\r\nhello\r\n")

# A specification, and the records for each of its inputs.
PROBES = {
    "between": [("between /b/ /f/", LINES)],
    "buffer": [("buffer", LINES), ("buffer 2", ["a", "b", "", "c"])],
    "combine": [("combine or", LINES), ("combine * last", LINES)],
    "command": [("command", [[sys.executable, "-S", "-c", "print(1); print(2)"]] * 2)],
    "deal": [
        ("deal", LINES),
        ("deal key 1", LINES),
        ("deal streamid 1", ["1a", "0b", "1c"]),
        ("deal secondary", LINES, ["0", "1"] * 4),
    ],
    "deblock": [("deblock fixed 2", LINES), ("deblock linend x", LINES)],
    "decode": [("decode", [b"a", b"b"])],
    "deframe": [("deframe", [b"a", b"b\nc", b"\n"]), ("deframe length 1", [b"\2a", b"b"])],
    "delay": [("delay", ["+0 a", "+0.001 b"])],
    "dkim": [("dkim x.test:mail:mail.key", [LETTER] * 3)],
    "drop": [("drop 2", LINES), ("drop last 2", LINES)],
    "field": [("field a", [{"a": 1}, {"b": 2}])],
    "frame": [("frame", [b"a", b"b"])],
    "fromcsv": [("fromcsv", ["a,b", '1,"2', '3"', "4,5"])],
    "fromjson": [("fromjson", ["1", "[2]"])],
    "gate": [("gate", [], LINES)],
    "getfiles": [("getfiles", [__file__, __file__])],
    "join": [("join", LINES), ("join *", LINES), ("join keylength 1", LINES)],
    "joincont": [("joincont /1/", LINES)],
    "juxtapose": [("juxtapose", ["a"], [])],
    "lookup": [("lookup 1 detail", LINES, ["a", "f"])],
    "outstore": [("outstore", [Stored([1, 2]), Stored([3])])],
    "predselect": [("predselect", ["a"], [])],
    "specs": [("spec w2 1", LINES), ("spec w1 1 read w1 nw", LINES)],
    "take": [("take 2", LINES), ("take last 2", LINES)],
    "tocsv": [("tocsv", [{"a": 1}, {"a": 2}])],
    "unique": [(f"unique {keep}", LINES) for keep in ("first", "last", "singles", "pairwise")],
    "writebytes": [("writebytes out", [b"a", b"b"])],
}

WRITES_NOTHING = {"hole"}
NEEDS_A_SERVER = {"smtp"}

HOLDS = {
    pf.Delay.NONE: lambda delay, count: delay == 0,
    pf.Delay.MAYBE_ONE: lambda delay, count: delay <= 1,
    pf.Delay.ONE: lambda delay, count: delay == 1,
    pf.Delay.SOME: lambda delay, count: delay > 0,
    pf.Delay.ALL: lambda delay, count: delay == count,
}


def promises_something(declaration):
    return (
        declaration.inputs != 0
        and declaration.outputs != 0
        and declaration.delay not in (pf.Delay.MAYBE_ANY, pf.Delay.UNKNOWN)
        and declaration.name not in WRITES_NOTHING | NEEDS_A_SERVER
        and declaration.function.__module__.startswith("pipeflow.")
    )


def probes_of(declaration):
    if declaration.name in PROBES:
        return [(call_of(spec), inputs) for spec, *inputs in PROBES[declaration.name]]
    nodes = pf.pipe(Manual.of(declaration).specification).graph.nodes
    node = next(node for node in nodes if node.call.declaration is declaration)
    return [(node.call, [LINES] * max(sum(map(bool, node.inputs)), 1))]


@pytest.mark.parametrize(
    "declaration", [*filter(promises_something, Registry())], ids=lambda d: d.name
)
async def test_the_declared_delay_is_true(declaration, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fruit.txt").touch()
    if declaration.name == "dkim":
        smtp.SigningKey.create("x.test", "mail", "mail.key", ed25519=True)
    for call, inputs in probes_of(declaration):
        outputs = 1 if declaration.name == "count" else declaration.outputs or 2
        for plain in False, True:
            report = await pf.testing.probe(flow_of(call), *inputs, outputs=outputs, plain=plain)
            assert any(report.outputs), f"{call.name} wrote nothing, so this shows nothing"
            assert HOLDS[call.delay](report.delay, len(inputs[0])), (
                f"{call.name} {call.delay.value}, it says, but was {report.delay} records late"
            )
