"""Plans a Hugging Face folder: which file gets each tensor, which side files come along, and which old files go."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.mlx import require_transformers_layout
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME
from ckptool.errors import UsageError, join_abridged, short_path
from ckptool.jobs.export import layouts
from ckptool.jobs.export.destination import Destination
from ckptool.jobs.export.layouts import FolderLayout, ModelFiles
from ckptool.jobs.export.plan import PlannedTensor, split_into_shards
from ckptool.jobs.export.replacing import Replacement, plan_replacement
from ckptool.jobs.export.side_file_search import SideFiles, find_model_files, find_pipeline_files, read_content
from ckptool.jobs.export.side_files import PlannedSideFile, prepare_side_files
from ckptool.pipeline.journal import Journal
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.sources import MemorySource
from ckptool.writers import safetensors as safetensors_writer

_DIFFUSERS_STEM = "diffusion_pytorch_model"
_MAX_NAMES_IN_NOTE = 5


class _PinnedFolder(Struct):
    """The side files and the output's folder, as the job's first run found them."""

    fingerprints: dict[str, str]
    """The fingerprint of each side file's source, by its path."""
    written_names: list[str]
    replacement: Replacement | None = None
    """None if an earlier version began the job. It wrote only the side files that the folder lacked."""


class _Model(Struct):
    """The tensors that one subfolder gets. Only a pipeline has several."""

    catalog: Catalog
    tensors: list[PlannedTensor]
    prefix: str = ""
    """The part's name before those of its tensors, which its files leave out."""


def lay_out_folder(
    checkpoint: Checkpoint,
    given_path: str,
    destination: Destination,
    plan: list[PlannedTensor],
    metadata: Mapping[str, str],
    dtype: str | None,
    journal: Journal,
) -> FolderLayout:
    """Return the layout of the folder, which is the same in every run of the job."""
    catalog = checkpoint.catalog()
    if catalog.quantization == "mlx" and not destination.keeps_old_plan:
        require_transformers_layout(catalog)
    pinned = journal.load("side_files", _PinnedFolder)
    if pinned is None and destination.keeps_old_plan:  # Version 1 copied no side files.
        pinned = _PinnedFolder({}, [])
    models, found = _find_models(checkpoint, given_path, plan, is_flat=destination.keeps_old_plan)
    if pinned is not None:  # A file that has appeared since then is no part of this job.
        found = {name: file for name, file in found.items() if file.path in pinned.fingerprints}
    side_files = prepare_side_files(found, catalog, {folder: model.catalog for folder, model in models.items()}, dtype)

    fingerprints = {file.path: file.fingerprint() for file in found.values()} if journal.file else {}
    if pinned is None:
        # A side file may lie in the output already, as the tokenizer above a run's steps does.
        written_names = [file.name for file in side_files if not _is_in_place(file, destination.path)]
        pinned = _PinnedFolder(
            fingerprints, written_names, plan_replacement(destination.path, plan, models, side_files, catalog)
        )
        journal.store("side_files", pinned)
    for path, fingerprint in pinned.fingerprints.items():
        if fingerprints.get(path) != fingerprint:
            raise journal.refusal_error(f"{short_path(path)} has changed since this job began")

    replacement = pinned.replacement or Replacement(kept_kinds=["model", "tokenizer", "processor"])
    written = [file for file in side_files if file.name in pinned.written_names]
    if replacement.config is not None:
        content = MemorySource(CONFIG_NAME, replacement.config.encode())
        written.append(PlannedSideFile(CONFIG_NAME, None, content, replacement.config_changes))
    model_files = [
        _name_files(folder, model, _choose_stem(folder, model, found, replacement, destination), destination)
        for folder, model in models.items()
    ]
    staying = found.keys() - pinned.written_names
    list_removed = partial(_list_removed, destination.path, replacement, staying)
    layout = FolderLayout(destination, model_files, metadata, written, list_removed)
    layout.side_file_sources = list(found.values())
    removed = list_removed()
    inputs = [*checkpoint.iter_files(), *found.values()]
    _refuse_losing_inputs(destination, [*layout.file_names, *removed], inputs)
    lost = [name for name in removed if name not in layout.file_names and not name.endswith("/")]
    layout.notes = _describe(destination.path, written, lost)
    return layout


def _find_models(
    checkpoint: Checkpoint, given_path: str, plan: list[PlannedTensor], *, is_flat: bool
) -> tuple[dict[str, _Model], SideFiles]:
    """Return the model for each subfolder, and the side files. A pipeline stays one while its names say so."""
    catalog = checkpoint.catalog()
    model = catalog
    if catalog.parts:
        parts: dict[str, _Model] = {}
        for tensor in plan:
            name = tensor.selected.tensor.name.partition(".")[0]
            parts.setdefault(name, _Model(catalog.parts[name], [], f"{name}.")).tensors.append(tensor)
        if not is_flat and all(
            tensor.name.startswith(part.prefix) for part in parts.values() for tensor in part.tensors
        ):
            return parts, find_pipeline_files(catalog, list(parts))
        if len(parts) > 1:
            return {"": _Model(catalog, plan)}, {}
        [model] = [part.catalog for part in parts.values()]
    elif not catalog.is_joined and len({os.path.dirname(shard.file.path) for shard in catalog.shards}) > 1:
        # A pattern has matched the models of several folders, of which only one can have its side files.
        folders = {os.path.dirname(piece.file) for tensor in plan for piece in tensor.selected.tensor.entry.pieces}
        shards = [shard for shard in catalog.shards if {os.path.dirname(shard.file.path)} == folders]
        if not shards:
            return {"": _Model(catalog, plan)}, {}
        model = replace(catalog, shards=shards)
    found, subfolder = find_model_files(checkpoint, model, given_path)
    if is_flat and subfolder:
        found = {name.removeprefix(f"{subfolder}/"): file for name, file in found.items()}
        subfolder = ""
    return {subfolder: _Model(model, plan)}, found


