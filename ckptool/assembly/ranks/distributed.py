"""Joins the ranks' files of tensors that record their own layout, as DTensors and ShardedTensors do."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from operator import mul
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.ranks.plain_tensors import (
    PlainTensorJoiner,
    find_disagreement,
    identify_storage,
    make_broken_piece,
    make_joined_entry,
)
from ckptool.assembly.ranks.rank_files import (
    lost_rank_error,
    make_catalog,
    mixed_saves_error,
    refuse_mixed_saves,
    require_one_save,
    require_one_step,
    settle_copies,
)
from ckptool.assembly.views import slice_piece
from ckptool.discovery.source import Source
from ckptool.errors import (
    CkptoolError,
    CorruptError,
    MissingError,
    UnsupportedError,
    UsageError,
    join_abridged,
    short_path,
)
from ckptool.formats.replicas import replicate
from ckptool.tables.rank_shares import DistributedTensors, ListedLayout, MeshLayout, Split
from ckptool.tables.table import Entry, Piece, Table
from ckptool.tensors.selection import Region, Shape, region_shape
from ckptool.tensors.tiling import divide_rounding_up

_Indices: TypeAlias = list[list[range]]
"""For each axis, the runs of indices that a shard holds end to end. Only a strided split gives more than one."""


class _Rank(NamedTuple):
    """A rank whose file opened."""

    path: str
    table: Table
    share: DistributedTensors


def join_distributed_tensors(source: Source, shards: Sequence[Shard]) -> Catalog | None:
    """Return the whole tensors of the ranks, or None if the shards hold no tensors that record their layout."""
    ranks = []
    lost_ranks = {}
    for position, shard in enumerate(shards):
        if shard.table and isinstance(shard.table.rank_share, DistributedTensors):
            ranks.append(_Rank(shard.file.path, shard.table, shard.table.rank_share))
        else:
            lost_ranks[position] = lost_rank_error(shard, position)
    if not _are_ranks_of_one_save(source, ranks):
        return None
    _require_one_world(source.name, ranks)
    require_one_step(source.name, shards)
    if not source.has_ranks:  # The names of the files gave no order.
        ranks.sort(key=lambda rank: rank.share.rank or 0)
        lost_ranks = _find_unmatched_ranks(source.name, ranks, shards)

    joiner = _DistributedJoiner(source.name, lost_ranks)
    holders: dict[str, list[_Rank]] = {}
    for rank in ranks:
        for name in rank.share.tensors:
            holders.setdefault(name, []).append(rank)
    entries = {name: joiner.join(name, holders[name]) for name in holders}
    plain_tables = {rank.path: _select_plain_tensors(rank, entries) for rank in ranks}
    plain = PlainTensorJoiner(source, plain_tables, lost_rank=next(iter(lost_ranks.values()), None))
    entries |= plain.join()

    notes = [f"joined from {len(ranks) + len(lost_ranks)} ranks"]
    catalog = make_catalog(source.name, shards, entries, lost_ranks=list(lost_ranks.values()), notes=notes)
    catalog = settle_copies(catalog, maybe_split=plain.maybe_split)
    if not source.join:  # With rules, copies that differ are most likely parts whose rule is still to come.
        catalog = refuse_mixed_saves(catalog)
    # The stages of a pipeline each have their own tensors, so a lost one may take names with it.
    have_same_names = all(rank.share.spans_all_ranks and len(rank.share.tensors) == len(holders) for rank in ranks)
    listing_error = None if have_same_names else next(iter(lost_ranks.values()), None)
    return replace(catalog, lost=plain.lost, listing_error=listing_error)


def _select_plain_tensors(rank: _Rank, joined: Container[str]) -> dict[str, Entry]:
    """Return the entries of a rank that are neither `joined` nor the insides of a distributed tensor."""
    entries = rank.table.entries
    return {name: entries[name] for name in entries if name not in joined and name not in rank.share.inner_names}


def _are_ranks_of_one_save(source: Source, ranks: Sequence[_Rank]) -> bool:
    """Return whether to join the files. Those that discovery did not find as ranks may be the shards of one rank."""
    if source.has_ranks:
        return bool(ranks)
    return not source.indexes and len({rank.share.rank for rank in ranks}) > 1


def _require_one_world(path: str, ranks: Sequence[_Rank]) -> None:
    """Raise if the files record different numbers of ranks, or two of them are the same rank's."""
    sizes = {rank.path: rank.share.world_size for rank in ranks if rank.share.spans_all_ranks}
    if len(sizes) == len(ranks):
        require_one_save(path, "world sizes", sizes)
    file_of_rank: dict[int | None, str] = {}
    for rank in ranks:
        first = file_of_rank.setdefault(rank.share.rank, rank.path)
        if rank.share.rank is not None and first != rank.path:
            cause = f"{short_path(first)} and {short_path(rank.path)} are both the file of rank {rank.share.rank}"
            raise UsageError(cause, path=path, hint="They are from several checkpoints. Name one of them.")


