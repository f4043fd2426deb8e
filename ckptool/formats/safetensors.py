"""Reads safetensors files: an 8-byte length, a JSON header of that length, and then raw little-endian values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.detection import Format, Probe
from ckptool.formats.recorded_steps import read_step_from_metadata
from ckptool.storage.documents import find_duplicate_key, require_limited_depth
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import BytesPiece, PackedPiece, StridedPiece
from ckptool.tables.table import Entry, Piece, Table, count_values
from ckptool.tensors.selection import Shape

_LIBRARY_MAX_HEADER_BYTES = 100_000_000

STORED_DTYPES = {
    "BOOL": ("bool", 8),
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}
"""For each dtype's name in a header, ckptool's name for it and the bits of one value."""

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _TensorInfo(msgspec.Struct, gc=False):
    """One tensor, as the header describes it."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


_decode_tensor_info = msgspec.json.Decoder(_TensorInfo).decode


def open_safetensors(file: File) -> Table:
    """Return the table of one safetensors file."""
    table = read_table(file)
    table.files = [file]
    return table


def read_table(file: ByteSource) -> Table:
    """Return the table of safetensors data, which may lie inside another file. The caller sets the table's `files`."""
    path = file.path
    header_bytes = int.from_bytes(file.read(0, 8), "little")
    if header_bytes > limits.MAX_HEADER_BYTES:
        cause = f"its header would take {header_bytes} bytes, and ckptool's limit is {limits.MAX_HEADER_BYTES}"
        raise CorruptError(f"not a safetensors file: {cause}", path=path)
    data_offset = 8 + header_bytes
    with translate_parser_errors(path, "safetensors header", msgspec.MsgspecError):
        fields, metadata = _parse_header(path, file.read(8, header_bytes))
        entries, is_in_order = _make_entries(file, data_offset, fields)
    notes = []
    if header_bytes > _LIBRARY_MAX_HEADER_BYTES:
        notes.append(f"its header takes {header_bytes} bytes; the safetensors library refuses one over 100 MB")
    problems = [] if is_in_order else list(_iter_layout_problems(file, data_offset, fields, entries))
    return Table("safetensors", entries, read_metadata=lambda: metadata, problems=problems, notes=notes)


def _parse_header(path: str, header: bytes) -> tuple[dict[str, msgspec.Raw], dict[str, Any]]:
    """Return the undecoded JSON of each tensor by its name, and the file's metadata."""
    count = header.count(b'"data_offsets"')
    limits.require_within(count, limits.MAX_TENSORS, "tensors", path)
    fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
    raw_metadata = bytes(fields.pop("__metadata__", b"null"))
    metadata = require_limited_depth(msgspec.json.decode(raw_metadata, type=dict[str, Any] | None) or {})
    # A JSON parser keeps the last of two equal keys. The slow check runs only if the count is off.
    if count != len(fields):
        duplicate = find_duplicate_key(header)
        if duplicate is not None:
            raise ValueError(f'it names "{duplicate}" twice')
    return fields, metadata


def _make_entries(file: ByteSource, data_offset: int, fields: dict[str, msgspec.Raw]) -> tuple[dict[str, Entry], bool]:
    """Return the entries, and whether they fill the file in the header's order, which leaves no layout to check.

    A header may have a million tensors but few dtypes and shapes, so each combination of these is checked once.
    """
    path = file.path
    entries = {}
    is_in_order = True
    previous_end = 0
    checked: dict[tuple[str, Shape, int], tuple[str, Shape, Shape, int]] = {}
    for name, raw_info in fields.items():
        info = _decode_tensor_info(raw_info)
        begin, end = info.data_offsets
        if begin != previous_end or end < begin:
            is_in_order = False
        previous_end = end
        key = (info.dtype, info.shape, end - begin)
        if known := checked.get(key):
            # Nearly every tensor takes this path, so the arguments go by position, which is faster.
            dtype, origin, shape, nbytes = known
            piece = StridedPiece(path, origin, shape, file, data_offset + begin, dtype)
            entries[name] = Entry(dtype, shape, (piece,), nbytes)
            continue
        entry = _make_entry(file, data_offset, name, info)
        entries[name] = entry
        if entry.pieces and isinstance(entry.pieces[0], StridedPiece):
            checked[key] = (entry.dtype, entry.pieces[0].start, entry.shape, end - begin)
    return entries, is_in_order and data_offset + previous_end == file.size


