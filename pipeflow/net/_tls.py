"""TLS without I/O, so that both back ends share one behaviour, half-close included."""

import ssl

_RECORD = 16 * 1024


class TlsState:
    """One side of a TLS session. After any call, send what `encrypt` gives."""

    __slots__ = ("_early", "ended", "established", "incoming", "outgoing", "ssl")

    def __init__(self, context: ssl.SSLContext, server_hostname: str | None) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.ssl = context.wrap_bio(
            self.incoming, self.outgoing, server_hostname is None, server_hostname
        )
        self.established = False
        self.ended = False
        self._early = bytearray()

    def advance_handshake(self) -> None:
        """Take the handshake as far as it will go. Raises `ssl.SSLError`."""
        try:
            self.ssl.do_handshake()
        except ssl.SSLWantReadError:
            return
        self.established = True
        if self._early:
            self.ssl.write(self._early)
            self._early.clear()

    def encrypt(self, data: bytes | bytearray | memoryview) -> bytes:
        """What is to be sent: `data`, once established, and any messages of TLS's own."""
        if not self.established:
            self._early += data
        elif data:
            self.ssl.write(data)
        return self.outgoing.read()

    def decrypt(self) -> bytes:
        """All the plain text that has arrived. Raises `ssl.SSLError`."""
        parts = []
        try:
            while self.incoming.pending or self.ssl.pending():
                if not (part := self.ssl.read(_RECORD)):
                    self.ended = True
                    break
                parts.append(part)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        return b"".join(parts)

    def prepare_close_notify(self) -> None:
        """Prepare the close_notify alert. The peer may go on sending."""
        unread = self.incoming.read()  # `unwrap` would take this for an error.
        try:
            self.ssl.unwrap()
        except ssl.SSLError:
            pass
        self.incoming.write(unread)
