"""Defines the rows of `trend` and sums them up: each step's figures, the tensors that moved most, and the verdict."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, get_args

from msgspec import Struct

from ckptool.errors import CkptoolError, join_abridged, redact
from ckptool.jobs.report import Verdict
from ckptool.jobs.trend.log import LogEntry
from ckptool.jobs.trend.loss import MIN_LOSSES, LossAlert, ends_high
from ckptool.tensors.names import Role, group_by
from ckptool.text import escape, format_count, format_number, selection_label

if TYPE_CHECKING:
    from ckptool.jobs.scan import ScanRow

Alert: TypeAlias = Literal["loss", "growth", "nonfinite"]


class TrendRow(Struct, omit_defaults=True, gc=False):
    """One tensor at one step. The figures are None for values that could not be read or decoded."""

    checkpoint: str
    step: int | None
    """None if neither the checkpoint nor its name gives a step."""
    name: str | None
    """None for the alert `loss`, and for an error that concerns no one tensor."""
    role: Role | None
    l2: float | None
    """The norm of the finite values. `abs_max` is of those too."""
    abs_max: int | float | None
    nan: int | None
    inf: int | None
    growth: float | None
    """`l2` over that of the step before. It is None at first, after a norm of zero, and if a value is not finite."""
    alert: Alert | None
    loss: float | None
    """What the trainer had last logged at this step, as are the next two. None if it logged none."""
    grad_norm: float | None
    learning_rate: float | None
    index: str | None = None
    """If an index is given, all the figures are of that selection."""
    error: str | None = None


class TrendStep(Struct):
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
    log: list[LogEntry]
    """What the trainer logged since the step before."""
    figures: LogEntry
    """What it had last logged."""
    loss_alert: LossAlert | None = None
    is_base: bool = False
    has_bad_log: bool = False

    def __repr__(self) -> str:
        alerts = format_count(sum(bool(row.alert) for row in self.rows), "alert")
        return f"<TrendStep of {format_count(len(self.rows), 'row')}, with {alerts}: {name_step(self)}>"

    @property
    def has_alert(self) -> bool:
        return any(row.alert for row in self.rows)


class StepSummary(NamedTuple):
    """The figures of a step's line. They are of its weights, or of all its tensors if it has no weight."""

    l2: float | None
    abs_max: float | None
    growth: float | None
    """The growth of their joint norm, or None if any is not finite."""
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
    return list(group_by(steps, lambda step: step.series).values())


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
    is_finite = not any(row.alert == "nonfinite" and row.role == weights[0].role for row in step.rows)
    return StepSummary(
        l2=math.hypot(*norms) if norms else None,
        abs_max=max((row.abs_max for row in weights if row.abs_max is not None), default=None),
        growth=math.hypot(*(now for now, _ in pairs)) / norm_before if norm_before and is_finite else None,
        growing=sum(row.alert == "growth" for row in step.rows),
        nonfinite=sum(row.alert == "nonfinite" for row in step.rows),
    )


def find_first(steps: Sequence[TrendStep], alert: Alert) -> Finding | None:
    """Return the first step of a run with this alert. Of its tensors, a weight that grew most is named."""
    latest_growth: dict[str, float] = {}
    for step in steps:
        rows = [row for row in step.rows if row.alert == alert]
        if rows and alert != "nonfinite":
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
    names = {step.checkpoint for step in steps if not step.is_base} or {steps[0].checkpoint}
    start = os.path.commonprefix(list(names))  # noqa: RUF071 (the start may end inside a name)
    return escape(redact(start if len(names) == 1 else start.rstrip("0123456789") + "*"))


