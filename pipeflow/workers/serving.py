"""The two parts that a command can play: to serve, or to supervise the workers that do."""

import importlib.util
import os
import resource
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    contextmanager,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from .. import net
from .lifecycle import Lifecycle, Server, announce
from .reloading import Sources, watching
from .supervisor import Supervision, Supervisor
from .worker import Command, SupervisorLine

if TYPE_CHECKING:
    from ..observe.admin.reporter import Reporter
    from ..observe.admin.roster import Roster


def serve(
    serving: AbstractAsyncContextManager[Server],
    backend: str,
    grace: float,
    supervisor: SupervisorLine | None,
    admin: net.Address | None,
) -> None:
    """Run a server until a signal has drained it, or it has finished."""
    use_uvloop = backend == "asyncio" and importlib.util.find_spec("uvloop") is not None
    with _reporter(supervisor, admin) as reporter:
        anyio.run(
            Lifecycle(grace, supervisor, reporter).run,
            serving,
            backend=backend,
            backend_options={"use_uvloop": True} if use_uvloop else {},
        )


def supervise(
    supervision: Supervision,
    environment: Mapping[str, str],
    endpoints: Sequence[net.Endpoint],
    admin: net.Address | None,
    sources: Sources | None,
) -> int:
    """Run this command afresh in each worker, until stopped. Returns the exit status."""
    with ExitStack() as stack:
        supervisor = Supervisor(
            _own_command(environment),
            endpoints,
            supervision,
            on_ready=partial(announce, workers=supervision.workers),
            admin_line=stack.enter_context(_open_admin_port(admin)).line_to if admin else None,
        )
        if sources is not None:
            stack.enter_context(watching(sources, supervisor.reload))
        return supervisor.run()


def _own_command(environment: Mapping[str, str]) -> Command:
    """This command, in the working directory as the shell named it: a link may be repointed."""
    python, directory = Path(sys.executable), None
    with suppress(OSError):
        if os.path.isabs(named := os.environ.get("PWD", "")) and os.path.samefile(named, "."):
            directory = named
            if python.is_relative_to(Path.cwd()):  # Each release may have its own environment.
                python = named / python.relative_to(Path.cwd())
    return Command([str(python), *sys.orig_argv[1:]], directory, environment)


def allow_open_files(wanted: int) -> None:
    """Raise the soft limit as far as the system lets us. The listener warns if it is reached."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    while soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        except (OSError, ValueError):
            wanted = wanted * 3 // 4  # macOS has a ceiling that the hard limit does not show.


def _open_admin_port(address: net.Address) -> "AbstractContextManager[Roster]":
    from ..observe.admin.port import admin_port

    return admin_port(address)


@contextmanager
def _reporter(
    supervisor: SupervisorLine | None, admin: net.Address | None
) -> Iterator["Reporter | None"]:
    """What answers for this server on the admin port, which is the supervisor's if there is one."""
    if (supervisor.admin_line if supervisor else admin) is None:
        yield None
        return
    from ..observe.admin.reporter import Reporter

    if supervisor and supervisor.admin_line:
        yield Reporter(supervisor.admin_line)
    elif admin:
        with _open_admin_port(admin) as roster, roster.line_to(0) as line:
            yield Reporter(line)
