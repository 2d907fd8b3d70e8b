"""The mail stages that a specification can name."""

import os
from pathlib import Path
from typing import Any, Literal, Never

from pipeflow.extend import Delay, Map, Work, builtin

from ._dkim import Signer
from ._finishing import changing
from ._keys import SigningKey
from ._message import Message
from ._receiver.sinks import adding_to, open_maildir, open_mbox, store
from ._relay.credentials import client_context, read_password
from ._relay.hop import TIMEOUT, Hop
from ._relay.sending import Sender
from ._spool.sharing import spool_of_run

__all__ = ["dkim", "maildir", "mbox", "smtp", "spool"]

_SINK: Any = {"delay": Delay.MAYBE_ANY, "outputs": 0, "effects": True}


@builtin("SMTP", takes=(Message,), stepped=False, effects=True, discards_output=True)
def smtp(
    to: str,
    *,
    tls: Literal["auto", "starttls", "implicit", "none"] = "auto",
    user: str | None = None,
    password_file: str | None = None,
    ca_file: str | None = None,
    helo: str | None = None,
    timeout: float = TIMEOUT,
) -> Work[Message, Message]:
    """Send each mail message to a server over one connection, and pass it on once it is accepted.

    It goes to all of its recipients or to none. STARTTLS is required, except to loopback.

    Syntax:
        SMTP host:port [tls={starttls, implicit, none}] [user=name password_file=path]
            [ca_file=path] [helo=name] [timeout=seconds]

    Example:
        smtp mail.example.org:465 tls=implicit
    """
    password = None if password_file is None else read_password(password_file)
    context = None if ca_file is None else client_context(ca_file)
    hop = Hop.of(to, None if tls == "auto" else tls, user, password, context, helo, timeout)
    return lambda io: Sender(io, hop).run()


@builtin("DKIM", takes=(Message,), stateless=True)
def dkim(*keys: str | SigningKey) -> Map[Message, Message]:
    """Sign each mail message, with the keys for the domain of its From header or the nearest above.

    First it makes every change that a spool or a relay would make later. Mail from a client that
    was neither trusted nor logged in passes unsigned, as does mail for which there is no key.

    Syntax:
        DKIM domain:selector:keyfile...
    """
    if not keys:
        raise ValueError("give a key, as DOMAIN:SELECTOR:KEYFILE")
    loaded = [key if isinstance(key, SigningKey) else SigningKey.named(key) for key in keys]
    return changing(Signer(loaded).sign)


@builtin("SPOOL", **_SINK)
def spool(path: str | os.PathLike[str]) -> Work[Message, Never]:
    """Add each mail message to a spool, for a relay to deliver.

    Syntax:
        SPOOL directory

    Example:
        spool /var/spool/out
    """
    return lambda io: store(io, "spool", lambda: adding_to(spool_of_run(io, path)))


@builtin("MAILDIR", **_SINK)
def maildir(path: str | os.PathLike[str]) -> Work[Message, Never]:
    """Deliver each mail message to a Maildir, which is created if need be.

    Syntax:
        MAILDIR directory

    Example:
        maildir mail
    """
    return lambda io: store(io, "maildir", lambda: open_maildir(Path(path)))


@builtin("MBOX", **_SINK)
def mbox(path: str | os.PathLike[str]) -> Work[Message, Never]:
    """Append each mail message to an mbox file, under its lock.

    Syntax:
        MBOX file

    Example:
        mbox inbox.mbox
    """
    return lambda io: store(io, "mbox", lambda: open_mbox(Path(path)))
