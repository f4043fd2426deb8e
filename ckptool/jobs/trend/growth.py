"""Tells the rise of a diverging weight from that of a weight which is only learning.

No fixed ratio does, since a healthy bias may triple between two checkpoints. A rise is therefore held against the run's
age, the weight's own earlier pace, and the model's median matrix. docs/trend.md gives the rule in words, and the tests
hold its figures to the real runs in `fixtures/runs`.

A *rise* is the ratio of a norm to an earlier one. A *pace* is a norm's change in one step, and the *pace ratio* is its
real change over what its earlier pace predicts. A weight's *lead* is the logarithm of its rise over that of the median
matrix's. `GrowthRule` keeps the norms of all tensors, and `_WeightHistory` judges one weight that rises.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from statistics import median_high, median_low

from msgspec import Struct

_MIN_RISE = 1.5
"""A rise counts once the norm is this many times its earlier peak."""
_MIN_SMALL_RISE = 3.0
"""The norm of a weight that started near zero wanders more, and must rise this many times."""
_MIN_INITIAL_RMS = 0.01
"""Random initialisation gives a matrix values of about this size, or larger."""

_CLEAR_GROWTH = 1.1
"""Growth of this size is part of a rise, however much faster the next interval is."""
_PACE_INTERVALS = 4
"""A weight's pace is its fastest change in this many intervals."""
_USUAL_POWER = 1.5
"""A rise is fast if it outpaces this power of the step."""
_MAX_POWER = 3.0
"""Even under a warm-up, a healthy norm or its pace grows with at most this power of the step."""
_MAX_HEALTHY_RISE = 50.0
"""No weight that began at its usual size grows this many times, at any age of the run."""
_SMALL_START_ALLOWANCE = 10.0
"""A weight that started near zero may rise this many times more than `_MAX_POWER` allows."""
_MAX_SIZE_FOR_ALLOWANCE = 10.0
"""It loses that allowance once its values are this many times those of the median matrix."""

_BREAK_PACE_RATIO = 2.0
"""Above this ratio, a weight has broken from its pace. That condemns a fast rise with a clear lead."""
_SHARP_PACE_RATIO = 10.0
"""Above this ratio, a fast rise is unhealthy whatever the other weights do."""
_SLOW_RISE_PACE_RATIO = 50.0
"""A rise that is not fast must pass this ratio, and have a lone lead too."""
_CLEAR_LEAD = 10.0
"""With this lead, a weight outgrows the others."""
_LONE_LEAD = 50.0
"""With this lead, the median matrix hardly moves by comparison."""

_LONE_RISE = 5.0
"""While the median matrix hardly moves, no healthy weight grows this many times."""
_EXPONENTIAL_RISE = 2.5
"""A healthy weight that outgrows the others has slowed down by the time that it has grown this many times."""
_EXPONENTIAL_RISE_WITHOUT_LEAD = 10.0
"""The same limit for a weight that grows along with the others."""
_STEADY_INTERVALS = 3
_STEADY_SHARE = 0.9
"""Growth is exponential if, after that many intervals, its rate is still this share of its median rate."""
_NOISE_SIZE = 0.25
"""Values below this share of the median matrix's jump about, and do no harm."""

_MIN_GROWTH = 1.01
"""A rise lasts for as long as each checkpoint brings at least this growth."""
_LASTING_GROWTH = 1.1
"""A weight that has an alert keeps it while it grows by this much."""
_MAX_STEP = 10**12
"""A larger number is a time or a hash, and may not be exact as a float."""
_LORA_B_NAME = re.compile(r"lora[._](b|up)(?![a-z])", re.IGNORECASE)
_STATISTIC_GROWTH = 2.0
_STATISTIC_RISE = 1000.0
"""Running statistics and optimizer state jump about, so only a rise of this size counts."""


class TensorNorm(Struct, gc=False):
    """The norm of one tensor at one checkpoint, with what the rule must know of the tensor."""

    l2: float
    elements: int
    is_matrix: bool
    """Whether it has at least two axes, unlike a bias or a norm's scale."""
    is_weight: bool


