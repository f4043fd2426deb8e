"""Plans the tensors of an `export`: the name, dtype and shape that each gets. No values are read here.

A quantized weight is written as its values, or copied as its stored codes. Codes mean nothing without their settings.
So unless the user asks for them, they go only into a folder, which gets the settings too, and only whole and under
their own names.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ckptool import notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.config import read_config
from ckptool.assembly.quantized.step import as_values, find_quantized_tensors
from ckptool.errors import NotFoundError, SelectionError, UnsupportedError, UsageError, join_abridged
from ckptool.jobs.export import old_plans
from ckptool.jobs.export.model import ModelNames, drop_torch_wrappers, find_model
from ckptool.jobs.export.request import Request
from ckptool.jobs.fit import list_shapes
from ckptool.jobs.renaming import find_transposed
from ckptool.jobs.warnings import counting_lost_tensors, require_used_excludes
from ckptool.jobs.writing import choose_cast
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Transposed
from ckptool.tensors.dtypes import CODE_DTYPES, DTYPES, array_dtype, widen_to_numpy
from ckptool.tensors.names import glob_matcher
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
    """The selected tensor, or a transposed view of it."""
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
    earlier: list[PlannedTensor] = []
    """The same tensor of each earlier step, if it is written as the mean of those and itself."""

    def as_written(self) -> OutputTensor:
        return OutputTensor(self.name.removeprefix(self.prefix), self.dtype, self.shape, self.nbytes)


class _Match(NamedTuple):
    name: str
    """The name by which it was selected, before any rename."""
    tensor: Tensor
    index_text: str | None


def may_copy_codes(request: Request) -> bool:
    """Return whether the arguments allow copying codes. If so, the checkpoint is first opened as it is stored."""
    changes_values = request.dtype or request.transpose or request.selectors.index or request.target.options.adapter
    return request.destination.is_folder and not changes_values and not request.renames.rules and not request.average


def plan_codes_or_values(checkpoint: Checkpoint, request: Request) -> tuple[Checkpoint, list[PlannedTensor]]:
    """Return the checkpoint as it is written, which is opened anew if its codes will not do, and the plan for it."""
    if checkpoint.source.shows_values:  # It was opened dequantized, as it is for any cast.
        return checkpoint, _plan_tensors(checkpoint, request)
    values = as_values(checkpoint.catalog())
    if not values.quantization:
        return checkpoint, _plan_tensors(checkpoint, request)
    if request.keeps_old_plan:
        plan = _plan_tensors(checkpoint, request)
        casts = [tensor.selected.tensor for tensor in plan if tensor.cast_to]
        old_plans.require_uncast_codes(values, [tensor.name for tensor in casts if tensor.dtype != request.dtype])
        return checkpoint, plan
    if request.dequantize is False:
        return checkpoint, _plan_demanded_codes(checkpoint, values, request)
    if codes := _plan_codes_if_they_fit(checkpoint, values, request):
        return checkpoint, codes
    source = replace(checkpoint.source, dequantize=True)
    dequantized = request.target.open_source(request.target.new_store(), source)
    return dequantized, _plan_tensors(dequantized, request)


def _plan_tensors(checkpoint: Checkpoint, request: Request) -> list[PlannedTensor]:
    """Return the tensors to write, without their files. Whatever is sure to fail does so here."""
    writer = request.destination.writer
    strict = not request.keeps_old_plan
    if request.dtype and request.dtype not in writer.bits:
        raise UsageError(f"{writer.name} cannot hold {request.dtype}")
    path = checkpoint.path  # It asks the file system, which is too slow to do for each tensor.
    with counting_lost_tensors(checkpoint):
        matches = _match_writable(checkpoint, request)
        new_names = request.renames.apply([match.name for match in matches], path, strict=strict)
        match_of_name = dict(zip(new_names, matches, strict=True))
        shapes = {name: match.tensor.shape for name, match in match_of_name.items()}
        transposed = find_transposed(request.transpose, shapes, path, strict=strict)
        plan = [
            _plan_tensor(name, match, request, path, is_transposed=name in transposed)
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
    selectors = request.selectors
    if request.model_only:
        names = find_model(checkpoint, keeps_old_plan=request.keeps_old_plan)
    excluded: set[str] = set()
    if request.implies_model:  # The user may know only the stored names, so `exclude` takes those too.
        of_stored = [glob for glob in selectors.exclude if any(map(glob_matcher(glob), checkpoint))]
        excluded = {name for glob in of_stored for name in filter(glob_matcher(glob), checkpoint)}
        selectors = replace(selectors, exclude=tuple(glob for glob in selectors.exclude if glob not in of_stored))
    writable = []
    left_out = []
    for name, index in dict.fromkeys(selectors.match(names, strict=True)):
        tensor = names[name]
        if tensor.name in excluded:
            continue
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
        require_used_excludes(selectors.exclude, names)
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


def _plan_demanded_codes(stored: Checkpoint, values: Catalog, request: Request) -> list[PlannedTensor]:
    if request.average:
        cause = "`average=` would average its codes and scales as if they were weights"
        raise UsageError(cause, path=stored.path, hint="Leave out `dequantize=False`.")
    if request.dtype:
        cause = "`dtype=` would cast its codes and scales as if they were weights"
        raise UsageError(cause, path=stored.path, hint="Leave out `dequantize=False`, or `dtype=`.")
    plan = _plan_tensors(stored, request)
    if request.destination.is_folder and (misfit := _explain_misfit(values, plan, request)):
        hint = "Leave out `dequantize=False` to write values, or write the codes to a file."
        raise UsageError(f"the folder's codes and settings would not fit: {misfit}", path=stored.path, hint=hint)
    return plan


def _plan_codes_if_they_fit(stored: Checkpoint, values: Catalog, request: Request) -> list[PlannedTensor] | None:
    try:
        plan = _plan_tensors(stored, request)
    except (NotFoundError, UsageError):  # The selection may name weights that are stored under other names.
        return None
    except UnsupportedError:  # A pickled subclass of torch's tensor can be written only as its values.
        return None
    fits = not _explain_misfit(values, plan, request) and _takes_the_selected_weights(values, plan, request)
    return plan if fits else None


def _explain_misfit(catalog: Catalog, plan: Sequence[PlannedTensor], request: Request) -> str | None:
    """Return why the planned codes would no longer fit their settings, or None if they would.

    `catalog` shows the checkpoint as values, and `plan` is of the stored tensors.
    """
    weight_of_name = _find_weights(catalog)
    taken = {tensor.selected.tensor.name for tensor in plan}
    taken_weights = {weight_of_name[name] for name in taken if name in weight_of_name}
    if not taken_weights:
        return None
    method = catalog.quantization
    tables = [table for table in catalog.tables if table.format == "safetensors"]
    is_declared = any(table.scaled_codes for table in catalog.tables)
    if is_declared or method == "gguf" or (method == "torchao" and not tables):
        return "the settings of its codes are part of its file"
    keys = [key for table in tables for key in table.read_metadata()]
    if not request.keeps_metadata and (method == "torchao" or any("quantization" in key for key in keys)):
        return "the settings of its codes are in its metadata"
    if not _has_settings_beside(catalog, taken_weights):
        return "no config.json beside the weights says how they are quantized"
    for name, weight in weight_of_name.items():
        if weight in taken_weights and name not in taken and name in catalog.stored_parts:
            return f'"{weight}" would lack "{name}"'
    for tensor in plan:
        stored = tensor.selected.tensor
        if stored.name in weight_of_name and (tensor.readable is not stored or tensor.selected.index is not None):
            return f'"{stored.name}" would be sliced or transposed'
        if tensor.is_renamed:  # Settings name layers, the ones that are not quantized too.
            return f'"{stored.name}" would be renamed'
    return None


def _has_settings_beside(catalog: Catalog, weights: Collection[str]) -> bool:
    """Return whether the folder gets side files with the settings of these weights, which loaders need."""
    if catalog.parts:
        parts = {weight.partition(".")[0] for weight in weights}
        return all(read_config(catalog.parts[part]).settings for part in parts)
    is_one_model = catalog.is_joined or len({os.path.dirname(shard.file.path) for shard in catalog.shards}) == 1
    return is_one_model and bool(read_config(catalog).settings)


def _takes_the_selected_weights(catalog: Catalog, plan: Sequence[PlannedTensor], request: Request) -> bool:
    """Return whether the plan has codes, and those of just the weights that the selection means by their own names.

    It need not: `*.weight` matches none of GPTQ's stored names.
    """
    weight_of_name = _find_weights(catalog)
    taken = {weight_of_name.get(tensor.selected.tensor.name) for tensor in plan} - {None}
    prefix = drop_torch_wrappers(plan[0].selected.tensor.name).removesuffix(plan[0].name) if request.model_only else ""
    weights = {}
    for weight in set(weight_of_name.values()):
        name = drop_torch_wrappers(weight) if request.model_only else weight
        if name.startswith(prefix):
            weights[name.removeprefix(prefix)] = weight
    return bool(taken) and taken == {weights[name] for name in request.selectors.would_match(catalog, weights)}


def list_value_shapes(catalog: Catalog, plan: Sequence[PlannedTensor]) -> dict[str, Shape | None]:
    """Return the tensors as a loader will see them, to which copied codes and scales are one weight."""
    weight_of_name = {} if catalog.quantization else _find_weights(as_values(catalog))
    weight_shapes = list_shapes(catalog) if weight_of_name else {}
    shapes: dict[str, Shape | None] = {}
    for tensor in plan:
        name, stored_name = tensor.as_written().name, tensor.selected.tensor.name
        if weight := weight_of_name.get(stored_name):
            shared = weight.rfind(".") + 1  # They differ only in what follows the module's name.
            shapes[name.removesuffix(stored_name[shared:]) + weight[shared:]] = weight_shapes.get(weight)
        else:
            shapes[name] = None if tensor.dtype in CODE_DTYPES else tensor.shape
    return shapes


def _find_weights(catalog: Catalog) -> dict[str, str]:
    """Return the quantized weight to which each stored tensor belongs, be it a scale of the layer's activations."""
    weight_of_name = find_quantized_tensors(catalog)
    for name in catalog.stored_parts:
        if (weight := f"{name.rpartition('.')[0]}.weight") in weight_of_name:
            weight_of_name.setdefault(name, weight)
    return weight_of_name
