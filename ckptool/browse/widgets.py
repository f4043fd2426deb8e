"""The widgets that the screens share, and the functions that fit lines of text into them.

Lines come as `render/` writes them, with escape sequences for their styles. Nothing here reads markup. Text from a
checkpoint must have been through `escape`, as it must for any terminal.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import ClassVar

from rich.cells import chop_cells, set_cell_size
from rich.console import Console
from rich.segment import Segment
from rich.style import Style as RichStyle
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.geometry import Size
from textual.screen import Screen
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input, Label

from ckptool.browse.background import Background
from ckptool.render.terminal import Style, force_style
from ckptool.render.wrapping import measure_text, wrap_text

_CONSOLE = Console()
"""rich wants a console to look styles up in. Nothing is printed to it."""
_PLAIN = RichStyle(color="default", bgcolor="default")

_PAGE_PURPOSE = "page"


@lru_cache(maxsize=512)
def make_strip(line: str, width: int) -> Strip:
    """Return a line for a widget of `width` columns, cut or padded."""
    segments = Segment.apply_style(Text.from_ansi(line).render(_CONSOLE), _PLAIN)
    return Strip(segments).adjust_cell_length(width, _PLAIN)


def fit(text: str, width: int) -> str:
    """Return unstyled text in exactly `width` columns. If it is too long, it ends in an ellipsis."""
    if width < 1:
        return ""
    return set_cell_size(text, width) if measure_text(text) <= width else set_cell_size(text, width - 1) + "…"


def keep_end(text: str, width: int) -> str:
    """Return unstyled text in at most `width` columns. If it is too long, it starts with an ellipsis."""
    return text if measure_text(text) <= width else fit(text[::-1], width)[::-1]


def keep_both_ends(text: str, width: int) -> str:
    """Return unstyled text in exactly `width` columns. If it is too long, an ellipsis stands for its middle."""
    if measure_text(text) <= width:
        return fit(text, width)
    start = fit(text, width // 2)
    return fit(start + keep_end(text, width - width // 2 + 1)[1:], width)


def chop(text: str, width: int) -> list[str]:
    """Return unstyled text cut into lines of `width` columns, without regard to words."""
    width = max(2, width)
    if text.isascii():
        return [text[start : start + width] for start in range(0, len(text), width)]
    return chop_cells(text, width)


def wrap(text: str, width: int, style: Style | None = None) -> list[str]:
    """Return unstyled text as lines in a style, broken between words where that is enough."""
    lines = wrap_text(text, max(2, width), hanging_indent="")
    return [force_style(part, style) for line in lines for part in chop(line, width)]


def pack(items: list[str], width: int, separator: str = "  ") -> list[str]:
    """Return lines that each hold as many of the unstyled items as fit."""
    lines: list[str] = []
    for item in items:
        if lines and measure_text(lines[-1] + separator + item) <= width:
            lines[-1] += separator + item
        else:
            lines += wrap(item, width)
    return lines


def draw_progress(action: str, percent: int) -> str:
    """Return what is being done, a bar, and how much of it is done."""
    filled = percent // 5
    return f"{action} {force_style('█' * filled, 'accent')}{force_style('░' * (20 - filled), 'dim')} {percent}%"


def bind(keys: str, action: str) -> Binding:
    """Return a binding whose action is finished before the next key is looked at.

    Over a slow connection, keys arrive in bursts. With Textual's usual bindings, the letters typed after `/` would
    reach the tree before the filter had opened, and a `q` among them would quit.
    """
    return Binding(keys, action, priority=True)


class LinesView(ScrollView, can_focus=True):
    """Shows lines as `render/` writes them."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("k", "scroll_up"),
        bind("j", "scroll_down"),
        bind("ctrl+b,ctrl+u", "page_up"),
        bind("ctrl+f,ctrl+d,space", "page_down"),
        bind("g", "scroll_home"),
        bind("G", "scroll_end"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []

    @property
    def line_width(self) -> int:
        """How many columns a line may take."""
        return self.scrollable_content_region.width

    def show_lines(self, lines: list[str]) -> None:
        """Show these lines in the place of the present ones."""
        self._lines = lines
        self.virtual_size = Size(0, len(lines))
        self.refresh()

    def render_line(self, y: int) -> Strip:
        number = self.scroll_offset.y + y
        return make_strip(self._lines[number] if number < len(self._lines) else "", self.line_width)


class BarView(Widget):
    """Shows a few lines that never scroll. `browse.tcss` gives each bar its height."""

    def __init__(self, *lines: str, id: str) -> None:
        super().__init__(id=id)
        self._lines = lines

    def show(self, *lines: str) -> None:
        """Show these lines in the place of the present ones."""
        self._lines = lines
        self.refresh()

    def say(self, text: str, style: Style | None = None) -> None:
        """Show one line of unstyled text, with an ellipsis if it is too long."""
        self.show(force_style(fit(text, self.app.size.width), style))

    def render_line(self, y: int) -> Strip:
        return make_strip(self._lines[y] if y < len(self._lines) else "", self.size.width)


def make_key_bar(action_of_key: dict[str, str]) -> BarView:
    """Return the last line of a screen, which names its main keys."""
    hints = [f"{force_style(key, 'bold')} {force_style(action, 'dim')}" for key, action in action_of_key.items()]
    return BarView("  ".join(hints), id="keys")


class PromptView(Horizontal):
    """A label and an input. It takes the place of the screen's key bar while it is open."""

    def __init__(self, label: str, placeholder: str) -> None:
        super().__init__()
        self._label = Label(label, markup=False)
        self.input = Input(placeholder=placeholder, compact=True, select_on_focus=False, disabled=True)
        self.input.cursor_blink = False

    def compose(self) -> ComposeResult:
        yield self._label
        yield self.input

    @property
    def is_open(self) -> bool:
        """Whether the user is typing into it."""
        return not self.input.disabled

    def open(self) -> None:
        """Show it, and give it the keyboard."""
        self.screen.add_class("prompting")
        self.input.disabled = False
        self.screen.set_focus(self.input)

    async def read(self) -> str:
        """Return the text, once the input has taken all the keys that were typed before."""
        has_caught_up = asyncio.Event()
        self.input.call_later(has_caught_up.set)
        await has_caught_up.wait()
        return self.input.value

    def close(self) -> None:
        """Hide it. The screen must give the keyboard to another widget."""
        self.screen.remove_class("prompting")
        self.input.disabled = True


class PageScreen(Screen[None]):
    """Shows the lines that a function writes for a given width. It is called in the background, and may be slow."""

    BINDINGS: ClassVar[list[BindingType]] = [bind("escape,i", "close")]

    def __init__(self, background: Background, write_lines: Callable[[int], Iterable[str]]) -> None:
        super().__init__()
        self._background = background
        self._write_lines = write_lines
        self._view = LinesView()

    def compose(self) -> ComposeResult:
        yield self._view
        yield make_key_bar({"↑↓": "scroll", "esc": "back", "q": "quit"})

    def on_resize(self) -> None:
        width = self.app.size.width
        self._view.show_lines(["Reading…"])
        self._background.start(
            _PAGE_PURPOSE,
            lambda task: list(self._write_lines(width)),
            on_result=self._view.show_lines,
            on_error=lambda error: self._view.show_lines(wrap(f"error: {error}", width, "error")),
        )

    def action_close(self) -> None:
        self._background.cancel(_PAGE_PURPOSE)
        self.app.pop_screen()