class _ModelSnapshot(Struct, gc=False):
    """The figures of the whole model at one checkpoint, against which one weight is held."""

    step: float
    matrix_rms: float
    """The root mean square of the values of the median matrix."""
    matrix_log_rise: float
    """How far the logarithm of the median matrix's norm has moved, up or down, since the first checkpoint."""


class _Track(Struct, gc=False):
    """The norms of one tensor so far, and the state of its present rise."""

    started_small: bool
    norms: list[float]
    snapshots: list[_ModelSnapshot]
    """The snapshot of the model at each norm."""
    rise_start: int = 0
    """The position of the norm after which every checkpoint has brought growth."""
    is_diverging: bool = False
    has_been_fast: bool = False
    """Whether any interval of the present rise was fast."""


class GrowthRule:
    """The judge of one run's checkpoints, which it is given in order."""

    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._snapshots: list[_ModelSnapshot] = []

    def find_rises(self, step: int | None, sizes: Mapping[str, TensorNorm]) -> dict[str, int]:
        """Take in the next checkpoint. For each diverging tensor, return how many of its latest norms show that."""
        snapshot = self._take_snapshot(step, sizes)
        self._snapshots.append(snapshot)
        rises = {}
        for name, size in sizes.items():
            track = self._tracks.get(name)
            if track is None:
                self._tracks[name] = _Track(_may_have_started_at_zero(name, size, snapshot), [size.l2], [snapshot])
                continue
            is_rising = 0 < _MIN_GROWTH * track.norms[-1] <= size.l2
            track.norms.append(size.l2)
            track.snapshots.append(snapshot)
            length = _count_diverging_norms(track, size) if is_rising else 0
            track.is_diverging = length > 0
            if length:
                rises[name] = length
            elif not is_rising:
                track.rise_start = len(track.norms) - 1
                track.has_been_fast = False
        return rises

    def _take_snapshot(self, step: int | None, sizes: Mapping[str, TensorNorm]) -> _ModelSnapshot:
        weights = [(name, size) for name, size in sizes.items() if size.is_weight and 0 < size.l2 < math.inf]
        matrices = [(name, size) for name, size in weights if size.is_matrix] or weights
        log_rises = []
        for name, size in matrices:
            track = self._tracks.get(name)
            if track and not track.started_small and track.norms[-1] > 0:
                log_rises.append(abs(math.log(size.l2) - math.log(track.norms[-1])))
        earlier_log_rise = self._snapshots[-1].matrix_log_rise if self._snapshots else 0.0
        return _ModelSnapshot(
            step=self._infer_step(step if step is not None and step < _MAX_STEP else None),
            matrix_rms=median_high([size.l2 / math.sqrt(size.elements) for _, size in matrices] or [0.0]),
            matrix_log_rise=earlier_log_rise + median_low(log_rises or [0.0]),
        )

    def _infer_step(self, step: int | None) -> float:
        """Return the step, or if it is unknown or counts afresh in each epoch, one that keeps the spacing."""
        if not self._snapshots:
            return 1.0 if step is None else float(step)
        latest = self._snapshots[-1].step
        if step is not None and step > latest:
            return float(step)
        return latest + (latest - self._snapshots[-2].step if len(self._snapshots) > 1 else max(latest, 1.0))


def _may_have_started_at_zero(name: str, size: TensorNorm, first: _ModelSnapshot) -> bool:
    """Return whether it is a LoRA B matrix, another small matrix, or a vector other than a norm's scale of ones."""
    usual_rms = max(first.matrix_rms, _MIN_INITIAL_RMS) if size.is_matrix else 1.0
    return size.l2 / math.sqrt(size.elements) < usual_rms / 2 or _LORA_B_NAME.search(name) is not None


