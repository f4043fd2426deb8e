"""Prints the output of `ckptool trend`: at the end, or while following a run as each step is read."""

import math
from collections.abc import Iterator, Sequence
from typing import get_args

import msgspec

from ckptool.jobs.report import Verdict
from ckptool.jobs.trend.verdict import (
    Alert,
    TensorRows,
    TrendRow,
    TrendStep,
    describe_finding,
    find_first,
    find_movers,
    name_run,
    name_step,
    split_into_runs,
    summarise_step,
)
from ckptool.render.columns import Column, Row, reword_errors, write_rows
from ckptool.render.csv_rows import write_csv_lines
from ckptool.render.messages import print_errors, print_message, print_verdict
from ckptool.render.tables import iter_paragraph_lines, iter_report_table
from ckptool.render.terminal import Form, Style, apply_style, write_bytes, write_lines
from ckptool.render.wrapping import get_screen_width
from ckptool.text import SPARKLINE_BARS, format_count, format_number, format_pipe_line, to_json_lines, to_json_types

_SHOWN_TENSORS = 5
_MAX_SPARKLINE_WIDTH = 24
_LOSS_REMARKS = {"rise": "loss up", "nan": "loss not finite", "stall": "loss stuck"}
_NORM_TITLES = ("step", "L2", "max |x|", "growth")
_LOG_TITLES = ("loss", "grad norm", "lr")
_WIDTHS = (10, 10, 10, 10)
_WIDTHS_WITH_LOG = (6, 9, 9, 7, 9, 9, 8)
"""The columns of the steps have fixed widths, since a live run's lines are printed one by one."""


class TrendPrinter:
    """Collects the steps of `trend`, and prints them."""

    def __init__(self, form: Form, *, is_live: bool) -> None:
        self._form = form
        self._is_for_person = form == "table"
        self._is_live = is_live
        self.steps: list[TrendStep] = []
        self._announced: set[tuple[str, Alert]] = set()

    def add_step(self, step: TrendStep) -> None:
        """Take the next step. That of a live run is printed at once."""
        reword_errors(step.rows)
        previous = self.steps[-1] if self.steps else None
        self.steps.append(step)
        if not self._is_live:
            return
        if self._is_for_person:
            if previous and previous.series != step.series:
                write_lines(iter_paragraph_lines(name_run([step]), "accent"))
            write_lines(_iter_step_lines([step], with_header=previous is None, with_log=True))
        elif self._form == "csv":
            # The header cannot wait to see which keys the rows will use.
            if previous is None:
                write_csv_lines([TrendRow.__struct_fields__])
            write_csv_lines(msgspec.structs.astuple(row) for row in step.rows)
        else:
            self._write_for_program([step])
        print_errors(step.errors)
        self._announce_first_alerts(step)

    def finish(self, verdict: Verdict) -> None:
        """Print what has not been printed yet, and last the verdict."""
        runs = split_into_runs(self.steps)
        if not self._is_live:
            print_errors(error for step in self.steps for error in step.errors)
            if not self._is_for_person:
                self._write_for_program(self.steps)
        for number, steps in enumerate(runs):
            title = name_run(steps) if len(runs) > 1 else None
            if self._is_for_person:
                if self._is_live and not number:
                    write_lines([""])
                write_lines(_iter_run_lines(steps, title, with_steps=not self._is_live))
            if title:
                print_verdict(verdict.parts[steps[0].series], after_table=self._is_for_person)
                if self._is_for_person:
                    write_lines([""])
        print_verdict(verdict, after_table=self._is_for_person)

    def _write_for_program(self, steps: Sequence[TrendStep]) -> None:
        if self._form == "pipe":
            write_lines(_format_pipe_line(step) for step in steps)
        elif self._form == "json":
            for step in steps:
                # msgspec would write a NaN as null, which says that nothing was logged.
                if any(figure and not math.isfinite(figure) for figure in _list_figures(step)):
                    write_bytes(to_json_lines(to_json_types(step.rows)))
                else:
                    write_rows(step.rows, TrendRow, (), self._form)
        else:
            write_rows([row for step in steps for row in step.rows], TrendRow, (), self._form)

    def _announce_first_alerts(self, step: TrendStep) -> None:
        """Name the tensor as soon as a live run has its first alert of a kind."""
        for alert in get_args(Alert):
            if (step.series, alert) in self._announced or all(row.alert != alert for row in step.rows):
                continue
            self._announced.add((step.series, alert))
            finding = find_first([earlier for earlier in self.steps if earlier.series == step.series], alert)
            assert finding
            if self._is_for_person:
                write_lines(iter_paragraph_lines(describe_finding(finding), "error"))
            else:
                print_message("warning", describe_finding(finding))


def _format_pipe_line(step: TrendStep) -> str:
    summary = summarise_step(step)
    fields = [step.checkpoint, step.step, summary.l2, summary.abs_max, summary.growth]
    if finding := find_first([step], "nonfinite") or find_first([step], "growth") or find_first([step], "loss"):
        return format_pipe_line([*fields, finding.row.alert, finding.row.name])
    return format_pipe_line([*fields, "error" if step.errors else None, None])


