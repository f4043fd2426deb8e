"""Finds the whole checkpoint that a file is a part of: by a format's layout, an index, or `-N-of-M` in its name."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

from ckptool import limits
from ckptool.discovery.source import Source, single_file_source
from ckptool.errors import CkptoolError, CorruptError, NotFoundError, StorageError, UnsupportedError
from ckptool.formats import registry
from ckptool.formats.detection import Format, Probe, UnfinishedError
from ckptool.formats.shards import ShardName, WantedNames, is_index_name, read_index
from ckptool.storage.files import File
from ckptool.storage.store import Store
from ckptool.storage.system import cached_property

_SetKey: TypeAlias = tuple[str, str, str]


class SourceFinder:
    """A search for the checkpoints that files belong to. It lists each folder once, however often it is asked."""

    def __init__(
        self, store: Store, *, any_format: bool = False, has_join_rules: bool = False, wanted_names: WantedNames = ()
    ) -> None:
        self.store = store
        self.any_format = any_format
        """Whether a file that no format knows counts as a checkpoint, for the caller's own open function."""
        self.has_join_rules = has_join_rules
        """Whether the files of ranks are one checkpoint even if they do not say how they fit together."""
        self.wanted_names = wanted_names
        """If an index has these tensors, its other shards are left unopened."""
        self._listings: dict[str, FolderListing] = {}
        self._source_of_file: dict[str, Source | None] = {}

    def within(self, archive: Store) -> "SourceFinder":
        """Return the same search in the store of an archive."""
        return SourceFinder(archive, any_format=self.any_format, has_join_rules=self.has_join_rules)

    def list_folder(self, folder: str) -> "FolderListing":
        """Return the listing of `folder`, which is made on first use."""
        if folder not in self._listings:
            self._listings[folder] = FolderListing(self.store, folder)
        return self._listings[folder]

    def forget_listings(self) -> None:
        """Drop the listings, since the store has learnt of more files."""
        self._listings.clear()

    def find_by_layout(self, path: str) -> Source | None:
        """Return the checkpoint of a format that recognises `path` as its folder, its prefix or one of its parts."""
        for format in registry.iter_formats():
            if format.find_entry_file and (entry_file := format.find_entry_file(self.store, path)):
                return single_file_source(self.store, entry_file, format)
        return None

    def find_by_prefix(self, path: str) -> Source | None:
        """Return the checkpoint whose files start with `path`, which is itself no file."""
        folder, prefix = os.path.split(path)
        return self.find_by_layout(path) or self.list_folder(folder).find_set_with_prefix(prefix)

    def find_containing(self, path: str) -> Source | None:
        """Return the checkpoint that the file at `path` is a part of, or None if there is none.

        A damaged checkpoint is returned too, so that it fails with its own error when it is opened.
        """
        if path not in self._source_of_file:
            self._source_of_file[path] = self._examine(path)
        return self._source_of_file[path]

    def _examine(self, path: str) -> Source | None:
        folder, name = os.path.split(path)
        try:
            if is_index_name(path):
                return read_indexed_source(self.store, path, self.wanted_names)
            source = self.find_by_layout(path) or self.list_folder(folder).find_set_containing(name)
        except (StorageError, UnfinishedError):
            raise
        except CkptoolError as error:
            return self._damaged_source(path, error)
        if source is None:
            source = single_file_source(self.store, path, sniff_file(self.store, path))
        if source.format or source.indexes or (self.any_format and self.store.is_file(path)):
            return source
        return source if name.endswith(registry.checkpoint_suffixes()) else None

    def _damaged_source(self, path: str, error: CkptoolError) -> Source | None:
        """Return a checkpoint that fails when it is opened, as looking at `path` failed with `error`."""
        if isinstance(error, NotFoundError) or not error.path:
            return None
        if is_index_name(path) and isinstance(error, CorruptError | UnsupportedError):
            return Source(path, format=None, shards=(), indexes=(self.store.normalise(path),))
        return single_file_source(self.store, error.path, None)


