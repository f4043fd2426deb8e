"""Puts together the description of a checkpoint, from its listing, its metadata and the files beside it."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any, get_args, overload

from ckptool import notes
from ckptool.conventions import CONFIG_NAME, PIPELINE_INDEX_NAME
from ckptool.discovery.model_options import ModelOptions
from ckptool.jobs.command_lines import format_command
from ckptool.jobs.fit import list_misfits
from ckptool.jobs.info.model import describe_model
from ckptool.jobs.info.overview import describe_each, find_several
from ckptool.jobs.info.parameters import count_parameters
from ckptool.jobs.info.results import Fields, Info, InfoRow, OptimizerState
from ckptool.jobs.info.training import describe_training
from ckptool.jobs.ls import LsRow, Totals, ls
from ckptool.jobs.report import Report
from ckptool.jobs.warnings import list_damage
from ckptool.reader.cache import InMemoryCheckpoint
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.targets import CheckpointLike, list_targets
from ckptool.tensors.names import Role, group_by


@overload
def info(
    checkpoint: CheckpointLike,
    *,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
) -> Info: ...


@overload
def info(
    checkpoint: list[Any] | tuple[Any, ...],
    *,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
) -> Report[InfoRow]: ...


@notes.kept_in_result
def info(
    checkpoint: CheckpointLike | Iterable[CheckpointLike],
    *,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
) -> Info | Report[InfoRow]:
    """Describe a checkpoint. A damaged one is described as far as it can be, and `errors` says what is wrong.

    A list gives a report with a row for each checkpoint. So does a pattern, unless it matches the files of just one.
    """
    options = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
    targets = list_targets(checkpoint, options)
    if not isinstance(checkpoint, str | os.PathLike | Mapping):
        return describe_each(targets, _describe)
    sources = find_several(targets[0])
    return describe_each(targets, _describe, sources) if sources else _describe(targets[0].open())


def _describe(opened: Checkpoint) -> Info:
    rows = ls(opened)
    total = Totals.of(rows)
    metadata = opened.metadata  # This may read further pickles, so it comes before the report on them.
    catalog = opened.catalog()
    weights = [row.name for row in rows if row.role == "weight"]
    with opened.store.caching():
        config = Fields({})
        model = None
        if weights:  # The settings beside a file of optimizer state or counters are not about that file.
            config = Fields.of_side_file(catalog, PIPELINE_INDEX_NAME if catalog.parts else CONFIG_NAME)
            model = describe_model(opened, weights, metadata, config)
        parameters, parameter_notes = count_parameters(opened, config)
        training, training_notes = describe_training(opened, metadata)
        misfits = list_misfits(opened)
    description = Info(
        format=opened.format,
        path=opened.path,
        files=_name_files(opened),
        tensors=total.tensors,
        elements=total.elements,
        nbytes=total.nbytes,
        dtypes=_total_by_dtype(rows),
        optimizer=_describe_optimizer_state(opened, rows),
        metadata=metadata,
        pickle=opened.report_pickles(),
        model=model,
        parameters=parameters,
        roles=_total_by_role(rows) if rows else None,
        training=training,
        notes=parameter_notes + training_notes,
        misfits=misfits,
    )
    description.errors = list_damage(opened)
    return description


def _name_files(checkpoint: Checkpoint) -> list[str]:
    """Return the files. Those in the checkpoint's folder begin as its path does, be that with `..` or with a link."""
    store = checkpoint.store
    if not store.is_local:
        return checkpoint.files
    folder = checkpoint.path if store.is_folder(checkpoint.path) else posixpath.dirname(checkpoint.path)
    real_prefix = posixpath.join(store.real_path(folder or "."), "")
    return [
        posixpath.join(folder, file.removeprefix(real_prefix)) if file.startswith(real_prefix) else file
        for file in checkpoint.files
    ]


def _describe_optimizer_state(checkpoint: Checkpoint, rows: list[LsRow]) -> OptimizerState | None:
    state = [row for row in rows if row.role == "optimizer"]
    if not state:
        return None
    total = Totals.of(state)
    command = None
    if not isinstance(checkpoint, InMemoryCheckpoint) and any(row.role == "weight" for row in rows):
        command = format_command("export", checkpoint.source, ["weights.safetensors"], ["--model"])
    return OptimizerState(total.tensors, total.elements, total.nbytes, [row.name for row in state], command)


def _total_by_dtype(rows: list[LsRow]) -> dict[str, Totals]:
    rows_of_dtype = group_by(rows, lambda row: str(row.dtype))
    totals = {dtype: Totals.of(group) for dtype, group in rows_of_dtype.items()}
    return {dtype: totals[dtype] for dtype in sorted(totals, key=lambda dtype: -totals[dtype].nbytes)}


def _total_by_role(rows: list[LsRow]) -> dict[str, Totals]:
    totals = {}
    for role in get_args(Role):
        if group := [row for row in rows if row.role == role]:
            totals[role] = Totals.of(group)
    return totals
