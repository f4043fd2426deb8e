"""`read` streams the values of some selections, in the output format that the caller hands over."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import BinaryIO, Protocol

from msgspec import Struct

from ckptool.jobs.selections import estimate_bytes, make_work_unit, select_readable, start_shared_checks
from ckptool.jobs.writing import Conversion, WritingFold, choose_cast
from ckptool.kernels.casting import parse_target_dtype
from ckptool.pipeline import inputs
from ckptool.pipeline.engine import start_job
from ckptool.pipeline.output import open_output
from ckptool.pipeline.records import Record
from ckptool.pipeline.run import Run
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import Target
from ckptool.storage import pathnames
from ckptool.storage.outputs.overwriting import refuse_overwriting
from ckptool.storage.urls import name_output
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Shape

_TEXT_BLOCK_DIVISOR = 32
"""Text takes many times the memory of its values, so it is made from blocks that are this much smaller."""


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
            refuse_overwriting(path, inputs=opened.iter_files())
        selections = select_readable(opened, selectors)
        casts = [choose_cast(selected.tensor, dtype) for selected in selections]
        descriptions = [describe_output(*pair) for pair in zip(selections, casts, strict=True)]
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


def describe_output(selected: Selected, cast_to: str | None) -> OutputSelection:
    """Describe a selection as it is written, after a cast to the dtype `cast_to` if that is given."""
    tensor = selected.tensor
    return OutputSelection(
        name=tensor.name,
        index=selected.index,
        shape=selected.selection.shape,
        dtype=cast_to or tensor.entry.reads_as or tensor.dtype,
        value_dtype=str(cast_to or tensor.value_dtype),
    )
