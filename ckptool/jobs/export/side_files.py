"""Makes the side files of an exported folder fit its weights.

`prepare_side_files` edits the ones that are copied, above all `config.json`. `plan_replacement` decides which files of
an existing folder would contradict the export, and so go when `force` is given.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from msgspec import Struct

from ckptool.assembly.catalog import Catalog
from ckptool.conventions import (
    CONFIG_NAME,
    LANGUAGE_MODEL_KEYS,
    MODULES_NAME,
    PIPELINE_INDEX_NAME,
    ROUTER_NAME,
    VOCABULARY_NAMES,
    Kind,
    list_sections,
)
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.pipelines import list_named_folders
from ckptool.errors import CorruptError, MissingError, UnsupportedError, UsageError
from ckptool.jobs.export.plan import PlannedTensor
from ckptool.jobs.export.side_file_search import (
    TEMPLATES_FOLDER,
    TOKENIZER_FOLDER_SUFFIX,
    SideFiles,
    find_adapter_stem,
    find_kind,
    read_content,
)
from ckptool.patterns import compile_lazily
from ckptool.reader.targets import Target
from ckptool.storage.documents import encode_ascii_json, read_json, read_settings
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.sources import ByteSource, MemorySource, checksum_error
from ckptool.tensors.selection import Shape

_CHUNK_BYTES = 4 * 1024 * 1024

_Config: TypeAlias = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
"""transformers can build a model in these dtypes only."""
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "_pre_quantization_dtype")
_ABSENT = object()

_RUNTIME_FOLDERS = ("onnx", "openvino")
"""A loader for another runtime takes the model's weights from here."""
_CONVERTED_WEIGHTS = compile_lazily(r"(openvino_)?model\w*\.(onnx|onnx[._]data|xml|bin)")


class PlannedSideFile(Struct):
    """A file of the exported folder that the export copies, and does not make of tensors."""

    name: str
    """Its path within the folder."""
    original: File | None
    """The file beside the checkpoint. None for the config that the folder had, which the state keeps."""
    content: ByteSource
    """The original itself, unless the export changes the file."""
    changes: list[str] = []
    settings: _Config = {}
    """What it will say, if it is a model's config or a pipeline's index."""


class Replacement(Struct):
    """What an export does to the files that its folder has. States save these fields, since those files go."""

    kept_kinds: list[Kind] = []
    """The kinds of side file that stay: the export brings none, and the folder's own fit it."""
    folders: list[str] = []
    """The subfolders that hold parts of the old model or of the new one."""
    config: str | None = None
    """The folder's own config, if it stays but must change to fit."""
    config_changes: list[str] = []
    keeps_diffusers_config: bool = False
    """Whether the folder's own config stays and is one of diffusers, which decides the names of the weights."""
    is_of_adapter: bool = False
    """Whether the export is an adapter, which only another adapter contradicts. The folder may be its base's."""

    def iter_contradicting(self, root: str, folder: str = "") -> Iterator[str]:
        """Yield the paths within `root` to remove, as `FolderContents` takes them. No link is entered."""
        for name in LOCAL.list_folder(posixpath.join(root, folder)):
            path = posixpath.join(folder, name)
            if self.is_of_adapter and not name.startswith("adapter_"):
                continue
            if not LOCAL.is_folder(posixpath.join(root, path)):
                is_converted = folder in _RUNTIME_FOLDERS and _CONVERTED_WEIGHTS.fullmatch(name)
                kind = "weights" if is_converted else find_kind(path)
                if kind and kind not in self.kept_kinds:
                    yield path
            elif self._is_replaced_folder(path):
                if os.path.islink(posixpath.join(root, path)):
                    yield path
                else:
                    yield from self.iter_contradicting(root, path)
                    yield f"{path}/"

    def _is_replaced_folder(self, path: str) -> bool:
        if posixpath.basename(path) == TEMPLATES_FOLDER or path.endswith(TOKENIZER_FOLDER_SUFFIX):
            return "tokenizer" not in self.kept_kinds
        return path in self.folders or path in _RUNTIME_FOLDERS


def prepare_side_files(
    found: SideFiles, catalog: Catalog, models: Mapping[str, Catalog], dtype: str | None
) -> list[PlannedSideFile]:
    """Return the files as the export would write them. `models` has what is exported into each subfolder."""
    side_files = []
    for name, file in found.items():
        _check_crc(file)
        folder, base_name = posixpath.split(name)
        settings: dict[str, Any] = {}
        changes = []
        if base_name == CONFIG_NAME and folder in models:
            settings = read_settings(file)
            model = models[folder]
            is_dequantized = bool(model.quantization)
            changes = _fit_config(settings, has_values=is_dequantized, dtype=dtype, new_settings=model.config_changes)
        elif name == PIPELINE_INDEX_NAME:
            settings = read_settings(file)
            for part in catalog.parts:
                if part not in models:
                    settings[part] = [None, None]
                    changes.append(f"{part} is switched off")
        content = MemorySource(file.path, encode_ascii_json(settings)) if changes else file
        side_files.append(PlannedSideFile(name, file, content, changes, settings))
    return side_files


