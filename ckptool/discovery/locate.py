"""Finds the files of the checkpoints that a name means. The name is a file, prefix, index, folder or pattern.

The searches of folders and patterns are imported on first use, so that naming a file does not pay for their rules.
"""

from __future__ import annotations

import os
import posixpath
import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ckptool import notes
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.shard_sets import read_indexed_source
from ckptool.discovery.source import PIPELINE_INDEX_NAME, Source, single_file_source
from ckptool.errors import CkptoolError, CorruptError, MissingError, NotFoundError, UnsupportedError
from ckptool.formats import registry
from ckptool.formats.detection import Format, Probe, UnfinishedError
from ckptool.formats.shard_index import INDEX_EXTENSION, WantedNames, is_index_name, starts_like_index
from ckptool.formats.shard_names import ShardName
from ckptool.storage.archives.signatures import leads_through_archive
from ckptool.storage.files import File
from ckptool.storage.locks import cached_property
from ckptool.storage.registry import enter_archives, open_as_archive
from ckptool.storage.store import Store

if TYPE_CHECKING:
    from ckptool.discovery.folder_search import FolderSearch
    from ckptool.discovery.pattern_search import PatternSearch


_SETTINGS_NAMES = ("config.json", "adapter_config.json")
"""Naming one of these files means the model in its folder."""
_NO_LISTING_HINT = "The server lists no folders, so name a file, an index, a prefix or a -N-of-M shard."


def locate(
    store: Store, name: str, any_format: bool = False, *, has_join_rules: bool = False, wanted_names: WantedNames = ()
) -> Source:
    """Return the checkpoint that `name` means. All the matches of a pattern are taken as the shards of one.

    With `any_format`, files that no format knows are taken too, for the caller's own open function. With
    `has_join_rules`, the files of ranks are one checkpoint even if they do not say how they fit together. If
    an index has the `wanted_names`, its other shards are left unopened.
    """
    with store.caching():
        return _Locator(store, any_format, has_join_rules, wanted_names).locate_merged(name)


def locate_each(
    store: Store, name: str, any_format: bool = False, *, has_join_rules: bool = False, wanted_names: WantedNames = ()
) -> list[Source]:
    """Return every checkpoint that `name` means, in natural order. Only a pattern can mean more than one."""
    with store.caching():
        return _Locator(store, any_format, has_join_rules, wanted_names).locate_each(name, allow_several=True)


