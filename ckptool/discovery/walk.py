"""Finds every checkpoint under a name, in one walk for all commands. Each filters the list that it gives.

A folder's entries are visited in tiers, in the order in which a loader would try them. A save is *current* unless
an earlier tier held one as good. Tiers are made only when they are reached, so a walk for the model alone stops at
the first that holds one, and costs no more in a run of a thousand steps than in a run of two.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, IntEnum, auto
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from ckptool.conventions import MODULES_NAME, PIPELINE_INDEX_NAME, is_module_name
from ckptool.discovery import contents, file_names, step_names
from ckptool.discovery.file_names import is_auxiliary, is_model_name, is_step_name, is_unfinished, is_version_name
from ckptool.discovery.finder import SourceFinder, is_last_resort
from ckptool.discovery.pointers import Pointer, follow_state_file, read_pointer
from ckptool.discovery.rank_names import is_rank_name, may_be_in_rank_set
from ckptool.discovery.source import Source, distinct_sources, single_file_source
from ckptool.discovery.step_names import FINAL, parse_save_name, read_counts
from ckptool.errors import CkptoolError, CorruptError, MissingError, NotFoundError, UnsupportedError
from ckptool.formats import registry
from ckptool.formats.detection import UnfinishedError
from ckptool.formats.shards import is_index_name
from ckptool.storage.archives.signatures import is_archive_name
from ckptool.storage.store import is_within

MAX_DEPTH = 2
"""The walk goes this many levels of subfolders down, and further only into folders that are named as a run's are."""
_MAX_RUN_DEPTH = 6
_TRANSFORMERS_FILES = ("model.safetensors", "pytorch_model.bin")
"""transformers loads such a file, and not the index of the same name beside it. diffusers takes the index."""
_ADAPTER_WORDS = ("adapter", "lora", "peft")
"""A script may call its last save `final_adapter`, though its steps have no such word."""
_RUN_FOLDERS = ("checkpoints", "checkpoint", "ckpts")
_MAX_GLANCED_FOLDERS = 32
_MAX_SNIFFED_FILES = 20
"""Of more files than this with one unknown extension, as in a data set, only the first and the last are looked into."""


class Reach(Enum):
    """How much a walk must find. It may find more."""

    MODEL = auto()
    STEPS = auto()
    """The model of every step."""
    EVERYTHING = auto()


class Kind(IntEnum):
    """What a save is. The kinds are listed from the best down, and a folder stands for the best that it has."""

    MODEL = auto()
    AUXILIARY = auto()
    """A trainer's state, a log or data."""
    SPARE = auto()
    """A copy of a model in another format, or a second model of one step."""
    LAST_RESORT = auto()
    """A checkpoint in a format that counts only where no model of another is."""
    UNFINISHED = auto()


class Save(Struct, frozen=True):
    """One checkpoint that the walk has found."""

    source: Source
    kind: Kind = Kind.MODEL
    is_current: bool = True
    reason: str = ""
    """Why it is current, in words that follow its name in a note."""
    step_folder: str | None = None
    """The folder of the one step that it belongs to, if it lies in such."""
    is_pointed_to: bool = False
    error: CkptoolError | None = None
    """Set if a pointer file names this save, but it is missing or unfinished."""

    @classmethod
    def unfinished(cls, path: str) -> Save:
        return cls(Source(path, format=None, shards=()), Kind.UNFINISHED)


def walk(finder: SourceFinder, paths: Sequence[str], reach: Reach, *, are_matches: bool = False) -> list[list[Save]]:
    """Return the saves that each of `paths` holds or is a part of.

    The matches of a pattern, or several names, are like the entries of a folder: each may be a step, or unfinished.
    """
    found = [_Walk(finder, path, reach, are_matches, takes_last_resorts=False).find_saves() for path in paths]
    kinds = {save.kind for saves in found for save in saves}
    if Kind.LAST_RESORT in kinds and Kind.MODEL not in kinds:
        return [_Walk(finder, path, reach, are_matches, takes_last_resorts=True).find_saves() for path in paths]
    return found


