"""Undoes a write to the end of a file that a kill has cut short.

Linux stops a write between two pages when its process is killed. The half line that is left looks
like the last line of a file with no final newline. So a write is noted first, in an extended
attribute of the file, where the system has those. All this happens under the file's lock.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from mmap import PAGESIZE
from typing import Final

ATTRIBUTE: Final = "user.pipeflow.appending"  # its value is "1 START END"


@contextmanager
def noting_write(descriptor: int, start: int, size: int) -> Iterator[None]:
    if sys.platform != "linux" or start // PAGESIZE == (start + size) // PAGESIZE:
        yield
        return
    with suppress(OSError):
        os.setxattr(descriptor, ATTRIBUTE, b"1 %d %d" % (start, start + size))
    try:
        yield
    finally:
        with suppress(OSError):
            os.removexattr(descriptor, ATTRIBUTE)


def undo_torn_write(descriptor: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            version, start, end = map(int, os.getxattr(descriptor, ATTRIBUTE).split())
            size = os.fstat(descriptor).st_size
            # With any other ending the write was whole, or another program has written since.
            is_short = version == 1 and start < size < end and not size % PAGESIZE
            if is_short and os.pread(descriptor, 1, size - 1) != b"\n":
                os.ftruncate(descriptor, start)
            os.removexattr(descriptor, ATTRIBUTE)
