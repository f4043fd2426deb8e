"""Plans a Hugging Face folder: which file gets each tensor, which side files come along, and which old files go.

`side_file_search.py` finds the side files, and `side_files.py` edits them and judges the old ones. Nothing is written
or removed until `storage/outputs/staged.py` carries the plan out.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.mlx import require_transformers_layout
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME, CONFIG_OF_STEM, MODULES_NAME
from ckptool.errors import UsageError, join_abridged, short_path
from ckptool.jobs.export import loadable, old_plans
from ckptool.jobs.export.layout import OutputLayout
from ckptool.jobs.export.plan import PlannedTensor, list_value_shapes
from ckptool.jobs.export.request import Destination, Request
from ckptool.jobs.export.side_file_search import (
    ADAPTER_STEMS,
    SideFiles,
    find_adapter_stem,
    find_kind,
    find_model_files,
    find_pipeline_files,
    read_content,
    with_own_config,
)
from ckptool.jobs.export.side_files import (
    PlannedSideFile,
    Replacement,
    iter_chunks,
    plan_replacement,
    prepare_side_files,
    read_future_config,
)
from ckptool.jobs.fit.wrappers import list_sure_renames
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.output import JournaledOutput, open_folder_output
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.outputs.staged import FolderContents
from ckptool.storage.sources import ByteSource, MemorySource
from ckptool.writers import safetensors as safetensors_writer

DEFAULT_MAX_SHARD_BYTES = 5 * 1000**3

_DIFFUSERS_STEM = "diffusion_pytorch_model"
_MAX_NAMES_IN_NOTE = 5


class _Model(Struct):
    """The tensors that one subfolder gets. Only a pipeline has several."""

    catalog: Catalog
    tensors: list[PlannedTensor]


class _PinnedFolder(Struct):
    """The side files and the output's folder, as the job's first run found them. States save these fields."""

    fingerprints: dict[str, str]
    """The fingerprint of each side file's original, by its path."""
    written_names: list[str]
    replacement: Replacement | None = None
    """None in an old plan, which leaves the folder's own side files alone."""
    renames: dict[str, list[str]] = {}
    """For each subfolder, the rules that make its tensors' names fit its config."""


class _SideFilePlan(Struct):
    """What becomes of the side files, both the checkpoint's and the folder's own."""

    found: SideFiles
    written: list[PlannedSideFile]
    """Those found that the folder lacks as they are, and its own config if that must change."""
    replacement: Replacement
    renames: dict[str, list[str]]

    def list_removed(self, root: str) -> list[str]:
        """Return the files that `root` has now, and that would contradict the export."""
        staying = self.found.keys() - {file.name for file in self.written}
        return [name for name in self.replacement.iter_contradicting(root) if name not in staying]


class FolderLayout(OutputLayout):
    """A Hugging Face folder: the files of the weights, and then their indexes and the side files."""

    def __init__(
        self,
        destination: Destination,
        plan: Sequence[PlannedTensor],
        metadata: Mapping[str, str],
        indexes: Mapping[str, ByteSource],
        side_files: _SideFilePlan,
    ) -> None:
        super().__init__(destination, plan, metadata)
        self.original_side_files = list(side_files.found.values())
        self._other_files = {**indexes, **{file.name: file.content for file in side_files.written}}
        self.file_sizes = self.measure_files() | {name: content.size for name, content in self._other_files.items()}
        self._contents = FolderContents(self.file_sizes, _is_entry, lambda: side_files.list_removed(destination.path))

    def open(self, journal: Journal) -> JournaledOutput:
        return open_folder_output(self._destination.path, journal, self._contents, force=self._destination.force)

    def iter_ending(self, results: Sequence[Any]) -> Iterator[bytes]:
        for content in self._other_files.values():
            yield from iter_chunks(content)


