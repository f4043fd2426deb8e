"""Builds the table of one GGUF file from its header, and reads its quantized tensors."""

from __future__ import annotations

import os
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats.gguf.header import (
    MAGIC,
    Q2_0_G128,
    Q2_0_ID,
    TENSOR_TYPES,
    Header,
    TensorInfo,
    TensorType,
    read_header,
    read_metadata,
)
from ckptool.formats.shards import ShardName
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import BytesPiece, StridedPiece
from ckptool.tables.table import Entry, Piece, Table, count_values
from ckptool.tensors import tiling
from ckptool.tensors.selection import Region, Shape, region_shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_TILE_VALUES = 1024 * 1024
"""The values decoded at a time, which bounds the decoder's temporaries and the blocks read at once."""
_SAMPLE_BLOCKS = 64


def read_table(file: File) -> Table:
    """List the tensors of a GGUF file, with whatever is wrong with its layout."""
    header = read_header(file)
    types = {**TENSOR_TYPES, Q2_0_ID: _identify_q2_0(header, file.size)}
    entries = {
        name: _make_entry(file, header, name, info, tensor_type=types.get(info.type_id))
        for name, info in header.tensors.items()
    }
    data_end, last_entry = _check_offsets(file.path, header, entries)

    incomplete = _diagnose_joined_files(file, header, data_end) or _diagnose_renamed_part(file.path, header)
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
    piece: BytesPiece | StridedPiece | _QuantizedPiece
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
        piece = _QuantizedPiece(
            path, origin, shape, blocks=blocks, tensor_type=tensor_type, big_endian=header.big_endian
        )
        return Entry(dtype, shape, (piece,), nbytes=nbytes, reads_as="float32")
    piece = BytesPiece(path, origin, shape, source=file, offset_bytes=offset, nbytes=nbytes)
    return Entry(dtype, shape, (piece,), nbytes=nbytes, error=UnsupportedError(cause, path=path))


def _check_offsets(path: str, header: Header, entries: dict[str, Entry]) -> tuple[int, Entry | None]:
    """Give an error to each entry that is misaligned or overlaps another.

    Return the offset in the file at which the last tensor ends, and that tensor's entry if there is one.
    """
    data_bytes = 0
    last_name = None
    for offset, name in sorted((info.offset_bytes, name) for name, info in header.tensors.items()):
        entry = entries[name]
        if 0 in entry.shape:
            continue
        if offset % header.alignment:
            cause = f"its offset, {offset}, is no multiple of the alignment, {header.alignment}"
            entry.error = CorruptError(cause, path=path)
            continue
        if last_name is not None and offset < data_bytes:
            entry.error = CorruptError(f'its bytes overlap those of "{last_name}"', path=path)
            entries[last_name].error = CorruptError(f'its bytes overlap those of "{name}"', path=path)
        end = offset + (entry.nbytes or 1)  # A tensor of unknown size has at least one byte.
        if end > data_bytes:
            data_bytes = end
            last_name = name
    if last_name is None:
        return header.size, None
    return header.data_offset + data_bytes, entries[last_name]


def _diagnose_joined_files(file: File, header: Header, data_end: int) -> CkptoolError | None:
    """Return an error if a second GGUF file begins where the data of the first one ends."""
    # Writers differ in whether they pad the last tensor.
    for start in (data_end, header.align(data_end)):
        if start + len(MAGIC) <= file.size and file.read(start, len(MAGIC)) == MAGIC:
            break
    else:
        return None
    part_count = header.layout.get("split.count", 0)
    if part_count > 1:
        mistake = "the parts of a split GGUF model were joined with `cat`"
        first_name = ShardName.numbered("NAME", 1, part_count, ".gguf")
        hint = (
            f"Each part is a whole GGUF file: keep them apart, as {first_name} and so on, "
            "and name any one. `llama-gguf-split --merge` makes one file of them."
        )
    else:
        mistake = "several GGUF files were joined, as with `cat`"
        hint = f"`head -c {start}` gives the first alone."
    cause = f"{mistake}: another starts at byte {start}, and only the first is listed"
    return CorruptError(cause, path=file.path, hint=hint)


def _diagnose_renamed_part(path: str, header: Header) -> CkptoolError | None:
    """Return an error if the file is a part of a split model and its name does not say so.

    Only its name leads from one part to the others.
    """
    count = header.layout.get("split.count", 0)
    number = header.layout.get("split.no", 0) + 1
    if count < 2:
        return None
    name = ShardName.parse(os.path.basename(path))
    if name and (name.number, name.total) == (number, count):
        return None
    if not name and header.layout.get("split.tensors.count") == len(header.tensors):
        return None  # A tool has merged the parts and kept their keys.
    cause = f"it is part {number} of a GGUF model split into {count}, but is not named so: parts are missing"
    right_name = ShardName.numbered("NAME", number, count, ".gguf")
    hint = f"Call it {right_name} and put the other parts beside it, without joining them."
    return MissingError(cause, path=path, hint=hint)


