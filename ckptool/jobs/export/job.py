"""The job `export`, which plans every byte of the output but the values, and then writes it as one resumable stream.

1. `request.py` holds the arguments.
2. The checkpoint is opened. Unless their codes are copied, its quantized weights look like plain float32 tensors from
   then on (`assembly/quantized/`), and are decoded block by block as they are read.
3. `loadable.py` refuses a part of a checkpoint that would pass for the whole, and takes what a folder implies.
4. `plan.py` gives each tensor its name, dtype and shape. `model.py` serves `model=True`. For `average`, steps 2
   to 4 are taken for each checkpoint that `series.py` chooses, and `average.py` makes one plan of theirs.
5. `layout.py` puts the tensors into a file, with the headers of a format in `writers/`. For a folder, `folder.py` adds
   shards and side files, has `loadable.py` hold the tensors against the config, and lists the old files that `force`
   removes.
6. `_write` sends the values through `jobs/writing.py`, which casts them, into `storage/outputs/`.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ckptool import notes
from ckptool.assembly.derived import DerivedPiece
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.source import Source
from ckptool.jobs.export import loadable, old_plans
from ckptool.jobs.export.average import Averaged, is_mean_of_factors, plan_mean
from ckptool.jobs.export.layout import OutputLayout, check_metadata, plan_metadata
from ckptool.jobs.export.plan import PlannedTensor, may_copy_codes, plan_codes_or_values
from ckptool.jobs.export.request import Destination, Request, check_average
from ckptool.jobs.export.series import Step, choose_steps, describe_steps
from ckptool.jobs.renaming import Renames
from ckptool.jobs.report import Report, Verdict
from ckptool.jobs.selections import estimate_bytes
from ckptool.jobs.warnings import warn_of_damage
from ckptool.kernels.casting import parse_target_dtype
from ckptool.pipeline import inputs
from ckptool.pipeline.engine import Engine, Run, start_job
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.records import WorkUnit
from ckptool.pipeline.shared_checks import SharedChecks
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.shared_checksums import SharedChecksum, choose_shared_checksums, list_table_checksums
from ckptool.reader.targets import CheckpointLike, Target
from ckptool.reader.views import Flattened
from ckptool.storage.read_context import ReadContext
from ckptool.storage.urls import name_output
from ckptool.tensors.selection import Shape
from ckptool.text import format_count, format_size


class ExportRow(Struct, gc=False):
    """One tensor as it is written."""

    name: str
    source: str
    """Its name in the checkpoint."""
    dtype: str
    shape: Shape
    nbytes: int
    file: str


class _Plan(Struct):
    checkpoints: list[Checkpoint]
    """The checkpoint, or each averaged one in order, with its quantized weights shown as they are written."""
    steps: list[Step]
    """Empty unless it is a mean."""
    tensors: list[PlannedTensor]
    """The tensors in the order of the report."""
    layout: OutputLayout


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
    adapter_scale: float = 1.0,
    average: int | str | None = None,
    run: Run | None = None,
) -> Report[ExportRow]:
    """Write the selected tensors to `output`, and return a row for each.

    `output` is a Hugging Face folder if it is a folder, ends in `/` or `max_shard_size` is given, in bytes. Otherwise
    it is an npz file if it ends in `.npz`, and else a safetensors file. `force` lets it replace a file or, in a folder,
    what the export writes and what would contradict that. `model` takes the model out of a training checkpoint. Then
    `select`, `rename` and `transpose` apply, in that order. Quantized weights are written as values, unless a folder
    can take their codes as they are. A folder implies `model`, and is written only if its tensors fit its config.

    With `average`, a number or "all", floats are the mean of the last so many checkpoints of a run or a pattern.
    """
    state = run.state if run else None
    destination = Destination.of(name_output(output), max_shard_size, force=force, state=state)
    options = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
    target = Target(checkpoint, options)
    target.takes_modules = not destination.is_folder  # A folder gets their files as they are.
    request = Request(
        target=target,
        dequantize=target.options.dequantize,  # An open checkpoint may bring the choice along.
        model_only=model,
        selectors=Selectors.of(select, exclude, index, role),
        renames=Renames(rename),
        transpose=[transpose] if isinstance(transpose, str) else list(transpose),
        dtype=parse_target_dtype(dtype) if dtype else None,
        metadata=check_metadata(metadata, destination),
        keeps_metadata=not no_metadata,
        destination=destination,
        average=check_average(average),
    )
    if dry_run:
        return _make_report(_plan(request, Journal(None)), destination, verb="Would write")
    with start_job(run, request.describe()) as engine:
        old_plans.adapt_request(engine, request)  # Only a job that an earlier version began is changed.
        plan = _plan(request, engine.journal)
        _write(engine, plan.checkpoints, plan.layout)
        return _make_report(plan, destination, verb="Wrote")


def _plan(request: Request, journal: Journal) -> _Plan:
    """Open the inputs, and decide every byte but the values. A resumed job comes to the same plan."""
    destination = request.destination
    steps = choose_steps(request.target, request.average, journal) if request.average else []
    with notes.silenced():  # They would repeat those of the latest step.
        plans = [
            _plan_input(replace(request), journal, f"step {number}", step.source)
            for number, step in enumerate(steps[:-1])
        ]
    checkpoint, tensors = _plan_input(request, journal, "input", steps[-1].source if steps else None)
    checkpoints = [*(earlier for earlier, _ in plans), checkpoint]
    if plans:
        paths, is_one_run = [each.path for each in checkpoints], len({step.series for step in steps}) == 1
        plan_mean([*(earlier for _, earlier in plans), tensors], paths, is_one_run=is_one_run)
    metadata = plan_metadata(checkpoint, request)
    if destination.is_folder:
        from ckptool.jobs.export.folder import lay_out_folder

        return _Plan(checkpoints, steps, tensors, lay_out_folder(checkpoints, request, tensors, metadata, journal))
    for tensor in tensors:
        tensor.file = os.path.basename(destination.path)
    return _Plan(checkpoints, steps, tensors, OutputLayout(destination, tensors, metadata))


def _plan_input(
    request: Request, journal: Journal, key: str, source: Source | None
) -> tuple[Checkpoint, list[PlannedTensor]]:
    """Open and pin the request's checkpoint, or the step `source`, and plan its tensors."""
    if may_copy_codes(request):
        request.target.default_to_stored()
    checkpoint = inputs.open_pinned(journal, key, request.target, source=source)
    request.destination.require_writable(checkpoint)
    if not request.keeps_old_plan:
        request.destination.require_fitting_suffix()
        loadable.require_whole(checkpoint, request)
        checkpoint = loadable.imply_options(checkpoint, request, journal, key)
    checkpoint, tensors = plan_codes_or_values(checkpoint, request)
    warn_of_damage(checkpoint)
    return checkpoint, tensors


