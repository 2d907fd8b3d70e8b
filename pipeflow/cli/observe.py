"""`pipeflow check`, `graph` and `demo`, and what `run --trace` and `--profile` do."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import click

from .. import observe
from ..core.engine import Mode
from ..flow import Flow
from ..log import Logger
from .loading import BadSpecification, flow_options, specification_errors
from .logs import command_log

WARNED: Final = 1
MAX_STEPS: Final = 20_000
EXAMPLE: Final = (
    "(endchar ?) literal Don't forget,to tell Sid,about this.| split , "
    "| l: locate /Sid/ | insert /(!)/ after | f: faninany | hole ? l: | f:"
)


@contextmanager
def watched(*, plain: bool, trace: str | None, profile: bool) -> Iterator[Mode]:
    """The mode for a run. `trace` is a log format. The profile is shown however the run ends."""
    if trace is not None and not Logger.in_command:
        click.get_current_context().with_resource(command_log("info", trace))
    traces = [] if trace is None else [observe.Trace()]
    profiles = [observe.Profile()] if profile else []
    try:
        yield observe.watch(*traces, *profiles, plain=plain)
    finally:
        for result in profiles:
            if result.rows:
                click.echo(result, err=True)


@click.command()
@flow_options
def check(flow: Flow[Any, Any]) -> None:
    """Look for faults in a pipeline, without running it.

    Finds bad operands, unconnected streams, likely stalls with their cures, and joins whose order
    depends on the dispatcher. The exit status is 0 for none, 1 for warnings and 2 for errors.
    """
    findings = observe.check(flow)
    for finding in findings:
        click.echo(finding)
    severities = {finding.severity for finding in findings}
    if "error" in severities:
        sys.exit(BadSpecification.exit_code)
    if "warning" in severities:
        sys.exit(WARNED)
    click.echo("No faults found.")


@click.command()
@flow_options
@click.option("--format", default="text", type=click.Choice(["text", "mermaid", "dot", "svg"]))
def graph(flow: Flow[Any, Any], format: Any) -> None:
    """Draw a pipeline's stages and their connections, without running it."""
    with specification_errors():
        click.echo(observe.draw(flow, format))


class _WithExample(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params["spec"] is None and ctx.params["file"] is None:
            ctx.params["spec"] = EXAMPLE
        return super().invoke(ctx)


@click.command(cls=_WithExample)
@flow_options
@click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the demo to this file, as one self-contained page.",
)
@click.option("--play", is_flag=True, help="Start by playing, rather than paused.")
@click.option(
    "--steps", default=2000, type=click.IntRange(1, MAX_STEPS), help="Cancel the run after these."
)
@click.option("--backend", default="asyncio", type=click.Choice(["asyncio", "trio"]))
def demo(flow: Flow[Any, Any], html: Path | None, play: bool, steps: int, backend: Any) -> None:
    """Run a pipeline, and then step through what its stages did.

    The run is real, effects and all. Ctrl-C ends it early and shows what there is. Without a
    terminal, the steps are printed in words. Without a pipeline, an example is shown.
    """
    from ..observe.demo import as_page, narrate, record, step_through

    if html is not None and not html.parent.is_dir():
        raise click.BadParameter(f'there is no folder "{html.parent}"', param_hint="--html")
    if sys.stderr.isatty():
        click.echo("Running the pipeline. Ctrl-C shows what there is so far.", err=True)
    with specification_errors():
        recording = record(flow, steps, backend)
    try:
        if html is not None:
            html.write_text(as_page(recording, _heading(flow)), encoding="utf-8")
        elif sys.stdout.isatty():
            step_through(recording, playing=play)
        else:
            click.echo("\n".join(narrate(recording)))
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:
        raise  # which click ends quietly
    except OSError as error:
        raise click.ClickException(str(error)) from error


def _heading(flow: Flow[Any, Any]) -> str:
    """The pipeline as it was given, unless its operands may hold credentials."""
    if any(node.call.declaration.secret for node in flow.graph.nodes):
        return " | ".join(node.name for node in flow.graph.nodes)
    given = click.get_current_context().params
    return str(given["spec"] or given["file"])