def select_leaders(saves: Sequence[Save]) -> list[Save]:
    """Return the saves that their folder stands for: the current models, or else the current auxiliary files."""
    for kind in (Kind.MODEL, Kind.AUXILIARY):
        if leaders := [save for save in saves if save.kind == kind and save.is_current]:
            distinct = {source.name for source in distinct_sources(save.source for save in leaders)}
            return [save for save in leaders if save.source.name in distinct]  # A folder may be a link to another.
    return []


def rank_siblings(finder: SourceFinder, sources: Sequence[Source], kind: Kind) -> list[Save]:
    """Return the saves of checkpoints of one kind that lie side by side."""
    if len(sources) < 2:
        return [Save(source, kind) for source in sources]
    from ckptool.discovery.siblings import sort_siblings

    siblings = sort_siblings(finder.store, sources)
    saves = [Save(source, kind, reason=siblings.reason) for source in siblings.leaders]
    saves += [Save(source, kind, is_current=False) for source in siblings.earlier]
    return saves + [Save(source, Kind.SPARE, is_current=False) for source in siblings.copies]


def merge_ranks(
    finder: SourceFinder, saves: Sequence[Save], *, trusts_names: bool = False, allow_several: bool = False
) -> list[Save]:
    """Return `saves` with each set of ranks among them as one, which has the standing of its best rank."""
    paths = [save.source.name for save in saves if save.kind != Kind.UNFINISHED and not save.source.has_ranks]
    if not any(may_be_in_rank_set(path) for path in paths):
        return list(saves)
    from ckptool.discovery.rank_sets import find_rank_sets

    whole_of_path = find_rank_sets(finder, paths, trusts_names=trusts_names, allow_several=allow_several)
    merged: dict[str, Save] = {}
    for save in sorted(saves, key=lambda save: (save.kind, not save.is_current)):
        if whole := whole_of_path.get(save.source.name):
            save = replace(save, source=whole)
        merged.setdefault(save.source.name, save)
    return list(merged.values())


def list_entries(finder: SourceFinder, folder: str) -> list[str]:
    """Return the paths in `folder`, but for hidden files, documents and heaps of files that are no checkpoints."""
    names = [name for name in finder.list_folder(folder).names if not name.startswith(".")]
    if finder.any_format:
        return [posixpath.join(folder, name) for name in names]
    by_extension = defaultdict(list)
    for name in names:
        if not file_names.is_document(name):
            by_extension[os.path.splitext(name)[1]].append(name)
    paths = []
    for extension, group in by_extension.items():
        is_heap = len(group) > _MAX_SNIFFED_FILES and re.fullmatch(r"\.[A-Za-z]\w*", extension)
        if is_heap and not extension.endswith(registry.checkpoint_suffixes(include_generic=True)):
            ends = [posixpath.join(folder, name) for name in (group[0], group[-1])]
            if not any(
                is_archive_name(end) or finder.store.is_folder(end) or finder.find_containing(end) for end in ends
            ):
                continue
        paths += [posixpath.join(folder, name) for name in group]
    return sorted(paths)


