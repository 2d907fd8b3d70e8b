"""`pipeflow check`."""

import random
from collections import Counter

import pytest
from click.testing import CliRunner
from support.conformance import CASES
from support.cures import STALLS, cure_in, cured, stall_of

import pipeflow as pf
from pipeflow.cli.main import main
from pipeflow.extend import Traffic
from pipeflow.observe import check

SID = "(end ?) console | l: locate /Sid/ | {} | f: faninany | {} ? l: | f:"


def kinds(flow):
    return [(finding.severity, finding.kind) for finding in check(flow)]


@pytest.mark.parametrize("case", STALLS, ids=lambda case: case.name)
def test_the_papers_stalls_are_foreseen_with_their_cures(case):
    [finding] = check(case.spec)

    assert (finding.severity, finding.kind, cure_in(finding)) == ("warning", "stall", case.cure)
    assert check(cured(case.spec, finding)) == []


def test_it_warns_of_exactly_the_conformance_cases_that_stall():
    found = {case["id"]: verdict for case in CASES if (verdict := kinds(case["spec"]))}

    assert found == {case["id"]: [("warning", "stall")] for case in CASES if case.get("stall")}


@pytest.mark.parametrize("stage", ["xlate", "unique last", "duplicate 2", "split", "take 2"])
def test_a_branch_that_leaves_the_dispatcher_no_choice_passes(stage):
    assert check(SID.format(stage, "console")) == []


@pytest.mark.parametrize("stage", ["copy", "elastic"])
def test_a_branch_that_may_delay_is_named_as_the_cause_of_disorder(stage):
    [finding] = check(SID.format(stage, "console"))

    assert (finding.severity, finding.kind) == ("warning", "order")
    assert finding.details[0].startswith(f'"{stage}" may delay')


@pytest.mark.parametrize("ending", ["sort | console", "count lines | console", "hole"])
def test_disorder_that_nothing_can_see_passes(ending):
    assert check(SID.format("copy", ending)) == []


def test_independent_sources_are_sent_to_fanin():
    spec = "(end ?) literal a | f: {} | console ? literal b | f:"

    [finding] = check(spec.format("faninany"))

    assert finding.kind == "order"
    assert "`fanin`" in str(finding)
    assert check(spec.format("fanin")) == []


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("console | l: locate /a/ | console ? l: | xlate", '"xlate" ends at once'),
        ("console | f: fanin | console ? xlate | f:", '"xlate" gets no records'),
        ("console | l: locate /a/ | console ? l:", "connected on neither side"),
        ("console | l: locate /a/ | console", "never used again"),
        ("console | juxtapose | console", "needs records on input 1"),
    ],
)
def test_unconnected_streams_are_found(spec, words):
    [finding] = check(f"(end ?) {spec}")

    assert finding.kind == "unconnected"
    assert words in finding.message