def _check_crc(file: File) -> None:
    """Check the CRC that an archive has for this file alone. One over the whole archive is checked with the weights."""
    if file.stored_crc and file.stored_crc.source.size == file.size:
        crc = 0
        for chunk in iter_chunks(file):
            crc = zlib.crc32(chunk, crc)
        if crc != file.stored_crc.crc:
            raise checksum_error(file.path)


def iter_chunks(content: ByteSource) -> Iterator[bytes]:
    """Yield the bytes of a side file, a few megabytes at a time."""
    for offset in range(0, content.size, _CHUNK_BYTES):
        yield bytes(content.read(offset, min(_CHUNK_BYTES, content.size - offset)))


def _fit_config(config: _Config, *, has_values: bool, dtype: str | None, new_settings: Mapping[str, int]) -> list[str]:
    """Change `config` in place to fit the exported weights, and return a phrase for each change.

    If the output `has_values`, it has no codes for settings of quantization. `new_settings` come from an adapter.
    """
    changes = []
    if has_values:
        changes += _remove_quantization(config)
    if dtype in _MODEL_DTYPES:
        changes += _set_dtype(config, dtype)
    for key, value in new_settings.items():
        if key == "num_labels":
            changes += _set_label_count(config, value)
        else:
            changes += _set_in_language_model(config, key, value)
    if config.pop("transformers_weights", None):  # It names the checkpoint's file, which is not the exported one.
        changes.append("transformers_weights is removed")
    return list(dict.fromkeys(changes))


def _iter_sections(config: _Config) -> Iterator[_Config]:
    """Yield the config, and those of the model's parts within it."""
    yield config
    for key, value in list(config.items()):
        if isinstance(value, dict) and key not in _QUANTIZATION_KEYS:
            yield from _iter_sections(value)


def _remove_quantization(config: _Config) -> list[str]:
    changes = []
    for section in _iter_sections(config):
        keys = [key for key in _QUANTIZATION_KEYS if key in section]
        if isinstance(section.get("quantization"), Mapping) and "bits" in section["quantization"]:  # This is MLX's.
            keys.append("quantization")
        for key in keys:
            del section[key]
            changes.append(f"{key} is removed")
    return changes


def _set_dtype(config: _Config, dtype: str) -> list[str]:
    changes = []
    if "model_type" in config and not any(key in config for key in _DTYPE_KEYS):
        config["torch_dtype"] = None  # Every version of transformers reads this key.
    for section in _iter_sections(config):
        for key in _DTYPE_KEYS:
            if section.get(key, _ABSENT) in (*_MODEL_DTYPES, None) and section[key] != dtype:
                section[key] = dtype
                changes.append(f"{key} is {dtype}")
    return changes


def _set_in_language_model(config: _Config, key: str, value: object) -> list[str]:
    """Set a key at the top and in a multimodal model's section for text, since models differ in where they look."""
    parts = list_sections(config)
    sections = parts if parts and key == "vocab_size" and key not in config else [config, *parts]
    if all(section.get(key) == value for section in sections):
        return []
    for section in sections:
        section[key] = value
    return [f"{key} is {str(value).lower()}"]