def judge_trend(steps: Sequence[TrendStep], *, check: bool, unfinished: Sequence[str] = ()) -> Verdict:
    """Return what went wrong first in the steps of one run, or in which of several runs.

    `unfinished` has the saves after the last step that were skipped. A live run often has one, so they fail no check.
    """
    runs = split_into_runs(steps)
    has_error = any(step.errors for step in steps)
    unread_steps = sum(bool(step.errors or step.undecoded) or not _is_measured(step) for step in steps)
    # A later log holds all that an earlier one did.
    bad_logs = [name_step(run[-1]) for run in runs if run[-1].has_bad_log]
    has_gap = not steps or unread_steps > 0 or bool(bad_logs)
    alerted_runs = [run for run in runs if any(step.has_alert for step in run)]
    if len(runs) <= 1:
        sentences = _describe_run(steps)
    elif alerted_runs:
        sentences = [f"Alerts in {len(alerted_runs):,} of {len(runs):,} runs, first in {name_run(alerted_runs[0])}"]
    else:
        sentences = [f"No alert in {len(runs):,} runs"]
        if lossless := sum(len(_list_losses(run)) < MIN_LOSSES for run in runs):
            sentences.append(f"In {lossless:,} of them there was no loss to go by")
    if unread_steps:
        sentences.append(f"{unread_steps:,} of {format_count(len(steps), 'step')} could not be examined in full")
    if bad_logs:
        sentences.append(f"The log of {join_abridged(bad_logs)} could not be read")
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


def _list_losses(steps: Sequence[TrendStep]) -> list[LogEntry]:
    return [entry for step in steps for entry in step.log if entry.loss is not None]


def _describe_run(steps: Sequence[TrendStep]) -> list[str]:
    loss, growth, nonfinite = (find_first(steps, alert) for alert in get_args(Alert))
    sentences = [describe_finding(finding) for finding in (loss, growth, nonfinite) if finding]
    if sentences and not nonfinite:
        sentences.append(f"No NaN or infinity {'in the tensors ' if loss else ''}up to {name_step(steps[-1])}")
    elif nonfinite and not growth and nonfinite.step is not steps[0]:
        sentences[-1] += ", with no unusual growth at the steps that were saved"
    return sentences or _describe_calm_run(steps)


def _describe_calm_run(steps: Sequence[TrendStep]) -> list[str]:
    measured_steps = sum(map(_is_measured, steps))
    losses = _list_losses(steps)
    if not measured_steps:
        return ["No value was examined"]
    if len(losses) < MIN_LOSSES:
        on_loss = f"There was no loss to go by{f' (only {len(losses)} logged)' if losses else ''}"
    else:
        is_behind = losses[-1].step not in (None, steps[-1].step)
        on_loss = f"The loss shows no lasting rise{f' up to step {losses[-1].step}' if is_behind else ''}"
    if losses and ends_high(losses):
        on_loss += f". The last loss is {format_number(losses[-1].loss or 0.0)}: it is too early to tell if that lasts"
    if measured_steps > 1:
        return [f"No alert in {measured_steps:,} steps: no unusual growth, and no NaN or infinity", on_loss]
    return ["No NaN or infinity", on_loss, "One step alone cannot show growth"]


def _describe_loss(alert: LossAlert, step: TrendStep) -> str:
    when = name_step(step) if alert.step is None else f"step {alert.step}"
    before, now = format_number(alert.before), format_number(alert.now)
    if alert.kind == "nan":
        return f"The loss has not been finite since {when}"
    if alert.kind == "stall":
        return (
            f"A learning rate of up to {before} has blown up the weights since {when}, and the loss is stuck at {now}"
        )
    return f"The loss rose at {when} and stayed up, from {before} to {now}"


def describe_finding(finding: Finding) -> str:
    """Return the sentence about the loss, the first growth, or the first value that was not finite."""
    if finding.row.alert == "loss" and finding.step.loss_alert:
        return _describe_loss(finding.step.loss_alert, finding.step)
    row = finding.row
    when = name_step(finding.step)
    if row.alert == "growth":
        where = f"in {finding.others + 1:,} tensors, led by" if finding.others else "in"
        return f"Growth began at {when}, {where} {format_label(row)}"
    where = f"in {finding.others + 1:,} tensors, among them" if finding.others else "in"
    return f"First {'NaN' if row.nan else 'infinity'} at {when}, {where} {format_label(row)}"
