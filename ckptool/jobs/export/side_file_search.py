"""Finds the files beside a checkpoint that a library needs to load it: its config, tokenizer, modules and code.

They are known by the names that libraries look for in a model's folder. An export copies and removes only these.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.side_files import SideFile, list_side_folders, read_side_file
from ckptool.conventions import (
    ADAPTER_CONFIG_NAME,
    CONFIG_NAME,
    CONFIG_OF_STEM,
    MODULES_NAME,
    PIPELINE_INDEX_NAME,
    SIDE_FILE_NAMES,
    VOCABULARY_NAMES,
    Kind,
)
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.pipelines import iter_lost_modules, list_module_folders, list_named_folders
from ckptool.errors import CorruptError, MissingError, UnsupportedError
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.documents import read_json, read_settings
from ckptool.storage.files import File
from ckptool.storage.store import ALLOW_OUTSIDE, Store, is_within

ADAPTER_STEMS = ("adapter_model", "adapters", "pytorch_lora_weights")
"""Those of PEFT, mlx-lm and diffusers."""
_ADAPTER_FILE = compile_lazily(r"(adapter_model|pytorch_lora_weights)|(?:\d+_)?(adapters)\.safetensors")
TEMPLATES_FOLDER = "additional_chat_templates"
TOKENIZER_FOLDER_SUFFIX = "_tokenizer"
"""A processor saves each tokenizer but its first in a folder such as `qformer_tokenizer`."""

_KIND_OF_NAME = {name: kind for kind, names in SIDE_FILE_NAMES.items() for name in names}
_USUAL_NAMES = (*_KIND_OF_NAME, "model.safetensors", "pytorch_model.bin")
"""What is asked for by name where a folder cannot be listed."""

_PATTERNS: dict[Kind, re.Pattern[str]] = {
    "tokenizer": re.compile(r"tokenizer(\.\d+)+\.json|tokenizer\.model\.v\d\w*|.+\.tiktoken"),
    "model": re.compile(r"(sentence_\w+|wordembedding|(whitespace|phrase)tokenizer)_config\.json"),
    "weights": re.compile(
        r"""((diffusion_)?(pytorch_|flax_)?model|(adapter|tf|rust|openvino)_model|consolidated|gptq_model-\d+bit-+\d+g)
        ([.](fp?\d+|bf16|int\d|(non[-_]?)?ema(_only)?|index|json) | -\d+-of-\d+
         | (?P<format>[.](safetensors|bin|h5|msgpack|ot|onnx|onnx[._]data|xml|flashpack)))+(?(format)|(?!))
        """,
        re.VERBOSE,
    ),
}
"""Weights are named by a stem, and then by their format, variant, shard or index in any order."""

SideFiles = dict[str, File]
"""Files by the path that each gets within the exported folder."""

_MAX_FOLDER_DEPTH = 4
_MAX_CODE_BYTES = 4 * 1024 * 1024
_NAMES_WITH_CODE = compile_lazily(r"((tokenizer|(video_)?preprocessor|processor|router)_)?config\.json|modules\.json")
_CUSTOM_CLASS = compile_lazily(r"(\w+)\.\w+")
_RELATIVE_IMPORT = compile_lazily(rb"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)
_IMPORTED_SIBLINGS = compile_lazily(rb"^\s*from\s+\.\s+import\b\s*(\([^()]*|.*)", re.MULTILINE)
_VOCABULARY_TABLE = compile_lazily(rb"vocab_files_names\b[^={}\n]{0,40}=\s*\{([^{}]*)\}", re.IGNORECASE)
_QUOTED_VALUE = compile_lazily(rb""":\s*["'](?:\./)?(\w[\w.-]*)["']""")
_IN_A_STORE = compile_lazily(r"/blobs/[^/]+$|/\.dvc/cache/|/annex/objects/|/nix/store/|/bazel-out/|[0-9a-f]{30}[^/]*$")
"""The caches of the hub, DVC, git-annex, Nix and Bazel, and any other that names a file by its hash."""
_KEYS_OF_A_MODEL = ("model_type", "architectures", "architecture", "transformers_version", "_class_name")


def find_model_files(checkpoint: Checkpoint, catalog: Catalog, given_path: str) -> tuple[SideFiles, str]:
    """Return the side files of one model, and the subfolder in which its library looks for the weights.

    `catalog` is the checkpoint's, or that of one of its parts. `given_path` is what the user named.
    """
    store = catalog.shards[0].file.store
    with store.caching():
        is_given_here = (store is checkpoint.store or store.archive_path) and store.is_folder(given_path)
        given_folder = store.absolute(given_path) if is_given_here else None
        folders = list_side_folders(catalog)
        if not folders:
            return {}, ""
        root, subfolder = _find_root_of_modules(store, folders[0], given_folder)
        places = [_find_beside_weights(store, folder, catalog) for folder in folders]
        if given_folder is not None and not subfolder and not checkpoint.catalog().parts:
            places.append(_find_beside_weights(store, given_folder, catalog))
            # Above a run's steps, a `config.json` may as well be the training script's.
            if CONFIG_NAME in places[-1] and "model_type" not in read_content(places[-1][CONFIG_NAME]):
                del places[-1][CONFIG_NAME]
        files: SideFiles = {}
        for found in places:
            files = {name: file for name, file in found.items() if not _is_of_tokenizer(name)} | files
        adapter = checkpoint.inputs.get("adapter")
        # An adapter that adds tokens is saved with the tokenizer that has them. A lone file may lie among any others.
        if adapter is not None and read_side_file(adapter.catalog(), ADAPTER_CONFIG_NAME).exists:
            first = adapter.catalog().shards[0].file
            places.insert(0, _find_beside_weights(first.store, first.store.parent(first.path), catalog))
            if MODULES_NAME in places[0] and not subfolder:  # Its modules were trained together with it.
                files |= {name: file for name, file in places[0].items() if name == MODULES_NAME or "sentence_" in name}
        files |= _choose_tokenizer(places)
        if subfolder:
            files = _put_into(subfolder, files) | _find_beside_weights(store, root, catalog)
        if MODULES_NAME in files:
            store = files[MODULES_NAME].store
            root = store.parent(files[MODULES_NAME].path)
            modules = list_module_folders(store, root)
            if lost := next(iter_lost_modules(SourceFinder(store), root, modules), None):
                raise lost
            for folder in modules:
                if not f"{subfolder}/".startswith(f"{folder}/"):
                    files |= _put_into(folder, _find_all(store, posixpath.join(root, folder)))
                elif folder != subfolder:  # This is the router above the weights.
                    files |= _put_into(folder, _find_beside_weights(store, posixpath.join(root, folder), catalog))
        return _complete(files, catalog), subfolder


def with_own_config(files: SideFiles, catalog: Catalog) -> SideFiles:
    """Return `files`, with the config of open_clip or Mistral if the weights are named as that library's.

    A `config.json` beside them is left out, since it belongs to a copy of the model that has transformers' names.
    """
    weights_name = os.path.basename(catalog.shards[0].file.path).replace("_pytorch_", "_")
    name = CONFIG_OF_STEM.get(weights_name.removesuffix(".bin").removesuffix(".safetensors"))
    if name is None or not (config := read_side_file(catalog, name)).exists:
        return files
    return _complete({name: config.files[0]}, catalog) | {path: files[path] for path in files if path != CONFIG_NAME}


def find_pipeline_files(catalog: Catalog, exported_parts: list[str]) -> SideFiles:
    """Return a pipeline's index, and the side files of the exported parts and of those that have no weights."""
    store = catalog.shards[0].file.store
    with store.caching():
        files = {PIPELINE_INDEX_NAME: File(store, posixpath.join(catalog.path, PIPELINE_INDEX_NAME))}
        for name in list_named_folders(PIPELINE_INDEX_NAME, read_settings(files[PIPELINE_INDEX_NAME])):
            if name in exported_parts or name not in catalog.parts:
                part = catalog.parts.get(name, catalog)
                files |= _put_into(name, _find_beside_weights(store, posixpath.join(catalog.path, name), part))
        return _complete(files, catalog)


def find_kind(path: str) -> Kind | None:
    """Return the kind of the file at a path within a model's folder, or None if no library looks for it."""
    folder, name = posixpath.split(path)
    if posixpath.basename(folder) == TEMPLATES_FOLDER:
        return "tokenizer" if name.endswith(".jinja") else None
    if name in _KIND_OF_NAME:
        return _KIND_OF_NAME[name]
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)


