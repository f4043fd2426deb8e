"""Builds the table of one torch.save file: its tensors with their names and roles, its metadata and its notes."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.deepspeed import flag_zero_placeholders, read_zero_share
from ckptool.formats.torch.megatron import read_megatron_share
from ckptool.formats.torch.tensors import JOIN_RANKS_HINT, get_known_entry, is_tensor
from ckptool.formats.torch.unzipped import name_after_folder
from ckptool.formats.torch.walk import WalkResult, unwrap_collection, walk_pickle
from ckptool.formats.unpickling.pickle_objects import PickledObject, get_attributes, get_kind, get_named_items
from ckptool.storage.files import File
from ckptool.tables.table import Entry, Table, forget_unshared_storages
from ckptool.tensors.names import SavedRole, number_duplicate_names

CLASSES_KEY = "pickle_classes"
"""The key under which the metadata lists the globals that the pickles name."""

_ROLE_OF_KEYS: list[tuple[set[str], SavedRole]] = [
    ({"state", "param_groups"}, "optimizer"),
    ({"last_epoch", "base_lrs"}, "trainer"),  # Most learning-rate schedulers save these.
    ({"last_epoch", "num_bad_epochs"}, "trainer"),  # ReduceLROnPlateau saves these.
    ({"growth_factor", "_growth_tracker"}, "trainer"),  # GradScaler saves these.
    ({"python", "numpy", "cpu"}, "trainer"),  # Hugging Face's Trainer saves its random state so.
]
"""A dict or object that has all the keys of a set has that role, with everything in it."""
_LIGHTNING_SECTIONS: dict[str, SavedRole] = {
    "state_dict": "model",
    "optimizer_states": "optimizer",
    "callbacks": "trainer",
    "loops": "trainer",
    "lr_schedulers": "trainer",
    "hyper_parameters": "trainer",
    "datamodule_hyper_parameters": "trainer",
}
_MAX_PATH_LENGTH = 1000
"""Longer key paths are not searched, so that a file with huge keys cannot fill the memory."""
_MAX_SEARCHED_ITEMS = 100
"""No trainer saves more models or optimizers in one list than this, but a log may have a million items."""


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
        rank_share=rank_share or read_megatron_share(container.root),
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


def merge_metadata(*, facts: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return ckptool's own `facts` about a file, followed by the values `stored` in it.

    A stored key that is spelled like a fact gets a number, so that it cannot pose as that fact.
    """
    if not any(key in stored for key in facts):
        return facts | stored
    metadata, _notes = number_duplicate_names([*facts.items(), *stored.items()])
    return metadata


def assign_roles(root: Any, entries: dict[str, Entry]) -> list[str]:
    """Give each of `entries` the role of the innermost dict or object around it that has one.

    Return the prefix of the names in each module or state dict that is not inside another.
    """
    search = _RoleSearch()
    search.visit_root(root)
    if not search.roles:
        return []
    for name, entry in entries.items():
        path = f".{name}"
        while path and path not in search.roles:
            path = path.rpartition(".")[0]
        if path in search.roles:
            entries[name] = replace(entry, role=search.roles[path])
    modules = dict.fromkeys(path for path, role in search.roles.items() if role == "model")
    return [f"{path}."[1:] for path in modules if not path or path.rpartition(".")[0] not in modules]


class _RoleSearch:
    """A search that records the role of each dict or object that has one, under its key path, such as `.optimizer`."""

    def __init__(self) -> None:
        self.roles: dict[str, SavedRole] = {}
        self._visited: set[int] = set()

    def visit_root(self, root: Any) -> None:
        items = get_named_items(root)
        self._visit(root, path="", depth=0)
        if "pytorch-lightning_version" in items:
            self._add_lightning_sections()
        if "module" in items and type(items.get("buffer_names")) is list:  # DeepSpeed's model file has these.
            self.roles |= {f".module.{name}": "buffer" for name in items["buffer_names"] if type(name) is str}
        if self.roles and "" not in self.roles:
            # A lone number beside the saved model or optimizer is something that the training loop tracks.
            self.roles |= {f".{key}": "trainer" for key, value in items.items() if _is_plain_scalar(value)}

    def _add_lightning_sections(self) -> None:
        for key, role in _LIGHTNING_SECTIONS.items():
            # A module among the hyperparameters is a second copy of part of the model.
            self.roles = {path: inner for path, inner in self.roles.items() if not path.startswith(f".{key}.")}
            self.roles[f".{key}"] = role

    def _visit(self, node: Any, path: str, depth: int) -> None:
        if depth > limits.MAX_DEPTH or len(path) > _MAX_PATH_LENGTH or id(node) in self._visited:
            return
        self._visited.add(id(node))
        attributes = get_attributes(node)
        if "_parameters" in attributes and "_buffers" in attributes:
            self._visit_module(attributes, path, depth)
        elif role := _role_of_node(node):
            self.roles[path] = role
        else:
            for key, child in _iter_children(node):
                self._visit(child, f"{path}.{key}", depth + 1)

    def _visit_module(self, attributes: dict[str, Any], path: str, depth: int) -> None:
        """Record the roles in a pickled `nn.Module`, which says exactly what is a parameter and what a buffer."""
        self.roles[path] = "model"
        self.roles |= {f"{path}.{key}": "weight" for key in get_named_items(attributes["_parameters"])}
        self.roles |= {f"{path}.{key}": "buffer" for key in get_named_items(attributes["_buffers"])}
        for key, child in get_named_items(attributes.get("_modules")).items():
            self._visit(child, f"{path}.{key}", depth + 1)


def _role_of_node(node: Any) -> SavedRole | None:
    if "_metadata" in get_attributes(node) and get_kind(node) == "collections.OrderedDict":
        return "model"  # Only `Module.state_dict()` adds this attribute.
    keys = (get_named_items(node) or get_attributes(node)).keys()
    return next((role for telling_keys, role in _ROLE_OF_KEYS if keys >= telling_keys), None)


def _iter_children(node: Any) -> Iterator[tuple[str | int, Any]]:
    """Yield the key and value of each dict, list or object in `node` that is no tensor."""
    if type(node) is PickledObject:
        node = unwrap_collection(node)
    if type(node) in (list, tuple):
        children: Any = enumerate(node[:_MAX_SEARCHED_ITEMS])
    else:
        children = (get_named_items(node) or get_attributes(node)).items()
    for key, child in children:
        if type(child) in (list, tuple, PickledObject) and not is_tensor(child):
            yield key, child


def _is_plain_scalar(value: Any) -> bool:
    """Return whether `value` is a tensor with no axes that was not saved as a parameter."""
    if not get_kind(value).startswith("torch._utils._rebuild_tensor"):
        return False
    entry = get_known_entry(value)
    return entry.shape == () if entry else value.args[2:3] == ((),)
