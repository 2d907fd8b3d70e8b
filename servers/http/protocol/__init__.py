"""Bytes to requests, and replies to bytes: HTTP/1.1 and WebSocket."""
