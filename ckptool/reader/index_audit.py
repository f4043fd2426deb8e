"""Finds what the shards hold but their index does not say. Opening finds what the index says but they lack."""

import os
import posixpath
from collections.abc import Iterator

from ckptool.errors import CkptoolError, CorruptError, MissingError, short_path
from ckptool.formats.shards import ShardIndex, ShardName
from ckptool.reader.checkpoint import Checkpoint


def find_unindexed(checkpoint: Checkpoint) -> dict[str, CkptoolError]:
    """Return an error for each tensor that lies in a shard for which the index does not name it."""
    tables = {shard.file.path: shard.table for shard in checkpoint.catalog().shards}
    errors: dict[str, CkptoolError] = {}
    for index in checkpoint.indexes:
        cause = f"it is in this file, but {short_path(index.file.path)} does not say so"
        for path in index.shards:
            table = tables.get(path)
            if table is None:
                continue
            for name in table.entries:
                if not _is_indexed(index, name, path):
                    shown_name = checkpoint.get_prefix(path) + name
                    errors[shown_name] = CorruptError(cause, path=path, tensor=shown_name)
    return errors


def _is_indexed(index: ShardIndex, name: str, path: str) -> bool:
    """Return whether the index puts the tensor in the shard at `path`. Keras indexes the groups that hold tensors."""
    if index.shard_of_tensor:
        return index.shard_of_tensor.get(name) == path
    return path in index.groups.get(posixpath.dirname(name), [])


def iter_index_faults(checkpoint: Checkpoint) -> Iterator[CkptoolError]:
    """Yield an error for each shard of the set that an index leaves out, and each group that no shard has."""
    for index in checkpoint.indexes:
        folder = os.path.dirname(index.file.path)
        shards = set(index.shards)
        shard_sets = {_shard_set_of(shard) for shard in shards} - {None}
        for name in index.file.store.list_folder(folder):
            path = posixpath.join(folder, name)
            if path not in shards and _shard_set_of(path) in shard_sets:
                yield CorruptError(f"{short_path(index.file.path)} does not name this shard", path=path)
        if index.groups and not checkpoint.listing_error:
            stored_groups = {posixpath.dirname(name) for name in checkpoint}
            for group in sorted(index.groups.keys() - stored_groups):
                cause = f'the index names "{group}", which is missing from the shards'
                yield MissingError(cause, path=index.file.path)


def _shard_set_of(path: str) -> tuple[str, ...] | None:
    """Return what the file has in common with the other shards of its `-N-of-M` set, if it is in one."""
    folder, name = os.path.split(path)
    shard = ShardName.parse(name)
    return (folder, *shard.set_key) if shard else None
