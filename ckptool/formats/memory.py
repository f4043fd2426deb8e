"""Lists and reads the arrays that a program holds in memory, such as those of a live `state_dict()`.

They get the names that `torch.save` would give them. An array of NumPy, torch, JAX, TensorFlow or Keras is read through
its own methods, so no framework is imported. A read slices it where it lies, so only that block leaves its device.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from math import prod
from typing import Any

import numpy as np

from ckptool import limits
from ckptool.errors import ChangedError, CkptoolError, MissingError, UnsupportedError, UsageError
from ckptool.tables.table import Entry, Piece, Table, forget_unshared_storages
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype, string_array
from ckptool.tensors.names import SavedRole, number_duplicate_names
from ckptool.tensors.selection import Region, Shape, region_shape

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic)


def list_arrays(mapping: Mapping[Any, Any], path: str) -> Table:
    """Return the table of the arrays in `mapping`, at any depth. The other values become its metadata."""
    leaves: list[tuple[str, Entry]] = []
    metadata: dict[str, Any] = {}
    for keys, value, role in _iter_leaves(mapping, keys=(), role=None, path=path):
        name = ".".join(keys)
        if _is_array(value):
            entry = _describe_array(value, path)
            entry.role = role
            leaves.append((name, entry))
        elif hasattr(type(value), "state_dict"):  # Passing over a whole model would make any answer mislead.
            cause = f'"{name}" is a {type(value).__name__}, and no array'
            raise UsageError(cause, path=path, hint="Pass its `state_dict()`.")
        else:
            metadata.setdefault(name, _to_plain_value(value))
    entries, notes = number_duplicate_names(leaves)
    forget_unshared_storages(entries)
    return Table("memory", entries, read_metadata=metadata.copy, notes=notes)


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
    elif is_dataclass(node) and not _is_array(node):  # Flax's `TrainState` is one.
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


def _is_array(value: Any) -> bool:
    """Return whether `value` is an array of any library. A NumPy scalar is a plain number, as it is in a file."""
    if isinstance(value, type | np.generic):
        return False
    return hasattr(value, "dtype") and hasattr(type(value), "__getitem__")


def _describe_array(array: Any, path: str) -> Entry:
    """Return the entry of a live array, without touching its values. Errors will call its checkpoint `path`."""
    dtype = _name_dtype(array)
    try:
        shape = tuple(int(size) for size in array.shape)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        cause = "it has no fixed shape: it is ragged, or belongs to a lazy module that has not run yet"
        return Entry(dtype, (), pieces=(), error=MissingError(cause, path=path))
    nbytes = None
    if dtype in DTYPES and dtype != "string":
        nbytes = prod(shape) * DTYPES[dtype].item_bytes
    if error := _find_refusal(array, dtype, path):
        is_meta = _is_torch_tensor(array) and array.is_meta
        return Entry(dtype, shape, (), nbytes, error=error, storage=_identify_meta(array) if is_meta else id(array))
    piece = _LiveArrayPiece(path, start=(0,) * len(shape), shape=shape, array=array, dtype=dtype)
    if _is_torch_tensor(array):
        piece.offset_values = array.storage_offset()
    return Entry(dtype, shape, pieces=(piece,), nbytes=nbytes, storage=_identify_storage(array, shape))


def _is_torch_tensor(array: Any) -> bool:
    return hasattr(type(array), "detach") and hasattr(array, "is_meta")


def _name_dtype(array: Any) -> str:
    if isinstance(array, np.ndarray) and array.dtype.kind in "SUT":
        return "string"
    return str(getattr(array.dtype, "name", array.dtype)).rpartition(".")[2]


def _find_refusal(array: Any, dtype: str, path: str) -> CkptoolError | None:
    """Return why the values of `array` cannot be read, if they cannot."""
    if _is_torch_tensor(array):
        if array.is_meta:
            hint = "Load its weights, or move them from where they are offloaded."
            return MissingError("it is on the meta device, so it has a shape but no values", path=path, hint=hint)
        if hasattr(array, "placements"):  # Slicing a DTensor would wait for the other ranks.
            return UnsupportedError("it is spread over ranks", path=path, hint="Pass its `full_tensor()`.")
        if array.is_quantized or hasattr(array, "__tensor_flatten__"):
            return UnsupportedError("it holds encoded values", path=path, hint="Pass its `dequantize()`.")
        if str(array.layout) != "torch.strided":
            return UnsupportedError("it is sparse", path=path, hint="Pass its `to_dense()`.")
    if dtype not in DTYPES:
        return UnsupportedError(f"values of dtype {dtype} cannot be decoded", path=path)
    return None


def _identify_storage(array: Any, shape: Shape) -> Hashable:
    """Return what is equal for tied arrays. A `state_dict()` has a new tensor for each name of a tied weight."""
    if _is_torch_tensor(array) and 0 not in shape:
        return str(array.device), array.untyped_storage().data_ptr()
    return id(array)


def _identify_meta(tensor: Any) -> Hashable:
    """Return what is equal for tied tensors on the meta device, where every storage has the address 0."""
    return getattr(tensor.untyped_storage(), "_cdata", id(tensor)), tensor.storage_offset()


class _LiveArrayPiece(Piece):
    """A piece that refers to a live array. Each read gives the values that the array has at that moment."""

    array: Any
    dtype: str
    offset_values: int = 0
    """Where a torch tensor starts in its storage."""

    @property
    def position(self) -> int:
        return self.offset_values

    def read(self, region: Region) -> Array:
        if tuple(self.array.shape) != self.shape or _name_dtype(self.array) != self.dtype:
            raise ChangedError("its shape or dtype has changed since it was opened", path=self.file)
        try:
            block = self.array.detach() if _is_torch_tensor(self.array) else self.array
            if region_shape(region) != self.shape:
                block = block[tuple(slice(axis.start, axis.stop, axis.step) for axis in region)]
            return _copy_to_numpy(block, self.dtype)
        except MemoryError:
            raise
        except Exception as error:  # Each framework has errors of its own, as for an array that JAX has deleted.
            raise MissingError(f"its library would not give its values ({error})", path=self.file) from error


def _copy_to_numpy(block: Any, dtype: str) -> Array:
    """Return the values in an array of their own, so that nothing done to it can reach the model."""
    if _is_torch_tensor(block):  # A slice of a Keras variable may be one, too.
        block = _view_torch_tensor(block, dtype)
    values = np.asarray(block)
    if dtype == "string":
        strings = [item.encode() if isinstance(item, str) else bytes(item) for item in values.flat]
        return string_array(strings).reshape(values.shape)
    return values.astype(array_dtype(dtype), order="C", copy=True)


def _view_torch_tensor(tensor: Any, dtype: str) -> Array:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype.startswith(("bfloat16", "float8")):
        # torch gives NumPy none of these dtypes, so their bits cross as integers of the same width.
        empty = tensor.new_empty(0)
        integers = empty.short() if dtype == "bfloat16" else empty.byte()
        bits: Array = tensor.view(integers.dtype).numpy()
        return bits.view(array_dtype(dtype))
    values: Array = tensor.numpy()
    return values
