"""Taking the mail that `sendmail` has left in the pickup directory.

It goes in through the receiver's own socket, so that every rule holds as for any local client.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import anyio.to_thread

import pipeflow as pf
from pipeflow import net
from pipeflow.extend import Bell, Logger, builtin

from .._disk import make_directory, try_lock
from .._dropping import (
    MODE,
    READY,
    REFUSED,
    UNFINISHED,
    Letter,
    drop,
    is_prepared,
    open_letter,
    read_envelope,
)
from .._protocol.policy import Policy
from .._protocol.trust import is_on_this_machine
from ..sendmail import hand_over

log = Logger("pipeflow.smtp")

LOOK_EVERY = 1.0
RETRY_AFTER = 60.0
_ABANDONED_AFTER = 3600.0
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Pickup:
    """A directory in which any user's `sendmail` may leave mail for a receiver."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).absolute()
        self._retries = 0

    def retry(self) -> None:
        """Try the mail that waits there within a second, though it has just been deferred."""
        self._retries += 1


def picking_up(
    pickup: Pickup, endpoints: Sequence[net.Endpoint], policy: Policy
) -> pf.Flow[Any, Any]:
    """Open the directory to all, and give the stage that empties it. Raises ValueError, OSError."""
    where, path = _way_in(endpoints, policy), pickup.directory
    make_directory(path)
    if not is_prepared(str(path)):
        if any(path.iterdir()) and not is_prepared(str(path)):  # Another worker may be quicker.
            raise ValueError(f"{path} has other files in it, and so cannot be opened for pickup")
        path.chmod(MODE)
    info = path.stat()
    is_ours = info.st_uid == os.geteuid() and info.st_gid in (os.getegid(), *os.getgroups())
    if not (is_prepared(str(path)) and is_ours):
        raise ValueError(f"the pickup directory {path} must belong to our own user and group")
    return _pickup(pickup, where, policy.max_size)


def _way_in(endpoints: Sequence[net.Endpoint], policy: Policy) -> str:
    for address in (each.address for each in endpoints if not (each.tls or each.proxy)):
        host = _LOOPBACK_OF.get(address.host, address.host)
        if is_on_this_machine(host) and host in policy.trusted:
            return host if host.startswith("unix:") else f"[{host}]:{address.port}"
    raise ValueError(
        "pickup needs to listen without TLS on loopback or a Unix socket, and to trust it"
    )


@builtin("pickup", inputs=0, outputs=0, stepped=False, effects=True, in_specs=False)
async def _pickup(io: pf.IO[Any, Any], pickup: Pickup, where: str, max_size: int) -> None:
    put_off: dict[Path, float] = {}
    directory, retries = pickup.directory, pickup._retries
    while not io.stopping:
        if retries != pickup._retries:
            put_off, retries = {}, pickup._retries
        put_off = {path: until for path, until in put_off.items() if until > io.now()}
        try:
            paths = (
                [] if directory in put_off else await anyio.to_thread.run_sync(_ready, directory)
            )
        except OSError as error:
            log.error("cannot read the pickup directory", reason=str(error))
            paths, put_off[directory] = [], io.now() + RETRY_AFTER
        for path in paths:
            if path in put_off or io.stopping:
                continue
            # In a thread that may be left behind, since it waits for this very server.
            if left := await anyio.to_thread.run_sync(
                _take, path, where, max_size, abandon_on_cancel=True
            ):
                put_off[left] = io.now() + RETRY_AFTER
        await io.wait(Bell(), LOOK_EVERY)


def _ready(directory: Path) -> list[Path]:
    """Oldest first. It also clears away what a sendmail that was killed has left."""
    paths = sorted(directory.iterdir())
    for path in paths:
        with suppress(OSError):
            if path.suffix == UNFINISHED and path.lstat().st_mtime < time.time() - _ABANDONED_AFTER:
                path.unlink()
    return [path for path in paths if path.suffix == READY]


def _take(path: Path, where: str, max_size: int) -> Path | None:
    """Returns the file, if it must be tried again later."""
    try:
        with open_letter(path) as file:
            if not try_lock(file.fileno()) or not path.exists():
                return None  # Another worker has it, or has had it.
            try:
                return _submit(_read(file, max_size), path, where)
            except ValueError as error:
                kept = path.rename(path.with_suffix(REFUSED))
                log.error("mail from sendmail refused", file=str(kept), reason=str(error))
    except FileNotFoundError:
        pass
    except OSError as error:
        log.error("cannot pick up mail", file=str(path), reason=str(error))
        return path
    return None


def _submit(letter: Letter, path: Path, where: str) -> Path | None:
    """Raises ValueError if some recipient will never get it."""
    count, left = len(letter.to), None
    failures = hand_over(letter, where, can_wait=True)
    if failures and failures[-1].args[0] == os.EX_TEMPFAIL:
        log.warning("mail from sendmail deferred", file=str(path), reason=failures.pop().args[1])
        if len(letter.to) == count:
            return path
        left = Path(drop(letter, str(path.parent)))  # Without those who have it.
    if failures:
        raise ValueError("; ".join(failure.args[1] for failure in failures))
    path.unlink()
    return left


def _read(file: BinaryIO, max_size: int) -> Letter:
    letter = read_envelope(file)._replace(text=file.read(max_size + 1))
    if len(letter.text) > max_size:
        raise ValueError(f"it is larger than {max_size:,} bytes")
    return letter