def _iter_run_lines(steps: list[TrendStep], title: str | None, *, with_steps: bool) -> Iterator[str]:
    if title:
        yield from iter_paragraph_lines(title, "accent")
    if with_steps:
        yield from _iter_step_lines(steps, with_header=True, with_log=any(step.log for step in steps))
        yield ""
    movers = find_movers(steps, _SHOWN_TENSORS) if len(steps) > 1 else []
    if movers:
        yield from iter_report_table(movers, _MOVER_COLUMNS, _annotate_mover)
        yield ""


def _list_figures(step: TrendStep) -> list[float | None]:
    return [step.figures.loss, step.figures.grad_norm, step.figures.learning_rate]


def _iter_step_lines(steps: Sequence[TrendStep], *, with_header: bool, with_log: bool) -> Iterator[str]:
    widths = _WIDTHS_WITH_LOG if with_log else _WIDTHS
    if with_header:
        yield apply_style(_align_cells(_NORM_TITLES + _LOG_TITLES, widths), "bold")
    for step in steps:
        summary = summarise_step(step)
        if step.step is None:
            yield from iter_paragraph_lines(name_step(step))
        number = "-" if step.step is None else str(step.step)
        cells = [number, format_number(summary.l2), format_number(summary.abs_max), _format_growth(summary.growth)]
        cells += map(_format_logged, _list_figures(step), (4, 4, 3))
        remarks = [_LOSS_REMARKS[step.loss_alert.kind]] if step.loss_alert else []
        if fastest := find_first([step], "growth"):
            remarks.append(f"{summary.growing:,} growing ({_format_growth(fastest.row.growth)})")
        if summary.nonfinite:
            remarks.append(f"{summary.nonfinite:,} not finite")
        if step.errors:
            remarks.append(format_count(len(step.errors), "error"))
        style: Style | None = None
        if summary.nonfinite or step.errors:
            style = "error"
        elif remarks:
            style = "warning"
        line, remark = _align_cells(cells, widths), ", ".join(remarks)
        if remark and len(f"{line}  {remark}") > get_screen_width():
            yield from (apply_style(line, style), apply_style(remark.rjust(len(line)), style))
        else:
            yield apply_style(f"{line}  {remark}".rstrip(), style)


def _format_logged(figure: float | None, digits: int) -> str:
    return "-" if figure is None else f"{figure:.{digits}g}".replace("nan", "NaN")


def _format_growth(growth: float | None) -> str:
    """Return a ratio such as `x1.02`, or `-` for None."""
    if growth is None:
        return "-"
    return f"x{growth:.2f}" if 0.1 <= growth < 100 else f"x{growth:.3g}"


def _align_cells(cells: Sequence[str], widths: Sequence[int]) -> str:
    """Return as many cells as there are widths."""
    return " ".join(map(str.rjust, cells, widths))


def _annotate_mover(tensor: TensorRows, cells: Sequence[str]) -> Row:
    alerts = {row.alert for row in tensor.rows if row}
    style: Style | None = None
    if "growth" in alerts:
        style = "warning"
    elif "nonfinite" in alerts:
        style = "error"
    return Row(cells, style=style)


def _format_first_norm(rows: Sequence[TrendRow | None]) -> str:
    row = next(row for row in rows if row)
    if row.alert == "nonfinite":
        return "NaN" if row.nan else "inf"
    return format_number(row.l2)


def _format_sparkline(tensor: TensorRows) -> str:
    """Return a bar for each step, or in a long run for the largest of a few. `!` marks a NaN or an infinity."""
    norms = [norm for norm in tensor.norms if 0 < norm < math.inf] or [1.0]
    # The scale is logarithmic, so that the start of an explosion still shows beside its end.
    lowest = math.log(min(norms))
    span = max(math.log(max(norms)) - lowest, 1e-9)
    steps_per_bar = math.ceil(len(tensor.rows) / _MAX_SPARKLINE_WIDTH)
    bars = ""
    for start in range(0, len(tensor.rows), steps_per_bar):
        rows = [row for row in tensor.rows[start : start + steps_per_bar] if row]
        norm = max((row.l2 for row in rows if row.l2 is not None), default=None)
        if any(row.alert == "nonfinite" for row in rows):
            bars += "!"
        elif norm is None:
            bars += " "
        else:
            height = min(1.0, (math.log(norm) - lowest) / span) if norm else 0.0
            bars += SPARKLINE_BARS[round(height * (len(SPARKLINE_BARS) - 1))]
    return bars


_MOVER_COLUMNS = [
    Column("moved most", "label", cell=str),
    Column("L2 by step", _format_sparkline, cell=str),
    Column("first", "rows", cell=_format_first_norm, align_right=True),
    Column("last", "rows", cell=lambda rows: _format_first_norm(rows[::-1]), align_right=True),
]
