"""The tree of names, with the size, the share and the mark of each."""

from typing import ClassVar

from textual import events
from textual.binding import BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ckptool.browse.keys import bind
from ckptool.browse.lines import keep_both_ends, make_strip
from ckptool.browse.marks import SAME, Mark, mark_group
from ckptool.browse.name_tree import Node
from ckptool.figures import format_percent, format_size
from ckptool.render.terminal import force_style
from ckptool.text import escape

_MIN_WIDTH_FOR_MARK_AND_SHARE = 50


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
        """This spares going through a large group each time that its line is drawn."""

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
            if self._mark_of_name.get(name) not in (None, SAME):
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
            self._mark_of_node[node] = mark_group(node.rows, self._mark_of_name)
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