def _write(engine: Engine, checkpoints: list[Checkpoint], layout: OutputLayout) -> None:
    averaged = [tensor for tensor in layout.tensors if tensor.earlier]
    selections_of_step = [
        [tensor.earlier[step].selected for tensor in averaged] for step in range(len(checkpoints) - 1)
    ]
    selections_of_step.append([tensor.selected for tensor in layout.tensors])
    selections = [selected for of_step in selections_of_step for selected in of_step]
    engine.progress.total_bytes = estimate_bytes(selections)
    if averaged:  # Each step has bands of its own, and threads may work on both sides of a band's edge.
        engine.read_context = ReadContext(max_idle_bands=4 * len(checkpoints))
    # The output has a temporary name until this block ends without an error. Only then is anything replaced.
    with layout.open(engine.journal) as output:
        # The output has no checksums, so damage that gets through could never be found.
        checksums = map(_list_shared_checksums, checkpoints, selections_of_step)
        checks = SharedChecks(engine, "checks", [shared for of_step in checksums for shared in of_step])
        fold = layout.make_fold(output)
        fold.verify = any(map(_leaves_a_checksum_unchecked, selections))
        units = [_make_unit(tensor, engine.run.block_bytes) for tensor in layout.tensors]
        # This is the long step: it reads, decodes, casts and writes every value.
        results = engine.fold_or_raise("export", fold, units)
        checks.finish_or_raise()
        for checkpoint in checkpoints:
            inputs.require_local_files_unchanged(checkpoint, layout.original_side_files)
        position = sum(written.nbytes for written in results)
        for data in layout.iter_ending(results):  # In a folder, these are the indexes and the side files.
            output.write(position, data)
            position += len(data)


def _list_shared_checksums(checkpoint: Checkpoint, selections: list[Selected]) -> list[SharedChecksum]:
    """Return each checksum that covers some of the selected values along with others."""
    if any(isinstance(piece, DerivedPiece) for selected in selections for piece in selected.tensor.entry.pieces):
        # Its scales or its adapter may lie in any file.
        opened = [checkpoint, *checkpoint.inputs.values()]
        return [shared for each in opened for shared in list_table_checksums(each) if shared.checksum.affects_tensors]
    cheap, costly = choose_shared_checksums(checkpoint, selections, min_share=0)
    return cheap + costly


def _leaves_a_checksum_unchecked(selected: Selected) -> bool:
    """Return whether it takes `verify` to check this selection. That reads a shared storage twice, so it is spared."""
    pieces = selected.tensor.entry.pieces
    return selected.selection.size < selected.tensor.size or any(isinstance(piece, DerivedPiece) for piece in pieces)


def _make_unit(planned: PlannedTensor, block_bytes: int) -> WorkUnit:
    name = planned.selected.tensor.name
    if planned.earlier:
        return WorkUnit(Averaged(planned), name, planned.selection)
    if not planned.is_packed:
        return WorkUnit(planned.readable, name, planned.selection)
    # Two values share a byte, so every block must hold an even number of them.
    flat = Flattened(planned.readable, planned.selection, 2 * block_bytes)
    return WorkUnit(flat, name, flat.selection)


def _make_report(plan: _Plan, destination: Destination, *, verb: str) -> Report[ExportRow]:
    for note in plan.layout.notes:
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
        for tensor in plan.tensors
    )
    size = format_size(sum(row.nbytes for row in report))
    text = f"{verb} {format_count(len(report), 'tensor')}, {size}, to {destination.path}"
    if (file_count := len({row.file for row in report})) > 1:
        text += f" in {file_count:,} files"
    if plan.steps:
        text += f": {describe_steps(plan.steps)}"
        if any(map(is_mean_of_factors, plan.tensors)):
            text += ". The adapter's factors are averaged one by one, which only approximates the mean update"
    report.outcome = Verdict.of(text)
    return report
