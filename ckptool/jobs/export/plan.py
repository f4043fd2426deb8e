"""Plans the tensors of an `export`: the name, dtype and shape that each gets. Nothing is read or written here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ckptool import notes
from ckptool.errors import SelectionError, UsageError, join_abridged
from ckptool.jobs.export.destination import Destination, OutputFormat
from ckptool.jobs.export.model import ModelNames, find_model
from ckptool.jobs.renaming import Renames
from ckptool.jobs.transposing import find_transposed
from ckptool.jobs.unused_options import require_used_excludes
from ckptool.jobs.writing import choose_cast
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Transposed
from ckptool.tensors.dtypes import DTYPES, array_dtype, widen_to_numpy
from ckptool.tensors.selection import Selection, Shape, parse_index, select, select_all
from ckptool.writers import npz as npz_writer
from ckptool.writers import safetensors as safetensors_writer

_BITS = {"safetensors": safetensors_writer.BITS, "npz": npz_writer.BITS}
_CAN_HOLD_NAME = {"safetensors": safetensors_writer.can_hold_name, "npz": npz_writer.can_hold_name}
_NOT_NUMBERS = ("string", "variant")
_MAX_NAMES_IN_MESSAGE = 3


class TensorOptions(Struct, kw_only=True):
    """The arguments of an export that decide its tensors, in the order in which they apply."""

    model: bool
    selectors: Selectors
    renames: Renames
    transpose: list[str]
    dtype: str | None


class PlannedTensor(Struct, kw_only=True):
    """One tensor of the output, and where its values come from."""

    name: str
    dtype: str
    shape: Shape
    nbytes: int
    selected: Selected
    """This is what it takes of the checkpoint, along the axes as they are stored."""
    readable: Tensor | Transposed
    selection: Selection
    """This is what it takes of `readable`."""
    cast_to: str | None
    is_renamed: bool
    file: str = ""

    @property
    def is_packed(self) -> bool:
        """Whether two of its values are written to each byte."""
        return safetensors_writer.BITS.get(self.dtype) == 4


def plan_tensors(checkpoint: Checkpoint, options: TensorOptions, destination: Destination) -> list[PlannedTensor]:
    """Return the tensors to write, without their files. Whatever is sure to fail does so here."""
    format = destination.format
    strict = not destination.keeps_old_plan
    if options.dtype and options.dtype not in _BITS[format]:
        raise UsageError(f"{format} cannot hold {options.dtype}")
    matches = _match_writable(checkpoint, options, format, strict=strict)
    new_names = options.renames.apply([name for name, _, _ in matches], checkpoint.path, strict=strict)
    shapes = {name: tensor.shape for name, (_, tensor, _) in zip(new_names, matches, strict=True)}
    transposed = find_transposed(options.transpose, shapes, checkpoint.path, strict=strict)
    plan = []
    for name, (old_name, tensor, index) in zip(new_names, matches, strict=True):
        if not _CAN_HOLD_NAME[format](name):
            hint = "Give it another with `rename=`."
            raise UsageError(f"{format} cannot hold this name", path=checkpoint.path, tensor=name, hint=hint)
        readable = Transposed(tensor) if name in transposed else tensor
        selection = _select(readable, index, checkpoint.path)
        stored_selection = Transposed.stored_selection(selection) if name in transposed else selection
        tensor.require_values(stored_selection)
        cast_to = choose_cast(tensor, options.dtype)
        written_dtype = _choose_written_dtype(_get_value_dtype(tensor, cast_to), selection.shape, format)
        planned = PlannedTensor(
            name=name,
            dtype=written_dtype,
            shape=selection.shape,
            nbytes=selection.size * _BITS[format][written_dtype] // 8,
            selected=Selected(tensor, stored_selection, index),
            readable=readable,
            selection=selection,
            cast_to=cast_to,
            is_renamed=name != old_name,
        )
        plan.append(planned)
    _note_widened(plan, format)
    return plan


def split_into_shards(plan: Sequence[PlannedTensor], max_shard_size: int) -> list[list[PlannedTensor]]:
    """Return the tensors of each shard. A tensor is never split, so one larger than a shard gets one to itself."""
    shards: list[list[PlannedTensor]] = [[]]
    shard_bytes = 0
    for tensor in plan:
        if shard_bytes and shard_bytes + tensor.nbytes > max_shard_size:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(tensor)
        shard_bytes += tensor.nbytes
    return shards


def _match_writable(
    checkpoint: Checkpoint, options: TensorOptions, format: OutputFormat, *, strict: bool
) -> list[tuple[str, Tensor, str | None]]:
    """Return the name, tensor and index of each match once. What holds no numbers is left out, with a note."""
    names: Checkpoint | ModelNames = find_model(checkpoint, as_released=not strict) if options.model else checkpoint
    writable = []
    left_out = []
    for name, index in dict.fromkeys(options.selectors.match(names, strict=True)):
        tensor = names[name]
        is_too_wide = tensor.dtype == "complex128" and format == "safetensors"
        if is_too_wide and strict:
            hint = "Write an .npz file, or leave it out with `exclude=`."
            raise UsageError("safetensors cannot hold complex128", path=checkpoint.path, tensor=tensor.name, hint=hint)
        if is_too_wide or tensor.dtype in _NOT_NUMBERS:
            left_out.append(f'"{tensor.name}" ({tensor.dtype})')
        else:
            writable.append((name, tensor, index))
    if left_out:
        listed = join_abridged(left_out, _MAX_NAMES_IN_MESSAGE)
        notes.note(f"{format} cannot hold these, so they are left out: {listed}")
    if not writable:
        raise UsageError("the selection has no tensor to export", path=checkpoint.path)
    if strict:
        require_used_excludes(options.selectors.exclude, names)
    return writable


def _select(readable: Tensor | Transposed, index: str | None, path: str) -> Selection:
    """Return what `index` selects. As in `diff`, it counts along the axes of a transposed tensor after the swap."""
    if index is None:
        return select_all(readable.shape)
    try:
        return select(readable.shape, parse_index(index))
    except SelectionError as error:
        error.path = path
        raise error.for_tensor(readable.name) from None


def _get_value_dtype(tensor: Tensor, cast_to: str | None) -> str:
    """Return the dtype of a tensor's values once they are decoded and cast."""
    return DTYPES[str(cast_to or tensor.value_dtype)].array_name


def _note_widened(plan: Sequence[PlannedTensor], format: OutputFormat) -> None:
    widened = []
    for planned in plan:
        tensor = planned.selected.tensor
        if planned.dtype != _get_value_dtype(tensor, planned.cast_to):
            widened.append(f'"{tensor.name}" ({tensor.dtype} to {planned.dtype})')
    if widened:
        names = join_abridged(widened, _MAX_NAMES_IN_MESSAGE)
        notes.note(f"{format} has no such dtype, so these are widened without loss: {names}")


def _choose_written_dtype(value_dtype: str, shape: Shape, format: OutputFormat) -> str:
    """Return `value_dtype` if the format can hold it in that shape, and otherwise a wider one that loses nothing."""
    if value_dtype not in _BITS[format]:
        return widen_to_numpy(np.empty(0, array_dtype(value_dtype))).dtype.name
    row_length = shape[-1] if shape else 1
    if _BITS[format][value_dtype] == 4 and row_length % 2:  # A row must be whole bytes.
        return "float32"
    return value_dtype
