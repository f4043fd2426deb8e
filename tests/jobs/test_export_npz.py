"""NumPy reads what `export` writes as `.npz`."""

import logging
import zipfile

import ml_dtypes
import numpy as np
import pytest

import ckptool
from tests.support.cases import CASES, Case, assert_same
from tests.support.files import save
from tests.support.jobs import in_steps


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_numpy_reads_what_every_fixture_exports(case, tmp_path):
    ckptool.export(
        case.path, tmp_path / "out.npz", list(case.arrays), dequantize=False, run=ckptool.Run(block_bytes=1001)
    )
    with np.load(tmp_path / "out.npz") as loaded:
        assert set(loaded) == case.numbers.keys()
        for name, values in case.numbers.items():
            if values.dtype.type.__module__ == "numpy":
                assert_same(loaded[name], values)
            else:
                assert loaded[name].dtype in (np.float32, np.int8, np.uint8)
                np.testing.assert_array_equal(loaded[name], values.astype(np.float32))
    assert {row.status for row in ckptool.verify(tmp_path / "out.npz")} == {"ok"}


def test_it_is_the_same_bytes_however_often_it_stops(tmp_path):
    path = Case("tf2-run").path
    ckptool.export(path, tmp_path / "whole.npz")
    _, runs = in_steps(
        lambda run: ckptool.export(path, tmp_path / "out.npz", run=run), tmp_path / "state", block_bytes=100_000
    )
    assert runs > 10
    assert (tmp_path / "out.npz").read_bytes() == (tmp_path / "whole.npz").read_bytes()
    with zipfile.ZipFile(tmp_path / "out.npz") as archive:
        assert archive.testzip() is None


def test_what_npz_cannot_hold_is_told(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ckptool")
    path = save(tmp_path / "in.safetensors", {"w": np.ones(2, ml_dtypes.bfloat16)}, {"trigger": "cat"})
    assert [row.dtype for row in ckptool.export(path, tmp_path / "out.npz")] == ["float32"]
    assert "bfloat16 to float32" in caplog.text
    assert '"trigger"' in caplog.text
    assert "written as safetensors" not in caplog.text


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"metadata": {"a": "b"}}, {"rename": "w=../w"}])
def test_what_npz_cannot_hold_cannot_be_asked_for(tmp_path, options):
    with pytest.raises(ckptool.UsageError, match="npz cannot hold"):
        ckptool.export({"w": np.ones(2)}, tmp_path / "out.npz", **options)
