"""Tells a loss that has gone wrong from one that is only noisy. docs/trend.md gives the rule in words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from ckptool.jobs.trend.log import LogEntry
from ckptool.tensors.dtypes import Array

_MIN_STRETCH = 3
"""A stretch is a tenth of the log before it, and has at least this many losses. The first loss stands alone."""
MIN_LOSSES = 3
"""A rise that stays takes one loss before it and two after."""
_MAX_STAY_STEPS = 1000
"""A loss that has been high for this many steps has stayed, however long the run."""
_RISE_ERRORS = 4.0
_STAY_ERRORS = 2.0
"""A rise must reach the first number of standard errors, and keep the second."""
_MIN_ERROR = 0.6
"""No error is below this share of the noise, however long the stretches, since batches are not independent."""
_MIN_RISE = 0.15
"""It must also keep this share of the earlier loss, since the data drifts in ways that its noise does not show."""
_MIN_LEAP = 0.3
"""A leap ends this share above the highest loss before it."""
_MIN_CLEAR_ENTRIES = 10
"""If so many losses are all that high, noise does not explain it."""
_WAVE_MARGIN = 1.5
"""A rise must be this many times as high as any that the loss has come back from."""
_RESTART_MARGIN = 1.1
"""A learning rate is low if it is this many times below the peaks on both sides."""
_SPENT_RATE = 0.1
"""Below this share of its peak, a learning rate has run out."""
_MIN_CLEAR_LOSS = 0.1
"""A loss above this does not reach exactly zero from one entry to the next, and stay there."""

_BLOWN_UP_RMS = 0.2
"""Ten times the size at which transformers begin."""
_HOPELESS_RMS = 0.5
"""With values of this size, a loss that falls is only coming down from its first leap."""
_MAX_RMS_PER_RATE = 20.0
"""AdamW moves a value by about the learning rate in a step, so it soon makes values of up to this many times that."""
_MIN_PROGRESS = 0.1
_MIN_STALLED_LOSS = 0.5
"""A loss that rests below this has converged."""


class LossAlert(NamedTuple):
    """How a run's loss went wrong."""

    kind: Literal["rise", "nan", "stall"]
    start: int
    """The position in the log from which it has been wrong."""
    step: int | None
    before: float
    """The loss before a rise, or the learning rate that caused a stall."""
    now: float


def reveal_nans(entries: Sequence[LogEntry], earlier: Sequence[LogEntry]) -> list[LogEntry]:
    """Return the entries with NaN for each loss of 0.0 that stands for one, as the Trainer logs it by default."""
    revealed: list[LogEntry] = []
    recent = [entry.loss for entry in earlier[-_MIN_STRETCH:]]
    for entry in entries:
        if entry.loss == 0 and not entry.is_own:
            has_bad_gradient = entry.grad_norm is not None and not math.isfinite(entry.grad_norm)
            is_sudden = len(recent) == _MIN_STRETCH and all(loss and not loss <= _MIN_CLEAR_LOSS for loss in recent)
            # DeepSpeed goes on logging its last gradient norm, or zero. A policy's true zero has a new one.
            previous = (revealed or earlier or [entry])[-1]
            if has_bad_gradient or (is_sudden and entry.grad_norm in (None, 0, previous.grad_norm)):
                entry = replace(entry, loss=math.nan)
        revealed.append(entry)
        recent = [*recent, entry.loss][-_MIN_STRETCH:]
    return revealed


