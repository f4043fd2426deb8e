"""Jobs read neighbouring small tensors in bundles, which must change nothing but their speed."""

import zipfile
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3

import ckptool
from ckptool.jobs import bundling
from ckptool.pipeline.migrations.begun_work import plan_bundles_of_one_dtype
from ckptool.reader.bundles import MAX_MEMBER_VALUES, MEMBERS, plan_bundles
from tests.support.cases import cut, flip_bit
from tests.support.files import many_small, save
from tests.support.jobs import in_steps
from tests.support.tensorflow_files import save_v2

ARRAYS = many_small(300)
CHANGED = {name: values * np.float32(1 + number % 3 / 100) for number, (name, values) in enumerate(ARRAYS.items())}
LARGE = np.arange(MAX_MEMBER_VALUES + 1, dtype=np.float32)


def make_mixed(arrays):
    """Return the arrays in several dtypes, with some between them that cannot be members of a bundle."""
    dtypes = [np.float32, np.float16, np.float64, ml_dtypes.bfloat16, np.float32]
    mixed = {"large": LARGE}
    for number, (name, values) in enumerate(arrays.items()):
        mixed[name] = np.asarray(values).astype(dtypes[number % 5])
        if number % 50 == 0:
            mixed[f"{name}.empty"] = np.zeros((0, 2), np.float32)
            mixed[f"{name}.complex"] = np.complex64([1j, number])
            mixed[f"{name}.count"] = np.int64([2**60 + number])
            mixed[f"{name}.mask"] = np.array([True, False])
    return mixed


def save_reversed(path, arrays):
    return save(path, dict(reversed(arrays.items())))


def save_npz(path, arrays):
    np.savez_compressed(path, **{name: np.array(values, order="F") for name, values in arrays.items()})
    return f"{path}.npz"


@contextmanager
def counting_bundles():
    counts = []

    def plan(*arguments, **options):
        bundles = plan_bundles(*arguments, **options)
        counts.append(len(bundles))
        return bundles

    with mock.patch.object(bundling, "plan_bundles", plan):
        yield counts


def without_bundles():
    return mock.patch.object(bundling, "plan_bundles", return_value=[])


def run_both_ways(job):
    """Return the job's rows, which must be the same with two bundles and with none."""
    with counting_bundles() as counts:
        rows = job()
    assert counts == [2]
    with without_bundles():
        assert job() == rows
    return rows


def assert_agree(rows, arrays_a, arrays_b, atol=0.0, rtol=0.0):
    for row in rows:
        a, b = (np.asarray(arrays[row.name]).astype(np.complex128) for arrays in (arrays_a, arrays_b))
        is_close = np.isclose(a, b, atol=atol, rtol=rtol, equal_nan=True)
        assert (row.count, row.changed) == (b.size, np.count_nonzero(~is_close))
        assert (row.l2_a, row.l2_b) == pytest.approx([np.linalg.norm(side[np.isfinite(side)]) for side in (a, b)])
        gaps = np.where(np.isfinite(b), np.abs(np.nan_to_num(a) - np.nan_to_num(b)), 0)
        assert (row.max_abs, row.l2_diff) == pytest.approx((gaps.max(initial=0), np.linalg.norm(gaps)))
        assert row.where == (np.unravel_index(gaps.argmax(), b.shape) if gaps.any() else None)


@pytest.mark.parametrize("write_a", [save, save_reversed, save_npz, save_v2])
def test_diff_gives_each_member_its_own_figures(tmp_path, write_a):
    a, b = write_a(tmp_path / "a", ARRAYS), save(tmp_path / "b", CHANGED)
    assert_agree(run_both_ways(lambda: ckptool.diff(a, b)), ARRAYS, CHANGED)
    assert_agree(ckptool.diff(b, a), CHANGED, ARRAYS)


