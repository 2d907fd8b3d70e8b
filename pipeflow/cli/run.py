"""`pipeflow run`."""

import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import ceil
from types import FrameType
from typing import Any, Final

import anyio
import click

from ..backend.threads import from_any_thread
from ..compose.enclosing import calls_in
from ..core.run import FAST, PLAIN, Mode, Run
from ..errors import SpecError, StageError, Stalled, Unfinished
from ..flow import Flow
from ..graph.graph import Node
from ..observe import dump_on_signal
from ..stages.files.encoding import Defaults, defaults, encoding_of
from ..workers.forks import reset_signals_in_forks
from .loading import flow_options, show_users_traceback, specification_errors

FAILED: Final = 1
STALLED: Final = 3
GRACE: Final = 30.0
_BY_SIGNAL: Final = 128
_CLEAN_UP_TIME: Final = 10  # seconds after SIGTERM, should a stage never let the loop run

# Runs beside the pipeline, and is cancelled when that has ended.
Watcher = Callable[[Run], Coroutine[Any, Any, Any]]


def _check_encoding(
    context: click.Context, option: click.Parameter, name: str | None
) -> str | None:
    try:
        return name and encoding_of(name)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@flow_options
@click.option("--plain", is_flag=True, help="Give each stage a task, and take no shortcuts.")
@click.option("--backend", default="asyncio", type=click.Choice(["asyncio", "trio"]))
@click.option(
    "--encoding",
    default="utf-8",
    callback=_check_encoding,
    metavar="NAME",
    help="Of files, the console and programs. JSON is always written in UTF-8.",
)
@click.option("--input-encoding", callback=_check_encoding, metavar="NAME", help="Of what is read.")
@click.option(
    "--output-encoding", callback=_check_encoding, metavar="NAME", help="Of what is written."
)
@click.option(
    "--keep-stray-bytes", is_flag=True, help="Pass on bytes that are not valid in the encoding."
)
@click.option(
    "--grace",
    default=GRACE,
    type=click.FloatRange(0, 86_400),
    metavar="SECONDS",
    help="To finish the records of an endless source, after SIGTERM.",
)
@click.option(
    "--checkpoint",
    metavar="FILE",
    help="Keep here which lines or files, from <, glob or follow, are finished, and skip those.",
)
@click.option("--progress/--no-progress", default=True, help="On a terminal, after two seconds.")
@click.option("--trace", is_flag=True, help="Log every output, peek, consume and end of file.")
@click.option(
    "--log-format", default="text", type=click.Choice(["text", "json"]), help="Of --trace."
)
@click.option("--profile", is_flag=True, help="Show afterwards which stage took the time.")
def run(
    flow: Flow[Any, Any],
    plain: bool,
    backend: str,
    encoding: str,
    input_encoding: str | None,
    output_encoding: str | None,
    keep_stray_bytes: bool,
    checkpoint: str | None,
    grace: float,
    progress: bool,
    trace: bool,
    log_format: str,
    profile: bool,
) -> None:
    """Run a pipeline: a specification, or the flow that MODULE:NAME names.

    \b
        pipeflow run '< app.log | locate /ERROR/ | count lines | console'

    The exit status is 0 for success, 1 if a stage failed, 2 for a bad specification, 3 for a
    stall, and 75 if a lock was not granted in time. SIGUSR1 shows what each stage is doing.
    """
    if checkpoint is not None:
        from ..stages.files.resuming import checkpointed

        with specification_errors():
            flow = checkpointed(flow, checkpoint)
    watchers: list[Watcher] = []
    if progress and not trace and sys.stderr and sys.stderr.isatty():
        from .progress import show_progress

        watchers.append(show_progress)
    token = defaults.set(
        Defaults(input_encoding or encoding, output_encoding or encoding, keep_stray_bytes)
    )
    reset_signals_in_forks()
    dump_on_signal(as_json=log_format == "json")
    try:
        if trace or profile:
            from .observe import watched

            with watched(plain=plain, trace=log_format if trace else None, profile=profile) as mode:
                execute(flow, mode, backend, watchers, grace)
        else:
            execute(flow, PLAIN if plain else FAST, backend, watchers, grace)
    finally:
        defaults.reset(token)


