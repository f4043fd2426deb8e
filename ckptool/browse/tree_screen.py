"""The first screen: the header, the tree of names, and the pane with the details of what is selected."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.message import Message
from textual.screen import Screen

from ckptool import notes
from ckptool.browse.background import Background, Task
from ckptool.browse.open_checkpoints import CommandsCopied, OpenCheckpoints, Side, format_read_command
from ckptool.browse.tree_view import ERROR, Mark, Node, TreeView, build_tree, filter_rows
from ckptool.browse.widgets import (
    BarView,
    LinesView,
    PageScreen,
    PromptView,
    bind,
    draw_progress,
    fit,
    keep_end,
    make_key_bar,
    pack,
    wrap,
)
from ckptool.jobs.ls import LsRow, count_elements
from ckptool.reader.tensor import Tensor
from ckptool.render.messages import format_message
from ckptool.render.terminal import force_style
from ckptool.render.wrapping import measure_text
from ckptool.text import escape, format_count, format_percent, format_shape, format_short_count, format_size

if TYPE_CHECKING:
    from ckptool.browse.inspection import AllMarks
    from ckptool.browse.tiles import TileCache
    from ckptool.jobs.info import Info

_SEPARATOR = " · "

_MAX_KINDS = 12

_DETAILS_PURPOSE = "details"
_DELAY_SECONDS = 0.05
"""While a key is held down, the cursor leaves each tensor sooner than this, and nothing is read."""
_MAX_REMEMBERED_TENSORS = 128

_MAX_ROWS_ARRANGED_AT_ONCE = 5000
"""A larger tree is built in the background, so that typing a filter stays quick."""


class _Outcome(NamedTuple):
    lines: list[str]
    mark: Mark | None
    has_failed: bool


class TreeScreen(Screen[None]):
    """Connects the tree with the details, the filter and the scan of everything."""

    AUTO_FOCUS = "TreeView"
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("slash", "open_filter"),
        bind("escape", "back"),
        bind("enter", "accept"),
        bind("right,l", "step_in"),
        # The tree has these two as well, but they are also wanted while a filter is typed.
        bind("up", "move(-1)"),
        bind("down", "move(1)"),
        bind("f", "toggle_fold"),
        bind("s", "mark_all"),
        bind("i", "show_info"),
        bind("y", "copy_command"),
        bind("K,shift+up", "scroll_details(-3)"),
        bind("J,shift+down", "scroll_details(3)"),
    ]

    def __init__(self, checkpoints: OpenCheckpoints, background: Background) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._background = background
        self._infos: list[Info] = []
        self._tiles: TileCache | None = None
        self._is_folded = True
        self._filter_text = ""
        self._marks_summary = ""
        self._header = BarView(id="header")
        self._names = TreeView(build_tree(checkpoints.rows, fold=True), checkpoints.nbytes)
        self._details = DetailsView(checkpoints, background)
        self._status = BarView(id="status")
        self._prompt = PromptView("Filter:", placeholder="words or globs; enter keeps it, esc clears it")

    def compose(self) -> ComposeResult:
        yield self._header
        yield Horizontal(self._names, self._details, id="panes")
        yield self._status
        yield self._prompt
        mark_all = "compare" if self._checkpoints.is_comparison else "scan all"
        yield make_key_bar(
            {"enter": "open", "/": "filter", "s": mark_all, "n": "next mark", "i": "info", "?": "help", "q": "quit"}
        )

    def on_mount(self) -> None:
        for side in self._checkpoints.sides:
            self._names.set_marks(dict.fromkeys(side.damaged_names, ERROR))
        if not self._checkpoints.rows:
            self._status.say("There are no tensors.")
        # The delay lets the first screen be drawn before this thread competes for the interpreter.
        self._background.start(
            "info", self._read_infos, on_result=self._show_infos, on_error=self._show_error, delay_seconds=0.2
        )
        if self._checkpoints.is_comparison:
            self.action_mark_all()

    def on_resize(self) -> None:
        self._header.show(*_list_header_lines(self._checkpoints, self._infos, self.app.size.width))

    def on_screen_resume(self) -> None:
        self.on_tree_view_moved()

    def on_tree_view_moved(self) -> None:
        if self.is_active:
            self._details.show_node(self._names.current)

    async def on_tree_view_opened(self) -> None:
        await self._show_values()

    def on_details_view_inspected(self, message: DetailsView.Inspected) -> None:
        self._names.set_marks({message.name: message.mark})

    def on_input_changed(self) -> None:
        self._apply_filter(self._prompt.input.value)

    async def action_accept(self) -> None:
        """Keep the filter that is being typed, or else open the selected tensor or group."""
        if self._prompt.is_open:
            self._apply_filter(await self._prompt.read())
            self._close_prompt()
        elif self._names.current and self._names.current.tensor:
            await self._show_values()
        else:
            self._names.action_toggle_group()

    async def action_step_in(self) -> None:
        """Go into an expanded group, or else open what is selected."""
        if self._prompt.is_open:
            self._prompt.input.action_cursor_right()
        elif self._names.current and self._names.current.is_expanded:
            self._names.action_move(1)
        else:
            await self.action_accept()

    def action_open_filter(self) -> None:
        self._prompt.open()

    def action_move(self, lines: int) -> None:
        self._names.action_move(lines)

    async def action_back(self) -> None:
        """Clear the filter, or if there is none stop the scan."""
        if await self._prompt.read() or self._prompt.is_open:
            self._prompt.input.value = ""
            self._apply_filter("")
            self._close_prompt()
        elif self._background.is_running("mark_all"):
            self._background.cancel("mark_all")
            self._status.say("Stopped. Only the tensors that you have looked at are marked.")

    def action_toggle_fold(self) -> None:
        self._is_folded = not self._is_folded
        self._arrange_tree()

    def action_scroll_details(self, lines: int) -> None:
        self._details.scroll_relative(y=lines, animate=False)

    def action_mark_all(self) -> None:
        """Scan or compare every tensor, and mark them. This goes on while the user moves about."""
        if not self._background.is_running("mark_all"):
            self._show_marking_progress(0)
            self._background.start(
                "mark_all",
                self._mark_all,
                on_result=self._show_all_marks,
                on_error=self._show_error,
                on_progress=self._show_marking_progress,
            )

    def action_show_info(self) -> None:
        self.app.push_screen(PageScreen(self._background, self._write_info_page))

    def action_copy_command(self) -> None:
        row = self._names.current.tensor if self._names.current else None
        if row is None:
            self._status.say("Select a tensor to copy the command that reads it.")
            return
        commands = []
        for side, tensor in self._checkpoints.look_up(row.name):
            commands.append(format_read_command(side.source, tensor.name if isinstance(tensor, Tensor) else row.name))
        self.post_message(CommandsCopied(commands))

    def _close_prompt(self) -> None:
        self._prompt.close()
        self.set_focus(self._names)

    async def _show_values(self) -> None:
        """Open the grid of the selected tensor, unless damage has taken it."""
        from ckptool.browse.grid_screen import GridScreen
        from ckptool.browse.tiles import TileCache

        if self._names.current and (row := self._names.current.tensor):
            found = [(side, each) for side, each in self._checkpoints.look_up(row.name) if isinstance(each, Tensor)]
            if found:
                self._details.show_node(None)  # This leaves the disk or the network to the grid.
                self._tiles = self._tiles or TileCache()
                await self.app.push_screen(GridScreen(self._checkpoints, found, self._tiles, self._background))

    def _apply_filter(self, text: str) -> None:
        if text.strip() != self._filter_text:
            self._filter_text = text.strip()
            self._arrange_tree()

    def _arrange_tree(self) -> None:
        """Build the tree anew, for the present filter and folding."""
        text = self._filter_text
        is_folded = self._is_folded

        def build(task: Task | None = None) -> Node:
            return build_tree(filter_rows(self._checkpoints.rows, text), fold=is_folded)

        show = partial(self._show_tree, text)
        if len(self._checkpoints.rows) <= _MAX_ROWS_ARRANGED_AT_ONCE:
            show(build())
        else:
            self._background.start("tree", build, on_result=show, on_error=self._show_error, delay_seconds=0.1)

    def _show_tree(self, filter_text: str, root: Node) -> None:
        self._names.show_tree(root, is_filtered=bool(filter_text))
        if filter_text:
            total = format_count(len(self._checkpoints.rows), "tensor")
            self._status.say(f'"{escape(filter_text)}" matches {len(root.rows):,} of {total}')
        else:
            self._status.say(self._marks_summary, "bold")

    def _read_infos(self, task: Task | None = None) -> tuple[list[Info], list[notes.Note]]:
        from ckptool.jobs.info import info

        with notes.collect() as messages:
            return [info(side.checkpoint) for side in self._checkpoints.sides], messages

    def _show_infos(self, result: tuple[list[Info], list[notes.Note]]) -> None:
        self._infos, messages = result
        self._checkpoints.messages += [message for message in messages if message not in self._checkpoints.messages]
        self.on_resize()

    def _write_info_page(self, width: int) -> list[str]:
        from ckptool.browse.info_text import iter_info_lines

        return list(iter_info_lines(self._checkpoints, self._infos or self._read_infos()[0], width))

    def _mark_all(self, task: Task) -> AllMarks:
        from ckptool.browse.inspection import compare_all, scan_all

        if self._checkpoints.is_comparison:
            return compare_all(self._checkpoints, task)
        return scan_all(self._checkpoints, task)

    def _show_marking_progress(self, percent: int) -> None:
        action = "Comparing everything" if self._checkpoints.is_comparison else "Scanning everything"
        self._status.show(f"{draw_progress(action, percent)}  (esc stops it)")

    def _show_all_marks(self, all_marks: AllMarks) -> None:
        self._names.set_marks(all_marks.mark_of_name)
        self._marks_summary = all_marks.summary
        self._status.say(all_marks.summary, "bold")

    def _show_error(self, error: str) -> None:
        self._status.say(f"error: {error}", "error")


class DetailsView(LinesView, can_focus=False):
    """Shows what the listing says at once, and the statistics and the picture when they have been computed."""

    class Inspected(Message):
        """A tensor has been read, and has earned this mark."""

        def __init__(self, name: str, mark: Mark | None) -> None:
            super().__init__()
            self.name = name
            self.mark = mark

    def __init__(self, checkpoints: OpenCheckpoints, background: Background) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._background = background
        self._node: Node | None = None
        self._listing_lines: list[str] = []
        self._drawn_size = (0, 0)
        self._lines_of_name: dict[str, list[str]] = {}
        """The lines of the tensors that were read last, for the pane's present size."""

    def show_node(self, node: Node | None) -> None:
        """Describe another node, and cancel the reading for the one before."""
        if node is not self._node:
            self._node = node
            self.scroll_to(y=0, animate=False)
            self._describe()

    def on_resize(self) -> None:
        size = (self.line_width, self.size.height)
        if size != self._drawn_size:
            self._drawn_size = size
            self._lines_of_name.clear()
            self._describe()

    def _describe(self) -> None:
        self._background.cancel(_DETAILS_PURPOSE)
        if self._node is None or not self.line_width:
            self.show_lines([])
            return
        self._listing_lines = list(_iter_listing_lines(self._checkpoints, self._node, self.line_width))
        row = self._node.tensor
        if row is None:
            self._show_under_listing([])
        elif row.name in self._lines_of_name:
            self._show_under_listing(self._lines_of_name[row.name])
        else:
            self._show_progress(0)
            self._background.start(
                _DETAILS_PURPOSE,
                partial(self._inspect, row.name, self.line_width, self.size.height, not self.app.no_color),
                on_result=partial(self._show_outcome, row.name),
                on_error=lambda error: self._show_under_listing(wrap(f"error: {error}", self.line_width, "error")),
                on_progress=self._show_progress,
                delay_seconds=_DELAY_SECONDS,
            )

    def _inspect(self, name: str, width: int, height: int, has_colour: bool, task: Task) -> _Outcome:
        # These bring in NumPy. Imported here, in the background, it delays neither the first screen nor a key.
        from ckptool.browse.inspection import inspect_tensor, iter_inspection_lines, make_canvas

        canvas = make_canvas(width, height, has_colour=has_colour)
        inspection = inspect_tensor(self._checkpoints, name, canvas.max_cells, task)
        return _Outcome(list(iter_inspection_lines(inspection, canvas)), inspection.mark, bool(inspection.error))

    def _show_outcome(self, name: str, outcome: _Outcome) -> None:
        if not outcome.has_failed:  # A server that has failed may answer the next time.
            self._lines_of_name[name] = outcome.lines
            if len(self._lines_of_name) > _MAX_REMEMBERED_TENSORS:
                del self._lines_of_name[next(iter(self._lines_of_name))]
        self._show_under_listing(outcome.lines)
        if outcome.mark or not outcome.has_failed:
            self.post_message(self.Inspected(name, outcome.mark))

    def _show_progress(self, percent: int) -> None:
        self._show_under_listing([draw_progress("Reading", percent)])

    def _show_under_listing(self, lines: list[str]) -> None:
        self.show_lines(self._listing_lines + lines)