def find_adapter_stem(catalog: Catalog) -> str | None:
    """Return the stem by which a library finds an adapter's weights, if the checkpoint is named so."""
    match = _ADAPTER_FILE.match(os.path.basename(catalog.shards[0].file.path))
    return match[1] or match[2] if match else None


def read_content(file: File) -> dict[str, Any]:
    """Return the JSON object in a side file, which is empty if the file holds anything else."""
    return SideFile.read(file, tolerated=(CorruptError,)).content


def _is_of_tokenizer(path: str) -> bool:
    """Return whether a path within a model's folder is that of a file of one of its tokenizers."""
    return find_kind(path) == "tokenizer" or path.partition("/")[0].endswith(TOKENIZER_FOLDER_SUFFIX)


def _put_into(folder: str, files: SideFiles) -> SideFiles:
    return {posixpath.join(folder, name): file for name, file in files.items()}


def _list_names(store: Store, folder: str) -> list[str]:
    names = store.list_folder(folder) if store.can_list(folder) else store.find_existing(folder, _USUAL_NAMES)
    return [name for name in names if not name.startswith(".") and name != "__pycache__"]


def _find_beside_weights(store: Store, folder: str, catalog: Catalog) -> SideFiles:
    """Return the files in `folder` that a library looks for. No other is taken, so nothing of a trainer comes along."""
    kinds: set[Kind] = {"model", "tokenizer", "processor"}
    if not catalog.quantization:
        kinds.add("quantization")
    if find_adapter_stem(catalog):
        kinds.add("adapter")
    names = _list_names(store, folder)
    files: SideFiles = {}
    for name in names:
        path = posixpath.join(folder, name)
        is_decoder = name == "language_model" and "alphabet.json" in names  # This is Wav2Vec2's.
        if find_kind(name) in kinds and not store.is_folder(path):
            files[name] = File(store, path)
        elif name == TEMPLATES_FOLDER or name.endswith(TOKENIZER_FOLDER_SUFFIX) or is_decoder:
            found = _put_into(name, _find_all(store, path)) if store.is_folder(path) else {}
            if is_decoder or any(map(find_kind, found)):
                files |= found
    return files