def execute(
    flow: Flow[Any, Any],
    mode: Mode,
    backend: str,
    watchers: Sequence[Watcher],
    grace: float = GRACE,
) -> None:
    """Run `flow`. If it fails, say why and exit with the status that stands for that."""
    signals = _Signals(flow, grace)
    try:
        with signals.handled(), specification_errors():
            anyio.run(_watched, flow, mode, watchers, signals, backend=backend)
    except KeyboardInterrupt:
        sys.exit(_BY_SIGNAL + (signals.received[-1] if signals.received else signal.SIGINT))
    except Unfinished as error:
        click.echo(f"Error: {error}; --grace gives it longer", err=True)
        sys.exit(_BY_SIGNAL + signal.SIGTERM)
    except Stalled as stall:
        click.echo(f"Error: {stall}", err=True)
        sys.exit(STALLED)
    except StageError as error:
        if isinstance(error.__cause__, BrokenPipeError) and _reader_has_gone():
            sys.exit(_BY_SIGNAL + signal.SIGPIPE)
        show_users_traceback(error.__cause__)
        click.echo(f"Error: {error}", err=True)
        locks = sys.modules.get("pipeflow.locks")  # no lock was asked for unless it is loaded
        timed_out = locks is not None and isinstance(error.__cause__, locks.LockTimeout)
        sys.exit(os.EX_TEMPFAIL if timed_out else FAILED)


async def _watched(
    flow: Flow[Any, Any], mode: Mode, watchers: Sequence[Watcher], signals: "_Signals"
) -> None:
    async with flow.start(plain=mode) as running:
        signals.attach(running)
        try:
            async with anyio.create_task_group() as group:
                for watcher in watchers:
                    group.start_soon(watcher, running)
                with suppress(StageError, Stalled, SpecError):  # raised again below, ungrouped
                    await running.wait()
                group.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None


class _Signals:
    """Treats SIGTERM and SIGHUP as Ctrl-C, which cancels the run: files stay as they were.

    But SIGTERM is the only end that an endless source has, so there the first one is a stop.
    """

    def __init__(self, flow: Flow[Any, Any], grace: float) -> None:
        self.received: list[int] = []
        self._nodes = flow.graph.nodes
        self._grace = grace
        self._stop_soon: Callable[[], object] | None = None

    @contextmanager
    def handled(self) -> Iterator[None]:
        numbers = signal.SIGTERM, signal.SIGHUP
        ours = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
        for number in ours:
            signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number in ours:
                signal.signal(number, signal.SIG_DFL)

    def attach(self, running: Run) -> None:
        endless = set(filter(_is_endless, self._nodes))
        finite = {n.call for n in self._nodes if not (n in endless or any(n.inputs))}

        def stop() -> None:
            # A source that would be cut short must not pass for one that has ended.
            if any(state.node and state.node.call in finite for state in running.states()):
                signal.raise_signal(signal.SIGTERM)
            else:
                running.stop(self._grace)

        if endless:
            self._stop_soon = partial(from_any_thread(), stop)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        if self._stop_soon is not None and self.received == [signal.SIGTERM]:
            signal.alarm(ceil(self._grace) + _CLEAN_UP_TIME)
            self._stop_soon()
            return
        signal.alarm(_CLEAN_UP_TIME)
        handler = signal.getsignal(signal.SIGINT)  # the event loop's own
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)


def _is_endless(node: Node) -> bool:
    return any(call.is_endless for call in calls_in([node]))


def _reader_has_gone() -> bool:
    """Whether standard output is a broken pipe. If so, exit is not to complain of it either."""
    import select

    output = select.poll()
    output.register(1, select.POLLOUT)  # macOS tells nothing to one who asks for no event.
    if not any(events & (select.POLLERR | select.POLLHUP) for _, events in output.poll(0)):
        return False
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return True