class _QuantizedPiece(Piece):
    """A tensor that is stored in quantized blocks along its last axis, and reads as float32.

    A read decodes only the blocks that its region touches.
    """

    blocks: StridedPiece
    """The same tensor undecoded, with one item for each block."""
    tensor_type: TensorType
    big_endian: bool

    def damage(self) -> CkptoolError | None:
        return self.blocks.damage()

    @property
    def position(self) -> int:
        return self.blocks.position

    @property
    def chunk(self) -> Shape:
        return (1,) * (len(self.shape) - 1) + (self.tensor_type.block_values,)

    @property
    def is_costly_to_decode(self) -> bool:
        return True

    def list_sources(self, region: Region) -> list[ByteSource]:
        return [self.blocks.source]

    def read(self, region: Region) -> Array:
        import numpy as np

        if self.big_endian:
            self._require_big_endian_scales()
        shape = region_shape(region)
        spanned_values = len(self._blocks_spanned(region[-1])) * self.tensor_type.block_values
        spanned_per_value = tiling.divide_rounding_up(spanned_values, shape[-1])
        tile = tiling.c_order_tile(shape, max(1, _TILE_VALUES // spanned_per_value))
        if tile == shape:
            return self._read_tile(region)
        # The far corner comes first, so that nothing is allocated for values that the file does not have.
        self._read_tile(tuple(axis[-1:] for axis in region))
        values = np.empty(shape, np.float32)
        for positions in tiling.iter_tiles(tuple(map(range, shape)), tile, range(len(shape))):
            index = tuple(slice(axis.start, axis.stop) for axis in positions)
            values[index] = self._read_tile(tuple(axis[part] for axis, part in zip(region, index, strict=True)))
        return values

    def _blocks_spanned(self, columns: range) -> range:
        """Return the blocks of a row, from the first to the last that `columns` touch."""
        return range(columns[0] // self.tensor_type.block_values, columns[-1] // self.tensor_type.block_values + 1)

    def _read_tile(self, region: Region) -> Array:
        """Read and decode a region that is small enough to decode at once."""
        import numpy as np

        columns = region[-1]
        width = self.tensor_type.block_values
        span = self._blocks_spanned(columns)
        blocks = self.blocks.read((*region[:-1], span))
        within = range(columns.start - span.start * width, columns[-1] + 1 - span.start * width, columns.step)
        if within.step <= width:
            return np.ascontiguousarray(self._decode(blocks)[..., within.start : within.stop : within.step])
        # Each value has a block of its own, and the blocks between them are passed over.
        touched, place = np.divmod(np.array(within), width)
        return self._decode(blocks[..., touched])[..., np.arange(len(within)) * width + place]

    def _decode(self, blocks: Array) -> Array:
        import numpy as np

        from ckptool.formats.gguf.decoding import decode

        data = np.ascontiguousarray(blocks).view(np.uint8).reshape(-1, self.tensor_type.block_bytes)
        for offset in self._big_endian_scale_offsets:
            data[:, [offset, offset + 1]] = data[:, [offset + 1, offset]]
        return decode(data, self.tensor_type).reshape(*blocks.shape[:-1], -1)

    @property
    def _big_endian_scale_offsets(self) -> tuple[int, ...]:
        """The offsets in a block at which two bytes must be swapped before it is decoded."""
        if self.big_endian and self.tensor_type.scale_offsets:
            return self.tensor_type.scale_offsets
        return ()

    def _require_big_endian_scales(self) -> None:
        """Refuse little-endian blocks in a big-endian file, which gguf 0.19's writer leaves without any sign.

        The scales give it away: their exponents lie close together, while the bits of their other byte are noise.
        """
        import numpy as np

        if not self._big_endian_scale_offsets:
            return
        blocks = self.blocks
        block_bytes = self.tensor_type.block_bytes
        scale_offset = self._big_endian_scale_offsets[0]
        blocks_in_file = (blocks.source.size - blocks.offset_bytes) // block_bytes
        count = max(1, min(_SAMPLE_BLOCKS, int(np.prod(blocks.shape)), blocks_in_file))
        data = np.frombuffer(blocks.source.read(blocks.offset_bytes, count * block_bytes), np.uint8)
        scales = data.reshape(-1, block_bytes)[:, scale_offset : scale_offset + 2]
        # Column 0 has the exponents if the scales are big-endian, and column 1 has them if they are not.
        exponents = (scales[scales.any(axis=1)] >> 2) & 0b11111
        if len(exponents) and exponents[:, 0].std() > 2 * exponents[:, 1].std() + 2:
            cause = f"the file is big-endian, but these {self.tensor_type.dtype} blocks seem to be little-endian"
            hint = "Write the model little-endian, and convert it with `gguf-convert-endian`."
            raise UnsupportedError(cause, path=self.file, hint=hint)
