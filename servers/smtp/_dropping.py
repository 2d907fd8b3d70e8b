"""The pickup directory, where `sendmail` leaves the mail that the receiver cannot take now.

Anyone may write there. It is sticky, so nobody can remove another's mail, and its files take its
group, through which the receiver reads them. A file is the line `pipeflow-pickup 1`, a line of
JSON, and the text. Until it must write one, this module loads nothing but the standard library.
"""

import os
import stat
import time
from contextlib import suppress
from typing import BinaryIO, NamedTuple

MODE = stat.S_ISGID | stat.S_ISVTX | 0o777
READY, UNFINISHED, REFUSED = ".mail", ".part", ".refused"
FORMAT = b"pipeflow-pickup 1\n"
_MAX_ENVELOPE = 1 << 20


class Letter(NamedTuple):
    """What `sendmail` was given. Only the receiver knows the domain for names that have none."""

    sender: str
    user: str
    full_name: str
    date: str
    id: str
    to: list[str]
    text: bytes


def is_prepared(directory: str) -> bool:
    """Whether a receiver or its operator has made `directory` one for mail to be left in."""
    try:
        return os.stat(directory).st_mode == stat.S_IFDIR | MODE
    except OSError:
        return False


def drop(letter: Letter, directory: str) -> str:
    """Put `letter` on disk, whole or not at all, and return its file. Raises OSError."""
    import json
    from pathlib import Path

    from pipeflow.extend import sync_directory, sync_file

    name = os.path.join(directory, f"{time.time_ns()}-{os.urandom(8).hex()}")
    try:
        with open(
            os.open(name + UNFINISHED, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
        ) as file:
            os.fchmod(file.fileno(), 0o640)  # Whatever the umask is.
            file.writelines([FORMAT, json.dumps(letter[:-1]).encode(), b"\n", letter.text])
            file.flush()
            sync_file(file.fileno())
        os.rename(name + UNFINISHED, name + READY)
    finally:
        with suppress(OSError):
            os.unlink(name + UNFINISHED)
    sync_directory(Path(directory))
    return name + READY


def open_letter(path: str | os.PathLike[str]) -> BinaryIO:
    """Anyone may have put it there, and it could be a link or a pipe. Raises OSError."""
    return open(path, "rb", opener=lambda at, how: os.open(at, how | os.O_NOFOLLOW | os.O_NONBLOCK))


def read_envelope(file: BinaryIO) -> Letter:
    """The letter without its text, which is the rest of `file`. Raises ValueError."""
    import json

    info = os.fstat(file.fileno())
    if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1 or file.read(len(FORMAT)) != FORMAT:
        raise ValueError("it is not a file that this sendmail has written")
    try:
        letter = Letter._make([*json.loads(file.readline(_MAX_ENVELOPE)), b""])
        is_sound = all(isinstance(word, str) for word in letter[:5]) and type(letter.to) is list
        words = [letter.sender, letter.user, letter.date, letter.id, *letter.to]
        is_sound = is_sound and bool(letter.to) and all(map(str.isprintable, words))
    except (TypeError, ValueError, RecursionError):
        is_sound = False
    if not is_sound:
        raise ValueError("its envelope is damaged")
    return letter
