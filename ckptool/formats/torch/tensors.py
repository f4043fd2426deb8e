"""Describes the tensor that each rebuild function in a pickle would have made, from the arguments that it is given.

`_DESCRIBERS`, at the end, has a function for each kind. A tensor of torch's refers to a storage outside the pickle,
while the values of an array of NumPy's or JAX's lie inside it.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from ckptool.errors import CorruptError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.pieces import CastPiece, PickledArrayPiece, describe_pickled_view, describe_quantized
from ckptool.formats.torch.sparse import describe_sparse
from ckptool.formats.torch.storages import StorageId, make_unsupported_entry, parse_dtype, parse_shape
from ckptool.formats.unpickling.pickle_objects import (
    PERSISTENT_ID,
    Global,
    PickledObject,
    get_attributes,
    get_kind,
    get_named_items,
    open_pickled_bytes,
    parse_state,
)
from ckptool.limits import MAX_RANK
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import PaddedStrings, StridedPiece, SubclassPiece, c_strides, fortran_strides
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES, NUMPY_KINDS, STRUCT_CODES
from ckptool.tensors.selection import Shape

_Describer: TypeAlias = Callable[[Container, PickledObject], Entry]

# NumPy 2 renamed `numpy.core` to `numpy._core`.
_RECONSTRUCT_KINDS = {"numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"}
FROM_BUFFER = "numpy._core.numeric._frombuffer"
"""The function that takes an array's data, dtype, shape and order."""
_FROM_BUFFER_KINDS = {"numpy.core.numeric._frombuffer", FROM_BUFFER}
_STATE_ARGUMENT_KINDS = {
    "jax._src.array._reconstruct_array",
    "jax._src.device_array.reconstruct_device_array",
    "dill._dill._create_array",
}
"""The functions whose third argument is the state of a NumPy array."""
ARRAY_KINDS = _RECONSTRUCT_KINDS | _FROM_BUFFER_KINDS | _STATE_ARGUMENT_KINDS
"""The functions by which a pickle rebuilds an array."""
SCALAR_KINDS = {"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"}
"""The functions by which a pickle rebuilds a NumPy scalar."""

_UNSIZED_DTYPE_NAMES = {"b": "bool", "S": "string", "O": "object", "M": "datetime64", "m": "timedelta64"}
"""The dtypes of these kinds have no number of bits in their name."""
_MAX_CHECK_RATIO = 64
"""The read of an array may spend this many times the array's size on checking the CRC of the pickle."""
_MAX_SCALAR_BYTES = 4096
_HAS_OBJECT_FLAG = 1

_REBUILD_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_SUBCLASS_KINDS = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_MAX_PLACEMENTS = 64
_INNER_TENSORS_HINT = "The tensors that it stores are listed after it."
JOIN_RANKS_HINT = "Name the folder of all the ranks' files, or a pattern, to join them."


class NumpyDtype(NamedTuple):
    """What a pickled `numpy.dtype` says about the stored items."""

    name: str
    item_bytes: int
    """0 if the size is unknown."""
    big_endian: bool
    encoding: str | None = None
    """None for anything but text."""


def is_tensor(value: Any) -> bool:
    """Return whether an unpickled value stands for a tensor, a storage or a NumPy array of plain values."""
    if type(value) is not PickledObject or value.kind not in _DESCRIBERS:
        return False
    return value.kind not in ARRAY_KINDS or get_object_items(value) is None


def is_distributed(tensor: PickledObject) -> bool:
    """Return whether a pickled tensor is a DTensor or a ShardedTensor, whose values are spread over several ranks."""
    if tensor.kind not in _SUBCLASS_KINDS or len(tensor.args) != 4 or type(tensor.args[1]) is not Global:
        return False
    return tensor.args[1].name.endswith((".DTensor", ".ShardedTensor"))


def describe_tensor(container: Container, tensor: PickledObject) -> Entry:
    """Return the entry of a pickled tensor. If its description makes no sense, only this entry has an error."""
    try:
        return _describe(container, tensor)
    except Exception as error:  # The errors are sorted only here, since a `with` for each tensor would be slow.
        return _describe_failure(container, error)


def _describe_failure(container: Container, failure: Exception) -> Entry:
    """Return the entry of a tensor whose description has raised `failure`. Raise that again unless it shows damage."""
    try:
        with translate_parser_errors(container.path, "description of a tensor", TypeError, AttributeError):
            raise failure
    except CorruptError as error:
        return Entry("unknown", shape=(), pieces=(), error=error)