@pytest.mark.parametrize("tolerances", [{}, {"atol": 0.01}, {"rtol": 0.015}])
def test_diff_bundles_mixed_dtypes_across_tensors_that_cannot_be_members(tmp_path, tolerances):
    arrays_a = make_mixed(ARRAYS) | dict(list(ARRAYS.items())[::2])
    arrays_b = make_mixed(CHANGED)
    a, b = save_reversed(tmp_path / "a", arrays_a), save(tmp_path / "b", arrays_b)
    rows = run_both_ways(lambda: ckptool.diff(a, b, **tolerances))
    assert len(rows) == len(arrays_b)
    assert_agree(rows, arrays_a, arrays_b, **tolerances)


def test_diff_leaves_slices_and_transposed_tensors_out_of_bundles():
    a = {f"t{number}": np.float32([[number, 1], [2, 3]]) for number in range(2 * MEMBERS)}
    b = {name: values.T.copy() for name, values in a.items()}
    assert {row.changed for row in ckptool.diff(a, b)} == {2}
    assert {row.changed for row in ckptool.diff(a, b, transpose="*")} == {0}
    assert {row.changed for row in ckptool.diff(a, b, index="0")} == {1}
    assert {row.where for row in ckptool.diff(a, b, index="::-1")} == {(0, 0)}


def test_scan_bundles_mixed_dtypes(tmp_path):
    arrays = make_mixed(ARRAYS)
    path = save(tmp_path / "m", arrays)
    for row in run_both_ways(lambda: ckptool.scan(path)):
        values = arrays[row.name].astype(np.complex128)
        assert (row.l2 or 0) == pytest.approx(np.linalg.norm(values[np.isfinite(values)]))


@pytest.mark.parametrize(("write", "arrays"), [(save, make_mixed(ARRAYS)), (save_npz, ARRAYS), (save_v2, ARRAYS)])
def test_verify_gives_each_member_its_own_digest(tmp_path, write, arrays):
    path = write(tmp_path / "m", arrays)
    assert {row.status for row in run_both_ways(lambda: ckptool.verify(path))} == {
        "unchecked" if write is save else "ok"
    }
    for row in run_both_ways(lambda: ckptool.verify(path, save=tmp_path / "manifest", force=True)):
        data = arrays[row.name].tobytes()
        assert row.digest == blake3(blake3(data).digest() if data else b"").hexdigest()


def test_a_manifest_finds_the_one_member_that_has_changed(tmp_path):
    ckptool.verify(save_reversed(tmp_path / "a", ARRAYS), save=tmp_path / "manifest", force=True)
    rows = ckptool.verify(save(tmp_path / "b", ARRAYS | {"t100": -ARRAYS["t100"]}), against=tmp_path / "manifest")
    assert [(row.name, row.status) for row in rows if row.status != "ok"] == [("t100", "corrupt")]


def test_a_flipped_bit_costs_only_its_own_tensor(tmp_path):
    damaged, sound = save_v2(tmp_path / "a", ARRAYS), save(tmp_path / "b", CHANGED)
    flip_bit(f"{damaged}.data-00000-of-00001", sum(values.nbytes for values in list(ARRAYS.values())[:200]))
    for job in (
        lambda: ckptool.verify(damaged),
        lambda: ckptool.diff(damaged, sound),
        lambda: ckptool.diff(sound, damaged),
    ):
        [failed] = [row for row in run_both_ways(job) if row.error]
        assert failed.name == "t200"
        assert "checksum" in failed.error


def test_a_cut_costs_only_the_tensors_behind_it(tmp_path):
    cut(damaged := save(tmp_path / "a", ARRAYS), -sum(values.nbytes for values in list(ARRAYS.values())[200:]))
    for rows in (ckptool.verify(damaged), ckptool.diff(damaged, save(tmp_path / "b", CHANGED))):
        assert [row.name for row in rows if row.error] == list(ARRAYS)[200:]


