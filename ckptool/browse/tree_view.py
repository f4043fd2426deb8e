"""The tree of tensors by the parts of their names, with the size, the share and the mark of each.

A *mark* is the word beside a name, which says what is wrong with a tensor or how it changed. A node finds its children
only when they are asked for.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from textual import events
from textual.binding import BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ckptool.browse.widgets import bind, keep_both_ends, make_strip
from ckptool.jobs.grouping import LAYER_NUMBER, format_ranges
from ckptool.jobs.ls import LsRow
from ckptool.render.terminal import Style, force_style
from ckptool.render.wrapping import split_name
from ckptool.tensors.names import glob_matcher, is_glob
from ckptool.text import escape, format_percent, format_size

if TYPE_CHECKING:
    from ckptool.jobs.diff import DiffRow
    from ckptool.jobs.scan import ScanRow
    from ckptool.jobs.show import Picture

_MAX_PARTS = 32
"""A bound on the depth of the tree, since a checkpoint may hold names with any number of parts."""

_MIN_WIDTH_FOR_MARK_AND_SHARE = 50


class Mark(NamedTuple):
    """A word and its style. Marks sort by how much they matter."""

    priority: int
    magnitude: float
    """What orders the marks of changed tensors."""
    word: str
    style: Style


ERROR = Mark(9, 0, "error", "error")
_NAN = Mark(8, 0, "NaN", "error")
_INF = Mark(7, 0, "inf", "error")
_ZERO = Mark(1, 0, "zero", "warning")
_SAME = Mark(0, 0, "same", "dim")
_NONFINITE_CHANGE = Mark(6, 0, "NaN/inf", "error")
_CHANGED = Mark(2, 0, "changed", "warning")
_MARK_OF_STATUS = {
    "error": ERROR,
    "shape": Mark(5, 0, "shape", "accent"),
    "only_a": Mark(4, 0, "only A", "accent"),
    "only_b": Mark(3, 0, "only B", "good"),
    "same": _SAME,
}


class _Series(NamedTuple):
    """Tensors whose names differ only in their numbers, or one tensor if layers are not folded."""

    parts: list[str]
    """The parts of the name. In a folded series, each number is written as 0."""
    numbers: list[set[str]]
    """For each number in the name of a folded series, all that occur in its place."""
    rows: list[LsRow]


class Node:
    """One line of the tree: a tensor, or a group of tensors whose names start alike."""

    def __init__(self, parent: Node | None, series: list[_Series], start: int, stop: int) -> None:
        """Make the node that stands for the parts from `start` up to `stop`, which all of `series` share."""
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else -1
        self.rows = [row for each in series for row in each.rows]
        self.nbytes = sum(row.nbytes or 0 for row in self.rows)
        self.is_expanded = False
        self._series = series
        self._start = start
        self._stop = stop
        self._children: list[Node] | None = None

    @property
    def tensor(self) -> LsRow | None:
        """The row of its tensor, or None for a group."""
        return self.rows[0] if len(self.rows) == 1 and self.parent else None

    @property
    def is_series(self) -> bool:
        """Whether it stands for the same tensor in several layers."""
        return len(self._series) == 1 and len(self.rows) > 1 and self.parent is not None

    @property
    def label(self) -> str:
        """The part of the name that it adds to its parent's, such as `layers.{0..11}.`."""
        return self._format_parts(self._start)

    @property
    def full_name(self) -> str:
        """The name from its beginning."""
        return self._format_parts(0)

    @property
    def children(self) -> list[Node]:
        """The nodes under it, in natural order."""
        if self._children is None:
            if self.tensor:
                self._children = []
            else:
                self._children = self._list_layers() if self.is_series else self._list_branches()
        return self._children

    def iter_shown(self) -> Iterator[Node]:
        """Yield the nodes under it that no collapsed group hides, from top to bottom."""
        for child in self.children:
            yield child
            if child.is_expanded:
                yield from child.iter_shown()

    def expand_to_fill(self, max_lines: int, *, with_series: bool) -> None:
        """Expand the groups under it, level by level, as long as the tree keeps within `max_lines`."""
        lines = len(self.children)
        waiting = deque(self.children)
        while waiting and lines < max_lines:
            node = waiting.popleft()
            if node.tensor or (node.is_series and (not with_series or len(node.rows) > max_lines)):
                continue
            if lines + len(node.children) <= max_lines:
                node.is_expanded = True
                lines += len(node.children)
                waiting += node.children

    def reveal(self, name: str) -> Node | None:
        """Expand the groups down to a tensor, and return its node, or None if the tree lacks it."""
        for child in self.children:
            if any(row.name == name for row in child.rows):
                if child.tensor:
                    return child
                child.is_expanded = True
                return child.reveal(name)
        return None

    def _list_branches(self) -> list[Node]:
        """Divide the series by their next part. A branch takes all further parts that its series share."""
        branches: dict[tuple[str, bool], list[_Series]] = defaultdict(list)
        for series in self._series:
            is_last_part = len(series.parts) == self._stop + 1
            branches[series.parts[self._stop], is_last_part].append(series)
        return [Node(self, branch, self._stop, _count_shared_parts(branch)) for branch in branches.values()]

    def _list_layers(self) -> list[Node]:
        """Return a node for each tensor of its one series, labelled from the first part in which the names differ."""
        first_parts = _split(self.rows[0].name)
        start = _count_shared_parts([_make_single(self.rows[0]), _make_single(self.rows[-1])])
        start = min(start, len(first_parts) - 1)
        return [Node(self, [_make_single(row)], start, len(first_parts)) for row in self.rows]

    def _format_parts(self, start: int) -> str:
        """Return its parts from `start` on, with the ranges of the numbers that it folds."""
        first = self._series[0]
        text = "".join(first.parts[start : self._stop])
        if not first.numbers:
            return text
        numbers_before = len(LAYER_NUMBER.findall("".join(first.parts[:start])))
        # The split leaves the numbers at the odd positions.
        segments = LAYER_NUMBER.split(text)
        for place, position in enumerate(range(1, len(segments), 2), numbers_before):
            numbers = {number for series in self._series for number in series.numbers[place]}
            segments[position] = numbers.pop() if len(numbers) == 1 else format_ranges(set(map(int, numbers)))
        return "".join(segments)


