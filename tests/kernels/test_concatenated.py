"""Small tensors that are compared together get the figures that each gets alone."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from ckptool.kernels.comparison import compare_blocks, compare_concatenated

SPECIAL_FLOATS = [0.0, -0.0, 1.0, 3.0, np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-44, 1.7e308, -1.7e308, 1e-200, 2.0**53]
SPECIAL_INTEGERS = [0, 1, 3, -1, 2**53, 2**53 + 1, 2**63 - 1, 2**63 - 2, -(2**63)]
DTYPES = [
    "float64",
    "float32",
    "float16",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    "int64",
    "uint64",
    "int8",
    "bool",
]


def make_values(dtype, rng, count):
    """Return values of which about a third are extreme or special."""
    is_float = "float" in np.dtype(dtype).name
    values = rng.integers(4, size=count).astype(np.float64 if is_float else np.int64)
    is_special = rng.random(count) < 0.3
    values[is_special] = rng.choice(SPECIAL_FLOATS if is_float else SPECIAL_INTEGERS, np.count_nonzero(is_special))
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def list_figures(difference):
    norms = difference.norms
    return [difference.distance, norms.a, norms.b]


@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (1, 0.5)])
def test_the_figures_are_those_of_blocks(atol, rtol):
    rng = np.random.default_rng(0)
    for dtype_a, dtype_b in product(DTYPES, repeat=2):
        sizes = rng.integers(1, 5, size=25)
        a, b = (make_values(dtype, rng, sizes.sum()) for dtype in (dtype_a, dtype_b))
        if dtype_a == dtype_b:
            b[: b.size // 2] = a[: a.size // 2]
        differences = compare_concatenated(a, b, sizes.tolist(), atol=atol, rtol=rtol)
        for found, stop, size in zip(differences, sizes.cumsum(), sizes, strict=True):
            own_a, own_b = a[stop - size : stop], b[stop - size : stop]
            # The text is compared, since a magnitude may be NaN.
            assert repr([found]) == repr(compare_concatenated(own_a, own_b, [size], atol=atol, rtol=rtol))
            alone = compare_blocks(own_a, own_b, atol=atol, rtol=rtol)
            assert (found.changed, found.max_abs, found.where) == (alone.changed, alone.max_abs, alone.where)
            assert list_figures(found) == pytest.approx(list_figures(alone), rel=1e-6, abs=0)
            assert found.compute_cosine() == pytest.approx(alone.compute_cosine(), abs=1e-6)
            if 0 < alone.max_abs < np.inf:
                assert found.magnitude == alone.magnitude


def test_tensors_that_take_several_steps_keep_their_own_values():
    sizes = [4096, 1, 700] * 30
    b = np.random.default_rng(0).standard_normal(sum(sizes))
    a = b.copy()
    a[np.cumsum(sizes) - 1] += np.arange(1, 91)
    differences = compare_concatenated(a, b, sizes, atol=0, rtol=0)
    assert [(found.changed, found.where) for found in differences] == [(1, size - 1) for size in sizes]
    assert [found.max_abs for found in differences] == pytest.approx(range(1, 91))
