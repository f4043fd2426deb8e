"""Finds the parts of a diffusers pipeline: a folder whose `model_index.json` names a subfolder for each model.

The modules of a sentence-transformers model lie in subfolders too, and their weights have the same names.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ckptool.conventions import CONFIG_NAME, MODULES_NAME, PIPELINE_INDEX_NAME, ROUTER_NAME
from ckptool.discovery.file_names import is_auxiliary, is_document
from ckptool.discovery.finder import SourceFinder, is_last_resort
from ckptool.discovery.siblings import sort_siblings
from ckptool.discovery.source import Part, Source, distinct_sources, single_file_source
from ckptool.errors import MissingError, join_abridged
from ckptool.formats.shards import ShardName, index_name_for, is_index_name
from ckptool.patterns import compile_lazily
from ckptool.storage.documents import read_json, read_settings
from ckptool.storage.files import File
from ckptool.storage.store import Store

_USUAL_NAMES = (
    "diffusion_pytorch_model.safetensors",
    "model.safetensors",
    "diffusion_pytorch_model.bin",
    "pytorch_model.bin",
)
"""diffusers and transformers load a part from the first of these that they find, or from its index."""
_USUAL_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
_USUAL_EXTENSIONS = ("safetensors", "bin")
_USUAL_VARIANTS = ("", "fp16", "bf16")
"""A variant is another copy of the weights, named as in `model.fp16.safetensors`. These are taken first, in order."""
_WITHOUT_WEIGHTS = compile_lazily(r"scheduler|tokenizer|processor|feature_?extractor|guider|guidance", re.IGNORECASE)
"""A part whose name or class has one of these words mostly has only settings. An audio tokenizer is a model."""
_MODULE_WITH_WEIGHTS = compile_lazily(
    r"\d_(Dense|LayerNorm|CNN|LSTM|WeightedLayerPooling|WordEmbeddings|StaticEmbedding|SparseAutoEncoder)$"
)
"""sentence-transformers names a module's folder after its class. These classes do not load without weights."""
_MAX_NAMED_PARTS = 8


class Pipeline(NamedTuple):
    """A pipeline that has been found."""

    source: Source
    description: str
    """What was chosen, in words that follow the pipeline's name in a note."""


class _Weights(NamedTuple):
    """One copy of a part's weights. The least sorts first, and is the one that diffusers would load."""

    variant_rank: int
    variant: str
    extension_rank: int
    is_second_choice: bool
    """diffusers takes an index before a single file, and transformers the file before the index."""
    name: str


def find_pipeline(finder: SourceFinder, folder: str) -> Pipeline | None:
    """Return the pipeline in a folder that has a `model_index.json`, or None if none of its parts has weights."""
    store = finder.store
    classes = _read_part_classes(store, posixpath.join(folder, PIPELINE_INDEX_NAME))
    names = sorted(classes)
    parts = []
    labels = []
    for found in store.map(lambda name: _find_part(finder, folder, name, classes[name]), names):
        if found:
            part, variant = found
            parts.append(part)
            if part.source.shards or part.source.indexes:
                labels.append(f"{part.name} ({variant})" if variant else part.name)
    if not labels:
        return None
    sources = [part.source for part in parts]
    whole = Source(
        folder,
        format=next((source.format for source in sources if source.format), None),
        # One part may be a link to another.
        shards=tuple(dict.fromkeys(shard for source in sources for shard in source.shards)),
        indexes=tuple(dict.fromkeys(index for source in sources for index in source.indexes)),
        parts=tuple(parts),
    )
    return Pipeline(whole, f"a diffusers pipeline of {join_abridged(labels, at_most=_MAX_NAMED_PARTS)}")


def find_modules(finder: SourceFinder, folders: Iterable[str]) -> tuple[Part, ...]:
    """Return those of the modules in `folders` that have weights. A router has a subfolder for each of its own."""
    modules = []
    for folder in folders:
        name = os.path.basename(folder)
        if source := _find_weights(finder, folder)[0]:
            modules.append(Part(name, source))
        else:
            paths = [posixpath.join(folder, entry) for entry in finder.list_folder(folder).names]
            for path in filter(finder.store.is_folder, paths):
                if source := _find_weights(finder, path)[0]:
                    modules.append(Part(f"{name}.{os.path.basename(path)}", source))
    return tuple(modules)


def iter_lost_modules(finder: SourceFinder, root: str, names: Iterable[str]) -> Iterator[MissingError]:
    """Yield an error for each module of `list_module_folders` whose weights are not there."""
    for name in filter(_MODULE_WITH_WEIGHTS.search, names):
        folder = posixpath.join(root, name)
        if not _find_weights(finder, folder)[0]:
            cause = "the model lists this module, but its weights are missing"
            yield MissingError(cause, path=folder, hint="Copy or download that folder again.")


