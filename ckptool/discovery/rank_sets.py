"""Groups the files of a distributed save's ranks into one checkpoint, with the files that should exist but do not.

Names propose a set. It counts only if one of its files says that it is a rank's, or if the user gave rules to join by.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from ckptool.discovery.contents import open_first_readable
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.rank_names import (
    NumberedName,
    are_pipeline_stages,
    are_unjoined_deepspeed_names,
    has_unjoined_zero_files,
    may_be_in_rank_set,
    parse_world_size,
    parse_zero_name,
    split_at_last_number,
    split_at_rank,
)
from ckptool.discovery.source import Source
from ckptool.discovery.step_names import Meaning, parse_numbers
from ckptool.discovery.zero_sets import find_zero_save
from ckptool.formats.shard_names import ShardName
from ckptool.tables.rank_shares import DistributedTensors


class RankSets:
    """Finds the set of ranks that each of some files belongs to. A set is examined when it is first asked for."""

    def __init__(
        self, finder: SourceFinder, paths: Sequence[str], *, across_folders: bool = False, allow_several: bool = False
    ) -> None:
        """With `across_folders`, a file's rank may be in the name of its folder, as in `mp_rank_00/model.pt`.

        With `allow_several`, files that do not make up a model together stay checkpoints of their own.
        """
        self._finder = finder
        self._across_folders = across_folders
        self._allow_several = allow_several
        self._has_only_zero: dict[str, bool] = {}
        self._groups: dict[tuple[str, ...], list[str]] = {}
        """The paths that differ only in a rank have the text around it as their key, and ZeRO's have their folder."""
        self._key_of_path: dict[str, tuple[str, ...]] = {}
        self._sources: dict[tuple[str, ...], Source | None] = {}
        if finder.has_join_rules and (are_pipeline_stages(paths) or has_unjoined_zero_files(paths)):
            return  # Neither the ranks of one stage nor ZeRO's flat buffers make up the model along an axis.
        if not any(may_be_in_rank_set(path) for path in paths):
            return
        for path in paths:
            if key := self._find_key(path):
                self._key_of_path[path] = key
                self._groups.setdefault(key, []).append(path)

    def find(self, path: str) -> Source | None:
        """Return the checkpoint that the file at `path` is one rank of, or None if it is not joined with others."""
        key = self._key_of_path.get(path)
        if key is None:
            return None
        if key not in self._sources:
            self._sources[key] = self._examine(key)
        return self._sources[key]

    def _find_key(self, path: str) -> tuple[str, ...] | None:
        folder, name = os.path.split(path)
        if parse_zero_name(name):
            if folder not in self._has_only_zero:
                names = self._finder.list_folder(folder).names
                self._has_only_zero[folder] = not are_unjoined_deepspeed_names(names)
            if self._has_only_zero[folder]:
                return (folder,)
        numbered = self._split_at_rank(path)
        if numbered is None and (in_name := split_at_last_number(name)):
            numbered = in_name._replace(prefix=path.removesuffix(name) + in_name.prefix)
        return (numbered.prefix, numbered.suffix) if numbered else None

    def _split_at_rank(self, path: str) -> NumberedName | None:
        """Cut a path around the number that its last part calls a rank, or else the part before that."""
        folder, name = os.path.split(path)
        if numbered := split_at_rank(name):
            return numbered._replace(prefix=path.removesuffix(name) + numbered.prefix)
        folder_name = os.path.basename(folder)
        if self._across_folders and (numbered := split_at_rank(folder_name)):
            prefix = folder.removesuffix(folder_name) + numbered.prefix
            return NumberedName(prefix, numbered.number_text, numbered.suffix + path.removeprefix(folder))
        return None

    def _examine(self, key: tuple[str, ...]) -> Source | None:
        paths = self._groups[key]
        if len(key) == 1:
            source = find_zero_save(self._finder, paths, needs_both_kinds=self._allow_several)
        else:
            source = self._examine_numbered(paths, *key)
        if source and len(paths) == 1 and sum(self._finder.store.map(self._finder.store.exists, source.shards)) > 1:
            return None  # A pattern that picks one rank among the others means that rank.
        return source

    def _examine_numbered(self, paths: list[str], prefix: str, suffix: str) -> Source | None:
        """Return the checkpoint of files whose paths differ in one number, if they are its ranks."""
        texts = [path.removeprefix(prefix).removesuffix(suffix) for path in paths]
        path_of_number = {int(text): path for text, path in zip(texts, paths, strict=True)}
        highest = max(path_of_number)
        is_called_rank = self._split_at_rank(paths[0]) is not None
        if len(path_of_number) < len(paths) or not (is_called_rank or _could_number_ranks(path_of_number)):
            return None
        if ShardName.parse(os.path.basename(paths[0])):
            return None  # Its name gives its whole set.
        world_size = parse_world_size(os.path.basename(paths[0])) or 0
        highest_first = sorted(path_of_number, reverse=True)
        members = [self._finder.find_containing(path_of_number[number]) for number in highest_first]
        files = [member for member in members if member and member.is_one_file]
        if len(files) < len(members):
            return None

        table = open_first_readable(self._finder.store, files)
        if table and isinstance(share := table.rank_share, DistributedTensors):
            is_whole = not any(table.entries[name].error for name in share.tensors)
            # Numbered files that are all the same rank's are steps.
            if (len(paths) == 1 and is_whole) or not (is_called_rank or share.rank):
                return None
            world_size = max(world_size, share.world_size)
        elif not self._finder.has_join_rules:
            return None

        first = 1 if highest == world_size and 0 not in path_of_number else 0
        width = min(len(text) for text in texts)
        shards = []
        for number in range(first, max(first + world_size, highest + 1)):
            path = path_of_number.get(number, f"{prefix}{number:0{width}}{suffix}")
            shards.append(self._finder.store.normalise(path))
        format = next((file.format for file in files if file.format), None)
        return Source(f"{prefix}*{suffix}", format, tuple(shards), has_ranks=True) if len(shards) > 1 else None


def _could_number_ranks(path_of_number: dict[int, str]) -> bool:
    """Return whether numbers that no name calls ranks start at 0, lie close together, and count nothing else."""
    if len(path_of_number) < 2 or 0 not in path_of_number or max(path_of_number) >= 2 * len(path_of_number):
        return False
    meaning = parse_numbers(os.path.basename(path_of_number[0]))[-1].meaning
    return meaning in (Meaning.UNLABELLED, Meaning.SHARD, Meaning.OTHER)


def merge_ranks(finder: SourceFinder, sources: Sequence[Source], *, across_folders: bool = False) -> list[Source]:
    """Return `sources` with each set of ranks among them as one checkpoint."""
    rank_sets = RankSets(finder, [source.name for source in sources], across_folders=across_folders)
    merged = {}
    for source in sources:
        whole = rank_sets.find(source.name) or source
        merged[whole.name] = whole
    return list(merged.values())
