"""Finds the tensors and the plain values in a pickle, and names each after the keys that lead to it."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from msgspec import Struct

from ckptool import limits
from ckptool.errors import UnsupportedError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.tensors import (
    ARRAY_KINDS,
    SCALAR_KINDS,
    describe_tensor,
    get_known_entry,
    get_object_items,
    get_subclass_attributes,
    is_distributed,
    is_tensor,
    read_scalar,
)
from ckptool.formats.unpickling.actions import MAX_INLINE_BYTES
from ckptool.formats.unpickling.pickle_objects import (
    Blob,
    Global,
    PickledObject,
    get_attributes,
    get_kind,
    get_named_items,
)

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})
_SCALAR_TYPES = _PLAIN_TYPES | {bytes, Global, Blob}
"""The types of the unpickled values that hold no other values."""
_NOT_PLAIN: Any = object()
"""`_to_plain_value` returns this where it has no answer, since None is a plain value."""

_MAX_SHOWN_ARGS = 64
_MAX_FLAT_ITEMS = 32
"""A shared flat dict is looked at each time that it is reached, so this bounds that work."""
_MAX_KEY_PARTS = 8
_MAX_KEY_DEPTH = 2
_COLLECTION_CONSTRUCTORS = {"torch.Size", "builtins.set", "builtins.frozenset"}

# Shared objects can multiply a few bytes into any number of names, so a walk has a budget. It is counted in
# characters of names and values, to which each visit and each result adds a fixed cost.
_VISIT_COST = 16
_RESULT_COST = 200

_MODULE_DICTS = ("_parameters", "_buffers", "_modules")
"""An `nn.Module` keeps its state in these attributes, whose own names are no part of a `state_dict` name."""
_PERSISTENT_OBJECT = "torch_utils.persistence._reconstruct_persistent_obj"
"""StyleGAN and EDM pickle each module as a call of this function, with its state and the source text of its class."""
_DICT_KINDS = ("dict", "collections.OrderedDict", "collections.defaultdict")

_Child: TypeAlias = tuple[Any, Any]
"""A key and its value."""
_NO_KEY: Any = object()
"""The key of a child that adds nothing to the name of its parent."""


class WalkResult(Struct):
    """What a walk has found in one pickle."""

    leaves: list[Any] = []
    """The entries of tensors and the plain values, in stored order."""
    paths: list[str] = []
    """The key path of each leaf. A list of pairs would take half as much memory again.

    Every key in a path has a dot in front, as in `.model.weight`, so the path of the root is empty.
    """
    not_in_state_dict: list[str] = []
    """The names of the tensors of modules that `state_dict()` would leave out."""
    distributed: dict[int, PickledObject] = {}
    """The DTensors and ShardedTensors, by the `id` of their entries."""
    is_too_deep: bool = False
    """Whether the walk passed over something that is nested deeper than the limit."""

    def iter_leaves(self) -> Iterator[tuple[str, Any]]:
        """Return each key path with its leaf."""
        return zip(self.paths, self.leaves, strict=True)


class _Subtree(Struct, gc=False):
    """What the walk found in a dict, list or object, to be repeated if that is reached again."""

    first_leaf: int = 0
    end_leaf: int = 0
    path_length: int = 0
    """The length of its own path, with which those of its leaves start."""
    value_bytes: int = 0


_UNFINISHED = _Subtree()
"""An object counts as empty while it is being walked, so that a cycle ends where it closes."""


def walk_pickle(
    container: Container,
    *,
    with_tensors: bool = True,
    with_values: bool = False,
    top_keys: Collection[str] | None = None,
) -> WalkResult:
    """Find the tensors in the container's pickle, its plain values, or both.

    Given `top_keys`, the walk may pass over any name whose first part is not among them.
    """
    walker = _Walker(container, with_tensors, with_values, top_keys)
    walker.visit(container.root, path="", depth=0)
    return walker.result


class _Walker:
    """A walk through the objects of one pickle, depth first."""

    def __init__(
        self, container: Container, with_tensors: bool, with_values: bool, top_keys: Collection[str] | None
    ) -> None:
        self.result = WalkResult()
        self._leaves = self.result.leaves
        self._paths = self.result.paths
        self._container = container
        self._file = container.path
        self._with_tensors = with_tensors
        self._with_values = with_values
        self._top_keys = top_keys
        self._budget = limits.NAME_ALLOWANCE_BYTES + limits.MAX_NAME_RATIO * container.unpickler.stream.parsed_bytes
        self._subtrees: dict[int, _Subtree] = {}
        """What was found in each object that has been visited, by its `id`."""
        self._value_bytes = 0

    def visit(self, node: Any, path: str, depth: int) -> None:
        """Add the leaves in `node`, to which the keys in `path` lead."""
        self._charge(_VISIT_COST + len(path))
        if type(node) in _SCALAR_TYPES:
            if self._with_values:
                self._add_value(path, _to_plain_value(self._file, node))
        elif id(node) in self._subtrees:
            self._repeat_subtree(self._subtrees[id(node)], path)
        elif depth > limits.MAX_DEPTH:
            self.result.is_too_deep = True
        elif _is_flat_dict(node):
            if self._with_values:
                self._add_flat_dict(path, node)
        elif not is_tensor(node):
            self._visit_children(node, self._expand(node, path), path, depth)
        elif self._with_tensors:
            self._visit_tensor(node, path, depth)

    def _visit_children(self, node: Any, children: Iterator[_Child], path: str, depth: int) -> None:
        """Visit `children`, and remember all the leaves that this adds as those of `node`."""
        first_leaf = len(self._leaves)
        earlier_value_bytes = self._value_bytes
        top_keys = None if path else self._top_keys
        self._subtrees[id(node)] = _UNFINISHED
        for key, child in children:
            if key is _NO_KEY:
                self.visit(child, path, depth + 1)
                continue
            text = key if type(key) is str else _format_key(self._file, key)
            if top_keys is None or text.partition(".")[0] in top_keys:
                self.visit(child, f"{path}.{text}", depth + 1)
            else:
                self._charge(_VISIT_COST + len(text))
        value_bytes = self._value_bytes - earlier_value_bytes
        self._subtrees[id(node)] = _Subtree(first_leaf, len(self._leaves), len(path), value_bytes)

    def _visit_tensor(self, tensor: PickledObject, path: str, depth: int) -> None:
        """Add a tensor and, if it cannot be read, the tensors that it is made of."""
        first_leaf = len(self._leaves)
        entry = describe_tensor(self._container, tensor)
        self._add_leaf(path, entry)
        if get_known_entry(tensor) is entry:  # It has no parts, and describing it again costs nothing.
            return
        if is_distributed(tensor):
            self.result.distributed[id(entry)] = tensor
        if entry.error:
            self._visit_children(tensor, self._iter_inner_tensors(tensor), path, depth)
        self._subtrees[id(tensor)] = _Subtree(first_leaf, len(self._leaves), len(path))

    def _repeat_subtree(self, subtree: _Subtree, path: str) -> None:
        """Add the leaves of an object again, under the further path by which it has been reached."""
        self._charge_for_values(subtree.value_bytes)
        for position in range(subtree.first_leaf, subtree.end_leaf):
            self._add_leaf(path + self._paths[position][subtree.path_length :], self._leaves[position])

    def _charge(self, cost: int) -> None:
        """Take `cost` from the budget, and refuse the file once that is used up."""
        self._budget -= cost
        if self._budget < 0:
            cause = "its pickle repeats shared containers or keys into more names than a checkpoint could have"
            raise UnsupportedError(cause, path=self._file)

    def _charge_for_values(self, size: int) -> None:
        self._value_bytes += size
        self._charge(size)

    def _add_leaf(self, path: str, leaf: Any) -> None:
        self._charge(_RESULT_COST + len(path))
        self._paths.append(path)
        self._leaves.append(leaf)
        self._require_few_leaves()

    def _require_few_leaves(self) -> None:
        if len(self._leaves) > limits.MAX_TENSORS:
            raise limits.limit_error(len(self._leaves), limits.MAX_TENSORS, "names or more", self._file)

    def _add_value(self, path: str, value: Any) -> None:
        self._charge_for_values(_measure_string(value))
        self._add_leaf(path, value)

    def _add_flat_dict(self, path: str, node: PickledObject) -> None:
        """Add the values of a flat dict as a visit to each would, but faster, since a log may have millions."""
        name_cost = 0
        for key, value in node.iter_items():
            value_path = f"{path}.{key}"
            self._paths.append(value_path)
            self._leaves.append(value)
            name_cost += _RESULT_COST + len(value_path)
            if type(value) is str:
                self._charge_for_values(len(value))
        self._charge(name_cost)
        self._require_few_leaves()

    def _add_list_of_values(self, path: str, scalars: list[Any] | tuple[Any, ...]) -> None:
        values = []
        for scalar in scalars:
            value = _to_plain_value(self._file, scalar)
            self._charge_for_values(_VISIT_COST + _measure_string(value))
            values.append(value)
        self._add_leaf(path, values)

    def _expand(self, node: Any, path: str) -> Iterator[_Child]:
        """Add `node`, which is no tensor, if it is a leaf itself, and yield its children."""
        if type(node) is not PickledObject:  # It is a list or a tuple.
            if _are_all_scalars(node):
                if self._with_values:
                    self._add_list_of_values(path, node)
            elif not self._with_values and all(map(_is_flat_dict, node)):
                self._charge(_VISIT_COST * len(node))  # A log holds no tensor, so its items need no visit.
            else:
                yield from enumerate(node)
        elif self._with_values and (value := _to_plain_value(self._file, node)) is not _NOT_PLAIN:
            self._add_value(path, value)
        else:
            yield from self._iter_children(node, path)

    def _iter_inner_tensors(self, tensor: PickledObject) -> Iterator[_Child]:
        """Yield the tensors that a tensor subclass stores in its attributes."""
        attributes = get_subclass_attributes(tensor)
        self._charge(len(attributes))
        for key, value in attributes.items():
            if is_tensor(value):
                yield key, value

    def _iter_children(self, node: PickledObject, path: str) -> Iterator[_Child]:
        """Return the children of an object that is neither a tensor nor a plain value."""
        if node.kind in ARRAY_KINDS:
            return iter([(_NO_KEY, get_object_items(node))])
        collection = unwrap_collection(node)
        if collection is not node:
            return iter([(_NO_KEY, collection)])
        attributes = _get_persistent_state(node) if node.kind == _PERSISTENT_OBJECT else get_attributes(node)
        if attributes and all(name in attributes for name in _MODULE_DICTS):
            return self._iter_module_children(attributes, path)
        if node.kind.startswith("__torch__."):
            state_names = self._container.read_script_state_names(node.kind)
            if state_names is not None:
                return self._iter_script_module_children(attributes, state_names, path)
        return self._iter_object_children(node)

    def _iter_object_children(self, node: PickledObject) -> Iterator[_Child]:
        """Yield the items, elements, arguments and state of an object whose class may be unknown."""
        yield from node.iter_items()
        if node.elements:
            yield _NO_KEY, node.elements
        if node.kind in _DICT_KINDS:  # The state of a state_dict is only `_metadata`, the versions of its modules.
            return
        if node.args and not node.keys_and_values:
            is_made_from_container = len(node.args) == 1 and type(node.args[0]) not in _SCALAR_TYPES
            yield _NO_KEY, node.args[0] if is_made_from_container else node.args
        state = node.state
        if node.kind == "torch.ScriptObject" and type(state) is tuple:
            if state:  # The tuple holds the object's own state, and then the name of its class.
                yield _NO_KEY, state[0]
        elif _is_dict_and_slots(state):
            for part in state:
                if part is not None:
                    yield _NO_KEY, part
        elif node.keys_and_values:
            # A dict with attribute access may hold each item a second time, as an attribute.
            attributes = get_attributes(node)
            self._charge(len(attributes))
            for key, value in attributes.items():
                if key not in node.named_items:
                    yield key, value
        elif state is not None:
            yield _NO_KEY, state

    def _iter_module_children(self, attributes: dict[str, Any], path: str) -> Iterator[_Child]:
        """Yield what the `state_dict()` of an `nn.Module` would hold, and the module's settings."""
        self._charge(_VISIT_COST * len(attributes))
        non_persistent = self._list_non_persistent_buffers(attributes)
        for group in _MODULE_DICTS:
            if type(attributes[group]) is not PickledObject:
                continue
            for key, child in attributes[group].iter_items():
                self._charge(_VISIT_COST)
                if group == "_buffers" and type(key) is str and key in non_persistent:
                    self._leave_out(path, key, child)
                elif child is not None:
                    yield key, child
        for key, child in attributes.items():
            # A quantized layer keeps its weights in a script object.
            if get_kind(child) == "torch.ScriptObject" or _is_setting(key, child):
                yield key, child
            else:
                self._leave_out(path, key, child)

    def _list_non_persistent_buffers(self, attributes: dict[str, Any]) -> set[str]:
        names = attributes.get("_non_persistent_buffers_set")
        if type(names) is PickledObject:
            names = unwrap_collection(names)
        if type(names) is not list:
            return set()
        self._charge(len(names))
        return {name for name in names if type(name) is str}

    def _iter_script_module_children(
        self, attributes: dict[str, Any], state_names: set[str], path: str
    ) -> Iterator[_Child]:
        """Yield the declared parameters and buffers of a TorchScript module, its submodules and its settings."""
        self._charge(_VISIT_COST * len(attributes))
        for key, child in attributes.items():
            if (key in state_names and child) or get_kind(child).startswith("__torch__.") or _is_setting(key, child):
                yield key, child
            else:
                self._leave_out(path, key, child)

    def _leave_out(self, path: str, key: str, child: Any) -> None:
        """Record the name of a module's attribute that is not walked, if it is a tensor."""
        if is_tensor(child):
            self._charge(_RESULT_COST + len(path) + len(key))
            self.result.not_in_state_dict.append(f"{path}.{key}".removeprefix("."))


