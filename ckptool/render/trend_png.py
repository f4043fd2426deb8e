"""Plot the report of `trend` as a PNG: the norms of the tensors that moved most, above that of all the weights."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Sequence

from ckptool.errors import missing_extra_error
from ckptool.jobs.trend.rows import TrendStep
from ckptool.jobs.trend.verdict import find_first, find_movers, name_run, name_step, split_into_runs, summarise_step

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise missing_extra_error("writing a PNG", "matplotlib", "plot") from error

_PLOTTED_TENSORS = 8
_MAX_RUNS = 6
_MAX_NORM = 1e150
"""Norms are clipped to this, beyond which the arithmetic of a logarithmic axis overflows."""


def draw_trend_png(steps: Sequence[TrendStep]) -> bytes:
    """Return the plot as the bytes of a PNG file. Several runs lie side by side."""
    all_runs = split_into_runs(steps)
    runs = all_runs[:_MAX_RUNS]
    figure = Figure(figsize=(10 * len(runs), 8), dpi=110, layout="constrained")
    if len(runs) < len(all_runs):
        figure.suptitle(f"The first {len(runs)} of {len(all_runs)} runs")
    grid = figure.subplots(2, len(runs), height_ratios=[2, 1], sharex="col", squeeze=False)
    output = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # matplotlib warns of each character in a name that its font lacks.
        for column, run in enumerate(runs):
            _draw_run(grid[0, column], grid[1, column], run)
        figure.savefig(output, format="png", metadata={"Software": None})
    return output.getvalue()


def _draw_run(tensor_axes: Axes, total_axes: Axes, steps: list[TrendStep]) -> None:
    numbers = [step.step for step in steps if step.step is not None]
    has_steps = len(set(numbers)) == len(steps) and numbers == sorted(numbers)
    places = numbers if has_steps else list(range(1, len(steps) + 1))
    handles = []
    labels = []
    for tensor in find_movers(steps, _PLOTTED_TENSORS):
        norms = [row.l2 if row and row.alert != "nonfinite" else None for row in tensor.rows]
        handles += tensor_axes.plot(places, _make_plottable(norms), marker=".")
        labels.append(tensor.label)
    summaries = [summarise_step(step) for step in steps]
    totals = [None if summary.nonfinite else summary.l2 for summary in summaries]
    total_axes.plot(places, _make_plottable(totals), marker=".", color="black")

    for finding, title, colour in (
        (find_first(steps, "growth"), "first growth", "#e08000"),
        (find_first(steps, "nonfinite"), "first NaN or infinity", "#c00000"),
    ):
        if finding:
            place = next(place for place, step in zip(places, steps, strict=True) if step is finding.step)
            total_axes.axvline(place, color=colour, linestyle="--")
            handles.append(tensor_axes.axvline(place, color=colour, linestyle="--"))
            labels.append(f"{title}: {name_step(finding.step)}")
    if handles:
        legend = tensor_axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set_parse_math(False)

    for axes, label in ((tensor_axes, "L2 norm of the tensors that moved most"), (total_axes, "L2 norm in all")):
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
        if axes.dataLim.y1 > 10 * axes.dataLim.y0 > 0:
            axes.set_yscale("log")
    total_axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    total_axes.set_xlabel(f"{'step' if has_steps else 'checkpoint'} of {name_run(steps)}", parse_math=False)


def _make_plottable(norms: Sequence[float | None]) -> list[float]:
    """Return the norms with a gap for each that a logarithmic axis cannot show."""
    return [min(norm, _MAX_NORM) if norm else math.nan for norm in norms]
