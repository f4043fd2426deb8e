"""Writes values for `read` and `export`: each block is cast if that is asked for, encoded, and appended in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.adapters.pieces import MergedPiece
from ckptool.errors import UsageError
from ckptool.kernels.casting import KindChanges, are_finite, cast_floats, find_largest
from ckptool.kernels.reordering import make_contiguous
from ckptool.patterns import compile_lazily
from ckptool.pipeline.encoding import Count
from ckptool.pipeline.output import JournaledOutput
from ckptool.pipeline.records import Fold, Record
from ckptool.reader.tensor import Tensor
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype

_MASK_NAME = compile_lazily(r"(mask|masked_bias|mask_value|(attn|attention|causal|logits)[._]bias)$")

Encode: TypeAlias = Callable[[Record, Array], Sequence[bytes | memoryview]]
"""A function that returns the bytes for one record, given its values. They may depend on no earlier record."""


class Written(Struct, frozen=True, gc=False):
    """How many bytes of one work unit have been written. States save these fields."""

    nbytes: Count = 0


def choose_cast(tensor: Tensor, dtype: str | None) -> str | None:
    """Return `dtype` if it applies to `tensor`, and otherwise None. Only floating-point values are cast."""
    return dtype if tensor.value_dtype and DTYPES[tensor.value_dtype].kind == "float" else None


class Conversion:
    """The cast of one tensor's values on their way out, and the check that they are still numbers."""

    def __init__(self, tensor: Tensor, cast_to: str | None) -> None:
        self._tensor = tensor
        self._cast_to = cast_to

    def apply(self, values: Array) -> Array:
        """Return the values to write. Raise if an adapter or the cast has made a NaN or an infinity."""
        if self._is_merged and not are_finite(values) and not self._is_mask:
            cause = "with the adapter merged in, it has NaN or infinite values"
            raise self._error(cause, hint="`ckptool scan` of the adapter and of the base shows if either has some.")
        if self._cast_to is None:
            return values
        result, changes = cast_floats(values, self._cast_to)
        if changes and changes.overflowed and self._is_mask:
            # A mask's huge negative number means "as low as possible", which each dtype spells in its own way.
            lowest = -find_largest(array_dtype(self._cast_to))
            wide = values.astype(np.float64)
            result, changes = cast_floats(np.where(np.isfinite(wide) & (wide < lowest), lowest, wide), self._cast_to)
        if changes:
            self._require_same_kinds(changes)
        return result

    def _require_same_kinds(self, changes: KindChanges) -> None:
        """Raise if the cast has made any value finite, infinite or NaN that was not."""
        hint = "Choose a wider `dtype=`, or leave the tensor out."
        if changes.overflowed and self._cast_to:
            largest = find_largest(array_dtype(self._cast_to))
            raise self._error(f"finite values overflow {self._cast_to}, whose largest is {largest:g}", hint)
        if changes.infinities_made_nan or changes.nonfinite_made_finite:
            raise self._error(f"it has infinite values, and {self._cast_to} has no infinity", hint)

    @property
    def _is_merged(self) -> bool:
        pieces = self._tensor.entry.pieces
        return len(pieces) == 1 and isinstance(pieces[0], MergedPiece)

    @property
    def _is_mask(self) -> bool:
        name = self._tensor.name
        # A bias with one axis is a layer's own, whatever the layer is called.
        return _MASK_NAME.search(name) is not None and not (name.endswith(".bias") and self._tensor.ndim == 1)

    def _error(self, cause: str, hint: str) -> UsageError:
        return UsageError(cause, path=self._tensor.entry.pieces[0].file, tensor=self._tensor.name, hint=hint)


class WritingFold(Fold[Written, Written]):
    """Casts and encodes each record on the thread that read it, and writes the bytes in order."""

    partial_type = Written
    result_type = Written

    def __init__(self, output: JournaledOutput, encode: Encode, conversions: Sequence[Conversion]) -> None:
        """`conversions` has one for each work unit."""
        self._output = output
        self._encode = encode
        self._conversions = conversions
        self._position = 0

    def resume(self, results: Sequence[Written], partial: Written | None) -> None:
        begun = [*results, partial] if partial else results
        self._position = sum(written.nbytes for written in begun)

    def transform(self, records: list[Record]) -> list[Sequence[bytes | memoryview]]:
        encoded = []
        for record in records:
            # Values that will be packed come as a list of arrays.
            values: Any = record.value if isinstance(record.value, list) else make_contiguous(record.value)
            encoded.append(self._encode(record, self._conversions[record.work].apply(values)))
        return encoded

    def merge(self, partial: Written | None, record: Record) -> Written:
        start = self._position
        for part in record.value:
            self._output.write(self._position, part)
            self._position += len(part)
        nbytes = self._position - start
        return Written(nbytes=nbytes) if partial is None else replace(partial, nbytes=partial.nbytes + nbytes)

    def finish(self, work: int, partial: Written) -> Written:
        return partial
