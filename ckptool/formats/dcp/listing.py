"""Builds the table of a DCP folder from its `.metadata`, or from the metadata of each rank.

A metadata file is a pickle of torch's `Metadata` class.
"""

from __future__ import annotations

import operator
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import chain
from math import prod
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from ckptool import limits
from ckptool.conventions import STEP_KEYS
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, join_abridged, short_path
from ckptool.formats.dcp.chunks import ByteRange, Chunk, RangeOpener
from ckptool.formats.dcp.folders import DATA_FILE, METADATA, RANK_METADATA, list_rank_files
from ckptool.formats.replicas import MIXED_SAVES_HINT, CopiesDifferError, replicate
from ckptool.formats.torch.listing import CLASSES_KEY, merge_metadata
from ckptool.formats.torch.opening import read_any_table
from ckptool.formats.torch.pieces import get_decoded_dtype
from ckptool.formats.torch.storages import make_unsupported_entry, parse_dtype, parse_shape
from ckptool.formats.torch.walk import walk_pickle
from ckptool.formats.unpickling.pickle_objects import get_attributes, get_kind, get_named_items
from ckptool.formats.unpickling.unpickler import Unpickler
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.store import Store
from ckptool.tables.pickle_globals import (
    PickleGlobals,
    list_dangerous_globals,
    recording_globals,
    warn_of_dangerous_globals,
)
from ckptool.tables.table import BrokenPiece, Entry, Piece, Table, count_values
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape

_MAX_TRANSFORMS = 8
_COMMON_FILE = "common.pt"
_COMMON_ITEM = "common_state/shard_0_1"
"""Megatron saves the step and its `args` in that file or, in later releases, as a list of one dict in this item."""

_USUAL_ARCHIVE_BYTES = range(700, 1750)
"""The archive around the values of a plain tensor takes this much, depending on the release of torch."""
_MAX_SMALL_CHUNK_BYTES = 16 * 1024
"""In a chunk up to this size, a subclass's longer pickle can make up for what its quantized values save."""

_RangeIndex: TypeAlias = dict[tuple[str, Shape | None], ByteRange]
"""Byte ranges by a name and the start of a chunk. An item that is no tensor has None for its start."""

_Box: TypeAlias = tuple[Shape, Shape]
"""The start and the shape of a chunk."""


class _ChunkMetadata(Struct):
    """The box that a chunk covers in its tensor, and the byte range that holds it, if one is recorded."""

    start: Shape
    shape: Shape
    byte_range: ByteRange | None


class _TensorMetadata(NamedTuple):
    """A whole tensor, and the chunks of it that one metadata file knows."""

    dtype: str
    shape: Shape
    chunks: list[_ChunkMetadata]


class _Metadata(Struct):
    """What one metadata file says."""

    tensors: dict[str, _TensorMetadata] = {}
    items: dict[str, ByteRange] = {}
    """The saved values that are no tensors, such as the step."""
    facts: dict[str, str] = {}
    """The version of the format and the id of the save, under the keys that `info` shows."""


def read_table(entry_file: File) -> Table:
    """Return the table of the folder in which `entry_file` lies."""
    folder, name = os.path.split(entry_file.path)
    if name.endswith(".distcp"):
        cause = "the file is missing, and without it the .distcp files have no names or shapes"
        hint = "It is hidden, so `cp *` leaves it behind; and it is written last, so an unfinished save has none."
        raise MissingError(cause, path=posixpath.join(folder, METADATA), hint=hint)
    with recording_globals() as found_globals:
        builder = _TableBuilder(entry_file, found_globals)
        if RANK_METADATA.fullmatch(name):
            builder.add_metadata_of_ranks()
        else:
            builder.add_metadata(entry_file)
        return builder.build()


