"""Lays out tables to fit the width of a terminal. The tables of rich would take seconds over 100,000 rows.

The prefix that neighbouring names share may become a heading, so that the rest of each fits its column. A heading is
always the whole prefix. So a name is its nearest heading and its own line, however far the table scrolls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ckptool.render.columns import Column, Row
from ckptool.render.terminal import Style, apply_style
from ckptool.render.wrapping import get_screen_width, measure_text, split_name, wrap_name, wrap_text

_INDENT = "  "
"""The names under a heading are set in by this much."""
_ELLIPSIS = "…"
_MIN_ENDING_LENGTH = 24
_MIN_NAMES_WITH_ENDING = 4
_MAX_DEPTH = 32
"""A bound on the recursion, since a checkpoint may hold names with any number of parts."""

_GAP = "  "
_MIN_NAME_WIDTH = 4
_SAMPLE_ROWS = 500
"""The columns are chosen by how this many of the rows would look."""
_TOLERATED_HEADINGS_PER_ROW = 0.25
_EXTRA_LINES_PER_ROW_WORTH_A_COLUMN = 0.08


class _TableLayout(NamedTuple):
    """Where the cells of every row go."""

    columns: Sequence[Column]
    widths: list[int]
    shown_positions: list[int]
    """The columns that follow the names."""
    screen_width: int


class _NameGroup(NamedTuple):
    """Neighbouring names that stand under one heading, or in full if the heading is empty."""

    heading: str
    positions: range

    def shorten(self, name: str) -> str:
        """Return what the table shows of one of the group's names."""
        return _INDENT + name[len(self.heading) :] if self.heading else name


def iter_report_table(
    rows: Sequence[Any], columns: Sequence[Column], annotate: Callable[[Any, Sequence[str]], Row], *, omitted: int = 0
) -> Iterator[str]:
    """Yield the table of a report's rows, and a count of the `omitted` ones, which `--top` has left out.

    `annotate` gets each row with its cells. It may add a style and remarks, and drop cells that do not apply.
    """
    cells = [map(column.cell, column.list_values(rows)) for column in columns if column.cell]
    table_rows = list(map(annotate, rows, zip(*cells, strict=True)))
    yield from iter_table_lines([column for column in columns if column.cell], table_rows)
    if omitted:
        yield apply_style(f"... and {omitted:,} more", "dim")


def iter_table_lines(columns: Sequence[Column], rows: Sequence[Row]) -> Iterator[str]:
    """Yield the header and the rows, in their order. Each row must hold its whole name, which is never cut.

    Where names are too long for their column, the prefix that neighbours share becomes a heading above them. A name
    that is still too long takes a line of its own. A long ending that most names share is given once, under the table.
    """
    header = Row([column.title for column in columns], style="bold")
    widths = [_measure_column([header, *rows], position) for position in range(len(columns))]
    layout = _TableLayout(columns, widths, list(range(1, len(columns))), get_screen_width())
    ending = _find_shared_ending([row.cells[0] for row in rows]) if widths[0] > _compute_room_for_names(layout) else ""
    if ending:
        rows = [_abbreviate_ending(row, ending) for row in rows]
        widths[0] = _measure_column([header, *rows], 0)
    yield from _iter_grouped_lines(_choose_columns(layout, rows), header, rows)
    if ending:
        yield from iter_paragraph_lines(f"{_ELLIPSIS} stands for {ending}", "dim")


def iter_paragraph_lines(text: str, style: Style | None = None, *, indent: str = "") -> Iterator[str]:
    """Yield the lines of some escaped text that goes with a table, such as a verdict, broken between its words."""
    for line in wrap_text(text, indent=indent, hanging_indent=indent + _INDENT):
        yield apply_style(line, style)


def _abbreviate_ending(row: Row, ending: str) -> Row:
    name = row.cells[0]
    return row._replace(cells=[name.removesuffix(ending) + _ELLIPSIS, *row.cells[1:]]) if name.endswith(ending) else row


