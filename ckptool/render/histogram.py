"""Draw a histogram in block characters, several lines high."""

import math
from collections.abc import Iterator

from ckptool.figures import format_number, format_short_count
from ckptool.jobs.show import Picture
from ckptool.render.canvas import Canvas, format_axis_ends, format_label, indent, measure_labels

_BAR_OF_EIGHTHS = " ▁▂▃▄▅▆▇█"


def iter_histogram_lines(picture: Picture, canvas: Canvas) -> Iterator[str]:
    """Yield the histogram with its caption and its axes, or nothing if there are no finite values."""
    histogram = picture.histogram
    if histogram is None:
        return
    label_width = measure_labels(picture)
    largest_count = max(histogram.counts)
    heights = [_compute_bar_eighths(count, largest_count, canvas.histogram_lines) for count in histogram.counts]
    caption = indent("Histogram: the number of values in each range, on a log scale", label_width)
    yield caption if len(caption) <= canvas.width else indent("Histogram, on a log scale", label_width)
    # The lines are numbered from the bottom.
    label_of_line = {0: "1", canvas.histogram_lines - 1: format_short_count(largest_count)}
    for line in reversed(range(canvas.histogram_lines)):
        eighths_in_line = [max(0, min(8, height - 8 * line)) for height in heights]
        bars = "".join(_BAR_OF_EIGHTHS[eighths] for eighths in eighths_in_line)
        label = format_label(label_of_line.get(line, ""), label_width, canvas)
        yield label + canvas.apply_style(bars.rstrip(), "accent")
    lowest = format_number(histogram.edges[0])
    highest = format_number(histogram.edges[-1])
    axis = format_axis_ends(lowest, highest, width=len(heights))
    yield indent(canvas.apply_style(axis, "dim"), label_width)


def _compute_bar_eighths(count: int, largest_count: int, lines: int) -> int:
    """Return a bar's height in eighths of a line. The scale is logarithmic, and a bin of one value still shows."""
    min_height = 2
    max_height = 8 * lines
    if count == 0:
        return 0
    if largest_count == 1:
        return max_height
    return min_height + round((max_height - min_height) * math.log(count) / math.log(largest_count))
