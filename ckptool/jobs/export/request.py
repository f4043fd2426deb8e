"""What the user has asked of an export, and what the output's name says of where it goes and in which form."""

from __future__ import annotations

import os
import posixpath
from typing import Literal, TypeAlias

from msgspec import Struct

from ckptool.errors import UsageError
from ckptool.jobs.renaming import Renames
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import Target
from ckptool.storage import pathnames, urls
from ckptool.storage.local import LOCAL
from ckptool.storage.outputs.stream import refuse_overwriting, translate_write_errors
from ckptool.writers.registry import WRITERS, choose_writer, find_promised_suffix
from ckptool.writers.safetensors import SafetensorsWriter
from ckptool.writers.writer import Writer

Average: TypeAlias = int | Literal["all"]
"""How many of a run's last checkpoints are averaged."""


def check_average(average: int | str | None) -> Average | None:
    """Return the keyword `average`, which the command line gives as text, or raise if it is no count."""
    if average is None:
        return None
    if average == "all":
        return "all"
    if not str(average).isdecimal() or int(average) < 1:
        raise UsageError(f'`average=` takes a number of checkpoints or "all", and not {average!r}')
    return int(average)


class Request(Struct, kw_only=True):
    """The arguments of an export. Those from `model_only` to `dtype` decide its tensors, and apply in this order."""

    target: Target
    """The checkpoint to read. The output is `destination`."""
    dequantize: bool | None
    """The user's choice, or None. `target` may be opened otherwise, to see whether its codes can be copied."""
    model_only: bool
    """The keyword `model`: whether to take the model out of a training checkpoint."""
    selectors: Selectors
    renames: Renames
    transpose: list[str]
    dtype: str | None
    metadata: dict[str, str]
    keeps_metadata: bool
    destination: Destination
    average: Average | None = None
    keeps_old_plan: bool = False
    """Whether an earlier version began the job. `old_plans` says what follows from that."""
    implies_model: bool = False
    """Whether `model_only` is set because a training checkpoint goes to a folder, and not by the user."""

    @property
    def names_tensors(self) -> bool:
        """Whether an option other than `exclude` counts on the tensors that there are, or on their names."""
        return bool(self.selectors.include or self.selectors.roles or self.renames.rules or self.transpose)

    @property
    def changes_tensors(self) -> bool:
        """Whether any option chooses, renames or reshapes tensors."""
        return bool(self.names_tensors or self.selectors.exclude or self.selectors.index)

    def describe(self) -> dict[str, object]:
        """Return how a state records the job."""
        return {
            "command": "export",
            "checkpoint": self.target,
            "output": pathnames.absolute(self.destination.path),
            "selection": self.selectors,
            "rename": self.renames.rules,
            "dtype": self.dtype,
            "shards": self.destination.max_shard_size,
            "folder": self.destination.is_folder and self.destination.max_shard_size is None,
            "model": self.model_only,
            "transpose": self.transpose,
            "metadata": list(self.metadata.items()),
            "no_metadata": not self.keeps_metadata,
            "average": self.average,
        }


class Destination(Struct):
    """Where an export goes, in which form, and whether it may replace what is there."""

    path: str
    writer: type[Writer]
    is_folder: bool
    max_shard_size: int | None
    """None unless the user has given it."""
    force: bool
    state: str | None

    @classmethod
    def of(cls, path: str, max_shard_size: int | None, *, force: bool, state: str | None) -> Destination:
        """Return the destination that a job's arguments mean."""
        if max_shard_size is not None and max_shard_size < 1:
            raise UsageError("`max_shard_size=` must be at least 1 byte")
        if not path:  # An unset shell variable must not mean the current folder.
            raise UsageError("the path of the output is empty")
        urls.require_local(path)
        is_folder = max_shard_size is not None or posixpath.basename(path) in ("", ".", "..")
        if LOCAL.is_folder(path) and not find_promised_suffix(path):
            is_folder = True
        writer = SafetensorsWriter if is_folder else choose_writer(path)
        return cls(path, writer, is_folder, max_shard_size, force, state)

    def require_writable(self, checkpoint: Checkpoint) -> None:
        """Raise if writing the output would lose an input or the state."""
        path = self.path
        if self.is_folder:
            if _is_input_or_its_folder(path, checkpoint):
                cause = "the output is one of the inputs, or is a folder that holds one"
                raise UsageError(cause, path=path, hint="Name another.")
            if LOCAL.is_file(LOCAL.real_path(path)):
                raise UsageError("the output exists as a file, and a folder is to be written", path=path)
        elif LOCAL.is_folder(path):
            hint = "Name a file, or end the name with / for a Hugging Face folder."
            raise UsageError("the output is a folder", path=path, hint=hint)
        else:
            refuse_overwriting(path, inputs=checkpoint.iter_protected_files(), state=self.state)

    def require_fitting_suffix(self) -> None:
        """Raise if the output's name promises another format than it would have."""
        suffix = find_promised_suffix(self.path)
        if suffix and suffix not in self.writer.suffixes:
            suffixes = ", ".join(f"with {writer.suffixes[0]}" for writer in WRITERS)
            hint = f"End the name {suffixes} or, for a Hugging Face folder, with /."
            raise UsageError(f"export would write {self.writer.name}, and not {suffix}", path=self.path, hint=hint)


def _is_input_or_its_folder(path: str, checkpoint: Checkpoint) -> bool:
    input_paths = set()
    for file in checkpoint.iter_files():
        if not file.is_remote:
            for input_path in (file.path, LOCAL.real_path(file.path)):
                input_paths |= {input_path, os.path.dirname(input_path)}
    with translate_write_errors(path):
        return any(pathnames.is_same_file(path, input_path) for input_path in input_paths if input_path)
