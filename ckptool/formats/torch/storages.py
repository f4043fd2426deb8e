"""Parses the storages, shapes and dtypes that a pickle passes to torch's functions.

A storage is a flat run of bytes outside the pickle, of which each tensor is a view. A malformed argument raises
`ValueError`.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct

from ckptool import limits
from ckptool.errors import UnsupportedError
from ckptool.formats.unpickling.pickle_objects import Global, PickledObject
from ckptool.storage.sources import ByteSource
from ckptool.tables.checksums import Checksum
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape

_SEQUENCE_TYPES = (tuple, list)

PACKED_DTYPE_BITS = {"quint4x2": 4, "quint2x4": 2}
"""The quantized dtypes that put several values into a byte. Their storages count bytes, not values."""

_DTYPE_OF_STORAGE_CLASS = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
    "_Untyped": "uint8",
}
"""The other storage classes are named after their dtype, as `BFloat16Storage` and `QInt8Storage` are."""


class Storage(Struct):
    """The bytes of one storage, and the CRC that covers them."""

    source: ByteSource
    position: int
    """Roughly where the storage begins in its file."""
    checksum: Checksum | None = None


class StorageId(Struct):
    """The facts by which a pickle refers to a storage."""

    key: str
    dtype: str
    count: int
    """The number of values in the whole storage."""
    window_start: int = 0
    """The first value of the window of a storage, to which very old files may refer."""

    @classmethod
    def parse(cls, persistent_id: Any) -> StorageId:
        """Parse `("storage", class, key, device, count)`, to which the legacy container adds a window."""
        if type(persistent_id) in (tuple, list) and len(persistent_id) >= 5 and persistent_id[0] == "storage":
            _, storage_class, key, _device, count = persistent_id[:5]
            window = persistent_id[5] if len(persistent_id) > 5 else None  # A window is (its own key, start, size).
            window_start = window[1] if window else 0
            has_counts = type(count) is int and type(window_start) is int and count >= 0 and window_start >= 0
            if has_counts and type(storage_class) is Global and type(key) in (str, int):
                return cls(str(key), _get_storage_dtype(storage_class.name), count, window_start)
        raise ValueError("it refers to something other than a storage")

    @property
    def nbytes(self) -> int | None:
        """The size of the whole storage, or None if its dtype is unknown."""
        if self.dtype in PACKED_DTYPE_BITS:
            return self.count
        return self.count * DTYPES[self.dtype].item_bytes if self.dtype in DTYPES else None


@lru_cache(maxsize=64)
def _get_storage_dtype(class_name: str) -> str:
    stem = class_name.rpartition(".")[2].removesuffix("Storage")
    return _DTYPE_OF_STORAGE_CLASS.get(stem, stem.lower())


def index_storage_ids(persistent_ids: Iterable[Any]) -> dict[str, StorageId]:
    """Return the storages among a pickle's persistent ids, by key."""
    storage_ids = {}
    for persistent_id in persistent_ids:
        # A malformed id is reported for the tensors that use it.
        with suppress(ValueError, TypeError, LookupError):
            storage_id = StorageId.parse(persistent_id)
            storage_ids[storage_id.key] = storage_id
    return storage_ids


def parse_shape(value: Any) -> Shape:
    """Return a pickled tuple, list or `torch.Size` as a tuple of counts. Strides and offsets have the same form."""
    if type(value) is PickledObject and value.kind == "torch.Size":
        value = value.args[0]
    if type(value) not in _SEQUENCE_TYPES or len(value) > limits.MAX_RANK:
        raise ValueError("a shape is not a short list of counts")
    for count in value:
        if type(count) is not int or count < 0:
            raise ValueError("a shape is not a short list of counts")
    return tuple(value)


def parse_dtype(value: Any) -> str:
    """Return the name of the dtype that a global such as `torch.float32` stands for."""
    name: str = value.name.removeprefix("torch.")
    if name == "string":  # ckptool has a dtype of this name, whose values have no fixed size.
        raise ValueError("torch has no such dtype")
    return name


def make_unsupported_entry(
    path: str, dtype: str, shape: Shape, *, cause: str, hint: str | None = None, nbytes: int | None = None
) -> Entry:
    """Return the entry of a tensor that is listed, and whose reading raises an `UnsupportedError`."""
    whole = Piece(path, start=(0,) * len(shape), shape=shape)
    return Entry(dtype, shape, pieces=(whole,), nbytes=nbytes, error=UnsupportedError(cause, path=path, hint=hint))
