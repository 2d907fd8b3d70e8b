"""`pipeflow bench`."""

import importlib.util
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Final

import click

from ..bench import flows, report
from ..bench.children import own_trial
from ..bench.meter import Measurement
from ..bench.plan import (
    AUTO,
    DEALS,
    MAX_CLIENTS,
    MAX_PROCESSES,
    ROUND_ROBIN,
    SECONDARY,
    SERVERS,
    BenchError,
    Trial,
)
from ..bench.results import Curve
from ..bench.search import Measured, Search
from ..bench.servers import RelayTrials, script_of, time_server
from ..errors import StageError, Stalled
from ..workers.serving import allow_open_files
from .loading import import_option, load_flow, specification_errors

MAX_WORKERS: Final = 64
MAX_SIZE: Final = 1_000_000
SERVER_DELAY: Final = 0.01

_PICTURES: Final = (".png", ".svg", ".pdf")
_TOKEN: Final = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
# The options that only some targets have.
_TARGETS_OF: Final = {
    **dict.fromkeys(["app", "method", "path", "headers", "body"], ("http",)),
    **dict.fromkeys(["pipeline", "clients"], ("tcp", "http", "smtp")),
    "lines": ("tcp",),
}


class _Seconds(click.ParamType[float]):
    name = "time"

    def __init__(self, least: float, most: float) -> None:
        self._least, self._most = least, most

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        # A bare 10 could as well mean either, and one is a thousand times the other.
        found = re.fullmatch(r"([0-9]*\.?[0-9]+) *(ms|s)|0", value.strip())
        if found is None:
            self.fail(f"{value!r} is not a time with a unit, such as 20ms or 1.5s", param, ctx)
        seconds = float(found[1] or 0) / (1000 if found[2] == "ms" else 1)
        if not self._least <= seconds <= self._most:
            self.fail(f"{value} is not from {self._least:g}s to {self._most:g}s", param, ctx)
        return seconds


def _numbers(most: int, *words: str) -> Callable[[click.Context, click.Parameter, str], set[Any]]:
    """Reads a list of numbers, and of these words."""
    each: click.ParamType[Any] = click.IntRange(1, most)
    return lambda context, option, text: {
        word if word in words else each.convert(word, option, context)
        for word in map(str.strip, text.split(","))
    }


def _matching(pattern: str, example: str) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def check(context: click.Context, option: click.Parameter, given: Any) -> Any:
        for text in given if isinstance(given, tuple) else [given]:
            if text is not None and not re.fullmatch(pattern, text):
                raise click.BadParameter(f"{text!r} is not like {example}")
        return given

    return check


