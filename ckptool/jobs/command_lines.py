"""Writes the `ckptool` commands that are offered to the user for pasting into a shell."""

import os
from collections.abc import Sequence

from ckptool.discovery.source import Source
from ckptool.errors import short_path
from ckptool.text import quote_for_shell


def format_command(command: str, source: Source, arguments: Sequence[str], flags: Sequence[str] = ()) -> str:
    """Return a command on `source`, with `arguments` after its name, and with the flags that it was opened with."""
    needs_folder = source.modules and not source.adapter  # The file alone would mean the first module.
    arguments = [(os.path.dirname(source.name) or ".") if needs_folder else source.name, *arguments]
    flags = [*_list_opening_flags(source), *flags]
    needs_end_of_flags = any(argument.startswith("-") for argument in arguments)
    words = [*flags, "--", *arguments] if needs_end_of_flags else [*arguments, *flags]
    return " ".join(["ckptool", command, *map(quote_for_shell, words)])


def _list_opening_flags(source: Source) -> list[str]:
    flags = []
    for glob, axis in source.join:
        flags += ["--join", f"{glob}={axis}"]
    if source.dequantize is not None:
        flags.append("--dequantize" if source.dequantize else "--no-dequantize")
    if source.adapter:
        flags += ["--adapter", short_path(source.adapter.name)]
    if source.adapter_scale != 1:
        flags.append(f"--adapter-scale={source.adapter_scale}")
    return flags
