"""Tells apart the tensors of two TFLite models whose names differ only in the converter's counter.

Of several tensors that would have one name, the converter calls the later ones `NAME1`, `NAME2` and so on, in an order
that changes from one conversion to the next. So within such a family, equal names say nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from ckptool.errors import skipping_bad_input
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.tensor import Tensor
from ckptool.tensors.dtypes import Array
from ckptool.tensors.names import group_by, number_duplicate_names

_COUNTER = compile_lazily(r"(?<=[A-Za-z])\d+$")
_SAMPLED_VALUES = 64


def renumber(a: Checkpoint, b: Checkpoint) -> dict[str, str]:
    """Return B's names, each under that of the nearest tensor of its family and shape in A, or under a free one."""

    def find_family(name: str) -> str:
        stem = _COUNTER.sub("", name)
        return stem if stem in a or stem in b else name

    groups_a, groups_b = (
        group_by(side.values(), lambda tensor: (find_family(tensor.name), tensor.shape)) for side in (a, b)
    )
    paired: dict[str, str] = {}
    for key, tensors in groups_a.items():
        paired.update(_pair_nearest(tensors, groups_b.get(key, [])))
    taken = set(paired.values())
    others = [(name, name) for name in (*b, *b.lost) if name not in taken]
    return number_duplicate_names([*paired.items(), *others])[0]


def _pair_nearest(tensors_a: Sequence[Tensor], tensors_b: Sequence[Tensor]) -> Iterator[tuple[str, str]]:
    """Yield pairs of names, the nearest in value first. Among equally near ones, equal names come first."""
    if len(tensors_a) * len(tensors_b) <= 1:
        yield from ((one.name, other.name) for one, other in product(tensors_a, tensors_b))
        return
    samples_b = np.array([_read_sample(tensor) for tensor in tensors_b])
    distances = np.array([np.abs(samples_b - _read_sample(tensor)).sum(axis=1) for tensor in tensors_a])
    are_unlike = np.not_equal.outer(
        *(np.array([each.name for each in side], object) for side in (tensors_a, tensors_b))
    )
    free_a, free_b = dict(enumerate(tensors_a)), dict(enumerate(tensors_b))
    for position in np.lexsort((are_unlike.reshape(-1), distances.reshape(-1))).tolist():
        row, column = divmod(position, len(tensors_b))
        if row in free_a and column in free_b:
            yield free_a.pop(row).name, free_b.pop(column).name


def _read_sample(tensor: Tensor) -> Array:
    """Return the first values of a tensor. They are zeros if it has no numbers to give, which comparing it reports."""
    sample = np.zeros(_SAMPLED_VALUES)
    index: list[slice] = []
    count = 1
    for size in reversed(tensor.shape):
        length = min(size, _SAMPLED_VALUES // max(1, count))
        index.insert(0, slice(length))
        count *= length
    if tensor.dtype != "string":
        with skipping_bad_input():
            sample[:count] = np.clip(np.nan_to_num(tensor.read(tuple(index)).real.astype(float)), -1e30, 1e30).flat
    return sample