def _list_header_lines(checkpoints: OpenCheckpoints, infos: list[Info], width: int) -> list[str]:
    """Return the lines, of which the screen shows three. `infos` is empty until each side's has been read."""
    facts_of_sides = [_list_facts(info) for info in infos] or [[] for _ in checkpoints.sides]
    warnings = [format_message(message.text) for message in checkpoints.messages if message.is_warning]
    alarm = [force_style(fit(f"warning (press i): {warnings[0]}", width), "error")] if warnings else []
    if checkpoints.is_comparison:
        lines = []
        for side, facts in zip(checkpoints.sides, facts_of_sides, strict=True):
            title = f"{side.label} {keep_end(_name_side(side), width // 2)}  "
            lines.append(force_style(title, "bold") + fit(_SEPARATOR.join(facts), width - measure_text(title)))
        return lines + alarm
    title = force_style(keep_end(_name_side(checkpoints.sides[0]), width), "bold")
    return [title, *pack(facts_of_sides[0], width, _SEPARATOR)[: 2 - len(alarm)], *alarm]


def _name_side(side: Side) -> str:
    name = side.source.name
    if side.checkpoint.open_catalog.quantization:
        name += ", dequantized"
    if side.source.adapter:
        name += ", with an adapter"
    return format_message(name)


