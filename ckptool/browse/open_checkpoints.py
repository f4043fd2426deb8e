"""What is being browsed: one checkpoint, or two that are compared, and the `ckptool read` commands for their values.

Once they are open, asking them costs no I/O.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from textual.message import Message

from ckptool import notes
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, UsageError
from ckptool.jobs.command_lines import format_command
from ckptool.jobs.ls import LsRow, ls
from ckptool.jobs.warnings import list_damage, warn_of_damage
from ckptool.pipeline.engine import Run
from ckptool.pipeline.record_reader import BLOCK_BYTES
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.targets import Target
from ckptool.reader.tensor import Tensor
from ckptool.tensors.names import natural_order
from ckptool.tensors.selection import Region
from ckptool.text import escape


class Side(NamedTuple):
    """One of the checkpoints."""

    label: str
    """`A` or `B`, or empty if there is only one."""
    checkpoint: Checkpoint
    source: Source
    damaged_names: list[str]
    """The tensors that are known to be damaged or lost, without reading values."""


class CommandsCopied(Message):
    """A screen's message to the app that the user wants these commands."""

    def __init__(self, commands: list[str]) -> None:
        super().__init__()
        self.commands = commands


class OpenCheckpoints:
    """The checkpoints, with one row for each name that any of them has or has lost."""

    def __init__(self, sides: list[Side], messages: list[notes.Note], threads: int | None) -> None:
        self.sides = sides
        self.messages = messages
        """The notes and warnings that the opening gave."""
        self.is_comparison = len(sides) == 2
        self._threads = threads
        self.rows: list[LsRow]
        if self.is_comparison:
            # These are imported late, since they bring in NumPy, which the first screen of one checkpoint can spare.
            from ckptool.jobs.diff.pairing import PairedNames
            from ckptool.jobs.renaming import Renames

            a, b = (side.checkpoint for side in sides)
            self._pairs = PairedNames(a, b, Renames(()), transposes=())
            row_of_name = {row.name: row for row in [*_list_rows(a), *_list_rows(b)]}
            self.rows = [row_of_name[name] for name in self._pairs]
        else:
            self.rows = _list_rows(sides[0].checkpoint)
        self.nbytes = sum(row.nbytes or 0 for row in self.rows)

    def look_up(self, name: str) -> list[tuple[Side, Tensor | CkptoolError]]:
        """Return each side that has the name, with its tensor or with the damage that took it."""
        if self.is_comparison:
            found = zip(self.sides, self._pairs.look_up(name), strict=True)
            return [(side, tensor) for side, tensor in found if tensor is not None]
        [side] = self.sides
        lost = side.checkpoint.lost
        return [(side, lost[name].for_tensor(name) if name in lost else side.checkpoint[name])]

    def make_run(self, progress: Callable[[int, int], None]) -> Run:
        """Return the options for one job. A comparison has smaller blocks, since differences take 8 bytes each."""
        block_bytes = BLOCK_BYTES // 4 if self.is_comparison else BLOCK_BYTES
        return Run(threads=self._threads, block_bytes=block_bytes, progress=progress)


def open_checkpoints(
    paths: Sequence[str],
    *,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | None = None,
    adapter_scale: float = 1.0,
    threads: int | None = None,
) -> OpenCheckpoints:
    """Open one checkpoint or two. As in `diff`, the adapter applies to the first."""
    Run(threads=threads)  # This refuses a bad number before the screen is taken over.
    options = [ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)]
    labels = [""]
    if len(paths) == 2:
        options = [options[0].for_one_side(), ModelOptions.of(join=join, dequantize=dequantize).for_one_side()]
        labels = ["A", "B"]
    sides = []
    with notes.collect() as messages:
        for label, path, own_options in zip(labels, paths, options, strict=True):
            checkpoint = Target(path, own_options).open()
            checkpoint.tell_notes()
            damage = list_damage(checkpoint)
            warn_of_damage(checkpoint)
            sides.append(Side(label, checkpoint, checkpoint.source, _list_damaged_names(checkpoint) if damage else []))
    if join and len(sides) == 2 and not any(side.source.join for side in sides):
        raise UsageError("`join=` needs the files of several ranks, but neither checkpoint has them")
    return OpenCheckpoints(sides, messages, threads)


def _list_damaged_names(checkpoint: Checkpoint) -> list[str]:
    names = list(checkpoint.lost)
    for name, tensor in checkpoint.items():
        try:
            tensor.require_values(tensor.select())
        except CkptoolError:
            names.append(name)
    return names


def _list_rows(checkpoint: Checkpoint) -> list[LsRow]:
    """Return the rows of `ls`, and in their places among them a row with only a name for each lost tensor."""
    rows = ls(checkpoint)
    if not checkpoint.lost:
        return rows
    row_of_name = {name: LsRow(name, dtype=None, shape=None, nbytes=None) for name in checkpoint.lost}
    row_of_name |= {row.name: row for row in rows}
    return [row_of_name[name] for name in natural_order(row_of_name)]


def format_read_command(source: Source, name: str, regions: Sequence[Region] = ()) -> str:
    """Return the command for these regions of a tensor, or for all of it, with the flags that it was opened with."""
    # A control character cannot be pasted, so a wildcard stands for it.
    selector = "".join(character if escape(character) == character else "?" for character in name)
    selectors = [selector + _format_index(region) for region in regions] or [selector]
    return format_command("read", source, selectors)


def _format_index(region: Region) -> str:
    items = [str(axis.start) if len(axis) == 1 else f"{axis.start}:{axis.stop}" for axis in region]
    return f"[{', '.join(items)}]" if items else ""
