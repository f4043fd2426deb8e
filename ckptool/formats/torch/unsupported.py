"""Describe a sound tensor whose values ckptool cannot decode."""

from __future__ import annotations

from ckptool.errors import UnsupportedError
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.selection import Shape


def make_unsupported_entry(
    path: str, dtype: str, shape: Shape, *, cause: str, hint: str | None = None, nbytes: int | None = None
) -> Entry:
    """Return the entry of a tensor that is listed, and whose reading raises an `UnsupportedError`."""
    whole = Piece(path, start=(0,) * len(shape), shape=shape)
    return Entry(dtype, shape, pieces=(whole,), nbytes=nbytes, error=UnsupportedError(cause, path=path, hint=hint))
