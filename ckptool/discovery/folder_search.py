"""Searches a folder and its subfolders for the checkpoints that it might stand for."""

import os
import posixpath
from collections.abc import Callable
from functools import partial

from ckptool import notes
from ckptool.discovery import contents, file_names, references, step_names, unexamined
from ckptool.discovery.candidates import (
    Candidate,
    Standing,
    choose_candidate,
    has_contender,
    leading_sources,
)
from ckptool.discovery.finder import SourceFinder, is_last_resort
from ckptool.discovery.folder_series import rank_series
from ckptool.discovery.ranking import has_preferred_format, rank_sources
from ckptool.discovery.source import PIPELINE_INDEX_NAME, Source, distinct_sources
from ckptool.errors import NotFoundError, short_path
from ckptool.formats import registry
from ckptool.formats.detection import UnfinishedError
from ckptool.formats.shard_index import is_index_name
from ckptool.storage.store import is_within

MAX_DEPTH = 2
"""The search goes this many levels of subfolders down."""


class FolderSearch:
    """Lists the candidates of folders. It opens no more than it must to know the best ones."""

    def __init__(self, finder: SourceFinder, follow_pointer: Callable[[str], Source | None]) -> None:
        """`follow_pointer` returns the checkpoint that a folder's state file calls current."""
        self._finder = finder
        self._store = finder.store
        self._follow_pointer = follow_pointer

    def choose_source(self, folder: str) -> Source | None:
        """Return the checkpoint that `folder` means, or None if it holds none. Raise if the choice is not clear."""
        candidates = self.list_candidates(folder)
        if not has_contender(candidates) and (below := self._search_lightning_logs(folder)):
            # The files at the top stay, so that the note can name them as not chosen.
            passed_over = [candidate for candidate in candidates if candidate.standing <= Standing.AUXILIARY]
            candidates = below + [candidate for candidate in passed_over if not self._store.is_folder(candidate.path)]
        return choose_candidate(folder, candidates)

    def list_candidates(self, folder: str, depth: int = MAX_DEPTH) -> list[Candidate]:
        """Return the candidates in `folder`, and in its subfolders down to `depth` levels."""
        names = self._finder.list_folder(folder).names
        visible = [posixpath.join(folder, name) for name in names if not name.startswith(".")]
        paths = [path for path in visible if not file_names.is_unfinished(path)]
        unfinished = [Candidate(path, Standing.UNFINISHED) for path in visible if file_names.is_unfinished(path)]
        subfolders = [path for path in paths if self._store.is_folder(path)]
        files = sorted(set(paths) - set(subfolders))

        if PIPELINE_INDEX_NAME in names and (ranked := self._rank_pipeline(folder, files, subfolders)):
            return ranked
        if indexed := self._find_indexed(files):
            candidates = rank_sources(self._finder, indexed) + unexamined.list_other_files(self._finder, files, indexed)
        elif source := self._finder.find_by_layout(folder):
            if self._finder.postpone_if_last_resort(folder, source):
                return [Candidate(posixpath.join(folder, ""), Standing.UNEXAMINED)]
            return [Candidate.from_source(source), *self._list_foreign_files(files, source)]
        elif source := self._follow_pointer(folder):
            candidates = [Candidate.from_source(source, reason="which its state file calls current"), *unfinished]
            candidates += unexamined.list_other_files(self._finder, files, [source])
        else:
            candidates = self._rank_entries(folder, files, subfolders, depth) + unfinished
            postponed = {self._finder.postponed[path] for path in files if path in self._finder.postponed}
            candidates += [Candidate(name, Standing.UNEXAMINED) for name in postponed]
        if snapshots := references.find_hub_snapshots(folder, names):
            subfolders = [snapshots]
        return candidates + self._list_unsearched(subfolders, candidates)

    def _search_lightning_logs(self, folder: str) -> list[Candidate]:
        """Return the candidates of the subfolders that have a `version_N`, if there is a model among them.

        Lightning saves into `lightning_logs/version_0/checkpoints`, which is too deep for the usual search.
        """
        candidates: dict[str, Candidate] = {}
        level = [folder]
        for _ in range(MAX_DEPTH):
            level = [path for parent in level for path in self._list_subfolders(parent)]
            for path in level:
                if any(step_names.is_version_name(name) for name in self._finder.list_folder(path).names):
                    candidates |= {found.path: found for found in self._search_subfolder(path, MAX_DEPTH)}
        return _without_repeats(list(candidates.values())) if has_contender(candidates.values()) else []

    def _list_subfolders(self, folder: str) -> list[str]:
        """Return the subfolders that a search goes into. A folder that is itself a checkpoint has none."""
        if folder in self._finder.postponed:
            return []
        names = self._finder.list_folder(folder).names
        paths = [posixpath.join(folder, name) for name in names if not name.startswith(".")]
        return [path for path in paths if self._store.is_folder(path) and not file_names.is_unfinished(path)]

    def _rank_pipeline(self, folder: str, files: list[str], subfolders: list[str]) -> list[Candidate]:
        """Rank a diffusers pipeline and what lies beside its parts. There are no candidates if it has no weights."""
        from ckptool.discovery.pipelines import find_pipeline

        pipeline = None if self._finder.has_join_rules else find_pipeline(self._finder, folder)
        if pipeline is None:
            return []
        # As in any folder, one model file wins over the subfolders.
        beside = rank_sources(self._finder, distinct_sources(map(self._finder.find_containing_entry, files)))
        leaders = leading_sources(beside)
        if len(leaders) == 1 and has_contender(beside) and self._seems_to_be_model(leaders[0]):
            return [*beside, Candidate(posixpath.join(folder, PIPELINE_INDEX_NAME), Standing.UNEXAMINED)]
        chosen = Candidate(posixpath.join(folder, ""), Standing.CONTENDER, pipeline.source, pipeline.description)
        part_folders = {posixpath.join(folder, part.name) for part in pipeline.source.parts}
        others = [path for path in subfolders if path not in part_folders]
        passed_over = unexamined.list_other_files(self._finder, files, [pipeline.source])
        return [chosen, *passed_over, *unexamined.list_other_subfolders(self._finder, others)]

    def _seems_to_be_model(self, source: Source) -> bool:
        """Return whether a checkpoint is named as a model, or its tensors as a model's parameters."""
        if file_names.is_model_name(source.name):
            return True
        return contents.has_parameter_names(contents.read_tensor_names(self._store, source))

    def _find_indexed(self, files: list[str]) -> list[Source]:
        """Return the sets of shards that indexes name, with any copy of the same model in the preferred format."""
        indexed = []
        for source in distinct_sources(self._finder.find_containing(path) for path in files if is_index_name(path)):
            # An index whose shards were never downloaded does not outrank the files that were.
            if not source.shards or any(self._store.exists(shard) for shard in source.shards):
                indexed.append(source)
        models = {file_names.model_name(source.name) for source in indexed if not has_preferred_format(source)}
        for path in files:
            if models and path.endswith(registry.preferred_suffixes()) and file_names.model_name(path) in models:
                copy = self._finder.find_containing(path)
                if copy and copy.name == path and has_preferred_format(copy):
                    indexed.append(copy)
        return distinct_sources(indexed)

    def _list_foreign_files(self, files: list[str], source: Source) -> list[Candidate]:
        """Return the other checkpoints in a folder that is itself the checkpoint `source`."""
        own_suffixes = registry.format_named(source.format).suffixes if source.format else ()
        foreign = []
        for path in files:
            if not path.endswith(own_suffixes) and not self._finder.is_part_by_layout(path):
                foreign.append(path)
        return unexamined.list_other_files(self._finder, foreign, [source])

    def _list_unsearched(self, subfolders: list[str], candidates: list[Candidate]) -> list[Candidate]:
        """Return a candidate for each subfolder that seems to hold a checkpoint, but none of `candidates`."""
        leaders = leading_sources(candidates)
        if len(leaders) != 1 or not subfolders:
            return []  # Nothing is chosen, so no note will name them.
        parent = posixpath.join(os.path.dirname(subfolders[0]), "")
        searched = {candidate.path.removeprefix(parent).partition("/")[0] for candidate in candidates}
        chosen_file = posixpath.join((*leaders[0].indexes, *leaders[0].shards)[0], "")
        others = []
        for path in subfolders:
            # A link such as `latest` may lead to the folder that was chosen.
            if os.path.basename(path) not in searched and not is_within(chosen_file, self._store.real_path(path)):
                others.append(path)
        return unexamined.list_other_subfolders(self._finder, others)

    def _rank_entries(self, folder: str, files: list[str], subfolders: list[str], depth: int) -> list[Candidate]:
        """Rank the checkpoints among `files`, and those in the subfolders unless a file is a model."""
        sources = distinct_sources(self._store.map(self._finder.find_containing_entry, files))
        if self._finder.any_format and any(_has_usual_format(source) for source in sources):
            sources = [source for source in sources if _has_usual_format(source)]
        if not depth:
            return rank_sources(self._finder, sources)

        # Flax writes a step as a file or as a folder, by its version and options, and one run may have both.
        names = [os.path.basename(source.name) for source in sources]
        series = {step_names.series_key(name) for name in names if step_names.is_step_name(name)}
        step_folders = [path for path in subfolders if step_names.series_key(os.path.basename(path)) in series]
        candidates = []
        for path in step_folders:
            inside = self._search_subfolder(path, depth=0)
            sources += leading_sources(inside)
            candidates += [candidate for candidate in inside if candidate.standing == Standing.UNFINISHED]
        candidates += rank_sources(self._finder, distinct_sources(sources))

        subfolders = sorted(set(subfolders) - set(step_folders))
        if has_contender(candidates):
            return self._rank_against_subfolders(folder, candidates, subfolders, depth)
        if snapshots := references.find_hub_snapshots(folder, self._finder.list_folder(folder).names):
            return candidates + self._search_subfolder(snapshots, depth)
        return candidates + self._rank_subfolders(folder, subfolders, depth - 1)

    def _rank_against_subfolders(
        self, folder: str, candidates: list[Candidate], subfolders: list[str], depth: int
    ) -> list[Candidate]:
        """Let a model in a subfolder outrank the files of `candidates`, if nothing shows one of those to be a model."""
        leaders = leading_sources(candidates)
        if not subfolders or any(file_names.is_model_name(leader.name) for leader in leaders):
            return candidates
        model_folders = unexamined.select_model_folders(self._finder, subfolders)
        if not model_folders:
            return candidates
        tensor_names = [contents.read_tensor_names(self._store, leader) for leader in leaders]
        if any(contents.has_parameter_names(names) for names in tensor_names):
            return candidates
        below = self._rank_subfolders(folder, model_folders, depth - 1)
        if not has_contender(below):
            return candidates
        model_tensors = contents.read_tensor_names(self._store, leading_sources(below)[0])
        if any(contents.are_mostly_shared(names, model_tensors) for names in tensor_names):
            return candidates
        return below + _as_auxiliary(candidates)

    def _rank_subfolders(self, folder: str, subfolders: list[str], depth: int) -> list[Candidate]:
        """Rank what the subfolders hold: the one that a reference names, or else the steps, or else the rest."""
        if referenced := self._search_referenced(folder, subfolders, depth):
            return referenced
        steps = {path for path in subfolders if step_names.is_step_name(os.path.basename(path))}
        others = set(subfolders) - steps
        # A folder such as `final` may be later than every step, so the note then speaks only of numbered ones.
        adjective = "numbered" if any(file_names.is_end_of_run_name(path) for path in others) else ""
        search = partial(self._search_subfolder, depth=depth)
        candidates = []
        for group in (steps, others):
            for series in step_names.group_by_series(sorted(group)):
                candidates += rank_series(self._finder, series, search, adjective)
            if has_contender(candidates):
                break
        return _without_repeats(candidates)

    def _search_referenced(self, folder: str, subfolders: list[str], depth: int) -> list[Candidate]:
        """Return the candidates of the subfolder that a file calls current, if there is one and it holds any."""
        if not subfolders:
            return []
        reference = references.read_reference(self._store, folder, self._finder.list_folder(folder).names)
        if reference is None:
            return []
        target = posixpath.join(folder, reference.target_name)
        inside = self._search_subfolder(target, depth) if target in subfolders else []
        if not has_contender(inside):
            notes.warn(f'{short_path(reference.path)} names "{reference.target_name}", where no model is')
            return []
        return [candidate._replace(reason=f"which {reference.label} names") for candidate in inside]

    def _search_subfolder(self, folder: str, depth: int) -> list[Candidate]:
        """Return the candidates of a subfolder. One that holds nothing to open is no obstacle to the others."""
        try:
            candidates = self.list_candidates(folder, depth)
        except UnfinishedError:
            return [Candidate(folder, Standing.UNFINISHED)]
        except NotFoundError:
            return []
        if file_names.is_trainer_state(folder):
            return _as_auxiliary(candidates)
        if has_contender(candidates):
            # The optimizer's files beside a step's model are no alternative to it, and would crowd the note.
            return [candidate for candidate in candidates if candidate.standing != Standing.AUXILIARY]
        return candidates


def _has_usual_format(source: Source) -> bool:
    """Return whether the checkpoint has a known format that is no last resort."""
    return source.format is not None and not is_last_resort(source)


def _as_auxiliary(candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates with none of them ranked above an auxiliary file."""
    return [candidate._replace(standing=max(candidate.standing, Standing.AUXILIARY)) for candidate in candidates]


def _without_repeats(candidates: list[Candidate]) -> list[Candidate]:
    """Drop all but one of the leaders that are the same checkpoint, as when one folder is a link to another."""
    leaders = leading_sources(candidates)
    repeats = {leader.name for leader in leaders} - {source.name for source in distinct_sources(leaders)}
    return [candidate for candidate in candidates if candidate.path not in repeats]
