"""Undo what `paddle.save` does to a state dict to fit it into a pickle of NumPy arrays."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from ckptool.errors import CorruptError
from ckptool.formats.torch.arguments import parse_shape
from ckptool.formats.torch.containers import Container
from ckptool.formats.unpickling.pickle_objects import get_named_items
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ConcatenatedSource
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Entry, count_values

_NAME_TABLE_KEY = "StructuredToParameterName@@"
"""Every state dict that Paddle saves has this key."""
_SPLIT_TENSORS_KEY = "UnpackBigParamInfor@@"
"""Under protocols 2 and 3, Paddle splits a tensor of over 1 GiB into flat slices, and lists them under this key."""


def restore_paddle_tensors(container: Container, entries: dict[str, Entry]) -> None:
    """If the pickle is a state dict of Paddle's, change `entries` to the tensors that Paddle loads."""
    items = get_named_items(container.root)
    if _NAME_TABLE_KEY not in items:
        return
    for name, description in get_named_items(items.get(_SPLIT_TENSORS_KEY)).items():
        try:
            with translate_parser_errors(container.path, "list of a tensor's slices", TypeError):
                entries[name] = _join_slices(container.path, get_named_items(description), entries)
        except CorruptError as error:
            entries[name] = Entry("unknown", shape=(), pieces=(), error=error)

    for name, entry in entries.items():  # Paddle has no uint16, and saves bfloat16 under that name.
        if entry.dtype == "uint16" and entry.pieces and type(entry.pieces[0]) is StridedPiece:
            entries[name] = replace(entry, dtype="bfloat16", pieces=(replace(entry.pieces[0], dtype="bfloat16"),))


def _join_slices(path: str, description: dict[str, Any], entries: dict[str, Entry]) -> Entry:
    """Take the slices of one tensor out of `entries`, and return the entry of the whole."""
    shape = parse_shape(description["OriginShape"])
    pieces = []
    nbytes = 0
    for name in description["slices"]:
        if type(name) is not str:
            raise ValueError("a slice has no name")
        entry = entries.pop(name)
        [piece] = entry.pieces
        if type(piece) is not StridedPiece or len(piece.shape) != 1 or piece.source.size != entry.nbytes:
            raise ValueError("a slice is no flat array")
        pieces.append(piece)
        nbytes += piece.source.size
    kinds = {(piece.dtype, piece.big_endian) for piece in pieces}
    if len(kinds) != 1 or sum(piece.shape[0] for piece in pieces) != count_values(shape, path):
        raise ValueError("they do not make up the tensor")
    source = ConcatenatedSource(path, [piece.source for piece in pieces])
    whole = replace(pieces[0], start=(0,) * len(shape), shape=shape, source=source)
    return Entry(whole.dtype, shape, pieces=(whole,), nbytes=nbytes)
