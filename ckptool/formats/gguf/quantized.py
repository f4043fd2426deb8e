"""This module reads a region of a quantized GGUF tensor, and decodes only the blocks that the region touches."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.formats.gguf.tensor_types import TensorType
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Piece
from ckptool.tensors import tiling
from ckptool.tensors.selection import Region, Shape, region_shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_TILE_VALUES = 1024 * 1024
"""So many values are decoded at a time, which bounds the decoder's temporaries and the blocks read at once."""
_SAMPLE_BLOCKS = 64


class QuantizedPiece(Piece):
    """A tensor that is stored in quantized blocks along its last axis, and reads as float32."""

    blocks: StridedPiece
    """This is the same tensor undecoded, with one item for each block."""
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
        """The two bytes at each of these offsets in a block must be swapped before it is decoded."""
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
