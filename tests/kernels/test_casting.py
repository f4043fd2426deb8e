"""A cast rounds as IEEE 754 says."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from ckptool.kernels.casting import are_finite
from tests.support.files import save
from tests.support.jobs import read_bytes


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_casting_rounds_once_to_nearest_even(tmp_path, dtype):
    target = np.dtype(getattr(ml_dtypes, dtype, dtype))
    patterns = np.arange(1, 100, dtype=f"u{target.itemsize}")
    grid = patterns.view(target).astype(np.float64)
    ties = (grid[:-1] + grid[1:]) / 2
    values = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    assert all(Fraction(t) * 2 == Fraction(a) + Fraction(b) for t, a, b in zip(ties, grid, grid[1:], strict=False))
    expected = np.stack([patterns[:-1], patterns[:-1] + patterns[:-1] % 2, patterns[1:]])
    assert read_bytes(save(tmp_path / "m", {"w": values}), "w", dtype=dtype) == expected.tobytes()


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("half", np.float16),
        ("torch.half", np.float16),
        ("FP16", np.float16),
        ("torch.bfloat16", ml_dtypes.bfloat16),
        ("BF16", ml_dtypes.bfloat16),
        ("torch.float", np.float32),
        ("np.float64", np.float64),
        ("double", np.float64),
        ("F8_E4M3", ml_dtypes.float8_e4m3fn),
        ("F8_E5M2", ml_dtypes.float8_e5m2),
        ("float8_e4m3", ml_dtypes.float8_e4m3),
    ],
)
def test_a_dtype_may_be_spelt_as_other_libraries_do(spelling, dtype):
    values = np.float32([0.1, -3, 1e-3, 200])
    assert read_bytes({"w": values}, "w", dtype=spelling) == values.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_finite_values_are_told_by_their_bits(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(values)
    assert are_finite(values[is_finite])
    assert not any(are_finite(np.array([1, value, -1], dtype)) for value in values[~is_finite])
