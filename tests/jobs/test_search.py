"""Finding the first NaN, the largest value and the smallest."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import ckptool
from ckptool.jobs.search import find_index
from ckptool.pipeline.records import WorkUnit


@given(arrays(np.float32, array_shapes(min_dims=0), elements=st.sampled_from([-2, 0, 1, 5, np.nan, np.inf, -np.inf])))
def test_search_finds_what_numpy_does_across_blocks(values):
    tensor = ckptool.open({"w": values})["w"]
    is_finite = np.isfinite(values)
    mask_of_goal = {
        "nan": np.isnan(values) if np.isnan(values).any() else ~is_finite,
        "largest": is_finite & (values == values[is_finite].max(initial=-np.inf)),
        "smallest": is_finite & (values == values[is_finite].min(initial=np.inf)),
    }
    for goal, mask in mask_of_goal.items():
        expected = tuple(np.argwhere(mask)[0]) if mask.any() else None
        assert find_index(WorkUnit(tensor, "w", tensor.select()), goal, ckptool.Run(block_bytes=12)) == expected
