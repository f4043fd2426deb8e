"""Joins a save of DeepSpeed's ZeRO into its model, as DeepSpeed's `zero_to_fp32.py` does.

Under stages 1 and 2, the parameters of a group lie end to end, and each rank has one partition of that. Under stage 3
each parameter is padded and cut into equal shares, and a rank's shares lie end to end in its flat buffers.
"""

from __future__ import annotations

import posixpath
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from ckptool import notes
from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.ranks.plain_tensors import join_copies, make_joined_entry, view_flat_run
from ckptool.assembly.ranks.rank_files import (
    lost_rank_error,
    make_catalog,
    mixed_saves_error,
    require_one_save,
    settle_copies,
)
from ckptool.discovery.rank_names import ZeroName
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, short_path
from ckptool.formats.replicas import MIXED_SAVES_HINT
from ckptool.tables.rank_shares import RefusedShare, ZeroModel, ZeroPartition
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

_Share = TypeVar("_Share", ZeroModel, ZeroPartition)

_SizedBuffer: TypeAlias = tuple[Entry | CkptoolError, int]
"""A flat buffer, or the reason why it is lost, with its number of values."""


def join_zero(source: Source, shards: Sequence[Shard]) -> Catalog | None:
    """Return the model that the files of a ZeRO save hold, or None if the shards are something else."""
    ranks = source.list_zero_ranks()
    if not (ranks and any(shard.table and shard.table.rank_share for shard in shards)):
        return None
    for shard in shards:
        if shard.table and isinstance(shard.table.rank_share, RefusedShare):
            raise shard.table.rank_share.error.for_tensor(None)
    if source.join:
        notes.warn(f"{short_path(source.name)}: a ZeRO save says how its ranks fit together, so `join=` is not used")
    files = _ZeroFiles(source.name, shards, ranks)
    model = files.model

    entries = {name: replace(entry, role="weight", storage=name) for name, entry in _join_parameters(files).items()}
    buffer_names = [name for name in model.buffer_names if name in model.module]
    entries |= {name: replace(_join_module_copies(files, name), role="buffer") for name in buffer_names}
    unsaved_names = _add_rest_of_module(entries, files)

    remarks = [f"joined from a DeepSpeed ZeRO save of stage {files.stage} and world size {files.world_size}"]
    if model.omits_frozen and files.stage > 1:
        remarks.append("it was saved with exclude_frozen_parameters, so any frozen weights of the model are absent")
    lost = {}
    if isinstance(files.models[0], CkptoolError):  # Only rank 0 says what the further names are tied to.
        lost = dict.fromkeys(unsaved_names, files.models[0])
    elif not model.omits_frozen:
        lost = dict.fromkeys(unsaved_names, MissingError("DeepSpeed saved no values for it", path=files.model_path))
    catalog = make_catalog(source.name, shards, entries, lost_ranks=files.errors, notes=remarks)
    return replace(settle_copies(catalog), lost=lost)


def _add_rest_of_module(entries: dict[str, Entry], files: _ZeroFiles) -> list[str]:
    """Add the tied names, and what only the model file holds. Return the names for which there are no values."""
    model = files.model
    for name, entry in model.module.items():
        # Stage 1 saves its frozen parameters nowhere else.
        is_placeholder = files.stage == 3 and entry.shape == (0,)
        if name not in entries and name not in model.tied_names and not is_placeholder:
            entries[name] = replace(_join_module_copies(files, name), storage=name)
    for name, first_name in (_find_unrecorded_ties(model) | model.tied_names).items():
        if first_name in entries:
            entries[name] = entries[first_name]
    return [name for name in model.module if name not in entries]


def _find_unrecorded_ties(model: ZeroModel) -> dict[str, str]:
    """Map each name to the trained parameter whose very bytes it has. DeepSpeed before 0.9 records no tied names."""
    trained_names = {name for group in model.parameter_groups for name in group}
    place_of_name = {}
    for name, entry in model.module.items():
        if entry.storage is not None:
            place_of_name[name] = (entry.storage, entry.pieces[0].position, entry.shape)
    trained_at = {place: name for name, place in place_of_name.items() if name in trained_names}
    untrained = {name: place for name, place in place_of_name.items() if name not in trained_names}
    return {name: trained_at[place] for name, place in untrained.items() if place in trained_at}