def _get_persistent_state(call: PickledObject) -> dict[str, Any]:
    """Return the attributes of the object that a call of `_PERSISTENT_OBJECT` rebuilds."""
    description = get_named_items(call.args[0]) if call.args else {}
    return get_named_items(description.get("state"))


def _measure_string(value: Any) -> int:
    """Return the length of text or bytes, and 0 for any other value."""
    return len(value) if type(value) in (str, bytes) else 0


def _is_flat_dict(node: Any) -> bool:
    """Return whether `node` is a small dict whose keys and values need no conversion, as in `{"loss": 0.5}`."""
    return (
        type(node) is PickledObject
        and node.kind == "dict"
        and 0 < len(node.keys_and_values) <= 2 * _MAX_FLAT_ITEMS
        and not node.elements
        and _PLAIN_TYPES.issuperset(map(type, node.keys_and_values))
    )


def _is_dict_and_slots(state: Any) -> bool:
    """Return whether `state` is the pair by which an object with `__slots__` is pickled."""
    if type(state) is not tuple or len(state) != 2:
        return False
    return all(part is None or get_kind(part) == "dict" for part in state)


def _is_setting(key: str, value: Any) -> bool:
    """Return whether an attribute of a module is worth showing as metadata, as `in_features` is."""
    return type(value) in (bool, int, float, str) and key != "training" and not key.startswith("_")


