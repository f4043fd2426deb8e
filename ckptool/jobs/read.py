"""`read` streams the values of some selections, in the output format that the caller hands over.

A terminal gets a preview instead: all the values of a small selection, and the corners of a large one.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from types import EllipsisType
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from ckptool.discovery.model_options import ModelOptions
from ckptool.jobs.selections import estimate_bytes, make_work_unit, select_readable, start_shared_checks
from ckptool.jobs.writing import Conversion, WritingFold, choose_cast
from ckptool.kernels.casting import parse_target_dtype
from ckptool.pipeline import inputs
from ckptool.pipeline.engine import Engine, Run, start_job
from ckptool.pipeline.output import open_output
from ckptool.pipeline.records import Record
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import CheckpointLike, Target
from ckptool.storage import pathnames
from ckptool.storage.outputs.stream import refuse_overwriting
from ckptool.storage.urls import name_output
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Selection, Shape, region_shape

_TEXT_BLOCK_DIVISOR = 32
"""Text takes many times the memory of its values, so it is made from blocks that are this much smaller."""

_MAX_UNABRIDGED_VALUES = 1000


class OutputSelection(Struct, frozen=True):
    """One selection of a `read`, as its output describes it."""

    name: str
    index: str | None
    """The index as the user wrote it, or None for a whole tensor."""
    shape: Shape
    dtype: str
    """The dtype that the output names."""
    value_dtype: str
    """The dtype of the values that the encoder is given, after any cast."""


class ValueEncoder(Protocol):
    """Turns the records of one `read` into bytes."""

    def encode(self, record: Record, values: Array) -> Sequence[bytes | memoryview]:
        """Return the bytes for a record with these values. They may depend on no earlier record."""


class ValueFormat(Protocol):
    """An output format of `read`, such as CSV."""

    name: str
    is_binary: bool

    def __call__(self, selections: Sequence[OutputSelection], checkpoint_path: str) -> ValueEncoder:
        """Return an encoder for the selections, or raise `UsageError` if the format cannot hold them."""


class Preview(NamedTuple):
    """The values that are shown of one selection."""

    selection: OutputSelection
    is_shown: Array
    """A mask in the preview's shape. An abridged axis has one position in its middle that stands for the rest."""
    values: Array
    """The values where `is_shown` is true, flat and in C order."""


class _AxisPart(NamedTuple):
    """A range of the tensor's indices along one axis, and where it goes in the preview."""

    indices: range
    place: slice


def write_values(
    target: Target,
    selectors: Selectors,
    output: str | os.PathLike[str] | BinaryIO,
    *,
    value_format: ValueFormat,
    dtype: str | None,
    verify: bool,
    force: bool,
    run: Run | None,
) -> None:
    """Do the work of `ckptool.read`, which describes the arguments."""
    destination = name_output(output) if isinstance(output, str | os.PathLike) else output
    path = destination if isinstance(destination, str) else None
    dtype = parse_target_dtype(dtype) if dtype else None
    if path:
        refuse_overwriting(path, state=run.state if run else None)
    job = {
        "command": "read",
        "checkpoint": target,
        "selection": selectors,
        "format": value_format.name,
        "dtype": dtype,
        "verify": verify,
        "output": pathnames.absolute(path) if path else path,
    }
    with start_job(run, job) as engine:
        opened = inputs.open_pinned(engine.journal, "input", target, selectors.wanted_names)
        if path:
            refuse_overwriting(path, inputs=opened.iter_protected_files())
        selections = select_readable(opened, selectors)
        casts = [choose_cast(selected.tensor, dtype) for selected in selections]
        descriptions = [_describe_output(*pair) for pair in zip(selections, casts, strict=True)]
        encoder = value_format(descriptions, opened.path)
        checks = start_shared_checks(engine, "checksums", opened, selections, verify=verify)
        engine.progress.total_bytes = estimate_bytes(selections)

        with open_output(destination, engine.journal, force=force) as sink:
            # A stream's note gives the byte at which it resumes, and scripts read that as the last word on stderr.
            engine.logs_resuming = sink.is_staged
            conversions = [Conversion(each.tensor, cast) for each, cast in zip(selections, casts, strict=True)]
            fold = WritingFold(sink, encoder.encode, conversions)
            fold.verify = verify
            fold.block_divisor = 1 if value_format.is_binary else _TEXT_BLOCK_DIVISOR
            engine.fold_or_raise("read", fold, [make_work_unit(selected) for selected in selections])
            checks.finish_or_raise()
            inputs.require_local_files_unchanged(opened)