def _join_module_copies(files: _ZeroFiles, name: str) -> Entry:
    """Return the entry of a tensor that ZeRO does not partition. Under stage 3 each rank's model file has a copy."""
    copies = {path: model.module[name] for path, model in files.model_of_path.items() if name in model.module}
    return join_copies(copies, hint=MIXED_SAVES_HINT)


# The files, sorted by kind and rank and checked to be one save


class _ZeroFiles:
    """What each rank's model file and optimizer file say, or the reason why they say nothing."""

    def __init__(self, path: str, shards: Sequence[Shard], ranks: Mapping[str, ZeroName]) -> None:
        self.path = path
        model_shards, optimizer_shards, has_model_per_rank = _sort_by_kind_and_rank(path, shards, ranks)
        models = _find_shares(shards, ZeroModel)
        partitions = _find_shares(shards, ZeroPartition)
        _require_same_settings(path, models, partitions)
        if not partitions:
            _refuse_universal_checkpoint(path, shards[0])
        if not models:
            raise lost_rank_error(model_shards[0], 0)

        self.model_of_path = models
        self.model_path, self.model = next(iter(models.items()))
        """The model file of the lowest rank that has one."""
        self.partition = next(iter(partitions.values()), None)
        self.world_size = self.model.world_size
        if self.partition and (self.partition.stage == 3) != has_model_per_rank:
            raise mixed_saves_error(path, "its model files and its optimizer files are from different ZeRO stages")
        self.stage = self.partition.stage if self.partition else 3
        self.models = self._list_by_rank(model_shards, models, self.world_size if has_model_per_rank else 1)
        self.partitions = self._list_by_rank(optimizer_shards, partitions, self.world_size)
        if not (self.partition or has_model_per_rank):
            raise self.errors[0]
        self.master_dtype = _find_master_dtype(path, partitions)

    @property
    def errors(self) -> list[CkptoolError]:
        """The error of each file that gave nothing."""
        return [share for share in (*self.models, *self.partitions) if isinstance(share, CkptoolError)]

    def _list_by_rank(
        self, shards: dict[int, Shard], shares: dict[str, _Share], count: int
    ) -> list[_Share | CkptoolError]:
        """Return the share of each of `count` ranks, or the reason why it has none."""
        for rank, shard in shards.items():
            if rank >= count and shard.file.path in shares:
                raise mixed_saves_error(self.path, f"it has {count} ranks, but also {short_path(shard.file.path)}")
        listed: list[_Share | CkptoolError] = []
        for rank in range(count):
            if rank not in shards:
                listed.append(MissingError(f"the file of rank {rank} is missing", path=self.path))
            else:
                listed.append(shares.get(shards[rank].file.path) or lost_rank_error(shards[rank], rank))
        return listed


def _sort_by_kind_and_rank(
    path: str, shards: Sequence[Shard], ranks: Mapping[str, ZeroName]
) -> tuple[dict[int, Shard], dict[int, Shard], bool]:
    """Return the model files and the optimizer files by rank, and whether each rank has its own model file."""
    model_shards: dict[int, Shard] = {}
    optimizer_shards: dict[int, Shard] = {}
    has_model_per_rank = False
    for shard in shards:
        name = ranks[shard.file.path]
        of_kind = model_shards if name.is_model else optimizer_shards
        first = of_kind.setdefault(name.rank or 0, shard)
        if first is not shard:
            files = f"{short_path(first.file.path)} and {short_path(shard.file.path)}"
            raise mixed_saves_error(path, f"its ranks are from different saves: {files}")
        has_model_per_rank |= name.is_model and name.rank is not None
    return model_shards, optimizer_shards, has_model_per_rank


def _find_shares(shards: Sequence[Shard], kind: type[_Share]) -> dict[str, _Share]:
    """Return the shares of one kind, by the paths of their files."""
    shares = {}
    for shard in shards:
        if shard.table and isinstance(shard.table.rank_share, kind):
            shares[shard.file.path] = shard.table.rank_share
    return shares


