"""Passwords and TLS work, and a password is never shown."""

import subprocess
import sys
import traceback

import pytest
import trustme
from support.sockets import authority, certificate, client_tls, until

import pipeflow as pf
from pipeflow.stages.redis import RedisError, redisappend, redisread

SECRET = "hunter2"


async def round_trip(url, **options):
    await (pf.source("ab") | redisappend(url, "jobs", **options)).run()
    return await redisread(url, "jobs", "g", once=True, **options).collect()


def with_login(url, login):
    return url.replace("//", f"//{login}@")


def everything_about(error):
    """Its messages, its causes', and the variables of the frames that lie below this module."""
    shown = traceback.TracebackException.from_exception(error, capture_locals=True)
    del shown.stack[: sum(frame.filename == __file__ for frame in shown.stack)]
    return "".join(shown.format()) + repr(error)


def pipeflow(*arguments):
    command = [sys.executable, "-m", "pipeflow", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=50)


async def test_a_password_with_reserved_characters_works_when_percent_encoded(server):
    server.client.config_set("requirepass", "é/p@ss|#")
    assert await round_trip(with_login(server.url, ":%C3%A9%2Fp%40ss%7C%23")) == ["a", "b"]


@pytest.mark.parametrize("saved", [b"hunter2", b"\xef\xbb\xbfhunter2\r\n"])
def test_a_user_needs_only_the_documented_rights(server, tmp_path, saved):
    rights = ("~jobs*", "+@stream", "+eval", "+select")
    server.client.execute_command("ACL", "SETUSER", "ann", "on", f">{SECRET}", *rights)
    server.client.execute_command("ACL", "SETUSER", "default", "off")
    (tmp_path / "password").write_bytes(saved)
    url = f"{with_login(server.url, 'ann')}/3?password_file={tmp_path}/password"
    (pf.source([b"a", b"\xff"]) | redisappend(url, "jobs", codec="bytes", maxlen=1)).run_sync()
    assert redisread(url, "jobs", "g", once=True).collect_sync() == ["a"]
    assert server.client.info("keyspace")["db3"]["keys"] == 2
    assert server.client.acl_log() == []


async def test_a_unix_socket_works(server):
    assert await round_trip(f"unix://{server.socket}?db=2") == ["a", "b"]
    assert list(server.client.info("keyspace")) == ["db2"]


@pytest.mark.parametrize(("login", "code"), [(f":{SECRET}", "WRONGPASS"), (":", "NOAUTH")])
async def test_a_wrong_password_fails_at_once_and_is_not_shown(server, logs, login, code):
    server.client.config_set("requirepass", "another")
    url = with_login(server.url, login)
    for flow in redisread(url, "jobs", "g") | "hole", "literal a" | redisappend(url, "jobs"):
        with pytest.raises(pf.StageError, match=code) as caught:
            await flow.run()
        assert type(caught.value.__cause__) is RedisError
        assert SECRET not in everything_about(caught.value)
    assert logs == []


async def test_a_server_that_quotes_the_login_back_does_not_get_it_into_an_error(start_redis):
    old = start_redis("--rename-command", "HELLO", "")
    with pytest.raises(pf.StageError, match="unknown command") as caught:
        await round_trip(with_login(old.url, f":{SECRET}"))
    assert SECRET not in everything_about(caught.value)


async def test_dumps_drawings_and_logs_leave_the_password_out(server, logs):
    server.client.config_set("requirepass", SECRET)
    url = with_login(server.url, f":{SECRET}")
    flow = pf.pipe(f"redisread {url} jobs g | redisappend {url} copy")
    async with flow.start() as run:
        await until(server.blocked)
        shown = [pf.jeremy(run), run.states(), run.counts(), flow, pf.observe.draw(flow, "svg")]
        server.kill()
        await until(lambda: logs)
    assert "redisread" in shown[0]
    assert SECRET not in repr([*shown, logs])


@pytest.mark.parametrize(
    "spec",
    [
        "redisread {} jobs",
        "redisread {} jobs g attempts=many | console",
        "redisread jobs {} g | console",
        "redisread jobs g me extra {} | console",
        "redisread {}/x jobs g | console",
        "redisread {} jobs g | nosuchstage",
        "redisread {} jobs g | sort",
        "redisred {} jobs g | console",
        "literal a | redisappend {} jobs | console",
    ],
)
def test_a_faulty_specification_is_echoed_without_the_password(spec):
    with pytest.raises(pf.SpecError) as caught:
        pf.pipe(spec.format(f"redis://ann:{SECRET}@127.0.0.1:1")).run_sync()
    assert SECRET not in f"{caught.value} {caught.value!r}"


