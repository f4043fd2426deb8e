"""The steps of assembly, in their order. Each takes a catalog and returns the next."""

from collections.abc import Mapping, Sequence

from ckptool.assembly.catalog import Catalog, Shard, add_modules, join_parts
from ckptool.assembly.shards import check_coverage, merge_shards
from ckptool.discovery.source import Source
from ckptool.errors import MissingError, UsageError
from ckptool.formats.shards import ShardIndex


def assemble(
    source: Source, shards: Sequence[Shard], indexes: Sequence[ShardIndex], inputs: Mapping[str, Catalog]
) -> Catalog:
    """Return the tensors that a user sees in `shards`, which are all the shards of `source` or some of them.

    `inputs` has the catalogs of `source.inputs`. All the shards are needed unless `source.can_spare_shards`.
    """
    catalog = _assemble_parts(source, shards, indexes) if source.parts else _assemble_files(source, shards, indexes)
    if source.shows_values:
        from ckptool.assembly.quantized.step import dequantize

        catalog = dequantize(catalog)
    if "adapter" in inputs:
        from ckptool.assembly.adapters.merge import merge_adapter

        catalog = merge_adapter(catalog, inputs["adapter"], source.adapter_scale)
    if source.modules:
        catalog = add_modules(catalog, {module.name: inputs[module.name] for module in source.modules})
    return catalog


def _assemble_files(source: Source, shards: Sequence[Shard], indexes: Sequence[ShardIndex]) -> Catalog:
    """Return the tensors of one model, from its shards or from the files of its ranks."""
    catalog = _join_ranks(source, shards)
    if catalog is not None:
        return catalog
    shard_of_tensor: dict[str, str] = {}
    for index in indexes:
        if index.shard_of_tensor:  # A lone index, which may have a million names, is not copied.
            shard_of_tensor = shard_of_tensor | index.shard_of_tensor if shard_of_tensor else index.shard_of_tensor
    catalog = merge_shards(source.name, shards, shard_of_tensor, trust_index=not source.merged)
    return check_coverage(catalog, is_from_pattern=source.merged)


def _assemble_parts(source: Source, shards: Sequence[Shard], indexes: Sequence[ShardIndex]) -> Catalog:
    """Return the tensors of all the models of a pipeline. A missing model costs only its own tensors."""
    if source.join:
        raise UsageError("`join=` needs the files of several ranks, but this is a diffusers pipeline", path=source.name)
    catalogs = {}
    for part in source.parts:
        own_shards = [shard for shard in shards if shard.file.path in part.source.shards]
        own_indexes = [index for index in indexes if index.file.path in part.source.indexes]
        if own_shards:
            catalogs[part.name] = _assemble_files(part.source, own_shards, own_indexes)
        else:
            cause = f'the weights of the pipeline\'s part "{part.name}" are missing'
            error = MissingError(cause, path=part.source.name, hint="Download them, or name the folder of one part.")
            catalogs[part.name] = Catalog(
                path=source.name, shards=(), entries={}, problems=[error], listing_error=error
            )
    return join_parts(source.name, catalogs)


def _join_ranks(source: Source, shards: Sequence[Shard]) -> Catalog | None:
    """Return the joined tensors, or None if the shards are not the files of ranks."""
    has_shares = len(shards) > 1 and any(shard.table and shard.table.rank_share for shard in shards)
    if not (source.has_ranks or source.join or has_shares):
        return None
    from ckptool.assembly.ranks.step import join_ranks

    catalog = join_ranks(source, shards)
    return None if catalog is None else check_coverage(catalog, is_from_pattern=False)