def _set_label_count(config: _Config, count: int) -> list[str]:
    """Give a classifier as many labels as it has outputs, under the names that transformers gives by default."""
    labels = config.get("id2label")
    if count == (len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)):
        return []
    config.pop("num_labels", None)
    config["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
    config["label2id"] = {f"LABEL_{number}": number for number in range(count)}
    return [f"id2label has {count} labels"]


def plan_replacement(
    root: str,
    plan: Sequence[PlannedTensor],
    model_folders: Collection[str],
    side_files: Sequence[PlannedSideFile],
    catalog: Catalog,
) -> Replacement:
    """Return what to do to the folder `root`. What the export lacks stays, unless it is that of another model."""
    if find_adapter_stem(catalog):
        return Replacement(is_of_adapter=True)
    contents = {file.name: file.original for file in side_files if file.original}
    folders = {*map(posixpath.dirname, contents), *model_folders} - {""}
    old_config = _read_old(root, CONFIG_NAME)
    old_config = old_config if isinstance(old_config, dict) else {}
    if CONFIG_NAME in contents:
        is_other_model = _are_of_other_models(old_config, read_content(contents[CONFIG_NAME]))
    elif "" not in model_folders or MODULES_NAME in contents:
        is_other_model = True
    else:
        is_other_model = bool(old_config) and _has_other_weights(root, plan)

    kept: set[Kind] = set() if is_other_model else {"model", "tokenizer", "processor"}
    if CONFIG_NAME in contents:
        kept.discard("model")
    if not contents.keys().isdisjoint((*VOCABULARY_NAMES, "tokenizer_config.json")):
        kept.discard("tokenizer")
    if any(find_kind(name) == "processor" for name in contents):
        kept.discard("processor")
    folders |= _list_old_folders(root, [PIPELINE_INDEX_NAME])
    if "model" not in kept:
        folders |= _list_old_folders(root, [MODULES_NAME, ROUTER_NAME])
    replacement = Replacement(sorted(kept), sorted(folders))
    if "model" in kept and old_config:
        replacement.keeps_diffusers_config = "_diffusers_version" in old_config
        names_a_dtype = not old_config.keys().isdisjoint(_DTYPE_KEYS)
        dtype = Counter(tensor.dtype for tensor in plan).most_common(1)[0][0] if names_a_dtype else None
        # Whatever quantized the old weights says nothing of the new ones.
        if changes := _fit_config(old_config, has_values=True, dtype=dtype, new_settings=catalog.config_changes):
            replacement.config = encode_ascii_json(old_config).decode()
            replacement.config_changes = changes
    return replacement


def read_future_config(
    root: str, folder: str, side_files: Sequence[PlannedSideFile], replacement: Replacement
) -> _Config:
    """Return the config that a subfolder has after the export: the one that is copied, or its own, or an empty one."""
    name = posixpath.join(folder, CONFIG_NAME)
    for file in side_files:
        if file.name == name:
            return file.settings
    if "model" not in replacement.kept_kinds:
        return {}
    config = json.loads(replacement.config) if replacement.config else _read_old(root, name)
    return config if isinstance(config, dict) else {}


def _read_old(root: str, path: str) -> Any:
    """Return the JSON in a file of the folder, or None. One that is damaged is no obstacle to replacing it."""
    file = File(LOCAL, posixpath.join(root, path))
    with suppress(CorruptError, UnsupportedError):
        return read_json(file) if file.is_regular else None
    return None


def _list_old_folders(root: str, index_names: Collection[str]) -> set[str]:
    folders = {folder for name in index_names for folder in list_named_folders(name, _read_old(root, name))}
    for folder in list(folders):
        branches = list_named_folders(ROUTER_NAME, _read_old(root, f"{folder}/{ROUTER_NAME}"))
        folders.update(f"{folder}/{branch}" for branch in branches)
    return folders


def _are_of_other_models(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether two configs differ in what a tokenizer or a processor depends on."""
    if any(key in old and old[key] != new.get(key) for key in ("model_type", "vocab_size", "_class_name")):
        return True
    sections = [(old.get(key), new.get(key)) for key in LANGUAGE_MODEL_KEYS]
    return any(_are_of_other_models(a, b) for a, b in sections if isinstance(a, dict) and isinstance(b, dict))


def _has_other_weights(root: str, plan: Sequence[PlannedTensor]) -> bool:
    """Return whether the folder's weights show that its config describes a model of another size.

    Names and the order of axes do not count, since a second export is often there to put those right.
    """
    names = [name for name in LOCAL.list_folder(root) if find_kind(name) == "weights" and "adapter" not in name]
    if not names:
        return False
    try:
        old = Target(posixpath.join(root, names[-1]), ModelOptions()).open().catalog()
    except (CorruptError, MissingError, UnsupportedError, UsageError):
        return False
    old_shapes = {name: entry.shape for name, entry in old.entries.items() if old.role_of(name) == "weight"}
    new_shapes = {tensor.name: tensor.shape for tensor in plan if tensor.selected.tensor.role == "weight"}
    if old.lost or not old_shapes or any(entry.error for entry in old.entries.values()):
        return False
    (old_sizes, old_depth), (new_sizes, new_depth) = _outline(old_shapes), _outline(new_shapes)
    return old_depth != new_depth or not (old_sizes <= new_sizes or new_sizes <= old_sizes)


def _outline(shapes: dict[str, Shape]) -> tuple[set[Shape], int]:
    """Return the shapes that a model has, and the highest number of a layer."""
    numbers = [int(number) for name in shapes for number in re.findall(r"(?<=\.)\d{1,9}(?=\.)", name)]
    return {tuple(sorted(shape)) for shape in shapes.values()}, max(numbers, default=0)
