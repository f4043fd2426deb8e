"""Draw a heat map in block characters, with its legend.

With colour, one character shows two cells, one above the other. Without colour it shows one, by shade.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ckptool.figures import format_count
from ckptool.jobs.show import Picture
from ckptool.render.canvas import Canvas, format_axis_ends, format_label, indent, measure_labels
from ckptool.render.terminal import apply_colours
from ckptool.render.wrapping import wrap_text
from ckptool.tensors.dtypes import Array

# A cell's *level* is its position in one of these two scales, or one of the negative levels below.
_COLOURS = [19, 20, 26, 27, 33, 75, 117, 153, 195, 231, 224, 217, 216, 209, 203, 196, 160, 124, 88]
"""These run from blue, through white at the mean, to red, in the 256-colour palette that nearly every terminal has."""
_SHADES = "·░▒▓█"
"""These grow darker with the distance from the mean, in either direction."""
_NAN_LEVEL = -1
_INF_LEVEL = -2
_BLACK = 16
_GREEN = 46
_MAGENTA = 201

_LINES_PER_ROW_LABEL = 4
_MAX_CHARACTERS_PER_CELL = 4


def iter_heat_map_lines(picture: Picture, canvas: Canvas) -> Iterator[str]:
    """Yield the heat map with its axes, and then its legend."""
    label_width = measure_labels(picture)
    mean = picture.mean or 0.0
    # Both terms are halved, so that their difference cannot overflow.
    half_deviations = np.nan_to_num(picture.cells / 2 - mean / 2)
    max_half_deviation = float(np.abs(half_deviations).max())
    levels = _compute_levels(picture, half_deviations / (max_half_deviation or 1), canvas)
    yield from _iter_cell_lines(picture, levels, canvas)
    for line in _iter_legend_lines(picture, canvas, mean=mean, max_deviation=2 * max_half_deviation):
        yield indent(line, label_width)


def iter_explanation_lines(picture: Picture, canvas: Canvas) -> Iterator[str]:
    """Yield the lines that say what a cell of the heat map stands for, unless it is simply one value of a matrix."""
    label_width = measure_labels(picture)
    if explanation := _explain_cells(picture):
        for line in wrap_text(explanation, canvas.width - label_width - 1, hanging_indent=""):
            yield indent(canvas.apply_style(line, "dim"), label_width)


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
    label_width = measure_labels(picture)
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
        yield format_label(label if start else "row 0", label_width, canvas) + characters
    last_column = picture.matrix_shape[1] - 1
    axis = format_axis_ends("column 0", str(last_column or ""), width=len(rows[0]))
    yield indent(canvas.apply_style(axis, "dim"), label_width)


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
    width = canvas.width - measure_labels(picture) - 1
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
    """Return how the tensor was folded and shrunk to make the heat map, or nothing if it was neither."""
    sentences = []
    if sum(size > 1 for size in picture.shape) > 2:
        sentences.append("The last axis gives the columns, and the others together the rows.")
    if picture.cell_shape != (1, 1):
        rows, columns = picture.cell_shape
        area = f"{format_count(rows, 'row')} x {format_count(columns, 'column')}"
        sentences.append(f"Each cell covers {area}, and shows the one value there that is farthest from the mean.")
    return " ".join(sentences)
