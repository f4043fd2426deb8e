"""An export copies the codes of quantized weights only while they fit their settings, and else writes values."""

import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool.pipeline.journal import Journal
from tests.jobs.test_export_folder import read_config, write_files
from tests.support.files import save
from tests.support.jobs import in_steps
from tests.support.quantized import QuantizedCase

CODES = np.arange(16).reshape(4, 4).astype(ml_dtypes.float8_e4m3fn)
VALUES = CODES.astype(np.float32) / 4


@pytest.fixture
def source(tmp_path):
    tensors = {"norm.weight": np.ones(4, np.float32)}
    for layer in "ab":
        tensors |= {f"{layer}.weight": CODES, f"{layer}.weight_scale_inv": np.float32([[0.25]])}
    save(tmp_path / "in/model.safetensors", tensors)
    settings = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    return write_files(tmp_path / "in", {"config.json": {"quantization_config": settings}})


@pytest.mark.parametrize(
    ("options", "has_codes"),
    [
        ({}, True),
        ({"max_shard_size": 10}, True),
        ({"model": True}, True),
        ({"exclude": "b.*"}, True),
        ({"dequantize": False, "select": "a.*"}, True),
        ({"dequantize": True}, False),
        ({"dtype": "bfloat16"}, False),
        ({"select": "*.weight"}, False),
        ({"exclude": "b.weight"}, False),
        ({"select": "a.*[:]"}, False),
        ({"transpose": "b.weight"}, False),
        ({"rename": "^b=c"}, False),
    ],
    ids=str,
)
def test_a_folder_has_codes_with_their_settings_or_values_without(source, tmp_path, options, has_codes):
    out = tmp_path / "out"
    in_steps(lambda run: ckptool.export(source, f"{out}/", run=run, **options), tmp_path / "state", block_bytes=32)
    assert ("quantization_config" in read_config(out)) == has_codes
    stored = ckptool.open(out, dequantize=False)
    assert ("a.weight_scale_inv" in stored) == has_codes
    np.testing.assert_array_equal(stored["a.weight"][...].astype(np.float32), VALUES * 4 if has_codes else VALUES)


def test_a_file_gets_values_unless_codes_are_asked_for(source, tmp_path):
    for dequantize, expected in ((None, VALUES), (False, VALUES * 4)):
        ckptool.export(source, tmp_path / "out.npz", dequantize=dequantize, force=True)
        with np.load(tmp_path / "out.npz") as loaded:
            np.testing.assert_array_equal(loaded["a.weight"], expected)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "f16"}, {"select": "*.weight"}, {"rename": "^b=c"}, {"transpose": "a.weight"}, {"index": ":2"}],
    ids=str,
)
def test_codes_that_would_not_fit_are_refused(source, tmp_path, options):
    with pytest.raises(ckptool.UsageError, match="dequantize=False"):
        ckptool.export(source, f"{tmp_path}/out/", dequantize=False, **options)
    assert not (tmp_path / "out").exists()


def test_a_selection_means_weights_that_are_stored_under_other_names(tmp_path):
    case = QuantizedCase("gptq-auto-round")
    ckptool.export(case.path, f"{tmp_path}/out/", "*.weight")
    for name, values in case.arrays.items():
        case.assert_close(ckptool.open(tmp_path / "out")[name][...], values)


def test_a_layout_of_mlx_that_transformers_would_misread_is_written_only_as_codes(tmp_path):
    case = QuantizedCase("mlx-modes")
    with pytest.raises(ckptool.UnsupportedError, match="MLX's layout"):
        ckptool.export(case.path, f"{tmp_path}/out/", dequantize=True)
    ckptool.export(case.path, f"{tmp_path}/out/")
    for name, values in case.arrays.items():
        case.assert_close(ckptool.open(tmp_path / "out")[name][...], values)


@pytest.mark.parametrize("old_config", [None, {"quantization_config": {"quant_method": "fp8"}}])
def test_codes_without_settings_beside_them_reach_a_folder_as_values(tmp_path, old_config):
    path = save(tmp_path / "in/w.safetensors", {"a.weight": CODES, "a.weight_scale": np.float32([0.25])})
    out = write_files(tmp_path / "out", {"config.json": old_config or {}})
    with pytest.raises(ckptool.UsageError, match="how they are quantized"):
        ckptool.export(path, out, dequantize=False, force=True)
    ckptool.export(path, out, force=True)
    assert read_config(out) == {}
    np.testing.assert_array_equal(ckptool.open(out, dequantize=False)["a.weight"][...], VALUES)


def test_a_state_in_which_an_earlier_version_cast_codes_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "first_version", 3)
    run = ckptool.Run(tmp_path / "state")
    with pytest.raises(ckptool.StateError, match="cast the codes"):
        ckptool.export(source, f"{tmp_path}/out/", dtype="bfloat16", dequantize=False, run=run)
