"""Builds the table of a zarr group, with the arrays and attributes below it, or of a single array."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from typing import Any

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats.zarr import folders
from ckptool.formats.zarr.arrays import ArrayEntries, ZarrArray, ZarrPiece
from ckptool.formats.zarr.kvstores import PlainStore
from ckptool.patterns import compile_lazily
from ckptool.storage.documents import read_json
from ckptool.storage.files import File
from ckptool.storage.store import Store
from ckptool.tables.table import Entry, Table

_CHUNK_KEY = compile_lazily(r"(?P<version3>.+)/c([./]\d+)*|(?P<version2>.+?)/\d+([./]\d+)*")

_ORBAX_FILES = ("_METADATA", "_CHECKPOINT_METADATA")


def read_table(store: Store, path: str) -> Table:
    """List the arrays of the group at `path` by their paths in it. A single array takes the name of its folder."""
    folder = store.real_path(path)
    kvstore = PlainStore(store, folder)
    hierarchy = _Hierarchy(kvstore)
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
    if array.layout.is_compressed or array.kvstore.is_remote:
        return None
    metadata = array.metadata.file
    folder = posixpath.join(os.path.dirname(metadata.path), "")
    try:
        for value in array.values:
            metadata.store.resolve_reference(metadata.path, value.file.path.removeprefix(folder), raw=True)
    except UnsupportedError as error:
        return error
    return None


class _Hierarchy:
    """The arrays and groups in a store. Each is named by its path from the root, whose own name is empty."""

    def __init__(self, kvstore: PlainStore) -> None:
        self._kvstore = kvstore
        self.metadata_keys: dict[str, str] = {}
        """The key of each array's metadata, by the array's name."""
        self.consolidated_arrays: list[str] = []
        """The arrays that the root's consolidated metadata names."""
        self.attributes: dict[str, Any] = {}
        """The attributes, each with the name of its array or group before its key."""
        self.files: list[File] = []
        self.problems: list[CkptoolError] = []
        self._documents: dict[str, dict[str, Any] | None] = {}

        can_list = kvstore.store.can_list(kvstore.folder)
        if not can_list:
            kvstore.add_existing([*folders.NODE_METADATA, folders.VERSION2_ATTRIBUTES])
        consolidated = self._read_consolidated()
        if not can_list:
            self._find_arrays_by_name(consolidated)
        self._read_nodes()

    def _read_document(self, key: str) -> dict[str, Any] | None:
        """Return the JSON object under `key`, or None if it is absent or damaged."""
        if key not in self._kvstore.values:
            return None
        if key not in self._documents:
            file = self._kvstore.values[key].file
            self.files.append(file)
            self._documents[key] = None
            try:
                limits.require_within(file.size, limits.MAX_DOCUMENT_BYTES, "bytes of JSON", file.path)
                document = read_json(file, "zarr metadata")
                if not isinstance(document, dict):
                    raise CorruptError("it is not a JSON object", path=file.path)
                self._documents[key] = document
            except (CorruptError, MissingError, UnsupportedError) as error:
                self.problems.append(error)
        return self._documents[key]

    def _read_consolidated(self) -> bool:
        """Note the arrays that the root's copy of all the metadata has, and return whether there is such a copy."""
        root = self._read_document(folders.VERSION3_METADATA)
        version3 = _get_object(_get_object(root, "consolidated_metadata"), "metadata")
        version2 = _get_object(self._read_document(folders.VERSION2_CONSOLIDATED), "metadata")
        for name, node in (version3 or {}).items():
            if isinstance(node, dict) and node.get("node_type") == "array":
                self.consolidated_arrays.append(name)
        for key in version2 or {}:
            name, _, file_name = key.rpartition("/")
            if file_name in folders.ARRAY_METADATA:
                self.consolidated_arrays.append(name)
        limits.require_within(len(self.consolidated_arrays), limits.MAX_TENSORS, "tensors", self._kvstore.folder)
        return version3 is not None or version2 is not None

    def _find_arrays_by_name(self, is_consolidated: bool) -> None:
        """Ask a server that lists no folders for the arrays that the root is, or that it names."""
        is_array = any(self._describes_array(key) for _, key in self._kvstore.iter_metadata_keys())
        if not (is_array or is_consolidated or self.problems):
            cause = "the server lists no folders, and this zarr group has no consolidated metadata to name its arrays"
            hint = "Name one array, or run `zarr.consolidate_metadata` on the group."
            raise UnsupportedError(cause, path=self._kvstore.folder, hint=hint)
        self._kvstore.find_arrays_by_name([""] if is_array else self.consolidated_arrays)

    def _describes_array(self, key: str) -> bool:
        """Return whether `key` is an array's metadata. A damaged `zarr.json` is a group's if other nodes lie below."""
        if os.path.basename(key) != folders.VERSION3_METADATA:
            return True
        if document := self._read_document(key):
            return document.get("node_type") != "group"
        prefix = key.removesuffix(folders.VERSION3_METADATA)
        return not any(other != key and other.startswith(prefix) for _, other in self._kvstore.iter_metadata_keys())

    def _read_nodes(self) -> None:
        described = (folders.VERSION3_METADATA, folders.VERSION2_ATTRIBUTES)
        keys = sorted(key for key in self._kvstore.values if os.path.basename(key) in described)
        for key, document in zip(keys, self._kvstore.store.map(self._read_document, keys), strict=True):
            name, _, file_name = key.rpartition("/")
            attributes = document if file_name == folders.VERSION2_ATTRIBUTES else _get_object(document, "attributes")
            for attribute, value in (attributes or {}).items():
                self.attributes[f"{name}/{attribute}" if name else attribute] = value
        # A store that was converted has both versions of the metadata, and the later one sorts last.
        for name, key in sorted(self._kvstore.iter_metadata_keys()):
            if self._describes_array(key):
                self.metadata_keys[name] = key

    def iter_arrays_without_metadata(self) -> Iterator[str]:
        """Yield, perhaps repeatedly, the name of each folder that has chunks but is not known as an array."""
        for key in self._kvstore.values:
            folder = key
            while folder and folder not in self.metadata_keys:
                folder = folder.rpartition("/")[0]
            if folder not in self.metadata_keys and (match := _CHUNK_KEY.fullmatch(key)):
                yield match["version3"] or match["version2"]


def _get_object(document: dict[str, Any] | None, key: str) -> dict[str, Any] | None:
    value = document.get(key) if document else None
    return value if isinstance(value, dict) else None