def test_diff_reads_each_byte_of_its_bundles_once(tmp_path, reads):
    arrays = dict(list(ARRAYS.items())[: 2 * MEMBERS])
    a, b = ckptool.open(save_reversed(tmp_path / "a", arrays)), ckptool.open(save_v2(tmp_path / "b", arrays))
    reads.clear()
    ckptool.diff(a, b)
    assert reads == [sum(values.nbytes for values in arrays.values())] * 2


@pytest.mark.parametrize("job", [ckptool.scan, ckptool.verify])
def test_bundles_do_not_make_a_large_stream_be_decompressed_twice(tmp_path, reads, job):
    large = np.random.default_rng(0).integers(2**16, size=2**21, dtype=np.int32)
    with zipfile.ZipFile(tmp_path / "m.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(save(tmp_path / "m.safetensors", {"large": large} | ARRAYS), "m.safetensors")
    rows = job(tmp_path / "m.zip")
    assert [row.error for row in rows] == [None] * (len(ARRAYS) + 1)
    assert 1 <= sum(reads) / (tmp_path / "m.zip").stat().st_size < 1.5


def test_a_state_keeps_the_differences_of_members_that_are_not_finite(tmp_path):
    a = save(tmp_path / "a", {f"t{number}": np.float64([np.nan, 1e300]) for number in range(300)})
    b = save(tmp_path / "b", {f"t{number}": np.float64([1, np.inf]) for number in range(300)})
    rows, runs = in_steps(lambda run: ckptool.diff(a, b, run=run), tmp_path / "state", max_bytes=1000)
    assert runs > 2
    assert {(row.changed, row.max_abs) for row in rows} == {(2, np.inf)}


@pytest.fixture(params=["scan", "verify", "diff"])
def job(request, tmp_path):
    """A job on two long stretches of one dtype, and then one of mixed dtypes."""
    extra = {f"{name}.half": np.asarray(values).astype(np.float16) for name, values in list(ARRAYS.items())[:140]}
    a = save(tmp_path / "a", ARRAYS | extra | {f"m.{name}": values for name, values in make_mixed(ARRAYS).items()})
    b = save_reversed(tmp_path / "b", CHANGED | extra)
    return {
        "scan": partial(ckptool.scan, a),
        "verify": partial(ckptool.verify, a, save=tmp_path / "manifest", force=True),
        "diff": partial(ckptool.diff, a, b),
    }[request.param]


def test_a_job_stops_and_continues_between_bundles(job, tmp_path):
    rows, runs = in_steps(lambda run: job(run=run), tmp_path / "state", max_bytes=4000)
    assert runs > 2
    assert rows == job()


def test_a_state_that_was_saved_without_bundles_continues_without(job, tmp_path):
    with without_bundles(), pytest.raises(ckptool.StoppedError):
        job(run=ckptool.Run(tmp_path / "state", max_bytes=3000))
    done = []
    rows, _ = in_steps(
        lambda run: job(run=run), tmp_path / "state", max_bytes=9000, progress=lambda nbytes, total: done.append(nbytes)
    )
    assert done[0] >= 3000
    assert rows == job()


@pytest.mark.parametrize("job", ["scan"], indirect=True)
@pytest.mark.parametrize("max_bytes", [1, 20_000])
def test_a_scan_that_began_with_bundles_of_one_dtype_keeps_them(job, tmp_path, max_bytes):
    def plan_as_version_2(journal, key, sides, block_bytes):
        bundles = plan_bundles_of_one_dtype(sides[0], block_bytes)
        assert [positions[0] for positions, _ in bundles] == [0, MEMBERS, len(ARRAYS)]
        return f"{key}.bundles", bundles

    with mock.patch.object(bundling, "find_old_bundles", plan_as_version_2), suppress(ckptool.StoppedError):
        job(run=ckptool.Run(tmp_path / "state", max_bytes=max_bytes))
    assert (tmp_path / "state").exists()
    assert job(run=ckptool.Run(tmp_path / "state")) == job()