def _count_diverging_norms(track: _Track, size: TensorNorm) -> int:
    """Return how many of the latest norms of a rising tensor show it to diverge, which is most often none."""
    norms = track.norms
    if not size.is_weight:
        return _count_exploding_norms(norms) if size.elements > 1 and size.l2 > 1 else 0
    if track.is_diverging and size.l2 >= _LASTING_GROWTH * norms[-2]:
        return 1
    # Most weights are cleared by these two quick tests.
    if track.started_small and not track.has_been_fast:
        step_ratio = track.snapshots[-2].step / track.snapshots[-1].step
        track.has_been_fast = norms[-2] / size.l2 < step_ratio**_USUAL_POWER
        if not track.has_been_fast:
            return 0
    if size.l2 < _MIN_RISE * norms[track.rise_start]:
        return 0
    onset = _WeightHistory(norms, track.snapshots, size.elements, track.started_small).find_onset(track.rise_start)
    return 0 if onset is None else len(norms) - 1 - onset


def _count_exploding_norms(norms: list[float]) -> int:
    """Return for how many checkpoints a statistic has been exploding. Its first two norms set its usual size."""
    last = len(norms) - 1
    onset = last
    while onset > 1 and norms[onset] >= _STATISTIC_GROWTH * norms[onset - 1] > 0:
        onset -= 1
    return last - onset if onset < last and norms[last] > _STATISTIC_RISE * max(norms[: onset + 1]) else 0


