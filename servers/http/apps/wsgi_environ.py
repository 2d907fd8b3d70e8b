"""What a WSGI app is told of its request (PEP 3333)."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from .._messages import path_bytes, server_protocol
from .._site import Message
from .asgi import Disconnected

Environ = dict[str, Any]
_UNPREFIXED = {b"content-length": "CONTENT_LENGTH", b"content-type": "CONTENT_TYPE"}


def environ_of(scope: Message) -> Environ:
    """All but `wsgi.input`."""
    script_name, path_info = _split_path(scope)
    host, port = scope.get("server") or ("localhost", None)
    is_secure = scope["scheme"] == "https"
    environ = {
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": script_name.decode("latin-1"),
        "PATH_INFO": path_info.decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "SERVER_NAME": host,
        "SERVER_PORT": str(port or (443 if is_secure else 80)),
        "SERVER_PROTOCOL": server_protocol(scope["http_version"]),
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope["scheme"],
        "wsgi.errors": sys.stderr,
        "wsgi.input_terminated": True,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
        "asgi.scope": scope,
    }
    if is_secure:
        environ["HTTPS"] = "on"
    if client := scope.get("client"):
        environ["REMOTE_ADDR"], environ["REMOTE_PORT"] = client[0], str(client[1])
    for name, value in scope["headers"]:
        # With an underscore, a client's X_User could pass for a proxy's X-User.
        if b"_" not in name:
            key = _UNPREFIXED.get(name) or "HTTP_" + name.decode().upper().replace("-", "_")
            text = value.decode("latin-1")
            if key in environ:
                text = environ[key] + ("; " if name == b"cookie" else ",") + text
            environ[key] = text
    return environ


def _split_path(scope: Message) -> tuple[bytes, bytes]:
    path, root = path_bytes(scope["path"], scope["raw_path"]), scope["root_path"].encode()
    script_name = os.environb.get(b"SCRIPT_NAME", b"").rstrip(b"/") or root
    # A proxy may have taken the variable's prefix off already.
    for prefix in (script_name, root):
        if path.startswith(prefix) and path[len(prefix) :][:1] in (b"", b"/"):
            return script_name, path[len(prefix) :]
    return script_name, path


class Input(io.RawIOBase):
    """A body that is still arriving. `receive` blocks for an ASGI message, or gives None."""

    def __init__(self, receive: Callable[[], Message | None]) -> None:
        self._receive = receive
        self._piece = memoryview(b"")
        self._has_more = True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._has_more and not self._piece:
            message = self._receive()
            if message is None or message["type"] != "http.request":
                raise Disconnected("the client left before it had sent its body")
            self._piece = memoryview(message.get("body", b""))
            self._has_more = message.get("more_body", False)
        size = min(len(buffer), len(self._piece))
        buffer[:size], self._piece = self._piece[:size], self._piece[size:]
        return size
