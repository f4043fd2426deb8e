"""The application, which holds the screens together and has the help page and the keys that work everywhere."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Iterator
from typing import ClassVar

from textual.app import App
from textual.binding import BindingType

from ckptool import exit_codes
from ckptool.browse.background import Background
from ckptool.browse.open_checkpoints import CommandsCopied, OpenCheckpoints
from ckptool.browse.tree_screen import TreeScreen
from ckptool.browse.widgets import BarView, PageScreen, bind, wrap
from ckptool.render.terminal import force_style
from ckptool.storage.system import STOP_SIGNALS

_KEY_WIDTH = 18
_HELP_SECTIONS = {
    "Everywhere": {
        "arrows, h j k l": "Move. So do PgUp, PgDn, g, G and the mouse.",
        "y": "Copy the `ckptool read` command, and print it on leaving",
        "esc, q": "Go back, or quit",
    },
    "In the tree": {
        "enter": "Expand or collapse a group, or show a tensor's values",
        "/": "Filter by words or globs, as you type",
        "f": "Fold or unfold repeated layers",
        "s": "Scan or compare every tensor. Esc stops it.",
        "n, N": "Go to the next marked tensor, or the one before",
        "J, K": "Scroll the details",
        "i": "Show the notes, `info` and all the metadata",
    },
    "In the values": {
        ":": "Go to an index, such as 100, -1",
        "n": "Go to the first NaN, or else the first infinity",
        "m, M": "Go to the largest finite value, or the smallest",
        "0, $, H, L": "Go to the first or last column, or a page sideways",
        "[, ]": "Go to the matrix before or after, with three axes or more",
        "tab": "Switch between B - A, A and B",
    },
    "Marks: a group has the most serious one among its tensors": {
        "NaN, inf, zero": "It holds a NaN, an infinity, or only zeros",
        "Δ 0.012": "It has changed, by this L2 norm relative to that of B",
        "NaN/inf": "It has a NaN or an infinity on one side only",
    },
}


class BrowseApp(App[None]):
    """Browses one checkpoint or two until the user quits."""

    CSS_PATH = "browse.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("q", "quit"),
        bind("question_mark", "toggle_help"),
        bind("ctrl+c", f"stop({signal.SIGINT:d})"),
        bind("ctrl+z", "suspend_process"),
    ]

    def __init__(self, checkpoints: OpenCheckpoints) -> None:
        if not os.environ.get("NO_COLOR"):  # Textual would take an empty value for a wish, which it is not.
            os.environ.pop("NO_COLOR", None)
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"
        self.animation_level = "none"
        self.background = Background(self)
        self.copied_commands: list[str] = []
        """The commands to print once the terminal is as it was."""
        self.stop_signal: int | None = None
        """The signal that ended the app, if one did."""
        self._checkpoints = checkpoints

    @property
    def exit_code(self) -> int:
        if self.stop_signal is not None:
            return exit_codes.from_signal(self.stop_signal)
        return exit_codes.ERROR if self.return_code else 0

    def get_default_screen(self) -> TreeScreen:
        return TreeScreen(self._checkpoints, self.background)

    def on_mount(self) -> None:
        if not self.is_headless:
            # An exception from the usual handlers could strike anywhere, and leave the terminal in its raw mode.
            loop = asyncio.get_running_loop()
            for number in STOP_SIGNALS:
                try:
                    loop.add_signal_handler(number, self.action_stop, number)
                except NotImplementedError:  # The loop of Windows lacks it.
                    signal.signal(number, lambda caught, _: loop.call_soon_threadsafe(self.action_stop, caught))

    def on_unmount(self) -> None:
        self.background.cancel_all()

    def on_commands_copied(self, message: CommandsCopied) -> None:
        """Copy the commands. Not every terminal lets a program do so, and so they are printed too."""
        self.copy_to_clipboard("\n".join(message.commands))
        self.copied_commands += [command for command in message.commands if command not in self.copied_commands]
        for status in self.screen.query("#status").results(BarView):
            status.say(f"Copied, and printed on leaving: {message.commands[-1]}")

    def action_toggle_help(self) -> None:
        if isinstance(self.screen, PageScreen):
            self.screen.action_close()
        else:
            self.push_screen(PageScreen(self.background, _iter_help_lines))

    def action_stop(self, signal_number: int) -> None:
        self.stop_signal = signal_number
        self.exit()


def _iter_help_lines(width: int) -> Iterator[str]:
    """Yield the keys and the marks, with what each means."""
    for title, meaning_of_key in _HELP_SECTIONS.items():
        yield from wrap(title, width, "bold")
        for key, meaning in meaning_of_key.items():
            for position, line in enumerate(wrap(meaning, width - _KEY_WIDTH)):
                margin = "" if position else f" {key}"
                yield force_style(margin.ljust(_KEY_WIDTH), "accent") + line
