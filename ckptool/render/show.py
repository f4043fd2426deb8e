"""Print the output of `ckptool show`: a heat map and a histogram, under a title and the statistics."""

import shutil
from collections.abc import Iterator

from ckptool.figures import format_number, format_shape
from ckptool.jobs.show import Picture
from ckptool.render.canvas import Canvas
from ckptool.render.heat_map import iter_explanation_lines, iter_heat_map_lines
from ckptool.render.histogram import iter_histogram_lines
from ckptool.render.tables import iter_paragraph_lines
from ckptool.render.terminal import has_colour, is_terminal, write_lines
from ckptool.render.wrapping import get_screen_width
from ckptool.text import selection_label

_RESERVED_LINES = 16
"""The titles, the legend and the histogram take this many lines of the screen."""
_HISTOGRAM_LINES = 5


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
