"""The job `verify`: it reads every value, which checks the checksums, and for a manifest digests it."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias, get_args

from msgspec import Struct
from msgspec.structs import replace

from ckptool import notes
from ckptool.conventions import is_module_name
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.source import Source
from ckptool.errors import (
    CkptoolError,
    CorruptError,
    MissingError,
    NotFoundError,
    UnsupportedError,
    UsageError,
    short_path,
)
from ckptool.jobs.bundling import fold_with_bundles
from ckptool.jobs.driver import Driver, Examiner
from ckptool.jobs.fit import list_misfits
from ckptool.jobs.report import FailedRow, Report, Verdict, list_errors
from ckptool.jobs.selections import (
    estimate_bytes,
    iter_losses,
    order_by_storage,
    restore_order,
    start_shared_checks,
)
from ckptool.jobs.verify.download_check import DownloadCheck, is_read_by_hashing, normalise_path
from ckptool.jobs.verify.folders import Folders
from ckptool.jobs.verify.folds import BundleCheckFold, CheckFold, DigestFold
from ckptool.jobs.verify.manifest import (
    ManifestEntry,
    compute_fingerprint,
    read_manifest,
    require_savable,
    save_manifest,
)
from ckptool.jobs.warnings import drop_reported, list_damage, warn_of_unreported
from ckptool.pipeline.engine import Engine, Run, start_job
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES
from ckptool.pipeline.migrations.values import is_manifest_of_stored_view, is_tensor_in_manifest
from ckptool.pipeline.output import refuse_existing_output
from ckptool.pipeline.shared_checks import SharedChecks
from ckptool.reader.cache import ReaderCache
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.index_audit import find_unindexed, iter_index_faults
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.shared_checksums import list_unjoined_checksums
from ckptool.reader.targets import CheckpointLike, Target, list_targets
from ckptool.reader.tensor import Tensor
from ckptool.storage import pathnames, urls
from ckptool.storage.outputs.stream import refuse_overwriting
from ckptool.storage.registry import open_file
from ckptool.storage.store import Store, is_within
from ckptool.tables.sparse import SparsePiece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape
from ckptool.text import format_count

Status: TypeAlias = Literal["ok", "unchecked", "corrupt", "missing", "extra", "misfit", "error"]

_DAMAGE_STATUSES = ("corrupt", "missing", "extra")
_WORDS_FOR_STATUS = {status: status for status in get_args(Status)} | {"error": "not examined"}


class VerifyRow(Struct, omit_defaults=True, gc=False):
    """The status of one tensor, or a fault that is no one tensor's."""

    checkpoint: str
    name: str | None
    """None for what concerns a whole file."""
    status: Status
    """`extra` is a tensor that the index or manifest lacks; `error` is one that could not be examined."""
    dtype: str | None = None
    shape: Shape | None = None
    reads_as: str | None = None
    """The dtype of the digested bytes, where it is not the stored one."""
    digest: str | None = None
    error: str | None = None


_Row: TypeAlias = VerifyRow | FailedRow[VerifyRow]