def test_a_stage_that_wraps_a_reader_is_named_without_the_password():
    flow = pf.pipe(f"literal a | append redisread redis://:{SECRET}@127.0.0.1:1 jobs g | console")
    assert SECRET not in repr(flow)


def test_the_command_reports_a_wrong_password_in_one_line(server):
    server.client.config_set("requirepass", "another")
    url = with_login(server.url, f":{SECRET}")
    done = pipeflow("run", f"redisread {url} jobs g | console")
    [line] = done.stderr.splitlines()
    assert (done.returncode, "WRONGPASS" in line, SECRET in line) == (1, True, False)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (f"redis://:{SECRET}/x@127.0.0.1", "percent-encode"),
        (f"redis://:{SECRET}#x@127.0.0.1", "percent-encode"),
        (f"redis://:1?{SECRET}@127.0.0.1", "percent-encode"),
        (f"redis://{SECRET}@127.0.0.1", "no password"),
        (f"redis://127.0.0.1?password={SECRET}", "options of a URL"),
        (f"http://:{SECRET}@127.0.0.1", "must be redis://"),
        (f"redis://:{SECRET}@127.0.0.1/first", "database number"),
        (f"redis://:{SECRET}@127.0.0.1?ssl_ca_certs=ca.pem", "rediss://"),
        ("rediss://127.0.0.1?ssl_cert_reqs=none", "options of a URL"),
        ("127.0.0.1:6379", "must be redis://"),
        ("unix://", "the socket"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, words):
    with pytest.raises(pf.SpecError, match=words) as caught:
        redisappend(url, "jobs")
    assert SECRET not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.fixture
def start_tls(start_redis, tmp_path):
    def start(identity=None, clients="no"):
        (identity or certificate()).private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
        authority().cert_pem.write_to_path(tmp_path / "ca")
        server = start_redis(
            *("--port", 0, "--tls-port", "{port}", "--tls-auth-clients", clients),
            *("--tls-cert-file", tmp_path / "pem", "--tls-key-file", tmp_path / "pem"),
            *("--tls-ca-cert-file", tmp_path / "ca"),
        )
        return server.url.replace("redis", "rediss")

    return start


async def test_tls_works_with_a_context(start_tls):
    assert await round_trip(start_tls(), tls=client_tls()) == ["a", "b"]


async def test_tls_works_with_a_client_certificate_named_in_the_url(start_tls, tmp_path):
    url = f"{start_tls(clients='yes')}?ssl_ca_certs={tmp_path}/ca&ssl_certfile={tmp_path}/pem"
    assert await round_trip(url) == ["a", "b"]


@pytest.mark.parametrize("fault", ["authority", "name"])
async def test_a_certificate_that_does_not_fit_is_refused_at_once(start_tls, tmp_path, fault, logs):
    issuer, name = (trustme.CA(), "127.0.0.1") if fault == "authority" else (authority(), "x.test")
    with pytest.raises(pf.StageError, match="is not trusted"):
        await round_trip(f"{start_tls(issuer.issue_cert(name))}?ssl_ca_certs={tmp_path}/ca")
    assert logs == []


@pytest.mark.parametrize("option", ["password_file", "ssl_ca_certs"])
def test_a_missing_file_is_named(server, tmp_path, option):
    url = f"rediss://127.0.0.1:{server.port}?{option}={tmp_path}/absent"
    with pytest.raises(pf.StageError, match="absent: No such file"):
        redisread(url, "jobs", "g").collect_sync()


@pytest.mark.parametrize(
    "spec",
    [
        "redisread :hunter2@127.0.0.1 jobs g | hole",
        "redisread hunter2@127.0.0.1:1 jobs g | hole",
        "redisread jobs user:hunter2@127.0.0.1 g | hole",
        "redisread redis:/:hunter2@127.0.0.1 jobs g | hole",
        "literal a| redisappend 127.0.0.1?password=hunter2 jobs",
        "literl a| redisappend user:hunter2@127.0.0.1 jobs",
        "redisraed user:hunter2@127.0.0.1 jobs g | hole",
    ],
)
def test_a_mistyped_url_does_not_show_its_password(spec):
    with pytest.raises(pf.SpecError) as caught:
        pf.pipe(spec)
    assert "hunter2" not in "".join(traceback.format_exception_only(caught.value))
    assert "*******" in str(caught.value)