class _Walk:
    """One pass over a path and what lies below it."""

    def __init__(
        self, finder: SourceFinder, top: str, reach: Reach, is_match: bool, *, takes_last_resorts: bool
    ) -> None:
        self._finder = finder
        self._store = finder.store
        self._top = top
        self._reach = reach
        self._is_match = is_match
        self._takes_last_resorts = takes_last_resorts
        self._goes_deep = reach != Reach.MODEL
        self._has_deeper_folders = False

    def find_saves(self) -> list[Save]:
        if is_unfinished(self._top) and self._is_match:
            return [Save.unfinished(self._top)]
        if not self._store.is_folder(self._top):
            try:
                return self._examine_files([self._top])
            except UnfinishedError:  # It is a part of a folder that its writer has not committed.
                return [Save.unfinished(self._top)]
        saves = self._visit(self._top, self._reach)
        if self._has_deeper_folders and not _has_model(saves):
            self._goes_deep = True
            return self._visit(self._top, self._reach)
        return saves

    # Folders

    def _visit(self, folder: str, reach: Reach) -> list[Save]:
        """Return the saves in `folder`. A fault in one folder of several is no obstacle to the others."""
        is_named = folder == self._top and not self._is_match
        is_step = reach != Reach.MODEL and not is_named and self._is_one_step(folder)
        if is_step and reach == Reach.STEPS:
            reach = Reach.MODEL
        try:
            saves = _take(self._iter_tiers(folder, reach), reach)
        except (UnfinishedError, NotFoundError, MissingError) as error:
            if is_named:
                raise
            if isinstance(error, UnfinishedError):
                return [Save.unfinished(folder)]
            return [self._make_broken_save(error.path or folder, error)] if isinstance(error, MissingError) else []
        if self._reach != Reach.EVERYTHING:  # Otherwise each module is a save of its own.
            saves = self._add_modules(saves, folder)
        if folder != self._top and file_names.is_trainer_state(folder):
            saves = _as_auxiliary(saves)
        return [_as_part_of_step(save, folder) for save in saves] if is_step else saves

    def _add_modules(self, saves: list[Save], folder: str) -> list[Save]:
        """Return `saves`, in which the model at the top of a sentence-transformers folder has its later modules."""
        names = self._finder.list_folder(folder).names
        if MODULES_NAME not in names:
            return saves
        from ckptool.discovery.pipelines import find_modules

        paths = [posixpath.join(folder, name) for name in names if is_module_name(name)]
        modules = find_modules(self._finder, filter(self._store.is_folder, paths))
        own_paths = {posixpath.join(folder, name) for name in names}
        return [
            replace(save, source=replace(save.source, modules=modules))
            if save.kind == Kind.MODEL and save.source.name in own_paths
            else save
            for save in saves
        ]

    def _is_one_step(self, folder: str) -> bool:
        """Return whether a folder is named as a save of a run, and does not hold a run itself."""
        counts = read_counts(folder)
        own_name = parse_save_name(folder)
        if not (counts or own_name.is_milestone):
            return False
        names = [file_names.base_name(name) for name in self._finder.list_folder(folder).names]
        inner_steps = {read_counts(name) for name in names if is_step_name(name) and not is_auxiliary(name)}
        # A step's folder may repeat its own number inside, as DeepSpeed's `checkpoint-5/global_step5` does.
        inner_steps -= {(), counts}
        if is_step_name(os.path.basename(folder)) or not (counts or own_name.run_words):
            return len(inner_steps) <= 1
        # Its number may be a date, as in timm's folders, each of which has a `last` of its own.
        return not inner_steps and not any(parse_save_name(name).end_rank for name in names)

    def _may_enter(self, folder: str) -> bool:
        """Return whether a subfolder is near the top, or lies on the way to a run's steps, as Lightning's do."""
        parts = folder.removeprefix(self._top).strip("/").split("/")
        if len(parts) <= MAX_DEPTH:
            return True
        if self._reach == Reach.EVERYTHING and "site-packages" not in parts:
            # A link may lead in a circle, or to a data set.
            real_parent = self._store.real_path(os.path.dirname(folder))
            if self._store.real_path(folder) == posixpath.join(real_parent, parts[-1]):
                return True
        if len(parts) > _MAX_RUN_DEPTH or not any(map(_is_named_as_run_folder, parts)):
            return False
        self._has_deeper_folders |= not self._goes_deep
        return self._goes_deep

    def _iter_tiers(self, folder: str, reach: Reach) -> Iterator[list[Save]]:
        """Yield the saves of `folder`, in the order in which they claim to be what it stands for."""
        names = self._finder.list_folder(folder).names
        entries = list_entries(self._finder, folder)
        yield [Save.unfinished(path) for path in entries if is_unfinished(path)]
        entries = [path for path in entries if not is_unfinished(path)]
        subfolders = [path for path in entries if self._store.is_folder(path)]
        files = sorted(set(entries) - set(subfolders))

        if PIPELINE_INDEX_NAME in names and (pipeline := self._find_pipeline(folder)):
            # As in any folder, one model file wins over the subfolders.
            beside = select_leaders(self._rank_files(files))
            if len(beside) == 1 and self._seems_to_be_model(beside[0].source):
                yield beside
            yield [pipeline]
            if reach != Reach.EVERYTHING:  # A part's folder may hold other variants of its weights.
                part_folders = {posixpath.join(folder, part.name) for part in pipeline.source.parts}
                subfolders = [path for path in subfolders if path not in part_folders]
        if indexed := self._rank_indexed(files):
            yield indexed
        elif whole := self._finder.find_by_layout(folder):
            yield self._make_saves([whole])
            if reach == Reach.EVERYTHING:
                yield _as_auxiliary(self._rank_files([path for path in files if _is_named_as_checkpoint(path)]))
            return
        if "_stable_baselines3_version" in names:
            yield self._examine_files([path for path in files if os.path.basename(path) == "policy.pth"])
        if "checkpoint" in names:
            yield from self._iter_state_file_tiers(posixpath.join(folder, "checkpoint"), files)

        if MODULES_NAME in names and _has_model(own := self._rank_files(files)):
            # The numbered folders of sentence-transformers are no steps.
            modules = [path for path in subfolders if is_module_name(os.path.basename(path))]
            subfolders = [path for path in subfolders if path not in modules]
            yield own
            yield _as_auxiliary(save for module in modules for save in self._visit(module, reach))
        if "snapshots" in names and ("refs" in names or "blobs" in names):  # This is the hub's cache.
            subfolders = [posixpath.join(folder, "snapshots")]
        yield from self._iter_run_tiers(folder, files, [path for path in subfolders if self._may_enter(path)], reach)

    def _iter_run_tiers(
        self, folder: str, files: Sequence[str], subfolders: Sequence[str], reach: Reach
    ) -> Iterator[list[Save]]:
        """Yield the saves that only their names can order, from the end of the run backwards."""
        own = self._rank_files(files, subfolders)
        if self._are_data_beside_model(select_leaders(own), subfolders):
            own = _as_auxiliary(own)
        # A model at the top of a run is its end. Numbered ones give way to a pointer, and to a folder such as `final`.
        leaders = [save for save in select_leaders(own) if save.kind == Kind.MODEL]
        are_steps = all(read_counts(save.source.name) and not save.source.has_ranks for save in leaders)
        if not are_steps:
            yield own
        if pointer := read_pointer(self._store, folder, self._finder.list_folder(folder).names):
            yield self._follow(pointer, folder, reach)
        ends = self._group_ends(subfolders, [save.source.name for save in leaders])
        for group in ends:
            yield self._visit_unrelated(group, reach, reason="which is named as the last")
        if are_steps:
            yield own
        others = sorted(set(subfolders).difference(*ends))
        yield self._visit_unrelated([path for path in others if is_step_name(os.path.basename(path))], reach)
        others = [path for path in others if not is_step_name(os.path.basename(path))]
        if reach == Reach.STEPS and others and self._has_model_outside(folder, others):
            others = [path for path in others if self._may_hold_steps(path)]  # Numbered data files are no run.
        yield self._visit_unrelated(others, reach)

    def _has_model_outside(self, folder: str, subfolders: Sequence[str]) -> bool:
        """Return whether `folder` stands for a model that lies in none of `subfolders`."""
        leaders = select_leaders(self._visit(folder, Reach.MODEL))
        prefixes = tuple(f"{path}/" for path in subfolders)
        return _has_model(leaders) and not any(f"{save.source.name}/".startswith(prefixes) for save in leaders)

    def _may_hold_steps(self, folder: str) -> bool:
        """Return whether a folder or one of its entries is named as a model or a part of a run."""
        if os.path.basename(folder) in (*_RUN_FOLDERS, "models", "weights"):
            return True
        with suppress(UnsupportedError, NotFoundError):  # The folder is not ours to see, or has just been deleted.
            names = map(os.path.basename, list_entries(self._finder, folder))
            return any(_suggests_model(name) or _is_named_as_run_folder(name) for name in names)
        return False

    def _group_ends(self, subfolders: Sequence[str], files: Sequence[str]) -> list[list[str]]:
        """Return the subfolders named as the final save of the run beside them, and then those named as its last.

        Of each, `final_model` comes before `final_merged`, whose name has a word that the steps lack.
        """
        ends = [path for path in subfolders if re.search("final|last|latest", os.path.basename(path).lower())]
        if not ends:
            return []
        names = {path: parse_save_name(path) for path in chain(subfolders, files)}
        run = [
            path
            for path, name in names.items()
            if name.has_progress or name.is_milestone or os.path.basename(path) in _RUN_FOLDERS
        ]
        steps = [path for path in run if not names[path].end_rank]
        latest = max(steps, key=read_counts, default=None)
        groups: dict[tuple[int, bool], list[str]] = defaultdict(list)
        for path in ends:
            end = names[path]
            if not end.end_rank or (end.has_progress and (latest is None or read_counts(path) < read_counts(latest))):
                continue
            words = set(end.run_words).difference(_ADAPTER_WORDS)
            is_plain = any(words <= set(names[other].run_words) for other in run if other != path)
            if is_plain or (end.end_rank == FINAL and latest and self._have_same_model_file(path, latest)):
                groups[end.end_rank, is_plain].append(path)
        return [groups[rank] for rank in sorted(groups, reverse=True)]

    def _have_same_model_file(self, folder: str, other: str) -> bool:
        if not self._store.is_folder(other):
            return False
        shared = set(self._finder.list_folder(folder).names).intersection(self._finder.list_folder(other).names)
        return any(map(_suggests_model, shared))

    def _visit_unrelated(self, folders: Sequence[str], reach: Reach, reason: str = "") -> list[Save]:
        """Return the saves of folders among which only numbers can decide."""
        saves = []
        for series in step_names.group_by_series(folders):
            if latest_first := step_names.sort_latest_first(series):
                saves += self._visit_steps(latest_first, reach)
                continue
            found = [save for folder in series for save in self._visit(folder, reach)]
            saves += merge_ranks(self._finder, found) if is_rank_name(os.path.basename(series[0])) else found
        return [replace(save, reason=reason) for save in saves] if reason else saves

    def _visit_steps(self, latest_first: Sequence[str], reach: Reach) -> list[Save]:
        """Return the saves of the folders of a run's steps. The latest that holds a model is current."""
        empty = []

        def iter_steps() -> Iterator[list[Save]]:
            for place, folder in enumerate(latest_first):
                saves = self._visit(folder, reach)
                if not any(save.kind in (Kind.MODEL, Kind.LAST_RESORT) for save in saves):
                    empty.append(folder)
                count = len(latest_first) - place
                reason = step_names.describe_latest(folder, count) if count > 1 else "the only finished one"
                yield [replace(save, reason=reason) for save in saves]

        saves = _take(iter_steps(), reach)
        if not _has_model(saves):
            return saves
        inside_empty = tuple(f"{folder}/" for folder in empty)
        saves = [
            save
            for save in saves
            if save.kind != Kind.UNFINISHED or not f"{save.source.name}/".startswith(inside_empty)
        ]
        return saves + [Save.unfinished(folder) for folder in empty]

    def _find_pipeline(self, folder: str) -> Save | None:
        from ckptool.discovery.pipelines import find_pipeline

        pipeline = find_pipeline(self._finder, folder)
        return Save(pipeline.source, reason=pipeline.description) if pipeline else None

    # Pointers

    def _follow(self, pointer: Pointer, folder: str, reach: Reach) -> list[Save]:
        """Return the saves that a pointer names. If no model is among them, no older one may stand in.

        A link that leads back up holds none.
        """
        target = posixpath.join(folder, pointer.target_name)
        is_listed = pointer.target_name.partition("/")[0] in self._finder.list_folder(folder).names
        is_there = is_listed and self._store.exists(target)
        saves = []
        if is_there and not self._store.is_folder(target):
            saves = self._examine_files([target])
        elif is_there and not is_within(f"{self._store.real_path(folder)}/", self._store.real_path(target)):
            saves = self._visit(target, reach)
            if not _has_model(saves):  # It may lie deeper, or be in a format of last resort.
                [saves] = walk(self._finder, [target], reach, are_matches=True)
        if not _has_model(saves):
            return [self._make_broken_save(target, pointer.broken_error(is_there=is_there))]
        return [replace(save, reason=f"which {pointer.label} names", is_pointed_to=True) for save in saves]

    def _iter_state_file_tiers(self, path: str, files: Sequence[str]) -> Iterator[list[Save]]:
        """Yield what TensorFlow's state file calls current. A broken one says nothing of other formats' models."""
        try:
            if source := follow_state_file(self._finder, path):
                yield [Save(source, reason="which its state file calls current", is_pointed_to=True)]
        except (CorruptError, MissingError) as error:
            saves = self._rank_files(files)
            yield [save for save in saves if save.source.format not in ("tf1", "tf2", None)]
            yield [self._make_broken_save(path, error)]

    def _make_broken_save(self, path: str, error: CkptoolError) -> Save:
        """Return a save whose file is missing, so that among the steps of a run it fails when it is opened."""
        if self._store.is_folder(path):
            path = posixpath.join(path, "*")
        return Save(single_file_source(self._store, path, None), error=error)

    # Files

    def _examine_files(self, paths: Sequence[str]) -> list[Save]:
        """Return the checkpoints that `paths` are parts of, each once."""
        return self._make_saves(distinct_sources(self._store.map(self._finder.find_containing, paths)))

    def _make_saves(self, sources: Iterable[Source]) -> list[Save]:
        """Tell the kind of each checkpoint."""
        saves = []
        for source in sources:
            is_unknown = self._finder.any_format and source.format is None and not source.indexes
            if (is_unknown or is_last_resort(source)) and not self._takes_last_resorts:
                saves.append(Save(source, Kind.LAST_RESORT))
            elif self._finder.any_format or not self._is_plain_data(source):
                saves.append(Save(source, Kind.AUXILIARY if is_auxiliary(source.name) else Kind.MODEL))
        return saves

    def _rank_files(self, files: Sequence[str], subfolders: Sequence[str] = ()) -> list[Save]:
        """Return the saves among the files of one folder, with the ranks and the shards of each as one."""
        saves = self._examine_files(files)
        # Flax writes a step as a file or as a folder, by its version and options, and one run may have both.
        names = [os.path.basename(save.source.name) for save in saves]
        series = {step_names.series_key(name) for name in names if is_step_name(name)}
        for folder in subfolders:
            if step_names.series_key(os.path.basename(folder)) in series:
                saves += select_leaders(self._visit(folder, Reach.MODEL))

        ranked = [save for save in saves if save.kind == Kind.LAST_RESORT]
        merged = [save for save in saves if save.kind != Kind.LAST_RESORT]
        if not any(map(file_names.match_megatron_file, files)):  # Its other ranks are found from the folder above.
            merged = merge_ranks(self._finder, merged)
        models = [save.source for save in merged if save.kind == Kind.MODEL]
        auxiliary = [save for save in merged if save.kind == Kind.AUXILIARY]
        if models:
            return rank_siblings(self._finder, models, Kind.MODEL) + auxiliary + ranked
        return rank_siblings(self._finder, [save.source for save in auxiliary], Kind.AUXILIARY) + ranked

    def _rank_indexed(self, files: Sequence[str]) -> list[Save]:
        """Return the sets of shards that indexes name, or the single files that transformers would take instead."""
        sources = []
        for source in distinct_sources(self._finder.find_containing(path) for path in files if is_index_name(path)):
            # An index whose shards were never downloaded does not outrank the files that were.
            if not source.shards or any(self._store.exists(shard) for shard in source.shards):
                sources.append(source)
        if not sources:
            return []
        from ckptool.discovery.siblings import has_preferred_format

        singles = [source.name.removesuffix(".index.json") for source in sources]
        singles = [path for path in singles if os.path.basename(path) in _TRANSFORMERS_FILES and path in files]
        models = {file_names.model_name(source.name) for source in sources if not has_preferred_format(source)}
        if models:
            preferred = [path for path in files if path.endswith(registry.preferred_suffixes())]
            singles += [path for path in preferred if file_names.model_name(path) in models]
        for path in singles:
            single = self._finder.find_containing(path)
            if single and single.name == path:  # Otherwise it is one of the shards.
                sources = [source for source in sources if source.name != f"{path}.index.json"] + [single]
        models_first = [source for source in sources if not is_auxiliary(source.name)]
        return rank_siblings(self._finder, distinct_sources(models_first), Kind.MODEL)

    def _is_plain_data(self, source: Source) -> bool:
        """Return whether a last resort is neither named as a model nor has any tensor, as a pickled tokenizer."""
        name = os.path.basename(source.name)
        if not is_last_resort(source) or is_model_name(name) or is_step_name(name):
            return False
        table = contents.open_first_readable(self._store, [source])
        return table is not None and not table.entries and not table.problems

    def _seems_to_be_model(self, source: Source) -> bool:
        """Return whether a checkpoint is named as a model, or its tensors as a model's parameters."""
        return is_model_name(source.name) or contents.has_parameter_names(
            contents.read_tensor_names(self._store, source)
        )

    def _are_data_beside_model(self, leaders: Sequence[Save], subfolders: Sequence[str]) -> bool:
        """Return whether nothing shows any of a folder's own files to be a model, while a subfolder holds one."""
        if not subfolders or any(save.kind != Kind.MODEL or is_model_name(save.source.name) for save in leaders):
            return False
        model_folders = self._select_model_folders(subfolders) if leaders else []
        if not model_folders or any(self._seems_to_be_model(save.source) for save in leaders):
            return False
        below = select_leaders(self._visit_unrelated(model_folders, Reach.MODEL))
        if not _has_model(below):
            return False
        model_names = contents.read_tensor_names(self._store, below[0].source)
        own_names = (contents.read_tensor_names(self._store, save.source) for save in leaders)
        return not any(contents.are_mostly_shared(names, model_names) for names in own_names)

    def _select_model_folders(self, subfolders: Sequence[str]) -> list[str]:
        """Return the subfolders that are named as steps, or else those that seem by a glance to hold a model."""
        if steps := [path for path in subfolders if is_step_name(os.path.basename(path))]:
            return steps
        selected = []
        for series in step_names.group_by_series(subfolders)[:_MAX_GLANCED_FOLDERS]:
            with suppress(UnsupportedError):  # The folder is not ours to see.
                if any(map(_suggests_model, self._finder.list_folder(series[-1]).names)):
                    selected += series
        return selected


