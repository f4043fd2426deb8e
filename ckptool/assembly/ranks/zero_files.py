"""Sorts the files of a DeepSpeed ZeRO save by kind and rank, and checks that they are one save."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import TypeVar

from ckptool.assembly.catalog import Shard
from ckptool.assembly.ranks.rank_files import lost_rank_error, mixed_saves_error, require_one_save
from ckptool.discovery.rank_names import ZeroName
from ckptool.errors import CkptoolError, MissingError, UnsupportedError, short_path
from ckptool.tables.rank_shares import ZeroModel, ZeroPartition

_Share = TypeVar("_Share", ZeroModel, ZeroPartition)


class ZeroFiles:
    """This holds what each rank's model file and optimizer file say, or the reason why they say nothing."""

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
        """This is the model file of the lowest rank that has one."""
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
