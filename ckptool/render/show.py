"""Prints the output of `ckptool show`: a heat map and a histogram in block characters, under the statistics.

With colour, one character of the heat map shows two cells, one above the other. Without colour it shows one, by shade.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckptool.jobs.show import Picture
from ckptool.render.tables import iter_paragraph_lines
from ckptool.render.terminal import Style, apply_colours, force_style, has_colour, is_terminal, write_lines
from ckptool.render.wrapping import get_screen_width, wrap_text
from ckptool.tensors.dtypes import Array
from ckptool.text import format_count, format_number, format_shape, format_short_count, selection_label

_RESERVED_COLUMNS = 12
"""The row labels take up to this many columns of the screen."""
_MIN_LABEL_WIDTH = 6

# A cell's *level* is its position in one of these two scales, or one of the negative levels below.
_COLOURS = [19, 20, 26, 27, 33, 75, 117, 153, 195, 231, 224, 217, 216, 209, 203, 196, 160, 124, 88]
"""From blue, through white at the mean, to red, in the 256-colour palette that nearly every terminal has."""
_SHADES = "·░▒▓█"
"""Darker with the distance from the mean, in either direction."""
_NAN_LEVEL = -1
_INF_LEVEL = -2
_BLACK = 16
_GREEN = 46
_MAGENTA = 201

_LINES_PER_ROW_LABEL = 4
_MAX_CHARACTERS_PER_CELL = 4

_BAR_OF_EIGHTHS = " ▁▂▃▄▅▆▇█"

_RESERVED_LINES = 16
"""The titles, the legend and the histogram take this many lines of the screen."""
_HISTOGRAM_LINES = 5


class Canvas(NamedTuple):
    """The room that a picture is drawn in: the terminal for `show`, or one pane of it for `browse`."""

    width: int
    heat_map_lines: int
    histogram_lines: int
    has_colour: bool

    @property
    def cells_per_character(self) -> int:
        """How many cells of the heat map one character shows, one above the other."""
        return 2 if self.has_colour else 1

    @property
    def max_cells(self) -> tuple[int, int]:
        """How many rows and columns of cells the heat map may have. A picture with fewer is enlarged."""
        columns = max(8, min(128, self.width - _RESERVED_COLUMNS))
        return self.heat_map_lines * self.cells_per_character, columns

    def apply_style(self, text: str, style: Style) -> str:
        """Return `text` in a style, or unchanged if there is no colour."""
        return force_style(text, style) if self.has_colour else text


def measure_terminal() -> Canvas:
    """Return the canvas that this terminal gives to `show`."""
    heat_map_lines = max(8, min(24, shutil.get_terminal_size().lines - _RESERVED_LINES))
    return Canvas(get_screen_width(), heat_map_lines, _HISTOGRAM_LINES, has_colour())


def print_picture(picture: Picture, canvas: Canvas) -> None:
    """Print a picture under its title and its statistics."""
    write_lines(_iter_lines(picture, canvas))


def _iter_lines(picture: Picture, canvas: Canvas) -> Iterator[str]:
    title = f"{selection_label(picture.name, picture.index)}  {picture.dtype}  {format_shape(picture.shape)}"
    yield from iter_paragraph_lines(title, "bold") if is_terminal() else [title]
    statistics = {"min": picture.min, "max": picture.max, "mean": picture.mean, "std": picture.std}
    yield "  ".join(f"{name} {format_number(value)}" for name, value in statistics.items())
    yield from iter_heat_map_lines(picture, canvas)
    yield from iter_explanation_lines(picture, canvas)
    if picture.histogram:
        yield ""
        yield from iter_histogram_lines(picture, canvas)


def iter_heat_map_lines(picture: Picture, canvas: Canvas) -> Iterator[str]:
    """Yield the heat map with its axes, and then its legend."""
    label_width = _measure_labels(picture)
    mean = picture.mean or 0.0
    # Both terms are halved, so that their difference cannot overflow.
    half_deviations = np.nan_to_num(picture.cells / 2 - mean / 2)
    max_half_deviation = float(np.abs(half_deviations).max())
    levels = _compute_levels(picture, half_deviations / (max_half_deviation or 1), canvas)
    yield from _iter_cell_lines(picture, levels, canvas)
    for line in _iter_legend_lines(picture, canvas, mean=mean, max_deviation=2 * max_half_deviation):
        yield _indent(line, label_width)


def iter_explanation_lines(picture: Picture, canvas: Canvas) -> Iterator[str]:
    """Yield the lines that say what a cell of the heat map stands for, unless it is simply one value of a matrix."""
    label_width = _measure_labels(picture)
    if explanation := _explain_cells(picture):
        for line in wrap_text(explanation, canvas.width - label_width - 1, hanging_indent=""):
            yield _indent(canvas.apply_style(line, "dim"), label_width)


def _compute_levels(picture: Picture, deviations: Array, canvas: Canvas) -> Array:
    """Return the level of each cell, given its deviation from the mean on a scale of -1 to 1."""
    if canvas.has_colour:
        # The colours run from -1 to 1, and the shades from 0 to 1.
        fractions = (deviations + 1) / 2
        positions = fractions * (len(_COLOURS) - 1)
    else:
        positions = np.abs(deviations) * (len(_SHADES) - 1)
    levels: Array = positions.round().astype(int)
    levels[picture.inf_cells] = _INF_LEVEL
    levels[picture.nan_cells] = _NAN_LEVEL
    return levels


def _iter_cell_lines(picture: Picture, levels: Array, canvas: Canvas) -> Iterator[str]:
    label_width = _measure_labels(picture)
    max_cells = canvas.max_cells
    rows_per_line = canvas.cells_per_character
    vertical_zoom = max(1, min(rows_per_line, max_cells[0] // levels.shape[0]))
    horizontal_zoom = max(1, min(_MAX_CHARACTERS_PER_CELL, max_cells[1] // levels.shape[1]))
    rows = levels.repeat(vertical_zoom, axis=0).repeat(horizontal_zoom, axis=1).tolist()
    line_starts = range(0, len(rows), rows_per_line)
    for line_number, start in enumerate(line_starts):
        label = ""
        if line_number % _LINES_PER_ROW_LABEL == 0 or start == line_starts[-1]:
            label = str(start // vertical_zoom * picture.cell_shape[0])
        rows_in_line = rows[start : start + rows_per_line]
        level_pairs = zip(rows_in_line[0], rows_in_line[-1], strict=True)
        characters = "".join(_draw_character(upper, lower, canvas) for upper, lower in level_pairs)
        yield _format_label(label if start else "row 0", label_width, canvas) + characters
    last_column = picture.matrix_shape[1] - 1
    axis = _format_axis_ends("column 0", str(last_column or ""), width=len(rows[0]))
    yield _indent(canvas.apply_style(axis, "dim"), label_width)


def _draw_character(upper_level: int, lower_level: int, canvas: Canvas) -> str:
    """Return the character for two cells, one above the other. A NaN or an infinity in either takes all of it."""
    if _NAN_LEVEL in (upper_level, lower_level):
        return _draw_nan_mark(canvas)
    if _INF_LEVEL in (upper_level, lower_level):
        return _draw_inf_mark(canvas)
    if canvas.has_colour:
        return apply_colours("▀", foreground=_COLOURS[upper_level], background=_COLOURS[lower_level])
    return _SHADES[upper_level]


def _draw_nan_mark(canvas: Canvas) -> str:
    return apply_colours("N", foreground=_BLACK, background=_GREEN, bold=True) if canvas.has_colour else "N"


def _draw_inf_mark(canvas: Canvas) -> str:
    return apply_colours("I", foreground=_BLACK, background=_MAGENTA, bold=True) if canvas.has_colour else "I"


def _iter_legend_lines(picture: Picture, canvas: Canvas, *, mean: float, max_deviation: float) -> Iterator[str]:
    """Yield the lines that explain the scale and the marks, each where it applies."""
    width = canvas.width - _measure_labels(picture) - 1
    has_finite_values = picture.histogram is not None
    if has_finite_values and canvas.has_colour:
        swatches = [apply_colours("█", foreground=colour) for colour in _COLOURS]
        low, high = f"{mean - max_deviation:.3g}", f"{mean + max_deviation:.3g}"
        yield from _iter_scale_lines("Value (white is the mean):", low, swatches, high, width)
    elif has_finite_values:
        yield from _iter_scale_lines("Distance from the mean, up or down:", "0", _SHADES, f"{max_deviation:.3g}", width)
    if picture.nan:
        yield f"{_draw_nan_mark(canvas)} marks NaN ({format_count(picture.nan, 'value')})"
    if picture.inf:
        yield f"{_draw_inf_mark(canvas)} marks infinity ({format_count(picture.inf, 'value')})"


def _iter_scale_lines(caption: str, low: str, swatches: Sequence[str], high: str, width: int) -> Iterator[str]:
    """Yield the scale between its ends, after its caption or under it. Each swatch takes one column."""
    scale = "".join(swatches)
    if len(f"{caption} {low}  {high}") + len(swatches) <= width:
        yield f"{caption} {low} {scale} {high}"
    else:
        yield from wrap_text(caption, width, hanging_indent="")
        yield f"{low} {scale} {high}"


def _explain_cells(picture: Picture) -> str:
    """Return how the tensor was flattened and shrunk to make the heat map, or nothing if it was neither."""
    sentences = []
    if sum(size > 1 for size in picture.shape) > 2:
        sentences.append("The last axis gives the columns, and the others together the rows.")
    if picture.cell_shape != (1, 1):
        rows, columns = picture.cell_shape
        area = f"{format_count(rows, 'row')} x {format_count(columns, 'column')}"
        sentences.append(f"Each cell covers {area}, and shows the one value there that is farthest from the mean.")
    return " ".join(sentences)


def iter_histogram_lines(picture: Picture, canvas: Canvas) -> Iterator[str]:
    """Yield the histogram with its caption and its axes, or nothing if there are no finite values."""
    histogram = picture.histogram
    if histogram is None:
        return
    label_width = _measure_labels(picture)
    largest_count = max(histogram.counts)
    heights = [_compute_bar_eighths(count, largest_count, canvas.histogram_lines) for count in histogram.counts]
    caption = _indent("Histogram: the number of values in each range, on a log scale", label_width)
    yield caption if len(caption) <= canvas.width else _indent("Histogram, on a log scale", label_width)
    # The lines are numbered from the bottom.
    label_of_line = {0: "1", canvas.histogram_lines - 1: format_short_count(largest_count)}
    for line in reversed(range(canvas.histogram_lines)):
        eighths_in_line = [max(0, min(8, height - 8 * line)) for height in heights]
        bars = "".join(_BAR_OF_EIGHTHS[eighths] for eighths in eighths_in_line)
        label = _format_label(label_of_line.get(line, ""), label_width, canvas)
        yield label + canvas.apply_style(bars.rstrip(), "accent")
    lowest = format_number(histogram.edges[0])
    highest = format_number(histogram.edges[-1])
    axis = _format_axis_ends(lowest, highest, width=len(heights))
    yield _indent(canvas.apply_style(axis, "dim"), label_width)


def _compute_bar_eighths(count: int, largest_count: int, lines: int) -> int:
    """Return a bar's height in eighths of a line. The scale is logarithmic, and a bin of one value still shows."""
    min_height = 2
    max_height = 8 * lines
    if count == 0:
        return 0
    if largest_count == 1:
        return max_height
    return min_height + round((max_height - min_height) * math.log(count) / math.log(largest_count))


def _measure_labels(picture: Picture) -> int:
    """Return the width of the labels to the left of the drawings."""
    return max(_MIN_LABEL_WIDTH, len(str(picture.matrix_shape[0])))


def _format_axis_ends(left: str, right: str, width: int) -> str:
    """Return the line under a drawing of `width` characters, with a label at each end."""
    return left if left == right else f"{left} {right.rjust(width - len(left) - 1)}".rstrip()


def _format_label(label: str, label_width: int, canvas: Canvas) -> str:
    """Return the label of one line, in the margin to the left of a drawing."""
    return canvas.apply_style(f"{label:>{label_width}} ", "dim")


def _indent(text: str, label_width: int) -> str:
    """Return `text` moved right, to start where the drawings do."""
    return " " * (label_width + 1) + text
