"""This module builds the table of one GGUF file from its header."""

from functools import partial
from math import prod

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.gguf.header import Header, TensorInfo, read_header, read_metadata
from ckptool.formats.gguf.layout import check_offsets, diagnose_joined_files, diagnose_renamed_part
from ckptool.formats.gguf.quantized import QuantizedPiece
from ckptool.formats.gguf.tensor_types import Q2_0_G128, Q2_0_ID, TENSOR_TYPES, TensorType
from ckptool.storage.files import File
from ckptool.tables.pieces import BytesPiece, StridedPiece
from ckptool.tables.table import Entry, Table, count_values


def read_table(file: File) -> Table:
    """List the tensors of a GGUF file, with whatever is wrong with its layout."""
    header = read_header(file)
    types = {**TENSOR_TYPES, Q2_0_ID: _identify_q2_0(header, file.size)}
    entries = {
        name: _make_entry(file, header, name, info, tensor_type=types.get(info.type_id))
        for name, info in header.tensors.items()
    }
    data_end, last_entry = check_offsets(file.path, header, entries)

    incomplete = diagnose_joined_files(file, header, data_end) or diagnose_renamed_part(file.path, header)
    problems = [error for error in (file.missing_bytes_error(data_end), incomplete) if error]
    notes = []
    unused_bytes = file.size - header.align(data_end)
    is_end_known = last_entry is None or last_entry.nbytes is not None
    if unused_bytes > 0 and is_end_known and not incomplete:
        notes.append(f"the last {unused_bytes} bytes belong to no tensor")
    return Table(
        format="gguf",
        entries=entries,
        files=[file],
        read_metadata=partial(read_metadata, file),
        problems=problems,
        complete=not incomplete,
        notes=notes,
    )


def _identify_q2_0(header: Header, file_size: int) -> TensorType | None:
    """Return the type that the number of Q2_0 stands for in this file, or None if it is an unknown one.

    Forks of llama.cpp gave that number to other types before llama.cpp took it, and no key tells them apart. Tensors
    lie back to back, so the room that each one has does. The room of the last one may have been cut short.
    """
    tensors = [info for info in header.tensors.values() if info.type_id == Q2_0_ID and 0 not in info.shape]
    if not tensors:
        return TENSOR_TYPES[Q2_0_ID]
    starts = sorted({info.offset_bytes for info in header.tensors.values()})
    ends = dict(zip(starts, [*starts[1:], header.align(file_size) - header.data_offset], strict=True))

    def fills_its_room(info: TensorInfo, tensor_type: TensorType) -> bool:
        if not info.shape or info.shape[-1] % tensor_type.block_values:
            return False
        return header.align(info.offset_bytes + tensor_type.size_bytes(prod(info.shape))) == ends[info.offset_bytes]

    candidates = (TENSOR_TYPES[Q2_0_ID], Q2_0_G128)
    all_but_last = [info for info in tensors if info.offset_bytes != starts[-1]]
    for evidence in (tensors, all_but_last):
        for tensor_type in candidates:
            if evidence and all(fills_its_room(info, tensor_type) for info in evidence):
                return tensor_type
    if not all_but_last and ends[starts[-1]] - starts[-1] < Q2_0_G128.size_bytes(prod(tensors[0].shape)):
        return TENSOR_TYPES[Q2_0_ID]  # The only such tensor is cut short, which the listing will report.
    return None


def _make_entry(file: File, header: Header, name: str, info: TensorInfo, tensor_type: TensorType | None) -> Entry:
    """Return the entry of one tensor. `tensor_type` is None for a type that ckptool does not know."""
    path = file.path
    shape = info.shape
    origin = (0,) * len(shape)
    offset = header.data_offset + info.offset_bytes
    count = count_values(shape, path, name)
    piece: BytesPiece | StridedPiece | QuantizedPiece
    if tensor_type is None:
        hint = "It is newer than this ckptool, or comes from a fork of llama.cpp."
        error = UnsupportedError(f"values of the unknown GGUF type {info.type_id} are refused", path=path, hint=hint)
        piece = BytesPiece(path, origin, shape, source=file, offset_bytes=offset, nbytes=min(count, 1))
        return Entry(f"ggml_type_{info.type_id}", shape, (piece,), error=error)

    dtype = tensor_type.dtype
    row_values = shape[-1] if shape else 1
    if row_values % tensor_type.block_values:
        cause = f"its rows of {row_values} values are not whole {dtype} blocks of {tensor_type.block_values}"
        return Entry(dtype, shape, (), error=CorruptError(cause, path=path))
    nbytes = tensor_type.size_bytes(count)
    if tensor_type.block_values == 1:
        piece = StridedPiece(
            path, origin, shape, source=file, offset_bytes=offset, dtype=dtype, big_endian=header.big_endian
        )
        return Entry(dtype, shape, (piece,), nbytes=nbytes)

    if not tensor_type.decodable:
        cause = f"values of dtype {dtype} cannot be decoded"
    elif header.big_endian and tensor_type.scale_offsets is None:
        cause = f"big-endian values of dtype {dtype} cannot be decoded"
    else:
        shape_in_blocks = (*shape[:-1], row_values // tensor_type.block_values)
        block_dtype = f"V{tensor_type.block_bytes}"
        blocks = StridedPiece(path, origin, shape_in_blocks, source=file, offset_bytes=offset, dtype=block_dtype)
        piece = QuantizedPiece(
            path, origin, shape, blocks=blocks, tensor_type=tensor_type, big_endian=header.big_endian
        )
        return Entry(dtype, shape, (piece,), nbytes=nbytes, reads_as="float32")
    piece = BytesPiece(path, origin, shape, source=file, offset_bytes=offset, nbytes=nbytes)
    return Entry(dtype, shape, (piece,), nbytes=nbytes, error=UnsupportedError(cause, path=path))