def _list_facts(info: Info) -> list[str]:
    from ckptool.render.info import list_facts

    facts = []
    adapter = []  # This is long, and so comes after the others.
    for fact in list_facts(info):
        if fact.label == "parameters" and info.parameters is not None:
            facts.append(f"{format_short_count(info.parameters)} parameters")
        elif fact.label == "adapter":
            adapter.append(f"adapter {escape(fact.text)}")
        elif fact.label in ("model", "family", "size", "training"):
            facts.append(escape(fact.text))
    return [*facts, info.format, *adapter]


def _iter_listing_lines(checkpoints: OpenCheckpoints, node: Node, width: int) -> Iterator[str]:
    """Yield the name of a tensor or a group, and then its dtypes, shapes and size. This reads nothing."""
    yield from wrap(escape(node.full_name), width, "bold")
    if node.tensor:
        yield from _iter_tensor_lines(checkpoints, node.tensor, width)
    else:
        yield from _iter_group_lines(checkpoints, node, width)


def _iter_tensor_lines(checkpoints: OpenCheckpoints, row: LsRow, width: int) -> Iterator[str]:
    facts_of_side = {}
    for side, tensor in checkpoints.look_up(row.name):
        if isinstance(tensor, Tensor):
            size = format_size(tensor.nbytes)
            facts_of_side[side.label] = [escape(tensor.dtype), format_shape(tensor.shape), size, tensor.role]
    if "A" in facts_of_side and facts_of_side["A"] == facts_of_side.get("B"):
        facts_of_side = {"": facts_of_side["A"]}
    for label, facts in facts_of_side.items():
        yield from pack([f"{label}:", *facts] if label else facts, width)
    if row.shares_with:
        yield from wrap(f"shares storage with {escape(row.shares_with)}", width, "dim")


def _iter_group_lines(checkpoints: OpenCheckpoints, node: Node, width: int) -> Iterator[str]:
    listed = [row for row in node.rows if row.shape is not None]
    totals = [
        format_count(len(node.rows), "tensor"),
        f"{format_short_count(count_elements(listed))} elements",
        f"{format_size(node.nbytes)} ({format_percent(node.nbytes, checkpoints.nbytes)})",
    ]
    yield from pack(totals, width)
    yield ""
    kinds = Counter((row.dtype, row.shape, row.role) for row in listed)
    for (dtype, shape, role), count in kinds.most_common(_MAX_KINDS):
        facts = [f"{count:,} x {escape(dtype or '')}", format_shape(shape)]
        yield from pack(facts if role == "weight" else [*facts, str(role)], width)
    if len(kinds) > _MAX_KINDS:
        yield from wrap(f"and {format_count(len(kinds) - _MAX_KINDS, 'other kind')}", width, "dim")
    if len(listed) < len(node.rows):
        yield from wrap(f"{len(node.rows) - len(listed):,} lost to damage", width, "error")