def get_known_entry(tensor: PickledObject) -> Entry | None:
    """Return the entry that an ordinary tensor has kept from its first description. Other tensors keep none."""
    return tensor.state if type(tensor.state) is Entry else None


def get_subclass_attributes(tensor: PickledObject) -> dict[str, Any]:
    """Return the attributes of a tensor subclass. One without a storage of its own keeps its data in them."""
    if tensor.kind not in _SUBCLASS_KINDS or len(tensor.args) != 4:
        return {}
    return parse_state(tensor.args[3])


def _describe(container: Container, tensor: Any) -> Entry:
    if type(tensor) is PickledObject:
        if tensor.kind in _DESCRIBERS:
            return _DESCRIBERS[tensor.kind](container, tensor)
        if "." in tensor.kind:
            return _describe_unknown(container, tensor)
    raise ValueError("it is made from something other than a tensor")


def _describe_unknown(container: Container, call: PickledObject) -> Entry:
    """Describe a tensor that is rebuilt by a function of which ckptool knows nothing, not even where its shape is."""
    cause = f"it is rebuilt by {call.kind}, whose values only that function can compute"
    return make_unsupported_entry(container.path, "unknown", (), cause=cause)


def _describe_part(container: Container, tensor: Any) -> Entry:
    """Describe a plain tensor from which another is made.

    A part may have no parts of its own, or else a few nested bytes could take any time to describe.
    """
    if _DESCRIBERS.get(get_kind(tensor)) not in (_describe_typed_view, _describe_untyped_view, _describe_array):
        raise ValueError("a part of it is no plain tensor")
    return _describe(container, tensor)


def _describe_typed_view(container: Container, tensor: PickledObject) -> Entry:
    """Describe `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks, flags=None)`.

    Nearly all tensors are of this kind, and their arguments take more memory than their entries. So the entry takes
    the place of the arguments in `tensor`, where `get_known_entry` finds it.
    """
    entry = get_known_entry(tensor)
    if entry is None:
        flags = tensor.args[6] if len(tensor.args) > 6 else None
        entry = describe_pickled_view(container, tensor.args, flags=flags)
        tensor.args, tensor.state = (), entry
    return entry


def _describe_untyped_view(container: Container, tensor: PickledObject) -> Entry:
    """Describe `_rebuild_tensor_v3(storage, offset, shape, strides, requires_grad, hooks, dtype, flags=None)`."""
    flags = tensor.args[7] if len(tensor.args) > 7 else None
    return describe_pickled_view(container, tensor.args, dtype=parse_dtype(tensor.args[6]), flags=flags)


def _describe_early_tensor(container: Container, tensor: PickledObject) -> Entry:
    """Describe a tensor from before torch 0.2: an instance of a class such as `FloatTensor`, whose state is a view."""
    return describe_pickled_view(container, tensor.state)


def _describe_storage(container: Container, reference: PickledObject) -> Entry:
    """Describe a storage that was saved without a tensor around it, as a flat tensor."""
    storage_id = StorageId.parse(reference.args[0])
    shape = (storage_id.count - storage_id.window_start,)
    return describe_pickled_view(container, (reference, 0, shape, (1,)))


def _describe_parameter(container: Container, parameter: PickledObject) -> Entry:
    """Describe the tensor in a parameter. It is the first argument, or before torch 0.4 may come first in the state."""
    tensor = parameter.args[0] if parameter.args else parameter.state[0]
    return _describe(container, tensor)


def _describe_device_tensor(container: Container, tensor: PickledObject) -> Entry:
    """Describe a tensor of a device such as a TPU, which is saved as a copy on the CPU and the dtype to cast it to."""
    path = container.path
    copy = _describe_part(container, tensor.args[0])
    dtype = parse_dtype(tensor.args[1])
    if copy.error or copy.dtype == dtype:
        return copy
    if dtype not in DTYPES or any(DTYPES[name].kind in ("string", "complex") for name in (dtype, copy.dtype)):
        return make_unsupported_entry(path, dtype, copy.shape, cause=f"it is stored as {copy.dtype}, to be converted")
    stored = copy.pieces[0]
    piece = CastPiece(path, stored.start, copy.shape, stored=stored, dtype=dtype)
    return Entry(dtype, copy.shape, pieces=(piece,), nbytes=count_values(copy.shape, path) * DTYPES[dtype].item_bytes)


