"""Describe the arrays and scalars of NumPy and JAX, whose values lie inside the pickle."""

from __future__ import annotations

import re
import struct
from typing import Any, NamedTuple

from ckptool.formats.torch.arguments import parse_shape
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.pieces import PickledArrayPiece
from ckptool.formats.torch.unsupported import make_unsupported_entry
from ckptool.formats.unpickling.pickle_objects import Global, PickledObject
from ckptool.formats.unpickling.pickled_bytes import open_pickled_bytes
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import PaddedStrings, StridedPiece, c_strides, fortran_strides
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES, NUMPY_KINDS, STRUCT_CODES
from ckptool.tensors.selection import Shape

# NumPy 2 renamed `numpy.core` to `numpy._core`.
_RECONSTRUCT_KINDS = {"numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"}
FROM_BUFFER = "numpy._core.numeric._frombuffer"
"""This function takes an array's data, dtype, shape and order."""
_FROM_BUFFER_KINDS = {"numpy.core.numeric._frombuffer", FROM_BUFFER}
_STATE_ARGUMENT_KINDS = {
    "jax._src.array._reconstruct_array",
    "jax._src.device_array.reconstruct_device_array",
    "dill._dill._create_array",
}
"""The third argument of these functions is the state of a NumPy array."""
ARRAY_KINDS = _RECONSTRUCT_KINDS | _FROM_BUFFER_KINDS | _STATE_ARGUMENT_KINDS
"""A pickle rebuilds an array by calling one of these functions."""
SCALAR_KINDS = {"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"}
"""A pickle rebuilds a NumPy scalar by calling one of these functions."""

_UNSIZED_DTYPE_NAMES = {"b": "bool", "S": "string", "O": "object", "M": "datetime64", "m": "timedelta64"}
"""The dtypes of these kinds have no number of bits in their name."""
_MAX_CHECK_RATIO = 64
"""The read of an array may spend this many times the array's size on checking the CRC of the pickle."""
_MAX_SCALAR_BYTES = 4096
_HAS_OBJECT_FLAG = 1


class NumpyDtype(NamedTuple):
    """This holds what a pickled `numpy.dtype` says about the stored items."""

    name: str
    item_bytes: int
    """The size is 0 if it is unknown."""
    big_endian: bool
    encoding: str | None = None
    """Only text has an encoding."""


def get_object_items(array: PickledObject) -> list[Any] | None:
    """Return the items of an array of Python objects, which is a container and no tensor. Other arrays give None."""
    state = _get_array_state(array)
    if type(state) is not tuple or not state:
        return None
    data = state[-1]
    return data if type(data) is list else None


def describe_array(container: Container, array: PickledObject) -> Entry:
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


def describe_masked_array(container: Container, array: PickledObject) -> Entry:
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
