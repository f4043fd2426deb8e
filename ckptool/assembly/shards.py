"""Merges the tables of a checkpoint's shards, and checks that the pieces of each tensor fill it exactly once.

A shard that failed to open costs only the tensors in it, and an overlap or a gap only the tensor that has it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import TypeAlias

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.errors import CkptoolError, CorruptError, MissingError, UsageError, short_path
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.boxes import BoxIndex, format_box

_HeldEntry: TypeAlias = tuple[str, Entry]
"""The path of a shard, and that shard's entry for some tensor."""


class _ShardsDisagreeError(CorruptError):
    """A tensor to which two shards give different dtypes or shapes."""


def merge_shards(
    path: str, shards: Sequence[Shard], shard_of_tensor: Mapping[str, str], *, trust_index: bool
) -> Catalog:
    """Return the catalog of `shards`, where `shard_of_tensor` is what their index says, if they have one.

    A tensor that several shards hold gets the pieces of all. With `trust_index`, it comes from the shard that the
    index names instead.
    """
    entries = _merge_entries(shards, shard_of_tensor if trust_index else {})
    damage = _find_incomplete_shards(shards)
    lost = _find_lost_tensors(shards, entries, shard_of_tensor, damage)
    problems = [problem for shard in shards for problem in shard.problems]
    problems += sorted((error for error in lost.values() if error.tensor), key=str)
    # The index gives the names of the tensors in its shards, so only the other shards can hide unknown ones.
    indexed_shards = set(shard_of_tensor.values()) if damage else set()
    listing_error = next((error for shard, error in damage.items() if shard not in indexed_shards), None)
    return Catalog(path=path, shards=shards, entries=entries, problems=problems, lost=lost, listing_error=listing_error)


def check_coverage(catalog: Catalog, *, is_from_pattern: bool) -> Catalog:
    """Return the catalog with an index of each partitioned tensor's pieces, and with errors for overlaps and gaps.

    If the shards are just the matches of a pattern, a conflict between two of them means that they are several
    checkpoints. That raises a `UsageError`.
    """
    if any(table.has_replicas for table in catalog.tables):
        from ckptool.assembly.ranks.rank_files import refuse_mixed_saves, settle_copies

        catalog = refuse_mixed_saves(settle_copies(catalog))
    boxes: dict[str, BoxIndex[Piece]] = {}
    gaps: list[CkptoolError] = []
    overlapping: dict[str, Entry] = {}
    for name, entry in catalog.entries.items():
        if len(entry.pieces) == 1 and entry.pieces[0].shape == entry.shape:
            continue
        if is_from_pattern and isinstance(entry.error, _ShardsDisagreeError):
            raise _not_one_checkpoint_error(catalog.path, name, entry.error.cause)
        if isinstance(entry.error, CorruptError):
            continue
        boxes[name] = BoxIndex(entry.pieces)
        if overlap := boxes[name].find_overlap():
            places = [f"{format_box(piece)} in {short_path(piece.file)}" for piece in overlap]
            cause = f"stored slices overlap: {' and '.join(places)}"
            if is_from_pattern and overlap[0].file != overlap[1].file:
                raise _not_one_checkpoint_error(catalog.path, name, cause)
            overlapping[name] = replace(entry, error=CorruptError(cause, path=catalog.path))
        elif missing := _count_missing_values(entry):
            cause = f"its stored slices leave a gap: {missing} of its values are missing"
            gaps.append(MissingError(cause, path=catalog.path, tensor=name))
    entries = catalog.entries | overlapping if overlapping else catalog.entries
    return replace(catalog, entries=entries, boxes=boxes, gaps=gaps)


def _merge_entries(shards: Sequence[Shard], shard_of_tensor: Mapping[str, str]) -> dict[str, Entry]:
    tables = [(shard.file.path, shard.table) for shard in shards if shard.table]
    entries: dict[str, Entry] = {}
    repeated_names: set[str] = set()
    for _, table in tables:
        repeated_names |= table.entries.keys() & entries.keys()
        entries.update(table.entries)

    held_by_name: dict[str, list[_HeldEntry]] = defaultdict(list)
    for path, table in tables:
        for name in table.entries.keys() & repeated_names:
            held_by_name[name].append((path, table.entries[name]))
    for name, held in held_by_name.items():
        indexed = [entry for path, entry in held if path == shard_of_tensor.get(name)]
        entries[name] = indexed[0] if indexed else _join_entries(held)
    return entries


def _join_entries(held: Sequence[_HeldEntry]) -> Entry:
    """Return one entry with the pieces that all these shards hold of a tensor."""
    first_path, first = held[0]
    for path, entry in held:
        if (entry.dtype, entry.shape) != (first.dtype, first.shape):
            cause = (
                f"the shards disagree: it is {first.dtype} {list(first.shape)} in {short_path(first_path)}, "
                f"but {entry.dtype} {list(entry.shape)} in {short_path(path)}"
            )
            return replace(first, pieces=(), error=_ShardsDisagreeError(cause))
    entries = [entry for _, entry in held]
    sizes = [entry.nbytes for entry in entries if entry.nbytes is not None]
    return replace(
        first,
        pieces=[piece for entry in entries for piece in entry.pieces],
        nbytes=sum(sizes) if len(sizes) == len(entries) else None,
        error=next((entry.error for entry in entries if entry.error), None),
        storage=None,
    )


def _find_incomplete_shards(shards: Sequence[Shard]) -> dict[str, CkptoolError | None]:
    """Return the first problem of each shard that may hold tensors which its table does not list."""
    incomplete = [shard for shard in shards if not (shard.table and shard.table.complete)]
    return {shard.file.path: next(iter(shard.problems), None) for shard in incomplete}


def _find_lost_tensors(
    shards: Sequence[Shard],
    entries: Mapping[str, Entry],
    shard_of_tensor: Mapping[str, str],
    damage: Mapping[str, CkptoolError | None],
) -> dict[str, CkptoolError]:
    """Return the tensors that the index puts in one of `shards` but that no shard gave, each with the reason."""
    opened_paths = {shard.file.path for shard in shards}
    lost = {}
    for name, path in shard_of_tensor.items():
        if path not in opened_paths or name in entries:
            continue
        cause = "the index puts it in this file, but it is missing from it"
        lost[name] = damage.get(path) or MissingError(cause, path=path, tensor=name)
    return lost


def _count_missing_values(entry: Entry) -> int:
    if entry.error and not entry.pieces:  # Its values are refused, which is no gap.
        return 0
    return max(0, prod(entry.shape) - sum(prod(piece.shape) for piece in entry.pieces))


def _not_one_checkpoint_error(path: str, name: str, cause: str) -> UsageError:
    hint = "The pattern matches several checkpoints, not the shards of one. Name one of them."
    return UsageError(cause, path=path, tensor=name, hint=hint)
