"""Print the output of `ckptool info`. A terminal and a notebook lead with the same summary."""

from msgspec.structs import replace

from ckptool.jobs.info import Info
from ckptool.render.info import pipe, terminal
from ckptool.render.messages import drop_printed
from ckptool.render.terminal import is_terminal, write_bytes, write_lines
from ckptool.text import to_json


def print_report(info: Info, *, as_json: bool) -> None:
    """Print the description of a checkpoint as one JSON object, for a terminal or for a pipe."""
    if as_json:
        write_bytes(to_json(info) + b"\n")
        return
    info = replace(info, notes=drop_printed(info.notes))
    write_lines(terminal.iter_lines(info) if is_terminal() else pipe.iter_lines(info))