@notes.kept_in_result
def verify(
    checkpoints: CheckpointLike | Iterable[CheckpointLike],
    select: str | Iterable[str] = (),
    *,
    exclude: str | Iterable[str] = (),
    save: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    force: bool = False,
    role: str | Iterable[str] = (),
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
    run: Run | None = None,
) -> Report[VerifyRow]:
    """Return a row for each tensor, and for each fault that is no one tensor's.

    A folder means all that it holds, but for a manifest only its model. `save` writes a manifest of digests if nothing
    is wrong, and replaces a file only with `force`. `against` compares the tensors with one. Quantized weights are
    checked as their stored codes and scales, unless `dequantize` is true.
    """
    # A reader that is open already has parsed its headers and may hold decoded chunks, and would not see damage
    # that has come to those since.
    targets = list_targets(
        checkpoints,
        ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale),
        own_cache=ReaderCache(),
    )
    for target in targets:
        target.default_to_stored()
    selectors = Selectors.of(select, exclude, role=role)
    expected = None
    if against is not None:
        against = urls.strip_secrets(os.fspath(against))
        expected = read_manifest(against)
        for target in targets:  # A manifest of an earlier version, or of the first module's file, has no others.
            target.takes_modules = any(map(is_module_name, expected))
    if save is not None:
        save = urls.name_output(save)
        refuse_overwriting(save, inputs=[open_file(against)] if against else [], state=run.state if run else None)
    has_state = run is not None and run.state is not None
    job = {
        "command": "verify",
        "checkpoints": targets,
        "selection": selectors,
        "save": pathnames.absolute(save) if save else save,
        # Only a state needs the fingerprint, which takes long for a large manifest.
        "manifest": compute_fingerprint(expected) if expected is not None and has_state else None,
    }
    with start_job(run, job, may_use_cluster=True) as engine:
        if save is not None and not engine.is_resumed:
            require_savable(engine, save, targets)
        if save is not None:
            refuse_existing_output(save, engine.journal, force=force)
        with_digests = save is not None or expected is not None
        if expected is not None:
            expected = {name: entry for name, entry in expected.items() if is_tensor_in_manifest(entry.dtype)}
            if dequantize and is_manifest_of_stored_view({name: entry.digest for name, entry in expected.items()}):
                for target in targets:
                    target.options = replace(target.options, dequantize=False)
        verifier = _Verifier(engine, selectors, expected=expected, with_digests=with_digests)
        report = verifier.add_faults_of_downloads(Driver(verifier, targets).examine_all(), targets)
        for error in verifier.folders.check_selectors(report):
            report.append(VerifyRow(error.path or "", None, "error", error=str(error)))
            report.errors.append(error)
        report.outcome = _judge_verify(report, verifier.folders, has_edits=verifier.downloads.has_edits)
        if save is not None and report.exit_code:
            notes.warn(f"{save} is not written, since it would vouch for a checkpoint that has not passed")
        elif save is not None:
            save_manifest(engine, save, [_make_manifest_entry(row) for row in report], force=force)
        return report


def _judge_verify(rows: Sequence[VerifyRow], folders: Folders, *, has_edits: bool) -> Verdict:
    """Return whether the tensors are damaged. Values that no checksum covers are never called intact."""
    statuses = {row.status for row in rows}
    is_damaged = not statuses.isdisjoint(_DAMAGE_STATUSES)
    if is_damaged:
        finding = "Damaged"
    elif "misfit" in statuses:
        finding = "Does not fit its config"
    elif "error" in statuses or not rows:
        finding = "Undecided"
    elif "unchecked" in statuses:
        finding = f"Sound in structure, but no checksum covers {'some of ' if 'ok' in statuses else ''}the values"
    elif has_edits:
        finding = "The tensors are intact, but other files have changed since the download"
    else:
        finding = "The files that are there are intact" if folders.untraceable else "Intact"
    if folders.untraceable and not is_damaged:
        finding += f". The save would not show the loss of {folders.untraceable}"
    text = f"{finding}. {count_statuses(rows)}{folders.describe()}"
    has_finding = is_damaged or "misfit" in statuses
    return Verdict.of(text, has_error="error" in statuses, has_gap=not rows, has_finding=has_finding)


def count_statuses(rows: Sequence[VerifyRow]) -> str:
    """Return how many tensors have each status, and how many faults concern a whole file."""
    counts: Counter[str] = Counter(row.status for row in rows if row.name is not None)
    text = format_count(counts.total(), "tensor")
    if parts := [f"{counts[status]:,} {words}" for status, words in _WORDS_FOR_STATUS.items() if counts[status]]:
        text += f": {', '.join(parts)}"
    if file_faults := len(rows) - counts.total():
        text += f"; {format_count(file_faults, 'fault')} outside any tensor"
    return text


