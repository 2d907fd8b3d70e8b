"""Replies are the same however their bytes are cut."""

import pytest

from pipeflow.stages.redis.protocol import INCOMPLETE, Refusal, Reply, pack


def read(data, size):
    reply = Reply()
    *earlier, last = (reply.feed(data[n : n + size]) for n in range(0, len(data), size))
    assert all(each is INCOMPLETE for each in earlier)
    return last


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_reply_may_come_in_pieces(size):
    assert read(pack(("é", b"\r\n-a", -7, b"")), size) == ["é".encode(), b"\r\n-a", b"-7", b""]
    assert read(b"_\r\n", size) is None
    with pytest.raises(Refusal, match=r"^NOGROUP no such group$"):
        read(b"-NOGROUP no such group\r\n", size)