class _TableBuilder:
    """A builder that merges the metadata files of one folder into a table."""

    def __init__(self, entry_file: File, found_globals: PickleGlobals) -> None:
        self._store = entry_file.store
        self._path = entry_file.path
        self._opener = RangeOpener()
        self._metadata_files: list[File] = []
        self._data_files: dict[str, File] = {}
        self._entries: dict[str, Entry] = {}
        """The entries, still without their pieces."""
        self._pieces: dict[str, dict[_Box, Piece]] = defaultdict(dict)
        """The pieces of each tensor, from the lowest rank that has saved them."""
        self._replicas: dict[str, dict[_Box, list[Chunk]]] = defaultdict(dict)
        """The chunks of other ranks that cover the same boxes."""
        self._items: dict[str, ByteRange] = {}
        self._found_globals = found_globals
        self._facts: dict[str, Any] = {}
        self._rank_errors: list[CkptoolError] = []
        """The errors for ranks whose metadata is missing or damaged."""
        self._step_items: dict[str, list[ByteRange]] = defaultdict(list)
        """Each rank's copy of the items that count the steps."""

    def add_metadata_of_ranks(self) -> None:
        """Add the metadata file of every rank, lowest first, and record the ranks that lack a sound one."""
        folder = os.path.dirname(self._path)
        metadata_names = {}
        last_rank = 0
        for name in list_rank_files(self._store, folder):
            if match := RANK_METADATA.fullmatch(name):
                metadata_names[int(match["rank"])] = name
            elif match := DATA_FILE.fullmatch(name):
                last_rank = max(last_rank, int(match["rank"]))
        for rank in sorted(metadata_names):
            last_rank = max(last_rank, rank)
            try:
                self.add_metadata(self._open_sibling(metadata_names[rank]))
            except CorruptError as error:
                self._rank_errors.append(error)
        missing = [f"__{rank}.metadata" for rank in range(last_rank + 1) if rank not in metadata_names]
        if missing:
            self._rank_errors.append(MissingError(f"missing: {join_abridged(missing)}", path=folder))

    def add_metadata(self, file: File) -> None:
        """Add the tensors and items that one metadata file describes."""
        self._metadata_files.append(file)
        pickled = Unpickler(file, self._found_globals).load()
        metadata = _parse_metadata(file, pickled, self._get_data_file)
        for name, tensor in metadata.tensors.items():
            self._add_tensor(file.path, name, tensor)
        for name, byte_range in metadata.items.items():
            self._items.setdefault(name, byte_range)
            if name.rpartition(".")[2] in STEP_KEYS and name.count(".") <= 1 and "loader" not in name:
                self._step_items[name].append(byte_range)
        self._facts |= metadata.facts

    def build(self) -> Table:
        """Return the table of all that was added."""
        self._require_one_step()
        entries = {name: self._finish_entry(name, entry) for name, entry in self._entries.items()}
        _flag_subclasses(self._store, entries)
        for name, replicas in self._replicas.items():
            entry = entries[name]
            entry.pieces = [replicate([piece, *replicas.get((piece.start, piece.shape), ())]) for piece in entry.pieces]
        data_files = sorted(self._data_files.values(), key=lambda file: file.path)
        return Table(
            format="dcp",
            entries=entries,
            files=self._metadata_files + data_files,
            read_metadata=self._read_metadata,
            problems=self._rank_errors + self._report_short_files(),
            complete=not self._rank_errors,
            has_replicas=len(self._metadata_files) > 1,
            pickle_globals=self._found_globals,
            read_metadata_under=self._read_common_state,
        )

    def _require_one_step(self) -> None:
        """Raise if ranks that each have their own metadata have saved different steps."""
        for name, byte_ranges in self._step_items.items():
            if len(byte_ranges) == 1:
                continue
            steps = self._store.map(self._read_count, byte_ranges)
            file_of_step = {step: item.file for step, item in zip(steps, byte_ranges, strict=True) if step is not None}
            if len(file_of_step) > 1:
                examples = " and ".join(
                    [f"{step} in {short_path(file.path)}" for step, file in file_of_step.items()][:2]
                )
                hint = "Keep the files of each save in a folder of their own."
                cause = f'its ranks are from different steps: "{name}" is {examples}'
                raise CorruptError(cause, path=os.path.dirname(self._path), hint=hint)

    def _read_count(self, item: ByteRange) -> int | None:
        with suppress(CorruptError, MissingError, UnsupportedError):  # `info` and `verify` report these.
            value = self._opener.open_container(item, PickleGlobals(), limits.MAX_PICKLE_BYTES).root
            return value if type(value) is int else None
        return None

    def _open_sibling(self, relative_path: str) -> File:
        return File(self._store, self._store.resolve_reference(self._path, relative_path))

    def _get_data_file(self, relative_path: str) -> File:
        if relative_path not in self._data_files:
            self._data_files[relative_path] = self._open_sibling(relative_path)
        return self._data_files[relative_path]

    def _add_tensor(self, path: str, name: str, tensor: _TensorMetadata) -> None:
        """Add the chunks that the metadata file at `path` gives for a tensor."""
        entry = self._entries.setdefault(name, Entry(tensor.dtype, tensor.shape, pieces=()))
        if entry.dtype != tensor.dtype or entry.shape != tensor.shape:
            both = f"{entry.dtype} {list(entry.shape)}, and {tensor.dtype} {list(tensor.shape)}"
            entry.error = CopiesDifferError(f"the ranks disagree: it is {both}", path=path, hint=MIXED_SAVES_HINT)
            return
        pieces = self._pieces[name]
        for chunk in tensor.chunks:
            if 0 in chunk.shape:
                continue
            box = (chunk.start, chunk.shape)
            if not _lies_inside(chunk, tensor.shape):
                entry.error = CorruptError(f"a chunk at {list(chunk.start)} lies outside its shape", path=path)
                continue
            piece = self._make_piece(path, name, tensor.dtype, chunk)
            first = pieces.get(box)
            if not isinstance(first, Chunk):
                pieces[box] = piece
            elif isinstance(piece, Chunk) and piece.byte_range != first.byte_range:
                self._replicas[name].setdefault(box, []).append(piece)

    def _make_piece(self, path: str, name: str, dtype: str, chunk: _ChunkMetadata) -> Piece:
        if chunk.byte_range is None:
            error = MissingError(f"the metadata has no place for its chunk at {list(chunk.start)}", path=path)
            return BrokenPiece(path, chunk.start, chunk.shape, error)
        return Chunk(
            chunk.byte_range.file.path,
            chunk.start,
            chunk.shape,
            opener=self._opener,
            byte_range=chunk.byte_range,
            tensor_name=name,
            dtype=dtype,
            nbytes=prod(chunk.shape) * DTYPES[dtype].item_bytes if dtype in DTYPES else 0,
        )

    def _finish_entry(self, name: str, entry: Entry) -> Entry:
        """Return `entry` with its pieces and its size."""
        dtype = entry.dtype
        shape = entry.shape
        if dtype not in DTYPES and not entry.error:
            return make_unsupported_entry(self._path, dtype, shape, cause=f"values of dtype {dtype} cannot be decoded")
        pieces = [Piece(self._path, (0,) * len(shape), shape)] if 0 in shape else list(self._pieces[name].values())
        nbytes = sum(prod(piece.shape) for piece in pieces) * DTYPES[dtype].item_bytes if dtype in DTYPES else None
        return Entry(dtype, shape, pieces=pieces, nbytes=nbytes, reads_as=get_decoded_dtype(dtype), error=entry.error)

    def _report_short_files(self) -> list[CkptoolError]:
        """Return an error for each data file that is missing, or ends before its last range does."""
        needed_bytes = dict.fromkeys(self._data_files.values(), 0)
        for item in self._items.values():
            needed_bytes[item.file] = max(needed_bytes[item.file], item.offset + item.length)
        for name, pieces in self._pieces.items():
            for chunk in chain(pieces.values(), *self._replicas.get(name, {}).values()):
                if isinstance(chunk, Chunk):
                    byte_range = chunk.byte_range
                    known_end = needed_bytes[byte_range.file]
                    # The tensors of a safetensors file all have its offset, and lie one after another.
                    start = max(byte_range.offset, known_end) if chunk.is_safetensors else byte_range.offset
                    needed_bytes[byte_range.file] = max(known_end, start + byte_range.length)
        errors = [file.missing_bytes_error(size) for file, size in needed_bytes.items()]
        return [error for error in errors if error]

    def _read_common_state(self, top_keys: Collection[str]) -> dict[str, Any]:
        """Return the plain values under `top_keys` that Megatron has saved for all the ranks. Other saves have none."""
        with suppress(CorruptError, MissingError, UnsupportedError):  # `verify` reports these.
            if item := self._items.get(_COMMON_ITEM):
                container = self._opener.open_container(item, PickleGlobals(), limits.MAX_PICKLE_BYTES)
                leaves = walk_pickle(container, with_tensors=False, with_values=True).iter_leaves()
                return {path.removeprefix(".0."): value for path, value in leaves}
            file = File(self._store, posixpath.join(os.path.dirname(self._path), _COMMON_FILE))
            if file.is_regular and (read_values := read_any_table(file).read_metadata_under):
                return read_values(top_keys)
        return {}

    def _read_metadata(self) -> dict[str, Any]:
        """Read the items that are no tensors, and return their values after the facts about the folder."""
        stored: dict[str, Any] = {}
        for name, byte_range in self._items.items():
            found_globals = PickleGlobals()
            try:
                container = self._opener.open_container(byte_range, found_globals, limits.MAX_PICKLE_BYTES)
                for path, value in walk_pickle(container, with_values=True).iter_leaves():
                    is_tensor = type(value) is Entry
                    stored[name + path] = f"<{value.dtype} tensor {list(value.shape)}>" if is_tensor else value
            except (CorruptError, MissingError, UnsupportedError) as error:
                stored[name] = f"<unreadable: {error.cause}>"
            # Opening the folder did not read the items, and so could not warn of them.
            warn_of_dangerous_globals(byte_range.file.path, list_dangerous_globals(found_globals))
            self._found_globals.merge(found_globals)
        facts = self._facts | {"data_files": len(self._data_files), CLASSES_KEY: sorted(self._found_globals)}
        return merge_metadata(facts=facts, stored=stored)