def _writable(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Found out now, and not after minutes of measuring."""
    if path == "":
        raise click.BadParameter("the name is empty")
    if path is not None and path != "-" and not os.path.exists(path):
        folder = Path(path).parent
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise click.BadParameter(f'no file can be made in "{folder}"')
    return path


_OUTPUT = partial(click.Path, dir_okay=False, readable=False, writable=True)


@click.command()
@click.argument("target")
@click.option(
    "--input",
    type=click.Path(exists=True, dir_okay=False),
    help="Lines for a flow or for tcp, a message for smtp, or a body for http; used over and over.",
)
@click.option("--app", metavar="MODULE:NAME", help="For http: your ASGI app.")
@click.option("--pipeline", metavar="SPEC", help="For a server: your pipeline, or MODULE:NAME.")
@click.option("--path", default="/", callback=_matching("/.*", "/a?b=c"), help="For http.")
@click.option(
    "--method",
    callback=_matching(_TOKEN, "PUT"),
    help="For http.  [default: GET; POST with a body]",
)
@click.option(
    "-H",
    "--header",
    "headers",
    multiple=True,
    metavar="'NAME: VALUE'",
    callback=_matching(_TOKEN + r":[^\r\n]*", "'Accept: text/html'"),
    help="For http. Repeatable.",
)
@click.option("--body", metavar="TEXT", help="For http. Use --input for a file.")
@click.option(
    "--lines",
    default=1,
    type=click.IntRange(1, flows.MAX_RECORDS),
    help="For tcp: on each connection.",
)
@click.option(
    "--processes",
    default="1,2,4,8,16",
    metavar="N,N,...",
    callback=_numbers(MAX_PROCESSES, AUTO),
    help="Counts to try. One may be auto.",
)
@click.option(
    "--search/--no-search", default=True, help="Try further counts until the knee is found."
)
@click.option(
    "--workers",
    default="1",
    metavar="N,N,...",
    callback=_numbers(MAX_WORKERS),
    help="Operating-system processes, each with that many processes.",
)
@click.option(
    "--children",
    metavar="N,N,...",
    callback=lambda context, option, text: text and _numbers(MAX_WORKERS)(context, option, text),
    help='For a flow: child processes of each stage that has executor="process".',
)
@click.option(
    "--delay",
    type=_Seconds(0, 10),
    help="A simulated service's time for each record.  [default: 10ms; 0 for your own code]",
)
@click.option("--uneven", is_flag=True, help="Vary the delay widely, keeping its mean.")
@click.option(
    "--deal",
    default=SECONDARY,
    type=click.Choice([*DEALS, "both"]),
    help="Give work to whichever process is free, or to each in turn.",
)
@click.option("--duration", default="1s", type=_Seconds(0.01, 600), help="Of each trial.")
@click.option("--repeat", default=3, type=click.IntRange(1, 100), help="Trials of each count.")
@click.option(
    "--clients",
    type=click.IntRange(1, MAX_CLIENTS),
    help="Clients at once.  [default: enough for the most processes]",
)
@click.option(
    "--size",
    default=Trial.size,
    type=click.IntRange(2, MAX_SIZE),
    help="Bytes in a server's line, response or message.",
)
@click.option("--backend", default="asyncio", type=click.Choice(["asyncio", "trio"]))
@click.option(
    "--json",
    "json_file",
    type=_OUTPUT(allow_dash=True),
    callback=_writable,
    help="Write the results here too; - prints them instead of the table.",
)
@click.option("--plot", type=_OUTPUT(), callback=_writable, help="Draw them: .png, .svg or .pdf.")
@click.option("--progress/--no-progress", default=True, help="On standard error.")
@import_option
def bench(
    processes: set[Any],
    search: bool,
    workers: set[int],
    children: set[int] | None,
    deal: str,
    repeat: int,
    json_file: str | None,
    plot: str | None,
    progress: bool,
    **options: Any,
) -> None:
    """Measure throughput against the number of processes, and find the knee.

    TARGET is tcp, http, smtp or relay; or, with --input, your own flow: a specification or
    MODULE:NAME. All traffic stays on loopback.

    \b
        pipeflow bench http --app shop:app --path /orders --workers 1,2
        pipeflow bench tcp --pipeline shop:enrich --input orders.txt
        pipeflow bench relay --uneven --deal both --plot relay.png
        pipeflow bench shop:enrich --input orders.txt --processes 1,8,64,auto
    """
    if plot is not None:
        _check_plot(plot)
    counts, auto = sorted(processes - {AUTO}), AUTO in processes
    if deal == ROUND_ROBIN and auto:
        raise click.UsageError("round robin has no auto: its processes are a fixed ring")
    base = _base_trial(min(workers), options)
    deals = list(DEALS) if deal == "both" else [deal]
    if children:
        _check_children(base)
    settings = product(sorted(workers), sorted(children) if children else [None], deals)
    bases = [replace(base, workers=w, children=c, deal=d) for w, c, d in settings]
    try:
        with _scratch() as scratch:
            trials = Search(partial(_measure, repeat, _timer(base, scratch), progress))
            curves = trials.run(bases, counts, auto=auto, further=search)
        _write(base, curves, trials.notes, json_file, plot)
    except (BenchError, OSError, StageError) as error:
        raise click.ClickException(str(error)) from error


def _check_plot(path: str) -> None:
    if not path.lower().endswith(_PICTURES):
        raise click.BadParameter("the name must end in .png, .svg or .pdf", param_hint="'--plot'")
    if importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib: pip install '.[plot]'")


def _check_children(base: Trial) -> None:
    with specification_errors():
        flow = None if base.target in SERVERS else load_flow(base.target, base.imports)
    if flow is None or not flows.stages_in_children(flow):
        raise click.UsageError('--children is for a flow with a stage that has executor="process"')


def _base_trial(workers: int, options: dict[str, Any]) -> Trial:
    target, context = options["target"], click.get_current_context()
    is_server, is_own = target in SERVERS, (options["app"], options["pipeline"]) != (None, None)
    if not is_server and options["input"] is None:
        raise click.UsageError("give tcp, http, smtp or relay; or a flow, with --input FILE")
    for name, targets in _TARGETS_OF.items():
        source = context.get_parameter_source(name)
        if target not in targets and source is not click.core.ParameterSource.DEFAULT:
            flag = "header" if name == "headers" else name
            raise click.UsageError(f"--{flag} is for {', '.join(targets)}")
    if is_server and not is_own and (options["input"] is not None or options["lines"] > 1):
        raise click.UsageError(
            f"--{'input' if options['input'] else 'lines'} is for a flow, --pipeline or --app of "
            f"your own: without one, {target} makes its own load"
        )
    if is_own and options["delay"]:
        raise click.UsageError("--delay is for the simulated service, not for --pipeline or --app")
    if options["body"] is not None and options["input"] is not None:
        raise click.UsageError("give the body by --body or by --input, not both")
    if any(re.match("(?i)content-length:|transfer-encoding:", h) for h in options["headers"]):
        raise click.UsageError("leave out the header that frames the body: the bench adds it")
    if options["delay"] is None:
        options["delay"] = SERVER_DELAY if is_server and not is_own else 0.0
    if options["uneven"] and not options["delay"]:
        raise click.UsageError("--uneven needs a --delay to vary")
    has_body = target == "http" and (options["body"], options["input"]) != (None, None)
    options["method"] = (options["method"] or ("POST" if has_body else "GET")).upper()
    return Trial(processes=1, workers=workers, **options)


def _timer(base: Trial, scratch: str) -> Callable[[Trial], Measurement]:
    allow_open_files(2 * MAX_CLIENTS)
    if base.input is not None and not os.path.isfile(base.input):
        raise click.UsageError("--input must be a regular file, as each trial reads it afresh")
    if base.target == "relay":
        return RelayTrials(scratch)
    if base.target in SERVERS:
        script_of(base)  # What is wrong with the input is said before any server starts.
        return partial(time_server, scratch=scratch)
    assert base.input is not None
    with specification_errors():
        flows.check(load_flow(base.target, base.imports))
        flows.read_records(base.input)
    return partial(flows.time_flow, program=__name__)


@contextmanager
def _scratch() -> Iterator[str]:
    """A folder that is removed however the command ends, SIGKILL aside."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="pipeflow-bench-") as folder:
            yield folder
    finally:
        signal.signal(signal.SIGTERM, before)


def _measure(
    repeat: int, time: Callable[[Trial], Measurement], progress: bool, trials: list[Trial]
) -> Measured:
    measured: Measured = {trial: [] for trial in trials}
    # In rounds, so that a machine that slows down shows in the spread and not in the curve.
    with click.progressbar(
        trials * repeat,
        file=sys.stderr,
        hidden=not (trials and progress and sys.stderr.isatty()),
        width=20,
        show_pos=True,
        item_show_func=lambda trial: trial and str(trial),
    ) as rounds:
        for number, trial in enumerate(rounds, 1):
            try:
                measured[trial].append(result := time(trial))
            except BenchError as error:
                raise BenchError(f"with {trial}: {error}") from None
            if progress and not sys.stderr.isatty():
                rate = f"{result.throughput:,.1f} {report.unit_of(trial)}/s"
                click.echo(f"{number}/{len(trials) * repeat}  {trial}: {rate}", err=True)
    return measured


def _write(
    base: Trial, curves: list[Curve], notes: list[str], json_file: str | None, plot: str | None
) -> None:
    if json_file != "-":
        click.echo(report.text_of(base, curves, notes))
    if json_file is not None:
        with click.open_file(json_file, "w") as file:
            click.echo(report.json_of(base, curves, notes), file)
    if plot is not None:
        from ..bench.plot import figure_of

        figure_of(base, curves).savefig(plot, format=plot[-3:].lower())


def _be_worker() -> None:
    """One worker of a trial of the user's flow."""
    trial = own_trial()
    try:
        with specification_errors():
            flows.be_worker(load_flow(trial.target, trial.imports), trial, int(sys.argv[1]))
    except (BenchError, StageError, Stalled, click.ClickException) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _be_worker()
