"""Joins a save of DeepSpeed's ZeRO into its model, as DeepSpeed's `zero_to_fp32.py` does."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ckptool import notes
from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.ranks.copies import settle_copies
from ckptool.assembly.ranks.plain_tensors import join_copies
from ckptool.assembly.ranks.rank_files import make_catalog
from ckptool.assembly.ranks.zero_files import ZeroFiles
from ckptool.assembly.ranks.zero_parameters import join_parameters
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, MissingError, short_path
from ckptool.formats.replicas import MIXED_SAVES_HINT
from ckptool.tables.rank_shares import RefusedShare, ZeroModel
from ckptool.tables.table import Entry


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
    files = ZeroFiles(source.name, shards, ranks)
    model = files.model

    entries = {name: replace(entry, role="weight", storage=name) for name, entry in join_parameters(files).items()}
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


def _add_rest_of_module(entries: dict[str, Entry], files: ZeroFiles) -> list[str]:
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


def _join_module_copies(files: ZeroFiles, name: str) -> Entry:
    """Return the entry of a tensor that ZeRO does not partition. Under stage 3 each rank's model file has a copy."""
    copies = {path: model.module[name] for path, model in files.model_of_path.items() if name in model.module}
    return join_copies(copies, hint=MIXED_SAVES_HINT)
