"""Takes a job through many checkpoints, one after another, and saves the rows of each once it is finished."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic

from ckptool.errors import CkptoolError
from ckptool.jobs.report import FailedRow, Report, RowT
from ckptool.jobs.unused_options import warn_of_unused_excludes
from ckptool.pipeline import inputs
from ckptool.pipeline.encoding import SavedError
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.input_series import InputSeries, SeriesInput
from ckptool.pipeline.inputs import PinnedInput
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import Target
from ckptool.storage.registry import open_store


class EachCheckpointJob(Generic[RowT]):
    """The base of a job that examines each checkpoint by itself. One that fails gets a row, and the job goes on."""

    row_type: type[RowT]
    needs_every_shard = True
    """Whether it examines more than the selected tensors, and so opens even the shards that hold none of them."""

    def __init__(self, engine: Engine, selectors: Selectors) -> None:
        self._excludes_without_warning = list(selectors.exclude)
        self._engine = engine
        self._journal = engine.journal
        self._selectors = selectors
        self._last_selection: tuple[Checkpoint, list[Selected]] | None = None

    def estimate_bytes(self, checkpoint: Checkpoint) -> int:
        """Return about how many bytes `examine` will read."""
        raise NotImplementedError

    def examine(self, key: str, label: str, checkpoint: Checkpoint) -> list[RowT | FailedRow[RowT]]:
        """Return the rows of one checkpoint, which call it `label`. The keys of its folds must start with `key`."""
        raise NotImplementedError

    def make_failed_row(self, label: str, error: CkptoolError, name: str | None = None) -> FailedRow[RowT]:
        """Return the row of a checkpoint that failed as a whole, or of its tensor `name`."""
        raise NotImplementedError

    def select(self, checkpoint: Checkpoint) -> list[Selected]:
        """Return the selected tensors. The last answer is kept, since a checkpoint is estimated and then examined."""
        if self._last_selection is None or self._last_selection[0] is not checkpoint:
            self._last_selection = (checkpoint, self._selectors.resolve(checkpoint))
        return self._last_selection[1]

    def examine_all(self, targets: list[Target]) -> Report[RowT]:
        """Return the rows of every checkpoint that `targets` mean. One that is finished is never opened again."""
        series = InputSeries(self._engine, targets, () if self.needs_every_shard else self._selectors.wanted_names)
        if self._journal.file is None and self._engine.run.progress is None:
            # Nothing needs the whole list beforehand, so the reading begins as soon as the first checkpoint is open.
            with series.discover_in_background() as items:
                return self._examine_in_turn(series, items, finished={})
        all_pinned = series.load_pinned()
        if all_pinned is None:
            all_pinned, finished = self._pin(series)
        else:
            finished = self._load_finished(all_pinned)
        self._engine.progress.total_bytes = sum(pinned.nbytes for pinned in all_pinned)
        with series.reopen_in_background(all_pinned, finished) as items:
            return self._examine_in_turn(series, items, finished)

    def _pin(self, series: InputSeries) -> tuple[list[PinnedInput], dict[int, list[RowT | FailedRow[RowT]]]]:
        """Pin all the checkpoints. Return them, and by number the rows of those that have failed already."""
        items = series.pin_all(self.estimate_bytes)
        finished: dict[int, list[RowT | FailedRow[RowT]]] = {}
        for number, item in enumerate(items):
            if item.error:
                finished[number] = [self.make_failed_row(item.pinned.name, item.error)]
                self._store_rows(number, finished[number])
        all_pinned = [item.pinned for item in items]
        self._journal.store("inputs", all_pinned)
        return all_pinned, finished

    def _load_finished(self, all_pinned: list[PinnedInput]) -> dict[int, list[RowT | FailedRow[RowT]]]:
        """Return by number the rows of the checkpoints that earlier runs finished. The others must be unchanged."""
        finished = {}
        for number, pinned in enumerate(all_pinned):
            rows = self._load_rows(number)
            if rows is None:
                inputs.require_pinned_files(self._journal, open_store(pinned.name), pinned)
            else:
                finished[number] = rows
        return finished

    def _examine_in_turn(
        self, series: InputSeries, items: Iterable[SeriesInput], finished: dict[int, list[RowT | FailedRow[RowT]]]
    ) -> Report[RowT]:
        all_rows: list[RowT | FailedRow[RowT]] = []
        finished_bytes = 0
        for number, item in enumerate(items):
            self._engine.progress.finished_bytes = finished_bytes
            rows = finished.get(number)
            if rows is None:
                key = f"work/{number}/"
                rows = self._examine_or_fail(key, series, item)
                self._store_rows(number, rows)
                self._journal.drop(key)
            all_rows += rows
            finished_bytes += item.pinned.nbytes
        return Report(all_rows)

    def _examine_or_fail(self, key: str, series: InputSeries, item: SeriesInput) -> list[RowT | FailedRow[RowT]]:
        label = item.pinned.name
        try:
            checkpoint = series.get_checkpoint(item)
            checkpoint.tell_notes()
            if not item.pinned.nbytes:
                item.pinned.nbytes = self.estimate_bytes(checkpoint)
            self._excludes_without_warning = warn_of_unused_excludes(self._excludes_without_warning, checkpoint)
            self._engine.start_checkpoint(item.pinned.nbytes)
            rows = self.examine(key, label, checkpoint)
            inputs.require_local_files_unchanged(checkpoint)
        except CkptoolError as error:
            self._engine.raise_if_fatal(error)
            return [self.make_failed_row(label, error)]
        return rows

    def _store_rows(self, number: int, rows: list[RowT | FailedRow[RowT]]) -> None:
        if self._journal.file is None:
            return
        report = Report(rows)
        values: dict[str, Any] = {f"rows/{number}": report}
        if report.errors:
            values[f"row_errors/{number}"] = [SavedError.from_error(error) for error in report.errors]
        self._journal.store_all(values)

    def _load_rows(self, number: int) -> list[RowT | FailedRow[RowT]] | None:
        rows_type: Any = list[self.row_type]  # type: ignore[name-defined]
        rows = self._journal.load(f"rows/{number}", rows_type)
        if rows is None:
            return None
        errors = self._journal.load(f"row_errors/{number}", list[SavedError]) or []
        failed_positions = [position for position, row in enumerate(rows) if row.error]
        if len(failed_positions) != len(errors):
            raise self._journal.damage_error("its errors do not match its rows")
        for position, error in zip(failed_positions, errors, strict=True):
            rows[position] = FailedRow(rows[position], error.to_error())
        return list(rows)
