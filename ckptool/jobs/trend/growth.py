"""Tells the growth of a diverging tensor from that of one which is only learning.

No fixed ratio does, since a healthy bias may triple between two checkpoints. Healthy norms follow a power of the step,
so growth is held against that. docs/trend.md gives the rule in words, and the tests hold it to real runs.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

from msgspec import Struct

from ckptool.patterns import compile_lazily


class _Limit(NamedTuple):
    """A norm may grow by `factor` since any earlier checkpoint, or by the ratio of the steps to the `power`."""

    factor: float
    power: float


_USUAL_LIMIT = _Limit(2.5, 2)
_LONE_LIMIT = _Limit(1.75, 1.05)
"""For a weight of usual size, while the median matrix has changed by less than `_CALM_CHANGE`."""
_SMALL_LIMIT = _Limit(3, 3)
"""For a weight that began near zero, once its values are larger than the median matrix's were."""
_STATISTIC_LIMIT = _Limit(1000, 2)
"""For buffers and optimizer state, which jump about."""
_CALM_CHANGE = 1.03
_MIN_GROWTH = 1.01
"""A tensor has an alert only at a checkpoint that brought at least this growth."""

_MIN_INITIAL_RMS = 0.01
"""Random initialisation gives a matrix values of about this size, or larger."""
_MAX_STEP_FOR_ZERO = 100
"""No ratio can be taken to step 0, so it counts as a third of the next step, and at most as this one."""
_MAX_STEP = 10**12
"""A larger number is a time or a hash, and may not be exact as a float."""
_LORA_B_NAME = compile_lazily(r"lora[._](b|up)(?![a-z])", re.IGNORECASE)


class TensorNorm(Struct, gc=False):
    """The norm of one tensor at one checkpoint, with what the rule must know of the tensor."""

    l2: float
    elements: int
    is_matrix: bool
    """Whether it has at least two axes, unlike a bias or a norm's scale."""
    is_weight: bool

    @property
    def rms(self) -> float:
        return self.l2 / math.sqrt(self.elements)


class _Snapshot(Struct, gc=False):
    """The whole model at one checkpoint."""

    step: float
    matrix_rms: float
    """The root mean square of the values of the median matrix."""


class _Track(Struct, gc=False):
    """One tensor at each checkpoint so far."""

    started_small: bool
    peaks: list[float]
    """Its largest norm up to each checkpoint. A norm that only comes back to it has not grown."""
    snapshots: list[_Snapshot]


class GrowthRule:
    """The judge of one run's checkpoints, which it is given in order."""

    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._snapshots: list[_Snapshot] = []
        self.matrices = 0
        """How many matrices the latest checkpoint has."""
        self.matrix_rms = 0.0
        """The size of the values of its median matrix."""

    def find_rises(self, step: int | None, sizes: Mapping[str, TensorNorm]) -> dict[str, int]:
        """Take in the next checkpoint. For each diverging tensor, return how many of its latest norms show that."""
        weights = [size for size in sizes.values() if size.is_weight and 0 < size.l2 < math.inf]
        matrices = [size for size in weights if size.is_matrix] or weights
        self.matrices, self.matrix_rms = len(matrices), median_high([size.rms for size in matrices] or [0.0])
        snapshot = _Snapshot(self._infer_step(step), self.matrix_rms)
        self._snapshots.append(snapshot)
        rises = {}
        for name, size in sizes.items():
            track = self._tracks.get(name)
            if track is None:
                self._tracks[name] = _Track(_may_have_started_at_zero(name, size, snapshot), [size.l2], [snapshot])
                continue
            is_growing = 0 < _MIN_GROWTH * track.peaks[-1] <= size.l2
            track.peaks.append(max(track.peaks[-1], size.l2))
            track.snapshots.append(snapshot)
            if is_growing and (start := _find_outgrown_checkpoint(track, size)) is not None:
                rises[name] = _count_diverging_norms(track, start)
        return rises

    def _infer_step(self, step: int | None) -> float:
        """Return the step, or if it is unknown or counts afresh in each epoch, one that keeps the spacing."""
        latest = self._snapshots[-1].step if self._snapshots else -1.0
        if step is not None and latest < step < _MAX_STEP:
            return float(step)
        if not self._snapshots:
            return 1.0
        return latest + (latest - self._snapshots[-2].step if len(self._snapshots) > 1 else max(latest, 1.0))


def _may_have_started_at_zero(name: str, size: TensorNorm, first: _Snapshot) -> bool:
    """Return whether it is a LoRA B matrix, another small matrix, or a vector other than a norm's scale of ones."""
    usual_rms = max(first.matrix_rms, _MIN_INITIAL_RMS) if size.is_matrix else 1.0
    return size.rms < usual_rms / 2 or _LORA_B_NAME.search(name) is not None


def _find_outgrown_checkpoint(track: _Track, size: TensorNorm) -> int | None:
    """Return the position of the latest checkpoint since which a tensor has grown by more than its limit."""
    now = track.snapshots[-1]
    for place, (peak, then) in reversed(list(enumerate(zip(track.peaks[:-1], track.snapshots, strict=False)))):
        if not 0 < _LONE_LIMIT.factor * peak <= size.l2:
            continue
        if not size.is_weight:
            # A statistic has no usual size before its second checkpoint, and a single number is a counter.
            limit = _STATISTIC_LIMIT if place and size.elements > 1 and size.l2 > 1 else None
        elif track.started_small:
            is_large = size.elements > 1 and size.rms > max(then.matrix_rms, _MIN_INITIAL_RMS)
            limit = _SMALL_LIMIT if then.step and is_large else None
        else:
            is_calm = then.matrix_rms / _CALM_CHANGE < now.matrix_rms < then.matrix_rms * _CALM_CHANGE
            limit = _LONE_LIMIT if is_calm else _USUAL_LIMIT
        step_ratio = now.step / (then.step or min(track.snapshots[1].step / 3, _MAX_STEP_FOR_ZERO))
        if limit and size.l2 / peak >= max(limit.factor, step_ratio**limit.power):
            return place
    return None


def _count_diverging_norms(track: _Track, start: int) -> int:
    """Date a rise: go back from its steepest interval after `start`, over those that have a third of its growth."""
    growths = [math.log(after) - math.log(before) if before else 0.0 for before, after in pairwise(track.peaks)]
    onset = max(range(start, len(growths)), key=growths.__getitem__)
    least = growths[onset] / 3
    while onset and growths[onset - 1] >= least:
        onset -= 1
    # A rise that began late in an interval shows there only as a break from the one before.
    if onset > 1 and not track.started_small and growths[onset - 1] >= max(least / 3, 3 * growths[onset - 2]):
        onset -= 1
    return len(growths) - onset
