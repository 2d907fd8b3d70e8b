"""The results as a picture. Only this module needs matplotlib."""

from itertools import cycle
from typing import Final

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .plan import SECONDARY, Trial
from .report import name_of, title_of, unit_of
from .results import CLIENTS, LOAD, Curve

# Told apart by marker too, for print and for every kind of eye.
_COLOURS: Final = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS: Final = "os^vDP"
_MAX_TICKS: Final = 10
_PLAIN: Final = FuncFormatter(lambda value, _: f"{value:,.10g}")


def figure_of(trial: Trial, curves: list[Curve]) -> Figure:
    figure = Figure(figsize=(10, 4.6), dpi=120, layout="constrained")
    figure.suptitle(title_of(trial, curves), parse_math=False)
    rates, latencies = figure.subplots(1, 2)
    for curve, colour, marker in zip(curves, cycle(_COLOURS), cycle(_MARKERS)):
        _draw_rates(rates, curve, name_of(curve, curves), colour, marker)
        _draw_latencies(latencies, curve, name_of(curve, curves), colour, marker)
    limited = [p for curve in curves for p in curve.points if p.limit in (LOAD, CLIENTS)]
    if limited:
        where = [p.size for p in limited], [p.throughput for p in limited]
        rates.plot(*where, "kx", markersize=11, label="the load was the limit")

    rates.set_ylabel(f"{unit_of(trial)} a second")
    rates.set_ylim(0, rates.get_ylim()[1] * 1.12)
    latencies.set(ylabel="latency, ms", yscale="log")
    low, high = latencies.get_ylim()
    latencies.set_ylim(low / 1.5, high * 1.5)
    latencies.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    latencies.yaxis.set_minor_formatter(NullFormatter())
    counts = sorted({point.size for curve in curves for point in curve.fixed or curve.points})
    for axes in rates, latencies:
        axes.set_xscale("log", base=2)
        axes.set_xlabel("processes" if curves[-1].workers == 1 else "processes in each worker")
        if len(counts) <= _MAX_TICKS:
            axes.set_xticks(_spaced(counts))
        axes.xaxis.set_major_formatter(_PLAIN)
        axes.yaxis.set_major_formatter(_PLAIN)
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        columns = 1 if max(map(len, axes.get_legend_handles_labels()[1]), default=0) > 24 else 2
        axes.legend(frameon=False, ncols=columns, loc="upper center", bbox_to_anchor=(0.5, -0.14))
    return figure


def _spaced(counts: list[int]) -> list[int]:
    """Those whose labels have room on a logarithmic axis."""
    least_step = (counts[-1] / counts[0]) ** (1 / (_MAX_TICKS + 2))
    kept = counts[:1]
    for count in counts[1:]:
        if count >= kept[-1] * least_step:
            kept.append(count)
    return kept


def _draw_rates(axes: Axes, curve: Curve, name: str, colour: str, marker: str) -> None:
    counts = [point.size for point in curve.fixed]
    rates = [point.throughput for point in curve.fixed]
    axes.plot(counts, rates, color=colour, marker=marker, label=name)
    lows, highs = ([pick(point.trials) for point in curve.fixed] for pick in (min, max))
    axes.fill_between(counts, lows, highs, color=colour, alpha=0.15, linewidth=0)
    if curve.knee is not None:
        knee = curve.knee, rates[counts.index(curve.knee)]
        axes.plot(*knee, "o", color=colour, markersize=15, fillstyle="none")
        offset = (0, 13) if curve.deal == SECONDARY else (0, -20)
        axes.annotate("knee", knee, offset, textcoords="offset points", ha="center", color=colour)
    if curve.auto is not None:
        auto = curve.auto.size, curve.auto.throughput
        axes.plot(*auto, "*", color=colour, markersize=15, markeredgecolor="white")
        axes.annotate("auto", auto, (0, -20), textcoords="offset points", ha="center", color=colour)


def _draw_latencies(axes: Axes, curve: Curve, name: str, colour: str, marker: str) -> None:
    counts = [point.size for point in curve.fixed]
    for which, line in ("p50", "-"), ("p99", ":"):
        values = [getattr(point, which) * 1000 for point in curve.fixed]
        label = f"{which}, {name}"
        axes.plot(counts, values, line, color=colour, marker=marker, markersize=4, label=label)
        if curve.auto is not None:
            auto = curve.auto.size, getattr(curve.auto, which) * 1000
            axes.plot(*auto, "*", color=colour, markersize=11, markeredgecolor="white")
