"""The queue on a bad day."""

import fcntl
import json
import threading

import pytest
from click.testing import CliRunner
from support.smtp import drain, entries, fill, mail, next_hop
from support.smtp_claims import attempt, exchange, relay
from support.sockets import until

from pipeflow.cli.main import main
from pipeflow.servers import smtp


@pytest.fixture
def command(tmp_path):
    def run(line, status=0, **options):
        arguments = ["spool", "--spool", str(tmp_path), *line.split()]
        done = CliRunner().invoke(main, arguments, catch_exceptions=False, **options)
        assert done.exit_code == status, done.output
        return done

    return run


@pytest.fixture
def bad_day(tmp_path):
    """Each message's id says what is special about it."""
    with smtp.Spool(tmp_path) as spool, relay(spool) as claims:
        spool.add(mail(id="failed", sender="", to="a@one.test"))
        attempt(claims, smtp.Reject(550, "unknown"))
        spool.add(mail(id="deferred", to="b@One.test"), mail(id="old", to="c@bücher.test"))
        attempt(claims, smtp.Reject(450, "busy"))
        spool.add(mail(id="bulk", sender="Bulk@news.test", to="d@sub.one.test"))
        spool.add(mail(id="both", to=["e@one.test", "f@two.test"]))
        with spool.database.writing() as db:
            db.execute("UPDATE messages SET arrived = arrived - 7300 WHERE id = 'old'")


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ("--state failed", "failed"),
        ("--state deferred --state failed", "failed deferred old"),
        ("--domain ONE.test", "failed deferred both"),
        ("--domain *.one.test --domain two.test", "bulk both"),
        ("--domain bücher.test", "old"),
        ("--sender bulk@news.test", "bulk"),
        ("--sender news.test --sender <>", "failed bulk"),
        ("--older-than 2h", "old"),
        ("--newer-than 1h --state deferred", "deferred"),
        ("--state held", ""),
    ],
)
def test_filters(bad_day, command, filters, ids):
    assert [
        each["id"] for each in json.loads(command(f"list --json {filters}").stdout)
    ] == ids.split()


def test_the_summary_counts_by_domain(bad_day, command):
    first, *rest = json.loads(command("summary --json").stdout)
    assert first == first | {"domain": "one.test", "messages": 3, "queued": 1, "deferred": 1}
    assert (first["failed"], first["reason"], len(rest)) == (1, "busy", 3)
    assert command("summary --older-than 1h").stdout.splitlines()[1].split() == [
        *("xn--bcher-kva.test", "0", "0", "1", "0", "0", "0", "2h", "busy")
    ]


def test_a_retry_by_filter_leaves_the_rest_and_failed_mail_unless_asked(bad_day, command, tmp_path):
    def due():
        with smtp.Spool(tmp_path) as spool, relay(spool) as claims:
            return {claim.message.id for claim in exchange(claims, [], 10)} - {"bulk", "both"}

    command("retry --domain one.test")
    assert due() == {"deferred"}
    command("retry --state failed")
    assert due() == {"deferred", "failed"}


def test_deleting_a_domains_mail_spares_its_other_recipients(bad_day, command, tmp_path):
    assert command("delete --domain one.test").stderr.splitlines() == [
        "2 messages deleted",
        "1 recipient removed from 1 message that others still wait for",
    ]
    left = {entry.id: list(entry.recipients) for entry in entries(tmp_path)}
    assert (list(left), left["both"]) == (["old", "bulk", "both"], ["f@two.test"])


@pytest.mark.parametrize("line", ["delete", "hold", "delete --sender=", "delete --domain="])
def test_nothing_is_chosen_by_default_or_by_a_variable(bad_day, command, tmp_path, line):
    command(line, status=2, env={"PIPEFLOW_DOMAIN": "one.test", "PIPEFLOW_ALL": "1"})
    assert [entry.state == "held" for entry in entries(tmp_path)] == [False] * 5


async def test_held_mail_is_neither_sent_nor_given_up_until_it_is_released(tmp_path, command):
    fill(tmp_path, mail(id="held", sender="bulk@x.test"), mail())
    command("hold --sender bulk@x.test")
    command("retry --all")
    with next_hop() as hop:
        await drain(tmp_path, hop.to, schedule=smtp.Schedule(give_up=0))
        assert [(entry.id, entry.state) for entry in entries(tmp_path)] == [("held", "held")]
        async with smtp.relay(tmp_path, hop.to) as running:
            command("release held")
            await until(lambda: running.tally.delivered)
    assert (len(hop.received), entries(tmp_path)) == (2, [])


