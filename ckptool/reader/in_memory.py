"""Opens a mapping from names to live arrays, such as a `state_dict()`, as a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.discovery.source import Source
from ckptool.errors import UsageError
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.empty import EmptyStore
from ckptool.storage.files import File
from ckptool.tables.table import Table

DEFAULT_NAME = "<memory>"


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


def open_mapping(mapping: Mapping[Any, Any], name: str = DEFAULT_NAME) -> InMemoryCheckpoint:
    """Return the arrays of `mapping` as a checkpoint that rows and errors call `name`. No value is read or copied."""
    from ckptool.formats.memory.listing import list_arrays  # It needs NumPy, which `ls` of a file does without.

    table = list_arrays(mapping, name)
    # The shard's name makes this source differ from that of any other mapping.
    return InMemoryCheckpoint(Source(name, format=None, shards=(f"{name}@{id(table):x}",), dequantize=None), table)
