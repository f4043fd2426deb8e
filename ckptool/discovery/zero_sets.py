"""Finds all the files of a DeepSpeed ZeRO save from some of them."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence

from ckptool.discovery.contents import open_first_readable
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.rank_names import ZeroName, parse_zero_name
from ckptool.discovery.source import Source
from ckptool.tables.rank_shares import RefusedShare, ZeroModel, ZeroPartition

_SHARED_MODEL_FILE = ZeroName(is_model=True, rank=None)
"""Below stage 3, all the ranks share this one model file."""


def find_zero_save(finder: SourceFinder, paths: Sequence[str], *, needs_both_kinds: bool) -> Source | None:
    """Return the save that some files in one folder belong to, or None if they are not to be joined.

    With `needs_both_kinds`, they must include a model file and an optimizer file.
    """
    folder = os.path.dirname(paths[0])
    given = _parse_names([os.path.basename(path) for path in paths])
    if needs_both_kinds and len({name.is_model for name in given}) < 2:
        return None
    present = _parse_names(finder.list_folder(folder).names) | given
    if present == {_SHARED_MODEL_FILE}:
        return None  # This is stage 0, or the optimizer files were deleted. Either way the file holds a whole model.

    # The model files come first, as they say whether ZeRO was used at all.
    files = [finder.find_containing(posixpath.join(folder, str(name))) for name in _in_order(present)]
    readable = [file for file in files if file and file.format]
    table = open_first_readable(finder.store, readable)
    if table is None:
        return None
    share = table.rank_share
    if not isinstance(share, ZeroModel | ZeroPartition | RefusedShare):
        # Under stage 0 the bfloat16 optimizer writes rank files too, but the model file lists no parameters in them.
        other_table = open_first_readable(finder.store, reversed(readable))
        is_stage_0 = other_table is not None and isinstance(other_table.rank_share, ZeroPartition)
        return readable[0] if is_stage_0 and _SHARED_MODEL_FILE in given and not needs_both_kinds else None

    has_model_per_rank = share.stage == 3 if isinstance(share, ZeroPartition) else _SHARED_MODEL_FILE not in present
    names = present | _list_absent(finder, folder, present, share.world_size, has_model_per_rank=has_model_per_rank)
    shards = tuple(finder.store.normalise(posixpath.join(folder, str(name))) for name in _in_order(names))
    return Source(folder or ".", readable[0].format, shards, has_ranks=True)


def _parse_names(names: Sequence[str]) -> set[ZeroName]:
    return {parsed for name in names if (parsed := parse_zero_name(name))}


def _in_order(names: set[ZeroName]) -> list[ZeroName]:
    return sorted(names, key=lambda name: (not name.is_model, name.rank or 0, str(name)))


def _list_absent(
    finder: SourceFinder, folder: str, present: set[ZeroName], world_size: int, *, has_model_per_rank: bool
) -> set[ZeroName]:
    """Return the names of the files that a save of `world_size` ranks has beside the `present` ones."""
    optimizer_names = _in_order({name for name in present if not name.is_model})
    if optimizer_names:
        prefix = optimizer_names[0].precision_prefix
    else:  # A server that lists no folders may have them all the same.
        first_name = ZeroName(is_model=False, rank=0, precision_prefix="bf16_")
        prefix = "bf16_" if finder.store.exists(posixpath.join(folder, str(first_name))) else ""
    group_size = _find_sequence_parallel_size(finder, folder, present, world_size, precision_prefix=prefix)
    absent = set() if has_model_per_rank else {_SHARED_MODEL_FILE}
    if has_model_per_rank:
        for rank in set(range(world_size)) - {name.rank for name in present if name.is_model}:
            absent.add(ZeroName(is_model=True, rank=rank, mp_rank=rank % group_size))
    for rank in set(range(world_size)) - {name.rank for name in optimizer_names}:
        absent.add(ZeroName(is_model=False, rank=rank, precision_prefix=prefix, mp_rank=rank % group_size))
    return absent - present


def _find_sequence_parallel_size(
    finder: SourceFinder, folder: str, present: set[ZeroName], world_size: int, *, precision_prefix: str
) -> int:
    """Return after how many ranks the `mp_rank` in the names starts again, which is 1 without Ulysses."""
    size = max(name.mp_rank for name in present) + 1
    while size < world_size and not finder.store.can_list(folder):
        next_name = ZeroName(is_model=False, rank=size, precision_prefix=precision_prefix, mp_rank=size)
        if not finder.store.exists(posixpath.join(folder, str(next_name))):
            break
        size += 1
    return size
