"""Decides which files of an existing folder would contradict an export, and so go when `force` is given."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ckptool.assembly.catalog import Catalog
from ckptool.conventions import CONFIG_NAME, LANGUAGE_MODEL_KEYS, PIPELINE_INDEX_NAME
from ckptool.discovery.model_options import ModelOptions
from ckptool.errors import CorruptError, MissingError, UnsupportedError, UsageError
from ckptool.jobs.export.config import fit_config
from ckptool.jobs.export.plan import PlannedTensor
from ckptool.jobs.export.side_file_names import (
    MODULES_NAME,
    ROUTER_NAME,
    TEMPLATES_FOLDER,
    TOKENIZER_FOLDER_SUFFIX,
    VOCABULARY_NAMES,
    Kind,
    find_kind,
    is_adapter,
    list_named_folders,
)
from ckptool.jobs.export.side_file_search import read_content
from ckptool.jobs.export.side_files import PlannedSideFile
from ckptool.reader.targets import Target
from ckptool.storage.documents import encode_ascii_json, read_json
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.tensors.selection import Shape

_RUNTIME_FOLDERS = ("onnx", "openvino")
"""A loader for another runtime takes the model's weights from here."""
_CONVERTED_WEIGHTS = re.compile(r"(openvino_)?model\w*\.(onnx|onnx[._]data|xml|bin)")


class Replacement(Struct):
    """What an export does to the files that its folder has. States save these fields, since those files go."""

    kept_kinds: list[Kind] = []
    """The export brings no file of these kinds, and the folder's own fit it."""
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


def plan_replacement(
    root: str,
    plan: Sequence[PlannedTensor],
    model_folders: Collection[str],
    side_files: Sequence[PlannedSideFile],
    catalog: Catalog,
) -> Replacement:
    """Return what to do to the folder `root`. What the source lacks stays, unless it is that of another model."""
    if is_adapter(catalog):
        return Replacement(is_of_adapter=True)
    contents = {file.name: file.source for file in side_files if file.source}
    folders = {*map(posixpath.dirname, contents), *model_folders} - {""}
    old_config = _read_old(root, CONFIG_NAME)
    old_config = old_config if isinstance(old_config, dict) else {}
    if CONFIG_NAME in contents:
        is_other_model = _are_of_other_models(old_config, read_content(contents[CONFIG_NAME]))
    elif "" not in model_folders:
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
        names_a_dtype = not old_config.keys().isdisjoint(("dtype", "torch_dtype"))
        dtype = Counter(tensor.dtype for tensor in plan).most_common(1)[0][0] if names_a_dtype else None
        # Whatever quantized the old weights says nothing of the new ones.
        if changes := fit_config(old_config, has_values=True, dtype=dtype, new_settings=catalog.config_changes):
            replacement.config = encode_ascii_json(old_config).decode()
            replacement.config_changes = changes
    return replacement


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
