"""The nginx block and the renewal hook, as the manual has them."""

import grp
import os
import re
import socket
import subprocess
from pathlib import Path

import httpx
import trustme
from support.processes import served, wait_until
from support.sockets import ask, certificate, client_tls
from websockets.sync.client import connect

MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "deployment.md").read_text()
APP = """
import anyio

async def app(scope, receive, send):
    if scope["type"] == "websocket":
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": scope["scheme"]})
        return
    size, more = 0, True
    while more:
        message = await receive()
        size, more = size + len(message["body"]), message["more_body"]
    host = dict(scope["headers"])[b"host"].decode()
    told = f"{scope['scheme']} {host} {scope['client'][0]} {size}\\n"
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": told.encode(), "more_body": True})
    await receive()  # It streams until its client leaves.
"""


def test_nginx_passes_on_the_client_uploads_streams_and_websockets(tmp_path, program):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    block = re.search(r"```nginx\n(.*?)```", MANUAL, re.S)[1].replace("443", f"127.0.0.1:{port}")
    block = re.sub("/(run|etc)/shop", str(tmp_path), block)
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    folders = "".join(f"{kind}_temp_path {tmp_path / kind};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}\n"
        f"http {{ access_log off; {folders}\n{block}}}"
    )
    certificate().private_key_and_cert_chain_pem.write_to_path(tmp_path / "site.pem")
    (tmp_path / "shop.py").write_text(APP)
    options = "--app=shop:app", "--lifespan=off", "--uds=http.sock", "--uds-mode=660"
    command = [program("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"]
    with served("serve", "http", *options, cwd=tmp_path), subprocess.Popen(command) as nginx:
        try:
            wait_until((tmp_path / "pid").exists)
            with (
                httpx.Client(verify=client_tls(), trust_env=False, timeout=20) as client,
                client.stream(
                    "POST",
                    f"https://localhost:{port}/",
                    content=bytes(2_000_000),
                    headers={"X-Forwarded-For": "192.0.2.7"},
                ) as reply,
            ):
                assert next(reply.iter_lines()) == f"https localhost:{port} 127.0.0.1 2000000"
            with connect(f"wss://localhost:{port}/", ssl=client_tls(), proxy=None) as websocket:
                assert websocket.recv() == "wss"
        finally:
            nginx.terminate()


def test_the_renewal_hook_puts_the_new_certificate_to_use(tmp_path):
    hook = re.search(r"```sh\n(#!/bin/sh\n.*?)```", MANUAL, re.S)[1]
    hook = hook.replace("/etc/shop", str(tmp_path))
    hook = hook.replace("chgrp shop", f"chgrp {grp.getgrgid(os.getegid()).gr_name}")
    pem = tmp_path / "site.pem"
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    certificate().private_key_pem.write_to_path(tmp_path / "privkey.pem")
    certificate().cert_chain_pems[0].write_to_path(tmp_path / "fullchain.pem")
    reload = re.search(r"^ExecReload=/bin/(.*)", MANUAL, re.M)[1]
    with served("serve", "tcp", "--ssl-certfile", pem) as server:
        env = os.environ | {"RENEWED_LINEAGE": str(tmp_path), "MAINPID": str(server.process.pid)}
        script = hook.replace("systemctl reload shop", reload)
        subprocess.run(["sh", "-c", script], env=env, check=True)
        server.wait_for("certificate reloaded")
        assert ask(server.port, b"a\n", client_tls()) == b"a\n"
    assert pem.stat().st_mode & 0o777 == 0o640