def _iter_grouped_lines(layout: _TableLayout, header: Row, rows: Sequence[Row]) -> Iterator[str]:
    """Yield the header, and each group of rows under its heading. The names' column shrinks to those that fit."""
    names = [row.cells[0] for row in rows]
    room = _compute_room_for_names(layout)
    groups = _group_names(names, room, layout.screen_width)
    name_widths = [measure_text(header.cells[0])]
    for group in groups:
        name_widths += [measure_text(group.shorten(names[position])) for position in group.positions]
    layout.widths[0] = max((width for width in name_widths if width <= room), default=0)

    template = _make_template(layout)
    yield from _iter_row_lines(layout, header, header.cells[0], indent="")
    for heading, positions in groups:
        indent = _INDENT if heading else ""
        if heading:
            for line in wrap_name(heading, layout.screen_width):
                yield apply_style(line, "accent")
        for position in positions:
            row = rows[position]
            name = names[position][len(heading) :]
            if _is_plain(layout, row) and len(indent + name) <= layout.widths[0]:
                yield template.format(indent + name, *row.cells[1:]).rstrip()
            else:
                yield from _iter_row_lines(layout, row, name, indent)


def _make_template(layout: _TableLayout) -> str:
    """Return a format string that lays out the cells of a plain row in one call, since most rows are plain."""
    fields = [f"{{0:<{layout.widths[0]}}}"]
    for position in layout.shown_positions:
        alignment = ">" if layout.columns[position].align_right else "<"
        fields.append(f"{{{position}:{alignment}{layout.widths[position]}}}")
    return _GAP.join(fields)


def _is_plain(layout: _TableLayout, row: Row) -> bool:
    """Return whether a row has a cell in ASCII for every column, and nothing else."""
    is_bare = not (row.style or row.remark or row.details)
    return is_bare and len(row.cells) == len(layout.columns) and "".join(row.cells).isascii()


def _iter_row_lines(layout: _TableLayout, row: Row, name: str, indent: str) -> Iterator[str]:
    """Yield the lines of one row, which shows `name` in the place of its first cell."""
    line = indent + name
    if measure_text(line) > layout.widths[0]:
        for name_line in wrap_name(name, layout.screen_width, indent=indent):
            yield apply_style(name_line, row.style)
        line = ""
    line += " " * (layout.widths[0] - measure_text(line))
    for position in layout.shown_positions:
        if position < len(row.cells):
            cell = row.cells[position]
            padding = " " * (layout.widths[position] - measure_text(cell))
            line += _GAP + (padding + cell if layout.columns[position].align_right else cell + padding)
    line = line.rstrip()
    remark_style = row.style or "dim"
    gap = " " * (layout.widths[0] - measure_text(line)) + _GAP
    if line and row.remark and measure_text(line + gap + row.remark) <= layout.screen_width:
        yield apply_style(line, row.style) + gap + apply_style(row.remark, remark_style)
    else:
        if line:
            yield apply_style(line, row.style)
        if row.remark:
            yield from iter_paragraph_lines(row.remark, remark_style, indent=indent + 2 * _INDENT)
    for detail in row.details:
        yield from iter_paragraph_lines(detail, "dim", indent=indent + 2 * _INDENT)


def _choose_columns(layout: _TableLayout, rows: Sequence[Row]) -> _TableLayout:
    """Return the layout without the columns that do not fit, or that are not worth the lines which they cost."""
    # The first names and the last are often of different kinds, as a model's and its optimizer's are.
    half = _SAMPLE_ROWS // 2
    sample = rows if len(rows) <= _SAMPLE_ROWS else [*rows[:half], *rows[-half:]]
    candidates = [layout]
    for position in sorted(layout.shown_positions, key=lambda position: -layout.columns[position].drop_priority):
        priority = layout.columns[position].drop_priority
        fits = _compute_room_for_names(layout) >= min(layout.widths[0], _MIN_NAME_WIDTH)
        if priority == 0 or (priority == 1 and fits):
            break
        layout = layout._replace(shown_positions=[shown for shown in layout.shown_positions if shown != position])
        candidates = [*candidates, layout] if fits else [layout]
    return min(candidates, key=lambda candidate: _compute_cost(candidate, sample))


