"""The screen with the values of one tensor: a grid whose window follows the cursor, and the keys that go to a place."""

from __future__ import annotations

import cmath
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.message import Message
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget

from ckptool.browse.background import Background, Task
from ckptool.browse.open_checkpoints import CommandsCopied, OpenCheckpoints, Side, format_read_command
from ckptool.browse.tiles import Matrix, Sheet, TileCache, VisibleTiles
from ckptool.browse.widgets import (
    BarView,
    PromptView,
    bind,
    draw_progress,
    fit,
    keep_end,
    make_key_bar,
    make_strip,
    wrap,
)
from ckptool.errors import SelectionError
from ckptool.jobs.search import find_index
from ckptool.jobs.show import has_ordered_values
from ckptool.kernels.pooling import Goal
from ckptool.pipeline.records import WorkUnit
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Subtracted
from ckptool.render.messages import describe_error
from ckptool.render.read import format_as_text
from ckptool.render.terminal import Style, force_style
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape, parse_index, select, select_all, unravel
from ckptool.text import escape, escape_value, format_number, format_shape

_WIDTH_OF_KIND = {"bool": 5, "float": 10, "complex": 22, "string": 24}
_WIDTH_OF_INTEGER_BYTES = {1: 4, 2: 6, 4: 11, 8: 11}

_ROWS_PER_WHEEL_STEP = 3

_SEARCH_PURPOSE = "search"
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
        elif self._background.is_running(_SEARCH_PURPOSE):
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
            _SEARCH_PURPOSE,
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
        self._background.cancel(_SEARCH_PURPOSE)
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


