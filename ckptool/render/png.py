"""Draws the PNGs of `show` and `trend`, through matplotlib."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckptool.errors import missing_extra_error
from ckptool.jobs.show import Picture
from ckptool.jobs.trend.verdict import (
    TrendStep,
    find_first,
    find_movers,
    name_run,
    name_step,
    split_into_runs,
    summarise_step,
)
from ckptool.tensors.dtypes import Array
from ckptool.tensors.tiling import divide_rounding_up
from ckptool.text import selection_label

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise missing_extra_error("writing a PNG", "matplotlib", "plot") from error

_MAX_MARKERS = 200
"""At most this many markers of one kind are drawn, spread evenly over the cells that qualify."""
_MAX_MAGNITUDE = 1e300
"""Values are clipped to this magnitude, beyond which matplotlib's own arithmetic overflows."""

_PLOTTED_TENSORS = 8
_MAX_RUNS = 6
_LOG_LABELS = {"loss": "loss", "grad_norm": "gradient norm", "learning_rate": "learning rate"}
_MAX_NORM = 1e150
"""Norms are clipped to this, beyond which the arithmetic of a logarithmic axis overflows."""


def draw_png(picture: Picture) -> bytes:
    """Return a heat map above a histogram, as the bytes of a PNG file."""
    figure = Figure(figsize=(10, 8), dpi=110, layout="constrained")
    heat_map_axes, histogram_axes = figure.subplots(2, 1, height_ratios=[3, 1])
    title = f"{selection_label(picture.name, picture.index)}   {picture.dtype} {list(picture.shape)}"
    figure.suptitle(title, parse_math=False)
    output = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # matplotlib warns of each character in a name that its font lacks.
        _draw_heat_map(figure, heat_map_axes, picture)
        _mark_notable_cells(heat_map_axes, picture)
        _label_heat_map(heat_map_axes, picture)
        _draw_histogram(histogram_axes, picture)
        figure.savefig(output, format="png", metadata={"Software": None})
    return output.getvalue()


def _draw_heat_map(figure: Figure, axes: Axes, picture: Picture) -> None:
    """Draw the cells and their colour bar, which is white at the mean."""
    cells = picture.cells.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    mean = float(np.clip(picture.mean or 0.0, -_MAX_MAGNITUDE, _MAX_MAGNITUDE))
    max_deviation = float(np.nanmax(np.abs(cells - mean), initial=0))
    if max_deviation == 0:
        max_deviation = 1.0
    grid_rows, grid_columns = cells.shape
    cell_height, cell_width = picture.cell_shape
    image = axes.imshow(
        cells,
        cmap=colormaps["RdBu_r"].with_extremes(bad="#404040"),
        vmin=mean - max_deviation,
        vmax=mean + max_deviation,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, grid_columns * cell_width - 0.5, grid_rows * cell_height - 0.5, -0.5),
    )
    label = "value"
    if _is_pooled(picture):
        label += f" (of each {cell_height} x {cell_width} patch, the one farthest from the mean)"
    figure.colorbar(image, ax=axes, label=label)


def _is_pooled(picture: Picture) -> bool:
    """Return whether a cell stands for more than one value."""
    return picture.cell_shape != (1, 1)


def _mark_notable_cells(axes: Axes, picture: Picture) -> None:
    """Put markers on the NaNs, the infinities and the extremes. A cell is only a few pixels, and easy to miss."""
    nan_indices = np.argwhere(picture.nan_cells)
    inf_indices = np.argwhere(picture.inf_cells)
    _mark_cells(axes, picture, nan_indices, label=f"NaN ({picture.nan:,})", marker="x", color="#00a000")
    _mark_cells(axes, picture, inf_indices, label=f"infinite ({picture.inf:,})", marker="+", color="#c000c0")
    if _is_pooled(picture) and picture.min != picture.max:
        for name, value, marker in (("min", picture.min, "s"), ("max", picture.max, "o")):
            first_index = np.argwhere(picture.cells == value)[:1]
            label = f"{name} {value:.4g}"
            _mark_cells(axes, picture, first_index, label=label, marker=marker, facecolors="none", edgecolors="black")
    if axes.collections:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)


def _mark_cells(axes: Axes, picture: Picture, cell_indices: Array, **style: Any) -> None:
    """Draw a marker on each cell whose row and column are in `cell_indices`. `style` goes to `Axes.scatter`."""
    if len(cell_indices) == 0:
        return
    step = divide_rounding_up(len(cell_indices), _MAX_MARKERS)
    centres = (cell_indices[::step] + 0.5) * picture.cell_shape - 0.5
    # The last cells may reach past the matrix's edge.
    rows, columns = picture.matrix_shape
    centres = np.minimum(centres, (rows - 1, columns - 1))
    axes.scatter(centres[:, 1], centres[:, 0], s=130, linewidths=1.8, clip_on=False, **style)