def _find_all(store: Store, folder: str, depth: int = 1) -> SideFiles:
    """Return all the files in and below a folder that a library has written for one module or tokenizer."""
    files: SideFiles = {}
    for name in _list_names(store, folder):
        path = posixpath.join(folder, name)
        if not store.is_folder(path):
            files[name] = File(store, path)
        elif depth < _MAX_FOLDER_DEPTH:
            files |= _put_into(name, _find_all(store, path, depth + 1))
    return files


def _find_root_of_modules(store: Store, folder: str, given_folder: str | None) -> tuple[str, str]:
    """Return the folder that lists `folder` as one of its modules, if the user meant all of it, and the way down."""
    root = folder
    while given_folder is not None and is_within(root, store.normalise(posixpath.join(given_folder, ""))):
        root = store.parent(root)
        subfolder = folder.removeprefix(root).strip("/")
        if subfolder in list_module_folders(store, root):
            return root, subfolder
        if root == store.parent(root):
            break
    return folder, ""


def _choose_tokenizer(places: list[SideFiles]) -> SideFiles:
    """Return the tokenizer's files from the first folder that has a vocabulary. Those of two folders might not fit."""
    tokenizers = [{name: file for name, file in files.items() if _is_of_tokenizer(name)} for files in places]
    with_vocabulary = [files for files in tokenizers if not files.keys().isdisjoint(VOCABULARY_NAMES)]
    return next(filter(None, with_vocabulary + tokenizers), {})


