"""Codes are unpacked and scaled alike in small boxes and in large ones, which take other paths."""

import numpy as np
import pytest

from ckptool.kernels.unpacking import apply_to_blocks, can_subtract_as_bytes, decode_with_codebook, unpack_bit_stream


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_of_each_width_are_unpacked(bits):
    codes = np.random.default_rng(0).integers(2**bits, size=(3, 64), dtype=np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(3, -1)
    words = np.packbits(stream, axis=-1, bitorder="little").view(np.int32)
    np.testing.assert_array_equal(unpack_bit_stream(words, bits), codes)


@pytest.mark.parametrize("count", [6, 2**17, 2**17 + 1])
def test_each_codebook_gives_its_own_levels(count):
    rng = np.random.default_rng(0)
    words = rng.integers(256, size=count, dtype=np.uint8)
    for levels in rng.random((2, 16), np.float32):
        expected = levels[np.stack([words >> 4, words & 15], axis=1)].reshape(-1)
        np.testing.assert_array_equal(decode_with_codebook(words, 4, levels), expected)
    levels = rng.random(256, np.float32)
    np.testing.assert_array_equal(decode_with_codebook(words, 8, levels), levels[words])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("block", [(1, 1, 32), (1, 32, 1), (2, 32, 128), (1, 200, 2000)])
@pytest.mark.parametrize("rows", [range(96), range(7, 90), range(33, 35)])
@pytest.mark.parametrize("columns", [range(1024), range(5, 1001), range(130, 140)])
def test_each_value_meets_the_factor_of_its_block(dtype, block, rows, columns):
    rng = np.random.default_rng(0)
    box = (range(1, 4), rows, columns)
    owners = [np.array(axis) // size - axis.start // size for axis, size in zip(box, block, strict=True)]
    factors = rng.integers(50, size=[axis[-1] + 1 for axis in owners]).astype(dtype)
    values = rng.integers(50, size=[len(axis) for axis in box]).astype(dtype)
    expected = values - factors[np.ix_(*owners)]
    buffer_size = np.getbufsize()
    apply_to_blocks(np.subtract, values, factors, box=box, block=block)
    np.testing.assert_array_equal(values, expected)
    assert np.getbufsize() == buffer_size


def test_differences_that_leave_int8_are_not_taken_as_bytes():
    assert can_subtract_as_bytes(np.uint8([0, 255]), np.uint8([128]))
    assert not can_subtract_as_bytes(np.uint8([0, 255]), np.uint8([127]))
    assert not can_subtract_as_bytes(np.int8([-128]), np.int8([1]))
    assert not can_subtract_as_bytes(np.uint8([1]), np.float32([0.5]))
