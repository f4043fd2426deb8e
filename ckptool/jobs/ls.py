"""`ls` lists what a checkpoint holds, without reading any values."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import Literal

from msgspec import Struct

from ckptool import notes
from ckptool.discovery.model_options import ModelOptions
from ckptool.errors import UsageError, short_path
from ckptool.jobs.grouping import Adder, Grouping
from ckptool.jobs.report import Report, RowOrder, Verdict, abridge_result
from ckptool.jobs.warnings import list_damage, warn_of_unused_excludes
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Match, Selectors
from ckptool.reader.targets import CheckpointLike, Target
from ckptool.tensors.boxes import intersect
from ckptool.tensors.names import Role, natural_order
from ckptool.tensors.selection import Shape, parse_index
from ckptool.text import format_count, format_short_count, format_size


class PieceRow(Struct):
    """The box of a tensor that one file holds, from `start` up to but not including `stop`."""

    file: str
    start: Shape
    stop: Shape


class LsRow(Struct, omit_defaults=True, gc=False):
    """One tensor of a listing, or one group of tensors."""

    name: str
    dtype: str | None
    """None for a group of several dtypes."""
    shape: Shape | None
    """None for a group of several tensors by `depth`."""
    nbytes: int | None
    index: str | None = None
    """The index, if one is given. `shape` and `nbytes` are then the selection's."""
    shares_with: str | None = None
    """The first tensor whose storage this one shares."""
    tensors: int | None = None
    """The number of tensors in a group."""
    elements: int | None = None
    pieces: list[PieceRow] | None = None
    role: Role | None = None
    """None for a group of several roles."""

    __repr__ = abridge_result


class Totals(Struct):
    """The size of a group of tensors."""

    tensors: int
    elements: int
    nbytes: int
    """The bytes of the tensors whose size is known."""

    @classmethod
    def of(cls, rows: Sequence[LsRow]) -> Totals:
        """Add up the rows of a listing."""
        tensors = sum([row.tensors or 1 for row in rows])
        return cls(tensors, count_elements(rows), sum([row.nbytes or 0 for row in rows]))


@notes.kept_in_result
def ls(
    checkpoint: CheckpointLike,
    select: str | Iterable[str] = (),
    *,
    exclude: str | Iterable[str] = (),
    index: str | None = None,
    depth: int | None = None,
    fold: bool = False,
    sort: Literal["name", "size"] = "name",
    top: int | None = None,
    pieces: bool = False,
    role: str | Iterable[str] = (),
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
) -> Report[LsRow]:
    """Return a row for each selected tensor, or with `depth` or `fold` for each group of them.

    A damaged checkpoint lists what it can, and the report's `errors` say what is wrong.
    """
    if sort not in ("name", "size"):
        raise UsageError('sort by "name" or "size"')
    grouping = Grouping(depth, fold)
    if pieces and grouping:
        raise UsageError("`pieces=True` is about single tensors, so it cannot go with `depth=` or `fold=True`")
    order = RowOrder(LsRow, top=top)
    options = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
    opened = Target(checkpoint, options).open()
    opened.catalog()  # Every shard may have notes.
    opened.tell_notes()
    selectors = Selectors.of(select, exclude, index, role)
    rows = _list_tensors(opened, selectors.match(opened), pieces)
    warn_of_unused_excludes(selectors.exclude, opened)
    rows = grouping.apply(rows, _LsAdder())
    if sort == "size":
        rows.sort(key=lambda row: -(row.nbytes or 0))
    report = Report(rows)
    report.errors = list_damage(opened)
    report.outcome = _judge_listing(report)
    return order.apply(report)


def _judge_listing(report: Report[LsRow]) -> Verdict:
    totals = Totals.of(report)
    elements = format_short_count(totals.elements)
    text = f"{format_count(totals.tensors, 'tensor')}, {elements} elements, {format_size(totals.nbytes)}"
    return Verdict.of(f"{text}; the checkpoint is damaged" if report.errors else text, has_error=bool(report.errors))


def _list_tensors(checkpoint: Checkpoint, matches: list[Match], with_pieces: bool) -> list[LsRow]:
    """Return a row for each match. Most come straight from the catalog, since making a `Tensor` for each is slow."""
    catalog = checkpoint.catalog()
    first_sharers = _find_first_sharers(checkpoint)
    roles = catalog.other_roles
    rows = []
    for name, index in matches:
        entry = catalog.entries[name]
        row = LsRow(name, entry.dtype, entry.shape, entry.nbytes, index, role=roles.get(name, "weight"))
        if entry.storage is not None and first_sharers[entry.storage] != name:
            row.shares_with = first_sharers[entry.storage]
        if with_pieces or index is not None or name in catalog.boxes:
            _add_details(row, checkpoint, with_pieces)
        rows.append(row)
    return rows


def _find_first_sharers(checkpoint: Checkpoint) -> dict[Hashable, str]:
    """Return, for each storage that tensors may share, the first of their names in natural order."""
    entries = checkpoint.catalog().entries
    first_sharers: dict[Hashable, str] = {}
    for name in natural_order([name for name, entry in entries.items() if entry.storage is not None]):
        first_sharers.setdefault(entries[name].storage, name)
    return first_sharers


def _add_details(row: LsRow, checkpoint: Checkpoint, with_pieces: bool) -> None:
    """Give the row the shape and size of its selection, and on request the pieces that hold it."""
    tensor = checkpoint[row.name]
    selection = tensor.select(parse_index(row.index or ""))
    row.shape = selection.shape
    row.nbytes = tensor.nbytes
    if row.index is not None and row.nbytes:
        row.nbytes = None if tensor.dtype == "string" else row.nbytes * selection.size // max(1, tensor.size)
    if with_pieces:
        row.pieces = []
        for piece in sorted(tensor.entry.pieces, key=lambda piece: piece.start):
            if row.index is None or intersect(selection.region, piece) is not None:
                stop = tuple(start + size for start, size in zip(piece.start, piece.shape, strict=True))
                row.pieces.append(PieceRow(short_path(piece.file), piece.start, stop))


def count_elements(rows: Iterable[LsRow]) -> int:
    """Return how many values the tensors and groups of these rows have in all."""
    return sum([prod(row.shape or ()) if row.elements is None else row.elements for row in rows])


class _LsAdder(Adder[LsRow]):
    def get_name(self, row: LsRow) -> str:
        return row.name

    def get_layer_key(self, row: LsRow) -> Hashable:
        return row.dtype, row.shape, row.elements

    def add_up(self, name: str, rows: Sequence[LsRow], *, are_repeats: bool) -> LsRow:
        dtypes = {row.dtype for row in rows}
        roles = {row.role for row in rows}
        sizes = [row.nbytes for row in rows if row.nbytes is not None]
        return LsRow(
            name=name,
            dtype=dtypes.pop() if len(dtypes) == 1 else None,
            shape=rows[0].shape if are_repeats or len(rows) == 1 else None,
            nbytes=sum(sizes) if sizes else None,
            tensors=sum(row.tensors or 1 for row in rows),
            elements=count_elements(rows),
            role=roles.pop() if len(roles) == 1 else None,
        )
