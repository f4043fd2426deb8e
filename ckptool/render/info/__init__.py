"""Print the output of `ckptool info`. A terminal and a notebook lead with the same summary."""

from msgspec.structs import replace

from ckptool.jobs.info import Info
from ckptool.render.info.pipe import iter_pipe_lines
from ckptool.render.info.terminal import iter_terminal_lines
from ckptool.render.messages import drop_printed, print_errors
from ckptool.render.terminal import Form, write_bytes, write_lines
from ckptool.text import to_json


def print_report(info: Info, form: Form) -> None:
    """Print the description of a checkpoint as one JSON object, for a terminal or for a pipe, and then its damage."""
    if form == "json":
        write_bytes(to_json(info) + b"\n")
    elif form == "table":
        write_lines(iter_terminal_lines(replace(info, notes=drop_printed(info.notes))))
    else:
        write_lines(iter_pipe_lines(info))
    print_errors(info.errors)