def _describe_subclass(container: Container, tensor: PickledObject) -> Entry:
    """Describe `_rebuild_from_type(function, class, args, state)`, whose values are those of `function(*args)`."""
    function, subclass, args, _state = tensor.args
    entry = _describe(container, PickledObject(function.name, args))
    if function.name == _REBUILD_WRAPPER and subclass.name.endswith(".DTensor"):
        return _describe_dtensor(container, tensor, entry)
    if function.name == _REBUILD_WRAPPER and subclass.name.endswith(".ShardedTensor"):
        cause = "it is a ShardedTensor, of which this file holds only one rank's part"
        return make_unsupported_entry(container.path, entry.dtype, entry.shape, cause=cause, hint=JOIN_RANKS_HINT)
    if function.name == _REBUILD_WRAPPER:
        attributes = get_subclass_attributes(tensor)
        settings = {key: _simplify(value) for key, value in attributes.items() if not is_tensor(value)}
        entry.pieces = (SubclassPiece(container.path, (0,) * len(entry.shape), entry.shape, subclass.name, settings),)
    return entry


def _simplify(attribute: Any) -> Any:
    """Return a flag, a number or a shape as it is, and anything else as the name of its class."""
    if attribute is None or type(attribute) in (bool, int, float):
        return attribute
    is_short = type(attribute) in (list, tuple) and len(attribute) <= MAX_RANK
    if is_short and all(type(size) is int for size in attribute):
        return list(attribute)
    return get_kind(attribute) or type(attribute).__name__


def _describe_dtensor(container: Container, tensor: PickledObject, whole: Entry) -> Entry:
    """Describe a distributed tensor. It can be read only if the rank that saved it held all of its values."""
    attributes = get_subclass_attributes(tensor)
    local = _describe(container, attributes["_local_tensor"])
    placements = get_attributes(attributes["_spec"]).get("placements", ())[:_MAX_PLACEMENTS]
    # Under a partial placement each rank has the whole shape, but only one term of a sum.
    is_partial = any("Partial" in get_kind(placement) for placement in placements)
    if local.shape == whole.shape and not is_partial:
        return replace(local)  # Each DTensor needs an entry of its own, even if it shares its local tensor.
    cause = "it is a DTensor, of which this file holds only one rank's part"
    hint = f"That part is listed after it, as `._local_tensor`. {JOIN_RANKS_HINT}"
    return make_unsupported_entry(container.path, whole.dtype, whole.shape, cause=cause, hint=hint)


def _describe_wrapper(container: Container, tensor: PickledObject) -> Entry:
    """Describe `_rebuild_wrapper_subclass(class, dtype, shape, ...)`, a tensor that has no storage of its own."""
    subclass, dtype, shape = tensor.args[:3]
    return make_unsupported_entry(
        container.path,
        parse_dtype(dtype),
        _parse_unstored_shape(container, shape),
        cause=f"it is a {subclass.name}, whose values only that class can compute",
        hint=_INNER_TENSORS_HINT,
    )


def _describe_quantized(container: Container, tensor: PickledObject) -> Entry:
    return describe_quantized(container, tensor, _describe_part)


def _describe_sparse(container: Container, tensor: PickledObject) -> Entry:
    return describe_sparse(container, tensor, _describe_part)


def _describe_meta(container: Container, tensor: PickledObject) -> Entry:
    """Describe `_rebuild_meta_tensor_no_storage(dtype, shape, ...)`."""
    dtype = parse_dtype(tensor.args[0])
    shape = _parse_unstored_shape(container, tensor.args[1])
    cause = "it is a meta tensor, which has a shape but no values"
    return make_unsupported_entry(container.path, dtype, shape, cause=cause, nbytes=0)


def _describe_nested(container: Container, tensor: PickledObject) -> Entry:
    """Describe a nested tensor by the flat buffer that holds its components, since these differ in shape."""
    buffer = _describe(container, tensor.args[0])
    cause = "it is a nested tensor, which is not read"
    return make_unsupported_entry(container.path, buffer.dtype, buffer.shape, cause=cause, nbytes=buffer.nbytes)


def _describe_jagged(container: Container, tensor: PickledObject) -> Entry:
    """Describe `_rebuild_njt(keywords)`, a jagged nested tensor, by the tensor that holds its components end to end."""
    values = _describe(container, get_named_items(tensor.args[0])["values"])
    if isinstance(values.error, CorruptError):
        return values
    cause = "it is a jagged nested tensor, whose components differ in shape"
    return make_unsupported_entry(container.path, values.dtype, values.shape, cause=cause, hint=_INNER_TENSORS_HINT)