def _name_files(folder: str, model: _Model, stem: str, destination: Destination) -> ModelFiles:
    """Give each of the model's tensors a file, named as its library expects."""
    max_shard_size = destination.max_shard_size
    shards = split_into_shards(model.tensors, max_shard_size or layouts.DEFAULT_MAX_SHARD_BYTES)
    is_sharded = len(shards) > 1 or max_shard_size is not None
    if stem == "adapter_model" and not destination.keeps_old_plan:
        if len(shards) > 1 and max_shard_size:
            hint = "Leave out `max_shard_size=`, and end the name with /."
            raise UsageError("PEFT cannot load an adapter from shards", path=destination.path, hint=hint)
        shards, is_sharded = [model.tensors], False
    whole_name, index_name = safetensors_writer.entry_names(stem)
    for number, shard in enumerate(shards, 1):
        name = safetensors_writer.shard_name(stem, number, len(shards)) if is_sharded else whole_name
        for tensor in shard:
            tensor.file = posixpath.join(folder, name)
    return ModelFiles(model.tensors, model.prefix, posixpath.join(folder, index_name) if is_sharded else None)


def _choose_stem(
    folder: str, model: _Model, found: SideFiles, replacement: Replacement, destination: Destination
) -> str:
    """Return how the weights' names begin. PEFT and diffusers do not look for those of transformers."""
    if destination.keeps_old_plan and destination.max_shard_size:
        return "model"
    if posixpath.join(folder, ADAPTER_CONFIG_NAME) in found:
        return "adapter_model"
    config = found.get(posixpath.join(folder, CONFIG_NAME))
    if replacement.keeps_diffusers_config or (config and "_diffusers_version" in read_content(config)):
        return _DIFFUSERS_STEM
    is_named_so = os.path.basename(model.catalog.shards[0].file.path).startswith(_DIFFUSERS_STEM)
    return _DIFFUSERS_STEM if is_named_so and not model.catalog.parts and not destination.keeps_old_plan else "model"


def _is_in_place(file: PlannedSideFile, root: str) -> bool:
    source = file.source
    is_unchanged = source is not None and source.store.is_local and not file.changes
    return is_unchanged and LOCAL.normalise(file.content.path) == posixpath.join(LOCAL.real_path(root), file.name)


def _list_removed(root: str, replacement: Replacement, staying: Collection[str]) -> list[str]:
    return [name for name in replacement.iter_contradicting(root) if name not in staying]


def _refuse_losing_inputs(destination: Destination, names: Sequence[str], inputs: Sequence[File]) -> None:
    """Raise if one of the `names` that the export writes or removes is an input, or the state."""
    paths = [file.outermost.path for file in inputs if file.outermost.store.is_local and file.exists]
    paths += [destination.state] if destination.state else []
    protected = {spell(path) for path in paths for spell in (LOCAL.normalise, LOCAL.real_path)}
    root = LOCAL.real_path(destination.path)
    for name in names:
        # A link within the output is replaced, so what it leads to is safe.
        if posixpath.join(root, name) in protected:
            cause = f"the export would replace or remove {name}, which is one of the inputs"
            raise UsageError(cause, path=destination.path, hint="Name another folder.")


def _describe(root: str, written: Sequence[PlannedSideFile], removed: Sequence[str]) -> list[str]:
    """Return notes on what the folder gets besides the weights, what is changed in that, and what it loses."""
    notes = []
    copied = [file for file in written if file.source]
    names = sorted((file.name for file in copied), key=lambda name: "/" in name)
    if names:
        changes = "".join(f". In {file.name}, {', '.join(file.changes)}" for file in copied if file.changes)
        notes.append(f"{root} also gets {join_abridged(names, _MAX_NAMES_IN_NOTE)}{changes}")
    if not any(posixpath.basename(name) in (CONFIG_NAME, ADAPTER_CONFIG_NAME) for name in names):
        if CONFIG_NAME in removed or not LOCAL.is_file(posixpath.join(root, CONFIG_NAME)):
            notes.append(f"the source has no {CONFIG_NAME} beside it, which transformers needs to load {root}")
        else:
            changes = "".join(f", in which {', '.join(file.changes)}" for file in written if not file.source)
            notes.append(f"{root} keeps its own {CONFIG_NAME}{changes}")
    if removed:
        notes.append(f"{root} loses {join_abridged(removed, _MAX_NAMES_IN_NOTE)}, which would contradict the export")
    return notes
