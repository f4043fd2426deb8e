"""Defines the dtypes whose values can be read. `ls` needs this module, so each function imports NumPy for itself."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from msgspec import Struct

if TYPE_CHECKING:
    import numpy as np


Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "string"]


class DType(Struct, frozen=True):
    """How the values of a dtype are held in memory."""

    kind: Kind
    item_bytes: int
    """The size of one value. A value narrower than a byte takes a whole one, and a string takes a pointer."""
    array_name: str
    """What NumPy or ml_dtypes calls the dtype of the arrays that hold such values."""


def _define_dtypes(kind: Kind, item_bytes: int, *names: str) -> dict[str, DType]:
    return {name: DType(kind, item_bytes, array_name=name) for name in names}


DTYPES: dict[str, DType] = {
    **_define_dtypes("bool", 1, "bool"),
    **_define_dtypes("int", 1, "int2", "int4", "int8"),
    **_define_dtypes("int", 2, "int16"),
    **_define_dtypes("int", 4, "int32"),
    **_define_dtypes("int", 8, "int64"),
    **_define_dtypes("uint", 1, "uint2", "uint4", "uint8"),
    **_define_dtypes("uint", 2, "uint16"),
    **_define_dtypes("uint", 4, "uint32"),
    **_define_dtypes("uint", 8, "uint64"),
    **_define_dtypes("float", 1, "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    **_define_dtypes("float", 1, "float8_e3m4", "float8_e4m3", "float8_e8m0fnu", "float8_e4m3fn", "float8_e4m3fnuz"),
    **_define_dtypes("float", 1, "float8_e4m3b11fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    **_define_dtypes("float", 2, "float16", "bfloat16"),
    **_define_dtypes("float", 4, "float32"),
    **_define_dtypes("float", 8, "float64"),
    **_define_dtypes("complex", 8, "complex64"),
    **_define_dtypes("complex", 16, "complex128"),
}
"""The dtypes whose values can be read, by the names that ckptool shows."""
# TensorFlow's quantized types store no scale: they are plain integers under another name.
DTYPES.update({f"q{name}": DTYPES[name] for name in ("int8", "uint8", "int16", "uint16", "int32")})
DTYPES["string"] = DType("string", item_bytes=8, array_name="object")

FLOAT8 = frozenset(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"))
BYTE_CODES = FLOAT8 | {"int8", "uint8", "float4_e2m1fn"}
CODE_DTYPES = BYTE_CODES | {"int2", "uint2", "int4", "uint4", "int16", "uint16", "int32", "uint32"}
"""The dtypes in which quantized codes are stored."""

NUMPY_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "V": "void"}
"""A dtype's name without its number of bits, by the letter in a NumPy type string such as `<f4`."""
STRUCT_CODES = {
    "bool": "?",
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
}
"""With these format characters, `struct` decodes a single value, which spares importing NumPy."""
_WIDE_DTYPE_OF_KIND = {"float": "float32", "int": "int8", "uint": "uint8"}


@cache
def array_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype for one of `DTYPES`. Strings are `bytes` in an array of objects."""
    import numpy as np

    array_name = DTYPES[name].array_name
    if array_name in np.sctypeDict:
        return np.dtype(array_name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, array_name))
    return dtype


def widen_to_numpy(values: Array) -> Array:
    """Return the values in a dtype of NumPy's own. Those of ml_dtypes become float32, int8 or uint8, without loss."""
    if values.dtype.type.__module__ == "numpy":
        return values
    kind = DTYPES[values.dtype.name].kind
    return values.astype(_WIDE_DTYPE_OF_KIND[kind])


def raw_bytes(values: Array) -> memoryview:
    """Return the bytes of the values, little-endian and in C order. They are copied only if they do not lie so."""
    import numpy as np

    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def string_array(strings: list[bytes]) -> Array:
    """Return strings as a flat array of objects, which is how the values of a string tensor are held."""
    import numpy as np

    return np.fromiter(strings, object, len(strings))
