"""Takes stock of all that a folder holds, for `verify`, and of what lies beside one model, for `info`.

A save under a temporary name, such as `tmp-checkpoint-600`, is passed over, as a trainer passes over it when it
resumes. One that has its final name and is incomplete is damage, since a trainer would take it and fail.
"""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME, MODULES_NAME, PIPELINE_INDEX_NAME, TRAINER_STATE_NAME
from ckptool.discovery import file_names
from ckptool.discovery.choosing import find_matches, list_archives
from ckptool.discovery.contents import are_mostly_shared, read_tensor_names
from ckptool.discovery.file_names import is_auxiliary, is_model_name, is_step_name, is_trainer_state, is_unfinished
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.likely_names import probe_likely_names
from ckptool.discovery.locate import locate_archive_match
from ckptool.discovery.pipelines import iter_lost_modules, list_module_folders
from ckptool.discovery.rank_names import RankPath, could_count_ranks, split_at_rank
from ckptool.discovery.source import Source, single_file_source
from ckptool.discovery.step_names import group_by_series, read_counts, sort_latest_first
from ckptool.discovery.walk import Kind, Reach, Save, list_entries, merge_ranks, walk
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, join_abridged, skipping_bad_input
from ckptool.formats import registry
from ckptool.formats.shards import is_index_name
from ckptool.patterns import compile_lazily
from ckptool.storage.documents import read_json
from ckptool.storage.files import File
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.store import Store, is_within
from ckptool.tensors.names import natural_order

