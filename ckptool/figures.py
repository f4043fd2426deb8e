"""Formats sizes, counts, shares and shapes: rounded for a person at a terminal, and exact for a pipe."""

from collections.abc import Iterable, Sequence

from ckptool.text import escape

SPARKLINE_BARS = "▁▂▃▄▅▆▇█"


def format_size(nbytes: int | None) -> str:
    """Return a size such as `262.1 kB`, or `?` if it is unknown."""
    if nbytes is None:
        return "?"
    return _format_in_thousands(nbytes, [" B", " kB", " MB", " GB", " TB", " PB"])


def format_short_count(count: int) -> str:
    """Return a rounded count such as `65.5k` or `7.2B`."""
    return _format_in_thousands(count, ["", "k", "M", "B", "T"])


def _format_in_thousands(value: float, suffixes: list[str]) -> str:
    """Return `value` with the first suffix that brings it below 1000. Each stands for 1000 times the one before."""
    power = 0
    # From 999.95 on, a value would be rounded to 1000.0.
    while value >= 999.95 and power < len(suffixes) - 1:
        value /= 1000
        power += 1
    decimals = 1 if power else 0
    return f"{value:.{decimals}f}{suffixes[power]}"


def format_count(count: int, noun: str) -> str:
    """Return an exact count with its noun, such as `1 tensor` or `1,024 tensors`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_percent(part: int, total: int) -> str:
    """Return `part` as a percentage of `total`. Rounding never turns a few into 0%, or nearly all into 100%."""
    if part == 0:
        return "0%"
    if part == total:
        return "100%"
    share = part / total
    return "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def format_number(value: float | None) -> str:
    """Return a number to four significant digits, or `-` for None. An integer of up to nine digits stays exact."""
    if value is None:
        return "-"
    if isinstance(value, int) and abs(value) < 10**9:
        return str(value)
    return f"{value:.4g}"


def format_shape(shape: Sequence[int] | None) -> str:
    """Return a shape or an index such as `[8, 16]`, or an empty string for None."""
    return "" if shape is None else str(list(shape))


def format_sparkline(counts: Sequence[int]) -> str:
    """Return a histogram as a line of bars, one character for each bin. Only an empty bin is blank."""
    largest_count = max(counts, default=0)
    tallest_bar = len(SPARKLINE_BARS) - 1
    return "".join(SPARKLINE_BARS[count * tallest_bar // largest_count] if count else " " for count in counts)


def format_pipe_field(value: object) -> str:
    """Return one field of a line for a pipe: exact, escaped, with no spaces in a shape, and `-` for None."""
    if value is None:
        return "-"
    if isinstance(value, tuple):
        return str(list(value)).replace(" ", "")
    return escape(str(value))


def format_pipe_line(values: Iterable[object]) -> str:
    """Return values as a tab-separated line for a pipe."""
    return "\t".join(format_pipe_field(value) for value in values)