class _Locator:
    """Resolves one name, and the names to which its files point."""

    def __init__(self, store: Store, any_format: bool, has_join_rules: bool, wanted_names: WantedNames = ()) -> None:
        self._store = store
        self._any_format = any_format
        self._finder = SourceFinder(store, any_format, has_join_rules, wanted_names)
        self._pointers_being_followed: set[str] = set()

    @cached_property
    def _folder_search(self) -> FolderSearch:
        from ckptool.discovery.folder_search import FolderSearch

        return FolderSearch(self._finder, self._follow_pointer)

    @cached_property
    def _pattern_search(self) -> PatternSearch:
        from ckptool.discovery.pattern_search import PatternSearch

        return PatternSearch(self._finder, self._folder_search, self._follow_pointer, self._locate_archive_match)

    def locate_merged(self, name: str) -> Source:
        """Return the one checkpoint that `name` means, merging the matches of a pattern."""
        sources = self.locate_each(name, allow_several=False)
        return sources[0] if len(sources) == 1 else self._pattern_search.merge(name, sources)

    def locate_each(self, name: str, *, allow_several: bool) -> list[Source]:
        """Return the checkpoints that `name` means, each once.

        With `allow_several`, a matched folder of unrelated checkpoints gives them all, and is no error.
        """
        if leads_through_archive(name) and (inside := self._locator_along(name)):
            return inside.locate_each(name, allow_several=allow_several)
        if self._store.is_remote:
            from ckptool.discovery.likely_names import probe_likely_names

            if probe_likely_names(self._store, name):
                self._finder.forget_listings()
        try:
            return self._search(name, allow_several)
        except (NotFoundError, UnfinishedError):
            if not self._finder.postponed:
                raise
        with self._finder.taking_last_resorts():
            return self._search(name, allow_several)

    def _search(self, name: str, allow_several: bool) -> list[Source]:
        if source := self._locate_literal(name):
            return [source]
        # A server is not asked about the folders above a name that is merely wrong.
        if not self._store.is_remote and (inside := self._locator_along(name)):
            return inside.locate_each(name, allow_several=allow_several)
        if not re.search(r"[*?[]", name):
            raise self._not_found_error(name, "no such file or folder")
        if sources := self._pattern_search.find_sources(name, allow_several):
            return sources
        raise self._not_found_error(name, "no file matches this pattern")

    def _locate_literal(self, path: str) -> Source | None:
        """Return the checkpoint that `path` means when it is no pattern, or None if nothing has that name."""
        if self._store.is_folder(path):
            return self._locate_folder(path)
        if self._store.exists(path):
            return self._locate_file(path)
        folder, prefix = os.path.split(path)
        return self._finder.find_by_layout(path) or self._finder.list_folder(folder).find_set_with_prefix(prefix)

    def _locate_folder(self, folder: str) -> Source:
        """Return the checkpoint that a folder means. An archive in it counts only if nothing else does."""
        source = self._folder_search.choose_source(folder)
        if source and source.format is None and source.is_one_file and not self._any_format:
            return self._locate_in_archive(source.name) or source  # A `.pth.tar` may really be a tar.
        if source:
            return source
        from ckptool.discovery.archive_search import choose_archive

        if not self._finder.postponed and (archive := choose_archive(self._store, folder)):
            notes.note(f"opening {archive}")
            return self._locate_file(archive)
        raise self._empty_folder_error(folder)

    def _locate_file(self, path: str) -> Source:
        """Return the checkpoint that a file means when the user names it."""
        if os.path.basename(path) == PIPELINE_INDEX_NAME:
            return self._locate_pipeline(path)
        if os.path.basename(path) in _SETTINGS_NAMES:
            return self._locate_folder(os.path.dirname(path) or ".")
        if is_index_name(path):
            return read_indexed_source(self._store, path, self._finder.wanted_names)
        # The layout comes before the content, since a part of a checkpoint may look like a whole of another format.
        if source := self._finder.find_by_layout(path):
            return source
        probe = Probe(File(self._store, path))
        format = registry.detect_format(probe)
        if format and path.endswith(".zip"):
            from ckptool.discovery.archive_search import is_zipped_folder

            format = None if is_zipped_folder(probe, format) else format
        if format:
            return self._locate_file_or_its_set(path, format)
        if source := self._follow_pointer(path):
            if not any(path.endswith(format.companion_suffixes) for format in registry.iter_formats()):
                notes.note(f"{path}: opening {source.name}")
            return source
        if not self._any_format and (source := self._locate_in_archive(path)):
            return source
        if starts_like_index(probe.head):
            return read_indexed_source(self._store, path, self._finder.wanted_names)
        if self._any_format:
            return single_file_source(self._store, path, None)
        raise registry.unknown_format_error(probe)

    def _locator_along(self, name: str) -> _Locator | None:
        """Return a locator for the archive that `name` leads through, if it leads through one."""
        store = enter_archives(self._store, name)
        return None if store is self._store else _Locator(store, self._any_format, self._finder.has_join_rules)

    def _locate_in_archive(self, path: str) -> Source | None:
        """Return the checkpoint in the archive at `path`, or None if that is no archive."""
        store = open_as_archive(self._store, path)
        if store is None:
            return None
        from ckptool.discovery.archive_search import explain_failure, find_top_folder

        inside = _Locator(store, self._any_format, self._finder.has_join_rules)
        try:
            if store.tree.lone_name:
                return replace(inside._locate_compressed_file(posixpath.join(path, store.tree.lone_name)), name=path)
            return inside.locate_merged(find_top_folder(store, path))
        except (CorruptError, MissingError, NotFoundError, UnsupportedError) as error:
            raise explain_failure(store, error) from None

    def _locate_compressed_file(self, path: str) -> Source:
        """Return the checkpoint that a lone compressed file is."""
        format = registry.detect_format(Probe(File(self._store, path)))
        if format is None:
            return self._locate_file(path)
        shard = ShardName.parse(os.path.basename(path))
        if shard and shard.total > 1:
            archive = os.path.dirname(path)
            pattern = posixpath.join(os.path.dirname(archive), shard.set_pattern + os.path.splitext(archive)[1])
            notes.note(f"{archive} is one of {shard.total} shards; to open them all, name {pattern}")
        return single_file_source(self._store, path, format)

    def _locate_archive_match(self, path: str) -> Source | None:
        """Return the checkpoint in an archive that a pattern matched. A damaged one fails only when it is opened."""
        try:
            return self._locate_in_archive(path)
        except (CorruptError, UnsupportedError):
            return single_file_source(self._store, path, None)

    def _locate_pipeline(self, index_path: str) -> Source:
        """Return the diffusers pipeline whose `model_index.json` the user has named."""
        from ckptool.discovery.pipelines import find_pipeline

        pipeline = find_pipeline(self._finder, os.path.dirname(index_path))
        if pipeline is None:
            raise MissingError("none of the pipeline's parts has weights", path=index_path, hint="Download them.")
        notes.note(f"opening {index_path}, {pipeline.description}")
        return replace(pipeline.source, name=index_path)

    def _locate_file_or_its_set(self, path: str, format: Format) -> Source:
        """Return the file alone, unless it is a shard of a format whose shards do not stand alone."""
        folder, name = os.path.split(path)
        whole = self._finder.list_folder(folder).find_set_containing(name)
        if whole and not format.shards_stand_alone:
            return whole
        if whole and len(whole.shards) > 1:
            notes.note(f"{path} is one of {len(whole.shards)} shards; to open them all, name {whole.name}")
        return single_file_source(self._store, path, format)

    def _follow_pointer(self, path: str) -> Source | None:
        """Return the checkpoint to which a file or folder merely points, as a state file does."""
        real_path = self._store.real_path(path)
        if real_path in self._pointers_being_followed:
            raise CorruptError("it points to itself, and to no checkpoint", path=path)
        self._pointers_being_followed.add(real_path)
        try:
            for format in registry.iter_formats():
                if format.resolve_pointer and (target := format.resolve_pointer(self._store, path)):
                    return self.locate_merged(target)
            return None
        finally:
            self._pointers_being_followed.remove(real_path)

    def _empty_folder_error(self, folder: str) -> CkptoolError:
        """Return the error for a folder in which the search found nothing, saying what it could not see."""
        from ckptool.discovery.folder_search import MAX_DEPTH
        from ckptool.formats.foreign import diagnose_foreign_folder

        if refusal := self._store.access_error(folder):
            return refusal
        names = self._finder.list_folder(folder).names
        if foreign := diagnose_foreign_folder(self._store, folder, names):
            return foreign
        hint = None
        if not self._store.can_list(folder):
            hint = _NO_LISTING_HINT
        elif any(self._store.is_folder(posixpath.join(folder, name)) for name in names):
            hint = (
                f"Only {MAX_DEPTH} levels of subfolders are searched, so name a deeper folder if it lies further down."
            )
        kind = "archive" if self._store.archive_path == self._store.normalise(folder) else "folder"
        return NotFoundError(f"this {kind} holds no checkpoint", path=folder, hint=hint)

    def _not_found_error(self, path: str, cause: str) -> CkptoolError:
        """Return the error for a name that means nothing, with the closest name in its folder as a hint."""
        import difflib

        folder, name = os.path.split(path)
        if self._store.is_remote:
            cause = f"not found: {cause}"
            if refusal := self._store.access_error(path):
                return refusal
            if not self._store.can_list(self._store.parent(path)):
                names_a_file = path.endswith((INDEX_EXTENSION, *registry.checkpoint_suffixes()))
                return NotFoundError(cause, path=path, hint=None if names_a_file else _NO_LISTING_HINT)
        names = self._finder.list_folder(folder).names
        if name in names:
            return MissingError("it is a link to a file that is missing", path=path, hint="Download it again.")
        closest = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {posixpath.join(folder, closest[0])}?" if closest else None
        return NotFoundError(cause, path=path or '""', hint=hint)