@pytest.mark.parametrize(
    ("line", "then"), [("hold --all", []), ("delete --domain two.test", [["b@one.test"]])]
)
async def test_a_command_reaches_mail_that_a_relay_has_claimed(tmp_path, command, line, then):
    to = ["b@one.test", "c@two.test"]
    fill(tmp_path, mail(to=to), mail(to=to))
    done = threading.Event()
    with next_hop(lambda said: said == "." and done.wait(10) and None) as hop:
        async with smtp.relay(tmp_path, hop.to, processes=1, once=True) as running:
            await until(lambda: hop.count("."))
            command(line)
            done.set()
            await running.wait()
    assert [names for _, names, _ in hop.received] == [to, *then]
    assert [entry.state for entry in entries(tmp_path)] == ([] if then else ["held"])


@pytest.mark.parametrize("line", ["hold --all", "delete --all", "delete --domain one.test"])
async def test_a_command_reaches_every_part_of_a_divided_message(tmp_path, command, line):
    fill(tmp_path, mail(to=["b@one.test", "c@two.test"]))
    with next_hop(lambda said: said == "." and "451 later") as hop:
        (routes := tmp_path / "r").write_text(f'[[route]]\ndomains = "one.test"\nto = "{hop.to}"')
        await drain(tmp_path, hop.to, routes=routes)
    command(line)
    command("retry")
    with next_hop() as hop:
        await drain(tmp_path, hop.to)
        first = [names for _, names, _ in hop.received]
        command("release --all")
        await drain(tmp_path, hop.to)
    assert first == ([["c@two.test"]] if "domain" in line else [])
    assert (len(hop.received) - len(first), entries(tmp_path)) == (2 if "hold" in line else 0, [])
    with smtp.Spool(tmp_path) as spool, spool.database.reading() as db:
        assert db.execute("SELECT key FROM messages UNION SELECT key FROM blocks").fetchall() == []


@pytest.mark.parametrize("bounces", ["550 no", "450 later"])
async def test_mail_that_is_retried_goes_without_the_bounce_that_said_it_failed(
    tmp_path, command, bounces
):
    messages = fill(tmp_path, *(mail(b"%d\r\n" % n) for n in range(3)))
    with next_hop({"RCPT TO:<b@y.test>": "550 no", "RCPT TO:<a@x.test>": bounces}.get) as hop:
        await drain(tmp_path, hop.to)
    assert len(entries(tmp_path)) == 6
    assert "3 messages due now" in command("retry --all").stderr
    with next_hop() as hop:
        await drain(tmp_path, hop.to)
    assert (hop.bodies, entries(tmp_path)) == ([message.body for message in messages], [])


def test_mail_is_not_listed_as_being_sent_by_a_relay_that_has_died(tmp_path):
    fill(tmp_path, mail())
    with smtp.Spool(tmp_path) as spool, relay(spool) as claims:
        exchange(claims, [], 1)
        assert [entry.state for entry in entries(tmp_path)] == ["sending"]
        fcntl.flock(claims._file, fcntl.LOCK_UN)  # As a kill does.
        assert [entry.state for entry in entries(tmp_path)] == ["queued"]


async def test_a_retry_deletes_every_part_of_a_bounce_for_several_people(tmp_path, command):
    (tmp_path / "aliases").write_text("a@x.test: b@one.test, c@two.test\n")
    fill(tmp_path, mail())
    with next_hop(lambda said: said[:4] == "RCPT" and ("550" if "@y." in said else "450")) as hop:
        (routes := tmp_path / "r").write_text(f'[[route]]\ndomains = "one.test"\nto = "{hop.to}"')
        await drain(tmp_path, hop.to, routes=routes, aliases=smtp.Aliases(tmp_path / "aliases"))
    assert hop.count("RCPT") == 3
    command("retry --all")
    with smtp.Spool(tmp_path) as spool:
        assert spool.stats().depth == 1
        with spool.database.reading() as db:
            assert db.execute("SELECT count(*) FROM messages").fetchone() == (1,)