class GridView(Widget, can_focus=True):
    """Shows a window of a sheet. A cell has a dot until its tile is read, and `!` if that failed."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("up,k", "move(-1, 0)"),
        bind("down,j", "move(1, 0)"),
        bind("left,h", "move(0, -1)"),
        bind("right,l", "move(0, 1)"),
        bind("pageup,ctrl+b,ctrl+u", "turn_page(-1, 0)"),
        bind("pagedown,ctrl+f,ctrl+d,space", "turn_page(1, 0)"),
        bind("shift+left,H", "turn_page(0, -1)"),
        bind("shift+right,L", "turn_page(0, 1)"),
        bind("g", "go_to_edge(-1, 0)"),
        bind("G", "go_to_edge(1, 0)"),
        bind("home,0", "go_to_edge(0, -1)"),
        bind("end,dollar_sign", "go_to_edge(0, 1)"),
        bind("left_square_bracket", "step_matrix(-1)"),
        bind("right_square_bracket", "step_matrix(1)"),
    ]

    class Changed(Message):
        """The window or the cursor is in another place, or values have arrived."""

    def __init__(self, sheet: Sheet, cache: TileCache, background: Background, on_move: Callable[[], None]) -> None:
        """`on_move` is called whenever the user moves the cursor by hand."""
        super().__init__()
        self._notify_of_move = on_move
        self.rows = range(0)
        """The rows in view."""
        self.columns = range(0)
        """The columns in view."""
        self._row = 0
        self._column = 0
        self._tiles = VisibleTiles(sheet, cache, background, on_change=self._redraw)

    @property
    def sheet(self) -> Sheet:
        """The values that it shows."""
        return self._tiles.sheet

    @property
    def index(self) -> Shape:
        """The index in the tensor of the cell under the cursor."""
        return self.sheet.matrix.to_index(self._row, self._column)

    @property
    def error(self) -> str | None:
        """Why some of the cells in view cannot be read, if that is so."""
        return self._tiles.error

    def format_current_value(self) -> str | None:
        """Return the value under the cursor with all its digits, or None if it has not been read."""
        value = self._tiles.get_value(self._row, self._column)
        return None if value is None else format_as_text(value)[0]

    def show_sheet(self, sheet: Sheet) -> None:
        """Show other values, at the same place if they have it."""
        self._tiles.switch_to(sheet)
        self._move_to(self._row, self._column)

    def go_to(self, index: Shape) -> None:
        """Put the cursor on an index. If that is out of view, it comes to the middle."""
        row, column = self.sheet.matrix.to_cell(index)
        top = self.rows.start if row in self.rows else row - len(self.rows) // 2
        left = self.columns.start if column in self.columns else column - len(self.columns) // 2
        self._move_to(row, column, top=top, left=left)

    def action_move(self, rows: int, columns: int) -> None:
        self._move_to(self._row + rows, self._column + columns)
        self._notify_of_move()

    def action_turn_page(self, down: int, right: int) -> None:
        self._shift_window(down * len(self.rows), right * len(self.columns))

    def action_go_to_edge(self, down: int, right: int) -> None:
        self.action_move(down * self.sheet.matrix.rows, right * self.sheet.matrix.columns)

    def action_step_matrix(self, step: int) -> None:
        """Go to the same cell of the next matrix, as the last two axes form them."""
        matrix = self.sheet.matrix
        if len(matrix.shape) > 2 and 0 <= self._row + step * matrix.shape[-2] < matrix.rows:
            self._shift_window(step * matrix.shape[-2], 0)

    def on_resize(self) -> None:
        self._move_to(self._row, self._column)

    def on_unmount(self) -> None:
        self._tiles.cancel()

    def on_click(self, event: events.Click) -> None:
        row = self.rows.start + event.y - 1
        column = self.columns.start + (event.x - self._label_width) // (self._cell_width + 1)
        if row in self.rows and column in self.columns:
            self.action_move(row - self._row, column - self._column)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._shift_window(*((0, 1) if event.shift else (_ROWS_PER_WHEEL_STEP, 0)))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._shift_window(*((0, -1) if event.shift else (-_ROWS_PER_WHEEL_STEP, 0)))

    def on_mouse_scroll_right(self) -> None:
        self._shift_window(0, 1)

    def on_mouse_scroll_left(self) -> None:
        self._shift_window(0, -1)

    def render_line(self, y: int) -> Strip:
        line = ""
        if y == 0 and self.sheet.matrix.has_column_axis:
            numbers = "".join(f" {column:>{self._cell_width}}" for column in self.columns)
            line = force_style(" " * self._label_width + numbers, "accent")
        elif 0 < y <= len(self.rows):
            row = self.rows[y - 1]
            label = _format_row_label(unravel(row, self.sheet.matrix.row_shape)).rjust(self._label_width)
            line = " ".join([force_style(label, "accent"), *[self._draw_cell(row, each) for each in self.columns]])
        return make_strip(line, self.size.width)

    @property
    def _label_width(self) -> int:
        return len(_format_row_label(self.sheet.matrix.row_shape))

    @property
    def _cell_width(self) -> int:
        return max(_measure_cell(self.sheet.value_dtype), len(str(self.sheet.matrix.columns)))

    def _draw_cell(self, row: int, column: int) -> str:
        value = self._tiles.get_value(row, column)
        style: Style | None
        if value is not None:
            text, style = _format_cell(value.item(), self._cell_width)
        elif self._tiles.has_failed(row, column):
            text, style = "!".rjust(self._cell_width), "error"
        else:
            text, style = "·".rjust(self._cell_width), "dim"
        return force_style(text, "selected" if (row, column) == (self._row, self._column) else style)

    def _shift_window(self, rows: int, columns: int) -> None:
        top, left = self.rows.start + rows, self.columns.start + columns
        self._move_to(self._row + rows, self._column + columns, top=top, left=left)
        self._notify_of_move()

    def _move_to(self, row: int, column: int, *, top: int | None = None, left: int | None = None) -> None:
        """Move the cursor, and the window to `top` and `left` or else as little as keeps the cursor in view."""
        matrix = self.sheet.matrix
        self._row = max(0, min(row, matrix.rows - 1))
        self._column = max(0, min(column, matrix.columns - 1))
        if matrix.rows and matrix.columns:
            height = self.size.height - 1
            width = (self.size.width - self._label_width) // (self._cell_width + 1)
            self.rows = _place_window(self.rows.start if top is None else top, height, self._row, matrix.rows)
            left = self.columns.start if left is None else left
            self.columns = _place_window(left, width, self._column, matrix.columns)
        else:
            self.rows = self.columns = range(0)
        self._tiles.set_window(self.rows, self.columns)

    def _redraw(self) -> None:
        self.refresh()
        self.post_message(self.Changed())


def _place_window(start: int, length: int, cursor: int, total: int) -> range:
    """Return `length` positions out of `total` that include the cursor, and begin as near to `start` as that allows."""
    length = max(1, min(length, total))
    start = max(0, cursor - length + 1, min(start, cursor, total - length))
    return range(start, start + length)


def _format_row_label(index: Shape) -> str:
    return ",".join(map(str, index))


def _measure_cell(value_dtype: str | None) -> int:
    """Return how many columns the longest text for a value of this dtype takes."""
    dtype = DTYPES[value_dtype or "float32"]
    if value_dtype in ("float64", "complex128"):
        return _WIDTH_OF_KIND[dtype.kind] + 2  # An exponent may have three digits.
    return _WIDTH_OF_KIND.get(dtype.kind) or _WIDTH_OF_INTEGER_BYTES[dtype.item_bytes]


def _format_cell(value: Any, width: int) -> tuple[str, Style | None]:
    """Return a value in `width` columns, a number to four digits, with the style in which it stands out or recedes."""
    if isinstance(value, bytes):
        return fit(escape_value(value[: 4 * width + 4]), width), None
    style: Style | None = None
    if not cmath.isfinite(value):
        style = "error"
    elif value == 0:
        style = "dim"
    return format_number(value).rjust(width), style