def lay_out_folder(
    checkpoints: Sequence[Checkpoint],
    request: Request,
    plan: list[PlannedTensor],
    metadata: Mapping[str, str],
    journal: Journal,
) -> FolderLayout:
    """Return the layout of the folder, which is the same in every run of the job. The last checkpoint decides it."""
    checkpoint = checkpoints[-1]
    catalog = checkpoint.catalog()
    destination = request.destination
    if catalog.quantization == "mlx" and not request.keeps_old_plan:
        require_transformers_layout(catalog)
    models, found = _find_models(checkpoint, request, plan)
    for earlier in checkpoints[:-1]:
        _require_same_modules(earlier, found, request)
    side_files = _plan_side_files(catalog, request, models, found, journal)
    indexes: dict[str, ByteSource] = {}
    for folder, model in models.items():
        loadable.mend_names(model.tensors, side_files.renames.get(folder, []), catalog.path)
        indexes |= _assign_files(folder, model, side_files, request)
    tensors = [tensor for model in models.values() for tensor in model.tensors]
    layout = FolderLayout(destination, tensors, metadata, indexes, side_files)

    removed = side_files.list_removed(destination.path)
    inputs = [file for each in checkpoints for file in each.iter_files()] + layout.original_side_files
    _refuse_losing_inputs(destination, [*layout.file_sizes, *removed], inputs)
    lost = [name for name in removed if name not in layout.file_sizes and not name.endswith("/")]
    layout.notes = _describe_changes(destination.path, side_files, lost)
    return layout


def _require_same_modules(earlier: Checkpoint, found: SideFiles, request: Request) -> None:
    """Refuse to average steps that differ in weights which are copied as side files, such as a Dense module's."""
    copied = {name: file for name, file in found.items() if find_kind(name) == "weights"}
    own, _ = find_model_files(earlier, earlier.catalog(), request.target.name) if copied else ({}, "")
    for name, file in copied.items():
        if name not in own or any(a != b for a, b in zip_longest(iter_chunks(own[name]), iter_chunks(file))):
            cause = f"the steps differ in {name}, which a folder would get from the latest step alone"
            hint = "Average into a .safetensors file, which gets the mean of the modules too."
            raise UsageError(cause, path=earlier.path, hint=hint)


def _is_entry(path: str) -> bool:
    """Return whether a loader looks for the weights under this name, as it does for an index but not for a shard."""
    return find_kind(path) == "weights" and not safetensors_writer.is_shard_name(path)


def _find_models(
    checkpoint: Checkpoint, request: Request, plan: list[PlannedTensor]
) -> tuple[dict[str, _Model], SideFiles]:
    """Return the model for each subfolder, and the side files that lie beside their weights."""
    catalog = checkpoint.catalog()
    # A pipeline stays one while each name begins with that of its part.
    is_pipeline = catalog.parts and all(tensor.name.startswith(f"{_name_part(tensor)}.") for tensor in plan)
    if is_pipeline and not request.keeps_old_plan:
        models: dict[str, _Model] = {}
        for tensor in plan:
            part = _name_part(tensor)
            tensor.prefix = f"{part}."
            models.setdefault(part, _Model(catalog.parts[part], [])).tensors.append(tensor)
        return models, find_pipeline_files(catalog, list(models))
    model = _find_sole_model(catalog, plan)
    if model is None:  # The side files of any one would not fit the others.
        return {"": _Model(catalog, plan)}, {}
    found, subfolder = find_model_files(checkpoint, model, request.target.name)
    if request.keeps_old_plan:
        return {"": _Model(model, plan)}, {name.removeprefix(f"{subfolder}/"): file for name, file in found.items()}
    if not (request.changes_tensors or model.quantization or request.destination.max_shard_size):
        found = with_own_config(found, model)
    return {subfolder: _Model(model, plan)}, found


def _name_part(tensor: PlannedTensor) -> str:
    return tensor.selected.tensor.name.partition(".")[0]


