"""Checks that the pieces of each tensor fill it exactly once. A fault costs only the tensor that has it."""

from __future__ import annotations

from math import prod

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.shards import ShardsDisagreeError
from ckptool.errors import CkptoolError, CorruptError, MissingError, UsageError, short_path
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.boxes import BoxIndex, format_box


def check_coverage(catalog: Catalog, *, is_from_pattern: bool) -> Catalog:
    """Return the catalog with an index of each partitioned tensor's pieces, and with errors for overlaps and gaps.

    If the shards are just the matches of a pattern, a conflict between two of them means that they are several
    checkpoints. That raises a `UsageError`.
    """
    if any(table.has_replicas for table in catalog.tables):
        from ckptool.assembly.ranks.copies import refuse_mixed_saves, settle_copies

        catalog = refuse_mixed_saves(settle_copies(catalog))
    boxes: dict[str, BoxIndex[Piece]] = {}
    gaps: list[CkptoolError] = []
    overlapping: dict[str, Entry] = {}
    for name, entry in catalog.entries.items():
        if len(entry.pieces) == 1 and entry.pieces[0].shape == entry.shape:
            continue
        if is_from_pattern and isinstance(entry.error, ShardsDisagreeError):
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


def _count_missing_values(entry: Entry) -> int:
    if entry.error and not entry.pieces:  # Its values are refused, which is no gap.
        return 0
    return max(0, prod(entry.shape) - sum(prod(piece.shape) for piece in entry.pieces))


def _not_one_checkpoint_error(path: str, name: str, cause: str) -> UsageError:
    hint = "The pattern matches several checkpoints, not the shards of one. Name one of them."
    return UsageError(cause, path=path, tensor=name, hint=hint)