def list_module_folders(store: Store, root: str) -> list[str]:
    """Return the subfolders of a sentence-transformers model, with those of its routers."""

    def list_named(folder: str, name: str) -> list[str]:
        file = File(store, posixpath.join(root, folder, name))
        named = list_named_folders(name, read_json(file)) if file.is_regular else []
        return [posixpath.join(folder, subfolder) for subfolder in named]

    modules = list_named("", MODULES_NAME)
    return modules + [branch for folder in ("", *modules) for branch in list_named(folder, ROUTER_NAME)]


def list_named_folders(name: str, content: Any) -> list[str]:
    """Return the subfolders that a pipeline's index, a list of modules or a router's config names."""
    named: list[Any] = []
    if name == MODULES_NAME and isinstance(content, list):
        named = [module.get("path") for module in content if isinstance(module, dict)]
    elif name == ROUTER_NAME and isinstance(content, dict) and isinstance(content.get("types"), dict):
        named = list(content["types"])
    elif name == PIPELINE_INDEX_NAME and isinstance(content, dict):
        named = [part for part, value in content.items() if isinstance(value, list) and value and value[0]]
    # No name may lead out of the folder, or into a hidden one.
    return [folder for folder in named if isinstance(folder, str) and re.fullmatch(r"[^\W_][\w.-]*", folder)]


def _read_part_classes(store: Store, path: str) -> dict[str, str]:
    """Return the class of each part, by the part's name. The index gives a part as `[library, class]`."""
    content = read_settings(File(store, path), "index of a pipeline")
    classes = {}
    for name, value in content.items():
        # A part is an argument of the pipeline's class, so its name cannot lead out of the folder.
        if name.isidentifier() and not name.startswith("_"):
            match value:
                case [str(), str(class_name), *_]:  # A part that is switched off is `[null, null]`.
                    classes[name] = class_name
    return classes


def _find_part(finder: SourceFinder, pipeline_folder: str, name: str, class_name: str) -> tuple[Part, str] | None:
    """Return a part, which may be a missing one, and the name of its variant. One that needs no weights gives None."""
    store = finder.store
    folder = posixpath.join(pipeline_folder, name)
    has_model_config = store.is_file(posixpath.join(folder, CONFIG_NAME))
    seems_weightless = _WITHOUT_WEIGHTS.search(f"{name} {class_name}") is not None
    if seems_weightless and not has_model_config:
        return None
    source, variant = _find_weights(finder, folder)
    if source:
        return Part(name, source), variant
    if seems_weightless or (finder.list_folder(folder).names and not has_model_config):
        return None
    return Part(name, Source(store.normalise(folder), format=None, shards=())), ""


def _find_weights(finder: SourceFinder, folder: str) -> tuple[Source | None, str]:
    """Return the checkpoint in a part's folder, if there is one, and the name of its variant."""
    store = finder.store
    if store.is_remote and not store.can_list(folder):
        for variant in _USUAL_VARIANTS:
            if store.find_existing(folder, _iter_usual_names(variant)):
                break
    names = finder.list_folder(folder).names
    for weights in sorted(filter(None, map(_parse_weights_name, names))):
        path = posixpath.join(folder, weights.name)
        source = finder.find_containing(path) or single_file_source(store, path, None)  # It fails when it is opened.
        # An index whose shards were never downloaded does not outrank the files that were.
        if not source.indexes or not source.shards or any(map(store.exists, source.shards)):
            return source, weights.variant

    # Other runtimes, such as Flax and ONNX, have names of their own.
    paths = [posixpath.join(folder, name) for name in names if not (is_document(name) or is_auxiliary(name))]
    sources = distinct_sources(map(finder.find_containing, paths))
    usual = [source for source in sources if not is_last_resort(source)]
    leaders = sort_siblings(store, usual or sources).leaders if sources else []
    return (leaders[0] if len(leaders) == 1 else None), ""


def _iter_usual_names(variant: str) -> Iterator[str]:
    """Yield the names that a part's weights or their index may have in a variant."""
    infix = f".{variant}" if variant else ""
    for name in _USUAL_NAMES:
        stem, extension = os.path.splitext(name)
        yield f"{stem}{infix}{extension}"
        yield index_name_for(name).replace(".json", f"{infix}.json")


def _parse_weights_name(name: str) -> _Weights | None:
    """Parse the name of a weights file, a shard or an index. Releases of diffusers differ in where the variant goes."""
    is_index = is_index_name(name)
    shard = ShardName.parse(name)
    stem, *words = (shard.stem + shard.suffix if shard else name).split(".")
    if is_index:
        words = [word for word in words if word not in ("index", "json")]
    elif not name.endswith(_USUAL_EXTENSIONS):
        return None
    extensions = [word for word in words if word in _USUAL_EXTENSIONS]
    if stem not in _USUAL_STEMS or len(extensions) != 1:
        return None
    variant = ".".join(word for word in words if word not in _USUAL_EXTENSIONS)
    variant_rank = _USUAL_VARIANTS.index(variant) if variant in _USUAL_VARIANTS else len(_USUAL_VARIANTS)
    is_second_choice = not is_index if stem == _USUAL_STEMS[0] else is_index or shard is not None
    return _Weights(variant_rank, variant, _USUAL_EXTENSIONS.index(extensions[0]), is_second_choice, name)