def _find_sole_model(catalog: Catalog, plan: Sequence[PlannedTensor]) -> Catalog | None:
    """Return the model that the planned tensors are of, or None if they are of several parts or folders."""
    if catalog.parts:
        parts = {_name_part(tensor) for tensor in plan}
        return catalog.parts[parts.pop()] if len(parts) == 1 else None
    if catalog.is_joined or len({os.path.dirname(shard.file.path) for shard in catalog.shards}) == 1:
        return catalog
    # A pattern has matched the models of several folders.
    folders = {os.path.dirname(piece.file) for tensor in plan for piece in tensor.selected.tensor.entry.pieces}
    shards = [shard for shard in catalog.shards if {os.path.dirname(shard.file.path)} == folders]
    return replace(catalog, shards=shards) if shards else None


def _plan_side_files(
    catalog: Catalog, request: Request, models: Mapping[str, _Model], found: SideFiles, journal: Journal
) -> _SideFilePlan:
    """Return what the job's first run decided. A later one may find the folder half replaced, and must not look."""
    root = request.destination.path
    pinned = journal.load("side_files", _PinnedFolder)
    if pinned is None and request.keeps_old_plan:  # Version 1 copied no side files.
        pinned = _PinnedFolder({}, [])
    if pinned is not None:  # A file that has appeared since then is no part of this job.
        found = {name: file for name, file in found.items() if file.path in pinned.fingerprints}
    catalogs = {folder: model.catalog for folder, model in models.items()}
    prepared = prepare_side_files(found, catalog, catalogs, request.dtype)
    fingerprints = {file.path: file.fingerprint() for file in found.values()} if journal.file else {}

    if pinned is None:
        # A side file may lie in the output already, as the tokenizer above a run's steps does.
        written_names = [file.name for file in prepared if not _is_in_place(file, root)]
        tensors = [tensor for model in models.values() for tensor in model.tensors]
        replacement = plan_replacement(root, tensors, models, prepared, catalog)
        renames = {}
        for folder, model in models.items():
            config = read_future_config(root, folder, prepared, replacement)
            if config and not find_adapter_stem(model.catalog):
                shapes = list_value_shapes(catalog, model.tensors)
                renames[folder] = loadable.require_fit(shapes, config, model.tensors, catalog, request)
            elif request.model_only and not request.names_tensors and not find_adapter_stem(model.catalog):
                renames[folder] = list_sure_renames([tensor.as_written().name for tensor in model.tensors])
        pinned = _PinnedFolder(fingerprints, written_names, replacement, renames)
        journal.store("side_files", pinned)
    for path, fingerprint in pinned.fingerprints.items():
        if fingerprints.get(path) != fingerprint:
            raise journal.refusal_error(f"{short_path(path)} has changed since this job began")

    replacement = pinned.replacement or Replacement(kept_kinds=["model", "tokenizer", "processor"])
    written = [file for file in prepared if file.name in pinned.written_names]
    if replacement.config is not None:
        content = MemorySource(CONFIG_NAME, replacement.config.encode())
        written.append(PlannedSideFile(CONFIG_NAME, None, content, replacement.config_changes))
    return _SideFilePlan(found, written, replacement, pinned.renames)


def _choose_stem(folder: str, model: _Model, side_files: _SideFilePlan, request: Request) -> str:
    """Return how the weights' names begin. Other libraries do not look for those of transformers."""
    config = side_files.found.get(posixpath.join(folder, CONFIG_NAME))
    stem = None
    if posixpath.join(folder, ADAPTER_CONFIG_NAME) in side_files.found:
        stem = find_adapter_stem(model.catalog)
    elif side_files.replacement.keeps_diffusers_config or (config and "_diffusers_version" in read_content(config)):
        stem = _DIFFUSERS_STEM
    if request.keeps_old_plan:
        return old_plans.name_stem(stem, request.destination.max_shard_size)
    if adapter_stem := find_adapter_stem(model.catalog):
        return adapter_stem
    for own_stem, config_name in CONFIG_OF_STEM.items():
        if config_name in side_files.found:
            return own_stem
    is_named_so = os.path.basename(model.catalog.shards[0].file.path).startswith(_DIFFUSERS_STEM)
    return stem or (_DIFFUSERS_STEM if is_named_so and not model.catalog.parts else "model")