def _to_plain_value(path: str, value: Any) -> Any:
    """Return a scalar, or an object that is as simple as one, in Python's own types. Otherwise return `_NOT_PLAIN`."""
    if type(value) is Global:
        return value.name
    if type(value) is Blob:
        if value.encoding is None or value.source.size > limits.MAX_TEXT_BYTES:
            return _format_size(value)
        return value.source.read(0, value.source.size).decode(value.encoding, "replace")
    if type(value) in _SCALAR_TYPES:
        return value
    if type(value) is PickledObject and not (value.keys_and_values or value.elements):
        # A call with arguments that make no sense is walked like any other object.
        with suppress(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, struct.error):
            return _call_to_plain_value(path, value)
    return _NOT_PLAIN


def _call_to_plain_value(path: str, call: PickledObject) -> Any:
    """Return the value of a well-known call, or the text of another whose arguments are all scalars."""
    kind = call.kind
    args = call.args
    if kind in SCALAR_KINDS:
        return read_scalar(path, call)
    if kind == "_codecs.encode":  # Protocol 2 spells bytes so.
        return _format_size(args[0]) if type(args[0]) is Blob else args[0].encode("latin-1")
    if kind == "builtins.complex":
        return complex(*args[:2])
    if call.state is not None or len(args) > _MAX_SHOWN_ARGS or not _are_all_scalars(args):
        return _NOT_PLAIN
    if kind in ("dict", "collections.OrderedDict"):
        return {}
    plain_args = [_format_size(arg) if type(arg) is Blob else _to_plain_value(path, arg) for arg in args]
    if kind.startswith("pathlib."):
        return "/".join(plain_args).replace("//", "/")
    return f"{kind}({', '.join(repr(arg) for arg in plain_args)})"