def _make_entry(file: ByteSource, data_offset: int, name: str, info: _TensorInfo) -> Entry:
    path = file.path
    shape = info.shape
    origin = (0,) * len(shape)
    begin, end = info.data_offsets
    offset = data_offset + begin
    nbytes = end - begin
    count = count_values(shape, path, name)
    dtype, bits = STORED_DTYPES.get(info.dtype, (info.dtype.lower(), 0))
    error: CkptoolError | None = None
    if nbytes < 0 or (bits and count * bits != nbytes * 8):
        error = CorruptError(f"the header gives {nbytes} bytes for {count} {dtype} values", path=path)
        return Entry(dtype, shape, (), error=error)
    piece: Piece
    if bits >= 8:
        piece = StridedPiece(path, origin, shape, source=file, offset_bytes=offset, dtype=dtype)
    elif bits == 4:
        packed = StridedPiece(path, (0,), (nbytes,), source=file, offset_bytes=offset, dtype="uint8")
        piece = PackedPiece(path, origin, shape, packed=packed, dtype=dtype, bits=bits)
    else:  # The dtype is unknown, or has 6 bits, for which the format defines no packing.
        piece = BytesPiece(path, origin, shape, source=file, offset_bytes=offset, nbytes=nbytes)
        error = UnsupportedError(f"values of dtype {dtype} cannot be decoded", path=path)
    return Entry(dtype, shape, (piece,), nbytes=nbytes, error=error)


def _iter_layout_problems(
    file: ByteSource, data_offset: int, fields: dict[str, msgspec.Raw], entries: dict[str, Entry]
) -> Iterator[CkptoolError]:
    """Yield an error unless the tensors fill the rest of the file. Entries that overlap get errors of their own."""
    last_end = 0
    last_name = ""
    unused_bytes = 0
    ranges = [(_decode_tensor_info(raw_info).data_offsets, name) for name, raw_info in fields.items()]
    for (begin, end), name in sorted(ranges):
        if begin < min(last_end, end):
            entries[name].error = CorruptError(f'its bytes overlap those of "{last_name}"', path=file.path)
            entries[last_name].error = CorruptError(f'its bytes overlap those of "{name}"', path=file.path)
        elif begin > last_end:
            unused_bytes += begin - last_end
        if end > last_end:
            last_end = end
            last_name = name
    unused_bytes += file.size - data_offset - last_end
    if error := file.missing_bytes_error(data_offset + last_end):
        yield error
    elif unused_bytes:
        hint = "The safetensors library refuses such a file. Was a download appended to an earlier one?"
        yield CorruptError(f"{unused_bytes} bytes belong to no tensor", path=file.path, hint=hint)


def _sniff(probe: Probe) -> bool:
    header_bytes = int.from_bytes(probe.head[:8], "little")
    is_plausible = 2 <= header_bytes <= max(limits.MAX_HEADER_BYTES, probe.file.size)
    return is_plausible and probe.head[8:].lstrip().startswith(b"{")


FORMAT = Format(
    "safetensors",
    open_safetensors,
    _sniff,
    suffixes=(".safetensors", ".sft"),
    is_preferred=True,
    read_step=read_step_from_metadata,
    likely_names=(
        ("model.safetensors.index.json",),
        ("diffusion_pytorch_model.safetensors.index.json", "model.safetensors"),
        ("diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    ),
)