def _require_same_settings(path: str, models: dict[str, ZeroModel], partitions: dict[str, ZeroPartition]) -> None:
    """Raise if the files differ in their world size, their ZeRO stage, their step or their parameters."""
    shares: dict[str, ZeroModel | ZeroPartition] = {**models, **partitions}
    require_one_save(path, "world sizes", {file: share.world_size for file, share in shares.items()})
    require_one_save(path, "ZeRO stages", {file: share.stage for file, share in partitions.items()})
    require_one_save(path, "steps", {file: share.step for file, share in models.items()})
    require_one_save(path, "steps", {file: share.step for file, share in partitions.items()})
    first_file, first = next(iter(models.items()), ("", None))
    for file, model in models.items():
        if first and model.parameter_groups != first.parameter_groups:
            files = f"{short_path(first_file)} and {short_path(file)}"
            raise mixed_saves_error(path, f"its ranks have different parameters: {files}")


def _find_master_dtype(path: str, partitions: dict[str, ZeroPartition]) -> str:
    """Return the dtype of the master weights, which all the flat buffers must have."""
    dtypes = {}
    for file, partition in partitions.items():
        for number, buffer in enumerate(partition.flat_buffers):
            if buffer.error and not buffer.shape:  # Without its size, no other buffer's place is known.
                raise buffer.error.for_tensor(None)
            dtypes[f"buffer {number} of {short_path(file)}"] = buffer.dtype
    require_one_save(path, "dtypes", dtypes)
    return next(iter(dtypes.values()), "float32")


def _refuse_universal_checkpoint(path: str, shard: Shard) -> None:
    """Raise if the weights are in the folder `zero`, where DeepSpeed's `ds_to_universal.py` puts them."""
    store = shard.file.store
    if store.is_folder(posixpath.join(store.parent(shard.file.path), "zero")):
        hint = "Name the save that it was made from, or one parameter's file, `zero/NAME/fp32.pt`."
        raise UnsupportedError("it is a DeepSpeed universal checkpoint, which is not joined", path=path, hint=hint)


# Where each parameter lies in the flat buffers


def _join_parameters(files: _ZeroFiles) -> dict[str, Entry]:
    """Return the entries of the trained parameters and of the frozen ones."""
    if files.stage == 3:
        return _join_stage_3_parameters(files) | _join_stage_3_frozen(files)
    return _join_parameter_groups(files) | files.model.frozen_fragments


class _FlatValues:
    """Some flat buffers, laid end to end as one."""

    def __init__(self, buffers: Sequence[_SizedBuffer]) -> None:
        self._buffers = [buffer for buffer, _ in buffers]
        self._starts = list(accumulate((size for _, size in buffers), initial=0))
        self.size = self._starts[-1]

    def iter_pieces(self, offset: int, shape: Shape, run: range) -> Iterator[Piece]:
        """Yield the pieces for a run of a tensor's values, which lie here from `offset` on."""
        while run:
            number = bisect_right(self._starts, offset) - 1
            count = min(len(run), self._starts[number + 1] - offset)
            within = offset - self._starts[number]
            yield from view_flat_run(self._buffers[number], offset=within, shape=shape, run=run[:count])
            offset += count
            run = run[count:]


def _join_parameter_groups(files: _ZeroFiles) -> dict[str, Entry]:
    """Return the trained parameters of stage 1 or 2."""
    groups = files.model.parameter_groups
    paddings = [(0,) * len(group) for group in groups]
    if files.partition and files.partition.parameter_paddings is not None:
        paddings = files.partition.parameter_paddings
    buffer_counts = {len(share.flat_buffers) for share in files.partitions if isinstance(share, ZeroPartition)}
    if buffer_counts - {len(groups)} or [len(group) for group in groups] != [len(sizes) for sizes in paddings]:
        raise CorruptError("its model file and its optimizer files have different parameter groups", path=files.path)

    entries = {}
    for number, group in enumerate(groups):
        sizes = [prod(shape) + padding for shape, padding in zip(group.values(), paddings[number], strict=True)]
        values = _concatenate_ranks(files, number, sum(sizes))
        for (name, shape), offset in zip(group.items(), accumulate(sizes, initial=0), strict=False):
            pieces = list(values.iter_pieces(offset, shape, range(prod(shape))))
            entries[name] = make_joined_entry(files.master_dtype, shape, pieces, file=files.model_path)
    return entries


