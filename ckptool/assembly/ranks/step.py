"""Joins the ranks of a distributed save, by the first layout that recognises them, or else by the rules of `join=`."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.ranks.distributed import join_distributed_tensors
from ckptool.assembly.ranks.layers import join_layers
from ckptool.assembly.ranks.megatron import join_megatron
from ckptool.assembly.ranks.plain_tensors import PlainTensorJoiner
from ckptool.assembly.ranks.rank_files import lost_rank_error, make_catalog, require_one_step, settle_copies
from ckptool.assembly.ranks.zero import join_zero
from ckptool.discovery.rank_names import PIPELINE_HINT, are_pipeline_stages
from ckptool.discovery.source import Source
from ckptool.errors import CorruptError, MissingError, UnsupportedError, UsageError
from ckptool.formats import registry
from ckptool.tables.rank_shares import MegatronRank
from ckptool.tables.table import Table

_RANK_COUNT_KEYS = ("args.tensor_model_parallel_size", "mp_world_size")
"""Megatron and DeepSpeed record the number of tensor-parallel ranks under these keys."""


def join_ranks(source: Source, shards: Sequence[Shard]) -> Catalog | None:
    """Return the tensors that the ranks in `shards` hold together, or None if the shards are no ranks."""
    if not any(shard.table for shard in shards):
        return None  # The first shard's own error says the most.
    # Each returns the joined catalog, or None if the shards are not in its layout.
    for join in (join_layers, join_zero, join_megatron, join_distributed_tensors, _join_by_rule):
        if (catalog := join(source, shards)) is not None:
            return catalog
    if source.has_ranks:
        errors = (shard.error for shard in shards if shard.error)
        raise next(errors, CorruptError("its files do not say how they fit together", path=source.name))
    return None


def _join_by_rule(source: Source, shards: Sequence[Shard]) -> Catalog | None:
    """Return the tensors of `shards`, which are in rank order, or None if the user gave no rule."""
    if not source.join:
        return None
    if are_pipeline_stages([shard.file.path for shard in shards]):
        raise UnsupportedError(
            "its files are the stages of a pipeline-parallel save", path=source.name, hint=PIPELINE_HINT
        )
    tables = {shard.file.path: shard.table.entries for shard in shards if shard.table}
    lost_ranks = [lost_rank_error(shard, rank) for rank, shard in enumerate(shards) if not shard.table]
    all_names = [name for entries in tables.values() for name in entries]
    repeats_names = len(set(all_names)) < len(all_names) or (source.has_ranks and bool(lost_ranks))
    # The shards of TensorFlow V1 repeat the names of the tensors that they hold slices of.
    are_shards = any(found.name == source.format and not found.shards_stand_alone for found in registry.iter_formats())
    if source.indexes or are_shards or not repeats_names:
        what = "it is one file" if len(shards) == 1 else "its files are shards, which need no rule"
        hint = "Name the folder of all the ranks' files, or a pattern that matches them."
        raise UsageError(f"`join=` needs the files of several ranks, but {what}", path=source.name, hint=hint)
    require_one_step(source.name, shards)
    if error := find_absent_ranks(source.name, next(shard.table for shard in shards if shard.table), len(shards)):
        raise error

    joiner = PlainTensorJoiner(source, tables, lost_rank=next(iter(lost_ranks), None))
    entries = joiner.join()
    catalog = make_catalog(
        source.name, shards, entries, lost_ranks=lost_ranks, notes=[f"joined from {len(shards)} ranks"]
    )
    catalog = settle_copies(catalog, maybe_split=joiner.maybe_split)
    # A file that is cut short may have lost some names, unless another rank's file gives them.
    is_listed = any(shard.table and shard.table.complete for shard in shards)
    return replace(catalog, lost=joiner.lost, listing_error=None if is_listed else next(iter(catalog.problems), None))


def find_absent_ranks(path: str, table: Table, file_count: int) -> MissingError | None:
    """Return an error if one rank's file records more ranks than there are files. No gap shows the last ones."""
    top_keys = [key.partition(".")[0] for key in _RANK_COUNT_KEYS]
    metadata = table.read_metadata_under(top_keys) if table.read_metadata_under else {}
    counts = {f'its "{key}" is': metadata.get(key) for key in _RANK_COUNT_KEYS}
    if isinstance(table.rank_share, MegatronRank):
        counts["with its stages and expert ranks, its args give"] = table.rank_share.world_size
    for words, count in counts.items():
        if type(count) is int and count > file_count:
            files = "the file of 1 rank" if file_count == 1 else f"the files of {file_count} ranks"
            return MissingError(f"it has {files}, but {words} {count}", path=path)
    return None