_JSON_SIDE_FILES = frozenset(
    (
        *(CONFIG_NAME, ADAPTER_CONFIG_NAME, PIPELINE_INDEX_NAME, TRAINER_STATE_NAME, "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
        *("preprocessor_config.json", "processor_config.json", "scheduler_config.json", MODULES_NAME),
        *("sentence_bert_config.json", "config_sentence_transformers.json"),
    )
)
"""The files that libraries load as JSON. Any other may be JSON Lines or have comments, whatever its name."""
_DOWNLOAD_SUFFIXES = (".part", ".partial", ".incomplete", ".crdownload")
_END_OF_RUN = compile_lazily(r"(checkpoint[-_])?(final|last)([-_](model|checkpoint))?")
_COPY_AGAIN = "Copy it again, or remove it if its save was interrupted."


class Inventory(Struct):
    """What some folders hold."""

    sources: list[Source]
    """Every checkpoint, in natural order. A file that has several names is there once."""
    faults: list[CkptoolError]
    """What is missing, and the side files that are damaged."""
    unfinished: list[str]
    """The saves that are passed over, since they still have their temporary names."""


def take_inventory(store: Store, name: str) -> Inventory | None:
    """Return all that a folder holds, or the matches of a pattern. None if no folder with a checkpoint is meant."""
    if store.is_remote:
        probe_likely_names(store, name)
    is_pattern = means_pattern(store, name)
    paths = find_matches(store, name) if is_pattern else [name]
    tops = [path for path in paths if store.is_folder(path) and store.can_list(path)]
    if not tops:
        return None
    finder = SourceFinder(store)
    saves = [save for found in walk(finder, paths, Reach.EVERYTHING, are_matches=is_pattern) for save in found]
    if is_pattern:
        saves = merge_ranks(finder, saves, allow_several=True)
    sources = [save.source for save in saves if save.kind != Kind.UNFINISHED and not save.error]
    sources = [source for source in _drop_unused_indexes(store, sources) if not _is_other_index(finder, source)]
    faults = [save.error for save in saves if save.error and not _is_left_over(finder, save.error, saves)]
    if not sources and not faults:
        return None
    folders = _list_folders(store, [top for top in tops if not is_unfinished(top)], sources)
    for folder in folders:
        sources += _iter_unrecognised(finder, folder)
        for each in (folder, *_list_part_folders(finder, folder)):
            faults += _iter_side_file_faults(finder, each)
        if MODULES_NAME in finder.list_folder(folder).names:
            with skipping_bad_input():  # A damaged list is a fault already.
                faults += iter_lost_modules(finder, folder, list_module_folders(store, folder))
    unfinished = []
    for path in natural_order({save.source.name for save in saves if save.kind == Kind.UNFINISHED}):
        if fault := _explain_unfinished(finder, path):
            faults.append(fault)
        elif _is_named_as_save(file_names.as_finished(path)):
            unfinished.append(path)
    models = [save.source for save in saves if save.kind not in (Kind.AUXILIARY, Kind.UNFINISHED)]
    with_model = {store.real_path(folder) for folder in _find_folders_above(store, tops, models)}
    entries = (path for folder in folders for path in list_entries(finder, folder))
    ends = [path for path in entries if _END_OF_RUN.fullmatch(os.path.basename(path)) and store.is_folder(path)]
    for folder in (*folders, *ends):
        is_save = is_step_name(os.path.basename(folder)) or folder in ends or not (is_pattern or models)
        if is_save and store.real_path(folder) not in with_model and _has_side_files_of_model(finder, folder):
            faults.append(_no_model_error(folder))
    faults += _iter_absent_ranks(sources)
    faults += _iter_incomplete_steps(finder, folders)
    distinct_faults = {fault.path: fault for fault in reversed(faults)}
    return Inventory(drop_repeated(store, sources), list(reversed(distinct_faults.values())), unfinished)


def means_pattern(store: Store, name: str) -> bool:
    """Return whether a name has wildcards, and is not that of a file or a folder."""
    return has_wildcards(name) and not store.exists(name)


def drop_repeated(store: Store, sources: Iterable[Source], taken: Iterable[Source] = ()) -> list[Source]:
    """Return the sources in natural order, without those whose files are all in a larger one, or are `taken`."""

    def list_files(source: Source) -> set[str]:
        return {store.real_path(path) for path in (*source.shards, *source.indexes)}

    seen = {path for source in taken for path in list_files(source)}
    kept: dict[str, list[Source]] = defaultdict(list)
    # Of a file and a link to it, the file gives its name.
    for source in sorted(sources, key=lambda source: (-len(source.shards), _is_link(store, source.name))):
        if not (files := list_files(source)) <= seen:
            seen |= files
            kept[source.name].append(source)
    return [source for name in natural_order(kept) for source in kept[name]]


def count_ranks(sources: Iterable[Source], top: str) -> dict[str, tuple[str, int]]:
    """Return the folder and the size of each set of files under `top` that are named as ranks, by its first file."""
    files_of_set = defaultdict(list)
    for source in sources:
        rank = RankPath.parse(source.shards[0]) if source.is_one_file else None
        if rank and rank.is_sure and is_within(f"{rank.folder}/", top):
            files_of_set[rank.set_key].append(source.shards[0])
    return {min(files): (folder, len(files)) for (folder, *_), files in files_of_set.items()}


def _drop_unused_indexes(store: Store, sources: Sequence[Source]) -> list[Source]:
    """Drop each index that has none of its shards, if the model is there in other files.

    A download of one format takes the indexes of all, and saving a model as one file leaves its old index.
    """
    bare = {each.name for each in sources if each.indexes and each.shards and not any(map(store.exists, each.shards))}
    models = [source.name for source in sources if source.name not in bare and not is_auxiliary(source.name)]
    folders = set(map(os.path.dirname, models))
    return [source for source in sources if source.name not in bare or os.path.dirname(source.name) not in folders]


def _is_other_index(finder: SourceFinder, source: Source) -> bool:
    """Return whether a file ends in `.index` as TensorFlow's do, but is another library's, such as FAISS's."""
    if source.format or not source.name.endswith(tuple(registry.implied_suffixes())):
        return False
    folder, name = os.path.split(os.path.splitext(source.name)[0])
    return not any(other.startswith(f"{name}.data") for other in finder.list_folder(folder).names)


def _is_link(store: Store, path: str) -> bool:
    return store.real_path(path) != store.absolute(path)


def _list_folders(store: Store, tops: Sequence[str], sources: Sequence[Source]) -> list[str]:
    """Return the `tops`, and the folders on the way from them down to each checkpoint, each under one name."""
    folders = {top.rstrip("/") or top for top in tops} | _find_folders_above(store, tops, sources)
    by_real_path = {store.real_path(path): path for path in sorted(folders, key=lambda path: not _is_link(store, path))}
    return natural_order(by_real_path.values())


def _find_folders_above(store: Store, tops: Sequence[str], sources: Sequence[Source]) -> set[str]:
    folders = set()
    prefixes = tuple(posixpath.join(top, "") for top in tops)
    for source in sources:
        for name in (source.name, *(posixpath.join(source.name, part.name) for part in source.parts)):
            name = name.rstrip("/")
            while name.strip("/") and f"{name}/".startswith(prefixes) and name not in folders:
                if store.is_folder(name):
                    folders.add(name)
                name = os.path.dirname(name)
    return folders


def _list_part_folders(finder: SourceFinder, folder: str) -> list[str]:
    """Return the subfolders of a diffusers or sentence-transformers model, since some hold only settings."""
    if {PIPELINE_INDEX_NAME, MODULES_NAME}.isdisjoint(finder.list_folder(folder).names):
        return []
    return [path for path in list_entries(finder, folder) if finder.store.is_folder(path)]


def _iter_unrecognised(finder: SourceFinder, folder: str) -> Iterator[Source]:
    """Yield the files that only their names show to be saves: archives, and a `.bin` whose start is lost."""
    for path in list_entries(finder, folder):
        is_expected = is_trainer_state(path) or os.path.basename(path) in ("pytorch_model.bin", "adapter_model.bin")
        if path.endswith(".bin") and is_expected and not finder.find_containing(path):
            yield single_file_source(finder.store, path, None)
    for path in list_archives(finder, folder):
        is_named_as_save = is_step_name(os.path.basename(path)) or is_model_name(path)
        if is_named_as_save and not finder.find_containing(path) and (inside := locate_archive_match(finder, path)):
            yield inside


# What is missing or damaged


def _iter_side_file_faults(finder: SourceFinder, folder: str) -> Iterator[CkptoolError]:
    """Yield an error for each JSON file that a library would fail to load from `folder`."""
    for name in sorted(_JSON_SIDE_FILES.intersection(finder.list_folder(folder).names)):
        path = posixpath.join(folder, name)
        try:
            if not finder.store.exists(path):
                raise MissingError("it is a link to a file that is missing", path=path, hint="Download it again.")
            if finder.store.is_file(path):
                read_json(File(finder.store, path))
        except (CorruptError, MissingError, UnsupportedError) as error:
            yield error


def _is_left_over(finder: SourceFinder, error: CkptoolError, saves: Sequence[Save]) -> bool:
    """Return whether a broken pointer lies beside a finished model and no steps, as `latest` often does on the hub."""
    folder, name = os.path.split(error.path or "")
    names = [os.path.basename(finder.store.absolute(folder)), *finder.list_folder(folder).names]
    models = [save.source.name for save in saves if save.kind == Kind.MODEL and not save.error]
    return name == "latest" and folder in map(os.path.dirname, models) and not any(map(is_step_name, names))


def _explain_unfinished(finder: SourceFinder, path: str) -> CkptoolError | None:
    """Return the error for an unfinished save, or None if nothing that is finished depends on it."""
    store = finder.store
    if is_unfinished(path):
        finished = file_names.as_finished(path)
        if not _is_named_as_save(finished) or store.exists(finished):
            return None
        is_part_of_step = is_step_name(os.path.basename(os.path.dirname(store.absolute(path))))
        if path.endswith(_DOWNLOAD_SUFFIXES) or is_part_of_step:
            return MissingError("its download or save did not finish", path=path, hint=_COPY_AGAIN)
        return None
    try:
        finder.find_by_layout(path)
    except CkptoolError as error:
        return error
    entries = list_entries(finder, path) if store.is_folder(path) else []
    # verl removes the weights of an old step, and leaves its `data.pt`.
    has_only_data = bool(entries) and all(is_auxiliary(entry) and not is_trainer_state(entry) for entry in entries)
    return None if has_only_data and not _has_side_files_of_model(finder, path) else _no_model_error(path)


def _is_named_as_save(path: str) -> bool:
    name = os.path.basename(path)
    is_weights = name.endswith(registry.checkpoint_suffixes(include_generic=True)) or is_index_name(name)
    return is_weights or name in _JSON_SIDE_FILES or (is_step_name(name) and not file_names.is_document(name))


def _has_side_files_of_model(finder: SourceFinder, folder: str) -> bool:
    return not {CONFIG_NAME, TRAINER_STATE_NAME}.isdisjoint(finder.list_folder(folder).names)


def _no_model_error(folder: str) -> MissingError:
    return MissingError("it holds no finished model", path=folder, hint=_COPY_AGAIN)


def _iter_absent_ranks(sources: Sequence[Source]) -> Iterator[CkptoolError]:
    """Yield an error for each gap among the ranks that only their names show to be a set, such as Megatron's."""
    texts_of_set = defaultdict(set)
    for source in sources:
        for path in (source.name, os.path.dirname(source.name)) if source.is_one_file else ():
            folder, name = os.path.split(path)
            if numbered := split_at_rank(name):
                texts_of_set[posixpath.join(folder, numbered.prefix), numbered.suffix].add(numbered.number_text)
    for (prefix, suffix), texts in texts_of_set.items():
        numbers = set(map(int, texts))
        if could_count_ranks(numbers):
            for number in sorted(set(range(max(numbers))) - numbers):
                path = f"{prefix}{number:0{min(map(len, texts))}}{suffix}"
                yield MissingError("this rank is missing, though a later one is there", path=path, hint=_COPY_AGAIN)


def _iter_incomplete_steps(finder: SourceFinder, folders: Sequence[str]) -> Iterator[CkptoolError]:
    """Yield an error for each run whose latest step lacks a part of the trainer's state that the one before has.

    Only the latest is held to that, since people delete the optimizer state of older steps to make room.
    """
    steps_of_run = defaultdict(list)
    for folder in folders:
        if is_step_name(os.path.basename(folder)):
            steps_of_run[os.path.dirname(folder)].append(folder)
    for steps in steps_of_run.values():
        for series in group_by_series(steps):
            if len(series) > 1 and (latest_first := sort_latest_first(series)):
                latest, previous = (_name_trainer_state(finder, folder) for folder in latest_first[:2])
                if absent := [name for words, name in previous.items() if words not in latest]:
                    cause = f"it lacks {join_abridged(absent)}, which {os.path.basename(latest_first[1])} has"
                    yield MissingError(cause, path=latest_first[0], hint=_COPY_AGAIN)


def _name_trainer_state(finder: SourceFinder, folder: str) -> dict[tuple[str, ...], str]:
    """Return the names of a step's trainer state and config by their words, which leave out the ranks' numbers."""
    names = [name for name in finder.list_folder(folder).names if not (name.startswith(".") or is_unfinished(name))]
    state = [name for name in names if is_trainer_state(name) and not file_names.is_document(name)]
    state += [name for name in names if name in (TRAINER_STATE_NAME, CONFIG_NAME, ADAPTER_CONFIG_NAME)]
    return {tuple(file_names.split_words(name)): name for name in state}


# What lies beside one model


def take_inventory_beside(store: Store, model: Source) -> Inventory:
    """Return the trainer's state that was saved with a model, without the model itself."""
    finder = SourceFinder(store)
    is_folder = store.is_folder(model.name)
    folder = (model.name if is_folder else os.path.dirname(model.name)) or "."
    parent = os.path.dirname(folder.rstrip("/"))
    # A Trainer has DeepSpeed and FSDP save into subfolders of a step.
    if is_step_name(os.path.basename(parent)) and store.is_file(posixpath.join(parent, TRAINER_STATE_NAME)):
        folder = parent
    if not (store.is_folder(folder) and store.can_list(folder)):
        return Inventory([], [], [])
    own_counts = () if is_folder or model.has_ranks else read_counts(model.name)
    paths = []
    for path in list_entries(finder, folder):
        is_state = is_trainer_state(path) and (not own_counts or read_counts(path) == own_counts)
        is_same_step = store.is_folder(path) and bool(read_counts(path)) and read_counts(path) == read_counts(folder)
        if (is_state or is_same_step) and not is_within(model.name, path):
            paths.append(path)
    saves = [save for found in walk(finder, paths, Reach.EVERYTHING, are_matches=True) for save in found]
    sources = [save.source for save in merge_ranks(finder, saves) if save.kind != Kind.UNFINISHED]
    sources += [source for source in _iter_unrecognised(finder, folder) if source.name in paths]
    return Inventory(drop_repeated(store, sources, taken=[model]), list(_iter_side_file_faults(finder, folder)), [])


def iter_empty_matches(store: Store, pattern: str, sources: Sequence[Source]) -> Iterator[CkptoolError]:
    """Yield an error for each folder that a pattern matches, that has a model's side files but none of `sources`."""
    finder = SourceFinder(store)
    for path in find_matches(store, pattern):
        is_save = store.is_folder(path) and not is_unfinished(path) and _has_side_files_of_model(finder, path)
        if is_save and not any(is_within(f"{source.name}/", path.rstrip("/")) for source in sources):
            yield _no_model_error(path)


def are_shards(store: Store, sources: Sequence[Source]) -> bool:
    """Return whether the matches of a pattern are the shards of one checkpoint: named alike, with other tensors."""
    names = [source.name for source in sources]
    kinds = {tuple(word for word in file_names.split_words(os.path.basename(name)) if len(word) > 1) for name in names}
    if len(kinds) > 1 or len(set(map(os.path.dirname, names))) > 1 or not all(each.is_one_file for each in sources):
        return False
    readable = filter(None, (read_tensor_names(store, source) for source in sources))
    first, second = next(readable, None), next(readable, None)
    return first is not None and second is not None and not are_mostly_shared(first, second)
