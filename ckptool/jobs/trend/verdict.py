"""Defines the rows of `trend` and sums them up: each step's figures, the tensors that moved most, and the verdict."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from msgspec import Struct

from ckptool.errors import CkptoolError, join_abridged, redact
from ckptool.jobs.report import Verdict
from ckptool.tensors.names import Role
from ckptool.text import escape, format_count, selection_label

if TYPE_CHECKING:
    from ckptool.jobs.scan import ScanRow

Alert: TypeAlias = Literal["growth", "nonfinite"]


class TrendRow(Struct, omit_defaults=True, gc=False):
    """One tensor at one step. The figures are None for values that could not be read or decoded."""

    checkpoint: str
    step: int | None
    """None if neither the checkpoint nor its name gives a step."""
    name: str | None
    """None for an error that concerns no one tensor."""
    role: Role | None
    l2: float | None
    """The norm of the finite values. `abs_max` is of those too."""
    abs_max: int | float | None
    nan: int | None
    inf: int | None
    growth: float | None
    """`l2` over that of the step before. It is None at a tensor's first step, and after a norm of zero."""
    alert: Alert | None
    index: str | None = None
    """If an index is given, all the figures are of that selection."""
    error: str | None = None


class TrendStep(NamedTuple):
    """The rows of one checkpoint."""

    checkpoint: str
    step: int | None
    series: str
    """A text that is equal for all the steps of one run."""
    rows: list[TrendRow]
    errors: list[CkptoolError]
    """The error of each row that failed."""
    undecoded: int
    """How many of the other rows are of tensors that cannot be decoded."""

    @property
    def has_alert(self) -> bool:
        return any(row.alert for row in self.rows)


class StepSummary(NamedTuple):
    """The figures of a step's line. They are of its weights, or of all its tensors if it has no weight."""

    l2: float | None
    abs_max: float | None
    growth: float | None
    """The growth of their joint norm."""
    growing: int
    """How many tensors have the alert `growth`."""
    nonfinite: int
    """How many have the alert `nonfinite`."""


class Finding(NamedTuple):
    """The first step with an alert of some kind."""

    step: TrendStep
    row: TrendRow
    """The tensor that is most likely the cause."""
    others: int
    """How many other tensors have the same alert at that step."""


class TensorRows(NamedTuple):
    """One tensor through a run."""

    label: str
    rows: list[TrendRow | None]
    """Its row at each step, or None where it has none."""

    @property
    def norms(self) -> list[float]:
        """Its norm at each step at which all its values are finite."""
        return [row.l2 for row in self.rows if row and row.l2 is not None and row.alert != "nonfinite"]


def split_into_runs(steps: Iterable[TrendStep]) -> list[list[TrendStep]]:
    """Return the steps of each run."""
    runs = defaultdict(list)
    for step in steps:
        runs[step.series].append(step)
    return list(runs.values())


def is_of_floats(row: TrendRow | ScanRow) -> bool:
    """Return whether a row has figures of floats. Those of integers have an int for `abs_max`."""
    return isinstance(row.abs_max, float)


def format_label(row: TrendRow) -> str:
    """Return the name of a row's tensor with its index, escaped."""
    return selection_label(row.name or "", row.index)


def summarise_step(step: TrendStep) -> StepSummary:
    """Return the figures of one step."""
    floats = [row for row in step.rows if is_of_floats(row)] or step.rows
    weights = [row for row in floats if row.role == "weight"]
    if not weights:
        # An optimizer's step counters would outweigh its moments. A scalar's norm is its largest magnitude.
        weights = [row for row in floats if row.l2 != row.abs_max] or floats
    norms = [row.l2 for row in weights if row.l2 is not None]
    pairs = [(row.l2, row.l2 / row.growth) for row in weights if row.l2 and row.growth]
    norm_before = math.hypot(*(before for _, before in pairs))
    return StepSummary(
        l2=math.hypot(*norms) if norms else None,
        abs_max=max((row.abs_max for row in weights if row.abs_max is not None), default=None),
        growth=math.hypot(*(now for now, _ in pairs)) / norm_before if norm_before else None,
        growing=sum(row.alert == "growth" for row in step.rows),
        nonfinite=sum(row.alert == "nonfinite" for row in step.rows),
    )


def find_first(steps: Sequence[TrendStep], alert: Alert) -> Finding | None:
    """Return the first step of a run with this alert. Of its tensors, a weight that grew most is named."""
    latest_growth: dict[str, float] = {}
    for step in steps:
        rows = [row for row in step.rows if row.alert == alert]
        if rows and alert == "growth":
            return Finding(step, max(rows, key=lambda row: (row.role == "weight", row.growth or 0.0)), len(rows) - 1)
        if rows:
            return Finding(step, max(rows, key=lambda row: latest_growth.get(format_label(row), 0.0)), len(rows) - 1)
        latest_growth |= {format_label(row): row.growth or 0.0 for row in step.rows if row.alert}
    return None


