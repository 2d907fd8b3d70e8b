"""A reply to bytes in HTTP/1.1, with no I/O."""

from .._head import CommonFields, Head
from .._messages import Request

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class Framing:
    """How one response is delimited (RFC 9112 section 6), and whether its connection outlives it.

    `size` is the body's length, if that is known though the head does not say. Afterwards the
    attribute of that name counts the bytes of the body that have been framed.
    """

    __slots__ = ("chunked", "head", "keep_alive", "left", "silent", "size")

    def __init__(
        self, request: Request, head: Head, size: int | None, keep_alive: bool, common: CommonFields
    ) -> None:
        self.silent = head.bodiless or request.method == "HEAD"
        self.keep_alive = keep_alive and not head.closes
        self.chunked = False
        self.size = 0
        self.left = head.length
        lines = [head.block, common.undated if head.dated else common.dated()]
        if head.length is None and not head.bodiless:
            if size is not None:
                self.left = size
                # An app may leave out the body for HEAD, which says nothing of its length.
                if size or not self.silent:
                    lines.append(b"content-length: %d\r\n" % size)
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
        if self.silent or not size:
            return b""
        if self.left is not None:
            if size > self.left:
                raise ValueError("the response body is longer than its Content-Length")
            self.left -= size
        self.size += size
        return b"%x\r\n%b\r\n" % (size, data) if self.chunked else data

    def end(self) -> bytes:
        """Raises ValueError if the body fell short of the declared length."""
        if self.left and not self.silent:
            raise ValueError(f"the response body is {self.left} bytes short of its Content-Length")
        return b"0\r\n\r\n" if self.chunked else b""