def _complete(files: SideFiles, catalog: Catalog) -> SideFiles:
    """Add the custom code that the files name and what that needs, and refuse any file that cannot be copied."""
    waiting = list(files)
    while waiting:
        path = waiting.pop()
        file = files[path]
        _require_copyable(file, path, catalog)
        for name in _iter_needed_names(file, posixpath.basename(path)):
            needed_path = posixpath.join(posixpath.dirname(path), name)
            needed = File(file.store, posixpath.join(file.store.parent(file.path), name))
            if needed_path not in files and needed.is_regular and find_kind(name) != "weights":
                files[needed_path] = needed
                waiting.append(needed_path)
    return dict(sorted(files.items()))


def _iter_needed_names(file: File, name: str) -> Iterator[str]:
    """Yield the files beside `file` that it refers to. Code is read as text, and never run."""
    if name.endswith(".py") and file.size <= _MAX_CODE_BYTES:
        code = file.read(0, file.size)
        yield from (f"{module.decode()}.py" for module in _RELATIVE_IMPORT.findall(code))
        for modules in _IMPORTED_SIBLINGS.findall(code):
            uncommented = re.sub(rb"#.*|\bas\s+\w+", b"", modules)
            yield from (f"{module.decode()}.py" for module in re.findall(rb"\w+", uncommented))
        for table in _VOCABULARY_TABLE.findall(code):
            yield from (value.decode() for value in _QUOTED_VALUE.findall(table))
    elif name == PIPELINE_INDEX_NAME:
        for part, value in read_content(file).items():
            match value:
                case [str(module), str(), *_] if module.isidentifier() and part.isidentifier():
                    yield f"{module}.py" if part == "_class_name" else f"{part}/{module}.py"
    elif _NAMES_WITH_CODE.fullmatch(name):
        settings = {"types": read_json(file)} if name == MODULES_NAME else read_content(file)
        for text in _iter_texts([settings.get(key) for key in ("auto_map", "custom_pipelines", "types")]):
            if reference := _CUSTOM_CLASS.fullmatch(text):
                yield f"{reference[1]}.py"


def _iter_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_texts(item)


def _require_copyable(file: File, path: str, catalog: Catalog) -> None:
    """Refuse a link that leads nowhere, and one by which a stranger's folder may get a private file copied."""
    if not file.is_regular:
        hint = "If it is a link, fetch what it leads to. If the model does without it, remove it."
        raise MissingError("the export needs this file, which cannot be read", path=file.path, hint=hint)
    store = file.store
    if not store.is_local or os.environ.get(ALLOW_OUTSIDE) == "1":
        return
    target = store.real_path(file.path)
    root = file.path.removesuffix(path)
    # Where the weights are links too, as in Bazel's runfiles, the model's real folder is that of their targets.
    real_weights_folder = store.parent(store.real_path(catalog.shards[0].file.path))
    if is_within(target, store.real_path(root)) or target == posixpath.join(real_weights_folder, path):
        return
    if os.path.islink(file.path) and _IN_A_STORE.search(target):
        return
    name = posixpath.basename(path)
    if name == CONFIG_NAME:  # Other programs keep their passwords in a `config.json`.
        is_of_same_module = path != name and target.endswith(f"/{path}")
        is_models = is_of_same_module or not read_content(file).keys().isdisjoint(_KEYS_OF_A_MODEL)
    else:
        is_known = find_kind(path) is not None or name.endswith(".py") or name in CONFIG_OF_STEM.values()
        is_models = os.path.basename(target) == name and is_known
    if not is_models:
        cause = f"it leads to {target}, which is outside its folder and may be private"
        raise UnsupportedError(
            cause, path=file.path, hint=f"Remove the link or, if you trust it, set {ALLOW_OUTSIDE}=1."
        )
