"""The first screen: the header, the tree of names, and the details of what is selected."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.screen import Screen

from ckptool import notes
from ckptool.browse.background import Background, Task
from ckptool.browse.bar_view import BarView, make_key_bar
from ckptool.browse.details_view import DetailsView
from ckptool.browse.header_text import list_header_lines
from ckptool.browse.keys import bind
from ckptool.browse.lines import draw_progress
from ckptool.browse.marks import ERROR
from ckptool.browse.name_tree import Node, build_tree, filter_rows
from ckptool.browse.open_checkpoints import OpenCheckpoints
from ckptool.browse.page_screen import PageScreen
from ckptool.browse.prompt_view import PromptView
from ckptool.browse.read_command import CommandsCopied, format_read_command
from ckptool.browse.tree_view import TreeView
from ckptool.figures import format_count
from ckptool.reader.tensor import Tensor
from ckptool.text import escape

if TYPE_CHECKING:
    from ckptool.browse.mark_all import AllMarks
    from ckptool.browse.tiles import TileCache
    from ckptool.jobs.info import Info

_MAX_ROWS_ARRANGED_AT_ONCE = 5000
"""A larger tree is built in the background, so that typing a filter stays quick."""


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
        self._header.show(*list_header_lines(self._checkpoints, self._infos, self.app.size.width))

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
        from ckptool.browse.mark_all import compare_all, scan_all

        return (
            compare_all(self._checkpoints, task)
            if self._checkpoints.is_comparison
            else scan_all(self._checkpoints, task)
        )

    def _show_marking_progress(self, percent: int) -> None:
        action = "Comparing everything" if self._checkpoints.is_comparison else "Scanning everything"
        self._status.show(f"{draw_progress(action, percent)}  (esc stops it)")

    def _show_all_marks(self, all_marks: AllMarks) -> None:
        self._names.set_marks(all_marks.mark_of_name)
        self._marks_summary = all_marks.summary
        self._status.say(all_marks.summary, "bold")

    def _show_error(self, error: str) -> None:
        self._status.say(f"error: {error}", "error")
