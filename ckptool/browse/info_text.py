"""Writes the page with all that is known of the checkpoints: the messages, the output of `info`, and the metadata."""

from collections.abc import Iterator

from msgspec.structs import replace

from ckptool.browse.open_checkpoints import OpenCheckpoints
from ckptool.browse.widgets import chop, wrap
from ckptool.jobs.info import Info
from ckptool.render.info import format_metadata_value, iter_terminal_lines
from ckptool.render.messages import format_message
from ckptool.render.terminal import Style, force_style
from ckptool.render.wrapping import measure_text
from ckptool.text import escape

_MAX_SHORT_VALUE_CHARACTERS = 1000


def iter_info_lines(checkpoints: OpenCheckpoints, infos: list[Info], width: int) -> Iterator[str]:
    """Yield the lines of the page. Nothing of the metadata is left out."""
    for message in checkpoints.messages:
        kind: Style = "warning" if message.is_warning else "note"
        yield from wrap(f"{kind}: {format_message(message.text)}", width, kind)
    shown = {message.text for message in checkpoints.messages}
    for side, info in zip(checkpoints.sides, infos, strict=True):
        yield ""
        if side.label:
            yield force_style(f" {side.label} ", "selected")
        yield from iter_terminal_lines(
            replace(info, metadata={}, notes=[note for note in info.notes if note not in shown])
        )
        yield from _iter_metadata_lines(info, width)


def _iter_metadata_lines(info: Info, width: int) -> Iterator[str]:
    """Yield the keys and values. Long values, such as a vocabulary, come last, so that they bury nothing."""
    yield ""
    yield force_style("metadata" if info.metadata else "It has no metadata.", "bold")
    items = [(escape(str(key)), format_metadata_value(value)) for key, value in info.metadata.items()]
    items.sort(key=lambda item: len(item[1]) > _MAX_SHORT_VALUE_CHARACTERS)
    for key, value in items:
        if len(value) <= width and measure_text(f"  {key}  {value}") <= width:
            yield f"  {force_style(key, 'accent')}  {value}"
        else:
            yield from (f"  {force_style(line, 'accent')}" for line in chop(key, width - 2))
            yield from (f"    {line}" for line in chop(value, width - 4))
