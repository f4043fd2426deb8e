"""Groups the files of a DeepSpeed pipeline into one checkpoint, with the files that should exist but do not.

Each layer that is a module has a file, and each stage has one of the trainer's state. Under ZeRO, each data-parallel
rank of a stage has an optimizer file too. Which layers should exist is left to assembly, since gaps are normal.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence

from ckptool.discovery.contents import open_first_readable
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.rank_names import LayerName, ZeroName, are_unjoined_deepspeed_names, parse_engine_name
from ckptool.discovery.source import Source
from ckptool.limits import MAX_SHARDS
from ckptool.tables.rank_shares import PipelineStage


def find_layer_sets(finder: SourceFinder, paths: Sequence[str], *, needs_stages: bool) -> dict[str, Source]:
    """Return the checkpoint of each of `paths` that is a file of a pipeline whose layers are all among them.

    With `needs_stages`, layers alone stay checkpoints of their own.
    """
    members_of_folder: dict[str, list[str]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        if LayerName.parse(name) or parse_engine_name(name):
            members_of_folder.setdefault(folder, []).append(path)
    whole_of_path: dict[str, Source] = {}
    for folder, members in members_of_folder.items():
        layers = {layer for path in members if (layer := LayerName.parse(path))}
        if len(layers) == len(members) and (needs_stages or len(members) == 1):
            continue
        if whole := _find_save(finder, folder, layers):
            whole_of_path |= dict.fromkeys(members, whole)
    return whole_of_path


def _find_save(finder: SourceFinder, folder: str, layers: set[LayerName]) -> Source | None:
    """Return the save in `folder`, or None if `layers` are only some of its layers, or it is of another kind."""
    names = finder.list_folder(folder).names
    if any(name.endswith("_states.pt") and "expert_" in name for name in names):
        return None
    if any(layer not in layers for name in names if (layer := LayerName.parse(name))):
        return None
    engine_names = {parsed for name in names if (parsed := parse_engine_name(name))}
    if not layers and any(name.rank is not None for name in engine_names) and not are_unjoined_deepspeed_names(names):
        return None  # The search for a save of ZeRO opens its model file anyway.
    stage_names = sorted((name for name in engine_names if name.is_model), key=str)
    files = [finder.find_containing(posixpath.join(folder, str(name))) for name in stage_names]
    if table := open_first_readable(finder.store, filter(None, files)):
        if not isinstance(table.rank_share, PipelineStage):
            return None
        engine_names |= _list_expected(table.rank_share, engine_names)
    elif not layers or (len({layer.number for layer in layers}) == 1 and not engine_names):
        return None  # The ranks of one layer are no pipeline.

    # A stage's file comes first, since it has the step and the settings.
    ordered: list[ZeroName | LayerName] = [*sorted((name for name in engine_names if name.is_model), key=_by_rank)]
    ordered += sorted(layers, key=lambda layer: (layer.number, layer.rank or 0))
    ordered += sorted((name for name in engine_names if not name.is_model), key=_by_rank)
    shards = tuple(finder.store.normalise(posixpath.join(folder, str(name))) for name in ordered)
    return Source(folder or ".", "torch", shards, has_ranks=True)


def _by_rank(name: ZeroName) -> tuple[int, int, str]:
    return name.mp_rank, name.rank or 0, name.precision_prefix


def _list_expected(stage: PipelineStage, present: set[ZeroName]) -> set[ZeroName]:
    """Return the files of all the stages, and those of the optimizer unless all of these have been deleted."""
    expected = {ZeroName(is_model=True, rank=None, mp_rank=rank) for rank in range(stage.world_size)}
    optimizer_name = min((name for name in present if not name.is_model), key=str, default=None)
    if optimizer_name and stage.world_size * stage.data_parallel_size <= MAX_SHARDS:
        for mp_rank in range(stage.world_size):
            expected |= {
                optimizer_name._replace(rank=rank, mp_rank=mp_rank) for rank in range(stage.data_parallel_size)
            }
    return expected
