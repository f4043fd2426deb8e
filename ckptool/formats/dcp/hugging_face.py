"""Reads the folder of `HuggingFaceStorageWriter(save_distributed=True)`, which has safetensors files and no metadata.

Each file says where its chunks start. A tensor's shape is known only from how far its chunks reach.
"""

from __future__ import annotations

import os
from collections import defaultdict
from math import prod
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ckptool.errors import CkptoolError, CorruptError, MissingError, join_abridged
from ckptool.formats import safetensors
from ckptool.formats.dcp.folders import HUGGING_FACE_FILE
from ckptool.formats.replicas import replicate
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tables.table import Entry, Table, count_values
from ckptool.tensors.selection import Shape

_SHARDING_KEY = "DCP_SHARDING_INFO"


class _ShardingInfo(msgspec.Struct):
    """What the safetensors metadata says of one chunk in the file."""

    saved_offsets: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


class _Box(NamedTuple):
    """The part of a tensor that one chunk covers."""

    start: Shape
    shape: Shape


def read_chunk_starts(path: str, table: Table) -> dict[str, Shape]:
    """Return where each chunk of a safetensors file starts in its tensor, by the tensor's name."""
    starts = {}
    with translate_parser_errors(path, _SHARDING_KEY, msgspec.MsgspecError, TypeError):
        sharding = msgspec.json.decode(table.read_metadata()[_SHARDING_KEY], type=dict[str, _ShardingInfo])
        for name, entry in table.entries.items():
            starts[name] = sharding[name].saved_offsets
            if len(starts[name]) != len(entry.shape):
                raise ValueError("an offset does not fit its tensor's shape")
    return starts


def read_table(entry_file: File) -> Table:
    """Return one table for the files of all ranks in the folder of `entry_file`."""
    store = entry_file.store
    folder = os.path.dirname(entry_file.path)
    files = []
    ranks = set()
    count_of_shard: dict[str, int] = {}
    chunks_of_tensor: dict[str, dict[_Box, list[Entry]]] = defaultdict(dict)
    shard_of_tensor: dict[str, str] = {}
    error_of_shard: dict[str, CkptoolError] = {}
    problems: list[CkptoolError] = []
    metadata: dict[str, Any] = {}
    for file_name in store.list_folder(folder):
        match = HUGGING_FACE_FILE.fullmatch(file_name)
        if not match:
            continue
        file = File(store, store.resolve_reference(entry_file.path, file_name))
        files.append(file)
        ranks.add(int(match["rank"]))
        count_of_shard[match["shard"]] = int(match["count"])
        try:
            table = safetensors.read_table(file)
            starts = read_chunk_starts(file.path, table)
        except CorruptError as error:
            problems.append(error_of_shard.setdefault(match["shard"], error))
            continue
        problems += table.problems
        metadata = table.read_metadata() | metadata
        for name, chunk in table.entries.items():
            chunks_of_tensor[name].setdefault(_Box(starts[name], chunk.shape), []).append(chunk)
            shard_of_tensor[name] = match["shard"]

    entries = {name: _join_chunks(folder, name, chunks) for name, chunks in chunks_of_tensor.items()}
    for name, entry in entries.items():
        # A file that did not open may have held the far end of the tensor, so not even its shape is certain.
        if not entry.error:
            entry.error = error_of_shard.get(shard_of_tensor[name])
    missing = _report_missing_ranks(folder, ranks, entries)
    if len(count_of_shard) < (count := max(count_of_shard.values())):
        cause = f"files are missing: there are those of {len(count_of_shard)} of its {count} shards"
        missing.append(MissingError(cause, path=folder))
    metadata.pop(_SHARDING_KEY, None)
    metadata["ranks"] = len(ranks)
    note = f"no file records the shapes: they are right only if the save had no more than these {len(ranks)} ranks"
    return Table(
        format="dcp",
        entries=entries,
        files=files,
        read_metadata=lambda: metadata,
        problems=missing + problems,
        complete=not error_of_shard and not missing,
        notes=[note],
        has_replicas=True,
    )


def _join_chunks(folder: str, name: str, chunks: dict[_Box, list[Entry]]) -> Entry:
    """Return the entry of the smallest tensor that holds all of `chunks`, which has the ranks' copies of each box."""
    first_box, (first, *_) = next(iter(chunks.items()))
    all_chunks = [chunk for copies in chunks.values() for chunk in copies]
    if any(chunk.dtype != first.dtype or len(chunk.shape) != len(first.shape) for chunk in all_chunks):
        return replace(first, error=CorruptError("the ranks disagree on its dtype or number of axes", path=folder))
    boxes = [box for box in chunks if 0 not in box.shape]
    if not boxes:  # The tensor is empty.
        boxes = [first_box]
    shape = (0,) * len(first.shape)
    pieces = []
    for box in boxes:
        shape = tuple(max(end, start + size) for end, start, size in zip(shape, box.start, box.shape, strict=True))
        if copies := [replace(piece, start=box.start) for chunk in chunks[box] for piece in chunk.pieces]:
            pieces.append(replicate(copies))
    count_values(shape, folder, name)
    nbytes = sum(copies[0].nbytes or 0 for copies in chunks.values())
    error = next((copies[0].error for copies in chunks.values() if copies[0].error), None)
    return Entry(first.dtype, shape, pieces=pieces, nbytes=nbytes, error=error)


def _report_missing_ranks(folder: str, ranks: set[int], entries: dict[str, Entry]) -> list[CkptoolError]:
    """Return an error that names the ranks without a file, but only if some tensor has a gap.

    A rank with nothing to save writes no file, so a skipped number alone proves nothing.
    """
    missing = [f"shard-{rank:05}-*" for rank in range(1, max(ranks, default=0)) if rank not in ranks]
    if missing and any(_has_gap(entry) for entry in entries.values()):
        return [MissingError(f"files are missing: {join_abridged(missing)}", path=folder)]
    return []


def _has_gap(entry: Entry) -> bool:
    return sum(prod(piece.shape) for piece in entry.pieces) < prod(entry.shape)
