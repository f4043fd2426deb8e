"""What would not be the values that were asked for is refused, and nothing is written."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import ckptool
from tests.support.adapters import save_adapter
from tests.support.files import save
from tests.support.jobs import command
from tests.support.terminal import on_terminal, unwrap

WRITERS = {
    "read": lambda **options: ckptool.read("m.safetensors", "*", "out.raw", **options),
    "export": lambda **options: ckptool.export("m.safetensors", "out.safetensors", **options),
    "npz": lambda **options: ckptool.export("m.safetensors", "out.npz", **options),
    "folder": lambda **options: ckptool.export("m.safetensors", "out/", **options),
}
LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", ["w", "attn.bias", "bn.running_mean"])
def test_a_cast_that_overflows(writer, name):
    save("m.safetensors", {"a": np.ones(4, np.float32), name: np.float32([1] * 5000 + [-65520])})
    with pytest.raises(ckptool.UsageError, match=f'"{name}": finite values overflow float16'):
        WRITERS[writer](dtype="float16")
    assert os.listdir() == ["m.safetensors"]


@pytest.mark.parametrize(
    ("values", "dtype", "words"),
    [
        (np.float32([500]), "float8_e4m3fn", "overflow"),
        (np.float64([1e39]), "float32", "overflow"),
        (np.float32([-np.inf]), "float8_e4m3fn", "has no infinity"),
        (np.float32([np.inf]).astype(ml_dtypes.float8_e5m2), "float8_e5m2fnuz", "has no infinity"),
    ],
)
def test_other_casts_that_change_the_kind_of_a_value(values, dtype, words):
    save("m.safetensors", {"w": values})
    assert words in command("export", "m.safetensors", "out", "--dtype", dtype, code=2).stderr.decode()
    assert words in unwrap(on_terminal("read", "m.safetensors", "w", "--dtype", dtype, code=2))
    assert os.listdir() == ["m.safetensors"]


def test_a_cast_keeps_the_nans_and_infinities_of_the_source():
    save("m.safetensors", {"w": np.float32([-np.inf, np.nan, 65519])})
    WRITERS["export"](dtype="float16")
    np.testing.assert_array_equal(ckptool.open("out.safetensors")["w"][()], [-np.inf, np.nan, 65504])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["causal_mask", "h.0.attn.masked_bias", "h.0.attn.bias"])
def test_a_masks_lowest_value_stays_the_lowest(name, dtype):
    save("m.safetensors", {name: np.float32([[0, LOWEST, -np.inf, -2]])})
    WRITERS["export"](dtype=np.dtype(dtype).name)
    written = ckptool.open("out.safetensors")[name][()].astype(np.float64)
    assert written.tolist() == [[0, float(ml_dtypes.finfo(dtype).min), -np.inf, -2]]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("factor", "is_dora"), [(1e5, False), (np.nan, False), (1e30, True)])
def test_a_merge_that_makes_an_infinity_or_a_nan(tmp_path, writer, factor, is_dora):
    save("m.safetensors", {"w.weight": np.ones((2, 3), np.float16)})
    tensors = {"w.lora_A.weight": np.ones((1, 3), np.float32), "w.lora_B.weight": np.float32([[1], [factor]])}
    if is_dora:
        tensors["w.lora_magnitude_vector"] = np.ones(2, np.float32)
    adapter = save_adapter(tmp_path / "adapter", tensors, r=1, lora_alpha=1, use_dora=is_dora)
    with pytest.raises(ckptool.UsageError, match="with the adapter merged in, it has NaN or infinite"):
        WRITERS[writer](adapter=adapter)
    assert sorted(os.listdir()) == ["adapter", "m.safetensors"]


@pytest.mark.parametrize("option", [{"exclude": "norm"}, {"rename": "^module="}, {"transpose": "*.weight"}], ids=str)
def test_an_option_that_matches_nothing(option):
    save("m.safetensors", {"norm.weight": np.ones(2)})
    with pytest.raises(ckptool.UsageError, match="matches no"):
        WRITERS["export"](**option)
    assert os.listdir() == ["m.safetensors"]


def test_only_the_hashes_of_other_files_are_kept():
    own = ["sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256", "sha256", "model_hash"]
    kept = {"format": "pt", "ss_sd_model_hash": "1", "ss_new_sd_model_hash": "2", "ss_sd_scripts_commit_hash": "3"}
    save_file({"w": np.ones(2)}, "m.safetensors", kept | dict.fromkeys(own, "0"))
    WRITERS["export"](dtype="float16")
    with safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == kept


def test_a_surrogate_pair_is_text_and_a_lone_one_is_not(tmp_path):
    save("m.safetensors", {"w": np.ones(2)})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "a", "id2label": {"0": "\ud800"}}))
    with pytest.raises(ckptool.UnsupportedError, match=r'config\.json: its setting "id2label" holds .ud800'):
        WRITERS["folder"](dtype="float16")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "a", "id2label": {"0": "\U0001f600"}}))
    WRITERS["folder"](dtype="float16")
    assert json.loads((tmp_path / "out/config.json").read_text())["id2label"] == {"0": "\U0001f600"}


@pytest.mark.parametrize(("count", "words"), [(1_000_000, "values of JSON"), (12_000_000, "bytes of settings")])
def test_a_config_that_would_fill_the_memory(tmp_path, count, words):
    save("m.safetensors", {"w": np.ones(2)})
    (tmp_path / "config.json").write_text('{"model_type": "a", "x": [' + "{}," * count + "{}]}")
    with pytest.raises(ckptool.UnsupportedError, match=words):
        WRITERS["folder"]()


def test_a_config_with_many_labels_is_ordinary(tmp_path):
    save("m.safetensors", {"w": np.ones(2)})
    labels = {str(number): f"kind_{number}, other name" for number in range(21_843)}
    config = {"model_type": "vit", "id2label": labels, "label2id": {name: int(key) for key, name in labels.items()}}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    WRITERS["folder"](dtype="float16")
    assert json.loads((tmp_path / "out/config.json").read_text()) == config | {"torch_dtype": "float16"}
