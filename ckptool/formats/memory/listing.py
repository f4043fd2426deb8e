"""Builds the table of a mapping of live arrays. Its tensors get the names that `torch.save` would give them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from ckptool import limits
from ckptool.errors import UsageError
from ckptool.formats.memory.arrays import describe_array, is_array
from ckptool.tables.table import Entry, Table, forget_unshared_storages
from ckptool.tensors.names import number_duplicate_names
from ckptool.tensors.roles import SavedRole

FORMAT_NAME = "memory"
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic)


def list_arrays(mapping: Mapping[Any, Any], path: str) -> Table:
    """Return the table of the arrays in `mapping`, at any depth. The other values become its metadata."""
    leaves: list[tuple[str, Entry]] = []
    metadata: dict[str, Any] = {}
    for keys, value, role in _iter_leaves(mapping, keys=(), role=None, path=path):
        name = ".".join(keys)
        if is_array(value):
            entry = describe_array(value, path)
            entry.role = role
            leaves.append((name, entry))
        elif hasattr(type(value), "state_dict"):  # Passing over a whole model would make any answer mislead.
            cause = f'"{name}" is a {type(value).__name__}, and no array'
            raise UsageError(cause, path=path, hint="Pass its `state_dict()`.")
        else:
            metadata.setdefault(name, _to_plain_value(value))
    entries, notes = number_duplicate_names(leaves)
    forget_unshared_storages(entries)
    return Table(FORMAT_NAME, entries, read_metadata=metadata.copy, notes=notes)


def _iter_leaves(
    node: Any, keys: tuple[str, ...], role: SavedRole | None, path: str
) -> Iterator[tuple[tuple[str, ...], Any, SavedRole | None]]:
    """Yield the keys that lead to each value that is no container, the value, and the role that its containers show."""
    if len(keys) > limits.MAX_DEPTH:
        raise UsageError(f'"{keys[0]}" contains itself, or is nested over {limits.MAX_DEPTH} deep', path=path)
    children: Any
    if isinstance(node, Mapping) and (node or not keys):
        children = node.items()
        if role is None and "state" in node and "param_groups" in node:
            role = "optimizer"
        elif role is None and hasattr(node, "_metadata"):  # Only `Module.state_dict()` adds this attribute.
            role = "model"
    elif is_dataclass(node) and not is_array(node):  # Flax's `TrainState` is one.
        children = [(field.name, getattr(node, field.name, None)) for field in fields(node)]
    elif isinstance(node, tuple) and hasattr(node, "_fields"):
        children = zip(node._fields, node, strict=True)
    elif isinstance(node, list | tuple) and not _is_list_of_scalars(node):
        children = enumerate(node)
    else:
        yield keys, node, role
        return
    for key, child in children:
        yield from _iter_leaves(child, (*keys, str(key)), role, path)


def _is_list_of_scalars(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, _SCALAR_TYPES) for item in value)


def _to_plain_value(value: Any) -> Any:
    """Return a value as metadata. An object of any other class is shown by the class's name alone."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _SCALAR_TYPES):
        return value
    if _is_list_of_scalars(value):
        return [_to_plain_value(item) for item in value]
    return {} if isinstance(value, Mapping) else f"<{type(value).__name__}>"
