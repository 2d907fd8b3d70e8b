"""A reply to bytes in HTTP/1.1, with no I/O."""

from .._head import CommonFields, Fields, Head, rendered
from .._messages import Request
from .exchange import Progress

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class Framing(Progress):
    """How a reply is delimited (RFC 9112 section 6), and whether its connection outlives it."""

    __slots__ = ("chunked", "head", "keep_alive")

    def __init__(
        self,
        request: Request,
        head: Head,
        length: int | None,
        keep_alive: bool,
        common: CommonFields,
        has_trailers: bool = False,
    ) -> None:
        Progress.__init__(self, request, head, length)
        self.keep_alive = keep_alive and not head.closes
        self.chunked = False
        if has_trailers and request.version == "1.1" and not self.silent:
            head, length = head.without_length(), None  # only chunks can be followed by trailers
        lines = [head.for_http1(), common.undated if head.dated else common.dated()]
        if head.length is None and not head.bodiless:
            if length is not None:
                # An app may leave out the body for HEAD, which says nothing of its length.
                if length or not self.silent:
                    lines.append(b"content-length: %d\r\n" % length)
            elif request.version == "1.1":
                self.chunked = not self.silent
                lines.append(b"transfer-encoding: chunked\r\n")
            elif not self.silent:
                self.keep_alive = False
        if not self.keep_alive:
            lines.append(b"connection: close\r\n")
        elif request.version == "1.0":
            lines.append(b"connection: keep-alive\r\n")
        lines.append(b"\r\n")
        self.head = b"".join(lines)

    @property
    def ends_by_closing(self) -> bool:
        return self.left is None and not (self.chunked or self.silent)

    def piece(self, data: bytes) -> bytes:
        """Raises ValueError rather than exceed the declared length."""
        size = len(data)
        if self.chunked and self.left is None and size:
            self.size += size
        elif not self.count(size):
            return b""
        return b"%x\r\n%b\r\n" % (size, data) if self.chunked else data

    def end(self, trailers: Fields = ()) -> bytes:
        """Raises ValueError if the body fell short of the declared length."""
        self.check_complete()
        if not self.chunked:
            return b""
        return b"0\r\n%b\r\n" % rendered(trailers) if trailers else b"0\r\n\r\n"
