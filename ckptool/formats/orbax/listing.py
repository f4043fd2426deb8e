"""Builds the table of an Orbax tree folder, or of a step folder with the trees of its items.

A tree's `_METADATA` lists its leaves. Their arrays are zarr's, kept as plain files or, by default, in an OCDBT store.
"""

from __future__ import annotations

import os
import posixpath
import stat
from collections import Counter
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, NotFoundError, UnsupportedError
from ckptool.formats.flax.tree import read_tree
from ckptool.formats.orbax import folders
from ckptool.formats.zarr import kvstores
from ckptool.formats.zarr.arrays import ArrayEntries
from ckptool.formats.zarr.folders import ARRAY_METADATA
from ckptool.formats.zarr.kvstores import KeyValueStore, PlainStore, StoredValue
from ckptool.storage.documents import read_json
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.store import Store
from ckptool.tables.table import Entry, Table
from ckptool.tensors.names import number_duplicate_names

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


class _Key(msgspec.Struct):
    """One step of the path from the root of the tree to a leaf."""

    key: str | int


class _LeafValue(msgspec.Struct):
    """The type of a leaf, and whether Orbax left its value out."""

    value_type: str = ""
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    """One leaf of the tree, with the path that leads to it."""

    key_metadata: list[_Key]
    value_metadata: _LeafValue


class _TreeMetadata(msgspec.Struct):
    """The content of `_METADATA`. The fields have the names that they have in the file."""

    tree_metadata: dict[str, _Leaf] = {}
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None

    def list_array_names(self) -> list[str]:
        """Return the names of the leaves that must be in the store or, in older checkpoints, in the msgpack file."""
        return [".".join(str(key.key) for key in leaf.key_metadata) for leaf in self._list_array_leaves()]

    def needs_manifest(self) -> bool:
        """Return whether any array was written to an OCDBT store."""
        if not self.use_ocdbt:
            return False
        return any(not leaf.value_metadata.skip_deserialize for leaf in self._list_array_leaves())

    def _list_array_leaves(self) -> list[_Leaf]:
        return [leaf for leaf in self.tree_metadata.values() if leaf.value_metadata.value_type in _ARRAY_TYPES]


def read_table(store: Store, path: str) -> Table:
    """List the Orbax checkpoint that `path` is or belongs to."""
    folder = folders.find_folder(store, path)
    if folder is None:
        raise CorruptError(f"not an Orbax checkpoint: it has no {folders.TREE_METADATA} and no arrays", path=path)
    builder = _TableBuilder(store)
    builder.add_step(store.real_path(folder))
    if builder.problems and not builder.arrays:
        raise builder.problems[0]
    entries, notes = number_duplicate_names(builder.arrays)
    metadata = number_duplicate_names(builder.values)[0]
    return Table(
        format="orbax",
        entries=entries,
        files=builder.files,
        read_metadata=lambda: metadata,
        problems=builder.problems,
        complete=builder.complete,
        notes=notes,
    )