def _lies_inside(chunk: _ChunkMetadata, shape: Shape) -> bool:
    if not len(chunk.start) == len(chunk.shape) == len(shape):
        return False
    stop = map(operator.add, chunk.start, chunk.shape)
    return all(map(operator.le, stop, shape))


def _parse_metadata(file: File, pickled: Any, get_data_file: Callable[[str], File]) -> _Metadata:
    """Parse the unpickled content of `file`. `get_data_file` gives the file to which a relative path refers."""
    root = get_attributes(pickled)
    metadata = _Metadata()
    with translate_parser_errors(file.path, "metadata", TypeError, AttributeError):
        ranges = _parse_ranges(root["storage_data"], get_data_file)
        descriptions = root["state_dict_metadata"].named_items
        limits.require_within(len(descriptions), limits.MAX_TENSORS, "tensors", file.path)
        chunk_count = 0
        for name, description in descriptions.items():
            if get_kind(description).endswith(".BytesStorageMetadata"):
                if (name, None) in ranges:
                    metadata.items[name] = ranges[name, None]
                continue
            attributes = get_attributes(description)
            # Many tensors could share one long list of chunks, and so multiply the work.
            chunk_count += len(attributes["chunks"])
            if chunk_count > file.size:
                raise ValueError("it lists more chunks than it could describe")
            metadata.tensors[name] = _parse_tensor(file.path, name, attributes, ranges)

    save_id = get_attributes(root.get("storage_meta")).get("save_id")
    for key, value in (("dcp_version", root.get("version")), ("dcp_save_id", save_id)):
        if type(value) is str:
            metadata.facts[key] = value
    return metadata