class _Verifier(Examiner[VerifyRow]):
    """Verifies one checkpoint."""

    row_type = VerifyRow

    def __init__(
        self,
        engine: Engine,
        selectors: Selectors,
        *,
        expected: dict[str, ManifestEntry] | None,
        with_digests: bool,
    ) -> None:
        super().__init__(engine, selectors)
        self._expected = expected
        self._with_digests = with_digests
        is_new_job = engine.journal.first_version >= FIRST_VERSION_WITH_VALUES
        # A manifest is of one model, and so was the job of an earlier version.
        self._takes_everything = is_new_job and not with_digests
        self._judges_fit = is_new_job and selectors == Selectors()
        self.folders = Folders(engine.journal, selectors)
        self.downloads = DownloadCheck(engine, has_manifest=expected is not None)

    def find(self, target: Target, store: Store) -> Sequence[Source | CkptoolError]:
        found = self.folders.find(target, store) if self._takes_everything else None
        return found or super().find(target, store)

    def tell_notes(self, checkpoint: Checkpoint) -> None:
        if checkpoint not in self.folders:
            super().tell_notes(checkpoint)

    def resolve(self, checkpoint: Checkpoint) -> list[Selected]:
        return self.folders.resolve(checkpoint) if checkpoint in self.folders else super().resolve(checkpoint)

    def estimate_bytes(self, checkpoint: Checkpoint) -> int:
        selections = self.select(checkpoint)
        if any(selected.index is not None for selected in selections):
            raise UsageError("checksums cover whole tensors, so verify takes no index", path=checkpoint.path)
        hashed = self.downloads.plan(checkpoint, [selected.tensor for selected in selections])
        unread = self._leave_out_hashed(selections, hashed)
        nbytes = estimate_bytes(unread) + sum(file.size for file, _ in hashed.values())
        if not self._with_digests:
            sparse = [selected for selected in unread if isinstance(selected.tensor.single_piece, SparsePiece)]
            nbytes += sum(selected.tensor.nbytes or 0 for selected in sparse) - estimate_bytes(sparse)
        return nbytes

    def make_failed_row(self, label: str, error: CkptoolError, name: str | None = None) -> FailedRow[VerifyRow]:
        return FailedRow(VerifyRow(label, name, _status_of(error)), error)

    def examine(self, key: str, label: str, checkpoint: Checkpoint) -> list[_Row]:
        selections = self.select(checkpoint)
        checks = start_shared_checks(self.engine, f"{key}checksums", checkpoint, selections, verify=True)
        hashed = self.downloads.check_checkpoint(f"{key}hub", checkpoint, [each.tensor for each in selections])
        unread = self._leave_out_hashed(selections, hashed.paths)
        results = self._read_tensors(f"{key}check", unread)
        if len(unread) < len(selections):
            result_of_name = {each.tensor.name: result for each, result in zip(unread, results, strict=True)}
            results = [result_of_name.get(each.tensor.name, "") for each in selections]
        covered_files, file_faults = self._check_files(checkpoint, checks)
        covered_files |= hashed.intact
        unjoined_status: Literal["ok", "unchecked"] | None = None
        if self._takes_everything and self.selectors == Selectors():
            checksums = list_unjoined_checksums(checkpoint)
            file_faults += [error for _, error in SharedChecks(self.engine, f"{key}unjoined", checksums).finish()]
            unjoined_status = "ok" if checksums and not file_faults else "unchecked"
            file_faults += self.folders.iter_absent_ranks(checkpoint)
        if self._expected is None:  # A manifest lists all that should be there.
            self.folders.remember_untraceable(checkpoint)
        has_checksums = _has_any_checksum(checkpoint, covered_files)
        unindexed = find_unindexed(checkpoint)
        sorted_names = sorted(selected.tensor.name for selected in selections)

        rows: list[_Row] = []
        for selected, digest in zip(selections, results, strict=True):
            tensor = selected.tensor
            if isinstance(digest, CkptoolError):
                rows.append(self.make_failed_row(label, digest, tensor.name))
                continue
            # An empty tensor has no values to check, so it goes with the rest of its checkpoint.
            is_checked = _is_under_checksums(tensor, covered_files) or (has_checksums and not tensor.size)
            if hashed.edited and hashed.is_edited(tensor):
                is_checked = False
            row = VerifyRow(label, tensor.name, "ok" if is_checked else "unchecked")
            error = self._add_digest(row, tensor, digest) if self._with_digests else None
            if hashed.errors and row.status == "unchecked" and (error := hashed.find_error(tensor)):
                row.status = _status_of(error)
            if error is None and self._is_unexamined(row, tensor, sorted_names):
                row.status = "error"
                error = tensor.explain_undecoded()
            if error is None and tensor.name in unindexed:
                row.status = "extra"
                error = unindexed[tensor.name]
            rows.append(FailedRow(row, error) if error else row)
        for name, error in iter_losses(checkpoint, self.selectors):
            # Where it is not known how a tensor's parts fit together, their checksums still vouch for them.
            is_unjoined = isinstance(error, UnsupportedError) and error.path not in checkpoint.source.shards
            if name and is_unjoined and checkpoint.catalog().is_joined and unjoined_status and not self._with_digests:
                rows.append(VerifyRow(label, name, unjoined_status))
            else:
                rows.append(self.make_failed_row(label, error, name))
        rows += self._iter_rows_of_absent_tensors(label, checkpoint)
        if self._judges_fit:
            _add_misfits(rows, label, checkpoint)

        damage = list_damage(checkpoint)
        if not self.selectors.include:
            file_faults = [problem for problem in damage if problem.tensor is None] + file_faults
        # A short or missing file needs no row of its own once its tensors have theirs.
        rows += [self.make_failed_row(label, fault) for fault in drop_reported(file_faults, list_errors(rows))]
        warn_of_unreported(damage, reported=list_errors(rows))
        return rows

    def add_faults_of_downloads(self, report: Report[VerifyRow], targets: Sequence[Target]) -> Report[VerifyRow]:
        """Return the report with the faults of a download's other files. One may explain why a row is an `error`."""
        faults = self.downloads.check_rest(
            targets,
            report.errors,
            takes_side_files=not self.selectors.include,
            takes_weights=self._takes_everything and self.selectors == Selectors(),
        )
        if not faults:
            return report
        fault_of_path = {fault.path: fault for fault in faults}
        errors = iter(report.errors)
        rows: list[_Row] = []
        for row in report:
            error = next(errors) if row.error else None
            if error and row.status == "error":
                path = normalise_path(error.path)
                if fault := fault_of_path.get(path):
                    rows.append(self.make_failed_row(row.checkpoint, fault.for_tensor(row.name), row.name))
                    continue
                is_without_checkpoint = isinstance(error, NotFoundError) and not self.selectors.include
                if is_without_checkpoint and any(is_within(fault.path or "", path) for fault in faults):
                    continue
            rows.append(FailedRow(row, error) if error else row)
        for fault in drop_reported(faults, list_errors(rows)):
            rows.append(self.make_failed_row(short_path(fault.path or ""), fault))
        return Report(rows)

    def _leave_out_hashed(self, selections: list[Selected], hashed_paths: Collection[str]) -> list[Selected]:
        """Return the selections that must still be read once those files have been hashed."""
        if self._with_digests or not hashed_paths:
            return selections
        return [selected for selected in selections if not is_read_by_hashing(selected.tensor, hashed_paths)]

    def _is_unexamined(self, row: VerifyRow, tensor: Tensor, sorted_names: list[str]) -> bool:
        """Return whether a tensor cannot be decoded, and no checksum of its stored bytes makes up for that.

        Only a digest shows that it is what a manifest lists, but a TensorFlow variant has no values to digest.
        """
        if tensor.value_dtype is not None or not tensor.size or tensor.dtype == "variant":
            return False
        if tensor.entry.nbytes is None and _has_name_under(tensor.name, sorted_names):
            return False  # A tensor subclass stores only its inner tensors, which have rows of their own.
        return row.status == "unchecked" or self._expected is not None

    def _read_tensors(self, key: str, selections: list[Selected]) -> list[str | CkptoolError]:
        """Read the tensors in storage order. Return each one's error or digest, which is empty if none is wanted."""
        order = order_by_storage([selected.tensor for selected in selections])
        stored = [selections[position] for position in order]
        results = fold_with_bundles(
            self.engine,
            key,
            [[selected.tensor for selected in stored]],
            BundleCheckFold(self._with_digests),
            lambda positions: self._read_singly(key, [stored[position] for position in positions]),
        )
        return restore_order(results, order)

    def _read_singly(self, key: str, selections: list[Selected]) -> list[str | CkptoolError]:
        fold = CheckFold()
        if self._with_digests:
            dtypes = [selected.tensor.value_dtype for selected in selections]
            fold = DigestFold({work for work, dtype in enumerate(dtypes) if dtype == "string"})
        return self.engine.fold(key, fold, [fold.make_unit(selected) for selected in selections])

    def _check_files(self, checkpoint: Checkpoint, checks: SharedChecks) -> tuple[set[str], list[CkptoolError]]:
        """Return the files whose every tensor lies under a checksum that holds, and the faults outside any tensor."""
        covered_files = set()
        faults = list(iter_index_faults(checkpoint))
        error_of_shard: dict[str, CkptoolError] = {}
        for shared, error in checks.finish():
            error_of_shard.setdefault(shared.address.shard, error)
        for shard in checkpoint.catalog().shards:
            table = shard.table
            if table is None:
                continue
            if shard.file.path in error_of_shard:
                faults.append(error_of_shard[shard.file.path])
                continue
            if table.checksums_cover_values:
                covered_files |= {checksum.source.path for checksum in table.checksums}
            try:
                table.read_metadata()
            except CkptoolError as error:
                self.engine.raise_if_fatal(error)
                faults.append(error)
        return covered_files, faults

    def _add_digest(self, row: VerifyRow, tensor: Tensor, digest: str) -> CkptoolError | None:
        """Give the row what a manifest says of a tensor. Return how it differs from the expected one, if it does."""
        row.dtype = tensor.dtype
        row.shape = tensor.shape
        row.digest = digest if tensor.value_dtype else None
        digested_dtype = _find_digested_dtype(tensor.value_dtype or tensor.dtype)
        row.reads_as = digested_dtype if digested_dtype != tensor.dtype else None
        if self._expected is None:
            return None
        row.status, cause = _compare_with_manifest(row, self._expected.get(tensor.name))
        error_type = UnsupportedError if row.status == "error" else CorruptError
        return error_type(cause, path=row.checkpoint, tensor=row.name) if cause else None

    def _iter_rows_of_absent_tensors(self, label: str, checkpoint: Checkpoint) -> Iterator[_Row]:
        """Yield a row for each selected tensor that only the manifest knows."""
        if self._expected is None:
            return
        absent = [name for name in self._expected if name not in checkpoint and name not in checkpoint.lost]
        for name in self.selectors.would_match(checkpoint, absent):
            error = MissingError("the manifest lists it, but it is missing", path=label, tensor=name)
            yield self.make_failed_row(label, error, name)


