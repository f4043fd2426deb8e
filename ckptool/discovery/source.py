"""Describes a checkpoint that has been found but not yet opened."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from ckptool.formats.detection import Format
from ckptool.storage.store import Store
from ckptool.tensors.names import natural_order

if TYPE_CHECKING:
    from ckptool.discovery.rank_names import ZeroName


class JoinRule(NamedTuple):
    """The tensors that match `glob` are joined across the ranks along `axis`."""

    glob: str
    axis: int


class Part(Struct, frozen=True):
    """One model of a pipeline, or a module of sentence-transformers. Its name comes before those of its tensors."""

    name: str
    source: Source
    """If the part is missing, this has no files, and its name is the path of the folder that should hold them."""


class Source(Struct, frozen=True):
    """The files of one checkpoint, and their format. It is saved in state files, so a new field needs a default."""

    name: str
    """The name by which messages call the checkpoint, spelt as the user spelt its path."""
    format: str | None
    """The format's name. It is None if no file is recognisable, or if the caller brings an open function."""
    shards: tuple[str, ...]
    """The normalised paths of the files to open, including those that should exist but do not."""
    indexes: tuple[str, ...] = ()
    """The normalised paths of the shard indexes that list those files."""
    merged: bool = False
    """Whether the files were separate matches, which are taken as the shards of one checkpoint."""
    join: tuple[JoinRule, ...] = ()
    """With the next two fields, the user's `ModelOptions`, which tell assembly which steps to take."""
    dequantize: bool | None = False
    """None gives values as True does, but lets a job that works on stored tensors, such as `verify`, take those.

    Discovery leaves it False, which is the tensors as stored. `ModelOptions.apply_to` then puts in the user's choice.
    """
    adapter: Source | None = None
    has_ranks: bool = False
    """Whether the files are those of a distributed save's ranks, in rank order, which assembly joins."""
    parts: tuple[Part, ...] = ()
    """The models of a pipeline, among which its shards and indexes are divided."""
    is_megatron: bool = False
    """Whether the ranks are those that Megatron's `args` give. Ranks that only their names make a set are not."""
    adapter_scale: float = 1.0
    """The number by which the adapter's update is multiplied."""
    modules: tuple[Part, ...] = ()
    """The later modules of a sentence-transformers model that have weights. Their files are not among `shards`."""

    @property
    def is_one_file(self) -> bool:
        """Whether it is the one file that its name gives, and not a prefix, an index or a set."""
        return len(self.shards) == 1 and os.path.basename(self.shards[0]) == os.path.basename(self.name)

    @property
    def shows_values(self) -> bool:
        """Whether quantized weights are shown as their values, and not as codes and scales."""
        return self.dequantize is not False

    @property
    def inputs(self) -> dict[str, Source]:
        """The other checkpoints from which its tensors are computed, by the names that assembly knows them by.

        Each is opened, pinned, watched for changes and sent to a cluster along with it.
        """
        modules = {module.name: module.source for module in self.modules}
        return {"adapter": self.adapter, **modules} if self.adapter else modules

    @property
    def can_spare_shards(self) -> bool:
        """Whether a shard can be opened without the others, provided that it holds nothing to dequantize."""
        return not (self.parts or self.has_ranks or self.join or self.inputs)

    @property
    def has_own_index(self) -> bool:
        """Whether one index says where the tensors that the user sees are, so that a shard can be opened alone."""
        return len(self.indexes) == 1 and self.can_spare_shards and not self.merged

    @property
    def key(self) -> Hashable:
        """A value that is equal for all the ways of naming the same tensors."""
        files = (self.shards, self.indexes, tuple(part.name for part in self.parts))
        input_keys = [(name, source.key) for name, source in self.inputs.items()]
        return (
            *files,
            self.has_ranks,
            self.is_megatron,
            self.join,
            self.dequantize,
            tuple(input_keys),
            self.adapter_scale,
        )

    def list_zero_ranks(self) -> dict[str, ZeroName]:
        """Return the kind and the rank of each file, if this is a save of DeepSpeed's ZeRO, and otherwise nothing."""
        from ckptool.discovery.rank_names import parse_zero_name

        ranks = {path: rank for path in self.shards if (rank := parse_zero_name(os.path.basename(path)))}
        return ranks if self.has_ranks and len(ranks) == len(self.shards) else {}

    def find_part(self, path: str) -> Part | None:
        """Return the part that a shard or an index belongs to, or None if the checkpoint has no parts."""
        return next((part for part in self.parts if path in (*part.source.shards, *part.source.indexes)), None)


def single_file_source(store: Store, path: str, format: Format | None) -> Source:
    """Return the checkpoint that is opened through the one file or folder at `path`."""
    shards = (store.normalise(path),)
    if format is None:
        return Source(path, None, shards)
    return Source(format.display_name(path), format.name, shards)


def distinct_sources(sources: Iterable[Source | None]) -> list[Source]:
    """Return each checkpoint once, in natural order, however many of its files led to it."""
    by_name = {source.name: source for source in sources if source}
    by_files = {}
    for name in natural_order(by_name):
        source = by_name[name]
        by_files[source.shards or source.indexes] = source
    return list(by_files.values())
