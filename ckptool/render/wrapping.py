"""Measures text as a terminal shows it, and breaks long lines between words or between the parts of a name."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator

from ckptool.patterns import compile_lazily
from ckptool.render.terminal import STDERR, is_terminal

_NAME_BOUNDARY = compile_lazily(r"(?<=/)(?=[^/])|(?<=[^./]\.)(?=[^.])")
"""A part of a name ends with a slash or a lone dot. The dots of `{0..11}` and `[..., 0]` end nothing."""
_WORD_BOUNDARY = compile_lazily(r"(?<=[_:=, -])(?=\w)")
_PHRASE = compile_lazily(
    r"""(?:--[\w-]+ (?=[A-Z'"]))?(?:'[^']*'\S*|"[^"]*"\S*|`[^`]*`\S*|\[[^]]*]\S*|\S+(?: \([^ )]*\)\S*)?) *"""
)
"""What reads best on one line: a word with its aside, a quotation, a shape, a flag with its value."""


def get_screen_width() -> int:
    """Return how many columns the terminal has, even if only stderr goes to it."""
    stderr_width = os.get_terminal_size(STDERR).columns if is_terminal(STDERR) else 0
    return shutil.get_terminal_size(fallback=(stderr_width or 80, 24)).columns


def measure_text(text: str) -> int:
    """Return how many columns of a terminal `text` takes. A Chinese character, for one, takes two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def split_name(name: str, max_splits: int = 0) -> list[str]:
    """Return the parts of a name or a path, each with the separator that follows it. 0 splits means no limit."""
    return _NAME_BOUNDARY.split(name, maxsplit=max_splits)


def wrap_name(name: str, width: int, *, indent: str = "") -> list[str]:
    """Return the lines of a name, each after `indent`. A line ends with a separator, and the next is set further in."""
    if measure_text(indent + name) <= width:
        return [indent + name]
    hanging_indent = indent + "    "
    pieces = _iter_name_pieces(name, width - len(hanging_indent))
    return _fill_lines(pieces, width, indent, hanging_indent)


def wrap_text(text: str, width: int | None = None, *, indent: str = "", hanging_indent: str = "  ") -> list[str]:
    """Return the lines of some unstyled text, which fit `width` or else the screen.

    The first line starts with `indent`, and the others with `hanging_indent`. A name or a path in the text is broken
    only if it is longer than a whole line.
    """
    width = width or get_screen_width()
    if measure_text(indent + text) <= width:
        return [indent + text]
    return _fill_lines(_iter_text_pieces(text, width - len(hanging_indent)), width, indent, hanging_indent)


def _iter_text_pieces(text: str, width: int) -> Iterator[str]:
    for phrase in _PHRASE.findall(text):
        if measure_text(phrase.rstrip()) <= width:
            yield phrase
            continue
        for word in re.findall(r"\S+ *", phrase):
            if measure_text(word.rstrip()) <= width:
                yield word
            else:
                yield from _iter_name_pieces(word, width)


def _iter_name_pieces(name: str, width: int) -> Iterator[str]:
    """Yield the parts of a name, and the words of any part that is wider than `width`."""
    for part in split_name(name):
        if measure_text(part) <= width:
            yield part
        else:
            yield from _WORD_BOUNDARY.split(part)


def _fill_lines(pieces: Iterable[str], width: int, indent: str, hanging_indent: str) -> list[str]:
    """Return lines with as many pieces as fit, and at least one."""
    lines = []
    line = ""
    for piece in pieces:
        if line and measure_text(indent + line + piece.rstrip()) > width:
            lines.append(indent + line.rstrip())
            indent = hanging_indent
            line = ""
        line += piece
    return [*lines, indent + line.rstrip()]
