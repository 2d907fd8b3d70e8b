"""The HTTP server: the paper's multi-tasking web server. Read `_server.py` first."""

from ._messages import Request, Response
from ._server import Server, pipeline, serve
from .apps.lifespan import StartupFailed
from .apps.wsgi import wsgi
from .handlers.stages import cgi, static

__all__ = [
    "Request",
    "Response",
    "Server",
    "StartupFailed",
    "cgi",
    "pipeline",
    "serve",
    "static",
    "wsgi",
]
