"""Merged tensors against those of PEFT's `merge_and_unload`, and slices against the whole."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import ckptool
from ckptool.assembly import derived
from ckptool.assembly.adapters import pieces
from ckptool.assembly.adapters import pieces as update
from ckptool.kernels import low_rank
from tests.support.adapters import ADAPTER_CASES, AdapterCase, assert_close, save_adapter
from tests.support.cases import assert_same
from tests.support.files import save


@pytest.mark.parametrize("name", ADAPTER_CASES)
def test_the_tensors_are_those_that_peft_merges(name):
    case = AdapterCase(name)
    case.check()
    assert "adapter (rank 2, alpha 3" in case.open().notes[0]
    assert not [note for note in case.open().notes if "smaller model" in note]
    assert not case.open().problems


@pytest.mark.parametrize(
    "name", ["dora", "conv1d-dora", "convolutions", "convolutions-dora", "tokens", "experts-square"]
)
@settings(max_examples=15, deadline=None)
@given(data=st.data())
def test_a_slice_has_the_bits_of_the_whole(name, data):
    case = AdapterCase(name)
    for tensor_name in case.changed:
        tensor = case.open()[tensor_name]
        index = data.draw(basic_indices(tensor.shape))
        assert_same(tensor[index], tensor[()][index])


def make_layer(folder, *, rank, use_dora, is_transposed, dtype=np.float32):
    """Return a merged tensor that spans many tiles, and its values as NumPy computes them in float64."""
    rng = np.random.default_rng(rank)
    weight = rng.standard_normal((301, 530)).astype(dtype)
    a, b, magnitudes = (rng.standard_normal(shape, np.float32) for shape in ((rank, 530), (301, rank), 301))
    tensors = {"layer.lora_A.weight": a, "layer.lora_B.weight": b}
    expected = weight.astype(np.float64) + 3 / rank * (b.astype(np.float64) @ a)
    if use_dora:
        tensors["layer.lora_magnitude_vector"] = magnitudes
        expected *= (magnitudes / np.linalg.norm(expected, axis=1))[:, None]
    if is_transposed:
        weight, expected = weight.T, expected.T
    base = save(folder / "model.safetensors", {"layer.weight": weight})
    adapter = save_adapter(folder / "adapter", tensors, r=rank, lora_alpha=3, use_dora=use_dora)
    return ckptool.open(base, adapter=adapter)["layer.weight"], expected.astype(dtype)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("rank", [1, 64, 600])
def test_the_bits_do_not_depend_on_the_edges_of_a_read(tmp_path, monkeypatch, rank, use_dora, is_transposed):
    monkeypatch.setattr(pieces, "_NORM_BLOCK_VALUES", 20_000)
    tensor, expected = make_layer(tmp_path, rank=rank, use_dora=use_dora, is_transposed=is_transposed)
    whole = tensor[()]
    assert_close(whole, expected)
    for index in np.s_[7, (slice(None), 259), (300, 300), (slice(3, 36), slice(250, 283)), 17:290:40, ::-3]:
        assert_same(tensor[index], whole[index])
    monkeypatch.setattr(derived, "_MAX_BOX_VALUES", 9000)
    monkeypatch.setattr(update, "_MAX_FACTOR_VALUES", 100)
    monkeypatch.setattr(low_rank, "_VALUES_PER_STEP", 100)
    assert_same(tensor[()], whole)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_weight_keeps_its_dtype_and_is_rounded_once(tmp_path, dtype, use_dora):
    tensor, expected = make_layer(tmp_path, rank=4, use_dora=use_dora, is_transposed=False, dtype=dtype)
    assert_close(tensor[()], expected)
    assert dtype == np.float64 or np.mean(tensor[()] == expected) > 0.99


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_narrow_value_survives_an_update_of_zero(tmp_path, dtype):
    weight = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(128, 512)
    factors = {"w.lora_A.weight": np.zeros((8, 512), dtype), "w.lora_B.weight": np.zeros((128, 8), dtype)}
    base = save(tmp_path / "model.safetensors", {"w.weight": weight})
    merged = ckptool.open(base, adapter=save_adapter(tmp_path / "adapter", factors))["w.weight"][()]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(merged.astype(np.float32), weight.astype(np.float32))


def test_a_sum_that_overflows_or_is_not_a_number_shows_as_such(tmp_path):
    b = np.array([[1e5], [np.nan], [1]], np.float32)
    factors = {"w.lora_A.weight": np.ones((1, 2), np.float32), "w.lora_B.weight": b}
    base = save(tmp_path / "model.safetensors", {"w.weight": np.ones((3, 2), np.float16)})
    merged = ckptool.open(base, adapter=save_adapter(tmp_path / "adapter", factors, r=1, lora_alpha=1))["w.weight"]
    np.testing.assert_array_equal(merged[:, 0], [np.inf, np.nan, 2])


@pytest.mark.parametrize("rank", [1, 3, 16, 100, 4096, 10**6])
def test_a_tile_is_too_small_for_blas_to_start_threads(rank):
    rows, columns = low_rank.choose_tile(rank)
    assert rows * columns * rank <= max(rank, 4 * 65536)
