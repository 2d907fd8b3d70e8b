"""Bytes to requests, and replies to bytes: HTTP/1.1, HTTP/2 and WebSocket."""