def _parse_unstored_shape(container: Container, value: Any) -> Shape:
    """Parse a shape that no storage bounds, and refuse it if no array could have it."""
    shape = parse_shape(value)
    count_values(shape, container.path)
    return shape


def get_object_items(array: PickledObject) -> list[Any] | None:
    """Return the items of an array of Python objects, which is a container and no tensor. Other arrays give None."""
    state = _get_array_state(array)
    if type(state) is not tuple or not state:
        return None
    data = state[-1]
    return data if type(data) is list else None


def _describe_array(container: Container, array: PickledObject) -> Entry:
    """Return the entry of a pickled array, without reading its values."""
    path = container.path
    if array.kind not in _FROM_BUFFER_KINDS:
        pickled_shape, pickled_dtype, is_fortran, data = _get_array_state(array)[-4:]
        order = "F" if is_fortran else "C"
        axis_order = None
    else:
        data, pickled_dtype, pickled_shape, order = array.args[:4]
        axis_order = array.args[4] if len(array.args) > 4 else None
    dtype = parse_numpy_dtype(pickled_dtype)
    shape = parse_shape(pickled_shape)
    nbytes = count_values(shape, path) * dtype.item_bytes
    strides = fortran_strides(shape) if order == "F" else c_strides(shape)
    if axis_order is not None:
        shape, strides = _transpose(shape, strides, parse_shape(axis_order))
    if dtype.name not in DTYPES or not dtype.item_bytes:
        cause = f"this NumPy array of {dtype.name} cannot be decoded"
        return make_unsupported_entry(path, dtype.name, shape, cause=cause, nbytes=nbytes if nbytes else None)

    piece = _make_piece(open_pickled_bytes(path, data, nbytes), dtype, shape, strides, container.get_position(data))
    if checksum := container.deferred_pickle_checksum:
        is_worth_checking = nbytes * _MAX_CHECK_RATIO >= checksum.size
        piece = PickledArrayPiece(
            path, piece.start, shape, stored=piece, pickle_checksum=checksum, is_worth_checking=is_worth_checking
        )
    return Entry(dtype.name, shape, pieces=(piece,), nbytes=nbytes, storage=(path, id(array)))


def _describe_masked_array(container: Container, array: PickledObject) -> Entry:
    """Return the entry of a masked array, whose stored values would mislead without their mask."""
    _version, pickled_shape, pickled_dtype = array.state[:3]
    shape = parse_shape(pickled_shape)
    count_values(shape, container.path)
    dtype = parse_numpy_dtype(pickled_dtype)
    return make_unsupported_entry(container.path, dtype.name, shape, cause="it is a masked array, which is not read")


def read_scalar(path: str, scalar: PickledObject) -> Any:
    """Return a pickled NumPy scalar as a Python number or string."""
    dtype = parse_numpy_dtype(scalar.args[0])
    source = open_pickled_bytes(path, scalar.args[1], dtype.item_bytes)
    data = source.read(0, min(dtype.item_bytes, _MAX_SCALAR_BYTES))
    if dtype.name == "string":
        return data.decode(dtype.encoding or "latin-1").rstrip("\0")
    byte_order = ">" if dtype.big_endian else "<"
    return struct.unpack(byte_order + STRUCT_CODES[dtype.name], data)[0]


def holds_objects(dtype: PickledObject) -> bool:
    """Return whether the items of a pickled dtype refer to memory elsewhere, as Python objects do."""
    if dtype.kind != "numpy.dtype":  # NumPy's strings of any length are rebuilt by a function of their own.
        return True
    flags = dtype.state[7]
    return bool(flags & _HAS_OBJECT_FLAG)


def parse_numpy_dtype(dtype: PickledObject) -> NumpyDtype:
    """Return what a pickled dtype says about the stored items."""
    if dtype.kind != "numpy.dtype":  # Another package has defined it, and rebuilds it in its own way.
        return NumpyDtype("unknown", item_bytes=0, big_endian=False)
    code = dtype.args[0]
    big_endian = dtype.state[1] == ">"
    if type(code) is Global:  # The types of ml_dtypes are given by their class, and not by a code such as "f4".
        name = code.name.rpartition(".")[2]
        item_bytes = DTYPES[name].item_bytes if name in DTYPES and name != "string" else _get_stated_size(dtype)
        return NumpyDtype("unknown" if name == "string" else name, item_bytes, big_endian)
    match = re.fullmatch(r"([A-Za-z])(\d{1,9})", code)
    if not match:
        raise ValueError("its dtype has no known spelling")
    kind = match[1]
    size = int(match[2])
    if kind == "U":  # Its size counts characters of four bytes.
        return NumpyDtype("string", 4 * size, big_endian, encoding="utf-32-be" if big_endian else "utf-32-le")
    name = _UNSIZED_DTYPE_NAMES.get(kind, f"{NUMPY_KINDS.get(kind, 'void')}{8 * size}")
    return NumpyDtype(name, 1 if kind == "b" else size, big_endian)