def find_movers(steps: Sequence[TrendStep], count: int) -> list[TensorRows]:
    """Return the tensors of a run that moved most: those of the verdict, then any with an alert, then the rest."""
    tensors: dict[str, TensorRows] = {}
    for place, step in enumerate(steps):
        for row in step.rows:
            if row.name is not None:
                label = format_label(row)
                if label not in tensors:
                    tensors[label] = TensorRows(label, [None] * len(steps))
                tensors[label].rows[place] = row
    findings = [find_first(steps, "growth"), find_first(steps, "nonfinite")]
    named = [format_label(finding.row) for finding in findings if finding]
    others = [tensor for label, tensor in tensors.items() if label not in named and len(set(tensor.norms)) > 1]
    others.sort(key=_rank_movement, reverse=True)
    return [*(tensors[label] for label in dict.fromkeys(named)), *others][:count]


def _rank_movement(tensor: TensorRows) -> tuple[bool, bool, bool, float]:
    """Return a sort key that puts counters and statistics last, and otherwise goes by the ratio of the norms."""
    rows = [row for row in tensor.rows if row]
    is_float = any(is_of_floats(row) for row in rows)
    has_grown = any(row.alert == "growth" for row in rows)
    norms = [norm for norm in tensor.norms if norm > 0]
    return has_grown, is_float, rows[0].role == "weight", max(norms) / min(norms)


def name_step(step: TrendStep) -> str:
    """Return `step 500`, or the name of a checkpoint that has no step."""
    return escape(redact(step.checkpoint)) if step.step is None else f"step {step.step}"


def name_run(steps: Sequence[TrendStep]) -> str:
    """Return a pattern that stands for the checkpoints of a run, such as `run/checkpoint-*`."""
    names = {step.checkpoint for step in steps}
    start = os.path.commonprefix(list(names))  # noqa: RUF071 (the start may end inside a name)
    return escape(redact(start if len(names) == 1 else start.rstrip("0123456789") + "*"))


def judge_trend(steps: Sequence[TrendStep], *, check: bool, unfinished: Sequence[str] = ()) -> Verdict:
    """Return what went wrong first in the steps of one run, or in which of several runs.

    `unfinished` has the saves after the last step that were skipped. A live run often has one, so they fail no check.
    """
    runs = split_into_runs(steps)
    has_error = any(step.errors for step in steps)
    unread_steps = sum(bool(step.errors or step.undecoded) or not _is_measured(step) for step in steps)
    has_gap = not steps or unread_steps > 0
    alerted_runs = [run for run in runs if any(step.has_alert for step in run)]
    if len(runs) <= 1:
        sentences = _describe_run(steps)
    elif alerted_runs:
        sentences = [f"Alerts in {len(alerted_runs):,} of {len(runs):,} runs, first in {name_run(alerted_runs[0])}"]
    else:
        sentences = [f"No alert in {len(runs):,} runs"]
    if unread_steps:
        sentences.append(f"{unread_steps:,} of {format_count(len(steps), 'step')} could not be examined in full")
    if unfinished:
        names = escape(redact(join_abridged(list(unfinished))))
        sentences.append(f"The latest save is unfinished, and was not examined: {names}")
    text = ". ".join(sentences)
    verdict = Verdict.of(text, has_error=has_error, has_gap=has_gap, has_finding=bool(alerted_runs), check=check)
    if len(runs) <= 1:
        return verdict
    return verdict._replace(parts={run[0].series: _judge_one_of_several(run, check=check) for run in runs})


def _judge_one_of_several(run: Sequence[TrendStep], *, check: bool) -> Verdict:
    verdict = judge_trend(run, check=check)
    return verdict._replace(text=f"{name_run(run)}: {verdict.text}")


def _is_measured(step: TrendStep) -> bool:
    return any(row.l2 is not None or row.nan or row.inf for row in step.rows)


def _describe_run(steps: Sequence[TrendStep]) -> list[str]:
    growth = find_first(steps, "growth")
    nonfinite = find_first(steps, "nonfinite")
    measured_steps = sum(map(_is_measured, steps))
    if growth and nonfinite:
        return [describe_finding(growth), describe_finding(nonfinite)]
    if growth:
        return [describe_finding(growth), f"No NaN or infinity up to {name_step(steps[-1])}"]
    if nonfinite and nonfinite.step is not steps[0]:
        return [f"{describe_finding(nonfinite)}, with no unusual growth at the steps that were saved"]
    if nonfinite:
        return [describe_finding(nonfinite)]
    if measured_steps > 1:
        return [f"No alert in {measured_steps:,} steps: no unusual growth, and no NaN or infinity"]
    if measured_steps:
        return ["No NaN or infinity", "One step alone cannot show growth"]
    return ["No value was examined"]


def describe_finding(finding: Finding) -> str:
    """Return the sentence about the first growth, or about the first value that was not finite."""
    row = finding.row
    when = name_step(finding.step)
    if row.alert == "growth":
        where = f"in {finding.others + 1:,} tensors, led by" if finding.others else "in"
        return f"Growth began at {when}, {where} {format_label(row)}"
    where = f"in {finding.others + 1:,} tensors, among them" if finding.others else "in"
    return f"First {'NaN' if row.nan else 'infinity'} at {when}, {where} {format_label(row)}"