class TreeView(ScrollView, can_focus=True):
    """Draws only the lines in view. Textual's own tree measures every line, which is slow for 100,000 tensors."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("up,k", "move(-1)"),
        bind("down,j", "move(1)"),
        bind("pageup,ctrl+b,ctrl+u", "turn_page(-1)"),
        bind("pagedown,ctrl+f,ctrl+d", "turn_page(1)"),
        bind("home,g", "go_to_top"),
        bind("end,G", "go_to_bottom"),
        bind("left,h", "collapse"),
        bind("space", "toggle_group"),
        bind("n", "go_to_mark(1)"),
        bind("N", "go_to_mark(-1)"),
    ]

    class Moved(Message):
        """The cursor is on another node."""

    class Opened(Message):
        """The tensor under the cursor has been double-clicked."""

    def __init__(self, root: Node, total_bytes: int) -> None:
        super().__init__()
        self._root = root
        self._total_bytes = total_bytes
        self._shown: list[Node] = []
        self._cursor = 0
        self._mark_of_name: dict[str, Mark | None] = {}
        self._mark_of_node: dict[Node, Mark | None] = {}
        """A cache, which spares going through a large group each time that its line is drawn."""

    @property
    def current(self) -> Node | None:
        """The node under the cursor, or None if the tree is empty."""
        return self._shown[self._cursor] if self._shown else None

    def on_mount(self) -> None:
        self.show_tree(self._root, is_filtered=False)

    def show_tree(self, root: Node, *, is_filtered: bool) -> None:
        """Show another tree. The cursor keeps to its tensor, or else goes to the first that a filter has left."""
        previous = self.current.tensor if self.current else None
        self._root = root
        self._mark_of_node.clear()
        root.expand_to_fill(max(40, self.app.size.height), with_series=is_filtered)
        target = root.reveal(previous.name) if previous else None
        if target is None and is_filtered and root.rows:
            target = root.reveal(root.rows[0].name)
        self._lay_out(target)

    def set_marks(self, mark_of_name: dict[str, Mark | None]) -> None:
        """Mark these tensors, or with None take their marks away."""
        self._mark_of_name |= mark_of_name
        self._mark_of_node.clear()
        self.refresh()

    def action_move(self, lines: int) -> None:
        self._move_to(self._cursor + lines)

    def action_turn_page(self, pages: int) -> None:
        self._move_to(self._cursor + pages * self.size.height)

    def action_go_to_top(self) -> None:
        self._move_to(0)

    def action_go_to_bottom(self) -> None:
        self._move_to(len(self._shown) - 1)

    def action_collapse(self) -> None:
        """Collapse an expanded group, or else go up to the group that holds the node."""
        node = self.current
        if node and node.is_expanded:
            self.action_toggle_group()
        elif node and node.parent and node.parent is not self._root:
            self._move_to(self._shown.index(node.parent))

    def action_toggle_group(self) -> None:
        node = self.current
        if node and not node.tensor:
            node.is_expanded = not node.is_expanded
            self._lay_out(node)

    def action_go_to_mark(self, direction: int) -> None:
        """Go to the next marked tensor or, with -1, to the one before. After the last comes the first again."""
        node = self.current
        if node is None:
            return
        names = [row.name for row in self._root.rows]
        if direction < 0:
            names.reverse()
        start = names.index(node.rows[0].name)
        if node.tensor or direction < 0:
            start += 1
        for name in names[start:] + names[:start]:
            if self._mark_of_name.get(name) not in (None, _SAME):
                self._lay_out(self._root.reveal(name))
                return

    def on_click(self, event: events.Click) -> None:
        """Select the line. A group also expands or collapses, and a double click opens a tensor."""
        line = self.scroll_offset.y + event.y
        if line < len(self._shown):
            self._move_to(line)
            if event.chain == 1:
                self.action_toggle_group()
            elif self._shown[line].tensor:
                self.post_message(self.Opened())

    def render_line(self, y: int) -> Strip:
        line = self.scroll_offset.y + y
        width = self.scrollable_content_region.width
        return make_strip(self._draw_line(line, width) if line < len(self._shown) else "", width)

    def _lay_out(self, target: Node | None) -> None:
        """List the lines again, and put the cursor on `target` or else on the first."""
        self._shown = list(self._root.iter_shown())
        self.virtual_size = Size(0, len(self._shown))
        self._move_to(self._shown.index(target) if target else 0)
        # Until the new height is laid out, the view cannot scroll beyond the old one.
        self.call_after_refresh(self._scroll_to_cursor)

    def _move_to(self, line: int) -> None:
        self._cursor = max(0, min(line, len(self._shown) - 1))
        self._scroll_to_cursor()
        self.refresh()
        self.post_message(self.Moved())

    def _scroll_to_cursor(self) -> None:
        if self.size.height:
            self.scroll_to_region(Region(0, self._cursor, 1, 1), animate=False, force=True, immediate=True)

    def _draw_line(self, line: int, width: int) -> str:
        node = self._shown[line]
        if node not in self._mark_of_node:
            self._mark_of_node[node] = _mark_group(node.rows, self._mark_of_name)
        mark = self._mark_of_node[node]

        is_size_known = node.tensor is None or node.tensor.nbytes is not None
        size = format_size(node.nbytes if is_size_known else None)
        share = format_percent(node.nbytes, self._total_bytes) if is_size_known else ""
        figures = f" {size:>8} {share:>5}"
        word = f" {mark.word}" if mark else ""
        if mark and width < _MIN_WIDTH_FOR_MARK_AND_SHARE:
            figures = f" {size:>8}"

        arrow = " "
        if not node.tensor:
            arrow = "▾" if node.is_expanded else "▸"
        label = escape(node.label) + (f" ({len(node.rows):,})" if node.is_series else "")
        name_width = width - len(word) - len(figures)
        margin = f"{' ' * min(node.depth, name_width // 2)}{arrow} "
        name = margin + keep_both_ends(label, name_width - len(margin))
        if line == self._cursor:
            return force_style(name + word + figures, "selected")
        return force_style(name + word, mark.style if mark else None) + force_style(figures, "dim")


def build_tree(rows: list[LsRow], *, fold: bool) -> Node:
    """Return the root, which is not shown itself. With `fold`, names that differ only in numbers share a node."""
    series = _fold_layers(rows) if fold else [_make_single(row) for row in rows]
    return Node(None, series, start=0, stop=0)


def filter_rows(rows: list[LsRow], text: str) -> list[LsRow]:
    """Return the rows whose names contain each word of `text`, in either case. A word may hold wildcards."""
    for word in text.lower().split():
        if is_glob(word):
            matches = glob_matcher(f"*{word}*")
            rows = [row for row in rows if matches(row.name.lower())]
        else:
            rows = [row for row in rows if word in row.name.lower()]
    return rows


def _split(name: str) -> list[str]:
    return split_name(name, _MAX_PARTS)


def _make_single(row: LsRow) -> _Series:
    return _Series(_split(row.name), [], [row])


def _fold_layers(rows: list[LsRow]) -> list[_Series]:
    series_of_template: dict[str, _Series] = {}
    for row in rows:
        segments = LAYER_NUMBER.split(row.name)
        template = "0".join(segments[::2])
        series = series_of_template.get(template)
        if series is None:
            series = _Series(_split(template), [set() for _ in segments[1::2]], [])
            series_of_template[template] = series
        series.rows.append(row)
        for seen, number in zip(series.numbers, segments[1::2], strict=True):
            seen.add(number)
    return list(series_of_template.values())


def _count_shared_parts(branch: list[_Series]) -> int:
    """Return how many parts all the series start with. Of several series, each keeps at least its last."""
    if len(branch) == 1:
        return len(branch[0].parts)
    count = 0
    for parts in zip(*[series.parts[:-1] for series in branch], strict=False):
        if len(set(parts)) > 1:
            break
        count += 1
    return count


def mark_values(figures: ScanRow | Picture) -> Mark | None:
    """Return the mark of a tensor with these statistics, or None if nothing stands out."""
    if figures.nan:
        return _NAN
    if figures.inf:
        return _INF
    return _ZERO if figures.zeros and figures.zeros == math.prod(figures.shape or ()) else None


def mark_change(row: DiffRow) -> Mark:
    """Return the mark of a compared tensor. That of a changed one gives its relative L2."""
    if row.status != "changed":
        return _MARK_OF_STATUS[row.status]
    if row.max_abs == math.inf:
        return _NONFINITE_CHANGE
    if isinstance(row.rel_l2, float) and math.isfinite(row.rel_l2):
        return _CHANGED._replace(magnitude=row.rel_l2, word=f"Δ {row.rel_l2:.2g}")
    return _CHANGED._replace(magnitude=math.inf)


def _mark_group(rows: Sequence[LsRow], mark_of_name: dict[str, Mark | None]) -> Mark | None:
    """Return the mark that matters most among some tensors. They are called the same only once all are compared."""
    if not mark_of_name:
        return None
    marks = {mark_of_name.get(row.name) for row in rows}
    highest = max((mark for mark in marks if mark), default=None)
    return None if highest == _SAME and None in marks else highest