def _get_array_state(array: PickledObject) -> Any:
    """Return what NumPy's `__setstate__` would be given, or None if the array is rebuilt in another way."""
    if array.kind in _STATE_ARGUMENT_KINDS:
        return array.args[2] if len(array.args) > 2 else None
    return array.state if array.kind in _RECONSTRUCT_KINDS else None


def _get_stated_size(dtype: PickledObject) -> int:
    """Return the item size that the state of a dtype gives, or 0 if it gives none."""
    size = dtype.state[5]
    return size if type(size) is int and 0 < size < 2**31 else 0


def _transpose(shape: Shape, strides: Shape, axes: Shape) -> tuple[Shape, Shape]:
    """Return the shape and the strides with their axes in the order `axes`."""
    if sorted(axes) != list(range(len(shape))):
        raise ValueError("its order of axes does not fit its shape")
    return tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)


def _make_piece(source: ByteSource, dtype: NumpyDtype, shape: Shape, strides: Shape, position: int) -> Piece:
    origin = (0,) * len(shape)
    unusual_strides = None if strides == c_strides(shape) else strides
    if dtype.name == "string":
        return PaddedStrings(
            source.path,
            origin,
            shape,
            source=source,
            offset_bytes=0,
            dtype=f"V{dtype.item_bytes}",
            strides=unusual_strides,
            source_position=position,
            encoding=dtype.encoding,
        )
    return StridedPiece(
        source.path,
        origin,
        shape,
        source=source,
        offset_bytes=0,
        dtype=dtype.name,
        strides=unusual_strides,
        source_position=position,
        big_endian=dtype.big_endian,
    )


_EARLY_TENSOR_TYPES = ("Double", "Float", "Half", "Long", "Int", "Short", "Char", "Byte")

_DESCRIBERS: dict[str, _Describer] = {
    PERSISTENT_ID: _describe_storage,
    "torch._utils._rebuild_tensor": _describe_typed_view,
    "torch._utils._rebuild_tensor_v2": _describe_typed_view,
    "torch._utils._rebuild_tensor_v3": _describe_untyped_view,
    "torch._utils._rebuild_parameter": _describe_parameter,
    "torch._utils._rebuild_parameter_with_state": _describe_parameter,
    "torch.nn.parameter.Parameter": _describe_parameter,
    "torch.autograd.variable.Variable": _describe_parameter,
    "torch._utils._rebuild_device_tensor_from_numpy": _describe_device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _describe_device_tensor,
    "torch._utils._rebuild_xla_tensor": _describe_device_tensor,
    "torch._utils._rebuild_qtensor": _describe_quantized,
    "torch._utils._rebuild_sparse_tensor": _describe_sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _describe_sparse,
    "torch._utils._rebuild_meta_tensor_no_storage": _describe_meta,
    "torch._utils._rebuild_nested_tensor": _describe_nested,
    "torch.nested._internal.nested_tensor._rebuild_njt": _describe_jagged,
    "torch._export.serde.serialize._reconstruct_fake_tensor": _describe_unknown,
    # Before release 0.10, joblib put each array into a file of its own.
    "joblib.numpy_pickle.NDArrayWrapper": _describe_unknown,
    "sklearn.externals.joblib.numpy_pickle.NDArrayWrapper": _describe_unknown,
    "numpy.ma.core._mareconstruct": _describe_masked_array,
    _REBUILD_WRAPPER: _describe_wrapper,
    **dict.fromkeys(_SUBCLASS_KINDS, _describe_subclass),
    **dict.fromkeys(ARRAY_KINDS, _describe_array),
    **{f"torch.{name}Tensor": _describe_early_tensor for name in _EARLY_TENSOR_TYPES},
    **{f"torch.cuda.{name}Tensor": _describe_early_tensor for name in _EARLY_TENSOR_TYPES},
}
"""The function that describes each kind of pickled object that stands for a tensor."""