class FolderListing:
    """The names in one folder, and the sets of shards that they form. Each index is read at most once."""

    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self.path = path
        self.names = store.list_folder(path)
        self._numbered_sets: dict[_SetKey, Source] = {}

    def find_set_containing(self, name: str) -> Source | None:
        """Return the set of shards that the file called `name` belongs to."""
        if self._indexed_set_of_shard:
            path = self._store.normalise(posixpath.join(self.path, name))
            if path in self._indexed_set_of_shard:
                return self._indexed_set_of_shard[path]
        shard = ShardName.parse(name)
        if not shard or not shard.number <= shard.total <= limits.MAX_SHARDS:
            return None
        if shard.set_key not in self._numbered_sets:
            self._numbered_sets[shard.set_key] = self._build_numbered_set(shard)
        return self._numbered_sets[shard.set_key]

    def find_set_with_prefix(self, prefix: str) -> Source | None:
        """Return the set `PREFIX-?????-of-M`, if the folder has exactly one such."""
        first_shards = [shards[min(shards)] for shards in self._present_shards.values() if shards]
        matching = [shard for shard in first_shards if shard.stem == prefix and not shard.suffix]
        return self.find_set_containing(str(matching[0])) if len(matching) == 1 else None

    @cached_property
    def _indexed_set_of_shard(self) -> dict[str, Source]:
        """The set of each shard that an index names, by its path. The first index that names it counts."""
        sets: dict[str, Source] = {}
        for name in self.names:
            if is_index_name(name):
                with suppress(CorruptError, UnsupportedError):  # The error is reported if the index is opened.
                    source = read_indexed_source(self._store, posixpath.join(self.path, name))
                    for shard in source.shards:
                        sets.setdefault(shard, source)
        return sets

    @cached_property
    def _present_shards(self) -> dict[_SetKey, dict[int, ShardName]]:
        """The `-N-of-M` names that are in the folder, by their set and then by N."""
        sets: dict[_SetKey, dict[int, ShardName]] = defaultdict(dict)
        for name in self.names:
            if shard := ShardName.parse(name):
                sets[shard.set_key][shard.number] = shard
        return sets

    def _build_numbered_set(self, shard: ShardName) -> Source:
        """Return the whole set of `shard`, with the shards that its name says should exist but do not."""
        names = {number: str(name) for number, name in self._present_shards[shard.set_key].items()}
        folder = self._store.normalise(posixpath.join(self.path, "."))
        format = _sniff_shards(self._store, (posixpath.join(folder, name) for name in names.values()))
        # Some writers count from 0 and some from 1. If neither end of the set is there, the format's habit decides.
        if 0 in names:
            first = 0
        elif shard.total in names or format is None:
            first = 1
        else:
            first = format.first_shard
        for number in range(first, first + shard.total):
            names.setdefault(number, shard.sibling(number))
        shards = tuple(posixpath.join(folder, names[number]) for number in sorted(names))
        return Source(posixpath.join(self.path, shard.set_pattern), format.name if format else None, shards)


def sniff_file(store: Store, path: str) -> Format | None:
    """Return the format of a file's content, or None if it is unknown, absent, no regular file or not readable."""
    with suppress(CorruptError, UnsupportedError):  # The error is reported if the file is opened.
        if store.is_file(path):
            return registry.detect_format(Probe(File(store, path)))
    return None


def _sniff_shards(store: Store, shards: Iterable[str]) -> Format | None:
    """Return the format of the first shard that is recognisable, since any one may be lost or damaged."""
    for shard in shards:
        if format := sniff_file(store, shard):
            return format
    return None


def read_indexed_source(store: Store, index_path: str, wanted_names: WantedNames = ()) -> Source:
    """Return the checkpoint whose shards the index at `index_path` names.

    Its format is told from the shard of a wanted tensor if it can be, since that one will be opened anyway.
    """
    index = read_index(store, store.normalise(index_path))
    format = _sniff_shards(store, [*index.find_wanted(wanted_names).values(), *index.shards])
    return Source(index_path, format.name if format else None, shards=tuple(index.shards), indexes=(index.file.path,))


def is_last_resort(source: Source) -> bool:
    """Return whether a checkpoint counts only where no other does. A pickle that is named `model.pt` is not one."""
    if source.name.endswith(registry.last_resort_suffixes()):
        return source.format is None or registry.format_named(source.format).is_last_resort
    if source.format is None or source.indexes or source.name.endswith(registry.checkpoint_suffixes()):
        return False
    format = registry.format_named(source.format)
    is_megatron_step = format.opens_folder and os.path.basename(source.name.rstrip("/")).startswith("iter_")
    return format.is_last_resort and not is_megatron_step
