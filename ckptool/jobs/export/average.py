"""Makes one plan of the plans for several steps, in which each tensor of floats reads as the mean of the steps'.

Each step is planned as if it were exported alone, so only what is written must agree, and by the names that it gets.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from ckptool.errors import UsageError
from ckptool.jobs.export.plan import PlannedTensor
from ckptool.jobs.export.series import have_same_values
from ckptool.kernels.averaging import average_blocks, average_huge_blocks, choose_sum_dtype
from ckptool.patterns import compile_lazily
from ckptool.reader.blocks import Block, ChecksumProgress, Order
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Paired
from ckptool.storage.store import Extent
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype
from ckptool.tensors.selection import Region, Selection, region_shape

_LOCAL_BLOCK_DIVISOR = 16
"""A block has a value for each so many bytes of a usual block, so that its sum stays in the processor's cache."""
_REMOTE_BLOCK_DIVISOR = 8
_MAX_READ_AHEAD_BYTES = 16 * 1024 * 1024
_ADAPTER_FACTOR = compile_lazily(
    r"(^|[._/])(lora[._](embedding_)?(a|b|down|up)|hada_w[12]_[ab]|lokr_w[12])([._/]|$)", re.I
)


def plan_mean(plans: Sequence[Sequence[PlannedTensor]], paths: Sequence[str], *, is_one_run: bool) -> None:
    """Have the last of the plans write the mean of all, or raise if they do not agree. Each is of one of `paths`."""
    latest = {tensor.name: tensor for tensor in plans[-1]}
    for plan, path in zip(plans[:-1], paths, strict=False):
        earlier = {tensor.name: tensor for tensor in plan}
        for name in latest | earlier:
            if cause := _explain_difference(earlier.get(name), latest.get(name), paths[-1]):
                tensor = (latest.get(name) or earlier[name]).readable
                raise UsageError(cause, path=path, tensor=name, hint=_advise(tensor))
            if _get_kind(latest[name]) in ("float", "complex"):
                latest[name].earlier.append(earlier[name])
    for planned in latest.values():
        if planned.earlier:
            _require_meaningful_mean(planned, paths[-1], is_one_run=is_one_run)
            if _get_kind(planned) == "float":
                planned.cast_to = planned.cast_to or planned.readable.value_dtype


def is_mean_of_factors(planned: PlannedTensor) -> bool:
    """Return whether it is written as the mean of one of the matrices whose product is an adapter's update."""
    is_float_mean = bool(planned.earlier) and _get_kind(planned) == "float"
    return is_float_mean and _ADAPTER_FACTOR.search(planned.selected.tensor.name) is not None


def _get_kind(planned: PlannedTensor) -> str:
    return DTYPES[str(planned.readable.value_dtype)].kind


def _explain_difference(earlier: PlannedTensor | None, latest: PlannedTensor | None, latest_path: str) -> str | None:
    if earlier is None:
        return f"this step lacks it, and {latest_path} has it"
    if latest is None:
        return f"this step has it, and {latest_path} lacks it"
    if earlier.readable.shape != latest.readable.shape:
        return f"its shape is {list(earlier.readable.shape)}, and in {latest_path} {list(latest.readable.shape)}"
    if _get_kind(earlier) != _get_kind(latest):
        return f"it is {earlier.readable.dtype}, and in {latest_path} {latest.readable.dtype}"
    return None


def _advise(tensor: Tensor) -> str:
    if tensor.role in ("optimizer", "trainer"):
        return f"It is the {tensor.role}'s. `model=True` averages the model alone."
    return "Leave it out with `exclude=`, or give a pattern that matches other steps."


def _require_meaningful_mean(planned: PlannedTensor, path: str, *, is_one_run: bool) -> None:
    if planned.is_packed:
        cause = f"{planned.dtype} is too coarse to hold a mean"
        raise UsageError(cause, path=path, tensor=planned.name, hint="Give a wider `dtype=`.")
    tensor = planned.selected.tensor
    # The product of the factors' means differs from the mean of the updates by the factors' covariance. That is small
    # for the steps of one run, which lie close together, and as large as the updates for runs that began apart.
    if is_one_run or not is_mean_of_factors(planned):
        return
    if not all(have_same_values(tensor, other.selected.tensor) for other in planned.earlier):
        cause = "it is a factor of an adapter, and the mean of several runs' factors does not give their mean update"
        hint = "Export the base with `adapter=` for each, as merged/NAME/, and average 'merged/*'."
        raise UsageError(cause, path=path, tensor=tensor.name, hint=hint)


class Averaged(Paired):
    """One tensor of several steps, read as their mean. That has the sum's dtype until the export casts it."""

    def __init__(self, planned: PlannedTensor) -> None:
        super().__init__(*(each.readable for each in (*planned.earlier, planned)))
        self._latest = planned.readable
        dtypes = {str(tensor.value_dtype) for tensor in self._tensors}
        self._sum_dtype = choose_sum_dtype(dtypes, planned.dtype, len(self._tensors))

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        is_remote = any(store.is_remote for store in self._latest.stores)
        block_values = max(1, block_bytes // (_REMOTE_BLOCK_DIVISOR if is_remote else _LOCAL_BLOCK_DIVISOR))
        sequential = any(piece.sequential for tensor in self._tensors for piece in tensor.entry.pieces)
        for block in self._latest.iter_blocks(selection, "c", self._latest.estimate_bytes(block_values), first):
            yield Block(block.region, self.estimate_bytes(prod(region_shape(block.region))), block.last, sequential)

    def locate(self, region: Region) -> Sequence[Extent]:
        is_small = self.estimate_bytes(prod(region_shape(region))) <= _MAX_READ_AHEAD_BYTES
        return super().locate(region) if is_small else ()

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        count = len(self._tensors)
        progress: list[ChecksumProgress] = []
        mean = average_blocks(self._iter_sides(selection, region, verify, progress), count, self._sum_dtype)
        if not np.isfinite(mean).all():  # This is rare, so the steps are read again to find the cause.
            blocks = self._iter_sides(selection, region, verify, [])
            mean = average_huge_blocks(self._require_numbers(blocks), count, self._sum_dtype)
        if mean.dtype.kind == "c":  # No cast applies to these.
            mean = mean.astype(array_dtype(str(self._latest.value_dtype)))
        return mean, progress

    def _require_numbers(self, blocks: Iterator[Array]) -> Iterator[Array]:
        """Yield the blocks. Raise for a NaN, and for an infinity unless each step has it, as it has those of a mask."""
        first_infinities = None
        for tensor, block in zip(self._tensors, blocks, strict=True):
            values = block.astype(np.result_type(self._sum_dtype, np.float64))
            if np.isnan(values).any():
                raise _make_value_error(tensor, "NaN values")
            infinities = np.where(np.isinf(values), values, 0)
            if first_infinities is None:
                first_infinities = infinities
            if (differs := infinities != first_infinities).any():
                culprit = tensor if np.isinf(values[differs]).any() else self._tensors[0]
                raise _make_value_error(culprit, "infinite values where another has not")
            yield values


def _make_value_error(tensor: Tensor, what: str) -> UsageError:
    path = tensor.entry.pieces[0].file
    return UsageError(
        f"this step has {what}, which would spoil the mean", path=path, tensor=tensor.name, hint=_advise(tensor)
    )
