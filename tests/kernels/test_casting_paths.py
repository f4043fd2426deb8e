"""The fast paths of a cast give the bits that ml_dtypes and NumPy do."""

import ml_dtypes
import numpy as np
import pytest

from ckptool.kernels.casting import cast_floats, copy_as_float32
from tests.support.cases import assert_same, numpy_dtype

BYTE_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn"]


@pytest.mark.parametrize("count", [1, 257, 2**17, 2**17 + 1])
@pytest.mark.parametrize("source", BYTE_FLOATS)
def test_floats_of_one_byte_cast_through_tables(source, count):
    codes = np.random.default_rng(0).integers(2 ** int(source[5]), size=count, dtype=np.uint8)
    values = codes.view(numpy_dtype(source))[::-1]
    wide = values.astype(np.float32)
    np.testing.assert_array_equal(copy_as_float32(values), wide)
    for target in ("float64", "float32", "bfloat16", "float16", "float8_e4m3"):
        with np.errstate(all="ignore"):
            expected = wide.astype(numpy_dtype(target))
            overflowed = np.isfinite(wide).sum() - np.isfinite(expected).sum()
        result, counted = cast_floats(values, target)
        assert_same(result, expected)
        assert (counted.overflowed if counted else 0) == overflowed


@pytest.mark.parametrize("target", ["bfloat16", "float16"])
def test_float32_rounds_ties_and_subnormals_to_even(target):
    upper_bits = np.arange(2**20, dtype=np.uint32) << 12
    values = (upper_bits[:, None] + np.uint32([0, 1, 0xFFF])).view(np.float32)
    with np.errstate(all="ignore"):
        in_range = values[np.abs(values) <= float(ml_dtypes.finfo(numpy_dtype(target)).max)]
        expected = values.astype(numpy_dtype(target))
        overflowed = np.isfinite(values).sum() - np.isfinite(expected).sum()
    assert_same(cast_floats(in_range, target)[0], in_range.astype(numpy_dtype(target)))
    result, counted = cast_floats(values, target)
    assert_same(result, expected)
    assert counted.overflowed == overflowed > 0


NARROW_TARGETS = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e3m4"]


@pytest.mark.parametrize("target", ["float32", *NARROW_TARGETS])
@pytest.mark.parametrize("source", ["bfloat16", "float16"])
def test_every_value_of_16_bits_is_cast_and_counted(source, target):
    values = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(source))
    with np.errstate(all="ignore"):
        expected = values.astype(np.float32).astype(numpy_dtype(target))
        survives = np.isfinite(expected)
        overflowing = values[np.isfinite(values) & ~survives]
    np.testing.assert_array_equal(cast_floats(values, target)[0].astype(np.float32), expected.astype(np.float32))
    result, changes = cast_floats(values[survives], target)
    assert_same(result, expected[survives])
    assert changes is None
    for value in (overflowing[:1], overflowing[len(overflowing) // 2 :][:1]):
        assert not value.size or cast_floats(value, target)[1].overflowed == 1


@pytest.mark.parametrize("target", NARROW_TARGETS)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_value_next_to_a_tie_is_rounded_once(source, target):
    dtype = numpy_dtype(target)
    with np.errstate(all="ignore"):
        levels = np.arange(256**dtype.itemsize // 2, dtype=f"u{dtype.itemsize}").view(dtype)
        levels = levels[np.isfinite(levels)]
    wide = levels.astype(np.float64)
    ties = ((wide[:-1] + wide[1:]) / 2).astype(source)
    even = levels[(np.arange(len(ties)) + 1) // 2 * 2]
    for values, expected in [
        (np.nextafter(ties, 0), levels[:-1]),
        (ties, even),
        (np.nextafter(ties, np.inf), levels[1:]),
    ]:
        assert_same(cast_floats(values, target)[0], expected)
        assert_same(cast_floats(-values[2:], target)[0], -expected[2:])
