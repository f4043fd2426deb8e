"""Lists an HDF5 file. Every path to a dataset is a tensor, so tied weights keep all their names."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeAlias

import h5py

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats.detection import Probe
from ckptool.formats.hdf5.container import Container, FileLimitError, LinkResolver, Node, translate_h5py_errors
from ckptool.formats.hdf5.datasets import (
    MissingFilterError,
    grows_with_sources,
    make_piece,
    make_virtual_pieces,
    name_dtype,
)
from ckptool.formats.hdf5.keras import KERAS_WEIGHTS, read_keras_documents
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.storage.zip_archive import ZipArchive
from ckptool.tables.checksums import Checksum, checksum_of
from ckptool.tables.table import BrokenPiece, Entry, Piece, Table, count_values
from ckptool.tensors.dtypes import DTYPES

_ObjectId: TypeAlias = tuple[str, int]
"""The path of the file that holds a group or dataset, and its address there."""


def read_table(file: File) -> Table:
    """List the datasets of an HDF5 file, or of the weights in a `.keras` archive."""
    probe = Probe(file)
    archive = probe.zip
    checksums = []
    is_covered = False
    if archive and KERAS_WEIGHTS in archive.members:
        main = Container(archive.open(archive.members[KERAS_WEIGHTS]))
        checksums = _list_checksums(archive, weights=main.source)
        is_covered = bool(archive.members[KERAS_WEIGHTS].crc)
    else:
        main = Container(probe.file)
    links = LinkResolver(probe.file, main)
    walker = _GroupWalker(links)
    root = Node(main, main.root)
    with translate_h5py_errors(file):
        walker.add_group(root, "", (_identify(root),))
    damage = main.damage
    if archive and not damage:
        damage = archive.damage

    def read_metadata() -> dict[str, Any]:
        metadata = _read_attributes(walker.groups)
        if archive:
            metadata |= read_keras_documents(archive)
        return metadata

    return Table(
        format="hdf5",
        entries=walker.entries,
        files=list(links.files.values()),
        read_metadata=read_metadata,
        problems=[damage, *walker.problems] if damage else walker.problems,
        complete=not walker.problems,
        checksums=checksums,
        checksums_cover_values=is_covered,
    )


class _GroupWalker:
    """A walk that collects a file's entries and groups, and the errors of the names that could not be followed."""

    def __init__(self, links: LinkResolver) -> None:
        self._links = links
        self._entry_of_object: dict[_ObjectId, Entry | None] = {}
        self._name_bytes = 0
        self.entries: dict[str, Entry] = {}
        self.groups: dict[str, Node] = {}
        self.problems: list[CkptoolError] = []

    def add_group(self, group: Node, prefix: str, ancestors: tuple[_ObjectId, ...]) -> None:
        """Add all that lies under `group`, with `prefix` before each name."""
        path = group.container.path
        if len(ancestors) > limits.MAX_DEPTH:
            raise UnsupportedError(f"groups nest more than {limits.MAX_DEPTH} deep", path=path)
        self.groups[prefix.rstrip("/")] = group
        with translate_h5py_errors(group.container.source):
            keys = list(group.item.id)
        if len(self.entries) + len(keys) > limits.MAX_TENSORS:
            raise FileLimitError(f"it has over {limits.MAX_TENSORS} names, which is the limit", path=path)
        for key in keys:
            name = prefix + key.decode(errors="surrogateescape")
            self._name_bytes += len(name)
            if self._name_bytes > limits.MAX_NAME_BYTES:
                raise FileLimitError(
                    f"its names take over {limits.MAX_NAME_BYTES} bytes, which is the limit", path=path
                )
            try:
                with translate_h5py_errors(group.container.source):
                    self._visit(self._links.follow_link(group, key), name, ancestors)
            except FileLimitError:
                raise
            except (CorruptError, MissingError, UnsupportedError) as error:
                self.problems.append(group.container.damage or error.for_tensor(name))

    def _visit(self, node: Node | None, name: str, ancestors: tuple[_ObjectId, ...]) -> None:
        """Add a dataset under `name`, or all that a group holds. A link that dangles or leads back up is skipped."""
        if node is None:
            return
        object_id = _identify(node)
        if object_id in ancestors:
            return
        if object_id in self._entry_of_object:
            self._links.count_extra_path(node.container.path)
            entry = self._entry_of_object[object_id]
            if entry:
                entry.storage = object_id
        else:
            entry = _make_entry(self._links, node) if isinstance(node.item, h5py.Dataset) else None
            self._entry_of_object[object_id] = entry
        if entry:
            self.entries[name] = entry
        elif isinstance(node.item, h5py.Group):
            self.add_group(node, f"{name}/", (*ancestors, object_id))


def _identify(node: Node) -> _ObjectId:
    return node.container.path, node.address


def _make_entry(links: LinkResolver, node: Node) -> Entry:
    container, dataset = node
    path = container.path
    # This comes before asking for the shape, which would have the library look for the sources itself.
    if dataset.is_virtual and grows_with_sources(dataset):
        raise UnsupportedError("a virtual dataset that grows with its sources cannot be read", path=path)
    shape = dataset.shape
    if shape is None:
        return Entry("null", (0,), (), nbytes=0, error=UnsupportedError("the dataset has no value at all", path=path))
    count = count_values(shape, path)
    origin = (0,) * len(shape)
    dtype = name_dtype(node)
    entry = Entry(dtype, shape, [Piece(path, origin, shape)], nbytes=count * dataset.id.get_type().get_size())
    if dtype not in DTYPES:
        entry.error = UnsupportedError(f"values of the HDF5 type {dtype} cannot be decoded", path=path)
        return entry
    if dataset.dtype == object:  # Strings of variable length lie elsewhere, so their size is not known.
        entry.nbytes = None
    try:
        if dataset.is_virtual:
            entry.pieces = make_virtual_pieces(links, node, dtype)
        else:
            entry.pieces = [make_piece(links, node, dtype)]
    except FileLimitError:
        raise
    except MissingFilterError as error:
        entry.error = error
    except UnsupportedError as error:
        entry.pieces = [BrokenPiece(path, origin, shape, error)]
    return entry


def _list_checksums(archive: ZipArchive, weights: ByteSource) -> list[Checksum]:
    """Return the CRC of each member. One that cannot be decompressed is left out, since no tensor depends on it."""
    checksums = []
    for member in archive.members.values():
        with suppress(UnsupportedError):
            is_weights = member.name == KERAS_WEIGHTS
            # The pieces read from `weights`, and a job can count their reads towards a checksum only of that source.
            if checksum := checksum_of(member, weights if is_weights else archive.open(member)):
                checksum.affects_tensors = is_weights
                checksums.append(checksum)
    return checksums


def _read_attributes(groups: dict[str, Node]) -> dict[str, Any]:
    """Return the root's attributes by name, and those of other groups as `path@name`."""
    attributes = {}
    for path, group in groups.items():
        prefix = f"{path}@" if path else ""
        with translate_h5py_errors(group.container.source):
            for name, value in group.iter_attributes():
                attributes[prefix + name] = value
    return attributes
