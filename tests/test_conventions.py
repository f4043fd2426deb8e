"""The names that trainers and libraries use mean the same to every command."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptool
from ckptool import conventions


@pytest.mark.parametrize("key", conventions.STEP_KEYS)
def test_info_and_trend_read_the_same_step(tmp_path, key):
    for name, step in (("a", 20), ("b", 10)):
        save_file({"w": np.ones(2)}, tmp_path / f"{name}.safetensors", {key: str(step), "steps": "1000"})
    paths = [tmp_path / "b.safetensors", tmp_path / "a.safetensors"]
    assert [ckptool.info(path).training.step for path in paths] == [10, 20]
    assert [row.step for row in ckptool.trend(paths)] == [10, 20]


@pytest.mark.parametrize(
    ("name", "stripped"),
    [
        ("state_dict.module._orig_mod.fc.weight", "fc.weight"),
        ("params/Dense_0/kernel", "Dense_0/kernel"),
        ("encoder.model.weight", "encoder.model.weight"),
        ("model.weights", "weights"),
    ],
)
def test_only_wrappers_at_the_start_are_stripped(name, stripped):
    assert conventions.strip_wrappers(name) == stripped


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, None),
        ({"tie_word_embeddings": False}, False),
        ({"tie_word_embeddings": None, "text_config": {"tie_word_embeddings": True}}, True),
        ({"decoder": {"tie_word_embeddings": False}}, False),
        ({"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}}, None),
    ],
)
def test_a_config_decides_the_tie_only_if_its_sections_agree(config, expected):
    assert conventions.is_head_tied(config) is expected
