"""Tracks how far one fold has come, saves that and takes it up again, and counts the progress of the whole job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from ckptool.errors import CkptoolError, StateError
from ckptool.pipeline import encoding
from ckptool.pipeline.encoding import SavedError
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.record_reader import Position, RecordReader
from ckptool.pipeline.records import Fold, WorkUnit, fingerprint_units


class Snapshot(Struct, frozen=True, gc=False):
    """A consistent point in a fold. It is replaced in one assignment, so a signal may come at any time."""

    position: Position
    partial: Any
    """The partial result of the work unit that is begun, or None between two units."""
    done_bytes: int


class _SavedSnapshot(Struct):
    """A snapshot as a state holds it, with the record reader's own serialized state."""

    reader: str
    partial: Any
    done_bytes: encoding.Count
    units: int | None = None
    """The fingerprint of the fold's work units, since results are saved by position. Versions 1 to 3 have none."""


class FoldState:
    """The results of one fold so far. They are saved in chunks under `key`, each result once."""

    def __init__(self, key: str, reader: RecordReader, journal: Journal) -> None:
        self._key = key
        self._reader = reader
        self._journal = journal
        self.results: list[Any] = []
        """A result or an error for each work unit. Only as many count as the snapshot has units completed."""
        self.snapshot = Snapshot(Position(), None, 0)
        self._saved_snapshot = self.snapshot
        self._fingerprint: int | None = None

    def restore(self, fold: Fold[Any, Any], units: Sequence[WorkUnit]) -> None:
        """Take up the fold where earlier runs left it, move the reader there, and join the journal's saves."""
        saved = self._journal.load(f"{self._key}/mark", _SavedSnapshot)
        if self._journal.file:
            self._fingerprint = fingerprint_units(units)
        if saved:
            if saved.units not in (None, self._fingerprint):
                raise self._journal.refusal_error("the ckptool that began this job saw other tensors in its input")
            try:
                self._reader.restore_state(saved.reader.encode(errors="replace"))
                partial = encoding.decode(encoding.encode(saved.partial), fold.partial_type | None)
            except StateError as error:
                raise self._journal.refusal_error(error.cause) from error
            self._load_results(fold)
            if len(self.results) + (partial is not None) > len(units):
                raise self._journal.damage_error("its counts do not match its job")
            self.snapshot = Snapshot(self._reader.position, partial, saved.done_bytes)
            self._saved_snapshot = self.snapshot
        self._journal.store_changes_on_every_save(self._key, self._collect_changes)

    def _load_results(self, fold: Fold[Any, Any]) -> None:
        result_type = fold.result_type | None if fold.survives_errors else fold.result_type
        chunk_type: Any = list[result_type]  # type: ignore[valid-type]
        while len(self.results) < self._reader.work_units_completed:
            first = len(self.results)
            chunk = self._journal.load(f"{self._key}/results/{first}", chunk_type)
            if not chunk:
                break
            errors = self._journal.load(f"{self._key}/errors/{first}", list[SavedError]) or []
            failed_positions = [position for position, result in enumerate(chunk) if result is None]
            if len(failed_positions) != len(errors):
                raise self._journal.damage_error("its errors do not match its results")
            for position, error in zip(failed_positions, errors, strict=True):
                chunk[position] = error.to_error()
            self.results += chunk
        if len(self.results) != self._reader.work_units_completed:
            raise self._journal.damage_error("its results do not match its counts")

    def _collect_changes(self) -> tuple[dict[str, Any], Callable[[], None]]:
        """Return what is not saved yet. A failed unit is None among the results, and its error is saved beside them."""
        snapshot = self.snapshot

        def mark_as_saved() -> None:
            self._saved_snapshot = snapshot

        changes: dict[str, Any] = {}
        if snapshot is not self._saved_snapshot:
            reader_state = self._reader.serialize_state(snapshot.position).decode()
            changes[f"{self._key}/mark"] = _SavedSnapshot(
                reader_state, snapshot.partial, snapshot.done_bytes, self._fingerprint
            )
        first = self._saved_snapshot.position.work_units_completed
        chunk = self.results[first : snapshot.position.work_units_completed]
        errors = [SavedError.from_error(result) for result in chunk if isinstance(result, CkptoolError)]
        if errors:
            changes[f"{self._key}/errors/{first}"] = errors
            chunk = [None if isinstance(result, CkptoolError) else result for result in chunk]
        if chunk:
            changes[f"{self._key}/results/{first}"] = chunk
        return changes, mark_as_saved


def has_saved_progress(journal: Journal, key: str) -> bool:
    """Return whether an earlier run has advanced the fold that is named `key`."""
    return journal.load(f"{key}/mark", _SavedSnapshot) is not None


class Progress:
    """The count of a job's bytes, those of earlier runs included, which it tells the caller's callback."""

    def __init__(self, callback: Callable[[int, int], None] | None) -> None:
        self._callback = callback
        self.total_bytes = 0
        """About how much the whole job reads. The job sets this, and raises it if it finds more to do."""
        self.finished_bytes = 0
        """The bytes of the folds that are finished."""
        self.current_fold_bytes = 0
        """The bytes that the fold under way has merged."""

    @property
    def done_bytes(self) -> int:
        return self.finished_bytes + self.current_fold_bytes

    @property
    def percent_done(self) -> int:
        """The share that is done, for a message about an unfinished job. It is never 100."""
        return min(99, 100 * self.done_bytes // max(1, self.total_bytes))

    def finish_fold(self, fold_bytes: int) -> None:
        """Count a fold that has ended after merging `fold_bytes`."""
        self.current_fold_bytes = 0
        self.finished_bytes += fold_bytes

    def report(self) -> None:
        """Call the callback, if there is one."""
        if self._callback:
            self._callback(self.done_bytes, self.total_bytes)