def _add_misfits(rows: list[_Row], label: str, checkpoint: Checkpoint) -> None:
    """Put each misfit into its tensor's row if that has no other fault, and else into a row of its own."""
    for misfit in list_misfits(checkpoint):
        hint = f"{misfit.hint} Run: {misfit.command}" if misfit.command else misfit.hint
        error = CkptoolError(misfit.cause, path=label, tensor=misfit.name, hint=hint)
        for position, row in enumerate(rows):
            if isinstance(row, VerifyRow) and row.name == misfit.name:
                row.status = "misfit"
                rows[position] = FailedRow(row, error)
                break
        else:
            rows.append(FailedRow(VerifyRow(label, misfit.name, "misfit"), error))


def _status_of(error: CkptoolError) -> Status:
    if isinstance(error, CorruptError):
        return "corrupt"
    return "missing" if isinstance(error, MissingError) else "error"


def _has_name_under(name: str, sorted_names: list[str]) -> bool:
    position = bisect_left(sorted_names, f"{name}.")
    return position < len(sorted_names) and sorted_names[position].startswith(f"{name}.")


def _has_any_checksum(checkpoint: Checkpoint, covered_files: Collection[str]) -> bool:
    for entry in checkpoint.catalog().entries.values():
        for piece in entry.pieces:
            if piece.has_checksum or piece.file in covered_files:
                return True
    return False