def _find_unmatched_ranks(path: str, ranks: Sequence[_Rank], shards: Sequence[Shard]) -> dict[int, CkptoolError]:
    """Return an error for each rank that none of the files is. That of a file which did not open says the most."""
    absent = set(range(max(rank.share.world_size for rank in ranks))) - {rank.share.rank for rank in ranks}
    errors = (shard.error for shard in shards if shard.error)
    return {
        rank: next(errors, MissingError(f"the file of rank {rank} is missing", path=path)) for rank in sorted(absent)
    }


class _DistributedJoiner:
    """A joiner of the local shards that the ranks have of a tensor."""

    def __init__(self, path: str, lost_ranks: dict[int, CkptoolError]) -> None:
        self._path = path
        self._lost_shard_error = _lost_shard_error(path, lost_ranks)

    def join(self, name: str, ranks: Sequence[_Rank]) -> Entry:
        """Return the entry of the tensor called `name`, which each of `ranks` has a part of."""
        whole = ranks[0].table.entries[name]
        parts = [rank.share.tensors[name] for rank in ranks]
        error = next((part.error for part in parts if part.error), None)
        if whole.dtype == "unknown":
            error = whole.error
        if error is None:
            self._require_one_layout(name, ranks)
        copies: dict[Shape, list[Entry]] = {}
        for part in parts:
            for key, local in part.shards.items():
                copies.setdefault(key, []).append(local)
                if isinstance(local.error, UnsupportedError):
                    error = error or local.error
        error = error or find_disagreement({rank.path: rank.table.entries[name] for rank in ranks})
        layout = parts[0].layout
        if error or layout is None:
            return Entry(whole.dtype, whole.shape, pieces=(), error=error, role=whole.role)

        pieces: list[Piece] = []
        for key, runs in _list_fitting_shards(layout, whole.shape, copies):
            pieces += self._place_shard(whole.dtype, runs, copies.get(key, []))
        entry = make_joined_entry(whole.dtype, whole.shape, pieces, file=ranks[0].path)
        storage = identify_storage([held[0] for held in copies.values()])
        return replace(entry, role=whole.role, storage=storage)

    def _require_one_layout(self, name: str, ranks: Sequence[_Rank]) -> None:
        first = ranks[0]
        for rank in ranks:
            is_same_shape = rank.table.entries[name].shape == first.table.entries[name].shape
            if is_same_shape and rank.share.tensors[name].layout != first.share.tensors[name].layout:
                files = f"{short_path(first.path)} and {short_path(rank.path)}"
                cause = f'its ranks are from different world sizes or meshes: {files} cut "{name}" differently'
                raise mixed_saves_error(self._path, cause)

    def _place_shard(self, dtype: str, runs: _Indices, copies: Sequence[Entry]) -> Iterator[Piece]:
        """Yield a piece for each box of one shard, which some ranks hold `copies` of."""
        shape = _measure_shard(runs)
        error = None if copies else self._lost_shard_error
        for copy in copies:
            if not copy.error and (copy.dtype, copy.shape) != (dtype, shape):
                cause = f"a shard is {copy.dtype} {list(copy.shape)}, but its layout makes it {dtype} {list(shape)}"
                error = CorruptError(cause, path=copy.pieces[0].file)
        for start, box in _iter_boxes(runs):
            if error:
                yield make_broken_piece(error, start, tuple(len(axis) for axis in box))
            else:
                yield replicate([_place_box(copy, box, start) for copy in copies])


def _place_box(shard: Entry, box: Region, start: Shape) -> Piece:
    """Return a box of a stored shard as a piece that lies at `start`."""
    if len(shard.pieces) == 1 and not shard.error:
        return slice_piece(shard.pieces[0], box, start=start)
    error = shard.error or UnsupportedError("a rank's share of it is stored in slices", path=shard.pieces[0].file)
    return make_broken_piece(error, start, region_shape(box))


