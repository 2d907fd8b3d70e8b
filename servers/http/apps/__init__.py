"""Calling apps: ASGI for requests, WebSockets and the lifespan, and WSGI."""
