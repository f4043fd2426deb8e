"""Decodes quantized blocks to float32, bit for bit as the `gguf` package does.

The commonest types are decoded here, in place and in fewer passes, and so are Q1_0 and Q2_0, which the package lacks.
The order of the floating-point operations is the package's, since another could change a last bit or a zero's sign.
"""

from collections.abc import Callable

import numpy as np

from ckptool.formats.gguf.header import TensorType
from ckptool.tensors.dtypes import Array

_STEP_VALUES = 256 * 1024
"""The values decoded in one step, few enough that the passes over them stay in the processor's cache."""

_Q2_0_INTEGERS = ((np.arange(256)[:, None] >> [0, 2, 4, 6]) & 0b11).astype(np.int8) - 1
"""For each byte of Q2_0, the four integers from -1 to 2 that it stands for."""


def decode(blocks: Array, tensor_type: TensorType) -> Array:
    """Return a row of float32 values for each row of `blocks`, which holds the little-endian bytes of one block."""
    values = np.empty((len(blocks), tensor_type.block_values), np.float32)
    decoder = _DECODERS.get(tensor_type.dtype)
    step = _STEP_VALUES // tensor_type.block_values
    with np.errstate(all="ignore"):  # A scale may be infinite, which is for `scan` to report.
        for first in range(0, len(blocks), step):
            part = blocks[first : first + step]
            out = values[first : first + step]
            if decoder:
                decoder(part, out)
            else:
                out[:] = _decode_with_package(part, tensor_type).reshape(out.shape)
    return values


def _decode_with_package(blocks: Array, tensor_type: TensorType) -> Array:
    import gguf

    # The blocks go in as one row, since the package loops over rows in Python.
    values: Array = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[tensor_type.dtype.upper()])
    return values


def _read_float16(blocks: Array, offset: int) -> Array:
    """Return, as a column of float32, the float16 that each block has at `offset`."""
    return blocks[:, offset : offset + 2].view("<f2").astype(np.float32)


def _copy_field(blocks: Array, start: int, stop: int, run_bytes: int) -> Array:
    """Copy bytes `start` to `stop` of every block into rows of `run_bytes`, which NumPy passes over in one loop."""
    return np.ascontiguousarray(blocks[:, start:stop]).reshape(-1, run_bytes)


def _split_bits(packed: Array, bits: int) -> Array:
    """Unpack each row of bytes into a byte for each field: first the lowest `bits` of every byte, then the next."""
    run = f"V{packed.shape[1]}"
    fields = np.empty((len(packed), 8 // bits), run)
    words = packed.view(np.uint64)
    mask = np.uint64(0x0101010101010101 * (2**bits - 1))
    for number in range(8 // bits):
        fields[:, number : number + 1] = (words >> np.uint64(number * bits) & mask).view(run)
    return fields.view(np.uint8).reshape(-1)


def _apply_scales(integers: Array, scales: Array, out: Array) -> Array:
    """Fill `out` with `integers` times the scale of their group, and return it with a row for each group."""
    groups = out.reshape(scales.size, -1)
    groups[:] = integers.reshape(groups.shape)
    groups *= scales.reshape(-1, 1)
    return groups


def _decode_q8_0(blocks: Array, out: Array) -> None:
    integers = _copy_field(blocks, 2, 34, run_bytes=32).view(np.int8)
    _apply_scales(integers, _read_float16(blocks, 0), out)


def _decode_q4_0(blocks: Array, out: Array) -> None:
    codes = _split_bits(_copy_field(blocks, 2, 18, run_bytes=16), bits=4)
    _apply_scales(codes.view(np.int8) - 8, _read_float16(blocks, 0), out)


def _decode_q1_0(blocks: Array, out: Array) -> None:
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").view(np.int8)
    _apply_scales(2 * bits - 1, _read_float16(blocks, 0), out)


def _decode_q2_0(blocks: Array, out: Array) -> None:
    """Decode blocks of a float16 scale and four 2-bit codes to a byte, the first in the low bits."""
    integers = _Q2_0_INTEGERS.take(blocks[:, 2:], axis=0)
    _apply_scales(integers, _read_float16(blocks, 0), out)


def _apply_scales_and_minimums(blocks: Array, integers: Array, out: Array) -> None:
    """Fill `out` for Q4_K or Q5_K, which pack a 6-bit scale and minimum for each of 8 groups into 12 bytes."""
    first, second, rest = np.ascontiguousarray(blocks[:, 4:16].view(np.uint32).T)
    scales = np.stack([first & 0x3F3F3F3F, rest & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)
    minimums = np.stack([second & 0x3F3F3F3F, rest >> 4 & 0x0F0F0F0F | second >> 2 & 0x30303030], axis=1)
    groups = _apply_scales(integers, _read_float16(blocks, 0) * scales.view(np.uint8), out)
    groups -= (_read_float16(blocks, 2) * minimums.view(np.uint8)).reshape(-1, 1)


def _decode_q4_k(blocks: Array, out: Array) -> None:
    codes = _split_bits(_copy_field(blocks, 16, 144, run_bytes=32), bits=4)
    _apply_scales_and_minimums(blocks, codes, out)


def _decode_q5_k(blocks: Array, out: Array) -> None:
    low = _split_bits(_copy_field(blocks, 48, 176, run_bytes=32), bits=4)
    high = _split_bits(_copy_field(blocks, 16, 48, run_bytes=32), bits=1)
    _apply_scales_and_minimums(blocks, low | high * 16, out)


def _decode_q6_k(blocks: Array, out: Array) -> None:
    low = _split_bits(_copy_field(blocks, 0, 128, run_bytes=64), bits=4)
    high = _split_bits(_copy_field(blocks, 128, 192, run_bytes=32), bits=2)
    scales = _read_float16(blocks, 208) * blocks[:, 192:208].view(np.int8)
    _apply_scales((low | high * 16).view(np.int8) - 32, scales, out)


_DECODERS: dict[str, Callable[[Array, Array], None]] = {
    "q1_0": _decode_q1_0,
    "q2_0": _decode_q2_0,
    "q2_0_g128": _decode_q2_0,
    "q4_0": _decode_q4_0,
    "q8_0": _decode_q8_0,
    "q4_k": _decode_q4_k,
    "q5_k": _decode_q5_k,
    "q6_k": _decode_q6_k,
}
