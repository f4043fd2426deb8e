"""This module builds the table of a zarr group, or of a single array."""

from __future__ import annotations

import os
import posixpath

from ckptool import limits
from ckptool.errors import CorruptError, MissingError, UnsupportedError
from ckptool.formats.zarr import folders
from ckptool.formats.zarr.arrays import ZarrArray, ZarrPiece
from ckptool.formats.zarr.entries import ArrayEntries
from ckptool.formats.zarr.hierarchy import Hierarchy
from ckptool.formats.zarr.kvstores import PlainStore
from ckptool.storage.files import File
from ckptool.storage.store import Store
from ckptool.tables.table import Entry, Table

_ORBAX_FILES = ("_METADATA", "_CHECKPOINT_METADATA")


def read_table(store: Store, path: str) -> Table:
    """List the arrays of the group at `path` by their paths in it. A single array takes the name of its folder."""
    folder = store.real_path(path)
    kvstore = PlainStore(store, folder)
    hierarchy = Hierarchy(kvstore)
    is_megatron_save = folders.is_megatron_save(store, folder, kvstore.values)
    if not is_megatron_save and not any(name in kvstore.values for name in folders.NODE_METADATA):
        raise CorruptError(f"not a zarr group or array: it has no {folders.VERSION3_METADATA} or .zgroup", path=path)
    limits.require_within(len(hierarchy.metadata_keys), limits.MAX_TENSORS, "tensors", folder)
    problems = [*kvstore.problems, *hierarchy.problems]

    if is_megatron_save:  # It writes every chunk, so an absent one is that of a rank which did not finish.
        if not hierarchy.metadata_keys:
            raise MissingError("this save of Megatron's has none of its zarr arrays", path=path)
        arrays = ArrayEntries(kvstore, omitted_chunks="none")
    else:
        arrays = ArrayEntries(kvstore, omitted_chunks="if listed" if _is_part_of_orbax_tree(store, folder) else "all")
    root_name = os.path.basename(folder).removesuffix(".zip").removesuffix(folders.SUFFIX) or "array"
    entries = {}
    for name, key in hierarchy.metadata_keys.items():
        entries[name or root_name] = _make_entry(arrays, key, name or root_name)
    lost = dict.fromkeys(hierarchy.iter_arrays_without_metadata(), "its chunks have no metadata")
    lost = dict.fromkeys(hierarchy.consolidated_arrays, "the consolidated metadata names it, but it is missing") | lost
    for name, cause in lost.items():
        if name not in hierarchy.metadata_keys:
            error = MissingError(cause, path=folder, hint="The save or the copy is incomplete.")
            entries[name or root_name] = Entry("unknown", (), (), error=error)
    if problems and not entries:
        raise problems[0]

    # A new array changes only the folder of its group.
    groups = {"", *map(os.path.dirname, hierarchy.metadata_keys)} if store.is_local else set()
    group_folders = [File(store, posixpath.join(folder, group).rstrip("/")) for group in sorted(groups)]
    return Table(
        format="zarr",
        entries=entries,
        files=list(dict.fromkeys([*group_folders, *hierarchy.files, *arrays.files])),
        read_metadata=lambda: hierarchy.attributes,
        problems=problems + arrays.problems,
        complete=not kvstore.problems,
        is_lone_array="" in hierarchy.metadata_keys,
    )


def _is_part_of_orbax_tree(store: Store, folder: str) -> bool:
    """Return whether the user has named one array of an Orbax checkpoint, whose gaps are losses."""
    parent = store.parent(folder)
    return any(store.is_file(posixpath.join(parent, name)) for name in _ORBAX_FILES)


def _make_entry(arrays: ArrayEntries, key: str, name: str) -> Entry:
    try:
        entry = arrays.make_entry(key, name)
    except (CorruptError, MissingError, UnsupportedError) as error:
        return Entry("unknown", (), (), error=error)
    for piece in entry.pieces:
        if isinstance(piece, ZarrPiece):
            entry.error = entry.error or _find_link_outside(piece.array)
    return entry


def _find_link_outside(array: ZarrArray) -> UnsupportedError | None:
    """Return an error if an uncompressed chunk is a link out of its folder, since any bytes would pass for one."""
    if array.layout.is_compressed or array.store.is_remote:
        return None
    metadata = array.metadata.file
    folder = posixpath.join(os.path.dirname(metadata.path), "")
    try:
        for value in array.values:
            metadata.store.resolve_reference(metadata.path, value.file.path.removeprefix(folder), raw=True)
    except UnsupportedError as error:
        return error
    return None