def judge_loss(log: Sequence[LogEntry], matrix_rms: float) -> LossAlert | None:
    """Return what is wrong at the end of a log whose entries all have a loss. `matrix_rms` is the median matrix's."""
    losses = np.array([entry.loss for entry in log], float)
    is_finite = np.isfinite(losses)  # A lone NaN is a batch that the trainer skipped.
    end = int(np.flatnonzero(is_finite).max(initial=-1)) + 1
    positions = np.flatnonzero(is_finite & np.logical_or.accumulate(losses != 0))  # Opening zeros measure nothing.
    finite = [log[position] for position in positions.tolist()]
    alert = None
    with np.errstate(all="ignore"):
        if len(finite) >= MIN_LOSSES:
            curve = _Curve(finite, losses[positions])
            alert = curve.find_rise() or curve.find_leap()
        if alert is None and len(log) - end > min(_MIN_STRETCH - 1, len(log) // 20):
            return LossAlert("nan", end, log[end].step, math.nan, math.nan)
        if alert is None and finite:
            alert = _find_stall(finite, losses[positions], matrix_rms)
    return alert and alert._replace(start=int(positions[alert.start]))


def ends_high(log: Sequence[LogEntry]) -> bool:
    """Return whether the last loss is not finite or far above the recent ones, which later entries must explain."""
    *recent, last = (entry.loss or 0.0 for entry in log[-1 - _size_stretch(3 * len(log)) :])
    ceiling = max(filter(math.isfinite, recent), default=math.inf)
    return not last <= ceiling + _MIN_LEAP * max(abs(ceiling), 1)


def _find_stall(log: list[LogEntry], losses: Array, matrix_rms: float) -> LossAlert | None:
    """Return an alert if the learning rate has blown up the weights, and the loss makes no progress.

    Such a run is wrecked before its first entry, so its log may show no rise.
    """
    rates = _list_rates(log)
    rate, now = float(rates.max()), float(np.median(losses[-_size_stretch(len(log)) :]))
    is_blown_up = max(_BLOWN_UP_RMS, rate) <= matrix_rms <= _MAX_RMS_PER_RATE * rate
    # What a checkpoint records is as often of SGD, whose learning rate says nothing of the weights.
    if not is_blown_up or log[-1].is_own or now <= _MIN_STALLED_LOSS:
        return None
    half = losses[: (len(log) + 1) // 2]
    halfway = min(half[0], np.median(half[len(half) // 2 :]))
    may_be_learning = len(log) <= _MIN_STRETCH or now <= (1 - _MIN_PROGRESS) * halfway
    if may_be_learning and matrix_rms < _HOPELESS_RMS:
        return None
    start = int((_MAX_RMS_PER_RATE * rates >= matrix_rms).argmax())
    return LossAlert("stall", start, log[start].step, rate, now)


def _list_rates(log: Sequence[LogEntry]) -> Array:
    rates: Array = np.nan_to_num(np.array([entry.learning_rate or 0.0 for entry in log]))
    return rates


def has_recovered(log: Sequence[LogEntry], count: int) -> bool:
    """Return whether a log ends about as low as its first `count` entries did, with enough entries on both sides."""
    if min(count, len(log) - count) <= _MIN_STRETCH:
        return False
    losses = np.array([entry.loss for entry in log])
    before, now = (np.median(part[-_size_stretch(len(part)) :]) for part in (losses[:count], losses))
    return bool(now <= before + _MIN_RISE / 3 * abs(before))


def _measure_spread(losses: Array) -> float:
    """Return the standard deviation, by way of the median deviation, which no spike moves."""
    return 1.48 * float(np.median(np.abs(losses - np.median(losses))))


def _measure_thirds(losses: Array) -> list[float]:
    """Return the median of each third, or each loss if there are only two."""
    return [float(np.median(third)) for third in np.array_split(losses, min(3, len(losses)))]


def _size_stretch(earlier_losses: int) -> int:
    return max(_MIN_STRETCH, earlier_losses // 10)


class _Curve:
    """The finite losses of a run, cut into stretches. A *level* is the median of a stretch."""

    def __init__(self, log: list[LogEntry], losses: Array) -> None:
        self._log = log
        self._losses = losses
        self._rates = _list_rates(log)
        recent = sum(
            (log[-1].step or 0) - (entry.step or 0) < _MAX_STAY_STEPS for entry in log[-_size_stretch(len(log)) :]
        )
        edges = [0, 1]
        last_start = max(1, len(log) - max(_MIN_STRETCH, recent))
        while (edge := edges[-1] + _size_stretch(edges[-1])) <= last_start - _MIN_STRETCH:
            edges.append(edge)
        self._stretches = [slice(*pair) for pair in pairwise(sorted({*edges, last_start, len(log)}))]
        self._levels = levels = np.array([np.median(losses[stretch]) for stretch in self._stretches])
        # Near zero, a share of the loss means nothing. One that has halved shows its own scale.
        self._scale = min(1.0, levels[0]) if 0 <= levels.min() < levels[0] / 2 else 1.0

    def find_rise(self) -> LossAlert | None:
        """Return the rise from the lowest level that the loss has left for good."""
        levels = self._levels
        thirds = _measure_thirds(self._losses[self._stretches[-1]])
        heights = levels - np.minimum.accumulate(levels)
        for low in np.argsort(levels[:-1], kind="stable").tolist():
            bar = self._add_share(levels[low], _MIN_RISE)
            is_wave = levels[-1] - levels[low] < _WAVE_MARGIN * heights[: low + 1].max()
            if not self._stays_above(thirds, bar) or is_wave or self._is_before_restart(self._stretches[low]):
                continue
            if self._is_beyond_noise(int(np.flatnonzero(levels <= bar)[-1]) + 1):
                # The rise began where the losses above the bar come to outnumber the others most.
                lead = np.cumsum(np.where(self._losses[self._stretches[low].start :] > bar, 1, -1)[::-1])
                start = len(self._log) - 1 - int(lead.argmax())
                return LossAlert("rise", start, self._log[start].step, float(levels[low]), float(levels[-1]))
        return None

    def find_leap(self) -> LossAlert | None:
        """Return a rise that leaves every recent loss behind. It takes no measure of noise, which a wreck inflates."""
        losses, last = self._losses, self._stretches[-1]
        shortest = max(2, (last.stop - last.start) // 3)
        late_starts = range(len(losses) - shortest, max(0, last.start - shortest), -max(1, shortest // 10))
        clear_starts = [start for start in range(2, _MIN_STRETCH + 1) if self._is_clear_leap(start)]
        for start in sorted({*clear_starts, *(stretch.start for stretch in self._stretches[1:-1]), *late_starts}):
            before, after = losses[max(0, min(start // 2, start - _MIN_STRETCH)) : start], losses[start:]
            ceiling = float(before.max())
            if np.quantile(after, 0.1, method="lower") <= ceiling or self._is_before_restart(slice(start - 1, start)):
                continue
            bar = self._add_share(ceiling, _MIN_LEAP)
            # So few say little of their noise, which any fall since then shows.
            if len(before) <= _MIN_STRETCH and start not in clear_starts:
                bar += max(np.ptp(before), -np.diff(after).min())
            ending = _measure_thirds(after[-max(_MIN_STRETCH, len(after) // 3) :])[-2:]
            if self._stays_above(ending, bar) and self._stays_above(_measure_thirds(after), ceiling):
                onset = start + int((after > self._add_share(ceiling, _MIN_RISE)).argmax())
                return LossAlert("rise", onset, self._log[onset].step, float(np.median(before)), ending[-1])
        return None

    def _is_clear_leap(self, start: int) -> bool:
        """Return whether many losses follow the first few, and every one is far above those."""
        before, after = self._losses[:start], self._losses[start:]
        return len(after) >= _MIN_CLEAR_ENTRIES and bool(after.min() > self._add_share(before.max(), _MIN_LEAP))

    def _stays_above(self, levels: list[float], bar: float) -> bool:
        """Return whether all levels are above the bar, and not steadily coming back: halfway, to below twice it.

        A run whose learning rate has run out comes no further.
        """
        is_falling = all(earlier > later for earlier, later in pairwise(levels))
        is_coming_back = is_falling and levels[-1] < min((levels[0] + bar) / 2, bar + abs(bar))
        has_run_out = self._rates[-1] < _SPENT_RATE * self._rates.max()
        return min(levels) > bar and (has_run_out or not is_coming_back)

    def _add_share(self, loss: float, share: float) -> float:
        return float(loss + share * max(abs(loss), self._scale))

    def _is_beyond_noise(self, high: int) -> bool:
        """Return whether the stretches from `high` on rose clearly above the losses before, and are still there."""
        start = self._stretches[high].start
        before, after = self._losses[start * 2 // 3 : start], self._losses[(start + len(self._losses)) // 2 :]
        changes = np.abs(np.diff(self._losses))
        # The median change is about a standard deviation, but a few may all be small by chance. It misses slow waves.
        noise = max(float(np.median(changes)) * (1 + 3 / len(changes)), _measure_spread(before), _measure_spread(after))
        counts = np.array([stretch.stop - stretch.start for stretch in self._stretches])
        errors = noise * np.maximum(_MIN_ERROR, np.sqrt(1 / len(before) + 1 / counts[high:]))
        rises = self._levels[high:] - np.median(before)
        return bool((rises > _RISE_ERRORS * errors).any() and rises[-1] > _STAY_ERRORS * errors[-1])

    def _is_before_restart(self, stretch: slice) -> bool:
        """Return whether a stretch owes its level to a low learning rate, which then went back to about its peak."""
        before, after = self._rates[: stretch.start + 1].max(), self._rates[stretch.stop :].max(initial=0)
        return bool(_RESTART_MARGIN * np.median(self._rates[stretch]) < min(before, after) and after < 2 * before)