def _take(tiers: Iterable[list[Save]], reach: Reach) -> list[Save]:
    """Return the saves of successive tiers, each once. One is not current if an earlier tier has one as good."""
    saves: dict[str, Save] = {}
    for tier in tiers:
        best_kind = min((save.kind for save in saves.values()), default=None)
        for save in tier:
            is_outranked = best_kind is not None and best_kind <= save.kind
            saves.setdefault(save.source.name, replace(save, is_current=False) if is_outranked else save)
        if reach == Reach.MODEL and _has_model(tier):
            break
    return list(saves.values())


def _has_model(saves: Iterable[Save]) -> bool:
    return any(save.kind == Kind.MODEL for save in saves)


def _as_auxiliary(saves: Iterable[Save]) -> list[Save]:
    return [replace(save, kind=Kind.AUXILIARY) if save.kind == Kind.MODEL else save for save in saves]


def _as_part_of_step(save: Save, folder: str) -> Save:
    is_spare = save.kind == Kind.MODEL and not save.is_current
    return replace(save, step_folder=folder, kind=Kind.SPARE if is_spare else save.kind, is_pointed_to=False)


def _is_named_as_run_folder(name: str) -> bool:
    return name in _RUN_FOLDERS or is_version_name(name) or (is_step_name(name) and not name.isdigit())


def _is_named_as_checkpoint(path: str) -> bool:
    return path.endswith(registry.checkpoint_suffixes(include_generic=True))


def _suggests_model(name: str) -> bool:
    """Return whether an entry is named as a model's file or a step's folder. A picture of a step is neither."""
    if _is_named_as_checkpoint(name) or is_index_name(name):
        return is_model_name(name)
    return (is_step_name(name) or is_version_name(name)) and not re.search(r"\.[A-Za-z]\w*$", name)
