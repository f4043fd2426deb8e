"""Finds the checkpoints among the files and folders that a pattern matches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ckptool import notes
from ckptool.discovery.candidates import AmbiguousError, only_unfinished_error
from ckptool.discovery.file_names import is_unfinished
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.folder_search import FolderSearch
from ckptool.discovery.rank_sets import RankSets
from ckptool.discovery.shard_sets import sniff_file
from ckptool.discovery.source import Source, distinct_sources, single_file_source
from ckptool.errors import CorruptError, MissingError, NotFoundError, join_abridged
from ckptool.formats import registry
from ckptool.formats.detection import UnfinishedError
from ckptool.formats.shard_names import glob_shards
from ckptool.storage.archives.signatures import is_archive_name
from ckptool.storage.store import Store, is_within
from ckptool.tensors.names import natural_order


def find_matches(store: Store, pattern: str) -> list[str]:
    """Return the paths that `pattern` matches, as it is or as a pattern of prefixes, in natural order."""
    for suffix in ("", *registry.implied_suffixes()):
        if matches := glob_shards(store, pattern + suffix):
            return natural_order(matches)
    return []


class PatternSearch:
    """Turns each match of a pattern into the whole checkpoint that it is a part of."""

    def __init__(
        self,
        finder: SourceFinder,
        folder_search: FolderSearch,
        follow_pointer: Callable[[str], Source | None],
        locate_in_archive: Callable[[str], Source | None],
    ) -> None:
        self._finder = finder
        self._store = finder.store
        self._folder_search = folder_search
        self._follow_pointer = follow_pointer
        self._locate_in_archive = locate_in_archive

    def find_sources(self, pattern: str, allow_several: bool) -> list[Source]:
        """Return the checkpoints that `pattern` means, in natural order. The list is empty if no file matches.

        With join rules, the matches are the ranks of one checkpoint, unless their names have already grouped them.
        """
        matches = find_matches(self._store, pattern)
        if not matches:
            return []
        sources = distinct_sources(self._iter_sources(pattern, matches, allow_several))
        if self._finder.has_join_rules and len(sources) > 1 and not any(source.has_ranks for source in sources):
            return [self.merge(pattern, sources)]
        return sources

    def merge(self, pattern: str, sources: Sequence[Source]) -> Source:
        """Return the checkpoint whose shards are those of all the `sources` that `pattern` has matched."""
        if any(source.has_ranks or source.parts for source in sources):
            raise AmbiguousError.listing(sources, path=pattern, cause="it matches several checkpoints")
        formats = {source.format for source in sources if source.format}
        if len(formats) > 1 and not self._finder.any_format:
            raise AmbiguousError.listing(sources, path=pattern, cause="it matches checkpoints of different formats")
        shards = tuple(dict.fromkeys(shard for source in sources for shard in source.shards))
        indexes = tuple(index for source in sources for index in source.indexes)
        return Source(pattern, min(formats, default=None), shards=shards, indexes=indexes, merged=True)

    def _iter_sources(self, pattern: str, matches: list[str], allow_several: bool) -> Iterator[Source]:
        """Yield the checkpoints among the matches of `pattern`, and then log which matches were skipped."""
        if self._store.is_remote:
            # The store keeps what it reads, so this fetches the start of every file at once.
            self._store.map(partial(sniff_file, self._store), matches)
        finished = [path for path in matches if not is_unfinished(path)]
        rank_sets = RankSets(self._finder, finished, across_folders=True, allow_several=allow_several)
        skipped = []
        unfinished = []
        for path in matches:
            try:
                sources = self._locate_match(path, rank_sets, allow_several, is_archive_name(pattern))
            except UnfinishedError:
                unfinished.append(path)
                continue
            if not sources:
                skipped.append(path)
            yield from sources
        if len(skipped) + len(unfinished) == len(matches):
            if unfinished:
                raise only_unfinished_error(pattern, "it matches", unfinished)
            raise NotFoundError(f"none of its matches is a checkpoint: {join_abridged(skipped)}", path=pattern)
        postponed = [path for path in skipped if self._holds_postponed(path)]
        if postponed:
            notes.note(f"skipping what opens only when it is named: {join_abridged(postponed)}")
        if skipped := [path for path in skipped if not self._holds_postponed(path)]:
            notes.note(f"skipping what is no checkpoint: {join_abridged(skipped)}")
        if unfinished:
            notes.note(f"skipping what is unfinished: {join_abridged(unfinished)}")

    def _holds_postponed(self, path: str) -> bool:
        """Return whether a file or folder was skipped only because its format is a last resort."""
        postponed = self._finder.postponed
        return path in postponed or (self._store.is_folder(path) and any(is_within(each, path) for each in postponed))

    def _locate_match(
        self, path: str, rank_sets: RankSets, allow_several: bool, wants_archives: bool
    ) -> Sequence[Source]:
        """Return the whole checkpoints that one match of a pattern stands for, which may be none."""
        if is_unfinished(path):
            raise UnfinishedError("an unfinished save", path=path)
        try:
            if self._store.is_folder(path):
                source = self._folder_search.choose_source(path)
            else:
                source = rank_sets.find(path) or self._finder.find_containing(path) or self._follow_sound_pointer(path)
                if wants_archives and not (source and source.format):
                    source = self._locate_in_archive(path) or source
        except AmbiguousError as error:
            if allow_several:
                return error.sources
            raise
        except NotFoundError:
            return []
        except MissingError as error:
            # This match fails when it is opened, and the others do not.
            return [single_file_source(self._store, error.path or path, None)]
        return [source] if source else []

    def _follow_sound_pointer(self, path: str) -> Source | None:
        """Follow a pointer that a pattern matched. One that is damaged or ambiguous counts as no checkpoint."""
        try:
            return self._follow_pointer(path)
        except (CorruptError, AmbiguousError):
            return None