def _is_under_checksums(tensor: Tensor, covered_files: Collection[str]) -> bool:
    pieces = tensor.entry.pieces
    return bool(pieces) and all(piece.is_under_checksums(covered_files) for piece in pieces)


def _find_digested_dtype(dtype: str) -> str:
    """Return the dtype of the array that values of `dtype` are read into, such as int8 for qint8."""
    return DTYPES[dtype].array_name if dtype in DTYPES and dtype != "string" else dtype


def _make_manifest_entry(row: VerifyRow) -> ManifestEntry:
    assert row.name is not None and row.dtype is not None and row.shape is not None  # Only a failed row lacks them.
    return ManifestEntry(name=row.name, dtype=row.dtype, shape=row.shape, digest=row.digest, reads_as=row.reads_as)


def _compare_with_manifest(row: VerifyRow, entry: ManifestEntry | None) -> tuple[Status, str | None]:
    """Return the status that the manifest's entry gives the row, and what is wrong if anything is."""
    if entry is None:
        return "extra", "it is extra: the manifest does not list it"
    has_same_dtype = _find_digested_dtype(entry.reads_as or entry.dtype) == (row.reads_as or row.dtype)
    if not has_same_dtype or entry.shape != row.shape:
        found = f"{row.dtype} {list(row.shape or ())}"
        return "corrupt", f"it is {found}, but {entry.dtype} {list(entry.shape)} in the manifest"
    if row.digest is None:
        return row.status, None
    if entry.digest is None:
        return "error", "the manifest has no digest of it, since it could not be decoded when that was saved"
    if entry.digest.lower() != row.digest:
        return "corrupt", "its values do not match the manifest's digest"
    return "ok", None