def _label_heat_map(axes: Axes, picture: Picture) -> None:
    rows, columns = picture.matrix_shape
    long_axes = sum(size > 1 for size in picture.shape)
    row_label = "row (leading axes together)" if long_axes > 2 else "row"
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xlabel="column", ylabel=row_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_histogram(axes: Axes, picture: Picture) -> None:
    if picture.histogram is None:
        axes.text(0.5, 0.5, "no finite values", ha="center")
        axes.set_axis_off()
        return
    edges = np.clip(picture.histogram.edges, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    counts = picture.histogram.counts
    if edges[0] == edges[-1]:
        # A bar without width would not show, so one is drawn around the only value.
        edges = edges[0] + np.array([-0.5, 0.5]) * max(1, abs(edges[0]))
        counts = [sum(counts)]
    axes.stairs(counts, edges, fill=True, color="#4878a8")
    # A logarithmic axis that starts below 1 shows a bin of one value.
    axes.set(yscale="log", ylim=(0.4, 2 * max(counts)), ylabel="count")
    axes.set_xlabel(f"value (mean {picture.mean:.4g}, std {picture.std:.4g})")


def draw_trend_png(steps: Sequence[TrendStep]) -> bytes:
    """Return a PNG of the norms of the tensors that moved most, above that of all and the trainer's log.

    Training runs lie side by side.
    """
    all_runs = split_into_runs(steps)
    runs = all_runs[:_MAX_RUNS]
    logged = [key for key in _LOG_LABELS if any(getattr(e, key) is not None for step in steps for e in step.log)]
    figure = Figure(figsize=(10 * len(runs), 8 + 1.5 * len(logged)), dpi=110, layout="constrained")
    if len(runs) < len(all_runs):
        figure.suptitle(f"The first {len(runs)} of {len(all_runs)} runs")
    heights = [2, 1, *(1.5 if key == "loss" else 0.7 for key in logged)]
    grid = figure.subplots(len(heights), len(runs), height_ratios=heights, sharex="col", squeeze=False)
    output = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # matplotlib warns of each character in a name that its font lacks.
        for column, run in enumerate(runs):
            _draw_training_run(list(grid[:, column]), logged, run)
        figure.savefig(output, format="png", metadata={"Software": None})
    return output.getvalue()


def _draw_training_run(all_axes: list[Axes], logged: list[str], steps: list[TrendStep]) -> None:
    tensor_axes, total_axes, *log_axes = all_axes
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
    if steps[0].is_base and len(steps) > 1 and summaries[1].growth is None:
        totals[0] = None  # An adapter's norm does not go on from that of its base.
    total_axes.plot(places, _make_plottable(totals), marker=".", color="black")
    if has_steps:
        entries = [(entry.step, entry) for step in steps for entry in step.log]
    else:
        entries = [(place, step.figures) for place, step in zip(places, steps, strict=True)]
    for axes, key in zip(log_axes, logged, strict=True):
        values = np.array([getattr(entry, key) for _, entry in entries], float)
        values = np.where(np.isfinite(values), values.clip(-_MAX_NORM, _MAX_NORM), np.nan)
        marker = "." if len(entries) < _MAX_MARKERS else None
        axes.plot(np.array([place for place, _ in entries], float), values, marker=marker, linewidth=1)

    for finding, title, colour in (
        (find_first(steps, "loss"), "first alert of the loss", "#8000c0"),
        (find_first(steps, "growth"), "first growth", "#e08000"),
        (find_first(steps, "nonfinite"), "first NaN or infinity", "#c00000"),
    ):
        if finding:
            place = next(place for place, step in zip(places, steps, strict=True) if step is finding.step)
            lines = [axes.axvline(place, color=colour, linestyle="--") for axes in all_axes]
            handles.append(lines[0])
            labels.append(f"{title}: {name_step(finding.step)}")
    if handles:
        legend = tensor_axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set_parse_math(False)

    titles = ["L2 norm of the tensors that moved most", "L2 norm in all", *(_LOG_LABELS[key] for key in logged)]
    for axes, label in zip(all_axes, titles, strict=True):
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
        if axes.dataLim.y1 > 10 * axes.dataLim.y0 > 0 and label != _LOG_LABELS["learning_rate"]:
            axes.set_yscale("log")
            axes.tick_params(axis="y", which="minor", labelleft=axes is tensor_axes)
    total_axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    all_axes[-1].set_xlabel(f"{'step' if has_steps else 'checkpoint'} of {name_run(steps)}", parse_math=False)


def _make_plottable(norms: Sequence[float | None]) -> list[float]:
    """Return the norms with a gap for each that a logarithmic axis cannot show."""
    return [min(norm, _MAX_NORM) if norm else math.nan for norm in norms]
