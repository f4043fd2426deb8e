"""The screen with the values of one tensor, and the keys that go to a place in it."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import Screen

from ckptool.browse.background import Background, Task
from ckptool.browse.bar_view import BarView, make_key_bar
from ckptool.browse.grid_view import GridView
from ckptool.browse.keys import bind
from ckptool.browse.lines import draw_progress, keep_end, wrap
from ckptool.browse.matrix import Matrix
from ckptool.browse.open_checkpoints import OpenCheckpoints, Side
from ckptool.browse.prompt_view import PromptView
from ckptool.browse.read_command import CommandsCopied, format_read_command
from ckptool.browse.tiles import Sheet, TileCache
from ckptool.errors import SelectionError
from ckptool.figures import format_shape
from ckptool.jobs.search import find_index
from ckptool.jobs.show import has_ordered_values
from ckptool.kernels.search import Goal
from ckptool.pipeline.work_units import WorkUnit
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Subtracted
from ckptool.render.messages import describe_error
from ckptool.render.terminal import force_style
from ckptool.tensors.selection import Shape, parse_index, select, select_all
from ckptool.text import escape

_PURPOSE = "search"
_DIFFERENCE = "B - A"
_MAX_ERROR_LINES = 4
_FOUND: dict[Goal, str] = {
    "nan": "This is the first NaN or, if there is none, the first infinity.",
    "largest": "This is the largest finite value.",
    "smallest": "This is the smallest finite value.",
}


class GridScreen(Screen[None]):
    """Shows the grid under the tensor's name and the exact value at the cursor."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("escape", "back"),
        bind("enter", "go_to_index"),
        bind("colon", "ask_for_index"),
        bind("n", "search('nan')"),
        bind("m", "search('largest')"),
        bind("M", "search('smallest')"),
        bind("tab", "switch_sheet"),
        bind("y", "copy_command"),
    ]

    def __init__(
        self, checkpoints: OpenCheckpoints, found: list[tuple[Side, Tensor]], cache: TileCache, background: Background
    ) -> None:
        super().__init__()
        self._checkpoints = checkpoints
        self._found = found
        self._background = background
        self._sheets = _list_sheets(found)
        self._header = BarView(id="grid-header")
        self._grid = GridView(self._sheets[0], cache, background, on_move=self._stop_searching)
        self._error = BarView(id="error")
        self._status = BarView(id="status")
        self._prompt = PromptView("Go to index:", placeholder="such as 100, -1")

    def compose(self) -> ComposeResult:
        yield from (self._header, self._grid, self._error, self._status, self._prompt)
        keys = {":": "index", "n": "NaN", "m": "largest", "y": "copy"}
        if len(self._sheets) > 1:
            keys["tab"] = "side"
        yield make_key_bar(keys | {"esc": "back", "?": "help", "q": "quit"})

    def on_mount(self) -> None:
        self.set_focus(self._grid)

    def on_grid_view_changed(self) -> None:
        sheet = self._grid.sheet
        width = self.app.size.width
        dtypes = dict.fromkeys(escape(tensor.dtype) for _, tensor in self._list_shown_tensors())
        facts = f"  {', '.join(dtypes)}  {format_shape(sheet.matrix.shape)}"
        label = f" {sheet.label} " if sheet.label else ""
        name = keep_end(escape(sheet.name), max(20, width - len(facts) - len(label) - 1))
        title = (force_style(label, "selected") + " " if label else "") + force_style(name, "bold") + facts
        if self._grid.rows:
            self._header.show(title, f"{format_shape(self._grid.index)} = {self._grid.format_current_value() or ''}")
        else:
            self._header.show(title, "It has no values.")
        error_lines = wrap(f"error: {self._grid.error}", width, "error")[:_MAX_ERROR_LINES] if self._grid.error else []
        # The room stays once it is taken. Otherwise the window would grow, and bring the error back into view.
        if len(error_lines) > self._error.size.height:
            self._error.styles.height = len(error_lines)
        self._error.show(*error_lines)

    async def action_go_to_index(self) -> None:
        """Go to the index that has been typed, or to the first value of a slice."""
        if not self._prompt.is_open:
            return
        text = (await self._prompt.read()).strip().removeprefix("[").removesuffix("]")
        self._close_prompt()
        if not text:
            return
        try:
            selection = select(self._grid.sheet.matrix.shape, parse_index(text))
        except SelectionError as error:
            self._status.say(describe_error(error), "error")
            return
        if selection.size:
            self._stop_searching()
            self._grid.go_to(tuple(axis[0] for axis in selection.region))
        else:
            self._status.say("That index selects no values.", "error")

    def action_back(self) -> None:
        """Close the prompt, or stop the search, or else return to the tree."""
        if self._prompt.is_open:
            self._close_prompt()
        elif self._background.is_running(_PURPOSE):
            self._stop_searching()
        else:
            self.app.pop_screen()

    def action_ask_for_index(self) -> None:
        self._prompt.input.value = ""
        self._prompt.open()

    def action_switch_sheet(self) -> None:
        self._stop_searching()
        position = self._sheets.index(self._grid.sheet)
        self._grid.show_sheet(self._sheets[(position + 1) % len(self._sheets)])

    def action_search(self, goal: Goal) -> None:
        if not all(has_ordered_values(tensor) and tensor.size for _, tensor in self._list_shown_tensors()):
            self._status.say("Only real numbers can be searched.")
            return
        self._status.show(draw_progress("Searching", 0))
        self._background.start(
            _PURPOSE,
            partial(self._search, self._grid.sheet, goal),
            on_result=partial(self._show_found, goal),
            on_error=lambda error: self._status.say(f"error: {error}", "error"),
            on_progress=lambda percent: self._status.show(draw_progress("Searching", percent)),
        )

    def action_copy_command(self) -> None:
        grid = self._grid
        regions = grid.sheet.matrix.plan_regions(grid.rows, grid.columns) if grid.rows else []
        shown = self._list_shown_tensors()
        self.post_message(
            CommandsCopied([format_read_command(side.source, each.name, regions) for side, each in shown])
        )

    def _list_shown_tensors(self) -> list[tuple[Side, Tensor]]:
        return [(side, tensor) for side, tensor in self._found if self._grid.sheet.label in (side.label, _DIFFERENCE)]

    def _stop_searching(self) -> None:
        self._background.cancel(_PURPOSE)
        self._status.show()

    def _close_prompt(self) -> None:
        self._prompt.close()
        self.set_focus(self._grid)

    def _search(self, sheet: Sheet, goal: Goal, task: Task) -> Shape | None:
        unit = WorkUnit(sheet.readable, sheet.name, select_all(sheet.matrix.shape))
        return find_index(unit, goal, self._checkpoints.make_run(task.report_progress))

    def _show_found(self, goal: Goal, index: Shape | None) -> None:
        if index is None:
            self._status.say("There is no NaN and no infinity." if goal == "nan" else "There is no finite value.")
        else:
            self._grid.go_to(index)
            self._status.say(_FOUND[goal])


def _list_sheets(found: list[tuple[Side, Tensor]]) -> list[Sheet]:
    """Return a sheet for each side's tensor, after one for their difference if they have one."""
    sheets = [Sheet(side.label, each.name, each, Matrix(each.shape), each.value_dtype) for side, each in found]
    if len(found) == 2:
        (_, a), (_, b) = found
        if a.shape == b.shape and has_ordered_values(a) and has_ordered_values(b):
            sheets.insert(0, Sheet(_DIFFERENCE, b.name, Subtracted(a, b), Matrix(b.shape), "float64"))
    return sheets
