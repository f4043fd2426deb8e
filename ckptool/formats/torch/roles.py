"""Tell the roles of a torch file's tensors from the containers that they were saved in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ckptool import limits
from ckptool.formats.torch.tensors import get_known_entry, is_tensor
from ckptool.formats.torch.values import unwrap_collection
from ckptool.formats.unpickling.pickle_objects import PickledObject, get_attributes, get_kind, get_named_items
from ckptool.tables.table import Entry
from ckptool.tensors.roles import SavedRole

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


def assign_roles(root: Any, entries: dict[str, Entry]) -> list[str]:
    """Give each of `entries` the role of the innermost container around it that has one.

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
    """A search records the role of each container that has one, under its key path, such as `.optimizer`."""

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
        elif role := _role_of_container(node):
            self.roles[path] = role
        else:
            for key, child in _iter_containers(node):
                self._visit(child, f"{path}.{key}", depth + 1)

    def _visit_module(self, attributes: dict[str, Any], path: str, depth: int) -> None:
        """A pickled `nn.Module` says exactly which of its tensors are parameters and which are buffers."""
        self.roles[path] = "model"
        self.roles |= {f"{path}.{key}": "weight" for key in get_named_items(attributes["_parameters"])}
        self.roles |= {f"{path}.{key}": "buffer" for key in get_named_items(attributes["_buffers"])}
        for key, child in get_named_items(attributes.get("_modules")).items():
            self._visit(child, f"{path}.{key}", depth + 1)


def _role_of_container(node: Any) -> SavedRole | None:
    if "_metadata" in get_attributes(node) and get_kind(node) == "collections.OrderedDict":
        return "model"  # Only `Module.state_dict()` adds this attribute.
    keys = (get_named_items(node) or get_attributes(node)).keys()
    return next((role for telling_keys, role in _ROLE_OF_KEYS if keys >= telling_keys), None)


def _iter_containers(node: Any) -> Iterator[tuple[str | int, Any]]:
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