def _format_size(blob: Blob) -> str:
    return f"<{blob.source.size} bytes>"


def _are_all_scalars(values: Iterable[Any]) -> bool:
    """Return whether none of the unpickled values holds other values."""
    return _SCALAR_TYPES.issuperset(map(type, values))


def unwrap_collection(call: PickledObject) -> Any:
    """Return the list, tuple or dict to which a call such as `set([...])` only gives a type, or else the call."""
    if call.kind == "builtins.tuple" and _is_paddle_tensor(call.args):
        return call.args[0][1]
    is_wrapper = call.kind in _COLLECTION_CONSTRUCTORS or call.kind.startswith("torch.jit._pickle.")
    return call.args[0] if is_wrapper and call.args else call


def _is_paddle_tensor(args: tuple[Any, ...]) -> bool:
    """Return whether the arguments of `tuple` are a name and an array, as which Paddle pickles a nested tensor."""
    match args:
        case ((str(), PickledObject(kind=kind)),):
            return kind in ARRAY_KINDS
    return False


def _format_key(path: str, key: Any, depth: int = 0) -> str:
    """Return the text by which a dict key or a position appears in a name. `depth` counts the tuples around it."""
    if type(key) is str:
        return key
    if type(key) is int:
        return str(key)
    if type(key) is tuple and len(key) <= _MAX_KEY_PARTS and depth < _MAX_KEY_DEPTH:
        parts = [repr(part) if type(part) is str else _format_key(path, part, depth + 1) for part in key]
        return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"
    if type(key) is Blob and key.encoding and depth:
        # A tuple could repeat one long text many times, so only its start is shown.
        return key.source.read(0, MAX_INLINE_BYTES).decode(key.encoding, "replace")
    value = _to_plain_value(path, key)
    if value is _NOT_PLAIN:
        kind = key.kind if type(key) is PickledObject else type(key).__name__
        return f"<{kind}>"
    return value.decode("latin-1") if type(value) is bytes else str(value)
