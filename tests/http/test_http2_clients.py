"""`pipeflow serve http --http2`, with real clients."""

import json
import os
import queue
import subprocess
from pathlib import Path
from urllib.parse import unquote

import grpc
import pytest
from support.processes import served, wait_until
from support.sockets import authority, certificate

APP = "--app", "support.http_apps:multiplexed"


def serve(*arguments):
    return served("serve", "http", "--http2", *arguments, cwd=Path(__file__).parents[1])


def output_of(*command):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, timeout=50).stdout


def errors(server):
    return [event for event in server.events if event["level"] == "error"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http2")
    (folder / "files").mkdir()
    (folder / "files" / "large").write_bytes(os.urandom(3_000_000))
    certificate().private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority().cert_pem.write_to_path(folder / "ca.pem")
    return folder


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def server(request, site):
    """With TLS on one loop, and without on the other."""
    tls = ["--ssl-certfile", site / "server.pem"] if request.param == "asyncio" else []
    with serve(site / "files", *APP, "--backend", request.param, *map(str, tls)) as running:
        running.is_secure = bool(tls)
        running.url = f"{'https' if tls else 'http'}://127.0.0.1:{running.port}"
        yield running
    assert errors(running) == []


def test_curl_sends_and_fetches_large_bodies(server, site, program):
    large = site / "files" / "large"
    curl = [program("curl"), "-sS", "--noproxy", "*", "--cacert", site / "ca.pem"]
    curl += ["--http2" if server.is_secure else "--http2-prior-knowledge"]
    assert output_of(*curl, f"{server.url}/large") == large.read_bytes()
    assert output_of(*curl, "-T", large, f"{server.url}/size") == b"2 3000000"
    assert output_of(*curl, "-T", large, f"{server.url}/unread") == b"not found"


def test_nghttp_gets_a_large_file_through_small_windows(server, site, program):
    got = output_of(program("nghttp"), "-w", "12", "-W", "13", f"{server.url}/large")
    assert got == (site / "files" / "large").read_bytes()


def test_h2load_has_every_request_answered(server, site, program):
    (site / "small").write_bytes(bytes(1000))
    load = ["-n", 1000, "-c", 4, "-m", 50, "-d", site / "small", f"{server.url}/size"]
    report = output_of(program("h2load"), *load).decode()
    assert "1000 succeeded, 0 failed" in report and "1000 2xx" in report


def test_a_grpc_client_calls_an_asgi_app(server):
    address, options = f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]
    trust = grpc.ssl_channel_credentials(authority().cert_pem.bytes())
    with (
        grpc.secure_channel(address, trust, options)
        if server.is_secure
        else grpc.insecure_channel(address, options)
    ) as channel:
        shout = channel.unary_unary("/Text/Shout")
        assert shout(b"a" * 2_000_000, timeout=20) == b"A" * 2_000_000
        with pytest.raises(grpc.RpcError) as caught:
            shout(b"", timeout=20)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert caught.value.details() == "nothing to shout"

        said = queue.SimpleQueue()
        replies = channel.stream_stream("/Text/Shout")(iter(said.get, None), timeout=20)
        for word in (b"one", b"two"):
            said.put(word)
            assert next(replies) == word.upper()
        said.put(None)
        assert (list(replies), replies.code()) == ([], grpc.StatusCode.OK)


PAGE = """<!doctype html><title>streams</title><script type="module">
const opened = (source, event) => new Promise(done => source.addEventListener(event, done));
const streams = Array.from({length: 20}, (_, n) => new EventSource("/events?" + n));
await Promise.all(streams.map(source => opened(source, "message")));
const size = await (await fetch("/size", {method: "POST", body: new Uint8Array(3e6)})).text();
const large = (await (await fetch("/large")).arrayBuffer()).byteLength;
const socket = new WebSocket("wss://" + location.host);
const greeting = (await opened(socket, "message")).data;
await fetch("/report?" + encodeURIComponent(JSON.stringify([size, large, greeting])));
</script>"""


def test_a_browser_with_twenty_event_streams_open_is_still_served(site, program, tmp_path):
    (site / "files" / "index.html").write_text(PAGE)
    tls = "--ssl-certfile", str(site / "server.pem")
    with serve(str(site / "files"), *APP, *tls, "--access-log", "--grace", "1") as server:
        command = [
            program("chromium"),
            *["--headless", "--no-sandbox", "--disable-gpu", "--ignore-certificate-errors"],
            *["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
            *["--disable-background-networking", f"--user-data-dir={tmp_path}"],
            f"https://127.0.0.1:{server.port}/",
        ]

        def reports():
            targets = [event.get("target", "") for event in list(server.events)]
            return [unquote(each[8:]) for each in targets if each.startswith("/report?")]

        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                wait_until(reports, 40)
            finally:
                browser.terminate()
    assert json.loads(reports()[0]) == ["2 3000000", 3_000_000, "hello"]
    assert errors(server) == []
