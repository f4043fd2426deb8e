"""Plans the tensors of an `export`: the name, dtype and shape that each gets. Nothing is read or written here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ckptool import notes
from ckptool.errors import SelectionError, UsageError, join_abridged
from ckptool.jobs.damage import counting_lost_tensors
from ckptool.jobs.export.model import ModelNames, find_model
from ckptool.jobs.export.request import Request
from ckptool.jobs.transposing import find_transposed
from ckptool.jobs.unused_options import require_used_excludes
from ckptool.jobs.writing import choose_cast
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Transposed
from ckptool.tensors.dtypes import DTYPES, array_dtype, widen_to_numpy
from ckptool.tensors.selection import Selection, Shape, parse_index, select, select_all
from ckptool.writers.writer import OutputTensor, Writer

_NOT_NUMBERS = ("string", "variant")
_WIDEST_DTYPE = "complex128"
_MAX_NAMES_IN_MESSAGE = 3


class PlannedTensor(Struct, kw_only=True):
    """One tensor of the output, and where its values come from."""

    name: str
    dtype: str
    shape: Shape
    nbytes: int
    selected: Selected
    """What it takes of the checkpoint, along the axes as they are stored."""
    readable: Tensor
    selection: Selection
    """What it takes of `readable`."""
    cast_to: str | None
    is_renamed: bool
    is_packed: bool
    """Whether two of its values are written to each byte."""
    file: str = ""
    """The path of its file within the output's folder, once the output is laid out."""
    prefix: str = ""
    """What that file leaves out of its name: the name of the pipeline's part."""

    def as_written(self) -> OutputTensor:
        return OutputTensor(self.name.removeprefix(self.prefix), self.dtype, self.shape, self.nbytes)


class _Match(NamedTuple):
    name: str
    """The name by which it was selected, before any rename."""
    tensor: Tensor
    index_text: str | None


def plan_tensors(checkpoint: Checkpoint, request: Request) -> list[PlannedTensor]:
    """Return the tensors to write, without their files. Whatever is sure to fail does so here."""
    writer = request.destination.writer
    strict = not request.keeps_old_plan
    if request.dtype and request.dtype not in writer.bits:
        raise UsageError(f"{writer.name} cannot hold {request.dtype}")
    with counting_lost_tensors(checkpoint):
        matches = _match_writable(checkpoint, request)
        new_names = request.renames.apply([match.name for match in matches], checkpoint.path, strict=strict)
        match_of_name = dict(zip(new_names, matches, strict=True))
        shapes = {name: match.tensor.shape for name, match in match_of_name.items()}
        transposed = find_transposed(request.transpose, shapes, checkpoint.path, strict=strict)
        plan = [
            _plan_tensor(name, match, request, checkpoint.path, is_transposed=name in transposed)
            for name, match in match_of_name.items()
        ]
    _note_widened(plan, writer)
    return plan


def _plan_tensor(name: str, match: _Match, request: Request, path: str, *, is_transposed: bool) -> PlannedTensor:
    writer = request.destination.writer
    if not writer.can_hold_name(name):
        hint = "Give it another with `rename=`."
        raise UsageError(f"{writer.name} cannot hold this name", path=path, tensor=name, hint=hint)
    tensor = match.tensor
    readable = Transposed(tensor) if is_transposed else tensor
    selection = _select(readable, match.index_text, path)
    stored_selection = Transposed.stored_selection(selection) if is_transposed else selection
    tensor.require_values(stored_selection)
    cast_to = choose_cast(tensor, request.dtype)
    dtype = _choose_written_dtype(_get_value_dtype(tensor, cast_to), selection.shape, writer)
    return PlannedTensor(
        name=name,
        dtype=dtype,
        shape=selection.shape,
        nbytes=selection.size * writer.bits[dtype] // 8,
        selected=Selected(tensor, stored_selection, match.index_text),
        readable=readable,
        selection=selection,
        cast_to=cast_to,
        is_renamed=name != match.name,
        is_packed=writer.bits[dtype] == 4,
    )


def _match_writable(checkpoint: Checkpoint, request: Request) -> list[_Match]:
    """Return each match of the selection once. What holds no numbers is left out, with a note."""
    writer = request.destination.writer
    names: Checkpoint | ModelNames = checkpoint
    if request.model:
        names = find_model(checkpoint, keeps_old_plan=request.keeps_old_plan)
    writable = []
    left_out = []
    for name, index in dict.fromkeys(request.selectors.match(names, strict=True)):
        tensor = names[name]
        is_too_wide = tensor.dtype == _WIDEST_DTYPE and _WIDEST_DTYPE not in writer.bits
        if is_too_wide and not request.keeps_old_plan:
            cause = f"{writer.name} cannot hold {tensor.dtype}"
            hint = "Write an .npz file, or leave it out with `exclude=`."
            raise UsageError(cause, path=checkpoint.path, tensor=tensor.name, hint=hint)
        if is_too_wide or tensor.dtype in _NOT_NUMBERS:
            left_out.append(f'"{tensor.name}" ({tensor.dtype})')
        else:
            writable.append(_Match(name, tensor, index))
    if left_out:
        listed = join_abridged(left_out, _MAX_NAMES_IN_MESSAGE)
        notes.note(f"{writer.name} cannot hold these, so they are left out: {listed}")
    if not writable:
        raise UsageError("the selection has no tensor to export", path=checkpoint.path)
    if not request.keeps_old_plan:
        require_used_excludes(request.selectors.exclude, names)
    return writable


def _select(readable: Tensor, index: str | None, path: str) -> Selection:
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


def _note_widened(plan: Sequence[PlannedTensor], writer: type[Writer]) -> None:
    widened = []
    for planned in plan:
        tensor = planned.selected.tensor
        if planned.dtype != _get_value_dtype(tensor, planned.cast_to):
            widened.append(f'"{tensor.name}" ({tensor.dtype} to {planned.dtype})')
    if widened:
        names = join_abridged(widened, _MAX_NAMES_IN_MESSAGE)
        notes.note(f"{writer.name} has no such dtype, so these are widened without loss: {names}")


def _choose_written_dtype(value_dtype: str, shape: Shape, writer: type[Writer]) -> str:
    """Return `value_dtype` if the format can hold it in that shape, and otherwise a wider one that loses nothing."""
    if value_dtype not in writer.bits:
        return widen_to_numpy(np.empty(0, array_dtype(value_dtype))).dtype.name
    row_length = shape[-1] if shape else 1
    if writer.bits[value_dtype] == 4 and row_length % 2:  # A row must be whole bytes.
        return "float32"
    return value_dtype