def _compute_cost(layout: _TableLayout, rows: Sequence[Row]) -> float:
    """Return how many lines a layout adds to those of the rows, less what its columns are worth."""
    room = _compute_room_for_names(layout)
    names = [row.cells[0] for row in rows]
    groups = _group_names(names, room, layout.screen_width)
    cost = max(sum(bool(group.heading) for group in groups), 1 + _TOLERATED_HEADINGS_PER_ROW * len(rows))
    for group in groups:
        cost += sum(measure_text(group.shorten(names[position])) > room for position in group.positions)
    for row in rows:
        if row.remark and len(row.cells) == len(layout.columns):
            cost += layout.widths[0] + measure_text(_GAP + row.remark) > room
    return cost - _EXTRA_LINES_PER_ROW_WORTH_A_COLUMN * len(rows) * len(layout.shown_positions)


def _compute_room_for_names(layout: _TableLayout) -> int:
    return layout.screen_width - sum(len(_GAP) + layout.widths[position] for position in layout.shown_positions)


def _measure_column(rows: Sequence[Row], position: int) -> int:
    cells = [row.cells[position] for row in rows if position < len(row.cells)]
    return max(map(len if "".join(cells).isascii() else measure_text, cells))


def _group_names(names: Sequence[str], width: int, screen_width: int) -> list[_NameGroup]:
    """Return groups that cover `names` in their order, with headings where those make the names fit `width`."""
    groups: list[_NameGroup] = []
    for group in _iter_groups(names, _NameGroup("", range(len(names))), width, depth=0):
        if groups and groups[-1].heading == group.heading:
            group = _NameGroup(group.heading, range(groups.pop().positions.start, group.positions.stop))
        groups.append(group)
    return [_drop_needless_heading(names, group, (width, screen_width)) for group in groups]


def _find_shared_ending(names: Sequence[str]) -> str:
    """Return a long ending of a path that most names have, as TensorFlow's have `.ATTRIBUTES/VARIABLE_VALUE`, or ""."""
    endings = Counter("/".join(name.rsplit("/", 2)[1:]) for name in names if name.count("/") >= 2)
    for ending, count in endings.most_common(1):
        is_worthwhile = len(ending) >= _MIN_ENDING_LENGTH and count >= max(_MIN_NAMES_WITH_ENDING, len(names) / 2)
        if is_worthwhile and not any(name.endswith(_ELLIPSIS) for name in names):
            return ending
    return ""


def _iter_groups(names: Sequence[str], parent: _NameGroup, width: int, depth: int) -> Iterator[_NameGroup]:
    """Divide a group by the next part of its names. A branch that does not fit gets a longer heading of its own."""
    if depth == _MAX_DEPTH or _count_overlong(names, parent, width) == 0:
        yield parent
        return
    start = parent.positions.start
    for _, members in groupby(parent.positions, key=lambda at: split_name(names[at][len(parent.heading) :], 1)[0]):
        branch = _NameGroup(parent.heading, range(start, start + len(list(members))))
        start = branch.positions.stop
        if len(branch.positions) > 1 and _count_overlong(names, branch, width):
            heading = _find_shared_prefix(names[branch.positions.start : start])
            if len(heading) > len(parent.heading):
                yield from _iter_groups(names, _NameGroup(heading, branch.positions), width, depth + 1)
                continue
        yield branch


def _find_shared_prefix(names: Sequence[str]) -> str:
    """Return the whole parts that all the names start with. Each name keeps at least its last part."""
    # What the first and the last in alphabetical order share, all share.
    prefix = ""
    for part, other_part in zip(split_name(min(names))[:-1], split_name(max(names))[:-1], strict=False):
        if part != other_part:
            break
        prefix += part
    return prefix


def _drop_needless_heading(names: Sequence[str], group: _NameGroup, widths: Sequence[int]) -> _NameGroup:
    """Return the group without its heading, unless that lets more of its names fit one of `widths`."""
    in_full = _NameGroup("", group.positions)
    if group.heading:
        for width in widths:
            if _count_overlong(names, group, width) < _count_overlong(names, in_full, width):
                return group
    return in_full


def _count_overlong(names: Sequence[str], group: _NameGroup, width: int) -> int:
    return sum(measure_text(group.shorten(names[position])) > width for position in group.positions)
