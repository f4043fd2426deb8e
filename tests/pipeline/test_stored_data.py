"""States and manifests that a released version wrote keep opening."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from ckptool.jobs.verify import manifest
from ckptool.version import STATE_VERSION
from tests.support import samples
from tests.support.cases import assert_same
from tests.support.jobs import in_steps
from tests.support.samples import STORED, A, B


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def folder(request, tmp_path, monkeypatch):
    copy = shutil.copytree(request.param, tmp_path.resolve() / "copy")
    samples.set_times(copy)
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture
def resume(folder):
    def finish(name, done_bytes=2000, **options):
        state, done = folder / f"{name}.state", []
        samples.move_state(state, Path(samples.ROOT), folder)
        run = ckptool.Run(state, block_bytes=samples.BLOCK_BYTES, progress=lambda nbytes, total: done.append(nbytes))
        result = samples.JOBS[name](run, **options)
        assert done[0] >= done_bytes
        assert not state.exists()
        return result

    return finish


def test_the_present_versions_have_samples():
    assert (STORED / f"version-{STATE_VERSION}" / "scan.state").exists()
    heads = {path.read_text().partition("\n")[0] for path in STORED.glob("*/manifest.jsonl")}
    assert f'{{"ckptool_manifest": {manifest.VERSION}}}' in heads


def test_a_manifest_vouches_and_refuses(folder):
    statuses = [[row.status for row in ckptool.verify(f, against="manifest.jsonl")] for f in ("a.npz", "b.safetensors")]
    assert statuses == [["ok", "ok", "ok"], ["ok", "corrupt", "missing"]]


def test_a_scan_continues(resume):
    for row, values in zip(resume("scan"), [*B.values(), *A.values()], strict=True):
        finite = values[np.isfinite(values)].astype(np.float64)
        assert (row.min, row.max, row.nan) == (finite.min(), finite.max(), values.size - finite.size)
        assert (row.mean, row.std) == pytest.approx((finite.mean(), finite.std()))
        assert (row.l2, row.abs_max) == pytest.approx((np.linalg.norm(finite), np.abs(finite).max()))


def test_a_scan_of_small_tensors_continues(resume):
    figures = [(row.name, row.max, row.mean) for row in resume("bundles", done_bytes=256)]
    assert figures == [(name, values.max(), values.mean()) for name, values in samples.SMALL.items()]


@pytest.mark.parametrize("folder", [STORED / "version-3"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"dequantize": False}])
def test_a_job_that_began_with_codes_ends_with_them(resume, options):
    figures = [(row.name, row.min) for row in resume("quantized", done_bytes=1, **options)]
    assert figures == [("a.weight", -64), ("a.weight_scale", 0.25)]


@pytest.mark.parametrize("folder", [STORED / "version-4"], indirect=True)
def test_a_job_that_began_with_values_ends_with_them(resume):
    assert [(row.name, row.min) for row in resume("quantized", done_bytes=1)] == [("a.weight", -16)]


def test_a_histogram_continues(resume):
    [row] = resume("histogram")
    assert row.histogram.counts == np.histogram(A["w"], 20)[0].tolist()


def test_a_verify_continues(resume):
    assert [row.status for row in resume("verify")] == ["ok"] * 3
    assert manifest.read_manifest("saved.jsonl") == manifest.read_manifest("manifest.jsonl")


def test_a_diff_continues(resume):
    bias, w, words = resume("diff")
    assert (bias.status, words.status, w.changed, w.max_abs) == ("same", "only_a", 32, 1)
    assert w.rel_l2 == pytest.approx(np.linalg.norm(A["w"] - B["w"]) / np.linalg.norm(B["w"]))
    norms = [np.linalg.norm(side["w"].astype(np.float64)) for side in (A, B)]
    cosine = np.vdot(A["w"].astype(np.float64), B["w"]) / norms[0] / norms[1]
    assert (w.l2_a, w.l2_b, 1 - w.cosine) == pytest.approx((*norms, 1 - cosine), rel=1e-4)
    assert (bias.l2_a, bias.l2_b, bias.cosine) == pytest.approx((10**0.5, 10**0.5, 1))


def test_a_read_continues(resume):
    resume("read")
    assert Path("out.raw").read_bytes() == A["bias"].tobytes() + A["w"][::-1].tobytes()


def test_an_export_continues(resume):
    for row in resume("export"):
        assert_same(load_file(f"out/{row.file}")[row.name], A[row.name].astype(np.float16))


@pytest.mark.parametrize("folder", [STORED / "version-3"], indirect=True)
@pytest.mark.parametrize("job", ["match", "transpose"])
@pytest.mark.parametrize("max_bytes", [None, 1500])
def test_a_diff_of_reordered_pairs_ends_right_although_they_are_found_and_read_in_another_way(folder, job, max_bytes):
    state = folder / f"{job}.state"
    samples.move_state(state, Path(samples.ROOT), folder)
    rows, _ = in_steps(samples.JOBS[job], state, max_bytes, block_bytes=samples.BLOCK_BYTES)
    assert {row.name: (row.changed, row.where) for row in rows if row.status != "same"} == {
        "layers.3.weight": (2, (2, 0)),
        "layers.135.weight": (2, (2, 0)),
    }
    expected = samples.ORIGINAL | (samples.SPLIT if job == "match" else {})
    norms = {name: np.linalg.norm(values) for name, values in expected.items()}
    assert {row.name: row.l2_a for row in rows} == pytest.approx(norms)
