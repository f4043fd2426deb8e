"""Build the table of one torch.save file: its tensors by name, its metadata and its notes."""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import partial
from typing import Any

from ckptool import limits
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.deepspeed import flag_zero_placeholders, read_zero_share
from ckptool.formats.torch.roles import assign_roles
from ckptool.formats.torch.tensors import JOIN_RANKS_HINT
from ckptool.formats.torch.unzipped import name_after_folder
from ckptool.formats.torch.walk import WalkResult, walk_pickle
from ckptool.formats.unpickling.pickle_objects import PickledObject
from ckptool.storage.files import File
from ckptool.tables.table import Entry, Table, forget_unshared_storages
from ckptool.tensors.names import number_duplicate_names

CLASSES_KEY = "pickle_classes"
"""The metadata lists the globals that the pickles name under this key."""


def read_table(file: File, container: Container) -> Table:
    """Return the table of a torch.save or TorchScript file, whose pickle `container` has read."""
    stem = os.path.basename(name_after_folder(file.path)) if container.other_files else get_stem(file)
    walk = walk_pickle(container)
    entries, notes = name_entries(walk, stem)
    entries |= _list_frozen_weights(container, stem, entries)
    distributed = _name_distributed_tensors(walk, entries)
    forget_unshared_storages(entries)
    state_dicts = assign_roles(container.root, entries)
    rank_share = read_zero_share(container, entries)
    notes += flag_zero_placeholders(container, entries, rank_share)
    if distributed and rank_share is None:
        from ckptool.formats.torch.distributed import read_distributed_tensors

        rank_share = read_distributed_tensors(container, distributed, entries)
        if rank_share.world_size > 1:
            notes.append(f"it is the file of one rank of {rank_share.world_size}. {JOIN_RANKS_HINT}")
    problems = list_problems(container, walk)
    facts = {"container": container.kind, "byte_order": "big" if container.big_endian else "little"}
    return Table(
        format="torch",
        entries=entries,
        files=[file, *container.other_files],
        read_metadata=partial(read_metadata, container, stem, facts),
        problems=problems,
        complete=not problems,
        notes=notes,
        checksums=[container.deferred_pickle_checksum] if container.deferred_pickle_checksum else [],
        is_lone_array="" in walk.paths,
        pickle_globals=container.unpickler.found_globals,
        rank_share=rank_share,
        state_dicts=state_dicts,
        read_metadata_under=partial(read_metadata_under, container, stem),
    )


def get_stem(file: File) -> str:
    """Return the name of a tensor that is all there is in `file`."""
    return os.path.splitext(os.path.basename(file.path))[0]


def list_problems(container: Container, walk: WalkResult) -> list[CkptoolError]:
    """Return the reasons for which the walk of a container may have missed tensors."""
    problems = [container.damage] if container.damage else []
    if walk.is_too_deep:
        cause = f"what is nested over {limits.MAX_DEPTH} deep is not listed"
        problems.append(UnsupportedError(cause, path=container.path))
    return problems


def merge_metadata(*, facts: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return ckptool's own `facts` about a file, followed by the values `stored` in it.

    A stored key that is spelled like a fact gets a number, so that it cannot pose as that fact.
    """
    if not any(key in stored for key in facts):
        return facts | stored
    metadata, _notes = number_duplicate_names([*facts.items(), *stored.items()])
    return metadata


def name_entries(walk: WalkResult, stem: str) -> tuple[dict[str, Entry], list[str]]:
    """Return the entries by name, and a note if names collide. A bare tensor is named `stem`."""
    return number_duplicate_names((path[1:] if path else stem, entry) for path, entry in walk.iter_leaves())


def _name_distributed_tensors(walk: WalkResult, entries: dict[str, Entry]) -> dict[str, PickledObject]:
    """Return the pickled DTensors and ShardedTensors by the names of their entries."""
    if not walk.distributed:
        return {}
    return {name: walk.distributed[id(entry)] for name, entry in entries.items() if id(entry) in walk.distributed}


def _list_frozen_weights(container: Container, stem: str, state: dict[str, Entry]) -> dict[str, Entry]:
    """Return the constants of a TorchScript archive, if they outweigh its `state`.

    Freezing a module turns its weights into constants, but leaves the buffers that it changes or is told to preserve.
    """
    constants = None if state and container.damage else container.open_constants()
    if constants is None:
        return {}
    entries, _notes = name_entries(walk_pickle(constants), stem)
    if _count_bytes(entries) < _count_bytes(state):
        return {}
    return {f"CONSTANTS.c{name}": entry for name, entry in entries.items()}


def _count_bytes(entries: dict[str, Entry]) -> int:
    return sum(entry.nbytes or 0 for entry in entries.values())


def read_metadata(container: Container, stem: str, file_facts: dict[str, Any]) -> dict[str, Any]:
    """Return `file_facts`, the globals that the container's pickle names, and the plain values in it."""
    stored: dict[str, Any] = {}
    facts = dict(file_facts)
    try:
        walk = walk_pickle(container, with_tensors=False, with_values=True)
    except UnsupportedError as error:
        # The classes are still shown, since they matter most in just such a file.
        facts["values_not_shown"] = error.cause
    else:
        stored = _take_values(walk, stem)
        if walk.not_in_state_dict:
            facts["not_in_state_dict"] = walk.not_in_state_dict
    container.open_constants()  # This raises if they are damaged, which nothing else would tell `verify`.
    facts[CLASSES_KEY] = sorted(container.unpickler.found_globals)
    return merge_metadata(facts=facts, stored=stored)


def read_metadata_under(container: Container, stem: str, top_keys: Collection[str]) -> dict[str, Any]:
    """Return the plain values under `top_keys` in the container's pickle, and perhaps a few others."""
    return _take_values(walk_pickle(container, with_tensors=False, with_values=True, top_keys=top_keys), stem)


def _take_values(walk: WalkResult, stem: str) -> dict[str, Any]:
    """Return the leaves by name. This empties `walk.paths`, so that the names of a long log are not held twice."""
    values: dict[str, Any] = {}
    walk.paths.reverse()
    for value in walk.leaves:
        path = walk.paths.pop()
        values.setdefault(path[1:] if path else stem, value)
    return values
