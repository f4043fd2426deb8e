"""Decides from the output's name what an export writes, and refuses an output that would lose a file."""

from __future__ import annotations

import os
import posixpath
from typing import Literal, TypeAlias

from msgspec import Struct

from ckptool.errors import UsageError
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage import pathnames, urls
from ckptool.storage.local import LOCAL
from ckptool.storage.outputs.overwriting import refuse_overwriting
from ckptool.storage.outputs.stream import translate_write_errors
from ckptool.writers import npz as npz_writer
from ckptool.writers import safetensors as safetensors_writer

OutputFormat: TypeAlias = Literal["safetensors", "npz"]


class Destination(Struct):
    """Where an export goes, in which form, and whether it may replace what is there."""

    path: str
    format: OutputFormat
    is_folder: bool
    max_shard_size: int | None
    """None unless the user has given it."""
    force: bool
    state: str | None
    keeps_old_plan: bool = False
    """Whether ckptool 0.2 or earlier began the job. Its first bytes are written, so the rest must follow its rules."""

    @classmethod
    def of(cls, path: str, max_shard_size: int | None, *, force: bool, state: str | None) -> Destination:
        """Return the destination that a job's arguments mean."""
        if max_shard_size is not None and max_shard_size < 1:
            raise UsageError("`max_shard_size=` must be at least 1 byte")
        if not path:  # An unset shell variable must not mean the current folder.
            raise UsageError("the path of the output is empty")
        urls.require_local(path)
        is_folder = max_shard_size is not None or posixpath.basename(path) in ("", ".", "..")
        names_a_file = path.lower().endswith(".safetensors") or safetensors_writer.find_misleading_suffix(path)
        if LOCAL.is_folder(path) and not names_a_file:
            is_folder = True
        is_npz = not is_folder and path.lower().endswith(npz_writer.SUFFIX)
        return cls(path, "npz" if is_npz else "safetensors", is_folder, max_shard_size, force, state)

    def require_writable(self, checkpoint: Checkpoint) -> None:
        """Raise if writing the output would lose an input or the state, or if its name promises another format."""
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
            refuse_overwriting(path, inputs=checkpoint.iter_files(), state=self.state)
        suffix = safetensors_writer.find_misleading_suffix(path)
        if suffix and self.format == "safetensors" and not self.keeps_old_plan:
            hint = "End the name with .safetensors, with .npz or, for a Hugging Face folder, with /."
            raise UsageError(f"export would write safetensors, and not {suffix}", path=path, hint=hint)


def _is_input_or_its_folder(path: str, checkpoint: Checkpoint) -> bool:
    input_paths = set()
    for file in checkpoint.iter_files():
        if not file.is_remote:
            for input_path in (file.path, LOCAL.real_path(file.path)):
                input_paths |= {input_path, os.path.dirname(input_path)}
    with translate_write_errors(path):
        return any(pathnames.is_same_file(path, input_path) for input_path in input_paths if input_path)
