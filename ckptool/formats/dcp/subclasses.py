"""Find the tensors of a DCP folder that are subclasses, such as torchao's, whose values cannot be decoded.

The metadata describes them as plain tensors. Only a chunk itself tells, and a listing should open as few of
those as it can, so it opens the chunks whose length does not fit their values.
"""

from __future__ import annotations

from ckptool.formats.dcp.chunks import Chunk
from ckptool.storage.store import Store
from ckptool.tables.table import Entry

_USUAL_ARCHIVE_BYTES = range(700, 1750)
"""The archive around the values of a plain tensor takes this much, depending on the release of torch."""
_MAX_SMALL_CHUNK_BYTES = 16 * 1024
"""In a chunk up to this size, a subclass's longer pickle can make up for what its quantized values save."""


def flag_subclasses(store: Store, entries: dict[str, Entry]) -> None:
    """Give an `UnsupportedError` to each entry whose first chunk is found to be sound, but cannot be decoded."""
    unusual = []
    small = []
    for entry in entries.values():
        chunk = entry.pieces[0] if entry.pieces else None
        # A compressed chunk would have to be read whole.
        if entry.error or not isinstance(chunk, Chunk) or chunk.is_safetensors or chunk.byte_range.transforms:
            continue
        if chunk.byte_range.length - chunk.nbytes not in _USUAL_ARCHIVE_BYTES:
            unusual.append(chunk)
        elif chunk.nbytes <= _MAX_SMALL_CHUNK_BYTES:
            small.append(chunk)
    if _flag_tensors_of(store, entries, unusual):
        _flag_tensors_of(store, entries, small)


def _flag_tensors_of(store: Store, entries: dict[str, Entry], chunks: list[Chunk]) -> bool:
    """Open `chunks`, set the errors of their tensors, and return whether there was any."""
    errors = store.map(Chunk.find_decoding_error, chunks)
    for chunk, error in zip(chunks, errors, strict=True):
        entries[chunk.tensor_name].error = error
    return any(errors)
