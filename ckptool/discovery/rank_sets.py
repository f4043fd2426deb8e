"""Groups the files of a distributed save's ranks into one checkpoint, with the files that should exist but do not.

Names propose a set. It counts only if one of its files says that it is a rank's, or if the user gave rules to join by.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from ckptool.discovery.contents import open_first_readable
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.layer_sets import find_layer_sets
from ckptool.discovery.megatron import find_megatron_saves
from ckptool.discovery.rank_names import (
    NumberedName,
    ZeroName,
    are_pipeline_stages,
    are_unjoined_deepspeed_names,
    could_count_ranks,
    has_unjoined_zero_files,
    parse_world_size,
    parse_zero_name,
    split_at_last_number,
    split_at_rank,
)
from ckptool.discovery.source import Source
from ckptool.discovery.step_names import Meaning, parse_numbers
from ckptool.formats.shards import ShardName
from ckptool.tables.rank_shares import DistributedTensors, PipelineStage, RefusedShare, ZeroModel, ZeroPartition

_SHARED_MODEL_FILE = ZeroName(is_model=True, rank=None)
"""Below stage 3, all the ranks share this one model file."""


class _ZeroGroup(NamedTuple):
    folder: str


class _NumberedGroup(NamedTuple):
    """The text around the one number in which some paths differ."""

    prefix: str
    suffix: str


_Group: TypeAlias = _ZeroGroup | _NumberedGroup


def find_rank_sets(
    finder: SourceFinder, paths: Sequence[str], *, trusts_names: bool = False, allow_several: bool = False
) -> dict[str, Source]:
    """Return the checkpoint of each of `paths` that is one rank of several.

    With `trusts_names`, the files need not say that they are ranks. With `allow_several`, ZeRO's files stay
    checkpoints of their own unless they make up a model together.
    """
    whole_of_path = find_megatron_saves(finder, paths)
    whole_of_path |= find_layer_sets(finder, paths, needs_stages=allow_several and not trusts_names)
    paths = [path for path in paths if path not in whole_of_path]
    if trusts_names and (are_pipeline_stages(paths) or has_unjoined_zero_files(paths)):
        return whole_of_path  # Neither the ranks of one stage nor ZeRO's flat buffers make up the model along an axis.
    groups: dict[_Group, list[str]] = {}
    is_zero_folder = cache(lambda folder: not are_unjoined_deepspeed_names(finder.list_folder(folder).names))
    for path in paths:
        folder, name = os.path.split(path)
        if parse_zero_name(name) and is_zero_folder(folder):
            groups.setdefault(_ZeroGroup(folder), []).append(path)
        elif numbered := _split_at_rank(path) or _split_at_last_number(path):
            groups.setdefault(_NumberedGroup(numbered.prefix, numbered.suffix), []).append(path)

    for group, members in groups.items():
        if isinstance(group, _ZeroGroup):
            whole = _find_zero_save(finder, members, needs_both_kinds=allow_several)
        else:
            whole = _find_numbered_set(finder, members, *group, trusts_names=trusts_names)
        # A pattern that picks one rank among the others means that rank.
        if whole and (len(members) > 1 or sum(finder.store.map(finder.store.exists, whole.shards)) <= 1):
            whole_of_path |= dict.fromkeys(members, whole)
    return whole_of_path


def _split_at_rank(path: str) -> NumberedName | None:
    """Cut a path around the number that its last part calls a rank, or else the part before that."""
    folder, name = os.path.split(path)
    if numbered := split_at_rank(name):
        return numbered._replace(prefix=path.removesuffix(name) + numbered.prefix)
    folder_name = os.path.basename(folder)
    if numbered := split_at_rank(folder_name):
        prefix = folder.removesuffix(folder_name) + numbered.prefix
        return NumberedName(prefix, numbered.number_text, numbered.suffix + path.removeprefix(folder))
    return None


def _split_at_last_number(path: str) -> NumberedName | None:
    name = os.path.basename(path)
    numbered = split_at_last_number(name)
    return numbered._replace(prefix=path.removesuffix(name) + numbered.prefix) if numbered else None


def _find_numbered_set(
    finder: SourceFinder, paths: list[str], prefix: str, suffix: str, *, trusts_names: bool
) -> Source | None:
    """Return the checkpoint of files whose paths differ in one number, if they are its ranks."""
    texts = [path.removeprefix(prefix).removesuffix(suffix) for path in paths]
    path_of_number = {int(text): path for text, path in zip(texts, paths, strict=True)}
    highest = max(path_of_number)
    is_called_rank = _split_at_rank(paths[0]) is not None
    if len(path_of_number) < len(paths) or not (is_called_rank or _could_number_ranks(path_of_number)):
        return None
    if ShardName.parse(os.path.basename(paths[0])):
        return None  # Its name gives its whole set.
    world_size = parse_world_size(os.path.basename(paths[0])) or 0
    highest_first = sorted(path_of_number, reverse=True)
    members = [finder.find_containing(path_of_number[number]) for number in highest_first]
    files = [member for member in members if member and member.is_one_file]
    if len(files) < len(members):
        return None

    table = open_first_readable(finder.store, files)
    if table and isinstance(share := table.rank_share, DistributedTensors):
        is_whole = not any(table.entries[name].error for name in share.tensors)
        # Numbered files that are all the same rank's are steps.
        if (len(paths) == 1 and is_whole) or not (is_called_rank or share.rank):
            return None
        world_size = max(world_size, share.world_size)
    elif not trusts_names:
        return None

    first = 1 if highest == world_size and 0 not in path_of_number else 0
    width = min(len(text) for text in texts)
    shards = []
    for number in range(first, max(first + world_size, highest + 1)):
        path = path_of_number.get(number, f"{prefix}{number:0{width}}{suffix}")
        shards.append(finder.store.normalise(path))
    format = next((file.format for file in files if file.format), None)
    return Source(f"{prefix}*{suffix}", format, tuple(shards), has_ranks=True) if len(shards) > 1 else None


def _could_number_ranks(path_of_number: dict[int, str]) -> bool:
    """Return whether numbers that no name calls ranks start at 0, lie close together, and count nothing else."""
    if len(path_of_number) < 2 or not could_count_ranks(path_of_number):
        return False
    meaning = parse_numbers(os.path.basename(path_of_number[0]))[-1].meaning
    return meaning in (Meaning.UNLABELLED, Meaning.SHARD, Meaning.OTHER)


def _find_zero_save(finder: SourceFinder, paths: Sequence[str], *, needs_both_kinds: bool) -> Source | None:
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
    if not isinstance(share, ZeroModel | ZeroPartition | PipelineStage | RefusedShare):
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