def test_every_bad_operand_is_pointed_at(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    missing, undefined = check("< absent | fanin 3 | console")

    assert str(missing).splitlines()[1:] == ["  < absent | fanin 3 | console", "  ^"]
    assert (undefined.severity, undefined.offset) == ("error", 11)
    assert kinds("literal a | take many") == [("error", "specification")]


def test_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = []

    flow = pf.source(map(calls.append, "ab")) | SID.format("> one", "> two").replace(
        "console |", ""
    )

    assert check(flow | pf.map(calls.append)) == []
    assert (calls, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("delay", "expected"),
    [
        (pf.Delay.NONE, []),
        (pf.Delay.MAYBE_ONE, [("warning", "order")]),
        (pf.Delay.UNKNOWN, [("note", "order")]),
    ],
)
def test_a_users_stage_is_judged_by_its_declared_delay(delay, expected):
    @pf.stage(delay=delay)
    async def mine(io):
        raise AssertionError("it ran")

    split, join = pf.label("locate /a/"), pf.label("faninany")

    assert kinds(pf.pipe(pf.source([]) | split | mine() | join, split | join)) == expected


def test_a_users_stage_is_not_taken_for_the_built_in_of_its_name():
    @pf.stage
    async def fanin(io):
        raise AssertionError("it ran")

    split, join = pf.label("fanout"), pf.label(fanin())

    assert kinds(pf.pipe(pf.source([]) | split | join, split | join)) == [("note", "stall")]


def test_it_looks_inside_pools():
    assert kinds(pf.source([]) | pf.pool(pf.pipe(STALLS[0].spec), 4)) == [("warning", "stall")]


head = pf.subroutine("head", "(end ?) *: | t: take 1 | *: ? t: | *.output.1:")
ordered = pf.subroutine("ordered", "*: | sort | *:")
nested = pf.subroutine("nested", "(end ?) *: | h: head | *: ? h: | *.output.1:", stages=[head])


@pytest.mark.parametrize("order", ["0 1", "1 0"])
@pytest.mark.parametrize(
    "splitter",
    [
        "not take 1",
        "not not take 1",
        "not drop last 2",
        "not count lines",
        "not chop 1",
        "not locate /1/",
        "zone 1 take 1",
        "zone 1 not frlabel 2",
        "casei take 1",
        "casei not take 1",
        "casei zone 1 drop 1",
        "head",
        "nested",
    ],
)
def test_a_stage_that_runs_others_is_judged_by_them(splitter, order):
    spec = f"(endchar ?) t: {splitter}| f: fanin {order}? t: | f:"

    def flow(spec):
        return pf.source(["10", "21", "30", "41"]) | pf.pipe(spec, stages=[head, nested])

    findings = check(flow(spec))

    assert [finding.kind for finding in findings] == ["stall"] * bool(stall_of(flow(spec)))
    if findings and splitter not in ("head", "nested"):
        assert stall_of(flow(cured(spec, findings[0]))) is None


def test_a_delay_within_a_subroutine_is_seen():
    spec = "(end ?) o: fanout | ordered | j: overlay ? o: | j:"

    [finding] = check(pf.pipe(spec, stages=[ordered]))

    assert cure_in(finding) == "insert `buffer` after output 1 of `fanout`."


@pytest.mark.parametrize("pool", ["pool 2 xlate", "pool 2 unordered xlate"])
def test_a_pool_gives_some_slack_and_no_order_among_branches(pool):
    spec = "(end ?) o: fanout | j: {} ? o: | " + pool + " | j:"

    assert kinds(spec.format("faninany")) == [("warning", "order")]
    assert kinds(spec.format("fanin")) == [("warning", "stall")]
    assert kinds(f"(end ?) o: fanout | {pool} | j: overlay ? o: | j:") == []


@pytest.mark.parametrize("process", ["sort", "nlocate /2/", "join 3"])
def test_a_pool_is_judged_by_what_its_processes_do(process):
    split, join = pf.label("fanout"), pf.label("gather")
    pool = pf.pool(process, 2, window=2)
    flow = pf.pipe(pf.source(map(str, range(200))) | split | join, split | pool | join)

    assert stall_of(flow) is not None
    assert kinds(flow) == [("warning", "stall")]


def test_a_users_stage_may_declare_its_traffic():
    @pf.stage(delay=pf.Delay.NONE, traffic=Traffic("together"))
    async def pair(io):
        raise AssertionError("it ran")

    split, join = pf.label("fanout"), pf.label(pair())

    [finding] = check(pf.pipe(pf.source([]) | split | join, split | join))

    assert cure_in(finding) == "insert `copy` after output 0 of `fanout`."


def test_every_built_in_with_several_inputs_or_many_outputs_declares_its_traffic():
    kinds = [getattr(getattr(pf.stages, name), "declaration", None) for name in dir(pf.stages)]
    several = [k for k in kinds if k and (k.inputs not in (0, 1) or k.outputs not in (0, 1, 2))]

    assert len(several) > 10
    assert [kind.name for kind in several if kind.traffic is None] == []


def test_it_says_when_a_flow_is_too_large_to_rehearse():
    assert kinds(SID.format("xlate | " * 400 + "copy", "console")) == [("note", "stall")]


def test_it_agrees_with_real_runs_of_random_graphs():
    splitters = ["fanout", "locate /1/", "deal", "take 3", "drop 2", "unique 1", "change /1/x/"]
    filters = ["", "", "xlate|", "copy|", "elastic|", "buffer|", "sort|", "nlocate /2/|"]
    joiners = ["fanin", "fanin 1 0", "faninany", "overlay", "lookup 1.1", "gather"]
    choose = random.Random(2)
    outcomes = Counter()
    for _ in range(80):
        splitter, first, joiner, second = map(choose.choice, (splitters, filters, joiners, filters))
        spec = f"(end ?) s: {splitter}| {first} j: {joiner}? s: | {second} j:"
        inputs = [sorted(str(choose.randrange(100, 999)) for _ in range(40)) for _ in range(3)]

        stalls = any(stall_of(pf.source(records) | spec) for records in inputs)

        outcomes[stalls, ("warning", "stall") in kinds(spec)] += 1

    assert outcomes[True, False] == 0
    assert outcomes[False, True] <= 4  # these stall only on other data
    assert min(outcomes[True, True], outcomes[False, False]) > 20


@pytest.mark.parametrize(
    ("spec", "status", "words"),
    [
        ("console | xlate | console", 0, "No faults found."),
        (STALLS[0].spec, 1, STALLS[0].cure),
        ("console | fanin 3", 2, "stream 3 is not defined"),
        ("console | xlat", 2, 'no stage "xlat"'),
        ("pipeflow.servers.tcp:pipeline", 0, "No faults found."),
        ("pipeflow.servers.http:pipeline", 0, "No faults found."),
        ("pipeflow.servers.smtp:pipeline", 0, "No faults found."),
    ],
)
def test_the_commands_status_tells_warnings_from_errors(spec, status, words):
    result = CliRunner().invoke(main, ["check", spec])

    assert result.exit_code == status
    assert words in result.output