def _parse_ranges(storage_data: Any, get_data_file: Callable[[str], File]) -> _RangeIndex:
    """Parse the dict from each `MetadataIndex` to its `_StorageInfo`."""
    ranges: _RangeIndex = {}
    for key, value in storage_data.iter_items():
        index = get_attributes(key)
        location = get_attributes(value)
        name = index["fqn"]
        relative_path, offset, length = location["relative_path"], location["offset"], location["length"]
        has_range = type(offset) is int and type(length) is int and offset >= 0 and length >= 0
        if not has_range or type(name) is not str or type(relative_path) is not str:
            raise ValueError("the place of a chunk is not a range of a file")
        transforms = _parse_transforms(location.get("transform_descriptors"))
        start = None if index.get("offset") is None else parse_shape(index["offset"])
        ranges[name, start] = ByteRange(get_data_file(relative_path), offset, length, transforms)
    return ranges


def _parse_transforms(descriptors: Any) -> tuple[str, ...]:
    if not descriptors:
        return ()
    transforms = tuple(descriptors[:_MAX_TRANSFORMS])
    if not all(type(transform) is str for transform in transforms):
        raise ValueError("a transform has no name")
    return transforms


def _parse_tensor(path: str, name: str, attributes: dict[str, Any], ranges: _RangeIndex) -> _TensorMetadata:
    """Parse the attributes of a `TensorStorageMetadata`."""
    # Newer releases of torch pickle the properties as a tuple, and older ones as a dict.
    properties = attributes["properties"].state
    dtype = parse_dtype(properties[0] if type(properties) is tuple else get_named_items(properties)["dtype"])
    shape = parse_shape(attributes["size"])
    count_values(shape, path, name)
    chunks = []
    for chunk in attributes["chunks"]:
        box = get_attributes(chunk)
        start = parse_shape(box["offsets"])
        chunks.append(_ChunkMetadata(start, parse_shape(box["sizes"]), ranges.get((name, start))))
    return _TensorMetadata(dtype, shape, chunks)


def _flag_subclasses(store: Store, entries: dict[str, Entry]) -> None:
    """Give an `UnsupportedError` to each tensor of a subclass, such as torchao's, whose values cannot be decoded.

    The metadata describes them as plain tensors. Only a chunk itself tells, and a listing should open as few as it can,
    so this opens the chunks whose length does not fit their values.
    """
    unusual = []
    small = []
    for entry in entries.values():
        chunk = entry.pieces[0] if entry.pieces else None
        # A compressed chunk would have to be read whole.
        if entry.error or not isinstance(chunk, Chunk) or chunk.is_safetensors or chunk.byte_range.transforms:
            continue
        if chunk.byte_range.length - chunk.nbytes not in _USUAL_ARCHIVE_BYTES:
            unusual.append(chunk)
        elif chunk.nbytes <= _MAX_SMALL_CHUNK_BYTES:
            small.append(chunk)
    if _flag_tensors_of(store, entries, unusual):
        _flag_tensors_of(store, entries, small)


def _flag_tensors_of(store: Store, entries: dict[str, Entry], chunks: list[Chunk]) -> bool:
    """Open `chunks`, set the errors of their tensors, and return whether there was any."""
    errors = store.map(Chunk.find_decoding_error, chunks)
    for chunk, error in zip(chunks, errors, strict=True):
        entries[chunk.tensor_name].error = error
    return any(errors)
