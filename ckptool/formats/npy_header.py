"""Parses the header of a `.npy` array, a Python literal that gives its dtype, order and shape."""

import ast
import re
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.patterns import compile_lazily
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource
from ckptool.tables.table import count_values
from ckptool.tensors.dtypes import DTYPES, NUMPY_KINDS
from ckptool.tensors.selection import Shape

NPY_MAGIC = b"\x93NUMPY"
_LENGTH_BYTES_BY_VERSION = {1: 2, 2: 4, 3: 4}
_DESCR = compile_lazily(r"([<>|=]?)([A-Za-z])([0-9]{0,8})(\[\w+\])?")
_TIME_DTYPES = {"M": "datetime64", "m": "timedelta64"}
# Of the types in ml_dtypes, only these have a descr of their own. Plain bytes would be `|V2`.
_ML_DTYPES = {"<V2": "bfloat16", ">V2": "bfloat16", "<f1": "float8_e5m2", "|f1": "float8_e5m2"}


class ItemType(NamedTuple):
    """The type of an array's items, which the header calls its `descr`."""

    dtype: str
    item_bytes: int | None
    """None where the data is a pickle, or the type is unknown."""
    big_endian: bool = False
    encoding: str | None = None
    """The encoding of strings of text, and None for strings of bytes."""


class Header(NamedTuple):
    """What the header says of one array, and the offset at which its values begin."""

    item: ItemType
    shape: Shape
    fortran_order: bool
    data_offset: int

    @property
    def nbytes(self) -> int | None:
        """The size of the values, or None where the header does not tell."""
        return None if self.item.item_bytes is None else prod(self.shape) * self.item.item_bytes


def read_header(source: ByteSource, offset: int = 0) -> Header:
    """Read the header of the array that begins at `offset`."""
    path = source.path
    start = source.read(offset, 10)
    if not start.startswith(NPY_MAGIC):
        raise CorruptError(f"not a .npy array (it starts with {start[:6].hex(' ')})", path=path)
    major, minor = start[6:8]
    if major not in _LENGTH_BYTES_BY_VERSION:
        raise UnsupportedError(f"version {major}.{minor} of the .npy format is unknown", path=path)
    width = _LENGTH_BYTES_BY_VERSION[major]
    length_field = start[8:] if width == 2 else source.read(offset + 8, width)
    length = int.from_bytes(length_field, "little")
    offset += 8 + width
    if length > limits.MAX_NPY_HEADER_BYTES:
        if offset + length <= source.size:  # A record of very many fields has such a header.
            raise limits.limit_error(length, limits.MAX_NPY_HEADER_BYTES, "bytes of .npy header", path)
        raise CorruptError(f"damaged .npy header (it would take {length} bytes, over the limit)", path=path)
    # Python's parser reports deep nesting as a MemoryError.
    with translate_parser_errors(path, ".npy header", TypeError, MemoryError):
        item, shape, fortran_order = _parse_literal(source.read(offset, length))
    count_values(shape, path)
    return Header(item, shape, fortran_order=fortran_order, data_offset=offset + length)


@lru_cache(maxsize=64)
def _parse_literal(text: bytes) -> tuple[ItemType, Shape, bool]:
    """Return the item type, the shape, and whether the values are in Fortran order."""
    # Python 2 wrote `3L`. Escapes and other encodings occur only in the names of fields, which are not used.
    literal = re.sub(r"(?<=\d)L\b|\\.", "", text.decode("latin-1")).strip()
    try:
        fields = ast.literal_eval(literal)
        descr = fields["descr"]
        shape = fields["shape"]
        fortran_order = fields["fortran_order"]
    except (SyntaxError, ValueError, TypeError, KeyError) as error:
        raise ValueError("it is not a dict of descr, fortran_order and shape") from error
    if not isinstance(fortran_order, bool):
        raise ValueError("fortran_order is neither True nor False")
    return _parse_descr(descr), _require_shape(shape), fortran_order


def _require_shape(sizes: Any) -> Shape:
    if not isinstance(sizes, tuple) or not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise ValueError("a shape is not a tuple of sizes")
    return sizes


def _parse_descr(descr: Any) -> ItemType:
    if isinstance(descr, list):
        return ItemType("record", _record_bytes(descr))
    match = _DESCR.fullmatch(descr)
    if not match:
        return ItemType(f"unknown({descr[:40]})", None)
    big_endian = match[1] == ">"
    kind = match[2]
    size = int(match[3] or 0)
    if kind == "O":
        return ItemType("object", None)
    if kind == "U":
        return ItemType("string", 4 * size, encoding="utf-32-be" if big_endian else "utf-32-le")
    if kind == "S":
        return ItemType("string", size)
    if kind in _TIME_DTYPES:
        return ItemType(_TIME_DTYPES[kind] + (match[4] or ""), size)
    dtype = "bool" if (kind, size) == ("b", 1) else _ML_DTYPES.get(descr)
    if dtype is None and kind in NUMPY_KINDS:
        dtype = f"{NUMPY_KINDS[kind]}{8 * size}"
    return ItemType(dtype or f"unknown({descr})", item_bytes=size or None, big_endian=big_endian and dtype in DTYPES)


def _record_bytes(fields: list[Any]) -> int | None:
    """Return the size of a record, if it is known.

    Each field is `(name, descr)` or `(name, descr, shape)`. Padding is a field too.
    """
    total = 0
    for _, descr, *shape in fields:
        item_bytes = _parse_descr(descr).item_bytes
        if item_bytes is None:
            return None
        count = prod(_require_shape(shape[0])) if shape else 1
        total += item_bytes * count
        if total >= 2**63:
            raise ValueError("its records are impossibly large")
    return total