class _WeightHistory:
    """The norms of one weight up to the latest checkpoint. `start` and `end` are always positions among them."""

    def __init__(self, norms: list[float], snapshots: list[_ModelSnapshot], elements: int, started_small: bool) -> None:
        self._norms = norms
        self._snapshots = snapshots
        self._rms = norms[-1] / math.sqrt(elements)
        self._started_small = started_small
        self._last = len(norms) - 1

    def find_onset(self, rise_start: int) -> int | None:
        """Return the last healthy position, or None if the rise that began after `rise_start` is healthy so far."""
        if self._started_small and self._measure_relative_size(rise_start) < _NOISE_SIZE:
            return None
        min_rise = _MIN_SMALL_RISE if self._started_small else _MIN_RISE
        peak = max(self._norms[: rise_start + 1])
        last_rate = self._compute_rate(self._last - 1, self._last)
        for start in range(rise_start, self._last):
            if self._norms[-1] < min_rise * max(peak, self._norms[start]):
                break
            is_levelling_off = last_rate < self._compute_rate(start, self._last) / 2
            if not is_levelling_off and self._is_unhealthy(start) and self._is_onset(start):
                return start
        return None

    def _is_unhealthy(self, start: int) -> bool:
        """Judge the rise from `start` to the last norm."""
        if self._is_impossibly_fast(start, self._last):
            return True
        log_rise = self._compute_log_rise(start, self._last)
        is_fast = log_rise > _USUAL_POWER * self._compute_log_step_ratio(start, self._last)
        if self._started_small:
            return start > 0 and is_fast and self._measure_pace_ratio(start, self._last) > _SHARP_PACE_RATIO
        rise = self._norms[-1] / self._norms[start]
        lead = _divide(log_rise, self._snapshots[-1].matrix_log_rise - self._snapshots[start].matrix_log_rise)
        exponential_rise = _EXPONENTIAL_RISE if lead > _CLEAR_LEAD else _EXPONENTIAL_RISE_WITHOUT_LEAD
        if rise >= exponential_rise and self._is_exponential(start):
            return True
        # A matrix may have started at zero although it was no longer small at the first checkpoint.
        is_at_most_linear = 0 < _STEADY_SHARE * rise * self._snapshots[start].step <= self._snapshots[-1].step
        if rise >= _LONE_RISE and lead > _LONE_LEAD and not is_at_most_linear:
            return True
        if start == 0:  # No earlier pace is known.
            return is_fast and lead > _CLEAR_LEAD
        pace_ratio = self._measure_pace_ratio(start, self._last)
        if is_fast:
            return pace_ratio > (_BREAK_PACE_RATIO if lead > _CLEAR_LEAD else _SHARP_PACE_RATIO)
        return pace_ratio > _SLOW_RISE_PACE_RATIO and lead > _LONE_LEAD

    def _is_onset(self, start: int) -> bool:
        """Return whether the norm broke from its pace right after `start`, and has kept going since."""
        second = start + 1
        if start > 0 and not self._is_break_from_pace(start):
            return False
        # Growth that began late in an interval, or that is gathering speed, is slower at first.
        if start > 0 and second == self._last - 1 and self._norms[second] >= _CLEAR_GROWTH * self._norms[start]:
            return True
        return min(self._list_rates(start)) >= self._compute_rate(start, self._last) / 2

    def _is_break_from_pace(self, start: int) -> bool:
        """Return whether the one interval after `start` is unlike those before it."""
        second = start + 1
        earlier_pace = abs(self._norms[start] - self._norms[start - 1]) / self._count_steps(start - 1, start)
        pace = (self._norms[second] - self._norms[start]) / self._count_steps(start, second)
        if pace > _SHARP_PACE_RATIO * earlier_pace and not self._started_small:
            return True
        return self._is_impossibly_fast(start, second) or self._measure_pace_ratio(start, second) > _BREAK_PACE_RATIO

    def _is_impossibly_fast(self, start: int, end: int) -> bool:
        """Return whether no healthy weight rises so much at that age of the run."""
        log_rise = self._compute_log_rise(start, end)
        limit = _MAX_POWER * self._compute_log_step_ratio(start, end)
        if not self._started_small:
            return log_rise > min(limit, math.log(_MAX_HEALTHY_RISE))
        relative_size = self._measure_relative_size(start)
        if relative_size < _MAX_SIZE_FOR_ALLOWANCE:
            limit += math.log(_SMALL_START_ALLOWANCE)
        return relative_size > 1 and log_rise > limit

    def _is_exponential(self, start: int) -> bool:
        """Return whether the norm has risen since `start` over several intervals, and without slowing down."""
        rates = self._list_rates(start)
        return len(rates) >= _STEADY_INTERVALS and rates[-1] > _STEADY_SHARE * median_high(rates)

    def _measure_pace_ratio(self, start: int, end: int) -> float:
        """Return the change of the norm, over what its pace before `start` predicts if it keeps accelerating."""
        paces = []
        ages = []
        for place in range(max(0, start - _PACE_INTERVALS), start):
            paces.append(abs(self._norms[place + 1] - self._norms[place]) / self._count_steps(place, place + 1))
            ages.append(self._compute_middle_step(place, place + 1))
        power = _MAX_POWER
        if len(paces) > 1 and min(paces[-2:]) > 0:
            power = (math.log(paces[-1]) - math.log(paces[-2])) / math.log(ages[-1] / ages[-2])
            power = min(max(power, 1.0 if self._started_small else 0.0), _MAX_POWER)
        pace = max(*paces, paces[-1] * (self._compute_middle_step(start, end) / ages[-1]) ** power)
        if self._started_small:
            random_walk_pace = self._norms[start] / self._snapshots[start].step / 2
            pace = max(pace, random_walk_pace)
        return _divide(self._norms[end] - self._norms[start], pace * self._count_steps(start, end))

    def _measure_relative_size(self, start: int) -> float:
        """Return the size of the latest values, over that of the median matrix's values at `start`."""
        return self._rms / max(self._snapshots[start].matrix_rms, _MIN_INITIAL_RMS)

    def _compute_log_step_ratio(self, start: int, end: int) -> float:
        """Return the rise of the step's logarithm, which is that of a norm that grows linearly from zero."""
        return math.log(_divide(self._snapshots[end].step, self._snapshots[start].step))

    def _list_rates(self, start: int) -> list[float]:
        return [self._compute_rate(place, place + 1) for place in range(start, self._last)]

    def _compute_rate(self, start: int, end: int) -> float:
        """Return the rise of the norm's logarithm in one step."""
        return self._compute_log_rise(start, end) / self._count_steps(start, end)

    def _compute_log_rise(self, start: int, end: int) -> float:
        return math.log(self._norms[end]) - math.log(self._norms[start])

    def _compute_middle_step(self, start: int, end: int) -> float:
        return (self._snapshots[start].step + self._snapshots[end].step) / 2

    def _count_steps(self, start: int, end: int) -> float:
        return self._snapshots[end].step - self._snapshots[start].step


def _divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.inf