def _assign_files(folder: str, model: _Model, side_files: _SideFilePlan, request: Request) -> dict[str, ByteSource]:
    """Give each of the model's tensors a file. If those are shards, return their index under its path."""
    stem = _choose_stem(folder, model, side_files, request)
    # Of the modules of sentence-transformers, only a model of transformers may be in shards.
    is_plain_module = MODULES_NAME in side_files.found and posixpath.join(folder, CONFIG_NAME) not in side_files.found
    max_shard_size = request.destination.max_shard_size
    shards = _split_into_shards(model.tensors, max_shard_size or DEFAULT_MAX_SHARD_BYTES)
    is_sharded = len(shards) > 1 or max_shard_size is not None
    if (stem in (*ADAPTER_STEMS, *CONFIG_OF_STEM) or is_plain_module) and not request.keeps_old_plan:
        if len(shards) > 1 and max_shard_size:
            hint = "Leave out `max_shard_size=`, and end the name with /."
            what = "an adapter" if stem in ADAPTER_STEMS else "this module of sentence-transformers"
            raise UsageError(f"no library loads {what} from shards", path=request.destination.path, hint=hint)
        is_sharded = False
    whole_name, index_name = safetensors_writer.entry_names(stem)
    file_of_tensor = {}
    for number, shard in enumerate(shards, 1):
        name = safetensors_writer.shard_name(stem, number, len(shards)) if is_sharded else whole_name
        for tensor in shard:
            tensor.file = posixpath.join(folder, name)
            file_of_tensor[tensor.as_written().name] = name
    if not is_sharded:
        return {}
    path = posixpath.join(folder, index_name)
    total_bytes = sum(tensor.nbytes for tensor in model.tensors)
    return {path: MemorySource(path, safetensors_writer.encode_index(file_of_tensor, total_bytes))}


def _split_into_shards(tensors: Sequence[PlannedTensor], max_shard_size: int) -> list[list[PlannedTensor]]:
    """Return the tensors of each shard. A tensor is never split, so one larger than a shard gets one to itself."""
    shards: list[list[PlannedTensor]] = [[]]
    shard_bytes = 0
    for tensor in tensors:
        if shard_bytes and shard_bytes + tensor.nbytes > max_shard_size:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(tensor)
        shard_bytes += tensor.nbytes
    return shards


def _is_in_place(file: PlannedSideFile, root: str) -> bool:
    is_unchanged = file.original is not None and file.original.store.is_local and not file.changes
    return is_unchanged and LOCAL.normalise(file.content.path) == posixpath.join(LOCAL.real_path(root), file.name)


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


def _describe_changes(root: str, side_files: _SideFilePlan, removed: Sequence[str]) -> list[str]:
    """Return notes on what the folder gets besides the weights, what is changed in that, and what it loses."""
    notes = []
    written = side_files.written
    copied = [file for file in written if file.original]
    names = sorted((file.name for file in copied), key=lambda name: "/" in name)
    if names:
        changes = "".join(f". In {file.name}, {', '.join(file.changes)}" for file in copied if file.changes)
        notes.append(f"{root} also gets {join_abridged(names, _MAX_NAMES_IN_NOTE)}{changes}")
    config_names = (CONFIG_NAME, ADAPTER_CONFIG_NAME, *CONFIG_OF_STEM.values())
    has_config = any(posixpath.basename(name) in config_names for name in names)
    if not has_config and not side_files.replacement.is_of_adapter:
        if CONFIG_NAME in removed or not LOCAL.is_file(posixpath.join(root, CONFIG_NAME)):
            notes.append(f"the source has no {CONFIG_NAME} beside it, which transformers needs to load {root}")
        else:
            changes = "".join(f", in which {', '.join(file.changes)}" for file in written if not file.original)
            notes.append(f"{root} keeps its own {CONFIG_NAME}{changes}")
    if removed:
        notes.append(f"{root} loses {join_abridged(removed, _MAX_NAMES_IN_NOTE)}, which would contradict the export")
    return notes
