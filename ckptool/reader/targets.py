"""The checkpoint that a job is given: a name, an open checkpoint or live arrays, and how to show its model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from ckptool.discovery.locate import locate, locate_each
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.source import Source
from ckptool.errors import UsageError
from ckptool.formats.shards import WantedNames
from ckptool.reader.cache import InMemoryCheckpoint, ReaderCache, open_mapping, refuse_unnamed_arrays
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.registry import open_store, resolve_name
from ckptool.storage.store import Store

CheckpointLike: TypeAlias = str | os.PathLike[str] | Checkpoint | Mapping[Any, Any]
"""A checkpoint as a job takes it: by any name that `open` accepts, already open, or as a mapping of arrays."""


class Target:
    """One checkpoint argument of a job, which it can find and open. It is an input, and never the output."""

    def __init__(self, given: CheckpointLike, options: ModelOptions, own_cache: ReaderCache | None = None) -> None:
        """A job that must see every byte as it is now gives its `own_cache`, and gets no older reader."""
        self.options = options
        self.takes_modules = True
        """Whether the later modules of a sentence-transformers model are among its tensors."""
        self._own_cache = own_cache
        self._cache = ReaderCache.shared() if own_cache is None else own_cache
        self._opened: Checkpoint | None = None
        refuse_unnamed_arrays(given)
        if isinstance(given, Mapping):
            self._opened = given if isinstance(given, Checkpoint) else open_mapping(given)
            self.name = self._opened.path
            if options.dequantize is None:
                self.options = replace(options, dequantize=self._opened.source.dequantize)
        else:
            self.name = resolve_name(given)[1]

    @property
    def is_open(self) -> bool:
        """Whether it was given as an open checkpoint or as arrays, and not by a name."""
        return self._opened is not None

    @property
    def is_in_memory(self) -> bool:
        """Whether it is live arrays, which no later run and no other process could open."""
        return isinstance(self._opened, InMemoryCheckpoint)

    def default_to_stored(self) -> None:
        """Show quantized weights as their stored codes and scales, unless the user has asked for their values."""
        self.options = replace(self.options, dequantize=bool(self.options.dequantize))

    def new_store(self) -> Store:
        """Return a store that can reach the target, and remembers nothing yet."""
        return open_store(self.name)

    def describe(self) -> str | dict[str, Any]:
        """Return how a state records the target. Links and branches are not followed, since the first run pins them."""
        store = self.new_store()
        options = self.options if self._opened is None else ModelOptions.of_source(self.find_source(store))
        path = store.absolute(self.name)
        return {"path": path, **msgspec.to_builtins(options)} if options else path

    def find_source(self, store: Store, wanted_names: WantedNames = ()) -> Source:
        """Return the one checkpoint that the target means. All the matches of a pattern are its shards."""
        if self._opened is not None:
            return self.options.apply_to(self._opened.source)
        return self.options.apply_to(
            locate(store, self.name, has_join_rules=bool(self.options.join), wanted_names=wanted_names)
        )

    def find_sources(self, store: Store, wanted_names: WantedNames = ()) -> list[Source]:
        """Return every checkpoint that the target means. Only a pattern can mean more than one."""
        if self._opened is not None:
            return [self.find_source(store)]
        sources = locate_each(store, self.name, has_join_rules=bool(self.options.join), wanted_names=wanted_names)
        return [self.options.apply_to(source) for source in sources]

    def open_source(self, store: Store, source: Source, wanted_names: WantedNames = ()) -> Checkpoint:
        """Open a checkpoint that the target led to, as `ReaderCache.open_source` does, unless it was given open.

        `reader/cache.py` makes the `Checkpoint`, and `assembly/steps.py` its catalog.
        """
        if not self.takes_modules:
            source = replace(source, modules=())
        opened = self._opened
        if opened is None:
            return self._cache.open_source(source, store=store, wanted_names=wanted_names)
        if isinstance(opened, InMemoryCheckpoint):
            return opened.show_as(source)
        if self._own_cache is None and source.key == opened.source.key:
            opened.open_wanted(wanted_names)
            return opened
        opened.require_unchanged()
        return self._cache.open_source(source, opened.open_function, store=store)

    def open(self, wanted_names: WantedNames = ()) -> Checkpoint:
        """Find and open the one checkpoint that the target means."""
        store = self.new_store()
        with store.caching():
            return self.open_source(store, self.find_source(store, wanted_names), wanted_names)


def list_targets(
    given: CheckpointLike | Iterable[CheckpointLike], options: ModelOptions, own_cache: ReaderCache | None = None
) -> list[Target]:
    """Return a target for each checkpoint of a job's argument, which is one checkpoint or several."""
    refuse_unnamed_arrays(given, may_be_several=True)
    if isinstance(given, str | os.PathLike | Mapping):
        return [Target(given, options, own_cache)]
    checkpoints = list(given)
    if not checkpoints:
        raise UsageError("no checkpoint is given")
    targets = []
    for position, checkpoint in enumerate(checkpoints):
        if isinstance(checkpoint, Mapping) and not isinstance(checkpoint, Checkpoint):
            checkpoint = open_mapping(checkpoint, name=f"<memory {position}>")  # Rows tell them apart by this.
        targets.append(Target(checkpoint, options, own_cache))
    return targets
