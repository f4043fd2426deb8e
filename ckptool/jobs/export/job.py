"""The job `export`: it plans the output, and writes it as one resumable stream."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ckptool import notes
from ckptool.assembly.derived import DerivedPiece
from ckptool.assembly.quantized.detection import as_values
from ckptool.discovery.model_options import ModelOptions
from ckptool.errors import NotFoundError, UsageError
from ckptool.figures import format_count, format_size
from ckptool.jobs.damage import counting_lost_tensors, warn_of_damage
from ckptool.jobs.export.codes import explain_misfit, takes_the_selected_weights
from ckptool.jobs.export.destination import Destination
from ckptool.jobs.export.folder import lay_out_folder
from ckptool.jobs.export.layouts import OutputLayout, lay_out_file
from ckptool.jobs.export.metadata import check_metadata, plan_metadata
from ckptool.jobs.export.plan import PlannedTensor, TensorOptions, plan_tensors
from ckptool.jobs.renaming import Renames
from ckptool.jobs.report import Report, Verdict
from ckptool.jobs.selections import estimate_bytes
from ckptool.kernels.casting import parse_target_dtype
from ckptool.pipeline import inputs
from ckptool.pipeline.engine import Engine, start_job
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES
from ckptool.pipeline.run import Run
from ckptool.pipeline.shared_checks import SharedChecks
from ckptool.pipeline.work_units import WorkUnit
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.shared_checksums import SharedChecksum, choose_shared_checksums, list_table_checksums
from ckptool.reader.targets import CheckpointLike, Target
from ckptool.reader.views import Flattened
from ckptool.storage import pathnames
from ckptool.storage.urls import name_output
from ckptool.tensors.selection import Shape


class ExportRow(Struct, gc=False):
    """One tensor as it is written."""

    name: str
    source: str
    """Its name in the checkpoint."""
    dtype: str
    shape: Shape
    nbytes: int
    file: str


class _Request(Struct, kw_only=True):
    """What the user has asked of an export."""

    target: Target
    destination: Destination
    options: TensorOptions
    metadata: dict[str, str]
    keeps_metadata: bool

    def describe(self) -> dict[str, object]:
        """Return how a state records the job. What version 1 lacked is left out unless it is used."""
        options = self.options
        job = {
            "command": "export",
            "checkpoint": self.target,
            "output": pathnames.absolute(self.destination.path),
            "selection": options.selectors,
            "rename": options.renames.rules,
            "dtype": options.dtype,
            "shards": self.destination.max_shard_size,
        }
        newer = {
            "folder": self.destination.is_folder and self.destination.max_shard_size is None,
            "model": options.model,
            "transpose": options.transpose,
            "metadata": list(self.metadata.items()),
            "no_metadata": not self.keeps_metadata,
        }
        return job | {key: value for key, value in newer.items() if value}


@notes.kept_in_result
def export(
    checkpoint: CheckpointLike,
    output: str | os.PathLike[str],
    select: str | Iterable[str] = (),
    *,
    exclude: str | Iterable[str] = (),
    index: str | None = None,
    rename: str | Iterable[str] = (),
    dtype: str | None = None,
    max_shard_size: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    role: str | Iterable[str] = (),
    model: bool = False,
    transpose: str | Iterable[str] = (),
    metadata: Mapping[str, str] | None = None,
    no_metadata: bool = False,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    run: Run | None = None,
) -> Report[ExportRow]:
    """Write the selected tensors to `output`, and return a row for each.

    `output` is a Hugging Face folder if it is a folder, ends in `/` or `max_shard_size` is given, in bytes. Otherwise
    it is an npz file if it ends in `.npz`, and else a safetensors file. `force` lets it replace a file or, in a folder,
    what the export writes and what would contradict that. `model` takes the model out of a training checkpoint. Then
    `select`, `rename` and `transpose` apply, in that order. Quantized weights are written as values, unless a folder
    can take their codes as they are.
    """
    state = run.state if run else None
    destination = Destination.of(name_output(output), max_shard_size, force=force, state=state)
    request = _Request(
        options=TensorOptions(
            model=model,
            selectors=Selectors.of(select, exclude, index, role),
            renames=Renames(rename),
            transpose=[transpose] if isinstance(transpose, str) else list(transpose),
            dtype=parse_target_dtype(dtype) if dtype else None,
        ),
        target=Target(checkpoint, ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter)),
        destination=destination,
        metadata=check_metadata(metadata, destination),
        keeps_metadata=not no_metadata,
    )
    dequantize = request.target.options.dequantize  # An open checkpoint may bring the choice along.
    if dry_run:
        _choose_first_view(request)
        _, plan, layout = _plan(request.target.open(), request, Journal(None), dequantize)
        return _make_report(plan, layout, destination, verb="Would write")

    with start_job(run, request.describe()) as engine:
        _adapt_to_old_state(engine, request)
        _choose_first_view(request)
        opened = inputs.open_pinned(engine.journal, "input", request.target)
        opened, plan, layout = _plan(opened, request, engine.journal, dequantize)
        _write(engine, opened, layout)
        return _make_report(plan, layout, destination, verb="Wrote")


def _adapt_to_old_state(engine: Engine, request: _Request) -> None:
    """Have a job that an earlier version began end as that would have ended it, since its first bytes are written."""
    request.destination.keeps_old_plan = engine.journal.first_version < FIRST_VERSION_WITH_VALUES
    if not engine.is_resumed:
        engine.journal.store("format", request.destination.format)
    elif engine.journal.load("format", str) is None:
        request.destination.format = "safetensors"
        request.keeps_metadata = False
    if request.destination.keeps_old_plan:
        notes.warn("an earlier ckptool began this export, and its plan is kept. For a new one, add `restart=True`.")


def _choose_first_view(request: _Request) -> None:
    """Begin with the stored codes of quantized weights if a folder may take them as they are."""
    options = request.options
    changes_values = options.dtype or options.transpose or options.selectors.index or request.target.options.adapter
    if request.destination.is_folder and not changes_values and not options.renames.rules:
        request.target.default_to_stored()


def _plan(
    checkpoint: Checkpoint, request: _Request, journal: Journal, dequantize: bool | None
) -> tuple[Checkpoint, list[PlannedTensor], OutputLayout]:
    """Return the checkpoint in the view that is written, the tensors in the order of the report, and the layout."""
    destination = request.destination
    destination.require_writable(checkpoint)
    plan = _plan_as_opened(checkpoint, request, dequantize)
    if plan is None:
        source = replace(checkpoint.source, dequantize=True)
        checkpoint = request.target.open_source(request.target.new_store(), source)
        plan = _plan_tensors(checkpoint, request)
    warn_of_damage(checkpoint)
    metadata = plan_metadata(
        checkpoint,
        destination,
        request.metadata,
        keeps_source=request.keeps_metadata,
        keeps_hashes=destination.keeps_old_plan,
    )
    if not destination.is_folder:
        return checkpoint, plan, lay_out_file(destination, plan, metadata)
    layout = lay_out_folder(
        checkpoint, request.target.name, destination, plan, metadata, request.options.dtype, journal
    )
    return checkpoint, plan, layout


def _plan_tensors(checkpoint: Checkpoint, request: _Request) -> list[PlannedTensor]:
    with counting_lost_tensors(checkpoint):
        return plan_tensors(checkpoint, request.options, request.destination)


def _plan_as_opened(checkpoint: Checkpoint, request: _Request, dequantize: bool | None) -> list[PlannedTensor] | None:
    """Return the plan for the checkpoint as it was opened, or None if values must be written in place of its codes."""
    if checkpoint.source.shows_values or request.destination.keeps_old_plan:
        return _plan_tensors(checkpoint, request)
    catalog = as_values(checkpoint.catalog())
    if not catalog.quantization:
        return _plan_tensors(checkpoint, request)
    if dequantize is None:
        try:
            plan = _plan_tensors(checkpoint, request)
        except (NotFoundError, UsageError):  # The selection may name weights that are stored under other names.
            return None
        misfit = explain_misfit(catalog, plan, keeps_metadata=request.keeps_metadata)
        return plan if not misfit and takes_the_selected_weights(catalog, plan, request.options) else None
    if request.options.dtype:
        cause = "`dtype=` would cast its codes and scales as if they were weights"
        raise UsageError(cause, path=checkpoint.path, hint="Leave out `dequantize=False`, or `dtype=`.")
    plan = _plan_tensors(checkpoint, request)
    if request.destination.is_folder and (
        misfit := explain_misfit(catalog, plan, keeps_metadata=request.keeps_metadata)
    ):
        hint = "Leave out `dequantize=False` to write values, or write the codes to a file."
        raise UsageError(f"the folder's codes and settings would not fit: {misfit}", path=checkpoint.path, hint=hint)
    return plan


def _make_report(
    plan: list[PlannedTensor], layout: OutputLayout, destination: Destination, *, verb: str
) -> Report[ExportRow]:
    for note in layout.notes:
        notes.note(note)
    report = Report(
        ExportRow(
            name=tensor.name,
            source=tensor.selected.tensor.name,
            dtype=tensor.dtype,
            shape=tensor.shape,
            nbytes=tensor.nbytes,
            file=tensor.file,
        )
        for tensor in plan
    )
    size = format_size(sum(row.nbytes for row in report))
    text = f"{verb} {format_count(len(report), 'tensor')}, {size}, to {destination.path}"
    if (file_count := len({row.file for row in report})) > 1:
        text += f" in {file_count:,} files"
    report.outcome = Verdict.of(text)
    return report


def _write(engine: Engine, checkpoint: Checkpoint, layout: OutputLayout) -> None:
    selections = [tensor.selected for tensor in layout.tensors]
    engine.progress.total_bytes = estimate_bytes(selections)
    with layout.open(engine.journal) as output:
        # The output has no checksums, so damage that gets through could never be found.
        checks = SharedChecks(engine, "checks", _list_shared_checksums(checkpoint, selections))
        fold = layout.make_fold(output)
        fold.verify = any(map(_leaves_a_checksum_unchecked, selections))
        units = [_make_unit(tensor, engine.run.block_bytes) for tensor in layout.tensors]
        results = engine.fold_or_raise("export", fold, units)
        checks.finish_or_raise()
        inputs.require_local_files_unchanged(checkpoint, layout.side_file_sources)
        position = sum(written.nbytes for written in results)
        for data in layout.iter_ending(results):
            output.write(position, data)
            position += len(data)


def _list_shared_checksums(checkpoint: Checkpoint, selections: list[Selected]) -> list[SharedChecksum]:
    """Return each checksum that covers some of the selected values along with others."""
    if any(isinstance(piece, DerivedPiece) for selected in selections for piece in selected.tensor.entry.pieces):
        # Its scales or its adapter may lie in any file.
        opened = [checkpoint] if checkpoint.adapter is None else [checkpoint, checkpoint.adapter]
        return [shared for each in opened for shared in list_table_checksums(each) if shared.checksum.affects_tensors]
    cheap, costly = choose_shared_checksums(checkpoint, selections, min_share=0)
    return cheap + costly


def _leaves_a_checksum_unchecked(selected: Selected) -> bool:
    """Return whether it takes `verify` to check this selection. That reads a shared storage twice, so it is spared."""
    pieces = selected.tensor.entry.pieces
    return selected.selection.size < selected.tensor.size or any(isinstance(piece, DerivedPiece) for piece in pieces)


def _make_unit(planned: PlannedTensor, block_bytes: int) -> WorkUnit:
    name = planned.selected.tensor.name
    if not planned.is_packed:
        return WorkUnit(planned.readable, name, planned.selection)
    # Two values share a byte, so every block must hold an even number of them.
    flat = Flattened(planned.readable, planned.selection, 2 * block_bytes)
    return WorkUnit(flat, name, flat.selection)
