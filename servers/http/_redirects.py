"""Sending the clients of a `redirect` endpoint on to HTTPS."""

import re
from collections.abc import Sequence

from pipeflow import net

from ._messages import Request

_HOST = re.compile(r"([A-Za-z0-9._~-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]*)?")
_HTTPS = 443


def https_port(endpoints: Sequence[net.Endpoint]) -> int:
    """A proxy's port is not the one that its clients know, so they get the usual one."""
    ports = [each.address.port for each in endpoints if each.tls and not each.proxy]
    return _HTTPS if _HTTPS in ports else next(filter(None, ports), _HTTPS)


def redirected(request: Request, usual_port: int) -> bool:
    """Answer the request if it came by such an endpoint, and say whether it did."""
    carrier = request._connection
    endpoint = carrier.transport.endpoint
    if endpoint is None or not endpoint.redirect or request.scheme == "https":
        return False  # A trusted proxy may have said that it was HTTPS already.
    if (host := _HOST.fullmatch(request.header("host"))) is None:
        carrier.refuse(request, 400, "a redirection to HTTPS needs the name of the host")
        return True
    port = endpoint.redirect_port or usual_port
    authority = host[1] if port == _HTTPS else f"{host[1]}:{port}"
    path = request.raw_path if request.raw_path.startswith(b"/") else b"/"
    target = path + b"?" + request.query if request.query else path
    # Unlike 301, this keeps the method and the body.
    carrier.refuse(request, 308, location=f"https://{authority}{target.decode('latin-1')}")
    return True
