import json
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import ckptool
from ckptool.pipeline.state_file import StateFile
from tests.support.cases import Case, flip_bit
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.strategies import index_text, selected, sharded_tensors, stored
from tests.support.tensorflow_files import save_v2

RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal(300_001)


def scan_one(tmp_path, values, **options):
    [row] = ckptool.scan(save(tmp_path / "m", {"w": values}), run=ckptool.Run(**options))
    return row


@pytest.mark.parametrize("size", [7, 100_000])
def test_a_constant_tensor_has_its_value_as_mean_and_no_deviation(tmp_path, size):
    row = scan_one(tmp_path, np.full(size, 0.1), block_bytes=30_000)
    assert (row.mean, row.std) == (0.1, 0.0)


@pytest.mark.parametrize("values", [np.full(3, np.nan), np.zeros((2, 0)), np.array([1j, np.nan], np.complex64)])
def test_figures_are_null_without_finite_ordered_values(tmp_path, values):
    row = scan_one(tmp_path, values)
    assert (row.min, row.max, row.mean, row.std, row.nan) == (None, None, None, None, np.isnan(values).sum())


@settings(max_examples=200)
@given(sharded_tensors(["float32", "float16"]))
def test_any_selection_of_any_sharding_agrees_with_numpy(example):
    values, boxes, index, storage = example
    values = np.where(values % 11 == 0, np.nan, np.where(values % 13 == 0, -np.inf, values)).astype(values.dtype)
    part = selected(values, index).astype(np.float64)
    with stored(values, boxes, storage) as (path, _):
        [row] = ckptool.scan(path, f"w[{index_text(index)}]", histogram=True, run=ckptool.Run(block_bytes=24))
    finite, places = part[np.isfinite(part)], np.argwhere(~np.isfinite(part))
    assert (row.shape, row.count, row.nan, row.inf) == (
        part.shape,
        part.size,
        np.isnan(part).sum(),
        np.isinf(part).sum(),
    )
    assert row.first_nonfinite == (tuple(places[0]) if len(places) else None)
    if finite.size:
        assert (row.min, row.max, row.mean, row.std) == pytest.approx(
            (finite.min(), finite.max(), finite.mean(), finite.std())
        )
        assert row.histogram.counts == np.histogram(finite, row.histogram.edges)[0].tolist()


def test_no_byte_is_read_twice(tmp_path, reads):
    values = NORMAL[:4096].reshape(64, 64)
    boxes = {"w": [(slice(0, 64), slice(first, first + 16)) for first in range(0, 64, 16)]}
    checkpoint = ckptool.open(save_v2(tmp_path / "m", {"w": values, "v": values}, boxes))
    reads.clear()
    ckptool.scan(checkpoint, run=ckptool.Run(block_bytes=3000))
    assert sum(reads) == 2 * values.nbytes


def test_a_bad_tensor_or_checkpoint_does_not_stop_the_others(tmp_path):
    case = Case("tf2-run").copy_to(tmp_path)
    flip_bit(case.folder / "model.ckpt-100.data-00000-of-00001", 5)
    rows = ckptool.scan([tmp_path / "absent", case.folder / "model.ckpt-*", case.path])
    steps = [str(case.folder / f"model.ckpt-{step}") for step in (90, 100, 200)]
    assert [row.checkpoint for row in rows[1::10]] == steps
    assert [(row.checkpoint, row.name) for row in rows if row.error] == [
        (str(tmp_path / "absent"), None),
        (steps[1], "embed"),
    ]
    assert [(row.name, row.first_nonfinite) for row in rows if row.nan] == [("layers/2/kernel", (3, 5))]
    assert len(rows) == 31


def test_tensors_of_a_missing_shard_get_rows_of_their_own(tmp_path):
    case = Case("safetensors-sharded").copy_to(tmp_path)
    (case.folder / "model-00001-of-00003.safetensors").unlink()
    rows = ckptool.scan(case.path)
    assert {row.name for row in rows} == case.listing.keys()
    assert [row.name for row in rows if row.error and "missing" in row.error] == ["embed"]
    assert not any(row.error for row in ckptool.scan(case.path, "layers.*"))


@pytest.mark.parametrize("size", [5, 6000])
@pytest.mark.parametrize(
    "values",
    [
        NORMAL * 1e300,
        NORMAL * 1e-300,
        NORMAL + 1e9,
        (NORMAL * 1e37).astype(np.float32),
        np.where(NORMAL > 0.5, np.inf, NORMAL).astype(np.float16),
        NORMAL.astype(ml_dtypes.bfloat16),
        np.tile(np.int8([-128, 3]), 3000),
        np.tile(np.int64([-(2**63), 2**63 - 1]), 3000),
        np.tile(np.uint64([2**64 - 1, 0]), 3000),
        NORMAL > 0,
        np.tile(np.complex64([3e38 + 3e38j, np.nan, 1j]), 2000),
        NORMAL[:12000].view(np.complex128) * 1e200,
    ],
    ids=lambda values: values.dtype.name,
)
def test_l2_and_abs_max_cover_the_finite_values_of_any_dtype(tmp_path, values, size):
    values = values[:size]
    path = tmp_path / "m.npy"
    if values.dtype == ml_dtypes.bfloat16:
        path = save(tmp_path / "m", {"w": values})
    else:
        np.save(path, values)
    [row] = ckptool.scan(path, run=ckptool.Run(block_bytes=20_000))
    magnitudes = [abs(value) for value in values[np.isfinite(values)].tolist()]
    assert row.l2 == pytest.approx(math.hypot(*magnitudes), rel=1e-6, abs=0)
    assert row.abs_max == (pytest.approx(max(magnitudes)) if values.dtype.kind == "c" else max(magnitudes))


def test_a_norm_beyond_float64_is_infinite_and_one_of_no_values_is_null(tmp_path):
    path = save(tmp_path / "m", {"huge": np.full(9, 1e308), "nan": np.full(2, np.nan)})
    rows = json_lines(command("scan", path, "--json").stdout)
    assert [(row["l2"], row["abs_max"]) for row in rows] == [("Infinity", 1e308), (None, None)]


def stop_as_version_1(paths, state):
    """Leave a state with the first checkpoint finished and the second begun, and without what version 1 lacked."""

    def strip(value):
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if key not in ("magnitudes", "l2", "abs_max")}
        return [strip(item) for item in value] if isinstance(value, list) else value

    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(paths, run=ckptool.Run(state, max_bytes=5000, block_bytes=512))
    file = StateFile(str(state))
    assert "rows/0" in file.values
    stripped = {key: json.dumps(strip(json.loads(data))).encode() for key, data in file.values.items()}
    file.commit(stripped, version=1)
    file.close()


@pytest.mark.parametrize("first_is_gone", [False, True])
def test_complex_tensors_of_a_released_state_are_read_again(tmp_path, caplog, first_is_gone):
    values = NORMAL[:512].view(np.complex128)
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for path in paths:
        np.save(path, values)
    stop_as_version_1(paths, tmp_path / "state")
    if first_is_gone:
        paths[0].unlink()
    rows, _ = in_steps(lambda run: ckptool.scan(paths, run=run), tmp_path / "state", block_bytes=512)
    figures = pytest.approx((np.linalg.norm(values), np.abs(values).max()))
    assert [(row.l2, row.abs_max) for row in rows] == [(None, None) if first_is_gone else figures, figures]
    assert ("no l2 or abs_max" in caplog.text) == first_is_gone
