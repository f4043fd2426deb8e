"""Opens checkpoints: files through the process-wide cache, and live arrays, such as a `state_dict()`, without it."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.discovery.locate import locate
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.source import Source
from ckptool.errors import UsageError
from ckptool.formats.registry import open_function_for
from ckptool.formats.shards import WantedNames
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.archives.listings import compressed_listings
from ckptool.storage.files import File
from ckptool.storage.registry import open_store, resolve_name
from ckptool.storage.store import EmptyStore, Store
from ckptool.storage.system import call_in_forked_children
from ckptool.tables.table import OpenFunction, Table

_all_caches: weakref.WeakSet[ReaderCache] = weakref.WeakSet()


def open(
    path: str | os.PathLike[str] | Mapping[Any, Any],
    open_function: OpenFunction | None = None,
    preferred_shard: int | None = None,
    *,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
) -> Checkpoint:
    """Open the checkpoint at `path`: a file, prefix, index, folder or file pattern, local or as a URL.

    The same files and open function give the same object, while it is held and they are unchanged.
    `open_function` turns one file into its table, and defaults to that of the format found.
    `preferred_shard` is a position among the shards, sorted by name: that one is opened first, and the
    others only when a request is not covered. With an index and no `open_function`, the default is the first.

    `path` may also be a mapping from names to arrays, such as a `state_dict()`. That is opened anew each time.

    `join` joins the files of ranks, and `adapter` merges a LoRA, whose update `adapter_scale` multiplies. Quantized
    weights are shown as their values, and with `dequantize=False` as the stored codes and scales.
    """
    return ReaderCache.shared().open(
        path,
        open_function,
        preferred_shard,
        join=join,
        dequantize=dequantize,
        adapter=adapter,
        adapter_scale=adapter_scale,
    )


class ReaderCache:
    """Open checkpoints, found by their files and their open function.

    It keeps the `max_open_readers` that were used last. One that a caller still holds is found again even after
    that, and eviction closes nothing: a checkpoint lives as long as anyone refers to it.
    """

    def __init__(self, max_open_readers: int = 8) -> None:
        self._max_open_readers = max_open_readers
        self._recent: OrderedDict[Hashable, Checkpoint] = OrderedDict()
        self._alive: weakref.WeakValueDictionary[Hashable, Checkpoint] = weakref.WeakValueDictionary()
        self._reset_locks()
        _all_caches.add(self)

    @staticmethod
    def shared() -> ReaderCache:
        """Return the cache that `ckptool.open` and the commands use."""
        return _shared_cache

    def __len__(self) -> int:
        return len(self._recent)

    def clear(self) -> None:
        """Let go of every checkpoint that no caller holds."""
        with self._lock:
            self._recent.clear()
        compressed_listings.clear()

    def open(
        self,
        path: str | os.PathLike[str] | Mapping[Any, Any],
        open_function: OpenFunction | None = None,
        preferred_shard: int | None = None,
        *,
        join: Mapping[str, int] | None = None,
        dequantize: bool | None = None,
        adapter: str | os.PathLike[str] | None = None,
        adapter_scale: float = 1.0,
    ) -> Checkpoint:
        """Do what `ckptool.open` does, through this cache."""
        options = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
        if isinstance(path, Checkpoint):
            raise UsageError("it is open already", path=path.path)
        if isinstance(path, Mapping):
            if open_function is not None:
                raise UsageError("`open_function=` is for files, and not for arrays in memory")
            arrays = open_mapping(path)
            return arrays.show_as(options.apply_to(arrays.source))
        refuse_unnamed_arrays(path)
        store, name = resolve_name(path)
        with store.caching():
            source = locate(store, name, any_format=open_function is not None, has_join_rules=bool(options.join))
            source = options.apply_to(source)
            if preferred_shard is None and open_function is None and source.has_own_index:
                preferred_shard = 0  # It shows that the checkpoint opens. The index leads to the others when needed.
            return self.open_source(source, open_function, preferred_shard, store=store)

    def open_source(
        self,
        source: Source,
        open_function: OpenFunction | None = None,
        preferred_shard: int | None = None,
        *,
        store: Store | None = None,
        wanted_names: WantedNames = (),
    ) -> Checkpoint:
        """Open a checkpoint that discovery has found. Passing the `store` that found it saves asking a server twice.

        If the index has the `wanted_names`, only their shards are opened at first.
        """
        store = store or open_store(source.name)
        if source.format and open_function is open_function_for(source.format):
            open_function = None  # It is the default.
        key = (source.key, _identify_function(open_function))
        open_anew = partial(Checkpoint, source, open_function, preferred_shard, store=store, wanted_names=wanted_names)
        with store.caching():
            checkpoint = self._find_or_open(key, store, open_anew)
            if preferred_shard is None:
                checkpoint.open_wanted(wanted_names)  # An earlier caller may have opened other shards.
        return checkpoint

    def _find_or_open(self, key: Hashable, store: Store, open_anew: Callable[[], Checkpoint]) -> Checkpoint:
        """Return the cached checkpoint if its files are unchanged. Otherwise one thread opens it while others wait.

        No lock is held during I/O, and a failure is not stored: the threads that waited then try for themselves.
        """
        outdated = None
        while True:
            with self._lock:
                found = self._alive.get(key)
                opening = self._opening.get(key)
                if opening is None and (found is None or found is outdated):
                    opened = self._opening[key] = threading.Event()
                    break
            if opening:
                opening.wait()
            elif found is not None and not found.has_changed(store):
                self._keep(key, found)
                found.warn_of_dangerous_pickles()
                return found
            else:
                outdated = found
        try:
            with self._lock:
                self._recent.pop(key, None)
                self._alive.pop(key, None)
            checkpoint = open_anew()
            self._keep(key, checkpoint)
            return checkpoint
        finally:
            with self._lock:
                self._opening.pop(key, None)
            opened.set()

    def _keep(self, key: Hashable, checkpoint: Checkpoint) -> None:
        """Mark a checkpoint as the one used last, and evict those that no longer fit."""
        evicted = []
        with self._lock:
            if self._alive.setdefault(key, checkpoint) is checkpoint:
                self._recent[key] = checkpoint
                self._recent.move_to_end(key)
            while self._recent and len(self._recent) > self._max_open_readers:
                evicted.append(self._recent.popitem(last=False))
        evicted.clear()  # Dropping a checkpoint may close its files, so this waits until the lock is released.

    def _reset_locks(self) -> None:
        """Forget the threads that hold the lock or are opening a checkpoint, since a forked child has none of them."""
        self._lock = threading.RLock()
        self._opening: dict[Hashable, threading.Event] = {}


def _identify_function(function: OpenFunction | None) -> Hashable:
    """Return a key for an open function, which itself need not be hashable.

    A checkpoint holds its function, so no other object can take these ids while it is cached. Each `obj.method` is
    a new object, so a bound method is known by its object and its function.
    """
    owner = getattr(function, "__self__", None)
    if owner is None:
        return id(function)
    return id(owner), id(getattr(function, "__func__", function))


class InMemoryCheckpoint(Checkpoint):
    """A checkpoint of live arrays. It fixes their names when it is made, and reads their values when it is asked.

    No reader cache holds one, since nothing tells when a mapping has changed, and a cache would keep a model alive.
    """

    def __init__(self, source: Source, table: Table) -> None:
        self._table = table
        super().__init__(source, lambda path: table, store=EmptyStore())

    def show_as(self, source: Source) -> InMemoryCheckpoint:
        """Return the same arrays, shown with the options of `source`."""
        if source.join:
            raise UsageError("`join=` is for the files of ranks, and not for arrays in memory", path=self.path)
        return self if source.key == self._source.key else InMemoryCheckpoint(source, self._table)

    def iter_files(self, catalog: Catalog | None = None) -> Iterator[File]:
        """Yield the files of its adapter, which are the only ones that it can have."""
        return (file for file in super().iter_files(catalog) if file.store is not self.store)

    def _open_shard(self, path: str) -> Shard:
        return Shard(File(self.store, path), self._table)


def open_mapping(mapping: Mapping[Any, Any], name: str = "<memory>") -> InMemoryCheckpoint:
    """Return the arrays of `mapping` as a checkpoint that rows and errors call `name`. No value is read or copied."""
    from ckptool.formats.memory import list_arrays  # It needs NumPy, which `ls` of a file does without.

    table = list_arrays(mapping, name)
    # The shard's name makes this source differ from that of any other mapping.
    return InMemoryCheckpoint(Source(name, format=None, shards=(f"{name}@{id(table):x}",), dequantize=None), table)


def refuse_unnamed_arrays(given: object, *, may_be_several: bool = False) -> None:
    """Raise if a model, an optimizer or one array is given in place of a mapping from names to arrays."""
    if isinstance(given, Mapping | str | os.PathLike):
        return
    if hasattr(type(given), "state_dict"):
        hint = "Pass its `state_dict()`."
    elif hasattr(given, "dtype") or hasattr(given, "__dataclass_fields__"):
        hint = 'Give it a name, as in `{"name": value}`.'
    elif isinstance(given, tuple | Iterator) and not may_be_several:
        hint = "Pass a mapping from names to arrays, such as `dict(model.named_parameters())`."
    else:
        return
    raise UsageError(f"a {type(given).__name__} is no checkpoint", hint=hint)


def _reset_locks_after_fork() -> None:
    for cache in _all_caches:
        cache._reset_locks()


_shared_cache = ReaderCache()
call_in_forked_children(_reset_locks_after_fork)