def iter_previews(
    checkpoint: CheckpointLike,
    select: str | Iterable[str],
    *,
    exclude: str | Iterable[str] = (),
    index: str | None = None,
    dtype: str | None,
    verify: bool,
    role: str | Iterable[str] = (),
    join: Mapping[str, int] | None,
    dequantize: bool | None,
    adapter: str | None,
    adapter_scale: float = 1.0,
) -> Iterator[Preview]:
    """Yield a preview of each selection, reading only the values that it shows. The keywords are those of `read`."""
    options = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
    target = Target(checkpoint, options)
    selectors = Selectors.of(select, exclude, index, role)
    dtype = parse_target_dtype(dtype) if dtype else None
    opened = target.open(selectors.wanted_names)
    opened.tell_notes()
    selections = select_readable(opened, selectors)
    engine = Engine(Run())
    shown_in_full = [selected for selected in selections if selected.selection.size <= _MAX_UNABRIDGED_VALUES]
    checks = start_shared_checks(engine, "checksums", opened, shown_in_full, verify=verify)
    for selected in selections:
        with engine.read_context.in_use():
            preview = _read_preview(selected, choose_cast(selected.tensor, dtype), verify)
        yield preview
    checks.finish_or_raise()


def _describe_output(selected: Selected, cast_to: str | None) -> OutputSelection:
    """Describe a selection as it is written, after a cast to the dtype `cast_to` if that is given."""
    tensor = selected.tensor
    return OutputSelection(
        name=tensor.name,
        index=selected.index,
        shape=selected.selection.shape,
        dtype=cast_to or tensor.entry.reads_as or tensor.dtype,
        value_dtype=str(cast_to or tensor.value_dtype),
    )


def _read_preview(selected: Selected, cast_to: str | None, verify: bool) -> Preview:
    selection = selected.selection
    description = _describe_output(selected, cast_to)
    if not selection.size:
        return Preview(description, np.zeros(selection.shape, bool), np.empty(0))

    edge = _count_edge_values(selection)
    max_length = 2 * edge + 1
    is_shown = np.zeros([min(len(axis), max_length) for axis in selection.region], bool)
    corners: list[tuple[tuple[slice | EllipsisType, ...], Array]] = []
    for parts in product(*[_split_axis(axis, edge) for axis in selection.region]):
        region = tuple(part.indices for part in parts)
        values = selected.tensor.read(tuple(_range_to_slice(axis) for axis in region), verify=verify)
        if cast_to:
            values = Conversion(selected.tensor, cast_to).apply(values)
        # With the ellipsis, a scalar's place is an array too, and is filled as any other.
        place: tuple[slice | EllipsisType, ...] = (*[part.place for part in parts], ...)
        corners.append((place, values.reshape(region_shape(region))))

    joined = np.zeros(is_shown.shape, values.dtype)
    for place, values in corners:
        joined[place] = values
        is_shown[place] = True
    preview_shape = [min(size, max_length) for size in selection.shape]
    return Preview(description, is_shown.reshape(preview_shape), joined[is_shown])


def _count_edge_values(selection: Selection) -> int:
    """Return how many values to show at each end of an axis."""
    if selection.size <= _MAX_UNABRIDGED_VALUES:
        return _MAX_UNABRIDGED_VALUES
    long_axes = sum(len(axis) > 2 for axis in selection.region)
    return 3 if long_axes <= 3 else 1


def _split_axis(axis: range, edge: int) -> list[_AxisPart]:
    """Return a short axis whole, and the two ends of a long one."""
    if len(axis) <= 2 * edge + 1:
        return [_AxisPart(axis, slice(None))]
    return [_AxisPart(axis[:edge], slice(edge)), _AxisPart(axis[-edge:], slice(-edge, None))]


def _range_to_slice(indices: range) -> slice:
    # A range that descends to 0 has a negative stop, which a slice would count from the end.
    stop = indices.stop if indices.stop >= 0 else None
    return slice(indices.start, stop, indices.step)