def _list_fitting_shards(
    layout: MeshLayout | ListedLayout, shape: Shape, copies: dict[Shape, list[Entry]]
) -> list[tuple[Shape, _Indices]]:
    """Return the shards as `fully_shard` cuts them, unless the stored shapes show that `distribute_tensor` did.

    Both record the same `_StridedShard`. Where they place a row differently, they also give a shard another length.
    """
    shards = _list_shards(layout, shape, as_fully_shard=True)
    shapes = {key: _measure_shard(runs) for key, runs in shards}
    stored_shapes = {key: held[0].shape for key, held in copies.items() if not held[0].error}
    if all(stored == shapes[key] if key in shapes else 0 in stored for key, stored in stored_shapes.items()):
        return shards
    return _list_shards(layout, shape, as_fully_shard=False)


def _iter_boxes(runs: _Indices) -> Iterator[tuple[Shape, Region]]:
    """Yield each box of a shard: where it starts in the whole tensor, and where it lies in the shard."""
    axes = []
    for axis in runs:
        places = []
        offset = 0
        for run in axis:
            places.append((run.start, range(offset, offset + len(run))))
            offset += len(run)
        axes.append(places)
    for places_of_box in product(*axes):
        yield tuple(start for start, _ in places_of_box), tuple(local for _, local in places_of_box)


def _lost_shard_error(path: str, lost_ranks: dict[int, CkptoolError]) -> CkptoolError:
    """Return the error for a shard that no file holds."""
    if len(lost_ranks) == 1:
        return next(iter(lost_ranks.values()))
    if not lost_ranks:
        return MissingError("a shard of it is missing from every rank's file", path=path)
    numbers = join_abridged([f"rank {rank}" for rank in lost_ranks])
    return MissingError(f"the files of several ranks are missing or damaged: {numbers}", path=path)


# Which indices of a tensor each shard holds


@lru_cache(maxsize=64)  # The layers of a model repeat a few shapes.
def _list_shards(
    layout: MeshLayout | ListedLayout, shape: Shape, *, as_fully_shard: bool
) -> list[tuple[Shape, _Indices]]:
    """Return the key and the indices of each shard that is not empty.

    With `as_fully_shard`, a strided split cuts what the splits after it have left to a rank, and does not come first.
    """
    shards = []
    if isinstance(layout, ListedLayout):
        for start, sizes in layout.boxes:
            if 0 not in sizes:
                shards.append((start, [[range(first, first + size)] for first, size in zip(start, sizes, strict=True)]))
    elif 0 not in shape:
        cuts = _nest_strided_splits(layout.splits) if as_fully_shard else list(enumerate(layout.splits))
        for chunk_numbers in product(*(range(split.chunk_count) for split in layout.splits)):
            runs = [[range(size)] for size in shape]
            for position, split in cuts:
                runs[split.axis] = _take_split(runs[split.axis], split, chunk_numbers[position])
            if all(runs):
                shards.append((chunk_numbers, runs))
    return shards


def _measure_shard(runs: _Indices) -> Shape:
    """Return the shape in which a shard is stored."""
    return tuple(sum(len(run) for run in axis) for axis in runs)


def _nest_strided_splits(splits: tuple[Split, ...]) -> list[tuple[int, Split]]:
    """Return the splits with their positions, with each strided one as a plain one after those that make its factor."""
    cuts: list[tuple[int, Split]] = []
    for position, split in reversed(list(enumerate(splits))):
        factors = [other.chunk_count if other.axis == split.axis else 1 for _, other in cuts]
        part_counts = list(accumulate(factors, mul, initial=1))
        if split.split_factor not in part_counts:  # No split made its parts, as with the parts of a fused weight.
            return list(enumerate(splits))
        cuts.insert(part_counts.index(split.split_factor), (position, split._replace(split_factor=1)))
    return cuts


def _take_split(runs: list[range], split: Split, number: int) -> list[range]:
    """Return the indices that chunk `number` of a split takes from `runs`."""
    positions = range(sum(len(run) for run in runs))
    taken: list[range] = []
    for part in range(min(split.split_factor, len(positions))):
        chunk = _take_chunk(_take_chunk(positions, split.split_factor, part), split.chunk_count, number)
        offset = 0
        for run in runs:
            if indices := run[max(0, chunk.start - offset) : max(0, chunk.stop - offset)]:
                taken.append(indices)
            offset += len(run)
    return taken


def _take_chunk(positions: range, count: int, number: int) -> range:
    """Cut as `torch.chunk` does: the chunks have one size, except that the last ones may be shorter or empty."""
    size = divide_rounding_up(len(positions), count)
    return positions[number * size : (number + 1) * size]