class _TableBuilder:
    """A builder that collects the arrays, other values, files and damage of the folders that are added to it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.arrays: list[tuple[str, Entry]] = []
        self.values: list[tuple[str, Any]] = []
        self.files: list[File] = []
        self.problems: list[CkptoolError] = []
        self.complete = True

    def _add_listing_damage(self, error: CkptoolError) -> None:
        """Record damage that may hide the names of tensors."""
        self.problems.append(error)
        self.complete = False

    def _read_json_object(self, folder: str, name: str) -> dict[str, Any]:
        """Return the object in a JSON file that no tensor depends on, or an empty one if it is absent or damaged."""
        file = File(self.store, posixpath.join(folder, name))
        if not file.exists:
            return {}
        self.files.append(file)
        try:
            with translate_parser_errors(file.path, "JSON", msgspec.MsgspecError):
                return msgspec.convert(read_json(file), dict[str, Any])
        except CorruptError as error:
            self.problems.append(error)
            return {}

    def add_step(self, step: str) -> None:
        """Add a step's metadata and all of its items. If it has several trees, each name begins with its item's."""
        step_metadata = self._read_json_object(step, folders.STEP_METADATA)
        self.values += [(key, value) for key, value in step_metadata.items() if value not in (None, {})]
        if folders.is_tree(self.store, step):
            self.add_tree(step, prefix="")
            return
        handlers = step_metadata.get("item_handlers")
        if not isinstance(handlers, dict):
            handlers = {}
        items = [name for name in self.store.list_folder(step) if self.store.is_folder(posixpath.join(step, name))]
        if not self.store.can_list(step):
            items = sorted(item for item in handlers if "/" not in item and item.strip("."))
        trees = [item for item in items if folders.is_tree(self.store, posixpath.join(step, item))]
        lost = [item for item in handlers if item not in trees and _saves_tree(handlers[item])]
        for item in lost:
            self._add_listing_damage(MissingError(f'the arrays of its item "{item}" are missing', path=step))
        if not trees and not lost:
            raise NotFoundError("this Orbax step holds no arrays", path=step)
        has_several_trees = len(trees) + len(lost) > 1
        for item in items:
            if item not in trees:
                self._add_json_item(posixpath.join(step, item))
                continue
            try:
                self.add_tree(posixpath.join(step, item), prefix=f"{item}." if has_several_trees else "")
            except (CorruptError, MissingError) as error:
                if error.path:  # The table must go out of date when that file is repaired.
                    self.files.append(File(self.store, error.path))
                self._add_listing_damage(error)

    def _add_json_item(self, folder: str) -> None:
        """Add the content of an item that is not a tree, if it is JSON."""
        item = os.path.basename(folder)
        for name in ("metadata", item):
            file = File(self.store, posixpath.join(folder, name))
            if self.store.is_file(file.path) and file.size <= limits.MAX_DOCUMENT_BYTES:
                with suppress(CorruptError):  # An item need not be JSON.
                    self.values.append((item, read_json(file)))
                    self.files.append(file)
                    return

    def add_tree(self, folder: str, prefix: str) -> None:
        """Add the leaves of a tree folder, with `prefix` before each name."""
        folders.require_finished(self.store, folder)
        if self.store.is_local:
            self.files.append(File(self.store, folder))
        metadata = self._read_tree_metadata(folder)
        kvstore = _open_kvstore(self.store, folder, metadata)
        self.files += kvstore.files.values()
        for problem in kvstore.problems:
            self._add_listing_damage(problem)
        inline, placeholders = self._add_aggregate(folder, prefix)
        self.values += [(prefix + key, text) for key, text in self._read_json_object(folder, "_strings.json").items()]
        if metadata.custom_metadata:
            self.values.append((f"{prefix}custom_metadata", metadata.custom_metadata))

        expected = [name for name in metadata.list_array_names() if name not in inline]
        if not expected:
            expected = placeholders
        if isinstance(kvstore, PlainStore) and not self.store.can_list(folder):
            kvstore.find_arrays_by_name(expected)
        self._add_arrays(kvstore, expected, prefix=prefix, stores_fill=metadata.store_array_data_equal_to_fill_value)

    def _add_arrays(self, kvstore: KeyValueStore, expected: list[str], prefix: str, stores_fill: bool) -> None:
        """Add an entry for each of the `expected` arrays, present or not, and for any others that the store has."""
        folder = kvstore.folder
        metadata_keys = dict(kvstore.iter_metadata_keys())
        limits.require_within(max(len(metadata_keys), len(expected)), limits.MAX_TENSORS, "tensors", folder)
        counts = Counter(expected)
        unexpected = [name for name in metadata_keys if name not in counts]
        entries = ArrayEntries(kvstore, omitted_chunks="none" if stores_fill else "if listed")
        for name in expected + unexpected:
            if name:
                full_name = prefix + name
            elif prefix:  # The whole tree is one array, which takes the name of its item or folder.
                full_name = prefix.removesuffix(".")
            else:
                full_name = os.path.basename(folder)
            try:
                if name not in metadata_keys:
                    if kvstore.problems:  # Damage to the store is the likelier cause.
                        raise kvstore.problems[0]
                    raise MissingError("its array is missing", path=folder, hint="The save or the copy is incomplete.")
                entry = entries.make_entry(metadata_keys[name], full_name)
            except (CorruptError, MissingError, UnsupportedError) as error:
                entry = Entry("unknown", (), (), error=error)
            if counts[name] > 1:
                entry.error = CorruptError("several leaves were saved under this one name", path=folder)
            self.arrays.append((full_name, entry))
        self.files += entries.files
        self.problems += entries.problems

    def _read_tree_metadata(self, folder: str) -> _TreeMetadata:
        file = File(self.store, posixpath.join(folder, folders.TREE_METADATA))
        if not file.exists:
            return _TreeMetadata()
        self.files.append(file)
        try:
            with translate_parser_errors(file.path, "tree metadata", msgspec.MsgspecError):
                return msgspec.convert(read_json(file), _TreeMetadata)
        except CorruptError as error:
            self._add_listing_damage(error)
            return _TreeMetadata(store_array_data_equal_to_fill_value=True)

    def _add_aggregate(self, folder: str, prefix: str) -> tuple[set[str], list[str]]:
        """Add the leaves in the msgpack file of an older checkpoint.

        Return the names of the leaves that it holds itself, and of those that it leaves to the store.
        """
        path = posixpath.join(folder, folders.AGGREGATE)
        if not self.store.is_file(path):
            return set(), []
        file = File(self.store, path)
        self.files.append(file)
        tree = read_tree(file)
        self.problems += tree.problems
        self.complete &= tree.complete
        self.arrays += [(prefix + name, entry) for name, entry in tree.arrays]
        inline = {name for name, _ in tree.arrays}
        placeholders = []
        for name, value in tree.values:
            if isinstance(value, str) and value.startswith(folders.PLACEHOLDER):
                placeholders.append(value.removeprefix(folders.PLACEHOLDER))
            else:
                inline.add(name)
                self.values.append((prefix + name, value))
        strings = self._read_json_object(folder, "_strings.json")
        return inline, [name for name in placeholders if name not in strings]


def _saves_tree(handler: object) -> bool:
    """Return whether the handler that `_CHECKPOINT_METADATA` names for an item is one that writes a tree folder."""
    return str(handler).endswith(("StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler"))


def _open_kvstore(store: Store, folder: str, metadata: _TreeMetadata) -> KeyValueStore:
    manifest = posixpath.join(folder, folders.MANIFEST)
    if store.is_file(manifest):
        return _OcdbtStore(store, folder)
    if metadata.needs_manifest():
        raise MissingError("the file is missing", path=manifest, hint="The save is unfinished, or the copy incomplete.")
    return PlainStore(store, folder)


class _OcdbtStore(KeyValueStore):
    """A store that is a B+tree, whose nodes and large values are ranges of data files.

    It is walked node by node, rather than listed, to learn which files each array needs. A partial copy is then noticed
    without reading values, and costs only the arrays in the lost files.
    """

    def __init__(self, store: Store, folder: str) -> None:
        super().__init__(store, folder)
        self._manifest_path = posixpath.join(folder, folders.MANIFEST)
        self.manifest = self.files[folders.MANIFEST] = File(self.store, self._manifest_path)
        self._dump = kvstores.import_tensorstore(folder).ocdbt.dump
        with kvstores.translate_tensorstore_errors(self._manifest_path, "the OCDBT manifest"):
            if self.is_remote:
                manifest_data = self.manifest.read(0, min(self.manifest.size, limits.MAX_HEADER_BYTES))
                self._base = self.open_in_memory({folders.MANIFEST: manifest_data})
            else:
                self._base = self._open(super()._make_spec())
            versions = self._dump(self._base, context=self.context).result().get("versions")
            root = versions[-1]["root"].get("location") if versions else None
        pending = [(b"", root)] if root else []
        seen = set()
        while pending:
            prefix, location = pending.pop()
            try:
                if location in seen:
                    raise CorruptError("its OCDBT tree reaches one node twice", path=self._manifest_path)
                seen.add(location)
                pending += self._read_node(prefix, location)
            except CorruptError as error:
                self.problems.append(error)
        self.lists_every_key = not self.problems

    def _make_spec(self) -> dict[str, Any]:
        return {"driver": "ocdbt", "base": super()._make_spec(), "cache_pool": kvstores.INDEX_CACHE}

    def _read_node(self, prefix: bytes, location: str) -> list[tuple[bytes, str]]:
        """Add the values of the node at `location`, and return the key prefix and location of each of its children."""
        node = self._parse_location(location)
        if error := node.damage():
            self.problems.append(error)
            return []
        with kvstores.translate_tensorstore_errors(node.file.path, "a node of the OCDBT tree"):
            base = self._base
            if self.is_remote:  # The copy in memory stays in `folder`, from which the node's own references count.
                kind, folder, *_ = location.split(":")
                data = node.file.read(node.offset, min(node.size, limits.MAX_HEADER_BYTES))
                base = self.open_in_memory({unquote(folder, errors="surrogateescape") + "node": data})
                location = f"{kind}:{folder}:node:0:{len(data)}"
            entries = self._dump(base, location, context=self.context).result()["entries"]
        children = []
        for entry in entries:
            key = (prefix + entry["key"]).decode(errors="surrogateescape")
            if "location" in entry:
                children.append((prefix + entry["subtree_common_prefix"], entry["location"]))
            elif "indirect_value" in entry:
                self._add(key, self._parse_location(entry["indirect_value"]))
            else:
                is_kept = self.is_remote or key.rpartition("/")[2] in ARRAY_METADATA
                kept_data = entry["inline_value"] if is_kept else None
                self._add(key, StoredValue(node.file, offset=node.offset, size=node.size, in_node=True, data=kept_data))
        return children

    def _parse_location(self, location: str) -> StoredValue:
        """Return the range of a file that tensorstore describes as `kind:folder:name:offset:size`."""
        _, base, relative, offset, size = location.split(":")
        name = unquote(base + relative, errors="surrogateescape")
        if name not in self.files:
            file = File(self.store, self.store.resolve_reference(self._manifest_path, name))
            if file.identity and file.identity.mode != stat.S_IFREG:
                raise CorruptError("not a regular file", path=file.path)
            self.files[name] = file
        return StoredValue(self.files[name], int(offset), int(size))
