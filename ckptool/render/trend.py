"""Print the output of `ckptool trend`: at the end, or while following a run as each step is read."""

import math
from collections.abc import Iterator, Sequence
from typing import get_args

import msgspec

from ckptool.figures import SPARKLINE_BARS, format_count, format_number, format_pipe_line
from ckptool.jobs.trend.rows import Alert, TrendRow, TrendStep
from ckptool.jobs.trend.verdict import (
    TensorRows,
    describe_finding,
    find_first,
    find_movers,
    judge_trend,
    name_run,
    name_step,
    split_into_runs,
    summarise_step,
)
from ckptool.render.csv_rows import write_csv, write_csv_lines
from ckptool.render.flags import replace_keywords_in_rows
from ckptool.render.json_lines import write_json_lines
from ckptool.render.messages import print_errors, print_message, print_verdict
from ckptool.render.tables import Column, Row, iter_paragraph_lines, iter_table_lines
from ckptool.render.terminal import Style, apply_style, is_terminal, write_lines
from ckptool.text import to_json_types

_SHOWN_TENSORS = 5
_MAX_SPARKLINE_WIDTH = 24
_STEP_TITLES = ("step", "L2", "max |x|", "growth")
_STEP_COLUMN_WIDTH = 10
"""The columns of the steps have a fixed width, since a live run's lines are printed one by one."""
_MOVER_COLUMNS = [
    Column("moved most"),
    Column("L2 by step"),
    Column("first", align_right=True),
    Column("last", align_right=True),
]


class TrendPrinter:
    """Collects the steps of `trend`, and prints them."""

    def __init__(self, *, as_json: bool, as_csv: bool, is_live: bool, check: bool) -> None:
        self._check = check
        self._as_json = as_json
        self._as_csv = as_csv
        self._is_for_person = not as_json and not as_csv and is_terminal()
        self._is_live = is_live
        self._steps: list[TrendStep] = []
        self._announced: set[tuple[str, Alert]] = set()

    def add_step(self, step: TrendStep) -> None:
        """Take the next step. That of a live run is printed at once."""
        replace_keywords_in_rows(step.rows)
        previous = self._steps[-1] if self._steps else None
        self._steps.append(step)
        if not self._is_live:
            return
        if self._is_for_person:
            if previous and previous.series != step.series:
                write_lines(iter_paragraph_lines(name_run([step]), "accent"))
            write_lines(_iter_step_lines([step], with_header=previous is None))
        elif self._as_csv:
            # The header cannot wait to see which keys the rows will use.
            if previous is None:
                write_csv_lines([TrendRow.__struct_fields__])
            write_csv_lines(msgspec.structs.astuple(row) for row in step.rows)
        else:
            self._write_for_program([step])
        print_errors(step.errors)
        self._announce_first_alerts(step)

    def finish(self) -> None:
        """Print what has not been printed yet, and last the verdict."""
        runs = split_into_runs(self._steps)
        if not self._is_live:
            print_errors(error for step in self._steps for error in step.errors)
            if not self._is_for_person:
                self._write_for_program(self._steps)
        for number, steps in enumerate(runs):
            title = name_run(steps) if len(runs) > 1 else None
            if self._is_for_person:
                if self._is_live and not number:
                    write_lines([""])
                write_lines(_iter_run_lines(steps, title, with_steps=not self._is_live))
            if title:
                verdict = judge_trend(steps, check=self._check)
                print_verdict(verdict._replace(text=f"{title}: {verdict.text}"), after_table=self._is_for_person)
                if self._is_for_person:
                    write_lines([""])
        print_verdict(judge_trend(self._steps, check=self._check), after_table=self._is_for_person)

    def _write_for_program(self, steps: Sequence[TrendStep]) -> None:
        rows = [row for step in steps for row in step.rows]
        if self._as_json:
            write_json_lines([to_json_types(row) if row.l2 == math.inf else row for row in rows])
        elif self._as_csv:
            write_csv(rows, TrendRow)
        else:
            write_lines(_format_pipe_line(step) for step in steps)

    def _announce_first_alerts(self, step: TrendStep) -> None:
        """Name the tensor as soon as a live run has its first alert of a kind."""
        for alert in get_args(Alert):
            if (step.series, alert) in self._announced or all(row.alert != alert for row in step.rows):
                continue
            self._announced.add((step.series, alert))
            finding = find_first([earlier for earlier in self._steps if earlier.series == step.series], alert)
            assert finding
            if self._is_for_person:
                write_lines(iter_paragraph_lines(describe_finding(finding), "error"))
            else:
                print_message("warning", describe_finding(finding))


def _format_pipe_line(step: TrendStep) -> str:
    summary = summarise_step(step)
    fields = [step.checkpoint, step.step, summary.l2, summary.abs_max, summary.growth]
    if finding := find_first([step], "nonfinite") or find_first([step], "growth"):
        return format_pipe_line([*fields, finding.row.alert, finding.row.name])
    return format_pipe_line([*fields, "error" if step.errors else None, None])


def _iter_run_lines(steps: list[TrendStep], title: str | None, *, with_steps: bool) -> Iterator[str]:
    if title:
        yield from iter_paragraph_lines(title, "accent")
    if with_steps:
        yield from _iter_step_lines(steps, with_header=True)
        yield ""
    movers = find_movers(steps, _SHOWN_TENSORS) if len(steps) > 1 else []
    if movers:
        yield from iter_table_lines(_MOVER_COLUMNS, [_make_mover_row(tensor) for tensor in movers])
        yield ""


def _iter_step_lines(steps: Sequence[TrendStep], *, with_header: bool) -> Iterator[str]:
    if with_header:
        yield apply_style(_align_cells(_STEP_TITLES), "bold")
    for step in steps:
        summary = summarise_step(step)
        if step.step is None:
            yield from iter_paragraph_lines(name_step(step))
        number = "-" if step.step is None else str(step.step)
        cells = [number, format_number(summary.l2), format_number(summary.abs_max), _format_growth(summary.growth)]
        remarks = []
        if fastest := find_first([step], "growth"):
            remarks.append(f"{summary.growing:,} growing ({_format_growth(fastest.row.growth)})")
        if summary.nonfinite:
            remarks.append(f"{summary.nonfinite:,} not finite")
        if step.errors:
            remarks.append(format_count(len(step.errors), "error"))
        style: Style | None = None
        if summary.nonfinite or step.errors:
            style = "error"
        elif summary.growing:
            style = "warning"
        yield apply_style(f"{_align_cells(cells)}  {', '.join(remarks)}".rstrip(), style)


def _format_growth(growth: float | None) -> str:
    """Return a ratio such as `x1.02`, or `-` for None."""
    if growth is None:
        return "-"
    return f"x{growth:.2f}" if 0.1 <= growth < 100 else f"x{growth:.3g}"


def _align_cells(cells: Sequence[str]) -> str:
    return " ".join(cell.rjust(_STEP_COLUMN_WIDTH) for cell in cells)


def _make_mover_row(tensor: TensorRows) -> Row:
    rows = [row for row in tensor.rows if row]
    alerts = {row.alert for row in rows}
    style: Style | None = None
    if "growth" in alerts:
        style = "warning"
    elif "nonfinite" in alerts:
        style = "error"
    return Row([tensor.label, _format_sparkline(tensor), _format_norm(rows[0]), _format_norm(rows[-1])], style=style)


def _format_norm(row: TrendRow) -> str:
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