def _concatenate_ranks(files: _ZeroFiles, group: int, needed: int) -> _FlatValues:
    """Return the flat buffers of one group in rank order, and raise unless they hold the `needed` values."""
    padded_size = (
        files.partition.padded_sizes[group] if files.partition else divide_rounding_up(needed, files.world_size)
    )
    buffers: list[_SizedBuffer] = []
    for rank, share in enumerate(files.partitions):
        if isinstance(share, CkptoolError):
            buffers.append((share, min(padded_size, max(0, needed - rank * padded_size))))
        else:
            buffers.append((share.flat_buffers[group], prod(share.flat_buffers[group].shape)))
    values = _FlatValues(buffers)
    # DeepSpeed pads a group to a multiple of twice the number of ranks.
    if not needed <= values.size < needed + 2 * files.world_size:
        raise _wrong_size_error(files.path, found=values.size, needed=needed)
    return values


def _join_stage_3_parameters(files: _ZeroFiles) -> dict[str, Entry]:
    """Return the trained parameters of stage 3."""
    shapes: dict[str, Shape] = {}
    for group in files.model.parameter_groups:
        shapes |= group
    share_sizes = [_size_of_share(shape, files.world_size) for shape in shapes.values()]
    needed = sum(share_sizes)
    ranks = []
    for share in files.partitions:
        if isinstance(share, CkptoolError):
            ranks.append(_FlatValues([(share, needed)]))
        else:
            ranks.append(_FlatValues([(buffer, prod(buffer.shape)) for buffer in share.flat_buffers]))
        if ranks[-1].size != needed:
            raise _wrong_size_error(files.path, found=ranks[-1].size, needed=needed)

    entries = {}
    for (name, shape), offset in zip(shapes.items(), accumulate(share_sizes, initial=0), strict=False):
        pieces = _join_shares(ranks, offset, shape)
        entries[name] = make_joined_entry(files.master_dtype, shape, pieces, file=files.model_path)
    return entries


def _join_stage_3_frozen(files: _ZeroFiles) -> dict[str, Entry]:
    """Return the frozen parameters of stage 3, whose shares are in the ranks' model files."""
    entries = {}
    for name, shape in files.model.frozen_shapes.items():
        size = _size_of_share(shape, files.world_size)
        ranks = []
        dtype = files.model.frozen_fragments[name].dtype if name in files.model.frozen_fragments else "unknown"
        for rank, model in enumerate(files.models):
            fragment = model if isinstance(model, CkptoolError) else model.frozen_fragments.get(name)
            is_misshapen = isinstance(fragment, Entry) and (fragment.dtype, fragment.shape) != (dtype, (size,))
            if fragment is None or is_misshapen:
                fragment = CorruptError(f"the share of rank {rank} is not {size} values of {dtype}", path=files.path)
            ranks.append(_FlatValues([(fragment, size)]))
        entries[name] = make_joined_entry(dtype, shape, _join_shares(ranks, 0, shape), file=files.model_path)
    return entries


def _size_of_share(shape: Shape, world_size: int) -> int:
    return divide_rounding_up(prod(shape), world_size)


def _join_shares(ranks: Sequence[_FlatValues], offset: int, shape: Shape) -> list[Piece]:
    """Return the pieces of a parameter whose share lies at `offset` on each rank. The last shares end in padding."""
    size = _size_of_share(shape, len(ranks))
    all_values = range(prod(shape))
    pieces: list[Piece] = []
    for rank, values in enumerate(ranks):
        pieces += values.iter_pieces(offset, shape, all_values[rank * size : (rank + 1) * size])
    return pieces


def _wrong_size_error(path: str, *, found: int, needed: int) -> CorruptError:
    cause = f"its flat buffers have {found} values where the parameters of its model file need {needed}"
    return CorruptError(cause, path=path, hint="Are the files from one save?")
